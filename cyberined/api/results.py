"""Reading what a run produced: its diffs and artifacts; and applying its result to a checkout."""

import os
from pathlib import Path
from typing import NamedTuple

from cyberined.config.files import read_user_settings
from cyberined.errors import CyberineError, UsageError, suggest
from cyberined.git.branch_update import change_files
from cyberined.git.checkout import BusyError, has_applied, head_of, top_of
from cyberined.git.command import Git
from cyberined.git.commits import graft
from cyberined.git.diff import Size, changes, diff_text, read_files
from cyberined.git.leftovers import as_it_would_land
from cyberined.git.repository import Repository
from cyberined.git.snapshot import diff_if_edited
from cyberined.model.artifacts import ARTIFACTS_DIRECTORY
from cyberined.model.names import FINAL, Oid
from cyberined.model.run import Run
from cyberined.model.steps import JobResult, Setup, unfinished_work
from cyberined.model.wording import is_a_backlog
from cyberined.runs.backlogs import on_target, runs_named
from cyberined.runs.journal import Journal
from cyberined.system.files import remove_tree, write_atomically
from cyberined.system.tasks import in_thread
from cyberined.text import abbreviate_list
from cyberined.workers.local import LocalWorker
from cyberined.workspace.checkout_files import secrets_of
from cyberined.workspace.kept_files import kept_files_of
from cyberined.workspace.pool import Pool


async def read_artifacts(repo: Repository, run: Run, name: str | None) -> dict[str, bytes]:
    """Read a run's artifacts by their names: all of them, or the one that is named."""
    wanted = [one for one in run.work.artifacts if name in (None, one.name)]
    if name and not wanted:
        raise UsageError(
            f"run {run.id} has no such artifact", hint=f"See `cyberine show {run.id}`."
        )
    contents = await read_files(repo.git, [(one.commit, one.path) for one in wanted])
    if None in contents:
        fact = f"this repository lacks artifacts of {run.id}"
        raise CyberineError(fact, hint="If the run is a remote's, `cyberine sync` fetches them.")
    return {one.name: content or b"" for one, content in zip(wanted, contents, strict=True)}


async def save_artifacts(repo: Repository, run: Run, directory: Path | None) -> list[Path]:
    """Write a run's artifacts to files, by default beside the others that `gc` removes with it."""
    files = await read_artifacts(repo, run, None)
    if files and directory is None:
        repo.claim_state_dir()
        directory = kept_files_of(repo, run.id) / ARTIFACTS_DIRECTORY
        await in_thread(remove_tree, directory)
    paths = {Path(directory or "", name): content for name, content in files.items()}
    if taken := next(filter(os.path.lexists, paths), None):
        raise UsageError(f"{taken} exists already", hint="Name another directory.")
    for path, content in paths.items():
        write_atomically(path, content)
    return list(paths)


class Diff(NamedTuple):
    old: Oid
    new: Oid | None
    """None for a worktree with edits that are in no commit yet."""
    text: str
    is_unfinished: bool = False
    """Whether it is the work of an agent that was cut off, which no command lands."""


async def diff(journal: Journal, name: str | None) -> Diff:
    """Compare the result, or a candidate, a chunk or a job, with what it started from."""
    git, run = journal.repo.git, journal.run
    if run.backlog:
        raise is_a_backlog(run)
    if job := await _unfinished(journal, name):
        return Diff(job.start, job.tip, await diff_text(git, job.start, job.tip), True)
    if not (run.admitted and (run.latest_work or name not in (None, FINAL))):
        raise CyberineError(f"run {run.id} has no result", hint=f"See `cyberine show {run.id}`.")
    old, new = await _sides(journal, run, name)
    if name and run.work.contest and (edits := await uncollected_edits(journal)):
        by_name = {edited.lower(): text for edited, (_, text) in edits.items()}
        if name.lower() in by_name:
            return Diff(old, None, by_name[name.lower()])
    doubts = run.doubts if new == run.latest_work else ()
    doubts += tuple(
        doubt for one in run.work.candidates if one.commit == new for doubt in one.doubts
    )
    shown = new if run.landed else await as_it_would_land(git, new, doubts)
    return Diff(old, new, await diff_text(git, old, shown))


