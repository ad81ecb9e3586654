"""Checking each candidate's code with its rivals' tests, and the winner's tests at the start."""

from collections.abc import Sequence
from typing import NamedTuple

from cyberined.git.commits import commit_tree
from cyberined.git.diff import Change, changes, with_changes
from cyberined.judging.check import guarded_changes
from cyberined.model.names import Oid
from cyberined.model.selection import Candidate, Cell, Contest, NewTests, corroborated_failures
from cyberined.runs.context import RunContext
from cyberined.system.tasks import all_of

MAX_SUITES = 6


class _Side(NamedTuple):
    commit: Oid
    guarded: list[Change]

    @classmethod
    async def of(cls, ctx: RunContext, start: Oid, commit: Oid) -> "_Side":
        return cls(commit, await guarded_changes(ctx, start, commit))

    @property
    def has_tests(self) -> bool:
        return any(not change.deleted for change in self.guarded)


async def cross_examine(
    ctx: RunContext, contest: Contest, eligible: Sequence[Candidate]
) -> dict[str, dict[str, Cell]]:
    """Fill in the matrix, and record it in the run. No row has a cell if nobody wrote tests."""
    commits = {one.name: one.commit for one in eligible if one.commit}
    matrix: dict[str, dict[str, Cell]] = {name: {} for name in commits}
    if len(commits) > 1 and ctx.settings.check and ctx.settings.cross_examine:
        sides = {name: await _Side.of(ctx, contest.start, commits[name]) for name in commits}
        authors = [name for name, side in sides.items() if side.has_tests]

        async def fill(name: str, author: str, again: str | None = None) -> None:
            crossed = await _with_tests_of(ctx, sides[name], sides[author])
            check = await ctx.steps.check(f"cross-{name}-with-{author}", crossed, again=again)
            passed: Cell = "flaky" if again else "passed"
            matrix[name][author] = passed if check and check.ok else "failed"

        pairs = [
            (name, author) for name in commits for author in authors[:MAX_SUITES] if name != author
        ]
        await all_of(fill(*pair) for pair in pairs)
        # A failure that would count against someone has to happen twice.
        corroborated = [
            (name, author)
            for name, author in pairs
            if author in corroborated_failures(matrix, name)
        ]
        await all_of(fill(*pair, again="to rule out chance") for pair in corroborated)
    matrix = {name: dict(sorted(row.items())) for name, row in matrix.items()}
    await ctx.update("cross-examined", lambda run: run.set_matrix(matrix))
    return matrix


async def evaluate_new_tests(ctx: RunContext, start: Oid, result: Oid) -> NewTests | None:
    """Run the result's tests at the start commit: if they pass there, they show nothing."""
    if not (ctx.settings.check and ctx.settings.cross_examine):
        return None
    winner = await _Side.of(ctx, start, result)
    if not winner.has_tests:
        return "none"
    crossed = await _with_tests_of(ctx, _Side(start, []), winner)
    with_them = await ctx.steps.check("new-tests-at-start", crossed)
    if with_them and with_them.ok:
        return "pass-at-start"
    without = await ctx.steps.check("check-at-start", start)
    return "fail-at-start" if without and without.ok else "inconclusive"


async def _with_tests_of(ctx: RunContext, code: _Side, author: _Side) -> Oid:
    """Commit the one's code, with the guarded files as the other has them."""
    touched = {change.path for change in (*code.guarded, *author.guarded)}
    differing = await changes(ctx.git, code.commit, author.commit)
    swapped = [change for change in differing if change.path in touched]
    tree = await with_changes(ctx.git, code.commit, swapped)
    message = "One candidate's code, another's tests\n"
    return await commit_tree(ctx.git, tree, [code.commit], message)
