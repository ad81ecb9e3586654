"""Running candidates' tests on their rivals' code, and the winner's tests at the start commit."""

import asyncio
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple, Self

from cyberined.git.commits import commit_tree
from cyberined.git.diff import Change, changes, with_changes
from cyberined.judging.baseline import check_at, run_check, tests_of_the_parts
from cyberined.judging.guarded_edits import guarded_changes
from cyberined.judging.guarded_files import is_plain_test
from cyberined.model.base import evolve
from cyberined.model.check_reply import check_name
from cyberined.model.evidence import JUDGE, Dispute, SuiteResults
from cyberined.model.names import Oid
from cyberined.model.selection import Candidate, Cell, Contest, NewTests
from cyberined.model.steps import NEW_TESTS_AT_START, CheckResult
from cyberined.runs.context import RunContext
from cyberined.system.tasks import all_of
from cyberined.text import last_lines

MAX_SUITES = 6
_MAX_DISPUTES_OF_AUTHOR = 20
_MESSAGE_CHARACTERS = 1000
_NEW_TESTS_SECONDS = 3
_WHOLE_SUITE = "its tests as a whole"
"""Stands for a test's name where the runner gives none."""


class _Side(NamedTuple):
    """A commit, with its changes to tests and to the files that run them."""

    commit: Oid
    guarded: list[Change]

    @classmethod
    async def of(cls, ctx: RunContext, start: Oid, commit: Oid) -> Self:
        return cls(commit, await guarded_changes(ctx, start, commit))

    @property
    def has_tests(self) -> bool:
        return any(not change.deleted for change in self.guarded)

    @property
    def test_files(self) -> list[str]:
        return [one.path for one in self.guarded if not one.deleted and is_plain_test(one.path)]


class Trial(NamedTuple):
    """How one piece of code fares under another's tests."""

    failures: dict[str, str]
    """The message of each test that failed twice."""
    is_flaky: bool = False
    passed: tuple[str, ...] = ()

    @property
    def cell(self) -> Cell:
        return "failed" if self.failures else "flaky" if self.is_flaky else "passed"


async def cross_examine(ctx: RunContext, contest: Contest, eligible: Sequence[Candidate]) -> None:
    """Record in the run how each candidate fares under its rivals' tests, and the disputes."""
    commits = {one.name: one.commit for one in eligible if one.commit}
    matrix: dict[str, dict[str, Cell]] = {name: {} for name in commits}
    disputes = []
    if len(commits) > 1 and ctx.settings.check and ctx.settings.cross_examine:
        sides = {name: await _Side.of(ctx, contest.start, commits[name]) for name in commits}
        authors = [name for name, side in sides.items() if side.has_tests][:MAX_SUITES]
        columns = await all_of(
            try_tests(ctx, contest.start, author, commits[author], commits) for author in authors
        )
        for author, trials in zip(authors, columns, strict=True):
            disputes += disputes_in(trials, author, commits[author])
            for name, trial in trials.items():
                matrix[name][author] = trial.cell
    matrix = matrix if any(matrix.values()) else {}
    await ctx.update_work(
        "cross-examined", lambda work: evolve(work, matrix=matrix, disputes=tuple(disputes))
    )


async def try_tests(
    ctx: RunContext, start: Oid, author: str, tests: Oid, commits: Mapping[str, Oid]
) -> dict[str, Trial]:
    """Run the tests that the commit `tests` adds or changes on each of the other commits."""
    suite, names = await _Side.of(ctx, start, tests), [name for name in commits if name != author]
    own = (
        await run_check(ctx, check_name(author), tests)
        if author != JUDGE
        else await check_at(ctx, start)
    )
    failing_anyway = own.tests if own else None

    async def trial(name: str) -> Trial:
        crossed = await _with_tests_of(ctx, await _Side.of(ctx, start, commits[name]), suite)
        step = f"cross-{name}-with-{author.split()[-1]}"
        run = partial(ctx.steps.check, step, crossed, built_on=[commits[name], tests])
        first = await run(files=suite.test_files)
        first = first if first and first.has_results else await run()
        passed = first.tests.passed if first and first.tests else ()
        if not (failures := _failures_in(first, failing_anyway)):
            return Trial({}, passed=passed)
        # This is the whole check, as the files may be unable to run by themselves.
        repeated = _failures_in(await run(again="to rule out chance"), failing_anyway)
        twice = {test: message for test, message in repeated.items() if test in failures}
        return Trial(twice, not twice, passed)

    return dict(zip(names, await all_of(map(trial, names)), strict=True))


def _failures_in(check: CheckResult | None, ignored: SuiteResults | None) -> dict[str, str]:
    if check is None or check.ok:
        return {}
    if not check.failed_tests:
        return {
            _WHOLE_SUITE: f"{check.phrase()}\n{last_lines(check.output, 30)[-_MESSAGE_CHARACTERS:]}"
        }
    return {
        test.name: test.message[:_MESSAGE_CHARACTERS] for test in check.failures_beyond(ignored)
    }


