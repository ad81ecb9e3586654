"""Listing runs and requests, finding one by its id, and noticing a landing that was dropped."""

import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cyberined.errors import CyberineError, UsageError
from cyberined.git.command import GitError
from cyberined.git.commits import graft, merge_trees, missing_from, tree_of
from cyberined.git.diff import read_files
from cyberined.git.refs import RefListing, list_refs, unmatched_refs
from cyberined.git.repository import Repository
from cyberined.git.store import broken_ref
from cyberined.model.names import CLAIMS, REQUESTS, RUNS, Oid, RunId, is_run_id, run_id_for
from cyberined.model.run import DecidedRun, LandedRun, Run, UnreadableRunError, damaged, parse_run
from cyberined.runs.journal import Journal
from cyberined.text import abbreviate_list, one_line, utf8_safe


@dataclass(frozen=True)
class Unreadable:
    id: str
    reason: str


async def list_runs(repo: Repository, limit: int | None = None) -> list[Run | Unreadable]:
    """List the runs, newest first. `limit` keeps those that were last active."""
    latest = ("--sort=-committerdate", f"--count={limit}") if limit else ()
    try:
        tips, broken = await list_refs(repo.git, *latest, RUNS)
    except GitError:
        if not limit:
            raise
        # Git cannot sort by date if one of the commits is damaged.
        everything = await list_runs(repo)
        dates = sorted((run.updated for run in everything if isinstance(run, Run)), reverse=True)
        return [
            run for run in everything if not isinstance(run, Run) or run.updated in dates[:limit]
        ]
    return [*map(of_broken_ref, broken), *await read_runs(repo, tips)]


async def read_runs(repo: Repository, tips: dict[str, Oid]) -> list[Run | Unreadable]:
    runs, unreadable = [], []
    for ref, data in zip(tips, await _documents(repo, list(tips.values())), strict=True):
        try:
            runs.append(parse_run(ref.removeprefix(RUNS), data or b""))
        except UnreadableRunError as error:
            unreadable.append(Unreadable(ref.removeprefix(RUNS), error.in_full()))
    return [*unreadable, *sorted(runs, key=lambda run: run.created, reverse=True)]


async def _documents(repo: Repository, tips: list[Oid]) -> list[bytes | None]:
    """Read each `run.json`. Git gives up at a damaged object, which is then found by bisection."""
    try:
        return await read_files(repo.git, [(tip, "run.json") for tip in tips]) if tips else []
    except GitError as error:
        if not re.search(r"\b[0-9a-f]{38}", error.output):  # it names no object
            raise
    if len(tips) == 1:
        return [None]
    half = len(tips) // 2
    return await _documents(repo, tips[:half]) + await _documents(repo, tips[half:])


def of_broken_ref(ref: str) -> Unreadable:
    """Describe the damaged ref of a run, a request or a claim."""
    return Unreadable(ref.split("/", 3)[3], broken_ref(ref).in_full())


async def requests_without_a_claim(repo: Repository) -> RefListing:
    """List the requests with no claim of their name. One may still have a run, under another id."""
    return await unmatched_refs(repo.git, REQUESTS, CLAIMS)


class NoSuchRunError(UsageError):
    pass


class NotClaimedError(CyberineError):
    def __init__(self, run_id: RunId, ref: str, oid: Oid) -> None:
        super().__init__(
            f"the request {run_id} is queued, and no daemon has claimed it yet",
            hint=f"Start `cyberined`, or drive it yourself with `cyberine resume {run_id}`.",
        )
        self.run_id, self.ref, self.oid = run_id, ref, oid


