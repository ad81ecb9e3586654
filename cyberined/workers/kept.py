"""Worktrees that are kept for a person to look at and edit."""

from pathlib import Path

from cyberined.git.repository import Repository
from cyberined.git.snapshot import Provided
from cyberined.git.submodules import check_out_submodules
from cyberined.model.ids import RunId
from cyberined.model.orders import JobOrder
from cyberined.model.outcomes import Job
from cyberined.redaction import Secrets
from cyberined.workers.collection import collect, give_back
from cyberined.workers.pool import Lease, Pool


def kept_worktrees(repo: Repository, run: RunId) -> dict[str, Path]:
    leases = Pool(repo).leases(run)
    return {
        lease.lane: slot.worktree.path for slot, lease in leases if lease.kept_at and lease.lane
    }


async def keep_here(repo: Repository, order: JobOrder, job: Job) -> None:
    """For a job that ran on another machine."""
    async with Pool(repo).borrow() as slot:
        await slot.worktree.reset(job.tip)
        await slot.private.create(job.tip)
        await check_out_submodules(slot.private, slot.worktree.path, job.tip)
        slot.disown_private_repository()
        kept = {"job": job, "checked_out": job.tip, "kept_at": job.tip, "keeps_worktree": True}
        slot.write_lease(Lease.of(order, order.ticket.run, Provided()).model_copy(update=kept))


async def read_kept(
    repo: Repository,
    run: RunId,
    secrets: Secrets,
    *,
    release: bool = False,
    lane: str | None = None,
) -> dict[str, Job]:
    """By lane, the work in each worktree that has changed since it was last read into git."""
    edited = {}
    async for slot, lease in Pool(repo).reclaim(run):
        if lease.kept_at and lease.lane and lane in (None, lease.lane):
            job = await collect(slot, lease, secrets) if slot.worktree.path.is_dir() else None
            if job and (job.tip, job.doubts) != (lease.kept_at, lease.job.doubts):
                edited[lease.lane] = job
            if release:
                await give_back(slot, lease)
    return edited


async def mark_read(repo: Repository, run: RunId, edited: dict[str, Job]) -> None:
    async for slot, lease in Pool(repo).reclaim(run):
        if lease.kept_at and lease.lane in edited:
            slot.write_lease(lease.model_copy(update={"kept_at": edited[lease.lane].tip}))
