"""Stopping an agent, telling a run more while it works, and trying again."""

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
