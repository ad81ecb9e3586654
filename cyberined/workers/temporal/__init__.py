"""Jobs and checks on other machines.

Orders and outcomes travel as commits through a git remote, whose refs alone say what is wanted and
what is done. Temporal finds a live worker for each, and carries its news and its cancellation.

This module does without Temporal's SDK, which is loaded only when the settings call for it.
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

if TYPE_CHECKING:
    from cyberined.workers.temporal.client import Dispatcher


def require_sdk() -> None:
    if find_spec("temporalio") is None:
        raise UsageError(
            "your settings have [temporal], and cyberine was installed without that extra",
            hint="Run `pipx install --force '.[temporal]'` in its clone, or take [temporal] out.",
        )


async def workers_for(repo: Repository, base: Oid, trust: UserOnlySettings) -> Temporal | None:
    """One setting covers all of a user's repositories, and none may be pushed into another."""
    if trust.temporal is None:
        return None
    require_sdk()
    try:
        if not await RetryingRemote(repo, trust.temporal.remote).shares_history_with(base):
            return None
    except GitError as error:
        raise unreadable_remote(error) from None
    from cyberined.workers.temporal.connection import Connection, UnreachableError

    with suppress(UnreachableError):  # each step waits for it, whereas a bad setting is final
        await Connection(trust.temporal).client()
    return trust.temporal


def unreadable_remote(error: GitError) -> UsageError:
    return UsageError(
        f"git cannot read `temporal.remote`: {one_line(error.output, 400)}",
        hint="Correct it in your own cyberine.toml. Git must reach it without asking for anything.",
    )


async def on_offer(settings: Temporal, offers: Iterable[str]) -> list[str]:
    from cyberined.workers.temporal.connection import Connection

    server = Connection(settings)
    return [offer for offer in offers if await server.offering(offer, patience=0)]


async def remove_step_refs(repo: Repository, run: Run, trust: UserOnlySettings) -> None:
    """Remove from the remote what workers delivered after the run had ended."""
    if trust.temporal:
        from cyberined.workers.temporal.step_refs import StepRefs

        with suppress(GitError):
            await StepRefs(RetryingRemote(repo, trust.temporal.remote), run.id, run.request).empty()


def dispatcher(
    here: LocalWorker, settings: Temporal, request: Oid, base: Oid, timeline: Timeline
) -> "Dispatcher":
    require_sdk()
    from cyberined.workers.temporal.client import Dispatcher

    return Dispatcher(here, settings, request, base, timeline)
