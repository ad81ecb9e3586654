"""Questions about the working tree that the user is in. None of them changes it."""

from pathlib import Path

from cyberined.git.command import ANY_EXIT, Git, nul_terminated
from cyberined.git.diff import patch
from cyberined.model.names import BRANCHES, Oid

_NO_WORKING_TREE = 128


async def top_of(git: Git) -> Path | None:
    top = await git.text("rev-parse", "--show-toplevel", ok=(0, _NO_WORKING_TREE))
    return Path(top) if top else None


async def head_of(git: Git) -> Oid | None:
    return Oid(await git.text("rev-parse", "--verify", "--quiet", "HEAD", ok=(0, 1))) or None


async def current_branch(git: Git) -> str | None:
    ref = await git.look_up("symbolic-ref", "--quiet", "HEAD", ok=(0, 1))
    return ref.removeprefix(BRANCHES) or None


async def uncommitted(git: Git, *, untracked: bool = True) -> list[str]:
    """The paths that differ from HEAD, staged or not."""
    listing = ("status", "--porcelain", "-z", "--no-renames", "-unormal" if untracked else "-uno")
    return [entry[3:] for entry in await git.fields(*listing)]


async def has_applied(git: Git, old: Oid, new: Oid) -> bool:
    """Whether the files hold all that differs between the two trees."""
    difference = await patch(git, old, new, "--binary", "--no-renames")
    undoing = await git.run("apply", "--reverse", "--check", stdin=difference, ok=ANY_EXIT)
    return undoing.code == 0


async def ignored_among(git: Git, paths: list[str], *options: str) -> list[str]:
    asking = ("check-ignore", "-z", "--stdin", *options)
    return await git.fields(*asking, stdin=nul_terminated(paths), ok=(0, 1))


async def untracked_named_in(git: Git, patterns_file: str, *below: str) -> list[str]:
    """List files and whole directories (with a slash); or else each file below the given ones."""
    listing = ("ls-files", "-z", "--others", "--ignored", f"--exclude-from={patterns_file}")
    scope = ("--", *(f":(literal){path}" for path in below)) if below else ("--directory",)
    return await git.fields(*listing, *scope)


async def editor_of(git: Git) -> str:
    """As a shell line."""
    return await git.text("var", "GIT_EDITOR")
