"""Work that is broken or held in an unusual way still ends as any other would."""

from tests.project import APPROVE


def test_a_ladder_with_no_check_goes_on_after_a_refusal_and_takes_an_unreadable_manifest(project):
    project.engine("a", "echo half > app.txt; echo STATUS: blocked")
    project.engine("b", "echo 'tool = {a = 1, a = 2}' > pyproject.toml", review=APPROVE)
    project.configure(race="ladder", roles={"review": "b"})

    run = project.run("--fleet=a,b", "--land")

    assert (run["winner"], run["landed"]) == ("b", project.tip())
    assert "It did not finish" in project.prompt("b implement")


def test_a_review_does_not_begin_beside_a_slow_check_that_will_raise_a_doubt(project):
    project.engine("a", "echo '* @bot' > CODEOWNERS", review=APPROVE)
    project.configure(check="sleep 4", roles={"review": "a"})

    run = project.run("--fleet=a", code=3)

    assert [one["kind"] for one in run["doubts"]] == ["protected"]
    assert project.calls("review") == ["a review"]


def test_a_part_of_a_sweep_that_needs_no_change_holds_nothing(project):
    project.commit({"old.py": "old\n", "new.py": "new\n"})
    project.engine("a", 'sed -i s/old/new/ "$CYBERINE_FILES"')
    project.configure(check="true", review=False)

    project.run("--fleet=a", "--split-by=*.py")

    assert project.read("old.py") == "new\n"
