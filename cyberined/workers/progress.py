"""The progress of steps that are not yet recorded, on this machine and on workers."""

import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from pydantic import ValidationError

from cyberined.git.diff import Size
from cyberined.git.repository import Repository
from cyberined.git.snapshot import size_so_far
from cyberined.model.base import FrozenModel
from cyberined.model.names import RunId
from cyberined.model.steps import JobResult, StepId
from cyberined.system.files import write_atomically
from cyberined.workspace.pool import Lease, Pool, Slot


class Progress(FrozenModel):
    step_id: StepId
    name: str
    lane: str | None
    started: datetime
    job: JobResult | None
    """The job as it would be recorded if it ended now, less its edits. None for a check."""
    at_work: bool = True
    activity: str = ""
    size: Size | None = None
    worker: str | None = None
    heard: datetime | None = None
    """When the driver last had a heartbeat from that worker."""
    worktree: Path | None = None


class RemoteProgressStore:
    """Files in which a driver saves the workers' progress, for other processes to read."""

    def __init__(self, repo: Repository) -> None:
        self._directory = repo.state_dir / "elsewhere"

    def entries(self, run: RunId | None) -> Iterator[tuple[str, Progress]]:
        for path in sorted(self._directory.glob("[0-9]*")):
            with suppress(FileNotFoundError, ValidationError):
                progress = Progress.model_validate_json(path.read_bytes())
                if run in (None, progress.step_id.run):
                    yield path.name, progress

    def save(self, log_name: str, progress: Progress) -> None:
        """Save a step's progress under its log's name, which differs for each attempt."""
        write_atomically(self._directory / log_name, progress.model_dump_json())

    def mark_idle(self, step_id: StepId) -> None:
        """Mark a step as no longer running. Its entries stay, as their cost still counts."""
        for log_name, progress in self.entries(step_id.run):
            if progress.step_id.key == step_id.key and progress.at_work:
                self.save(log_name, progress.model_copy(update={"at_work": False}))

    def remove(self, log_name: str) -> None:
        (self._directory / log_name).unlink(missing_ok=True)


class DiffSizes:
    """The size of each working agent's diff. Measuring takes at most a twentieth of the time."""

    def __init__(self) -> None:
        self._measured: dict[tuple[Path, str], tuple[float, Size | None]] = {}

    async def of(self, slot: Slot, lease: Lease) -> Size | None:
        key, started_at = (slot.directory, lease.step_id.key), time.monotonic()
        if started_at >= self._measured.get(key, (0, None))[0]:
            size = await size_so_far(slot.worktree, lease.setup_outputs)
            self._measured[key] = (started_at + max(2, 20 * (time.monotonic() - started_at)), size)
        return self._measured[key][1]


def in_flight_steps(repo: Repository, run: RunId | None = None) -> list[Progress]:
    """List the steps that have started and are not yet recorded, running or not."""
    local = (_progress_of(slot, lease) for slot, lease in Pool(repo).leases(run))
    return [*local, *(progress for _, progress in RemoteProgressStore(repo).entries(run))]


async def running_steps(repo: Repository, run: RunId, sizes: DiffSizes) -> list[Progress]:
    """List a run's steps that are running now, each with the size of its diff."""
    local = [
        progress.model_copy(update={"size": await sizes.of(slot, lease)})
        for slot, lease in Pool(repo).leases(run)
        if (progress := _progress_of(slot, lease)).at_work
    ]
    remote = (progress for _, progress in RemoteProgressStore(repo).entries(run))
    return local + [progress for progress in remote if progress.at_work]


def _progress_of(slot: Slot, lease: Lease) -> Progress:
    return Progress(
        step_id=lease.step_id,
        name=lease.job.name,
        lane=lease.lane,
        started=lease.job.started,
        job=lease.job,
        at_work=not lease.kept_at and slot.in_use,
        activity=lease.activity,
        worktree=slot.worktree.path,
    )
