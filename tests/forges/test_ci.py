"""What the clients make of CI as it really behaves."""

from asyncio import run

import pytest

from cyberined.forges.base import APPROVAL_STATUS, Checks, ForgeError, Head, PullRequest
from cyberined.forges.jobs import Job, summarise
from cyberined.forges.logs import LOG_BYTES, LogExcerpt
from tests.forges.server import Response
from tests.forges.test_clients import tokens_sent_elsewhere, with_token


def proposed(server, forge):
    """Open a pull request of one commit, and return it as the client and the server have it."""
    server.commit("main")
    server.commit("a", "main")
    pull = run(forge.open_pull_request(Head(server.project, "a"), "main", "A", "", draft=False))
    return pull, server.pulls[pull.number]


def outcome(checks):
    return [job.name for job in checks.failed], sorted(checks.pending), checks.is_running


def test_a_failure_is_seen_beside_what_waits_for_a_person_and_in_the_queue(server):
    forge = with_token(server)
    pull, item = proposed(server, forge)

    def checks():
        return run(forge.checks(run(forge.pull_request(1)), "main"))

    assert checks() == Checks()
    log = "noise\n" * 20_000 + f"using {server.token}\n##[error]1 failed\n"
    server.fail_job(item, "tests", log + "postgres is up\n" * 2000)
    server.set_job(item, "optional", "failed", may_fail=True)
    server.set_job(item, "dropped", "cancelled")
    server.set_job(item, "slow", "running")
    assert outcome(checks())[::2] == (["tests"], True)
    server.set_job(item, "slow", "passed")
    server.set_job(item, "deploy", "manual")
    assert outcome(checks())[::2] == (["tests"], False)
    server.set_job(item, "screenshots", "running", is_external=True)
    server.set_job(item, "scanner", "failed", "2 findings", is_external=True)
    found = checks()
    assert (found.is_running, found.pending >= {"deploy", "screenshots"}) == (False, True)
    tests, scanner = found.failed
    assert (tests.name, scanner.name, scanner.summary) == ("tests", "scanner", "2 findings")
    shown = run(forge.log_of(tests))
    assert "noise\nnoise\nusing [redacted]\n##[error]1 failed" in shown
    assert (len(shown) <= LOG_BYTES, run(forge.log_of(scanner))) == (True, "")
    server.fail_job(server.tip("main"), "tests", "1 failed")
    assert outcome(run(forge.checks_of(server.tip("main")))) == (["tests"], [], False)

    server.commit("a", "a")
    pull = run(forge.pull_request(1))
    assert checks() == Checks()
    for passes, state in ((False, "pending"), (False, "pending"), (True, "success")):
        run(forge.set_approval_status(pull, passes, "Why " * 50))
        assert (server.approval_status(item), checks()) == (state, Checks())
    # Only GitLab refuses a status that is set already.
    sent = [one for one in server.requests if "/statuses/" in one.path]
    assert len(sent) == (2 if server.kind == "gitlab" else 3)

    server.set_job(item, "tests", "passed")
    assert not run(forge.is_queued(pull))
    item.is_queued = True
    assert (run(forge.is_queued(pull)), checks()) == (True, Checks())
    item.is_queued = False
    assert not run(forge.is_queued(pull))
    server.fail_in_queue(item, "tests", "broken together")
    [tests] = checks().failed
    assert (tests.name, run(forge.log_of(tests))) == ("tests", "broken together")
    assert ("merge queue" in tests.summary, run(forge.is_queued(pull))) == (True, False)
    server.commit("a", "a")
    assert checks() == Checks()

    server.commit("main", "main")
    assert not run(forge.must_be_up_to_date(pull))
    server.must_be_up_to_date = True
    # A merge queue on GitHub brings it up to date by itself.
    assert run(forge.must_be_up_to_date(pull)) == (server.kind == "gitlab")
    assert not tokens_sent_elsewhere(server)
    assert not [one for one in server.requests if one.path.startswith("/ci/")]


