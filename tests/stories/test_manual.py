import re
from pathlib import Path

import pytest

from tests.project import eventually, picks

CHECK = "--check=grep -q good out.txt"


@pytest.fixture
def settled(project):
    roles = {"judge": picks("second"), "synthesize": "echo good blend > out.txt"}
    project.engine("a", "echo good first > out.txt", **roles)
    project.engine(
        "b",
        'if grep -q "mend it" "$CYBERINE_PROMPT_FILE"; then echo good second >> out.txt; '
        "else echo bad > out.txt; fi",
        **roles,
    )
    assert project.run("--manual", "--fleet=a,b", CHECK, code=3)["state"] == "awaiting-decision"
    return project


def test_diff_shows_a_table_or_one_candidate(settled):
    table = [line.split()[:5] for line in settled.cli("diff", "r").stdout.splitlines()]

    assert table[1:] == [["a", "passed", "1", "+1", "-0"], ["b", "failed", "1", "+1", "-0"]]
    assert "+bad" in settled.cli("diff", "r", "B").stdout
    assert "Valid candidates: a, b" in settled.cli("diff", "r", "c", code=2).stderr


def test_tell_goes_on_from_the_work_so_far_and_the_judge_sees_the_outcome(settled):
    settled.cli("tell", "r", "b", "Please mend it")

    assert settled.json("judge", "r")["winner"] == "b"
    assert settled.read("out.txt") == "bad\ngood second\n"


def test_a_persons_edits_in_a_kept_worktree_count(settled):
    worktree = Path(re.search(r"^  b +(/.*)$", settled.cli("show", "r").stdout, re.MULTILINE)[1])
    (worktree / "out.txt").write_text("good by hand\n")

    settled.cli("pick", "r", "b")

    assert settled.read("out.txt") == "good by hand\n"
    assert settled.refs("refs/heads") == ["refs/heads/main"]


def test_diff_shows_edits_in_a_kept_worktree_and_changes_nothing(settled):
    worktree = Path(settled.json("show", "r")["worktrees"]["b"])
    settled.write({"out.txt": "good by hand\n", "new.txt": "new\n"}, worktree)
    refs = settled.git("for-each-ref")

    table = [line.split()[:6] for line in settled.cli("diff", "r").stdout.splitlines()]
    shown = settled.cli("diff", "r", "b").stdout

    assert table[1][:2] == ["a", "passed"]
    assert table[2] == ["b", "unchecked,", "edited", "2", "+2", "-0"]
    assert {"+good by hand", "+new"} <= set(shown.splitlines())
    assert settled.git("for-each-ref") == refs


def test_a_failing_candidate_needs_force_and_the_verdict_says_so(settled):
    assert "--force" in settled.cli("pick", "r", "b", code=1).stderr
    assert settled.landings() == []

    settled.cli("pick", "r", "b", "--force")

    assert (settled.read("out.txt"), settled.verdict()["forced"]) == ("bad\n", True)
    assert "already decided" in settled.cli("pick", "r", "a", code=1).stderr


def test_synthesize_blends_and_lands(settled):
    assert settled.json("synthesize", "r")["winner"] == "synthesis"
    assert settled.read("out.txt") == "good blend\n"


def test_cancelling_keeps_what_a_person_edited(settled):
    worktree = Path(re.search(r"^  a +(/.*)$", settled.cli("show", "r").stdout, re.MULTILINE)[1])
    (worktree / "idea.txt").write_text("mine\n")

    assert settled.json("cancel", "r")["state"] == "cancelled"
    assert settled.kept("idea.txt") == {"mine\n"}


@pytest.mark.parametrize("judge", [picks("a"), "exit 1"], ids=["judge", "watchdog"])
@pytest.mark.parametrize("first", ["picks", "driver", "either"])
@pytest.mark.races
def test_the_judge_and_two_picks_race_to_exactly_one_merge(project, judge, first):
    for name in "abc":
        stalled = f"touch $DESK/judging; await go; {judge}"
        project.engine(name, f"echo good {name} > out.txt", judge=stalled)
    driver = project.start("--fleet=a,b,c", "--check=true")
    project.await_file("judging")
    if first == "driver":
        project.signal("go")
        eventually(lambda: project.state()["result"])

    pickers = {name: project.spawn("cyberine", "pick", "r", name) for name in "bc"}
    if first == "either":
        project.signal("go")

    accepted = [name for name, picker in pickers.items() if picker.wait() == 0]
    assert driver.wait() == 0
    run = project.state()
    assert accepted == ([run["winner"]] if run["decided_by"] == "person" else [])
    assert first == "either" or bool(accepted) == (first == "picks")
    assert (project.read("out.txt"), project.landings()) == (f"good {run['winner']}\n", ["r"])
    eventually(lambda: not project.processes())