async def _unfinished(journal: Journal, name: str | None) -> JobResult | None:
    """Find the named agent's work if it was cut off; with no name, if the run has no other."""
    run = journal.run
    if run.state == "completed" or (name is None and run.latest_work):
        return None
    jobs = unfinished_work(await journal.results(JobResult))
    if name is None and len(jobs) > 1:
        raise CyberineError(
            f"run {run.id} has no result, but unfinished work of {abbreviate_list(list(jobs))}",
            hint=f"`cyberine diff {run.id} NAME` shows one.",
        )
    return next((job for job in jobs.values() if name in (None, job.name, job.chunk)), None)


async def uncollected_edits(journal: Journal) -> dict[str, tuple[Size, str]]:
    """Return, by candidate, the size and the diff of each kept worktree that has been edited."""
    repo, run, found = journal.repo, journal.run, {}
    for slot, lease in Pool(repo).leases(run.id):
        if run.work.contest and lease.kept_at and lease.lane and slot.worktree.path.is_dir():
            outputs, start = lease.setup_outputs, run.work.contest.start
            if edits := await diff_if_edited(slot.worktree, outputs, lease.kept_at, start):
                secrets = await secrets_of(repo, read_user_settings().user_only)
                found[lease.lane] = edits[0], secrets.redact_text(edits[1])
    return found


async def _sides(journal: Journal, run: Run, name: str | None) -> tuple[Oid, Oid]:
    chunks = {chunk.id: chunk.commit for chunk in (await journal.chunks()).values()}
    if name and (commit := chunks.get(name)):
        return (await journal.repo.store.read_commit(commit)).parents[0], commit
    jobs = {job.name: job for job in await journal.results(JobResult) if job.commit}
    if name in jobs and name not in (one.name for one in run.work.candidates):
        return jobs[name].start, jobs[name].tip
    if name is None or name == FINAL:
        return run.config.base, run.latest_work or run.config.base
    if not run.work.contest:
        done = [chunk for chunk, commit in chunks.items() if commit]
        hint = suggest(name, done, kind="chunks") if done else f"See `cyberine show {run.id}`."
        raise UsageError(f"run {run.id} has no finished chunk '{name}'", hint=hint)
    return run.work.contest.start, run.candidate(name).commit or run.work.contest.start


async def apply(journal: Journal, here: Git) -> list[str]:
    """Write all of the run's changes or none, never over the user's. Return the changed paths."""
    if journal.run.backlog:
        raise is_a_backlog(journal.run)
    run, result = journal.run, journal.run.decided.commit
    top, head = await top_of(here), await head_of(here)
    if not (top and head):
        raise UsageError("no commit is checked out here", hint="Use `cyberine land`.")
    below = await runs_named(journal.repo, run.lands_after)
    if lacking := below.keys() - await on_target(journal.repo, below.values(), head):
        raise CyberineError(
            f"the result builds on {abbreviate_list(sorted(lacking))}, which HEAD lacks",
            hint=f"Land that first. `cyberine shell {run.id}` has all of the work together.",
        )
    git, settings = Git(top), run.config.settings
    worker = LocalWorker(
        journal.repo, read_user_settings().user_only, settings.limits.agents, run.id
    )
    ours, setup = await graft(git, head, run.config.base), Setup.of(settings, run.config.start)
    merged = await worker.merge_trees(ours, result, setup, settings.limits.check_timeout)
    if merged.conflicts:
        raise CyberineError(
            f"the result conflicts with HEAD in {abbreviate_list(merged.conflicts)}",
            hint=f"`cyberine land {run.id}` would have an agent resolve that.",
        )
    paths = [change.path for change in await changes(git, head, merged.tree)]
    try:
        await change_files(git, head, merged.tree, run.id)
    except BusyError as error:
        if await has_applied(git, head, merged.tree):
            return []
        hint = "Commit or move them, then try again."
        raise CyberineError(f"nothing was applied: {error}", hint=hint) from None
    return paths
