"""One suite for both back ends of the store."""

import asyncio
import os
import shutil
import subprocess
import sys
import time

import psutil
import pytest

from cyberined.git.commits import tree_of
from cyberined.git.notes import write_note
from cyberined.git.refs import RefBusyError
from cyberined.git.repository import Repository
from cyberined.git.store import NoSuchObjectError, Store, with_files
from cyberined.git.store_pygit2 import Pygit2Store

REF = "refs/cyberine/runs/x"
WRITER = """
import asyncio, sys
from pathlib import Path
from cyberined.git.notes import write_note
from cyberined.git.repository import Repository
from cyberined.git.store import Store
async def main():
    repo = await Repository.discover(Path.cwd())
    store = Store(repo.git, repo.git_dir) if sys.argv[1] == "cli" else repo.store
    for number in range(12):
        about = await store.write_blob(f"{sys.argv[2]} {number}".encode())
        await write_note(store, "refs/notes/n", about, "note")
asyncio.run(main())
"""


@pytest.fixture(params=["pygit2", "cli"])
def kind(request):
    return request.param


@pytest.fixture
def repo(project, monkeypatch):
    for name in os.environ.keys() - project.env.keys() - {"PYTEST_CURRENT_TEST"}:
        monkeypatch.delenv(name)
    for name, value in project.env.items():
        monkeypatch.setenv(name, value)
    return asyncio.run(Repository.discover(project.path))


@pytest.fixture
def store(repo, kind):
    return (Store if kind == "cli" else Pygit2Store)(repo.git, repo.git_dir)


@pytest.fixture
def gits(project, repo, monkeypatch):
    """Return a function that lists the gits that cyberine has started since its last call."""
    project.needs_recent_git()
    real, log = shutil.which("git", path=project.env["PATH"]), project.desk / "gits"
    project.write(
        {"git": f'#!/bin/sh\necho "$*" >>"{log}"\nexec "{real}" "$@"\n'}, project.root / "shim"
    )
    monkeypatch.setenv("PATH", f"{project.root / 'shim'}:{os.environ['PATH']}")

    def started():
        lines = log.read_text().splitlines() if log.exists() else []
        log.unlink(missing_ok=True)
        return lines

    return started


def test_what_is_written_is_read_back_by_the_store_and_by_git(project, store):
    async def story():
        blob = await store.write_blob(b"\0\xff\n")
        tree = await with_files(store, None, {"a b/c": blob})
        commit = await store.write_commit(tree, [project.tip()], "Grüße\n")
        read = await store.read_commit(commit)
        assert (read.tree, read.parents, read.message) == (tree, (project.tip(),), "Grüße\n")
        assert await store.read_blob(project.tip(f"{commit}:a b/c")) == b"\0\xff\n"
        assert list(await store.read_tree(tree)) == ["a b"]
        other = await store.write_blob(b"other")
        tree = await with_files(store, tree, {"a b/d/e": other, "a b.txt": other, "f": other})
        tree = await with_files(store, tree, {"f": blob})
        assert project.git("ls-tree", "-r", "--format=%(path) %(objectname)", tree).split("\n") == [
            f"a b.txt {other}",
            f"a b/c {blob}",
            f"a b/d/e {other}",
            f"f {blob}",
        ]
        for wrong in (store.read_commit(blob), store.read_tree(blob), store.read_blob("1" * 40)):
            with pytest.raises(NoSuchObjectError):
                await wrong

    asyncio.run(story())


def test_a_ref_moves_only_from_where_it_was_seen(project, store):
    one, two = project.request("one"), project.request("two")

    async def story():
        assert await store.resolve(REF) is None
        assert await store.swap(REF, None, one)
        project.git("pack-refs", "--all")
        assert not await store.swap(REF, None, two)
        assert not await store.swap(REF, two, two)
        project.write({f".git/{REF}.lock": ""})
        with pytest.raises(RefBusyError):
            await store.swap(REF, one, two)
        assert await store.resolve(REF) == one

    asyncio.run(story())


def test_parallel_writers_lose_no_note(project, kind):
    writers = [
        subprocess.Popen(
            [sys.executable, "-c", WRITER, kind, name], cwd=project.path, env=project.env
        )
        for name in "abc"
    ]

    assert [writer.wait() for writer in writers] == [0, 0, 0]
    assert len(project.git("notes", "--ref=n", "list").splitlines()) == 36


