"""A run's state, which `run.json` holds. Its type says how far the run has come.

    Run ── admit ──► AdmittedRun ── decide ──► DecidedRun ── finish ──► LandedRun
                                                    ▲───────── drop ────────┘

A request that was refused stays a plain `Run`. Every change of state is a method here.
"""

import json
from collections.abc import Sequence
from datetime import datetime
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import Field

from cyberined.errors import CyberineError, UsageError, suggest
from cyberined.model.base import FORMAT, FrozenModel, now
from cyberined.model.engine import EngineSpec, Session, Usage
from cyberined.model.evidence import Dispute
from cyberined.model.names import BRANCHES, Oid, RunId, WaitPhase, upstream_ref
from cyberined.model.selection import (
    MERGED,
    SYNTHESIS,
    Analysis,
    Candidate,
    Cell,
    Contest,
    Decider,
    HoldReason,
    MergeState,
    NewTests,
    Review,
    RunOutcome,
    Selection,
    Take,
    most_promising,
)
from cyberined.model.settings import Mode, Settings
from cyberined.model.steps import Attached, JobResult, Prompt, StepResult

ActiveState = Literal["queued", "planning", "running", "judging"]
State = Literal[ActiveState, "completed", "ready", "awaiting-decision", "failed", "cancelled"]
ACTIVE: frozenset[State] = frozenset({"queued", "planning", "running", "judging"})

Stage = Literal["planning", "working", "judging", "in review", "repairing", "landing"]
Phase = Literal[Stage, WaitPhase, "waiting on a pull request"]
"""What a run is doing, in more detail than its state."""

_STATE_OF: dict[Stage, ActiveState] = {
    "planning": "planning",
    "working": "running",
    "repairing": "running",
}
R = TypeVar("R", bound="Run")


Cause = Literal[
    "check", "lanes", "merge", "dispute", "review", "hook", "ci", "timeout", "retry", "user"
]


class Turn(FrozenModel):
    """A further job on a piece of work: a repair, or what the user has asked for."""

    name: str
    cause: Cause
    evidence: Prompt
    rebased: Candidate | None = None
    """The work to go on from, if that is the result on top of a target that has moved."""

    @property
    def stage(self) -> Stage:
        return "working" if self.cause in ("user", "retry") else "repairing"


class Instruction(FrozenModel):
    """What the user has added to the task with `tell`."""

    id: str
    """Of the command, so that one which is executed again after a crash counts once."""
    text: str
    name: str | None = None
    """The candidate that it is for, if not for all."""
    question: str | None = None


class EarlierRun(FrozenModel):
    """What a run knows of the landed run that it follows."""

    id: RunId
    task: str
    summary: str | None = None
    engine: str | None = None
    session: Session | None = None


class IssueLink(FrozenModel):
    """The issue that a run comes from."""

    remote: str
    number: int


class Proposal(FrozenModel):
    """A run's pull request."""

    remote: str
    number: int
    head_remote: str
    """The remote that has its branch, which may be a fork."""
    turns_left: int
    """How many more turns its CI, its conflicts and its comments may cause."""
    handled: tuple[str, ...] = ()
    """The keys of the feedback that has had a turn."""
    doubts: tuple[str, ...] = ()
    """Those that it was opened with, or that the user has accepted since."""
    has_ended: bool = False


class Feedback(FrozenModel):
    """What a pull request asks of its run."""

    keys: tuple[str, ...]
    cause: Literal["ci", "user", "conflict"]
    evidence: Prompt | None = None
    """For the agent. A conflict has none."""


class RunConfig(FrozenModel):
    """The settings and commits that a request resolved to when it was admitted."""

    base: Oid
    start: Oid
    """Where agents begin: the request itself if it changes files, else its base."""
    target: str
    remote: str | None = None
    """The remote whose branch is the target, if that is not the local one."""
    settings: Settings
    attached: Attached | None = None
    split_by: str | None = None
    after: RunId | None = None
    """A run that must land first. Once all have, this is None."""
    also_after: tuple[RunId, ...] = ()
    """The other runs that must land first."""
    starts_at_tip: bool = False
    """Whether `base` is yet to be replaced by the target's tip, when the run starts."""
    requested: datetime | None = None
    """The time of the request's commit."""
    item: int | None = None
    issue: IssueLink | None = None
    follows: EarlierRun | None = None
    on_workers: bool = False
    """Whether its jobs and checks go to `worker` processes."""
    check_is_default: bool = False
    configured_check: str | None = None
    """What the settings files said, to tell later whether the user has fixed them."""

    @property
    def target_ref(self) -> str:
        return upstream_ref(self.remote, self.target) if self.remote else BRANCHES + self.target

    @property
    def target_name(self) -> str:
        return f"{self.remote}/{self.target}" if self.remote else self.target

    @property
    def replaced_check(self) -> str | None:
        """The project's check, if the request has put another, or none, in its place."""
        is_same = self.configured_check == self.settings.check
        return None if is_same else self.configured_check

    @property
    def prerequisites(self) -> tuple[RunId, ...]:
        return (self.after, *self.also_after) if self.after else ()


