"""Listing runs and requests, finding one by its id, and noticing what became of a landing."""

import heapq
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from cyberined.errors import CyberineError, UsageError
from cyberined.git.command import GitError
from cyberined.git.commits import graft, merge_trees, missing_from, tree_of
from cyberined.git.diff import read_files
from cyberined.git.refs import RefListing, list_refs
from cyberined.git.repository import Repository
from cyberined.git.store import broken_ref
from cyberined.model.names import CLAIMS, REQUESTS, RUNS, Oid, RunId, is_run_id, run_id_for
from cyberined.model.run import Run
from cyberined.model.run_json import NewerFormatError, UnreadableRunError, damaged, parse_run
from cyberined.model.search import Searchable
from cyberined.model.states import State
from cyberined.runs import archive
from cyberined.runs.journal import Journal, read_run
from cyberined.runs.reverts import with_reverts
from cyberined.text import abbreviate_list, one_line, utf8_safe

_DOCUMENTS_AT_ONCE = 500


@dataclass(frozen=True)
class Unreadable:
    id: str
    reason: str
    is_damaged: bool = True
    """False for a run in a later release's format."""


async def list_runs(
    repo: Repository,
    limit: int | None = None,
    *,
    since: datetime | None = None,
    states: Collection[State] | None = None,
) -> list[Run | Unreadable]:
    """List the runs, newest first, at a cost that follows the number that are listed.

    `limit` keeps those that were last active, `since` those that were active since then, and
    `states` those that were recorded in one of them. Unreadable runs come first, in any case.
    """
    tips, broken = await list_refs(repo.git, RUNS)
    oldest = archive.timestamp(since) if since else ""
    chosen = tips
    if limit or since or states is not None:
        listed = await _listed(repo, tips)
        wanted = [one for one in listed.values() if one.updated >= oldest]
        wanted = [one for one in wanted if states is None or one.state in states]
        wanted = heapq.nlargest(limit or len(tips), wanted, lambda one: one.updated)
        latest = {RUNS + one.id for one in wanted}
        chosen = {ref: tip for ref, tip in tips.items() if ref in latest or ref not in listed}
    runs = [*map(of_broken_ref, broken), *await read_runs(repo, chosen)]
    named, archives = await archive.archive_refs(repo), await archive.archives(repo)
    runs += map(of_broken_ref, {*named.tips, *named.broken} - {one.ref for one in archives})
    seen = {ref.removeprefix(RUNS) for ref in (*tips, *broken)}
    for one in archives:
        # Once there are enough runs, only a later one can make the list.
        times = sorted((run.updated for run in runs if isinstance(run, Run)), reverse=True)
        oldest = archive.timestamp(times[limit - 1]) if limit and times[limit - 1 :] else oldest
        recent = _not_before(oldest, one.listed(states))
        lines = list(itertools.islice((line for line in recent if line.id not in seen), limit))
        try:
            runs += [_parsed(record.id, record.document) for record in await one.records(lines)]
        except CyberineError:
            runs.append(of_broken_ref(one.ref))
        seen.update(line.id for line in lines)
    readable = [run for run in runs if isinstance(run, Run)]
    readable = heapq.nlargest(limit, readable, lambda run: run.updated) if limit else readable
    return _in_order([*(run for run in runs if not isinstance(run, Run)), *readable])


async def unarchived_runs(repo: Repository) -> list[Run]:
    """List the readable runs that have refs, newest first. All that are not at rest have one."""
    return [run for run in await read_runs(repo, await repo.refs(RUNS)) if isinstance(run, Run)]


async def search_runs(repo: Repository, words: Sequence[str], limit: int | None) -> list[Run]:
    """Find runs that have all the words: among them are the `limit` that were last active."""
    runs = await unarchived_runs(repo)
    found = [run for run in runs if (await archive.searchable(repo, run)).has_all(words)]
    seen = {run.id for run in runs}
    for one in await archive.archives(repo):
        lines = [line for line in _not_before("", one.listed()) if line.id not in seen]
        seen.update(line.id for line in lines)
        found += await _search_archive(one, lines, words, limit or len(lines))
    return found


async def _search_archive(
    held_in: archive.Archive, lines: Sequence[archive.Listed], words: Sequence[str], limit: int
) -> list[Run]:
    found: list[Run] = []
    for start in range(0, len(lines), _DOCUMENTS_AT_ONCE):
        for record in await held_in.records(lines[start : start + _DOCUMENTS_AT_ONCE]):
            with suppress(UnreadableRunError):
                if (record.searchable or Searchable.of(record.run())).has_all(words):
                    found.append(record.run())
        if len(found) >= limit:
            break
    return found


