"""Driving or watching a run from a terminal."""

import asyncio
import shutil
import signal
import sys
import textwrap
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from typing import Any

from cyberined.cli.output import say, say_json, tell
from cyberined.cli.views.progress import progress
from cyberined.cli.views.words import outcome
from cyberined.errors import CyberineError
from cyberined.operations.control import request_cancellation
from cyberined.operations.report import full_report
from cyberined.runs.dropped import current
from cyberined.runs.journal import Journal


async def attend(journal: Journal, work: Coroutine[Any, Any, object], *, as_json: bool) -> int:
    """Show progress while `work` drives the run. Ctrl-C cancels the run; SIGTERM only leaves it."""
    loop, task = asyncio.get_running_loop(), asyncio.ensure_future(work)
    left_on: list[int] = []
    cancellations: list[asyncio.Task[None]] = []

    async def cancel() -> None:
        tell("cancelling: stopping the agents and keeping their work")
        with suppress(CyberineError):  # it has just ended by itself
            await request_cancellation(journal)

    def leave(number: int) -> None:
        if not left_on:
            left_on.append(number)
            task.cancel()

    loop.add_signal_handler(signal.SIGINT, lambda: cancellations.append(loop.create_task(cancel())))
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            loop.add_signal_handler(number, leave, number)
    async with progress(journal):
        await asyncio.wait([task])
    if task.cancelled():
        tell(f"stopped; `cyberine resume {journal.run.id}` or a daemon goes on from here")
        return 128 + left_on[0]
    task.result()
    return await report_outcome(journal, as_json=as_json)


async def act(
    journal: Journal,
    words: Sequence[str],
    operation: Callable[[], Coroutine[Any, Any, object]],
    *,
    as_json: bool,
) -> int:
    """Carry out a command here, or send its words to the repository that the run belongs to."""
    if journal.run.home == journal.repo.identity:
        return await attend(journal, operation(), as_json=as_json)
    from cyberined.remote.client import order
    from cyberined.remote.sync import Remote

    async with progress(journal):
        await order(await Remote.home_of(journal.repo, journal.run), journal, words)
    return await report_outcome(journal, as_json=as_json)


async def watch(journal: Journal, *, as_json: bool, from_the_start: bool = False) -> int:
    """Follow a run that someone else drives. Ctrl-C ends only the following."""
    from cyberined.daemon.waiting import until_at_rest
    from cyberined.remote.client import follow
    from cyberined.remote.sync import Remote

    async with progress(journal, from_the_start=from_the_start):
        if journal.run.home == journal.repo.identity:
            await until_at_rest(journal)
        else:
            await follow(await Remote.home_of(journal.repo, journal.run), journal)
    return await report_outcome(journal, as_json=as_json)


async def report_outcome(journal: Journal, *, as_json: bool) -> int:
    run = await current(journal.repo, await journal.refresh())
    if as_json:
        say_json(await full_report(journal))
    else:
        width = shutil.get_terminal_size().columns
        say(
            textwrap.fill(outcome(run), width, break_on_hyphens=False)
            if sys.stdout.isatty()
            else outcome(run)
        )
        for notice in run.notices:
            tell(f"note: {notice}")
    return run.exit_code
