"""Runs whose jobs and checks happen on workers."""

import asyncio
import json
import os
import subprocess
from pathlib import Path

from cyberined.git.repository import Repository
from cyberined.workers.temporal.activity import repack_mirrors, worker_directory
from cyberined.workspace.sessions import session_directory
from tests.api.server import ChatServer, call, calls, says
from tests.isolation.test_services import FETCH, ON_ANY_PORT, with_web_service
from tests.project import chunk, eventually, need, picks

ON_A_WORKER = 'test -n "$WORKER"'


def test_all_three_modes_land_what_two_workers_made_and_checked(project, cluster):
    cluster.two_workers(agents=1)
    plan = json.dumps({"chunks": [chunk("x"), chunk("y"), chunk("z", after=["x", "y"])]})
    meet = 'touch "$DESK/$CYBERINE_RUN $WORKER"; await "$CYBERINE_RUN w1"; await "$CYBERINE_RUN w2"'
    for name in ("a", "b"):
        project.engine(
            name,
            f"{meet}; echo {name}-made $(ls) > ${{CYBERINE_CHUNK:-$CYBERINE_RUN}}.txt",
            plan=f"echo '{plan}'",
            judge=picks("b-made"),
            synthesize="echo both > fusion.txt",
        )
    project.configure(fleet=["a", "b"], check=ON_A_WORKER)

    runs = [project.run(f"--mode={mode}", id=mode) for mode in ("compete", "fusion", "swarm")]

    assert [(run["merge"], run["winner"]) for run in runs] == [
        ("merged", "b"),
        ("merged", "synthesis"),
        ("merged", None),
    ]
    assert project.read("compete.txt").startswith("b-made")
    assert project.read("fusion.txt") == "both\n"
    assert "x.txt y.txt" in project.read("z.txt")
    assert len(project.kept("compete.txt", "compete")) == 2
    assert set(project.git("log", "--format=%an %cn", "main").split()) == {"Tester"}
    assert "finished" in project.git("log", "--grep= on w2 ", "refs/cyberine/runs/swarm")
    assert cluster.refs() == []
    assert not list(cluster.machines.glob("w*/.local/state/cyberine/*/logs/*/*"))


def test_an_agent_on_the_only_slot_asks_for_the_check_which_then_does_not_run_again(
    project, cluster
):
    cluster.worker("w1", agents=1).ready()
    project.engine("a", 'echo 1 > a.txt; cyberine check > "$DESK/reply"; echo $? >> "$DESK/reply"')

    run = project.run("--fleet=a", '--check=echo "$WORKER" >> "$DESK/checks"')

    assert (project.desk / "reply").read_text().endswith("the check passed.\n0\n")
    assert (run["merge"], (project.desk / "checks").read_text()) == ("merged", "w1\n")
    assert project.git("for-each-ref", "refs/cyberine/checks", cwd=cluster.remote) == ""


def test_a_running_job_can_be_watched_and_cancelled_and_its_work_is_kept(project, cluster):
    cluster.two_workers()
    project.engine("a", "echo half > a.txt; seq 20000; echo still at it; await go")
    driver = project.start("--fleet=a")
    worker = cluster.busy_with("a")
    follower = project.spawn("cyberine", "logs", "r", "-f")

    eventually(lambda: "a | still at it" in follower.output.read_text())
    view = project.cli("agents").stdout
    assert all(word in view for word in (worker.name, "still at it", "+1 -0")), view
    project.cli("cancel", "r", code=None)

    assert (driver.wait(), project.state()["state"]) == (1, "cancelled")
    assert (project.processes("a.sh"), project.kept("a.txt")) == ([], {"half\n"})
    assert (cluster.refs(), cluster.running_steps()) == ([], {})
    follower.wait()
    heading, *lines = follower.output.read_text().splitlines()
    assert heading.startswith("a | == a")
    printed = [line.removeprefix("a | ") for line in lines]
    assert printed[:20001] == [*map(str, range(1, 20001)), "still at it"]

    project.signal("go")
    assert project.json("resume", "r")["state"] == "ready"


