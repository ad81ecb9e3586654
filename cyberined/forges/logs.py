"""Cutting a CI job's log down to the part that shows its failure."""

import re
from typing import NamedTuple

from cyberined.text import plain

LOG_BYTES = 16_000
_GAP = b"\n[lines are left out]\n"
_HALF = (LOG_BYTES - len(_GAP)) // 2
# What the runners of GitHub, GitLab and Gitea print where a step ends in failure. The logs of
# service containers and of clean-up steps follow it.
_FAILURE = re.compile(
    rb"(?:##\[error\]|section_end:\d+:step_script|ERROR: Job failed|Failure - Main )[^\n]{0,1000}"
)
_DECORATION = re.compile(
    r"(?m)^\d{4}-\d\d-\d\dT[\d:.]+Z |section_(start|end):\d+:[\w.-]+(\[[^\]\n]*\])?(\\r|\r)?"
)


class _Passage(NamedTuple):
    """The part of a log that ends with a mark of failure."""

    content: bytes
    mark_at: int
    end: int


class LogExcerpt:
    """Takes a log in chunks, and keeps only what leads up to its first and its last failure."""

    def __init__(self) -> None:
        self._tail = b""
        self._length = 0
        self._first: _Passage | None = None
        self._last: _Passage | None = None

    def add(self, chunk: bytes) -> None:
        content, start = self._tail + chunk, self._length - len(self._tail)
        marks = [mark for mark in _FAILURE.finditer(content) if mark.end() > len(self._tail)]
        for mark in marks[:1] + marks[-1:]:
            before = content[max(mark.end() - LOG_BYTES - 1, 0) : mark.end()]
            self._last = _Passage(before, start + mark.start(), start + mark.end())
            if self._first is None or self._first.mark_at == self._last.mark_at:
                self._first = self._last
        self._tail = content[-LOG_BYTES - 1 :]
        self._length += len(chunk)

    def text(self) -> str:
        first, last = self._first, self._last
        if first is None or last is None:
            content = _last_lines(self._tail, LOG_BYTES)
        elif last.end - first.end <= _HALF or last.end <= LOG_BYTES:
            content = _last_lines(last.content, LOG_BYTES)
        else:
            content = _GAP.join(_last_lines(one.content, _HALF) for one in (first, last))
        return _DECORATION.sub("", plain(content.decode("utf-8-sig", errors="replace"))).strip()


def _last_lines(content: bytes, size: int) -> bytes:
    if len(content) <= size:
        return content
    partial, _, rest = content[-size:].partition(b"\n")
    return rest if rest.strip() else partial
