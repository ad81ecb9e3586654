"""Finding runs by their words, in all the user's repositories."""

import heapq
from pathlib import Path

from cyberined.api.inbox import Entry, repositories, repository_at
from cyberined.errors import CyberineError
from cyberined.git.repository import Repository
from cyberined.model.run import Run
from cyberined.model.search import words_of
from cyberined.runs.lookup import search_runs
from cyberined.runs.reports import summarise


async def search(text: str, directory: Path, limit: int | None) -> list[Entry]:
    """List the runs that have all the words, those that were last active first."""
    words, (repos, _) = words_of(text), await repositories(directory)
    here = repository_at(directory, repos)
    found: list[tuple[Repository, Run]] = []
    for repo in repos:
        try:
            found += [(repo, run) for run in await search_runs(repo, words, limit)]
        except CyberineError:
            if repo is here:  # `inbox` reports the others that cannot be read
                raise
    found = heapq.nlargest(limit or len(found), found, lambda pair: pair[1].updated)
    summaries = {
        (repo.root, run.id): run
        for repo in repos
        for run in await summarise(repo, [run for owner, run in found if owner is repo])
    }
    return [
        Entry.of(repo, summaries[repo.root, run.id], is_here=repo is here) for repo, run in found
    ]