def test_a_store_that_stays_open_lets_go_of_the_packs_that_git_gc_deletes(project, repo):
    for number in range(3):
        project.commit({"file.txt": f"{number}\n"})
        project.git("gc", "--quiet")
        tip = asyncio.run(repo.branch_tip("main"))
        assert asyncio.run(repo.store.read_commit(tip)).parents
    held = {one.path for one in psutil.Process().memory_maps() if str(repo.git_dir) in one.path}
    assert held
    assert [path for path in held if not os.access(path, os.F_OK)] == []


def test_a_note_is_replaced_wherever_git_has_fanned_it_out(project, repo):
    async def write(numbers, text):
        for number in numbers:
            await write_note(
                repo.store, "refs/notes/n", await repo.store.write_blob(b"%d" % number), text
            )

    asyncio.run(write(range(150), "old\n"))
    project.git("notes", "--ref=n", "add", "-m", "by git", "HEAD")
    asyncio.run(write(range(150), "new\n"))

    blobs = [line.split()[0] for line in project.git("notes", "--ref=n", "list").splitlines()]
    assert (len(blobs), len(set(blobs))) == (151, 2)


def test_deleting_refs_while_git_packs_them_loses_none_of_the_users(project, repo):
    tip = project.tip()
    loop = "for i in $(seq 40); do git branch user$i; git pack-refs --all; done"
    user = project.spawn("sh", "-c", loop)

    async def churn():
        while user.poll() is None:
            project.execute("git", "update-ref", REF, tip)
            project.execute("git", "pack-refs", "--all")
            await repo.delete_refs(await repo.refs(REF))

    asyncio.run(churn())

    assert len(project.refs("refs/heads")) == 41


@pytest.mark.parametrize("form", ["--object-format=sha256", "--ref-format=reftable"])
def test_polling_an_unchanged_ref_starts_no_git_and_misses_no_change(project, gits, form):
    shutil.rmtree(project.path / ".git")
    project.git("init", "--quiet", "--initial-branch=main", form)
    one, two = project.commit({"a": "1"}), project.commit({"a": "2"})
    store = Store((repo := Repository(project.path / ".git", project.path)).git, repo.git_dir)

    async def poll(expected):
        assert await store.resolve(REF) == expected
        gits()
        assert {await store.resolve(REF) for _ in range(20)} == {expected}
        assert gits() == []

    async def story():
        await poll(None)
        for commit in (one, two, one):
            project.git("update-ref", REF, commit)
            await poll(commit)
        for commit in (two, one):
            project.git("update-ref", REF, commit)
            project.git("pack-refs", "--all")
            await poll(commit)
        project.git("symbolic-ref", "refs/heads/alias", REF)
        assert await store.resolve("refs/heads/alias") == one
        project.git("update-ref", REF, two)
        assert await store.resolve("refs/heads/alias") == two
        project.git("update-ref", "-d", REF)
        await poll(None)

    asyncio.run(story())


def test_a_change_of_packed_refs_that_their_status_hides_is_seen(project, repo):
    one, two = project.request("one"), project.request("two")
    refs = [REF, *(f"refs/tags/{number}" for number in range(200))]
    project.git("update-ref", "--stdin", stdin="".join(f"create {ref} {one}\n" for ref in refs))
    project.git("pack-refs", "--all")
    store, packed = Store(repo.git, repo.git_dir), repo.git_dir / "packed-refs"
    recent = (time.time_ns() + 60 * 10**9,) * 2  # ahead, so that a slow machine does not age it
    os.utime(packed, ns=recent)
    assert asyncio.run(store.resolve(REF)) == one

    packed.write_text(packed.read_text().replace(one, two))
    os.utime(packed, ns=recent)

    assert asyncio.run(store.resolve(REF)) == two


def test_jobs_share_one_listing_of_the_config(project, repo, gits):
    async def story():
        await asyncio.gather(*(repo.config() for _ in range(4)))
        assert len(gits()) == 1

    asyncio.run(story())


@pytest.mark.parametrize("packed", [False, True])
def test_a_replaced_commit_is_read_as_git_reads_it(project, repo, packed):
    old, new = project.tip(), project.commit({"a": "1"})
    project.git("replace", new, old)
    if packed:
        project.git("pack-refs", "--all")
        shutil.rmtree(repo.git_dir / "refs/replace", ignore_errors=True)

    assert asyncio.run(tree_of(repo.git, new)) == project.tip(f"{old}^{{tree}}")
