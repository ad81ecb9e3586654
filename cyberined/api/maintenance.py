"""Freeing space in a repository with `gc`, and choosing the old runs to archive.

python -m cyberined.api.maintenance DIRECTORY
"""

import os
import sys
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from cyberined.config.files import read_user_settings
from cyberined.errors import CyberineError
from cyberined.git.commits import missing_from
from cyberined.git.leftovers import missing_files
from cyberined.git.notes import drop_history
from cyberined.git.packs import use_cruft_packs
from cyberined.git.private_repository import snapshots_dir
from cyberined.git.repository import Repository
from cyberined.git.store import set_ref
from cyberined.model.artifacts import ARTIFACTS_SUFFIX
from cyberined.model.base import now
from cyberined.model.names import (
    CLAIMS,
    LANES,
    OUTPUT_SUFFIX,
    PLAN_NOTES,
    RESULTS,
    RUNS,
    VERDICT_NOTES,
    Oid,
    RunId,
    is_run_id,
    lane_name,
)
from cyberined.model.run import Run
from cyberined.model.states import Active, Unfinished
from cyberined.model.steps import ChunkResult, JobResult
from cyberined.runs import archive
from cyberined.runs.archive import Archived
from cyberined.runs.journal import Journal
from cyberined.runs.liveness import run_lock
from cyberined.runs.lookup import Unreadable, find_run, list_runs, read_runs
from cyberined.system.files import remove_tree
from cyberined.system.interpreter import run_event_loop
from cyberined.system.locks import try_lock
from cyberined.text import count
from cyberined.workers.progress import RemoteProgressStore
from cyberined.workers.temporal import remove_step_refs
from cyberined.workspace.build_store import BuildStore
from cyberined.workspace.kept_files import kept_files_of
from cyberined.workspace.pool import Pool, log_directory
from cyberined.workspace.sessions import remove_session_files, session_directory
from cyberined.workspace.setup_cache import forget_setup
from cyberined.workspace.workspace import WorkspaceManager

_RECENT = timedelta(days=3)  # what ran over a weekend is still at hand on Monday
_LARGEST_BATCH = 100


async def collect_garbage(
    repo: Repository, names: Sequence[str], *, older_than: timedelta, unlanded: bool, dry_run: bool
) -> AsyncIterator[tuple[str, str]]:
    """Yield the kind and name of each thing that is removed. Notes and unlanded work stay."""
    runs = {RunId(run.id): run for run in await list_runs(repo)}
    if not dry_run and any(slot.teardown_path.exists() for slot in Pool(repo).slots()):
        user_only = read_user_settings().user_only
        await WorkspaceManager(Pool(repo), user_only, 1, RunId("gc")).finish_teardowns()
    # An exact id needs no reading, so a damaged run can be named too.
    named = {RunId(name) if name in runs else (await find_run(repo, name)).run.id for name in names}
    readable = {run.id: run for run in runs.values() if isinstance(run, Run)}
    if busy := next((run for run in readable.values() if run.active and run.id in named), None):
        raise CyberineError(f"run {busy.id} is {busy.state}", hint="Cancel it first.")
    in_use = _in_use(list(readable.values()), unlanded=unlanded)
    at_rest = [run for run in readable.values() if not (names or run.id in in_use)]
    old = [run for run in at_rest if now() - run.updated >= older_than]
    archived = await _archived(repo)
    going = named | ({run.id for run in old} if unlanded else await _obsolete(repo, old, archived))
    # All at once, as each change rewrites the archive's index.
    removed = going if dry_run else await archive.remove(repo, going, in_use_too=False)
    for run_id in filter(going.__contains__, runs):
        if run_id in removed and not dry_run:
            await _remove_step_refs(repo, runs[run_id])
            _remove_files(repo, run_id)
        if run_id in removed or await _drop(repo, run_id, readable.get(run_id)):
            yield "run", run_id
    if going and not dry_run:
        await archive.pack(repo)
    for run in old:
        if run.id not in going and (directories := _logs_and_sessions(repo, run.id)):
            for directory in [] if dry_run else directories:
                remove_tree(directory)
            yield "logs", run.id
    if not names:
        async for freed in _free_caches(repo, dry_run=dry_run):
            yield freed


