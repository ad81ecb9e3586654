"""A run in progress: a live table on a terminal, or else one line for each event."""

import asyncio
import sys
import time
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
_FRAME_SECONDS, _MAX_FRAME_SECONDS = 0.2, 5


class _Row(NamedTuple):
    who: str
    engine: str
    activity: Text
    seconds: float | None = None
    size: Size | None = None
    cost: str = ""
    worker: str | None = None


async def run_view(client: Client, run: RunReport) -> RenderableType:
    steps = await client.progress_of(run.id)
    working = {step.lane or step.name: _working(step) for step in steps}
    plan = run.plan if run.mode == "swarm" else None
    chunks = {chunk.id: chunk for chunk in run.chunks}
    rows = _lanes(plan, chunks, run.jobs, working) if plan else _competitors(run, working)
    elapsed = duration(round((now() - (run.created or now())).total_seconds()))
    cost = _cost(sum((step.job.usage for step in steps if step.job), run.usage))
    cost = phrases.cost(run.progress) if run.progress else cost
    parts: list[RenderableType] = [
        Text.assemble(
            (run.id, "bold"),
            f"  {'backlog' if run.is_backlog else run.mode}  ",
            formatting.state(phrases.standing(run)),
            (f"  {elapsed}  cost {cost}", "dim"),
        )
    ]
    if listed := [*rows, *working.values()]:
        parts.append(_table(listed, "LANE" if plan else "WHO"))
    if plan:
        total = len(plan.plan.chunks)
        parts.append(_bar(len(chunks), total, f"{len(chunks)}/{total} chunks"))
    if run.progress:
        parts.append(
            _bar(run.progress.done, run.progress.items, phrases.progress(run.progress), 20)
        )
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
    """Yield a row for each lane. The rows of those at work are removed from `working`."""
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
    """Yield a row for each competitor. The rows of those at work are removed from `working`."""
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


def _bar(ended: int, total: int, words: str, width: int = 40) -> Table:
    bar = Table.grid(padding=(0, 1))
    bar.add_row(ProgressBar(total, ended, width=width), words)
    return bar


class ProgressView:
    """Shows on stderr the events after `since` of the run that it is told to follow."""

    def __init__(self, client: Client, since: Event | None) -> None:
        self.run: str | None = None
        self._client, self._seen = client, since
        self._over = asyncio.Event()
        self._was_suspended = False
        self._live: Live | None = None
        self._is_backlog: bool | None = None
        self._news: dict[str, str | None] | None = None
        """By a backlog's item, the latest line that was printed about it."""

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
        is_last, pause = False, _FRAME_SECONDS
        while not is_last:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._over.wait(), pause)
            is_last, began = self._over.is_set(), time.monotonic()
            # A terminal that has gone, or a record that cannot be read, must not end the run.
            with suppress(OSError, CyberineError):
                if self.run:
                    await self._draw(self.run)
            # A long backlog takes a while to read, and its items need the machine.
            pause = min(max(_FRAME_SECONDS, 4 * (time.monotonic() - began)), _MAX_FRAME_SECONDS)

    async def _draw(self, run: str) -> None:
        events = await self._client.events(run, self._seen)
        self._seen = events[-1] if events else self._seen
        lines = [event.text for event in events]
        if self._live or self._is_backlog is not False:
            report = await self._client.get(run)
            self._is_backlog = report.is_backlog
            # The last event of all is printed in full as the command's result.
            lines = lines if report.active or not (self._live or report.is_backlog) else lines[:-1]
            lines = [*self._news_of_items(report), *lines]
            if self._live:
                self._live.update(await run_view(self._client, report), refresh=True)
        for line in lines:
            if self._live:
                text = formatting.clipped(line, "dim")
                self._live.console.print(text, no_wrap=True, overflow="ellipsis")
            else:
                print_err(line)
        driver = self._client.driver_of(run)
        is_suspended = driver is not None and driver.is_suspended()
        if driver and is_suspended and not self._was_suspended:
            print_err(f"its driver is {driver.suspension}")
        self._was_suspended = is_suspended

    def _news_of_items(self, run: RunReport) -> list[str]:
        """Say how far a backlog is, and from then on what has happened to its items."""
        if not run.progress:
            return []
        before, self._news = self._news, {one.id: phrases.item_news(one) for one in run.items}
        if before is None:
            return [phrases.progress(run.progress)] if run.active and not self._live else []
        return [
            one_line(new, 300) for one, new in self._news.items() if new and new != before.get(one)
        ]
