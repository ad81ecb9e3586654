"""Old runs leave plain git's refs, and stay readable and usable."""

import asyncio
import json
import os
import re
from datetime import UTC, datetime, timedelta
from unittest.mock import patch

import pytest

from cyberined.api.maintenance import archive_old_runs
from cyberined.git.repository import Repository
from cyberined.runs import lookup
from cyberined.system.locks import try_lock
from tests.project import Project, eventually

RUNS = "refs/cyberine/runs/"


def call(project, function, *args, **options):
    async def main():
        return await function(await Repository.discover(project.path), *args, **options)

    with patch.dict(os.environ, project.env, clear=True):
        return asyncio.run(main())


def archive_all(project):
    return call(project, archive_old_runs, latest=0, recent=timedelta(0), batch=1)


def refs(project):
    return project.git("for-each-ref", "refs/cyberine", "refs/heads")


def plain_runs(project):
    return {ref.removeprefix(RUNS) for ref in project.refs(RUNS)}


def clone_of(project, programs):
    (project.root / "laptop").mkdir()
    clone = Project(project.root / "laptop", programs)
    clone.git("clone", "-q", "--no-local", str(project.path), ".")
    return clone


@pytest.fixture
def project(project):
    project.engine("a", 'echo a > "$CYBERINE_RUN.txt"')
    project.engine("b", 'echo lost > "$CYBERINE_RUN.txt"; touch bad')
    project.configure(fleet=["a"], check="test ! -e bad", repairs=0)
    return project


def test_archived_runs_lose_nothing_read_as_before_and_come_back_for_a_command(project, programs):
    project.git("switch", "-qc", "topic")
    project.commit({"topic.txt": "only here\n"})
    project.run("--no-land", id="on-topic")
    project.git("switch", "-q", "main")
    project.git("branch", "-qD", "topic")
    request = project.run("--fleet=a,b", id="landed")["request"]
    project.run("--no-land", id="ready")
    clone = clone_of(project, programs)
    clone.cli("sync")
    readings = [("status",), ("stats",), ("diff", "landed", "b"), ("diff", "on-t")]
    before, said = refs(project), [project.json(*words) for words in readings]
    shown = project.json("show", "landed")

    assert archive_all(project) == ["on-topic", "landed", "ready"]
    project.git("reflog", "expire", "--expire=now", "--all")
    project.git("gc", "-q", "--prune=now")

    (archive,) = project.refs("refs/cyberine")
    archived = refs(project)
    assert [project.json(*words) for words in readings] == said
    now = project.json("show", "lan")
    assert now | {"notices": []} == shown
    assert "refs/cyberine/results/landed/b" in project.cli("show", "landed").stdout
    assert "is taken" in project.cli("run", "Again", "--id=landed", code=2).stderr
    assert project.note("verdicts", request)["state"] == "completed"
    assert refs(project) == archived

    # A mirror is a whole backup, which needs nothing but git.
    project.git("clone", "-q", "--mirror", "--no-local", ".", mirror := project.root / "mirror")
    restore = re.search("`(.*)`", now["notices"][0])[1]
    for name in ("on-topic", "landed", "ready"):
        assert (
            project.execute("sh", "-c", restore.replace("landed", name), cwd=mirror).returncode == 0
        )
    project.git("fsck", "--strict", cwd=mirror)
    assert set(project.git("for-each-ref", cwd=mirror).splitlines()) >= set(before.splitlines())

    assert clone.json("sync") == {"fetched": []}
    assert set(clone.refs("refs/cyberine")) == {archive, *clone.refs("refs/cyberine/remotes")}
    assert clone.json("diff", "landed", "b") == said[2]
    assert "is taken" in clone.cli("run", "x", "--id=ready", "--remote=origin", code=2).stderr

    project.git("push", "-q", ".", f"{request}:refs/cyberine/requests/landed")
    project.cli("land", "ready")
    project.run("--after=landed", id="next")
    assert project.landings() == ["landed", "ready", "next"]
    assert {one["id"] for one in project.json("status")} == {"on-topic", "landed", "ready", "next"}
    assert (plain_runs(project), project.kept("ready.txt", "ready")) == ({"ready", "next"}, {"a\n"})
    assert clone.json("sync") == {"fetched": ["next", "ready"]}

    # `gc` removes archived runs, and the copy of one that came back. Their requests stay taken.
    removed = {one["name"] for one in project.json("gc", "--older-than=0") if one["kind"] == "run"}
    assert removed == {"landed", "ready", "next"}
    project.git("push", "-q", ".", f"{request}:refs/cyberine/requests/landed")
    assert [one["id"] for one in project.json("status")] == ["on-topic"]
    assert call(project, lookup.run_for, "refs/cyberine/requests/landed", request) == (
        "landed",
        True,
    )
    project.git("gc", "-q", "--prune=now")
    assert "landed.bundle" not in project.git("rev-list", "--objects", "--all")
    project.git("fsck", "--strict")


