"""The one loop by which a commit reaches a branch: for landings, pull requests and `undo`.

It makes a commit on the branch's tip, checks that very commit, asks the gate, and moves the branch.
If someone else has moved the branch meanwhile, it starts over.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, Protocol, TypeVar

from cyberined.git.branch_update import MovedError
from cyberined.git.checkout import BusyError
from cyberined.git.commits import tree_of
from cyberined.judging.baseline import doubts_about_tests, run_check, summary_of
from cyberined.judging.check import CheckVerdict, Remake, checked_until_unchanged
from cyberined.judging.protected import protected_in_merge
from cyberined.landing.commits import HeldError
from cyberined.landing.conflicts import conflict_in
from cyberined.landing.prerequisites import landed_prerequisites
from cyberined.model.base import evolve
from cyberined.model.gate import Evidence, Objection, objection
from cyberined.model.names import Oid
from cyberined.model.run import Run
from cyberined.model.states import Held
from cyberined.model.work import Turn
from cyberined.runs.context import RunContext
from cyberined.runs.journal import Journal

_MAX_ROUNDS = 10
Tip = TypeVar("Tip", bound=Oid | None)
"""None for a branch that the delivery is to create."""


class RunCommit(NamedTuple):
    """A run, and the commit that delivers it."""

    journal: Journal
    commit: Oid


class Prepared(NamedTuple):
    """Commits that stand on each other, and what is known of the last one's tree."""

    entries: Sequence[RunCommit]
    evidence: Evidence

    def objection(self) -> Objection | None:
        """Ask the gate for each of the runs, and return its first objection."""
        runs = [entry.journal.run for entry in self.entries]
        landed = self.evidence.landed
        for run in runs:
            # The evidence names the first run's version. The others' were read with their commits.
            version = self.evidence.version if run is runs[0] else run.decided.version
            evidence = replace(self.evidence, version=version, landed=landed)
            if reason := objection(run, evidence, runs):
                return reason
            landed |= {run.id}
        return None


class Route(Protocol[Tip]):
    """A way for commits to reach a branch."""

    @property
    def branch(self) -> str:
        """The branch's name, for messages."""

    async def tip(self) -> Tip: ...

    async def prepare(self, tip: Tip) -> Prepared | None:
        """Make and check the commits for this tip. Return None if the branch needs none."""

    async def repair(self, tip: Tip, refused: Prepared) -> Turn | None:
        """Return a turn that may make the gate accept what it has refused."""

    async def move(self, tip: Tip, entries: Sequence[RunCommit]) -> None:
        """Move the branch to the last of the commits, if any. Raise `MovedError` after a race."""


async def deliver(route: Route[Tip]) -> None:
    """Bring the route's commits onto its branch, or raise `HeldError` or `BusyError`."""
    for _ in range(_MAX_ROUNDS):
        tip = await route.tip()
        with suppress(MovedError):
            prepared = await route.prepare(tip)
            if prepared and (reason := prepared.objection()):
                raise HeldError(reason, await route.repair(tip, prepared))
            await route.move(tip, prepared.entries if prepared else ())
            return
    raise BusyError(
        f"{route.branch} moved each of the {_MAX_ROUNDS} times that the merge was checked"
    )


async def evidence_on(
    ctx: RunContext,
    name: str,
    commit: Oid,
    start: Oid,
    remake: Remake | None = None,
    *,
    batch: Sequence[Run] = (),
) -> tuple[Oid, Evidence]:
    """Check a commit that git has made of the result, and compare its tests with those of `start`.

    With `remake`, files that the check rewrites go into a new commit, which is then returned.
    `batch` names the runs that the commit delivers, if there are several.
    """
    result, landed = ctx.result, await landed_prerequisites(ctx, batch or [ctx.run])
    if result.is_forced:
        found = CheckVerdict(commit, None)
    elif remake:
        found = await checked_until_unchanged(ctx, name, commit, start, remake)
    else:
        found = CheckVerdict(commit, await run_check(ctx, name, commit, start))
    check, doubts = found.check, found.doubts
    if check and check.ok and (tests := await summary_of(ctx, check, start)):
        doubts += tuple(await doubts_about_tests(ctx, check, start, tests))
    # A pull request's branch also has what others have pushed to it.
    if not ctx.run.proposes and (
        doubt := await protected_in_merge(ctx, batch or [ctx.run], start, found.commit)
    ):
        doubts += (doubt,)
    tree = await tree_of(ctx.git, found.commit)
    return found.commit, Evidence(tree, result.version, check, doubts, result.is_forced, landed)


async def merge_with_result(
    ctx: RunContext,
    ours: Oid,
    theirs: Oid,
    *,
    branch: str,
    base: Oid,
    tip: Oid,
    is_pushed: bool = False,
) -> Oid:
    """Merge a branch's files with the result's, and return the tree.

    A conflict raises `HeldError` with a turn for the mediator, whose resolution is to stand on
    `base`. `tip` is the branch's, and `is_pushed` says that the branch is the pull request's.
    """
    merged = await ctx.steps.merge_trees(ours, theirs)
    if not merged.conflicts:
        return merged.tree
    merge = await ctx.steps.merge("landing", [ours, theirs], f"Merge the result with {branch}\n")
    conflict = evolve(await conflict_in(ctx, merge, branch, tip), pushed=tip if is_pushed else None)
    raise HeldError(Held(cause="conflict"), ctx.run.mediation(conflict, base))
