"""A contest between engines, and the gate that a candidate must pass to win it."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from string import ascii_uppercase

from cyberined.model.base import Value
from cyberined.model.decision import CheckStatus, Doubt
from cyberined.model.engine import Usage
from cyberined.model.ids import Oid
from cyberined.model.names import numbered
from cyberined.text import one_line

SYNTHESIS = "synthesis"

_MARKS = {
    "guarded": "edits guarded files",
    "settings": "edits settings files",
    "ignored": "has ignored files",
    "secret": "held a secret",
    "unsettled": "changes with each check",
}


class Contest(Value):
    start: Oid
    fleet: tuple[str, ...]
    escalated_because: str | None = None
    lessons: str = ""
    """What the swarm that went before has taught."""
    unfinished_chunks: tuple[str, ...] = ()
    doubts: tuple[Doubt, ...] = ()
    """About the work that `start` already holds."""

    def competitors(self) -> dict[str, str]:
        """Each one's engine by its name: an engine that is given twice is `x` and `x-2`."""
        named: dict[str, str] = {}
        for engine in self.fleet:
            reserved = {SYNTHESIS, *named, *(other for other in self.fleet if other != engine)}
            names = (numbered(engine, number) for number in itertools.count(1))
            named[next(name for name in names if name not in reserved)] = engine
        return named


class Candidate(Value):
    name: str
    engine: str
    commit: Oid | None = None
    """None if it changed nothing."""
    ref: str | None = None
    degraded: bool = False
    """It got no worktree, so its agent never started."""
    unfinished: str | None = None
    """Why its agent stopped early."""
    amended: bool = False
    """A person has edited it, or told its agent more."""
    check: CheckStatus | None = None
    doubts: tuple[Doubt, ...] = ()
    files: int = 0
    added: int = 0
    removed: int = 0
    seconds: float = 0
    tokens: int | None = None
    cost_usd: float | None = None

    @property
    def usage(self) -> Usage:
        """Only the sum of its tokens is kept, which stands as the input here."""
        return Usage(input_tokens=self.tokens, cost_usd=self.cost_usd)

    @property
    def eligible(self) -> bool:
        return self.commit is not None and not self.degraded and self.check in ("passed", None)

    @property
    def passes_cleanly(self) -> bool:
        return self.eligible and self.check == "passed" and not (self.unfinished or self.doubts)

    @property
    def standing(self) -> str:
        if self.degraded:
            return "degraded"
        if self.commit is None and self.unfinished:
            return "failed"
        if self.commit is None:
            return "empty, its edits are left out" if self.doubts else "empty"
        marks = ["unfinished"] if self.unfinished else []
        marks += [_MARKS[doubt.kind] for doubt in self.doubts if doubt.needs_a_person]
        return ", ".join([self.check or "unchecked", *marks])

    def all_doubts(self) -> tuple[Doubt, ...]:
        if not self.unfinished:
            return self.doubts
        detail = f"{self.name} is unfinished: {one_line(self.unfinished)}"
        return (Doubt(kind="unfinished", detail=detail), *self.doubts)


def safest_first(candidates: Sequence[Candidate]) -> list[Candidate]:
    """The eligible ones: finished, clean passes first, and else in the order given."""
    return sorted(
        (candidate for candidate in candidates if candidate.eligible),
        key=lambda one: (any(doubt.needs_a_person for doubt in one.doubts), bool(one.unfinished)),
    )


def anonymous(candidates: Sequence[Candidate], salt: str) -> dict[str, Candidate]:
    """By letter, in an order that says nothing of the fleet's, yet is the same after a resume."""
    shuffled = sorted(
        candidates, key=lambda one: hashlib.sha256(f"{salt} {one.name}".encode()).digest()
    )
    return dict(zip(_letters(), shuffled, strict=False))


def _letters() -> Iterator[str]:
    for length in itertools.count(1):
        yield from map("".join, itertools.product(ascii_uppercase, repeat=length))
