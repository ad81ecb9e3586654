"""One run in full."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime

from rich.console import RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text
from rich.tree import Tree

from cyberined.cli.views import formatting
from cyberined.cli.views.diff import candidates_table, matrix_table
from cyberined.cli.views.formatting import money, next_command, spending
from cyberined.daemon.liveness import is_served
from cyberined.model.names import RESULTS
from cyberined.model.run import Run
from cyberined.model.steps import CheckResult, ChunkResult, JobResult, PlanResult
from cyberined.runs.journal import Event, Journal
from cyberined.runs.lock import driver_of
from cyberined.runs.reports import current
from cyberined.system.locks import Holder
from cyberined.text import abbreviate_list, duration, escape_controls, last_lines
from cyberined.workspace.collect import kept_worktrees

_MAX_ROWS = 40
_NEW_TESTS = {
    "fail-at-start": "fail at the start commit, so they show something",
    "pass-at-start": "pass at the start commit too, so they show nothing",
    "inconclusive": "cannot be weighed: the check fails at the start commit without them too",
    "none": "it wrote none",
}
_Section = tuple[str, RenderableType]


async def print_details(journal: Journal) -> None:
    repo, run, screen = journal.repo, await current(journal.repo, journal.run), formatting.console()
    sections: list[_Section] = []
    if planned := await journal.outcomes(PlanResult):
        sections.append(("Plan", plan_graph(planned[-1], await journal.outcomes(ChunkResult))))
    if run.candidates:
        sections.append(("Candidates", candidates_table(run)))
    if run.matrix:
        sections.append(("Cross-examination", matrix_table(run)))
    if kept := kept_worktrees(repo, run.id):
        sections.append(
            ("Worktrees: your edits there count", _pairs({n: str(p) for n, p in kept.items()}))
        )
    sections += _opinions(run, await journal.outcomes(CheckResult))
    if jobs := await journal.outcomes(JobResult):
        sections.append(("Jobs", _jobs(jobs)))
    if refs := await repo.refs(f"{RESULTS}{run.id}/"):
        sections.append(("Kept work", _lines(_ends(list(refs)))))
    sections.append(("Timeline", _timeline(await journal.events())))

    driver, is_ours = driver_of(repo, run.id), run.home == repo.identity
    if is_ours and not driver:
        run = run.with_(waiting_for=None)
    suspended = driver if driver and driver.is_suspended() else None
    screen.print(Text.assemble((run.id, "bold"), " ", formatting.state(run.state)))
    formatting.print_trimmed(screen, Padding.indent(_facts(run, suspended), 2))
    for heading, body in sections:
        screen.print(Text(f"\n{heading}", "bold"))
        formatting.print_trimmed(screen, Padding.indent(body, 2))
    driven = driver is not None or is_served(repo) or not is_ours
    command = suspended.continue_command if suspended else next_command(run, driven=driven)
    screen.print(Text.assemble(("\nNext: ", "bold"), escape_controls(command)))


def plan_graph(planned: PlanResult, results: Sequence[ChunkResult] = ()) -> Tree:
    chunks = {chunk.id: chunk for chunk in planned.plan.chunks}
    ended = {result.id: result for result in results}
    label = f"from {planned.planner}" if planned.planner != "given" else "as given"
    tree = Tree(
        escape_controls(label if planned.planner else f"none came back: {planned.fallback}")
    )
    for number, lane in enumerate(planned.lanes, 1):
        branch = tree.add(f"lane {number}")
        for chunk in map(chunks.__getitem__, lane):
            line = Text.assemble((chunk.id, "bold"), f"  {chunk.title}")
            if chunk.depends_on:
                line.append(f"  ← {abbreviate_list(chunk.depends_on)}", "dim")
            if result := ended.get(chunk.id):
                line.append("  ").append(formatting.state(result.status))
                line.append(f" ({result.engine})" if result.engine else "", "dim")
                line.append(f": {escape_controls(result.detail)}" if result.detail else "")
            else:
                line.append(escape_controls(f"  [{abbreviate_list(chunk.owns_files, 3)}]"), "dim")
            branch.add(line)
    return tree


def _facts(run: Run, suspended: Holder | None) -> Table:
    settings = run.brief.settings if run.brief else None
    escalated = run.contest and run.contest.escalated_because
    return _pairs(
        {
            "task": run.title,
            "mode": f"{run.mode}, escalated from swarm: {escalated}" if escalated else run.mode,
            "target": run.brief.target if run.brief else None,
            "check": (settings.check or "none") if settings else None,
            "winner": run.winner and f"{run.winner}: {run.explanation}",
            "its tests": _NEW_TESTS.get(run.new_tests or ""),
            "merge": "merged, then undone" if run.undone else run.merge,
            "cost": spending(run),
            "doubts": "\n".join(doubt.detail for doubt in run.doubts),
            "notices": "\n".join(run.notices),
            "waiting for": run.waiting_for,
            "driver": suspended.suspension if suspended else None,
            "reason": run.reason,
        }
    )


def _opinions(run: Run, checks: Sequence[CheckResult]) -> Iterator[_Section]:
    if analysis := run.analysis:
        letters = ", ".join(f"{letter} is {name}" for letter, name in analysis.letters.items())
        topics = analysis.model_dump(exclude={"engine", "letters"})
        texts = {topic.replace("_", " "): text for topic, text in topics.items()}
        yield escape_controls(f"Judge: {analysis.engine} ({letters})"), _pairs(texts)
    if review := run.review:
        yield (
            escape_controls(f"Review by {review.engine}: {review.verdict}"),
            _lines([review.text.strip()]),
        )
    if checks and not checks[-1].ok and run.state != "completed":
        yield escape_controls(checks[-1].summary()), _lines([last_lines(checks[-1].output, 20)])


def _jobs(jobs: Sequence[JobResult]) -> Table:
    table = formatting.table("JOB", "ENGINE", "TIME", "TOKENS", "COST", "END", elastic="END")
    for job in jobs[-_MAX_ROWS:]:
        table.add_row(
            formatting.clipped(job.name),
            formatting.clipped(job.engine),
            duration(job.seconds),
            "unknown" if job.usage.tokens is None else f"{job.usage.tokens:,}",
            money(job.usage.cost_usd),
            Text(escape_controls(job.failure.detail), "red")
            if job.failure
            else formatting.state("done"),
        )
    if len(jobs) > _MAX_ROWS:
        table.caption, table.caption_justify = f"the last {_MAX_ROWS}; --json has all", "left"
    return table


def _timeline(events: Sequence[Event]) -> Text:
    lines = [f"{datetime.fromtimestamp(event.time):%H:%M:%S}  {event.text}" for event in events]
    return formatting.clipped("\n".join(_ends(lines)))


def _ends(lines: list[str]) -> list[str]:
    half = _MAX_ROWS // 2
    if len(lines) <= _MAX_ROWS:
        return lines
    return [*lines[:half], f"… {len(lines) - _MAX_ROWS} more …", *lines[-half:]]


def _lines(lines: Sequence[str]) -> Text:
    return Text(escape_controls("\n".join(lines)), overflow="fold")


def _pairs(pairs: Mapping[str, str | None]) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", no_wrap=True)
    table.add_column(overflow="fold")
    for name, text in pairs.items():
        if text:
            table.add_row(escape_controls(name), _lines([text]))
    return table
