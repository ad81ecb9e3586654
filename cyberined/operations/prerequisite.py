"""A run that starts once others have landed."""

import asyncio

from cyberined.errors import CyberineError
from cyberined.git.history import commit_tree, graft, merge_trees
from cyberined.model.base import now
from cyberined.model.ids import RunId
from cyberined.runs.journal import Journal
from cyberined.runs.steps import Steps
from cyberined.text import some_of

_LONGEST_WAIT_HOURS = 72
_POLL_SECONDS = 0.5


async def start_after(steps: Steps) -> None:
    """Wait for the run's prerequisites, then make the target's new tip its base."""
    git, brief = steps.git, steps.brief
    for other in brief.prerequisites:
        await steps.journal.note(f"waiting for {other} to land")
        await _landing_of(steps, other)
    others = some_of(brief.prerequisites)
    tip = await steps.repo.branch_tip(brief.target)
    if tip is None:
        raise CyberineError(f"the branch {brief.target} is gone", hint="Restore it, then resume.")
    start = tip
    if brief.start != brief.base:  # the request's own changes come along
        merged = await merge_trees(git, await graft(git, tip, brief.base), brief.start)
        if merged.conflicts:
            raise CyberineError(
                f"the request's own changes conflict with {others} in {some_of(merged.conflicts)}",
                hint="Make the request again, from the new tip.",
            )
        start = await commit_tree(git, merged.tree, [tip], f"{steps.request.title}\n")
        await steps.keep("request", start)
    moved = brief.model_copy(update={"base": tip, "start": start, "after": None, "also_after": ()})
    await steps.journal.set(f"{others} landed, so the base is {tip[:12]}", brief=moved)


async def _landing_of(steps: Steps, other: RunId) -> None:
    """A result that waits for a person may still land, so that is waited for too."""
    began, hint = now(), f"Once it has landed, run `cyberine resume {steps.run.id}`."
    while (now() - began).total_seconds() < _LONGEST_WAIT_HOURS * 3600:
        if journal := await Journal.open(steps.repo, other):
            run = journal.run
            if run.state in ("failed", "cancelled") or run.undone:
                fate = "was undone" if run.undone else f"ended as {run.state}"
                raise CyberineError(
                    f"it was to start after {other}, which {fate}",
                    hint="Make the request again without --after." if run.undone else hint,
                )
            if run.state == "completed":
                return
        await asyncio.sleep(_POLL_SECONDS)
    raise CyberineError(f"{other} did not land within {_LONGEST_WAIT_HOURS} hours", hint=hint)