@pytest.mark.parametrize("is_fine_grained", [False, True])
def test_timeouts_invalid_workflows_and_required_checks_on_github(github, is_fine_grained):
    forge, github.is_fine_grained = with_token(github), is_fine_grained
    github.uses_rulesets = is_fine_grained
    pull, item = proposed(github, forge)
    workflow = ".github/workflows/ci.yml"

    def checks():
        return run(forge.checks(pull, "main"))

    github.workflow_runs = [{"conclusion": "failure"}]
    for github.required in ([], ["tests"]):
        [invalid] = checks().failed
        assert (invalid.name, "invalid" in invalid.summary) == (workflow, True)
    github.workflow_runs, github.required = None, []

    github.set_job(item, "dropped", "cancelled")
    assert checks() == Checks()
    github.set_job(item, "tests", "timed_out", "##[error]The operation was canceled.")
    [tests] = checks().failed
    assert (tests.name, tests.summary) == ("tests", "It exceeded the maximum execution time.")
    assert "canceled" in run(forge.log_of(tests))

    github.fail_job(item, "tests", "1 failed")
    other = {"id": 2**30, "check_suite_id": 2**30}
    for later, expected in (
        ({"workflow_id": 2, "status": "queued"}, (["tests"], [workflow], True)),
        ({"workflow_id": 2, "status": "waiting"}, (["tests"], [workflow], False)),
        ({"conclusion": "success"}, ([], [], False)),  # the same workflow has run again
    ):
        github.workflow_runs = [{}, other | later]
        assert outcome(checks()) == expected
    github.workflow_runs = None

    github.fail_job(item, "nightly", "flaky")
    github.set_job(item, "benchmark", "running")
    github.required = ["tests", APPROVAL_STATUS]
    assert outcome(checks()) == (["tests"], [], False)
    assert checks().failed[0].summary.endswith("not required: nightly.")
    github.required = ["tests", "not started"]
    assert outcome(checks()) == (["tests"], [workflow], True)
    github.required = [APPROVAL_STATUS]
    assert outcome(checks())[0] == ["tests", "nightly"]
    assert len([one for one in github.statuses if one == 403]) == is_fine_grained

    github.commit("main", "main")
    for github.must_be_up_to_date in (False, True):
        assert run(forge.must_be_up_to_date(pull)) == github.must_be_up_to_date
    if is_fine_grained:  # with no permission for Actions either, the failure must not pass unseen
        github.next_responses = [Response(200, {"statuses": []}), Response(403, {"message": "No"})]
        with pytest.raises(ForgeError, match="403"):
            run(forge.checks_of(pull.head))


def test_gitlab_reports_the_jobs_of_a_triggered_pipeline(gitlab):
    forge, pull = with_token(gitlab), PullRequest(1, "", "open", "a" * 40, "main")
    pipeline = {"id": 1, "project_id": 1, "sha": pull.head, "ref": "a", "status": "running"}
    pipeline["created_at"] = "2026-01-01T00:00:00Z"

    def job(name, status):
        return {"id": 1, "name": name, "status": status}

    failed, later = job("tests", "failed"), job("publish", "created")
    trigger = job("child", "running") | {"downstream_pipeline": pipeline | {"id": 2}}
    for jobs, expected in (
        ([failed, later], (["child: tests"], ["child: publish"], True)),
        (
            [failed, job("deploy", "manual"), later],
            (["child: tests"], ["child: deploy", "child: publish"], False),
        ),
    ):
        replies = ([pipeline], [], [trigger], [trigger], jobs, [], jobs)
        gitlab.next_responses = [Response(200, body) for body in replies]
        assert (outcome(run(forge.checks_of(pull.head))), gitlab.next_responses) == (expected, [])
    assert "/api/v4/projects/1/pipelines/2/jobs" in [one.path for one in gitlab.requests]


def test_a_job_has_one_name_for_a_push_and_a_pull_request():
    for *names, expected in (
        ("ci / test (3.11) (push)", "ci / test (3.11) (pull_request)", "ci / test (3.11)"),
        ("ci/woodpecker/push/lint", "ci/woodpecker/pr/lint", "ci/woodpecker/lint"),
    ):
        assert outcome(summarise(Job(name, "failed") for name in names))[0] == [expected]


@pytest.mark.parametrize("size", [29, 5000, 10**6])
def test_a_log_is_cut_around_its_first_and_last_failure_however_it_arrives(size):
    def excerpt(*parts):
        log, content = LogExcerpt(), "".join(parts).encode()
        for start in range(0, len(content), size):
            log.add(content[start : start + size])
        assert len(log.text()) <= LOG_BYTES
        return log.text()

    noise, service = "noise\n" * 3000, "postgres is up\n" * 1200
    failure = "assert 1 == 2\n##[error]Process completed with exit code 1."
    assert excerpt(noise, failure, "\n", service).endswith(f"noise\n{failure}")
    both = excerpt(noise, failure, "\n", service, "##[error]No artifact\n", noise)
    assert f"{failure}\n[lines are left out]\npostgres is up\n" in both
    assert both.endswith("No artifact")
    assert excerpt(service, noise, "the end").startswith("noise\n")
