"""Whole runs with real agents that are given as commands with `protocol = "acp"`."""

import json
import shlex
from dataclasses import replace

import pytest

from tests.agents.model.script import Rule
from tests.agents.test_acp import SCRIPTED, cost, script
from tests.agents.test_sessions import copies_in_home
from tests.stories.test_real_agents import APPROVES, lab_for, run_in


@pytest.mark.parametrize(
    ("command", "keys"), [(["reasonix", "acp"], []), (["gemini", "--acp"], ["GEMINI_API_KEY"])]
)
def test_an_acp_agent_repairs_in_its_session_and_lands(project, command, keys):
    project.needs_sandbox()
    project.configure_user(sandbox="required", pass_env=keys)
    reviews = command[0] == "reasonix"  # which starts in a third of gemini's time
    project.configure(
        review=reviews,
        fleet=["mine"],
        engines={"mine": {"command": command, "protocol": "acp"}},
        check="grep good out.txt || { echo not-yet-$((6 * 7)); false; }",
    )
    with lab_for(project, command[0]) as lab:
        lab.put(".reasonix/sessions-v4/earlier/manifest.json", "{}")
        lab.put(".gemini/tmp/earlier/.project_root", "/earlier")
        lab.script(
            replace(APPROVES, run=["echo spoilt > out.txt"]),
            Rule(when="not-yet-42", earlier_calls=1, run=["echo good >> out.txt"], say="Mended."),
            Rule(run=["echo bad$ANTHROPIC_API_KEY | tee out.txt"], say="Tried."),
        )
        run = run_in(lab, project)
        requests = lab.requests()

    log = project.cli("logs").stdout
    assert (run["merge"], project.read("out.txt")) == ("merged", "bad\ngood\n"), log
    assert [job["role"] for job in run["jobs"]] == ["implement"] * 2 + ["review"] * reviews
    repair = next(one for one in requests if "not-yet-42" in one.prompt)
    assert ("bad" in repair.results[0], repair.prompt.count("Write the files")) == (True, 1)
    assert all(line in log for line in ("| > execute echo good >> out.txt\n", "| Mended.\n"))
    assert [line.partition("| ")[2] for line in log.splitlines() if "spoilt" in line] == [
        "> execute echo spoilt > out.txt",
    ] * reviews
    assert copies_in_home(project, "Write the files") == []


def test_an_unknown_agent_keeps_its_session_in_the_sandbox_and_is_stopped_by_the_budget(project):
    project.needs_sandbox()
    project.configure_user(sandbox="required")
    # The check's output is the next prompt, and makes the second turn cost 3 dollars.
    steps = script(("run", "echo second > out.txt"), cost(3), ("wait", None))
    (project.path / "steps").write_text(f"\n{steps}")
    project.git("add", "steps")
    project.git("commit", "--message=Add the steps")
    project.configure(
        fleet=["mine"],
        engines={"mine": {"command": SCRIPTED, "protocol": "acp"}},
        check="cat steps; false",
        limits={"budget_usd": 2},
    )
    task = "Try\n" + script(("run", "echo first | tee out.txt"))

    run = json.loads(project.cli("run", task, "--json", code=None).stdout)

    raw = project.cli("logs", "--raw").stdout
    assert [job["usage"]["cost_usd"] for job in run["jobs"]] == [None, 3], raw
    assert (raw.count('"session/new"'), raw.count('"session/load"')) == (1, 1)
    assert '"session/cancel"' in raw
    assert not (project.home / ".scripted").exists()


def test_a_preset_whose_login_cannot_be_probed_works_only_when_named(project):
    refusal = json.dumps({"session/new": {"error": {"code": -32000, "message": "Who are you?"}}})
    (directory := project.home / "bin").mkdir()
    for program, arguments in {"goose": [], "copilot": [refusal]}.items():
        (directory / program).write_text(f"#!/bin/sh\nexec {shlex.join(SCRIPTED + arguments)}\n")
        (directory / program).chmod(0o755)
    project.env["PATH"] = f"{directory}:{project.env['PATH']}"
    project.configure_user(sandbox="off")
    task = "Try\n" + script(("run", "echo by-goose > out.txt"))

    findings = project.cli("doctor", code=None).stdout
    refused = project.cli("run", task, code=2).stderr
    project.configure(review=False)
    project.cli("run", task, "--fleet=goose", "--check=test -s out.txt")

    assert "goose is on PATH, but its login cannot be checked" in findings
    assert "no agent is installed and logged in; copilot: Who are you?" in refused
    assert project.read("out.txt") == "by-goose\n"
