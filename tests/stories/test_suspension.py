"""A driver that is stopped, as by Ctrl-Z."""

import signal
import sys
import time

import pytest

from tests.project import eventually

HANG = "touch $DESK/began; sleep 600"


def suspend_at(project, driver, name):
    project.await_file(name)
    driver.send_signal(signal.SIGSTOP)


@pytest.mark.parametrize("who", ["agent", "check"])
def test_a_job_is_ended_at_its_limit_while_the_driver_is_suspended(project, who):
    project.engine("a", f"echo 1 > x.txt; {HANG if who == 'agent' else ''}")
    project.configure(
        fleet=["a"],
        check=f"test ! -e x.txt || {{ {HANG}; }}" if who == "check" else "true",
        limits={"timeout" if who == "agent" else "check_timeout": "3s"},
    )
    driver = project.start()
    suspend_at(project, driver, "began")

    eventually(lambda: not project.processes("sleep 600"), "the job's end")
    driver.send_signal(signal.SIGCONT)
    driver.wait()

    run = project.json("show", "r")
    if who == "agent":
        assert run["jobs"][0]["failure"]["kind"] == "timeout"
    else:
        assert run["checks"][0]["status"] == "timeout"


@pytest.mark.parametrize("settles_on", ["exit", "commit"])
def test_an_agent_that_finishes_in_time_has_not_timed_out(project, settles_on):
    work = "touch $DESK/began; await go; seq 500000; seq 100000 >&2; echo 1 > x.txt; "
    work += "git add .; git commit -qm x; " if settles_on == "commit" else ""
    work += "touch $DESK/done; " + ("sleep 600" if settles_on == "commit" else "")
    project.engine("a", work, settles_on=settles_on)
    driver = project.start("--fleet=a", "--check=true", "--timeout=5s")
    suspend_at(project, driver, "began")
    project.signal("go")
    project.await_file("done")

    time.sleep(5.5)
    driver.send_signal(signal.SIGCONT)

    assert driver.wait() == 0
    assert project.json("show", "r")["jobs"][0]["failure"] is None
    assert "500000" in project.cli("logs", "r").stdout


def test_a_git_that_finishes_while_its_caller_is_suspended_has_not_timed_out(project):
    caller = (
        "import asyncio, os, pathlib; from cyberined.system.process import *\n"
        "script = f'kill -STOP {os.getpid()}; (sleep 3; kill -CONT {os.getpid()}) & seq 100000'\n"
        "command = Command(['sh', '-c', script], pathlib.Path(), os.environ)\n"
        "print(asyncio.run(capture(command, timeout=2)).stdout.split()[-1].decode())"
    )

    assert project.execute(sys.executable, "-c", caller).stdout == "100000\n"


def test_cancel_names_a_suspended_driver_and_its_advice_works(project):
    project.engine("a", HANG)
    driver = project.start("--fleet=a")
    suspend_at(project, driver, "began")

    said = project.cli("cancel", "r", code=1).stderr

    assert "is suspended" in said
    assert f"`kill -CONT {driver.pid}`" in said
    assert "running, suspended" in project.cli("status").stdout
    assert f"Next: kill -CONT {driver.pid}" in project.cli("show", "r").stdout
    driver.send_signal(signal.SIGCONT)
    assert (driver.wait(), project.state()["state"]) == (1, "cancelled")


@pytest.mark.parametrize(
    ("wait", "said"),
    [
        ("queue", "the landing queue of main, held by run first (suspended"),
        ("slot", "a slot for agents, held by run first (suspended"),
        ("after", "first to land (suspended"),
    ],
)
def test_a_run_that_waits_says_for_whom(project, wait, said):
    pause = "touch $DESK/began; until [ -e $DESK/go ]; do sleep 0.05; done"
    project.engine("a", "echo 1 > $CYBERINE_RUN.txt")
    project.engine("slow", f"{pause}; echo 1 > first.txt")
    project.configure(fleet=["a"], check="true", limits={"agents": 1 if wait == "slot" else 4})
    if wait == "queue":
        project.run("--no-land", f"--check=test ! -e moved || {{ {pause}; }}", id="first")
        project.commit({"moved": ""})
        first = project.spawn("cyberine", "land", "first")
    else:
        first = project.start("--fleet=slow", id="first")
    suspend_at(project, first, "began")
    second = project.start(*(["--after=first"] if wait == "after" else []))

    eventually(lambda: f"waiting for {said}" in project.cli("status").stdout, "the wait's report")
    assert f"waiting for {said}" in project.git("log", "refs/cyberine/runs/r")
    assert said in project.json("show", "r")["waiting_for"]
    project.signal("go")
    first.send_signal(signal.SIGCONT)

    assert (first.wait(), second.wait()) == (0, 0)
    assert project.state()["waiting_for"] is None
