"""A worker's own copy of a project: a bare repository that fills as orders arrive."""

import hashlib
import secrets
import time
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from cyberined.git.commits import CYBERINE
from cyberined.git.private_repository import snapshots_dir
from cyberined.git.remote import RefUpdate, RetryingRemote
from cyberined.git.repository import Repository
from cyberined.git.store import set_ref
from cyberined.model.names import DELIVERIES, ORDERS
from cyberined.system.files import remove_tree, state_home
from cyberined.system.locks import Lock, holding
from cyberined.workers.temporal.messages import WorkflowInput
from cyberined.workspace.pool import Pool

# As `git lfs install` sets them. Without them, agents and checks would see pointers.
_LARGE_FILES = {"filter.lfs.process": "git-lfs filter-process", "filter.lfs.required": "true"}
_SHA1_DIGITS = 40
_SNAPSHOT_SECONDS = 24 * 3600
_MAX_FETCH_SECONDS = 3600


def worker_directory() -> Path:
    return state_home() / "worker"


async def repack_mirrors() -> None:
    for path in worker_directory().glob("repositories/*/*.git"):
        await (repo := Repository(path, None)).repack_if_due()
        # A worker does not hear of a contest's end.
        for snapshot in snapshots_dir(repo).glob("*"):
            if time.time() - snapshot.stat().st_mtime > _SNAPSHOT_SECONDS and not any(
                slot.in_use for slot in Pool(repo).slots()
            ):
                remove_tree(snapshot)


@dataclass(frozen=True)
class Mirror:
    remote: str
    call: WorkflowInput

    @cached_property
    def repo(self) -> Repository:
        digest = hashlib.sha256(f"{self.remote} {self._hash}".encode()).hexdigest()[:10]
        directory = worker_directory() / "repositories" / digest
        return Repository(directory / f"{self.call.project}.git", None)

    @property
    def git_remote(self) -> RetryingRemote:
        return RetryingRemote(self.repo, self.remote)

    async def create(self) -> None:
        async with self._turn():
            if not self._mark("created").exists():
                # Agents need a name to commit, and submodules look for `origin`.
                origin = {"remote.origin.url": self.git_remote.url_without_password}
                settings = CYBERINE.settings() | origin | _LARGE_FILES
                await self.repo.create(settings, f"--object-format={self._hash}")
                self._mark("created").touch()

    async def fetch_order(self, git_remote: RetryingRemote) -> None:
        """One at a time, so that the history comes once. The ref tells the remote what is here."""
        parcel = self.call.parcel
        async with self._turn():
            await git_remote.fetch(ORDERS + self.call.step)
            await set_ref(self.repo.store, f"{ORDERS}latest", parcel)
            if not self._mark("may-push").exists():  # better found out before an agent is paid
                trial = f"{DELIVERIES}trial-{secrets.token_hex(8)}"
                await self.git_remote.put(trial, parcel)
                await self.git_remote.swap({trial: RefUpdate(parcel, None)})
                self._mark("may-push").touch()
        for commit in (await self.repo.store.read_commit(parcel)).parents:
            await self.git_remote.transfer_lfs_files("fetch", commit)

    def _mark(self, name: str) -> Path:
        return self.repo.git_dir / "cyberine" / name

    @property
    def _hash(self) -> str:
        return "sha1" if len(self.call.parcel) == _SHA1_DIGITS else "sha256"

    def _turn(self) -> AbstractAsyncContextManager[Lock]:
        return holding(self.repo.lock_path("fetch"), _MAX_FETCH_SECONDS, what="the mirror")
