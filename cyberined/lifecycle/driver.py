"""Driving a run from its current state until it stops. `policy.next_step` says what comes next."""

import asyncio
import logging
from collections.abc import Coroutine
from contextlib import closing, suppress
from functools import partial
from typing import Any, TypeVar

from cyberined.errors import CyberineError
from cyberined.git.checkout import uncommitted
from cyberined.git.commits import tree_of
from cyberined.git.repository import Repository
from cyberined.git.store import set_ref
from cyberined.judging.baseline import check_at, learn_baseline, run_check
from cyberined.judging.check_reply import reply_to_agent
from cyberined.judging.cross_test import new_tests_if_known
from cyberined.judging.review import ask_reviewer
from cyberined.landing.commits import HeldError
from cyberined.landing.land import Lander, finished_landing, has_anything_to_land
from cyberined.lifecycle.backlog import drive_backlog
from cyberined.lifecycle.catch_up import catch_up
from cyberined.lifecycle.finish import ResultChangedError, reporting_if_unrecorded
from cyberined.lifecycle.fleet import budget_warnings
from cyberined.lifecycle.forge_sync import conclude, until_stopped_on_forge
from cyberined.lifecycle.items import cancel_items
from cyberined.lifecycle.pull_request import propose, take_up_feedback
from cyberined.lifecycle.start import WaitInQueue, start_run
from cyberined.model.agent_answers import read_review
from cyberined.model.base import evolve
from cyberined.model.doubts import Doubt
from cyberined.model.evidence import ranked
from cyberined.model.names import CLAIMS, FINAL, Oid, result_ref
from cyberined.model.pause import Pause
from cyberined.model.policy import next_step
from cyberined.model.run import AlreadyDecidedError, Run
from cyberined.model.selection import MERGED, Candidate, Conflict, Contest, Selection
from cyberined.model.states import Cancelled, Failed, Held, Question, Stop, StopError
from cyberined.model.steps import JobResult
from cyberined.model.wording import describe_turn
from cyberined.model.work import Turn
from cyberined.modes.candidates import (
    ModeOutcome,
    check_candidate,
    doubts_about,
    recheck_amended,
    run_competitor,
)
from cyberined.modes.compete import compete, judge
from cyberined.modes.fusion import fusion, synthesize
from cyberined.modes.swarm import swarm
from cyberined.modes.turns import (
    repair_for_disputes,
    repair_of,
    take_due_turn,
    turn_before_check,
    turn_for_instructions,
)
from cyberined.runs.context import RunContext, turn_for
from cyberined.runs.journal import Journal
from cyberined.runs.lessons import withdraw_lessons
from cyberined.runs.pauses import wait_out
from cyberined.sandbox.choice import sandbox_for
from cyberined.system.tasks import first_of
from cyberined.text import abbreviate_list, escape_controls
from cyberined.workers.pauses import PausedError, machine_pause

_CheckoutSnapshot = dict[str, tuple[int, int] | None]
T = TypeVar("T")
_log = logging.getLogger(__name__)


async def drive(journal: Journal, wait_in_queue: WaitInQueue | None = None) -> Run:
    """Drive a run until it is no longer active. The caller holds the run's lock.

    If this is cancelled, the run stays as it is, to be resumed.
    """
    run = await journal.refresh()
    await set_ref(journal.repo.store, CLAIMS + run.id, run.request)
    while (run := journal.run).active:
        try:
            await _attempt_and_conclude(journal, wait_in_queue)
        except Exception:
            # An error in cleaning up hides a cancellation, which must still end the driver.
            task = asyncio.current_task()
            if (task and task.cancelling()) or not _machine_pause(journal):
                raise
        if journal.run.active and _machine_pause(journal):
            paused = wait_out(partial(_machine_pause, journal), journal)
            await first_of(paused, _interruption(journal, run.task_version))
    return journal.run


def _machine_pause(journal: Journal) -> Pause | None:
    """Return the pause that may be the cause of any error, unless the run is to end anyway."""
    return None if journal.run.cancel_requested else machine_pause(journal.repo.git_dir)


