"""A contest between engines: its candidates, and what their tests say about each other."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from string import ascii_uppercase
from typing import Literal

from cyberined.model.base import FrozenModel
from cyberined.model.decision import CheckStatus, HoldReason
from cyberined.model.engine import Usage
from cyberined.model.names import Oid, numbered
from cyberined.text import one_line

SYNTHESIS = "synthesis"

_MARKS = {
    "guarded": "edits guarded files",
    "settings": "edits settings files",
    "ignored": "has ignored files",
    "secret": "held a secret",
    "unsettled": "changes with each check",
}
Cell = Literal["passed", "failed", "flaky"]
Matrix = Mapping[str, Mapping[str, Cell]]
"""By candidate, how its code fares under each rival's tests. Its own it has passed already."""

NewTests = Literal["fail-at-start", "pass-at-start", "inconclusive", "none"]


class Contest(FrozenModel):
    start: Oid
    fleet: tuple[str, ...]
    escalated_because: str | None = None
    lessons: str = ""
    """What the swarm that went before has taught."""
    unfinished_chunks: tuple[str, ...] = ()
    doubts: tuple[HoldReason, ...] = ()
    """About the work that `start` already holds."""

    def competitors(self) -> dict[str, str]:
        """Each one's engine by its name: an engine that is given twice is `x` and `x-2`."""
        named: dict[str, str] = {}
        for engine in self.fleet:
            reserved = {SYNTHESIS, *named, *(other for other in self.fleet if other != engine)}
            names = (numbered(engine, number) for number in itertools.count(1))
            named[next(name for name in names if name not in reserved)] = engine
        return named


class Candidate(FrozenModel):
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
    """The user has edited it, or told its agent more."""
    check: CheckStatus | None = None
    doubts: tuple[HoldReason, ...] = ()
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
        marks += [_MARKS[doubt.kind] for doubt in self.doubts if doubt.needs_the_user]
        return ", ".join([self.check or "unchecked", *marks])

    def all_doubts(self) -> tuple[HoldReason, ...]:
        if not self.unfinished:
            return self.doubts
        detail = f"{self.name} is unfinished: {one_line(self.unfinished)}"
        return (HoldReason(kind="unfinished", detail=detail), *self.doubts)


def safest_first(candidates: Sequence[Candidate]) -> list[Candidate]:
    """The eligible ones: finished, clean passes first, and else in the order given."""
    return sorted(
        (candidate for candidate in candidates if candidate.eligible),
        key=lambda one: (any(doubt.needs_the_user for doubt in one.doubts), bool(one.unfinished)),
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


def _passers(matrix: Matrix, author: str) -> int:
    return sum(name == author or row.get(author) == "passed" for name, row in matrix.items())


def _failed(matrix: Matrix, name: str) -> Iterable[str]:
    return (author for author, cell in matrix[name].items() if cell == "failed")


def majority_failures(matrix: Matrix, name: str) -> list[str]:
    """The authors of the tests that it fails although most candidates pass them."""
    return [
        author for author in _failed(matrix, name) if 2 * _passers(matrix, author) > len(matrix)
    ]


def corroborated_failures(matrix: Matrix, name: str) -> list[str]:
    """Tests that only their author passes may be wrong or tied to its names, and do not count."""
    return [author for author in _failed(matrix, name) if _passers(matrix, author) > 1]


def survivors(matrix: Matrix) -> list[str]:
    """Those that fail no tests which most pass; if all do, those that fail the fewest."""
    fewest = min(len(majority_failures(matrix, name)) for name in matrix)
    return [name for name in matrix if len(majority_failures(matrix, name)) == fewest]


def rank_by_failures(matrix: Matrix) -> list[str]:
    """The survivors in the order to take them with no judge: fewest failures, then as given."""
    return sorted(survivors(matrix), key=lambda name: len(corroborated_failures(matrix, name)))
