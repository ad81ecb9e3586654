"""Setting a repository up with `init`, and freeing space in it with `gc`."""

import shlex
import sys
from collections.abc import AsyncIterator, Sequence
from datetime import timedelta
from importlib.resources import files
from pathlib import Path

import tomlkit

from cyberined.config.files import read_user_settings, register
from cyberined.config.recipes import Recipe, suggested_recipe
from cyberined.errors import CyberineError
from cyberined.git.checkout import head_of
from cyberined.git.commits import is_linear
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
    SETTINGS_FILE,
    VERDICT_NOTES,
    RunId,
    is_run_id,
    lane_name,
)
from cyberined.model.run import AdmittedRun, DecidedRun, LandedRun, Run
from cyberined.model.steps import ChunkResult, JobResult
from cyberined.runs.journal import Journal
from cyberined.runs.liveness import run_lock
from cyberined.runs.lookup import find_run, list_runs
from cyberined.system.files import remove_tree, write_atomically
from cyberined.system.locks import try_lock
from cyberined.workers.progress import RemoteProgressStore
from cyberined.workers.temporal import remove_step_refs
from cyberined.workspace.build_store import BuildStore
from cyberined.workspace.pool import Pool, log_directory
from cyberined.workspace.sessions import remove_session_files, session_directory

HOOKS = ("pre-receive", "post-receive")
_OUR_HOOK = b"# cyberine's receive hook."


async def initialise(repo: Repository) -> AsyncIterator[str]:
    """Do each part that has not been done yet, and yield a line on it."""
    yield await _write_settings(repo)
    register(repo.root)
    yield "registered: `cyberined` with no arguments serves this repository"
    # A glob, because git warns about a plain name until the first verdict is written.
    await repo.git.add_setting("notes.displayRef", f"{VERDICT_NOTES}*")
    yield "`git log` shows verdicts"
    await repo.git.configure("receive.advertisePushOptions", "true")
    directory = await receive_hooks_directory(repo)
    try:
        for name in HOOKS:
            _install_hook(directory / name)
        yield f"hooks in {directory} answer a pushed request at once"
    except OSError as error:
        await repo.git.configure("receive.advertisePushOptions", None)
        yield (
            f"no hooks were installed in {directory} ({error.strerror}); pushed requests still run"
        )


async def receive_hooks_directory(repo: Repository) -> Path:
    # A push runs in the git directory, so that is what a relative core.hooksPath is relative to.
    return repo.git_dir / (await repo.users_git.setting("core.hooksPath", "path") or "hooks")


def is_our_hook(path: Path) -> bool:
    return path.is_file() and _OUR_HOOK in path.read_bytes()


async def _write_settings(repo: Repository) -> str:
    if repo.checkout is None:
        return f"a bare repository reads {SETTINGS_FILE} from the target branch: commit one there"
    path = repo.checkout / SETTINGS_FILE
    if path.exists():
        return f"{SETTINGS_FILE} is there already, and stays as it is"
    head = await head_of(repo.git)
    recipe = await suggested_recipe(repo.git, head) if head else Recipe()
    only_forwards = (await repo.config()).get("merge.ff").lower() == "only"
    squashes = only_forwards or (head is not None and await is_linear(repo.git, head))
    text = files("cyberined.config").joinpath("starter.toml").read_text(encoding="utf-8")
    for key, value, example in (
        ("check", recipe.check, "make test"),
        ("setup", recipe.setup, "npm ci"),
        ("landing", "squash" if squashes else None, "merge"),
    ):
        line = tomlkit.dumps({key: value or example}).strip()
        text = text.replace(f"@{key.upper()}@", line if value else f"# {line}")
    path.write_text(text, encoding="utf-8")
    linear = "; runs land as squashes, as the history is linear" if squashes else ""
    if recipe.check:
        setup = f" and the setup `{recipe.setup}`" if recipe.setup else ""
        return f"wrote {SETTINGS_FILE}, with the check `{recipe.check}`{setup}{linear}"
    return (
        f"wrote {SETTINGS_FILE}, but found no tests; "
        f"set `check` there, or nothing lands by itself{linear}"
    )


def _install_hook(path: Path) -> None:
    if (path.exists() or path.is_symlink()) and not is_our_hook(path):
        theirs = path.with_name(f"{path.name}.local")
        if theirs.exists():
            raise CyberineError(
                f"cannot move your {path} to {theirs.name}, which exists",
                hint="Merge the two into the latter, then run `cyberine init` again.",
            )
        path.rename(theirs)
    script = files("cyberined").joinpath("hooks", "receive").read_text(encoding="utf-8")
    write_atomically(path, script.replace("@PYTHON@", shlex.quote(sys.executable)))
    path.chmod(0o755)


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
        return not run.undone and await repo.is_on_branch(run.landed, run.config.target)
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
