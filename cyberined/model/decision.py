"""How a mode's work comes out: with a chosen result, or at an end without one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

from cyberined.model.base import Value
from cyberined.model.ids import Oid
from cyberined.text import some_of

CheckStatus = Literal["passed", "failed", "timeout", "not-found", "setup-failed"]
MergeState = Literal["merged", "conflict", "no-changes"]
Decider = Literal["check", "judge", "synthesizer", "watchdog", "person"]


class Doubt(Value):
    """A cause for a person to look before a result lands."""

    kind: Literal["risk", "unfinished", "empty-chunk", "left-out", "guarded", "settings"]
    detail: str

    @classmethod
    def of_left_out(cls, whose: str, paths: Sequence[str], ref: str | None) -> Self:
        kept = f"at {ref}" if ref else "under results/"
        detail = f"edits of {whose} were left out ({some_of(paths)}); its work is {kept}"
        return cls(kind="left-out", detail=detail)

    @property
    def needs_a_person(self) -> bool:
        """Whether it holds a landing back even under `--land`."""
        return self.kind in ("guarded", "settings")


class Review(Value):
    engine: str
    verdict: Literal["approve", "risk"]
    text: str


class Analysis(Value):
    """The judge's, which speaks of candidates by letter."""

    engine: str
    letters: dict[str, str]
    consensus: str
    disagreement: str
    unique: str
    blind_spots: str


@dataclass(frozen=True)
class Choice:
    result: Oid
    decided_by: Decider
    explanation: str
    winner: str | None = None
    doubts: tuple[Doubt, ...] = ()
    analysis: Analysis | None = None
    review: Review | None = None
    forced: bool = False


@dataclass(frozen=True)
class Ending:
    state: Literal["completed", "ready", "awaiting-decision", "failed", "cancelled"]
    reason: str
    merge: MergeState | None = None
    landed: Oid | None = None
    held: bool = False
    waits_for_checkout: bool = False
