"""A run that starts once others have landed."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from cyberined.errors import CyberineError
from cyberined.git.commits import commit_tree, graft
from cyberined.git.repository import Repository
from cyberined.model.base import now
from cyberined.model.names import RunId
from cyberined.model.run import Run, UnreadableRunError
from cyberined.runs.journal import Journal
from cyberined.runs.lock import driver_of
from cyberined.runs.reports import all_current, target_has_changes
from cyberined.runs.steps import Steps
from cyberined.system.locks import waiting
from cyberined.text import abbreviate_list

_MAX_WAIT_HOURS = 72
_POLL_SECONDS = 0.5


async def start_after(steps: Steps) -> None:
    """Wait for the run's prerequisites, then make the target's new tip its base."""
    git, brief = steps.git, steps.brief
    hint = f"Once it has landed, run `cyberine resume {steps.run.id}`."
    await _all_landed(steps.repo, brief.prerequisites, hint)
    others = abbreviate_list(brief.prerequisites)
    tip = await steps.repo.branch_tip(brief.target)
    if tip is None:
        raise CyberineError(f"the branch {brief.target} is gone", hint="Restore it, then resume.")
    start = tip
    if brief.start != brief.base:  # the request's own changes come along
        merged = await steps.merge_trees(await graft(git, tip, brief.base), brief.start)
        if merged.conflicts:
            raise CyberineError(
                f"the request's own changes conflict with {others} "
                f"in {abbreviate_list(merged.conflicts)}",
                hint="Make the request again, from the new tip.",
            )
        start = await commit_tree(git, merged.tree, [tip], f"{steps.request.title}\n")
        await steps.keep("request", start)
    moved = brief.model_copy(update={"base": tip, "start": start, "after": None, "also_after": ()})
    await steps.journal.set(f"{others} landed, so the base is {tip[:12]}", brief=moved)


async def _all_landed(repo: Repository, others: Sequence[RunId], hint: str) -> None:
    """A result that waits for the user may still land, so that is waited for too."""
    began = now()
    known: dict[RunId, Run] = {}  # it stays known if `gc` removes a run that has landed
    judged: object = None
    pending: dict[RunId, str] = {}
    async with waiting() as report:
        while (now() - began).total_seconds() < _MAX_WAIT_HOURS * 3600:
            for other in others:
                with suppress(UnreadableRunError):  # it may yet be repaired
                    if journal := await Journal.open(repo, other):
                        known[other] = journal.run
            runs = list(known.values())
            tips = [await repo.branch_tip(run.brief.target) for run in runs if run.brief]
            if (runs, tips) != judged:  # judging starts git, which is too much for every poll
                judged = (runs, tips)
                pending = {other: f"{other} to land" for other in others if other not in known}
                pending |= await _pending(repo, runs, hint)
            if not pending:
                return
            await report("; ".join(text + _suspension(repo, one) for one, text in pending.items()))
            await asyncio.sleep(_POLL_SECONDS)
    late = abbreviate_list(list(pending))
    raise CyberineError(f"{late} did not land within {_MAX_WAIT_HOURS} hours", hint=hint)


async def _pending(repo: Repository, runs: Sequence[Run], hint: str) -> dict[RunId, str]:
    """The runs that are yet to land, each with the words for that. Raises if one never will."""
    pending = {}
    for run in await all_current(repo, runs):
        if run.state in ("failed", "cancelled") or run.undone:
            fate = "was undone" if run.undone else f"ended as {run.state}"
            raise CyberineError(
                f"it was to start after {run.id}, which {fate}",
                hint="Make the request again without --after." if run.undone else hint,
            )
        if run.dropped:
            if not await target_has_changes(repo, run):
                remedy = f"its landing was dropped; run `cyberine land {run.id}`"
                pending[run.id] = f"{run.id} to land again ({remedy})"
        elif run.state != "completed":
            pending[run.id] = f"{run.id} to land"
    return pending


def _suspension(repo: Repository, other: RunId) -> str:
    driver = driver_of(repo, other)
    return f" ({driver.suspension})" if driver and driver.is_suspended() else ""
