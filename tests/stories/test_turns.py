"""Reading a run turn by turn: its diffs, its conversation, and what landed."""

import asyncio
import os
import re

import pytest

from cyberined import Client
from cyberined.errors import UsageError
from cyberined.model.base import evolve
from cyberined.model.result import Proposal
from cyberined.model.states import Landed
from cyberined.runs.landed import landed_sides
from cyberined.runs.lookup import find_run
from tests.project import chunk, eventually
from tests.stories.test_archive import call


@pytest.fixture
def ask(project, monkeypatch):
    """Call a method of the project's `Client`."""
    monkeypatch.setattr(os, "environ", dict(project.env))

    async def of_client(method, *args, **options):
        return await getattr(await Client.open(project.path), method)(*args, **options)

    return lambda *args, **options: asyncio.run(of_client(*args, **options))


def edits(text):
    """List a diff's added and removed lines, with conflict markers cut to their first sign."""
    lines = re.findall(r"(?m)^[+-](?![+-]).*", text)
    return [re.sub(r"([<=>]){7}.*", r"\1", line) for line in lines]


def test_each_turn_shows_its_own_change_and_the_landing_shows_what_landed(project, ask):
    project.commit(
        {"f": "base\n", ".gitignore": "*.local\n", ".gitattributes": "api.* linguist-generated\n"}
    )
    project.engine(
        "ann",
        """case $CYBERINE_TURN in
        1) echo one >f; echo api >api.txt; echo lock >uv.lock; echo hidden >a.local ;;
        2) echo started; touch "$DESK/started"; await go; echo two >g
           echo '* linguist-generated' >>.gitattributes ;;
        esac""",
        mediate="echo both >f",
    )
    project.cli("run", "Do it", "--id=r", "--fleet=ann", "--no-land", code=None)
    first = ask("diff", "r")
    assert edits(first.text) == ["+hidden", "+api", "-base", "+one", "+lock"]
    assert ask("read_file", first.new, "a.local") == b"hidden\n"
    assert ask("diff", "r") == first

    project.cli("tell", "r", "Add g", "--bg")
    project.await_file("started")
    assert [(one.step, one.job) for one in ask("conversation", "r")][-2:] == [
        ("", None),
        ("ann.2", None),
    ]
    project.cli("tell", "r", "With two", "--bg")
    eventually(lambda: len(project.calls("ann implement")) == 3)
    project.signal("go")
    project.rested()
    second = ["+* linguist-generated", "+two"]
    for how in (["--turn=2"], ["ann", "--turn=2"], ["ann.3"]):
        assert edits(project.cli("diff", "r", *how).stdout) == second
    assert "2: your message" in project.cli("diff", "r", "--turn=3", code=2).stderr
    assert ask("diff", "r").generated == ("api.txt", "uv.lock")
    said = [
        (one.step, one.title, one.instruction and one.instruction.text)
        for one in ask("conversation", "r")
        if one.kind == "user" or one.step.startswith("ann")
    ]
    assert said == [
        ("ann", "ann, turn 1: first attempt", None),
        ("", "your message", "Add g"),
        ("ann.2", "ann, turn 2: your message", None),
        ("", "your message", "With two"),
        ("ann.3", "ann, turn 2: your message, continued", None),
    ]
    logs = project.cli("logs", "r").stdout
    assert re.findall(r"(?m)^(\S+) \| (Add g|With two|started)$", logs) == [
        ("(you)", "Add g"),
        ("ann.2", "started"),
        ("(you)", "With two"),
        ("ann.3", "started"),
    ]

    tip = project.commit({"f": "theirs\n", "unrelated": "new on main\n"})
    project.cli("land", "r")
    assert [(one.number, one.job, one.reason) for one in ask("turns", "r")] == [
        (1, "ann", "first attempt"),
        (2, "ann.3", "your message"),
        (3, "mediate", "resolving a conflict"),
    ]
    resolution = ["-<", "-theirs", "-=", "-one", "->", "+both"]
    assert edits(ask("diff", "r", turn=3).text) == resolution
    assert edits(ask("diff", "r", since=first.new).text) == [second[0], *resolution, second[1]]
    landed = ask("diff", "r")
    assert (landed.old, landed.new) == (tip, project.tip())
    assert ask("diff", "r", since=landed.new).text == ""
    assert "@@ -1 +1 @@\n-one\n+both\n" in ask("diff_between", first.new, landed.new)
    for path in ("missing", "", "../f", "f\0"):
        assert ask("read_file", landed.new, path) is None
    for since in ("main", "--all", "1" * 40):
        with pytest.raises(UsageError):
            ask("diff", "r", since=since)


def test_the_users_edits_are_shown_before_a_pick_and_are_a_turn_after_it(project, ask):
    project.engine("ann", "echo ann >f")
    project.engine("bob", "echo bob$CYBERINE_TURN >f")
    project.cli("run", "Do it", "--id=r", "--fleet=ann,bob", "--manual", "--no-land", code=None)
    seen = ask("diff", "r", "ann")
    project.write({"mine": "by hand\n"}, ask("get", "r").worktrees["ann"])
    edited = ask("diff", "r", "ann", since=seen.new)
    assert (edited.is_edited, edits(edited.text)) == (True, ["+by hand"])
    assert ask("read_file", edited.new, "mine") == b"by hand\n"
    assert not ask("diff", "r", "bob").is_edited

    project.cli("tell", "r", "bob", "Again", code=None)
    project.cli("pick", "r", "ann", code=None)
    assert [one.reason for one in ask("turns", "r")] == ["first attempt", "your edits"]
    assert edits(ask("diff", "r", turn=2).text) == ["+by hand"]
    assert edits(ask("diff", "r", "bob", turn=2).text) == ["-bob1", "+bob2"]


def test_an_escalated_swarm_begins_with_its_finished_chunks(project, ask):
    project.engine("a", "case $CYBERINE_CHUNK in x) echo x >x ;; y) exit 1 ;; *) echo y >y ;; esac")
    project.run("--fleet=a", project.plan(chunk("x", "x"), chunk("y", "y")))
    turns = ask("turns", "r")
    assert [one.reason for one in turns] == ["the finished chunks", "first attempt"]
    assert [edits(ask("diff", "r", turn=one.number).text) for one in turns] == [["+x"], ["+y"]]
    assert edits(ask("diff", "r", "x", turn=1).text) == ["+x"]
    assert edits(ask("diff", "r").text) == ["+x", "+y"]


def test_a_pull_requests_landing_has_all_of_its_commits_however_it_was_merged(project):
    project.engine("a", "echo a >a")
    result = project.run("--fleet=a", "--no-land")["result"]
    tip = project.commit({"other": "on main\n"})
    project.git("switch", "-qc", "proposed", result)
    project.commit({"b": "a reviewer's suggestion\n"})

    async def sides(repo, landed):
        journal = await find_run(repo, "r")
        proposal = Proposal(remote="origin", number=1, head_remote="origin")
        await journal.update("proposed", lambda run: run.mark_proposed().propose("url", proposal))
        return await landed_sides(repo, evolve(journal.run, status=Landed(commit=landed)))

    for start, *commands in (
        ("main", "merge --no-ff --no-edit proposed"),
        ("main", "merge --squash proposed", "commit -m Squashed"),
        ("proposed", "rebase main"),
        ("proposed", "merge --no-edit main"),  # and then a fast-forward
    ):
        project.git("switch", "-q", "--detach", start)
        for command in commands:
            project.git(*command.split())
        assert call(project, sides, landed := project.tip("HEAD")) == (tip, landed), commands
