"""A backlog's items are ordered, build on each other, and land as a serial loop would land them."""

import json
import signal

import pytest

from tests.project import eventually

NAME = 'name=${CYBERINE_RUN%%-*}; echo "$name" >> "$DESK/$CYBERINE_ROLE"'
NEEDS = (
    'for need in $(cat "$DESK/needs-$name" 2>/dev/null); do\n'
    '[ -e $need.txt ] || { echo "STATUS: blocked"; exit; }; done'
)
VERDICT = 'cat "$DESK/verdict-$name" 2>/dev/null || echo VERDICT: approve'


class Night:
    """Each item is one word, and its agent writes WORD.txt with the names of the files it saw."""

    def __init__(self, project):
        self.project, self.ids = project, {}
        project.engine(
            "a",
            f'{NAME}; [ ! -e "$DESK/stall-$name" ] || await "go-$name"\n{NEEDS}\n'
            "seen=$(ls *.txt 2>/dev/null); echo $seen > $name.txt; echo I wrote $name\n"
            '[ ! -e "$DESK/also-$name" ] || . "$DESK/also-$name"',
            review=f'{NAME}; [ ! -e "$DESK/slow-$name" ] || await "review-$name"\n{VERDICT}',
            order='cat "$DESK/plan"',
        )
        self.configure()

    def configure(self, **settings):
        usual = {"fleet": ["a"], "check": "echo >> $DESK/checks", "repairs": 0}
        self.project.configure(**usual | settings, roles={"review": "a"})

    def put(self, **files):
        self.project.write({k.replace("_", "-"): v for k, v in files.items()}, self.project.desk)

    def plans(self, **after):
        entries = [{"item": int(item[1:]), "after": first} for item, first in after.items()]
        self.put(plan=json.dumps({"items": entries}))

    def give(self, text, *flags, **how):
        if not text.startswith(("#", "-")):
            text = "".join(f"- [ ] {word}\n" for word in text.split())
        given = self.project.json("run", "--each", "--id=todo", "-F-", *flags, stdin=text, **how)
        self.ids |= {one.partition("-")[0]: one for one in given["queued"]}
        return given

    def wait(self, code=0, **how):
        return self.project.json("wait", "todo", code=code, **how)

    def show(self, word):
        return self.project.json("show", self.ids[word])

    def landed(self, revision="main"):
        return [one.partition("-")[0] for one in self.project.landings(revision)]

    def called(self, role="implement"):
        path = self.project.desk / role
        return path.read_text().split() if path.exists() else []

    def saw(self, word, revision="main"):
        return self.project.read(f"{word}.txt", revision).replace(".txt", "").split()


@pytest.fixture
def night(project):
    return Night(project)


@pytest.mark.parametrize("landing", ["merge", "squash"])
def test_dependants_start_before_a_landing_and_the_rest_runs_beside_them(night, project, landing):
    night.configure(landing=landing)
    night.plans(i2=[1], i3=[2])
    night.put(slow_a="", needs_b="a", needs_c="b")

    night.give("a b c d")
    eventually(lambda: night.show("c")["result"] and night.show("d")["landed"])
    assert night.landed() == ["d"]
    project.signal("review-a")

    assert night.wait()["standing"] == "finished"
    assert (night.landed(), sorted(night.called())) == (list("dabc"), list("abcd"))
    assert {"a", "b"} <= set(night.saw("c"))
    plan = project.note("plans", "refs/cyberine/claims/todo")
    assert (plan["order"], plan["items"][1]["after"]) == ("planned", [night.ids["a"]])
    # No commit that an item merely stood on comes along with it.
    subjects = project.git("log", "--no-merges", "--format=%s", "main").split("\n")
    assert [subjects.count(word) for word in "abcd"] == [1] * 4


