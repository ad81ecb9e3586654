"""Looking over all that a run needs."""

import os
import re
import secrets
import shutil
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from cyberined.config.files import read_user_settings
from cyberined.config.project import with_default_check
from cyberined.daemon.presence import is_served
from cyberined.engines.api.providers import BUILT_IN, endpoint_for
from cyberined.engines.catalog import CLIS, engine_for, login_for, require_known
from cyberined.engines.command import CommandEngine
from cyberined.errors import CyberineError
from cyberined.git.command import Git
from cyberined.git.history import tree_of
from cyberined.git.repository import Repository
from cyberined.model.engine import EngineSpec
from cyberined.model.ids import RunId
from cyberined.model.orders import CheckOrder, Setup, Ticket
from cyberined.model.settings import Settings, Temporal, Trust
from cyberined.operations.admission import configured, require_target
from cyberined.operations.initialisation import HOOKS, is_our_hook, receive_hooks_folder
from cyberined.system.folders import remove_tree
from cyberined.system.tasks import all_of
from cyberined.text import count, duration
from cyberined.workers.environment import keys_here
from cyberined.workers.health import paused_engines
from cyberined.workers.local import LocalWorker
from cyberined.workers.logs import log_folder
from cyberined.workers.pool import Pool
from cyberined.workers.probing import probe, probe_installed
from cyberined.workers.sandbox import sandbox_trouble
from cyberined.workers.temporal import dispatcher, on_offer, workers_for
from cyberined.workers.temporal.messages import CHECKS, COMMANDS

_OLDEST_GIT = (2, 39)
_LOW_DISK_BYTES = 2**30
_NO_RUN = RunId("--doctor")  # no run can have this id


class Finding(NamedTuple):
    status: Literal["ok", "note", "problem"]
    subject: str
    detail: str
    remedy: str | None = None

    def in_words(self) -> str:
        line = f"{self.status:<8}{self.subject}: {self.detail}"
        return f"{line}\n{'':<8}→ {self.remedy}" if self.remedy else line


async def examine_everything(*, run_check: bool) -> AsyncIterator[Finding]:
    try:
        yield await _git()
        user = read_user_settings()
        repo = await Repository.discover(Path.cwd())
        layer, target = await configured(repo, user, None)
        settings = Settings.model_validate(layer)
        tip = await repo.branch_tip(target) if target else None
        workers = await workers_for(repo, tip, user.trust) if tip else None
        if workers:
            for finding in await _workers(settings, workers):
                yield finding
        else:
            if user.trust.temporal:
                yield Finding("note", "workers", "not used: `temporal.remote` is another project's")
            for finding in await _engines(repo, settings, user.trust):
                yield finding
            yield _planner(settings, user.trust)
            yield await _sandbox(user.trust)
        yield _daemon(repo)
        yield await _hooks(repo)
        yield _disk(repo)
        target = await require_target(repo, target)
        yield await _check(repo, settings, user.trust, workers, target, for_real=run_check)
    except CyberineError as error:
        yield Finding("problem", "cannot go on", str(error), error.hint)


async def _git() -> Finding:
    version = await Git(Path.cwd()).text("version")
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_GIT:
        return Finding("problem", "git", version, "Install git 2.39 or later.")
    return Finding("ok", "git", version)


async def _workers(settings: Settings, workers: Temporal) -> list[Finding]:
    named = [
        name
        for name in settings.named_engines
        if EngineSpec.parse(name).name not in settings.engines
    ]
    offered = await on_offer(
        workers, dict.fromkeys([*CLIS, *map(login_for, named), COMMANDS, CHECKS])
    )
    if not offered:
        return [Finding("problem", "workers", "none is running", "Start `cyberine worker`.")]
    remedy = "Log in to it on a worker and restart that, or take it out of the fleet."
    missing = (name for name in named if login_for(name) not in offered)
    return [
        Finding("ok", "workers", f"they offer {', '.join(offered)}"),
        *(Finding("problem", name, "no worker offers it", remedy) for name in missing),
    ]


async def _unheard(event: str) -> None:
    """A check outside any run has no timeline."""


async def _engines(repo: Repository, settings: Settings, trust: Trust) -> list[Finding]:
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
        findings.append(Finding("problem", "paused", health.in_words(), remedy))
    return findings