class Run(FrozenModel):
    """A request that has been claimed."""

    format: int = FORMAT
    id: RunId
    title: str
    mode: Mode | None = None
    state: State = "queued"
    reason: str | None = None
    question: str | None = None
    created: datetime = Field(default_factory=now)
    updated: datetime = Field(default_factory=now)
    started: datetime | None = None
    """When work on it first began."""
    request: Oid
    request_ref: str
    requester: str | None = None
    """The request's author, or its signer where signatures are required."""
    owner: Annotated[str, Field(alias="home")]
    """The identity of the repository that claimed the run. No other drives it."""

    cost_usd: float | None = None
    cost_estimated: bool = False
    input_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    unpriced_jobs: int = 0
    """Jobs whose cost is unknown, and so is missing from `cost_usd`."""

    attempt: int = 1
    """Goes up when the user asks to try again, which makes failed steps run afresh."""
    steps: int = 0
    stage: Stage | None = None
    waiting_for: str | None = None
    """What its driver is waiting for, such as a lock and who holds it."""
    wait_phase: WaitPhase | None = None
    cancel_requested: bool = False
    notices: tuple[str, ...] = ()

    @property
    def active(self) -> bool:
        return self.state in ACTIVE

    @property
    def phase(self) -> Phase | None:
        return (self.wait_phase or self.stage) if self.active else None

    @property
    def needs_the_daemon(self) -> bool:
        """Whether it may yet move on with no command from the user."""
        return self.active or self.waits_on_a_forge

    @property
    def waits_on_a_forge(self) -> bool:
        return False

    @property
    def usage(self) -> Usage:
        return Usage.of(self)

    def as_admitted(self) -> "AdmittedRun":
        if isinstance(self, AdmittedRun):
            return self
        raise UsageError(
            f"the request {self.id} was refused", hint=f"`cyberine show {self.id}` says why."
        )

    def as_decided(self) -> "DecidedRun":
        if isinstance(self, DecidedRun):
            return self
        raise UsageError(
            f"run {self.id} has no result: it is {self.state}",
            hint=f"`cyberine show {self.id}` names the next step.",
        )

    def as_landed(self) -> "LandedRun":
        if isinstance(self, LandedRun):
            return self
        raise UsageError(f"run {self.id} has not landed", hint="There is nothing to undo.")

    def admit(self, config: RunConfig) -> "AdmittedRun":
        return self._become(AdmittedRun, config=config, mode=config.settings.mode)

    def retry(self, config: RunConfig) -> "AdmittedRun":
        """Start a new attempt, in which the steps that failed run again."""
        return self.admit(config).reactivate()

    def refuse(self, reason: str) -> Self:
        return self._with(reason=reason)

    def touch(self) -> Self:
        return self._with(updated=now())

    def add_notice(self, text: str) -> Self:
        return self._with(notices=dict.fromkeys((*self.notices, text)).keys())

    def add_step(self, step: StepResult) -> Self:
        """Count a recorded step, and what it cost."""
        run = self._with(steps=self.steps + 1)
        if not (isinstance(step, JobResult) and step.called):
            return run
        unpriced = self.unpriced_jobs + (step.usage.cost_usd is None)
        return run._with(unpriced_jobs=unpriced, **dict(self.usage + step.usage))

    def wait_for(self, cause: str | None, phase: WaitPhase | None = None) -> Self:
        return self._with(waiting_for=cause, wait_phase=phase)

    def request_cancellation(self) -> Self:
        if self.state == "completed":
            fact = f"run {self.id} has already ended as {self.state}"
            raise UsageError(fact, hint="Nothing to do.")
        if self.state == "cancelled":
            return self
        return self._with(cancel_requested=True, state=self.state if self.active else "judging")

    def finish(self, outcome: RunOutcome) -> "Run":
        return self._with(
            state=outcome.state,
            reason=outcome.reason,
            question=outcome.question,
            stage=None,
            cancel_requested=False,
        )

    def to_document(self) -> dict[str, Any]:
        """Return what `run.json` holds. It has the same keys however far the run has come."""
        absent = {
            field.alias or name: None
            if field.is_required()
            else field.get_default(call_default_factory=True)
            for name, field in LandedRun.model_fields.items()
            if name not in type(self).model_fields and not field.exclude
        }
        return self.model_dump(mode="json") | absent | {"phase": self.phase}

    def _with(self, **changes: object) -> Self:
        return self._become(type(self), **changes)

    def _become(self, kind: type[R], **changes: object) -> R:
        return kind.model_validate(_fields_for(kind, dict(self)) | changes)


