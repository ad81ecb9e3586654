"""A pause: trouble that is not the task's, which stops what it affects until it has passed."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Literal

from cyberined.model.base import FrozenModel
from cyberined.model.engine import Failure
from cyberined.text import one_line

PauseKind = Literal["limit", "overload", "login", "credit", "budget", "disk", "reinstall"]

_CAUSES: dict[PauseKind, str] = {
    "limit": "usage limit",
    "overload": "overloaded",
    "login": "no login",
    "credit": "no credit",
    "budget": "daily budget",
    "disk": "full disk",
    "reinstall": "reinstall",
}
_FIRST_RETRY = timedelta(seconds=30)
_LONGEST_RETRY = timedelta(minutes=15)
_FIRST_EARLY_RETRY = timedelta(hours=1)
_LOGIN_RETRY = timedelta(minutes=30)
_FORGOTTEN_AFTER = timedelta(hours=1)


class Pause(FrozenModel):
    kind: PauseKind
    reason: str
    engine: str | None = None
    """None if every engine is paused."""
    since: datetime | None = None
    until: datetime | None = None
    """None if it ends as soon as its cause is gone."""
    until_estimated: bool = False
    """Whether the provider has named no time, so that `until` is only that of the next try."""
    retry_at: datetime | None = None
    """When a job next tries the engine."""

    def __str__(self) -> str:
        return f"{self.engine or 'work'} is paused{self._when_and_why}"

    @property
    def awaited(self) -> str:
        """What a run waits for, in words that follow "waiting for"."""
        return f"{self.engine or 'this machine'}, which is paused{self._when_and_why}"

    @property
    def _when_and_why(self) -> str:
        end = f" until {self.until.astimezone():%a %d %b %H:%M}" if self.until else ""
        end += " at least" if self.until_estimated else ""
        return f"{end} ({_CAUSES[self.kind]}): {one_line(self.reason, 400)}"

    def as_failure(self) -> Failure:
        """Return the failure of a job that is not started, as its engine has this pause."""
        assert self.kind in ("limit", "overload", "login", "credit")
        resets_at = None if self.until_estimated else self.until
        return Failure(kind=self.kind, detail=self.reason, resets_at=resets_at)

    def holds_at(self, time: datetime) -> bool:
        return self.retry_at is None or time < self.retry_at

    def lasts_over(self, seconds: float) -> bool:
        """Say whether the time from the pause's start to its expected end is longer than this."""
        return not (self.since and self.until) or self.until - self.since > timedelta(0, seconds)

    def is_continued_by(self, failure: Failure, time: datetime) -> bool:
        """Say whether a failure belongs to this pause, and does not begin a new one."""
        if self.until is None or self.retry_at is None or failure.kind != self.kind:
            return False
        return time < (self.retry_at + _FORGOTTEN_AFTER if self.until_estimated else self.until)


def first_to_end(pauses: Sequence[Pause | None]) -> Pause | None:
    """Given the pause of each of some engines, return the pause that ends first.

    Return None if an engine is not paused, or if its pause has no expected end.
    """
    found = [pause for pause in pauses if pause and pause.until]
    if len(found) < len(pauses):
        return None
    return min(found, key=lambda pause: pause.until or datetime.max, default=None)


def pause_after(
    engine: str, failure: Failure, earlier: Pause | None, time: datetime, *, is_shared: bool = False
) -> Pause:
    """Return the pause of an engine that was unavailable at `time`.

    The engine is tried again once the pause has lasted twice as long as now. A limit with a known
    end is tried early too, as the user may buy more, but at most once an hour. With `is_shared`,
    several workers offer the engine, and the next try may reach another account.
    """
    assert failure.kind in ("limit", "overload", "login", "credit")
    since = earlier.since if earlier and earlier.is_continued_by(failure, time) else None
    age = time - (since or time)
    end = failure.resets_at if failure.resets_at and failure.resets_at > time else None
    if failure.kind in ("login", "credit"):
        delay = _LOGIN_RETRY
    elif end and not is_shared:
        delay = max(age, _FIRST_EARLY_RETRY)
    else:
        delay = min(max(age, _FIRST_RETRY), _LONGEST_RETRY)
    retry_at = min(end or time + delay, time + delay)
    return Pause(
        kind=failure.kind,
        reason=failure.detail,
        engine=engine,
        since=since or time,
        until=end or retry_at,
        until_estimated=end is None,
        retry_at=retry_at,
    )
