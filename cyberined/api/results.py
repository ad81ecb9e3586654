"""Taking what a run produced: its artifacts as files, and its result into a checkout."""

import os
from pathlib import Path

from cyberined.config.files import read_user_settings
from cyberined.errors import CyberineError, UsageError
from cyberined.git.branch_update import change_files
from cyberined.git.checkout import BusyError, has_applied, head_of, top_of
from cyberined.git.command import Git
from cyberined.git.commits import graft
from cyberined.git.diff import changes, read_files
from cyberined.git.repository import Repository
from cyberined.model.artifacts import ARTIFACTS_DIRECTORY
from cyberined.model.run import Run
from cyberined.model.steps import Setup
from cyberined.model.wording import is_a_backlog
from cyberined.runs.backlogs import on_target, runs_named
from cyberined.runs.journal import Journal
from cyberined.system.files import remove_tree, write_atomically
from cyberined.system.tasks import in_thread
from cyberined.text import abbreviate_list
from cyberined.workers.local import LocalWorker
from cyberined.workspace.kept_files import kept_files_of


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
