"""A team's night and morning: stacked pull requests, review talk, and CI as it behaves."""

import pytest

from tests.forges.people import OnGitea, OnLoopback
from tests.project import eventually
from tests.stories.test_backlogs import Night

AUTHOR = r"""
name=${CYBERINE_RUN%%-*} said=$(cat "$CYBERINE_PROMPT_FILE")
case $said in
*"CI fails on the"*"connection reset"*) echo "That was a network error." ;;
*"CI fails on the"*) echo fixed >> $name.txt ;;
*"The reviewers of the"*)
    [ ! -e "$DESK/stall" ] || { touch "$DESK/stalled"; await never; }
    echo note >> $name.txt
    echo "$said" | sed -n 's/^REPLY .*:$/& I have added a note./p' ;;
*) echo $(ls *.txt 2>/dev/null) > $name.txt; echo "I wrote $name" ;;
esac"""
# A comment with "please" is a request, and any other with a question mark is a question.
READER = r"""
awk 'BEGIN { printf "{\"comments\": [{}" }
/^## / { id = $2 }
is_next {
    kind = /[Pp]lease/ ? "request" : /\?/ ? "question" : "talk"
    printf ", {\"id\": \"%s\", \"kind\": \"%s\", \"answer\": \"It lists the files.\"}", id, kind
}
{ is_next = id && index($0, "(" id ")") }
END { print "]}" }' "$CYBERINE_PROMPT_FILE"
"""


class TeamNight(Night):
    """A backlog in pull requests. Its items are named by their words, as in `Night`."""

    def __init__(self, project, people, forge, **settings):
        super().__init__(project)
        project.engine("a", AUTHOR, fix=AUTHOR, reply=READER, order='cat "$DESK/plan"')
        self.configure(repairs=1, pull_request=True, **settings)
        self.people = people(project, forge)
        own = {"poll": 2, "reviewers": ["nobody", "maintainer"], "labels": ["agent"]}
        project.configure_user(forge=self.people.settings | own | {"approval_status": True})
        project.daemon()

    def branch(self, word):
        return f"cyberine/{self.ids[word]}"

    def number(self, word):
        return self.project.state(self.ids[word])["delivery"]["proposal"]["number"]

    def pull(self, word):
        return self.people.pull(self.number(word))

    def changes(self, word):
        return self.people.changes(self.number(word), self.branch(word))

    def rests(self, word, kind="proposed", cause=None):
        def has_come():
            run = self.project.state(self.ids[word])
            status = run.get("status", {})
            return (status.get("kind"), status.get("cause")) == (kind, cause) and run["reported"]

        eventually(has_come, f"{word} as {kind} {cause}")

    def stands_on(self, word, branch):
        """Wait until an item's pull request goes to a branch, and has only its own change."""

        def has_come():
            proposal = self.project.state(self.ids[word])["delivery"]["proposal"]
            return proposal["base"]["commit"] == self.people.tip(branch) and proposal["base"]

        assert eventually(has_come, f"{word} on {branch}")["branch"] == branch
        assert (self.pull(word).target, self.changes(word)) == (branch, [f"{word}.txt"])

    def turns(self):
        return len(self.project.calls("implement") + self.project.calls("fix"))


