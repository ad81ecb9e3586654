"""`cyberine doctor`: checking the machine, the engines and the check, in the order of a run."""

import os
import posixpath
import re
import secrets
import shutil
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from pathlib import Path
from textwrap import indent

from cyberined.api.adoption import adoption_finding
from cyberined.api.crash_damage import damage
from cyberined.api.daemon_health import daemon_findings
from cyberined.api.findings import Finding
from cyberined.api.installation import HOOKS, is_our_hook, receive_hooks_directory
from cyberined.api.remote_health import following_finding, forge_finding, upstream_finding
from cyberined.api.speed_advice import check_advice, service_advice, speed_advice
from cyberined.config.detect import with_default_check
from cyberined.config.files import read_user_settings
from cyberined.engines.cli_engine import AgentCli
from cyberined.engines.command import AnyCommand
from cyberined.engines.providers import BUILT_IN_PROVIDERS, endpoint_for
from cyberined.engines.registry import (
    cli_for,
    default_clis,
    engine_for,
    login_for,
    require_known,
)
from cyberined.errors import CyberineError
from cyberined.git.command import Git
from cyberined.git.commits import tree_of
from cyberined.git.diff import read_file
from cyberined.git.repository import Repository
from cyberined.git.upstream import upstream_of
from cyberined.lifecycle.admit import require_target
from cyberined.lifecycle.requests import configured
from cyberined.model.engine import CLIS, TEMPORARY, Failure
from cyberined.model.evidence import SuiteResults
from cyberined.model.names import RESULTS, Oid, RunId
from cyberined.model.settings import Settings, Temporal, UserOnlySettings
from cyberined.model.steps import CheckResult, CheckSpec, Setup, StepId
from cyberined.runs.known_results import KnownResults, shared_key
from cyberined.sandbox.choice import find_sandbox
from cyberined.system.files import remove_tree
from cyberined.system.tasks import all_of
from cyberined.text import count, duration, one_line
from cyberined.workers.engine_health import can_start, probe, probe_installed
from cyberined.workers.local import LocalWorker
from cyberined.workers.pauses import paused_engines
from cyberined.workers.temporal import (
    available_capabilities,
    create_dispatcher,
    temporal_settings_for,
)
from cyberined.workers.temporal.protocol import CHECKS, COMMANDS
from cyberined.workspace.pool import Pool, log_directory
from cyberined.workspace.variables import local_model_keys

__all__ = ["Finding", "diagnose"]

_OLDEST_GIT = (2, 39)
_LOW_DISK_BYTES = 2**30
_NO_RUN = RunId("--doctor")  # no run can have this id
_WORKER_ANSWERS_SECONDS = 8


async def _git_finding() -> Finding:
    version = await Git(Path.cwd()).version()
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_GIT:
        return Finding("problem", "git", version, "Install git 2.39 or later.")
    return Finding("ok", "git", version)


async def _sandbox_findings(user_only: UserOnlySettings) -> list[Finding]:
    found = await find_sandbox(user_only)
    is_refused = user_only.sandbox == "required" and not found.confines
    return [
        Finding("problem" if is_refused else "note", *one)
        if one.remedy
        else Finding("ok", one.subject, one.detail)
        for one in await found.assess()
    ]


async def _hooks_finding(repo: Repository) -> Finding:
    directory = await receive_hooks_directory(repo)
    if all(is_our_hook(directory / name) for name in HOOKS):
        return Finding("ok", "hooks", f"installed in {directory}")
    return Finding("note", "hooks", "a push gets no answer at once", "Run `cyberine init`.")


def _disk_finding(repo: Repository) -> Finding:
    used = sum(_sizes(repo.state_dir))
    free = shutil.disk_usage(repo.state_dir if repo.state_dir.exists() else repo.root).free
    worktrees = count(sum(slot.worktree.path.exists() for slot in Pool(repo).slots()), "worktree")
    detail = (
        f"{used / 1e6:.1f} MB in {worktrees} and logs at {repo.state_dir}; {free / 1e9:.1f} GB free"
    )
    if free < _LOW_DISK_BYTES:
        return Finding("problem", "disk", detail, "Free some: `cyberine gc` is a start.")
    return Finding("ok", "disk", detail)


def _sizes(directory: Path) -> Iterator[int]:
    for parent, _, names in os.walk(directory):
        for name in names:
            with suppress(OSError):
                yield Path(parent, name).lstat().st_size


