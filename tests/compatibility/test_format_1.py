"""What releases 0.1 and 0.2 stored opens whole, and goes on with no finished job run again."""

import json
import shlex
import shutil

import pytest

from cyberined.config.files import read_user_settings
from tests.compatibility.make_fixture import DIRECTORY, FIXTURES, UNSTABLE, kill, restore

# What the reason for each run's rest must still say, in whatever sentence.
CAUSES = {
    "0.1": {"held": "held.txt"},
    "0.1-swarms": {},
    "0.2": {
        "refused": "sworm",
        "failed": "No luck.",
        "risk": "review",
        "rejected": "review",
        "ignored": "notes.ignored",
        "conflict": "conflict.txt",
        "checkout": "checkout.txt",
        "land-given": "land-given.txt",
        "question": "Which one?",
        "chunk-question": "Which one?",
    },
}
A_TURN = ["implement", "review"]
# The fixture, the commands that land a run, the calls that they make, and the run's file on main.
WAYS_ON = [
    ("0.1", "land held", [], "quick"),
    ("0.1", "pick manual quick-2", [], "quick"),
    ("0.1", "resume failed", [], "quick"),
    ("0.1", "resume interrupted", ["slow implement", "quick judge"], "quick"),
    ("0.1-swarms", "land swarm-ready", [], None),
    ("0.1-swarms", "resume in-check", ["review"], "turn 1"),
    ("0.2", "resume cancelled", A_TURN, "turn 1"),
    ("0.2", "resume failed", A_TURN, "turn 1"),
    ("0.2", "resume red", ["review"], "turn 1"),
    ("0.2", "land risk", [], "turn 3"),
    ("0.2", "tell rejected More", A_TURN, "turn 4"),
    ("0.2", "land ignored", [], "turn 1"),
    ("0.2", "resume checkout", [], "turn 1"),
    ("0.2", "pick manual a-2", [], "turn 1"),
    ("0.2", "tell question This", A_TURN, "turn 2"),
    ("0.2", "tell chunk-question This", ["implement y", "review"], None),
    ("0.2", "land unasked; resume queued", A_TURN, "turn 1"),
    ("0.2", "resume in-job", A_TURN, "turn 1"),
    ("0.2", "resume in-repair", A_TURN, "turn 2"),
    ("0.2", "resume in-tell; land in-tell", A_TURN, "turn 2"),
    ("0.2", "resume in-review", ["review"], "turn 1"),
    ("0.2", "land archived-ready", [], "turn 1"),
    ("0.2", "resume archived-failed", A_TURN, "turn 1"),
]


def reopen(project, name):
    restore(project, name)
    project.signal("go")


def differences(old, new, path=""):
    """List where the new JSON lacks a key of the old, or has another value."""
    if isinstance(old, dict) and isinstance(new, dict):
        pairs = [(key, value, new.get(key, "no such key")) for key, value in old.items()]
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        pairs = zip(range(len(old)), old, new, strict=True)
    else:
        return [] if old == new else [f"{path} was {old!r}, and is {new!r}"]
    return [found for key, *values in pairs for found in differences(*values, f"{path}/{key}")]


@pytest.mark.parametrize("name", FIXTURES)
def test_every_run_reads_as_its_release_showed_it(blank, name):
    reopen(blank, name)
    saved = json.loads((DIRECTORY / f"{name}.json").read_text())
    if name == "0.2":  # a size now includes the ignored files that `land` would take
        saved["ignored"]["size"] |= {"files": 2, "added": 2}
    refs = blank.git("for-each-ref")

    shown = {run: blank.json("show", run) for run in saved}

    masked = {run: one | dict.fromkeys(one.keys() & UNSTABLE) for run, one in shown.items()}
    assert differences(saved, masked) == []
    for run, cause in CAUSES[name].items():
        assert cause in shown[run]["reason"]
    listed = {row["id"]: row["state"] for row in blank.json("status", "--all")}
    assert listed == {run: one["state"] for run, one in saved.items()}
    waiting = [run for run, state in listed.items() if state in ("ready", "awaiting-decision")]
    inbox = blank.cli("inbox").stdout
    assert [run for run in waiting if run not in inbox] == []
    assert blank.git("for-each-ref") == refs
    said = inbox + blank.cli("status").stdout + blank.cli("doctor", code=None).stdout
    assert ("unreadable" in said, "damage" in said) == (False, False), said