def _in_use(runs: Sequence[Run], *, unlanded: bool) -> set[RunId]:
    """Find the runs that have not ended, and those whose work another run may yet build on."""
    unfinished = {run.id for run in runs if isinstance(run.status, Active | Unfinished)}
    in_use = unfinished | {run.id for run in runs if run.item and run.item.backlog in unfinished}
    if not unlanded:  # such as the items of a cancelled backlog, which may be resumed
        in_use.update(one for run in runs if run.state != "completed" for one in run.lands_after)
    return in_use


async def _free_caches(repo: Repository, *, dry_run: bool) -> AsyncIterator[tuple[str, str]]:
    """Remove the idle worktrees, the stored builds and the downloads, and yield each."""
    for slot in Pool(repo).slots():
        if lock := try_lock(slot.lock_path):
            with lock:
                if (path := slot.worktree.path).exists() and not slot.has_lease:
                    if not dry_run:
                        await slot.empty()
                    yield "worktree", str(path)
    if (builds := BuildStore(repo).directory).exists():
        if not dry_run:
            remove_tree(builds)
        yield "builds", str(builds)
    downloads = repo.state_dir / "downloads"
    if downloads.exists() and not any(slot.in_use for slot in Pool(repo).slots()):
        if not dry_run:
            for slot in Pool(repo).slots():  # a kept worktree's install may need the downloads
                forget_setup(slot)
            remove_tree(downloads)
        yield "downloads", str(downloads)


def _logs_and_sessions(repo: Repository, run_id: RunId) -> list[Path]:
    directories = (log_directory(repo, run_id), session_directory(repo, run_id))
    return [directory for directory in directories if is_run_id(run_id) and directory.exists()]


async def _archived(repo: Repository) -> dict[RunId, bool]:
    """Map each run that exists only in an archive to whether it is disposable."""
    tips, found = await repo.refs(RUNS), dict[RunId, bool]()
    for one in reversed(await archive.archives(repo)):
        records = await one.records(line for line in one.listed() if RUNS + line.id not in tips)
        found |= {record.id: record.disposable for record in records}
    return found


async def _obsolete(
    repo: Repository, runs: Sequence[Run], archived: Mapping[RunId, bool]
) -> set[RunId]:
    """Find the runs of which all that is worth keeping is on the target."""
    disposable, landings = [], defaultdict[str, set[Oid]](set)
    for run in runs:
        if archived[run.id] if run.id in archived else await _is_disposable(repo, run):
            disposable.append(run)
            if run.landed:
                landings[run.config.target_ref].add(run.landed)
    gone = await missing_from(repo.git, landings)
    return {
        run.id
        for run in disposable
        if not run.landed or run.landed not in gone.get(run.config.target_ref, {run.landed})
    }


async def _is_disposable(repo: Repository, run: Run) -> bool:
    """Say whether the run holds nothing that is worth keeping, other than what it landed."""
    if not run.result or run.state != "completed":
        return False
    journal = await Journal.open(repo, run.id)
    if journal is None:
        return False
    steps: list[JobResult | ChunkResult] = [
        *await journal.results(JobResult),
        *await journal.results(ChunkResult),
    ]
    if any(one.kind == "left-out" for step in steps for one in step.doubts):
        return False
    if any(step.left_out for step in steps) or any(
        one.kind == "left-out" or one.is_about_files_on_disk for one in run.doubts
    ):
        return False
    if await missing_files(repo.git, run.result.commit, run.doubts):
        return False
    if run.landed:
        return not run.undone
    kept = await journal.kept_refs()
    work = (ref for ref in kept if OUTPUT_SUFFIX not in ref and ARTIFACTS_SUFFIX not in ref)
    return {kept[ref] for ref in work} <= {run.result.commit}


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
            await _remove_step_refs(repo, run)
        async for slot, lease in Pool(repo).reclaim(run_id):
            remove_session_files(lease.session_files)
            await slot.empty()
        await archive.remove(repo, [run_id], in_use_too=True)
        await repo.delete_refs(refs)
        _remove_files(repo, run_id)
    return True


