"""What happens next to a backlog's items: which start, on what, which land, and which start again.

Items are taken in the plan's order, in which each comes after all that it waits for. So one pass
decides for all, and no two can wait for each other.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from types import MappingProxyType
from typing import Literal, NamedTuple

from cyberined.model.base import NEVER, evolve
from cyberined.model.items import PlannedItem
from cyberined.model.names import Oid, RunId
from cyberined.model.run import Run
from cyberined.model.states import (
    Cancelled,
    Failed,
    Held,
    Landed,
    NoChanges,
    Unfinished,
    WaitCause,
    Waiting,
)

Position = Literal["done", "moving", "waiting", "resting"]
"""Where an item stands.

`done`: its work is on the target. `moving`: its run is active. `waiting`: its backlog holds it
back. `resting`: it has stopped, and needs the user.
"""
Shortfall = Literal["gave up", "conflict"]
"""How an item has stopped, where other items' work might have prevented that."""
_MAX_RESTARTS = 3
"""Without a limit, an impossible item would be paid for after each decision on another item."""


class ItemFacts(NamedTuple):
    """All that the decisions need to know of an item's run."""

    position: Position
    work: Oid | None = None
    """The version of its result, if that has landed or others may build on it."""
    waits: Waiting | None = None
    landed_at: datetime | None = None
    began: datetime | None = None
    needs: tuple[RunId, ...] | None = None
    stands_on: Mapping[RunId, Oid] = MappingProxyType({})
    ignores_order: bool = False
    shortfall: Shortfall | None = None
    is_proposed: bool = False
    is_merged_on_forge: bool = False
    """Whether its pull request was merged. It is not `done` until the user has pulled that."""
    is_dismissed: bool = False
    """Whether the user has turned it down, so that it needs no decision."""
    is_closed: bool = False
    """Whether its issue was closed, so that no item needs its work any more."""

    @property
    def lands_after(self) -> tuple[RunId, ...]:
        return tuple(dict.fromkeys((*self.stands_on, *(self.needs or ()))))


REMOVED = ItemFacts("resting", is_dismissed=True)
"""The facts of an item whose run is removed or damaged."""


def usable_work(run: Run) -> Oid | None:
    """Return the version that other items may build on: checked, and not rejected or blocked."""
    result = run.result
    if result is None or result.revision or run.work.turn or run.uninstructed:
        return None
    if run.cancel_requested:
        return None
    if run.state in ("failed", "cancelled", "awaiting-decision") or run.landed or run.dropped:
        return None
    if isinstance(run.status, Held) and run.status.cause in ("conflict", "check"):
        return None  # it does not fit the target as that is now
    if result.is_consented:
        return result.version
    # Its check may have passed only because it has removed tests, which the review will tell.
    lacks_tests = any(one.kind == "guarded" and one.tests for one in result.doubts)
    is_suspect = lacks_tests and result.review is None
    has_findings = result.review and result.review.has_findings and run.may_repair
    is_refused = any(doubt.says_not_done or doubt.kind == "secret" for doubt in result.doubts)
    return None if is_refused or (run.active and (is_suspect or has_findings)) else result.version


def shortfall_of(run: Run) -> Shortfall | None:
    """Say how an item has stopped short, if the lack of other items' work may be the cause."""
    match run.status:
        case _ if run.item is None or run.delivery.request or run.delivery.proposal:
            return None
        case Failed(cause="no-candidate" | "unchanged" | "swarm" | "swarm-conflict"):
            return "gave up"
        case Held(cause="conflict" | "check"):
            return "conflict"
        case Held() if any(doubt.says_not_done for doubt in run.decided.doubts):
            return "gave up"
    return None


def shortfall_to_retry(run: Run) -> Shortfall | None:
    """Return an item's shortfall, unless it has given up too often to start again by itself."""
    shortfall = shortfall_of(run)
    is_spent = shortfall == "gave up" and run.item and run.item.restarts >= _MAX_RESTARTS
    return None if is_spent else shortfall


def facts_of(run: Run, *, is_on_target: bool) -> ItemFacts:
    if is_on_target or isinstance(run.status, NoChanges):
        if not run.landed:
            return ItemFacts("done")
        return ItemFacts("done", run.decided.version, landed_at=run.stopped or run.updated)
    waits = run.status if isinstance(run.status, Waiting) else None
    item = run.item
    return ItemFacts(
        "moving" if run.active else "waiting" if waits else "resting",
        usable_work(run),
        waits,
        began=item.began if item else None,
        needs=item.needs if item else None,
        stands_on={one.run: one.version for one in item.stands_on} if item else {},
        ignores_order=bool(item and item.ignores_order),
        shortfall=shortfall_to_retry(run),
        is_proposed=run.open_proposal is not None,
        is_merged_on_forge=isinstance(run.status, Landed) and run.status.on_forge,
        is_dismissed=run.state == "cancelled" or run.undone is not None,
        is_closed=isinstance(run.status, Cancelled) and run.status.cause == "issue-closed",
    )


