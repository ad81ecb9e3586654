"""Driving a run from its current state until it is finished or waits for the user."""

import asyncio
import logging
from collections.abc import Coroutine
from contextlib import closing, suppress
from typing import Any, TypeVar

from cyberined.config.files import read_user_settings
from cyberined.errors import CyberineError
from cyberined.git.checkout import uncommitted
from cyberined.git.repository import Repository
from cyberined.git.store import set_ref
from cyberined.judging.baseline import learn_baseline
from cyberined.judging.cross_test import new_tests_if_known
from cyberined.judging.review import ask_reviewer, why_not_reviewed
from cyberined.landing.land import finished_landing, has_anything_to_land, land_result
from cyberined.lifecycle.admit import read_request
from cyberined.lifecycle.finish import ResultChangedError, reporting_if_unrecorded
from cyberined.lifecycle.fleet import budget_warnings
from cyberined.lifecycle.following import conclude
from cyberined.lifecycle.pull_request import propose, take_up
from cyberined.lifecycle.start import WaitForTurn, start_run
from cyberined.model.evidence import ranked
from cyberined.model.names import CLAIMS, FINAL, result_ref
from cyberined.model.run import AdmittedRun, AlreadyDecidedError, Cause, DecidedRun, Run, Turn
from cyberined.model.selection import MERGED, Candidate, Contest, HoldReason, RunOutcome, Selection
from cyberined.modes.candidates import ask_user, check_candidate, doubts_about, recheck_amended
from cyberined.modes.compete import compete, judge
from cyberined.modes.fusion import fusion, synthesize
from cyberined.modes.repair import repair_for_disputes, repair_of, take_turn
from cyberined.modes.swarm import swarm
from cyberined.runs.budget import DailyBudgetReachedError
from cyberined.runs.context import RunContext, turn_for
from cyberined.runs.journal import Journal
from cyberined.runs.steps import Steps
from cyberined.system.tasks import first_of
from cyberined.text import abbreviate_list, escape_controls
from cyberined.workers.base import Worker
from cyberined.workers.local import LocalWorker
from cyberined.workers.temporal import create_dispatcher
from cyberined.workspace.checkout_files import secrets_of
from cyberined.workspace.sandbox import sandbox_for

_CheckoutSnapshot = dict[str, tuple[int, int] | None]
_CAUSES: dict[Cause, str] = {
    "check": "it fails the check",
    "lanes": "the merged lanes fail the check",
    "merge": "it fails the check on the target's new tip",
    "dispute": "it fails tests that the judge upheld",
    "review": "the review has findings",
    "hook": "a commit hook refuses it",
    "timeout": "its time ran out",
}
T = TypeVar("T")
_log = logging.getLogger(__name__)


async def drive(journal: Journal, wait_for_turn: WaitForTurn | None = None) -> Run:
    """Drive a run until it is no longer active. The caller holds the run's lock.

    If this is cancelled, the run stays as it is, to be resumed.
    """
    run = await journal.refresh()
    await set_ref(journal.repo.store, CLAIMS + run.id, run.request)
    while journal.run.active:
        outcome: RunOutcome | None = RunOutcome(
            "cancelled" if journal.run.cancel_requested else "failed", str(run.reason)
        )
        if isinstance(run, AdmittedRun):
            outcome = await _attempt(journal, wait_for_turn)
        if outcome:
            with suppress(ResultChangedError), reporting_if_unrecorded(journal, outcome):
                await conclude(journal, outcome)
    return journal.run


async def context_of(journal: Journal) -> RunContext:
    repo, run = journal.repo, journal.run.as_admitted()
    _, request = await read_request(repo.store, run.request, admitted=True)
    user = read_user_settings().user_only
    journal.secrets = await secrets_of(repo, user)
    local = LocalWorker(repo, user, run.config.settings.limits.agents, run.id)
    worker: Worker = local
    if run.config.on_workers and user.temporal:
        worker = create_dispatcher(local, user.temporal, run.request, run.config.base, journal)
    return RunContext(journal, request, user, Steps(journal, request, worker, local))


async def record_selection(journal: Journal, selection: Selection, by: str = "") -> None:
    """Give the run its result. This is one compare-and-swap, whoever has chosen."""
    chosen = f"{selection.winner} wins" if selection.winner else "the result is chosen"
    event = f"{chosen}: {selection.explanation}" + (f" ({by})" if by else "")
    await journal.update(event, lambda run: run.as_admitted().decide(selection))


