"""Which engines are paused on this machine, so that a dead login is not called for every run."""

import asyncio
import hashlib
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path

from pydantic import ValidationError

from cyberined.model.base import Value, now
from cyberined.model.engine import UNAVAILABLE, EngineSpec, Failure
from cyberined.model.orders import JobOrder
from cyberined.system.folders import state_home, write_atomically
from cyberined.system.locks import holding
from cyberined.text import one_line

_STRIKES = 3
_PAUSE = timedelta(minutes=30)
_PAUSE_WITHOUT_A_RESET_TIME = timedelta(seconds=30)
_TRIAL = timedelta(seconds=3)  # a dead login shows within this
_TRUSTED_FOR = timedelta(hours=1)


class Health(Value):
    engine: str
    strikes: int = 0
    pause: Failure | None = None
    """Its `resets_at` is when the pause ends."""
    worked: datetime | None = None
    trial: tuple[str, datetime] | None = None
    """The run that goes first with an engine that has not worked lately, and since when."""

    @property
    def paused(self) -> bool:
        return bool(self.pause and self.pause.resets_at and self.pause.resets_at > now())

    def in_words(self) -> str:
        assert self.pause
        assert self.pause.resets_at
        cause = {"login": "no login", "credit": "no credit"}.get(self.pause.kind, "usage limit")
        until = f"{self.pause.resets_at.astimezone():%a %d %b %H:%M}"
        return f"{self.engine} is paused until {until} ({cause}): {one_line(self.pause.detail)}"

    def after(self, failure: Failure | None) -> "Health":
        if failure is None or failure.kind not in UNAVAILABLE:
            pause = self.pause if self.paused else None  # this job began before the pause
            return Health(engine=self.engine, worked=now(), pause=pause)
        strikes, until = self.strikes + 1, None
        if failure.kind == "limit":
            until = failure.resets_at or now() + _PAUSE_WITHOUT_A_RESET_TIME * 2 ** min(
                self.strikes, 6
            )
        elif strikes >= _STRIKES:
            until = now() + _PAUSE
        pause = failure.model_copy(update={"resets_at": until}) if until else None
        return Health(engine=self.engine, strikes=strikes, pause=pause)


async def pause_for(order: JobOrder) -> Failure | None:
    """Why the engine must not be called now. Other runs wait a moment for the first one's luck."""
    run = order.ticket.run

    def enter(health: Health) -> Health:
        trusted = health.worked and now() - health.worked < _TRUSTED_FOR
        if health.paused or trusted or health.trial:
            return health
        return health.model_copy(update={"trial": (run, now())})

    while True:
        health = await _update(order, enter)
        if health.paused:
            return health.pause
        if not health.trial or health.trial[0] == run or now() - health.trial[1] > _TRIAL:
            return None
        await asyncio.sleep(0.05)


async def report(order: JobOrder, failure: Failure | None) -> Failure | None:
    """The failure, with the time at which a limit is taken to end."""
    health = await _update(order, lambda health: health.after(failure))
    return health.pause if failure and failure.kind == "limit" else failure


def paused_engines() -> list[Health]:
    known = (_read(path) for path in sorted(_folder().glob("*.json")))
    return [health for health in known if health and health.paused]


def unpause(engine: str | None = None, *, limits_too: bool = True) -> list[str]:
    freed = []
    for path in _folder().glob("*.json"):
        health = _read(path)
        if health is None or health.pause is None:
            continue
        is_meant = engine in (None, health.engine, EngineSpec.parse(health.engine).name)
        if is_meant and (limits_too or health.pause.kind != "limit"):
            path.unlink(missing_ok=True)
            freed.append(health.engine)
    return freed


async def _update(order: JobOrder, change: Callable[[Health], Health]) -> Health:
    # Two repositories may give one name to different commands.
    name = hashlib.sha256(f"{order.engine} {order.command}".encode()).hexdigest()[:16]
    path = _folder() / f"{name}.json"
    async with holding(_folder() / "lock", 60, what="the list of paused engines"):
        before = _read(path) or Health(engine=order.engine)
        if (after := change(before)) != before:
            write_atomically(path, after.model_dump_json())
    return after


def _read(path: Path) -> Health | None:
    with suppress(FileNotFoundError, ValidationError):
        return Health.model_validate_json(path.read_bytes())
    return None


def _folder() -> Path:
    return state_home() / "engines"
