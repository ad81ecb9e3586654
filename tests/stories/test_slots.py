"""Slots go to waiters in the order of their arrival, whichever process they are in."""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import AsyncExitStack

from cyberined.system.locks import file_semaphore
from tests.project import eventually

WAITER = """
import asyncio, pathlib, sys
from cyberined.system.locks import file_semaphore
async def main(directory, name):
    async with file_semaphore(directory, 1):
        with (directory / "order").open("a") as order:
            order.write(name + " ")
asyncio.run(main(pathlib.Path(sys.argv[1]), sys.argv[2]))
"""


def test_first_come_first_served_past_the_dead_and_the_suspended(tmp_path):
    def tickets():
        return sorted(tmp_path.glob("waiting/[0-9]*"))

    async def take(name, size=1):
        async with file_semaphore(tmp_path, size):
            with (tmp_path / "order").open("a") as order:
                order.write(f"{name} ")

    async def story():
        async with AsyncExitStack() as slot:
            await slot.enter_async_context(file_semaphore(tmp_path, 1))
            for name in ("dead", "suspended", "other"):
                others.append(subprocess.Popen([sys.executable, "-c", WAITER, tmp_path, name]))
                eventually(lambda: len(tickets()) == len(others))
            others[0].kill()
            others[1].send_signal(signal.SIGSTOP)
            os.waitpid(others[1].pid, os.WUNTRACED)
            os.utime(next(tmp_path.glob(f"waiting/*-{others[1].pid}-1")), (0, 0))
            own = [asyncio.create_task(take(number)) for number in range(12)]
            await asyncio.sleep(0)
            own.pop(5).cancel()
            await take("larger", size=2)  # its second place is of no use to those before it
        await asyncio.gather(take("newcomer"), *own)
        others[1].send_signal(signal.SIGCONT)
        others[1].wait()

    others = []
    try:
        asyncio.run(story())
    finally:
        for other in others:
            other.kill()
            other.wait()

    order = (tmp_path / "order").read_text()
    assert order == "larger other 0 1 2 3 4 6 7 8 9 10 11 newcomer suspended "
    assert tickets() == []