def test_archiving_needs_no_command_and_leaves_the_latest_and_what_is_in_use(project):
    seed = project.run("--no-land", id="seed") and project.state("seed")
    began, lines = datetime.now(UTC) - timedelta(days=30), []
    for number in range(160):
        name, when = f"old{number}", (began + timedelta(minutes=number)).isoformat()
        run = seed | {"id": name, "steps": 0, "created": when, "updated": when}
        failed = {"state": "failed", "status": {"kind": "failed", "cause": "error"}}
        cancelled = {"state": "cancelled", "status": {"kind": "cancelled"}}
        held = {"state": "ready", "status": {"kind": "held", "cause": "checkout"}}
        run |= failed if number in (5, 6, 150) else cancelled
        run |= {0: held, 1: {"owner": "another"}}.get(number, {})
        commit = "committer c <c@example.com> 1700000000 +0000\ndata 0\n"
        lines += [
            f"commit {RUNS}{name}\n{commit}M 644 inline run.json",
            f"data <<END\n{json.dumps(run)}\nEND",
            f"reset refs/cyberine/claims/{name}\nfrom {seed['request']}",
            f"commit refs/notes/cyberine/plans\n{commit}M 644 inline {number:040}\ndata 0",
        ]
    project.git("fast-import", "--quiet", stdin="\n".join([*lines, ""]))
    project.git("branch", "swarm-lane/old2--a")
    (project.path / ".git/cyberine/archive-looked-at").unlink()

    with try_lock(project.path / ".git/cyberine/locks/runs/old3"):
        project.run("--no-land", id="new")
        eventually(lambda: not project.processes("maintenance"), "the end of archiving")

    assert plain_runs(project) == {
        "seed",
        "new",
        *(f"old{n}" for n in (0, 1, 2, 3, *range(62, 160))),
    }
    assert project.git("rev-list", "--count", "refs/notes/cyberine/plans") == "1"
    assert project.git("reflog", "refs/notes/cyberine/plans") == ""
    assert len(project.git("notes", "--ref=cyberine/plans", "list").splitlines()) == 160
    assert len(list(project.path.glob(".git/objects/pack/*.keep"))) == 1

    async def look_up(repo):
        async def ids(*limit, **which):
            return [run.id for run in await lookup.list_runs(repo, *limit, **which)]

        waiting = ("ready", "awaiting-decision", "failed")
        assert await ids(3) == ["new", "seed", "old159"]
        assert (await ids(101))[-2:] == ["old62", "old61"]
        assert (await ids(since=began + timedelta(minutes=60)))[-2:] == ["old61", "old60"]
        assert await ids(4, states=waiting) == ["new", "seed", "old150", "old6"]
        assert [await lookup.count_runs(repo, one) for one in (None, waiting)] == [162, 6]
        assert await lookup.run_ids(repo, "old4") == ["old4", *(f"old4{n}" for n in range(10))]
        assert await lookup.taken_ids(repo, ["old4", "old99", "old"]) == {"old4", "old99"}

    call(project, look_up)
    project.cli("undo", "old5", code=2)  # which restores it, so that it is stored twice
    assert "old5" in plain_runs(project)
    call(project, look_up)


@pytest.mark.parametrize("how", ["--object-format=sha1", "--object-format=sha256"])
def test_archiving_that_is_cut_short_or_overtaken_loses_nothing(blank, how):
    blank.git("init", "-q", "--initial-branch=main", how)
    blank.engine("a", "echo a > a.txt")
    blank.configure(fleet=["a"], check="")
    blank.run("--no-land")
    delete = Repository.delete_refs

    async def overtaken(repo, going):
        await (await lookup.find_run(repo, "r")).note("just in time")
        await delete(repo, going)

    async def cut_short(repo, going):
        await delete(repo, going)
        if RUNS + "r" in going:
            raise InterruptedError

    with patch.object(Repository, "delete_refs", overtaken), pytest.raises(Exception, match="lock"):
        archive_all(blank)
    before = blank.git(
        "for-each-ref", "--format=%(refname) %(objectname)", RUNS, "refs/cyberine/re*/**"
    )
    assert "just in time" in blank.git("log", RUNS + "r")
    with patch.object(Repository, "delete_refs", cut_short), pytest.raises(InterruptedError):
        archive_all(blank)
    assert archive_all(blank) == []
    assert len(blank.refs("refs/cyberine")) == 1
    blank.git("gc", "-q", "--prune=now")

    async def restore(repo):
        await (await lookup.find_run(repo, "r")).update("nothing", lambda run: run)

    call(blank, restore)
    assert (
        blank.git("for-each-ref", "--format=%(refname) %(objectname)", RUNS, "refs/cyberine/re*/**")
        == before
    )
    assert blank.kept("a.txt") == {"a\n"}
