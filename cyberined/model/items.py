"""What runs store about backlogs.

A backlog is a run too. Its request is the file, its steps hold the plan, and its driver decides
when each item may go on. Each item is a run of its own, which knows what it builds on.
"""

import re
from datetime import datetime
from typing import Literal

from cyberined.model.base import FrozenModel
from cyberined.model.names import Oid, RunId
from cyberined.text import count

MAX_UNLANDED_BELOW = 50
"""How many items that have not landed one item may build on. It bounds the work at risk."""
_UNNAMED = "backlog-"


def unnamed_backlog(digest: str) -> RunId:
    """Name a list that comes from no file, and that the user has not named."""
    return RunId(_UNNAMED + digest[:6])


def is_unnamed(backlog: RunId) -> bool:
    return re.fullmatch(f"{_UNNAMED}[0-9a-f]{{6}}(-[0-9]+)?", backlog) is not None


class Prerequisite(FrozenModel):
    """The work of another item that had not landed when an item started on top of it."""

    run: RunId
    version: Oid


class ItemState(FrozenModel):
    backlog: RunId
    needs: tuple[RunId, ...] | None = None
    """The items that it builds on directly. None until the backlog lets it start."""
    stands_on: tuple[Prerequisite, ...] = ()
    """All unlanded work in its base, the lowest first."""
    began: datetime | None = None
    """When the item took the target's tip as the start of its base."""
    dependants: tuple[RunId, ...] = ()
    """The items that have started directly on its work, and may land in one batch with it."""
    restarts: int = 0
    """In how many of its backlog's active periods it has given up and then started again."""
    ignores_order: bool = False
    """Whether the user has had it start without what it was to build on."""
    cancelled_as: Literal["withdrawn", "backlog"] | None = None
    """Why it was cancelled, if the user did not name the item itself."""

    @property
    def lands_after(self) -> tuple[RunId, ...]:
        return tuple(dict.fromkeys((*(one.run for one in self.stands_on), *(self.needs or ()))))


class PlannedItem(FrozenModel):
    id: RunId
    title: str
    headings: tuple[str, ...] = ()
    number: int = 0
    """Its place among the file's open items."""
    after: tuple[RunId, ...] = ()
    """The items that it builds on, and does not run without."""
    follows: tuple[RunId, ...] = ()
    """The items that it must not run beside. It builds on their work if there is any."""
    question: str | None = None
    """What the planner finds unclear about it."""
    rank: int = 0
    """Its place in the queue. The longest chain goes first."""
    from_review: bool = False
    """Whether the closing review has added it."""


class BacklogPlan(FrozenModel):
    """A backlog's items, as recorded when a file is taken in, and again once they are ordered."""

    kind: Literal["backlog"] = "backlog"
    request: Oid
    """The request that holds this version of the file."""
    items: tuple[PlannedItem, ...]
    """In the file's order at first. Once ordered, each comes after the items that it waits for."""
    prose: str = ""
    listed: tuple[RunId, ...] = ()
    """The runs of all the file's open items. Some may belong to no backlog, or to another."""
    queued: tuple[RunId, ...] = ()
    """The items that this version of the file has added, or is trying again."""
    spent_before_usd: float = 0
    """What was spent by items that earlier versions of the file had, and this one lacks."""
    notices: tuple[str, ...] = ()
    order: Literal["planned", "list", "any"] | None = None
    """How the items were ordered. None until they are."""
    planner: str | None = None
    fallback: str | None = None
    """Why the planner's order is not used."""

    def places(self) -> dict[RunId, int]:
        return {item.id: number for number, item in enumerate(self.items)}

    @property
    def ok(self) -> bool:
        return True

    def describe(self) -> str:
        items = count(len(self.items), "item")
        if self.order is None:
            return f"the file has {items}"
        how = {"planned": f"as {self.planner} plans", "list": "as listed", "any": "in any order"}
        return f"{items}, {how[self.order]}" + (f": {self.fallback}" if self.fallback else "")


class ClosingReview(FrozenModel):
    """A review of the combined change of a backlog's items."""

    engine: str
    findings: tuple[str, ...] = ()
    """Each is worded as a task."""
    error: str | None = None
    """Why there is no verdict."""
    became_items: bool = False


class BacklogState(FrozenModel):
    spent_usd: float = 0
    """What the backlog's items have spent. It is kept only under a total budget."""
    closing: ClosingReview | None = None
    reviewed_until: datetime | None = None
    """The time of the latest landing that a closing review has seen."""
    has_added_items: bool = False
    """Whether a closing review has added items. Each version of the file allows that once."""
