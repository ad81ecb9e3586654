"""Choosing a run's engines: the named ones, or else those that are installed and logged in."""

import os
import shutil
from contextlib import suppress

from cyberined.engines.cli_engine import AgentCli
from cyberined.engines.providers import endpoint_for
from cyberined.engines.registry import default_clis, engine_for, require_known
from cyberined.errors import UsageError
from cyberined.git.repository import Repository
from cyberined.model.engine import EngineSpec
from cyberined.model.settings import Settings, Temporal, UserOnlySettings
from cyberined.runs.stats import EngineStats, engine_stats
from cyberined.system.tasks import all_of
from cyberined.workers.engine_health import models_of, probe_installed, why_unpriced
from cyberined.workers.temporal import available_capabilities
from cyberined.workspace.variables import local_model_keys

FUSION_SIZES = range(2, 5)
_AUTOMATIC_FUSION_SIZE = 3
_NEW_FOR_ATTEMPTS = 3
_RUNS_CONSIDERED = 200


async def with_fleet(
    settings: Settings, user_only: UserOnlySettings, repo: Repository, workers: Temporal | None
) -> Settings:
    fleet = settings.swarm_fleet if settings.mode == "swarm" else settings.fleet
    if not fleet:
        ready = await (_on_workers(workers) if workers else _on_this_machine(user_only))
        fleet = await _fleet_of(ready, settings, user_only, repo)
        settings = settings.model_copy(update={"fleet": fleet})
    if settings.mode == "fusion" and len(fleet) not in FUSION_SIZES:
        raise UsageError(
            f"fusion takes 2 to 4 competitors, and the fleet has {len(fleet)}",
            hint="Name them with --fleet A,B, or in `fleet`. An engine may be given twice.",
        )
    for name in settings.named_engines:
        require_known(name, settings.engines)
    if not workers:  # workers come and go, so each job looks for its engine then
        for name in fleet:
            _require_installed(name, settings, user_only)
        for name in settings.roles.engines:
            engine_for(name, settings.command_of(name), user_only)
    # The run's record can be fetched, so it holds none of the user's other commands.
    used = {EngineSpec.parse(name).name for name in settings.named_engines}
    engines = {name: command for name, command in settings.engines.items() if name in used}
    return settings.model_copy(update={"engines": engines})


async def budget_warnings(settings: Settings, user_only: UserOnlySettings) -> list[str]:
    """Name the engines that the run's budget cannot bind, each with the reason."""
    names = settings.named_engines if settings.limits.budget_usd else ()

    async def reason_for(name: str) -> str | None:
        with suppress(UsageError):  # a provider may be defined on the workers alone
            return await why_unpriced(
                engine_for(name, settings.command_of(name), user_only), user_only
            )
        return None

    reasons = await all_of(map(reason_for, names))
    return [
        f"the budget may not hold for {name}: {reason}"
        for name, reason in zip(names, reasons, strict=True)
        if reason
    ]


def _require_installed(name: str, settings: Settings, user_only: UserOnlySettings) -> None:
    engine = engine_for(name, settings.command_of(name), user_only)
    if isinstance(engine, AgentCli) and not shutil.which(engine.program):
        raise UsageError(
            f"{engine.program} is not installed: it is not on PATH ({os.environ.get('PATH')})",
            hint="Install it, or name another engine with --fleet.",
        )


async def _on_workers(workers: Temporal) -> list[str]:
    if ready := await available_capabilities(workers, default_clis()):
        return ready
    raise UsageError(
        "no fleet is set, and no worker offers an agent",
        hint="Start `cyberine worker` where one is logged in, or name engines with --fleet.",
    )


async def _on_this_machine(user_only: UserOnlySettings) -> list[str]:
    probed = await probe_installed(user_only, default_clis())
    ready = [name for name, failure in probed.items() if failure is None]
    if not ready:
        found = "".join(f"; {failure.detail}" for failure in probed.values() if failure)
        has_key = endpoint_for("deepseek", user_only).key_variable in local_model_keys(user_only)
        raise UsageError(
            f"no fleet is set, and no agent is installed and logged in{found}",
            hint=f"Install one of {', '.join(default_clis())} and log in, "
            "or name engines with --fleet"
            + (
                " (api:deepseek would use your key)."
                if has_key
                else ". `cyberine demo` needs none."
            ),
        )
    return ready


async def _fleet_of(
    ready: list[str], settings: Settings, user_only: UserOnlySettings, repo: Repository
) -> tuple[str, ...]:
    if len(ready) > 1:
        ready = await _best_first(repo, ready)
    if settings.mode != "fusion":
        return tuple(ready)
    if len(ready) > 1:
        return tuple(ready[:_AUTOMATIC_FUSION_SIZE])
    models = [f"{ready[0]}:{model}" for model in await models_of(ready[0], user_only)]
    return tuple(models if len(models) > 1 else ready * _AUTOMATIC_FUSION_SIZE)


async def _best_first(repo: Repository, engines: list[str]) -> list[str]:
    """Sort by statistics, but with one engine that has hardly been tried in second place."""
    known = await engine_stats(repo, _RUNS_CONSIDERED)
    own = {
        name: [one for one in known if EngineSpec.parse(one.engine).name == name]
        for name in engines
    }
    tried = [
        name for name in engines if sum(one.attempts for one in own[name]) >= _NEW_FOR_ATTEMPTS
    ]
    new = [name for name in engines if name not in tried]
    tried.sort(key=lambda name: -max(map(_score, own[name])))
    return [*tried[:1], *new[:1], *tried[1:], *new[1:]]


def _score(stats: EngineStats) -> float:
    return (stats.pass_rate or 0) + (stats.win_rate or 0) - 2 * stats.undone / stats.attempts