async def _attempt(journal: Journal, wait_for_turn: WaitForTurn | None) -> RunOutcome | None:
    """Work on the run until it has an outcome, or must start over. An error is an outcome too."""
    run_id, ctx, outcome = journal.run.id, None, None
    try:
        ctx = await context_of(journal)
        if journal.run.cancel_requested:
            outcome = await _cancellation(journal)
        else:
            outcome = await first_of(_work(ctx, wait_for_turn), _cancellation(journal))
    except DailyBudgetReachedError as error:
        assert ctx
        await _keep_unfinished_work(ctx)
        await journal.note(str(error))
        return None
    except CyberineError as error:
        outcome = RunOutcome("failed", error.in_full())
    except OSError as error:
        outcome = RunOutcome("failed", f"{error}. Fix that, then run `cyberine resume {run_id}`.")
    except Exception as error:
        _log.exception("run %s met a bug in cyberine", run_id)
        outcome = RunOutcome(
            "failed", f"a bug in cyberine: {error!r}. `cyberine resume` tries again."
        )
    finally:
        # With no outcome the driver is leaving, and jobs on workers go on for the next one.
        if ctx:
            await asyncio.shield(ctx.steps.close())
            await asyncio.shield(_keep_unfinished_work(ctx, workers_too=outcome is not None))
    if ctx and outcome.state != "completed":
        return await finished_landing(ctx) or outcome
    return outcome


async def _work(ctx: RunContext, wait_for_turn: WaitForTurn | None) -> RunOutcome:
    """Select, review and deliver a result. A stage that is not satisfied asks for a turn."""
    await ctx.steps.recover(workers_too=False)
    if ctx.user_only.temporal and not ctx.config.on_workers:
        await ctx.journal.notice(
            "jobs and checks stay on this machine: workers serve only a repository "
            "that shares history with `temporal.remote`"
        )
    for warning in await budget_warnings(ctx.settings, ctx.user_only):
        await ctx.journal.notice(warning)
    if ctx.config.attached and ctx.config.start != ctx.config.base:  # no ref holds that commit
        await ctx.keep("request", ctx.config.start)
    await start_run(ctx, wait_for_turn)
    if not isinstance(ctx.run, DecidedRun):
        await learn_baseline(ctx)
    elif ctx.run.feedback:
        await _watching_checkout(ctx, take_up(ctx, ctx.run.feedback))
    while True:
        if turn := ctx.run.turn:
            await _watching_checkout(ctx, take_turn(ctx, turn))
        outcome = await _select(ctx) or await _review(ctx) or await _deliver(ctx)
        if isinstance(outcome, RunOutcome):
            return outcome
        await _begin_turn(ctx, outcome)


async def _begin_turn(ctx: RunContext, turn: Turn) -> None:
    def begun(run: AdmittedRun) -> Run:
        # The user may just have picked another candidate.
        if isinstance(run, DecidedRun) and turn.name not in (
            MERGED,
            run.revision,
            run.result_work.name,
        ):
            return run
        return run.begin_turn(turn)

    await ctx.update(f"{turn.name} gets a further turn: {_CAUSES[turn.cause]}", begun)


async def _select(ctx: RunContext) -> RunOutcome | Turn | None:
    """Give the run a result, or the result its latest revision. Return None once that is so."""
    if isinstance(ctx.run, DecidedRun):
        return await _revise(ctx, ctx.run.revision) if ctx.run.revision else None
    outcome = await first_of(_watching_checkout(ctx, _run_mode(ctx)), _user_picks(ctx.journal))
    if isinstance(outcome, Selection):
        with suppress(AlreadyDecidedError):
            await record_selection(ctx.journal, outcome)
    elif outcome is None:
        await _keep_unfinished_work(ctx)
    else:
        return outcome
    return None


async def _run_mode(ctx: RunContext) -> Selection | RunOutcome | Turn:
    run, settings = ctx.run, ctx.settings
    if run.asked and run.contest:
        decider = judge if run.asked[-1] == "judge" else synthesize
        return await decider(ctx, run.contest, await recheck_amended(ctx))
    told = run.instructions[-1].name if run.instructions and not settings.manual else None
    if run.contest and told and told != MERGED:  # its rivals have not had the instruction
        return await judge(ctx, run.contest, [await check_candidate(ctx, run.candidate(told))])
    if settings.mode == "swarm":
        return await (compete(ctx, run.contest) if run.contest else swarm(ctx))
    author = run.config.follows and run.config.follows.engine
    contest = Contest(start=ctx.config.start, fleet=(author,) if author else settings.fleet)
    return await (compete if settings.mode == "compete" else fusion)(ctx, contest)


