"""Whether the engines on this machine are ready: what each says of its login and models."""

import os
import shutil
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from cyberined.engines.base import Engine, EngineError
from cyberined.engines.registry import cli_for, engine_state
from cyberined.model.base import evolve
from cyberined.model.engine import Failure
from cyberined.model.settings import UserOnlySettings
from cyberined.sandbox.base import SessionSpec, ViewSpec
from cyberined.sandbox.choice import find_sandbox
from cyberined.system.files import remove_tree, state_home
from cyberined.system.log import Log
from cyberined.system.tasks import all_of, in_thread
from cyberined.workspace.environment import LocalEnvironment
from cyberined.workspace.variables import job_environment, local_credentials, local_secrets

_PROBE_SECONDS = 90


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
    """Probe the named CLIs that are on PATH, and return each one's failure or None."""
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
        await in_thread(remove_tree, directory)
