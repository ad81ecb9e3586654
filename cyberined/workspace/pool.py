"""The worktrees of one repository. They are reused, as a reset is far quicker than a checkout.

A slot is in use while its lock is held. A slot with a lease but no holder has an agent's edits in
it that are not yet in git: only the run that owns the lease may clear it.
"""

import itertools
import json
import math
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from cyberined.engines.base import SessionFiles
from cyberined.git.leftovers import SetupOutputs
from cyberined.git.private_repository import PrivateRepository, gitfile_for
from cyberined.git.repository import Repository
from cyberined.git.worktree import Worktree, submodules_of
from cyberined.model.artifacts import ARTIFACTS_DIRECTORY
from cyberined.model.base import FrozenModel, evolve, now
from cyberined.model.doubts import Doubt
from cyberined.model.migration import migrate_lease
from cyberined.model.names import Oid, RunId, escaped
from cyberined.model.steps import JobResult, JobSpec, StepId
from cyberined.redaction import Fingerprint
from cyberined.system.files import (
    has_dot_directory,
    is_real_directory,
    remove_tree,
    replace_file,
    visible_worktrees_home,
    write_atomically,
)
from cyberined.system.locks import holding, is_held, try_lock
from cyberined.system.process import kill_marked
from cyberined.system.tasks import in_thread

SLOT_VARIABLE = "CYBERINE_SLOT"
"""The variable by which a slot's processes are found if their reaper and driver both die."""
SHELLS = RunId("--shells")
"""The owner of each shell's lease. It is no run, so that no driver waits for a shell to end."""
_DYING_AGENT_SECONDS = 60


class Lease(FrozenModel):
    """The record beside a worktree of whose uncollected work it holds."""

    owner: RunId
    step_id: StepId
    job: JobResult
    """The job as it would be recorded if it ended now, less its edits."""
    checked_out: Oid
    lane: str | None
    message: str
    setup_outputs: SetupOutputs
    """What `setup` made."""
    secrets: tuple[Fingerprint, ...] = ()
    """The job's secrets, for a driver that collects it without the first one's environment."""
    keeps_worktree: bool = False
    activity: str = ""
    session_files: SessionFiles | None = None
    """Where the engine writes its conversation, until that is stored."""
    kept_at: Oid | None = None
    """The commit that the worktree holds, once the job is recorded and the user may edit it."""
    shell_base: Oid | None = None
    """In a shell's lease, the commit on which the user's edits are to be stored."""

    @classmethod
    def of(cls, spec: JobSpec, owner: RunId, setup_outputs: SetupOutputs) -> Self:
        return cls(
            owner=owner,
            step_id=spec.step_id,
            job=spec.job(),
            checked_out=spec.partial or spec.start,
            lane=spec.lane,
            message=spec.message,
            setup_outputs=setup_outputs,
            keeps_worktree=spec.keep_worktree,
        )

    def with_doubts(self, doubts: tuple[Doubt, ...]) -> Self:
        return evolve(self, job=evolve(self.job, doubts=doubts))


@dataclass(frozen=True)
class Slot:
    repo: Repository
    directory: Path
    locks: tuple[int, ...] = ()

    @property
    def worktree(self) -> Worktree:
        # Some tools take the project's name from its directory.
        name = self.repo.state_dir.name.rpartition("-")[0]
        return Worktree(self.repo, (self.directory / "tree").resolve() / name, self.locks)

    @property
    def private(self) -> PrivateRepository:
        return PrivateRepository(self.repo, self.directory / "git")

    @property
    def scratch(self) -> Path:
        return self.directory / "scratch"

    @property
    def artifacts(self) -> Path:
        """The job's `$CYBERINE_ARTIFACTS`, among the files that it exchanges with cyberine."""
        return self.scratch / "files" / ARTIFACTS_DIRECTORY

    @property
    def lock_path(self) -> Path:
        return self.directory / "lock"

    @property
    def in_use(self) -> bool:
        return is_held(self.lock_path)

    @property
    def lease_paths(self) -> tuple[Path, Path]:
        """The latest lease, and the last one that was flushed to the disk.

        An agent's progress is saved five times a second, which is too often to wait for the disk.
        A loss of power may empty the latest, so the flushed one is written first and removed last.
        """
        return self.directory / "lease.json", self.directory / "lease-flushed.json"

    @property
    def has_lease(self) -> bool:
        """Whether there is a lease, even an unreadable one: the worktree may still hold work."""
        return any(path.exists() for path in self.lease_paths)

    @property
    def has_uncollected_work(self) -> bool:
        return self.has_lease and not ((lease := self.read_lease()) and lease.kept_at)

    def read_lease(self) -> Lease | None:
        for path in self.lease_paths:
            with suppress(FileNotFoundError, ValueError, LookupError, TypeError):
                return Lease.model_validate(migrate_lease(json.loads(path.read_bytes())))
        return None

    def write_lease(self, lease: Lease, *, durably: bool = True) -> None:
        (latest, flushed), text = self.lease_paths, lease.model_dump_json()
        if durably:
            write_atomically(flushed, text, durably=True)
        write_atomically(latest, text)

    def clear_lease(self) -> None:
        for path in self.lease_paths:
            path.unlink(missing_ok=True)

    @property
    def teardown_path(self) -> Path:
        """A file that exists for as long as a job's `teardown` has yet to run."""
        return self.directory / "teardown.json"

    @property
    def dirty_marker(self) -> Path:
        """A file that exists from when the slot is borrowed until it is released cleanly."""
        return self.directory / "untidy"

    async def clean_up(self) -> None:
        """End a dead borrower's processes, and remove its locks. The caller holds the slot."""
        if self.dirty_marker.exists():
            await in_thread(kill_marked, SLOT_VARIABLE, str(self.directory))
            self.worktree.remove_locks()
            self.unlink_private_repository()
            self.dirty_marker.unlink()

    async def take_over(self, lease: Lease) -> None:
        """Make an earlier borrower's work ready to be read. The caller holds the slot."""
        await self.clean_up()
        self.worktree.link()  # the repository may have moved
        await self.worktree.repair_index(lease.checked_out)

    async def move_to_visible_path(self) -> None:
        """Keep the worktree where its path has no dot-directory, if such a place can be had."""
        location = visible_worktrees_home() / self.repo.state_dir.name / self.directory.name
        if not has_dot_directory(location) and os.access(Path.home(), os.W_OK):
            await self._remove_worktree()
            visible_worktrees_home().mkdir(mode=0o700, exist_ok=True)
            location.mkdir(parents=True, exist_ok=True)
            (self.directory / "tree").symlink_to(location)

    def unlink_private_repository(self) -> None:
        """Leave no `.git` by which the user's git would run with config that the job wrote."""
        worktree = self.worktree
        worktree.link()
        for submodule in submodules_of(self.private):
            location = worktree.path / submodule.path
            if is_real_directory(location) and location.resolve() == location:
                location.chmod(0o755)
                replace_file(location / ".git", gitfile_for(submodule.private.reader_dir))

    async def empty(self) -> None:
        """Delete the slot's contents, but for the lock file, which a process may have open."""
        await self.clean_up()
        self.clear_lease()
        await self._remove_worktree()
        for directory in (self.scratch, self.private.directory, self.directory / "home"):
            await in_thread(remove_tree, directory)

    async def _remove_worktree(self) -> None:
        location = self.worktree.path.parent
        await self.worktree.remove()
        for directory in (location, self.directory / "tree"):
            await in_thread(remove_tree, directory)
        if location.is_relative_to(visible_worktrees_home()):
            with suppress(OSError):
                location.parent.rmdir()
                location.parent.parent.rmdir()


