"""Trouble that is not the task's pauses what it affects, and ends by itself."""

import json
import shutil
from datetime import datetime, timedelta

import pytest

from tests.agents.model.script import Rule
from tests.agents.test_logins_and_settings import log_in
from tests.clock import Clock
from tests.project import APPROVE, ROOT, eventually, picks
from tests.stories.test_real_agents import APPROVES, lab_for

WRITES = 'echo rest >> "$CYBERINE_RUN.txt"'
KEEPS_EACH = 'new=$(mktemp -p "$DESK"); cat > "$new"; mv "$new" "$new.json"'
WEEKLY_LIMIT = (
    'if [ ! -e "$DESK/clock" ]; then echo half > "$CYBERINE_RUN.txt"; '
    "echo 'Usage limit reached. Try again in 6 days.'; exit 1; fi"
)


def overloaded_once(word):
    return f'mkdir "$DESK/{word}" 2>/dev/null && echo "API Error: 529 Overloaded" && exit 1'


def next_pause(project, run="r", *, after=None):
    def other_pause():
        state = project.state(run)
        assert state["state"] not in ("failed", "ready", "completed"), state["reason"]
        return state.get("pause") != after and state.get("pause")

    return eventually(other_pause, "a pause")


def test_a_weekly_limit_holds_its_queue_through_a_restart_and_a_sleep_while_others_go_on(project):
    clock = Clock(project)
    project.engine("a", f"{WEEKLY_LIMIT}; {WRITES}")
    project.engine("b", WRITES)
    project.configure(fleet=["a"], check="true", repairs=0)
    project.configure_user(limits={"agents": 1}, notify=KEEPS_EACH)
    daemon = project.spawn(*clock.cyberined, ".")
    project.push("first")
    pause = next_pause(project, "first")
    project.push("queued")
    project.push("later", "Do the task\n\nCyberine-After: first")
    project.push("other", "Do the task\n\nCyberine-Fleet: b")

    assert project.rested("other")["result"]
    daemon.terminate()
    daemon.wait()
    project.spawn(*clock.cyberined, ".")
    assert next_pause(project, "first") == pause
    eventually(lambda: project.state("later").get("phase") == "waiting for another run")

    until = datetime.fromisoformat(pause["until"])
    assert timedelta(days=5) < until - clock.now() <= timedelta(days=6)
    runs = {run["id"]: run for run in project.json("status")}
    assert runs["first"]["pause"] == runs["queued"]["pause"] == pause
    assert (runs["queued"]["state"], runs["queued"]["phase"]) == ("queued", "paused")
    assert "land" not in [action["verb"] for action in runs["first"]["actions"]]
    inbox = project.json("inbox")
    assert inbox["paused"] == [pause]
    assert "first" not in [run["id"] for run in inbox["needs_you"]]
    for view in ("status", "inbox"):
        said = project.cli(view).stdout
        assert said.count("a is paused until") == said.count("(usage limit)") == 1
    assert project.calls("a implement") == ["a implement"]

    clock.advance(days=6)

    for run in ("first", "queued", "later"):
        assert project.rested(run)["merge"] == "merged", project.state(run)["reason"]
    assert project.read("first.txt") == "half\nrest\n"
    assert [one["turns"] for one in project.state("first")["candidates"]] == [1]
    notified = (json.loads(path.read_text()) for path in project.desk.glob("*.json"))
    assert [run["pause"] for run in notified if run["pause"]] == [pause]


def test_a_long_limit_is_notified_even_just_after_a_short_one(project):
    clock = Clock(project)
    wait = '$([ -e "$DESK/clock" ] && echo 6 days || echo 5 minutes)'
    project.engine("a", f'echo "Usage limit reached. Try again in {wait}."; exit 1')
    project.configure_user(notify=KEEPS_EACH)
    project.spawn(*clock.cyberine, "run", "Do the task", "--id=r", "--fleet=a")
    eventually(lambda: list(project.desk.glob("*.json")), "the first notification")

    clock.advance(minutes=7)

    eventually(lambda: len(list(project.desk.glob("*.json"))) == 2, "the second notification")
    sent = (json.loads(path.read_text())["pause"]["until"] for path in project.desk.glob("*.json"))
    assert datetime.fromisoformat(max(sent)) > clock.now() + timedelta(days=5)


