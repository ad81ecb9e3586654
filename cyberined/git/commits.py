"""Commits: making and merging them, their authors and signatures, and how they are related."""

import os
import re
from collections.abc import Mapping, Sequence, Set
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from cyberined.git.command import ANY_EXIT, Git, GitError, newline_terminated
from cyberined.model.names import Oid
from cyberined.text import utf8_safe

_MIN_LINEAR_COMMITS = 5
_SHA1_DIGITS = 40
_MAX_PATHSPECS = 200


class Author(NamedTuple):
    name: str
    email: str

    def variables(self) -> dict[str, str]:
        return {
            "GIT_AUTHOR_NAME": self.name,
            "GIT_AUTHOR_EMAIL": self.email,
            "GIT_COMMITTER_NAME": self.name,
            "GIT_COMMITTER_EMAIL": self.email,
        }

    def __str__(self) -> str:
        return f"{self.name} <{self.email}>" if self.email else self.name

    def settings(self) -> dict[str, str]:
        return {"user.name": self.name, "user.email": self.email}


CYBERINE = Author("cyberine", "cyberine@localhost")


def object_format(oid: Oid) -> str:
    return "sha1" if len(oid) == _SHA1_DIGITS else "sha256"


async def user_of(git: Git) -> Author | None:
    found = re.match(r"(.*) <(.*)> ", await git.text("var", "GIT_AUTHOR_IDENT", ok=ANY_EXIT))
    return Author(*map(utf8_safe, found.groups())) if found else None


async def author_of(git: Git, commit: Oid) -> Author:
    return Author(*map(utf8_safe, (await _shown(git, commit, "%an%x00%ae")).split("\0")))


async def _shown(git: Git, commit: Oid, format_: str) -> str:
    options = ("-1", "--no-show-signature", "--encoding=UTF-8", f"--format={format_}")
    return await git.text("log", *options, commit, "--")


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
        return Oid(await git.text(*args, stdin=os.fsencode(message)))
    except GitError:
        if await user_of(git):
            raise
    return Oid(await git.with_env(**CYBERINE.variables()).text(*args, stdin=os.fsencode(message)))


async def tree_of(git: Git, commit: Oid) -> Oid:
    match git.read_object(commit):
        case "commit", content:
            return Oid(content.split(maxsplit=2)[1].decode())
        case "tree", _:
            return commit
    return Oid(await git.text("rev-parse", "--verify", f"{commit}^{{tree}}"))


async def is_ancestor(git: Git, ancestor: Oid, of: Oid) -> bool:
    if ancestor == of or _is_first_parent(git, ancestor, of):
        return True
    return await git.succeeds("merge-base", "--is-ancestor", ancestor, of)


def _is_first_parent(git: Git, parent: Oid, of: Oid) -> bool:
    """Say whether a commit is the first parent of another. False if git would have to be asked."""
    kind, content = git.read_object(of) or ("", b"")
    return kind == "commit" and content.split(b"\n", 2)[1] == f"parent {parent}".encode()


async def merge_base(git: Git, one: Oid, other: Oid) -> Oid | None:
    return Oid(await git.text("merge-base", one, other, ok=(0, 1))) or None


async def independent(git: Git, commits: Sequence[Oid]) -> list[Oid]:
    """Return the commits that none of the others contains, in the order given."""
    distinct = list(dict.fromkeys(commits))
    if len(distinct) == 1:
        return distinct
    tips = set((await git.text("merge-base", "--independent", *distinct)).split())
    return [commit for commit in distinct if commit in tips]


async def latest_subjects(git: Git, commit: Oid, *, not_in: Oid | None = None) -> str:
    """Return the subjects of the latest commits that are not merges, one a line."""
    options = ("-15", "--no-merges", "--no-notes", "--no-show-signature", "--format=%s")
    return await git.text("log", *options, commit, *([f"^{not_in}"] if not_in else []), "--")


async def messages_touching(git: Git, commit: Oid, paths: Sequence[str], *, not_in: Oid) -> str:
    """Return the whole messages of the latest commits that changed the paths, merges included."""
    options = ("-10", "--full-history", "--no-notes", "--no-show-signature", "--format=%B")
    pathspecs = (f":(top,literal){path}" for path in paths[:_MAX_PATHSPECS])
    return utf8_safe(await git.text("log", *options, commit, f"^{not_in}", "--", *pathspecs))


async def commit_matching(git: Git, pattern: str, tip: Oid, *, since: Oid) -> Oid | None:
    """Find the latest commit of a branch's own history with a line that the pattern matches."""
    options = ("-1", "--first-parent", "--extended-regexp", f"--grep={pattern}")
    return Oid(await git.text("rev-list", *options, tip, f"^{since}", "--")) or None


