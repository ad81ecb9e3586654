"""Stopping an agent, telling a run more while it works, and trying again."""

import json

import pytest

from tests.project import APPROVE, chunk, eventually, picks

WRITES_THEN_HANGS = "echo half >> x.txt; touch $DESK/began; sleep 600"
GOES_ON = f"if [ -e x.txt ]; then echo rest >> x.txt; else {WRITES_THEN_HANGS}; fi"


def test_a_cancelled_agents_work_is_shown_and_built_on_but_cannot_land(project):
    project.engine("a", GOES_ON)
    driver = project.start("--fleet=a", "--check=true")
    project.await_file("began")
    cancelled = project.json("cancel", "r")
    driver.wait()

    shown = project.cli("diff", "r")
    assert ("+half" in shown.stdout, "is unfinished" in shown.stderr) == (True, True)
    assert [one["verb"] for one in cancelled["actions"]] == ["resume", "tell"]
    assert "has no result" in project.cli("land", "r", "--force", code=2).stderr

    project.cli("tell", "r", "Use tabs")

    assert project.read("x.txt") == "half\nrest\n"
    assert project.prompt("a implement").count("Use tabs") == 1
    assert project.json("diff", "r", "a")["unfinished"] is False


def hangs_once(name):
    return f"if mkdir $DESK/{name} 2>/dev/null; then sleep 600; fi"


def notes(*words):
    """An agent that adds a line for each of the words that it is told, and has no line for."""
    return "; ".join(
        f"if grep -q {word} $CYBERINE_PROMPT_FILE && ! grep -qs {word} x.txt; "
        f"then echo {word} >> x.txt; fi"
        for word in words
    )


def test_what_is_told_in_any_phase_reaches_the_agent_the_reviewer_and_the_landing(project):
    words = ("working", "checking", "reviewing", "landing")
    told = [f"while-{word}" for word in words]
    work = f"[ -e x.txt ] || echo half > x.txt; {hangs_once('working')}; {notes(*told)}"
    project.engine("a", work, review=f"{hangs_once('reviewing')}; {APPROVE}")
    project.configure(roles={"review": "a"})
    in_work = f"if [ -e x.txt ]; then {hangs_once('checking')}; fi"
    check = f"{in_work}; if [ -e newer.txt ]; then {hangs_once('landing')}; fi"
    driver = project.start("--fleet=a", f"--check={check}")

    for word, text in zip(words, told, strict=True):
        project.await_file(word)
        if word == "working":
            project.commit({"newer.txt": ""})  # so that the merge has a check of its own
        assert project.cli("tell", "r", text, "--bg").stdout == "r\n"

    assert driver.wait() == 0, driver.output.read_text()
    assert (project.landings(), project.read("x.txt").split()) == (["r"], ["half", *told])
    assert len(project.calls("implement")) == 5
    assert all(text in project.prompt("a review") for text in told)
    assert project.verdict()["instructions"] == told
    message = project.git("log", "-1", "--format=%B")
    assert all(f"Added to the task: {text}" in message for text in told)


def test_an_instruction_during_the_check_goes_to_the_author_before_any_check_or_review(project):
    project.engine("a", f"echo x >> x.txt; {notes('tabs')}", review=APPROVE)
    project.configure(roles={"review": "a"})
    on_old_work = f"echo ran >> $DESK/checks; {hangs_once('checking')}"
    check = f'if [ "$(cat x.txt)" = x ]; then {on_old_work}; fi'
    driver = project.start("--fleet=a", f"--check={check}")
    project.await_file("checking")

    project.cli("tell", "r", "Use tabs")

    assert (driver.wait(), project.read("x.txt")) == (0, "x\nx\ntabs\n")
    assert (project.desk / "checks").read_text() == "ran\n"