async def count_runs(repo: Repository, states: Collection[State] | None = None) -> int:
    """Count the runs, or those that were recorded in one of the states."""
    tips = await repo.refs(RUNS)
    if states is None:
        total = len(tips)
    else:
        total = sum(one.state in states for one in (await _listed(repo, tips)).values())
    seen = {ref.removeprefix(RUNS) for ref in tips}
    found = await archive.archives(repo)
    for one in found:
        twice = filter(None, map(one.find, seen & one.ids))
        total += one.count(states) - sum(
            line.state != archive.REMOVED if states is None else line.state in states
            for line in twice
        )
        seen |= one.ids if one is not found[-1] else set()
    return total


async def run_ids(repo: Repository, prefix: str = "") -> list[str]:
    """List the ids that start with the prefix, those of unreadable runs too."""
    tips, broken = await list_refs(repo.git, RUNS)
    ids = {ref.removeprefix(RUNS) for ref in (*tips, *broken)}
    for one in await archive.archives(repo):
        ids.update(line.id for line in one.starting_with(prefix) if line.state != archive.REMOVED)
    return sorted(one for one in ids if one.startswith(prefix))


def _not_before(oldest: str, lines: Iterable[archive.Listed]) -> Iterator[archive.Listed]:
    return itertools.takewhile(
        lambda line: line.state != archive.REMOVED and line.updated >= oldest, lines
    )


_listed_by_tip: dict[Path, dict[Oid, archive.Listed]] = {}


async def _listed(repo: Repository, tips: dict[str, Oid]) -> dict[str, archive.Listed]:
    """Read the state and the time of each readable run. A later call reads only what has moved."""
    before = _listed_by_tip.get(repo.git_dir, {})
    known = {tip: before[tip] for tip in tips.values() if tip in before}
    new = [tip for tip in tips.values() if tip not in known]
    for start in range(0, len(new), _DOCUMENTS_AT_ONCE):
        part = new[start : start + _DOCUMENTS_AT_ONCE]
        for tip, data in zip(part, await _documents(repo, part), strict=True):
            with suppress(ValueError, LookupError, TypeError):
                fields = json.loads(data or b"")
                updated = archive.timestamp(datetime.fromisoformat(fields["updated"]))
                known[tip] = archive.Listed(fields["id"], fields["state"], updated, "")
    _listed_by_tip[repo.git_dir] = known
    return {
        ref: known[tip]
        for ref, tip in tips.items()
        if tip in known and ref == f"{RUNS}{known[tip].id}"
    }


async def read_runs(repo: Repository, tips: dict[str, Oid]) -> list[Run | Unreadable]:
    documents = zip(tips, await _documents(repo, list(tips.values())), strict=True)
    return _in_order([_parsed(ref.removeprefix(RUNS), data or b"") for ref, data in documents])


def _parsed(run_id: str, document: bytes) -> Run | Unreadable:
    try:
        return parse_run(run_id, document)
    except UnreadableRunError as error:
        return Unreadable(run_id, error.in_full(), not isinstance(error, NewerFormatError))


def _in_order(runs: Sequence[Run | Unreadable]) -> list[Run | Unreadable]:
    readable = [run for run in runs if isinstance(run, Run)]
    readable.sort(key=lambda run: run.created, reverse=True)
    return [*(run for run in runs if not isinstance(run, Run)), *readable]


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
    """Describe the damaged ref of a run, a request, a claim or an archive."""
    return Unreadable(ref.split("/", 3)[3], broken_ref(ref).in_full())


async def requests_without_a_claim(repo: Repository) -> RefListing:
    """List the requests with no claim of their name. One may still have a run, under another id."""
    tips, broken = await list_refs(repo.git, REQUESTS, CLAIMS)
    # A claim compares equal to itself here, and so is left out.
    unmatched = (ref for ref in tips if tips.get(ref.replace(REQUESTS, CLAIMS, 1)) != tips[ref])
    return RefListing({ref: tips[ref] for ref in unmatched}, broken)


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
    known = await run_ids(repo, prefix)
    waiting = {name: one for name, one in waiting.items() if name not in known}
    ids = sorted({*waiting, *known})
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
    """List the requests that have no run yet, each as the error that opening it would raise."""
    waiting = []
    for ref, oid in (await requests_without_a_claim(repo)).tips.items():
        run_id, has_run = await run_for(repo, ref, oid)
        if not has_run and run_id.startswith(prefix):
            waiting.append(NotClaimedError(run_id, ref, oid))
    return waiting


