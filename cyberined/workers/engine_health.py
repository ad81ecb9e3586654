"""Whether the engines on this machine are ready: probing them, and pausing one that fails."""

import asyncio
import hashlib
import os
import shutil
import tempfile
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import datetime, timedelta
from pathlib import Path

from pydantic import ValidationError

from cyberined.engines.base import Engine, EngineError
from cyberined.engines.registry import cli_for, engine_state
from cyberined.model.base import FrozenModel, evolve, now
from cyberined.model.engine import UNAVAILABLE, EngineSpec, Failure
from cyberined.model.settings import UserOnlySettings
from cyberined.model.steps import JobSpec
from cyberined.sandbox.base import SessionSpec, ViewSpec
from cyberined.sandbox.choice import find_sandbox
from cyberined.system.files import remove_tree, state_home, write_atomically
from cyberined.system.locks import holding
from cyberined.system.log import Log
from cyberined.system.tasks import all_of
from cyberined.text import one_line
from cyberined.workspace.environment import LocalEnvironment
from cyberined.workspace.variables import job_environment, local_credentials, local_secrets

_FAILURES_BEFORE_PAUSE = 3
_PAUSE = timedelta(minutes=30)
_FIRST_LIMIT_PAUSE = timedelta(seconds=30)
_TRIAL = timedelta(seconds=3)  # an invalid login fails within this time
_HEALTHY_FOR = timedelta(hours=1)
_PROBE_SECONDS = 90


class EngineHealth(FrozenModel):
    engine: str
    strikes: int = 0
    """The number of consecutive failures for login, credit or a limit."""
    pause: Failure | None = None
    """The failure that paused the engine. Its `resets_at` is when the pause ends."""
    worked: datetime | None = None
    trial: tuple[str, datetime] | None = None
    """The run that goes first with an engine that has not worked lately, and since when."""

    @property
    def paused(self) -> bool:
        return bool(self.pause and self.pause.resets_at and self.pause.resets_at > now())

    def describe_pause(self) -> str:
        assert self.pause
        assert self.pause.resets_at
        cause = {"login": "no login", "credit": "no credit"}.get(self.pause.kind, "usage limit")
        until = f"{self.pause.resets_at.astimezone():%a %d %b %H:%M}"
        return f"{self.engine} is paused until {until} ({cause}): {one_line(self.pause.detail)}"

    def after(self, failure: Failure | None) -> "EngineHealth":
        """Return the health after a job that ended with `failure`."""
        if failure is None or failure.kind not in UNAVAILABLE:
            pause = self.pause if self.paused else None  # this job began before the pause
            return EngineHealth(engine=self.engine, worked=now(), pause=pause)
        strikes, until = self.strikes + 1, None
        if failure.kind == "limit":
            until = failure.resets_at or now() + _FIRST_LIMIT_PAUSE * 2 ** min(self.strikes, 6)
        elif strikes >= _FAILURES_BEFORE_PAUSE:
            until = now() + _PAUSE
        pause = evolve(failure, resets_at=until) if until else None
        return EngineHealth(engine=self.engine, strikes=strikes, pause=pause)


async def active_pause(spec: JobSpec) -> Failure | None:
    """Return the failure for which the engine is paused, if it is.

    If the engine has not worked lately, one run tries it first while the others wait a moment.
    """
    run = spec.step_id.run

    def claim_trial(health: EngineHealth) -> EngineHealth:
        is_healthy = health.worked and now() - health.worked < _HEALTHY_FOR
        if health.paused or is_healthy or health.trial:
            return health
        return evolve(health, trial=(run, now()))

    while True:
        health = await _update(spec, claim_trial)
        if health.paused:
            return health.pause
        if not health.trial or health.trial[0] == run or now() - health.trial[1] > _TRIAL:
            return None
        await asyncio.sleep(0.05)


