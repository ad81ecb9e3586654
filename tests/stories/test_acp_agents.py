"""Whole runs with real agents that are given as commands with `protocol = "acp"`."""

import pytest

from tests.agents.model.script import Rule
from tests.agents.test_sessions import copies_in_home
from tests.stories.test_real_agents import APPROVES, lab_for, run_in


@pytest.mark.parametrize(
    ("command", "keys"), [(["reasonix", "acp"], []), (["gemini", "--acp"], ["GEMINI_API_KEY"])]
)
def test_an_acp_agent_repairs_in_its_session_and_lands(project, command, keys):
    project.needs_sandbox()
    project.configure_user(sandbox="required", pass_env=keys)
    project.configure(
        fleet=["mine"],
        engines={"mine": {"command": command, "protocol": "acp"}},
        check="grep good out.txt || { echo not-yet-$((6 * 7)); false; }",
    )
    with lab_for(project, command[0]) as lab:
        lab.script(
            APPROVES.model_copy(update={"run": ["echo spoilt > out.txt"]}),
            Rule(when="not-yet-42", earlier_calls=1, run=["echo good >> out.txt"], say="Mended."),
            Rule(run=["echo bad$ANTHROPIC_API_KEY | tee out.txt"], say="Tried."),
        )
        run = run_in(lab, project)
        requests = lab.requests()

    log = project.cli("logs").stdout
    assert (run["merge"], project.read("out.txt")) == ("merged", "bad\ngood\n"), log
    assert [job["role"] for job in run["jobs"]] == ["implement", "implement", "review"]
    repair = next(one for one in requests if "not-yet-42" in one.prompt)
    assert ("bad" in repair.results[0], repair.prompt.count("Write the files")) == (True, 1)
    assert all(line in log for line in ("| > execute echo good >> out.txt\n", "| Mended.\n"))
    assert "denied: execute echo spoilt > out.txt" in log
    assert copies_in_home(project, "Write the files") == []
