import signal
from contextlib import suppress

import psutil
import pytest

from tests.project import eventually


@pytest.fixture
def project(project):
    project.engine("a", 'echo "$CYBERINE_RUN" > "$CYBERINE_RUN.txt"')
    project.configure(fleet=["a"], check="true")
    return project


@pytest.mark.races
def test_thirty_runs_end_together_under_two_daemons_and_survive_a_gc(project):
    names = [f"r{number}" for number in range(30)]
    project.daemon()
    project.daemon()

    project.git(
        "push",
        "-q",
        ".",
        *(f"{project.request(name)}:refs/cyberine/requests/{name}" for name in names),
    )
    runs = [project.rested(name) for name in names]
    project.git("pack-refs", "--all")
    project.git("gc", "--quiet", "--prune=now")

    assert sorted(project.landings()) == sorted(names)
    assert len(project.calls()) == 30
    for name, run in zip(names, runs, strict=True):
        assert project.note("verdicts", run["request"])["landed"] == run["landed"]
        assert project.read(f"{name}.txt", f"refs/cyberine/results/{name}/final") == f"{name}\n"
    assert project.git("status", "--porcelain") == ""
    project.git("fsck", "--strict")

    project.push("after-packing")
    assert project.rested("after-packing")["state"] == "completed"


def test_bad_requests_fail_with_their_cause_and_the_daemon_goes_on(project):
    project.daemon()
    blob = project.git("hash-object", "-w", "--stdin", stdin="text")
    orphan = project.git("commit-tree", "-m", "No base", "HEAD^{tree}")
    project.git(
        "push",
        ".",
        f"{blob}:refs/cyberine/requests/blob",
        f"{orphan}:refs/cyberine/requests/orphan",
    )
    project.push("typo", "Task\n\nCyberine-Mod: swarm")
    project.push("value", "Task\n\nCyberine-Mode: sworm")
    project.push("branch", "Task\n\nCyberine-Target: nowhere")
    project.push("engine", "Task\n\nCyberine-Fleet: claud")
    project.push("empty", "")
    project.push("odd/na$(me)é", "Fine")

    causes = {
        "blob": "is not a commit",
        "orphan": "no parent",
        "typo": "Did you mean 'Cyberine-Mode'?",
        "value": "'compete', 'swarm' or 'fusion'",
        "branch": "no branch 'nowhere'",
        "engine": "Did you mean 'claude'?",
        "empty": "the task is empty",
    }
    for name, cause in causes.items():
        assert project.rested(name)["state"] == "failed"
        assert cause in project.verdict(name)["reason"]
    assert project.rested("odd-na-me-e")["state"] == "completed"


def test_a_broken_settings_file_fails_that_run_and_resume_takes_the_mended_one(project):
    project.daemon()
    good = (project.path / "cyberine.toml").read_text()
    project.write({"cyberine.toml": 'fleet = ["a"]\nchek = "true"\n'})

    project.push("r")
    assert (
        "cyberine.toml:2: unknown key 'chek'. Did you mean 'check'?" in project.rested()["reason"]
    )

    project.write({"cyberine.toml": good})
    project.push("next")
    assert project.rested("next")["state"] == "completed"
    assert project.json("resume", "r")["state"] == "completed"


def test_a_moved_ref_is_a_new_run_and_a_restart_repeats_none(project):
    daemon = project.daemon()
    first = project.push("r", "First")
    project.rested()
    project.push("r", "Second")
    project.rested("r-2")
    daemon.terminate()
    assert daemon.wait() == 0

    assert project.execute("cyberined", "--until-idle", ".").returncode == 0

    assert (project.landings(), len(project.calls())) == (["r", "r-2"], 2)
    assert project.note("verdicts", first)["run"] == "r"


def test_sigterm_stops_the_agents_keeps_their_edits_and_the_next_daemon_goes_on(project):
    project.engine(
        "a",
        "if mkdir $DESK/once; then echo half > x.txt; touch $DESK/began; sleep 600; fi; "
        "echo whole > x.txt",
    )
    daemon = project.daemon()
    project.push("r")
    project.await_file("began")

    daemon.send_signal(signal.SIGTERM)

    assert (daemon.wait(), project.processes()) == (0, [])
    assert (project.state()["state"], project.kept("x.txt")) == ("running", {"half\n"})
    project.daemon()
    assert project.rested()["state"] == "completed"


def test_bg_prints_the_id_alone_and_its_daemon_leaves_when_idle(project):
    done = project.cli("run", "Do it", "--bg", "--id=r", env={"CYBERINE_VERIFY_CMD": "false"})
    project.push("other")

    assert done.stdout == "r\n"
    assert project.json("wait", "r", code=1)["state"] == "failed"
    assert project.rested("other")["state"] == "completed"
    eventually(lambda: not project.processes())


def test_with_no_argument_it_serves_what_init_registers_later_too(project):
    daemon = project.spawn("cyberined", cwd=project.root)
    eventually(lambda: "cyberine init" in daemon.output.read_text())

    project.cli("init")
    project.push("r")

    assert project.rested()["state"] == "completed"


def test_runs_that_were_fetched_into_a_clone_are_only_read(project):
    project.engine("a", "touch $DESK/began; await go; touch x")
    driver = project.start()
    project.await_file("began")
    clone = project.root / "clone"
    project.git("clone", "-q", ".", str(clone))
    project.git("fetch", "-q", "origin", "refs/cyberine/*:refs/cyberine/*", cwd=clone)

    assert project.execute("cyberined", "--until-idle", str(clone)).returncode == 0

    assert project.json("show", "r", cwd=clone)["state"] == "running"
    project.signal("go")
    assert (driver.wait(), len(project.calls())) == (0, 1)


def test_what_a_daemon_keeps_ready_serves_the_next_run_or_is_replaced_if_killed(project):
    project.needs_sandbox(real_pasta=False)
    project.daemon()

    def movers_after(run):
        project.push(run)
        assert project.rested(run)["merge"] == "merged"
        return project.processes("landing.target")

    [mover] = movers_after("one")
    assert movers_after("two") == [mover]

    killed = {mover, *eventually(lambda: project.processes("holder.py"))}
    for process in killed:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    eventually(lambda: killed.isdisjoint(project.processes()))
    assert movers_after("three") != [mover]
