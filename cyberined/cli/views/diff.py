"""Candidates side by side, and the diff of one of them or of a result."""

from rich.syntax import Syntax
from rich.table import Table

from cyberined.api.contest import candidate_named, refresh_candidates
from cyberined.cli.output import print_err, print_json, print_out
from cyberined.cli.views import formatting
from cyberined.cli.views.formatting import money
from cyberined.errors import CyberineError, UsageError, suggest
from cyberined.git.diff import diff_text, with_changes
from cyberined.git.snapshot import missing_files
from cyberined.model.candidates import majority_failures, survivors
from cyberined.model.decision import TAKES
from cyberined.model.names import FINAL, Oid
from cyberined.model.run import Run
from cyberined.model.steps import ChunkResult, JobResult
from cyberined.runs.journal import Journal
from cyberined.text import abbreviate_list, duration, escape_controls


def candidates_table(run: Run) -> Table:
    table = formatting.table(
        "CANDIDATE", "CHECK", "FILES", "LINES", "TIME", "COST", elastic="CHECK"
    )
    out = run.matrix.keys() - survivors(run.matrix) if run.matrix else set()
    for one in run.candidates:
        table.add_row(
            formatting.clipped(f"{one.name} ★" if one.name == run.winner else one.name, "bold"),
            formatting.state(f"{one.standing}, out" if one.name in out else one.standing),
            str(one.files),
            f"+{one.added} -{one.removed}",
            duration(one.seconds),
            money(one.cost_usd),
        )
    return table


def matrix_table(run: Run) -> Table:
    authors = [name for name in run.matrix if any(name in row for row in run.matrix.values())]
    table = formatting.table(
        "CODE OF", *(escape_controls(f"{name}'s tests") for name in authors), "SO", elastic="SO"
    )
    standing = survivors(run.matrix)
    for name, row in run.matrix.items():
        if name not in standing:
            failed = abbreviate_list(majority_failures(run.matrix, name))
            so = f"out: fails what most pass ({failed})"
        elif name == run.winner:
            so = f"★ wins: {run.explanation}"
        else:
            so = "stays in"
        cells = (formatting.state(row.get(author, "own")) for author in authors)
        table.add_row(formatting.clipped(name, "bold"), *cells, escape_controls(so))
    return table


async def print_diff(journal: Journal, name: str | None, *, as_json: bool) -> None:
    await refresh_candidates(journal)
    run, screen = journal.run, formatting.console()
    candidates = [candidate.model_dump(mode="json") for candidate in run.candidates]
    if name is None and run.candidates:
        if as_json and not run.result:
            return print_json({"id": run.id, "diff": None, "candidates": candidates})
        if not as_json:
            formatting.print_trimmed(screen, candidates_table(run))
        if not run.result:
            return print_err(f"`cyberine diff {run.id} NAME` shows one.")
    old, new = await _sides(journal, name)
    doubts = run.doubts if new == run.work else ()
    doubts += tuple(doubt for one in run.candidates if one.commit == new for doubt in one.doubts)
    ignored = [doubt for doubt in doubts if doubt.kind in TAKES["ignored"] and not run.landed]
    missing = await missing_files(journal.repo.git, new, ignored)
    # With the ignored files, as `land` would take them.
    shown = await with_changes(journal.repo.git, new, missing) if missing else new
    text = await diff_text(journal.repo.git, old, shown)
    if as_json:
        print_json({"id": run.id, "from": old, "to": new, "diff": text, "candidates": candidates})
    elif screen.is_terminal:
        coloured = Syntax("", "diff", theme="ansi_dark").highlight(escape_controls(text))
        screen.print(coloured, soft_wrap=True, end="")
    else:
        print_out(text, end="")
    return None


async def _sides(journal: Journal, name: str | None) -> tuple[Oid, Oid]:
    run = journal.run
    chunks = {chunk.id: chunk for chunk in await journal.outcomes(ChunkResult)}
    if name in chunks and (commit := chunks[name].commit):
        return (await journal.repo.store.read_commit(commit)).parents[0], commit
    jobs = {job.name: job for job in await journal.outcomes(JobResult) if job.commit}
    if name in jobs and name not in (one.name for one in run.candidates):
        return jobs[name].start, jobs[name].tip
    if name is not None and name != FINAL:
        if not run.contest:
            done = [chunk.id for chunk in chunks.values() if chunk.commit]
            hint = suggest(name, done, kind="chunks") if done else f"See `cyberine show {run.id}`."
            raise UsageError(f"run {run.id} has no finished chunk '{name}'", hint=hint)
        return run.contest.start, candidate_named(run, name).commit or run.contest.start
    if not (run.brief and run.work):
        raise CyberineError(f"run {run.id} has no result", hint=f"See `cyberine show {run.id}`.")
    return run.brief.base, run.work
