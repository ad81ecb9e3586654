"""A run as it stands this moment: a row for each lane or competitor."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from cyberined.cli.views import style
from cyberined.cli.views.words import usage_in_brief
from cyberined.git.changes import Size
from cyberined.git.snapshot import size_so_far
from cyberined.model.base import now
from cyberined.model.engine import Usage
from cyberined.model.outcomes import ChunkResult, Job, Planned
from cyberined.model.run import Run
from cyberined.runs.journal import Journal
from cyberined.runs.wheel import is_driven
from cyberined.text import duration, one_line
from cyberined.workers.pool import Lease, Pool, Slot

_MOST_IDLE_LANES = 8


class _Row(NamedTuple):
    who: str
    engine: str
    doing: Text
    seconds: float | None = None
    size: Size | None = None
    usage: Usage | None = None


class Sizes:
    """The size of each working agent's diff. Measuring takes at most a twentieth of the time."""

    def __init__(self) -> None:
        self._known: dict[tuple[Path, str], tuple[float, Size | None]] = {}

    async def of(self, slot: Slot, lease: Lease) -> Size | None:
        key, began = (slot.folder, lease.ticket.key), time.monotonic()
        if began >= self._known.get(key, (0, None))[0]:
            size = await size_so_far(slot.worktree, lease.provided)
            self._known[key] = (began + max(2, 20 * (time.monotonic() - began)), size)
        return self._known[key][1]


async def run_view(journal: Journal, sizes: Sizes | None = None) -> RenderableType:
    run, sizes = journal.run, sizes or Sizes()
    leases = list(Pool(journal.repo).at_work(run.id))
    working = {
        lease.lane or lease.job.name: _working(lease, await sizes.of(slot, lease))
        for slot, lease in leases
    }
    planned = await journal.outcomes(Planned) if run.mode == "swarm" else []
    chunks = {chunk.id: chunk for chunk in await journal.outcomes(ChunkResult)}
    jobs = await journal.outcomes(Job)
    rows = list(
        _lanes(planned[-1], chunks, jobs, working) if planned else _competitors(run, jobs, working)
    )

    spent = sum((lease.job.usage for _, lease in leases), run.usage)
    parts: list[RenderableType] = [_heading(journal, spent)]
    if rows := rows + list(working.values()):
        parts.append(_table(rows, "LANE" if planned else "WHO"))
    if planned:
        parts.append(_bar(len(chunks), len(planned[-1].plan.chunks)))
    return Group(*parts)


def _heading(journal: Journal, spent: Usage) -> Text:
    run = journal.run
    no_driver = (
        run.active and run.home == journal.repo.identity and not is_driven(journal.repo, run.id)
    )
    elapsed = duration(round((now() - run.created).total_seconds()))
    return Text.assemble(
        (run.id, "bold"),
        f"  {run.mode}  ",
        style.state(f"{run.state}, no driver" if no_driver else run.state),
        (f"  {elapsed}  cost {usage_in_brief(spent)}", "dim"),
    )


def _working(lease: Lease, size: Size | None) -> _Row:
    job = lease.job
    what = job.chunk or ("" if job.role == "implement" else job.role)
    doing = ": ".join(filter(None, (what, lease.activity))) or "working"
    seconds = round((now() - job.started).total_seconds())
    return _Row(
        lease.lane or job.name,
        job.engine,
        style.clipped(doing, "cyan"),
        seconds,
        size,
        job.usage,
    )


def _lanes(
    planned: Planned, ended: dict[str, ChunkResult], jobs: list[Job], working: dict[str, _Row]
) -> Iterator[_Row]:
    """Takes the rows that it uses out of `working`."""
    idle = 0
    for number, lane in enumerate(planned.lanes, 1):
        if row := working.pop(str(number), None):
            yield row
        elif (idle := idle + 1) <= _MOST_IDLE_LANES:
            chunk = next((one for one in lane if one not in ended or not ended[one].ok), lane[-1])
            result, own = ended.get(chunk), [job for job in jobs if job.chunk in lane]
            doing = style.clipped(f"{chunk}: ").append(
                style.state(result.status if result else "waiting")
            )
            cost = sum((job.usage for job in own), Usage())
            seconds = sum(job.seconds for job in own) if own else None
            yield _Row(str(number), own[-1].engine if own else "", doing, seconds, None, cost)


def _competitors(run: Run, jobs: list[Job], working: dict[str, _Row]) -> Iterator[_Row]:
    """Takes the rows that it uses out of `working`."""
    settled, latest = {one.name: one for one in run.candidates}, {job.name: job for job in jobs}
    for name, engine in (run.contest.competitors() if run.contest else {}).items():
        if row := working.pop(name, None):
            yield row
        elif one := settled.get(name):
            doing = style.state(one.standing).append(" ★" if name == run.winner else "")
            size = Size(one.files, one.added, one.removed)
            yield _Row(
                name,
                engine,
                doing,
                one.seconds,
                size,
                Usage(input_tokens=one.tokens, cost_usd=one.cost_usd),
            )
        elif job := latest.get(name):
            yield _Row(
                name,
                engine,
                style.state(
                    "interrupted"
                    if job.failure and job.failure.kind == "interrupted"
                    else "checking"
                ),
                job.seconds,
                None,
                job.usage,
            )
        else:
            yield _Row(name, engine, style.state("waiting"))


def _table(rows: list[_Row], who: str) -> Table:
    table = style.table(who, "ENGINE", "NOW", "TIME", "DIFF", "COST", elastic="NOW")
    for row in rows:
        row.doing.no_wrap, row.doing.overflow = True, "ellipsis"
        table.add_row(
            style.clipped(one_line(row.who, 18), "bold"),
            style.clipped(one_line(row.engine, 18)),
            row.doing,
            "" if row.seconds is None else duration(row.seconds),
            f"+{row.size.added} -{row.size.removed}" if row.size and row.size.files else "",
            usage_in_brief(row.usage) if row.usage and row.seconds is not None else "",
        )
    return table


def _bar(ended: int, total: int) -> Table:
    bar = Table.grid(padding=(0, 1))
    bar.add_row(ProgressBar(total, ended, width=40), f"{ended}/{total} chunks")
    return bar
