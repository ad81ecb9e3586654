"""The `run` command and its options."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cyberined.cli.common import AsJson, repository
from cyberined.errors import UsageError

Text = str | None


async def run(
    words: Annotated[list[str] | None, Argument(metavar="[TASK]", help="What to do.")] = None,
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
    squash: Annotated[
        bool | None,
        Option("--squash/--no-squash", help="Land as one commit, or a merge.", show_default=False),
    ] = None,
    autopilot: Annotated[bool, Option("--autopilot", help="--mode fusion --land")] = False,
    manual: Annotated[
        bool, Option("--manual", help="Choose among the candidates yourself.")
    ] = False,
    first: Annotated[
        bool, Option("--first", help="The first clean pass wins; stop the rest.")
    ] = False,
    ladder: Annotated[
        bool, Option("--ladder", help="One engine at a time, until one passes.")
    ] = False,
    budget: Annotated[Text, Option(metavar="USD", help="Start no job once this is spent.")] = None,
    timeout: Annotated[Text, Option(metavar="20m", help="For each implementing agent.")] = None,
    plan: Annotated[
        Path | None, Option(metavar="FILE", help="A swarm's plan: JSON or TOML.")
    ] = None,
    split_by: Annotated[
        Text, Option(metavar="GLOB", help="A swarm over these files, by size.")
    ] = None,
    after: Annotated[
        list[str] | None,
        Option(metavar="ID", help="Start once that run has landed. May be repeated."),
    ] = None,
    pr: Annotated[bool, Option("--pr", help="Open a pull request instead of landing.")] = False,
    remote: Annotated[
        Text, Option(metavar="NAME", help="Run it in that remote repository.")
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print the plan; let no agent edit.")
    ] = False,
    background: Annotated[
        bool, Option("--bg", help="Leave it to the daemon; print the id.")
    ] = False,
    as_json: AsJson = False,
) -> int:
    """Have agents carry out a task, check the result, and land it."""
    from cyberined.cli import submit
    from cyberined.cli.submit import read_task
    from cyberined.config.files import read_plan
    from cyberined.model import options
    from cyberined.model.request import Request

    task = words[0] if words else None
    if words and len(words) > 1:
        raise UsageError("the task is more than one argument", hint="Put it in quotes.")
    if first and ladder:
        raise UsageError("--first and --ladder are two ways to race", hint="Drop one.")
    if dry_run and remote:
        raise UsageError("a dry run is made here, not in a remote", hint="Drop one flag.")
    if autopilot and ((mode or "fusion").strip().lower() != "fusion" or land is False or manual):
        raise UsageError("--autopilot is --mode fusion --land", hint="Drop the flag that differs.")
    flags = {
        options.MODE: (
            "--mode",
            "fusion" if autopilot else mode or ("swarm" if plan or split_by else None),
        ),
        options.FLEET: ("--fleet", fleet),
        options.CHECK: ("--check", check),
        options.TARGET: ("--target", target),
        options.LAND: ("--land", {True: "always", False: "never", None: None}[autopilot or land]),
        options.LANDING: ("--squash", {True: "squash", False: "merge", None: None}[squash]),
        options.MANUAL: ("--manual", "true" if manual else None),
        options.PULL_REQUEST: ("--pr", "true" if pr else None),
        options.RACE: ("--first", "first" if first else "ladder" if ladder else None),
        options.BUDGET: ("--budget", budget),
        options.TIMEOUT: ("--timeout", timeout),
    }
    chosen = options.from_variables(os.environ) | options.from_flags(flags)
    repo, given_plan = await repository(), read_plan(plan) if plan else None
    task = await read_task(repo, task, file)
    request = Request(task, chosen, given_plan, split_by, tuple(after or ()))
    if dry_run:
        return await submit.preview(repo, request, as_json=as_json)
    if remote:
        return await submit.run_remote(repo, remote, request, run_id, background, as_json=as_json)
    return await submit.run_local(repo, request, run_id, background, as_json=as_json)
