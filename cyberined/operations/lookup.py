"""Finding runs, by any unique prefix of their id."""

import itertools
from typing import NamedTuple

from cyberined.errors import CyberineError, UsageError
from cyberined.git.ref_listing import list_refs
from cyberined.git.repository import Repository
from cyberined.model.ids import Oid, RunId
from cyberined.model.names import CLAIMS, RUNS, is_run_id, run_id_for
from cyberined.model.run import Run, UnreadableRunError, damaged
from cyberined.runs.index import list_runs, requests_without_a_claim
from cyberined.runs.journal import Journal
from cyberined.text import one_line, some_of, storable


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
            f"'{prefix}' fits several runs: {some_of(matches)}", hint="Type more of it."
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
            if journal.run.request == oid and journal.run.request_ref == storable(ref):
                return Assigned(run_id, claimed=True)
        elif (claim := await repo.store.resolve(CLAIMS + run_id)) in (oid, None):
            return Assigned(run_id, claimed=claim is not None)  # a claim outlasts `gc`
