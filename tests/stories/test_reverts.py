"""Landings that are reverted with git or on a forge, and the figures of `stats`."""

import asyncio
import copy
from datetime import UTC, datetime, timedelta

import pytest

from cyberined.git.repository import Repository
from cyberined.model.base import evolve
from cyberined.model.result import Delivery, Proposal
from cyberined.model.reverts import names_in, names_of
from cyberined.model.states import Landed
from cyberined.runs import people
from tests.api.server import ChatServer, call, calls, says
from tests.pure import runs

PROPOSAL = Proposal(remote="origin", number=5, head_remote="origin")


@pytest.fixture
def project(project):
    project.engine("a", "echo $CYBERINE_RUN > $CYBERINE_RUN.txt")
    project.configure(fleet=["a"], check="true")
    return project


def standings(project):
    return {run["id"]: run["standing"] for run in project.json("status")}


def revert(project, commit, message=None):
    project.git("revert", "--no-edit", "-m1", commit)
    if message:
        project.git("commit", "--amend", "-qm", message)
    return project.tip("HEAD")


@pytest.mark.parametrize(
    ("message", "is_named"),
    [
        (f"Revert it\n\nThis reverts commit {runs.LANDING}, reversing\nchanges made to x.", True),
        ("Revert \"Merge branch 'x' into 'main'\"\n\nThis reverts merge request !5", True),
        ("Merge pull request #6 from team/revert-5-cyberine/r", True),
        (f"Merge branch 'revert-{runs.LANDING[:8]}' into 'main'", True),
        ('Revert "Add a cache" (#6)', True),
        ('Revert "Revert "feat: cache (#4)" (#6)" (#7)', True),
        ('Reapply "Add a cache"', True),
        (f'Revert "Add a cache"\n\nThis reverts commit {"e" * 40}.', False),
        (f"This reverts commit {'e' * 40}, reversing\nchanges made to {runs.LANDING}.", False),
        ("Undo more\n\nReverts team/app#55", False),
        (f"Add a cache, after #5 and {runs.LANDING}", False),
    ],
)
def test_the_messages_of_git_and_the_forges_name_a_landing(message, is_named):
    run = runs.run(runs.result(), Landed(commit=runs.LANDING), delivery=Delivery(proposal=PROPOSAL))
    names = names_of(evolve(run, title="Add a cache"), "feat: cache (#4)\n\nWhy.")

    assert bool(names & names_in(message)) == is_named


def test_a_revert_reads_as_undone_until_it_is_reverted_and_a_mere_claim_does_not(project):
    landed = {name: project.run(id=name, task=f"Add {name}")["landed"] for name in "abc"}
    project.commit({"other.txt": "1\n"}, f'Revert "Add c"\n\nThis reverts commit {landed["c"]}.')
    old = {"GIT_COMMITTER_DATE": "2001-01-01T00:00:00"}
    project.git("commit", "-q", "--allow-empty", "-m", "Imported", env=old)
    project.git("checkout", "-qb", "side")
    of_a = revert(project, landed["a"])
    project.git("checkout", "-q", "main")
    project.git("merge", "-q", "--no-ff", "--no-edit", "side")
    of_b = revert(project, landed["b"], 'Revert "Add b" (#9)')
    refs = project.git("for-each-ref"), project.git("count-objects")

    assert standings(project) == {"a": "undone", "b": "undone", "c": "landed"}
    assert project.json("show", "a")["undone"] == of_a
    ended = {run["id"]: run["undone"] for run in project.json("inbox")["ended"]}
    assert ended == {"a": of_a, "b": of_b, "c": None}
    assert project.json("stats")[0]["undone"] == 2
    assert "undone already" in project.cli("undo", "a", code=2).stderr
    assert (project.git("for-each-ref"), project.git("count-objects")) == refs

    revert(project, of_b, f"Bring it back\n\nThis reverts commit {of_b}.")
    revert(project, project.json("undo", "c")["undone"])

    assert standings(project) == {"a": "undone", "b": "landed", "c": "landed"}
    assert "was brought back" in project.json("show", "c")["reason"]
    project.cli("undo", "c")
    assert (project.read("c.txt"), standings(project)["c"]) == (None, "undone")


