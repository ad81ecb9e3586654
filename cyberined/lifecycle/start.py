"""Starting a run: once others have landed and the queue has room, and from the target's tip."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial

from cyberined.errors import CyberineError
from cyberined.git.commits import commit_tree, graft, is_ancestor
from cyberined.git.repository import Repository
from cyberined.landing.commits import unrecorded_landing
from cyberined.landing.prerequisites import register_as_dependant, with_prerequisites
from cyberined.landing.upstream import target_tip
from cyberined.lifecycle.blockers import wait_for_blockers
from cyberined.lifecycle.forge import head_remote_for, through_forge_outage
from cyberined.model.base import evolve, now
from cyberined.model.names import Oid, RunId
from cyberined.model.run import Run
from cyberined.model.run_config import RunConfig
from cyberined.model.run_json import UnreadableRunError
from cyberined.model.states import Failed, StopError, Waiting
from cyberined.model.wording import reason_of
from cyberined.runs.context import RunContext
from cyberined.runs.journal import Journal
from cyberined.runs.liveness import driver_of
from cyberined.runs.lookup import all_current, target_has_changes
from cyberined.system.locks import waiting
from cyberined.text import abbreviate_list, one_line

_MAX_WAIT_HOURS = 72
_POLL_SECONDS = 0.5


WaitInQueue = Callable[[Run], Awaitable[bool]]
"""Returns when the daemon's queue lets the run go on, and says whether it had to wait."""


async def start_run(ctx: RunContext, wait_in_queue: WaitInQueue | None) -> None:
    if ctx.run.item and ctx.run.item.needs is None:  # a command has made it active out of turn
        raise StopError(Waiting())
    if others := ctx.config.after:
        await _all_landed(ctx, others)
        freed = evolve(ctx.config, after=(), starts_at_tip=True)
        await ctx.update(f"{abbreviate_list(others)} landed", lambda run: run.admit(freed))
    has_waited = wait_in_queue and await wait_in_queue(ctx.run)
    while await wait_for_blockers(ctx):
        if wait_in_queue:
            await wait_in_queue(ctx.run)
    if ctx.config.starts_at_tip or (has_waited and await _is_behind(ctx)):
        if ctx.settings.pull_request and (remote := ctx.config.remote):
            await through_forge_outage(
                ctx, partial(head_remote_for, ctx.repo, remote, ctx.config.target)
            )
        await _move_to_tip(ctx)


async def _is_behind(ctx: RunContext) -> bool:
    """Say whether the target has moved on from the base of a run that has no work to lose."""
    run, config = ctx.run, ctx.config
    if run.started or run.steps or config.start != config.base:
        return False
    tip = await ctx.repo.store.resolve(config.target_ref)
    return bool(tip and tip != config.base and await is_ancestor(ctx.git, config.base, tip))


async def _move_to_tip(ctx: RunContext) -> None:
    git, config, target = ctx.git, ctx.config, ctx.config.target_name
    began, tip = now(), await target_tip(ctx)
    if tip is None:
        raise CyberineError(f"the branch {target} is gone", hint="Restore it, then resume.")
    if ctx.run.attempt == 1 and (found := await unrecorded_landing(git, ctx.run, tip)):
        raise StopError(Failed(cause="landed-before", detail=found[:12]))
    if ctx.run.item:
        await _start_item(ctx, tip, began)
        return
    if config.remote and not await is_ancestor(git, config.base, tip):
        await ctx.journal.notice(f"commits that are not on {target} are not part of the request")
    start = config.start if tip == config.base else tip
    if tip != config.base != config.start:  # the request's own changes come along
        merged = await ctx.steps.merge_trees(await graft(git, tip, config.base), config.start)
        if merged.conflicts:
            raise CyberineError(
                f"the request's own changes conflict with {target} "
                f"in {abbreviate_list(merged.conflicts)}",
                hint="Make the request again, from the new tip.",
            )
        start = await commit_tree(git, merged.tree, [tip], f"{ctx.request.title}\n")
        await ctx.keep("request", start)
    moved = evolve(config, base=tip, start=start, starts_at_tip=False)
    await ctx.update(f"it starts from {target} at {tip[:12]}", lambda run: run.admit(moved))


