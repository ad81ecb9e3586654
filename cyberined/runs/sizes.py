"""The size of each run's change, as git counts it: of what has landed, or of what would land."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

from cachetools import LRUCache

from cyberined.git.command import Git, GitError, newline_terminated
from cyberined.git.diff import Size, size
from cyberined.git.leftovers import as_it_would_land
from cyberined.git.repository import Repository
from cyberined.model.names import Oid, RunId
from cyberined.model.run import Run
from cyberined.runs.landed import landed_sides

_remembered: LRUCache[tuple[Oid, Oid], Size] = LRUCache(10_000)
"""By a run's base, and its landing or else its work. Live views ask for the same ones often."""


async def sizes_of(repo: Repository, runs: Sequence[Run]) -> dict[RunId, Size | None]:
    """Measure the runs, most of them with one git command. None if unknown, or with no change."""
    sizes: dict[RunId, Size | None] = {}
    keys: dict[RunId, tuple[Oid, Oid]] = {}
    sides: dict[RunId, tuple[Oid, Oid]] = {}
    for run in runs:
        sizes[run.id] = None if run.landed else _recorded(run)
        if run.result and not run.landed and any(doubt.files for doubt in run.doubts):
            sizes[run.id] = await _with_ignored_files(repo.git, run)
        elif run.admitted and (commit := run.landed or run.latest_work):
            key = keys[run.id] = run.config.base, commit
            if key in _remembered:
                sizes[run.id] = _remembered[key]
            elif found := await landed_sides(repo, run) if run.landed else key:
                sides[run.id] = found
    measured = await _measured(repo.git, sides)
    _remembered.update({keys[run_id]: one for run_id, one in measured.items()})
    sizes.update(measured)
    return {run_id: one if one and one.files else None for run_id, one in sizes.items()}


def _recorded(run: Run) -> Size | None:
    """Return the size of the leading candidate, unless the run's work has gone further."""
    work = run.leader
    if work and work.files and run.latest_work in (None, work.commit):
        return Size(work.files, work.added, work.removed)
    return None


async def _with_ignored_files(git: Git, run: Run) -> Size | None:
    with suppress(GitError):  # a clone may not have the work
        whole = await as_it_would_land(git, run.decided.commit, run.doubts)
        return await size(git, run.config.base, whole)
    return None


async def _measured(git: Git, sides: Mapping[RunId, tuple[Oid, Oid]]) -> dict[RunId, Size]:
    """Compare each pair of commits. Git skips a pair whose newer commit is missing."""
    if not sides:
        return {}
    pairs = newline_terminated(f"{new} {old}" for old, new in sides.values())
    options = ("--stdin", "--always", "--parents", "-r", "-M", "--numstat")
    try:
        output = await git.text("diff-tree", *options, stdin=pairs)
    except GitError:
        return {}
    _, *parts = re.split(r"(?m)^([0-9a-f]+) ([0-9a-f]+)$", output)
    found = {
        (old, new): Size.of_numstat(listing)
        for new, old, listing in zip(parts[::3], parts[1::3], parts[2::3], strict=True)
    }
    return {run_id: found[pair] for run_id, pair in sides.items() if pair in found}