class AdmittedRun(Run):
    """A valid request, with the work that has been done on it."""

    config: Annotated[RunConfig, Field(alias="brief")]
    work: Oid | None = None
    """The furthest that the work came, whether or not it became the result."""
    merge: MergeState | None = None
    contest: Contest | None = None
    candidates: tuple[Candidate, ...] = ()
    matrix: dict[str, dict[str, Cell]] = Field(default_factory=dict)
    disputes: tuple[Dispute, ...] = ()
    failing_at_start: tuple[str, ...] = ()
    asked: tuple[Literal["judge", "synthesize"], ...] = ()
    """The decisions that the user has asked for, the latest last."""
    merged: Candidate | None = None
    """The work that has no single author."""

    instructions: tuple[Instruction, ...] = ()
    turn: Turn | None = None
    """The turn that is due, or under way."""
    reported: bool = False
    """Whether its latest outcome is on its issue and its pull request."""
    repairs_left: int | None = None
    """None until the first is used."""
    lane_fixes: int = 0
    """How often this attempt has had the merged lanes fixed, which `merge_retries` limits."""

    @property
    def is_in_queue(self) -> bool:
        return self.state == "queued" and not (self.config.after or self.cancel_requested)

    @property
    def is_unreported(self) -> bool:
        return self.config.issue is not None and not (self.active or self.reported)

    @property
    def waits_on_a_forge(self) -> bool:
        return self.is_unreported or bool(self.config.issue and self.question)

    @property
    def may_repair(self) -> bool:
        return self.has_repairs_left and not self.config.settings.manual

    @property
    def has_repairs_left(self) -> bool:
        return self._repairs > 0

    @property
    def _repairs(self) -> int:
        return self.config.settings.repairs if self.repairs_left is None else self.repairs_left

    @property
    def leader(self) -> Candidate | None:
        """The work that speaks for the run, and that an instruction is for by default."""
        told = self.instructions[-1].name if self.instructions else None
        ranked = most_promising(self.candidates)
        first = [one for one in ranked if one.question == self.question and one.question]
        first += [one for one in ranked if one.name == told]
        first += [one for one in ranked if one.name == SYNTHESIS and one.commit]
        return next(iter([*first, *ranked]), self.merged)

    def work_named(self, name: str) -> Candidate:
        return self.merged if name == MERGED and self.merged else self.candidate(name)

    def start_of(self, work: Candidate) -> Oid:
        if self.contest and work.name != MERGED:
            return self.contest.start
        return work.base or self.config.start

    def candidate(self, name: str) -> Candidate:
        """Find a candidate by its name as the user typed it."""
        by_name = {candidate.name.lower(): candidate for candidate in self.candidates}
        if found := by_name.get(str(EngineSpec.parse(name)).lower()):
            return found
        names = [candidate.name for candidate in self.candidates]
        hint = (
            suggest(name, names, kind="candidates") if names else f"See `cyberine show {self.id}`."
        )
        raise UsageError(f"run {self.id} has no candidate '{name}'", hint=hint)

    def enter(self, stage: Stage) -> Self:
        state = _STATE_OF.get(stage, "judging")
        return self._with(state=state, stage=stage, started=self.started or now())

    def mark_reported(self) -> Self:
        return self._with(reported=True)

    def reconfigure(self, config: RunConfig) -> Self:
        return self._with(config=config)

    def set_budget(self, usd: float) -> Self:
        limits = self.config.settings.limits.model_copy(update={"budget_usd": usd})
        settings = self.config.settings.model_copy(update={"limits": limits})
        return self.reconfigure(self.config.model_copy(update={"settings": settings}))

    def reactivate(self) -> Self:
        return self._with(state="queued", reason=None, question=None, merge=None)

    def retry(self, config: RunConfig) -> Self:
        run = self.reactivate()._with(
            config=config,
            attempt=self.attempt + 1,
            repairs_left=None,
            lane_fixes=0,
            failing_at_start=(),
        )
        is_chosen = self.asked or isinstance(self, DecidedRun)
        has_turns = self.turn or any(one.amended for one in self.candidates)
        if config.settings.mode == "swarm" and not (is_chosen or (self.contest and has_turns)):
            return run._with(mode="swarm", contest=None, candidates=(), matrix={}, disputes=())
        return run

    def grant_repair(self) -> Self:
        """Allow one repair even if the settings allow none, as the user has asked for a turn."""
        return self._with(repairs_left=max(1, self._repairs))

    def instruct(self, instruction: Instruction) -> Self:
        return self._with(instructions=(*self.instructions, instruction), asked=())

    def begin_turn(self, turn: Turn) -> Self:
        run = self.enter(turn.stage)._with(turn=turn, merged=turn.rebased or self.merged)
        if turn.cause == "lanes":
            return run._with(lane_fixes=self.lane_fixes + 1)
        return run._with(repairs_left=self._repairs - (turn.stage == "repairing"))

    def end_turn(self, work: Candidate, *, changed: bool, revises: bool) -> Self:
        """Record the work after a turn. A repair that has changed nothing is the last."""
        goes_on = changed or (self.turn and self.turn.cause in ("lanes", "user"))
        return self.set_candidate(work)._with(
            turn=None, repairs_left=self._repairs if goes_on else 0
        )

    def start_contest(self, contest: Contest) -> Self:
        return self.enter("working")._with(contest=contest)

    def escalate(self) -> Self:
        return self._with(mode="compete", merge=None)

    def set_candidate(self, candidate: Candidate) -> Self:
        """Add or replace a candidate. They are kept in fleet order."""
        if candidate.name == MERGED:
            is_decided = isinstance(self, DecidedRun)
            return self._with(merged=candidate, work=self.work if is_decided else candidate.commit)
        table = {one.name: one for one in (*self.candidates, candidate)}
        names = (*(self.contest.competitors() if self.contest else ()), SYNTHESIS)
        return self._with(candidates=[table[name] for name in names if name in table])

    def set_matrix(self, matrix: dict[str, dict[str, Cell]]) -> Self:
        return self._with(matrix=matrix if any(matrix.values()) else {})

    def set_disputes(self, disputes: Sequence[Dispute]) -> Self:
        return self._with(disputes=disputes)

    def set_failing_at_start(self, tests: Sequence[str]) -> Self:
        return self._with(failing_at_start=tests)

    def set_work(self, commit: Oid) -> Self:
        return self._with(work=commit)

    def set_conflict(self, *, has_one: bool) -> Self:
        return self._with(merge="conflict" if has_one else None)

    def ask(self, decider: Literal["judge", "synthesize"]) -> Self:
        run = self.reactivate().enter("judging")
        run = run._with(asked=(*self.asked, decider), turn=None, repairs_left=None)
        if decider == "judge":
            return run
        return run._with(candidates=[one for one in self.candidates if one.name != SYNTHESIS])

    def decide(self, selection: Selection) -> "DecidedRun":
        return self.enter("landing")._become(
            DecidedRun,
            **vars(selection),
            reason=None,
            question=None,
            turn=None,
            work=selection.result,
            review_due=selection.decided_by != "person",
        )

    def finish(self, outcome: RunOutcome) -> Run:
        return super().finish(outcome)._with(merge=outcome.merge, reported=False)