async def _attempt_and_conclude(journal: Journal, wait_in_queue: WaitInQueue | None) -> None:
    run = journal.run
    stop: Stop | None = Failed(cause="refused", detail=str(run.refusal))
    if run.admitted:
        stop = await _attempt(journal, wait_in_queue)
    elif run.cancel_requested:
        stop = Cancelled()
    if run.backlog and isinstance(stop, Cancelled):
        await cancel_items(journal)
    if stop and not (isinstance(stop, Failed | Held) and _machine_pause(journal)):
        with suppress(ResultChangedError), reporting_if_unrecorded(journal, stop):
            await conclude(journal, stop, run.task_version)


async def settle(journal: Journal) -> None:
    """Finish what a dead driver has left, until the run has stopped or can take instructions.

    The caller holds the run's lock.
    """
    if (run := await journal.refresh()).moves_target:
        if landed := await finished_landing(await RunContext.of(journal)):
            await conclude(journal, landed)
        else:
            await journal.update("the target was not moved", Run.after_lost_race)
    elif not run.can_be_steered:
        await drive(journal)


async def record_selection(journal: Journal, selection: Selection, by: str = "") -> None:
    """Give the run its result. This is one compare-and-swap, whoever has chosen."""
    chosen = f"{selection.winner} wins" if selection.winner else "the result is chosen"
    event = f"{chosen}: {selection.explanation}" + (f" ({by})" if by else "")
    await journal.update(event, lambda run: run.decide(selection))


async def _attempt(journal: Journal, wait_in_queue: WaitInQueue | None) -> Stop | None:
    """Work on the run until it stops, or must start over. An error is a reason to stop too."""
    run_id, task, ctx = journal.run.id, journal.run.task_version, None
    stop: Stop | None = None
    try:
        ctx = await RunContext.of(journal)
        async with ctx.steps.running():
            working = [] if journal.run.cancel_requested else [_work(ctx, wait_in_queue)]
            if working and (ctx.config.issue or ctx.settings.pull_request):
                working.append(until_stopped_on_forge(journal, ctx.user_only.forge.poll))
            stop = await first_of(*working, _interruption(journal, task))
    except PausedError as error:
        assert ctx
        await _keep_unfinished_work(ctx)
        await journal.note(str(error))
        return None
    except StopError as error:
        stop = error.stop
    except CyberineError as error:
        stop = Failed(cause="error", detail=str(error), advice=error.hint)
    except OSError as error:
        advice = f"Fix that, then run `cyberine resume {run_id}`."
        stop = Failed(cause="error", detail=str(error), advice=advice)
    except Exception as error:
        _log.exception("run %s met a bug in cyberine", run_id)
        stop = Failed(cause="bug", detail=repr(error))
    finally:
        # Without a stop, the run goes on under a next attempt, which takes over its workers' jobs.
        if ctx:
            await asyncio.shield(_keep_unfinished_work(ctx, workers_too=stop is not None))
    if ctx and stop and stop.state != "completed":
        return await finished_landing(ctx) or stop
    return stop


async def _work(ctx: RunContext, wait_in_queue: WaitInQueue | None) -> Stop:
    """Take the steps that the policy names. A step may stop the run, or ask for a turn."""
    ctx.steps.reply_to_agent = partial(reply_to_agent, ctx)
    await _prepare(ctx)
    if ctx.run.backlog:
        return await drive_backlog(ctx)
    await start_run(ctx, wait_in_queue)
    await catch_up(ctx)
    if not ctx.run.result:
        await learn_baseline(ctx)
    lander = Lander(ctx)
    ctx.steps.before_pause = lander.leave_queue  # or no run could land during the pause
    async with lander.expected():
        while True:
            outcome = await _take_step(ctx, lander)
            if isinstance(outcome, Turn):
                if outcome.cause != "conflict":
                    await lander.leave_queue()
                await _begin_turn(ctx, outcome)
            elif outcome:
                return outcome


