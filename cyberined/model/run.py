"""A run, and every change to it. `states.py` lists its states, and `policy.py` has the rules."""

import math
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Literal, Self

from pydantic import Field

from cyberined.errors import CyberineError, UsageError, suggest
from cyberined.model.agent_answers import read_notes
from cyberined.model.base import FrozenModel, evolve, now, omitted_default
from cyberined.model.doubts import UNREVIEWED, Doubt, Review, Take, about_the_job
from cyberined.model.engine import EngineSpec, Usage
from cyberined.model.items import BacklogState, ItemState, Prerequisite
from cyberined.model.names import Oid, RunId, WaitPhase
from cyberined.model.pause import Pause
from cyberined.model.result import (
    Delivery,
    Feedback,
    LandRequest,
    Proposal,
    Reply,
    Result,
    Revision,
)
from cyberined.model.run_config import RunConfig
from cyberined.model.selection import (
    MERGED,
    SYNTHESIS,
    Candidate,
    Conflict,
    Contest,
    Selection,
    most_promising,
)
from cyberined.model.settings import Mode
from cyberined.model.states import (
    ON_THE_BRANCH,
    Active,
    Cancelled,
    Dropped,
    Failed,
    Held,
    Landed,
    MergeState,
    NoChanges,
    Phase,
    Proposed,
    Question,
    Stage,
    State,
    Status,
    Stop,
    Undone,
    Waiting,
)
from cyberined.model.steps import CheckResult, JobResult, PlanResult, Prompt, StepResult
from cyberined.model.work import Allowance, Instruction, Turn, Work
from cyberined.text import abbreviate_list, one_line

_CALLS_FOR_EACH_PART = 4
"""A job and its review, and a second try at each."""
_FAILED_FOLLOWS_ISSUE = timedelta(days=7)
"""A run that has failed may never be dealt with, and must not keep a daemon alive for ever."""
_TRIES_KEPT = 20


class AlreadyDecidedError(CyberineError):
    pass


