"""Running jobs and checks on other machines.

Requests and responses travel as commits through a git remote, whose refs alone say what is wanted
and what is done. Temporal finds a live worker, and carries heartbeats and cancellation.

Temporal's SDK is optional, so the modules that need it are imported inside the functions here.
"""

from collections.abc import Iterable
from contextlib import suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING

from cyberined.errors import UsageError
from cyberined.git.command import GitError
from cyberined.git.remote import RetryingRemote
from cyberined.git.repository import Repository
from cyberined.model.names import Oid
from cyberined.model.run import Run
from cyberined.model.settings import Temporal, UserOnlySettings
from cyberined.text import one_line
from cyberined.workers.base import Timeline
from cyberined.workers.local import LocalWorker
from cyberined.workers.temporal.protocol import StepRefs

if TYPE_CHECKING:
    from cyberined.workers.temporal.dispatcher import Dispatcher


def require_sdk() -> None:
    if find_spec("temporalio") is None:
        raise UsageError(
            "your settings have [temporal], and cyberine was installed without that extra",
            hint="Run `pipx install --force '.[temporal]'` in its clone, or take [temporal] out.",
        )


async def temporal_settings_for(
    repo: Repository, base: Oid, user_only: UserOnlySettings
) -> Temporal | None:
    """Return the Temporal settings, or None if this repository's steps must run locally.

    One setting covers all of a user's repositories, and none may be pushed into another's remote.
    """
    if user_only.temporal is None:
        return None
    require_sdk()
    try:
        if not await RetryingRemote(repo, user_only.temporal.remote).shares_history_with(base):
            return None
    except GitError as error:
        raise unreadable_remote(error) from None
    from cyberined.workers.temporal.connection import Connection, UnreachableError

    with suppress(UnreachableError):  # steps wait for the server; only bad settings fail here
        await Connection(user_only.temporal).client()
    return user_only.temporal


def unreadable_remote(error: GitError) -> UsageError:
    return UsageError(
        f"git cannot read `temporal.remote`: {one_line(error.output, 400)}",
        hint="Correct it in your own cyberine.toml. Git must reach it without asking for anything.",
    )


async def available_capabilities(settings: Temporal, capabilities: Iterable[str]) -> list[str]:
    """Return each of `capabilities` that some live worker has."""
    from cyberined.workers.temporal.connection import Connection

    connection = Connection(settings)
    return [
        capability
        for capability in capabilities
        if await connection.workers_with(capability, timeout=0)
    ]


async def remove_step_refs(repo: Repository, run: Run, user_only: UserOnlySettings) -> None:
    """Remove from the remote what workers delivered after the run had ended."""
    if user_only.temporal:
        with suppress(GitError):
            remote = RetryingRemote(repo, user_only.temporal.remote)
            await StepRefs(remote, run.id, run.request).delete_responses()


def create_dispatcher(
    local: LocalWorker,
    settings: Temporal,
    request: Oid,
    base: Oid,
    timeline: Timeline | None = None,
) -> "Dispatcher":
    require_sdk()
    from cyberined.workers.temporal.dispatcher import Dispatcher

    return Dispatcher(local, settings, request, base, timeline)
