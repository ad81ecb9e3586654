"""Freeing space in a repository with `gc`."""

from collections.abc import AsyncIterator, Sequence
from datetime import timedelta
from pathlib import Path

from cyberined.config.files import read_user_settings
from cyberined.errors import CyberineError
from cyberined.git.private_repository import snapshots_dir
from cyberined.git.repository import Repository
from cyberined.git.snapshot import missing_files
from cyberined.git.store import set_ref
from cyberined.model.base import now
from cyberined.model.names import (
    CLAIMS,
    LANES,
    RESULTS,
    RUNS,
    RunId,
    is_run_id,
    lane_name,
)
from cyberined.model.run import AdmittedRun, DecidedRun, LandedRun, Run
from cyberined.model.steps import ChunkResult, JobResult
from cyberined.runs.journal import Journal
from cyberined.runs.liveness import run_lock
from cyberined.runs.lookup import find_run, list_runs
from cyberined.system.files import remove_tree
from cyberined.system.locks import try_lock
from cyberined.workers.progress import RemoteProgressStore
from cyberined.workers.temporal import remove_step_refs
from cyberined.workspace.build_store import BuildStore
from cyberined.workspace.pool import Pool, log_directory
from cyberined.workspace.sessions import remove_session_files, session_directory


async def collect_garbage(
    repo: Repository, names: Sequence[str], *, older_than: timedelta, unlanded: bool, dry_run: bool
) -> AsyncIterator[tuple[str, str]]:
    """Yield the kind and name of each thing that is removed. Notes and unlanded work stay."""
    runs = {run.id: run for run in await list_runs(repo)}
    # An exact id needs no reading, so a damaged run can be named too.
    named = {name if name in runs else (await find_run(repo, name)).run.id for name in names}
    for run_id, run in runs.items():
        is_old = isinstance(run, Run) and not run.active and now() - run.updated >= older_than
        if isinstance(run, Run) and run.active and run_id in named:
            raise CyberineError(f"run {run_id} is {run.state}", hint="Cancel it first.")
        if run_id in named or (
            not names
            and is_old
            and isinstance(run, Run)
            and (unlanded or await _is_obsolete(repo, run))
        ):
            if dry_run or await _drop(repo, RunId(run_id), run if isinstance(run, Run) else None):
                yield "run", run_id
        elif is_old and not names and (directories := _logs_and_sessions(repo, RunId(run_id))):
            for directory in [] if dry_run else directories:
                remove_tree(directory)
            yield "logs", run_id
    for slot in [] if names else Pool(repo).slots():
        if lock := try_lock(slot.lock_path):
            with lock:
                if (path := slot.worktree.path).exists() and not slot.has_lease:
                    if not dry_run:
                        await slot.empty()
                    yield "worktree", str(path)
    if not names and (builds := BuildStore(repo).directory).exists():
        if not dry_run:
            remove_tree(builds)
        yield "builds", str(builds)
    downloads = repo.state_dir / "downloads"
    if not names and downloads.exists() and not any(slot.in_use for slot in Pool(repo).slots()):
        if not dry_run:
            remove_tree(downloads)
        yield "downloads", str(downloads)


def _logs_and_sessions(repo: Repository, run_id: RunId) -> list[Path]:
    directories = (log_directory(repo, run_id), session_directory(repo, run_id))
    return [directory for directory in directories if is_run_id(run_id) and directory.exists()]


async def _is_obsolete(repo: Repository, run: Run) -> bool:
    """Say whether all that is worth keeping of the run is on its target."""
    if not isinstance(run, DecidedRun) or run.state != "completed":
        return False
    journal = await Journal.open(repo, run.id)
    if journal is None:
        return False
    steps: list[JobResult | ChunkResult] = [
        *await journal.results(JobResult),
        *await journal.results(ChunkResult),
    ]
    if any(step.left_out for step in steps) or any(one.kind == "left-out" for one in run.doubts):
        return False
    if await missing_files(repo.git, run.result, run.doubts):
        return False
    if isinstance(run, LandedRun):
        return not run.undone and await repo.is_part_of(run.landed, run.config.target_ref)
    return set((await repo.refs(f"{RESULTS}{run.id}/")).values()) <= {run.result}


async def _drop(repo: Repository, run_id: RunId, run: Run | None) -> bool:
    """Remove a run but not its claim, which keeps the notes, and the request from running again."""
    async with run_lock(repo, run_id) as taken:
        if not taken:
            return False
        refs = await repo.refs(
            RUNS + run_id, f"{RESULTS}{run_id}/", f"{LANES}{lane_name(run_id, '')}*"
        )
        if run:
            if (await find_run(repo, run_id)).run != run:
                return False  # the user has just taken it up again
            await set_ref(repo.store, CLAIMS + run_id, run.request)
            if await repo.store.resolve(run.request_ref) == run.request:
                refs[run.request_ref] = run.request
            if isinstance(run, AdmittedRun) and run.config.on_workers:
                await remove_step_refs(repo, run, read_user_settings().user_only)
        async for slot, lease in Pool(repo).reclaim(run_id):
            remove_session_files(lease.session_files)
            await slot.empty()
        for log_name, _ in RemoteProgressStore(repo).entries(run_id):
            RemoteProgressStore(repo).remove(log_name)
        await repo.delete_refs(refs)
        if is_run_id(run_id):
            remove_tree(snapshots_dir(repo) / run_id)
        for directory in _logs_and_sessions(repo, run_id):
            remove_tree(directory)
    return True
