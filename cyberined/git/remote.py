"""Fetching from and pushing to another repository, with retries where others use it too.

Whatever the user's settings say, only the named refs are transferred.
"""

import logging
import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple, Self, TypeVar

from cyberined.errors import UsageError, suggest
from cyberined.git.command import ANY_EXIT, Git, GitError, newline_terminated
from cyberined.git.refs import parse_refs
from cyberined.git.repository import Repository
from cyberined.model.names import BRANCHES, Oid
from cyberined.redaction import Secrets
from cyberined.system.process import ProcessResult
from cyberined.system.tasks import Backoff, retrying
from cyberined.text import one_line

_FETCH = (
    *("--quiet", "--no-tags", "--no-prune"),
    *("--no-write-fetch-head", "--no-recurse-submodules", "--stdin"),
)
_PUSH = ("--quiet", "--no-follow-tags", "--recurse-submodules=no")
T = TypeVar("T")

_log = logging.getLogger(__name__)

_MAX_PAUSE = 5
_QUIET_SECONDS = 3
"""A shorter wait is not reported, as it is most often for the lock of another push."""
_OUTAGE_SECONDS = 600
# Git LFS takes a bare path for the name of a remote.
_ALIAS = "cyberine-remote"


@dataclass(frozen=True)
class Transport:
    git: Git
    remote: str

    async def refs(self, *patterns: str) -> dict[str, Oid]:
        return parse_refs(await self.git.text("ls-remote", "--refs", "--", self.remote, *patterns))

    async def fetch(self, *refspecs: str) -> None:
        lines = newline_terminated(refspecs)
        await self.git.run("fetch", *_FETCH, "--", self.remote, stdin=lines)

    async def fetch_objects(self, ref: str) -> None:
        """Fetch what a ref leads to, and move no local ref, not even a remote-tracking one."""
        await self.git.run("fetch", *_FETCH, "--refmap=", "--", self.remote, stdin=os.fsencode(ref))

    async def push_if_at(self, ref: str, old: Oid | None, new: Oid) -> ProcessResult:
        """Push as a compare-and-swap. The output has a line with the outcome, if there is one."""
        options = ("--porcelain", "--no-quiet", f"--force-with-lease={ref}:{old or ''}")
        # A mirror clone's remote would refuse to push a single ref.
        git = self.git.with_config(f"remote.{self.remote}.mirror=false")
        arguments = (*_PUSH, *options, "--", self.remote, f"{new}:{ref}")
        return await git.run("push", *arguments, ok=ANY_EXIT)

    async def push(self, *refspecs: str, options: Sequence[str] = ()) -> str:
        """Push, and return what the other side's hooks printed."""
        done = await self.git.run("push", *_PUSH, *options, "--", self.remote, *refspecs)
        return done.stderr.decode(errors="replace").strip()

    async def tracking_refspecs(self) -> list[str]:
        """List the refspecs by which a plain `git fetch` updates the remote-tracking branches."""
        key = f"remote.{self.remote}.fetch"
        refspecs = await self.git.look_up("config", "--get-all", key, ok=(0, 1))
        return [refspec for refspec in refspecs.split() if ":refs/remotes/" in refspec]


async def remotes_of(git: Git) -> list[str]:
    return (await git.look_up("remote")).split()


def require_remote(name: str, known: Sequence[str]) -> None:
    if name not in known:
        hint = suggest(name, known, kind="remotes") if known else "Add it with `git remote add`."
        # The name may be a URL with a password.
        raise UsageError(f"there is no remote '{one_line(Secrets().redact_text(name))}'", hint=hint)


class RefUpdate(NamedTuple):
    old: Oid | None
    new: Oid | None


@dataclass(frozen=True)
class RetryingRemote:
    repo: Repository
    remote: str
    retry_seconds: float = 2
    """For how many seconds a failed transfer is tried again. Another push may hold a lock."""
    on_wait: Callable[[str], None] = _log.warning

    @property
    def with_long_retry(self) -> Self:
        """This remote with retries that outlast an outage, for when an agent's work is at stake."""
        return replace(self, retry_seconds=_OUTAGE_SECONDS)

    @property
    def url(self) -> str:
        return str(Path(self.remote).expanduser()) if self.remote[0] == "~" else self.remote

    async def refs(self, *patterns: str) -> dict[str, Oid]:
        return await self._retry(lambda: self._transport.refs(*patterns))

    async def fetch(self, ref: str) -> None:
        """Fetch a ref's objects only. The caller knows the commit, and pins what it keeps."""
        await self._retry(lambda: self._transport.fetch(ref))

    async def put(self, ref: str, commit: Oid) -> None:
        await self._retry(lambda: self._transport.push(f"+{commit}:{ref}"))

    async def delete(self, ref: str) -> None:
        await self._retry(lambda: self._transport.push(f":{ref}"))

    async def swap(self, updates: Mapping[str, RefUpdate]) -> bool:
        """Move all the refs, or none if one is not where it is expected. None stands for no ref."""
        leases = [f"--force-with-lease={ref}:{update.old or ''}" for ref, update in updates.items()]
        refspecs = [f"{update.new or ''}:{ref}" for ref, update in updates.items()]

        async def attempt() -> bool:
            try:
                await self._transport.push(*refspecs, options=["--atomic", *leases])
            except GitError:
                # A lost race, a held lock and a lost answer to a push that went through look alike.
                found = await replace(self, retry_seconds=0).refs(*updates)
                if all(found.get(ref) == update.old for ref, update in updates.items()):
                    raise
                return all(found.get(ref) == update.new for ref, update in updates.items())
            return True

        return await self._retry(attempt)

    async def transfer_lfs_files(self, direction: Literal["push", "fetch"], commit: Oid) -> None:
        """Push or fetch what the commit keeps in Git LFS, of which git knows only pointers."""
        attributes = ":(top,glob)**/.gitattributes"
        if await self._git.succeeds("grep", "-qF", "filter=lfs", commit, "--", attributes):
            await self._retry(lambda: self._git.run("lfs", direction, _ALIAS, commit))

    async def shares_history_with(self, commit: Oid) -> bool:
        """Say whether the remote holds the commit's project, or else has no branch at all."""
        refs = await self.refs()
        if not any(ref.startswith(BRANCHES) for ref in refs):
            return True
        tips = newline_terminated(refs.values())
        if "commit" in await self._git.text("cat-file", "--batch-check=%(objecttype)", stdin=tips):
            return True
        # All its refs may have moved on since the last fetch. Not every server answers this.
        common = ("fetch", "--negotiate-only", f"--negotiation-tip={commit}", _ALIAS)
        return bool(await self._git.text(*common, ok=ANY_EXIT))

    @property
    def _git(self) -> Git:
        git = self.repo.git.with_env(GIT_TERMINAL_PROMPT="0")
        return git.with_config(f"remote.{_ALIAS}.url={self.url}", "push.gpgSign=false")

    @property
    def _transport(self) -> Transport:
        return Transport(self._git, _ALIAS)

    async def _retry(self, attempt: Callable[[], Awaitable[T]]) -> T:
        async def report(error: GitError) -> None:
            self.on_wait(f"waiting for `temporal.remote`, as {error}")

        quiet_seconds = min(self.retry_seconds, _QUIET_SECONDS)
        try:
            return await retrying(attempt, GitError, Backoff(quiet_seconds, 0.2, _MAX_PAUSE))
        except GitError:
            if self.retry_seconds <= _QUIET_SECONDS:
                raise
        backoff = Backoff(self.retry_seconds - _QUIET_SECONDS, _MAX_PAUSE)
        return await retrying(attempt, GitError, backoff, report=report)
