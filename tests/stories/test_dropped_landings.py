import pytest

from tests.project import eventually


@pytest.fixture
def project(project):
    project.engine("a", 'ls > "$CYBERINE_RUN.txt"')
    project.configure(fleet=["a"], check="test ! -e broken")
    return project


def drop(project):
    project.git("reset", "--hard", "HEAD~1")


@pytest.mark.parametrize("pruned", [False, True])
def test_a_dropped_landing_is_shown_without_a_write_and_lands_again(project, pruned):
    project.run(id="stays")
    landed = project.run()["landed"]
    drop(project)
    if pruned:
        project.git("update-ref", "-d", "ORIG_HEAD")
        project.git("reflog", "expire", "--expire=now", "--all")
        project.git("gc", "--quiet", "--prune=now")
    refs = project.git("for-each-ref")

    assert "ready, dropped" in project.cli("status").stdout
    assert [(row["state"], row["dropped"]) for row in project.json("status")] == [
        ("ready", landed),
        ("completed", None),
    ]
    assert project.json("show", "r")["landed"] is None
    assert "Next: cyberine land r" in project.cli("show", "r").stdout
    assert "no longer part of main" in project.cli("wait", "r", code=3).stdout
    assert "nothing to undo" in project.cli("undo", "r", code=1).stderr
    assert project.git("for-each-ref") == refs

    run = project.json("land", "r")

    assert (run["state"], run["landed"], run["dropped"]) == ("completed", project.tip(), None)
    assert (project.landings(), len(project.calls("implement"))) == (["stays", "r"], 2)


def test_landing_again_is_checked_even_if_the_first_landing_was_forced(project):
    project.run("--no-land")
    project.cli("land", "r", "--force")
    drop(project)
    tip = project.commit({"broken": ""})

    assert "check failed" in project.json("land", "r", code=3)["reason"]
    assert project.tip() == tip


def test_a_dependant_waits_until_a_dropped_landing_is_back(project):
    project.run(id="first")
    drop(project)
    driver = project.start("--after=first")
    eventually(lambda: "cyberine land first" in project.cli("status").stdout)

    project.cli("land", "first")

    assert driver.wait() == 0
    assert "first.txt" in project.read("r.txt")


def test_after_a_rebase_a_dependant_goes_on_and_undo_says_where_the_changes_are(project):
    project.run(id="first")
    project.git("reset", "--soft", "HEAD~1")
    project.git("commit", "--quiet", "-m", "The same, flattened")

    assert "in other commits" in project.cli("undo", "first", code=1).stderr
    assert project.run("--after=first")["merge"] == "merged"
    assert project.json("land", "first")["merge"] == "no-changes"


def test_an_undo_that_was_dropped_can_be_done_again(project):
    project.run()
    project.cli("undo", "r")
    drop(project)

    assert project.json("show", "r")["undone"] is None
    project.cli("undo", "r")

    assert project.read("r.txt") is None


def test_a_landing_on_a_branch_that_was_deleted_is_not_dropped(project):
    project.git("branch", "topic")
    project.run("--target=topic")
    project.git("branch", "-D", "topic")

    assert [row["state"] for row in project.json("status")] == ["completed"]


def test_later_commits_with_old_dates_do_not_hide_a_landing(project):
    project.run()
    for day in range(10, 20):
        old = {"GIT_COMMITTER_DATE": f"2001-01-{day}T00:00:00"}
        project.git("commit", "--quiet", "--allow-empty", "-m", "Imported", env=old)

    assert [row["state"] for row in project.json("status")] == ["completed"]