def test_a_backlog_is_active_while_an_item_takes_a_turn_with_no_daemon(night, project):
    night.put(verdict_a="VERDICT: risk")
    night.give("a", "--order=list")
    night.wait(code=3)
    project.end_processes()
    night.put(stall_a="", verdict_a="VERDICT: approve")

    project.spawn("cyberine", "tell", night.ids["a"], "Again")
    eventually(lambda: night.called() == ["a", "a"])
    assert project.json("show", "todo")["state"] == "running"
    project.signal("go-a")

    assert (night.wait()["standing"], night.landed()) == ("finished", ["a"])


def test_each_agent_knows_the_file_and_what_it_builds_on(night, project):
    text = "# Sprint\nDo not break the public API.\n## Profile\n"
    text += "1. a field\n2. b page (depends on #1)\n"

    night.give(text, "--order=any")
    night.wait()

    told = project.prompt("a implement")
    for words in ("b page", "Sprint > Profile", "the public API", "a field", "I wrote a"):
        assert words in told
    assert (night.saw("b"), project.calls("order")) == (["a"], [])
    history = project.git("log", "--no-notes", "main")
    assert ("b page" in history, "depends on" in history) == (True, False)


@pytest.mark.parametrize(
    ("answer", "why"),
    [
        ("I would start with the first.", "gave no order"),
        ('{"items": [{"item": 1, "after": [9]}]}', "there is no item 9"),
        ('{"items": [{"item": 1, "after": [2]}, {"item": 2, "after": [1]}]}', "in a cycle"),
    ],
)
def test_a_bad_order_falls_back_to_the_list(night, answer, why):
    night.put(plan=answer)

    night.give("a b c")

    assert why in night.wait()["notices"][0]
    assert (night.landed(), night.saw("c")) == (list("abc"), ["a", "b"])


def test_a_plan_that_misses_everything_costs_calls_and_no_result(night):
    night.plans()
    night.put(needs_b="a", needs_c="b", needs_d="never", stall_a="")

    night.give("a b c d")
    eventually(lambda: night.show("c")["state"] == night.show("d")["state"] == "failed")
    night.project.signal("go-a")

    stopped = night.wait(code=3)
    assert night.landed() == list("abc")
    assert sorted(night.called()) == list("abbccdd")
    assert stopped["next"] == f"cyberine show {night.ids['d']}"


def test_an_item_that_fails_holds_up_only_those_that_need_it(night, project):
    night.put(
        needs_b="never", plan='{"items": [{"item": 3, "after": [2]}, {"item": 4, "apart": [2]}]}'
    )

    night.give("a b c d")

    assert "for which 1 wait" in night.wait(code=3)["reason"]
    assert (sorted(night.landed()), "c" in night.called()) == (["a", "d"], False)
    assert project.json("wait", night.ids["c"], code=3)["standing"] == "waiting"
    night.put(needs_b="")
    project.cli("tell", night.ids["b"], "Do without")
    night.wait()
    assert night.landed()[2:] == ["b", "c"]


@pytest.mark.parametrize("landing", ["merge", "squash"])
def test_a_chain_goes_on_above_a_risk_and_lands_with_it_in_one_check(night, project, landing):
    night.configure(landing=landing)
    night.put(verdict_a="VERDICT: risk")
    night.give("a b c d", "--order=list")
    assert "for which 3 wait" in night.wait(code=3)["reason"]
    project.commit({"other.md": "by the user\n"})
    checks = (project.desk / "checks").read_text()

    project.cli("land", night.ids["a"])
    night.wait()

    assert (night.landed(), night.called()) == (list("abcd"), list("abcd"))
    assert (project.desk / "checks").read_text() == f"{checks}\n"
    assert project.read("other.md") == "by the user\n"


@pytest.mark.parametrize("is_needed", [True, False])
def test_work_that_is_turned_down_never_lands_through_a_dependant(night, project, is_needed):
    night.put(verdict_a="VERDICT: risk")
    night.give("- a\n- b (after 1)\n" if is_needed else "a b", "--order=list")
    night.wait(code=3)

    assert project.json("land", night.ids["b"], "--force", code=3)["standing"] == "waiting"
    project.cli("cancel", night.ids["a"])
    if is_needed:
        assert f"show {night.ids['b']}`" in night.wait(code=3)["reason"]
        assert "has no work to build on" in night.show("b")["reason"]
        project.cli("resume", night.ids["b"])

    assert "1 turned down" in night.wait()["reason"]
    assert (night.landed(), night.saw("b"), project.read("a.txt")) == (["b"], [], None)
    assert "a.txt" not in project.git("log", "--name-only", "main")


