"""The faults that random kills have found, each brought about on purpose."""

import shutil

import psutil
import pytest

from tests.project import IN_A_LANDING, eventually, need

AWAIT_GO = "until [ -e $DESK/go ]; do sleep 0.05; done"


def intercept(project, words, deed):
    """The first git whose arguments hold the words does the deed before anything else."""
    git = shutil.which("git", path=project.env["PATH"])
    script = f"""#!/bin/sh
        case "$*" in *"{words}"*) if mkdir "$DESK/sabotaged" 2>/dev/null; then
            {deed}
        fi ;; esac
        exec {git} "$@"
    """
    project.write({"git": script}, project.root / "saboteur")
    project.env["PATH"] = f"{project.root / 'saboteur'}:{project.env['PATH']}"


def sabotage(project, words, deed):
    intercept(project, words, f"{deed}; kill -KILL $$")


def assert_landed_and_tidy(project):
    assert (project.desk / "sabotaged").exists()
    assert (project.landings(), len(project.calls())) == (["r"], 1)
    assert list((project.path / ".git").glob("**/*.lock")) == []
    assert project.refs("refs/heads/") == ["refs/heads/main"]
    project.git("worktree", "list")


HALF_MADE_WORKTREE = "mkdir -p .git/worktrees/my-repo; : >.git/worktrees/my-repo/locked"
DEBRIS = {
    "merge-tree": "true",
    "update-index --add": ': >"$GIT_INDEX_FILE.lock"',
    "checkout --quiet": ': >"$GIT_DIR/index.lock"; : >"$GIT_DIR/HEAD.lock"',
    "clean -ffdxq": "true",
    "worktree add": HALF_MADE_WORKTREE,
    "update-ref --stdin": ": >.git/packed-refs.lock",
}


@pytest.mark.parametrize("words", DEBRIS)
def test_a_killed_git_does_not_fail_the_run(project, words):
    project.engine("a", "touch $DESK/began; await go; echo 1 > x.txt")
    sabotage(project, words, DEBRIS[words])

    driver = project.start("--fleet=a", "--check=true")
    project.await_file("began")
    project.commit({"y.txt": "1\n"})  # so that the landing needs a merge
    project.signal("go")

    assert driver.wait() == 0
    assert_landed_and_tidy(project)
    assert list((project.path / ".git").glob("worktrees/*/locked")) == []


def test_nor_does_a_git_that_reports_the_death_of_its_child(project):
    project.engine("a", "echo 1 > x.txt")
    sabotage(project, "worktree add", "echo 'error: update-ref died of signal 9' >&2; exit 255")

    project.run("--fleet=a", "--check=true")

    assert_landed_and_tidy(project)


@pytest.mark.parametrize("words", ["worktree add", "update-ref --stdin"])
def test_what_a_git_leaves_when_it_dies_with_its_driver_is_cleared_up(project, words):
    project.engine("a", "echo 1 > x.txt")
    sabotage(project, words, f"{DEBRIS[words]}; kill -KILL $PPID")

    project.cli("run", "task", "--id=r", "--fleet=a", "--check=true", code=-9)
    project.cli("resume", "r")

    assert_landed_and_tidy(project)
    assert list((project.path / ".git").glob("worktrees/*/locked")) == []


@pytest.mark.parametrize("step", ["agent", "check"])
def test_what_outlives_both_its_reaper_and_its_driver_is_ended_on_resuming(project, step):
    hang = "if mkdir $DESK/once; then touch $DESK/now; sleep 600; fi"
    project.configure_user(sandbox="off")
    project.engine("a", f"echo 1 > x.txt; {hang if step == 'agent' else ''}")
    driver = project.start("--fleet=a", f"--check={hang if step == 'check' else 'true'}")
    project.await_file("now")
    [reaper] = project.processes("reaper.py")
    reaper.suspend()
    driver.kill()
    reaper.kill()
    eventually(lambda: project.processes("sleep 600"))

    project.cli("resume", "r")

    assert project.processes() == []


def test_so_is_a_service_that_has_overwritten_its_variables(project):
    server = f"exec {need('redis-server')} --bind 127.0.0.1 --port $CYBERINE_PORT_REDIS"
    project.configure_user(sandbox="off")
    project.configure(
        services={"redis": {"command": f"echo $$ > $DESK/pid; {server}", "port": "any"}}
    )
    project.engine("a", "echo 1 > x.txt; if mkdir $DESK/now; then sleep 600; fi")
    driver = project.start("--fleet=a")
    project.await_file("now")
    redis = psutil.Process(int((project.desk / "pid").read_text()))
    reapers = project.processes("reaper.py")
    for reaper in reapers:
        reaper.suspend()
    for process in (driver, *reapers):
        process.kill()

    project.cli("resume", "r")

    if is_left := redis.is_running() and redis.status() != psutil.STATUS_ZOMBIE:
        redis.kill()
    assert not is_left


def test_the_user_cannot_commit_the_files_of_a_landing_that_was_cut_short(project):
    stall = f"if {IN_A_LANDING}; then touch $DESK/now; {AWAIT_GO}; fi; cat"
    project.commit({".gitattributes": "x.txt filter=slow\n"})
    project.git("config", "filter.slow.smudge", stall)
    project.engine("a", "echo 1 > x.txt")
    driver = project.start("--fleet=a", "--check=true")
    project.await_file("now")
    driver.kill()
    driver.wait()
    for mover in project.processes("landing.target"):
        mover.kill()
    project.signal("go")
    eventually(lambda: not project.processes())

    assert "index.lock" in project.execute("git", "commit", "--all", "-m", "Mine").stderr

    project.cli("resume", "r")
    assert (project.landings(), project.git("status", "--porcelain")) == (["r"], "")


def test_a_git_killed_while_a_landing_is_being_refused_leaves_no_lock(project):
    project.engine("a", "echo 1 > x.txt")
    project.write({"x.txt": "mine\n"})
    intercept(project, "ls-files -z --others -- ", f"touch $DESK/now; {AWAIT_GO}")
    driver = project.start("--fleet=a", "--check=true")
    project.await_file("now")
    [holder] = project.processes("update-ref -m")
    holder.kill()
    project.signal("go")

    assert driver.wait() == 3
    assert list((project.path / ".git").glob("**/*.lock")) == []
