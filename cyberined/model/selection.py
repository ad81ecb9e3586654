"""Selecting a result: the candidates, the evidence on them, and how a run comes out."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Literal, Self

from cyberined.model.agent_answers import Verdict
from cyberined.model.base import FrozenModel
from cyberined.model.evidence import SuiteSummary
from cyberined.model.names import Oid, numbered
from cyberined.text import abbreviate_list, one_line

CheckStatus = Literal[
    "passed", "failed", "timeout", "not-found", "setup-failed", "known-failures", "no-tests"
]
"""The last two are not recorded with a check, but follow from the start commit's results."""
MergeState = Literal["merged", "conflict", "no-changes"]
Decider = Literal["check", "judge", "synthesizer", "watchdog", "person"]

Take = Literal["none", "ignored", "all"]
TAKES = {"none": (), "ignored": ("ignored",), "all": ("ignored", "large")}
"""For each value of `land --take`, the kinds of doubt whose files it adds to the result."""

SYNTHESIS = "synthesis"
MERGED = "merged"
"""The name of work with no single author: a swarm's lanes, or a result on a new base."""

_MARKS = {
    "guarded": "edits guarded files",
    "settings": "edits settings files",
    "ignored": "has ignored files",
    "secret": "held a secret",
    "unsettled": "changes with each check",
    "flaky": "has flaky tests",
}
_FROM_THE_CHECK = ("guarded", "settings", "unsettled", "flaky", "failing-tests", "disputed")
Cell = Literal["passed", "failed", "flaky"]
"""How a candidate's code fares under a rival's tests."""

NewTests = Literal["fail-at-start", "pass-at-start", "inconclusive", "none"]


class HoldReason(FrozenModel):
    """A cause for the user to look before a result lands."""

    kind: Literal[
        "risk",
        "reject",
        "blocked",
        "unfinished",
        "empty-chunk",
        "left-out",
        "ignored",
        "large",
        "secret",
        "unsettled",
        "guarded",
        "settings",
        "flaky",
        "failing-tests",
        "disputed",
        "edited",
    ]
    detail: str
    files: Oid | None = None
    """A commit that adds the ignored or large files, which `land` can take."""
    paths: tuple[str, ...] = ()
    tests: tuple[str, ...] = ()
    output: str | None = None
    """Of the check without the edits to guarded files."""

    @classmethod
    def of_left_out(cls, whose: str, paths: Sequence[str], ref: str | None) -> Self:
        kept = f"at {ref}" if ref else "under results/"
        detail = f"edits of {whose} were left out ({abbreviate_list(paths)}); its work is {kept}"
        return cls(kind="left-out", detail=detail)

    def as_taken(self) -> Self:
        """Return the doubt as it reads once its files are part of the result."""
        if self.files is None:
            return self
        detail = f"{self.detail.rpartition(' (')[0]}; the result needs them, and so has them"
        return self.model_copy(update={"kind": "ignored", "detail": detail, "files": None})

    def replaces(self, earlier: Self) -> bool:
        """Say whether it covers all that a doubt about the same candidate's earlier work did."""
        if self.kind == "left-out":
            return self == earlier
        return self.kind == earlier.kind and set(earlier.paths) <= set(self.paths)

    @property
    def needs_the_user(self) -> bool:
        """Whether it holds a landing back even under `--land`."""
        return self.kind in (*_MARKS, "reject", "blocked", "failing-tests", "edited")

    @property
    def is_about_the_job(self) -> bool:
        """Whether it is about how the work was made, and so outlasts another check or review."""
        return self.kind not in (*_FROM_THE_CHECK, "risk", "reject")


class Review(FrozenModel):
    engine: str
    verdict: Verdict
    text: str
    tests_justified: bool = False
    """The task calls for the result's edits to guarded files."""
    error: Literal["failed", "unreadable"] | None = None
    """Why there is no verdict of the reviewer's own, which counts as risk."""

    @property
    def has_findings(self) -> bool:
        return self.verdict != "approve" and not self.error

    def applied_to(self, doubts: Sequence[HoldReason]) -> tuple[HoldReason, ...]:
        """Return a result's doubts as this review leaves them."""
        lifted = ("risk", "reject", "guarded") if self.tests_justified else ("risk", "reject")
        kept = tuple(doubt for doubt in doubts if doubt.kind not in lifted)
        if self.verdict == "approve":
            return kept
        detail = {
            "failed": f"the review failed, which counts as risk: {one_line(self.text)}",
            "unreadable": "the reviewer gave no readable verdict, which counts as risk",
            None: f"the reviewer's verdict is {self.verdict}",
        }[self.error]
        return (*kept, HoldReason(kind=self.verdict, detail=detail))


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
    winner: str | None = None
    doubts: tuple[HoldReason, ...] = ()
    analysis: Analysis | None = None
    forced: bool = False


