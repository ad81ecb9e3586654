"""Answers that are kept for a while, to spare a forge's rate limit."""

from collections.abc import Awaitable, Callable, Hashable
from time import monotonic
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")

_SETTLING_SECONDS = 25


class _Entry(NamedTuple, Generic[T]):
    answer: T
    version: int
    changed_at: float
    read_at: float


class Memo(Generic[T]):
    """Keeps each answer for `seconds`, while its version stays the same.

    A version is another reply, which is cheap to read and changes when the answer does. A forge
    counts time in seconds and updates its records one by one, so an answer is kept only if it was
    read `settling_seconds` after its version was first seen.
    """

    def __init__(self, seconds: float, settling_seconds: float = _SETTLING_SECONDS) -> None:
        self._seconds, self._settling_seconds = seconds, settling_seconds
        self._entries: dict[Hashable, _Entry[T]] = {}

    async def get(
        self, key: Hashable, read: Callable[[], Awaitable[T]], version: object = None
    ) -> T:
        at, digest = monotonic(), hash(repr(version))
        changed_at = at
        if (known := self._entries.get(key)) and known.version == digest:
            changed_at = known.changed_at
            is_settled = known.read_at - changed_at >= self._settling_seconds
            if is_settled and at - known.read_at < self._seconds:
                return known.answer
        answer = await read()
        self._entries = {
            other: entry
            for other, entry in self._entries.items()
            if at - entry.read_at < 2 * self._seconds
        }
        self._entries[key] = _Entry(answer, digest, changed_at, at)
        return answer

    def forget(self, key: Hashable) -> None:
        self._entries.pop(key, None)