async def _worker_findings(
    repo: Repository, tip: Oid, settings: Settings, workers: Temporal
) -> list[Finding]:
    named = [name for name in settings.named_engines if not settings.command_of(name)]
    available = await available_capabilities(
        workers,
        dict.fromkeys(
            [
                *CLIS,
                *(f"api:{name}" for name in BUILT_IN_PROVIDERS),
                *map(login_for, named),
                COMMANDS,
                CHECKS,
            ]
        ),
    )
    if not available:
        return [Finding("problem", "workers", "none is running", "Start `cyberine worker`.")]
    remedy = "Log in to it on a worker and restart that, or take it out of the fleet."
    missing = (name for name in named if login_for(name) not in available)
    return [
        Finding("ok", "workers", f"they offer {', '.join(available)}"),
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


async def _engine_findings(
    repo: Repository, settings: Settings, user_only: UserOnlySettings
) -> list[Finding]:
    named = settings.named_engines
    findings = await all_of(_finding_on_engine(name, repo, settings, user_only) for name in named)
    others = {
        name: failure
        for name, failure in (await probe_installed(user_only, default_clis())).items()
        if name not in named
    }
    for name, failure in others.items():
        said = failure.detail if failure else "installed and logged in"
        findings.append(Finding("note" if failure else "ok", name, said))
    for name in CLIS:
        cli = cli_for(name)
        if not (cli.probes_login or name in named) and shutil.which(cli.program):
            detail = f"{cli.program} is on PATH, but its login cannot be checked"
            findings.append(Finding("note", name, detail, "To use it, name it in `fleet`."))
    if not (settings.fleet or settings.swarm.fleet or None in others.values()):
        remedy = f"Install one of {', '.join(default_clis())} and log in, or set `fleet`."
        findings.append(Finding("problem", "fleet", "no agent is ready", remedy))
    for pause in paused_engines():
        remedy = f"To try it again now, run `cyberine agents --unpause {pause.engine}`."
        is_problem = pause.kind not in TEMPORARY and (not named or pause.engine in named)
        findings.append(Finding("problem" if is_problem else "note", "paused", str(pause), remedy))
    return findings


async def _finding_on_engine(
    name: str, repo: Repository, settings: Settings, user_only: UserOnlySettings
) -> Finding:
    try:
        require_known(name, settings.engines)
        command = settings.command_of(name)
        engine = engine_for(name, command, user_only, repo.checkout)
    except CyberineError as error:
        return Finding("problem", name, str(error), error.hint)
    if isinstance(engine, AnyCommand):
        program = engine.argv[0]
        if (repo.checkout is None and "/" in program) or await can_start(
            engine, program, user_only
        ):
            return Finding("ok", name, f"the command {program}")
        if found := shutil.which(program):
            remedy = "Move it, or name its directory in `writable`."
            return Finding("problem", name, f"the sandbox hides {found}", remedy)
        missing = f"{engine.argv[0]} is not an executable on PATH ({os.environ.get('PATH')})"
        return Finding("problem", name, missing, "Install it, or fix its `command`.")
    if failure := await probe(engine, user_only):
        return Finding("problem", name, failure.detail, "Fix that, or take it out of the fleet.")
    if isinstance(engine, AgentCli) and not engine.probes_login:
        return Finding("note", name, "it starts, but only a job shows whether it is logged in")
    return Finding("ok", name, "installed and logged in")


def _planner_finding(settings: Settings, user_only: UserOnlySettings) -> Finding:
    variables = [endpoint_for(name, user_only).key_variable for name in BUILT_IN_PROVIDERS]
    if settings.roles.plan:
        return Finding("ok", "planner", settings.roles.plan)
    if present := [name for name in variables if name in local_model_keys(user_only)]:
        return Finding("ok", "planner", f"{present[0]} is set (the key was not tried)")
    remedy = f"For quicker and cheaper plans, set {' or '.join(map(str, variables))}."
    return Finding("note", "planner", "no key, so a fleet engine plans swarms", remedy)


async def _check_findings(
    repo: Repository,
    settings: Settings,
    user_only: UserOnlySettings,
    workers: Temporal | None,
    target: str,
    tip: Oid,
    *,
    run_check: bool,
) -> list[Finding]:
    settings = await with_default_check(repo.git, tip, settings)
    if settings.check is None:
        remedy = await check_advice(repo.git, tip, settings)
        return [Finding("note", "check", "none is set, so nothing lands by itself", remedy)]
    if not run_check:
        return [Finding("note", "check", f"`{settings.check}` was not run")]
    spec = CheckSpec(
        step_id=StepId(run=_NO_RUN, key=secrets.token_hex(12)),
        name="check",
        commit=tip,
        tree=await tree_of(repo.git, tip),
        command=settings.check,
        setup=Setup.of(settings, tip),
        timeout=settings.limits.check_timeout,
        report=settings.check_report,
    )
    here = LocalWorker(repo, user_only, settings.limits.agents, _NO_RUN)
    try:
        if workers is None:
            check = await here.run_check(spec)
            # A failure is not kept for runs, as the user is about to fix its cause.
            if check.ok and check.tests:
                KnownResults(repo).put(shared_key(spec.tree, settings), check)
            return [_finding_on_check("check", check, target, _keep_log(repo, check))]
        short_wait = workers.model_copy(update={"worker_timeout": _WORKER_ANSWERS_SECONDS})
        remote = create_dispatcher(here, short_wait, tip, tip)
        names = await remote.workers()
        checks = await all_of(remote.check_on(name, spec) for name in names)
        return [
            _finding_on_check(f"check on {name}", check, target)
            for name, check in zip(names, checks, strict=True)
        ]
    finally:
        remove_tree(log_directory(repo, _NO_RUN))
        await repo.delete_refs(await repo.refs(f"{RESULTS}{_NO_RUN}/"))


def _keep_log(repo: Repository, check: CheckResult) -> Path | None:
    """Keep a failed check's log until the next one, as the result has only the end of it."""
    kept = repo.state_dir / "doctor.log"
    kept.unlink(missing_ok=True)
    log = next(log_directory(repo, _NO_RUN).glob("*.log"), None)
    return log.replace(kept) if log and not check.ok else None


def _finding_on_check(
    subject: str, check: CheckResult | Failure, target: str, log: Path | None = None
) -> Finding:
    if isinstance(check, Failure):
        return Finding("problem", subject, check.detail, "Start that worker, or look at its log.")
    if not check.ok:
        return _finding_on_failed_check(subject, check, target, log)
    passes = f"passes in a fresh worktree of {target} in {duration(check.seconds)}"
    if check.tests and not check.tests.executed:
        remedy = "Any change would pass it. Set `check` to the command that runs your tests."
        return Finding("problem", subject, f"{passes}, but runs no test", remedy)
    passes += f": {_counts(check.tests)}" if check.tests else ""
    if check.rewritten:
        detail = f"{passes}, but `install`, `setup` or the check changes tracked files"
        return Finding("note", subject, detail, "Commit those changes, or the first result will.")
    if check.tests:
        return Finding("ok", subject, passes)
    return Finding(
        "note",
        subject,
        f"{passes}, but it is not known to run any test",
        "Only its exit code counts. If it runs tests, have it write JUnit XML and name that in "
        "`check_report`, so that a deleted or flaky test is noticed.",
    )


def _counts(tests: SuiteResults) -> str:
    others = ((len(tests.failed), "failed"), (len(tests.skipped), "skipped"))
    passed = f"{count(len(tests.passed), 'test')} passed"
    return ", ".join([passed, *(f"{number} {how}" for number, how in others if number)])


def _finding_on_failed_check(
    subject: str, check: CheckResult, target: str, log: Path | None
) -> Finding:
    lines = [check.output.rstrip() or "(it printed nothing)"]
    if check.tests:
        lines += ["", _counts(check.tests)]
        lines += (
            f"failed: {one_line(test.name, 300)}: {one_line(test.message, 300)}"
            for test in check.failed_tests
        )
    lines += [f"The whole output is in {log}"] if log else []
    return Finding(
        "problem",
        subject,
        f"in a fresh worktree of {target}, {check.phrase()}:\n"
        + indent("\n".join(lines), " " * 10),
        (f"{one_line(check.hint, 1000)} " if check.hint else "")
        + "If it passes in your checkout, it needs `install` or `setup`, a file named in "
        ".worktreeinclude, a directory named in `writable`, or on a worker a tool.",
    )


async def diagnose(directory: Path, *, run_check: bool) -> AsyncIterator[Finding]:
    try:
        yield await _git_finding()
        user = read_user_settings()
        user_only, repo = user.user_only, await Repository.discover(directory)
        for found_damage in await damage(repo):
            yield Finding("problem", "damage", found_damage.problem, f"Run: {found_damage.repair}")
        layer, target = await configured(repo, user, None)
        settings = Settings.model_validate(layer)
        on_upstream = upstream_tip = None
        if target:
            on_upstream, upstream_tip = await upstream_finding(
                repo, target, proposes=settings.pull_request
            )
        tip = upstream_tip or (await repo.branch_tip(target) if target else None)
        workers = await temporal_settings_for(repo, tip, user_only) if tip else None
        if tip and workers:
            found = await _worker_findings(repo, tip, settings, workers)
            run_check = run_check and found[0].status == "ok"
        else:
            found = await _engine_findings(repo, settings, user_only)
            found += [_planner_finding(settings, user_only), *await _sandbox_findings(user_only)]
        if user_only.temporal and not workers:
            yield Finding("note", "workers", "not used: `temporal.remote` is another project's")
        on_forge = await forge_finding(repo, target, settings, user_only)
        found += filter(None, (await adoption_finding(repo) or on_upstream, on_forge))
        found += filter(None, [await following_finding(repo)])
        found += [finding async for finding in daemon_findings(repo)]
        for finding in (*found, await _hooks_finding(repo), _disk_finding(repo)):
            yield finding
        if upstream_tip:
            target = f"{await upstream_of(repo)}/{target}"
        else:
            target = await require_target(repo, target)
        assert tip
        reaches_the_machine = user_only.network == "host" or user_only.host_ports
        if not reaches_the_machine and (advice := await service_advice(repo.git, tip, settings)):
            yield advice
        async for finding in speed_advice(repo.git, tip, settings, builds_here=not workers):
            yield finding
        for finding in await _check_findings(
            repo, settings, user_only, workers, target, tip, run_check=run_check
        ):
            yield finding
    except CyberineError as error:
        yield Finding("problem", "cannot go on", str(error), error.hint)
