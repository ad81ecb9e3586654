"""Progress on stderr: a live table on a terminal, and in a pipe a plain line for each event."""

import asyncio
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext, suppress

from cyberined.cli.output import tell
from cyberined.errors import CyberineError
from cyberined.runs.journal import Event, Journal
from cyberined.runs.wheel import driver_of

_FRAME_SECONDS = 0.2
Screen = Callable[[list[Event]], Awaitable[None]]


@asynccontextmanager
async def progress(journal: Journal, *, from_the_start: bool = False) -> AsyncIterator[None]:
    # A journal of its own, so that looking never gets in the way of the driver's writing.
    onlooker = Journal(journal.repo, journal.tip, journal.run)
    over = asyncio.Event()

    async def follow(show: Screen) -> None:
        last_frame, seen = False, None if from_the_start else onlooker.tip
        was_suspended = False
        while not last_frame:
            with suppress(TimeoutError):
                await asyncio.wait_for(over.wait(), _FRAME_SECONDS)
            last_frame = over.is_set()
            # A terminal that has gone, or a record that cannot be read, must not end the run.
            with suppress(OSError, CyberineError):
                await onlooker.refresh()
                events, seen = await onlooker.events(after=seen), onlooker.tip
                await show(events)
                driver = driver_of(journal.repo, journal.run.id)
                is_suspended = driver is not None and driver.is_suspended()
                if driver and is_suspended and not was_suspended:
                    tell(f"its driver is {driver.suspension}")
                was_suspended = is_suspended

    with _live(onlooker) if sys.stderr.isatty() else nullcontext(_plain) as show:
        following = asyncio.create_task(follow(show))
        try:
            yield
        finally:
            over.set()
            await following


async def _plain(events: list[Event]) -> None:
    for event in events:
        tell(event.text)


@contextmanager
def _live(journal: Journal) -> Iterator[Screen]:
    from rich.live import Live

    from cyberined.cli.views import style
    from cyberined.cli.views.live import run_view
    from cyberined.workers.progress import Sizes

    sizes = Sizes()
    with Live(
        console=style.console(stderr=True), auto_refresh=False, redirect_stdout=False
    ) as live:

        async def show(events: list[Event]) -> None:
            # The last event of all is printed in full as the command's result.
            for event in events if journal.run.active else events[:-1]:
                live.console.print(
                    style.clipped(event.text, "dim"), no_wrap=True, overflow="ellipsis"
                )
            live.update(await run_view(journal, sizes), refresh=True)

        yield show
