"""A run: what `run.json` holds."""

import json
from datetime import datetime
from typing import Any, Literal, Self

from pydantic import Field, ValidationError

from cyberined.errors import CyberineError
from cyberined.model.base import FORMAT, FrozenModel
from cyberined.model.candidates import Candidate, Cell, Contest, NewTests
from cyberined.model.decision import Analysis, Decider, HoldReason, MergeState, Review
from cyberined.model.engine import Usage
from cyberined.model.names import Oid, RunId
from cyberined.model.settings import Mode, Settings

State = Literal[
    "queued",
    "planning",
    "running",
    "judging",
    "completed",
    "ready",
    "awaiting-decision",
    "failed",
    "cancelled",
]
ACTIVE: frozenset[State] = frozenset({"queued", "planning", "running", "judging"})


class RunConfig(FrozenModel):
    """What a valid request came to when it was claimed."""

    base: Oid
    start: Oid
    """Where agents begin: the request itself if it changes files, else its base."""
    target: str
    settings: Settings
    split_by: str | None = None
    after: RunId | None = None
    """A run that must land first. Once all have, `base` is the new tip and this is None."""
    also_after: tuple[RunId, ...] = ()
    """The other runs that must land first."""
    on_workers: bool = False
    """Whether its jobs and checks go to `worker` processes."""
    check_is_default: bool = False
    configured_check: str | None = None
    """What the settings files said, to tell later whether the user has fixed them."""

    @property
    def prerequisites(self) -> tuple[RunId, ...]:
        return (self.after, *self.also_after) if self.after else ()


class Run(FrozenModel):
    format: int = FORMAT
    id: RunId
    title: str
    mode: Mode | None = None
    state: State = "queued"
    reason: str | None = None
    merge: MergeState | None = None
    winner: str | None = None
    result: Oid | None = None
    landed: Oid | None = None
    cost_usd: float | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    unpriced_jobs: int = 0
    """Jobs whose cost is unknown, and so is missing from `cost_usd`."""
    created: datetime
    updated: datetime

    request: Oid
    request_ref: str
    home: str
    """The repository that claimed the run. No other drives it."""
    brief: RunConfig | None = None
    """None if the request was refused."""

    attempt: int = 1
    """Goes up when the user asks to try again, which makes failed steps run afresh."""
    steps: int = 0
    cancel_requested: bool = False
    work: Oid | None = None
    """The furthest that the work came, whether or not it became the result."""
    contest: Contest | None = None
    candidates: tuple[Candidate, ...] = ()
    matrix: dict[str, dict[str, Cell]] = Field(default_factory=dict)
    new_tests: NewTests | None = None
    """Whether the winner's tests show anything."""
    asked: tuple[Literal["judge", "synthesize"], ...] = ()
    """The decisions that the user has asked for, the latest last."""
    decided_by: Decider | None = None
    explanation: str | None = None
    """How the result came to be chosen."""
    analysis: Analysis | None = None
    review: Review | None = None
    doubts: tuple[HoldReason, ...] = ()
    held: bool = False
    """A landing was due, and did not happen."""
    waits_for_checkout: bool = False
    """Only the state of a checkout held it, so the daemon tries again."""
    lands_alone: bool = False
    """It broke a stack of landings, and joins no other."""
    land_requested: bool = False
    forced: bool = False
    take: Literal["none", "ignored", "all"] = "none"
    """Which of the files that were left out the user has asked to land too."""
    message: str | None = None
    """The user's own message for the work's commit."""
    committed: Oid | None = None
    """The result, once it has passed the commit hooks and is signed where the user signs."""
    landing: Oid | None = None
    """The merge commit, recorded before the target moves so that none is ever made twice."""
    reverting: Oid | None = None
    """The same for `undo`."""
    undone: Oid | None = None
    dropped: Oid | None = Field(default=None, exclude=True)
    """A landing that is no longer on the target. It is found anew by each reader, never stored."""
    waiting_for: str | None = None
    """What its driver is waiting for, such as a lock and who holds it."""
    pull_request: str | None = None
    notices: tuple[str, ...] = ()

    @property
    def active(self) -> bool:
        return self.state in ACTIVE

    @property
    def exit_code(self) -> int:
        if self.state in ("failed", "cancelled"):
            return 1
        return 3 if self.state == "awaiting-decision" or self.held else 0

    @property
    def usage(self) -> Usage:
        return Usage(
            input_tokens=self.input_tokens, output_tokens=self.output_tokens, cost_usd=self.cost_usd
        )

    def with_(self, **changes: Any) -> Self:
        return self.model_validate({**dict(self), **changes})


class UnreadableRunError(CyberineError):
    pass


def parse_run(run_id: str, data: bytes) -> Run:
    try:
        document = json.loads(data)
        if isinstance(version := document["format"], int) and version > FORMAT:
            raise UnreadableRunError(
                f"run {run_id} is in format {version}, and this cyberine reads format {FORMAT}",
                hint="Upgrade cyberine.",
            )
        if document["id"] != run_id:
            raise damaged(run_id)
        return Run.model_validate(document)
    except (ValidationError, ValueError, LookupError, TypeError):
        raise damaged(run_id) from None


def damaged(run_id: str) -> UnreadableRunError:
    return UnreadableRunError(
        f"the record of run {run_id} is damaged",
        hint="`cyberine doctor` says how to repair it.",
    )
