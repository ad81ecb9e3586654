"""What happens next to a backlog's items: which start, on what, which land, and which start again.

Items are taken in the plan's order, in which each comes after all that it waits for. So one pass
decides for all, and no two can wait for each other.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from types import MappingProxyType
from typing import Literal, NamedTuple

from cyberined.model.base import evolve
from cyberined.model.items import PlannedItem
from cyberined.model.names import Oid, RunId
from cyberined.model.run import Run
from cyberined.model.states import Failed, Held, NoChanges, Unfinished, WaitCause, Waiting

Position = Literal["done", "moving", "waiting", "resting"]
"""Its work is on the target; it is active; its backlog holds it back; or it needs the user."""
Shortfall = Literal["gave up", "conflict"]


class ItemFacts(NamedTuple):
    """All that decisions take from an item's run."""

    position: Position
    work: Oid | None = None
    """Its version, if that has landed or others may build on it."""
    waits: Waiting | None = None
    landed_at: datetime | None = None
    began: datetime | None = None
    needs: tuple[RunId, ...] | None = None
    stands_on: Mapping[RunId, Oid] = MappingProxyType({})
    ignores_order: bool = False
    shortfall: Shortfall | None = None
    is_proposed: bool = False
    is_dismissed: bool = False
    """Whether the user has turned it down, so that it needs no decision."""


REMOVED = ItemFacts("resting", is_dismissed=True)
"""The facts of an item whose run is removed or damaged."""
_NEVER = datetime.min.replace(tzinfo=UTC)


def usable_work(run: Run) -> Oid | None:
    """Return the version that other items may build on: checked, and not rejected or blocked."""
    result = run.result
    if result is None or result.revision or run.work.turn or run.cancel_requested:
        return None
    if run.state in ("failed", "cancelled", "awaiting-decision") or run.landed or run.dropped:
        return None
    if isinstance(run.status, Held) and run.status.cause in ("conflict", "check"):
        return None  # it does not fit the target as that is now
    if result.is_consented:
        return result.version
    # Its check may have passed only because it has weakened a test, which the review will tell.
    is_suspect = result.review is None and any(one.rule.holds_always for one in result.doubts)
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


def facts_of(run: Run, *, is_on_target: bool) -> ItemFacts:
    if is_on_target or isinstance(run.status, NoChanges):
        if not run.landed:
            return ItemFacts("done")
        return ItemFacts("done", run.decided.version, landed_at=run.updated)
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
        shortfall=shortfall_of(run),
        is_proposed=run.open_proposal is not None,
        is_dismissed=run.state == "cancelled" or run.undone is not None,
    )


class Move(NamedTuple):
    """A change to an item that no process is driving."""

    run: RunId
    kind: Literal["go on", "start again", "wait"]
    needs: tuple[RunId, ...] | None = None
    """What it is to build on from now on, if that changes."""
    waits: Waiting | None = None
    """For `wait`, the new reason."""
    is_for_lost_work: bool = False
    """Whether it starts again because it stood on work that is not to land."""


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
    """Decide for the items. One that is not among the facts has been removed from the backlog."""
    deciding = _Pass(facts, has_budget)
    for item in items:
        if (own := facts[item.id]).position != "done":
            deciding.take(item)
        deciding.add_earlier(item.id, own)
    return Decision(deciding.moves, bool(deciding.moving))


