"""Listing runs and requests, and finding one by any unique prefix of its id."""

import itertools
import re
from dataclasses import dataclass
from typing import NamedTuple

from cyberined.errors import CyberineError, UsageError
from cyberined.git.command import GitError
from cyberined.git.diff import read_files
from cyberined.git.refs import RefListing, list_refs, unmatched_refs
from cyberined.git.repository import Repository
from cyberined.git.store import broken_ref
from cyberined.model.names import CLAIMS, REQUESTS, RUNS, Oid, RunId, is_run_id, run_id_for
from cyberined.model.run import Run, UnreadableRunError, damaged, parse_run
from cyberined.runs.journal import Journal
from cyberined.text import abbreviate_list, one_line, utf8_safe


@dataclass(frozen=True)
class Unreadable:
    id: str
    reason: str


async def list_runs(repo: Repository, most: int | None = None) -> list[Run | Unreadable]:
    """Newest first; `most` counts from the last active. One that cannot be read hides no other."""
    latest = ("--sort=-committerdate", f"--count={most}") if most else ()
    try:
        tips, broken = await list_refs(repo.git, *latest, RUNS)
    except GitError:
        if not most:
            raise
        # Git cannot sort by date if one of the commits is damaged.
        everything = await list_runs(repo)
        dates = sorted((run.updated for run in everything if isinstance(run, Run)), reverse=True)
        return [
            run for run in everything if not isinstance(run, Run) or run.updated in dates[:most]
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
    """Git gives up at a damaged object, so that one is then found by halves."""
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
    """For the ref of a run, a request or a claim."""
    return Unreadable(ref.split("/", 3)[3], broken_ref(ref).in_full())


async def requests_without_a_claim(repo: Repository) -> RefListing:
    """Those with no claim of the same name. One may still have a run, under another id."""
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
    """With no prefix, the run that was last active."""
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


class Assigned(NamedTuple):
    id: RunId
    claimed: bool


async def run_for(repo: Repository, ref: str, oid: Oid) -> Assigned:
    """The run that this request has, or would get. A ref that has moved asks for a new one."""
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