class Move(NamedTuple):
    """A change to an item that no process is driving."""

    run: RunId
    kind: Literal["go on", "start again", "wait"]
    needs: tuple[RunId, ...] | None = None
    """The items that it is to build on from now on, if they change."""
    waits: Waiting | None = None
    """For `wait`, the new reason."""
    is_for_lost_work: bool = False
    """Whether it starts again because it stood on work that is not to land."""

    def applied_to(self, run: Run) -> Run:
        if self.waits:
            return run.stop(self.waits)
        return run.go_on(self.needs or ()) if self.kind == "go on" else run.start_again(self.needs)


class Decision(NamedTuple):
    moves: list[Move]
    is_moving: bool
    """Whether anything can still happen without the user."""


def decide(
    items: Sequence[PlannedItem],
    facts: Mapping[RunId, ItemFacts],
    *,
    has_budget: bool = True,
) -> Decision:
    """Decide for the items. `facts` also has the former items that they build on."""
    deciding = _Pass(facts, has_budget)
    for item in items:
        deciding.take(item)
    if not deciding.is_moving:
        deciding.retry_for_reordered(items)
    return Decision(deciding.moves, deciding.is_moving)


@dataclass
class _Pass:
    """One pass over the items. Each collection covers the items that have been taken so far."""

    facts: Mapping[RunId, ItemFacts]
    has_budget: bool
    moves: list[Move] = field(default_factory=list)
    is_moving: bool = False
    landed: list[RunId] = field(default_factory=list)
    last_landing: datetime = NEVER
    open: dict[RunId, bool] = field(default_factory=dict)
    """The items that have work or may yet get some, and whether others may build on them now."""
    lost: dict[RunId, tuple[RunId, ...]] = field(default_factory=dict)
    """The items with no work to build on and none to come, each with what it would stand on."""
    stopped_short: list[PlannedItem] = field(default_factory=list)
    """The lost items that may have failed for want of other items' work."""

    def take(self, item: PlannedItem) -> None:
        own = self.facts[item.id]
        if own.landed_at:
            self.landed.append(item.id)
            self.last_landing = max(self.last_landing, own.landed_at)
        if own.position == "done":
            return
        after = () if own.ignores_order else item.after
        after = tuple(one for one in after if not self.facts[one].is_closed)
        needs = self._needs(after, () if own.ignores_order else item.follows)
        # Work that a new plan has put later counts as gone, or two could wait for each other.
        gone = self._gone(own.lands_after) if own.waits or own.work or own.shortfall else ()
        self.open[item.id] = own.work is not None and all(map(self._has_work, own.lands_after))
        if own.position == "moving":
            self.is_moving = True
        # Starting again would leave a pull request behind, so the user decides on that.
        elif blocked := self._gone(after) or (gone if own.is_proposed else ()):
            self._lose(item.id, [one for one in needs if not self._gone([one])])
            self._wait(item.id, "blocked", blocked)
        elif gone:
            self._start_again(item.id, None, is_for_lost_work=True)
        elif own.waits:
            self._release(item.id, own, needs if own.needs is None else own.needs)
        elif own.shortfall and self.has_budget:
            if self._stood_on_replaced_work(own):
                self._start_again(item.id, own.needs)
            # An item is retried only once no earlier item is moving, when it gets all the work that
            # a serial loop would give it. Otherwise it would be retried after each landing.
            elif not (self.is_moving or self._retry(item.id, own)):
                self._lose(item.id, needs)
                self.stopped_short.append(item)
        elif own.work is None and not own.is_merged_on_forge:
            self._lose(item.id, needs)

    def retry_for_reordered(self, items: Sequence[PlannedItem]) -> None:
        """Start again an item that lacked the work of another, which the plan has put after it.

        This applies only if the file lists that other item first.
        """
        for item in self.stopped_short:
            own = self.facts[item.id]
            earlier = (one.id for one in items if one.number < item.number)
            if self._lacked(own, (one for one in earlier if self.facts[one].landed_at)):
                self._start_again(item.id, own.needs)
                return

    def _needs(self, after: Sequence[RunId], follows: Sequence[RunId]) -> tuple[RunId, ...]:
        """List the items to build on. A lost item in `follows` gives way to those below it."""
        below = (one for other in follows for one in self.lost.get(other, [other]))
        return tuple(dict.fromkeys((*after, *(one for one in below if not self._is_done(one)))))

    def _is_done(self, other: RunId) -> bool:
        return other in self.facts and self.facts[other].position == "done"

    def _is_proposed(self, other: RunId) -> bool:
        return self._is_done(other) or (other in self.facts and self.facts[other].is_proposed)

    def _has_work(self, other: RunId) -> bool:
        return self._is_done(other) or self.open.get(other, False)

    def _gone(self, others: Iterable[RunId]) -> tuple[RunId, ...]:
        """Return the items that are not done, and have no work now or to come."""
        return tuple(one for one in others if not (self._is_done(one) or one in self.open))

    def _stood_on_replaced_work(self, own: ItemFacts) -> bool:
        return bool(self._lacked(own, filter(self._has_work, own.stands_on)))

    def _lose(self, run: RunId, needs: Iterable[RunId]) -> None:
        del self.open[run]
        self.lost[run] = tuple(needs)

    def _start_again(
        self, run: RunId, needs: tuple[RunId, ...] | None, *, is_for_lost_work: bool = False
    ) -> None:
        """Put an item back to before its start. The next pass releases it, or holds it back."""
        self.moves.append(Move(run, "start again", needs, is_for_lost_work=is_for_lost_work))
        self.open[run], self.is_moving = False, True

    def _release(self, run: RunId, own: ItemFacts, needs: tuple[RunId, ...]) -> None:
        """Let a waiting item go on, unless it still lacks other items or money."""
        assert own.waits
        # The item's driver may have found that the items below must first be proposed, or landed.
        cause: WaitCause = "landing" if own.waits.is_ready else own.waits.cause
        further = {"landing": self._is_done, "proposal": self._is_proposed}
        suffices = further.get(cause, self._has_work)
        below = dict.fromkeys((*own.stands_on, *needs))
        if pending := tuple(one for one in below if not suffices(one)):
            self._wait(run, cause if cause in further else "order", pending)
        elif self.has_budget or own.waits.is_ready:
            self.moves.append(Move(run, "go on", needs))
            self.is_moving = True
        else:
            self._wait(run, "budget", ())

    def _wait(self, run: RunId, cause: WaitCause, others: tuple[RunId, ...]) -> None:
        """Keep an item waiting. Its record is not rewritten just because the list has shrunk."""
        if not (old := self.facts[run].waits):
            return
        is_known = others == old.on if cause == "blocked" else set(others) <= set(old.on)
        if old.cause != cause or not is_known:
            self.moves.append(Move(run, "wait", waits=evolve(old, cause=cause, on=others)))

    def _retry(self, run: RunId, own: ItemFacts) -> bool:
        """Start an item again if it lacked others' work, and say whether it did."""
        landed = self.landed if self.last_landing > (own.began or NEVER) else []
        if own.shortfall == "conflict":  # what it conflicts with may come later in the order
            landed = [one for one, facts in self.facts.items() if facts.landed_at]
        usable = (one for one, has_work in self.open.items() if has_work and one != run)
        if self._lacked(own, landed):
            self._start_again(run, own.needs)
        # Work that has not landed comes second, as the item then has to land after that.
        elif unlanded := self._lacked(own, usable):
            self._start_again(run, tuple(dict.fromkeys((*(own.needs or ()), *unlanded))))
        return self.is_moving

    def _lacked(self, own: ItemFacts, others: Iterable[RunId]) -> list[RunId]:
        """List the other items whose present work an item did not have when it began."""

        def is_new(other: RunId) -> bool:
            facts = self.facts[other]
            has_come_since = facts.landed_at is None or facts.landed_at > (own.began or NEVER)
            return has_come_since and facts.work != own.stands_on.get(other)

        return list(filter(is_new, others))


