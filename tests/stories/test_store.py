"""One suite for both back ends of the store."""

import asyncio
import os
import subprocess
import sys

import pytest

from cyberined.git.notes import write_note
from cyberined.git.refs import RefBusyError
from cyberined.git.repository import Repository
from cyberined.git.store import CliStore, NoSuchObjectError, with_file
from cyberined.git.store_pygit2 import Pygit2Store

REF = "refs/cyberine/runs/x"
WRITER = """
import asyncio, sys
from pathlib import Path
from cyberined.git.notes import write_note
from cyberined.git.repository import Repository
from cyberined.git.store import CliStore
async def main():
    repo = await Repository.discover(Path.cwd())
    store = CliStore(repo.git, repo.git_dir) if sys.argv[1] == "cli" else repo.store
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
    monkeypatch.setattr(os, "environ", project.env)
    return asyncio.run(Repository.discover(project.path))


@pytest.fixture
def store(repo, kind):
    return CliStore(repo.git, repo.git_dir) if kind == "cli" else Pygit2Store(repo.git_dir)


def test_what_is_written_is_read_back_by_the_store_and_by_git(project, store):
    async def story():
        blob = await store.write_blob(b"\0\xff\n")
        tree = await with_file(store, None, ["a b", "c"], blob)
        commit = await store.write_commit(tree, [project.tip()], "Grüße\n")
        read = await store.read_commit(commit)
        assert (read.tree, read.parents, read.message) == (tree, (project.tip(),), "Grüße\n")
        assert await store.read_blob(project.tip(f"{commit}:a b/c")) == b"\0\xff\n"
        assert list(await store.read_tree(tree)) == ["a b"]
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
