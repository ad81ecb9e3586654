"""The views of one run: `show`, `diff` and a dry run."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from rich.console import RenderableType
from rich.padding import Padding
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text
from rich.tree import Tree

from cyberined.api import phrases
from cyberined.api.client import Client, Event, RunReport
from cyberined.api.phrases import spending
from cyberined.cli.output import print_err, print_json, print_notices, print_out
from cyberined.cli.views import backlog, formatting
from cyberined.model.evidence import Dispute, SuiteSummary
from cyberined.model.parsing import to_toml
from cyberined.model.steps import ChunkResult, JobResult, PlanResult, unfinished_work
from cyberined.text import abbreviate_list, duration, escape_controls, last_lines, one_line

if TYPE_CHECKING:
    from cyberined.api.submit import Preview

_MAX_ROWS = 40
_Section = tuple[str, RenderableType]


async def print_details(client: Client, run: RunReport) -> None:
    if run.created is None:
        print_out(str(run.reason))
        return
    screen, sections = formatting.console(), list[_Section]()
    if run.notes:
        sections.append(("Notes", _lines(run.notes)))
    if run.items:
        sections.append(("Items, in order", backlog.item_list(run.items, screen.width - 2)))
    if run.plan:
        heading = f"Plan: {phrases.plan_outcome(run)}"
        sections.append((heading, _plan_graph(run.plan, run.chunks)))
    if run.candidates:
        sections.append(("Candidates", await _candidates(client, run)))
    if run.matrix:
        sections.append(("Cross-examination", _matrix(run)))
    if run.disputes:
        sections.append(("Disputed tests", _disputes(run.disputes)))
    if kept := {name: str(path) for name, path in run.worktrees.items()}:
        sections.append(("Worktrees: your edits there count", _pairs(kept)))
    sections += _opinions(run)
    if names := [one.name for one in run.artifacts]:
        heading = f"Artifacts, which `cyberine artifacts {run.id}` writes out"
        sections.append((heading, _lines(_ends(names))))
    if run.jobs:
        sections.append(("Jobs", _jobs(run.jobs)))
    if refs := await client.kept_refs(run.id):
        sections.append(("Kept work", _lines(_ends(list(refs)))))
    sections.append(("Timeline", _timeline(await client.events(run.id))))
    screen.print(Text.assemble((run.id, "bold"), " ", formatting.state(run.standing)))
    formatting.print_trimmed(screen, Padding.indent(_facts(run), 2))
    for heading, body in sections:
        screen.print(Text(f"\n{heading}", "bold"))
        formatting.print_trimmed(screen, Padding.indent(body, 2))
    if run.next != f"cyberine show {run.id}":
        screen.print(Text.assemble(("\nNext: ", "bold"), escape_controls(run.next or "")))


async def print_diff(
    client: Client, run: RunReport, name: str | None, *, turn: int | None = None, as_json: bool
) -> None:
    screen = formatting.console()
    candidates = [one.model_dump(mode="json") for one in run.candidates]
    about: dict[str, object] = {"id": run.id, "candidates": candidates}
    if name is None and run.candidates and not run.active and (cut := unfinished_work(run.jobs)):
        print_err(
            f"`cyberine diff {run.id} NAME` shows unfinished work of {abbreviate_list([*cut])}."
        )
    if name is None and turn is None and run.candidates:
        if as_json and not run.result:
            return print_json(about | {"diff": None})
        if not as_json:
            formatting.print_trimmed(screen, await _candidates(client, run))
        if not run.result:
            return print_err(f"`cyberine diff {run.id} NAME` shows one.")
    old, new, text, is_unfinished, *_ = await client.diff(run.id, name, turn=turn)
    if as_json:
        about |= {"from": old, "to": new, "diff": text, "unfinished": is_unfinished}
        return print_json(about)
    if is_unfinished:
        print_err("This work is unfinished, and does not land as it is. Its agent goes on from it.")
    if screen.is_terminal:
        coloured = Syntax("", "diff", theme="ansi_dark").highlight(escape_controls(text))
        return screen.print(coloured, soft_wrap=True, end="")
    return print_out(text, end="")


def print_preview(preview: "Preview", *, as_json: bool) -> None:
    """Print a dry run. All that goes to stdout can be edited, and given back with `--plan`."""
    about = preview.to_json()
    print_notices(preview.warnings)
    if preview.plan:
        formatting.print_trimmed(formatting.console(stderr=True), _plan_graph(preview.plan))
    if as_json:
        print_json(about)
    elif preview.plan:
        plan = preview.plan.plan.model_dump()
        rest = to_toml({key: value for key, value in about.items() if key not in plan})
        print_out(
            "# For your information: --plan reads none of this. Flags and settings decide it."
        )
        print_out(textwrap.indent(rest, "# ") + f"\n{to_toml(plan)}", end="")
    else:
        print_out(to_toml(about), end="")


async def _candidates(client: Client, run: RunReport) -> Table:
    table = formatting.table(
        "CANDIDATE", "CHECK", "FILES", "LINES", "TIME", "COST", elastic="CHECK"
    )
    edited = await client.edited_candidates(run.id) if run.worktrees else {}
    for one in run.candidates:
        files, added, removed = edited.get(one.name, (one.files, one.added, one.removed))
        table.add_row(
            formatting.clipped(f"{one.name} ★" if one.name == run.winner else one.name, "bold"),
            formatting.state("unchecked, edited" if one.name in edited else one.status),
            str(files),
            f"+{added} -{removed}",
            duration(one.seconds),
            phrases.cost(one),
        )
    return table


def _matrix(run: RunReport) -> Table:
    authors = [name for name in run.matrix if any(name in row for row in run.matrix.values())]
    table = formatting.table("CODE OF", *(escape_controls(f"{name}'s tests") for name in authors))
    for name, row in run.matrix.items():
        cells = (formatting.state(row.get(author, "own")) for author in authors)
        table.add_row(formatting.clipped(name, "bold"), *cells)
    return table


def _disputes(disputes: Sequence[Dispute]) -> Text:
    lines = []
    for one in disputes:
        failed_by, ruling = ", ".join(one.failed_by) or "none now", one.ruling or "no ruling"
        lines += [one_line(one.test), f"  by {one.author}; failed by {failed_by}; {ruling}"]
    return _lines(lines)


def _tests(tests: SuiteSummary) -> str:
    lists = tests.model_dump(exclude={"passed"}, exclude_defaults=True)
    named = (f"{key.replace('_', ' ')}: {abbreviate_list(names)}" for key, names in lists.items())
    return "\n".join([f"{tests.passed:,} passed", *named])


def _plan_graph(planned: PlanResult, results: Sequence[ChunkResult] = ()) -> Tree:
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


def _facts(run: RunReport) -> Table:
    escalated = run.contest and run.contest.escalated_because
    mode = f"{run.mode}, escalated from swarm: {escalated}" if escalated else run.mode
    is_counted = run.standing in ("finished", "unfinished")  # its reason has the progress
    # The notices that repeat the planner's questions are left out, as the items show those.
    asked = tuple(filter(None, (one.planner_question for one in run.items)))
    return _pairs(
        {
            "backlog" if run.is_backlog else "task": run.title,
            "progress": phrases.progress(run.progress) if run.progress and not is_counted else None,
            "first": None if is_counted else phrases.best_decision(run),
            "order": run.order,
            "item of": run.backlog,
            "stands on": ", ".join(run.stands_on),
            "attached": ", ".join(PurePosixPath(path).name for path in run.attached),
            "mode": mode,
            "requester": run.requester,
            "issue": f"#{run.issue}" if run.issue else None,
            "queue": f"position {run.position}" if run.position else None,
            "target": run.target,
            "pull request": run.pull_request,
            "check": run.target and (run.check or "none"),
            "in place of": run.replaced_check,
            "tests": _tests(run.tests) if run.tests else None,
            "winner": run.winner and f"{run.winner}: {run.explanation}",
            "its tests": phrases.NEW_TESTS.get(run.new_tests or ""),
            "merge": "merged, then undone" if run.undone else run.merge,
            "size": phrases.size(run.size) if run.size else None,
            "cost": spending(run),
            "doubtful": run.doubtful,
            "doubts": None if run.doubtful else "\n".join(doubt.detail for doubt in run.doubts),
            "denied": "\n".join(run.denied),
            "notices": "\n".join(one for one in run.notices if not one.endswith(asked)),
            "follows": run.follows,
            "review": run.not_reviewed and f"none: {run.not_reviewed}",
            "phase": run.phase,
            "waiting for": run.waiting_for,
            "driver": run.driver.suspension if run.driver and run.suspended else None,
            "reason": run.reason,
            "accepts": ", ".join(dict.fromkeys(action.verb for action in run.actions)),
        }
    )


def _opinions(run: RunReport) -> Iterator[_Section]:
    checks = run.checks
    if run.summary:
        yield "The agent's last message", _lines([run.summary])
    if run.instructions:
        yield "You said", _lines([one.text for one in run.instructions])
    if analysis := run.analysis:
        letters = ", ".join(f"{letter} is {name}" for letter, name in analysis.letters.items())
        topics = analysis.model_dump(exclude={"engine", "letters"})
        texts = {topic.replace("_", " "): text for topic, text in topics.items()}
        yield escape_controls(f"Judge: {analysis.engine} ({letters})"), _pairs(texts)
    if review := run.review:
        yield (
            escape_controls(f"Review by {review.engine}: {review.outcome}"),
            _lines([review.text.strip()]),
        )
    if closing := run.closing_review:
        yield (
            escape_controls(f"Closing review by {closing.engine}"),
            _lines([phrases.closing_verdict(closing)]),
        )
    if checks and not checks[-1].ok and run.state != "completed":
        yield escape_controls(checks[-1].describe()), _lines([last_lines(checks[-1].output, 20)])


def _jobs(jobs: Sequence[JobResult]) -> Table:
    table = formatting.table("JOB", "ENGINE", "TIME", "TOKENS", "COST", "END", elastic="END")
    for job in jobs[-_MAX_ROWS:]:
        table.add_row(
            formatting.clipped(job.name),
            formatting.clipped(job.engine),
            duration(job.seconds),
            "unknown" if job.usage.tokens is None else f"{job.usage.tokens:,}",
            phrases.cost(job.usage),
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
    """Leave out the middle of a long list."""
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
