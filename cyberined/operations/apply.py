"""Putting a result into a working tree, uncommitted."""

from cyberined.config.files import read_user_settings
from cyberined.errors import CyberineError, UsageError
from cyberined.git.changes import changes
from cyberined.git.checkout import change_files
from cyberined.git.command import Git
from cyberined.git.history import graft
from cyberined.git.obstacles import BusyError
from cyberined.git.workplace import has_applied, head_of, top_of
from cyberined.model.orders import Setup
from cyberined.operations.control import require_result
from cyberined.runs.journal import Journal
from cyberined.text import some_of
from cyberined.workers.local import LocalWorker


async def apply(journal: Journal, here: Git) -> list[str]:
    """All of the run's own changes or none, and never over the user's. Gives the changed paths."""
    run = journal.run
    require_result(run)
    assert run.brief
    assert run.result
    top, head = await top_of(here), await head_of(here)
    if not (top and head):
        raise UsageError("no commit is checked out here", hint="Use `cyberine land`.")
    git = Git(top)
    settings = run.brief.settings
    worker = LocalWorker(journal.repo, read_user_settings().trust, settings.limits.agents, run.id)
    ours, setup = await graft(git, head, run.brief.base), Setup.of(settings, run.brief.start)
    merged = await worker.merge_trees(ours, run.result, setup, settings.limits.check_timeout)
    if merged.conflicts:
        raise CyberineError(
            f"the result conflicts with HEAD in {some_of(merged.conflicts)}",
            hint=f"`cyberine land {run.id}` would have an agent resolve that.",
        )
    paths = [change.path for change in await changes(git, head, merged.tree)]
    try:
        await change_files(git, head, merged.tree)
    except BusyError as error:
        if await has_applied(git, head, merged.tree):
            return []
        hint = "Commit or move them, then try again."
        raise CyberineError(f"nothing was applied: {error}", hint=hint) from None
    return paths
