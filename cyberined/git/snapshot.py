"""Reading an agent's work out of its worktree.

The files are what counts, whether the agent committed them, staged them or did neither. Its own
commits are not taken over, so neither is a secret that one of them held for a moment.
"""

import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from pydantic import Field

from cyberined.git.changes import GITLINK, Change, Size, changes, with_changes
from cyberined.git.command import ANY_EXIT, Git, GitError, nul_terminated
from cyberined.git.history import graft, is_ancestor, merge_base, merge_trees, stand_in
from cyberined.git.workplace import ignored_among
from cyberined.git.worktree import Worktree
from cyberined.model.base import Value
from cyberined.model.ids import Oid
from cyberined.text import storable


class Provided(Value):
    """What `setup` and `.worktreeinclude` put into a worktree. It is never part of a result."""

    paths: tuple[str, ...] = ()
    """Untracked files, and ignored folders as a whole."""
    tree: Oid | None = None
    """The tracked files as `setup` left them."""
    stamps: dict[str, int] = Field(default_factory=dict)
    """When each file that is not ignored was last written, to tell if an agent takes it over."""


class Snapshot(NamedTuple):
    tree: Oid
    everything: Oid
    """`tree` and the files in `left_out`, which are work but cannot be part of a result."""
    left_out: list[str]


async def note_provided(worktree: Worktree) -> Provided:
    with _own_index(worktree) as git:
        others = ("ls-files", "-z", "--others", "--exclude-standard")
        paths = await git.fields(*others)
        ignored = await git.fields(*others, "--ignored", "--directory")
        # A folder is also listed when it merely holds nothing but ignored files.
        really = await ignored_among(git, ignored)
        await git.run("add", "--update")
        tree = Oid(await git.text("write-tree"))
    stamps = {storable(path): _written(worktree, path) for path in paths if path[-1] != "/"}
    return Provided(paths=tuple(map(storable, paths + really)), tree=tree, stamps=stamps)


async def snapshot(worktree: Worktree, start: Oid, provided: Provided) -> Snapshot:
    from_setup = set(provided.paths)
    with _own_index(worktree) as git:
        await git.run("add", "--update")
        others = await git.fields("ls-files", "-z", "--others", "--exclude-standard")
        new = [path for path in others if not _lies_in(storable(path), from_setup)]
        nested = [path.rstrip("/") for path in new if path.endswith("/")]
        tree = await _add(git, [path for path in new if not path.endswith("/")])
        made = await changes(git, start, tree)
        nested += await _edited_submodules(git, made)
        loose = [
            path
            for path in others
            if provided.stamps.get(storable(path)) not in (None, _written(worktree, path))
        ]
        if any(change.deleted for change in made):
            loose += await _moved_out_of_sight(worktree, start, made)
        everything = (
            await _add(git, loose + await _files_in(worktree, nested)) if nested or loose else tree
        )
    if nested or provided.tree:
        by_setup = set(await changes(git := worktree.repo.git, start, provided.tree or start))
        wanted = [one for one in made if one.new_mode != GITLINK and one not in by_setup]
        if provided.tree and {one.path for one in wanted} & {one.path for one in by_setup}:
            wanted = await _less_setups_part(git, start, provided.tree, tree, wanted)
        tree = tree if wanted == made else await with_changes(git, start, wanted)
    return Snapshot(tree, everything, [*(f"{folder}/" for folder in nested), *loose])


async def _less_setups_part(
    git: Git, start: Oid, set_up: Oid, tree: Oid, made: list[Change]
) -> list[Change]:
    """Where setup and the agent changed the same lines, the file stays as the agent left it."""
    base = await stand_in(git, set_up, start)
    work = await stand_in(git, tree, base)
    merged = await merge_trees(git, await graft(git, start, base), work)
    own = {change.path: change for change in await changes(git, start, merged.tree)}
    own |= {change.path: change for change in made if change.path in merged.conflicts}
    return [own[change.path] for change in made if change.path in own]


