"""`status`, `inbox`, `show` and `wait` tell of a backlog as a whole."""

import json

import pytest

from tests.api.server import ChatServer, call, calls, says
from tests.project import eventually
from tests.stories.test_backlogs import Night


@pytest.fixture
def night(project):
    return Night(project)


def test_a_backlog_stands_for_its_waiting_items_and_names_the_best_decision(night, project):
    night.put(verdict_a="VERDICT: risk", needs_c="never")
    night.put(plan=json.dumps({"items": [{"item": 2, "after": [1], "question": "Which b?"}]}))
    night.give("- a\n- b\n- c\n" + "".join(f"- w{n} (after 3)\n" for n in range(25)))
    whole, (a, b, c) = night.wait(code=3), map(night.ids.get, "abc")

    assert (whole["is_backlog"], whole["order"], whole["backlog"]) == (True, "planned", None)
    counts = {"items": 28, "done": 0, "waiting": 26, "undecided": 2, "decision": c, "releases": 25}
    assert counts.items() <= whole["progress"].items()
    assert [one["waits_for"] for one in whole["items"][:4]] == [[], [a], [], [c]]
    assert (night.show("b")["backlog"], night.show("b")["stands_on"]) == ("todo", [a])
    for command in ("status", "inbox"):
        shown = project.cli(command).stdout
        assert f"deciding on {c} would release 25 items" in shown
        assert (f"{b} waits for {a}" in shown, night.ids["w9"] in shown) == (True, False)
    assert f"\n{a} " in project.cli("status").stdout
    inbox = project.json("inbox")
    assert [one["id"] for one in inbox["needs_you"]] == ["todo", c, a]
    assert (inbox["in_progress"], len(inbox["waiting"])) == ([], 26)
    shown = project.cli("show", "todo").stdout
    assert (shown.count("Which b?"), night.ids["w9"] in shown) == (2, True)  # and in the timeline
    for command in ("diff", "shell", "apply"):
        assert "todo is a backlog" in project.cli(command, "todo", code=2).stderr
    assert f"builds on {a}, which HEAD lacks" in project.cli("apply", b, code=1).stderr


def test_an_item_that_may_start_again_is_not_reported_as_failed(night, project):
    project.configure_user(notify=f"cat >> {project.desk}/told; echo >> {project.desk}/told")
    night.plans()
    night.put(needs_b="a", stall_a="")
    night.give("a b")
    eventually(lambda: night.show("b")["state"] == "failed")

    inbox = project.json("inbox")
    assert (inbox["needs_you"], inbox["waiting"][0]["may_start_again"]) == ([], True)
    assert "0 of 2 items done, 1 in progress, 1 waiting" in project.cli("status").stdout

    waiting = project.spawn("cyberine", "wait", "todo")
    eventually(lambda: waiting.output.read_text().startswith("0 of 2 items done"))
    project.signal("go-a")
    assert waiting.wait() == 0
    progress = waiting.output.read_text()
    assert all(f"{night.ids[word]} landed as" in progress for word in "ab")
    told = map(json.loads, (project.desk / "told").read_text().splitlines()[:2])
    assert [one["standing"] for one in told] == ["landed", "landed"]


def test_a_clone_follows_the_items_of_a_backlog(night, project):
    project.cli("init")
    for name in ("mine", "theirs"):
        project.git("clone", "-q", ".", project.root / name)
    project.daemon()
    night.put(stall_b="")
    night.give("a b", "--order=list", "--remote=origin", cwd=project.root / "mine")

    waiting = project.spawn("cyberine", "wait", "todo", cwd=project.root / "mine")
    eventually(lambda: night.landed() and "items done" in waiting.output.read_text())
    project.cli("sync", "origin", cwd=project.root / "theirs")
    assert "of 2 items done" in project.cli("inbox", cwd=project.root / "theirs").stdout
    project.signal("go-b")

    assert waiting.wait() == 0
    assert f"{night.ids['b']} landed as" in waiting.output.read_text()


def test_the_cost_is_that_of_all_items_and_the_total_budget_holds_them_back(night, project):
    def agent(request):
        if request.results:
            return says("Done.", usage={"cost": 1.5})
        return calls(call("run", command="echo more >> out.txt"), usage={"cost": 0})

    with ChatServer(otherwise=agent) as server:
        project.configure_user(providers={"local": {"base_url": server.url}})
        project.configure(fleet=["api:local/m"], check="true", review=False)
        night.give("a b", "--order=list", "--total-budget=1.5")

        assert "resume todo --budget" in night.wait(code=3)["reason"]
        assert "$1.50" in project.cli("status").stdout.splitlines()[1]
        whole = project.json("resume", "todo", "--budget=5")

    assert (whole["progress"]["cost_usd"], whole["total_budget_usd"]) == (3, 5)
    assert (night.landed(), project.json("inbox")["cost_usd"]) == (["a", "b"], 3)
