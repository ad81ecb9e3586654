"""Real CLIs that review a change by running it."""

import pytest

from tests.agents.harness import ENGINES, each
from tests.agents.model.script import Rule
from tests.isolation.test_services import FETCH, with_web_service
from tests.stories.test_real_agents import lab_for, run_in

TRIES = [
    "sh greet.sh > said.txt; cat said.txt",
    f"{FETCH}; echo spoilt | tee greet.sh > installed/lib",
    "rm -f said.txt; cat greet.sh installed/lib",
]


@pytest.mark.parametrize("cli", ["claude", "codex"])
def test_a_reviewer_runs_the_change_and_nothing_that_it_writes_is_kept(project, cli):
    project.needs_sandbox()
    project.engine("a", "cp installed/lib seen.txt; echo 'echo $((6 * 7)) greetings' > greet.sh")
    project.commit({".gitignore": "installed/\n"})
    with_web_service(
        project,
        roles={"review": cli},
        limits={"agents": 1},  # so that the repair gets the reviewer's worktree
        install="mkdir -p installed && echo sound > installed/lib",
    )
    with lab_for(project, cli) as lab:
        lab.script(
            Rule(when="# The last review", say="VERDICT: approve"),
            Rule(run=TRIES, say="Look again.\nVERDICT: risk"),
        )
        run = run_in(lab, project, "--fleet=a", "--check=true", "--land")
        tried = next(one for one in lab.requests() if len(one.results) == len(TRIES))

    said, fetched, spoilt = tried.results
    assert ("42 greetings" in said, "cyberine_" in fetched) == (True, True)
    assert spoilt.count("spoilt") == 2
    assert "The port of web on localhost is in $CYBERINE_PORT_WEB" in tried.prompt
    assert (run["merge"], len(project.calls("implement"))) == ("merged", 2)
    assert project.git("diff", "--name-only", "main^1", "main").split() == ["greet.sh", "seen.txt"]
    assert (project.read("seen.txt"), "greetings" in project.read("greet.sh")) == ("sound\n", True)


@each("opencode", "gemini", "reasonix")
def test_the_other_clis_are_permitted_to_run_it_too(program, lab, harness):
    lab.script(Rule(run=["echo $(cat greeting.txt) > ran.txt && rm -f greeting.txt"]))

    harness.work(ENGINES[program](), read_only=True, tries_code=True)

    assert harness.files() == {"ran.txt": "hello\n"}
