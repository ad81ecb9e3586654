"""Landings that a reset, a rebase or a forced fetch has taken off their target.

A run's record says what happened, and only the target says what still holds. Nothing here writes
a ref.
"""

from collections import defaultdict
from collections.abc import Sequence

from cyberined.git.history import graft, merge_trees, tree_of
from cyberined.git.reachability import missing_from
from cyberined.git.repository import Repository
from cyberined.model.ids import Oid
from cyberined.model.run import Run


async def current(repo: Repository, run: Run) -> Run:
    return (await all_current(repo, [run]))[0]


async def all_current(repo: Repository, runs: Sequence[Run]) -> list[Run]:
    """The runs as their targets show them now: one whose landing is gone is `ready` again."""
    landings: dict[str, set[Oid]] = defaultdict(set)
    for run in runs:
        if target := _landed_on(repo, run):
            landings[target].update(filter(None, (run.landed, run.undone)))
    gone = await missing_from(repo.git, landings)
    return [_without(run, gone.get(_landed_on(repo, run) or "", set())) for run in runs]


async def target_has_changes(repo: Repository, run: Run) -> bool:
    """Whether the target has all of the result in some form, as it does after a rebase."""
    assert run.brief
    assert run.result
    tip = await repo.branch_tip(run.brief.target)
    if tip is None:
        return False
    merged = await merge_trees(repo.git, await graft(repo.git, tip, run.brief.base), run.result)
    return not merged.conflicts and merged.tree == await tree_of(repo.git, tip)


def _landed_on(repo: Repository, run: Run) -> str | None:
    # In a clone, the branch may only be behind.
    return run.brief.target if run.landed and run.brief and run.home == repo.identity else None


def _without(run: Run, gone: set[Oid]) -> Run:
    if not (run.brief and run.landed) or (run.undone and run.undone not in gone):
        return run
    landed, target = f"landed as {run.landed[:12]}", run.brief.target
    if run.landed in gone:
        return run.with_(
            **dict.fromkeys(("merge", "landed", "landing", "undone", "reverting")),
            state="ready",
            reason=f"dropped: it {landed}, which is no longer part of {target}. "
            f"`cyberine land {run.id}` lands it again.",
            dropped=run.landed,
            held=True,
            forced=False,
        )
    if run.undone:
        reason = f"{landed}; its revert {run.undone[:12]} is no longer part of {target}"
        return run.with_(undone=None, reverting=None, reason=reason)
    return run