@pytest.mark.long
@pytest.mark.parametrize("forge", ["gitea", "github", "gitlab"])
def test_a_chain_of_four_is_stacked_talked_over_changed_and_squashed(project, request, forge):
    kind = OnGitea if forge == "gitea" else OnLoopback
    night = TeamNight(project, kind, request.getfixturevalue(forge))
    people = night.people
    people.protect_main()

    night.give("a b c d", "--order=list")
    night.wait(code=3)

    for word, below in zip("abcd", ["main", *map(night.branch, "abc")], strict=True):
        night.stands_on(word, below)
    assert people.pull(3).body.startswith("**Number 3 of a stack.** It builds on http")
    eventually(lambda: people.pull(1).body.startswith("**Number 1 of a stack.** Next: http"))
    assert people.pull(1)[3:] == (False, ["maintainer"], ["agent"])
    assert any("nobody could not be asked" in one for one in night.show("a")["notices"])

    # A question is answered on its line. Talk gets no reply, and the requester is no second person.
    head = people.tip(night.branch("b"))
    people.approve(2, "tester")
    people.comment(2, "LGTM")
    people.comment(2, "@tester I am on holiday")
    people.comment(2, "What is this line for?", "b.txt")
    assert people.reply_with(2, "It lists the files.")[0] == "b.txt"
    night.rests("b")
    assert (len(people.replies(2)), people.tip(night.branch("b")), night.turns()) == (1, head, 4)
    assert eventually(lambda: people.approval_status(2)) == "pending"
    people.approve(2, "maintainer")
    eventually(lambda: people.approval_status(2) == "success")

    # A change at the bottom reaches the top, and no further agent works on it.
    people.approve(1, "maintainer", "Fine, but please also add a note")
    _, reply = people.reply_with(1, "I have added a note.")
    assert f"The change is in {people.tip(night.branch('a'))}" in reply
    for word, below in ("ba", "cb", "dc"):
        night.stands_on(word, night.branch(below))
    assert (people.read(night.branch("d"), "a.txt"), night.turns()) == ("\nnote\n", 5)

    people.ci(3, "connection reset")
    people.reply_with(3, "That was a network error.")
    night.rests("c", "held", "ci-fails")
    people.ci(3)
    people.reply_with(3, "no longer held")
    assert night.show("c")["next"].endswith("and merge it after those below it")

    for number, word in enumerate("abcd", 1):
        if word != "a":
            night.stands_on(word, "main")
            people.approve(number, "maintainer")
        people.squash(number)
        night.rests(word, "landed")

    eventually(lambda: project.state("todo")["state"] == "completed")
    files = [people.read("main", f"{word}.txt") for word in "abcd"]
    assert files == ["\nnote\n", "a.txt\n", "a.txt b.txt\n", "a.txt b.txt c.txt\n"]
    assert night.turns() == 6


def test_a_stack_that_forks_and_joins_outlasts_a_deleted_branch_a_push_and_a_close(project, github):
    night = TeamNight(project, OnLoopback, github)
    people = night.people
    night.plans(i1=[], i2=[1], i3=[1], i4=[2, 3], i5=[4])
    night.give("a b c d e")
    night.wait(code=3)
    pulls = {word: github.pulls[night.number(word)] for word in "abcde"}

    joining = night.pull("d").target
    assert (night.changes("d"), night.pull("d").is_draft) == (["d.txt"], True)
    assert all(people.read(joining, f"{word}.txt") for word in "abc")

    # Deleting a branch by hand closes the pull requests into it.
    by_hand = people.push(night.branch("b"), {"b.txt": "by hand\n"})
    with github.at_once():
        github.merge(pulls["a"], "squash")
        github.delete_branch(night.branch("a"))
        assert pulls["c"].state == "closed"
    for word in "bc":
        night.stands_on(word, "main")
    assert not people.tip(night.branch("a"))
    assert github.git("merge-base", by_hand, night.branch("b")) == by_hand
    assert github.git("rev-list", "--count", f"main..{night.branch('c')}") == "1"
    events = project.git("log", "--format=%s", f"refs/cyberine/runs/{night.ids['d']}")
    assert f"stands on {night.branch('b')}" not in events  # as if c had been closed for good

    github.close(pulls["c"])
    night.stands_on("d", night.branch("b"))
    night.stands_on("e", night.branch("d"))
    assert not github.git("log", "--format=%h", night.branch("e"), "--", "c.txt")
    eventually(lambda: not night.pull("d").is_draft)
    eventually(lambda: not github.git("for-each-ref", "refs/heads/cyberine-base/"))

    # One that is merged into the one below lands with that.
    github.merge(pulls["d"], "squash")
    night.stands_on("e", night.branch("b"))
    eventually(lambda: "lands with that" in night.show("d")["reason"])
    landing = github.merge(pulls["b"], "merge")
    night.rests("d", "landed")
    night.stands_on("e", "main")
    assert (night.show("d")["landed"], people.read("main", "b.txt")) == (landing, "by hand\n")
    assert night.turns() == 5