def disputes_in(trials: Mapping[str, Trial], author: str, commit: Oid) -> list[Dispute]:
    """Make a dispute of each test that failed.

    At most 20 are kept, spread over the sets of candidates that fail them.
    """
    disputes, seen = [], Counter[tuple[str, ...]]()
    passed = {name: set(trial.passed) for name, trial in trials.items()}
    for test in sorted({test for trial in trials.values() for test in trial.failures}):
        failed_by = tuple(name for name, trial in trials.items() if test in trial.failures)
        # A candidate whose code did not even load has neither passed nor failed this very test.
        passed_by = [
            name
            for name, trial in trials.items()
            if name not in failed_by and (test in passed[name] or not trial.failures)
        ]
        dispute = Dispute(
            test=test,
            author=author,
            commit=commit,
            passed_by=(*([author] if author != JUDGE else []), *passed_by),
            failed_by=failed_by,
            message=trials[failed_by[0]].failures[test],
        )
        disputes.append((seen[failed_by], dispute))
        seen[failed_by] += 1
    disputes.sort(key=lambda pair: pair[0])
    return [dispute for _, dispute in disputes[:_MAX_DISPUTES_OF_AUTHOR]]


async def retest_disputes(ctx: RunContext, name: str, commit: Oid) -> None:
    """Run the disputed tests on a candidate's code as a further turn has left it."""
    contest, disputes = ctx.work.contest, list(ctx.work.disputes)
    for author, tests in dict.fromkeys((one.author, one.commit) for one in disputes):
        if contest is None or author == name:
            continue
        trial = (await try_tests(ctx, contest.start, author, tests, {name: commit}))[name]
        for at, one in enumerate(disputes):
            if one.commit == tests and one.author == author:
                # A test that other failures keep from running has not passed.
                has_passed = one.test in trial.passed or not trial.failures
                fails = one.test in trial.failures or (name in one.failed_by and not has_passed)
                disputes[at] = one.with_outcome(
                    name, fails=fails, message=trial.failures.get(one.test)
                )
    await ctx.update_work(
        f"{name} has run the disputed tests", lambda work: work.with_disputes(disputes)
    )


def evaluate_new_tests_ahead(ctx: RunContext, key: object, start: Oid, commit: Oid) -> None:
    """Run the new tests of the likely result at the start commit, beside the work's own check.

    This is done once for each key, and only if the test files can run alone.
    """

    async def begin() -> None:
        if (await _Side.of(ctx, start, commit)).test_files:
            _evaluating(ctx, start, commit)

    if ctx.may_check_ahead and ctx.settings.check_files and not ctx.settings.manual:
        ctx.steps.in_background(("ahead", key), begin)


async def new_tests_if_known(ctx: RunContext, start: Oid, result: Oid) -> NewTests | None:
    """Say how the result's tests fare at the start commit, if that takes only a few seconds.

    The answer only informs the reviewer, and so is not worth a longer wait.
    """
    evaluation = _evaluating(ctx, start, result)
    waiting = partial(asyncio.wait, [evaluation], timeout=_NEW_TESTS_SECONDS)
    await ctx.steps.shared(("wait for new tests", start, result), waiting)
    return evaluation.result() if evaluation.done() else None


def _evaluating(ctx: RunContext, start: Oid, result: Oid) -> asyncio.Task[NewTests | None]:
    """Start running the result's tests at the start commit: if they pass, they show nothing."""

    async def evaluate() -> NewTests | None:
        if not (ctx.settings.check and ctx.settings.cross_examine):
            return None
        winner = await _Side.of(ctx, start, result)
        if not winner.has_tests:
            return "none"
        known = await ctx.steps.known_check(start)
        crossed = await _with_tests_of(ctx, _Side(start, []), winner)
        run = partial(
            ctx.steps.check,
            NEW_TESTS_AT_START,
            crossed,
            is_baseline=True,
            built_on=[start, result],
        )
        files = winner.test_files if ctx.settings.check_files else []
        with_them = await run(files=files) if files else None
        if not (with_them and with_them.has_results):
            if known or ctx.run.item:
                return None  # it is not worth a run of a whole suite
            with_them = await run()
        if with_them and with_them.ok:
            return "pass-at-start"
        if await tests_of_the_parts(ctx):  # no test is known to fail without them
            return "fail-at-start"
        without = await check_at(ctx, start)
        if not (with_them and without and with_them.failed_tests and without.tests):
            return "fail-at-start" if without and without.ok else "inconclusive"
        is_new = _failures_in(with_them, without.tests)
        return "fail-at-start" if is_new else "pass-at-start"

    return ctx.steps.in_background(("new tests", start, result), evaluate)


async def _with_tests_of(ctx: RunContext, code: _Side, author: _Side) -> Oid:
    """Commit the files of `code`, with the guarded files as `author` has them."""
    touched = {change.path for change in (*code.guarded, *author.guarded)}
    differing = await changes(ctx.git, code.commit, author.commit)
    swapped = [change for change in differing if change.path in touched]
    tree = await with_changes(ctx.git, code.commit, swapped)
    message = "One candidate's code, another's tests\n"
    return await commit_tree(ctx.git, tree, [code.commit], message)
