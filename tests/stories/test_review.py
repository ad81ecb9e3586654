"""What holds a change in its review, what the reviewer is given, and what later authors learn."""

import pytest

from cyberined.runs.lessons import MAX_LESSONS, Lesson, with_lessons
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


def test_a_lesson_reaches_later_authors_and_no_reviewer_until_it_is_removed(project):
    lesson = "api.txt is generated: edit api.in."
    with_reviewer(
        project,
        "if [ -e api.txt ]; then echo SERIOUS: It edits a generated file.\n"
        f"echo 'LESSON: {lesson}'; echo VERDICT: reject; else {APPROVE}; fi",
    )
    knows = 'grep -q generated "$CYBERINE_PROMPT_FILE"'
    project.engine(
        "a", f"if {knows}; then rm -f api.txt; echo $CYBERINE_RUN > api.in; else touch api.txt; fi"
    )
    project.run(id="first")
    assert lesson not in project.prompt("critic review")

    second = project.run(id="second")

    assert [job["role"] for job in second["jobs"]] == ["implement", "review"]
    assert f"| {lesson} (from the run first)" in project.prompt("a implement")
    assert lesson not in project.prompt("critic review")
    [kept] = project.json("lessons")
    assert project.cli("lessons").stdout == f"{kept['id']}  from first\n  {lesson}\n"
    assert project.cli("lessons", "--markdown").stdout.endswith(f"\n\n- {lesson}\n")
    assert "no lesson has the id" in project.cli("lessons", "--remove=second", code=2).stderr

    assert lesson in project.cli("lessons", "--remove", kept["id"]).stdout
    assert len(project.run(id="third")["jobs"]) == 4
    assert [one["run"] for one in project.json("lessons", "--remove=third")] == ["third"]
    assert project.json("lessons") == []


def test_only_the_latest_lessons_are_kept_and_few_of_any_one_run():
    old = [Lesson.of(f"Lesson {number}", f"run-{number}") for number in range(MAX_LESSONS)]
    new = [Lesson.of(text, "new") for text in ("lesson 5.", "A", "A", "B\nand more", "C")]

    kept = with_lessons(old, new)

    assert [one.text for one in kept[-3:]] == ["lesson 5.", "A", "B and more"]
    assert kept[:-3] == [*old[2:5], *old[6:]]


def test_an_author_is_told_only_of_the_rivals_and_the_tests_that_there_are(project):
    project.configure(check="true", race="ladder")
    project.engine("a", "mkdir -p tests; echo true > tests/test_$CYBERINE_RUN.sh")

    project.run("--fleet=a", id="alone")
    alone = project.prompt("a implement")
    project.run("--fleet=a,a", id="rivals")
    with_rivals = project.prompt("a implement")

    for words in ("Others attempt the same task", "Add tests"):
        assert (words in alone, words in with_rivals) == (False, True)


class TestARecheck:
    ASKS = "echo RECHECK: the mirror was down."
    FAILS_ONCE = (
        "[ ! -e {} ] || [ -e $DESK/failed ] || {{ touch $DESK/failed; echo E503; exit 1; }}"
    )

    def test_it_lets_work_land_that_then_passes_and_the_reviewer_is_told(self, project):
        with_reviewer(project, APPROVE, check=self.FAILS_ONCE.format("x.txt"))
        project.engine("a", by_turn("echo 1 > x.txt", self.ASKS))

        run = project.run()

        assert (run["merge"], "was run again" in run["notices"][0]) == ("merged", True)
        assert "output:\n| E503" in project.prompt("critic review")

    def test_it_happens_once_for_a_tree_that_keeps_failing(self, project):
        check = "[ ! -e x.txt ] || { echo >> $DESK/checks; exit 1; }"
        project.configure(fleet=["a"], check=check, repairs=5)
        project.engine("a", f"echo 1 > x.txt; {self.ASKS}")

        project.run("--land", code=1)

        assert (project.landings(), len(project.calls())) == ([], 3)
        assert (project.desk / "checks").read_text() == "\n\n"
        assert "run again as asked, and still fails" in project.prompt("a implement")

    def test_it_also_serves_a_merge_with_a_target_that_has_moved(self, project):
        project.configure(fleet=["a"], check=self.FAILS_ONCE.format("x.txt -o ! -e y.txt"))
        project.engine("a", "echo 1 > x.txt", fix=self.ASKS)
        project.run("--no-land")
        project.commit({"y.txt": "1\n"})

        assert project.json("land", "r")["merge"] == "merged"
        assert project.calls() == ["a implement", "a fix"]


@pytest.mark.parametrize(
    ("reply", "reviews", "code", "lessons"),
    [("The spec wants x.", 2, 0, []), ("I like x.", 2, 3, ["No x."]), ("Added.", 1, 3, ["No x."])],
)
def test_a_reply_is_reviewed_once_if_it_is_new_and_can_withdraw_the_lesson(
    project, reply, reviews, code, lessons
):
    with_reviewer(
        project,
        f'if grep -q "The spec wants" "$CYBERINE_PROMPT_FILE"; then {APPROVE}\n'
        "else echo SERIOUS: It has x.; echo LESSON: No x.; echo VERDICT: reject; fi",
    )
    project.engine("a", by_turn("echo 1 > x.txt; echo Added.", f"echo {reply}"))

    project.run(code=code)

    assert (len(project.calls("implement")), len(project.calls("review"))) == (2, reviews)
    assert [text for text in ["No x."] if text in project.cli("lessons").stdout] == lessons