def _needs_decision(own: ItemFacts, facts: Mapping[RunId, ItemFacts]) -> bool:
    """Say whether an item needs the user.

    An item that the user has turned down does not, but the items that it blocks do.
    """
    if own.waits and own.waits.cause == "blocked":
        return any(facts.get(other, REMOVED).is_dismissed for other in own.waits.on)
    return own.position == "resting" and not own.is_dismissed


def tally(items: Sequence[PlannedItem], facts: Mapping[RunId, ItemFacts]) -> Unfinished:
    """Count the items of a backlog, and find the one whose decision would release the most."""
    undecided = [one.id for one in items if _needs_decision(facts[one.id], facts)]
    waits_for = {one: frozenset([one]) for one in undecided}
    waiting = [one.id for one in items if facts[one.id].waits and one.id not in waits_for]
    for one in waiting:
        own = facts[one]
        others = (*(own.waits.on if own.waits else ()), *own.stands_on)
        waits_for[one] = frozenset().union(*(waits_for.get(other, ()) for other in others))
    released = Counter(cause for one in waiting for cause in waits_for[one])
    best = max(undecided, key=released.__getitem__, default=None)
    return Unfinished(
        items=len(items),
        done=sum(facts[one.id].position == "done" for one in items),
        undecided=len(undecided),
        waiting=len(waiting),
        decision=best,
        releases=released[best] if best else 0,
    )
