"""Finding the files, refs and objects that a power loss has damaged, and how to repair each."""

import shlex
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from cyberined.errors import CyberineError
from cyberined.git.branch_update import damaged_moves, interrupted_moves
from cyberined.git.checkout import BusyError
from cyberined.git.command import newline_terminated
from cyberined.git.crash_recovery import WorktreeList, damaged_ref_changes
from cyberined.git.refs import list_refs, packed_value
from cyberined.git.repository import Repository
from cyberined.git.store import NoSuchObjectError
from cyberined.landing.merge_queue import MergeQueue
from cyberined.lifecycle.admit import damaged_push_options
from cyberined.model.names import (
    BRANCHES,
    CLAIMS,
    FINAL,
    OWN_REFS,
    REQUESTS,
    RESULTS,
    RUNS,
    Oid,
    RunId,
)
from cyberined.model.run import Run
from cyberined.model.run_json import UnreadableRunError
from cyberined.model.steps import JobResult
from cyberined.runs.journal import Journal, read_run
from cyberined.runs.lookup import Unreadable, read_runs
from cyberined.workspace.pool import Pool

_MAX_EVENT_BYTES = 4096
_MAX_VERIFIED_BYTES = 2**20


class Damage(NamedTuple):
    problem: str
    repair: str
    """A shell command, to be run in the repository."""


