"""Comparing a check's tests with the start commit's: which are missing, flaky or failed before."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import PurePosixPath

from cyberined.git.commits import merge_base, tree_of
from cyberined.git.diff import changes, files_matching
from cyberined.judging.flaky import broken_by_the_result, unsteady_tests
from cyberined.model.base import evolve
from cyberined.model.doubts import Doubt
from cyberined.model.evidence import (
    MAX_LISTED_TESTS,
    FailedTest,
    SuiteResults,
    SuiteSummary,
    short_name,
)
from cyberined.model.names import Oid
from cyberined.model.steps import CheckResult
from cyberined.runners.collector import TESTABLE_FILES
from cyberined.runs.context import RunContext
from cyberined.text import abbreviate_list, count, one_line

_MAX_FLAKY = 5
"""More failures than this at once are not put down to chance."""
_SECOND_CHECK = "check-at-start-again"


async def learn_baseline(ctx: RunContext) -> None:
    """Note which tests fail at the start commit, or begin to find that out while agents work."""
    start = ctx.config.start
    if await ctx.steps.known_check(start):
        await check_at(ctx, start)
    elif (
        ctx.may_check_ahead
        and await _may_report_tests(ctx, start)
        and not await tests_of_the_parts(ctx)
    ):

        async def after_the_agents() -> None:
            await ctx.steps.agents_have_started()  # so that they get the warm worktrees
            await check_at(ctx, start)

        ctx.steps.in_background("baseline", after_the_agents)


async def _may_report_tests(ctx: RunContext, start: Oid) -> bool:
    """Say whether the commit's check might report single tests, and so is worth running."""
    if ctx.settings.check is None or ctx.config.check_is_default:
        return False
    if ctx.settings.check_report or ctx.settings.check_files:
        return True
    finding = partial(files_matching, ctx.git, start, TESTABLE_FILES)
    return bool(await ctx.steps.shared(("testable files", start), finding))


async def tests_of_the_parts(ctx: RunContext) -> SuiteResults | None:
    """Unite the tests of the target's tip and of the unlanded work that make up an item's start.

    Return None unless each part is known to pass all its tests, and the start itself is unknown.
    """
    start, item = ctx.config.start, ctx.run.item

    async def find() -> SuiteResults | None:
        if not (item and item.stands_on) or await ctx.steps.known_check(start):
            return None
        target = await ctx.repo.store.resolve(ctx.config.target_ref)
        tip = target and await merge_base(ctx.git, start, target)
        passed: dict[str, None] = {}
        for part in (tip, *(one.version for one in item.stands_on)):
            check = await ctx.steps.known_check(part) if part else None
            if not (check and check.passes_every_test):
                return None
            passed |= dict.fromkeys(check.tests.passed if check.tests else ())
        return SuiteResults(passed=tuple(passed))

    return await ctx.steps.shared(("tests of the parts", start), find)


async def check_at(ctx: RunContext, start: Oid) -> CheckResult | None:
    """Return the check of a commit that has no agent's work in it, from any run."""

    async def find() -> CheckResult | None:
        check = await ctx.steps.baseline_check(start)
        if check and check.failed_tests:
            await _note_failures(ctx, start, [test.name for test in check.failed_tests])
        return check

    return await ctx.steps.shared(("check at", start), find)


async def _note_failures(ctx: RunContext, start: Oid, names: Sequence[str]) -> None:
    listed = tuple(names[:MAX_LISTED_TESTS])
    if start == ctx.config.start and listed != ctx.work.failing_at_start:
        event = f"at the start commit, {count(len(names), 'test')} failed"
        await ctx.update_work(event, lambda work: evolve(work, failing_at_start=listed))


async def check_afresh_at(ctx: RunContext, start: Oid, beside: CheckResult) -> CheckResult:
    """Check the start commit again, as its results are about to excuse the check `beside`.

    The known results may be those of an outage that has since ended.
    """
    if beside.tree == await tree_of(ctx.git, start):
        return beside
    again = ("afresh", beside.tree)
    check = await ctx.steps.check(_SECOND_CHECK, start, again=again, is_baseline=True)
    assert check
    return check


async def tests_at(ctx: RunContext, start: Oid, check: CheckResult) -> SuiteResults | None:
    """Return the results to compare a check with, or None if the start commit gives none."""
    if check.status in ("timeout", "not-found", "setup-failed"):
        return None
    if check.tests is None and not await _may_report_tests(ctx, start):
        return None
    # Checking an item's start could say nothing against work that passes all its parts' tests.
    if check.passes_every_test and start == ctx.config.start:
        parts = await tests_of_the_parts(ctx)
        if parts and not (check.tests or SuiteResults()).missing_since(parts):
            return parts
    at_start = await check_at(ctx, start)
    before = at_start.tests if at_start else None
    if before and len(check.failures_beyond(before)) < len(check.failed_tests):
        before = before.confirmed_by((await check_afresh_at(ctx, start, check)).tests)
        await _note_failures(ctx, start, before.failed_names)
    return before


