"""Keeping known costs within the run's budget and the day's."""

import asyncio
import math
from collections.abc import Callable, Coroutine
from typing import Any

from cyberined.model.engine import OVER_BUDGET
from cyberined.model.states import Failed, StopError, Waiting
from cyberined.model.steps import JobResult, StepId
from cyberined.runs.backlogs import backlog_of
from cyberined.runs.journal import Journal
from cyberined.runs.spending import left_today, note_cost
from cyberined.system.tasks import first_of
from cyberined.workers.base import Worker
from cyberined.workers.pauses import PausedError
from cyberined.workers.progress import in_flight_steps

_POLL_SECONDS = 0.3


class Budget:
    def __init__(self, journal: Journal, worker: Worker) -> None:
        self._journal, self._worker = journal, worker
        self._at_work = 0

    async def spend_on(
        self, step_id: StepId, work: Callable[[float | None], Coroutine[Any, Any, JobResult]]
    ) -> JobResult:
        """Run a job, which is told how much of the budget is left.

        Once the budget is reached, raise when the jobs that cannot be stopped have ended.
        """
        for_run, for_today = await self._left_for_run(), left_today()
        if for_run == for_today == math.inf:
            return await work(None)
        has_reached_own_cap = False
        if (left := min(for_run, for_today)) > 0:
            self._at_work += 1
            try:
                job = await first_of(work(left), self._time_to_stop(step_id))
                if job is None:
                    await self._worker.stop(step_id)
                elif job.failure != OVER_BUDGET:
                    return job
                has_reached_own_cap = job is not None and left == for_run
            finally:
                self._at_work -= 1
        while self._at_work:
            await asyncio.sleep(_POLL_SECONDS)
        # The daily budget is not read again, as the user may have changed it in the meantime.
        if has_reached_own_cap or await self._left_for_run() <= 0:
            backlog = await backlog_of(self._journal.repo, run := self._journal.run)
            own = (self._limit or math.inf) - (run.usage.cost_usd or 0)
            is_own = backlog is None or own <= backlog.run.total_budget_left
            raise StopError(Failed(cause="budget") if is_own else Waiting(cause="budget"))
        raise PausedError("the daily budget is reached", hint="Wait for tomorrow.")

    @property
    def _limit(self) -> float | None:
        return self._journal.run.config.settings.limits.budget_usd

    async def _left_for_run(self) -> float:
        """Return what is left of the run's own budget, and of the total for its backlog."""
        run = self._journal.run
        backlog = await backlog_of(self._journal.repo, run)
        of_total = backlog.run.total_budget_left if backlog else math.inf
        if self._limit is None and of_total == math.inf:
            return math.inf
        spent = await self._spent()
        # The backlog's record counts only the jobs that have ended.
        return min((self._limit or math.inf) - spent, of_total + (run.usage.cost_usd or 0) - spent)

    async def _spent(self) -> float:
        run = self._journal.run
        recorded = {job.started for job in await self._journal.results(JobResult)}
        jobs = (one.job for one in in_flight_steps(self._journal.repo, run.id))
        unrecorded = (job for job in jobs if job and job.started not in recorded)
        return sum((job.usage for job in unrecorded), run.usage).cost_usd or 0

    async def _time_to_stop(self, step_id: StepId) -> JobResult | None:
        """Return once the budget is reached, if the job has not begun or reports its cost."""
        times_over = 0
        # Twice in a row, as many engines name their cost a moment before they end.
        while times_over < 2:
            await asyncio.sleep(_POLL_SECONDS)
            steps = in_flight_steps(self._journal.repo, step_id.run)
            own = (one.job for one in steps if one.step_id.key == step_id.key and one.at_work)
            jobs = [job for job in own if job and job.called]
            for job in jobs:
                note_cost(step_id.run, job)
            stoppable = not jobs or jobs[0].usage.cost_usd is not None
            is_over = stoppable and min(await self._left_for_run(), left_today()) <= 0
            times_over = times_over + 1 if is_over else 0
        return None
