"""The connection to Temporal."""

import asyncio
import logging
import os
import re
import time
from collections.abc import Awaitable, Callable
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
_POLLS_RECUR_WITHIN = timedelta(seconds=90)  # a poll is held open for a minute
_REFUSALS = frozenset(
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
        self._is_away = False

    async def ask(self, call: Callable[[Client], Awaitable[T]], *, patience: float) -> T:
        """Make the call, again and again for `patience` seconds while the server is away."""
        deadline, name = time.monotonic() + patience, f"Temporal at {self.settings.address}"
        while True:
            try:
                async with asyncio.timeout(_CALL_SECONDS):
                    answer = await call(await self._connected())
            except (RPCError, ConnectionError, TimeoutError) as error:
                if isinstance(error, RPCError) and error.status in _REFUSALS:
                    raise UsageError(
                        f"{name} refused: {one_line(error.message)}",
                        hint="Fix [temporal] in your own cyberine.toml, and try again.",
                    ) from None
                if time.monotonic() >= deadline:
                    raise UnreachableError(
                        f"{name} cannot be reached: {_cause(error)}",
                        hint="Start it, or fix [temporal] in your own cyberine.toml.",
                    ) from None
                if not self._is_away:
                    _log.warning("waiting for %s: %s", name, _cause(error))
                self._is_away = True
                await asyncio.sleep(1)
            else:
                self._is_away = False
                return answer

    async def client(self) -> Client:
        """One that the server has been seen to accept, namespace and all."""
        await self.offering(CHECKS, patience=0)
        return await self._connected()

    async def offering(self, offer: str, *, patience: float) -> list[str]:
        """The workers that were alive a minute or so ago. Busy ones poll for workflows too."""
        request = DescribeTaskQueueRequest(
            namespace=self.settings.namespace,
            task_queue=TaskQueue(name=queue_for(offer)),
            task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,
        )
        queue = await self.ask(
            lambda client: client.workflow_service.describe_task_queue(request), patience=patience
        )
        since = now() - _POLLS_RECUR_WITHIN
        alive = (one for one in queue.pollers if one.last_access_time.ToDatetime(UTC) > since)
        return sorted({poller.identity for poller in alive})

    async def _connected(self) -> Client:
        async with self._connecting:
            self._client = self._client or await _connect(self.settings)
        return self._client


async def _connect(settings: Temporal) -> Client:
    tls = TLSConfig(
        server_root_ca_cert=_content(settings.server_ca),
        domain=settings.server_name,
        client_cert=_content(settings.client_cert),
        client_private_key=_content(settings.client_key),
    )
    api_key = _api_key(settings.api_key_env) if settings.api_key_env else None
    try:
        return await Client.connect(
            settings.address,
            namespace=settings.namespace,
            tls=tls if settings.uses_tls else False,
            api_key=api_key,
            data_converter=pydantic_data_converter,
            retry_config=RetryConfig(max_retries=1),  # `ask` has the caller's own deadline
            runtime=_quiet_runtime(),
        )
    except RuntimeError as error:  # the SDK has no type of its own for this
        raise ConnectionError(str(error)) from None


def _cause(error: Exception) -> str:
    """The SDK passes on a dump of nested Rust errors, of which the innermost tells."""
    inner = re.findall(r'(?:message|error): "?([^"{}]+?)"? }', str(error))
    return one_line(inner[-1] if inner else str(error)) or "no answer"


@cache
def _quiet_runtime() -> Runtime:
    """The default one prints each failed call into the live view and among the results."""
    return Runtime(telemetry=TelemetryConfig(logging=None))


def _api_key(variable: str) -> str:
    if key := os.environ.get(variable, "").strip():
        return key
    raise UsageError(
        f"{variable} is not set, and `temporal.api_key_env` names it", hint="Set it to the API key."
    )


def _content(setting: str | None) -> bytes | None:
    try:
        return user_path(setting).read_bytes() if setting else None
    except OSError as error:
        raise UsageError(
            f"cannot read {error.filename}, which [temporal] names: {error.strerror}",
            hint="Check the path.",
        ) from None
