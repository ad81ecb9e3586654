"""Building an item on the work of others that has not landed, and landing it only after them.

Only an item's own change ever lands: that from its base to its result, replayed on the target. So
the work below it reaches the target by its own landing, or not at all.
"""

from collections.abc import Sequence
from contextlib import AsyncExitStack

from cyberined.git.commits import graft, tree_of
from cyberined.git.repository import Repository
from cyberined.landing.commits import merge_if_clean
from cyberined.model.backlog_policy import usable_work
from cyberined.model.base import evolve
from cyberined.model.gate import objection_to_order
from cyberined.model.items import MAX_UNLANDED_BELOW, ItemState, Prerequisite
from cyberined.model.names import Oid, RunId
from cyberined.model.run import Run
from cyberined.model.states import StopError, Waiting
from cyberined.runs.backlogs import on_target, runs_named
from cyberined.runs.context import RunContext
from cyberined.runs.journal import Journal
from cyberined.system.locks import try_lock


async def with_prerequisites(ctx: RunContext, tip: Oid) -> tuple[Oid, list[Prerequisite]]:
    """Put on the tip all unlanded work that an item builds on. Stop the run if it has to wait."""
    needs, below, base = ctx.run.lands_after, [], tip
    unlanded = await _unlanded(ctx.repo, needs, tip)
    if len(unlanded) > MAX_UNLANDED_BELOW:
        raise StopError(Waiting(cause="landing", on=needs))
    for run_id, run in unlanded.items():
        if not (run and (version := usable_work(run))):
            raise StopError(Waiting(on=(run_id,)))
        if (replayed := await _replayed(ctx, run.config.base, version, base)) is None:
            raise StopError(Waiting(cause="landing", on=needs))  # its own landing will resolve that
        base = replayed
        below.append(Prerequisite(run=run_id, version=version))
    return base, below


async def _unlanded(repo: Repository, ids: Sequence[RunId], tip: Oid) -> dict[RunId, Run | None]:
    """Find the runs that the tip lacks, among these and all that they build on, lowest first."""
    seen: dict[RunId, Run | None] = {}
    landed, pending = set[RunId](), list(ids)
    while pending:
        runs = await runs_named(repo, pending)
        seen |= {one: runs.get(one) for one in pending}
        landed |= await on_target(repo, runs.values(), tip)
        usable = (run for run in runs.values() if run.id not in landed and usable_work(run))
        further = (one for run in usable for one in run.lands_after)
        pending = [one for one in dict.fromkeys(further) if one not in seen]
    ordered: dict[RunId, Run | None] = {}

    def visit(run_id: RunId) -> None:
        if run_id not in landed and run_id in seen:
            run = seen.pop(run_id)
            for other in run.lands_after if run else ():
                visit(other)
            ordered[run_id] = run

    for run_id in ids:
        visit(run_id)
    return ordered


async def _replayed(ctx: RunContext, old_base: Oid, version: Oid, base: Oid) -> Oid | None:
    """Commit on a new base the change from an old base to a version. None if that conflicts."""
    if base == old_base:
        return version
    git, store = ctx.git, ctx.repo.store
    if await tree_of(git, base) == await tree_of(git, old_base):
        tree: Oid | None = await tree_of(git, version)
    else:
        tree = await merge_if_clean(ctx, await graft(git, base, old_base), version)
    message = (await store.read_commit(version)).message
    return await store.write_commit(tree, [base], message) if tree else None


async def register_as_dependant(ctx: RunContext) -> None:
    """Tell the items that the run has started on, so that their landings can take it along."""
    own, item = ctx.run.id, ctx.run.item

    def add(other: ItemState) -> ItemState:
        return evolve(other, dependants=tuple(dict.fromkeys((*other.dependants, own))))

    direct = [one.run for one in item.stands_on if one.run in (item.needs or ())] if item else []
    for below in direct:
        if journal := await Journal.open(ctx.repo, below):
            await journal.update(
                f"{own} starts on its work", lambda run: run if run.landed else run.with_item(add)
            )


async def landed_prerequisites(ctx: RunContext, runs: Sequence[Run]) -> frozenset[RunId]:
    """Of the items that the runs land after, find those that are on the target."""
    if not (ids := {one for run in runs for one in run.lands_after}):
        return frozenset()
    tip = await ctx.repo.store.resolve(ctx.config.target_ref)
    return frozenset(await on_target(ctx.repo, (await runs_named(ctx.repo, ids)).values(), tip))


async def wait_for_prerequisites(ctx: RunContext, *, is_ready: bool = False) -> Waiting | None:
    """Return why the run may not land yet, if the target lacks work that it builds on."""
    landed = await landed_prerequisites(ctx, [ctx.run])
    return objection_to_order(ctx.run, landed, is_ready=is_ready)


class ReadyDependants:
    """The items that wait only for a batch's runs to land, and so may land in the same batch.

    They have no driver, so their locks are taken, and stay held until `stack` is closed.
    """

    def __init__(self, repo: Repository, stack: AsyncExitStack) -> None:
        self._repo, self._stack = repo, stack
        self._locked = set[RunId]()

    async def of(self, runs: Sequence[Run]) -> list[Journal]:
        """List the runs' ready dependants, each after the items that it builds on."""
        seen, found, pending = {run.id for run in runs}, list[Journal](), list(runs)
        while pending:
            item = pending.pop().item
            for run_id in (one for one in (item.dependants if item else ()) if one not in seen):
                seen.add(run_id)
                if journal := await self._take(run_id):
                    found.append(journal)
                    pending.append(journal.run)
        return sorted(found, key=lambda journal: len(journal.run.lands_after))

    async def _take(self, run_id: RunId) -> Journal | None:
        if not any(map(_is_ready, (await runs_named(self._repo, [run_id])).values())):
            return None
        if run_id not in self._locked:
            if not (lock := try_lock(self._repo.lock_path("runs", run_id))):
                return None
            self._stack.enter_context(lock)
            self._stack.callback(self._locked.discard, run_id)
            self._locked.add(run_id)
        journal = await Journal.open(self._repo, run_id)
        return journal if journal and _is_ready(journal.run) else None


def _is_ready(run: Run) -> bool:
    return isinstance(run.status, Waiting) and run.status.is_ready
