"""On a real Gitea, a pull request gets only reviewed pushes, and says only what was run."""

import re

import pytest

from tests.forges.test_story import Team
from tests.project import APPROVE, eventually
from tests.stories.test_history import requires_a_ticket
from tests.stories.test_single_tests import FAILS_ONCE, RED

CLAIMS_A_PASS = re.compile(r"Check\b.*`\W*passed")


@pytest.fixture
def team(project, gitea):
    return Team(project, gitea)


def configure(team, files=None, **settings):
    """Commit the settings and the files to main on the forge."""
    project = team.box
    project.configure(fleet=["a"], pull_request=True, roles={"review": "critic"}, **settings)
    if files:
        project.commit(files)
    project.git("push", "-q", "origin", "main")
    team.mate.git("pull", "-q")


def test_a_resolution_is_pushed_only_once_approved_and_a_merge_offers_no_undo(project, team):
    told = 'grep -q "Keep them both" "$CYBERINE_PROMPT_FILE" && echo escaped feature > README.md'
    work = f"if [ -e later.txt ]; then {told}; else echo feature > README.md; fi; true"
    project.engine("a", work, fix=work, mediate="echo feature > README.md")
    drops = "[ -e later.txt ] && ! grep -q escaped README.md"
    project.engine("critic", review=f"if {drops}; then echo VERDICT: reject; else {APPROVE}; fi")
    configure(team, check="true")
    project.daemon()
    project.run()
    first = team.mate.tip(team.branch("r"))

    team.mate.commit({"README.md": "escaped\n", "later.txt": ""})
    team.mate.git("push", "-q")
    eventually(lambda: project.calls("mediate"))
    eventually(lambda: project.json("show", "r")["state"] == "ready", "the run's rest")

    assert team.mate.tip(team.branch("r")) == first
    assert project.json("show", "r")["review"]["verdict"] == "reject"

    project.cli("tell", "r", "Keep them both")

    assert team.mate.read("README.md", team.branch("r")) == "escaped feature\n"
    assert project.calls()[-1] == "critic review"

    team.gitea.merge(team.maintainer, team.name, 1)

    eventually(lambda: project.json("show", "r")["landed"])
    assert "undo" not in [action["verb"] for action in project.json("show", "r")["actions"]]
    assert project.cli("undo", "r", code=None).returncode in (1, 2)


def test_a_description_does_not_take_one_files_pass_for_the_checks(project, team):
    project.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    project.engine("a", "echo 1 > new.txt")
    project.engine("critic")
    tests = {"tests/test_red.py": RED, "tests/test_chance.py": FAILS_ONCE}
    configure(team, tests, check="pytest -q -p no:cacheprovider")
    project.daemon()

    project.run(code=None)

    body = team.api("GET", "pulls/1")["body"]
    assert ("test_red" in body, CLAIMS_A_PASS.search(body)) == (True, None), body


def test_each_commit_gets_the_ticket_from_the_targets_name_once(project, team):
    project.engine("a", "echo 1 >> x.txt", fix="echo 2 >> x.txt")
    project.engine("critic")
    configure(team, check="true")
    project.git("switch", "-qc", "feature/ABC-12-export")
    project.git("push", "-qu", "origin", "HEAD")
    requires_a_ticket(project)
    project.daemon()

    project.run()
    project.cli("tell", "r", "Add a line")

    commits = f"HEAD..{team.mate.tip(team.branch('r'))}"
    assert project.git("log", "--format=%s", commits).splitlines() == ["ABC-12 Do the task"] * 2


def test_a_tree_that_a_hook_broke_is_not_proposed_as_passing(project, team):
    project.engine("a", "echo 1 > x.txt")
    project.engine("critic")
    configure(team, check="! grep -qs broken x.txt", repairs=0)
    project.write({".git/hooks/pre-commit": "#!/bin/sh\necho broken > x.txt; git add x.txt\n"})
    project.daemon()

    run = project.run(code=None)

    assert run["pull_request"] or run["held"], run["reason"]
    assert not any(CLAIMS_A_PASS.search(pull["body"]) for pull in team.api("GET", "pulls"))