async def damage(repo: Repository) -> list[Damage]:
    """List the damage, in the order in which to repair it. This writes nothing."""
    loose = {Oid(path.parent.name + path.name): path for path in _loose_objects(repo)}
    corrupt = {oid: path for oid, path in loose.items() if _is_corrupt(path)}
    events = [
        oid for oid, path in loose.items() if oid not in corrupt and _size(path) < _MAX_EVENT_BYTES
    ]
    return [
        *(_set_aside(repo, oid, path) for oid, path in corrupt.items()),
        *await _Refs(repo, set(corrupt), events).damage(),
        *await _identity(repo),
        *_files(repo),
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


def _files(repo: Repository) -> Iterator[Damage]:
    for path in (
        *damaged_moves(repo),
        *damaged_ref_changes(repo.git_dir),
        *WorktreeList(repo.git_dir).damaged(),
    ):
        yield Damage(f"{path}, the record of interrupted work, is damaged", "cyberine repair")
    for path in damaged_push_options(repo):
        problem = f"{path} is damaged: without it, a request runs without its push options"
        yield Damage(problem, shlex.join(["rm", "-f", str(path)]))


async def _identity(repo: Repository) -> list[Damage]:
    path = repo.identity_file
    if not path.exists() or path.read_bytes().strip(b"\0\n "):
        return []
    runs = await read_runs(repo, (await list_refs(repo.git, RUNS)).tips)
    # Only a run that was driven here has a lock file here.
    ours = (run for run in runs if isinstance(run, Run) and repo.lock_path("runs", run.id).exists())
    home = next((run.owner for run in ours if run.owner.isalnum()), None)
    repair = f"echo {home} >" if home else "rm -f"
    problem = f"{path} is empty, so this repository does not know its own runs"
    return [Damage(problem, f"{repair} {shlex.quote(str(path))}")]


def _loose_objects(repo: Repository) -> Iterator[Path]:
    return repo.git_dir.glob(f"objects/{'[0-9a-f]' * 2}/{'[0-9a-f]' * 38}*")


def _size(path: Path) -> int:
    with suppress(FileNotFoundError):  # git has just packed it
        return path.stat().st_size
    return 0


def _is_corrupt(path: Path) -> bool:
    try:
        if _size(path) <= _MAX_VERIFIED_BYTES:
            zlib.decompress(path.read_bytes())
    except zlib.error:
        return True
    except FileNotFoundError:
        pass
    return False


def _set_aside(repo: Repository, oid: Oid, path: Path) -> Damage:
    """Move a damaged object away, as git would otherwise never write it again."""
    directory = repo.git_dir / "cyberine" / "damaged-objects"
    commands = (["mkdir", "-p", str(directory)], ["mv", "-f", str(path), str(directory / oid)])
    return Damage(f"the object {oid} is damaged", " && ".join(map(shlex.join, commands)))


class _Refs:
    def __init__(self, repo: Repository, corrupt: set[Oid], possible_events: list[Oid]) -> None:
        self._repo, self._corrupt, self._possible_events = repo, corrupt, possible_events
        self._branches: list[str] = []

    async def damage(self) -> list[Damage]:
        repo = self._repo
        tips, broken = await list_refs(repo.git, *OWN_REFS)
        branches = (await list_refs(repo.git, BRANCHES)).tips
        self._branches = [f"^{tip}" for ref, tip in branches.items() if ref not in tips]
        # If the user's own branches are damaged, that would be blamed on every ref that is on one.
        can_tell = await self._are_whole([tip[1:] for tip in self._branches[:1]])
        incomplete = await self._incomplete(list(tips.items())) if can_tell else []
        runs = await read_runs(repo, {ref: tips[ref] for ref in tips if ref.startswith(RUNS)})
        invalid = [RUNS + run.id for run in runs if isinstance(run, Unreadable) and run.is_damaged]
        found = []
        for ref in sorted({*broken, *incomplete, *invalid}):
            value = await self._good_value(ref, tips)
            repair = f"git update-ref {'' if value else '-d '}{shlex.quote(ref)} {value or ''}"
            if ref in broken:  # git refuses to write or delete it
                repair = f"rm -f {shlex.quote(str(repo.git_dir / ref))} && {repair}"
            fate = "" if value else ", and what it held cannot be restored"
            found.append(Damage(f"{ref} is damaged{fate}", repair.rstrip()))
        return found

    async def _incomplete(self, refs: list[tuple[str, Oid]]) -> list[str]:
        """Find the refs with missing objects by bisection, so that none costs one call."""
        if not refs or await self._are_whole([tip for _, tip in refs]):
            return []
        if len(refs) == 1:
            return [refs[0][0]]
        half = len(refs) // 2
        return await self._incomplete(refs[:half]) + await self._incomplete(refs[half:])

    async def _are_whole(self, tips: Sequence[str]) -> bool:
        revisions = newline_terminated([*tips, *self._branches])
        walk = ("rev-list", "--objects", "--no-object-names", "--missing=allow-promisor", "--stdin")
        listed = await self._repo.git.run(*walk, stdin=revisions, ok=(0, 128))
        return listed.code == 0 and self._corrupt.isdisjoint(listed.stdout.decode().split())

    async def _good_value(self, ref: str, tips: dict[str, Oid]) -> str | None:
        """Find what a ref should hold, as a word for the shell."""
        if ref.startswith(RUNS):
            return await self._last_good_event(ref, tips.get(ref))
        candidates = [*await self._recorded(ref, tips), packed_value(self._repo.git_dir, ref)]
        for commit in filter(None, candidates):
            if await self._are_whole([commit]):
                return commit
        return None

    async def _recorded(self, ref: str, tips: dict[str, Oid]) -> list[Oid | None]:
        """List what the ref held, according to its run."""
        kind = next((one for one in (CLAIMS, REQUESTS, RESULTS) if ref.startswith(one)), None)
        if kind is None:
            return []
        run_id, _, name = ref.removeprefix(kind).partition("/")
        with suppress(CyberineError):
            if journal := await Journal.open(self._repo, RunId(run_id)):
                if kind != RESULTS:
                    return [journal.run.request]
                if name == FINAL:
                    return [journal.run.decided.commit]
                return [job.commit for job in await journal.results(JobResult) if job.ref == ref]
        return [] if kind == RESULTS else [tips.get(one + run_id) for one in (CLAIMS, REQUESTS)]

    async def _last_good_event(self, ref: str, tip: Oid | None) -> str | None:
        """Find a run's latest whole event. It has no reflog, but its events are loose objects."""
        store, events = self._repo.store, []
        known = (tip, packed_value(self._repo.git_dir, ref), *self._possible_events)
        for commit in filter(None, known):
            with suppress(UnreadableRunError):
                events.append(
                    ((await read_run(store, ref.removeprefix(RUNS), commit)).updated, commit)
                )
        for _, commit in sorted(events, reverse=True):
            if await self._are_whole([commit]):
                return commit
            with suppress(NoSuchObjectError):
                if await self._are_whole([tree := (await store.read_commit(commit)).tree]):
                    return f'"$(git commit-tree -m "repaired: earlier events are lost" {tree})"'
        return None
