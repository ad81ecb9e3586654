"""The worktrees of one repository. They are reused, as a reset is far quicker than a checkout.

A slot is in use while its lock is held. A slot with a lease but no holder has an agent's edits in
it that are not yet in git: only the run that owns the lease may clear it.
"""

import asyncio
import itertools
import math
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from pydantic import ValidationError

from cyberined.git.repository import Repository
from cyberined.git.snapshot import Provided
from cyberined.git.worktree import Worktree
from cyberined.model.base import Value
from cyberined.model.ids import Oid, RunId
from cyberined.model.orders import JobOrder, Ticket
from cyberined.model.outcomes import Job
from cyberined.system.folders import remove_tree, write_atomically
from cyberined.system.locks import holding, is_held, try_lock
from cyberined.system.process import kill_marked

SLOT_MARK = "CYBERINE_SLOT"
"""The variable by which a slot's processes are found if their guard and driver both die."""
_DYING_AGENT_SECONDS = 60


class Lease(Value):
    owner: RunId
    ticket: Ticket
    job: Job
    """The job as it would be recorded if it ended now, less its edits."""
    checked_out: Oid
    lane: str | None
    message: str
    provided: Provided
    activity: str = ""
    kept_at: Oid | None = None
    """Set once the job is recorded and its worktree is a person's: the commit that it holds."""

    @classmethod
    def of(cls, order: JobOrder, owner: RunId, provided: Provided) -> Self:
        return cls(
            owner=owner,
            ticket=order.ticket,
            job=order.job(),
            checked_out=order.partial or order.start,
            lane=order.lane,
            message=order.message,
            provided=provided,
        )


@dataclass(frozen=True)
class Slot:
    repo: Repository
    folder: Path
    locks: tuple[int, ...] = ()

    @property
    def worktree(self) -> Worktree:
        # Some tools take the project's name from its folder.
        return Worktree(self.repo, self.folder / "tree" / self.repo.name, self.locks)

    @property
    def scratch(self) -> Path:
        return self.folder / "scratch"

    @property
    def lock_path(self) -> Path:
        return self.folder / "lock"

    @property
    def in_use(self) -> bool:
        return is_held(self.lock_path)

    def read_lease(self) -> Lease | None:
        with suppress(FileNotFoundError, ValidationError):
            return Lease.model_validate_json((self.folder / "lease.json").read_bytes())
        return None

    def write_lease(self, lease: Lease) -> None:
        write_atomically(self.folder / "lease.json", lease.model_dump_json())

    def clear_lease(self) -> None:
        (self.folder / "lease.json").unlink(missing_ok=True)

    @property
    def untidy_flag(self) -> Path:
        """There from when the slot is borrowed until it is handed back in good order."""
        return self.folder / "untidy"

    async def clear_up(self) -> None:
        """After a borrower that died. The caller holds the slot."""
        if self.untidy_flag.exists():
            await asyncio.to_thread(kill_marked, SLOT_MARK, str(self.folder))
            self.worktree.remove_locks()
            self.untidy_flag.unlink()

    async def empty(self) -> None:
        """The lock file stays, as someone may be about to lock it."""
        await self.clear_up()
        self.clear_lease()
        await self.worktree.remove()
        if self.scratch.exists():
            remove_tree(self.scratch)


class Pool:
    def __init__(self, repo: Repository) -> None:
        self._repo = repo
        self.folder = repo.state_dir / "worktrees"
        self._last_of_lane: dict[str, Slot] = {}

    def slots(self) -> list[Slot]:
        numbers = sorted(int(path.name) for path in self.folder.glob("[0-9]*"))
        return [self._slot(number) for number in numbers]

    def leases(self, run: RunId | None = None) -> Iterator[tuple[Slot, Lease]]:
        for slot in self.slots():
            if (lease := slot.read_lease()) and run in (None, lease.owner):
                yield slot, lease

    @asynccontextmanager
    async def borrow(
        self, *, size: float = math.inf, lane: str | None = None
    ) -> AsyncIterator[Slot]:
        """A free slot, this lane's last if it can be had. One beyond `size` is emptied after."""
        own = [self._last_of_lane[lane]] if lane in self._last_of_lane else []
        for slot in itertools.chain(own, map(self._slot, itertools.count(1))):
            if lock := try_lock(slot.lock_path):
                with lock:
                    if slot.read_lease():
                        continue
                    if lane:
                        self._last_of_lane[lane] = slot
                    await slot.clear_up()
                    slot.untidy_flag.touch()
                    yield replace(slot, locks=(lock.fd,))
                    slot.untidy_flag.unlink(missing_ok=True)
                    if int(slot.folder.name) > size and not slot.read_lease():
                        await slot.empty()
                return

    async def reclaim(self, run: RunId) -> AsyncIterator[tuple[Slot, Lease]]:
        """Each slot that the run has a lease on, locked, once its processes are gone."""
        for slot, _ in list(self.leases(run)):
            async with holding(slot.lock_path, _DYING_AGENT_SECONDS, what=str(slot.folder)) as lock:
                if (lease := slot.read_lease()) and lease.owner == run:
                    await slot.clear_up()
                    yield replace(slot, locks=(lock.fd,)), lease

    async def clear_up(self) -> None:
        """A check has no lease, so nobody reclaims the slot of one whose driver died."""
        for slot in self.slots():
            if slot.untidy_flag.exists() and (lock := try_lock(slot.lock_path)):
                with lock:
                    await slot.clear_up()

    def _slot(self, number: int) -> Slot:
        return Slot(self._repo, self.folder / str(number))