async def run_check(
    ctx: RunContext,
    name: str,
    commit: Oid,
    start: Oid | None = None,
    again: object = None,
    built_on: Sequence[Oid] = (),
) -> CheckResult | None:
    """Run the whole check, and compare its tests with those of the start.

    A check that fails runs again if its failures may be flaky, and once more if an agent has asked
    for that. `again` and `built_on` are as in `Steps.check`.
    """
    check = await ctx.steps.check(name, commit, again=again, built_on=built_on)
    if check is None:
        return None
    start = start or ctx.config.start
    before = await tests_at(ctx, start, check)
    new = check.failures_beyond(before) if check.status == "failed" else []
    may_be_flaky = 0 < len(new) <= _MAX_FLAKY and not any(test.is_load_error for test in new)
    for why, is_due in (("flaky", may_be_flaky), ("asked", check.tree in ctx.work.rechecked)):
        if is_due and not check.ok:
            repeat = await ctx.steps.check(f"{name}-again", commit, again=(why, again))
            assert repeat
            passed = set(repeat.tests.passed if repeat.tests else ())
            flaky = tuple(test for test in new if test.name in passed)
            check = evolve(repeat, flaky=flaky, is_recheck=why == "asked")
            before = await tests_at(ctx, start, check)
    return await _compared_with_start(ctx, check, start, before) if before else check


async def _compared_with_start(
    ctx: RunContext, check: CheckResult, start: Oid, before: SuiteResults
) -> CheckResult:
    """Correct a check's status by the start commit's results, which are `before`.

    A pass may be luck, or may have run no test. A failure may be one that the start has too.
    """
    is_good = check.ok or (check.failed_tests and not check.failures_beyond(before))
    if is_good and check.tests and check.tree != await tree_of(ctx.git, start):
        old = set(before.executed).intersection(check.tests.passed)
        suspects = [test for test in await unsteady_tests(ctx, check.tree) if test.name in old]
        if suspects and (broken := await broken_by_the_result(ctx, check, start, suspects)):
            return broken
    if before.executed and check.ok and not (check.tests and check.tests.executed):
        return evolve(check, status="no-tests")
    if check.status == "failed" and check.tests and check.tests.fails_only_as(before):
        return evolve(check, status="known-failures")
    return check


async def summary_of(ctx: RunContext, check: CheckResult, start: Oid) -> SuiteSummary | None:
    """Summarise a check's tests beside those of the start. Return None if it reports none."""
    before = await tests_at(ctx, start, check)
    if check.tests is None and check.status != "no-tests":
        return None
    now = check.tests or SuiteResults()
    # A check that fails may have stopped early.
    missing = now.missing_since(before) if before and check.status != "failed" else []
    if before and missing:
        moved = await _moved_files(ctx, start, check.commit)
        missing = now.missing_since(before := before.with_moved_files(moved))
        if again := await _second_results_at(ctx, start, check, missing):
            missing = now.missing_since_both(before, again.with_moved_files(moved))
    lists = {
        "failed": now.failed_names,
        "missing": missing,
        "flaky": [test.name for test in check.flaky],
        "failing_at_start": before.failed_names if before else [],
    }
    cut = {key: tuple(names[:MAX_LISTED_TESTS]) for key, names in lists.items()}
    return SuiteSummary(passed=len(now.passed), **cut)


async def _second_results_at(
    ctx: RunContext, start: Oid, check: CheckResult, missing: Sequence[str]
) -> SuiteResults | None:
    """Return a second check's results for the start, if the missing tests' names may vary.

    A name with a random or a timed part is in no other check, whether of the start or of the work.
    """
    tree, unseen = await tree_of(ctx.git, start), set(missing)
    for other in reversed(await ctx.journal.results(CheckResult)) if missing else ():
        if other.tests and other.tree != tree:
            unseen.difference_update(other.tests.executed)
        elif other.tests and other.name == _SECOND_CHECK and ctx.run.attempt == 1:
            return other.tests
    return (await check_afresh_at(ctx, start, check)).tests if unseen else None