async def record_result(spec: JobSpec, failure: Failure | None) -> Failure | None:
    """Record how a job ended. Return its failure, with a reset time if it is a limit."""
    health = await _update(spec, lambda health: health.after(failure))
    return health.pause if failure and failure.kind == "limit" else failure


def paused_engines() -> list[EngineHealth]:
    known = (_read(path) for path in sorted(_directory().glob("*.json")))
    return [health for health in known if health and health.paused]


def unpause(engine: str | None = None, *, limits_too: bool = True) -> list[str]:
    unpaused = []
    for path in _directory().glob("*.json"):
        health = _read(path)
        if health is None or health.pause is None:
            continue
        matches = engine in (None, health.engine, EngineSpec.parse(health.engine).name)
        if matches and (limits_too or health.pause.kind != "limit"):
            path.unlink(missing_ok=True)
            unpaused.append(health.engine)
    return unpaused


async def _update(spec: JobSpec, change: Callable[[EngineHealth], EngineHealth]) -> EngineHealth:
    # Two repositories may give one name to different commands.
    name = hashlib.sha256(f"{spec.engine} {spec.command}".encode()).hexdigest()[:16]
    path = _directory() / f"{name}.json"
    async with holding(_directory() / "lock", 60, what="the list of paused engines"):
        before = _read(path) or EngineHealth(engine=spec.engine)
        if (after := change(before)) != before:
            write_atomically(path, after.model_dump_json())
    return after


def _read(path: Path) -> EngineHealth | None:
    with suppress(FileNotFoundError, ValidationError):
        return EngineHealth.model_validate_json(path.read_bytes())
    return None


def _directory() -> Path:
    return state_home() / "engines"


async def probe(engine: Engine, user_only: UserOnlySettings) -> Failure | None:
    async with _environment(engine, user_only) as environment:
        try:
            await engine.probe(environment)
        except EngineError as error:
            return error.failure
    return None


async def why_unpriced(engine: Engine, user_only: UserOnlySettings) -> str | None:
    async with _environment(engine, user_only) as environment:
        with suppress(EngineError):  # its first job will report that
            return await engine.why_unpriced(environment)
    return None


async def probe_installed(
    user_only: UserOnlySettings, names: Sequence[str]
) -> dict[str, Failure | None]:
    """Probe those of the CLIs that are on PATH, and return each one's failure or None."""
    installed = [name for name in names if shutil.which(cli_for(name).program)]
    failures = await all_of(probe(cli_for(name), user_only) for name in installed)
    return dict(zip(installed, failures, strict=True))


async def models_of(name: str, user_only: UserOnlySettings) -> list[str]:
    async with _environment(cli_for(name), user_only) as environment:
        try:
            return await cli_for(name).models(environment)
        except EngineError:
            return []


async def can_start(engine: Engine, program: str, user_only: UserOnlySettings) -> bool:
    """Return whether a job would find the program."""
    command = ["sh", "-c", 'test -x "$(command -v "$1")"', "sh", program]
    async with _environment(engine, user_only, program) as environment:
        return await environment.execute(command) == 0


@asynccontextmanager
async def _environment(
    engine: Engine, user_only: UserOnlySettings, *commands: str
) -> AsyncIterator[LocalEnvironment]:
    directory = Path(tempfile.mkdtemp(prefix="probe-", dir=state_home()))
    (spec := SessionSpec(directory, None)).files.mkdir(parents=True)
    env, keys = job_environment(user_only, is_agent=True), local_credentials(user_only)
    # An engine's own probe runs none of a project's code, so it needs no network of its own.
    sandbox = await find_sandbox(evolve(user_only, network="host"))
    try:
        async with sandbox.session(spec) as session:
            await session.note_needs(commands, env)
            view = session.view(ViewSpec(engine=engine_state(engine, env, user_only)))
            with Log(Path(os.devnull), local_secrets(user_only)) as log:
                files = spec.files
                yield LocalEnvironment(files, files, env, keys, log, _PROBE_SECONDS, view=view)
    finally:
        await asyncio.to_thread(remove_tree, directory)