async def find_run(repo: Repository, prefix: str | None) -> Journal:
    """Open a run by any unique prefix of its id, or else the run that was last active."""
    if prefix is None:
        runs = [run for run in await list_runs(repo, 8) if isinstance(run, Run)]
        if not runs:
            raise UsageError("there is no run yet", hint='Start one with `cyberine run "TASK"`.')
        prefix = max(runs, key=lambda run: run.updated).id
    if is_run_id(prefix) and (journal := await Journal.open(repo, RunId(prefix))):
        return journal
    waiting = {request.run_id: request for request in await unclaimed(repo, prefix)}
    tips, broken = await list_refs(repo.git, RUNS)
    waiting = {name: one for name, one in waiting.items() if RUNS + name not in broken}
    ids = sorted({*waiting, *(ref.removeprefix(RUNS) for ref in (*tips, *broken))})
    matches = (
        [prefix] if prefix in ids else [one for one in ids if prefix and one.startswith(prefix)]
    )
    if len(matches) > 1:
        raise UsageError(
            f"'{prefix}' fits several runs: {abbreviate_list(matches)}", hint="Type more of it."
        )
    if not matches:
        raise NoSuchRunError(
            f"there is no run '{one_line(prefix, 80)}'",
            hint="See `cyberine status`. `cyberine sync REMOTE` fetches a remote's runs.",
        )
    if journal := await Journal.open(repo, RunId(matches[0])):
        return journal
    raise waiting[RunId(matches[0])] if matches[0] in waiting else damaged(matches[0])


async def unclaimed(repo: Repository, prefix: str = "") -> list[NotClaimedError]:
    waiting = []
    for ref, oid in (await requests_without_a_claim(repo)).tips.items():
        run_id, has_run = await run_for(repo, ref, oid)
        if not has_run and run_id.startswith(prefix):
            waiting.append(NotClaimedError(run_id, ref, oid))
    return waiting


async def taken_ids(repo: Repository, ids: Collection[RunId]) -> set[RunId]:
    """Return those that a request or a run has, or once had."""
    return {
        one
        for one in ids
        for prefix in (REQUESTS, RUNS, CLAIMS)
        if await repo.store.resolve(prefix + one)
    }


class Assigned(NamedTuple):
    id: RunId
    claimed: bool


async def run_for(repo: Repository, ref: str, oid: Oid) -> Assigned:
    """Find the id that a request has, or would get. A ref that has moved asks for a new run."""
    numbers = itertools.count(1)
    while True:
        run_id = run_id_for(ref, next(numbers))
        try:
            journal = await Journal.open(repo, run_id)
        except UnreadableRunError:
            # It may well be this request's run, and running that twice would cost money.
            if await repo.store.resolve(CLAIMS + run_id) in (oid, None):
                return Assigned(run_id, claimed=True)
            continue
        if journal:
            if journal.run.request == oid and journal.run.request_ref == utf8_safe(ref):
                return Assigned(run_id, claimed=True)
        elif (claim := await repo.store.resolve(CLAIMS + run_id)) in (oid, None):
            return Assigned(run_id, claimed=claim is not None)  # a claim outlasts `gc`


async def current(repo: Repository, run: Run) -> Run:
    return (await all_current(repo, [run]))[0]


async def all_current(repo: Repository, runs: Sequence[Run]) -> list[Run]:
    """Compare the runs with their targets. One whose landing is gone is `ready` again."""
    # In a clone, the branch may only be behind.
    landed = [run for run in runs if isinstance(run, LandedRun) and run.owner == repo.identity]
    commits: dict[str, set[Oid]] = defaultdict(set)
    for run in landed:
        commits[run.config.target_ref].update(filter(None, (run.landed, run.undone)))
    gone = await missing_from(repo.git, commits)
    updated = {run.id: run.drop(gone.get(run.config.target_ref, set())) for run in landed}
    return [updated.get(run.id, run) for run in runs]


async def target_has_changes(repo: Repository, run: DecidedRun) -> bool:
    """Say whether the target has all of the result in some form, as it does after a rebase."""
    tip = await repo.store.resolve(run.config.target_ref)
    if tip is None:
        return False
    merged = await merge_trees(repo.git, await graft(repo.git, tip, run.config.base), run.result)
    return not merged.conflicts and merged.tree == await tree_of(repo.git, tip)