async def _take_step(ctx: RunContext, lander: Lander) -> Stop | Turn | None:
    match next_step(ctx.run):
        case "feedback":
            assert ctx.run.delivery.feedback
            return await take_up_feedback(ctx, ctx.run.delivery.feedback)
        case "turn":
            await _watching_checkout(ctx, take_due_turn(ctx))
        case "instruct":
            assert ctx.run.uninstructed
            return await turn_for_instructions(ctx, ctx.run.uninstructed)
        case "select":
            return await _select(ctx)
        case "revise":
            return await _revise(ctx)
        case "review":
            return await _review(ctx)
        case "repair":
            assert ctx.result.review
            return turn_for(ctx.result.author, "review", findings=ctx.result.review.text)
        case "deliver":
            return await _deliver(ctx, lander)
    return None


async def _prepare(ctx: RunContext) -> None:
    # A job on a worker goes on for a new driver, unless it may lack what the user has just said.
    given = {told for job in await ctx.journal.results(JobResult) for told in job.told}
    has_news = any(one.is_due and one.id not in given for one in ctx.run.instructions)
    await ctx.steps.recover(workers_too=has_news)
    if ctx.user_only.temporal and not ctx.config.on_workers:
        await ctx.journal.notice(
            "jobs and checks stay on this machine: workers serve only a repository "
            "that shares history with `temporal.remote`"
        )
    for warning in await budget_warnings(ctx.settings, ctx.user_only):
        await ctx.journal.notice(warning)
    if ctx.config.attached and ctx.config.start != ctx.config.base:  # no ref holds that commit
        await ctx.keep("request", ctx.config.start)


async def _begin_turn(ctx: RunContext, turn: Turn) -> None:
    def begun(run: Run) -> Run:
        # The user may just have picked another candidate.
        is_stale = run.result and run.leader and turn.name not in (MERGED, run.leader.name)
        return run if is_stale and turn.cause != "user" else run.begin_turn(turn)

    await ctx.update(describe_turn(turn), begun)


async def _select(ctx: RunContext) -> Stop | Turn | None:
    """Have the run's mode choose a result, unless the user picks one first."""
    outcome = await first_of(_watching_checkout(ctx, _run_mode(ctx)), _user_picks(ctx.journal))
    if isinstance(outcome, Selection):
        with suppress(AlreadyDecidedError):
            await record_selection(ctx.journal, outcome)
        return None
    if outcome is None:
        await _keep_unfinished_work(ctx)
    elif not isinstance(outcome, Turn):  # a run never stops with an instruction undelivered
        for work in ctx.work.candidates if ctx.settings.manual else [ctx.run.leader]:
            if work and ctx.run.lacked_by(work):
                return await turn_for_instructions(ctx, work)
    return outcome


async def _run_mode(ctx: RunContext) -> ModeOutcome:
    run, work, settings = ctx.run, ctx.work, ctx.settings
    if work.asked and work.contest:
        decider = judge if work.asked[-1] == "judge" else synthesize
        return await decider(ctx, work.contest, await recheck_amended(ctx))
    addressee = None if settings.manual or run.last_addressee == MERGED else run.last_addressee
    if work.contest and not settings.manual:
        names = [addressee] if addressee else list(work.contest.competitors())
        if len(names) == 1 and (turn := await turn_before_check(ctx, work.contest, names[0])):
            return turn
    if work.contest and addressee:  # its rivals have not had the instruction
        if not work.find(addressee):
            await ctx.enter("working")
        return await judge(ctx, work.contest, [await run_competitor(ctx, work.contest, addressee)])
    if settings.mode == "swarm":
        return await (compete(ctx, work.contest) if work.contest else swarm(ctx))
    author = run.config.follows and run.config.follows.engine
    contest = Contest(start=ctx.config.start, fleet=(author,) if author else settings.fleet)
    return await (compete if settings.mode == "compete" else fusion)(ctx, contest)


