"""Whether there are agents to work, here or on workers."""

import os
import posixpath
import shutil
from collections.abc import AsyncIterator

from cyberined.cli.doctor.finding import Finding
from cyberined.engines.api.providers import BUILT_IN, endpoint_for
from cyberined.engines.catalog import CLIS, engine_for, login_for, require_known
from cyberined.engines.command import CommandEngine
from cyberined.errors import CyberineError
from cyberined.git.changes import read_file
from cyberined.git.repository import Repository
from cyberined.model.ids import Oid
from cyberined.model.settings import Settings
from cyberined.model.trust import Temporal, Trust
from cyberined.system.tasks import all_of
from cyberined.workers.environment import keys_here
from cyberined.workers.health import paused_engines
from cyberined.workers.probing import can_start, probe, probe_installed
from cyberined.workers.temporal import on_offer
from cyberined.workers.temporal.messages import CHECKS, COMMANDS


async def on_workers(
    repo: Repository, tip: Oid, settings: Settings, workers: Temporal
) -> list[Finding]:
    named = [name for name in settings.named_engines if not settings.command_of(name)]
    offered = await on_offer(
        workers,
        dict.fromkeys(
            [*CLIS, *(f"api:{name}" for name in BUILT_IN), *map(login_for, named), COMMANDS, CHECKS]
        ),
    )
    if not offered:
        return [Finding("problem", "workers", "none is running", "Start `cyberine worker`.")]
    remedy = "Log in to it on a worker and restart that, or take it out of the fleet."
    missing = (name for name in named if login_for(name) not in offered)
    return [
        Finding("ok", "workers", f"they offer {', '.join(offered)}"),
        *(Finding("problem", name, "no worker offers it", remedy) for name in missing),
        *[finding async for finding in _uncommitted_programs(repo, tip, settings)],
    ]


async def _uncommitted_programs(
    repo: Repository, tip: Oid, settings: Settings
) -> AsyncIterator[Finding]:
    for name, engine in settings.engines.items():
        program = engine.command[0]
        is_relative = "/" in program and not program.startswith(("/", "~"))
        if is_relative and await read_file(repo.git, tip, posixpath.normpath(program)) is None:
            detail = f"{program} is not committed, so no worker has it"
            yield Finding("problem", name, detail, "Commit it, or install it on the workers.")


async def engines(repo: Repository, settings: Settings, trust: Trust) -> list[Finding]:
    named = settings.named_engines
    findings = await all_of(_engine(name, repo, settings, trust) for name in named)
    others = {
        name: failure
        for name, failure in (await probe_installed(trust)).items()
        if name not in named
    }
    for name, failure in others.items():
        said = failure.detail if failure else "installed and logged in"
        findings.append(Finding("note" if failure else "ok", name, said))
    if not (settings.fleet or settings.swarm.fleet or None in others.values()):
        remedy = f"Install one of {', '.join(CLIS)} and log in, or set `fleet`."
        findings.append(Finding("problem", "fleet", "no agent is ready", remedy))
    for health in paused_engines():
        remedy = f"Once that is mended, run `cyberine agents --unpause {health.engine}`."
        is_needed = not named or health.engine in named
        findings.append(
            Finding("problem" if is_needed else "note", "paused", health.in_words(), remedy)
        )
    return findings


async def _engine(name: str, repo: Repository, settings: Settings, trust: Trust) -> Finding:
    try:
        require_known(name, settings.engines)
        command = settings.command_of(name)
        engine = engine_for(name, command, trust, repo.checkout)
    except CyberineError as error:
        return Finding("problem", name, str(error), error.hint)
    if isinstance(engine, CommandEngine):
        program = engine.argv[0]
        if (repo.checkout is None and "/" in program) or await can_start(engine, program, trust):
            return Finding("ok", name, f"the command {program}")
        if found := shutil.which(program):
            remedy = "Move it, or name its directory in `writable`."
            return Finding("problem", name, f"the sandbox hides {found}", remedy)
        missing = f"{engine.argv[0]} is not an executable on PATH ({os.environ.get('PATH')})"
        return Finding("problem", name, missing, "Install it, or mend its `command`.")
    if failure := await probe(engine, trust):
        return Finding("problem", name, failure.detail, "Mend that, or take it out of the fleet.")
    return Finding("ok", name, "installed and logged in")


def planner(settings: Settings, trust: Trust) -> Finding:
    variables = [endpoint_for(name, trust).key_variable for name in BUILT_IN]
    if settings.roles.plan:
        return Finding("ok", "planner", settings.roles.plan)
    if present := [name for name in variables if name in keys_here(trust)]:
        return Finding("ok", "planner", f"{present[0]} is set (the key was not tried)")
    remedy = f"For quicker and cheaper plans, set {' or '.join(map(str, variables))}."
    return Finding("note", "planner", "no key, so a fleet engine plans swarms", remedy)
