"""Driving a run from its current state until it is finished or waits for the user."""

import asyncio
import logging
from contextlib import suppress

from cyberined.config.files import read_user_settings
from cyberined.errors import CyberineError
from cyberined.git.checkout import uncommitted
from cyberined.git.repository import Repository
from cyberined.git.store import set_ref
from cyberined.judging.cross_test import weigh_new_tests
from cyberined.landing.land import finished_landing, has_anything_to_land, land_result
from cyberined.lifecycle.admit import read_request
from cyberined.lifecycle.finish import ResultChangedError, finish, notify, reporting_if_unrecorded
from cyberined.lifecycle.prerequisites import start_after
from cyberined.lifecycle.pull_request import open_pull_request
from cyberined.model.candidates import Contest
from cyberined.model.decision import RunOutcome, Selection
from cyberined.model.names import CLAIMS, FINAL, result_ref
from cyberined.model.run import Run
from cyberined.modes.compete import compete, judge
from cyberined.modes.fusion import fusion, synthesize
from cyberined.modes.swarm import review_escalated, swarm
from cyberined.runs.journal import Journal
from cyberined.runs.steps import Steps
from cyberined.system.tasks import first_of
from cyberined.text import abbreviate_list, escape_controls
from cyberined.workspace.checkout_files import secrets_of
from cyberined.workspace.sandbox import sandbox_for

CheckoutSnapshot = dict[str, tuple[int, int] | None]
_log = logging.getLogger(__name__)


async def decide(steps: Steps) -> Selection | RunOutcome:
    run, settings = steps.run, steps.settings
    if run.asked and run.contest:
        decider = judge if run.asked[-1] == "judge" else synthesize
        return await review_escalated(steps, await decider(steps, run.contest, run.candidates))
    if settings.mode == "swarm":
        return await swarm(steps)
    contest = Contest(start=steps.brief.start, fleet=settings.fleet)
    return await (compete if settings.mode == "compete" else fusion)(steps, contest)


async def snapshot_checkout(repo: Repository) -> CheckoutSnapshot:
    if repo.checkout is None:
        return {}
    seen: CheckoutSnapshot = {}
    for path in await uncommitted(repo.git):
        seen[path] = None
        with suppress(OSError):
            status = (repo.checkout / path).lstat()
            seen[path] = (status.st_mtime_ns, status.st_size)
    return seen


def describe_checkout_changes(before: CheckoutSnapshot, after: CheckoutSnapshot) -> str | None:
    """The user's own edits look just the same, so this is told and nothing is reverted."""
    changed = sorted(path for path, _ in after.items() - before.items())
    if not changed:
        return None
    return escape_controls(
        f"your checkout changed while agents worked without a sandbox: {abbreviate_list(changed)}. "
        "If that was not you, it was one of them."
    )


class AlreadyDecidedError(CyberineError):
    def __init__(self, run: Run) -> None:
        super().__init__(
            f"run {run.id} is already decided" + (f", for {run.winner}" if run.winner else ""),
            hint=f"See `cyberine show {run.id}`.",
        )


async def steps_of(journal: Journal) -> Steps:
    _, request = await read_request(journal.repo.store, journal.run.request, admitted=True)
    trust = read_user_settings().user_only
    journal.secrets = await secrets_of(journal.repo, trust)
    return Steps(journal, request, trust)


async def drive(journal: Journal) -> Run:
    """Drive a run until it is no longer active. The caller holds the run's lock.

    If this is cancelled, the run stays as it is, to be resumed.
    """
    run = await journal.refresh()
    await set_ref(journal.repo.store, CLAIMS + run.id, run.request)
    while journal.run.active:
        ending = await _ending(journal) if run.brief else RunOutcome("failed", str(run.reason))
        with suppress(ResultChangedError), reporting_if_unrecorded(journal, ending):
            await finish(journal, ending)
            await notify(journal)
    return journal.run


async def settle(journal: Journal, choice: Selection) -> None:
    """The one compare-and-swap that gives a run its result, whoever has chosen."""

    def decided(run: Run) -> Run:
        if run.result:
            raise AlreadyDecidedError(run)
        return run.with_(**vars(choice), state="judging", reason=None, work=choice.result)

    chosen = f"{choice.winner} wins" if choice.winner else "the result is chosen"
    await journal.update(f"{chosen}: {choice.explanation}", decided)


async def _ending(journal: Journal) -> RunOutcome:
    run_id, steps, ending = journal.run.id, None, None
    try:
        steps = await steps_of(journal)
        if journal.run.cancel_requested:
            ending = await _cancellation(journal)
        else:
            ending = await first_of(_carry_out(steps), _cancellation(journal))
    except CyberineError as error:
        ending = RunOutcome("failed", error.in_full())
    except OSError as error:
        ending = RunOutcome("failed", f"{error}. Fix that, then run `cyberine resume {run_id}`.")
    except Exception as error:
        _log.exception("run %s met a bug in cyberine", run_id)
        ending = RunOutcome(
            "failed", f"a bug in cyberine: {error!r}. `cyberine resume` tries again."
        )
    finally:
        # With no ending the driver is leaving, and jobs on workers go on for the next one.
        if steps:
            await asyncio.shield(_keep_unfinished_work(steps, workers_too=ending is not None))
    if steps and ending.state != "completed":
        return await finished_landing(steps) or ending
    return ending


async def _keep_unfinished_work(steps: Steps, *, workers_too: bool = True) -> None:
    """Work that git cannot take stays where it is, and must not keep the run from ending."""
    try:
        await steps.recover(workers_too=workers_too)
    except CyberineError as error:
        await steps.journal.notice(str(error))


async def _carry_out(steps: Steps) -> RunOutcome:
    journal = steps.journal
    await steps.recover(workers_too=False)
    if steps.trust.temporal and not steps.brief.on_workers:
        await journal.notice(
            "jobs and checks stay on this machine: workers serve only a repository "
            "that shares history with `temporal.remote`"
        )
    if steps.brief.after:
        await start_after(steps)
    if steps.run.result is None:
        outcome = await first_of(_decide_watchfully(steps), _user_decides(journal))
        if isinstance(outcome, RunOutcome):
            return outcome
        if outcome:
            with suppress(AlreadyDecidedError):
                await settle(journal, outcome)
        else:
            await _keep_unfinished_work(steps)
    result = steps.run.result
    assert result
    await set_ref(steps.repo.store, result_ref(steps.run.id, FINAL), result)
    if (contest := steps.run.contest) and steps.run.winner and steps.run.new_tests is None:
        weight = await weigh_new_tests(steps, contest.start, result)
        await journal.set(f"the winner's new tests: {weight}", new_tests=weight)
    proposes = steps.settings.pull_request and not steps.run.land_requested
    if proposes and await has_anything_to_land(steps):
        return await open_pull_request(steps)
    return await land_result(steps)


async def _decide_watchfully(steps: Steps) -> Selection | RunOutcome:
    if steps.brief.on_workers or await sandbox_for(steps.trust):
        return await decide(steps)
    before = await snapshot_checkout(steps.repo)
    outcome = await decide(steps)
    if notice := describe_checkout_changes(before, await snapshot_checkout(steps.repo)):
        await steps.journal.notice(notice)
    return outcome


async def _user_decides(journal: Journal) -> Selection | RunOutcome | None:
    await journal.until(lambda run: run.result)
    return None


async def _cancellation(journal: Journal) -> RunOutcome:
    run = await journal.until(lambda run: run.cancel_requested)
    return RunOutcome(
        "cancelled", f"the user stopped it. The work is kept; `cyberine resume {run.id}` goes on."
    )