class DecidedRun(AdmittedRun):
    """A run that has a result, which is yet to land."""

    result: Oid
    winner: str | None = None
    decided_by: Decider
    explanation: str
    """How the result came to be chosen."""
    analysis: Analysis | None = None
    review: Review | None = None
    review_due: bool = False
    not_reviewed: str | None = None
    """Why there is no review."""
    author: str | None = None
    """The name of the work that the result is, once a turn has replaced it."""
    revision: str | None = None
    """The name of the work that has had a turn, and is yet to replace the result."""
    unrevised: Candidate | None = None
    """That work as it was before, to go back to."""
    doubts: tuple[HoldReason, ...] = ()
    new_tests: NewTests | None = None
    """Whether the winner's tests show anything."""

    held: bool = False
    """A landing was due, and did not happen."""
    waits_for_checkout: bool = False
    """Only the state of a checkout held it, so the daemon tries again."""
    lands_alone: bool = False
    """It broke a batch of landings, and joins no other."""
    land_requested: bool = False
    accepted: tuple[str, ...] | None = None
    """If agents may change the result after the user asked to land it, the doubts they knew of."""
    forced: bool = False
    take: Take = "none"
    """Which of the files that were left out the user has asked to land too."""
    message: str | None = None
    """The user's own message for the work's commit."""
    committed: Oid | None = None
    """The result, once it has passed the commit hooks and is signed where the user signs."""
    landing: Oid | None = None
    """The commit for the target, recorded before that moves so that none is ever made twice."""
    earlier_landings: tuple[Oid, ...] = ()
    """Those that it replaced. A remote may take a push after its pusher has died."""
    dropped: Oid | None = Field(default=None, exclude=True)
    """A landing that is no longer on the target. It is found anew by each reader, never stored."""
    pull_request: str | None = None
    proposed: Oid | None = None
    """The result as it last went into the pull request's branch."""
    proposal: Proposal | None = None
    feedback: Feedback | None = None
    """What is yet to become a turn."""

    @property
    def open_proposal(self) -> Proposal | None:
        is_followed = self.state not in ("completed", "cancelled")
        return self.proposal if self.proposal and is_followed else None

    @property
    def is_unreported(self) -> bool:
        return super().is_unreported or bool(self.proposal and not (self.active or self.reported))

    @property
    def phase(self) -> Phase | None:
        is_proposed = self.pull_request and self.state == "ready" and not self.held
        return "waiting on a pull request" if is_proposed else super().phase

    @property
    def needs_the_daemon(self) -> bool:
        return super().needs_the_daemon or self.waits_for_checkout

    @property
    def waits_on_a_forge(self) -> bool:
        return super().waits_on_a_forge or self.open_proposal is not None

    @property
    def leader(self) -> Candidate | None:
        return self.work_named(self.revision) if self.revision else self.result_work

    @property
    def result_work(self) -> Candidate:
        """The work that the result comes from. A later turn may have changed it since."""
        name = self.author or self.winner
        return self.work_named(name) if name else super().leader or self.work_named(MERGED)

    def work_named(self, name: str) -> Candidate:
        if name == MERGED and not self.merged:  # a swarm of the first release stored none
            doubts = tuple(doubt for doubt in self.doubts if doubt.is_about_the_job)
            return Candidate(name=MERGED, engine=MERGED, commit=self.work, doubts=doubts, turns=0)
        return super().work_named(name)

    def decide(self, selection: Selection) -> "DecidedRun":
        raise AlreadyDecidedError(self)

    def reopen(self) -> AdmittedRun:
        """Take the decision back, so that the user chooses again."""
        return self._become(AdmittedRun, work=None)

    def instruct(self, instruction: Instruction) -> Self:
        run = super().instruct(instruction)
        return run._with(land_requested=False, accepted=None, forced=False)

    def grant_repair(self) -> Self:
        known = tuple(doubt.detail for doubt in self.doubts)
        run = super().grant_repair()._with(accepted=known if self.land_requested else None)
        return run._with_proposal(doubts=known)

    def begin_turn(self, turn: Turn) -> Self:
        before = self.unrevised if self.revision == turn.name else self.work_named(turn.name)
        return super().begin_turn(turn)._with(unrevised=before)

    def end_turn(self, work: Candidate, *, changed: bool, revises: bool) -> Self:
        run = super().end_turn(work, changed=changed, revises=revises)
        return run._with(revision=work.name if revises else self.revision)

    def revise(
        self, work: Candidate, doubts: tuple[HoldReason, ...], why: str = "it had a further turn"
    ) -> Self:
        """Replace the result with the work as a turn has left it, or with a rival's."""
        result, is_merged = work.commit or self.start_of(work), work.name == MERGED
        known = tuple(doubt.detail for doubt in self.doubts if doubt.is_about_the_job)
        moved = {"base": work.base, "start": work.base} if work.base else {}
        run = self.enter("landing")._with(
            config=self.config.model_copy(update=moved),
            result=result,
            work=result,
            doubts=doubts,
            author=work.name,
            revision=None,
            unrevised=None,
            review=None,
            review_due=True,
            committed=None,
            landing=None,
            earlier_landings=(),
            proposed=self.proposed or (self.result if self.pull_request else None),
            accepted=known if self.land_requested else None,
        )
        if is_merged or work.name == self.winner:
            return run._with(new_tests=self.new_tests if is_merged else None)
        return run._with(winner=work.commit and work.name, explanation=why, new_tests=None)

    def take_edits(self, work: Candidate) -> Self:
        """Put up work that the user has edited. No agent repairs it, and it waits for `land`."""
        run = self._without_revision()
        return run.set_candidate(work)._with(
            revision=work.name,
            unrevised=run.work_named(work.name),
            turn=None,
            repairs_left=0,
            land_requested=False,
            accepted=None,
            forced=False,
        )

    def drop_revision(self, doubt: HoldReason | None) -> Self:
        doubts = (*self.doubts, doubt) if doubt and doubt not in self.doubts else self.doubts
        return self._without_revision().enter("landing")._with(doubts=doubts)

    def _without_revision(self) -> Self:
        """Put the work back as the result has it. The turns that it took still count."""
        run = self._with(revision=None, unrevised=None)
        if not (self.revision and self.unrevised):
            return run
        spent = {"turns", "seconds", "tokens", "cost_usd", "cost_estimated", "amended"}
        update = self.work_named(self.revision).model_dump(include=spent)
        return run.set_candidate(self.unrevised.model_copy(update=update))

    def add_review(self, review: Review) -> Self:
        run = self.enter("landing")
        return run._with(review=review, review_due=False, doubts=review.applied_to(self.doubts))

    def skip_review(self, why: str) -> Self:
        return self._with(review_due=False, not_reviewed=why)

    def reactivate(self) -> Self:
        run = super().reactivate().enter("landing")
        return run._with(held=False, waits_for_checkout=False, dropped=None)

    def retry(self, config: RunConfig) -> Self:
        # The hooks, the signing key or the files to take may be what the user has changed.
        run = super().retry(config)._with(result=self.work or self.result, committed=None)
        run = run._with_proposal(turns_left=max(1, config.settings.repairs), has_ended=False)
        return run._with(review_due=True) if self.review and self.review.error else run

    def request_landing(self, *, force: bool, take: Take | None, message: str | None) -> Self:
        return self._without_revision()._with(
            land_requested=True,
            accepted=None,
            turn=None,
            review_due=False,
            forced=force or self.forced,
            take=take or (self.take if self.land_requested else "ignored"),
            message=message or self.message,
        )

    def request_proposal(self, remote: str) -> Self:
        settings = self.config.settings.model_copy(update={"pull_request": True})
        config = self.config.model_copy(update={"settings": settings, "remote": remote})
        return self._without_revision()._with(config=config, land_requested=False, turn=None)

    def set_new_tests(self, new_tests: NewTests | None) -> Self:
        return self._with(new_tests=new_tests)

    def replace_result(self, result: Oid, *, is_committed: bool) -> Self:
        return self._with(result=result, committed=result if is_committed else None)

    def forget_message(self) -> Self:
        return self._with(message=None)

    def leave_batch(self) -> Self:
        return self._with(lands_alone=True)

    def begin_landing(self, commit: Oid) -> Self:
        replaced = [self.landing] if self.landing and self.config.remote else []
        return self._with(landing=commit, earlier_landings=(*self.earlier_landings, *replaced))

    def mark_proposed(self) -> Self:
        return self._with(proposed=self.result)

    def propose(self, url: str, proposal: Proposal) -> Self:
        return self._with(pull_request=url, proposal=proposal)._aimed_at_forge()

    def end_proposal(self) -> Self:
        return self._aimed_at_forge()._with_proposal(has_ended=True)

    def _aimed_at_forge(self) -> Self:
        """Make the pull request's base the target again, which `land` may have changed."""
        assert self.proposal
        return self._with(config=self.config.model_copy(update={"remote": self.proposal.remote}))

    def take_feedback(self, feedback: Feedback, told: Sequence[Instruction] = ()) -> Self:
        """Start a new attempt for it. An answer to a question is not counted as a further turn."""
        assert self.proposal
        run = self._aimed_at_forge()
        run = run.retry(run.config)._with_proposal(
            turns_left=self.proposal.turns_left - (self.question is None),
            handled=(*self.proposal.handled, *feedback.keys),
        )
        instructions = (*self.instructions, *told)
        return run._with(
            feedback=feedback, instructions=instructions, land_requested=False, forced=False
        )

    def rebased(self, commit: Oid, base: Oid) -> Candidate:
        """Describe the result's work as a commit on another base."""
        return Candidate(
            name=MERGED,
            engine=MERGED,
            commit=commit,
            base=base,
            summary=self.leader.summary if self.leader else "",
            turns=self.merged.turns if self.merged else 0,
            doubts=tuple(doubt for doubt in self.doubts if doubt.is_about_the_job),
        )

    def adopt(self, work: Candidate) -> Self:
        """Make the pull request's branch, as others have left it, the result."""
        run = self.set_candidate(work).revise(work, work.doubts)
        return run._with(review=self.review, review_due=False).mark_proposed()

    def answer_feedback(self, answer: Turn | Candidate | None) -> Self:
        """Begin a turn, or put up work that is to replace the result once it passes."""
        run = self._with(feedback=None)
        if isinstance(answer, Candidate):
            return run.set_candidate(answer)._with(revision=MERGED, unrevised=self.merged)
        return run.begin_turn(answer) if answer else run

    def _with_proposal(self, **changes: object) -> Self:
        return self._with(proposal=self.proposal and self.proposal.model_copy(update=changes))

    def finish(self, outcome: RunOutcome) -> Run:
        run = super().finish(outcome)
        if outcome.landed:
            return run._become(LandedRun, landed=outcome.landed)
        return run._with(held=outcome.held, waits_for_checkout=outcome.waits_for_checkout)


