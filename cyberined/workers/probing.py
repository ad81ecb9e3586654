"""Asking the engines on this machine whether they are ready, in the sandbox that jobs get."""

import os
import shutil
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from cyberined.engines.base import Engine, EngineError
from cyberined.engines.catalog import CLIS, cli, own_state
from cyberined.model.engine import Failure
from cyberined.model.trust import Trust
from cyberined.system.folders import remove_tree, state_home
from cyberined.system.log import Log
from cyberined.system.tasks import all_of
from cyberined.workers.bench import LocalBench
from cyberined.workers.environment import credentials_here, job_environment, secrets_here
from cyberined.workers.home import Home
from cyberined.workers.sandbox import Confinement, Mount, Sandbox, find_sandbox

_PROBE_SECONDS = 90


async def probe(engine: Engine, trust: Trust) -> Failure | None:
    async with _bench(engine, trust) as bench:
        try:
            await engine.probe(bench)
        except EngineError as error:
            return error.failure
    return None


async def probe_installed(trust: Trust) -> dict[str, Failure | None]:
    """For each agent CLI on PATH, what keeps it from working."""
    installed = [name for name in CLIS if shutil.which(cli(name).program)]
    failures = await all_of(probe(cli(name), trust) for name in installed)
    return dict(zip(installed, failures, strict=True))


async def models_of(name: str, trust: Trust) -> list[str]:
    async with _bench(cli(name), trust) as bench:
        try:
            return await cli(name).models(bench)
        except EngineError:
            return []


async def can_start(engine: Engine, program: str, trust: Trust) -> bool:
    """Say whether a job would find the program."""
    async with _bench(engine, trust, program) as bench:
        return await bench.execute(["sh", "-c", 'test -x "$(command -v "$1")"', "sh", program]) == 0


@asynccontextmanager
async def _bench(engine: Engine, trust: Trust, *commands: str) -> AsyncIterator[LocalBench]:
    directory = Path(tempfile.mkdtemp(prefix="probe-", dir=state_home()))
    (files := directory / "files").mkdir()
    env, confinement = job_environment(trust, is_agent=True), None
    if isinstance(sandbox := await find_sandbox(trust), Sandbox):
        home = Home(directory / "home", directory / "downloads", sandbox.overlays)
        mounts = [Mount(files, files, writable=True)]
        state = own_state(engine, env)
        confinement = Confinement(
            sandbox, directory, home, files, mounts, mentioned=commands, engine=state
        )
    try:
        with Log(Path(os.devnull), secrets_here(trust)) as log:
            keys = credentials_here(trust)
            yield LocalBench(files, files, env, keys, log, _PROBE_SECONDS, sandbox=confinement)
    finally:
        remove_tree(directory)
