"""All runs and requests at a glance, in a few calls of git however many there are."""

import re
from dataclasses import dataclass

from cyberined.git.changes import read_files
from cyberined.git.command import GitError
from cyberined.git.ref_listing import Listing, list_refs, unmatched_refs
from cyberined.git.repository import Repository
from cyberined.git.store import broken_ref
from cyberined.model.ids import Oid
from cyberined.model.names import CLAIMS, REQUESTS, RUNS
from cyberined.model.run import Run, UnreadableRunError, parse_run


@dataclass(frozen=True)
class Unreadable:
    id: str
    reason: str


async def list_runs(repo: Repository, most: int | None = None) -> list[Run | Unreadable]:
    """Newest first; `most` counts from the last active. One that cannot be read hides no other."""
    latest = ("--sort=-committerdate", f"--count={most}") if most else ()
    try:
        tips, broken = await list_refs(repo.git, *latest, RUNS)
    except GitError:
        if not most:
            raise
        # Git cannot sort by date if one of the commits is damaged.
        everything = await list_runs(repo)
        dates = sorted((run.updated for run in everything if isinstance(run, Run)), reverse=True)
        return [
            run for run in everything if not isinstance(run, Run) or run.updated in dates[:most]
        ]
    return [*map(of_broken_ref, broken), *await read_runs(repo, tips)]


async def read_runs(repo: Repository, tips: dict[str, Oid]) -> list[Run | Unreadable]:
    runs, unreadable = [], []
    for ref, data in zip(tips, await _documents(repo, list(tips.values())), strict=True):
        try:
            runs.append(parse_run(ref.removeprefix(RUNS), data or b""))
        except UnreadableRunError as error:
            unreadable.append(Unreadable(ref.removeprefix(RUNS), error.in_full()))
    return [*unreadable, *sorted(runs, key=lambda run: run.created, reverse=True)]


async def _documents(repo: Repository, tips: list[Oid]) -> list[bytes | None]:
    """Git gives up at a damaged object, so that one is then found by halves."""
    try:
        return await read_files(repo.git, [(tip, "run.json") for tip in tips]) if tips else []
    except GitError as error:
        if not re.search(r"\b[0-9a-f]{38}", error.said):  # it names no object
            raise
    if len(tips) == 1:
        return [None]
    half = len(tips) // 2
    return await _documents(repo, tips[:half]) + await _documents(repo, tips[half:])


def of_broken_ref(ref: str) -> Unreadable:
    """For the ref of a run, a request or a claim."""
    return Unreadable(ref.split("/", 3)[3], broken_ref(ref).in_full())


async def requests_without_a_claim(repo: Repository) -> Listing:
    """Those with no claim of the same name. One may still have a run, under another id."""
    return await unmatched_refs(repo.git, REQUESTS, CLAIMS)
