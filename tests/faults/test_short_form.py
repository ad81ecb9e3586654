import pytest

from tests.faults.trial import run_trial
from tests.project import need


@pytest.mark.long
@pytest.mark.races
@pytest.mark.parametrize("upstream", [False, True])
def test_no_promise_breaks_while_processes_are_killed_at_random(
    project, tmp_path_factory, upstream
):
    project.needs_sandbox()
    need("redis-server")
    root = tmp_path_factory.mktemp("faults")

    figures, violations = run_trial(root, seed=1, kills=50, sandbox="required", upstream=upstream)

    assert violations == []
    assert figures["landings"] >= 3
    assert figures["tells to active runs"] >= 2
    assert figures["items"]["completed"] >= 4
    assert figures["services used"] >= figures["landings"]
