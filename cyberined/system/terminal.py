"""Running a program that the user types into."""

import asyncio
import os
import signal
import termios
import tty
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from cyberined.system.process import Command

_READ_BYTES = 2**16
_HANG_UP_SECONDS = 5


def has_terminal() -> bool:
    return os.isatty(0) and os.isatty(1)


async def run_for_user(command: Command, *, on_own_terminal: bool) -> int:
    """Run a program on this process's input and output, and return its exit code as a shell would.

    It outlives neither a hang-up nor SIGTERM, but the caller does. `on_own_terminal` puts a
    pseudo-terminal in between, so that the program cannot type into the user's own.
    """
    loop = asyncio.get_running_loop()
    with ExitStack() as stack:
        terminal = stack.enter_context(_relayed_terminal()) if on_own_terminal else None
        process = await asyncio.create_subprocess_exec(
            *command.argv,
            cwd=command.cwd,
            env=command.full_env,
            stdin=terminal,
            stdout=terminal,
            stderr=terminal if os.isatty(2) else None,
        )

        def send(number: int) -> None:
            with suppress(ProcessLookupError):
                process.send_signal(number)

        def hang_up() -> None:
            send(signal.SIGHUP)
            stack.callback(loop.call_later(_HANG_UP_SECONDS, send, signal.SIGKILL).cancel)

        for number in (signal.SIGHUP, signal.SIGTERM):
            loop.add_signal_handler(number, hang_up)
        for number in (signal.SIGINT, signal.SIGQUIT):  # the program gets these too
            stack.callback(signal.signal, number, signal.signal(number, lambda *_: None))
        stack.callback(loop.remove_signal_handler, signal.SIGTERM)
        code = await process.wait()
        loop.add_signal_handler(signal.SIGHUP, lambda: None)  # a closing terminal may send more
    return code if code >= 0 else 128 - code


@contextmanager
def _relayed_terminal() -> Iterator[int]:
    loop, settings = asyncio.get_running_loop(), termios.tcgetattr(0)
    outer, inner = os.openpty()
    os.set_blocking(outer, False)
    typed = bytearray()

    def resize() -> None:
        with suppress(termios.error):
            termios.tcsetwinsize(inner, termios.tcgetwinsize(0))

    def read_keys() -> None:
        keys = b""
        with suppress(OSError):
            keys = os.read(0, _READ_BYTES)
        if not keys:  # the terminal is gone
            loop.remove_reader(0)
            signal.raise_signal(signal.SIGHUP)
        typed.extend(keys)
        loop.add_writer(outer, pass_keys)

    def pass_keys() -> None:
        with suppress(BlockingIOError):
            del typed[: os.write(outer, typed)]
        if not typed:
            loop.remove_writer(outer)

    def pass_output() -> bool:
        with suppress(OSError):
            output = os.read(outer, _READ_BYTES)
            while output:
                output = output[os.write(1, output) :]
            return True
        return False

    termios.tcsetattr(inner, termios.TCSANOW, settings)
    resize()
    tty.setraw(0, termios.TCSANOW)
    loop.add_signal_handler(signal.SIGWINCH, resize)
    loop.add_reader(0, read_keys)
    loop.add_reader(outer, pass_output)
    try:
        yield inner
    finally:
        loop.remove_signal_handler(signal.SIGWINCH)
        loop.remove_reader(0)
        loop.remove_reader(outer)
        loop.remove_writer(outer)
        while pass_output():
            pass
        with suppress(termios.error):
            termios.tcsetattr(0, termios.TCSADRAIN, settings)
        os.close(outer)
        os.close(inner)
