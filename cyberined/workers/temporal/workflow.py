"""The workflow of one step. Workers host it on the step's own queue."""

from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError

from cyberined.workers.temporal.messages import Call

ACTIVITY = "carry-out"
HANDED_BACK = "HandedBack"
"""The type of failure by which a worker that is full, or is stopping, leaves a step to another."""

_ATTEMPTS = 2
_FOR_TRANSFERS = timedelta(hours=2)
_LONGEST_QUEUING = timedelta(days=1)


@workflow.defn(name="cyberine-step", sandboxed=False)
class StepWorkflow:
    @workflow.run
    async def run(self, call: Call) -> None:
        while True:
            try:
                await workflow.execute_activity(
                    ACTIVITY,
                    call,
                    schedule_to_start_timeout=_LONGEST_QUEUING,
                    start_to_close_timeout=timedelta(seconds=call.seconds) + _FOR_TRANSFERS,
                    heartbeat_timeout=timedelta(seconds=call.heartbeat_timeout),
                    retry_policy=RetryPolicy(maximum_attempts=_ATTEMPTS),
                    cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
                )
                return
            except ActivityError as error:
                cause = error.cause
                if not (isinstance(cause, ApplicationError) and cause.type == HANDED_BACK):
                    raise

    @workflow.query
    def is_served(self) -> bool:
        """Only a live worker of this queue can answer, and it does so however busy it is."""
        return True
