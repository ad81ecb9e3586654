"""Reading a backlog: its plan, its items' runs, and which of those are on the target."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress

from cachetools import LRUCache

from cyberined.git.commits import missing_from
from cyberined.git.repository import Repository
from cyberined.model.backlog_policy import REMOVED, ItemFacts, facts_of
from cyberined.model.items import BacklogPlan
from cyberined.model.names import RUNS, Oid, RunId
from cyberined.model.run import Run
from cyberined.model.run_json import UnreadableRunError
from cyberined.model.states import NoChanges, Waiting
from cyberined.runs.journal import Journal
from cyberined.runs.lookup import read_runs, target_has_changes
from cyberined.runs.reverts import with_reverts

_READ_ONE_BY_ONE = 50

_plans: LRUCache[tuple[object, ...], BacklogPlan | None] = LRUCache(8)
"""Each item reads its backlog's plan, which without this cache would take quadratic time."""


async def plan_of(journal: Journal) -> BacklogPlan | None:
    """Return a backlog's latest plan."""
    run = journal.run
    key = (journal.repo.git_dir, run.id, run.created, run.steps)
    if key not in _plans:
        _plans[key] = next(reversed(await journal.results(BacklogPlan)), None)
    return _plans[key]


async def backlog_of(repo: Repository, run: Run) -> Journal | None:
    """Open the backlog that a run is an item of."""
    with suppress(UnreadableRunError):
        return await Journal.open(repo, run.item.backlog) if run.item else None
    return None


async def runs_named(repo: Repository, ids: Collection[RunId]) -> dict[RunId, Run]:
    """Read the runs with these ids, leaving out any that is removed or damaged."""
    found: dict[RunId, Run] = {}
    if len(ids) > _READ_ONE_BY_ONE:
        refs, tips = {RUNS + one for one in ids}, await repo.refs(RUNS)
        runs = await read_runs(repo, {ref: tips[ref] for ref in refs & tips.keys()})
        found = {run.id: run for run in runs if isinstance(run, Run)}
    for run_id in (one for one in ids if one not in found):
        with suppress(UnreadableRunError):
            if journal := await Journal.open(repo, run_id):
                found[run_id] = journal.run
    return found


async def on_target(repo: Repository, runs: Iterable[Run], tip: Oid | None) -> set[RunId]:
    """Find the runs whose work the target has at this tip, or that had nothing to change."""
    return await _on_target(repo, await with_reverts(repo, list(runs), tip), tip)


async def _on_target(repo: Repository, runs: Sequence[Run], tip: Oid | None) -> set[RunId]:
    found = {run.id for run in runs if isinstance(run.status, NoChanges)}
    # A run that has landed in another's batch learns of that only later, and so does an `undo`.
    commits = {run.id: [run.landed] if run.landed else run.delivery.landings for run in runs}
    reverts = {run.id: one for run in runs if (one := run.undone or run.delivery.reverting)}
    wanted = {commit for some in commits.values() for commit in some}.union(reverts.values())
    if not (tip and wanted):
        return found
    missing = (await missing_from(repo.git, {tip: wanted}))[tip]
    for run in (run for run in runs if run.id not in reverts or reverts[run.id] in missing):
        is_there = not missing.issuperset(commits[run.id])
        if is_there or (run.landed and await target_has_changes(repo, run, tip)):
            found.add(run.id)
    return found


async def facts_for_deciding(
    backlog: Journal, ids: Collection[RunId]
) -> tuple[dict[RunId, Run], dict[RunId, ItemFacts]]:
    """Read the items, and the runs that the stopped items build on.

    Such a run may have been ticked in the file since, and so be no item any more. Or a reset may
    have taken its work off the target, which moves no run's ref.
    """
    runs = await runs_named(backlog.repo, ids)
    stopped = [run for run in runs.values() if not (run.active or run.state == "completed")]
    waits = (run.status.on for run in stopped if isinstance(run.status, Waiting))
    below = set[RunId]().union(*(run.lands_after for run in stopped), *waits).difference(ids)
    runs |= await runs_named(backlog.repo, below)
    return runs, await facts_about(backlog, [*ids, *below], runs)


async def facts_about(
    backlog: Journal, ids: Iterable[RunId], runs: Mapping[RunId, Run]
) -> dict[RunId, ItemFacts]:
    repo = backlog.repo
    tip = await repo.store.resolve(backlog.run.config.target_ref)
    ended = await with_reverts(
        repo, [one for one in runs.values() if one.state == "completed"], tip
    )
    runs = {**runs, **{run.id: run for run in ended}}
    # In a clone, the branch may only be behind.
    done = await _on_target(repo, ended, tip) if backlog.is_local else None
    return {
        one: facts_of(run, is_on_target=one in done if done is not None else run.is_completed)
        if (run := runs.get(one))
        else REMOVED
        for one in ids
    }
