"""Real CLIs whose subscription's login expires, at a server whose refresh token works once."""

import json
import time

import pytest
import trustme

from cyberined.model.steps import JobResult
from tests.agents.lab import KEYS
from tests.agents.model.script import Rule
from tests.agents.model.tokens import access_token
from tests.agents.test_sessions import jobs_for

FILES = {"claude": ".claude/.credentials.json", "codex": ".codex/auth.json"}
JOBS = 2


def use_subscription(project, lab):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(lab.home / ".lab/ca.crt")
    host = authority.issue_cert("platform.claude.com")
    host.private_key_and_cert_chain_pem.write_to_path(lab.home / ".lab/host")
    project.env = {name: value for name, value in project.env.items() if name not in KEYS}
    project.env |= {
        "HTTPS_PROXY": lab.url,
        "NO_PROXY": "127.0.0.1",
        "NODE_EXTRA_CA_CERTS": str(lab.home / ".lab/ca.crt"),
        "CODEX_REFRESH_TOKEN_URL_OVERRIDE": f"{lab.url}/oauth/token",
    }
    project.configure_user(pass_env=["CODEX_REFRESH_TOKEN_URL_OVERRIDE"])
    features = "[features]\nenable_request_compression = false\napps = false\nplugins = false\n"
    own = (lab.home / ".codex/config.toml").read_text()
    lab.put(".codex/config.toml", f'chatgpt_base_url = "{lab.url}"\n{own}{features}')


def log_in(lab, engine, seconds_left, refresh="dummy-refresh"):
    token = access_token(end := time.time() + seconds_left)
    claude = {"accessToken": token, "refreshToken": refresh, "expiresAt": int(end * 1000)}
    codex = {"id_token": token, "access_token": token, "refresh_token": refresh, "account_id": "me"}
    logins = {
        "claude": {"claudeAiOauth": claude | {"scopes": ["user:inference"]}},
        "codex": {"auth_mode": "chatgpt", "tokens": codex, "last_refresh": "2026-01-01T00:00:00Z"},
    }
    return lab.put(FILES[engine], json.dumps(logins[engine]))


def start(jobs):
    return [jobs.start(run=f"r{number}") for number in range(JOBS)]


def assert_refreshed_once(jobs, drivers):
    assert [driver.wait() for driver in drivers] == [0] * len(drivers)
    results = [JobResult.model_validate_json(driver.output.read_text()) for driver in drivers]
    assert [result.failure for result in results] == [None] * len(drivers), jobs.log
    assert (jobs.lab.home / ".lab/refreshes").read_text().split() == ["dummy-refresh"]
    assert '"dummy-refresh-next"' in (jobs.lab.home / FILES[jobs.engine]).read_text()


@pytest.mark.parametrize(
    ("engine", "sandbox"), [("claude", True), ("codex", True), ("codex", False)]
)
def test_jobs_that_start_on_an_expired_login(project, engine, sandbox):
    with jobs_for(project, engine, sandbox) as jobs:
        use_subscription(project, jobs.lab)
        log_in(jobs.lab, engine, -10)

        assert_refreshed_once(jobs, start(jobs))


@pytest.mark.parametrize("engine", FILES)
def test_jobs_that_are_running_when_the_login_expires(project, engine):
    with jobs_for(project, engine, sandbox=True) as jobs:
        use_subscription(project, jobs.lab)
        # Both refresh at their first request in the last five minutes.
        due_at = time.time() + 10
        log_in(jobs.lab, engine, 310)
        jobs.lab.script(Rule(run=[f"until [ $(date +%s) -gt {due_at:.0f} ]; do sleep 0.05; done"]))

        assert_refreshed_once(jobs, start(jobs))


def test_a_refused_refresh_leaves_the_users_login_as_it_was(project):
    with jobs_for(project, "claude", sandbox=True) as jobs:
        use_subscription(project, jobs.lab)
        login = log_in(jobs.lab, "claude", -10, refresh="revoked")
        before = login.read_text()

        assert jobs.run().failure.kind == "login"

        assert "revoked" in (jobs.lab.home / ".lab/refreshes").read_text()
        assert login.read_text() == before