def test_stats_see_a_revert_on_the_remote_and_say_if_that_is_out_of_reach(project):
    origin, mate = project.root / "origin.git", copy.copy(project)
    mate.path = project.root / "mate"
    project.git("clone", "-q", "--bare", ".", origin)
    project.git("remote", "add", "origin", origin)
    project.git("config", "cyberine.upstream", "origin")
    landed = project.run()["landed"]
    project.git("clone", "-q", origin, mate.path)
    revert(mate, landed)
    mate.git("push", "-q")

    assert "1 landed, 1 reverted" in project.cli("stats", "--since=1w").stdout
    assert standings(project) == {"r": "undone"}
    origin.rename(project.root / "gone")
    assert "since the last fetch" in project.cli("stats").stderr


def test_stats_count_each_thing_at_its_time_and_each_person_once(project):
    def agent(request):
        if request.results:
            return says("Done.", usage={"cost": 1.0})
        return calls(call("run", command="date +%N > $CYBERINE_RUN.txt"), usage={"cost": 0.5})

    def author(name, email):
        return {"GIT_AUTHOR_NAME": name, "GIT_AUTHOR_EMAIL": email}

    def figures(*flags):
        keys = ("runs", "needed_a_person", "landed", "reverted", "cost_usd")
        rows = project.json("stats", "--by=requester", *flags)["requesters"]
        return {row["requester"]: [row[key] for key in keys] for row in rows}

    ann, bo = "Ann Lee <ann@example.com>", "Bo <bo@example.com>"
    project.commit({".mailmap": f"{ann} <ann@laptop>\n"})
    an_hour_ago = {"GIT_COMMITTER_DATE": (datetime.now(UTC) - timedelta(hours=1)).isoformat()}
    first = project.run(id="old", env=author("ann", "ann@laptop") | an_hour_ago)["landed"]
    with ChatServer(otherwise=agent) as server:
        project.configure_user(providers={"local": {"base_url": server.url}})
        project.configure(fleet=["api:local/m"], check="true", review=False)
        project.run("--no-land", id="waits", env=author("A. Lee", "ANN@example.com"))
        since = datetime.now(UTC)
        project.cli("tell", "waits", "Once more")
    project.run("--fleet=a", id="new", env=author("Bo", "bo@example.com"))
    project.cli("land", "waits")
    revert(project, first)

    assert figures() == {ann: [2, 1, 2, 1, 2.5], bo: [1, 0, 1, 0, None]}
    assert figures(f"--since={since}") == {ann: [0, 0, 1, 1, 1.0], bo: [1, 0, 1, 0, None]}
    table = project.cli("stats", "--by", "requester", "--since=24h").stdout.splitlines()
    assert table[-1].split()[:6] == ["all", "3", "1", "3", "1", "$2.50+"]
    mine = project.json("status", "--mine", env=author("Ann", "Ann@Laptop"))
    assert [run["id"] for run in mine] == ["waits", "old"]
    assert "3d" in project.cli("stats", "--since=soon", code=2).stderr


def test_a_login_is_known_from_the_mailmap_or_from_a_pull_request(project):
    project.write({".mailmap": "Ann Lee <ann@example.com> <annl>\n"})
    repo = Repository(project.path / ".git", project.path)
    delivery = Delivery(proposal=evolve(PROPOSAL, requester_login="Bo-B"))
    known = [evolve(runs.run(runs.result(), delivery=delivery), requester="Bo <bo@example.com>")]

    names = asyncio.run(people.names_of(repo, known, "bo-b", "BO@example.com", "AnnL", "<odd"))

    assert list(names.values()) == [
        *["Bo <bo@example.com>"] * 4,
        "Ann Lee <ann@example.com>",
        "odd",
    ]
    assert asyncio.run(people.is_one_person(repo, "A <Ann@example.com>", "annl"))
    assert not asyncio.run(people.is_one_person(repo, "Bo <bo@example.com>", "bo"))
