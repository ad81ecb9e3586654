"""What an agent did with git in its private repository: commits, merges, branches and stashes."""

import re
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, Self

from cyberined.git.command import ANY_EXIT, GitError
from cyberined.git.commits import (
    independent,
    is_ancestor,
    merge_base,
    merge_trees,
    temporary_commit,
)
from cyberined.git.diff import changes, files_matching, with_changes
from cyberined.git.private_repository import PrivateRepository
from cyberined.git.repository import Repository
from cyberined.git.store import NoSuchObjectError
from cyberined.model.names import Oid
from cyberined.redaction import Secrets

_OID = r"\b(?:[0-9a-f]{40}|[0-9a-f]{64})\b"
_MAX_LOG_BYTES = 2**20
_MAX_SET_ASIDE = 50


class SetAside(NamedTuple):
    name: str
    base: Oid
    """A commit of the user's repository."""
    tree: Oid


@dataclass(frozen=True)
class AgentHistory:
    head: Oid | None = None
    messages: Sequence[str] = ()
    """Of its own commits, oldest first."""
    merged: Sequence[Oid] = ()
    """The tips of others' history that it merged. They are in the user's repository."""
    fork: Oid | None = None
    """The commit that it went back to, if its HEAD no longer descends from the start."""

    @classmethod
    async def read(cls, private: PrivateRepository, start: Oid, secrets: Secrets) -> Self:
        """Read it. A repository that the agent has damaged has none, and the files count alone."""
        with suppress(GitError):
            return await cls._read(private, start, secrets)
        return cls()

    @classmethod
    async def _read(cls, private: PrivateRepository, start: Oid, secrets: Secrets) -> Self:
        git, head = private.reader, await private.head()
        tips = [*filter(None, [head]), *re.findall(_OID, private.read("MERGE_HEAD"))]
        if set(tips) <= {start}:
            return cls(head)
        log = ("log", "-z", "--reverse", "--no-show-signature", "--format=%H %P%n%B")
        commits = {}
        for entry in await git.fields(*log, *tips, f"^{start}"):
            ids, _, message = entry.partition("\n")
            commit, *parents = map(Oid, ids.split())
            commits[commit] = (parents, message)
        await _export_fetched(private, start, list(commits), secrets)
        theirs = {commit for commit in commits if await _has(private.source, commit)}
        below = {parent for commit in theirs for parent in commits[commit][0]}
        merged = [commit for commit in commits if commit in theirs - below]
        if len(merged) > 1:
            merged = await independent(private.source.git, merged)
        own = [message for commit, (_, message) in commits.items() if commit not in theirs]
        fork = None
        descends = any(start in parents for parents, _ in commits.values()) or start in tips
        # An amended commit leaves the files as they are.
        moves = set(re.findall(r"\t(reset|checkout|rebase|commit \(amend)", _log(private, "HEAD")))
        if head and not descends and moves != {"commit (amend"}:
            fork = await merge_base(git, start, head)
            # If it amended the commit that it went back to, it has the files of that one.
            amended = _before_amending(private, next((c for c in commits if c not in theirs), head))
            if amended not in commits and await is_ancestor(git, amended, start):
                fork = None if amended == start else amended
        return cls(head, own, merged, fork)


async def without_rewind(
    repo: Repository, start: Oid, history: AgentHistory, tree: Oid
) -> Oid | None:
    """Return `start` plus the agent's own changes, or None if the two conflict.

    An agent that went back in history did not mean to revert what came after.
    """
    if history.fork is None:
        return tree
    git = await repo.merging_git()
    later = {change.path for change in await changes(git, history.fork, start)}
    if not later <= {change.path for change in await changes(git, start, tree)}:
        return tree  # as after `reset --soft`, which leaves the files alone
    merged = await merge_trees(git, start, await temporary_commit(git, tree, history.fork))
    return None if merged.conflicts else merged.tree


async def set_aside(
    private: PrivateRepository, start: Oid, history: AgentHistory
) -> AsyncIterator[SetAside]:
    """Yield the agent's work that is not in its HEAD's history."""
    git = private.reader
    with suppress(GitError):
        refs = await private.changed_refs()
        tips = {
            ref.split("/", 2)[2]: commit
            for ref, commit in refs.items()
            if ref.startswith(("refs/heads/", "refs/tags/"))
        }
        left = re.findall(rf"^({_OID}) .*\tcheckout: moving from \1 ", _log(private, "HEAD"), re.M)
        tips |= {f"commit {commit[:12]}": Oid(commit) for commit in left}
        stashes = re.findall(rf"^\w+ ({_OID})", _log(private, "refs/stash"), re.MULTILINE)
        for number, stash in enumerate(reversed(stashes)):
            tips[f"stash-{number}"] = Oid(stash)
        for name, tip in list(tips.items())[:_MAX_SET_ASIDE]:
            commit = Oid(
                await git.text("rev-parse", "-q", "--verify", f"{tip}^{{commit}}", ok=ANY_EXIT)
            )
            if not commit or await _has(private.source, commit):
                continue
            if history.head and await is_ancestor(git, commit, history.head):
                continue
            untracked = await git.text("rev-parse", "-q", "--verify", f"{tip}^3", ok=ANY_EXIT)
            files = (
                await files_matching(git, Oid(untracked), ["**"])
                if untracked and tip in stashes
                else []
            )
            base = await merge_base(git, start, commit) or start
            yield SetAside(name, base, await with_changes(git, commit, files))


async def _export_fetched(
    private: PrivateRepository, start: Oid, commits: Sequence[Oid], secrets: Secrets
) -> None:
    """Copy the history that the agent fetched from a remote and merged, unless it has a secret."""
    refs = await private.changed_refs()
    tracking = [commit for ref, commit in refs.items() if ref.startswith("refs/remotes/")]
    fetched = {
        *tracking,
        *re.findall(rf"^{_OID}", private.read("FETCH_HEAD", _MAX_LOG_BYTES), re.M),
    }
    for commit in (commit for commit in commits if commit in fetched):
        if not await _has(private.source, commit):
            shown = await private.reader.run("log", "-p", "-m", "--text", commit, f"^{start}")
            if not secrets.found_in(shown.stdout):
                await private.export(commit)


def _before_amending(private: PrivateRepository, commit: Oid) -> Oid:
    amendments = re.findall(
        rf"^({_OID}) ({_OID}) .*\tcommit \(amend\)", _log(private, "HEAD"), re.M
    )
    for old, new in reversed(amendments):
        commit = Oid(old) if new == commit else commit
    return commit


def _log(private: PrivateRepository, ref: str) -> str:
    return private.read(f"logs/{ref}", _MAX_LOG_BYTES)


async def _has(repo: Repository, commit: Oid) -> bool:
    with suppress(NoSuchObjectError):
        return bool(await repo.store.read_commit(commit))
    return False
