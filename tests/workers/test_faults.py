"""Workers, drivers and the server that die, pause or are missing."""

from signal import SIGCONT, SIGKILL, SIGSTOP, SIGTERM

import pytest

from tests.clock import Clock
from tests.project import eventually
from tests.stories.test_pauses import next_pause


@pytest.fixture(autouse=True)
def engine_a(project):
    project.engine("a", 'echo $WORKER > a.txt; touch "$DESK/on $WORKER"; await "go $WORKER"')
    project.configure(fleet=["a"], check="true")


def wait_until_started(project, cluster):
    worker = cluster.busy_with("a")
    project.await_file(f"on {worker.name}")
    return worker, *(other for other in cluster.workers.values() if other is not worker)


def jobs_recorded(project):
    return project.git("log", "--format=%s", "--grep= finished in ", "refs/cyberine/runs/r")


def test_a_killed_workers_job_goes_to_another_and_its_edits_are_delivered_later(project, cluster):
    cluster.configure(heartbeat_timeout="5s")
    cluster.two_workers()
    driver = project.start()
    first, second = wait_until_started(project, cluster)

    first.end(SIGKILL)
    project.await_file(f"on {second.name}")
    assert {process.environ()["WORKER"] for process in project.processes("a.sh")} == {second.name}
    first.start().ready()
    eventually(lambda: "is kept as" in first.output)
    eventually(lambda: cluster.busy_with("a") is second)
    project.signal(f"go {second.name}")

    assert driver.wait() == 0
    assert project.read("a.txt") == f"{second.name}\n"
    assert project.kept("a.txt") == {"w1\n", "w2\n"}
    assert f"a moves from {first.name} to {second.name}" in driver.output.read_text()
    assert cluster.refs() == []


def test_a_worker_that_is_stopped_hands_its_job_on_as_often_as_it_takes(project, cluster):
    cluster.worker("w1").ready()
    driver = project.start()
    for stopping, following in (("w1", "w2"), ("w2", "w3")):
        project.await_file(f"on {stopping}")
        cluster.worker(following).ready()
        assert cluster.workers[stopping].end(SIGTERM) == 0
    project.signal("go w3")

    assert driver.wait() == 0
    assert (project.read("a.txt"), project.kept("a.txt")) == ("w3\n", {"w1\n", "w2\n", "w3\n"})


def test_a_worker_that_comes_back_late_cannot_have_its_result_taken_too(project, cluster):
    cluster.configure(heartbeat_timeout="5s")
    project.configure(fleet=["a"], check="until [ -e $DESK/checked ]; do sleep 0.1; done")
    cluster.worker("w1").ready()
    driver = project.start()
    [first] = wait_until_started(project, cluster)

    # Its polls stay open, and are older than any of the newcomer's.
    first.process.send_signal(SIGSTOP)
    second = cluster.worker("w2").ready()
    project.signal(f"go {first.name}")
    project.signal(f"go {second.name}")
    eventually(lambda: jobs_recorded(project))
    first.process.send_signal(SIGCONT)
    eventually(lambda: "is kept as" in first.output)
    project.signal("checked")

    assert driver.wait() == 0
    [taken] = jobs_recorded(project).splitlines()
    assert taken.startswith(f"a on {second.name} ")
    assert (project.read("a.txt"), project.landings()) == (f"{second.name}\n", ["r"])
    assert project.kept("a.txt") == {"w1\n", "w2\n"}


def test_a_job_that_kills_two_workers_is_not_given_to_a_third(project, cluster):
    cluster.configure(heartbeat_timeout="5s")
    for worker in [cluster.worker(name) for name in ("w1", "w2", "w3")]:
        worker.ready()
    driver = project.start()
    first, *_ = wait_until_started(project, cluster)
    first.end(SIGKILL)
    eventually(lambda: cluster.busy_with("a") is not first)
    cluster.busy_with("a").end(SIGKILL)

    assert driver.wait() == 1
    assert "its worker stopped responding" in project.state()["reason"]
    assert len(project.calls()) <= 2
    assert "its edits stay on the worker" in driver.output.read_text()

    first.start().ready()
    eventually(lambda: "is kept as" in first.output)
    assert len(cluster.refs()) == 1
    project.cli("gc", "r")
    assert cluster.refs() == []


@pytest.mark.parametrize("number", [SIGKILL, SIGTERM])
@pytest.mark.parametrize("is_still_running", [True, False])
def test_the_next_driver_takes_the_job_that_the_last_one_sent(
    project, cluster, number, is_still_running
):
    worker = cluster.worker("w1").ready()
    driver = project.start()
    wait_until_started(project, cluster)
    driver.send_signal(number)
    driver.wait()

    if not is_still_running:
        project.signal("go w1")
        eventually(lambda: "finished" in worker.output)
    resumed = project.spawn("cyberine", "resume", "r")
    eventually(lambda: "a starts" in resumed.output.read_text())
    project.signal("go w1")

    assert resumed.wait() == 0
    assert (project.calls(), project.landings()) == (["a implement"], ["r"])
    assert len(jobs_recorded(project).splitlines()) == 1


