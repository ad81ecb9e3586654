"""What a check says about single tests, and what follows from comparing two such results."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, Self

from cyberined.model.base import FrozenModel, evolve
from cyberined.model.names import Oid

CheckStatus = Literal[
    "passed", "failed", "timeout", "not-found", "setup-failed", "known-failures", "no-tests"
]
"""`known-failures` and `no-tests` are never recorded. They follow from the start's results."""

MAX_LISTED_TESTS = 200
_CASE = re.compile(r"\[.*\]$", re.DOTALL)
_VARYING = re.compile(r"0x[0-9a-fA-F]+|/\S+|\d+\.\d+ ?m?s\b")


class CheckSummary(FrozenModel):
    """As much of a check as a sentence about it needs."""

    status: CheckStatus
    exit_code: int | None = None
    tail: str
    """The tests that failed, or else the end of the output."""
    hint: str | None = None

    def phrase(self) -> str:
        code = "" if self.exit_code is None else f" (exit {self.exit_code})"
        return {
            "passed": "the check passed",
            "failed": f"the check failed{code}",
            "known-failures": "the check failed in tests that fail at the start too",
            "no-tests": "the check ran no test, although it runs some at the start",
            "timeout": "the check ran into its time limit (`limits.check_timeout`)",
            "not-found": f"the check's command was not found{code}",
            "setup-failed": "the check could not be prepared",
        }[self.status]

    def __str__(self) -> str:
        return f"{self.phrase()}: {self.tail}"


class FailedTest(FrozenModel):
    name: str
    file: str | None = None
    """The test's file from the top of the repository, if the runner names it."""
    message: str = ""
    """Why it failed: the assertion first, then as much of the trace as fits."""
    is_load_error: bool = False
    """Whether a file or a package could not be loaded or built. `name` then names that."""

    def fails_like(self, other: "FailedTest") -> bool:
        """Compare the causes, apart from addresses, paths and times."""
        mine, theirs = (_VARYING.sub("", one.message.partition("\n")[0]) for one in (self, other))
        return mine == theirs


class SuiteResults(FrozenModel):
    """The outcome of each test. A name is unique, and is the same in every tree and worktree."""

    passed: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()
    failed: tuple[FailedTest, ...] = ()

    @property
    def failed_names(self) -> list[str]:
        return [test.name for test in self.failed]

    @property
    def executed(self) -> list[str]:
        return [*self.passed, *(test.name for test in self.failed if not test.is_load_error)]

    def missing_since(self, start: "SuiteResults") -> list[str]:
        """List the tests that ran at the start, and are now absent or skipped.

        The cases of a parametrised test are only counted, as their ids may differ on each run.
        """
        before, now = start.executed, set(self.executed)
        lost = _functions(before) - _functions(now)
        return [name for name in before if name not in now and _CASE.sub("", name) in lost]

    def missing_since_both(self, first: "SuiteResults", second: "SuiteResults") -> list[str]:
        """List the missing tests, given two checks of the start.

        Tests whose names differ between the two are only counted.
        """
        once, twice = first.executed, set(second.executed)
        steady = twice.intersection(once)
        varying = min(len(once), len(twice)) - len(steady)
        are_varying_lost = len(set(self.executed) - steady) < varying
        return [name for name in self.missing_since(first) if name in steady or are_varying_lost]

    def confirmed_by(self, again: "SuiteResults | None") -> Self:
        """Return the results with only the failures that a second check of the tree has too."""
        again = again or SuiteResults()
        known = set(self.failed_names)
        failed = tuple(test for test in again.failed if test.name in known)
        passed = dict.fromkeys((*self.passed, *again.passed))
        return evolve(self, passed=tuple(passed), failed=failed)

    def with_moved_files(self, moved: Mapping[str, str]) -> Self:
        """Return the results with the passing tests named after their files' new paths."""
        parts = (re.split(r"(::| > )", name, maxsplit=1) for name in self.passed)
        passed = tuple("".join([moved.get(file, file), *rest]) for file, *rest in parts)
        return evolve(self, passed=passed)

    def fails_only_as(self, start: "SuiteResults") -> bool:
        """Say whether the suite ran, and every test that failed had failed at the start too."""
        known = set(start.failed_names)
        is_known = (test.name in known and not test.is_load_error for test in self.failed)
        return bool(self.passed and self.failed) and all(is_known)


def _functions(names: Iterable[str]) -> Counter[str]:
    return Counter(_CASE.sub("", name) for name in names)


def short_name(test: str) -> str:
    """Return the part of a test's name that stands in its source."""
    return re.split(r"::| > |#", _CASE.sub("", test))[-1].strip()


class SuiteSummary(FrozenModel):
    """A piece of work's tests. Each list is cut off after `MAX_LISTED_TESTS` names."""

    passed: int = 0
    failed: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    flaky: tuple[str, ...] = ()
    failing_at_start: tuple[str, ...] = ()


Ruling = Literal["upheld", "wrong", "unspecified"]
"""The judge's ruling on a test.

`upheld`: the task calls for what the test expects. `wrong`: it calls for something else.
`unspecified`: it leaves that open.
"""

JUDGE = "the judge"
# Most tests are right and a judge can err, so a ruling against a test weighs less than one for it.
_COST_OF_FAILING: dict[Ruling | None, int] = {"upheld": 3, None: 1, "unspecified": 0, "wrong": -1}


class Dispute(FrozenModel):
    """A test that some candidates fail, and that a rival passes or the judge has written."""

    test: str
    author: str
    """A candidate's name, or `JUDGE`."""
    commit: Oid
    """A commit that has the test."""
    passed_by: tuple[str, ...]
    failed_by: tuple[str, ...]
    message: str = ""
    ruling: Ruling | None = None

    def is_upheld_against(self, name: str) -> bool:
        return name in self.failed_by and self.ruling == "upheld"

    def with_outcome(self, name: str, *, fails: bool, message: str | None) -> Self:
        passed_by, failed_by = (
            [one for one in side if one != name] for side in (self.passed_by, self.failed_by)
        )
        (failed_by if fails else passed_by).append(name)
        return evolve(
            self,
            passed_by=tuple(sorted(passed_by)),
            failed_by=tuple(sorted(failed_by)),
            message=message or self.message,
        )


def ranked(names: Sequence[str], disputes: Sequence[Dispute]) -> list[str]:
    """Sort candidates by the disputed tests that they fail, best first and else as given."""
    distinct = {(one.test, one.failed_by): one for one in disputes}.values()
    return sorted(
        names,
        key=lambda name: sum(
            _COST_OF_FAILING[one.ruling] for one in distinct if name in one.failed_by
        ),
    )
