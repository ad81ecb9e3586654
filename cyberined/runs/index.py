"""All runs and requests at a glance, in a few calls of git however many there are."""

from dataclasses import dataclass

from cyberined.git.changes import read_files
from cyberined.git.repository import Repository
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
    return await read_runs(repo, await repo.refs(*latest, RUNS))


async def read_runs(repo: Repository, tips: dict[str, Oid]) -> list[Run | Unreadable]:
    if not tips:
        return []
    runs, unreadable = [], []
    for ref, data in zip(
        tips, await read_files(repo.git, [(tip, "run.json") for tip in tips.values()]), strict=True
    ):
        try:
            runs.append(parse_run(ref.removeprefix(RUNS), data or b""))
        except UnreadableRunError as error:
            unreadable.append(Unreadable(ref.removeprefix(RUNS), error.in_full()))
    return [*unreadable, *sorted(runs, key=lambda run: run.created, reverse=True)]


async def requests_without_a_claim(repo: Repository) -> list[tuple[str, Oid]]:
    """Those with no claim of the same name. One may still have a run, under another id."""
    return await repo.unmatched_refs(REQUESTS, CLAIMS)
