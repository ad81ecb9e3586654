"""`cyberine plan`."""

import json

ANSWER = {
    "title": "Tags",
    "approach": "Store them first.",
    "risks": ["Old posts have none."],
    "questions": ["Are they case-sensitive? Assumed: no."],
    "items": [
        {"title": "Store tags", "details": "In a table.", "after": [], "state": "open"},
        {"title": "Show tags", "details": "On each post.", "after": [1], "state": "open"},
    ],
}


def planner(project, script):
    project.write({"good": json.dumps(ANSWER)}, project.desk)
    project.engine("a", plan=script)
    project.configure(fleet=["a"], check="make check")


def test_a_task_becomes_a_backlog_after_one_bad_answer_and_nothing_else_changes(project):
    bad = json.dumps({"items": [{"title": "Loop", "after": [1]}]})
    planner(
        project,
        "echo edited > stray.txt\n"
        f"if grep -q 'no earlier item' $CYBERINE_PROMPT_FILE; then cat $DESK/good\n"
        f"else echo '{bad}'; fi",
    )
    refs = project.git("for-each-ref", "refs/heads", "refs/cyberine", "refs/notes")

    done = project.cli("plan", "Add tags to posts", "-o", "TODO.md")

    assert (done.stdout, project.calls("plan")) == ("", ["a plan"] * 2)
    assert "wrote 2 items and 1 question" in done.stderr
    assert (project.path / "TODO.md").read_text() == (
        "# Tags\n\n## Approach\n\nStore them first.\n\n## Risks\n\nOld posts have none.\n\n"
        "## Open questions\n\nAre they case-sensitive? Assumed: no.\n\n## Tasks\n\n"
        "- [ ] 1. Store tags\n\n  In a table.\n\n"
        "- [ ] 2. Show tags\n\n  (after 1)\n\n  On each post.\n"
    )
    prompt = (project.desk / "prompt a plan").read_text()
    assert all(part in prompt for part in ("Add tags to posts", "make check", "cyberine.toml"))
    assert project.git("status", "--short") == "?? TODO.md"
    assert project.git("for-each-ref", "refs/heads", "refs/cyberine", "refs/notes") == refs

    again = project.cli("plan", "Add more", "-o", "TODO.md", code=2)

    assert ("exists already" in again.stderr, len(project.calls("plan"))) == (True, 2)


def test_two_bad_answers_are_an_error_and_leave_no_file(project):
    planner(project, "echo I would add a table.")

    done = project.cli("plan", "Add tags", "-o", "TODO.md", code=1)

    assert "a gave no backlog: the answer holds no JSON" in done.stderr
    assert (len(project.calls("plan")), (project.path / "TODO.md").exists()) == (2, False)


def test_a_file_that_appears_meanwhile_is_kept_and_so_is_the_backlog(project):
    planner(project, "echo mine > $DESK/TODO.md; cat $DESK/good")

    done = project.cli("plan", "Add tags", "-o", str(project.desk / "TODO.md"), code=1)

    assert (project.desk / "TODO.md").read_text() == "mine\n"
    assert "- [ ] 2. Show tags" in done.stdout


def test_a_task_file_is_converted_with_no_engine(project):
    done = {"id": 1, "title": "Store tags", "status": "done", "details": "x" * 2**20}
    tasks = [done, {"id": 2, "title": "Show tags", "dependencies": [1]}]
    project.write({"tasks.json": json.dumps({"master": {"tasks": tasks}}), "cut.json": "{"})

    plan = project.json("plan", "-F", "tasks.json")

    assert [(item["state"], item["after"]) for item in plan["items"]] == [
        ("done", []),
        ("open", [1]),
    ]
    assert plan["markdown"] == project.cli("plan", "-F", "tasks.json").stdout
    assert "cut.json:1: not valid JSON" in project.cli("plan", "-F", "cut.json", code=2).stderr
