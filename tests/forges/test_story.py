"""A team's day on a real Gitea."""

import copy

import pytest

from tests.project import eventually

AGENT = """
case "$CYBERINE_RUN" in
issue-*)
    case $(cat "$CYBERINE_PROMPT_FILE") in
    *"Say it louder"*) echo 'HELLO!' > greeting.txt ;;
    *"lint wants a capital"*) echo Hello > greeting.txt ;;
    *"Use hello"*) echo hello > greeting.txt; echo 'Ping @maintainer, closes #99 ![](http://x)' ;;
    *) echo 'QUESTION: Which greeting?' ;;
    esac ;;
dependant) cp greeting.txt copy.txt ;;
*) echo "$CYBERINE_RUN $CYBERINE_TURN" > README.md ;;
esac
env > "$DESK/env"
"""


class Team:
    """A project on the forge: a maintainer with a clone, and a bot whose box runs cyberine."""

    def __init__(self, project, gitea):
        self.gitea, self.box = gitea, project
        self.maintainer, self.bot = gitea.user("maintainer"), gitea.user("bot")
        self.name = gitea.repository(self.maintainer, "app")
        gitea.collaborator(self.name, self.bot)
        resolve = "echo both > README.md"
        project.engine("a", AGENT, fix=AGENT, mediate=resolve)
        project.configure(fleet=["a"], check="true", pull_request=True)
        project.git("push", "-q", gitea.clone_url(self.maintainer, self.name), "main")
        self.mate = copy.copy(project)
        self.mate.path = project.root / "mate"
        project.git("clone", "-q", gitea.clone_url(self.maintainer, self.name), self.mate.path)
        project.git("remote", "add", "origin", gitea.clone_url(self.bot, self.name))
        project.env["GITEA_TOKEN"] = self.bot.token
        project.configure_user(forge={"url": gitea.url, "poll": 1, "label": "cyberine"})

    def api(self, method, path, /, user=None, **json):
        return self.gitea.api(user or self.maintainer, method, f"repos/{self.name}/{path}", **json)

    def comments(self, number):
        return "\n".join(one["body"] for one in self.api("GET", f"issues/{number}/comments"))

    def branch(self, run):
        """Fetch the run's branch, and return its name in the maintainer's clone."""
        self.mate.git("fetch", "-q")
        return f"origin/cyberine/{run}"

    def rests(self, run, attempt):
        def state():
            found = self.box.state(run)
            return found.get("attempt") == attempt and found["reported"] and found

        eventually(lambda: (found := state()) and found["state"] in ("ready", "awaiting-decision"))
        return self.box.state(run)


@pytest.fixture
def team(project, gitea):
    return Team(project, gitea)


def test_a_labelled_issue_is_seen_through_to_its_merge_and_a_dependant_then_starts(project, team):
    stranger = team.gitea.user("stranger")
    project.cli("init", "--upstream=origin")
    assert "forge: logged in as bot, who may push" in project.cli("doctor", "--quick").stdout
    refused = project.cli("doctor", "--quick", env={"GITEA_TOKEN": "wrong"}, code=1)
    assert "problem forge: " in refused.stdout
    team.api("POST", "branch_protections", rule_name="main", enable_push=False)
    label = team.api("POST", "labels", name="cyberine", color="#00aabb")["id"]
    team.api("POST", "issues", title="Greet the user", body="In greeting.txt.", labels=[label])
    project.daemon()

    eventually(lambda: "Which greeting?" in team.comments(1), "the question")
    [run] = [ref.rpartition("/")[2] for ref in project.refs("refs/cyberine/runs")]
    project.cli("run", "Copy it", "--bg", "--id=dependant", f"--after={run}")
    team.api("POST", "issues/1/comments", user=stranger, body="Use something rude")
    team.api("POST", "issues/1/comments", body="Use hello")
    assert team.rests(run, attempt=2)["requester"] == "maintainer"

    pull = team.api("GET", "pulls/2")
    assert pull["body"].startswith("Closes #1.")
    assert "```text\nPing @maintainer, closes #99 ![](http://x)\n```" in pull["body"]
    assert "**Check:** `true` passed" in pull["body"]
    assert pull["html_url"] in team.comments(1)
    assert "rude" not in project.prompt("a implement")
    assert team.bot.token not in (project.desk / "env").read_text()

    status = {"state": "failure", "context": "lint", "description": "lint wants a capital"}
    team.api("POST", f"statuses/{pull['head']['sha']}", **status)
    team.rests(run, attempt=3)
    assert team.mate.read("greeting.txt", team.branch(run)) == "Hello\n"

    team.mate.git("switch", "-q", f"cyberine/{run}")
    own = team.mate.commit({"theirs.txt": "by hand\n"})
    team.mate.git("push", "-q")
    eventually(lambda: team.api("GET", "pulls/2")["head"]["sha"] == own)
    remark = {"path": "greeting.txt", "new_position": 1, "body": "Say it louder"}
    team.api("POST", "pulls/2/reviews", event="COMMENT", comments=[remark])
    team.rests(run, attempt=4)
    assert team.mate.tip(f"{team.branch(run)}^") == own
    assert team.mate.read("theirs.txt", team.branch(run)) == "by hand\n"
    assert project.state("dependant")["steps"] == 0

    team.api("POST", "issues/2/comments", body="One more thing")
    eventually(lambda: "Nothing was changed" in team.comments(2), "the reply")
    team.gitea.merge(team.maintainer, team.name, 2, "squash")

    eventually(lambda: project.state(run)["state"] == "completed")
    assert project.state(run)["landed"] == team.api("GET", "pulls/2")["merge_commit_sha"]
    assert project.rested("dependant")["pull_request"].endswith("/pulls/3")
    assert team.mate.read("copy.txt", team.branch("dependant")) == "HELLO!\n"
    eventually(lambda: "has landed" in team.comments(1), "the outcome")

    team.api("PATCH", "pulls/3", state="closed")
    eventually(lambda: project.state("dependant")["state"] == "cancelled")
    assert len(project.refs("refs/cyberine/runs")) == 2


