"""A run's changes."""

from rich.syntax import Syntax

from cyberined.cli.output import say, say_json, tell
from cyberined.cli.views import style
from cyberined.cli.views.candidates import candidates_table
from cyberined.errors import CyberineError, UsageError, suggest
from cyberined.git.changes import diff_text
from cyberined.model.ids import Oid
from cyberined.model.names import FINAL
from cyberined.model.outcomes import ChunkResult, Job
from cyberined.operations.manual import candidate_named, refresh_candidates
from cyberined.runs.journal import Journal
from cyberined.text import harmless


async def print_diff(journal: Journal, name: str | None, *, as_json: bool) -> None:
    await refresh_candidates(journal)
    run, screen = journal.run, style.console()
    candidates = [candidate.model_dump(mode="json") for candidate in run.candidates]
    if name is None and run.candidates:
        if as_json and not run.result:
            return say_json({"id": run.id, "diff": None, "candidates": candidates})
        if not as_json:
            style.print_trimmed(screen, candidates_table(run))
        if not run.result:
            return tell(f"`cyberine diff {run.id} NAME` shows one.")
    old, new = await _sides(journal, name)
    text = await diff_text(journal.repo.git, old, new)
    if as_json:
        say_json({"id": run.id, "from": old, "to": new, "diff": text, "candidates": candidates})
    elif screen.is_terminal:
        coloured = Syntax("", "diff", theme="ansi_dark").highlight(harmless(text))
        screen.print(coloured, soft_wrap=True, end="")
    else:
        say(text, end="")
    return None


async def _sides(journal: Journal, name: str | None) -> tuple[Oid, Oid]:
    run = journal.run
    chunks = {chunk.id: chunk for chunk in await journal.outcomes(ChunkResult)}
    if name in chunks and (commit := chunks[name].commit):
        return (await journal.repo.store.read_commit(commit)).parents[0], commit
    jobs = {job.name: job for job in await journal.outcomes(Job) if job.commit}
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
