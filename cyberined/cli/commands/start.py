"""`run`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cyberined.cli.output import say, tell
from cyberined.cli.wiring import AsJson, repository
from cyberined.errors import UsageError

Text = str | None


async def run(
    task: Annotated[Text, Argument(metavar="[TASK]", help="What to do, in your words.")] = None,
    file: Annotated[
        Path | None,
        Option("-F", "--file", metavar="FILE", help="Read the task from a file; - is stdin."),
    ] = None,
    mode: Annotated[
        Text, Option("--mode", metavar="MODE", help="compete, swarm or fusion.")
    ] = None,
    fleet: Annotated[Text, Option(metavar="A,B", help="The engines: NAME or NAME:MODEL.")] = None,
    check: Annotated[Text, Option(metavar="CMD", help="Exit 0 lets a result land.")] = None,
    target: Annotated[Text, Option(metavar="BRANCH", help="Default: the current one.")] = None,
    run_id: Annotated[Text, Option("--id", metavar="ID", help="Name the run.")] = None,
    land: Annotated[
        bool | None,
        Option("--land/--no-land", help="Land despite doubts, or never.", show_default=False),
    ] = None,
    autopilot: Annotated[bool, Option("--autopilot", help="--mode fusion --land")] = False,
    manual: Annotated[
        bool, Option("--manual", help="Choose among the candidates yourself.")
    ] = False,
    timeout: Annotated[Text, Option(metavar="20m", help="For each implementing agent.")] = None,
    plan: Annotated[
        Path | None, Option(metavar="FILE", help="A swarm's plan: JSON or TOML.")
    ] = None,
    background: Annotated[
        bool, Option("--bg", help="Leave it to the daemon; print the id.")
    ] = False,
    as_json: AsJson = False,
) -> int:
    """Have agents carry out a task, check the result, and land it."""
    from cyberined.cli.foreground import attend, report_outcome
    from cyberined.cli.task_input import read_task
    from cyberined.config.files import read_plan
    from cyberined.daemon.presence import daemon_log, ensure_daemon
    from cyberined.git.command import Git
    from cyberined.model import options
    from cyberined.model.request import Request
    from cyberined.operations.control import resume
    from cyberined.operations.driver import drive
    from cyberined.operations.submission import draft, has_uncommitted_changes
    from cyberined.runs.wheel import wheel

    if autopilot and ((mode or "fusion").strip().lower() != "fusion" or land is False or manual):
        raise UsageError("--autopilot is --mode fusion --land", hint="Drop the flag that differs.")
    flags = {
        options.MODE: ("--mode", "fusion" if autopilot else mode or ("swarm" if plan else None)),
        options.FLEET: ("--fleet", fleet),
        options.CHECK: ("--check", check),
        options.TARGET: ("--target", target),
        options.LAND: ("--land", {True: "always", False: "never", None: None}[autopilot or land]),
        options.MANUAL: ("--manual", "true" if manual else None),
        options.TIMEOUT: ("--timeout", timeout),
    }
    chosen = options.from_variables(os.environ) | options.from_flags(flags)
    request = Request(read_task(task, file), chosen, read_plan(plan) if plan else None)
    repo, here = await repository(), Git(Path.cwd())
    drafted = await draft(repo, here, request, run_id)
    if await has_uncommitted_changes(here):
        tell("note: uncommitted changes are not part of the request; agents will not see them")

    if background:
        journal = await drafted.submit()
        if await ensure_daemon(repo):
            tell(f"started a daemon, which logs to {daemon_log(repo)}")
        if as_json:
            return await report_outcome(journal, as_json=True)
        say(journal.run.id)
        return 0
    async with wheel(repo, drafted.run.id) as taken:
        journal = await drafted.submit()
        tell(f"run {journal.run.id}: {journal.run.mode}")
        return await attend(journal, drive(journal) if taken else resume(journal), as_json=as_json)
