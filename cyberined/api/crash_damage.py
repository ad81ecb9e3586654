"""Finding the records that a faulty disk has damaged, and the command that clears each away.

Cyberine flushes what it must not lose, so a loss of power alone damages none of them. Damaged
objects are left to `git fsck`.
"""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from cyberined.errors import CyberineError
from cyberined.git.branch_update import interrupted_moves
from cyberined.git.checkout import BusyError
from cyberined.git.refs import list_refs
from cyberined.git.repository import Repository
from cyberined.landing.merge_queue import MergeQueue
from cyberined.model.names import OWN_REFS, RESULTS, RUNS
from cyberined.model.run import Run
from cyberined.runs.lookup import Unreadable, read_runs
from cyberined.workspace.pool import Pool


class Damage(NamedTuple):
    problem: str
    repair: str
    """A shell command, to be run in the repository."""


async def damage(repo: Repository) -> list[Damage]:
    """List the damage, in the order in which to repair it. This writes nothing."""
    tips, broken = await list_refs(repo.git, *OWN_REFS)
    runs = await read_runs(repo, {ref: tips[ref] for ref in tips if ref.startswith(RUNS)})
    return [
        *(_broken_ref(repo, ref) for ref in broken),
        *(_unreadable(run) for run in runs if isinstance(run, Unreadable) and run.is_damaged),
        *_identity(repo, [run for run in runs if isinstance(run, Run)]),
        *_leases(repo),
    ]


async def repair_interrupted(repo: Repository) -> None:
    """Clean up after interrupted work now, as the next landing would."""
    await repo.clean_up_after_killed_gits()
    for branch in interrupted_moves(repo):
        try:
            async with MergeQueue(repo, branch).lock():
                pass
        except BusyError as error:
            raise CyberineError(str(error), hint="Fix that, then try again.") from None


def _leases(repo: Repository) -> Iterator[Damage]:
    for slot in Pool(repo).slots():
        if slot.has_lease and slot.read_lease() is None and not slot.in_use:
            problem = (
                f"the record of the job in {slot.worktree.path} is damaged; "
                "its files are untouched, and the repair moves them aside"
            )
            kept = Path.home() / f"cyberine-work-{slot.repo.name}-{slot.directory.name}"
            move = shlex.join(["mv", str(slot.worktree.path), str(kept)])
            remove = shlex.join(["rm", "-f", *map(str, slot.lease_paths)])
            yield Damage(problem, f"{move} && {remove}" if slot.worktree.path.exists() else remove)


def _broken_ref(repo: Repository, ref: str) -> Damage:
    problem = f"{ref} is damaged; once it is removed, `git fsck --lost-found` finds what it held"
    # Git refuses to write or delete such a ref.
    return Damage(problem, shlex.join(["rm", "-f", str(repo.git_dir / ref)]))


def _unreadable(run: Unreadable) -> Damage:
    problem = (
        f"the record of run {run.id} is damaged, and `git fsck` names any damaged object; "
        f"the repair forgets the run, and keeps its work under {RESULTS}{run.id}/"
    )
    return Damage(problem, shlex.join(["git", "update-ref", "-d", RUNS + run.id]))


def _identity(repo: Repository, runs: Sequence[Run]) -> Iterator[Damage]:
    path = repo.identity_file
    if path.exists() and not path.read_bytes().strip(b"\0\n "):
        # Only a run that was driven here has a lock file here.
        ours = (run for run in runs if repo.lock_path("runs", run.id).exists())
        owner = next((run.owner for run in ours if run.owner.isalnum()), None)
        repair = f"echo {owner} >" if owner else "rm -f"
        problem = f"{path} is empty, so this repository does not know its own runs"
        yield Damage(problem, f"{repair} {shlex.quote(str(path))}")