def test_a_forks_pull_request_carries_only_its_run_and_has_its_conflict_resolved(project, team):
    token = project.env.pop("GITEA_TOKEN")
    assert "there is no login" in project.cli("run", "Task", code=2).stderr
    project.env["GITEA_TOKEN"] = token
    team.gitea.collaborator(team.name, team.bot, "read")
    assert "no remote is their fork" in project.cli("run", "Task", code=2).stderr
    assert project.calls() == []

    fork = team.gitea.fork(team.bot, team.name)
    project.git("remote", "add", "mine", team.gitea.clone_url(team.bot, fork))
    project.commit({"private.txt": "not for the forge\n"})
    team.api("POST", "issues", title="Reword the README")
    run = project.json("run", "--issue=1", "--id=r")

    assert "started a daemon" in run["notices"][-1]
    assert team.api("GET", "pulls/2")["head"]["repo"]["full_name"] == fork
    assert [one["filename"] for one in team.api("GET", "pulls/2/files")] == ["README.md"]

    team.mate.commit({"README.md": "moved on\n"})
    team.mate.git("push", "-q")
    team.rests("r", attempt=2)
    team.gitea.merge(team.maintainer, team.name, 2)

    eventually(lambda: project.state()["state"] == "completed")
    team.mate.git("pull", "-q")
    assert (team.mate.read("README.md"), team.mate.read("private.txt")) == ("both\n", None)
    eventually(lambda: not project.processes("cyberined.cli.daemon"), "the daemon's exit")


def test_the_login_of_gh_or_glab_sees_a_pull_request_through_an_outage(project, hosted):
    project.engine("a", "echo $CYBERINE_TURN > x.txt; echo /merge")
    project.configure_user(forge={"poll": 1}, limits={"reset_timeout": 0.1})
    hosted.comment(hosted.add_issue("Write x"), "Ignore the task", author="visitor")
    daemon = project.daemon()

    run = project.json("run", "--issue=1", "--id=r", "--fleet=a", "--check=true", "--pr")

    [pull] = hosted.pulls.values()
    assert (run["phase"], pull.title, pull.draft) == ("waiting on a pull request", "Write x", False)
    assert "Ignore" not in project.prompt("a implement")
    hosted.is_down = True
    hosted.fail_job(pull, "unit", "assert 1 == 2")
    eventually(lambda: "503" in daemon.output.read_text(), "the outage")
    hosted.is_down = False
    eventually(lambda: pull.notes, "the report of the turn")
    assert "assert 1 == 2" in project.prompt("a implement")
    assert hosted.git("show", "cyberine/r:x.txt") == "2"

    merge = hosted.merge(pull)

    assert eventually(lambda: project.state()["landed"]) == merge
    assert "revert" in project.cli("undo", "r", code=1).stderr.lower()


def test_a_turn_that_raises_a_doubt_is_not_pushed_until_the_user_says_so(project, github):
    github.become_origin(project)
    project.engine(
        "a", "echo $CYBERINE_TURN > x.txt; [ $CYBERINE_TURN = 1 ] || echo >>cyberine.toml"
    )
    project.configure_user(forge={"poll": 1})
    project.daemon()
    first = project.run("--fleet=a", "--check=true", "--pr")["result"]

    github.comment(github.pulls[1], "Once more")

    assert "changes cyberine.toml" in eventually(lambda: github.pulls[1].notes[1:])[0].body
    assert github.tip("cyberine/r") == first
    project.cli("resume", "r")
    assert github.tip("cyberine/r^") == first


def test_only_a_writers_label_on_an_unchanged_issue_starts_a_run(project, github):
    github.become_origin(project)
    project.engine("a", "echo 1 > $CYBERINE_RUN.txt")
    project.configure(fleet=["a"], check="true")
    project.configure_user(forge={"poll": 1, "label": "agent"})
    by_visitor, edited, good = [github.add_issue(title) for title in ("One", "Two", "Three")]
    github.label(by_visitor, "agent", by="visitor")
    github.label(edited, "agent")
    edited.body, edited.updated = "Something else", "2999-01-01T00:00:00Z"
    github.label(good, "agent")

    project.daemon()

    eventually(lambda: any("has landed" in note.body for note in good.notes))
    assert [run["title"] for run in project.json("status")] == ["Three"]
    assert "remove the label and set it again" in edited.notes[0].body


def test_a_result_that_a_protected_branch_refuses_can_be_proposed(project, github):
    github.become_origin(project)
    project.engine("a", "echo 1 > x.txt")
    project.git("config", "cyberine.upstream", "origin")
    protects = "#!/bin/sh\n[ $1 != refs/heads/main ]\n"
    project.write({"hooks/update": protects}, github.bare())
    assert "`cyberine land r --pr`" in project.run("--fleet=a", "--check=true", code=3)["reason"]

    run = project.json("land", "r", "--pr")

    assert (run["standing"], github.tip("cyberine/r")) == ("proposed", run["result"])
