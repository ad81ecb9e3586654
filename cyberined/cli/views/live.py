"""A run as it stands this moment: a row for each lane or competitor."""

from collections.abc import Iterator
from typing import NamedTuple

from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from cyberined.cli.views import style
from cyberined.cli.views.words import usage_in_brief
from cyberined.git.changes import Size
from cyberined.model.base import now
from cyberined.model.engine import Usage
from cyberined.model.outcomes import ChunkResult, Job, Planned
from cyberined.model.run import Run
from cyberined.runs.journal import Journal
from cyberined.runs.wheel import is_driven
from cyberined.text import duration, one_line
from cyberined.workers.progress import Progress, Sizes, at_work

_MOST_IDLE_LANES = 8
_NEWS_IS_DUE_SECONDS = 10


class _Row(NamedTuple):
    who: str
    engine: str
    doing: Text
    seconds: float | None = None
    size: Size | None = None
    usage: Usage | None = None
    worker: str | None = None


async def run_view(journal: Journal, sizes: Sizes | None = None) -> RenderableType:
    run, sizes = journal.run, sizes or Sizes()
    steps = await at_work(journal.repo, run.id, sizes)
    working = {step.lane or step.name: _working(step) for step in steps}
    planned = await journal.outcomes(Planned) if run.mode == "swarm" else []
    chunks = {chunk.id: chunk for chunk in await journal.outcomes(ChunkResult)}
    jobs = await journal.outcomes(Job)
    rows = list(
        _lanes(planned[-1], chunks, jobs, working) if planned else _competitors(run, jobs, working)
    )

    spent = sum((step.job.usage for step in steps if step.job), run.usage)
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


def _working(step: Progress) -> _Row:
    job = step.job
    what = (job.chunk or ("" if job.role == "implement" else job.role)) if job else "check"
    doing = ": ".join(filter(None, (what, step.activity))) or "working"
    if step.heard and (silence := (now() - step.heard).total_seconds()) > _NEWS_IS_DUE_SECONDS:
        doing = f"no news for {duration(round(silence))}"
    return _Row(
        step.lane or step.name,
        job.engine if job else "",
        style.clipped(doing, "cyan"),
        round((now() - step.started).total_seconds()),
        step.size,
        job.usage if job else None,
        step.worker,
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
            yield _Row(name, engine, doing, one.seconds, size, one.usage)
        elif job := latest.get(name):
            yield _Row(
                name,
                engine,
                style.state("interrupted" if job.was_interrupted else "checking"),
                job.seconds,
                None,
                job.usage,
            )
        else:
            yield _Row(name, engine, style.state("waiting"))


def _table(rows: list[_Row], who: str) -> Table:
    where = ["WORKER"] if any(row.worker for row in rows) else []
    table = style.table(who, "ENGINE", *where, "NOW", "TIME", "DIFF", "COST", elastic="NOW")
    for row in rows:
        row.doing.no_wrap, row.doing.overflow = True, "ellipsis"
        table.add_row(
            style.clipped(one_line(row.who, 18), "bold"),
            style.clipped(one_line(row.engine, 18)),
            *(style.clipped(one_line(row.worker or "", 24)) for _ in where),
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
