"""The findings, in the order in which a run would meet them."""

from collections.abc import AsyncIterator
from pathlib import Path

from cyberined.cli.doctor import check, fleet, machine
from cyberined.cli.doctor.finding import Finding
from cyberined.config.files import read_user_settings
from cyberined.errors import CyberineError
from cyberined.git.repository import Repository
from cyberined.model.settings import Settings
from cyberined.operations.admission import configured, require_target
from cyberined.operations.damage import damage
from cyberined.workers.temporal import workers_for


async def examine_everything(*, run_check: bool) -> AsyncIterator[Finding]:
    try:
        yield await machine.git()
        user = read_user_settings()
        trust, repo = user.trust, await Repository.discover(Path.cwd())
        for found_damage in await damage(repo):
            yield Finding("problem", "damage", found_damage.problem, f"Run: {found_damage.repair}")
        layer, target = await configured(repo, user, None)
        settings = Settings.model_validate(layer)
        tip = await repo.branch_tip(target) if target else None
        workers = await workers_for(repo, tip, trust) if tip else None
        if tip and workers:
            found = await fleet.on_workers(repo, tip, settings, workers)
            run_check = run_check and found[0].status == "ok"
        else:
            found = await fleet.engines(repo, settings, trust)
            found += [fleet.planner(settings, trust), await machine.sandbox(trust)]
        if trust.temporal and not workers:
            yield Finding("note", "workers", "not used: `temporal.remote` is another project's")
        for finding in (
            *found,
            machine.daemon(repo),
            await machine.hooks(repo),
            machine.disk(repo),
        ):
            yield finding
        target = await require_target(repo, target)
        for finding in await check.trial(
            repo, settings, trust, workers, target, for_real=run_check
        ):
            yield finding
    except CyberineError as error:
        yield Finding("problem", "cannot go on", str(error), error.hint)
