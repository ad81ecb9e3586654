"""Which of many commits a branch lacks, in a number of calls that does not grow with them."""

from collections.abc import Mapping, Set

from cyberined.git.command import Git, GitError
from cyberined.model.ids import Oid
from cyberined.model.names import BRANCHES


async def missing_from(git: Git, commits: Mapping[str, Set[Oid]]) -> dict[str, set[Oid]]:
    """By branch. A branch that has been deleted is left out: it may well have been merged."""
    if not commits:
        return {}
    if len(commits) == 1:
        [(branch, wanted)] = commits.items()
        try:
            return {branch: await _unreachable(git, wanted, branch)}
        except GitError:
            pass  # the branch is deleted, or a commit is pruned
    names = [*(BRANCHES + branch for branch in commits), *set().union(*commits.values())]
    answers = await git.text("cat-file", "--batch-check=%(objectname)", stdin=_lines(names))
    absent = {line.split(" ")[0] for line in answers.split("\n") if line.endswith(" missing")}
    return {
        branch: {*(wanted & absent), *await _unreachable(git, wanted - absent, branch)}
        for branch, wanted in commits.items()
        if BRANCHES + branch not in absent
    }


async def _unreachable(git: Git, commits: Set[Oid], branch: str) -> set[Oid]:
    suspects = await _not_below(git, commits, [BRANCHES + branch])
    if not suspects:
        return suspects
    # Unlike `merge-base`, `rev-list` gives up early on commits that are older than their parents.
    shared = await git.text("merge-base", "--all", BRANCHES + branch, *suspects, ok=(0, 1))
    return await _not_below(git, suspects, shared.split())


async def _not_below(git: Git, commits: Set[Oid], tips: list[str]) -> set[Oid]:
    revisions = _lines([*commits, *(f"^{tip}" for tip in tips)])
    listed = set((await git.text("rev-list", "--stdin", stdin=revisions)).split())
    return {commit for commit in commits if commit in listed}


def _lines(names: list[str]) -> bytes:
    return "".join(f"{name}\n" for name in names).encode(errors="surrogateescape")