def test_a_job_on_a_worker_that_is_told_more_goes_on_from_its_files(project, cluster):
    cluster.worker("w1").ready()
    began = "echo half > x.txt; touch $DESK/began; sleep 600"
    project.engine("a", f"grep -o tabs-please $CYBERINE_PROMPT_FILE >> x.txt || {{ {began}; }}")
    driver = project.start("--fleet=a", "--check=true")
    project.await_file("began")

    run = project.json("tell", "r", "tabs-please")

    assert (driver.wait(), project.read("x.txt")) == (0, "half\ntabs-please\n")
    assert [job["worker"] for job in run["jobs"]] == ["w1", "w1"]
    assert (project.processes("a.sh"), cluster.refs()) == ([], [])


def test_time_limits_and_a_first_pass_stop_jobs_on_workers(project, cluster):
    cluster.two_workers()
    project.engine("slow", "echo half > slow.txt; touch $DESK/$CYBERINE_RUN; sleep 600")
    project.engine("quick", "await first; echo done > quick.txt")

    late = project.run("--fleet=slow", "--timeout=2s", id="late")
    first = project.run("--fleet=slow,quick", "--first", "--check=true", id="first")

    assert late["candidates"][0]["unfinished"] == "stopped after 2s (`limits.timeout`)"
    assert (first["winner"], project.processes("slow.sh")) == ("quick", [])
    assert project.kept("slow.txt", "late") == project.kept("slow.txt", "first") == {"half\n"}


def test_an_engine_goes_to_the_worker_with_its_key_which_stays_there(project, cluster):
    secret = "sk-only-on-w2-0123456789"
    spends = call("write", path="x.txt", content="half"), call("run", command="sleep 600")
    writes = call("write", path="x.txt", content="whole")
    replies = calls(*spends, usage={"cost": 2.0}), calls(writes), says("done")
    with ChatServer(*replies, says("VERDICT: approve")) as server:
        provider = {"local": {"base_url": server.url, "api_key_env": "LOCAL_KEY"}}
        without = cluster.worker("w1", providers=provider)
        cluster.worker("w2", providers=provider, env={"LOCAL_KEY": secret}).ready()
        assert "api:local" not in without.ready().output
        project.configure(fleet=["api:local/model"], check="env; grep whole x.txt")

        stopped = project.run("--budget=1", code=1)
        assert (stopped["cost_usd"], project.kept("x.txt")) == (2.0, {"half"})
        assert project.processes("sleep 600") == []
        run = project.json("resume", "r", "--budget=5")

    assert (run["merge"], project.read("x.txt")) == ("merged", "whole")
    travelled = project.git("cat-file", "--batch-all-objects", "--batch", cwd=cluster.remote)
    assert "x.txt" in travelled
    assert secret not in travelled + project.cli("logs", "r").stdout


def test_with_no_fleet_set_it_is_what_the_workers_are_logged_in_to(project, cluster):
    done = '{"type":"result","subtype":"success","is_error":false,"result":"VERDICT: approve"}'
    claude = f"""#!/bin/sh
case "$*" in
*auth*) echo '{{"loggedIn": true}}' ;;
*) echo $WORKER > made.txt; echo '{done}' ;;
esac
"""
    project.write({"claude": claude}, project.root / "agents")
    cluster.worker("w1").ready()
    assert "no worker offers an agent" in project.cli("run", "x", code=2).stderr
    cluster.worker("w2", env={"PATH": f"{project.root}/agents:{project.env['PATH']}"}).ready()
    project.configure(check=ON_A_WORKER)

    run = project.run()

    assert (run["winner"], project.read("made.txt")) == ("claude", "w2\n")
    report = project.cli("doctor").stdout
    assert "they offer claude, commands, checks" in report
    assert "check on w1: passes" in report
    assert "check on w2: passes" in report
    project.configure(engines={"mine": {"command": ["./agent.sh"]}})
    assert "./agent.sh is not committed" in project.cli("doctor", "--quick", code=1).stdout


def test_a_manual_run_keeps_worktrees_on_the_users_machine(project, cluster):
    cluster.worker("w1").ready()
    project.engine(
        "a",
        "git switch -c idea; git commit -m x --allow-empty; git switch -d -; echo $WORKER >> a.txt",
    )
    project.run("--fleet=a", "--manual", f"--check={ON_A_WORKER}", code=3)
    project.cli("tell", "r", "a", "Once more")
    [kept] = Path(project.home).glob(".local/state/cyberine/*/worktrees/*/tree/*/a.txt")
    kept.write_text(kept.read_text() + "by hand\n")

    project.cli("pick", "r", "a")

    assert project.read("a.txt") == "w1\nw1\nby hand\n"
    assert "refs/cyberine/results/r/a-idea" in project.refs("refs/cyberine/results/")


