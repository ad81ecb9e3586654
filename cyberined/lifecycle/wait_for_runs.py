"""A run that starts once others have landed."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from cyberined.errors import CyberineError
from cyberined.git.commits import commit_tree, graft
from cyberined.git.repository import Repository
from cyberined.model.base import now
from cyberined.model.names import RunId
from cyberined.model.run import AdmittedRun, DecidedRun, LandedRun, Run, UnreadableRunError
from cyberined.runs.context import RunContext
from cyberined.runs.journal import Journal
from cyberined.runs.liveness import driver_of
from cyberined.runs.lookup import all_current, target_has_changes
from cyberined.system.locks import waiting
from cyberined.text import abbreviate_list, one_line

_MAX_WAIT_HOURS = 72
_POLL_SECONDS = 0.5


async def start_after(ctx: RunContext) -> None:
    """Wait for the run's prerequisites, then make the target's new tip its base."""
    git, config = ctx.git, ctx.config
    hint = f"Once it has landed, run `cyberine resume {ctx.run.id}`."
    await _all_landed(ctx.repo, config.prerequisites, hint)
    others = abbreviate_list(config.prerequisites)
    tip = await ctx.repo.branch_tip(config.target)
    if tip is None:
        raise CyberineError(f"the branch {config.target} is gone", hint="Restore it, then resume.")
    start = tip
    if config.start != config.base:  # the request's own changes come along
        merged = await ctx.steps.merge_trees(await graft(git, tip, config.base), config.start)
        if merged.conflicts:
            raise CyberineError(
                f"the request's own changes conflict with {others} "
                f"in {abbreviate_list(merged.conflicts)}",
                hint="Make the request again, from the new tip.",
            )
        start = await commit_tree(git, merged.tree, [tip], f"{ctx.request.title}\n")
        await ctx.keep("request", start)
    moved = config.model_copy(update={"base": tip, "start": start, "after": None, "also_after": ()})
    await ctx.update(
        f"{others} landed, so the base is {tip[:12]}", lambda run: run.reconfigure(moved)
    )


async def _all_landed(repo: Repository, others: Sequence[RunId], hint: str) -> None:
    """Wait until the runs have landed, even one whose result waits for the user."""
    began = now()
    known: dict[RunId, Run] = {}  # it stays known if `gc` removes a run that has landed
    compared: object = None
    pending: dict[RunId, str] = {}
    async with waiting("waiting for another run") as report:
        while (now() - began).total_seconds() < _MAX_WAIT_HOURS * 3600:
            for other in others:
                with suppress(UnreadableRunError):  # it may yet be repaired
                    if journal := await Journal.open(repo, other):
                        known[other] = journal.run
            runs = list(known.values())
            tips = [
                await repo.branch_tip(run.config.target)
                for run in runs
                if isinstance(run, AdmittedRun)
            ]
            if (runs, tips) != compared:  # comparing starts git, which is too much for every poll
                compared = (runs, tips)
                pending = {other: f"{other} to land" for other in others if other not in known}
                pending |= await _pending(repo, runs, hint)
            if not pending:
                return
            await report("; ".join(text + _suspension(repo, one) for one, text in pending.items()))
            await asyncio.sleep(_POLL_SECONDS)
    late = abbreviate_list(list(pending))
    raise CyberineError(f"{late} did not land within {_MAX_WAIT_HOURS} hours", hint=hint)


async def _pending(repo: Repository, runs: Sequence[Run], hint: str) -> dict[RunId, str]:
    """Describe each run that is yet to land. Raise if one never will."""
    pending = {}
    for run in await all_current(repo, runs):
        is_undone = isinstance(run, LandedRun) and run.undone
        if run.state in ("failed", "cancelled") or is_undone:
            end = "was undone" if is_undone else f"ended as {run.state}"
            raise CyberineError(
                f"it was to start after {run.id}, which {end}",
                hint="Make the request again without --after." if is_undone else hint,
            )
        if isinstance(run, DecidedRun) and run.dropped:
            if not await target_has_changes(repo, run):
                remedy = f"its landing was dropped; run `cyberine land {run.id}`"
                pending[run.id] = f"{run.id} to land again ({remedy})"
        elif run.state in ("ready", "awaiting-decision"):
            pending[run.id] = f"{run.id} to land, which needs you: {one_line(str(run.reason), 400)}"
        elif run.state != "completed":
            pending[run.id] = f"{run.id} to land"
    return pending


def _suspension(repo: Repository, other: RunId) -> str:
    driver = driver_of(repo, other)
    return f" ({driver.suspension})" if driver and driver.is_suspended() else ""
