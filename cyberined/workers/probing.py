"""Asking the engines on this machine whether they are ready, outside any run."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cyberined.engines.base import Engine, EngineError
from cyberined.engines.catalog import CLIS, cli
from cyberined.model.engine import Failure
from cyberined.model.trust import Trust
from cyberined.system.log import Log
from cyberined.system.tasks import all_of
from cyberined.workers.bench import LocalBench
from cyberined.workers.environment import keys_here, without_keys

_PROBE_SECONDS = 90


async def probe(engine: Engine, trust: Trust) -> Failure | None:
    with _bench(trust) as bench:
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
    with _bench(trust) as bench:
        try:
            return await cli(name).models(bench)
        except EngineError:
            return []


@contextmanager
def _bench(trust: Trust) -> Iterator[LocalBench]:
    with tempfile.TemporaryDirectory(prefix="cyberine-") as name, Log(Path(os.devnull)) as log:
        env = without_keys(trust, but=trust.pass_env)
        yield LocalBench(Path(name), Path(name), env, keys_here(trust), log, _PROBE_SECONDS)
