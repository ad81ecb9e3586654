"""How a mode's work comes out: with a chosen result, or at an end without one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

from cyberined.model.base import FrozenModel
from cyberined.model.names import Oid
from cyberined.text import abbreviate_list

CheckStatus = Literal["passed", "failed", "timeout", "not-found", "setup-failed"]
MergeState = Literal["merged", "conflict", "no-changes"]
Decider = Literal["check", "judge", "synthesizer", "watchdog", "person"]

TAKES = {"none": (), "ignored": ("ignored",), "all": ("ignored", "large")}
"""For each value of `land --take`, the kinds of doubt whose files it adds to the result."""


class HoldReason(FrozenModel):
    """A cause for the user to look before a result lands."""

    kind: Literal[
        "risk",
        "unfinished",
        "empty-chunk",
        "left-out",
        "ignored",
        "large",
        "secret",
        "unsettled",
        "guarded",
        "settings",
    ]
    detail: str
    files: Oid | None = None
    """A commit that adds the ignored or large files, which `land` can take."""
    paths: tuple[str, ...] = ()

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
        return self.kind in ("guarded", "settings", "secret", "ignored", "unsettled")

    @property
    def is_about_the_job(self) -> bool:
        """Whether it arose when the work was collected, and so outlasts another check."""
        return self.kind in ("left-out", "ignored", "large", "secret")


class Review(FrozenModel):
    engine: str
    verdict: Literal["approve", "risk"]
    text: str


class Analysis(FrozenModel):
    """The judge's, which speaks of candidates by letter."""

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
    review: Review | None = None
    forced: bool = False


@dataclass(frozen=True)
class RunOutcome:
    state: Literal["completed", "ready", "awaiting-decision", "failed", "cancelled"]
    reason: str
    merge: MergeState | None = None
    landed: Oid | None = None
    held: bool = False
    waits_for_checkout: bool = False