async def _revise(ctx: RunContext, name: str) -> RunOutcome | Turn | None:
    """Let work that has had a turn replace the result, if it passes."""
    work, run = await check_candidate(ctx, ctx.run.work_named(name)), ctx.decided
    if work.question:
        return ask_user(run, name, work.question)
    is_still_empty = work.commit is None and run.work == run.start_of(work)
    if work.eligible or is_still_empty:
        doubts, event = doubts_about(ctx, work), f"the result is that of turn {work.turns}"
        event = event if work.turns else "the result has the target merged into it"
        cause = "it had a further turn"
        if any(one.kind == "edited" and one not in run.doubts for one in doubts):
            cause, event = "the user edited it", "the result has the user's edits"
        await ctx.update(event, lambda run: run.as_decided().revise(work, doubts, cause))
        return None
    if turn := await repair_of(ctx, [work]):
        return turn
    why = "gave up" if work.gave_up else "fails the check" if work.commit else "left nothing"
    text = f"the last turn {why}, so the result is the one before it"
    await ctx.journal.notice(text + (f"; that turn is kept at {work.ref}" if work.ref else ""))
    # After a mere repair, the result's own doubts say what is wrong with it.
    doubt = HoldReason(kind="blocked", detail=text) if work.gave_up or run.instructions else None
    await ctx.update("the result stays", lambda run: run.as_decided().drop_revision(doubt))
    return None


async def _review(ctx: RunContext) -> Turn | None:
    """Gather the evidence on the result, and return a turn if it falls short."""
    run = ctx.decided
    await set_ref(ctx.repo.store, result_ref(run.id, FINAL), run.result)
    work, is_users_choice = run.result_work, run.land_requested or run.forced
    if not is_users_choice and (
        turn := await repair_of(ctx, [work]) or await repair_for_disputes(ctx, work)
    ):
        return turn
    if rival := _rival_that_passes_upheld_tests(run):
        cause = f"{work.name} still fails tests that the judge upheld"
        doubts, event = doubts_about(ctx, rival), f"{rival.name} wins: {cause}"
        await ctx.update(event, lambda run: run.as_decided().revise(rival, doubts, cause))
        return await _review(ctx)
    await _note_new_tests(ctx)
    if run.review_due:
        why = why_not_reviewed(ctx, is_empty=run.work == ctx.config.start)
        if why := why or ("its agent says that it is not done" if work.gave_up else None):
            await ctx.update(f"not reviewed: {why}", lambda run: run.as_decided().skip_review(why))
        else:
            await ctx.enter("in review")
            chosen = work.model_copy(update={"commit": run.work, "base": None})
            review = await ask_reviewer(ctx, chosen, run.doubts)
            event = f"review: {review.verdict}"
            await ctx.update(event, lambda run: run.as_decided().add_review(review))
    await _note_new_tests(ctx)
    verdict = ctx.decided.review
    if verdict and verdict.has_findings and ctx.run.may_repair and not is_users_choice:
        return turn_for(work.name, "review", findings=verdict.text)
    return None


def _rival_that_passes_upheld_tests(run: DecidedRun) -> Candidate | None:
    """Find a better winner than one that no repair has made pass, unless the user has had a say."""
    is_open = run.decided_by == "judge" and not (run.land_requested or run.instructions)
    is_open &= not any(doubt.kind == "edited" for doubt in run.doubts)
    if not (is_open and any(one.is_upheld_against(run.result_work.name) for one in run.disputes)):
        return None
    failing = {
        name for one in run.disputes if one.ruling in ("upheld", None) for name in one.failed_by
    }
    clean = {
        one.name: one for one in run.candidates if one.passes_cleanly and one.name not in failing
    }
    return next(map(clean.get, ranked(list(clean), run.disputes)), None)


async def _note_new_tests(ctx: RunContext) -> None:
    run = ctx.decided
    if not (run.contest and run.winner) or run.new_tests or run.land_requested:
        return
    if found := await new_tests_if_known(ctx, run.contest.start, run.result):
        event = f"the winner's new tests: {found}"
        await ctx.update(event, lambda run: run.as_decided().set_new_tests(found))


async def _deliver(ctx: RunContext) -> RunOutcome | Turn:
    proposes = ctx.settings.pull_request and not ctx.decided.land_requested
    if proposes and (ctx.decided.proposal or await has_anything_to_land(ctx)):
        return await propose(ctx)
    return await land_result(ctx)


async def _watching_checkout(ctx: RunContext, work: Coroutine[Any, Any, T]) -> T:
    """Await agents' work, and report changes to the checkout if no sandbox protects it."""
    with closing(work):
        if ctx.config.on_workers or await sandbox_for(ctx.user_only):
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


async def _user_picks(journal: Journal) -> Selection | RunOutcome | Turn | None:
    await journal.until(lambda run: isinstance(run, DecidedRun))
    return None


async def _cancellation(journal: Journal) -> RunOutcome:
    run = await journal.until(lambda run: run.cancel_requested)
    return RunOutcome(
        "cancelled", f"the user stopped it. The work is kept; `cyberine resume {run.id}` goes on."
    )
