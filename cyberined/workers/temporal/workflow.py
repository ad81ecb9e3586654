"""The workflow of one step. Workers host it on the step's own queue."""

from collections import Counter
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, TimeoutType
from temporalio.exceptions import TimeoutError as TemporalTimeoutError

from cyberined.workers.temporal.protocol import WorkflowInput

ACTIVITY = "carry-out"

# The ways in which a try can fail.
HANDED_BACK = "HandedBack"
"""The worker is full, or is stopping."""
DECLINED = "Declined"
"""The job could not start on that worker."""
_UNHEARD = "Unheard"
"""It went to a poll that a dead machine had left open, so nothing ran."""
_LOST = "Lost"
"""An agent may have been paid for it."""

_MOST = {_LOST: 2, _UNHEARD: 10}
_MAX_DECLINED = 3
_FOR_TRANSFERS = timedelta(hours=2)
_MAX_QUEUING = timedelta(hours=12)  # for each of the two tries


@workflow.defn(name="cyberine-step", sandboxed=False)
class StepWorkflow:
    @workflow.run
    async def run(self, call: WorkflowInput) -> None:
        failures = Counter[str]()
        while True:
            may_decline = failures[DECLINED] < _MAX_DECLINED
            try:
                return await _try(call.model_copy(update={"may_decline": may_decline}))
            except ActivityError as error:
                failures[kind := _kind_of(error)] += 1
                if failures[kind] == _MOST.get(kind) or workflow.cancellation_reason() is not None:
                    raise

    @workflow.query
    def is_served(self) -> bool:
        """Only a live worker of this queue can answer, and it does so however busy it is."""
        return True


async def _try(call: WorkflowInput) -> None:
    await workflow.execute_activity(
        ACTIVITY,
        call,
        schedule_to_start_timeout=_MAX_QUEUING,
        start_to_close_timeout=timedelta(seconds=call.seconds) + _FOR_TRANSFERS,
        heartbeat_timeout=timedelta(seconds=call.heartbeat_timeout),
        retry_policy=RetryPolicy(maximum_attempts=1),
        cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
    )


def _kind_of(error: ActivityError) -> str:
    match error.cause:
        case ApplicationError(type=str(kind)) if kind in (HANDED_BACK, DECLINED):
            return kind
        case TemporalTimeoutError(type=TimeoutType.HEARTBEAT, last_heartbeat_details=[]):
            return _UNHEARD
    return _LOST
