"""Turning what an agent left in its worktree into commits under `results/`."""

import asyncio
import itertools
from contextlib import suppress

from cyberined.errors import CyberineError
from cyberined.git.command import GitError
from cyberined.git.history import commit_tree, tree_of
from cyberined.git.redaction import redacted
from cyberined.git.repository import Repository
from cyberined.git.snapshot import snapshot, without_rewind
from cyberined.git.store import NoSuchObjectError, create_ref
from cyberined.model.engine import READ_ONLY_ROLES, Failure
from cyberined.model.ids import Oid, RunId
from cyberined.model.names import FINAL, escaped, result_ref
from cyberined.model.outcomes import Job
from cyberined.model.trust import Trust
from cyberined.text import harmless
from cyberined.workers.environment import keys_here
from cyberined.workers.fence import made_refs
from cyberined.workers.pool import Lease, Slot

_REWOUND = Failure(
    kind="other", detail="it went back in history, and its work conflicts with what came after"
)


class UncollectedError(CyberineError):
    pass


async def collect(slot: Slot, lease: Lease, trust: Trust) -> Job:
    """The same for a job that has just ended and for one whose driver died."""
    try:
        return await _collect(slot, lease, trust)
    except GitError as error:
        raise UncollectedError(
            f"the work of {lease.job.name} stays in {slot.worktree.path}, as {error}",
            hint=f"Mend that there, then run `cyberine resume {lease.ticket.run}`.",
        ) from None


async def _collect(slot: Slot, lease: Lease, trust: Trust) -> Job:
    job, worktree, git = lease.job, slot.worktree, slot.repo.git
    if job.role in READ_ONLY_ROLES:
        return job
    if not (worktree.path.is_dir() and worktree.pristine_index.exists()):
        gone = Failure(kind="other", detail="its worktree was deleted")
        return job.model_copy(update={"failure": job.failure or gone})
    taken, head = await asyncio.gather(
        snapshot(worktree, lease.checked_out, lease.provided), worktree.head()
    )
    # A mediator's HEAD is one side of the merge, not the commit that it starts from.
    if job.role == "mediate" or await _is_just_ahead(slot.repo, head, lease.checked_out):
        head = None
    keys = keys_here(trust).values()
    clean = await redacted(git, job.start, taken.tree, keys)
    tree = await without_rewind(git, lease.checked_out, head, clean.tree)
    commit = None
    if tree and tree != await tree_of(git, job.start):
        commit = await _commit_once(slot.repo, tree, lease)
    kept = commit
    if tree is None or taken.left_out:
        message = f"What {job.name} left that cannot be part of a result\n"
        everything = (await redacted(git, job.start, taken.everything, keys)).tree
        kept = await commit_tree(git, everything, [commit or job.start], message)
    left_out = [*taken.left_out, *(f"a model key in {path}" for path in clean.paths)]
    update = {
        "commit": commit,
        "ref": kept and await pin(slot.repo, lease.owner, job.name, kept),
        "left_out": tuple(map(harmless, left_out)),
        "failure": job.failure or (None if tree else _REWOUND),
    }
    return job.model_copy(update=update)


async def _is_just_ahead(repo: Repository, head: Oid | None, start: Oid) -> bool:
    """The usual case, in which git need not be asked whether the agent went back in history."""
    with suppress(NoSuchObjectError):
        return head is not None and start in (await repo.store.read_commit(head)).parents
    return False


async def give_back(slot: Slot, lease: Lease) -> None:
    """Free the slot, and move the branches that the agent made to `results/`."""
    repo = slot.repo
    await slot.worktree.detach(lease.job.start)
    if names := made_refs(slot.scratch):
        made = {ref: commit for ref, commit in (await repo.refs(*names)).items() if ref in names}
        for ref, commit in made.items():
            await pin(repo, lease.owner, f"{lease.job.name}-{ref.rpartition('/')[2]}", commit)
        await repo.delete_unused_branches(made)
    slot.clear_lease()


async def _commit_once(repo: Repository, tree: Oid, lease: Lease) -> Oid:
    if lease.kept_at and await tree_of(repo.git, lease.kept_at) == tree:
        return lease.kept_at
    return await commit_tree(repo.git, tree, [lease.job.start], lease.message)


async def pin(repo: Repository, run: RunId, name: str, commit: Oid) -> str:
    """Keep a commit under `results/`, beside any that has the name already."""
    for number in itertools.count(2 if name == FINAL else 1):
        ref = result_ref(run, escaped(name) + (f".{number}" if number > 1 else ""))
        if await create_ref(repo.store, ref, commit):
            break
    return ref