@pytest.mark.parametrize("phase", ["turn", "check"])
def test_landing_a_cancelled_run_says_what_was_never_done(project, phase):
    hang = hangs_once("due")
    turn = f"echo y > y.txt; {hang if phase == 'turn' else 'true'}"
    work = f"if [ -e x.txt ]; then {turn}; else echo x > x.txt; fi"
    project.engine("a", work, review=f"{hangs_once('reviewing')}; {APPROVE}")
    project.configure(roles={"review": "a"})
    driver = project.start("--fleet=a", f"--check=if [ -e y.txt ]; then {hang}; fi")
    project.await_file("reviewing")
    eventually(lambda: project.state()["phase"] == "in review", "the result")
    project.cli("tell", "r", "Add y", "--bg")
    project.await_file("due")
    cancelled = project.json("cancel", "r")
    driver.wait()

    landed = project.json("land", "r")

    doubts = ['it was made without the instruction "Add y"', "it has not been reviewed"]
    verdict = project.verdict()
    assert [one["detail"] for one in cancelled["doubts"]] == verdict["doubts"] == doubts
    assert all(doubt in landed["reason"] for doubt in doubts)
    assert verdict["not_reviewed"] == "the user took it without a review"
    assert "instructions" not in verdict
    assert "Add y" not in project.git("log", "-1", "--format=%B")


def test_a_contest_goes_on_and_a_winner_that_had_finished_gets_a_turn(project):
    project.engine("a", f"echo by-a >> x.txt; {notes('tabs')}", judge=picks("by-a"))
    project.engine("b", f"echo by-b >> x.txt; {hangs_once('began')}", judge=picks("by-a"))
    driver = project.start("--fleet=a,b", "--check=true")
    project.await_file("began")
    eventually(lambda: project.state()["candidates"], "the first candidate")

    run = project.json("tell", "r", "Use tabs")

    assert (driver.wait(), run["winner"]) == (0, "a")
    assert project.read("x.txt") == "by-a\nby-a\ntabs\n"
    assert "by-b\nby-b\n" in project.kept("x.txt")
    assert "Use tabs" in project.prompt("b implement")


def test_a_competitor_that_is_named_goes_on_alone(project):
    project.engine("a", "sleep 600")
    project.engine("b", f"echo by-b >> x.txt; {hangs_once('began')}; {notes('tabs')}")
    project.start("--fleet=a,b", "--check=true")
    project.await_file("began")

    assert "Valid candidates: a, b" in project.cli("tell", "r", "zed", "Use tabs", code=2).stderr
    project.cli("tell", "r", "B", "Use tabs")

    assert (project.read("x.txt"), project.processes("a.sh")) == ("by-b\nby-b\ntabs\n", [])


def test_a_swarms_planner_and_chunks_are_told_and_its_fixer_gets_what_some_lacked(project):
    plan = json.dumps({"chunks": [chunk("x"), chunk("y", after="x")]})
    work = f"echo 1 >> $CYBERINE_CHUNK.txt; [ $CYBERINE_CHUNK = x ] || {hangs_once('working')}"
    planner = f"{hangs_once('planning')}; echo '{plan}'"
    project.engine("a", work, plan=planner, fix=notes("for-the-whole"))
    driver = project.start("--mode=swarm", "--fleet=a", "--check=true")

    for phase, text in (("planning", "for-the-plan"), ("working", "for-the-whole")):
        project.await_file(phase)
        project.cli("tell", "r", text, "--bg")

    assert driver.wait() == 0, driver.output.read_text()
    assert (project.read("x.txt"), project.read("y.txt")) == ("1\nfor-the-whole\n", "1\n1\n")
    assert "for-the-plan" in project.prompt("a plan")
    fixer = project.prompt("a fix")
    assert (fixer.count("for-the-plan"), fixer.count("for-the-whole")) == (1, 2)


