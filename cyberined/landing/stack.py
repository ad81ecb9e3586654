"""Landings that wait together are stacked, one merge each, and only the top is checked."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from cyberined.git.history import is_ancestor, tree_of
from cyberined.judging.bisection import first_failing
from cyberined.landing.merge_commit import HeldError, landed_as, landing_commit
from cyberined.model.ids import Oid
from cyberined.model.run import Run
from cyberined.runs.journal import Journal
from cyberined.runs.steps import Steps


class Layer(NamedTuple):
    journal: Journal
    commit: Oid


async def stack_on(steps: Steps, own: Oid, tip: Oid, waiting: Sequence[Journal]) -> list[Layer]:
    """The leader's merge, then those of the waiting runs that need nothing but a clean merge."""
    git, stack = steps.git, [Layer(steps.journal, own)]
    if steps.run.forced or steps.run.lands_alone:
        return stack
    for journal in waiting:
        run, top = journal.run, stack[-1].commit
        if not (run.brief and run.result and _goes_with(run, steps)):
            continue
        if await landed_as(steps.repo, run, run.brief.target):
            continue
        if not await is_ancestor(git, run.brief.base, tip):
            continue
        merged = await steps.merge_trees(top, run.result)
        if not merged.conflicts and merged.tree != await tree_of(git, top):
            with suppress(HeldError):  # it will hear why in its own turn
                commit = await landing_commit(steps, journal, merged.tree, top, run.result)
                stack.append(Layer(journal, commit))
    return stack


async def passing_part(steps: Steps, stack: Sequence[Layer]) -> Sequence[Layer]:
    """The layers below the one that breaks the check, or that it rewrites. Their top passed."""

    async def fails(height: int) -> bool:
        check = await steps.check("check-landing", stack[height - 1].commit)
        return check is not None and (not check.ok or check.rewritten is not None)

    if not await fails(len(stack)):
        return stack
    passing = await first_failing(len(stack), fails) - 1
    if passing:
        await stack[passing].journal.set("it breaks a stack of landings", lands_alone=True)
    return stack[:passing]


def _goes_with(run: Run, leader: Steps) -> bool:
    assert run.brief
    theirs, ours = run.brief.settings, leader.settings
    same_check = (theirs.check, theirs.setup) == (ours.check, ours.setup)
    return same_check and not (run.forced or run.lands_alone or run.cancel_requested)
