"""What this user's jobs have cost today, over all repositories, for `limits.daily_budget_usd`."""

import math
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from functools import lru_cache

from cyberined.config.files import read_user_settings
from cyberined.errors import UsageError
from cyberined.model.pause import Pause
from cyberined.model.steps import JobResult, key_of
from cyberined.system.files import GrowingFile, state_home


class _Day:
    """A file with a line for each report of a job's cost. A job's latest line counts."""

    def __init__(self, day: date) -> None:
        self._path = state_home() / "spending" / day.isoformat()
        self._costs: dict[str, float] = {}
        self._file = GrowingFile(self._path)

    def add(self, key: str, cost: float) -> None:
        if self._costs.get(key) != cost:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a") as file:
                file.write(f"{key} {cost}\n")

    def total(self) -> float:
        for line in self._file.new_lines():
            with suppress(ValueError):  # a loss of power may have cut it
                key, cost = line.split()
                self._costs[key] = float(cost)
        return sum(self._costs.values())


_day = lru_cache(maxsize=2)(_Day)
_latest_limit: list[float | None] = [0]
"""The limit as it was last read. Nothing may be spent until the settings have been read once."""


def note_cost(run: str, job: JobResult) -> None:
    """Count a job's cost so far for the day on which it started."""
    if job.usage.cost_usd:
        key = key_of(run, job.name, job.started.isoformat())
        _day(job.started.astimezone().date()).add(key, job.usage.cost_usd)


def left_today() -> float:
    """Return what is left of the daily budget, which the user may change at any time."""
    with suppress(UsageError):  # the user is editing the file
        _latest_limit[0] = read_user_settings().user_only.daily_budget_usd
    limit = _latest_limit[0]
    return math.inf if limit is None else limit - _day(date.today()).total()


def budget_pause() -> Pause | None:
    """Return the pause of all jobs, if today's budget is spent."""
    if left_today() > 0:
        return None
    midnight = datetime.combine(date.today() + timedelta(days=1), time()).astimezone()
    reason = "today's is spent; a higher `limits.daily_budget_usd` ends the pause"
    return Pause(kind="budget", reason=reason, until=midnight)