def test_holds_end_with_their_causes_and_a_reviewer_stops_and_resumes_a_run(project, github):
    night = TeamNight(project, OnLoopback, github)
    people, night.ids = night.people, {"a": "a"}
    project.run(id="a")
    pull = github.pulls[1]

    github.set_job(people.tip("main"), "unit", "failed", "main is red")
    people.ci(1, "main is red")
    night.rests("a", "held", "target-fails")
    people.push("main", {"README.md": "fixed\n"})
    night.stands_on("a", "main")
    night.rests("a")

    github.must_be_up_to_date = True
    people.push("main", {"README.md": "moved on\n"})
    night.stands_on("a", "main")
    night.rests("a")
    assert project.calls() == ["a implement", "a review"]

    assert github.git("log", "-1", "--format=%s", "cyberine/a").startswith("Merge ")

    github.set_job(pull, "slow", "running")
    people.ci(1, "assert 1 == 2")
    eventually(lambda: "unit fails, and it waits for other jobs" in project.cli("status").stdout)
    github.set_job(pull, "slow", "passed")
    eventually(lambda: "fixed" in people.read("cyberine/a", "a.txt"))
    night.rests("a")
    people.ci(1, "assert 2 == 3")
    people.reply_with(1, "are used up")
    github.comment(pull, "/cyberine resume", author="visitor")
    github.is_down = True
    eventually(lambda: "503" in project.cli("status").stdout)
    assert "a cannot be followed" in project.cli("doctor", "--quick", code=1).stdout
    github.is_down = False
    eventually(lambda: "forge_error" not in project.state("a"))
    assert night.turns() == 2
    people.comment(1, "/cyberine resume")
    eventually(lambda: people.read("cyberine/a", "a.txt").count("fixed") == 2)
    night.rests("a")

    project.signal("stall")
    found = github.comment(
        pull, "```suggestion\nx\n```", github.bot, path="a.txt", line=2, first_line=1
    )
    github.comment(pull, "Yes, please fix this", reply_to=found)
    project.await_file("stalled")
    prompt = project.prompt("a fix")
    assert all(words in prompt for words in ("a.txt:1-2", "```suggestion", "Yes, please fix"))
    people.comment(1, "/cyberine stop")
    night.rests("a", "held", "stopped")
    (project.desk / "stall").unlink()
    people.comment(1, "/cyberine resume")
    assert people.reply_with(1, "I have added a note.")[0] == "a.txt"


def test_a_draft_for_a_red_target_becomes_ready_once_that_is_fixed(project, gitlab):
    project.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    project.commit({"test_it.py": "def test_ok(): pass\ndef test_it(): assert 0\n"})
    check = {"check": "pytest -q -p no:cacheprovider", "known_failures": "hold"}
    night = TeamNight(project, OnLoopback, gitlab, **check)
    project.run(id="a", code=None)
    assert night.people.pull(1).is_draft

    night.people.push("main", {"test_it.py": "def test_ok(): pass\ndef test_it(): pass\n"})

    eventually(lambda: not night.people.pull(1).is_draft)
    assert "Look at this first" not in night.people.pull(1).body
    assert night.turns() == 1


def test_a_run_aimed_at_anothers_branch_follows_that_to_the_target(project, github):
    night = TeamNight(project, OnLoopback, github)
    people, night.ids = night.people, {"a": "a", "b": "b"}
    project.run(id="a")
    project.run("--target=cyberine/a", id="b")
    night.stands_on("b", "cyberine/a")

    people.squash(1)
    people.comment(2, "Please add a note")

    people.reply_with(2, "I have added a note.")
    night.stands_on("b", "main")
    people.squash(2)
    night.rests("b", "landed")
    assert people.read("main", "b.txt") == "a.txt\nnote\n"


def test_a_forks_chain_is_kept_ready_and_says_why(project, github):
    night = TeamNight(project, OnLoopback, github)
    project.git("remote", "add", "mine", github.remote_url(github.fork))
    project.git("config", "remote.pushDefault", "mine")
    night.give("a b", "--order=list")
    night.wait(code=3)
    assert len(github.pulls) == 1
    assert "cannot be stacked" in night.show("b")["notices"][-1]

    github.merge(github.pulls[1], "squash")

    night.rests("b")
    assert github.git("diff", "--name-only", f"main...{github.head(github.pulls[2])}") == "b.txt"
    assert night.turns() == 2


def test_the_chain_above_an_item_that_alone_is_proposed_waits_for_the_pull(project, github):
    night = Night(project)
    github.become_origin(project)
    project.configure_user(forge={"poll": 1})
    night.put(verdict_a="VERDICT: risk")
    night.give("a b", "--order=list")
    night.wait(code=3)

    project.cli("land", night.ids["a"], "--pr")
    github.merge(github.pulls[1], "squash")
    eventually(lambda: project.state(night.ids["a"])["landed"])
    project.cli("resume", "todo", code=3)
    project.git("pull", "-q")
    project.cli("resume", "todo")

    assert (night.saw("b"), night.called()) == (["a"], ["a", "b"])