async def _revise(ctx: RunContext) -> Stop | Turn | None:
    """Make the pending revision the result's next version, if it passes the check."""
    revision = ctx.result.revision
    assert revision
    is_by_agent = revision.made_by == "agent"
    work = await check_candidate(ctx, ctx.work.named(revision.name), is_alone=is_by_agent)
    if work.question:
        return Question(asker=work.name, text=work.question)
    is_still_empty = work.commit is None and ctx.result.version == ctx.run.start_of(work)
    if work.eligible or is_still_empty:
        event, why = {
            "agent": (f"the result is that of turn {work.turns}", "it had a further turn"),
            "user": ("the result has the user's edits", "the user edited it"),
            "git": ("the result has the target merged into it", ""),
        }[revision.made_by]
        doubts = doubts_about(ctx, work)
        await ctx.update(event, lambda run: run.revise(work, doubts, why))
        return None
    is_base_broken = revision.made_by == "git" and await _fails_outright(ctx, work.base)
    if not is_base_broken and (turn := await repair_of(ctx, [work])):
        return turn
    if conflict := ctx.run.conflict_being_resolved:
        return await _refuse_resolution(ctx, work, conflict)
    why = "gave up" if work.gave_up else "fails the check" if work.commit else "left nothing"
    why = f"was cut off ({work.unfinished})" if work.is_cut_off else why
    text = f"the last turn {why}, so the result is the one before it"
    await ctx.journal.notice(text + (f"; that turn is kept at {work.ref}" if work.ref else ""))
    # A failed repair or a failed move to another base adds nothing to the result's own doubts.
    missed = tuple(one.id for one in ctx.run.missed_instructions)
    is_move = work.base not in (None, ctx.config.base)
    is_in_doubt = missed if is_move else work.gave_up or ctx.run.instructions
    doubt = Doubt(kind="blocked", detail=text, instructions=missed) if is_in_doubt else None
    await ctx.update("the result stays", lambda run: run.without_revision(doubt))
    return None


async def _fails_outright(ctx: RunContext, base: Oid | None) -> bool:
    """Say whether a commit fails the check in a way that would hide any failure of the work's."""
    check = await check_at(ctx, base) if base else None
    return bool(check and not (check.ok or check.failed_tests))


async def _refuse_resolution(ctx: RunContext, work: Candidate, conflict: Conflict) -> Held:
    """Go back to the result as it was, with the mediation still due so that `tell` can guide it."""
    base = ctx.run.start_of(work)
    failure = await run_check(ctx, f"check-{work.name}", work.commit or base, base)

    def refused(run: Run) -> Run:
        run = run.without_revision()
        return run.begin_turn(run.mediation(conflict, base))

    await ctx.update("the result stays, as the resolution fails the check", refused)
    detail = f"a conflict in {abbreviate_list(conflict.paths)}"
    return Held(cause="conflict", detail=detail, check=failure.summary if failure else None)


async def _review(ctx: RunContext) -> Turn | None:
    """Have the result reviewed, unless its tests already call for a turn."""
    run, result, work = ctx.run, ctx.result, ctx.run.result_work
    await set_ref(ctx.repo.store, result_ref(run.id, FINAL), result.commit)
    if not result.is_users_choice and (
        turn := await repair_of(ctx, [work]) or await repair_for_disputes(ctx, work)
    ):
        return turn
    if rival := _rival_that_passes_upheld_tests(run):
        why = f"{work.name} still fails tests that the judge upheld"
        doubts = doubts_about(ctx, rival)
        await ctx.update(f"{rival.name} wins: {why}", lambda run: run.revise(rival, doubts, why))
        return None
    await _note_new_tests(ctx)
    if not ctx.run.is_review_due:
        why_not = ctx.run.why_not_reviewed
        event = f"not reviewed: {why_not}" if why_not else "landing"
        await ctx.update(event, lambda run: run.enter("landing"))
        return None
    await ctx.enter("in review")
    review = await ask_reviewer(ctx, evolve(work, commit=result.version), result.doubts)
    if review.verdict == "approve" and result.earlier and result.earlier.review.has_findings:
        await _withdraw_disputed_lessons(ctx)
    await _note_new_tests(ctx)
    await ctx.update(f"review: {review.verdict}", lambda run: run.add_review(review))
    return None