async def _engine(name: str, repo: Repository, settings: Settings, trust: Trust) -> Finding:
    try:
        require_known(name, settings.engines)
        command = settings.engines.get(EngineSpec.parse(name).name)
        engine = engine_for(name, command, trust, repo.checkout)
    except CyberineError as error:
        return Finding("problem", name, str(error), error.hint)
    if isinstance(engine, CommandEngine):
        if shutil.which(engine.argv[0]) or (repo.checkout is None and "/" in engine.argv[0]):
            return Finding("ok", name, f"the command {engine.argv[0]}")
        missing = f"{engine.argv[0]} is not an executable on PATH ({os.environ.get('PATH')})"
        return Finding("problem", name, missing, "Install it, or mend its `command`.")
    if failure := await probe(engine, trust):
        return Finding("problem", name, failure.detail, "Mend that, or take it out of the fleet.")
    return Finding("ok", name, "installed and logged in")


def _planner(settings: Settings, trust: Trust) -> Finding:
    variables = [endpoint_for(name, trust).key_variable for name in BUILT_IN]
    if settings.roles.plan:
        return Finding("ok", "planner", settings.roles.plan)
    if present := [name for name in variables if name in keys_here(trust)]:
        return Finding("ok", "planner", f"{present[0]} is set (the key was not tried)")
    remedy = f"For quicker and cheaper plans, set {' or '.join(map(str, variables))}."
    return Finding("note", "planner", "no key, so a fleet engine plans swarms", remedy)


async def _sandbox(trust: Trust) -> Finding:
    trouble = 'it is set to "off"' if trust.sandbox == "off" else await sandbox_trouble()
    if trouble is None:
        return Finding("ok", "sandbox", "on; reading most files and the network stay open")
    return Finding(
        "problem" if trust.sandbox == "required" else "note",
        "sandbox",
        f"none, as {trouble}. Agents and checks can read and write whatever you can, your checkout "
        "and credentials included. Your branches, stash and git config are guarded against "
        "accidents only",
        'Install bubblewrap, and leave sandbox = "auto".',
    )


def _daemon(repo: Repository) -> Finding:
    if is_served(repo):
        return Finding("ok", "daemon", "serving this repository")
    remedy = "Run `cyberined`, or `cyberine service install`."
    return Finding("note", "daemon", "none, so pushed requests wait; `run` needs none", remedy)


async def _hooks(repo: Repository) -> Finding:
    folder = await receive_hooks_folder(repo)
    if all(is_our_hook(folder / name) for name in HOOKS):
        return Finding("ok", "hooks", f"installed in {folder}")
    return Finding("note", "hooks", "a push gets no answer at once", "Run `cyberine init`.")


def _disk(repo: Repository) -> Finding:
    used = sum(_sizes(repo.state_dir))
    free = shutil.disk_usage(repo.state_dir if repo.state_dir.exists() else repo.root).free
    worktrees = count(sum(slot.worktree.path.exists() for slot in Pool(repo).slots()), "worktree")
    detail = (
        f"{used / 1e6:.1f} MB in {worktrees} and logs at {repo.state_dir}; {free / 1e9:.1f} GB free"
    )
    if free < _LOW_DISK_BYTES:
        return Finding("problem", "disk", detail, "Free some: `cyberine gc` is a start.")
    return Finding("ok", "disk", detail)


def _sizes(folder: Path) -> Iterator[int]:
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                yield Path(parent, name).lstat().st_size


async def _check(
    repo: Repository,
    settings: Settings,
    trust: Trust,
    workers: Temporal | None,
    target: str,
    *,
    for_real: bool,
) -> Finding:
    tip = await repo.branch_tip(target)
    assert tip
    settings = await with_default_check(repo.git, tip, settings)
    if settings.check is None:
        remedy = "Set `check` in cyberine.toml; `cyberine init` suggests one."
        return Finding("note", "check", "none is set, so nothing lands by itself", remedy)
    if not for_real:
        return Finding("note", "check", f"`{settings.check}` was not run")
    order = CheckOrder(
        ticket=Ticket(run=_NO_RUN, key=secrets.token_hex(12)),
        name="check",
        commit=tip,
        tree=await tree_of(repo.git, tip),
        command=settings.check,
        setup=Setup.of(settings),
        timeout=settings.limits.check_timeout,
    )
    here = LocalWorker(repo, trust, settings.limits.agents, _NO_RUN)
    worker = dispatcher(here, workers, tip, tip, _unheard) if workers else here
    check = await worker.run_check(order)
    remove_tree(log_folder(repo, _NO_RUN))
    if check.ok:
        return Finding(
            "ok", "check", f"passes in a fresh worktree of {target} in {duration(check.seconds)}"
        )
    return Finding(
        "problem",
        "check",
        f"in a fresh worktree of {target}, {check.phrase()}: {check.last_words}",
        "If it passes in your checkout, it needs `setup`, a file named in .worktreeinclude, "
        "or a folder named in `writable`.",
    )
