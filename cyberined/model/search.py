"""What a run is found by, and whether a search finds it."""

import re
from collections.abc import Sequence
from typing import NamedTuple, Self

from cyberined.errors import CyberineError, UsageError
from cyberined.model.request import parse_request
from cyberined.model.run import Run

_START_OF_AN_ID = re.compile(r"[0-9a-f]{4,}")  # git takes no shorter one either


class Searchable(NamedTuple):
    text: str
    """In folded case."""
    commits: Sequence[str]
    """The commit of its result, and those that have landed it and undone it."""

    @classmethod
    def of(cls, run: Run, request: str = "") -> Self:
        """`request` is the message of the run's request, which alone has the whole task."""
        try:
            task = parse_request(request, admitted=True).task
        except CyberineError:
            task = request
        texts = (run.id, run.title, task, *run.notes, *(one.text for one in run.instructions))
        commits = (run.result and run.result.commit, run.landed, run.undone)
        return cls("\n".join(texts).casefold(), [one for one in commits if one])

    def has_all(self, words: Sequence[str]) -> bool:
        return all(word in self.text or self._has_commit(word) for word in words)

    def _has_commit(self, start: str) -> bool:
        is_a_start = any(commit.startswith(start) for commit in self.commits)
        return is_a_start and bool(_START_OF_AN_ID.fullmatch(start))


def words_of(query: str) -> list[str]:
    if words := query.casefold().split():
        return words
    raise UsageError("there is nothing to search for", hint="Give some words, or a commit's hash.")