@pytest.mark.parametrize(
    ("name", "commands", "calls", "text"), WAYS_ON, ids=[f"{way[0]} {way[1]}" for way in WAYS_ON]
)
def test_a_run_goes_on_and_lands(blank, name, commands, calls, text):
    reopen(blank, name)

    for command in map(shlex.split, commands.split(";")):
        blank.cli(*command)

    run = command[1]
    assert (blank.landings()[-1], blank.landings().count(run)) == (run, 1)
    assert blank.calls() == [f"{run} {call}" for call in calls]
    if text:
        assert blank.read(f"{run}.txt") == f"{text}\n"
    else:
        assert all(blank.read(f"{run}{chunk}.txt") for chunk in "xy")
    assert blank.read("notes.ignored") == ("notes\n" if run == "ignored" else None)


def test_what_was_held_for_a_look_does_not_land_by_itself(blank):
    reopen(blank, "0.2")
    before = blank.tip()

    blank.cli("resume", "unasked")
    blank.cli("resume", "ignored", code=3)
    blank.cli("resume", "manual", code=3)
    (blank.desk / "go").unlink()  # so the reviewer still objects
    for run in ("risk", "rejected"):
        blank.cli("resume", run, code=3)

    assert blank.tip() == before


def test_a_land_that_was_held_still_counts_and_keeps_its_message(blank):
    reopen(blank, "0.2")

    run = blank.json("resume", "land-given")

    assert (run["landed"], run["review"]["verdict"], blank.calls()) == (blank.tip(), "risk", [])
    assert blank.git("log", "-1", "--format=%s", "main^2") == "A subject of the user's"


def test_a_conflict_goes_to_the_mediator_again(blank):
    reopen(blank, "0.2")

    blank.cli("land", "conflict")

    assert [call for call in blank.calls() if "review" not in call] == ["conflict mediate"]
    assert blank.read("conflict.txt") == "both\n"


@pytest.mark.parametrize(
    ("name", "landed"),
    [("0.1", ["landed"]), ("0.1-swarms", ["swarm-landed"]), ("0.2", ["landed", "archived-landed"])],
)
def test_a_landing_can_be_undone_once(blank, name, landed):
    reopen(blank, name)

    for run in landed:
        assert blank.git("ls-files", f"{run}*")
        blank.cli("undo", run)
        assert not blank.git("ls-files", f"{run}*")

    for run in [*landed, *["undone"] * (name != "0.1")]:
        blank.cli("undo", run, code=2)
        blank.cli("land", run, code=2)
    assert blank.calls() == []


def test_tell_goes_on_from_a_completed_run_and_a_refusal_stays(blank):
    reopen(blank, "0.2")

    for run, follows in (("landed", "landed"), ("no-changes", None)):
        told = blank.json("tell", run, "Once more")
        assert (told["follows"], told["landed"]) == (follows, blank.tip())

    assert "sworm" in blank.cli("resume", "refused", code=2).stderr


def test_the_work_under_a_lease_with_the_keys_of_0_2_is_collected(project):
    first = "echo half > x.txt; touch $DESK/began; sleep 600"
    project.engine("a", f"if mkdir $DESK/once; then {first}; fi; echo rest >> x.txt")
    driver = project.start("--fleet=a", "--check=true")
    project.await_file("began")
    kill(project, driver)
    leases = list(project.home.glob(".local/state/cyberine/**/lease*.json"))
    assert leases
    old_names = {"step_id": "ticket", "setup_outputs": "provided"}
    for path in leases:
        lease = json.loads(path.read_text())
        lease = {old_names.get(key, key): value for key, value in lease.items()}
        assert lease.keys() >= {"ticket", "provided"}
        path.write_text(json.dumps(lease))

    project.cli("resume", "r")

    assert ("half\n" in project.kept("x.txt"), project.landings()) == (True, ["r"])


def test_settings_with_every_key_load(blank, monkeypatch):
    shutil.copy(DIRECTORY / "cyberine.toml", blank.home / ".config/cyberine")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(blank.home / ".config"))

    settings = read_user_settings()

    assert settings.layer["limits"]["budget_usd"] == 5
    assert settings.user_only.temporal.namespace == "default"
