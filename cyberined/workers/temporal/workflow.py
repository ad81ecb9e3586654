"""The workflow of one step. Workers host it on the step's own queue."""

from collections import Counter
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, TimeoutType
from temporalio.exceptions import TimeoutError as TemporalTimeoutError

from cyberined.workers.temporal.protocol import WorkflowInput

ACTIVITY = "run-step"

# The ways in which an attempt can fail.
REQUEUED = "Requeued"
"""The worker is full, or is stopping."""
DECLINED = "Declined"
"""The job could not start on that worker."""
_NEVER_STARTED = "NeverStarted"
"""The attempt went to a poll that a dead machine had left open, so nothing ran."""
_LOST = "Lost"
"""The worker failed after it took the step, so an agent may already have cost money."""

_MAX_FAILURES = {_LOST: 2, _NEVER_STARTED: 10}
_MAX_DECLINED = 3
_TRANSFER_TIME = timedelta(hours=2)
_MAX_QUEUE_TIME = timedelta(hours=12)  # for each of the two attempts


@workflow.defn(name="cyberine-step", sandboxed=False)
class StepWorkflow:
    @workflow.run
    async def run(self, args: WorkflowInput) -> None:
        failures = Counter[str]()
        while True:
            may_decline = failures[DECLINED] < _MAX_DECLINED
            try:
                return await _attempt(args.model_copy(update={"may_decline": may_decline}))
            except ActivityError as error:
                failures[kind := _kind_of(error)] += 1
                if (
                    failures[kind] == _MAX_FAILURES.get(kind)
                    or workflow.cancellation_reason() is not None
                ):
                    raise

    @workflow.query
    def is_served(self) -> bool:
        """Return True, which proves that a worker of this queue is alive, however busy."""
        return True


async def _attempt(args: WorkflowInput) -> None:
    await workflow.execute_activity(
        ACTIVITY,
        args,
        schedule_to_start_timeout=_MAX_QUEUE_TIME,
        start_to_close_timeout=timedelta(seconds=args.seconds) + _TRANSFER_TIME,
        heartbeat_timeout=timedelta(seconds=args.heartbeat_timeout),
        retry_policy=RetryPolicy(maximum_attempts=1),
        cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
    )


def _kind_of(error: ActivityError) -> str:
    match error.cause:
        case ApplicationError(type=str(kind)) if kind in (REQUEUED, DECLINED):
            return kind
        case TemporalTimeoutError(type=TimeoutType.HEARTBEAT, last_heartbeat_details=[]):
            return _NEVER_STARTED
    return _LOST
