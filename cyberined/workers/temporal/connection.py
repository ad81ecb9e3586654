"""The connection to Temporal."""

import asyncio
import logging
import math
import os
import re
import time
from collections.abc import Awaitable, Callable, Iterable
from datetime import UTC, timedelta
from functools import cache
from typing import TypeVar

from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.client import Client
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.runtime import Runtime, TelemetryConfig
from temporalio.service import RetryConfig, RPCError, RPCStatusCode, TLSConfig

from cyberined.errors import UsageError
from cyberined.model.base import now
from cyberined.model.settings import Temporal
from cyberined.system.files import user_path
from cyberined.text import one_line
from cyberined.workers.temporal.protocol import CHECKS, queue_for

T = TypeVar("T")

_log = logging.getLogger(__name__)

_CALL_SECONDS = 10
_LISTING_POLL_SECONDS = 0.1
_MAX_POLL_AGE = timedelta(seconds=90)  # a poll is held open for a minute
_PERMANENT_ERRORS = frozenset(
    {
        RPCStatusCode.INVALID_ARGUMENT,
        RPCStatusCode.NOT_FOUND,
        RPCStatusCode.PERMISSION_DENIED,
        RPCStatusCode.UNAUTHENTICATED,
        RPCStatusCode.UNIMPLEMENTED,
    }
)


class UnreachableError(UsageError):
    pass


class Connection:
    def __init__(self, settings: Temporal) -> None:
        self.settings = settings
        self._client: Client | None = None
        self._connecting = asyncio.Lock()
        self._is_unreachable = False

    async def request(self, rpc: Callable[[Client], Awaitable[T]], *, timeout: float) -> T:
        """Call the server, and retry for `timeout` seconds while it is unreachable."""
        deadline, name = time.monotonic() + timeout, f"Temporal at {self.settings.address}"
        while True:
            try:
                async with asyncio.timeout(_CALL_SECONDS):
                    answer = await rpc(await self._connected())
            except (RPCError, ConnectionError, TimeoutError) as error:
                if isinstance(error, RPCError) and error.status in _PERMANENT_ERRORS:
                    raise UsageError(
                        f"{name} refused: {one_line(error.message)}",
                        hint="Fix [temporal] in your own cyberine.toml, and try again.",
                    ) from None
                if time.monotonic() >= deadline:
                    raise UnreachableError(
                        f"{name} cannot be reached: {_cause(error)}",
                        hint="Start it, or fix [temporal] in your own cyberine.toml.",
                    ) from None
                if not self._is_unreachable:
                    _log.warning("waiting for %s: %s", name, _cause(error))
                self._is_unreachable = True
                await asyncio.sleep(1)
            else:
                self._is_unreachable = False
                return answer

    async def client(self) -> Client:
        """Return a client, once the server has accepted its credentials and its namespace."""
        await self.workers_with(CHECKS, timeout=0)
        return await self._connected()

    async def workers_with(self, capability: str, *, timeout: float) -> list[str]:
        """Return the workers that polled for this capability lately. Busy workers poll too."""
        request = DescribeTaskQueueRequest(
            namespace=self.settings.namespace,
            task_queue=TaskQueue(name=queue_for(capability)),
            task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,
        )
        queue = await self.request(
            lambda client: client.workflow_service.describe_task_queue(request), timeout=timeout
        )
        since = now() - _MAX_POLL_AGE
        alive = (poll for poll in queue.pollers if poll.last_access_time.ToDatetime(UTC) > since)
        return sorted({poll.identity for poll in alive})

    async def until_listed(self, worker: str, capabilities: Iterable[str]) -> None:
        """Wait until drivers can find a worker, which is when it has polled for each capability."""
        for capability in capabilities:
            while worker not in await self.workers_with(capability, timeout=math.inf):
                await asyncio.sleep(_LISTING_POLL_SECONDS)

    async def _connected(self) -> Client:
        async with self._connecting:
            self._client = self._client or await _connect(self.settings)
        return self._client


async def _connect(settings: Temporal) -> Client:
    tls = TLSConfig(
        server_root_ca_cert=_read_file(settings.server_ca),
        domain=settings.server_name,
        client_cert=_read_file(settings.client_cert),
        client_private_key=_read_file(settings.client_key),
    )
    api_key = _api_key(settings.api_key_env) if settings.api_key_env else None
    try:
        return await Client.connect(
            settings.address,
            namespace=settings.namespace,
            tls=tls if settings.uses_tls else False,
            api_key=api_key,
            data_converter=pydantic_data_converter,
            retry_config=RetryConfig(max_retries=1),  # `request` has the caller's own deadline
            runtime=_quiet_runtime(),
        )
    except RuntimeError as error:  # the SDK has no type of its own for this
        raise ConnectionError(str(error)) from None


def _cause(error: Exception) -> str:
    """Extract the innermost message from the SDK's dump of nested Rust errors."""
    inner = re.findall(r'(?:message|error): "?([^"{}]+?)"? }', str(error))
    return one_line(inner[-1] if inner else str(error)) or "no answer"


@cache
def _quiet_runtime() -> Runtime:
    """Return a runtime that does not log, as the default one prints into the live view."""
    return Runtime(telemetry=TelemetryConfig(logging=None))


def _api_key(variable: str) -> str:
    if key := os.environ.get(variable, "").strip():
        return key
    raise UsageError(
        f"{variable} is not set, and `temporal.api_key_env` names it", hint="Set it to the API key."
    )


def _read_file(setting: str | None) -> bytes | None:
    try:
        return user_path(setting).read_bytes() if setting else None
    except OSError as error:
        raise UsageError(
            f"cannot read {error.filename}, which [temporal] names: {error.strerror}",
            hint="Check the path.",
        ) from None