def test_what_stands_on_changed_work_follows_it(night, project):
    night.put(verdict_a="VERDICT: risk", also_a="echo 1 > first.md")
    night.give("a b", "--order=list")
    night.wait(code=3)
    night.put(verdict_a="VERDICT: approve", also_a="rm first.md; echo 2 > second.md")

    project.cli("tell", night.ids["a"], "Do it another way")
    night.wait()

    assert (night.landed(), night.called()) == (["a", "b"], ["a", "b", "a"])
    assert (project.read("first.md"), project.read("second.md")) == (None, "2\n")


def test_an_item_that_changes_nothing_is_not_done_before_the_work_below_it(night, project):
    night.put(verdict_a="VERDICT: risk", also_b="rm b.txt")
    night.give("a b", "--order=list")

    night.wait(code=3)
    assert night.show("b")["standing"] == "waiting"
    project.cli("land", night.ids["a"])
    night.wait()
    assert night.show("b")["standing"] == "no changes"


def test_the_closing_review_adds_items_once(night, project):
    night.put(verdict_todo="- mend the template\n- join the migrations\n\nVERDICT: reject")
    project.commit({"unrelated.md": "before\n"})

    night.give("a b", "--order=any")

    assert night.wait()["reason"] == "4 of 4 items done"
    assert (night.landed()[2:], night.called("review").count("todo")) == (["mend", "join"], 1)
    night.give("a b c", "--order=any")
    assert night.wait(code=None)["standing"] == "finished"
    assert night.called("review").count("todo") == 2


def test_the_closing_review_reads_the_whole_and_no_verdict_is_no_approval(night, project):
    night.put(verdict_todo="Hmm.")
    night.give("# Sprint\nKeep it small.\n- a\n- b\n", "--order=any")

    assert "gave no readable verdict" in night.wait(code=3)["reason"]
    told = project.prompt("a review")
    assert all(words in told for words in ("Keep it small.", "b/a.txt", "b/b.txt"))
    night.put(verdict_todo="VERDICT: approve")
    assert "fit together" in project.json("resume", "todo")["reason"]


def test_giving_the_file_again_withdraws_adds_and_tries_again(night, project):
    night.put(stall_c="", needs_b="never")
    night.give("a b c d e", "--order=list")
    eventually(lambda: "c" in night.called() and night.show("b")["state"] == "failed")
    night.put(needs_b="")

    again = night.give("- [ ] b\n- [x] c\n- [ ] dd\n- [ ] e\n", "--order=list")

    assert [one.partition("-")[0] for one in again["queued"]] == ["b", "dd"]
    assert night.wait()["reason"].startswith("3 of 3 items done")
    assert night.landed() == ["a", "b", "dd", "e"]
    assert all("no longer in the file" in night.show(word)["reason"] for word in "cd")


def test_a_backlog_is_cancelled_and_resumed_by_its_name(night, project):
    night.put(stall_b="")
    night.give("a b c", "--order=list")
    eventually(lambda: "b" in night.called() and night.landed())

    project.cli("cancel", "todo")
    assert [night.show(word)["state"] for word in "abc"] == ["completed", "cancelled", "cancelled"]
    project.signal("go-b")

    assert project.json("resume", "todo")["standing"] == "finished"
    assert night.landed() == list("abc")
    assert "is a backlog" in project.cli("tell", "todo", "More", code=2).stderr


def test_an_item_that_is_cancelled_by_its_own_id_is_not_resumed_with_its_backlog(night, project):
    night.put(verdict_a="VERDICT: risk")
    night.give("a b", "--order=list")
    night.wait(code=3)
    project.cli("cancel", "todo")

    project.cli("cancel", night.ids["b"])
    project.cli("resume", "todo", code=3)
    project.cli("land", night.ids["a"])

    assert "1 turned down" in night.wait()["reason"]
    assert night.landed() == ["a"]