@dataclass
class _Pass:
    facts: Mapping[RunId, ItemFacts]
    has_budget: bool
    moves: list[Move] = field(default_factory=list)
    landed: list[RunId] = field(default_factory=list)
    last_landing: datetime = _NEVER
    unlanded: list[RunId] = field(default_factory=list)
    """The items so far whose work others may build on."""
    moving: set[RunId] = field(default_factory=set)
    """The items that go on without the user, at once or after others."""
    lost: dict[RunId, tuple[RunId, ...]] = field(default_factory=dict)
    """The items with no work to build on and none to come, each with what it would stand on."""
    restarting: set[RunId] = field(default_factory=set)

    def add_earlier(self, run: RunId, facts: ItemFacts) -> None:
        if facts.landed_at:
            self.landed.append(run)
            self.last_landing = max(self.last_landing, facts.landed_at)
        elif facts.work:
            self.unlanded.append(run)

    def take(self, item: PlannedItem) -> None:
        own = self.facts[item.id]
        after = () if own.ignores_order else item.after
        needs = self._needs(after, () if own.ignores_order else item.follows)
        if own.position == "moving":
            self.moving.add(item.id)
        elif blocked := tuple(one for one in after if one in self.lost):
            self.lost[item.id] = tuple(one for one in needs if one not in self.lost)
            self._wait(item.id, "blocked", blocked)
        elif self._stands_on_lost_work(own):
            self._start_again(item.id, None, is_for_lost_work=True)
        elif own.waits:
            self._release(item.id, own, needs)
        elif own.shortfall and self.has_budget and self._is_retried(item.id, own):
            self.moving.add(item.id)
        elif own.work is None:
            self.lost[item.id] = needs

    def _needs(self, after: Sequence[RunId], follows: Sequence[RunId]) -> tuple[RunId, ...]:
        """List what an item builds on. If one that it follows is lost, take what is below that."""
        below = (one for other in follows for one in self.lost.get(other, [other]))
        return tuple(dict.fromkeys((*after, *(one for one in below if not self._is_done(one)))))

    def _is_done(self, other: RunId) -> bool:
        return other in self.facts and self.facts[other].position == "done"

    def _has_work(self, other: RunId) -> bool:
        if self._is_done(other):
            return True
        is_going = other in self.restarting or other in self.lost
        return other in self.facts and self.facts[other].work is not None and not is_going

    def _stands_on_lost_work(self, own: ItemFacts) -> bool:
        is_wanted = own.waits or own.work or own.shortfall
        below = (*own.stands_on, *(own.needs or ()))
        is_lost = any(one in self.lost or one not in self.facts for one in below)
        return bool(is_wanted and is_lost and not own.is_proposed)

    def _start_again(
        self, run: RunId, needs: tuple[RunId, ...] | None, *, is_for_lost_work: bool = False
    ) -> None:
        """Put an item back to before its start. The next pass releases it, or holds it back."""
        self.moves.append(Move(run, "start again", needs, is_for_lost_work=is_for_lost_work))
        self.restarting.add(run)
        self.moving.add(run)

    def _release(self, run: RunId, own: ItemFacts, needs: tuple[RunId, ...]) -> None:
        assert own.waits
        needs = needs if own.needs is None else own.needs
        cause: WaitCause = "order"
        # Its driver may have named work further down, which is being changed.
        further = (one for one in own.waits.on if one in self.moving and own.needs is not None)
        pending = [one for one in dict.fromkeys((*needs, *further)) if not self._has_work(one)]
        # Its driver has found that it can go no further until these are on the target.
        if own.waits.cause == "landing" or own.waits.is_ready:
            cause = "landing"
            pending = [
                one for one in dict.fromkeys((*own.stands_on, *needs)) if not self._is_done(one)
            ]
        if pending:
            self._wait(run, cause, tuple(pending))
            if not self.moving.isdisjoint(pending):
                self.moving.add(run)
        elif self.has_budget or own.waits.is_ready:
            self.moves.append(Move(run, "go on", needs))
            self.moving.add(run)
        else:
            self._wait(run, "budget", ())

    def _wait(self, run: RunId, cause: WaitCause, others: tuple[RunId, ...]) -> None:
        """Keep an item waiting. Its record is changed only for a new cause, or new items."""
        old = self.facts[run].waits
        if old and (old.cause != cause or not set(others) <= set(old.on)):
            self.moves.append(Move(run, "wait", waits=evolve(old, cause=cause, on=others)))

    def _is_retried(self, run: RunId, own: ItemFacts) -> bool:
        """Start an item again if it lacked others' work, or say that this is yet to be seen.

        It waits until all before it are at rest. It then has all that a serial loop would give it,
        so an item that fails for its own reasons is not tried again after each landing.
        """
        if self.moving:
            return True
        began = own.began or _NEVER

        def lacked(other: RunId) -> bool:
            facts = self.facts[other]
            has_come_since = facts.landed_at is None or facts.landed_at > began
            return has_come_since and facts.work != own.stands_on.get(other)

        landed = self.landed if self.last_landing > began else []
        if own.shortfall == "conflict":  # what it conflicts with may come later in the order
            landed = [one for one, facts in self.facts.items() if facts.landed_at]
        if any(map(lacked, landed)):
            self._start_again(run, own.needs)
        # Work that has not landed comes second, as the item then has to land after that.
        elif unlanded := [one for one in self.unlanded if self._has_work(one) and lacked(one)]:
            self._start_again(run, tuple(dict.fromkeys((*(own.needs or ()), *unlanded))))
        return run in self.restarting


def tally(items: Sequence[PlannedItem], facts: Mapping[RunId, ItemFacts]) -> Unfinished:
    """Count the items of a backlog, and find the one whose decision would release the most."""
    waits_for: dict[RunId, frozenset[RunId]] = {}
    for item in items:
        own = facts[item.id]
        if own.position == "resting":
            waits_for[item.id] = frozenset([item.id])
        elif own.waits:
            causes = (waits_for.get(one, ()) for one in (*own.waits.on, *own.stands_on))
            waits_for[item.id] = frozenset().union(*causes)
    waiting = [one.id for one in items if facts[one.id].waits]
    released = Counter(cause for one in waiting for cause in waits_for[one])
    resting = (one.id for one in items if facts[one.id].position == "resting")
    undecided = [one for one in resting if released[one] or not facts[one].is_dismissed]
    best = max(undecided, key=released.__getitem__, default=None)
    return Unfinished(
        items=len(items),
        done=sum(facts[one.id].position == "done" for one in items),
        undecided=len(undecided),
        waiting=len(waiting),
        decision=best,
        releases=released[best] if best else 0,
    )
