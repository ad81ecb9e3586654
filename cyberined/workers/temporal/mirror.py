"""A worker's own copy of a project: a bare repository that fills as orders arrive."""

import hashlib
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path

from cyberined.git.ferry import Ferry
from cyberined.git.identity import CYBERINE
from cyberined.git.repository import Repository
from cyberined.git.store import set_ref
from cyberined.model.names import ORDERS
from cyberined.system.folders import state_home
from cyberined.system.locks import Lock, holding
from cyberined.workers.temporal.messages import Call

_SHA1_DIGITS = 40
_LONGEST_FETCH_SECONDS = 3600


def worker_folder() -> Path:
    return state_home() / "worker"


async def repack_mirrors() -> None:
    for path in worker_folder().glob("repositories/*/*.git"):
        await Repository(path, None).repack_if_due()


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
                # Agents need a name to commit; submodules and LFS look for `origin`.
                settings = CYBERINE.settings() | {"remote.origin.url": self.ferry.url}
                await self.repo.create(settings, f"--object-format={self._hash}")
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
