from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from cyberined.engines.registry import login_for
from cyberined.model.settings import Temporal
from cyberined.workers.temporal.activity import Outbox, worker_directory


@given(st.ip_addresses() | st.ip_addresses(network="127.0.0.0/8") | st.ip_addresses(network="::1"))
def test_only_loopback_goes_without_tls(host):
    address = f"[{host}]:7233" if host.version == 6 else f"{host}:7233"
    plain = None
    with suppress(ValidationError):
        plain = Temporal(address=address, remote="/app.git")

    assert (plain is not None) == host.is_loopback
    assert Temporal(address=address, remote="/app.git", api_key_env="KEY").uses_tls


@pytest.mark.parametrize(
    ("engine", "login"),
    [
        ("claude:opus", "claude"),
        ("opencode-deepseek", "opencode"),
        ("loop-deepseek-direct:other-model", "api:deepseek"),
        ("api:OpenRouter/deepseek/model", "api:openrouter"),
    ],
)
def test_a_job_is_routed_by_what_it_must_be_logged_in_to(engine, login):
    assert login_for(engine) == login


def test_a_damaged_record_of_a_step_is_set_aside_and_stops_no_worker(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    (records := worker_directory() / "outbox").mkdir(parents=True)
    (records / "step.json").touch()

    assert Outbox.pending(config=None) == []
    assert [path.name for path in records.iterdir()] == ["step.damaged"]
