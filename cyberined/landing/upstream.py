"""A target that is a remote's branch: waiting for the remote, and landing by a push."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from cyberined.errors import TemporaryError
from cyberined.git.branch_update import MovedError
from cyberined.git.checkout import BusyError
from cyberined.git.commits import is_ancestor
from cyberined.git.upstream import RefusedError, RemoteBranch, UnreachableError, upstream_of
from cyberined.landing.commits import HeldError
from cyberined.landing.target import move_target
from cyberined.model.names import Oid
from cyberined.model.states import Held
from cyberined.runs.context import RunContext
from cyberined.system.locks import Lock, waiting
from cyberined.system.tasks import Backoff, retrying

_MAX_PAUSE_SECONDS = 60
_MAX_UNANSWERED_PUSHES = 4
T = TypeVar("T")


async def target_tip(ctx: RunContext, max_wait: float | None = None) -> Oid | None:
    """Return the target's tip as it is now, which may take waiting for its remote."""
    config = ctx.config
    if config.remote is None:
        return await ctx.repo.branch_tip(config.target)
    return await fetch(ctx, RemoteBranch(ctx.repo, config.remote, config.target), max_wait)


async def fetch(ctx: RunContext, branch: RemoteBranch, max_wait: float | None = None) -> Oid | None:
    whom = f"{branch.remote} to answer"
    return await through_outage(ctx, branch.fetch, UnreachableError, whom, max_wait)


async def through_outage(
    ctx: RunContext,
    attempt: Callable[[], Awaitable[T]],
    outage: type[TemporaryError],
    whom: str,
    max_wait: float | None = None,
) -> T:
    """Retry a call to a remote or a forge, by default for `limits.reset_timeout`.

    Meanwhile the run shows that it is waiting for `whom`.
    """
    backoff = Backoff(max_wait or ctx.settings.limits.reset_timeout, 0.5, _MAX_PAUSE_SECONDS)
    async with waiting("waiting for the remote") as report:
        return await retrying(
            attempt, outage, backoff, report=lambda error: report(f"{whom}: {error}")
        )


async def push(
    ctx: RunContext, branch: RemoteBranch, old: Oid | None, new: Oid, *held: Lock
) -> None:
    """Move the branch, or raise `MovedError` after a lost race, or `HeldError` if it refuses."""
    for tries_left in reversed(range(_MAX_UNANSWERED_PUSHES)):
        try:
            return await branch.push(old, new, *held)
        except RefusedError as refusal:
            # A lost race, a refusal and a lost answer to a push that went through look alike.
            if (tip := await fetch(ctx, branch)) != old:
                if tip and await is_ancestor(ctx.git, new, tip):
                    return None
                raise MovedError from None
            if refusal.is_final or not tries_left:
                detail = f"the push to {branch} was refused: {refusal}"
                raise HeldError(Held(cause="push-refused", detail=detail)) from None
    return None


async def land_on_remote(ctx: RunContext, remote: str, old: Oid, new: Oid, queue: Lock) -> None:
    if await upstream_of(ctx.repo) != remote:
        raise HeldError(Held(cause="remote", detail=f"this repository no longer follows {remote}"))
    await push(ctx, RemoteBranch(ctx.repo, remote, ctx.config.target), old, new, queue)


async def follow_locally(ctx: RunContext, remote: str, queue: Lock) -> None:
    """Fast-forward the local branch to its upstream, if nothing of the user's is in the way."""
    repo, config = ctx.repo, ctx.config
    old, new = await repo.branch_tip(config.target), await repo.store.resolve(config.target_ref)
    if not (old and new and old != new and await is_ancestor(repo.git, old, new)):
        return
    try:
        with suppress(MovedError):
            reason = f"cyberine: follow {config.target_name}"
            await move_target(repo, config.target, old, new, reason, queue)
    except BusyError as error:
        await ctx.journal.notice(f"your own {config.target} stays behind until you pull: {error}")