def test_every_role_waits_out_an_overload(project):
    clock = Clock(project)
    for name in ("a", "b"):
        project.engine(name, f"echo {name}-made > $CYBERINE_RUN.txt")
    order = json.dumps({"items": [{"item": 2, "after": [1]}]})
    project.engine(
        "c",
        order=f"{overloaded_once('order')}; echo '{order}'",
        judge=f"{overloaded_once('judge')}; {picks('b-made')}",
        review=f"{overloaded_once('review')}; {APPROVE}",
    )
    roles = dict.fromkeys(("plan", "judge", "review"), "c")
    project.configure(fleet=["a", "b"], roles=roles, check="true", race="all")
    project.spawn(*clock.cyberined, ".")
    eventually(lambda: (project.path / ".git/cyberine/locks/daemon").exists())
    items = project.cli("run", "--each", "--id=r", "-F-", stdin="- one\n- two\n").stdout.split()

    pause = None
    for run, role in [("r", "order"), (items[0], "judge"), (items[0], "review")]:
        pause = next_pause(project, run, after=pause)
        assert (pause["engine"], pause["kind"]) == ("c", "overload")
        assert (project.desk / role).exists()
        clock.advance(minutes=1)

    assert project.json("wait", "r")["order"] == "planned"
    assert [project.read(f"{item}.txt") for item in items] == ["b-made\n", "b-made\n"]
    assert {project.state(item)["decided_by"] for item in items} == {"judge"}


@pytest.mark.parametrize("race", ["all", "ladder"])
def test_of_rivals_that_are_all_paused_the_first_to_return_is_enough(project, race):
    clock = Clock(project)
    project.engine("a", "echo half > r.txt; echo 'Usage limit reached. Try again in 6d'; exit 1")
    project.engine("b", f"{overloaded_once('b')}; {WRITES}")
    project.configure(fleet=["a", "b"], check="true", race=race)
    driver = project.spawn(*clock.cyberine, "run", "Do the task", "--id=r")
    eventually(lambda: len(project.json("agents")["paused"]) == 2)

    clock.advance(minutes=1)

    assert driver.wait() == 0, driver.output.read_text()
    assert (project.read("r.txt"), project.state()["decided_by"]) == ("rest\n", "check")


@pytest.mark.parametrize("cli", ["claude", "codex"])
def test_a_real_cli_goes_on_in_its_session_after_a_limit_a_weekly_limit_and_overload(project, cli):
    clock = Clock(project)
    # The last second of a minute, of which codex names only the start.
    soon = clock.now().replace(second=59, microsecond=0) + timedelta(minutes=30)
    next_week = soon + timedelta(days=6)
    half = {"run": ["echo half > out.txt"]}
    troubles = [
        (Rule(**half, refuse="limit", resets_at=int(soon.timestamp())), soon),
        (Rule(refuse="weekly limit", resets_at=int(next_week.timestamp())), next_week),
        (Rule(refuse="overload"), None),
    ]
    project.configure(fleet=[cli], check="grep half out.txt", repairs=0, limits={"calls": 2})
    with lab_for(project, cli) as lab:
        log_in(lab)  # claude reads a limit's end only under a subscription
        lab.script(troubles[0][0])
        driver = project.spawn(*lab.prefix, *clock.cyberine, "run", "Write the file", "--id=r")
        pause = None
        for number, (_, end) in enumerate(troubles, 1):
            pause = next_pause(project, after=pause)
            until = datetime.fromisoformat(pause["until"])
            assert (pause["engine"], pause["kind"]) == (cli, "limit" if end else "overload")
            assert end is None or end <= until <= end + timedelta(seconds=1)
            lab.script(*(rule for rule, _ in troubles[number:]), APPROVES)
            clock.advance(seconds=(until - clock.now()).total_seconds())

        assert driver.wait() == 0, driver.output.read_text()
        last = [one for one in lab.requests() if "last to look" not in one.prompt][-1]

    assert "echo half > out.txt" in last.body.replace("\\u003e", ">")
    assert project.read("out.txt") == "half\n"


def test_a_daemon_whose_package_is_replaced_restarts_and_fails_no_run(project):
    site = project.root / "site"
    shutil.copytree(ROOT / "cyberined", site / "cyberined")
    project.env["PYTHONPATH"] = str(site)
    project.engine("a", f'echo half > "$CYBERINE_RUN.txt"; await go; {WRITES}')
    project.configure(fleet=["a"], check="true", repairs=0, limits={"agents": 2})
    daemon = project.daemon()
    for run in "rst":
        project.push(run)
    eventually(lambda: len(project.calls()) == 2)

    (site / "cyberined").rename(site / "old")
    (site / "cyberined").mkdir()  # or the tests' own copy would be found
    (site / "cyberined/__init__.py").touch()
    project.signal("go")
    eventually(lambda: "is being replaced" in daemon.output.read_text())
    shutil.copytree(site / "old", site / "cyberined", dirs_exist_ok=True)

    assert [project.rested(run)["merge"] for run in "rst"] == ["merged"] * 3
    assert (daemon.poll(), daemon.output.read_text().count("serving")) == (None, 2)
