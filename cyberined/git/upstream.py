"""A branch of a remote that runs start from and land on, and the local record of its tip."""

import re
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from cyberined.errors import TemporaryError
from cyberined.git.command import ANY_EXIT, Git, GitError, retried_if_killed
from cyberined.git.crash_recovery import remove_abandoned
from cyberined.git.remote import Transport
from cyberined.git.repository import Repository
from cyberined.git.store import set_ref
from cyberined.model.names import BRANCHES, Oid, upstream_ref
from cyberined.system.files import write_atomically
from cyberined.system.locks import Lock, holding
from cyberined.text import one_line

UPSTREAM_SETTING = "cyberine.upstream"
FRESH_SECONDS = 2
"""For how long a fetch will do to admit requests, which may come by the hundred."""
_NETWORK_SECONDS = 600
_STATUS_LINE = re.compile(r"^(.)\t[^\t]*\t(.*)$", re.MULTILINE)


class UnreachableError(TemporaryError):
    """The remote did not answer, or did not let this user in."""


class RefusedError(Exception):
    """A push did not go through. Its text is what git and the remote said."""

    def __init__(self, words: str, *, is_final: bool) -> None:
        super().__init__(words)
        self.is_final = is_final
        """Whether the remote has declined it, as opposed to a failure that may pass."""


async def upstream_of(repo: Repository) -> str | None:
    """Return the name of the remote that the repository follows."""
    return (await repo.config()).get(UPSTREAM_SETTING) or None


async def known_tip(repo: Repository, branch: str) -> Oid | None:
    """Return the branch's tip as last fetched from the upstream, or else the local one."""
    remote = await upstream_of(repo)
    fetched = await repo.store.resolve(upstream_ref(remote, branch)) if remote else None
    return fetched or await repo.branch_tip(branch)


@dataclass(frozen=True)
class RemoteBranch:
    repo: Repository
    remote: str
    branch: str

    def __str__(self) -> str:
        return f"{self.remote}/{self.branch}"

    @property
    def ref(self) -> str:
        """The local ref for the branch's last known tip. A bare clone has no tracking branch."""
        return upstream_ref(self.remote, self.branch)

    async def fetch(self, max_age: float = 0) -> Oid | None:
        """Return its tip, or None if it does not exist. Callers that wait share one fetch."""
        asked = time.time_ns() - max_age * 1e9
        async with self._lock():
            with suppress(FileNotFoundError, ValueError):
                if asked < int(self._stamp.read_text()) <= time.time_ns():
                    return await self.repo.store.resolve(self.ref)
            began = time.time_ns()
            try:
                tip = await retried_if_killed(self._fetch)()
            except GitError as error:
                raise UnreachableError(
                    f"cannot fetch {self}: {_without_passwords(one_line(error.output, 400))}",
                    hint=f"See that `git fetch {self.remote}` works here with no prompt.",
                ) from None
            if tip:
                await set_ref(self.repo.store, self.ref, tip)
                write_atomically(self._stamp, str(began))
            return tip

    async def _fetch(self) -> Oid | None:
        # Git is given no ref to write, so that a killed git leaves no lock behind.
        transport, name = Transport(self._git, self.remote), BRANCHES + self.branch
        tip = (await transport.refs(name)).get(name)
        if tip and tip != await self.repo.store.resolve(self.ref):
            await transport.fetch_objects(name)
            # The branch may have been rewritten between the two calls.
            if await self._git.text("cat-file", "-t", tip, ok=ANY_EXIT) != "commit":
                return await self._fetch()
        return tip

    async def push(self, old: Oid | None, new: Oid, *held: Lock) -> None:
        """Move it to a commit if it is still at `old`, or raise `RefusedError`.

        Git inherits the locks, so that whoever takes one next finds the push over.
        """
        name = BRANCHES + self.branch
        async with self._lock() as lock:
            # With the user's hooks, as Git LFS uploads its files in one.
            git = replace(self._git, hooks=True, locks=tuple(one.fd for one in (lock, *held)))
            self._stamp.unlink(missing_ok=True)
            is_only_unfinished = not self._pushing.exists()
            write_atomically(self._pushing, "")
            try:
                done = await Transport(git, self.remote).push_if_at(name, old, new)
            except GitError as error:
                raise RefusedError(error.output, is_final=False) from None
            if is_only_unfinished:
                self._pushing.unlink()
            status = _STATUS_LINE.search(done.stdout.decode(errors="replace"))
            if status and status[1] != "!":
                await set_ref(self.repo.store, self.ref, new)
                return
        lines = done.stderr.decode(errors="replace").splitlines()
        said = [line.removeprefix("remote:") for line in lines if not line.startswith("hint:")]
        words = " ".join([*said, status[2] if status else ""])
        words = re.sub(r"error: failed to push some refs to '[^']*'", "", words)
        # If the remote could not lock the ref, another push was busy with it, which passes.
        is_final = bool(status and not re.search("remote failure|stale info|failed to", status[2]))
        raise RefusedError(_without_passwords(one_line(words, 1000)), is_final=is_final)

    async def delete(self) -> None:
        """Delete it, unless it has moved since it was last seen, or the remote refuses."""
        async with self._lock():
            if tip := await self.repo.store.resolve(self.ref):
                self._stamp.unlink(missing_ok=True)
                transport = Transport(self._git, self.remote)
                await transport.push_if_at(BRANCHES + self.branch, tip, Oid(""))
                await self.repo.delete_refs({self.ref: tip})

    @property
    def _git(self) -> Git:
        return replace(self.repo.git, timeout=_NETWORK_SECONDS).with_env(GIT_TERMINAL_PROMPT="0")

    @property
    def _stamp(self) -> Path:
        """A file with the time at which the latest fetch began."""
        return self.repo.lock_path("upstream", f"fetched {self}")

    @property
    def _pushing(self) -> Path:
        """A file that exists from the start of a push until all that it may have left is gone."""
        return self.repo.lock_path("upstream", f"pushing {self}")

    @asynccontextmanager
    async def _lock(self) -> AsyncIterator[Lock]:
        # Else a slow fetch could record a tip from before a push that has ended since.
        path = self.repo.lock_path("upstream", str(self))
        async with holding(path, 3 * _NETWORK_SECONDS, what=f"the connection to {self}") as lock:
            # A push moves the user's remote-tracking branch too, whose lock would stop a fetch.
            left = [self.repo.git_dir / f"refs/remotes/{self}.lock"]
            if self._pushing.exists() and await remove_abandoned(
                self.repo.git, self.repo.git_dir, left, since=0
            ):
                self._pushing.unlink()
            yield lock


def _without_passwords(text: str) -> str:
    return re.sub(r"(://)[^/@\s]*@", r"\1", text)
