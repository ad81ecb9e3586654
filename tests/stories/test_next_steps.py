"""However a run comes to rest, the advice that it prints moves it on."""

import re
import shlex

import pytest

from tests.project import chunk

WORK = "echo agent > new.txt"
UNTIL_FIXED = 'test -e "$DESK/fixed"'
PLACEHOLDERS = {"NAME": "a", "USD": "100", "INSTRUCTION": "Go on"}
SCENES = {}


@pytest.fixture
def project(project):
    project.engine("a", WORK)
    project.configure(fleet=["a"], check="true")
    return project


def scene(cause):
    """Register a generator that brings a run to rest, yields, and then removes the cause."""

    def register(function):
        SCENES[function.__name__] = (function, cause)

    return register


def commands_in(text):
    return re.findall(r"`(cyberine [^`]+)`", text)


def next_command(project):
    return project.cli("show", "r").stdout.rpartition("Next: ")[2].strip()


def follow(project, command, **how):
    program, *words = (PLACEHOLDERS.get(word, word) for word in shlex.split(command))
    assert program == "cyberine"
    return project.cli(*words, **how)


@scene("no check is set")
def unchecked(project):
    project.run("--check=")
    yield


@scene("changes cyberine.toml")
def doubted(project):
    project.engine("a", f"{WORK}; echo '# more' >> cyberine.toml")
    project.run(code=3)
    yield


@scene("in the way: new.txt")
def obstructed(project):
    project.write({"new.txt": "mine\n"})
    project.run(code=3)
    yield
    (project.path / "new.txt").unlink()


@scene("the pre-commit hook refused")
def refused(project):
    project.write({".git/hooks/pre-commit": f"#!/bin/sh\n{UNTIL_FIXED}\n"})
    project.run(code=3)
    yield


@scene("could not be signed")
def unsigned(project):
    project.git("config", "commit.gpgsign", "true")
    project.git("config", "gpg.program", "false")
    project.run(code=3)
    yield
    project.git("config", "commit.gpgsign", "false")


@scene("every time that it runs")
def unsettled(project):
    project.configure(fleet=["a"], check="echo x >> README.md")
    project.run(code=3)
    yield
    project.configure(fleet=["a"], check="true")


@scene("as it is now, the check failed")
def broken_by_the_target(project):
    project.run("--no-land", f"--check=test ! -e later.txt || {UNTIL_FIXED}")
    project.commit({"later.txt": ""})
    project.cli("land", "r", code=3)
    yield


@scene("a conflict in new.txt")
def conflicted(project):
    project.engine("a", WORK, mediate=f"{UNTIL_FIXED} && echo agent > new.txt")
    project.run("--no-land")
    project.commit({"new.txt": "mine\n"})
    project.cli("land", "r", code=3)
    yield


@scene("the branch main no longer exists")
def without_a_target(project):
    project.run("--no-land")
    project.git("branch", "-m", "trunk")
    project.cli("land", "r", code=3)
    yield
    project.git("branch", "-m", "main")


@scene("all competitors have finished")
def undecided(project):
    project.run("--manual", code=3)
    yield


@scene("on the work of a, the check failed")
def failing_its_check(project):
    project.configure(fleet=["a"], check="false")
    project.run(code=1)
    yield
    project.configure(fleet=["a"], check="true")


@scene("no luck")
def with_a_failed_agent(project):
    project.engine("a", f"{UNTIL_FIXED} || {{ echo no luck; exit 1; }}; {WORK}")
    project.run(code=1)
    yield


@scene("chunk new failed")
def with_a_failed_chunk(project):
    project.configure(fleet=["a"], check="true", swarm={"escalate": False})
    project.engine("a", f"{UNTIL_FIXED} && {WORK}")
    project.run(project.plan(chunk("new")), code=1)
    yield


@scene("setup failed")
def without_setup(project):
    project.configure(fleet=["a"], check="true", setup=UNTIL_FIXED)
    project.run(code=1)
    yield


@scene("at the start commit too")
def without_its_check(project):
    project.configure(fleet=["a"], check="no-such-program")
    project.run(code=1)
    yield
    project.configure(fleet=["a"], check="true")


@scene("the user stopped it")
def cancelled(project):
    project.engine("a", f"touch $DESK/began; await fixed; {WORK}")
    driver = project.start()
    project.await_file("began")
    project.cli("cancel", "r", code=None)
    driver.wait()
    yield


@scene("first")
def after_a_failed_run(project):
    project.engine("a", f"{UNTIL_FIXED} && echo agent > $CYBERINE_RUN.txt && {WORK}")
    project.run(id="first", code=1)
    project.run("--after=first", code=1)
    yield
    project.cli("resume", "first")


@pytest.mark.parametrize("name", SCENES)
def test_the_advice_lands_the_work(project, name):
    play, cause = SCENES[name]
    next(playing := play(project))
    reason, advised = project.state()["reason"], next_command(project)
    assert cause in reason
    looks = [one for one in commands_in(reason) if one.split()[1] in ("diff", "show", "logs")]
    for command in looks:
        assert follow(project, command).stdout
    assert advised in [one.replace("NAME", "a") for one in commands_in(reason)]
    project.signal("fixed")
    next(playing, None)

    follow(project, advised)

    assert (project.landings()[-1], project.read("new.txt")) == ("r", "agent\n")


def test_a_candidate_that_fails_its_check_can_be_forced(project):
    reason = project.run("--check=false", code=1)["reason"]

    follow(project, *(one for one in commands_in(reason) if "--force" in one))

    assert project.landings() == ["r"]


def test_with_no_eligible_candidate_the_next_step_is_to_tell_one(project):
    project.engine("a", f"test -e draft.txt && {WORK}; touch draft.txt")
    project.run("--manual", "--check=test -e new.txt", code=3)

    follow(project, next_command(project))
    follow(project, next_command(project))

    assert project.landings() == ["r"]


@pytest.mark.parametrize("work", ["true", f"{WORK}; git stash -qu"], ids=["nothing", "a stash"])
def test_resume_gives_a_new_turn_to_an_agent_that_left_nothing(project, work):
    project.engine("a", f"if [ -e $DESK/fixed ]; then {WORK}; else {work}; fi")
    project.run("--check=test -e new.txt", code=1)
    project.signal("fixed")

    follow(project, next_command(project), code=None)

    assert project.read("new.txt", project.state()["result"])


def test_land_says_that_it_is_too_late_to_take_files(project):
    project.engine("a", f"{WORK}; echo mine > notes.ignored")
    project.run(code=3)
    project.cli("land", "r", "--take=none")

    error = project.cli("land", "r", "--take=all", code=2).stderr

    advised = re.search(r"`(git [^`]+)`", error)[1]
    assert project.execute(*shlex.split(advised)).returncode == 0
    assert (project.path / "notes.ignored").read_text() == "mine\n"


@pytest.mark.parametrize(
    ("check", "take", "stays"),
    [("true", "none", True), ("true", "ignored", False), ("touch notes.ignored", "none", False)],
)
def test_gc_keeps_a_run_only_while_its_left_out_work_is_nowhere_else(project, check, take, stays):
    project.engine("a", f"{WORK}; echo mine > notes.ignored")
    project.run(f"--check={check}", "--no-land")
    project.cli("land", "r", f"--take={take}")

    project.cli("gc", "--older-than=0s")

    assert project.kept("notes.ignored") == ({"mine\n"} if stays else set())
