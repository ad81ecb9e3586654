from tests.faults.trial import run_trial


def test_no_promise_breaks_while_processes_are_killed_at_random(tmp_path):
    figures, violations = run_trial(tmp_path, seed=1, kills=50)

    assert violations == []
    assert figures["landings"] >= 3