async def _moved_files(ctx: RunContext, start: Oid, commit: Oid) -> dict[str, str]:
    """Map the old path to the new one for each file that has moved and not changed."""
    edits = await changes(ctx.git, start, commit)
    added = {one.new: one.path for one in edits if one.added}
    return {one.path: added[one.old] for one in edits if one.deleted and one.old in added}


async def doubts_about_tests(
    ctx: RunContext, check: CheckResult, start: Oid, summary: SuiteSummary
) -> list[Doubt]:
    """List the doubts that the single tests raise, for a check that counts as a pass."""
    doubts = []
    if summary.missing:
        detail = f"tests that ran at the start are gone or skipped: {_listed(summary.missing)}"
        doubts.append(Doubt(kind="guarded", detail=detail, tests=summary.missing))
    before = await tests_at(ctx, start, check)
    old = set(before.executed if before else ())
    if own := [test.name for test in check.flaky if test.name not in old]:
        detail = f"tests that did not run at the start are flaky: {_listed(own)}"
        doubts.append(Doubt(kind="flaky", detail=detail, tests=tuple(own)))
    if why := await _why_failures_hold(ctx, check, start):
        detail = f"{why}: {_listed(summary.failed)}"
        doubts.append(Doubt(kind="failing-tests", detail=detail, tests=summary.failed))
    if check.status == "passed" and (hidden := await _hidden_failures(ctx, check, before, start)):
        detail = f"the check exits 0, although tests fail: {_listed(hidden)}"
        doubts.append(
            Doubt(kind="failing-tests", detail=detail, tests=tuple(hidden[:MAX_LISTED_TESTS]))
        )
    return doubts


async def _hidden_failures(
    ctx: RunContext, check: CheckResult, before: SuiteResults | None, start: Oid
) -> list[str]:
    """List the tests that fail although the check exits 0, if they are new or part of the task."""
    at_start = await check_at(ctx, start) if before and check.failed_tests else None
    new = check.failures_beyond(before if at_start and at_start.ok else None)
    wanted = await failures_of_the_task(ctx, check, start) if at_start else []
    return [test.name for test in check.failed_tests if test in new or test in wanted]


async def _why_failures_hold(ctx: RunContext, check: CheckResult, start: Oid) -> str | None:
    """Say why tests that failed at the start too keep the work from landing by itself."""
    if check.status != "known-failures":
        return None
    fact = "tests fail that failed at the start too"
    if ctx.settings.known_failures == "hold":
        return fact
    rivals = (one.tests for one in ctx.work.candidates if one.tests and one.eligible)
    is_fixed_by_a_rival = any(len(tests.failed) < len(check.failed_tests) for tests in rivals)
    if is_fixed_by_a_rival or await failures_of_the_task(ctx, check, start):
        return f"{fact}, and the task seems to be about them"
    if not ctx.settings.has_reviewer and ctx.settings.land != "always":
        return f"{fact}, and there is no reviewer to say whether the task is about them"
    if not await _passes_but_for_known_failures(ctx, check, start):
        return f"{fact}, so the rest of the check may not have run, and it was not seen to pass"
    return None


async def _passes_but_for_known_failures(ctx: RunContext, check: CheckResult, start: Oid) -> bool:
    """Say whether the rest of the check passes, when its test runners are made to exit 0."""
    now = await ctx.steps.check(f"{check.name}-to-its-end", check.commit, goes_on=True)
    if not (now and now.ok and now.tests):
        return False
    before = await tests_at(ctx, start, check)
    assert before
    # The start's results end where its check failed, so the tests after that are not yet compared.
    whole = await ctx.steps.check("check-at-start-to-its-end", start, goes_on=True)
    if not (whole and whole.tests):
        return False
    lost = set(now.tests.missing_since(whole.tests)) - set(before.executed)
    return not lost and now.tests.fails_only_as(whole.tests)


async def failures_of_the_task(ctx: RunContext, check: CheckResult, start: Oid) -> list[FailedTest]:
    """List the failed tests that the task names, or that fail otherwise than at the start."""
    before = await tests_at(ctx, start, check)
    earlier = {test.name: test for test in before.failed} if before else {}
    said = "\n".join([ctx.request.task, *(one.text for one in ctx.run.instructions)])
    words = set(re.findall(r"[\w.-]*\w", said))

    def is_named(test: FailedTest) -> bool:
        name, file = short_name(test.name), PurePosixPath(test.file or "").name
        return name in words or file in words or (" " in name and name in said)

    return [
        test
        for test in check.failed_tests
        if is_named(test) or not test.fails_like(earlier.get(test.name, test))
    ]


def _listed(names: Sequence[str]) -> str:
    return abbreviate_list([one_line(name) for name in names])
