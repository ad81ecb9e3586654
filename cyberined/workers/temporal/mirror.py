"""A worker's own copy of a project: a bare repository that fills as orders arrive."""

import hashlib
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass
from pathlib import Path

from cyberined.git.command import Git, GitError
from cyberined.git.ferry import Ferry
from cyberined.git.repository import Repository
from cyberined.git.store import OWN_EMAIL, OWN_NAME, set_ref
from cyberined.model.names import ORDERS
from cyberined.system.folders import state_home
from cyberined.system.locks import Lock, holding
from cyberined.workers.temporal.messages import Call

_SHA1_DIGITS = 40
_LONGEST_FETCH_SECONDS = 3600


def worker_folder() -> Path:
    return state_home() / "worker"


async def repack_mirrors() -> None:
    """Cyberine's gits never do it in passing."""
    for path in worker_folder().glob("repositories/*/*.git"):
        git = Repository(path, None).git.with_config("gc.auto=6700", "gc.autoDetach=false")
        with suppress(GitError):
            await git.run("gc", "--auto", "--quiet")


@dataclass(frozen=True)
class Mirror:
    remote: str
    call: Call

    @property
    def repo(self) -> Repository:
        digest = hashlib.sha256(f"{self.remote} {self._hash}".encode()).hexdigest()[:10]
        folder = worker_folder() / "repositories" / digest
        return Repository(folder / f"{self.call.project}.git", None)

    @property
    def ferry(self) -> Ferry:
        return Ferry(self.repo, self.remote)

    async def create(self) -> None:
        ready = self.repo.git_dir / "cyberine" / "ready"
        async with self._turn():
            if not ready.exists():
                init = ("init", "--quiet", "--bare", "--template=", f"--object-format={self._hash}")
                await Git(self.repo.git_dir).run(*init)
                # Agents need a name to commit; submodules and LFS look for `origin`.
                settings = {"user.name": OWN_NAME, "user.email": OWN_EMAIL}
                for key, value in (settings | {"remote.origin.url": self.ferry.url}).items():
                    await self.repo.git.run("config", key, value)
                ready.touch()

    async def fetch_order(self) -> None:
        """One at a time, so that the history comes once. The ref tells the remote what is here."""
        async with self._turn():
            await self.ferry.patient.fetch(ORDERS + self.call.step)
            await set_ref(self.repo.store, f"{ORDERS}latest", self.call.parcel)

    @property
    def _hash(self) -> str:
        return "sha1" if len(self.call.parcel) == _SHA1_DIGITS else "sha256"

    def _turn(self) -> AbstractAsyncContextManager[Lock]:
        return holding(self.repo.lock_path("fetch"), _LONGEST_FETCH_SECONDS, what="the mirror")
