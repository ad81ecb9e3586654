"""Freeing what is no longer needed. Notes always stay, and so does work that has not landed."""

from collections.abc import AsyncIterator, Sequence
from datetime import timedelta

from cyberined.config.files import read_user_settings
from cyberined.errors import CyberineError
from cyberined.git.private_repository import snapshots_dir
from cyberined.git.repository import Repository
from cyberined.git.snapshot import missing_files
from cyberined.git.store import set_ref
from cyberined.model.base import now
from cyberined.model.names import CLAIMS, LANES, RESULTS, RUNS, RunId, is_run_id, lane_name
from cyberined.model.run import Run
from cyberined.model.steps import ChunkResult, JobResult
from cyberined.runs.journal import Journal
from cyberined.runs.lock import run_lock
from cyberined.runs.lookup import find_run, list_runs
from cyberined.system.files import remove_tree
from cyberined.system.locks import try_lock
from cyberined.workers.progress import RemoteProgressStore
from cyberined.workers.temporal import remove_step_refs
from cyberined.workspace.pool import Pool, log_directory


async def collect_garbage(
    repo: Repository,
    names: Sequence[str],
    *,
    older_than: timedelta,
    unlanded: bool,
    dry_run: bool,
) -> AsyncIterator[tuple[str, str]]:
    """Yields the kind and the name of each thing that goes, or with `dry_run` would go."""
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
            and (unlanded or await _is_spent(repo, run))
        ):
            if dry_run or await _drop(repo, RunId(run_id), run if isinstance(run, Run) else None):
                yield "run", run_id
        elif is_old and not names and log_directory(repo, RunId(run_id)).exists():
            if not dry_run:
                remove_tree(log_directory(repo, RunId(run_id)))
            yield "logs", run_id
    for slot in [] if names else Pool(repo).slots():
        if lock := try_lock(slot.lock_path):
            with lock:
                if (path := slot.worktree.path).exists() and not slot.has_lease:
                    if not dry_run:
                        await slot.empty()
                    yield "worktree", str(path)
    downloads = repo.state_dir / "downloads"
    if not names and downloads.exists() and not any(slot.in_use for slot in Pool(repo).slots()):
        if not dry_run:
            remove_tree(downloads)
        yield "downloads", str(downloads)


async def _is_spent(repo: Repository, run: Run) -> bool:
    """Whether all that is worth keeping of the run is on its target."""
    if run.state != "completed" or run.undone:
        return False
    journal = await Journal.open(repo, run.id)
    if journal is None:
        return False
    steps: list[JobResult | ChunkResult] = [
        *await journal.outcomes(JobResult),
        *await journal.outcomes(ChunkResult),
    ]
    if any(step.left_out for step in steps) or any(one.kind == "left-out" for one in run.doubts):
        return False
    if run.result and await missing_files(repo.git, run.result, run.doubts):
        return False
    if run.landed and run.brief:
        return await repo.is_on_branch(run.landed, run.brief.target)
    return set((await repo.refs(f"{RESULTS}{run.id}/")).values()) <= {run.result}


async def _drop(repo: Repository, run_id: RunId, run: Run | None) -> bool:
    """The claim stays: it keeps the notes' commit alive, and the request from running again."""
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
            if run.brief and run.brief.on_workers:
                await remove_step_refs(repo, run, read_user_settings().user_only)
        async for slot, _ in Pool(repo).reclaim(run_id):
            await slot.empty()
        for log_name, _ in RemoteProgressStore(repo).entries(run_id):
            RemoteProgressStore(repo).remove(log_name)
        await repo.delete_refs(refs)
        if is_run_id(run_id):
            remove_tree(snapshots_dir(repo) / run_id)
        if is_run_id(run_id) and log_directory(repo, run_id).exists():
            remove_tree(log_directory(repo, run_id))
    return True