async def without_rewind(git: Git, start: Oid, head: Oid | None, tree: Oid) -> Oid | None:
    """An agent that went back in history did not mean to revert what came after.

    Gives `start` plus the agent's own changes, or None if the two conflict. `reset --soft` leaves
    the files alone and needs no mending, but comes out the same.
    """
    if head is None or await is_ancestor(git, start, head):
        return tree
    fork = await merge_base(git, start, head)
    if fork is None:
        return tree
    own_work = await stand_in(git, tree, fork)
    merged = await merge_trees(git, start, own_work)
    return None if merged.conflicts else merged.tree


async def size_so_far(worktree: Worktree, provided: Provided) -> Size | None:
    """For an onlooker: it stores nothing, and gives up if the worktree changes hands meanwhile."""
    from_setup = set(provided.paths)
    with suppress(GitError, OSError), _own_index(worktree) as git:
        others = await git.fields("ls-files", "-z", "--others", "--exclude-standard")
        new = [path for path in others if path[-1] != "/" and not _lies_in(path, from_setup)]
        if new:
            adding = ("add", "--intent-to-add", "--pathspec-from-file=-", "--pathspec-file-nul")
            await git.with_env(GIT_LITERAL_PATHSPECS="1").run(*adding, stdin=nul_terminated(new))
        return Size.of_numstat(await git.text("diff-files", "--numstat"))
    return None


@contextmanager
def _own_index(worktree: Worktree) -> Iterator[Git]:
    """Git for the worktree's files that relies on nothing which the agent could have changed."""
    index = worktree.pristine_index.with_name(f"index-{secrets.token_hex(4)}")
    shutil.copy2(worktree.pristine_index, index)
    try:
        yield worktree.git.with_config("core.safecrlf=false").with_env(
            GIT_DIR=str(worktree.repo.git_dir),
            GIT_WORK_TREE=str(worktree.path),
            GIT_INDEX_FILE=str(index),
        )
    finally:
        index.unlink(missing_ok=True)


async def _add(git: Git, paths: list[str]) -> Oid:
    if paths:
        options = ("--add", "--remove", "--replace", "-z", "--stdin")
        await git.run("update-index", *options, stdin=nul_terminated(paths))
    return Oid(await git.text("write-tree"))


def _written(worktree: Worktree, path: str) -> int:
    return (worktree.path / path).lstat().st_mtime_ns


async def _moved_out_of_sight(worktree: Worktree, start: Oid, made: list[Change]) -> list[str]:
    """Files that `git mv` took to an ignored path. Without them the move is a bare deletion."""
    renames = ("diff-index", "--cached", "-z", "-M30%", "--diff-filter=R", "--name-only", start)
    taken = {change.path for change in made}
    moved = await worktree.git.fields(*renames, ok=ANY_EXIT)
    return [path for path in moved if path not in taken and (worktree.path / path).is_file()]


async def _edited_submodules(git: Git, made: list[Change]) -> list[str]:
    moved = [one.path for one in made if one.new_mode == GITLINK]
    if not (git.cwd / ".gitmodules").exists():
        return moved
    dirty = await git.fields("diff-files", "-z", "--name-only", "--ignore-submodules=none")
    edited = list(dict.fromkeys(moved + dirty))
    if edited:
        await git.run(
            "update-index", "--force-remove", "-z", "--stdin", stdin=nul_terminated(edited)
        )
    return edited


async def _files_in(worktree: Worktree, repositories: list[str]) -> list[str]:
    found = []
    for folder in repositories:
        inner = Git(worktree.path / folder)
        listed = await inner.fields("ls-files", "-z", "--cached", "--others", "--exclude-standard")
        found += [f"{folder}/{path}" for path in listed if not Path(inner.cwd, path).is_dir()]
    return found


def _lies_in(path: str, listed: set[str]) -> bool:
    return path in listed or any(f"{folder}/" in listed for folder in PurePosixPath(path).parents)
