"""What commit 0cf4117 stored opens, and its runs go on without running a finished job again."""

import shutil
from pathlib import Path

import pytest

from cyberined.config.files import read_user_settings

FIXTURE = Path(__file__).with_name("format-1")


@pytest.fixture
def stored(blank):
    blank.git("init", "--quiet", "--initial-branch=main")
    bundle = str(FIXTURE / "repository.bundle")
    blank.git("fetch", "--quiet", "--update-head-ok", bundle, "refs/*:refs/*")
    blank.git("reset", "--quiet", "--hard")
    shutil.copy(FIXTURE / "cyberine-identity", blank.path / ".git")
    return blank


def test_every_run_is_listed_and_shown(stored):
    states = {run: stored.json("show", run)["state"] for run in stored_ids(stored)}

    assert states == {
        "landed": "completed",
        "held": "ready",
        "manual": "awaiting-decision",
        "failed": "failed",
        "interrupted": "running",
    }
    assert "unreadable" not in stored.cli("status").stdout
    assert "damage" not in stored.cli("doctor", code=None).stdout


@pytest.mark.parametrize(
    ("command", "calls"),
    [
        ("land held", []),
        ("pick manual quick-2", []),
        ("resume failed", []),
        ("resume interrupted", ["interrupted slow implement", "interrupted quick judge"]),
    ],
)
def test_a_run_goes_on_and_lands(stored, command, calls):
    stored.signal("go")
    run = command.split()[1]

    stored.cli(*command.split())

    assert (stored.landings(), stored.calls()) == (["landed", run], calls)
    assert stored.read(f"{run}.txt") is not None


def test_a_landing_can_be_undone(stored):
    stored.cli("undo", "landed")

    assert stored.read("landed.txt") is None


def test_settings_with_every_key_load(stored, monkeypatch):
    shutil.copy(FIXTURE / "cyberine.toml", stored.home / ".config/cyberine")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(stored.home / ".config"))

    settings = read_user_settings()

    assert settings.layer["limits"]["budget_usd"] == 5
    assert settings.user_only.temporal.namespace == "default"


def stored_ids(project):
    return [ref.rpartition("/")[2] for ref in project.refs("refs/cyberine/runs")]
