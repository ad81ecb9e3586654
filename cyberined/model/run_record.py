"""What is stored of a run, and all that follows from it. `run.py` adds the changes to a run."""

import math
from collections.abc import Sequence
from datetime import datetime, timedelta

from pydantic import Field

from cyberined.errors import UsageError, suggest
from cyberined.model.agent_answers import read_notes
from cyberined.model.base import FrozenModel, evolve, now, omitted_default
from cyberined.model.doubts import UNREVIEWED, Doubt, about_the_job
from cyberined.model.engine import EngineSpec, Usage
from cyberined.model.items import BacklogState, ItemState
from cyberined.model.names import Oid, RunId, WaitPhase
from cyberined.model.pause import Pause
from cyberined.model.result import Delivery, Proposal, Result
from cyberined.model.run_config import RunConfig
from cyberined.model.selection import MERGED, SYNTHESIS, Candidate, Conflict, most_promising
from cyberined.model.settings import Mode
from cyberined.model.states import (
    ON_THE_BRANCH,
    Active,
    Dropped,
    Failed,
    Held,
    Landed,
    MergeState,
    NoChanges,
    Phase,
    Proposed,
    Question,
    State,
    Status,
    Undone,
    Waiting,
)
from cyberined.model.steps import Prompt
from cyberined.model.work import Allowance, Instruction, Turn, Work
from cyberined.text import one_line

_CALLS_FOR_EACH_PART = 4
"""A job and its review, and a second try at each."""
_FAILED_FOLLOWS_ISSUE = timedelta(days=7)
"""A run that has failed may never be dealt with, and must not keep a daemon alive for ever."""


class RunRecord(FrozenModel):
    """The fields of a `Run`, and the questions that can be answered from them."""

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
    """When its latest event was recorded."""
    started: datetime | None = None
    """When work on the run first began."""
    stopped: datetime | None = None
    """When the run last stopped. Posting that on a forge makes `updated` later."""

    admitted: RunConfig | None = None
    refusal: str | None = None
    """Why the request was not admitted."""
    mode: Mode | None = None
    """The mode of its settings, or `compete` once a swarm has escalated."""
    instructions: tuple[Instruction, ...] = ()

    status: Status = Active()
    waiting_for: str | None = None
    """What the driver is waiting for, such as a lock and who holds it."""
    wait_phase: WaitPhase | None = None
    pause: Pause | None = omitted_default(None)
    """The pause whose end the run is waiting for, while none of its jobs is at work."""
    reported: bool = False
    """Whether its latest stop is posted on its issue and its pull request."""
    forge_error: str | None = omitted_default(None)
    """Why the latest attempt to read or update its issue or its pull request has failed."""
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
        """Whether the run is active, and an instruction can still change what it lands."""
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
        """Whether the run is queued, and waits for nothing but a place in the daemon's queue."""
        takes_a_place = self.admitted is not None and not (self.admitted.after or self.backlog)
        return self.status == Active() and takes_a_place and not self.is_blocked

    @property
    def is_blocked(self) -> bool:
        """Whether the run cannot start, as another open issue blocks the run's issue."""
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
        """Whether the run has stopped, and has yet to say so on its issue or pull request."""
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
        """A value that changes with the task: by `tell`, or by a backlog's new file."""
        return self.request, len(self.instructions)

    @property
    def last_addressee(self) -> str | None:
        """The name of the latest piece of work that an instruction was addressed to."""
        return next((one.name for one in reversed(self.instructions) if one.name), None)

    def lacked_by(self, piece: Candidate) -> list[Instruction]:
        """List the instructions that apply to a piece of work, and that its agent has not had."""
        due = (one for one in self.instructions if one.is_due and one.id not in piece.told)
        return [one for one in due if one.name in (None, piece.name)]

    @property
    def uninstructed(self) -> Candidate | None:
        """The work that is due a turn for an instruction.

        That is the work which the instruction names, or else the work behind the result.
        """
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
        """The commit of the result, or else of the furthest work, such as merged lanes."""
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
        """The work that the run is reported by, and that an instruction goes to by default."""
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
        """Whether the work may be put on a newer commit, as none of it is fit to land yet."""
        delivery, result, turn = self.delivery, self.result, self.work.turn
        if self.work.began_at or delivery.proposed or delivery.landings or (turn and turn.rebased):
            return False
        if result:
            is_unfit = self.result_work.gave_up or result.version == self.config.start
            return is_unfit and not result.revision
        # The worktrees of a manual run are the user's to edit.
        return not (self.backlog or (self.config.settings.manual and self.work.contest))

    def start_of(self, piece: Candidate) -> Oid:
        """Return the commit from which a piece of work has started."""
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
