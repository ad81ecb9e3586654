"""Putting a result into a working tree, uncommitted."""

from pathlib import Path

from cyberined.errors import CyberineError, UsageError
from cyberined.git.changes import changes, patch
from cyberined.git.checkout import change_files
from cyberined.git.command import ANY_EXIT, Git
from cyberined.git.history import graft, merge_trees
from cyberined.git.obstacles import BusyError
from cyberined.model.ids import Oid
from cyberined.operations.control import require_result
from cyberined.runs.journal import Journal
from cyberined.text import some_of


async def apply(journal: Journal, here: Git) -> list[str]:
    """All of the run's own changes or none, and never over the user's. Gives the changed paths."""
    run = journal.run
    require_result(run)
    assert run.brief
    assert run.result
    top = await here.text("rev-parse", "--show-toplevel", ok=(0, 128))
    if not top:
        raise UsageError("there is no working tree here", hint="Use `cyberine land`.")
    git = Git(Path(top))
    head = Oid(await git.text("rev-parse", "--verify", "HEAD"))
    merged = await merge_trees(git, await graft(git, head, run.brief.base), run.result)
    if merged.conflicts:
        raise CyberineError(
            f"the result conflicts with HEAD in {some_of(merged.conflicts)}",
            hint=f"`cyberine land {run.id}` would have an agent resolve that.",
        )
    paths = [change.path for change in await changes(git, head, merged.tree)]
    try:
        await change_files(git, head, merged.tree)
    except BusyError as error:
        difference = await patch(git, head, merged.tree, "--binary", "--no-renames")
        undoing = await git.run("apply", "--reverse", "--check", stdin=difference, ok=ANY_EXIT)
        if undoing.code == 0:
            return []  # it has been applied before
        hint = "Commit or move them, then try again."
        raise CyberineError(f"nothing was applied: {error}", hint=hint) from None
    return paths
