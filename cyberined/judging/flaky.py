"""Telling a test that was flaky already from one that a result makes fail some of the time."""

from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Sequence

from cyberined.git.commits import tree_of
from cyberined.judging.guarded_files import is_plain_test
from cyberined.model.base import evolve
from cyberined.model.evidence import FailedTest
from cyberined.model.names import Oid
from cyberined.model.steps import CheckResult
from cyberined.runs.context import RunContext

_TRIES = 10
"""A test that fails every other time passes this many tries once in a thousand cases."""
_TRIES_AT_START = 20
"""The start gets more tries, so that a test that rarely fails is not blamed on the result."""
_WHOLE_TRIES = 3
"""So many of the tries are whole checks, as a test may fail only after other tests."""


async def broken_by_the_result(
    ctx: RunContext, check: CheckResult, start: Oid, tests: Sequence[FailedTest]
) -> CheckResult | None:
    """Try the tests again. If one fails only on the result, return the check with that failure."""
    pending = {test.name for test in tests}
    async for tried in _tries(ctx, f"{check.name}-try", check.commit, tests, _TRIES):
        failed = [test for test in tried.failed_tests if test.name in pending]
        if broken := await _never_failing_at(ctx, start, failed):
            return _with_failures(check, tried, broken)
        if not (pending := pending - {test.name for test in failed}):
            break
    return None


async def unsteady_tests(ctx: RunContext, tree: Oid | None = None) -> list[FailedTest]:
    """List the tests that have both failed and passed on one of the run's trees of work.

    Such a test may pass a later check by luck, as after a repair that has not fixed it. One
    failure is enough on `tree`. On other trees it takes two, and none at the start.
    """
    passed = defaultdict[Oid, set[str]](set)
    failures = Counter[tuple[Oid, str]]()
    latest: dict[str, FailedTest] = {}
    at_start, start = set[str](), await tree_of(ctx.git, ctx.config.start)
    for check in await ctx.journal.results(CheckResult):
        if check.tests and check.tree == start:
            at_start.update(check.tests.failed_names)
        elif check.tests and (check.is_trial or not check.files):
            passed[check.tree].update(check.tests.passed)
            for test in check.failed_tests if check.status == "failed" else ():
                failures[check.tree, test.name] += 1
                latest[test.name] = test
    names = {
        name
        for (where, name), times in failures.items()
        if name in passed[where] and (where == tree or (times > 1 and name not in at_start))
    }
    return [latest[name] for name in sorted(names)]


async def _never_failing_at(
    ctx: RunContext, start: Oid, tests: Sequence[FailedTest]
) -> Sequence[FailedTest]:
    """Return the tests that fail in none of many tries at the start commit."""
    if tests:
        tries = _tries(ctx, "check-at-start-try", start, tests, _TRIES_AT_START, is_baseline=True)
        async for tried in tries:
            failed = {test.name for test in tried.failed_tests}
            if not (tests := [test for test in tests if test.name not in failed]):
                break
    return tests


async def _tries(
    ctx: RunContext,
    name: str,
    commit: Oid,
    tests: Sequence[FailedTest],
    count: int,
    *,
    is_baseline: bool = False,
) -> AsyncIterator[CheckResult]:
    """Run the tests `count` times: by their files if they can pass that way, else by the check."""

    async def run(number: int, files: Sequence[str]) -> CheckResult:
        again = ("try", ctx.run.attempt, number)
        check = await ctx.steps.check(
            name, commit, again=again, files=files, is_baseline=is_baseline, is_trial=True
        )
        assert check
        return check

    files = sorted({test.file or "" for test in tests})
    can_run_alone = False
    if ctx.settings.check_files and all(map(is_plain_test, files)):
        first = await run(0, files)
        passed = set(first.tests.passed if first.tests else ())
        can_run_alone = all(test.name in passed for test in tests)
    for number in range(count):
        yield await run(number, files if can_run_alone and number < count - _WHOLE_TRIES else ())


def _with_failures(
    check: CheckResult, tried: CheckResult, broken: Sequence[FailedTest]
) -> CheckResult:
    assert check.tests
    note = (
        "This test fails only some of the time, so one pass shows nothing. "
        f"Without the change it did not fail in {_TRIES_AT_START} tries."
    )
    names = {test.name for test in broken}
    tests = evolve(
        check.tests,
        passed=tuple(name for name in check.tests.passed if name not in names),
        failed=(
            *check.failed_tests,
            *(evolve(test, message=f"{test.message}\n{note}") for test in broken),
        ),
    )
    return evolve(
        check, status="failed", exit_code=tried.exit_code, output=tried.output, tests=tests
    )
