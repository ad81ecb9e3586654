"""A repository that follows a remote, to which others push too."""

import copy
import shutil

import pytest

from tests.project import eventually


@pytest.fixture
def origin(project):
    """The remote. `project` follows it, and `origin.mate` is a teammate's clone."""
    project.engine("a", "echo $CYBERINE_RUN > $CYBERINE_RUN.txt")
    project.configure(fleet=["a"], check="test ! -e broken", review=False)
    origin, mate = copy.copy(project), copy.copy(project)
    origin.path, mate.path, origin.mate = project.root / "origin.git", project.root / "mate", mate
    project.git("clone", "-q", "--bare", ".", origin.path)
    project.git("clone", "-q", origin.path, mate.path)
    project.git("remote", "add", "origin", origin.path)
    project.git("config", "cyberine.upstream", "origin")
    return origin


def mate_pushes(origin, files):
    origin.mate.git("pull", "-q", "--rebase")
    commit = origin.mate.commit(files)
    origin.mate.git("push", "-q")
    return commit


def test_a_run_starts_from_the_remote_and_lands_there_and_is_undone_there(project, origin):
    theirs = mate_pushes(origin, {"theirs.txt": "1\n"})

    run = project.run()

    assert (run["base"], run["landed"]) == (theirs, origin.tip())
    assert "landed on origin/main" in run["reason"]
    assert (project.tip(), (project.path / "r.txt").read_text()) == (origin.tip(), "r\n")

    private = project.commit({"private.txt": "mine\n"})
    project.cli("undo", "r")

    assert (origin.read("r.txt"), origin.read("private.txt")) == (None, None)
    assert project.tip() == private
    assert origin.refs("refs/") == ["refs/heads/main"]


def test_a_pushed_request_takes_no_unpushed_commit_along(project, origin):
    project.commit({"private.txt": "mine\n"})
    project.push("r")

    run = project.json("resume", "r")

    assert (origin.landings(), origin.read("private.txt")) == (["r"], None)
    assert "not part of the request" in run["notices"][0]


def test_after_a_lost_race_the_merge_is_checked_again(project, origin):
    origin.mate.commit({"broken": ""})
    once = f'[ -e $DESK/raced ] || {{ touch $DESK/raced; git -C "{origin.mate.path}" push -q; }}'
    project.write({".git/hooks/pre-push": f"#!/bin/sh\nunset GIT_DIR; {once}\n"})

    run = project.run(code=3)

    assert "merged with origin/main as it is now, the check failed" in run["reason"]
    assert origin.tip() == origin.mate.tip()

    origin.mate.git("revert", "--no-edit", "HEAD")
    origin.mate.git("push", "-q")
    origin.mate.commit({"harmless": ""})
    (project.desk / "raced").unlink()

    assert project.json("land", "r")["landed"] == origin.tip()
    assert origin.tip("main^") == origin.mate.tip()


def test_a_refusal_holds_the_run_with_the_remotes_words(project, origin):
    origin.write({"hooks/pre-receive": "#!/bin/sh\necho main is frozen until Monday; exit 1\n"})
    before = project.tip()

    run = project.run(code=3)

    assert "main is frozen until Monday" in run["reason"]
    assert (project.tip(), origin.tip()) == (before, before)
    (origin.path / "hooks/pre-receive").unlink()
    assert project.json("land", "r")["landed"] == origin.tip()


@pytest.mark.parametrize("hook", ["pre-receive", "post-receive"])
def test_a_crash_around_the_push_lands_once(project, origin, hook):
    stall = "touch $DESK/pushing; until [ -e $DESK/go ]; do sleep 0.05; done"
    origin.write({f"hooks/{hook}": f"#!/bin/sh\n{stall}\n"})
    driver = project.start()
    project.await_file("pushing")
    driver.kill()
    for process in project.processes("--porcelain"):
        process.kill()
    project.write({".git/refs/remotes/origin/main.lock": ""})  # as a push that is killed may leave
    project.signal("go")

    run = project.json("resume", "r")

    assert (origin.landings(), run["landed"], project.tip()) == (["r"], origin.tip(), origin.tip())
    assert list((project.path / ".git").rglob("*.lock")) == []


def test_a_box_waits_out_an_outage_and_reads_its_settings_from_the_remote(project, origin):
    box = copy.copy(project)
    box.path = project.root / "box.git"
    project.git("clone", "-q", "--bare", origin.path, box.path)
    box.git("config", "cyberine.upstream", "origin")
    mate_pushes(origin, {"cyberine.toml": 'fleet = ["b"]\ncheck = "true"\nreview = false\n'})
    project.engine("b", "await go; echo b > $CYBERINE_RUN.txt")
    project.daemon(box.path)
    for name in ("one", "two"):
        project.push(name, to=box.path)
    eventually(lambda: len(project.calls()) == 2)
    away = origin.path.rename(project.root / "away")
    project.signal("go")
    eventually(
        lambda: "to answer" in str([box.state(one)["waiting_for"] for one in ("one", "two")])
    )

    away.rename(origin.path)

    assert [box.rested(name)["state"] for name in ("one", "two")] == ["completed"] * 2
    assert (sorted(origin.landings()), box.tip()) == (["one", "two"], origin.tip())


@pytest.mark.parametrize("moment", ["queued", "at work"])
def test_a_restored_backup_does_not_land_a_run_again(project, origin, moment):
    project.engine("a", "touch $DESK/began; await go; mktemp file-XXXXXX")
    backup = copy.copy(project)
    backup.path = project.root / "backup"
    if moment == "queued":
        project.push("r")
        shutil.copytree(project.path, backup.path)
    driver = project.spawn("cyberine", "resume", "r") if moment == "queued" else project.start()
    project.await_file("began")
    if moment == "at work":
        shutil.copytree(project.path, backup.path)
    project.signal("go")
    assert driver.wait() == 0

    run = backup.json("resume", "r", code=None)

    assert f"has a landing with this run's id already, {origin.tip()[:12]}" in run["reason"]
    assert (origin.landings(), len(project.calls())) == (["r"], 1 if moment == "queued" else 2)


def test_undo_says_that_a_forced_push_has_dropped_the_landing(project, origin):
    project.run()
    origin.mate.git("push", "-q", "--force")

    assert "There is nothing to undo" in project.cli("undo", "r", code=1).stderr


def test_the_advice_on_a_conflict_with_the_remote_says_to_pull_first(project, origin):
    project.run("--no-land")
    mate_pushes(origin, {"r.txt": "theirs\n"})

    assert "pull from origin, run `git merge" in project.json("land", "r", code=3)["reason"]