class Run(FrozenModel):
    """A request that has been claimed."""

    id: RunId
    title: str
    request: Oid
    request_ref: str
    requester: str | None = None
    """The request's author, or its signer where signatures are required."""
    owner: str
    """The identity of the repository that claimed the run. No other drives it."""
    created: datetime = Field(default_factory=now)
    updated: datetime = Field(default_factory=now)
    started: datetime | None = None
    """When work on it first began."""
    stopped: datetime | None = None
    """When it last stopped. Posting that on a forge makes `updated` later."""

    admitted: RunConfig | None = None
    refusal: str | None = None
    """Why the request was not admitted."""
    mode: Mode | None = None
    """The mode of its settings, or `compete` once a swarm has escalated."""
    instructions: tuple[Instruction, ...] = ()

    status: Status = Active()
    waiting_for: str | None = None
    """What its driver is waiting for, such as a lock and who holds it."""
    wait_phase: WaitPhase | None = None
    pause: Pause | None = omitted_default(None)
    """The pause that it is waiting for, while nothing else of the run is at work."""
    reported: bool = False
    """Whether its latest stop is posted on its issue and its pull request."""
    forge_error: str | None = omitted_default(None)
    """Why the latest look at those has failed."""
    notices: tuple[str, ...] = ()

    work: Work = Work()
    result: Result | None = None
    delivery: Delivery = Delivery()
    item: ItemState | None = omitted_default(None)
    """Its part in a backlog, if it is an item of one."""
    backlog: BacklogState | None = omitted_default(None)
    """Set if the run is a backlog, which has items in place of work of its own."""

    attempt: int = 1
    """Goes up when the user asks to try again, which makes failed steps run afresh."""
    allowance: Allowance = Allowance()
    steps: int = 0
    usage: Usage = Usage()
    unpriced_jobs: int = 0
    """Jobs whose cost is unknown, and so is missing from `usage`."""

    # The optional parts, for code that runs only once they exist

    @property
    def config(self) -> RunConfig:
        if self.admitted is None:
            hint = f"`cyberine show {self.id}` says why."
            raise UsageError(f"the request {self.id} was refused", hint=hint)
        return self.admitted

    @property
    def decided(self) -> Result:
        if self.result is None:
            hint = f"`cyberine show {self.id}` names the next step."
            raise UsageError(f"run {self.id} has no result: it is {self.state}", hint=hint)
        return self.result

    @property
    def proposal(self) -> Proposal:
        assert self.delivery.proposal
        return self.delivery.proposal

    # What follows from the status

    @property
    def state(self) -> State:
        return self.status.state

    @property
    def active(self) -> bool:
        return isinstance(self.status, Active)

    @property
    def cancel_requested(self) -> bool:
        return isinstance(self.status, Active) and self.status.cancel_requested

    @property
    def moves_target(self) -> bool:
        return isinstance(self.status, Active) and self.status.moves_target

    @property
    def can_be_steered(self) -> bool:
        """Whether it is active, and an instruction can still reach what it lands."""
        return bool(self.active and self.admitted) and not (
            self.cancel_requested or self.moves_target
        )

    @property
    def phase(self) -> Phase | None:
        if isinstance(self.status, Active):
            return self.wait_phase or self.status.stage
        return "waiting on a pull request" if isinstance(self.status, Proposed) else None

    @property
    def question(self) -> str | None:
        return self.status.text if isinstance(self.status, Question) else None

    @property
    def held(self) -> bool:
        return isinstance(self.status, Held | Dropped)

    @property
    def landed(self) -> Oid | None:
        return self.status.commit if isinstance(self.status, Landed | Undone) else None

    @property
    def undone(self) -> Oid | None:
        return self.status.revert if isinstance(self.status, Undone) else None

    @property
    def dropped(self) -> Oid | None:
        return self.status.commit if isinstance(self.status, Dropped) else None

    @property
    def merge(self) -> MergeState | None:
        match self.status:
            case Landed() | Undone():
                return "merged"
            case NoChanges():
                return "no-changes"
            case Held(cause="conflict") | Failed(cause="swarm-conflict"):
                return "conflict"
            case Active() if self.is_mediating:
                return "conflict"
        return None

    @property
    def is_in_queue(self) -> bool:
        takes_a_place = self.admitted is not None and not (self.admitted.after or self.backlog)
        return self.status == Active() and takes_a_place and not self.is_blocked

    @property
    def is_blocked(self) -> bool:
        """Whether it cannot start, as an open issue blocks its own."""
        return bool(self.admitted and self.admitted.issue and self.admitted.issue.is_blocked)

    @property
    def follows_issue(self) -> bool:
        """Whether it has an issue whose closing would cancel it."""
        link = self.admitted and self.admitted.issue
        if not link or link.closing == "done" or self.state in ("completed", "cancelled"):
            return False
        return self.state != "failed" or now() - self.updated < _FAILED_FOLLOWS_ISSUE

    @property
    def is_completed(self) -> bool:
        """Whether it has landed and is not undone, or had nothing to change."""
        return isinstance(self.status, Landed | NoChanges)

    @property
    def is_waiting(self) -> bool:
        return isinstance(self.status, Waiting)

    @property
    def waits_for_checkout(self) -> bool:
        return isinstance(self.status, Held) and self.status.waits_for_checkout

    @property
    def open_proposal(self) -> Proposal | None:
        return None if self.state in ("completed", "cancelled") else self.delivery.proposal

    @property
    def rests_in_pull_request(self) -> bool:
        """Whether all its work is pushed, and only the forge can tell what is next."""
        status = self.status
        return isinstance(status, Proposed) or (
            isinstance(status, Held) and status.cause in ON_THE_BRANCH
        )

    @property
    def is_unreported(self) -> bool:
        has_a_thread = self.delivery.proposal or (self.admitted and self.admitted.issue)
        return bool(has_a_thread) and not (self.active or self.reported)

    @property
    def waits_on_a_forge(self) -> bool:
        waits_on_its_issue = self.follows_issue and not self.active
        return bool(self.is_unreported or waits_on_its_issue or self.open_proposal)

    @property
    def needs_the_daemon(self) -> bool:
        """Whether it may yet move on with no command from the user."""
        return self.active or self.waits_on_a_forge or self.waits_for_checkout

    @property
    def total_budget_left(self) -> float:
        """What a backlog's items may still spend together."""
        total = self.admitted and self.admitted.settings.limits.total_budget_usd
        spent = (self.usage.cost_usd or 0) + (self.backlog.spent_usd if self.backlog else 0)
        return (total or math.inf) - spent

    @property
    def is_stacked(self) -> bool:
        """Whether its base has other runs' work, which may land as other commits."""
        return bool((self.item and self.item.stands_on) or self.delivery.stacked_on)

    @property
    def lands_after(self) -> tuple[RunId, ...]:
        """The items whose work must be on the target before its own."""
        return self.item.lands_after if self.item else ()

    @property
    def stacked_on(self) -> tuple[RunId, ...]:
        """The runs whose pull requests go before its own, the lowest first."""
        chosen = self.delivery.stacked_on
        return self.lands_after if chosen is None else chosen

    @property
    def stack_depth(self) -> int:
        """How many runs it was stacked on, as long as its pull request is not into the target."""
        base = self.open_proposal and self.open_proposal.base
        return len(self.stacked_on) if base and base.branch != self.config.target else 0

    # What follows from the instructions

    @property
    def task_version(self) -> tuple[Oid, int]:
        """What changes with its task: by `tell`, or by a backlog's new file."""
        return self.request, len(self.instructions)

    @property
    def last_addressee(self) -> str | None:
        return next((one.name for one in reversed(self.instructions) if one.name), None)

    def lacked_by(self, piece: Candidate) -> list[Instruction]:
        """List the instructions that are for a piece of work, and that it was done without."""
        due = (one for one in self.instructions if one.is_due and one.id not in piece.told)
        return [one for one in due if one.name in (None, piece.name)]

    @property
    def uninstructed(self) -> Candidate | None:
        """The work that is due a turn for an instruction: the one named in it, or the result's."""
        for one in (one for one in self.instructions if one.is_due):
            piece = self.work.find(one.name) if one.name else self.result and self.leader
            if piece and one.id not in piece.told:
                return piece
        return None

    @property
    def missed_instructions(self) -> tuple[Instruction, ...]:
        """The instructions whose turn has not yet made a version of the result."""
        if not (result := self.result):
            return ()
        revision = result.revision

        def is_missed(one: Instruction) -> bool:
            name = one.name or result.author
            piece = (
                revision.previous if revision and revision.name == name else self.work.find(name)
            )
            return bool(one.is_due and piece and one.id not in piece.told)

        return tuple(filter(is_missed, self.instructions))

    @property
    def followed_instructions(self) -> tuple[Instruction, ...]:
        """The instructions that the result was made with. Without a result, all of them."""
        if not (result := self.result):
            return self.instructions
        missed = {one for doubt in (*result.doubts, *self.omissions) for one in doubt.instructions}
        names = (None, MERGED, result.author, result.choice.winner)
        return tuple(one for one in self.instructions if one.name in names and one.id not in missed)

    # What follows from the work

    @property
    def proposes(self) -> bool:
        """Whether the result goes into a pull request, and not straight onto the target."""
        return self.config.settings.pull_request and self.delivery.request is None

    @property
    def max_calls(self) -> int:
        """How many agent calls the run may make before the user has to act on it again."""
        settings, chunks = self.config.settings, self.work.planned_chunks
        competitors = len(settings.fleet or settings.swarm.fleet)
        fixes = settings.swarm.merge_retries if chunks else 0
        # The last two parts are for planning or judging, and for conflicts.
        parts = competitors + chunks + settings.repairs + fixes + 2
        return settings.limits.calls or _CALLS_FOR_EACH_PART * parts

    @property
    def has_repair(self) -> bool:
        return self.allowance.has_repair(self.config.settings)

    @property
    def may_repair(self) -> bool:
        return self.has_repair and not self.config.settings.manual

    @property
    def latest_work(self) -> Oid | None:
        """The furthest that the work came, whether or not it became the result."""
        return self.result.version if self.result else self.work.furthest

    @property
    def doubts(self) -> tuple[Doubt, ...]:
        """The doubts that the user is shown: of the result, and of how the run has stopped."""
        of_result = self.result.doubts if self.result else ()
        on_merge = self.status.doubts if isinstance(self.status, Held) else ()
        return tuple(
            dict.fromkeys((*of_result, *on_merge, *(() if self.active else self.omissions)))
        )

    @property
    def omissions(self) -> tuple[Doubt, ...]:
        """What is still due for the result, as doubts: turns for instructions, and its review."""
        doubts = tuple(
            Doubt(
                kind="unfinished",
                detail=f'it was made without the instruction "{one_line(one.text)}"',
                instructions=(one.id,),
            )
            for one in self.missed_instructions
        )
        return (*doubts, UNREVIEWED) if self.result and self.is_review_due else doubts

    @property
    def why_not_reviewed(self) -> str | None:
        """Why the result gets no review, unless that is because a person has picked it."""
        result = self.decided
        if result.review or result.is_picked:
            return None
        why = self.config.settings.why_not_reviewed(is_empty=result.version == self.config.start)
        if self.result_work.gave_up and any(doubt.kind == "blocked" for doubt in result.doubts):
            return why or "its agent says that it is not done"
        return why or ("the user took it without a review" if result.is_consented else None)

    @property
    def is_review_due(self) -> bool:
        return not (self.decided.review or self.decided.is_picked or self.why_not_reviewed)

    @property
    def notes(self) -> tuple[str, ...]:
        """What its agents say that the user must know."""
        result = self.result
        of_review = read_notes(result.review.text) if result and result.review else []
        of_authors = self.work.notes_for(result.choice.winner if result else None)
        return (*of_authors, *(f"the reviewer: {note}" for note in of_review))

    @property
    def ran_out_of_time(self) -> bool:
        """Whether the result is what its author had written when it was stopped."""
        author = self.result and self.work.find(self.result.choice.winner or MERGED)
        return bool(author and author.stopped == "timeout")

    @property
    def is_mediating(self) -> bool:
        return self.work.turn is not None and self.work.turn.cause == "conflict"

    @property
    def result_work(self) -> Candidate:
        """The work that the result comes from. A later turn may have changed it since."""
        return self.work.named(self.decided.author)

    @property
    def leader(self) -> Candidate | None:
        """The work that speaks for the run, and that an instruction is for by default."""
        if self.result:
            revision = self.result.revision
            return self.work.named(revision.name) if revision else self.result_work
        ranked = most_promising(self.work.candidates)
        first = [one for one in ranked if one.question and one.question == self.question]
        first += [one for one in ranked if one.name == self.last_addressee]
        first += [one for one in ranked if one.name == SYNTHESIS and one.commit]
        return next(iter([*first, *ranked]), self.work.merged)

    @property
    def conflict_being_resolved(self) -> Conflict | None:
        """The conflict whose resolution is yet to replace the result."""
        if not (self.result and (revision := self.result.revision)):
            return None
        conflict = self.work.named(revision.name).conflict
        return None if revision.previous and revision.previous.conflict == conflict else conflict

    @property
    def may_catch_up(self) -> bool:
        """Whether its work may be put on a newer commit, as none of it is fit to land yet."""
        delivery, result, turn = self.delivery, self.result, self.work.turn
        if self.work.began_at or delivery.proposed or delivery.landings or (turn and turn.rebased):
            return False
        if result:
            is_unfit = self.result_work.gave_up or result.version == self.config.start
            return is_unfit and not result.revision
        # The worktrees of a manual run are the user's to edit.
        return not (self.backlog or (self.config.settings.manual and self.work.contest))

    def start_of(self, piece: Candidate) -> Oid:
        contest = self.work.contest if piece.name != MERGED else None
        return piece.base or (contest.start if contest else self.config.start)

    def candidate(self, name: str) -> Candidate:
        """Find a candidate by its name as the user typed it."""
        return self.work.named(self.candidate_name(name))

    def candidate_name(self, name: str, unfinished: Sequence[str] = ()) -> str:
        """Resolve a name as the user typed it. It may also be of an `unfinished` competitor."""
        names = [*(candidate.name for candidate in self.work.candidates), *unfinished]
        if found := {one.lower(): one for one in names}.get(str(EngineSpec.parse(name)).lower()):
            return found
        hint = (
            suggest(name, names, kind="candidates") if names else f"See `cyberine show {self.id}`."
        )
        raise UsageError(f"run {self.id} has no candidate '{name}'", hint=hint)

    def rebased(self, commit: Oid, base: Oid) -> Candidate:
        """Describe the result's work as a commit on another base."""
        earlier = self.work.merged.told if self.work.merged else ()
        return Candidate(
            name=MERGED,
            engine=MERGED,
            told=tuple(dict.fromkeys((*earlier, *self.result_work.told))),
            commit=commit,
            base=base,
            summary=self.result_work.summary,
            turns=self.work.merged.turns if self.work.merged else 0,
            doubts=about_the_job(self.decided.doubts),
        )

    def mediation(self, conflict: Conflict, base: Oid) -> Turn:
        """Make the turn in which a mediator resolves the conflict, as a commit on the base."""
        piece = evolve(self.rebased(conflict.merge, base), conflict=conflict)
        return Turn(name=MERGED, cause="conflict", evidence=Prompt(text=""), rebased=piece)

    # Keeping the record

    def admit(self, config: RunConfig) -> Self:
        run = evolve(self, admitted=config, refusal=None, mode=self.mode or config.settings.mode)
        return evolve(run, backlog=self.backlog or BacklogState()) if config.is_backlog else run

    def touch(self) -> Self:
        return evolve(self, updated=now())

    def add_notice(self, text: str) -> Self:
        return evolve(self, notices=tuple(dict.fromkeys((*self.notices, text))))

    def count_call(self) -> Self:
        return evolve(self, allowance=evolve(self.allowance, calls=self.allowance.calls + 1))

    def add_step(self, step: StepResult) -> Self:
        """Count a recorded step, and what it cost. A call that reached no model is given back."""
        run = evolve(self, steps=self.steps + 1)
        if isinstance(step, PlanResult):
            return evolve(run, work=evolve(self.work, planned_chunks=len(step.plan.chunks)))
        if isinstance(step, JobResult | CheckResult):
            run = evolve(run, work=self.work.with_artifacts_of(step))
            if step.artifacts and (left_out := abbreviate_list(step.artifacts.left_out)):
                run = run.add_notice(f"artifacts of {step.name} were not kept: {left_out}")
        if not isinstance(step, JobResult):
            return run
        run = evolve(run, work=run.work.with_notes_of(step))
        if step.was_unavailable or not step.called:
            calls = max(0, self.allowance.calls - 1)
            run = evolve(run, allowance=evolve(self.allowance, calls=calls))
        if not step.called:
            return run
        unpriced = self.unpriced_jobs + (step.usage.cost_usd is None)
        return evolve(run, unpriced_jobs=unpriced, usage=self.usage + step.usage)

    def with_result(self, result: Result) -> Self:
        return evolve(self, result=result)

    # Stopping and going on

    def enter(self, stage: Stage) -> Self:
        status = Active(stage=stage, cancel_requested=self.cancel_requested)
        return evolve(self, status=status, started=self.started or now())

    def stop(self, reason: Stop) -> Self:
        return evolve(self, status=reason, reported=False, forge_error=None)

    def request_cancellation(self) -> Self:
        stage = self.status.stage if isinstance(self.status, Active) else "judging"
        return evolve(self.turned_down(), status=Active(stage=stage, cancel_requested=True))

    def turned_down(self) -> Self:
        """Record that the user has cancelled this run itself, so that no backlog takes it up."""
        return self.with_item(lambda item: evolve(item, cancelled_as=None))

    def retry(self, config: RunConfig) -> Self:
        """Start a new attempt with a new allowance, in which the steps that failed run again."""
        catches_up = bool(self.admitted and self.may_catch_up)
        work, result = evolve(self.work, failing_at_start=(), catches_up=catches_up), self.result
        work = evolve(work, open_chunks=tuple(one for one in work.open_chunks if one.question))
        run = evolve(self.admit(config), attempt=self.attempt + 1, allowance=Allowance())
        run = run.with_item(lambda item: evolve(item, cancelled_as=None, restarts=0))
        if self.backlog and self.backlog.closing and self.backlog.closing.error:
            run = evolve(run, backlog=evolve(self.backlog, closing=None, reviewed_until=None))
        if result:
            # The hooks, the signing key or the files to take may be what the user has changed.
            result = evolve(result, commit=result.version, is_committed=False)
            if result.review and result.review.error:
                result = evolve(result, review=None)
            run = evolve(run, work=work, result=result, status=Active(stage="judging"))
            return run.with_proposal(lambda old: evolve(old, has_ended=False, stopped_by=None))
        has_turns = work.turn or self.uninstructed or any(one.amended for one in work.candidates)
        if config.settings.mode == "swarm" and not (work.asked or (work.contest and has_turns)):
            work = evolve(work, contest=None, candidates=(), matrix={}, disputes=())
            run = evolve(run, mode="swarm")
        return evolve(run, work=work, status=Active())

    def caught_up(self, new: Mapping[Oid, Oid], conflicts: tuple[str, ...] = ()) -> Self:
        """Record that its commits are on the target's tip; with none given, that they stay."""
        work = evolve(self.work, catches_up=False, conflicts=conflicts)
        run, config = evolve(self, work=work), self.config
        if not new:
            return run
        if result := self.result:
            version = new[result.version]
            run = run.with_result(evolve(result, version=version, commit=version))
        config = evolve(config, base=new[config.base], start=new[config.start])
        return evolve(run, admitted=config, work=run.work.moved_to(new))

    def renew_calls(self) -> Self:
        return evolve(self, allowance=evolve(self.allowance, calls=0)).touch()

    def invite_repair(self, known: Sequence[Doubt]) -> Self:
        """Allow a repair, and have a pull request take the result in spite of the known doubts."""
        run = evolve(self, allowance=evolve(self.allowance, is_resumed=True))
        return run.with_proposal(
            lambda old: evolve(
                old, accepted=tuple(dict.fromkeys((*known, *old.accepted))), tried=()
            )
        )

    def instruct(self, told: Sequence[Instruction]) -> Self:
        """Add to the task. Whatever the user had consented to was for the task as it was."""
        result = self.result and evolve(self.result, is_consented=False, is_forced=False)
        return evolve(
            self,
            instructions=(*self.instructions, *told),
            work=evolve(self.work, asked=()),
            result=result,
            delivery=evolve(self.delivery, request=None),
        )

    def steer(self, told: Instruction) -> Self:
        """Add to the task of an active run. Its driver then starts over from its record."""
        return evolve(self.instruct([told]), allowance=Allowance())

    def _as_it_stands(self) -> Self:
        """Drop all that was still due, as the user takes the result as it is. Doubts say what."""
        doubts = tuple(dict.fromkeys((*self.decided.doubts, *self.omissions)))
        run = self.with_result(evolve(self.decided, doubts=doubts))
        run = run.without_revision().without_turn()
        told = tuple(evolve(one, is_due=False) for one in run.instructions)
        return evolve(run, instructions=told, work=evolve(run.work, catches_up=False))

    # As a backlog, and as an item of one

    def with_new_file(self, given: Self) -> Self:
        """Make a new request the backlog's latest version."""
        run = self.retry(given.config)
        assert run.backlog
        state = evolve(run.backlog, closing=None, has_added_items=False)
        run = evolve(run, backlog=state, notices=given.notices)
        return evolve(run, request=given.request, request_ref=given.request_ref, title=given.title)

    def with_item(self, change: Callable[[ItemState], ItemState]) -> Self:
        return evolve(self, item=change(self.item)) if self.item else self

    def cancel_as(self, why: Literal["withdrawn", "backlog"], *, is_driven: bool) -> Self:
        """Cancel an item that the user has not named, so that its backlog may take it up again."""
        if self.state in ("completed", "cancelled") or self.cancel_requested:
            return self
        # One that has started may have agents, a landing under way, or a pull request to close.
        run = self.request_cancellation() if self.started or is_driven else self.stop(Cancelled())
        return run.with_item(lambda item: evolve(item, cancelled_as=why))

    def go_on(self, needs: tuple[RunId, ...]) -> Self:
        """End an item's wait."""
        run = self.with_item(lambda item: evolve(item, needs=needs))
        return evolve(run, status=Active(stage="landing" if self.result else None))

    def without_prerequisites(self) -> Self:
        """Have an item start at once from the target's tip, as the user asks.

        One with a pull request keeps its work, which has been put on the target already.
        """
        run = self if self.delivery.proposal else self.start_again(())
        return run.with_item(lambda item: evolve(item, ignores_order=True, stands_on=())).go_on(())

    def start_on(self, base: Oid, began: datetime, below: Sequence[Prerequisite]) -> Self:
        """Make the target's tip, with the unlanded work that an item builds on, its base."""
        run = self.with_item(lambda item: evolve(item, stands_on=tuple(below), began=began))
        return run.admit(evolve(self.config, base=base, start=base, starts_at_tip=False))

    def start_again(self, needs: tuple[RunId, ...] | None) -> Self:
        """Put an item back to before its start. Its instructions and its calls still count."""
        run = self.with_item(lambda item: evolve(item, needs=needs, stands_on=(), began=None))
        told = (evolve(one, name=None) for one in self.instructions)
        return evolve(
            run.admit(evolve(self.config, starts_at_tip=True)),
            status=Waiting(),
            mode=self.config.settings.mode,
            instructions=tuple(told),
            work=Work(),
            result=None,
            delivery=Delivery(),
            allowance=Allowance(calls=self.allowance.calls),
        )

    # Choosing a result

    def start_contest(self, contest: Contest) -> Self:
        return evolve(self.enter("working"), work=evolve(self.work, contest=contest))

    def ask(self, decider: Literal["judge", "synthesize"]) -> Self:
        kept = (one for one in self.work.candidates if decider == "judge" or one.name != SYNTHESIS)
        work = evolve(
            self.work, asked=(*self.work.asked, decider), turn=None, candidates=tuple(kept)
        )
        return evolve(self.enter("judging"), work=work, allowance=Allowance())

    def decide(self, selection: Selection) -> Self:
        if self.result:
            raise AlreadyDecidedError(
                f"run {self.id} is already decided", hint=f"See `cyberine show {self.id}`."
            )
        run = self.renew_calls() if selection.decided_by == "person" else self
        return run.enter("judging").with_result(Result.of(selection)).without_turn()

    def reopen(self) -> Self:
        """Take the decision back, so that the user chooses again."""
        run = self._based_on(None)
        return evolve(run, work=evolve(run.work, furthest=None), result=None, delivery=Delivery())

    # Turns, and the versions that they make

    def begin_turn(self, turn: Turn) -> Self:
        """Record that a turn is due. After an instruction, a manual run's user chooses again."""
        is_to_choose = self.result and self.config.settings.manual and self.work.contest
        run = self.reopen() if is_to_choose and turn.evidence.told and turn.name != MERGED else self
        return evolve(
            run.enter(turn.stage),
            work=evolve(run.work, turn=turn),
            allowance=self.allowance.after_beginning(turn),
        )

    def without_turn(self) -> Self:
        return evolve(self, work=evolve(self.work, turn=None))

    def end_turn(self, piece: Candidate, *, changed: bool, revises: bool) -> Self:
        """Record the work after a turn. A repair that has changed nothing is the last."""
        turn, run = self.work.turn, self.without_turn()
        if not changed and not (turn and turn.cause in ("lanes", "user", "status", "conflict")):
            run = evolve(run, allowance=evolve(self.allowance, is_closed=True))
        if changed and self.delivery.proposal and turn and turn.cause in ("ci", "conflict"):
            used = evolve(run.allowance, forge_turns=run.allowance.forge_turns + 1)
            run = evolve(run, allowance=used)
        if not self.result:
            return evolve(run, work=run.work.with_candidate(piece))
        if revises:
            return run.offer(piece, "agent")
        if turn and turn.rebased:  # only the turn itself is to be counted
            return run.offer(piece, "agent").without_revision()
        return evolve(run.enter("judging"), work=run.work.with_candidate(piece))

    def offer(self, piece: Candidate, made_by: Literal["agent", "user", "git"]) -> Self:
        """Put up work that is to replace the result once it passes the check."""
        pending = self.decided.revision
        is_same = pending and pending.name == piece.name
        previous = pending.previous if pending and is_same else self.work.find(piece.name)
        revision = Revision(name=piece.name, previous=previous, made_by=made_by)
        run = self.enter("judging").with_result(evolve(self.decided, revision=revision))
        run = evolve(run, work=self.work.with_candidate(piece))
        return run if piece.base else run._based_on(None)

    def offer_edits(self, piece: Candidate) -> Self:
        """Put up work that the user has edited. No agent repairs it, and it waits for `land`."""
        run = self._as_it_stands().instruct(()).offer(piece, "user")
        return evolve(run, allowance=evolve(self.allowance, is_closed=True))

    def revise(self, piece: Candidate, doubts: tuple[Doubt, ...], why: str) -> Self:
        """Make a piece of work the result's next version."""
        old, version = self.decided, piece.commit or self.start_of(piece)
        still_missed = (one for one in old.doubts if not set(one.instructions) <= set(piece.told))
        doubts = tuple(dict.fromkeys((*doubts, *still_missed)))
        if old.revision and old.revision.made_by == "git":
            result = old.merged_by_git(version, doubts)
        else:
            result = old.next_version(piece, version, doubts, why)
        delivery = evolve(self.delivery, landings=())
        if (conflict := self.conflict_being_resolved) and conflict.pushed:
            # The next push is then a plain commit on what others have pushed.
            delivery = evolve(delivery, proposed=conflict.pushed)
        run = self.enter("judging")._based_on(piece.base)
        return evolve(run, result=result, delivery=delivery)

    def without_revision(self, doubt: Doubt | None = None) -> Self:
        """Put the work back as the result has it. The turns that it took still count."""
        result, work = self.decided, self.work
        if revision := result.revision:
            spent = {"turns", "seconds", "tokens", "cost_usd", "cost_estimated", "amended", "told"}
            update = work.named(revision.name).model_dump(include=spent)
            previous = revision.previous or Candidate(name=MERGED, engine=MERGED)
            work = work.with_candidate(previous.model_copy(update=update))
        doubts = (*result.doubts, doubt) if doubt and doubt not in result.doubts else result.doubts
        run = evolve(self, work=work, result=evolve(result, revision=None, doubts=doubts))
        return run._based_on(run.result_work.base) if revision else run

    def _based_on(self, base: Oid | None) -> Self:
        """Make a commit the run's base and start. With None, go back to where the run began."""
        config, began_at = self.config, self.work.began_at
        if base:
            moved, began_at = (base, base), began_at or (config.base, config.start)
        else:
            moved, began_at = began_at or (config.base, config.start), None
        config = evolve(config, base=moved[0], start=moved[1])
        return evolve(self, admitted=config, work=evolve(self.work, began_at=began_at))

    def add_review(self, review: Review) -> Self:
        return self.enter("landing").with_result(self.decided.with_review(review))

    # Landing

    def consent(
        self, known: Sequence[Doubt], *, force: bool, take: Take | None, message: str | None
    ) -> Self:
        """Record a `land` of the present version. It keeps the options of one that was held."""
        run, earlier = self._as_it_stands(), self.delivery.request
        result = evolve(run.decided, is_consented=True, is_forced=force or run.decided.is_forced)
        accepted = (
            *(earlier.accepted_for(self.decided) if earlier else ()),
            *known,
            *self.omissions,
        )
        request = LandRequest(
            take=take or (earlier.take if earlier else "ignored"),
            accepted=tuple(dict.fromkeys(accepted)),
        )
        delivery = evolve(self.delivery, request=request, message=message or self.delivery.message)
        return evolve(run.enter("landing"), result=result, delivery=delivery)

    def begin_landing(self, commit: Oid) -> Self:
        earlier = self.delivery.landings if self.config.remote else ()
        delivery = evolve(self.delivery, landings=(*earlier, commit))
        return evolve(self, status=Active(stage="landing", moves_target=True), delivery=delivery)

    def after_lost_race(self) -> Self:
        """Record that the target was not moved to its landing after all."""
        return self.enter("landing") if self.moves_target else self

    def leave_batches(self) -> Self:
        return evolve(self, delivery=evolve(self.delivery, lands_alone=True))

    def drop(self, gone: set[Oid]) -> Self:
        """Account for the commits that a reset or a rebase has taken off the target."""
        status = self.status
        if not isinstance(status, Landed | Undone) or (self.undone and self.undone not in gone):
            return self
        if status.commit in gone:
            return evolve(
                self,
                status=Dropped(commit=status.commit),
                result=evolve(self.decided, is_forced=False),
                delivery=evolve(self.delivery, landings=(), reverting=None, proposal=None),
            )
        if isinstance(status, Undone):
            landed = Landed(commit=status.commit, dropped_revert=status.revert)
            return evolve(self, status=landed, delivery=evolve(self.delivery, reverting=None))
        return self

    def reverted(self, revert: Oid) -> Self:
        """Account for a commit that has reverted the landing. An `undo` records its own."""
        if not self.landed or revert == (self.undone or self.delivery.reverting):
            return self
        return evolve(self, status=Undone(commit=self.landed, revert=revert))

    def restored(self, by: Oid | None) -> Self:
        """Account for a commit, if there is one, that has brought back what `undo` took away."""
        if not (by and self.landed and (self.undone or self.delivery.reverting)):
            return self
        landed = Landed(commit=self.landed, restored_by=by)
        return evolve(self, status=landed, delivery=evolve(self.delivery, reverting=None))

    # Pull requests

    def request_proposal(self, remote: str) -> Self:
        settings = evolve(self.config.settings, pull_request=True)
        run = self._as_it_stands()
        return evolve(
            run.with_result(evolve(run.decided, is_consented=False)),
            admitted=evolve(self.config, settings=settings, remote=remote),
            delivery=evolve(self.delivery, request=None),
        )

    def mark_proposed(self) -> Self:
        return evolve(self, delivery=evolve(self.delivery, proposed=self.decided.commit))

    def propose(self, url: str, proposal: Proposal) -> Self:
        run = evolve(self, delivery=evolve(self.delivery, pull_request=url, proposal=proposal))
        return run._with_pull_request_remote()

    def end_proposal(self) -> Self:
        run = self._with_pull_request_remote()
        return run.with_proposal(lambda old: evolve(old, has_ended=True))

    def with_proposal(self, change: Callable[[Proposal], Proposal]) -> Self:
        proposal = self.delivery.proposal
        return evolve(self, delivery=evolve(self.delivery, proposal=proposal and change(proposal)))

    def with_feedback(self, feedback: Feedback | None) -> Self:
        return evolve(self, delivery=evolve(self.delivery, feedback=feedback))

    def retargeted(self, target: str, below: tuple[RunId, ...] = ()) -> Self:
        """Have the pull request go to another branch, after those of the runs `below`."""
        run = evolve(self, delivery=evolve(self.delivery, stacked_on=below))
        return run.admit(evolve(self.config, target=target))

    def take_feedback(self, feedback: Feedback) -> Self:
        """Start a new attempt for what a pull request's branch calls for. Its calls still count."""
        run = self._with_pull_request_remote()
        run = run.retry(run.config).instruct(()).without_turn().with_feedback(feedback)
        run = run.with_proposal(
            lambda old: evolve(old, tried=(*old.tried, *feedback.keys)[-_TRIES_KEPT:])
        )
        used = Allowance(calls=self.allowance.calls, forge_turns=self.allowance.forge_turns)
        return evolve(run, allowance=used)

    def read_comments(self, feedback: Feedback) -> Self:
        """Have an agent read new comments. The run's work stays as it is."""
        run = self.renew_calls().with_feedback(evolve(feedback, stopped_as=self.status))
        return run.enter("in review")

    def after_comments(
        self, read: Sequence[str], replies: Sequence[Reply], told: Sequence[Instruction]
    ) -> Self:
        """Record what comments have come to. A request starts an attempt with a new allowance."""
        run = self.with_feedback(None).with_proposal(
            lambda old: evolve(old, handled=(*old.handled, *read), replies=(*old.replies, *replies))
        )
        if not told or self.cancel_requested:
            return run.instruct(told) if told else run
        if self.is_mediating and any(one.question for one in told):
            hints = [evolve(one, name=MERGED, is_due=False) for one in told]
            return run.instruct(hints).retry(run.config)
        run = run.take_feedback(Feedback(cause="user")).instruct(told)
        return evolve(run, allowance=Allowance())

    def _with_pull_request_remote(self) -> Self:
        """Make the pull request's base the target again, which `land` may have changed."""
        return self.admit(evolve(self.config, remote=self.proposal.remote))
