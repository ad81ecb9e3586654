"""What holds a change in its review, what the reviewer is given, and what later authors learn."""

import pytest

from tests.project import APPROVE
from tests.stories.test_repairs import by_turn, with_reviewer

IS_ASKED_AGAIN = 'grep -q "marked no finding as serious" "$CYBERINE_PROMPT_FILE"'


@pytest.fixture
def project(project):
    project.commit({"out.txt": "good\n"})
    return project


def test_a_serious_finding_is_repaired_and_a_minor_one_becomes_a_note(project):
    with_reviewer(
        project,
        "echo MINOR: x is a poor name.\n"
        f"if [ ! -e backup ]; then echo SERIOUS: It loses data.; {APPROVE}\n"
        f"elif {IS_ASKED_AGAIN}; then {APPROVE}; else echo VERDICT: reject; fi",
    )
    project.engine("a", by_turn("echo 1 > x.txt", "echo 1 > backup; echo It has a backup now."))

    run = project.run()

    assert (run["merge"], run["review"]["notes"]) == ("merged", ["x is a poor name."])
    assert project.calls() == ["a implement", "critic review"] * 2 + ["critic review"]
    assert "| SERIOUS: It loses data." in project.prompt("a implement")
    shown = project.prompt("critic review")
    assert "| SERIOUS: It loses data." in shown.partition("# The last review")[2]
    assert "| It has a backup now." in shown.partition("# The author's reply")[2]
    details = project.cli("show").stdout
    assert "critic: approve with 1 note\n  MINOR: x is a poor name." in details


def test_a_rejection_that_is_repeated_with_only_minor_findings_stands(project):
    with_reviewer(project, "echo MINOR: a typo; echo VERDICT: reject", repairs=0)
    project.engine("a", "echo 1 > x.txt")

    assert project.run("--land", code=3)["review"]["verdict"] == "reject"
    assert len(project.calls("review")) == 2


def test_the_projects_rules_come_from_the_target_whatever_the_change_does_to_them(project):
    project.commit({"rules/data.md": "\ufeffNever drop a table.\r\nNor a column.\r\n"})
    with_reviewer(project, APPROVE, review_rules=["rules/*.md", "Log no address.", "GONE.md"])
    project.engine("a", "echo Anything goes. | tee rules/data.md > rules/more.md")

    run = project.run()

    rules = project.prompt("critic review").partition("```markdown\n")[2].partition("```")[0]
    assert rules == "From rules/data.md:\nNever drop a table.\nNor a column.\n\n\nLog no address.\n"
    assert "`review_rules` names GONE.md, which is no file on main" in run["notices"][0]