def test_a_prompt_larger_than_temporal_takes_and_an_attachment_reach_the_worker(project, cluster):
    cluster.worker("w1").ready()
    measure = 'cat "$(dirname "$CYBERINE_PROMPT_FILE")"/attachments/*.diff | wc -c > size.txt'
    quote = 'cat "$(dirname "$CYBERINE_PROMPT_FILE")"/attachments/*/spec.md > quoted.txt'
    project.engine("a", "seq 400000 > big.txt", synthesize=f"{measure}; {quote}")
    project.write({"spec.md": "the spec\n"}, project.root)

    project.run("--fleet=a,a", "--mode=fusion", "--land", "--attach=../spec.md")

    assert int(project.read("size.txt")) > 4 * 2**20
    assert project.read("quoted.txt") == "the spec\n"


def test_artifacts_travel_from_a_worker_to_the_reviewer_and_the_user(project, cluster):
    cluster.worker("w1").ready()
    reads = (
        'cat "$(dirname "$CYBERINE_PROMPT_FILE")"/attachments/artifacts/*; echo VERDICT: approve'
    )
    project.engine("a", 'touch new.txt; echo drawn > "$CYBERINE_ARTIFACTS/shot.txt"', review=reads)
    project.configure(check='echo timed > "$CYBERINE_ARTIFACTS/times.txt"', roles={"review": "a"})

    run = project.run("--fleet=a")

    assert run["review"]["text"].startswith("drawn\ntimed\n")
    assert [Path(one).read_text() for one in project.json("artifacts")][:2] == [
        "drawn\n",
        "timed\n",
    ]


def test_large_files_travel_both_ways(project, cluster):
    need("git-lfs")
    project.git("lfs", "install", "--local")
    project.commit({".gitattributes": "*.bin filter=lfs -text\n", "old.bin": "large\n"})
    project.engine("a", "cat old.bin old.bin > new.bin")
    # `git daemon` does not serve LFS, so this remote is a directory that both can see.
    project.git("init", "--quiet", "--bare", str(project.root / "lfs.git"))
    cluster.configure(remote=str(project.root / "lfs.git"))
    cluster.worker("w1").ready()

    project.run("--fleet=a", "--check=grep large new.bin")

    assert project.read("new.bin").startswith("version https://git-lfs")
    assert (project.path / "new.bin").read_text() == "large\nlarge\n"


def test_a_worker_removes_the_sessions_of_old_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    mirror = worker_directory() / "repositories/0/app.git"
    subprocess.run(["git", "init", "--quiet", "--bare", mirror], check=True)
    old, recent = (session_directory(Repository(mirror, None), run) for run in ("old", "recent"))
    for directory in (old, recent):
        (directory / "digest").mkdir(parents=True)
    os.utime(old, (0, 0))

    asyncio.run(repack_mirrors())

    assert (old.exists(), recent.exists()) == (False, True)


def test_jobs_and_checks_on_a_worker_get_services_variables_and_a_teardown(project, cluster):
    cluster.worker("w1").ready()
    sees = f'[ "$({FETCH})" = "$CYBERINE_JOB" ] && echo "$CYBERINE_JOB $WORKER" >> $DESK/saw'
    project.engine("a", f"{sees} && echo 1 > x.txt")
    project.configure(services={"web": ON_ANY_PORT | {"command": "echo no locale; exit 3"}})

    failed = project.run("--fleet=a", f"--check={sees}", code=1)

    assert "the service web failed (exit 3): no locale" in failed["reason"]
    logs = project.home.glob(".local/state/cyberine/*/logs/r/*.web-service")
    assert ({log.read_text() for log in logs}, project.calls()) == ({"no locale\n"}, [])

    with_web_service(project, teardown='echo "$CYBERINE_JOB $WORKER" >> $DESK/torn; exit 4')
    run = project.json("resume", "r")

    saw, torn = ((project.desk / name).read_text().splitlines() for name in ("saw", "torn"))
    assert (run["merge"], len(saw) > 1, sorted(saw)) == ("merged", True, sorted(torn))
    assert {line.split()[1] for line in saw} == {"w1"}
    assert "on w1, a job of r was not cleaned up: teardown failed (exit 4)" in str(run["notices"])
    assert project.processes("http.server") == []
