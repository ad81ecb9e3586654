"""What isolation adds to one job: its private repository, the sandbox, its home and its network."""

import asyncio
import os
import time
from collections.abc import Iterator
from functools import partial
from statistics import median
from unittest.mock import patch

from benchmarks.rig import Rig, Row, rig
from cyberined.git.private_repository import AgentHistory, side_work
from cyberined.git.repository import Repository
from cyberined.model.names import RunId
from cyberined.model.settings import UserOnlySettings
from cyberined.system.process import Command, supervise
from cyberined.workspace.pool import Pool
from cyberined.workspace.workspace import WorkspaceManager

_ROUNDS = 9
_AGENT = ["sh", "-c", "echo 1 > new.txt"]


async def _isolated(repo: Repository, number: int) -> float:
    """Time a contest's first competitor, which also makes the snapshot of the objects."""
    commit, run = await repo.branch_tip("main"), RunId(f"r{number}")
    assert commit
    began = time.perf_counter()
    workspaces = WorkspaceManager(Pool(repo), UserOnlySettings(sandbox="required"), 1, run)
    async with workspaces.take("agents", run, "job", 60) as workspace:
        await workspace.prepare(commit, None, _AGENT, contest=run)
        assert await workspace.environment().execute(_AGENT) == 0
        assert workspace.session.network.is_private
        private = workspace.slot.private
        history = await AgentHistory.read(private, commit, workspace.log.secrets)
        assert not [one async for one in side_work(private, commit, history)]
    return time.perf_counter() - began


async def _bare(repo: Repository, _: int) -> float:
    """Time the same reset and the same command, with no isolation."""
    commit = await repo.branch_tip("main")
    assert commit
    began = time.perf_counter()
    async with Pool(repo).borrow() as slot:
        await slot.worktree.reset(commit)
        command = Command(_AGENT, slot.worktree.path, os.environ)
        assert await supervise(command, print, print, timeout=60) == 0
    return time.perf_counter() - began


def _row(bench: Rig, work: str, limit: float) -> Row:
    async def measure() -> list[float]:
        repo = await Repository.discover(bench.path)
        ways = (partial(_isolated, repo), partial(_bare, repo))
        rounds = [[await way(number) for way in ways] for number in range(_ROUNDS + 1)]
        return [median(column) for column in zip(*rounds[1:], strict=True)]

    with patch.dict(os.environ, bench.env, clear=True):
        isolated, bare = asyncio.run(measure())
    added = isolated - bare
    measured = f"{added:.3f} s: {isolated:.3f} s against {bare:.3f} s"
    return Row(
        f"what isolation adds to a job, {work}", measured, f"at most {limit} s", added <= limit
    )


def isolation() -> Iterator[Row]:
    with rig() as bench:
        yield _row(bench, "in a small repository", 0.15)
    with rig() as bench:
        bench.write_files(50_000)
        bench.sh("git add . && git commit -qm Files")
        who, tip = "committer c <c@example.com> 1700000000 +0000", bench.sh("git rev-parse HEAD")
        refs = (f"refs/{'tags' if number % 2 else 'heads'}/ref{number}" for number in range(10_000))
        commits = (f"commit {ref}\n{who}\ndata {len(ref)}\n{ref}\nfrom {tip}\n" for ref in refs)
        bench.run("git", "fast-import", "--quiet", stdin="\n".join(commits))
        bench.sh("git gc -q")
        yield _row(bench, "with 50,000 files and 10,000 branches and tags", 0.5)
