"""Making commits of the user's content, merging them, and asking how they are related."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from cyberined.git.command import Git, GitError
from cyberined.git.identity import CYBERINE, user_of
from cyberined.model.ids import Oid

_MIN_LINEAR_COMMITS = 5
_MOST_TREES_KNOWN = 4096
_trees: dict[Oid, Oid] = {}
"""By commit. It is the same in any repository and for ever, and is asked for at every step."""


class MergedTree(NamedTuple):
    tree: Oid
    stages: list[str]
    """The index entries of the conflicts, as `update-index --index-info` takes them."""

    @property
    def conflicts(self) -> list[str]:
        return list(dict.fromkeys(stage.partition("\t")[2] for stage in self.stages))


async def commit_tree(
    git: Git, tree: Oid, parents: Sequence[Oid], message: str, *, sign: bool = False
) -> Oid:
    """Commit in the user's name, or in cyberine's where git knows no user."""
    links = (word for parent in parents for word in ("-p", parent))
    args = ("commit-tree", "-S" if sign else "--no-gpg-sign", *links, tree)
    git = git.with_config("i18n.commitEncoding=UTF-8")
    try:
        return _know(Oid(await git.text(*args, stdin=os.fsencode(message))), tree)
    except GitError:
        if await user_of(git):
            raise
    return Oid(await git.with_env(**CYBERINE.variables()).text(*args, stdin=os.fsencode(message)))


async def tree_of(git: Git, commit: Oid) -> Oid:
    if commit not in _trees:
        _know(commit, Oid(await git.text("rev-parse", "--verify", f"{commit}^{{tree}}")))
    return _trees[commit]


def _know(commit: Oid, tree: Oid) -> Oid:
    if len(_trees) >= _MOST_TREES_KNOWN:
        del _trees[next(iter(_trees))]
    _trees[commit] = tree
    return commit


async def is_ancestor(git: Git, ancestor: Oid, of: Oid) -> bool:
    return ancestor == of or await git.agrees("merge-base", "--is-ancestor", ancestor, of)


async def merge_base(git: Git, one: Oid, other: Oid) -> Oid | None:
    return Oid(await git.text("merge-base", one, other, ok=(0, 1))) or None


async def independent(git: Git, commits: Sequence[Oid]) -> list[Oid]:
    """Those that none of the others contains, in the order given."""
    distinct = list(dict.fromkeys(commits))
    if len(distinct) == 1:
        return distinct
    tips = set((await git.text("merge-base", "--independent", *distinct)).split())
    return [commit for commit in distinct if commit in tips]


async def latest_subjects(git: Git, commit: Oid, *, not_in: Oid | None = None) -> str:
    """Return the subjects of the latest commits that are not merges, one a line."""
    options = ("-15", "--no-merges", "--no-notes", "--no-show-signature", "--format=%s")
    return await git.text("log", *options, commit, *([f"^{not_in}"] if not_in else []), "--")


async def is_linear(git: Git, commit: Oid) -> bool:
    """Say whether the recent history has no merge, and is long enough for that to be a choice."""
    lines = (await git.text("rev-list", "-100", "--parents", commit, "--")).split("\n")
    return len(lines) >= _MIN_LINEAR_COMMITS and all(line.count(" ") <= 1 for line in lines)


async def merge_trees(git: Git, ours: Oid, theirs: Oid) -> MergedTree:
    """Merge in memory. Unlike libgit2, git sees renamed folders."""
    args = ("merge-tree", "--write-tree", "-z", "--no-messages", ours, theirs)
    finished = await git.run(*args, ok=(0, 1))
    if merged := parse_merge(finished.stdout, finished.code):
        return merged
    raise GitError("merge-tree", finished.stderr.decode(errors="replace"))


def parse_merge(output: bytes, exit_code: int) -> MergedTree | None:
    """Read what `merge-tree -z` printed. None if it failed: exit 1 also means a bad revision."""
    tree, *stages = os.fsdecode(output).split("\0")
    stages = [stage for stage in stages if stage]
    if not re.fullmatch(r"[0-9a-f]+", tree):
        return None
    if exit_code and not stages:  # such as a folder that was split by renames
        stages = [f"0 {tree} 0\t."]
    return MergedTree(Oid(tree), stages)


async def graft(git: Git, commit: Oid, onto: Oid) -> Oid:
    """`commit`'s tree as a child of `onto`: a way to name the merge base, which git 2.39 lacks."""
    return await stand_in(git, await tree_of(git, commit), onto)


async def stand_in(git: Git, tree: Oid, parent: Oid) -> Oid:
    """A commit that is made only so that its tree can be merged."""
    return await commit_tree(git, tree, [parent], "Stand-in for a merge\n")