@dataclass(frozen=True)
class RunOutcome:
    state: Literal["completed", "ready", "awaiting-decision", "failed", "cancelled"]
    reason: str
    merge: MergeState | None = None
    landed: Oid | None = None
    held: bool = False
    waits_for_checkout: bool = False
    question: str | None = None


class Contest(FrozenModel):
    start: Oid
    fleet: tuple[str, ...]
    escalated_because: str | None = None
    lessons: str = ""
    """What the competitors are told about the swarm that failed before."""
    unfinished_chunks: tuple[str, ...] = ()
    doubts: tuple[HoldReason, ...] = ()
    """About the work that `start` already holds."""

    def competitors(self) -> dict[str, str]:
        """Map each competitor's name to its engine. One given twice is `x` and `x-2`."""
        named: dict[str, str] = {}
        for engine in self.fleet:
            reserved = {
                SYNTHESIS,
                MERGED,
                *named,
                *(other for other in self.fleet if other != engine),
            }
            names = (numbered(engine, number) for number in itertools.count(1))
            named[next(name for name in names if name not in reserved)] = engine
        return named


class Candidate(FrozenModel):
    """A piece of work that may become the result."""

    name: str
    engine: str
    commit: Oid | None = None
    """None if it changed nothing."""
    ref: str | None = None
    degraded: bool = False
    """It got no worktree, so its agent never started."""
    unfinished: str | None = None
    """Why its agent stopped early."""
    stopped: Literal["timeout", "blocked", "question"] | None = None
    """The kind of that cause, unless it is an error."""
    summary: str = ""
    """Its agent's last message."""
    turns: int = 1
    amended: bool = False
    """The user has edited it, or its agent has had a further turn."""
    base: Oid | None = None
    """The tip of a target that has moved, if the work was put on top of that."""
    check: CheckStatus | None = None
    tests: SuiteSummary | None = None
    doubts: tuple[HoldReason, ...] = ()
    files: int = 0
    added: int = 0
    removed: int = 0
    seconds: float = 0
    tokens: int | None = None
    cost_usd: float | None = None
    cost_estimated: bool = False

    @property
    def eligible(self) -> bool:
        is_good_enough = self.check in ("passed", "known-failures", None)
        return self.commit is not None and not self.degraded and is_good_enough

    @property
    def gave_up(self) -> bool:
        """Whether its agent says that the task is not done."""
        return self.stopped in ("blocked", "question")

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
        stop = {"blocked": "blocked", "question": "has a question"}.get(self.stopped or "")
        if self.commit is None and self.unfinished:
            return stop or "failed"
        if self.commit is None:
            return "empty, its edits are left out" if self.doubts else "empty"
        marks = [stop or "unfinished"] if self.unfinished else []
        marks += [_MARKS[doubt.kind] for doubt in self.doubts if doubt.kind in _MARKS]
        words = {"known-failures": "fails as at the start", "no-tests": "ran no test"}
        check = words.get(self.check or "", self.check or "unchecked")
        return ", ".join(dict.fromkeys([check, *marks]))

    def all_doubts(self) -> tuple[HoldReason, ...]:
        if not self.unfinished:
            return self.doubts
        who = "the fixer" if self.name == MERGED else self.name
        if self.gave_up:
            detail = f'{who} says that it is not done: "{one_line(self.unfinished, 600)}"'
            return (HoldReason(kind="blocked", detail=detail), *self.doubts)
        detail = f"{who} is unfinished: {one_line(self.unfinished)}"
        return (HoldReason(kind="unfinished", detail=detail), *self.doubts)


def most_promising(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Sort by how near each is to a result, and else keep the order."""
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
        key=lambda one: (any(doubt.needs_the_user for doubt in one.doubts), bool(one.unfinished)),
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