async def _withdraw_disputed_lessons(ctx: RunContext) -> None:
    """Remove the lessons of earlier reviews of the very tree that the latest review approves."""
    *earlier, last = (job for job in await ctx.journal.results(JobResult) if job.name == "review")
    tree, lessons = await tree_of(ctx.git, last.start), set[str]()
    for job in earlier:
        if await tree_of(ctx.git, job.start) == tree:
            lessons.update(read_review(job.answer).lessons)
    if lessons := lessons.difference(read_review(last.answer).lessons):
        await withdraw_lessons(ctx.repo.store, ctx.run.id, lessons)


def _rival_that_passes_upheld_tests(run: Run) -> Candidate | None:
    """Find a replacement for a winner that still fails tests which the judge upheld.

    A result is never replaced once the user has landed, instructed or edited it.
    """
    result, disputes = run.decided, run.work.disputes
    has_had_a_say = run.delivery.request or run.instructions
    if has_had_a_say or any(doubt.kind == "edited" for doubt in result.doubts):
        return None
    is_disputed = any(one.is_upheld_against(result.author) for one in disputes)
    if result.choice.decided_by != "judge" or not is_disputed:
        return None
    failing = {name for one in disputes if one.ruling in ("upheld", None) for name in one.failed_by}
    passing = (one for one in run.work.candidates if one.passes_cleanly)
    clean = {one.name: one for one in passing if one.name not in failing}
    return next(map(clean.get, ranked(list(clean), disputes)), None)


async def _note_new_tests(ctx: RunContext) -> None:
    result, contest = ctx.result, ctx.work.contest
    if not contest or result.author == MERGED or not result.choice.winner:
        return
    if result.choice.new_tests or ctx.run.delivery.request:
        return
    if found := await new_tests_if_known(ctx, contest.start, result.commit):
        await ctx.update_result(
            f"the winner's new tests: {found}",
            lambda result: evolve(result, choice=evolve(result.choice, new_tests=found)),
        )


async def _deliver(ctx: RunContext, lander: Lander) -> Stop | Turn | None:
    await set_ref(ctx.repo.store, result_ref(ctx.run.id, FINAL), ctx.result.commit)
    try:
        if ctx.run.proposes and (ctx.run.delivery.proposal or await has_anything_to_land(ctx)):
            return await propose(ctx)
        return await lander.land()
    except HeldError as error:
        return error.repair or error.stop


async def _watching_checkout(ctx: RunContext, work: Coroutine[Any, Any, T]) -> T:
    """Await agents' work, and report changes to the checkout if no sandbox protects it."""
    with closing(work):
        if ctx.config.on_workers or (await sandbox_for(ctx.user_only)).confines:
            return await work
        before = await _snapshot_checkout(ctx.repo)
        outcome = await work
    after = await _snapshot_checkout(ctx.repo)
    # The user's own edits look just the same, so nothing is reverted.
    if changed := sorted(escape_controls(path) for path, _ in after.items() - before.items()):
        await ctx.journal.notice(
            "your checkout changed while agents worked without a sandbox: "
            f"{abbreviate_list(changed)}. If that was not you, it was one of them."
        )
    return outcome


async def _snapshot_checkout(repo: Repository) -> _CheckoutSnapshot:
    seen: _CheckoutSnapshot = {}
    for path in await uncommitted(repo.git) if repo.checkout else ():
        seen[path] = None
        with suppress(OSError):
            status = (repo.root / path).lstat()
            seen[path] = (status.st_mtime_ns, status.st_size)
    return seen


async def _keep_unfinished_work(ctx: RunContext, *, workers_too: bool = True) -> None:
    """Record interrupted jobs. Work that git cannot take stays where it is, with a notice."""
    try:
        await ctx.steps.recover(workers_too=workers_too)
    except CyberineError as error:
        await ctx.journal.notice(str(error))


async def _user_picks(journal: Journal) -> ModeOutcome | None:
    await journal.until(lambda run: run.result)
    return None


async def _interruption(journal: Journal, task: tuple[Oid, int]) -> Stop | None:
    """Wait for a cancellation; or for a change to the task, with which the driver starts over."""
    run = await journal.until(lambda run: run.cancel_requested or run.task_version != task)
    return Cancelled() if run.cancel_requested else None
