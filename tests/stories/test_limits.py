import pytest

from tests.project import chunk, eventually

HITS_A_LIMIT = "echo half > x.txt; echo 'Usage limit reached. Try again in {}.' >&2; exit 1"


def test_at_a_usage_limit_the_next_engine_takes_over_and_no_attempt_is_used_up(project):
    project.engine("a", HITS_A_LIMIT.format("5h"))
    project.engine("b", "mkdir $DESK/once && exit 1; echo whole >> x.txt")
    project.engine("c", "echo rest >> x.txt")

    project.run("--fleet=a,c", "--check=true", project.plan(chunk("x")))
    assert project.read("x.txt") == "half\nrest\n"
    assert "Work in progress" in project.prompt("c implement x")

    project.run("--fleet=a,b", "--check=true", project.plan(chunk("x")), id="later")
    assert project.calls("a ") == ["a implement x"]
    assert "a is paused until" in project.cli("agents").stdout


def test_a_contest_does_not_wait_hours_for_one_competitor(project):
    project.engine("a", HITS_A_LIMIT.format("5h"))
    project.engine("b", "echo whole > x.txt")

    assert project.run("--fleet=a,b", "--check=grep whole x.txt")["winner"] == "b"


@pytest.mark.parametrize("complaint", ["Not logged in", "Your credit balance is too low"])
def test_an_engine_that_keeps_failing_is_paused_after_a_few_calls(project, complaint):
    project.engine("a", f"echo '{complaint}'; exit 1")
    project.configure(fleet=["a"])
    names = [f"r{number}" for number in range(10)]
    project.git(
        "push",
        "-q",
        ".",
        *(f"{project.request(name)}:refs/cyberine/requests/{name}" for name in names),
    )

    project.daemon()

    assert all(complaint in project.rested(name)["reason"] for name in names)
    assert len(project.calls()) == 3
    assert complaint in project.json("agents")["paused"][0]["reason"]
    assert complaint in project.cli("doctor", code=1).stdout
    assert "paused" not in project.cli("agents", "--unpause=a").stdout


def test_the_limit_on_agents_holds_over_all_runs(project):
    project.configure_user(limits={"agents": 2})
    project.engine("a", "await go")
    first = project.start("--fleet=a,a", id="one")
    eventually(lambda: len(project.calls()) == 2)

    second = project.start("--fleet=a", id="two")

    eventually(lambda: project.state("two").get("phase") == "waiting for a slot")
    assert "running, waiting for a slot" in project.cli("status").stdout
    assert len(project.calls()) == 2
    project.signal("go")
    assert (first.wait(), second.wait(), len(project.calls())) == (0, 0, 3)


def test_an_agent_that_is_not_on_the_path_is_named_with_the_path(project):
    said = project.cli("run", "x", "--fleet=codex", code=2).stderr

    assert "codex is not installed" in said
    assert project.env["PATH"] in said


def test_past_a_stated_limit_the_refusal_needs_little_memory(project):
    project.engine("a")
    capped = ("sh", "-c", 'ulimit -d 400000; exec cyberine "$@"', "sh", "run", "--fleet=a")
    plan = project.plan(*(chunk(f"c{number}") for number in range(1001)))

    for arguments, limit in [
        (("-F", "/dev/zero"), "1 MiB"),
        (("x", "--plan=/dev/zero"), "8 MiB"),
        (("x", plan), "1,000"),
    ]:
        done = project.execute(*capped, *arguments)
        assert (done.returncode, limit in done.stderr) == (2, True), done.stderr


def test_a_task_at_the_limit_reaches_the_agent_and_a_pushed_one_past_it_fails(project):
    project.engine("a")
    task = "Title\n" + "x" * (2**20 - 9) + "end"

    project.cli("run", "-F", "-", "--fleet=a", stdin=task)
    project.push("big", task * 30)

    assert task in project.prompt("a implement")
    assert "1 MiB" in project.json("resume", "big", code=1)["reason"]


def test_after_a_dead_login_resume_goes_on_from_the_work_so_far(project):
    dies = "echo half > x.txt; echo Not logged in; exit 1"
    project.engine("a", f"if [ ! -e $DESK/logged-in ]; then {dies}; fi; echo rest >> x.txt")
    run = project.run("--fleet=a", "--check=true", code=1)
    assert (run["result"], run["next"]) == (None, "cyberine resume r")

    project.signal("logged-in")
    project.cli("resume", "r")

    assert project.read("x.txt") == "half\nrest\n"


def test_a_failing_test_about_rate_limits_pauses_nothing(project):
    report = "FAILED tests/test_rate_limit.py::test_429 - Rate limit exceeded"
    project.engine("a", f"echo '{report}'; echo '1 failed in 0.1s'; exit 1")

    run = project.run("--fleet=a", "--check=true", code=1)

    assert [job["failure"]["kind"] for job in run["jobs"]] == ["other"]
    assert project.json("agents")["paused"] == []


def test_a_run_says_before_its_first_job_which_engines_its_budget_cannot_bind(project):
    project.engine("a", "echo x > x.txt")
    warning = "the budget may not hold for a: a plain command reports no tokens"

    said = project.cli("run", "x", "--fleet=a", "--check=true", "--budget=1").stderr

    assert said.index(warning) < said.index("a starts")
    assert project.json("show")["notices"] == [warning]
    for flag in ("--dry-run", "--bg"):
        assert warning in project.cli("run", "x", "--fleet=a", "--budget=1", flag).stderr


def test_an_acp_agent_that_is_taken_for_a_plain_command_is_no_success(project):
    project.engine("a", """echo '{"jsonrpc": "2.0", "error": {"code": -32700}}'""")

    assert 'set protocol = "acp"' in project.run("--fleet=a", code=1)["reason"]
