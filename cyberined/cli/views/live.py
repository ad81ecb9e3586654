"""A run in progress: a live table on a terminal, or else one line for each event."""

import asyncio
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext, suppress
from typing import NamedTuple

from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from cyberined.cli.output import print_err
from cyberined.cli.views import formatting
from cyberined.cli.views.formatting import usage_in_brief
from cyberined.errors import CyberineError
from cyberined.git.diff import Size
from cyberined.model.base import now
from cyberined.model.engine import Usage
from cyberined.model.run import Run
from cyberined.model.steps import ChunkResult, JobResult, PlanResult
from cyberined.runs.journal import Event, Journal
from cyberined.runs.lock import driver_of, is_driven
from cyberined.text import duration, one_line
from cyberined.workers.progress import DiffSizes, Progress, running_steps

_MAX_IDLE_LANES = 8
_PROGRESS_IS_DUE_SECONDS = 10
_FRAME_SECONDS = 0.2
Screen = Callable[[list[Event]], Awaitable[None]]


class _Row(NamedTuple):
    who: str
    engine: str
    report_activity: Text
    seconds: float | None = None
    size: Size | None = None
    usage: Usage | None = None
    worker: str | None = None


async def run_view(journal: Journal, sizes: DiffSizes | None = None) -> RenderableType:
    run, sizes = journal.run, sizes or DiffSizes()
    steps = await running_steps(journal.repo, run.id, sizes)
    working = {step.lane or step.name: _working(step) for step in steps}
    planned = await journal.outcomes(PlanResult) if run.mode == "swarm" else []
    chunks = {chunk.id: chunk for chunk in await journal.outcomes(ChunkResult)}
    jobs = await journal.outcomes(JobResult)
    rows = list(
        _lanes(planned[-1], chunks, jobs, working) if planned else _competitors(run, jobs, working)
    )

    report_usage = sum((step.job.usage for step in steps if step.job), run.usage)
    parts: list[RenderableType] = [_heading(journal, report_usage)]
    if rows := rows + list(working.values()):
        parts.append(_table(rows, "LANE" if planned else "WHO"))
    if planned:
        parts.append(_bar(len(chunks), len(planned[-1].plan.chunks)))
    return Group(*parts)


def _heading(journal: Journal, report_usage: Usage) -> Text:
    run = journal.run
    no_driver = (
        run.active and run.home == journal.repo.identity and not is_driven(journal.repo, run.id)
    )
    elapsed = duration(round((now() - run.created).total_seconds()))
    return Text.assemble(
        (run.id, "bold"),
        f"  {run.mode}  ",
        formatting.state(f"{run.state}, no driver" if no_driver else run.state),
        (f"  {elapsed}  cost {usage_in_brief(report_usage)}", "dim"),
    )


def _working(step: Progress) -> _Row:
    job = step.job
    what = (job.chunk or ("" if job.role == "implement" else job.role)) if job else "check"
    report_activity = ": ".join(filter(None, (what, step.activity))) or "working"
    if step.heard and (silence := (now() - step.heard).total_seconds()) > _PROGRESS_IS_DUE_SECONDS:
        report_activity = f"no news for {duration(round(silence))}"
    return _Row(
        step.lane or step.name,
        job.engine if job else "",
        formatting.clipped(report_activity, "cyan"),
        round((now() - step.started).total_seconds()),
        step.size,
        job.usage if job else None,
        step.worker,
    )


def _lanes(
    planned: PlanResult,
    ended: dict[str, ChunkResult],
    jobs: list[JobResult],
    working: dict[str, _Row],
) -> Iterator[_Row]:
    """Takes the rows that it uses out of `working`."""
    idle = 0
    for number, lane in enumerate(planned.lanes, 1):
        if row := working.pop(str(number), None):
            yield row
        elif (idle := idle + 1) <= _MAX_IDLE_LANES:
            chunk = next((one for one in lane if one not in ended or not ended[one].ok), lane[-1])
            result, own = ended.get(chunk), [job for job in jobs if job.chunk in lane]
            report_activity = formatting.clipped(f"{chunk}: ").append(
                formatting.state(result.status if result else "waiting")
            )
            cost = sum((job.usage for job in own), Usage())
            seconds = sum(job.seconds for job in own) if own else None
            yield _Row(
                str(number), own[-1].engine if own else "", report_activity, seconds, None, cost
            )


def _competitors(run: Run, jobs: list[JobResult], working: dict[str, _Row]) -> Iterator[_Row]:
    """Takes the rows that it uses out of `working`."""
    settled, latest = {one.name: one for one in run.candidates}, {job.name: job for job in jobs}
    for name, engine in (run.contest.competitors() if run.contest else {}).items():
        if row := working.pop(name, None):
            yield row
        elif one := settled.get(name):
            report_activity = formatting.state(one.standing).append(
                " ★" if name == run.winner else ""
            )
            size = Size(one.files, one.added, one.removed)
            yield _Row(name, engine, report_activity, one.seconds, size, one.usage)
        elif job := latest.get(name):
            yield _Row(
                name,
                engine,
                formatting.state("interrupted" if job.was_interrupted else "checking"),
                job.seconds,
                None,
                job.usage,
            )
        else:
            yield _Row(name, engine, formatting.state("waiting"))


def _table(rows: list[_Row], who: str) -> Table:
    where = ["WORKER"] if any(row.worker for row in rows) else []
    table = formatting.table(who, "ENGINE", *where, "NOW", "TIME", "DIFF", "COST", elastic="NOW")
    for row in rows:
        row.report_activity.no_wrap, row.report_activity.overflow = True, "ellipsis"
        table.add_row(
            formatting.clipped(one_line(row.who, 18), "bold"),
            formatting.clipped(one_line(row.engine, 18)),
            *(formatting.clipped(one_line(row.worker or "", 24)) for _ in where),
            row.report_activity,
            "" if row.seconds is None else duration(row.seconds),
            f"+{row.size.added} -{row.size.removed}" if row.size and row.size.files else "",
            usage_in_brief(row.usage) if row.usage and row.seconds is not None else "",
        )
    return table


def _bar(ended: int, total: int) -> Table:
    bar = Table.grid(padding=(0, 1))
    bar.add_row(ProgressBar(total, ended, width=40), f"{ended}/{total} chunks")
    return bar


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
                    print_err(f"its driver is {driver.suspension}")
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
        print_err(event.text)


@contextmanager
def _live(journal: Journal) -> Iterator[Screen]:
    from rich.live import Live

    from cyberined.cli.views import formatting
    from cyberined.workers.progress import DiffSizes

    sizes = DiffSizes()
    with Live(
        console=formatting.console(stderr=True), auto_refresh=False, redirect_stdout=False
    ) as live:

        async def show(events: list[Event]) -> None:
            # The last event of all is printed in full as the command's result.
            for event in events if journal.run.active else events[:-1]:
                live.console.print(
                    formatting.clipped(event.text, "dim"), no_wrap=True, overflow="ellipsis"
                )
            live.update(await run_view(journal, sizes), refresh=True)

        yield show