def test_a_daemons_runs_are_told_by_a_push_and_from_a_clone_and_keep_their_places(project):
    work = f"echo began > $CYBERINE_RUN.txt; {hangs_once('began')}; await go"
    project.engine("a", f"{work}; grep -o 'told-[a-z-]*' $CYBERINE_PROMPT_FILE > $CYBERINE_RUN.txt")
    project.configure(fleet=["a"], check="true", limits={"agents": 1})
    project.git("clone", "--quiet", ".", clone := project.root / "clone")
    project.daemon()
    item = project.cli("run", "--each", "--order=any", "- The item").stdout.strip()
    project.await_file("began")
    project.cli("run", "Wait for a place", "--id=queued", "--remote=origin", "--bg", cwd=clone)

    queued = project.json("tell", "queued", "told-remotely", "--bg", cwd=clone)
    command = project.git("commit-tree", "-m", f"tell {item} told-by-push", "HEAD^{tree}")
    project.git("push", "--quiet", ".", f"{command}:refs/cyberine/commands/c")
    reply = eventually(lambda: project.refs("refs/cyberine/replies/c"), "the reply")
    project.signal("go")
    project.cli("wait", item, "queued")

    assert (queued["state"], len(queued["instructions"])) == ("queued", 1)
    assert project.git("log", "--format=%s", *reply) == "done"
    assert project.read(f"{item}.txt") == "told-by-push\n"
    assert project.read("queued.txt") == "told-remotely\n"
    assert len(project.calls("implement")) == 3


def test_runs_that_lacked_anothers_work_go_on_from_the_tip_with_their_own(project):
    lacks = "[ -e needed.txt ] || { echo 'STATUS: blocked'; exit; }"
    own = "$CYBERINE_RUN.txt"
    project.engine("empty", f"{lacks}; cp needed.txt {own}")
    project.engine("half", f"echo half >> {own}; {lacks}; cat needed.txt >> {own}")
    project.engine("cut", f"echo half >> {own}; {hangs_once('began')}; cat needed.txt >> {own}")
    project.engine("clash", "echo mine > needed.txt; echo 'STATUS: blocked'")
    project.configure(check="true", repairs=0)
    for name, code in (("empty", 1), ("half", 3), ("clash", 3)):
        project.run(f"--fleet={name}", id=name, code=code)
    driver = project.start("--fleet=cut", id="cut")
    project.await_file("began")
    project.cli("cancel", "cut")
    driver.wait()
    start = project.tip()
    project.commit({"needed.txt": "needed\n"})

    assert project.cli("resume", "empty", "cut", "--bg").stdout == "empty\ncut\n"
    assert "stalled" not in [run["standing"] for run in project.json("status")]
    project.cli("tell", "half", "It is there now")
    project.cli("wait", "empty", "cut")
    stays = project.cli("resume", "clash", code=3)

    assert project.read("empty.txt") == "needed\n"
    assert project.read("half.txt") == project.read("cut.txt") == "half\nhalf\nneeded\n"
    assert f"from {start[:12]}, as its work conflicts with main in needed.txt" in stays.stderr
    assert "conflicts with them in:\n| needed.txt" in project.prompt("clash implement")
    for name in ("empty", "half", "cut"):
        assert "# The branch has moved\n" in project.prompt(f"{name} implement")


def test_a_timeout_names_its_setting_and_trying_again_takes_the_new_value(project):
    project.engine("a", "sleep 0.5; echo work > x.txt")
    project.configure(fleet=["a"], check="sleep 0.5", repairs=0)
    project.configure_user(limits={"timeout": 0.1, "check_timeout": 0.1})

    assert "`limits.timeout`" in project.run(code=1)["reason"]
    assert "`limits.check_timeout`" in project.json("resume", "r", "--timeout=5m", code=1)["reason"]
    project.configure_user(limits={"timeout": 0.1, "check_timeout": "5m"})

    assert project.json("resume", "r")["merge"] == "merged"

    project.configure_user(limits={"timeout": 0.1, "check_timeout": 0.1})
    assert "`limits.check_timeout`" in project.cli("undo", "r", code=1).stderr