def test_a_hopeless_item_is_not_paid_for_after_every_change_to_another(night, project):
    night.put(needs_b="never", verdict_a="VERDICT: risk", also_a="date +%N >> a.txt")
    night.give("a b", "--order=list")
    night.wait(code=3)

    for _ in range(4):
        project.cli("tell", night.ids["a"], "Once more", code=3)
        night.wait(code=3)

    assert (night.called().count("b"), night.show("b")["standing"]) == (4, "failed")


def test_plain_git_gives_a_backlog_and_updates_it_and_a_crash_loses_nothing(night, project):
    project.cli("init")
    daemon, trailers = project.daemon(), "\nCyberine-Each: true\nCyberine-Order: list\n"
    night.put(stall_b="")
    project.push("todo", f"Sprint\n\n- a\n- b\n- c\n{trailers}")
    eventually(lambda: "b" in night.called() and night.landed())

    daemon.send_signal(signal.SIGKILL)
    daemon.wait()
    project.signal("go-b")
    project.push("todo", f"Sprint\n\n- a\n- b\n- d\n{trailers}")
    project.daemon()

    assert (night.wait()["id"], night.landed()) == ("todo", list("abd"))
    no_list = project.request(f"No list\n{trailers}")
    refused = project.execute("git", "push", ".", f"{no_list}:refs/cyberine/requests/x")
    assert "has no list of tasks" in refused.stderr


def test_a_dry_run_shows_the_order_and_the_questions_and_records_nothing(night, project):
    entries = [{"item": 1, "after": [3], "question": "Which?"}, {"item": 2, "apart": [1]}]
    night.put(plan=json.dumps({"items": entries}))

    shown = project.cli("run", "--each", "--dry-run", "-F-", stdin="- a\n- b\n- c\n").stdout

    lines = [line.partition("  ")[2].strip() for line in shown.splitlines()]
    assert lines == ["1. b", "2. c", "3. a  (builds on 2; follows 1)", "question: Which?"]
    assert project.refs("refs/cyberine/") == []


def test_a_dry_run_under_a_backlogs_name_leaves_its_logs(night, project):
    night.put(plan=json.dumps({"items": []}))
    night.give("a b")
    night.wait()
    logs = project.cli("logs", "todo").stdout

    project.cli("run", "--each", "--id=todo", "--dry-run", "-F-", stdin="- c\n- d\n")

    assert project.cli("logs", "todo").stdout == logs != ""


def test_a_dry_run_marks_what_has_landed_and_the_lack_of_a_review_is_said(night, project):
    night.configure(review=False)
    unreviewed = "its items land unreviewed, as the review is turned off"
    night.put(also_a="echo NOTE: restart the server")
    assert unreviewed in night.give("a")["notices"]
    ended = night.wait()
    assert ended["reason"] == f"1 of 1 item done; {unreviewed}"
    assert ended["notes"] == [f"{night.ids['a']}: restart the server"]

    shown = project.cli("run", "--each", "--id=todo", "--dry-run", "-F-", stdin="- a\n- b\n")

    lines = [line.partition("  ")[2] for line in shown.stdout.splitlines()]
    assert lines == ["1. a  [given before: landed]", "2. b  (follows 1)"]
    assert unreviewed in shown.stderr


def test_two_files_are_two_backlogs_even_with_the_same_words(night, project):
    project.write({"one/tasks.md": "- a\n", "two/tasks.md": "- a\n"})

    project.env |= {f"GIT_{who}_DATE": "1700000000 +0000" for who in ("AUTHOR", "COMMITTER")}

    given = [project.json("run", "--each", f"-F{name}/tasks.md") for name in ("one", "two", "one")]

    assert [one["backlog"] for one in given] == ["one-tasks", "two-tasks", "one-tasks"]
    assert [len(one["queued"]) for one in given] == [1, 1, 0]