async def _start_item(ctx: RunContext, tip: Oid, began: datetime) -> None:
    base, below = await with_prerequisites(ctx, tip)
    event = f"it starts from {ctx.config.target_name} at {tip[:12]}"
    if below:
        await ctx.keep("base", base)
        event += f", with the work of {abbreviate_list([one.run for one in below])}"
    await ctx.update(event, lambda run: run.start_on(base, began, below))
    await register_as_dependant(ctx)


async def _all_landed(ctx: RunContext, others: Sequence[RunId]) -> None:
    """Wait until the other runs have landed, also while their results wait for the user."""
    repo, hint = ctx.repo, f"Once it has landed, run `cyberine resume {ctx.run.id}`."
    began = now()
    known: dict[RunId, Run] = {}  # kept, as `gc` may remove a run that has landed
    compared: object = None
    pending: dict[RunId, str] = {}
    async with waiting("waiting for another run") as report:
        while True:
            looked_at = now()  # read first, as the machine may sleep at any point below
            for other in others:
                with suppress(UnreadableRunError):  # it may yet be repaired
                    if journal := await Journal.open(repo, other):
                        known[other] = journal.run
            runs = list(known.values())
            admitted = [run for run in (ctx.run, *runs) if run.admitted]
            tips = [await repo.store.resolve(run.config.target_ref) for run in admitted]
            if any(run.needs_the_daemon for run in runs):
                began = looked_at  # time counts only while nothing can move by itself
            if (runs, tips) != compared:  # comparing starts git, which is too much for every poll
                compared = (runs, tips)
                pending = {other: f"{other} to land" for other in others if other not in known}
                pending |= await _pending(repo, runs, ctx.config, hint)
            if not pending:
                return
            if looked_at - began > timedelta(hours=_MAX_WAIT_HOURS):
                late = abbreviate_list(list(pending))
                fact = f"{late} did not land within {_MAX_WAIT_HOURS} hours"
                raise CyberineError(fact, hint=hint)
            await report("; ".join(text + _suspension(repo, one) for one, text in pending.items()))
            await asyncio.sleep(_POLL_SECONDS)


async def _pending(
    repo: Repository, runs: Sequence[Run], own: RunConfig, hint: str
) -> dict[RunId, str]:
    """Describe each run that is yet to land. Raise if one never will."""
    pending = {}
    for run in await all_current(repo, runs):
        if run.state in ("failed", "cancelled") or run.undone:
            end = "was undone" if run.undone else f"ended as {run.state}"
            raise CyberineError(
                f"it was to start after {run.id}, which {end}",
                hint="Make the request again without --after." if run.undone else hint,
            )
        if run.dropped:
            if not await target_has_changes(repo, run):
                remedy = f"its landing was dropped; run `cyberine land {run.id}`"
                pending[run.id] = f"{run.id} to land again ({remedy})"
        elif run.landed:
            is_elsewhere = run.config.target == own.target and run.config.remote and not own.remote
            if is_elsewhere and not await repo.is_part_of(run.landed, own.target_ref):
                pending[run.id] = f"you to pull {run.id} from {run.config.target_name}"
        elif run.phase == "waiting on a pull request":
            pending[run.id] = f"the pull request of {run.id} to be merged"
        elif run.state in ("ready", "awaiting-decision"):
            pending[run.id] = (
                f"{run.id} to land, which needs you: {one_line(str(reason_of(run)), 400)}"
            )
        elif run.state != "completed":
            pending[run.id] = f"{run.id} to land"
    return pending


def _suspension(repo: Repository, other: RunId) -> str:
    driver = driver_of(repo, other)
    return f" ({driver.suspension})" if driver and driver.is_suspended() else ""
