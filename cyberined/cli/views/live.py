"""A run in progress: a live table on a terminal, or else one line for each event."""

import asyncio
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple, Self

from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from cyberined.api import phrases
from cyberined.api.client import Client, Event, RunReport
from cyberined.api.phrases import cost_and_tokens
from cyberined.cli.output import print_err
from cyberined.cli.views import formatting
from cyberined.errors import CyberineError
from cyberined.git.diff import Size
from cyberined.model.base import now
from cyberined.model.engine import Usage
from cyberined.model.steps import ChunkResult, JobResult, PlanResult
from cyberined.text import duration, one_line

if TYPE_CHECKING:
    from cyberined.workers.progress import Progress

_MAX_IDLE_LANES = 8
_HEARTBEAT_LATE_SECONDS = 10
_FRAME_SECONDS = 0.2


class _Row(NamedTuple):
    who: str
    engine: str
    activity: Text
    seconds: float | None = None
    size: Size | None = None
    cost: str = ""
    worker: str | None = None


async def run_view(client: Client, run_id: str) -> RenderableType:
    run, steps = await client.get(run_id), await client.progress_of(run_id)
    working = {step.lane or step.name: _working(step) for step in steps}
    plan = run.plan if run.mode == "swarm" else None
    chunks = {chunk.id: chunk for chunk in run.chunks}
    rows = _lanes(plan, chunks, run.jobs, working) if plan else _competitors(run, working)
    elapsed = duration(round((now() - (run.created or now())).total_seconds()))
    cost = _cost(sum((step.job.usage for step in steps if step.job), run.usage))
    parts: list[RenderableType] = [
        Text.assemble(
            (run.id, "bold"),
            f"  {run.mode}  ",
            formatting.state(phrases.standing(run)),
            (f"  {elapsed}  cost {cost}", "dim"),
        )
    ]
    if listed := [*rows, *working.values()]:
        parts.append(_table(listed, "LANE" if plan else "WHO"))
    if plan:
        parts.append(_bar(len(chunks), len(plan.plan.chunks)))
    return Group(*parts)


def _cost(usage: Usage) -> str:
    return cost_and_tokens(usage, usage.tokens)


def _working(step: "Progress") -> _Row:
    job = step.job
    what = (job.chunk or ("" if job.role == "implement" else job.role)) if job else "check"
    activity = ": ".join(filter(None, (what, step.activity))) or "working"
    if step.heard and (silence := (now() - step.heard).total_seconds()) > _HEARTBEAT_LATE_SECONDS:
        activity = f"no heartbeat for {duration(round(silence))}"
    return _Row(
        step.lane or step.name,
        job.engine if job else "",
        formatting.clipped(activity, "cyan"),
        round((now() - step.started).total_seconds()),
        step.size,
        _cost(job.usage) if job else "",
        step.worker,
    )


def _lanes(
    planned: PlanResult,
    ended: dict[str, ChunkResult],
    jobs: Sequence[JobResult],
    working: dict[str, _Row],
) -> Iterator[_Row]:
    """Yield a row for each, taking those that are at work out of `working`."""
    idle = 0
    for number, lane in enumerate(planned.lanes, 1):
        if row := working.pop(str(number), None):
            yield row
        elif (idle := idle + 1) <= _MAX_IDLE_LANES:
            chunk = next((one for one in lane if one not in ended or not ended[one].ok), lane[-1])
            result, own = ended.get(chunk), [job for job in jobs if job.chunk in lane]
            activity = formatting.clipped(f"{chunk}: ").append(
                formatting.state(result.status if result else "waiting")
            )
            cost = _cost(sum((job.usage for job in own), Usage())) if own else ""
            seconds = sum(job.seconds for job in own) if own else None
            yield _Row(str(number), own[-1].engine if own else "", activity, seconds, None, cost)


def _competitors(run: RunReport, working: dict[str, _Row]) -> Iterator[_Row]:
    """Yield a row for each, taking those that are at work out of `working`."""
    finished = {one.name: one for one in run.candidates}
    latest = {job.name: job for job in run.jobs}
    for name, engine in (run.contest.competitors() if run.contest else {}).items():
        if row := working.pop(name, None):
            yield row
        elif one := finished.get(name):
            activity = formatting.state(one.status).append(" ★" if name == run.winner else "")
            size = Size(one.files, one.added, one.removed)
            yield _Row(name, engine, activity, one.seconds, size, cost_and_tokens(one, one.tokens))
        elif job := latest.get(name):
            yield _Row(
                name,
                engine,
                formatting.state("interrupted" if job.was_interrupted else "checking"),
                job.seconds,
                None,
                _cost(job.usage),
            )
        else:
            yield _Row(name, engine, formatting.state("waiting"))


def _table(rows: list[_Row], who: str) -> Table:
    where = ["WORKER"] if any(row.worker for row in rows) else []
    table = formatting.table(who, "ENGINE", *where, "NOW", "TIME", "DIFF", "COST", elastic="NOW")
    for row in rows:
        row.activity.no_wrap, row.activity.overflow = True, "ellipsis"
        table.add_row(
            formatting.clipped(one_line(row.who, 18), "bold"),
            formatting.clipped(one_line(row.engine, 18)),
            *(formatting.clipped(one_line(row.worker or "", 24)) for _ in where),
            row.activity,
            "" if row.seconds is None else duration(row.seconds),
            f"+{row.size.added} -{row.size.removed}" if row.size and row.size.files else "",
            row.cost,
        )
    return table


def _bar(ended: int, total: int) -> Table:
    bar = Table.grid(padding=(0, 1))
    bar.add_row(ProgressBar(total, ended, width=40), f"{ended}/{total} chunks")
    return bar


class ProgressView:
    """Shows on stderr the events after `since` of the run that it is told to follow."""

    def __init__(self, client: Client, since: Event | None) -> None:
        self.run: str | None = None
        self._client, self._seen = client, since
        self._over = asyncio.Event()
        self._was_suspended = False
        self._live: Live | None = None

    def follow(self, run: str) -> None:
        self.run = run
        if sys.stderr.isatty() and not self._live:
            screen = formatting.console(stderr=True)
            self._live = Live(console=screen, auto_refresh=False, redirect_stdout=False)
            self._live.start()

    async def __aenter__(self) -> Self:
        self._task = asyncio.create_task(self._keep_drawing())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._over.set()
        try:
            await self._task
        finally:
            if self._live:
                self._live.stop()

    async def _keep_drawing(self) -> None:
        is_last = False
        while not is_last:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._over.wait(), _FRAME_SECONDS)
            is_last = self._over.is_set()
            # A terminal that has gone, or a record that cannot be read, must not end the run.
            with suppress(OSError, CyberineError):
                if self.run:
                    await self._draw(self.run)

    async def _draw(self, run: str) -> None:
        events = await self._client.events(run, self._seen)
        self._seen = events[-1] if events else self._seen
        if self._live:
            # The last event of all is printed in full as the command's result.
            for event in events if (await self._client.get(run)).active else events[:-1]:
                line = formatting.clipped(event.text, "dim")
                self._live.console.print(line, no_wrap=True, overflow="ellipsis")
            self._live.update(await run_view(self._client, run), refresh=True)
        else:
            for event in events:
                print_err(event.text)
        driver = self._client.driver_of(run)
        is_suspended = driver is not None and driver.is_suspended()
        if driver and is_suspended and not self._was_suspended:
            print_err(f"its driver is {driver.suspension}")
        self._was_suspended = is_suspended