class Pool:
    def __init__(self, repo: Repository) -> None:
        self._repo = repo
        self.directory = repo.state_dir / "worktrees"
        self._last_of_lane: dict[str, Slot] = {}

    def slots(self) -> list[Slot]:
        numbers = sorted(int(path.name) for path in self.directory.glob("[0-9]*"))
        return [self._slot(number) for number in numbers]

    def leases(self, run: RunId | None = None) -> Iterator[tuple[Slot, Lease]]:
        for slot in self.slots():
            if (lease := slot.read_lease()) and (
                lease.owner == run if run else lease.owner != SHELLS
            ):
                yield slot, lease

    @asynccontextmanager
    async def borrow(
        self, *, size: float = math.inf, lane: str | None = None, preferred: str | None = None
    ) -> AsyncIterator[Slot]:
        """Borrow a free slot. A slot whose number is over `size` is emptied afterwards.

        The slot whose worktree has the path `preferred` comes first, and then the lane's last.
        """
        self._repo.claim_state_dir()
        own = (
            [one for one in self.slots() if str(one.worktree.path) == preferred]
            if preferred
            else []
        )
        own += [self._last_of_lane[lane]] if lane in self._last_of_lane else []
        for slot in itertools.chain(own, map(self._slot, itertools.count(1))):
            if lock := try_lock(slot.lock_path):
                with lock:
                    if slot.has_lease:
                        continue
                    if lane:
                        self._last_of_lane[lane] = slot
                    await slot.clean_up()
                    slot.dirty_marker.touch()
                    yield replace(slot, locks=(lock.fd,))
                    slot.worktree.remove_locks()
                    slot.dirty_marker.unlink(missing_ok=True)
                    if int(slot.directory.name) > size and not slot.has_lease:
                        await slot.empty()
                return

    async def reclaim(self, run: RunId) -> AsyncIterator[tuple[Slot, Lease]]:
        """Yield each slot that the run has a lease on, locked, once its processes are gone."""
        for slot, _ in list(self.leases(run)):
            async with holding(
                slot.lock_path, _DYING_AGENT_SECONDS, what=str(slot.directory)
            ) as lock:
                if (lease := slot.read_lease()) and lease.owner == run:
                    await slot.take_over(lease)
                    yield replace(slot, locks=(lock.fd,)), lease

    async def clean_up(self) -> None:
        """Clean up after dead borrowers. A check has no lease, so no run reclaims its slot."""
        for slot in self.slots():
            if slot.dirty_marker.exists() and (lock := try_lock(slot.lock_path)):
                with lock:
                    await slot.clean_up()

    def _slot(self, number: int) -> Slot:
        return Slot(self._repo, self.directory / str(number))


def log_directory(repo: Repository, run: RunId) -> Path:
    return repo.state_dir / "logs" / run


def new_log_path(repo: Repository, run: RunId, step: str) -> Path:
    """Name a log, so that logs sort by their start and a repeated step keeps its earlier log."""
    return log_directory(repo, run) / f"{now():%Y%m%dT%H%M%S%f}-{escaped(step)}.log"
