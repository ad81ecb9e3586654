"""Putting a result into a working tree, uncommitted."""

from pathlib import Path

from cyberined.errors import CyberineError, UsageError
from cyberined.git.changes import changes, patch
from cyberined.git.command import ANY_EXIT, Git, GitError
from cyberined.git.history import graft, merge_trees
from cyberined.model.ids import Oid
from cyberined.operations.control import require_result
from cyberined.runs.journal import Journal
from cyberined.text import one_line, some_of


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
    if difference := await patch(git, head, merged.tree, "--binary", "--no-renames"):
        try:
            exact = git.with_config("apply.ignoreWhitespace=no")
            await exact.run("apply", "--whitespace=nowarn", stdin=difference)
        except GitError as error:
            if not (
                await exact.run("apply", "--reverse", "--check", stdin=difference, ok=ANY_EXIT)
            ).code:
                return []
            raise CyberineError(
                f"nothing was applied, as your own changes are in the way: {one_line(error.said)}",
                hint="Commit or move them, then try again.",
            ) from None
    return [change.path for change in await changes(git, head, merged.tree)]