async def history(git: Git, tip: Oid, since: datetime | None = None) -> dict[Oid, str]:
    """Read each commit's message, parents first. The walk ends at commits older than `since`."""
    limit = [f"--max-age={int(since.timestamp())}"] if since else []
    form = ("--no-commit-header", "--encoding=UTF-8", "--format=%x00%H %B")
    output = await git.text("rev-list", "--date-order", "--reverse", *form, *limit, tip, "--")
    entries = (entry.partition(" ") for entry in output.split("\0")[1:])
    return {Oid(commit): message for commit, _, message in entries}


async def commit_times(git: Git, commits: Set[Oid]) -> dict[str, datetime]:
    """Read when the commits were made, but for those that are missing."""
    options = ("--no-walk", "--timestamp", "--ignore-missing", "--stdin")
    output = await git.text("rev-list", *options, stdin=newline_terminated(commits))
    lines = map(str.split, output.splitlines())
    return {commit: datetime.fromtimestamp(int(seconds), UTC) for seconds, commit in lines}


async def is_linear(git: Git, commit: Oid) -> bool:
    """Say whether the recent history has no merge, and is long enough for that to be a choice."""
    lines = (await git.text("rev-list", "-100", "--parents", commit, "--")).split("\n")
    return len(lines) >= _MIN_LINEAR_COMMITS and all(line.count(" ") <= 1 for line in lines)


async def merge_trees(git: Git, ours: Oid, theirs: Oid) -> MergedTree:
    """Merge in memory. Unlike libgit2, git sees renamed directories."""
    if _is_first_parent(git, ours, theirs):
        return MergedTree(await tree_of(git, theirs), [])
    args = ("merge-tree", "--write-tree", "-z", "--no-messages", ours, theirs)
    finished = await git.run(*args, ok=(0, 1))
    if merged := parse_merge(finished.stdout, finished.code):
        return merged
    raise GitError("merge-tree", finished.stderr.decode(errors="replace"))


def parse_merge(output: bytes, exit_code: int) -> MergedTree | None:
    """Read what `merge-tree -z` printed, or return None: exit 1 also means a bad revision."""
    tree, *stages = os.fsdecode(output).split("\0")
    stages = [stage for stage in stages if stage]
    if not re.fullmatch(r"[0-9a-f]+", tree):
        return None
    if exit_code and not stages:  # such as a directory that was split by renames
        stages = [f"0 {tree} 0\t."]
    return MergedTree(Oid(tree), stages)


async def graft(git: Git, commit: Oid, onto: Oid) -> Oid:
    """Commit `commit`'s tree on `onto`, to set a merge's base: git 2.39 has no option for it."""
    return await temporary_commit(git, await tree_of(git, commit), onto)


async def temporary_commit(git: Git, tree: Oid, parent: Oid) -> Oid:
    """Commit a tree only so that it can be merged."""
    return await commit_tree(git, tree, [parent], "Temporary commit for a merge\n")


async def signer_of(git: Git, commit: Oid, allowed_signers: Path) -> str | None:
    """Return the principal whose SSH key, which the file must list, has signed the commit."""
    strict = git.with_config(
        f"gpg.ssh.allowedSignersFile={allowed_signers}",
        # Else any key in the user's GnuPG keyring would do as well.
        "gpg.program=false",
        "gpg.openpgp.program=false",
        "gpg.x509.program=false",
        "gpg.minTrustLevel=fully",
    )
    if (await strict.run("verify-commit", commit, ok=ANY_EXIT)).code:
        return None
    return utf8_safe(await _shown(strict, commit, "%GS"))


async def missing_from(git: Git, commits: Mapping[str, Set[Oid]]) -> dict[str, set[Oid]]:
    """Return the commits that each ref lacks. A deleted ref is skipped: it may have been merged."""
    if not commits:
        return {}
    if len(commits) == 1:
        [(ref, wanted)] = commits.items()
        try:
            return {ref: await _unreachable(git, wanted, ref)}
        except GitError:
            pass  # the branch is deleted, or a commit is pruned
    names = [*commits, *set().union(*commits.values())]
    output = await git.text(
        "cat-file", "--batch-check=%(objectname)", stdin=newline_terminated(names)
    )
    absent = {line.split(" ")[0] for line in output.split("\n") if line.endswith(" missing")}
    return {
        ref: {*(wanted & absent), *await _unreachable(git, wanted - absent, ref)}
        for ref, wanted in commits.items()
        if ref not in absent
    }


async def _unreachable(git: Git, commits: Set[Oid], ref: str) -> set[Oid]:
    unconfirmed = await _not_below(git, commits, [ref])
    if not unconfirmed:
        return unconfirmed
    # Unlike `merge-base`, `rev-list` gives up early on commits that are older than their parents.
    shared = await git.text("merge-base", "--all", ref, *unconfirmed, ok=(0, 1))
    return await _not_below(git, unconfirmed, shared.split())


async def _not_below(git: Git, commits: Set[Oid], tips: list[str]) -> set[Oid]:
    revisions = newline_terminated([*commits, *(f"^{tip}" for tip in tips)])
    listed = set((await git.text("rev-list", "--stdin", stdin=revisions)).split())
    return {commit for commit in commits if commit in listed}