@pytest.mark.parametrize("on_disk", [True, False])
def test_a_restarted_server_costs_no_job(project, serverless, on_disk):
    cluster = serverless
    cluster.start_server(on_disk=on_disk)
    cluster.configure(heartbeat_timeout="3s")
    project.engine("b", 'touch "$DESK/b"; await outage; echo b > b.txt')
    worker = cluster.worker("w1").ready()
    driver = project.start("--fleet=a,b", "--manual")
    wait_until_started(project, cluster)
    project.await_file("b")

    cluster.kill_server()
    eventually(lambda: "waiting for Temporal" in driver.output.read_text())
    project.signal("outage")
    eventually(lambda: "b on w1 finished" in worker.output)
    cluster.start_server(on_disk=on_disk)
    eventually(lambda: "b on w1 finished" in driver.output.read_text())
    project.signal("go w1")

    assert driver.wait() == 3
    assert [one["check"] for one in project.state()["candidates"]] == ["passed", "passed"]
    assert sorted(project.calls()) == ["a implement", "b implement"]


def test_a_job_that_no_worker_can_take_fails_and_one_that_must_queue_waits(project, cluster):
    cluster.configure(worker_timeout="3s")
    unserved = project.run(code=1)
    assert "no worker has offered commands for 3s" in unserved["reason"]
    assert "cyberine worker" in unserved["reason"]
    assert cluster.refs() == []

    cluster.worker("w1", agents=1).ready()
    driver = project.start("--fleet=a,a,codex", "--manual", id="queue")
    eventually(lambda: "codex was not started" in driver.output.read_text())
    assert len(project.calls()) == 1
    project.signal("go w1")

    assert driver.wait() == 3
    unfinished = [one["unfinished"] for one in project.state("queue")["candidates"]]
    assert unfinished == [None, None, "no worker has offered codex for 3s"]
    assert project.json("resume", "r")["merge"] == "merged"


def test_a_finished_job_waits_on_its_worker_while_the_remote_is_away(project, cluster):
    cluster.worker("w1").ready()
    driver = project.start()
    wait_until_started(project, cluster)

    away = cluster.remote.rename(cluster.remote.with_name("away"))
    project.signal("go w1")
    eventually(lambda: "a on w1 is waiting for `temporal.remote`" in driver.output.read_text())
    away.rename(cluster.remote)

    assert (driver.wait(), project.calls()) == (0, ["a implement"])


def test_a_worker_with_another_remote_is_named_as_the_cause(project, cluster):
    project.git("init", "--quiet", "--bare", str(project.root / "other.git"))
    other = project.user["temporal"] | {"remote": str(project.root / "other.git")}
    cluster.worker("w1", temporal=other).ready()

    reason = project.run(code=1)["reason"]

    assert "on w1, the step's request is not in this worker's `temporal.remote`" in reason


def test_a_worker_that_may_not_push_finds_out_before_an_agent_is_paid(project, cluster):
    refusal = "#!/bin/sh\nif grep -q cyberine/out; then echo read only; exit 1; fi\n"
    project.write({"hooks/pre-receive": refusal}, cluster.remote)
    cluster.worker("w1").ready()

    reason = project.run(code=1)["reason"]

    assert ("read only" in reason, project.calls()) == (True, [])


def test_a_worker_that_lacks_a_tool_decides_nothing(project, cluster):
    project.write({"tool": "#!/bin/sh\necho $WORKER >> made.txt\n"}, project.root / "tools")
    cluster.worker("w1").ready()
    cluster.worker("w2", env={"PATH": f"{project.root}/tools:{project.env['PATH']}"}).ready()
    for name in "abc":
        project.engine(name, f"echo {name} > {name}.txt")
    check = "(cd /tmp && tool) && test ! -e c.txt || exit 1"
    project.configure(check=check, engines={"t": {"command": ["tool"]}})

    run = project.run("--fleet=t,t,a,b,c", "--manual", code=3)

    assert [one["check"] for one in run["candidates"]] == [*["passed"] * 4, "failed"]
    assert project.kept("made.txt") == {"w2\n"}
    assert run["notices"] == [
        "the check failed on w1, and passed on w2 with the same tree: "
        "it is flaky, or w1 lacks something that it needs"
    ]
    report = project.cli("doctor", code=1).stdout
    assert ("problem check on w1" in report, "note    check on w2" in report) == (True, True)


def test_a_job_waits_out_a_workers_limit_and_another_account_finishes_it(project, cluster):
    clock, limited = Clock(project), cluster.worker("w1").ready()
    limit = "echo half > a.txt; echo 'Usage limit reached. Try again in 6 days'; exit 1"
    project.engine("a", f'if [ "$WORKER" = w1 ]; then {limit}; fi; echo rest >> a.txt')
    driver = project.spawn(*clock.cyberine, "run", "Do the task", "--id=r", "--repairs=0")
    first = next_pause(project)

    clock.advance(minutes=1)
    second = next_pause(project, after=first)
    assert (second["until"], project.calls()) == (first["until"], ["a implement"])
    limited.end(SIGTERM)
    cluster.worker("w2").ready()
    clock.advance(minutes=5)

    assert driver.wait() == 0, driver.output.read_text()
    assert project.read("a.txt") == "half\nrest\n"
