"""Driving a run from wherever it stands to where it rests."""

import asyncio
import logging
from contextlib import suppress

from cyberined.config.files import read_user_settings
from cyberined.errors import CyberineError
from cyberined.git.store import set_ref
from cyberined.judging.cross_examination import weigh_new_tests
from cyberined.landing.land import deliver, finished_landing, has_anything_to_land
from cyberined.landing.mover import mover_at_the_ready
from cyberined.model.decision import Choice, Ending
from cyberined.model.names import CLAIMS, FINAL, result_ref
from cyberined.model.run import Run
from cyberined.modes.dispatch import decide
from cyberined.operations.conclusion import OvertakenError, conclude
from cyberined.operations.notification import notify
from cyberined.operations.prerequisite import start_after
from cyberined.operations.pull_request import propose
from cyberined.operations.requests import read_request
from cyberined.operations.unrecorded import reporting_if_unrecorded
from cyberined.runs.bystander import look_at_checkout, notice_of
from cyberined.runs.journal import Journal
from cyberined.runs.steps import Steps
from cyberined.system.tasks import first_of
from cyberined.workers.checkout_files import secrets_of
from cyberined.workers.sandbox import sandbox_for

_log = logging.getLogger(__name__)


class AlreadyDecidedError(CyberineError):
    def __init__(self, run: Run) -> None:
        super().__init__(
            f"run {run.id} is already decided" + (f", for {run.winner}" if run.winner else ""),
            hint=f"See `cyberine show {run.id}`.",
        )


async def steps_of(journal: Journal) -> Steps:
    _, request = await read_request(journal.repo.store, journal.run.request, admitted=True)
    trust = read_user_settings().trust
    journal.secrets = await secrets_of(journal.repo, trust)
    return Steps(journal, request, trust)


async def drive(journal: Journal) -> Run:
    """The caller holds the wheel. If this is cancelled, the run stays as it is, to be resumed."""
    run = await journal.refresh()
    await set_ref(journal.repo.store, CLAIMS + run.id, run.request)
    while journal.run.active:
        ending = await _ending(journal) if run.brief else Ending("failed", str(run.reason))
        with suppress(OvertakenError), reporting_if_unrecorded(journal, ending):
            await conclude(journal, ending)
            await notify(journal)
    return journal.run


async def settle(journal: Journal, choice: Choice) -> None:
    """The one compare-and-swap that gives a run its result, whoever has chosen."""

    def decided(run: Run) -> Run:
        if run.result:
            raise AlreadyDecidedError(run)
        return run.with_(**vars(choice), state="judging", reason=None, work=choice.result)

    chosen = f"{choice.winner} wins" if choice.winner else "the result is chosen"
    await journal.update(f"{chosen}: {choice.explanation}", decided)


async def _ending(journal: Journal) -> Ending:
    run_id, steps, ending = journal.run.id, None, None
    try:
        steps = await steps_of(journal)
        if journal.run.cancel_requested:
            ending = await _cancellation(journal)
        else:
            with mover_at_the_ready():
                ending = await first_of(_carry_out(steps), _cancellation(journal))
    except CyberineError as error:
        ending = Ending("failed", error.in_full())
    except OSError as error:
        ending = Ending("failed", f"{error}. Mend that, then run `cyberine resume {run_id}`.")
    except Exception as error:
        _log.exception("run %s met a bug in cyberine", run_id)
        ending = Ending("failed", f"a bug in cyberine: {error!r}. `cyberine resume` tries again.")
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


async def _carry_out(steps: Steps) -> Ending:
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
        outcome = await first_of(_decide_watchfully(steps), _a_person_decides(journal))
        if isinstance(outcome, Ending):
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
        return await propose(steps)
    return await deliver(steps)


async def _decide_watchfully(steps: Steps) -> Choice | Ending:
    if steps.brief.on_workers or await sandbox_for(steps.trust):
        return await decide(steps)
    before = await look_at_checkout(steps.repo)
    outcome = await decide(steps)
    if notice := notice_of(before, await look_at_checkout(steps.repo)):
        await steps.journal.notice(notice)
    return outcome


async def _a_person_decides(journal: Journal) -> Choice | Ending | None:
    await journal.until(lambda run: run.result)
    return None


async def _cancellation(journal: Journal) -> Ending:
    run = await journal.until(lambda run: run.cancel_requested)
    return Ending(
        "cancelled", f"a person stopped it. The work is kept; `cyberine resume {run.id}` goes on."
    )
