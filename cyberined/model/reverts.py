"""Reading a revert: what its message names, and whether its diff does what that says.

| made by | its message has |
|---|---|
| `git revert`, `undo`, GitHub's button | `This reverts commit SHA` |
| GitLab's button | `This reverts merge request !N`, or the commit if it was not merged |
| GitHub, merging that | the branch `revert-N-BRANCH`; perhaps `Reverts OWNER/NAME#N` |
| GitLab, merging that | the branch `revert-SHORT_SHA` |
| either, squashing that | perhaps only `Revert "TITLE"` |
"""

import re
from collections import Counter
from collections.abc import Mapping

from cyberined.model.run import Run

_SHORT_ID = 7
_COMMIT = re.compile(rf"\b([0-9a-f]{{{_SHORT_ID}}})[0-9a-f]*\b")
_MERGES_PARENT = re.compile(r"reversing\s+changes made to .*")
"""Git names it in the revert of a merge, and it is often the landing before."""
_PULL_REQUEST = re.compile(r"(?:[#!]|revert-)(\d+)\b")
_QUOTED_TITLE = re.compile(r'^(?:\* )?(?:(?:revert|reapply):? ")+(.*)"', re.MULTILINE)
_TITLES_END = re.compile(r'(?:"| \([#!]\d+\))*$')

Edits = Mapping[bytes, int]
"""For each line, how many more times a commit's files have it than its parent's."""


def names_in(message: str) -> set[str]:
    """List what a message may say that it reverts, or brings back. Its diff has to confirm that."""
    text = message.lower()
    if "revert" not in text and "reapply" not in text:
        return set()
    text = _MERGES_PARENT.sub("", text)
    names = {*_COMMIT.findall(text), *(f"#{number}" for number in _PULL_REQUEST.findall(text))}
    # A task that is given again has the same title, so that counts only for want of a commit.
    titles = () if "this reverts commit" in text else _QUOTED_TITLE.findall(text)
    return names.union(map(_title, titles))


def names_of(run: Run, landing_message: str) -> set[str]:
    """List the names by which a message may refer to a run's landing."""
    commits = filter(None, (run.landed, run.decided.commit, run.delivery.proposed))
    titles = (run.title, landing_message.partition("\n")[0])
    numbers = [f"#{run.delivery.proposal.number}"] if run.delivery.proposal else []
    return {*map(name_of_commit, commits), *map(_title, titles), *numbers}


def name_of_commit(commit: str) -> str:
    return commit[:_SHORT_ID]


def _title(text: str) -> str:
    """Drop the numbers that forges add, and the quotes of reverts within reverts."""
    return '"' + _TITLES_END.sub("", text.strip().lower())


def takes_back(edits: Edits, landing: Edits) -> bool:
    """Say whether a commit undoes at least half of a landing: a conflict may have changed some."""
    return repeats({line: -number for line, number in edits.items()}, landing)


def repeats(edits: Edits, landing: Edits) -> bool:
    """Say whether a commit makes at least half of a landing's edits again."""
    own, wanted = _signed(edits), _signed(landing)
    return bool(wanted) and 2 * (own & wanted).total() >= wanted.total()


def _signed(edits: Edits) -> Counter[tuple[bytes, bool]]:
    return Counter({(line, number > 0): abs(number) for line, number in edits.items() if number})