class LandedRun(DecidedRun):
    """A run whose result is on its target."""

    landed: Oid
    reverting: Oid | None = None
    """The commit of an `undo`, recorded before the target moves."""
    undone: Oid | None = None

    def begin_undo(self, commit: Oid) -> Self:
        return self._with(reverting=commit)

    def finish_undo(self, commit: Oid, *, forced: bool, remark: str) -> Self:
        reason = f"landed as {self.landed[:12]}, then undone by {commit[:12]}"
        reason += ", with the check and the hooks skipped" if forced else ""
        return self._with(undone=commit, reason=reason + remark)

    def drop(self, gone: set[Oid]) -> DecidedRun:
        """Account for the commits that a reset or a rebase has taken off the target."""
        if self.undone and self.undone not in gone:
            return self
        landed, target = f"landed as {self.landed[:12]}", self.config.target_name
        if self.landed in gone:
            return self._become(
                DecidedRun,
                state="ready",
                reason=f"dropped: it {landed}, which is no longer part of {target}. "
                f"`cyberine land {self.id}` lands it again.",
                merge=None,
                landing=None,
                earlier_landings=(),
                proposal=None,
                dropped=self.landed,
                held=True,
                forced=False,
            )
        if self.undone:
            reason = f"{landed}; its revert {self.undone[:12]} is no longer part of {target}"
            return self._with(undone=None, reverting=None, reason=reason)
        return self


