"""Selecting a result: the candidates, the contest between them, and the choice of one."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Literal

from pydantic import Field

from cyberined.model.base import FrozenModel, omitted_default
from cyberined.model.doubts import Doubt
from cyberined.model.evidence import CheckStatus, SuiteSummary
from cyberined.model.names import Oid, numbered
from cyberined.text import one_line

Decider = Literal["check", "judge", "synthesizer", "watchdog", "person"]

SYNTHESIS = "synthesis"
MERGED = "merged"
"""The name of work with no single author: a swarm's lanes, or a result on a new base."""

Cell = Literal["passed", "failed", "flaky"]
"""How a candidate's code fares under a rival's tests."""

StopCause = Literal["timeout", "blocked", "question", "unclear", "paused", "unavailable"]

NewTests = Literal["fail-at-start", "pass-at-start", "inconclusive", "none"]


class Analysis(FrozenModel):
    """The judge's comparison of the candidates, which it knows by letter."""

    engine: str
    letters: dict[str, str]
    consensus: str
    disagreement: str
    unique: str
    blind_spots: str


@dataclass(frozen=True)
class Selection:
    result: Oid
    decided_by: Decider
    explanation: str
    author: str
    """The name of the piece of work that the result comes from."""
    winner: str | None = None
    doubts: tuple[Doubt, ...] = ()
    analysis: Analysis | None = None
    forced: bool = False


class Contest(FrozenModel):
    start: Oid
    fleet: tuple[str, ...]
    escalated_because: str | None = None
    earlier_attempts: str = Field(
        default="", validation_alias="lessons", serialization_alias="lessons"
    )
    """What the competitors are told about the swarm or the competitor that failed before."""
    unfinished_chunks: tuple[str, ...] = ()
    doubts: tuple[Doubt, ...] = ()
    """The doubts about the work that `start` already holds."""

    @property
    def has_rivals(self) -> bool:
        return len(self.fleet) > 1

    def competitors(self) -> dict[str, str]:
        """Map each competitor's name to its engine. An engine given twice is `x` and `x-2`."""
        named: dict[str, str] = {}
        for engine in self.fleet:
            reserved = {SYNTHESIS, MERGED, *named} | (set(self.fleet) - {engine})
            names = (numbered(engine, number) for number in itertools.count(1))
            named[next(name for name in names if name not in reserved)] = engine
        return named


class Conflict(FrozenModel):
    """A merge that git could not finish."""

    merge: Oid
    """A commit that has both sides as its parents, and holds git's conflict markers."""
    paths: tuple[str, ...]
    ours: str
    """What the first side is, such as "the branch main"."""
    our_messages: str
    """The messages of the first side's commits that changed the conflicted files."""
    pushed: Oid | None = None
    """The head of the run's pull request, if that is the first side."""


class Candidate(FrozenModel):
    """A piece of work that may become the result."""

    name: str
    engine: str
    commit: Oid | None = None
    """None if it changed nothing."""
    ref: str | None = None
    degraded: bool = False
    """Whether it got no worktree, so that its agent never started."""
    unfinished: str | None = None
    """Why its agent stopped early."""
    stopped: StopCause | None = None
    """The kind of that cause, or None for an error."""
    summary: str = ""
    """Its agent's last message."""
    turns: int = 1
    amended: bool = False
    """Whether the user has edited it, or its agent has had a further turn."""
    base: Oid | None = None
    """The tip of a target that has moved, if the work was put on top of that."""
    conflict: Conflict | None = omitted_default(None)
    """The conflict that the work resolves."""
    heard: int = omitted_default(0)
    """How many of the run's instructions there were at a chunk's latest turn."""
    told: tuple[str, ...] = omitted_default(())
    """The ids of the user's instructions that its agents have had."""
    check: CheckStatus | None = None
    tests: SuiteSummary | None = None
    doubts: tuple[Doubt, ...] = ()
    files: int = 0
    added: int = 0
    removed: int = 0
    seconds: float = 0
    tokens: int | None = None
    cost_usd: float | None = None
    cost_estimated: bool = False

    @property
    def eligible(self) -> bool:
        """Whether it may become the result: it has changes that pass the check, if there is one."""
        is_good_enough = self.check in ("passed", "known-failures", None)
        has_ended = not (self.degraded or self.is_cut_off)
        return self.commit is not None and has_ended and is_good_enough

    @property
    def is_cut_off(self) -> bool:
        """Whether its engine became unavailable, so that the work waits for its agent to go on."""
        return self.stopped in ("paused", "unavailable")

    @property
    def is_viable(self) -> bool:
        """Whether the run can go on with it: it is finished, or a further turn may finish it."""
        return not self.unfinished or self.stopped in ("timeout", "question", "unclear")

    @property
    def gave_up(self) -> bool:
        """Whether its agent's last message says anything but that the task is done."""
        return self.stopped in ("blocked", "question", "unclear")

    @property
    def question(self) -> str | None:
        return self.unfinished if self.stopped == "question" else None

    @property
    def passes_cleanly(self) -> bool:
        return self.eligible and self.check is not None and not (self.unfinished or self.doubts)

    @property
    def status(self) -> str:
        if self.degraded:
            return "degraded"
        stop = "has a question" if self.question else "blocked" if self.gave_up else None
        if self.commit is None and self.unfinished:
            return stop or "failed"
        if self.commit is None:
            return "empty, its edits are left out" if self.doubts else "empty"
        marks = [stop or "unfinished"] if self.unfinished else []
        marks += [doubt.rule.mark for doubt in self.doubts if doubt.rule.mark]
        words = {"known-failures": "fails as at the start", "no-tests": "ran no test"}
        check = words.get(self.check or "", self.check or "unchecked")
        return ", ".join(dict.fromkeys([check, *marks]))

    def all_doubts(self) -> tuple[Doubt, ...]:
        """List its doubts, after one about why it is unfinished, if it is."""
        if not self.unfinished:
            return self.doubts
        who = "the fixer" if self.name == MERGED else self.name
        if self.gave_up:
            detail = f'{who} says that it is not done: "{one_line(self.unfinished, 600)}"'
            return (Doubt(kind="blocked", detail=detail), *self.doubts)
        detail = f"{who} is unfinished: {one_line(self.unfinished)}"
        return (Doubt(kind="unfinished", detail=detail), *self.doubts)


def most_promising(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Sort candidates by how near they are to being a result. Equal ones keep their order."""
    return sorted(
        candidates,
        key=lambda one: (
            one.degraded,
            one.gave_up,
            one.commit is None,
            not one.eligible,
            bool(one.unfinished),
            one.check == "known-failures",
            one.check not in ("failed", "no-tests"),
        ),
    )


def safest_first(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Sort the eligible candidates: finished, clean passes first, and else in the order given."""
    return sorted(
        (candidate for candidate in candidates if candidate.eligible),
        key=lambda one: (
            any(doubt.rule.holds_always for doubt in one.doubts),
            bool(one.unfinished),
        ),
    )


def anonymous(candidates: Sequence[Candidate], salt: str) -> dict[str, Candidate]:
    """Assign letters, in an order unrelated to the fleet's that is the same after a resume."""
    shuffled = sorted(
        candidates, key=lambda one: hashlib.sha256(f"{salt} {one.name}".encode()).digest()
    )
    return dict(zip(_letters(), shuffled, strict=False))


def _letters() -> Iterator[str]:
    for length in itertools.count(1):
        yield from map("".join, itertools.product(ascii_uppercase, repeat=length))
