import pytest
from hypothesis import given
from hypothesis import strategies as st

from cyberined.model.evidence import Dispute, FailedTest, SuiteResults, ranked

NAMES = st.lists(st.text("abc", min_size=1, max_size=2), unique=True)


@given(NAMES, NAMES, NAMES)
def test_a_test_is_missing_exactly_if_it_ran_before_and_does_not_now(before, passed, skipped):
    now = SuiteResults(passed=passed, skipped=[name for name in skipped if name not in passed])

    assert set(now.missing_since(SuiteResults(passed=before))) == set(before) - set(passed)


def test_cases_are_counted_and_a_file_that_now_loads_is_not_missed():
    start = SuiteResults(
        passed=["t[0x1]", "u[a]", "u[b]"],
        failed=[FailedTest(name="red"), FailedTest(name="new.py", is_load_error=True)],
    )

    assert SuiteResults(passed=["t[0x2]", "u[a]"]).missing_since(start) == ["u[b]", "red"]
    assert not start.fails_only_as(start)


@pytest.mark.parametrize(
    ("ruling", "best"), [("upheld", "b"), (None, "b"), ("wrong", "a"), ("unspecified", "c")]
)
def test_rulings_order_the_candidates_and_put_none_out(ruling, best):
    dispute = Dispute(
        test="t", author="b", commit="", passed_by=["b"], failed_by=["a"], ruling=ruling
    )
    others = Dispute(test="u", author="b", commit="", passed_by=[], failed_by=["c"], ruling=ruling)

    order = ranked(
        ["a", "c", "b"] if ruling != "unspecified" else ["c", "a", "b"], [dispute, others]
    )

    assert (order[0], sorted(order)) == (best, ["a", "b", "c"])


def test_names_that_vary_at_the_start_are_only_counted():
    first, second = (SuiteResults(passed=["a", "b", name]) for name in ("at 1", "at 2"))

    assert SuiteResults(passed=["a", "at 3"]).missing_since_both(first, second) == ["b"]
    assert SuiteResults(passed=["a", "b"]).missing_since_both(first, second) == ["at 1"]
