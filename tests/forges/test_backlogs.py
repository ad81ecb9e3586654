"""A backlog whose items go into pull requests."""

import pytest

from tests.project import eventually
from tests.stories.test_backlogs import Night


@pytest.fixture
def night(project, github):
    night = Night(project)
    github.become_origin(project)
    project.configure_user(forge={"poll": 0.2})
    project.daemon()
    night.give("a b c", "--order=list", "--pr")
    night.wait(code=3)
    return night


def files_of(github, pull):
    return github.git("diff", "--name-only", f"main...{github.head(pull)}").split()


@pytest.mark.parametrize("how", ["merge", "squash"])
def test_an_item_is_proposed_with_its_own_change_once_the_one_below_is_merged(night, github, how):
    assert night.called() == list("abc")

    for number, word in enumerate("abc", 1):
        eventually(lambda word=word: night.show(word)["standing"] == "proposed")
        pull = github.pulls[number]
        assert (len(github.pulls), files_of(github, pull)) == (number, [f"{word}.txt"])
        assert github.git("rev-list", "--count", f"main..{github.head(pull)}") == "1"
        github.merge(pull, how)

    eventually(lambda: night.project.state("todo")["state"] == "completed")
    assert (github.git("show", "main:c.txt"), night.called()) == ("a.txt b.txt", list("abc"))


def test_the_work_of_a_closed_pull_request_is_in_no_later_one(night, github):
    github.close(github.pulls[1])

    eventually(lambda: night.show("b")["standing"] == "proposed")
    assert files_of(github, github.pulls[2]) == ["b.txt"]
    assert github.git("show", f"{github.head(github.pulls[2])}:b.txt") == ""


def test_the_chain_above_an_item_that_alone_is_proposed_waits_for_the_pull(project, github):
    night = Night(project)
    github.become_origin(project)
    project.configure_user(forge={"poll": 0.2})
    night.put(verdict_a="VERDICT: risk")
    night.give("a b", "--order=list")
    night.wait(code=3)

    project.cli("land", night.ids["a"], "--pr")
    github.merge(github.pulls[1], "squash")
    eventually(lambda: project.state(night.ids["a"])["landed"])
    project.cli("resume", "todo", code=3)
    project.git("pull", "-q")
    project.cli("resume", "todo")

    assert (night.saw("b"), night.called()) == (["a"], ["a", "b"])