async def taken_ids(repo: Repository, ids: Collection[RunId]) -> set[RunId]:
    """Return those of the ids that a request or a run has, or once had."""
    patterns = [prefix + one for one in ids for prefix in (REQUESTS, RUNS, CLAIMS)]
    if len(ids) == 1:
        refs = {ref for ref in patterns if await repo.store.resolve(ref)}
    else:
        refs = set(patterns).intersection(await repo.refs(REQUESTS, RUNS, CLAIMS))
    taken = {RunId(ref.split("/", 3)[3]) for ref in refs}
    return taken.union(*(one.ids.intersection(ids) for one in await archive.archives(repo)))


class Assigned(NamedTuple):
    id: RunId
    claimed: bool


async def run_for(repo: Repository, ref: str, oid: Oid) -> Assigned:
    """Find the id that a request has, or would get. A ref that has moved asks for a new run."""
    numbers = itertools.count(1)
    while True:
        run_id = run_id_for(ref, next(numbers))
        tip, claim = [await repo.store.resolve(prefix + run_id) for prefix in (RUNS, CLAIMS)]
        try:
            run = await read_run(repo.store, run_id, tip) if tip else None
            if not run and claim != oid and (found := await archive.find(repo, run_id)):
                claim = found[1].request
                run = found[1].run() if found[1].tip else None
        except UnreadableRunError:
            # It may well be this request's run, and running that twice would cost money.
            if claim in (oid, None):
                return Assigned(run_id, claimed=True)
            continue
        if run:
            if run.request == oid and run.request_ref == utf8_safe(ref):
                return Assigned(run_id, claimed=True)
        elif claim in (oid, None):
            return Assigned(run_id, claimed=claim is not None)  # a claim outlasts `gc`


async def current(repo: Repository, run: Run) -> Run:
    """Return the run as its target shows it now: its landing may be dropped or reverted."""
    return (await all_current(repo, [run]))[0]


async def record_if_dropped(journal: Journal, run: Run) -> None:
    """Record that a landing or its `undo` is gone, if `run`, which `current` gave, says so."""
    if (revert := journal.run.delivery.reverting) and run.landed and not run.delivery.reverting:
        event = f"its revert {revert[:12]} no longer holds"
        await journal.update(event, lambda stored: run if stored.updated == run.updated else stored)
    if dropped := run.dropped:
        event = f"its landing {dropped[:12]} was dropped from the target"
        await journal.update(event, lambda stored: run if stored.landed == dropped else stored)


async def all_current(repo: Repository, runs: Sequence[Run]) -> list[Run]:
    """Compare the runs with their targets.

    One whose landing is gone is `ready` again, and one whose landing is reverted is `undone`.
    """
    runs = await _with_drops(repo, runs)
    by_target = defaultdict[tuple[str, str], list[Run]](list)
    for run in (run for run in runs if run.landed):
        by_target[run.config.target_ref, run.config.target].append(run)
    updated: dict[RunId, Run] = {}
    for (ref, branch), landed in by_target.items():
        # A clone has no ref for the remote that the runs' owner follows.
        tip = await repo.store.resolve(ref) or await repo.branch_tip(branch)
        updated |= {run.id: run for run in await with_reverts(repo, landed, tip)}
    return [updated.get(run.id, run) for run in runs]


async def _with_drops(repo: Repository, runs: Sequence[Run]) -> list[Run]:
    # In a clone, the branch may only be behind.
    landed = [run for run in runs if run.landed and run.owner == repo.identity]
    commits: dict[str, set[Oid]] = defaultdict(set)
    for run in landed:
        commits[run.config.target_ref].update(filter(None, (run.landed, run.undone)))
    gone = await missing_from(repo.git, commits)
    updated = {run.id: run.drop(gone.get(run.config.target_ref, set())) for run in landed}
    return [updated.get(run.id, run) for run in runs]


async def target_has_changes(repo: Repository, run: Run, tip: Oid | None = None) -> bool:
    """Say whether the target has all of the result in some form, as it does after a rebase."""
    tip = tip or await repo.store.resolve(run.config.target_ref)
    if tip is None:
        return False
    merged = await merge_trees(
        repo.git, await graft(repo.git, tip, run.config.base), run.decided.commit
    )
    return not merged.conflicts and merged.tree == await tree_of(repo.git, tip)
