"""A run, and every change to it.

`run_record.py` has its fields, `states.py` lists its states, and `policy.py` has the rules.
"""

from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Literal, Self

from cyberined.errors import CyberineError
from cyberined.model.base import evolve, now
from cyberined.model.doubts import Doubt, Review, Take
from cyberined.model.items import BacklogState, ItemState, Prerequisite
from cyberined.model.names import Oid, RunId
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
from cyberined.model.run_record import RunRecord
from cyberined.model.selection import MERGED, SYNTHESIS, Candidate, Contest, Selection
from cyberined.model.states import Active, Cancelled, Dropped, Landed, Stage, Stop, Undone, Waiting
from cyberined.model.steps import CheckResult, JobResult, PlanResult, StepResult
from cyberined.model.work import Allowance, Instruction, Turn, Work
from cyberined.text import abbreviate_list

_TRIES_KEPT = 20


class AlreadyDecidedError(CyberineError):
    pass


class Run(RunRecord):
    """A request that has been claimed. Each method returns the run as an event leaves it."""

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
        """Record that the user has cancelled this very item, so that its backlog leaves it."""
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
        """Record the move of the run's commits to the target's tip.

        `new` maps each commit to its replacement. It is empty if the commits stay where they are,
        as when the move has met `conflicts`.
        """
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
        """Give up the turns and the review that are due, as the user takes the result as it is.

        Each of them becomes a doubt of the result.
        """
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
        """Cancel an item along with its backlog, or as it was withdrawn from the file.

        The user has not named the item, so its backlog may start it again later.
        """
        if self.state in ("completed", "cancelled") or self.cancel_requested:
            return self
        # An item that has started may have agents, a landing or a pull request to end first.
        run = self.request_cancellation() if self.started or is_driven else self.stop(Cancelled())
        return run.with_item(lambda item: evolve(item, cancelled_as=why))

    def go_on(self, needs: tuple[RunId, ...]) -> Self:
        """End an item's wait."""
        run = self.with_item(lambda item: evolve(item, needs=needs))
        return evolve(run, status=Active(stage="landing" if self.result else None))

    def without_prerequisites(self) -> Self:
        """Have an item start at once from the target's tip, as the user asks.

        An item with a pull request keeps its work, which has been put on the target already.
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
        """Record that the user has asked for a judgement or a synthesis."""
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
        """Record the work after a turn. A repair that has changed nothing is the last repair.

        With `revises`, the work is offered as the result's next version.
        """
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
        """Record work that is to replace the result once it passes the check."""
        pending = self.decided.revision
        is_same = pending and pending.name == piece.name
        previous = pending.previous if pending and is_same else self.work.find(piece.name)
        revision = Revision(name=piece.name, previous=previous, made_by=made_by)
        run = self.enter("judging").with_result(evolve(self.decided, revision=revision))
        run = evolve(run, work=self.work.with_candidate(piece))
        return run if piece.base else run._based_on(None)

    def offer_edits(self, piece: Candidate) -> Self:
        """Offer work that the user has edited. No agent repairs it, and it waits for `land`."""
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
        """Withdraw the offered work, and keep the result. The turns that it took still count."""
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
        """Record a `land` of the present version, with the options of any earlier `land`."""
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
        """Record that the target was not moved to the run's landing after all."""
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
        """Start a new attempt for a pull request's feedback. Earlier calls still count."""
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
        """Record the comments that were read, the replies, and the instructions made of them.

        Instructions start an attempt with a new allowance.
        """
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