async def _remove_step_refs(repo: Repository, run: Run | Unreadable) -> None:
    if isinstance(run, Run) and run.admitted and run.config.on_workers:
        await remove_step_refs(repo, run, read_user_settings().user_only)


def _remove_files(repo: Repository, run_id: RunId) -> None:
    for log_name, _ in RemoteProgressStore(repo).entries(run_id):
        RemoteProgressStore(repo).remove(log_name)
    if is_run_id(run_id):
        remove_tree(snapshots_dir(repo) / run_id)
        remove_tree(kept_files_of(repo, run_id))
    for directory in _logs_and_sessions(repo, run_id):
        remove_tree(directory)


async def archive_old_runs(
    repo: Repository,
    *,
    latest: int = archive.LATEST_RUNS_KEPT,
    recent: timedelta = _RECENT,
    batch: int = archive.SMALLEST_BATCH,
) -> list[RunId]:
    """Archive the runs that are neither among the latest nor recent, if they fill a batch."""
    if (lock := try_lock(repo.lock_path("archive", "batches"))) is None:
        return []
    with lock:
        await archive.delete_leftover_refs(repo)
        refs = await archive.refs_of_runs(repo)
        tips = {ref: tip for ref, tip in refs.items() if ref.startswith(RUNS)}
        runs = [run for run in await read_runs(repo, tips) if isinstance(run, Run)]
        runs = [run for run in runs if run.owner == repo.identity]
        runs.sort(key=lambda run: run.updated, reverse=True)
        in_use = _with_work_outside_refs(repo, await repo.refs(LANES))
        old = [
            run
            for run in reversed(runs[latest:])
            if now() - run.updated >= recent and not (run.needs_the_daemon or run.id in in_use)
        ]
        removed = [
            Archived.removed(RunId(name), request)
            for ref, request in refs.items()
            if ref.startswith(CLAIMS) and RUNS + (name := ref.removeprefix(CLAIMS)) not in refs
            # A claim that was fetched has no lock file here.
            if is_run_id(name) and repo.lock_path("runs", name).exists()
        ]
        done = []
        if len(old) + max(0, len(removed) - latest) >= batch:
            await use_cruft_packs(repo.git)
            records = [*removed, *await _records(repo, old, refs)]
            for start in range(0, len(records), _LARGEST_BATCH):
                done += await archive.add(repo, records[start : start + _LARGEST_BATCH])
            for notes in (PLAN_NOTES, VERDICT_NOTES):
                await drop_history(repo, notes)
        await archive.pack(repo)
        return done


def _with_work_outside_refs(repo: Repository, lanes: Iterable[str]) -> set[str]:
    """Find the runs that have a worktree, or a branch that the user may commit to."""
    owners = {lane.removeprefix(LANES).partition("--")[0] for lane in lanes}
    return owners | {lease.owner for _, lease in Pool(repo).leases()}


async def _records(
    repo: Repository, runs: Sequence[Run], refs: Mapping[str, Oid]
) -> list[Archived]:
    results = defaultdict[str, dict[str, Oid]](dict)
    for ref, oid in refs.items():
        if ref.startswith(RESULTS):
            results[ref.removeprefix(RESULTS).partition("/")[0]][ref] = oid
    records = []
    for run in runs:
        own = {RUNS + run.id: refs[RUNS + run.id], CLAIMS + run.id: run.request, **results[run.id]}
        if refs.get(run.request_ref) == run.request:
            own[run.request_ref] = run.request
        with suppress(CyberineError):  # a damaged run keeps its refs, for `doctor` to find
            records.append(Archived.of(run, own, disposable=await _is_disposable(repo, run)))
    return records


async def _main(directory: str) -> int:
    try:
        done = await archive_old_runs(await Repository.discover(Path(directory)))
    except (CyberineError, OSError) as error:
        print(f"{now():%F %T} old runs were not archived: {error}", file=sys.stderr)
        return 1
    if done:
        print(f"{now():%F %T} archived {count(len(done), 'run')}", file=sys.stderr)
    return 0


if __name__ == "__main__":
    os.nice(10)
    sys.exit(run_event_loop(_main(sys.argv[1])))
