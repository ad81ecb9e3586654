"""Driving or watching a run from a terminal."""

import asyncio
import shutil
import signal
import sys
import textwrap
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from typing import Any

from cyberined.api.control import request_cancellation
from cyberined.cli.output import print_err, print_json, print_out
from cyberined.cli.views.formatting import outcome
from cyberined.cli.views.live import progress
from cyberined.errors import CyberineError
from cyberined.runs.journal import Journal
from cyberined.runs.reports import current, full_report


async def drive_and_show(
    journal: Journal, work: Coroutine[Any, Any, object], *, as_json: bool
) -> int:
    """Show progress while `work` drives the run. Ctrl-C cancels the run; SIGTERM only leaves it."""
    loop, task = asyncio.get_running_loop(), asyncio.ensure_future(work)
    left_on: list[int] = []
    cancellations: list[asyncio.Task[None]] = []

    async def cancel() -> None:
        print_err("cancelling: stopping the agents and keeping their work")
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
        print_err(f"stopped; `cyberine resume {journal.run.id}` or a daemon goes on from here")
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
        return await drive_and_show(journal, operation(), as_json=as_json)
    from cyberined.api.remote import Remote, order

    async with progress(journal):
        await order(await Remote.home_of(journal.repo, journal.run), journal, words)
    return await report_outcome(journal, as_json=as_json)


async def watch(journal: Journal, *, as_json: bool, from_the_start: bool = False) -> int:
    """Follow a run that someone else drives. Ctrl-C ends only the following."""
    from cyberined.api.remote import Remote, follow
    from cyberined.daemon.liveness import until_at_rest

    async with progress(journal, from_the_start=from_the_start):
        if journal.run.home == journal.repo.identity:
            await until_at_rest(journal)
        else:
            await follow(await Remote.home_of(journal.repo, journal.run), journal)
    return await report_outcome(journal, as_json=as_json)


async def report_outcome(journal: Journal, *, as_json: bool) -> int:
    run = await current(journal.repo, await journal.refresh())
    if as_json:
        print_json(await full_report(journal))
    else:
        width = shutil.get_terminal_size().columns
        print_out(
            textwrap.fill(outcome(run), width, break_on_hyphens=False)
            if sys.stdout.isatty()
            else outcome(run)
        )
        for notice in run.notices:
            print_err(f"note: {notice}")
    return run.exit_code
