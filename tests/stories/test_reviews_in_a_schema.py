"""Whole runs whose reviewer reads a file and then answers in the review's schema."""

import json

import pytest

from tests.agents.model.script import Rule
from tests.api.server import ChatServer, call, calls
from tests.stories.test_real_agents import lab_for, run_in

REVIEW = {"findings": "The file is there.", "tests_justified": False, "verdict": "approve"}


def assert_landed_on_the_review(run):
    review = run["review"]
    assert (run["merge"], review["verdict"]) == ("merged", "approve")
    assert review["text"] == REVIEW["findings"]


@pytest.mark.parametrize("cli", ["claude", "codex"])
def test_a_cli_approves(project, cli):
    project.needs_sandbox()
    project.engine("a", "echo written > out.txt")
    project.configure(roles={"review": cli})
    with lab_for(project, cli) as lab:
        lab.script(Rule(read=["out.txt"], say=json.dumps(REVIEW)))
        run = run_in(lab, project, "--fleet=a", "--check=true")
        _, last = lab.requests()

    assert ("written" in last.results[0], bool(last.schema_sent)) == (True, True)
    assert_landed_on_the_review(run)


def test_a_model_behind_an_api_approves(project):
    project.engine("a", "echo written > out.txt")
    project.configure(roles={"review": "api:local/model"})
    with ChatServer(calls(call("read", path="out.txt")), calls(call("answer", **REVIEW))) as server:
        project.configure_user(providers={"local": {"base_url": server.url}})
        run = project.run("--fleet=a", "--check=true")

    assert server.requests[-1].results == ["1\twritten"]
    assert_landed_on_the_review(run)