_KIND_BY_KEY: dict[str, type[Run]] = {
    "landed": LandedRun,
    "result": DecidedRun,
    "brief": AdmittedRun,
}


class AlreadyDecidedError(CyberineError):
    def __init__(self, run: DecidedRun) -> None:
        super().__init__(
            f"run {run.id} is already decided" + (f", for {run.winner}" if run.winner else ""),
            hint=f"See `cyberine show {run.id}`."
            if run.state != "ready" or run.proposal
            else f"To prefer another, give it a turn with `cyberine tell {run.id} NAME TEXT`.",
        )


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
        kind = next((kind for key, kind in _KIND_BY_KEY.items() if document.get(key)), Run)
        return kind.model_validate(_fields_for(kind, document))
    except (ValueError, LookupError, TypeError):
        raise damaged(run_id) from None


def damaged(run_id: str) -> UnreadableRunError:
    return UnreadableRunError(
        f"the record of run {run_id} is damaged",
        hint="`cyberine doctor` says how to repair it.",
    )


def _fields_for(kind: type[Run], fields: dict[str, Any]) -> dict[str, Any]:
    """Leave out the fields of a run that has come further. Those of a later release stay."""
    later = LandedRun.model_fields.keys() - kind.model_fields.keys() | {"phase"}
    later |= {"brief"} if kind is Run else set()
    return {name: value for name, value in fields.items() if name not in later}
