"""Whether the engines on this machine are ready: probing them, and pausing one that fails."""

import asyncio
import hashlib
import os
import shutil
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from datetime import datetime, timedelta
from pathlib import Path

from pydantic import ValidationError

from cyberined.engines.base import Engine, EngineError
from cyberined.engines.registry import CLIS, cli, own_state
from cyberined.model.base import FrozenModel, now
from cyberined.model.engine import UNAVAILABLE, EngineSpec, Failure
from cyberined.model.settings import UserOnlySettings
from cyberined.model.steps import JobSpec
from cyberined.system.files import remove_tree, state_home, write_atomically
from cyberined.system.locks import holding
from cyberined.system.log import Log
from cyberined.system.tasks import all_of
from cyberined.text import one_line
from cyberined.workspace.home import Home
from cyberined.workspace.sandbox import JobSandbox, Mount, Sandbox, find_sandbox
from cyberined.workspace.variables import job_environment, local_credentials, local_secrets
from cyberined.workspace.workspace import LocalEnvironment

_STRIKES = 3
_PAUSE = timedelta(minutes=30)
_PAUSE_WITHOUT_A_RESET_TIME = timedelta(seconds=30)
_TRIAL = timedelta(seconds=3)  # a dead login shows within this
_TRUSTED_FOR = timedelta(hours=1)
_PROBE_SECONDS = 90


class Health(FrozenModel):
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


async def pause_for(order: JobSpec) -> Failure | None:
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


async def report(order: JobSpec, failure: Failure | None) -> Failure | None:
    """The failure, with the time at which a limit is taken to end."""
    health = await _update(order, lambda health: health.after(failure))
    return health.pause if failure and failure.kind == "limit" else failure


def paused_engines() -> list[Health]:
    known = (_read(path) for path in sorted(_directory().glob("*.json")))
    return [health for health in known if health and health.paused]


def unpause(engine: str | None = None, *, limits_too: bool = True) -> list[str]:
    freed = []
    for path in _directory().glob("*.json"):
        health = _read(path)
        if health is None or health.pause is None:
            continue
        is_meant = engine in (None, health.engine, EngineSpec.parse(health.engine).name)
        if is_meant and (limits_too or health.pause.kind != "limit"):
            path.unlink(missing_ok=True)
            freed.append(health.engine)
    return freed


async def _update(order: JobSpec, change: Callable[[Health], Health]) -> Health:
    # Two repositories may give one name to different commands.
    name = hashlib.sha256(f"{order.engine} {order.command}".encode()).hexdigest()[:16]
    path = _directory() / f"{name}.json"
    async with holding(_directory() / "lock", 60, what="the list of paused engines"):
        before = _read(path) or Health(engine=order.engine)
        if (after := change(before)) != before:
            write_atomically(path, after.model_dump_json())
    return after


def _read(path: Path) -> Health | None:
    with suppress(FileNotFoundError, ValidationError):
        return Health.model_validate_json(path.read_bytes())
    return None


def _directory() -> Path:
    return state_home() / "engines"


async def probe(engine: Engine, trust: UserOnlySettings) -> Failure | None:
    async with _environment(engine, trust) as environment:
        try:
            await engine.probe(environment)
        except EngineError as error:
            return error.failure
    return None


async def probe_installed(trust: UserOnlySettings) -> dict[str, Failure | None]:
    """For each agent CLI on PATH, what keeps it from working."""
    installed = [name for name in CLIS if shutil.which(cli(name).program)]
    failures = await all_of(probe(cli(name), trust) for name in installed)
    return dict(zip(installed, failures, strict=True))


async def models_of(name: str, trust: UserOnlySettings) -> list[str]:
    async with _environment(cli(name), trust) as environment:
        try:
            return await cli(name).models(environment)
        except EngineError:
            return []


async def can_start(engine: Engine, program: str, trust: UserOnlySettings) -> bool:
    """Say whether a job would find the program."""
    async with _environment(engine, trust, program) as environment:
        return (
            await environment.execute(["sh", "-c", 'test -x "$(command -v "$1")"', "sh", program])
            == 0
        )


@asynccontextmanager
async def _environment(
    engine: Engine, trust: UserOnlySettings, *commands: str
) -> AsyncIterator[LocalEnvironment]:
    directory = Path(tempfile.mkdtemp(prefix="probe-", dir=state_home()))
    (files := directory / "files").mkdir()
    env, confinement = job_environment(trust, is_agent=True), None
    if isinstance(sandbox := await find_sandbox(trust), Sandbox):
        home = Home(directory / "home", directory / "downloads", sandbox.overlays)
        mounts = [Mount(files, files, writable=True)]
        state = own_state(engine, env)
        confinement = JobSandbox(
            sandbox, directory, home, files, mounts, mentioned=commands, engine=state
        )
    try:
        with Log(Path(os.devnull), local_secrets(trust)) as log:
            keys = local_credentials(trust)
            yield LocalEnvironment(
                files, files, env, keys, log, _PROBE_SECONDS, sandbox=confinement
            )
    finally:
        remove_tree(directory)
