"""Letting a backlog's items go on as their runs change. `backlog_policy.decide` has the rules.

The scheduler only changes the records of items that have no driver. The daemon's queue drives them.
"""

import asyncio
from collections.abc import Collection

from cyberined.git.watch import RESCAN_SECONDS, watch_refs
from cyberined.model.backlog_policy import ItemFacts, Move, decide, facts_of
from cyberined.model.base import evolve
from cyberined.model.items import BacklogPlan
from cyberined.model.names import RUNS, Oid, RunId
from cyberined.model.run import Run
from cyberined.runs.backlogs import facts_for_deciding
from cyberined.runs.journal import Journal
from cyberined.runs.liveness import ensure_daemon
from cyberined.system.locks import try_lock
from cyberined.system.tasks import first_of
from cyberined.text import abbreviate_list

_LOCKED_SECONDS = 0.05


class Scheduler:
    def __init__(self, backlog: Journal, plan: BacklogPlan) -> None:
        self._backlog, self._repo, self._plan = backlog, backlog.repo, plan
        self._places = plan.places()
        self._facts: dict[RunId, ItemFacts] = {}
        self._costs: dict[RunId, float] = {}
        self._tips: dict[str, Oid] = {}
        self._moved: set[RunId] | None = set()
        """The items whose refs have moved since they were read, or None if that is not known."""
        self._wake = asyncio.Event()
        self._restarted: set[RunId] = set()

    async def run(self) -> dict[RunId, ItemFacts]:
        """Return the items' facts once none of them can go on without the user."""
        watching = watch_refs(self._repo, [RUNS], self._note_move)
        await first_of(self._until_at_rest(), watching)
        return self._facts

    def _note_move(self, ref: str | None) -> None:
        if ref is None:
            self._moved = None
        elif (run_id := RunId(ref.removeprefix(RUNS))) not in self._places:
            return
        elif self._moved is not None:
            self._moved.add(run_id)
        self._wake.set()

    async def _until_at_rest(self) -> None:
        await self._moved_since_last_listed()
        await self._read(self._places)
        while True:
            has_budget = self._backlog.run.total_budget_left > 0
            moves, is_moving = decide(self._plan.items, self._facts, has_budget=has_budget)
            moves.sort(key=lambda move: self._rank(move.run))
            if any([await self._apply(move) for move in moves]):
                continue
            if moves:  # a driver that has just stopped still holds its lock
                await asyncio.sleep(_LOCKED_SECONDS)
                await self._read([move.run for move in moves])
            elif is_moving:
                await self._next_change()
            elif not await self._read(await self._moved_since_last_listed()):
                return

    async def _next_change(self) -> None:
        """Wait until an item has changed in a way that bears on a decision."""
        while True:
            try:
                await asyncio.wait_for(self._wake.wait(), RESCAN_SECONDS)
            except TimeoutError:  # the file system may not tell of every change
                self._moved = None
                await ensure_daemon(self._repo)  # the items' drivers die with the daemon
            self._wake.clear()
            moved, self._moved = self._moved, set()
            if await self._read(await self._moved_since_last_listed() if moved is None else moved):
                return

    async def _moved_since_last_listed(self) -> list[RunId]:
        before, self._tips = self._tips, await self._repo.refs(RUNS)
        refs = {ref for ref, _ in before.items() ^ self._tips.items()}
        return [one for one in self._places if RUNS + one in refs]

    async def _read(self, ids: Collection[RunId]) -> bool:
        """Bring the facts of these items up to date, and say whether any has changed."""
        runs, facts = await facts_for_deciding(self._backlog, ids)
        has_changed = any(new != self._facts.get(one) for one, new in facts.items())
        self._facts |= facts
        self._costs |= {one: runs[one].usage.cost_usd or 0 for one in ids if one in runs}
        return await self._record_spending() or has_changed

    async def _record_spending(self) -> bool:
        """Keep the total in the backlog's record, which its items read before each job."""
        before = await self._backlog.refresh()
        if before.backlog and before.config.settings.limits.total_budget_usd:
            spent = sum(self._costs.values(), self._plan.spent_before_usd)
            await self._backlog.update(
                f"its items have spent ${spent:.2f}",
                lambda run: evolve(
                    run, backlog=run.backlog and evolve(run.backlog, spent_usd=spent)
                ),
            )
        return self._backlog.run.total_budget_left != before.total_budget_left

    async def _apply(self, move: Move) -> bool:
        """Make a move, unless the item is locked or has changed since the decision."""
        if not (lock := try_lock(self._repo.lock_path("runs", move.run))):
            return False
        seen = self._facts[move.run]
        # Several restarts in a row may be needed to mend an order, so they count as one.
        is_counted = move.kind == "start again" and seen.shortfall == "gave up"
        is_counted &= move.run not in self._restarted

        def change(run: Run) -> Run:
            if facts_of(run, is_on_target=False) != seen:
                return run
            if move.kind == "go on":
                run = run.admit(evolve(run.config, item=self._rank(run.id) + 1))
            if is_counted:
                self._restarted.add(run.id)
                run = run.with_item(lambda item: evolve(item, restarts=item.restarts + 1))
            return move.applied_to(run)

        with lock:
            if journal := await Journal.open(self._repo, move.run):
                await journal.update(_event_for(move), change)
        await self._read([move.run])
        return self._facts[move.run] != seen

    def _rank(self, run_id: RunId) -> int:
        return self._plan.items[self._places[run_id]].rank


def _event_for(move: Move) -> str:
    if move.waits:
        return f"it waits for {abbreviate_list(move.waits.on) or 'a higher total budget'}"
    if move.kind == "go on":
        return "its backlog lets it go on"
    if move.is_for_lost_work:
        return "it starts again, without work that it stood on and that is not to land"
    return "it starts again, with work of other items that it lacked"
