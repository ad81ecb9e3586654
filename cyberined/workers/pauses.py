"""What is paused on this machine: an engine that is unavailable, or all work.

An engine's pause is learnt from a job's failure, and kept in a file that all of the user's
processes share. It ends at a time by the wall clock, so it outlasts a restart and a sleeping
machine. A full disk and a reinstall are observed, and their pause ends when they do.
"""

import asyncio
import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path

from pydantic import ValidationError

from cyberined.errors import CyberineError
from cyberined.model.base import FrozenModel, evolve, now
from cyberined.model.engine import TEMPORARY, UNAVAILABLE, EngineSpec, Failure
from cyberined.model.pause import Pause, first_to_end, pause_after
from cyberined.model.run import Run
from cyberined.model.run_config import RunConfig
from cyberined.model.settings import CommandEngineSettings
from cyberined.model.steps import JobSpec
from cyberined.system import package
from cyberined.system.files import describe_full_disk, state_home, write_atomically
from cyberined.system.locks import holding

_FAILURES_BEFORE_PAUSE = 3
_TRIAL = timedelta(seconds=3)  # an invalid login fails within this time
_TRIAL_AFTER_PAUSE = timedelta(seconds=20)
_HEALTHY_FOR = timedelta(hours=1)
_SPACE_FOR_WORK = 100 * 2**20


class PausedError(CyberineError):
    """Steps were cut off by a pause of all work. The run starts over, and waits for its end."""


def machine_pause(*directories: Path) -> Pause | None:
    """Return what keeps any step from working here, with its files in these directories."""
    if package.is_changing():
        return Pause(kind="reinstall", reason="cyberine's own files are missing or changing")
    full = describe_full_disk(state_home(), *directories, needed=_SPACE_FOR_WORK)
    return Pause(kind="disk", reason=full) if full else None


def raise_if_machine_is_paused(*directories: Path) -> None:
    """Keep a step's failure from being recorded, if the machine may be its cause."""
    if pause := machine_pause(*directories):
        raise PausedError(str(pause), hint="Fix that, then try again.")


class _Health(FrozenModel):
    strikes: int = 0
    """The number of consecutive failures for login or credit."""
    pause: Pause | None = None
    """The latest pause, which is remembered until a job has worked again."""
    worked: datetime | None = None
    """When a job last ended without finding the engine unavailable."""
    trial: tuple[str, datetime] | None = None
    """The run that goes first with an engine that has not worked lately, and until when."""

    @property
    def active_pause(self) -> Pause | None:
        return self.pause if self.pause and self.pause.holds_at(now()) else None

    def after(self, engine: str, failure: Failure | None, *, on_workers: bool) -> "_Health":
        """Return the health after a job that ended with `failure`."""
        if failure is None or failure.kind not in UNAVAILABLE:
            return _Health(worked=now(), pause=self.active_pause)  # the job began before the pause
        strikes = 0 if failure.kind in TEMPORARY else self.strikes + 1
        if 0 < strikes < _FAILURES_BEFORE_PAUSE:
            return _Health(strikes=strikes)
        pause = pause_after(engine, failure, self.pause, now(), is_shared=on_workers)
        return _Health(strikes=strikes, pause=pause)

    def with_trial_by(self, run: str) -> "_Health":
        if self.active_pause or self.trial or (self.worked and now() - self.worked < _HEALTHY_FOR):
            return self
        is_back = self.pause and self.pause.kind in TEMPORARY
        return evolve(self, trial=(run, now() + (_TRIAL_AFTER_PAUSE if is_back else _TRIAL)))


def pause_of(config: RunConfig, engines: Sequence[str]) -> Pause | None:
    """Return the first pause to end if all the engines are paused for a time, and else None."""
    command_of, on_workers = config.settings.command_of, config.on_workers
    paths = (_path(engine, command_of(engine), on_workers=on_workers) for engine in engines)
    pauses = (_read(path).active_pause for path in paths)
    return first_to_end([pause if pause and pause.kind in TEMPORARY else None for pause in pauses])


def pause_before_start(run: Run) -> Pause | None:
    """Return the pause that keeps a new run in the queue, as none of its fleet could work."""
    if run.started or run.backlog or not run.admitted:
        return None
    settings = run.config.settings
    return pause_of(
        run.config, settings.swarm_fleet if settings.mode == "swarm" else settings.fleet
    )


async def refusal_of(spec: JobSpec) -> Failure | None:
    """Return the failure for which the job's engine is paused here, if it is.

    If the engine has not worked lately, one run tries it first while the others wait a moment.
    """
    run, path = spec.step_id.run, _path(spec.engine, spec.command, on_workers=False)
    while True:
        health = await _update(path, lambda health: health.with_trial_by(run))
        if pause := health.active_pause:
            return pause.as_failure()
        if not health.trial or health.trial[0] == run or now() > health.trial[1]:
            return None
        await asyncio.sleep(0.05)


async def record_result(
    spec: JobSpec, failure: Failure | None, *, on_workers: bool = False
) -> None:
    """Record how a job ended, which may pause its engine or show that the engine is back."""
    path = _path(spec.engine, spec.command, on_workers=on_workers)
    await _update(path, lambda health: health.after(spec.engine, failure, on_workers=on_workers))


def paused_engines() -> list[Pause]:
    pauses = (_read(path).active_pause for path in sorted(_directory().glob("*.json")))
    return list(filter(None, pauses))


def unpause(engine: str | None = None, *, limits_too: bool = True) -> list[str]:
    """End the pauses of one engine or of all, and return the engines' names."""
    unpaused = []
    for path in _directory().glob("*.json"):
        if (pause := _read(path).pause) and pause.engine:
            matches = engine in (None, pause.engine, EngineSpec.parse(pause.engine).name)
            if matches and (limits_too or pause.kind not in TEMPORARY):
                path.unlink(missing_ok=True)
                unpaused.append(pause.engine)
    return unpaused


async def _update(path: Path, change: Callable[[_Health], _Health]) -> _Health:
    async with holding(_directory() / "lock", 60, what="the list of paused engines"):
        before = _read(path)
        if (after := change(before)) != before:
            write_atomically(path, after.model_dump_json())
    return after


def _read(path: Path) -> _Health:
    with suppress(OSError, ValidationError):
        return _Health.model_validate_json(path.read_bytes())
    return _Health()


def _path(engine: str, command: CommandEngineSettings | None, *, on_workers: bool) -> Path:
    # Two repositories may give one name to different commands, and workers have their own logins.
    name = hashlib.sha256(f"{engine} {command} {on_workers}".encode()).hexdigest()[:16]
    return _directory() / f"{name}.json"


def _directory() -> Path:
    return state_home() / "pauses"
