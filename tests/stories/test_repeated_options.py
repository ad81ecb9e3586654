import json

import pytest

from cyberined.errors import UsageError
from cyberined.model import options
from cyberined.model.request import parse_request
from tests.project import eventually


@pytest.fixture
def project(project):
    project.engine("a", 'ls > "$CYBERINE_RUN.txt"')
    project.configure(fleet=["a"], check="true")
    return project


@pytest.mark.parametrize("order", [("one", "two"), ("two", "one")])
def test_a_run_waits_for_every_run_that_it_is_after(project, order):
    for name in order:
        project.run("--no-land", id=name)
    driver = project.start("--after=one", "--after", "two", "--after=on")
    eventually(lambda: "waiting for one" in driver.output.read_text())

    for name in order:
        assert project.state()["state"] == "queued"
        project.cli("land", name)

    assert driver.wait() == 0
    assert {"one.txt", "two.txt"} <= set(project.read("r.txt").split())


def test_every_after_trailer_and_push_option_counts():
    message = "Task\n\nCyberine-After: a\ncyberine-after: b\nCyberine-After: a\n"

    assert parse_request(message, ["after=c", "after=d"]).after == ("a", "b", "c", "d")


@pytest.mark.parametrize(
    "words",
    [
        ["run", "Task", "--check=true", "--check", "false"],
        ["run", "Task", "--fleet=a", "--fleet=b"],
        ["run", "Task", "--land", "--no-land"],
        ["run", "-F", "README.md", "--file=cyberine.toml"],
        ["resume", "r", "--budget=1", "--budget=2"],
        ["gc", "--older-than=1d", "--older-than=0"],
    ],
)
def test_two_values_for_one_flag_are_refused(project, words):
    assert "is given twice" in project.cli(*words, code=2).stderr
    assert project.refs("refs/cyberine") == []


def test_the_same_value_twice_is_accepted(project):
    assert project.run("--check=true", "--check=true", "--land", "--land")["merge"] == "merged"


@pytest.mark.parametrize(
    ("trailers", "pushed"),
    [("Cyberine-Check: a\nCYBERINE-CHECK: b", []), ("", ["check=a", "Cyberine-Check=b"])],
)
def test_two_values_for_one_trailer_or_push_option_are_refused(trailers, pushed):
    with pytest.raises(UsageError, match="Cyberine-Check is given twice, as 'a' and as 'b'"):
        parse_request(f"Task\n\n{trailers}", pushed)


def test_a_push_option_outranks_its_trailer():
    request = parse_request("Task\n\nCyberine-Check: a\nCyberine-Check: a", ["check=b"])

    assert request.options == {options.CHECK: "b"}


def test_a_run_that_was_stored_with_repeated_trailers_resumes(project):
    project.run("--no-land", id="first")
    driver = project.start("--after=first")
    eventually(lambda: "waiting for first" in driver.output.read_text())
    driver.terminate()
    driver.wait()
    stored = project.state()
    stored["request"] = project.request("Task\n\nCyberine-Check: false\nCyberine-Check: true\n")
    blob = project.git("hash-object", "-w", "--stdin", stdin=json.dumps(stored))
    tree = project.git("mktree", stdin=f"100644 blob {blob}\trun.json\n")
    project.git("update-ref", "refs/cyberine/runs/r", project.git("commit-tree", "-mqueued", tree))
    project.cli("land", "first")

    project.cli("resume", "r")

    assert project.landings() == ["first", "r"]
