"""Driving a run from its current state until it is finished or waits for the user."""

import asyncio
import logging
from contextlib import suppress

from cyberined.config.files import read_user_settings
from cyberined.errors import CyberineError
from cyberined.git.checkout import uncommitted
from cyberined.git.repository import Repository
from cyberined.git.store import set_ref
from cyberined.judging.cross_test import evaluate_new_tests
from cyberined.landing.land import finished_landing, has_anything_to_land, land_result
from cyberined.lifecycle.admit import read_request
from cyberined.lifecycle.finish import ResultChangedError, finish, notify, reporting_if_unrecorded
from cyberined.lifecycle.prerequisites import start_after
from cyberined.lifecycle.pull_request import open_pull_request
from cyberined.model.names import CLAIMS, FINAL, result_ref
from cyberined.model.run import AdmittedRun, AlreadyDecidedError, DecidedRun, Run
from cyberined.model.selection import Contest, RunOutcome, Selection
from cyberined.modes.compete import compete, judge
from cyberined.modes.fusion import fusion, synthesize
from cyberined.modes.swarm import review_escalated, swarm
from cyberined.runs.context import RunContext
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
_log = logging.getLogger(__name__)


async def drive(journal: Journal) -> Run:
    """Drive a run until it is no longer active. The caller holds the run's lock.

    If this is cancelled, the run stays as it is, to be resumed.
    """
    run = await journal.refresh()
    await set_ref(journal.repo.store, CLAIMS + run.id, run.request)
    while journal.run.active:
        is_refused = not isinstance(run, AdmittedRun)
        outcome = RunOutcome("failed", str(run.reason)) if is_refused else await _attempt(journal)
        with suppress(ResultChangedError), reporting_if_unrecorded(journal, outcome):
            await finish(journal, outcome)
            await notify(journal)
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


async def record_selection(journal: Journal, selection: Selection) -> None:
    """Give the run its result. This is one compare-and-swap, whoever has chosen."""
    chosen = f"{selection.winner} wins" if selection.winner else "the result is chosen"
    event = f"{chosen}: {selection.explanation}"
    await journal.update(event, lambda run: run.as_admitted().decide(selection))


async def _attempt(journal: Journal) -> RunOutcome:
    """Work on the run until it has an outcome. An error or a cancellation is one too."""
    run_id, ctx, outcome = journal.run.id, None, None
    try:
        ctx = await context_of(journal)
        if journal.run.cancel_requested:
            outcome = await _cancellation(journal)
        else:
            outcome = await first_of(_work(ctx), _cancellation(journal))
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
            await asyncio.shield(_keep_unfinished_work(ctx, workers_too=outcome is not None))
    if ctx and outcome.state != "completed":
        return await finished_landing(ctx) or outcome
    return outcome


async def _work(ctx: RunContext) -> RunOutcome:
    await ctx.steps.recover(workers_too=False)
    if ctx.user_only.temporal and not ctx.config.on_workers:
        await ctx.journal.notice(
            "jobs and checks stay on this machine: workers serve only a repository "
            "that shares history with `temporal.remote`"
        )
    if ctx.config.after:
        await start_after(ctx)
    if not isinstance(ctx.run, DecidedRun):
        outcome = await first_of(_run_mode_watching_checkout(ctx), _user_picks(ctx.journal))
        if isinstance(outcome, RunOutcome):
            return outcome
        if outcome:
            with suppress(AlreadyDecidedError):
                await record_selection(ctx.journal, outcome)
        else:
            await _keep_unfinished_work(ctx)
    run = ctx.decided
    await set_ref(ctx.repo.store, result_ref(run.id, FINAL), run.result)
    if run.contest and run.winner and run.new_tests is None:
        found = await evaluate_new_tests(ctx, run.contest.start, run.result)
        event = f"the winner's new tests: {found}"
        await ctx.update(event, lambda run: run.as_decided().set_new_tests(found))
    if ctx.settings.pull_request and not run.land_requested and await has_anything_to_land(ctx):
        return await open_pull_request(ctx)
    return await land_result(ctx)


async def _run_mode(ctx: RunContext) -> Selection | RunOutcome:
    run, settings = ctx.run, ctx.settings
    if run.asked and run.contest:
        decider = judge if run.asked[-1] == "judge" else synthesize
        return await review_escalated(ctx, await decider(ctx, run.contest, run.candidates))
    if settings.mode == "swarm":
        return await swarm(ctx)
    contest = Contest(start=ctx.config.start, fleet=settings.fleet)
    return await (compete if settings.mode == "compete" else fusion)(ctx, contest)


async def _run_mode_watching_checkout(ctx: RunContext) -> Selection | RunOutcome:
    """Run the mode, and report changes to the checkout if no sandbox protects it."""
    if ctx.config.on_workers or await sandbox_for(ctx.user_only):
        return await _run_mode(ctx)
    before = await _snapshot_checkout(ctx.repo)
    outcome = await _run_mode(ctx)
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


async def _user_picks(journal: Journal) -> Selection | RunOutcome | None:
    await journal.until(lambda run: isinstance(run, DecidedRun))
    return None


async def _cancellation(journal: Journal) -> RunOutcome:
    run = await journal.until(lambda run: run.cancel_requested)
    return RunOutcome(
        "cancelled", f"the user stopped it. The work is kept; `cyberine resume {run.id}` goes on."
    )
