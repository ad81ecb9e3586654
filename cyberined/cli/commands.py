"""The commands on runs. Each converts its arguments, calls `Client`, and prints the result."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import cyberined
from cyberined.cli.output import print_json, print_result
from cyberined.errors import CyberineError, UsageError
from cyberined.lazy import lazy_import
from cyberined.text import abbreviate_list, count

if TYPE_CHECKING:
    import asyncio

    from cyberined.cli import foreground
    from cyberined.cli.views import run_detail, run_list
    from cyberined.model import options
else:  # `--help` needs none of these
    asyncio = lazy_import("asyncio")
    foreground = lazy_import("cyberined.cli.foreground")
    run_detail = lazy_import("cyberined.cli.views.run_detail")
    run_list = lazy_import("cyberined.cli.views.run_list")
    options = lazy_import("cyberined.model.options")


async def _open(run: str | None = None) -> "cyberined.Client":
    client = await cyberined.Client.open()
    if run is not None:
        await client.fetch_if_unknown(run)
    return client


def _complete_id(start: str) -> list[str]:
    async def run_ids() -> list[str]:
        return await (await _open()).run_ids()

    try:
        return [run_id for run_id in asyncio.run(run_ids()) if run_id.startswith(start)]
    except CyberineError:
        return []


_ID_HELP = "A run's id, or any unique start of it."
Id = Annotated[str, Argument(metavar="ID", help=_ID_HELP, autocompletion=_complete_id)]
Ids = Annotated[list[str], Argument(metavar="ID...", help=_ID_HELP, autocompletion=_complete_id)]
OptionalId = Annotated[
    str | None,
    Argument(metavar="[ID]", help=f"{_ID_HELP} Default: the latest.", autocompletion=_complete_id),
]
Name = Annotated[str, Argument(metavar="NAME", help="A candidate, as `show` lists it.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Text = str | None


async def run(
    words: Annotated[list[str] | None, Argument(metavar="[TASK]", help="What to do.")] = None,
    file: Annotated[
        Path | None,
        Option("-F", "--file", metavar="FILE", help="Read the task from a file; - is stdin."),
    ] = None,
    each: Annotated[
        bool, Option("--each", help="Queue a run for each open item of the Markdown list.")
    ] = False,
    issue: Annotated[
        int | None, Option(metavar="N", min=1, help="Take the task from the forge's issue.")
    ] = None,
    attach: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="An image or a document for the agents. May be repeated."),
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
    repairs: Annotated[
        Text, Option(metavar="N", help="Further turns for work that falls short.")
    ] = None,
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
    priority: Annotated[Text, Option(metavar="N", help="In the queue, higher goes first.")] = None,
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

    task = words[0] if words else None
    if words and len(words) > 1:
        raise UsageError("the task is more than one argument", hint="Put it in quotes.")
    if first and ladder:
        raise UsageError("--first and --ladder are two ways to race", hint="Drop one.")
    if dry_run and remote:
        raise UsageError("a dry run is made here, not in a remote", hint="Drop one flag.")
    if autopilot and ((mode or "fusion").strip().lower() != "fusion" or land is False or manual):
        raise UsageError("--autopilot is --mode fusion --land", hint="Drop the flag that differs.")
    if each and (run_id or issue or plan):
        raise UsageError("--each makes many runs", hint="Drop --id, --issue and --plan.")
    if issue and (task or file):
        raise UsageError("the task is given twice", hint="With --issue, give no other.")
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
        options.PRIORITY: ("--priority", priority),
        options.BUDGET: ("--budget", budget),
        options.REPAIRS: ("--repairs", repairs),
        options.TIMEOUT: ("--timeout", timeout),
    }
    chosen = options.from_variables(os.environ) | options.from_flags(flags)
    client = await _open()
    like = await foreground.request_with(client, chosen, plan, split_by, after or [], attach or [])
    if each:
        text, source = await foreground.read_backlog(client.repo, task, file)
        await foreground.submit_each(
            client, text, source, like, remote, dry_run=dry_run, as_json=as_json
        )
        return 0
    if issue:
        request = await client.request_from_issue(issue, like)
    else:
        request = replace(like, task=await foreground.read_task(client.repo, task, file))
    if dry_run:
        run_detail.print_preview(await client.preview(request), as_json=as_json)
    elif background:
        await foreground.submit(client, request, run_id, remote, as_json=as_json)
    else:
        return await foreground.run(client, request, run_id, remote, as_json=as_json)
    return 0


async def status(
    everything: Annotated[bool, Option("--all", help="Not only the latest.")] = False,
    watch: Annotated[
        bool, Option("--watch", help="Keep it live, with the agents at work.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """List the runs."""
    client = await _open()
    if as_json:
        print_json([summary.to_json() for summary in await client.list_runs()])
    elif watch:
        await run_list.watch_status(client)
    else:
        run_list.print_status(await client.list_runs(None if everything else run_list.RECENT_RUNS))


async def show(run: OptionalId = None, as_json: AsJson = False) -> None:
    """Show one run: its plan or candidates, its verdict, and what to do next."""
    client = await _open(run)
    report = await client.get(run, with_position=True)
    if as_json:
        print_json(report.to_json())
    else:
        await run_detail.print_details(client, report)


async def logs(
    run: OptionalId = None,
    follow: Annotated[bool, Option("-f", "--follow", help="Go on until the run ends.")] = False,
    raw: Annotated[bool, Option("--raw", help="Print the agent CLIs' own output.")] = False,
    as_json: AsJson = False,
) -> None:
    """Print what a run's agents said and did, and what its checks printed."""
    client = await _open(run)
    await run_detail.print_logs(
        client, (await client.get(run)).id, follow=follow, raw=raw, as_json=as_json
    )


async def diff(
    run: OptionalId = None,
    name: Annotated[Text, Argument(metavar="[NAME]", help="A candidate, a chunk or a job.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show a run's result, one candidate or chunk, or all candidates as a table."""
    client = await _open(run)
    await run_detail.print_diff(client, await client.get(run), name, as_json=as_json)


async def agents(
    unpause: Annotated[
        Text, Option(metavar="ENGINE", help="Call a paused engine again from now on.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List the runs in progress, the agents at work in each, and any paused engine."""
    client = await _open()
    if unpause:
        client.unpause(unpause)
    await run_list.print_agents(client, as_json=as_json)


async def stats(as_json: AsJson = False) -> None:
    """Show how each engine has done in this repository's contests."""
    found = await (await _open()).stats()
    if as_json:
        print_json([one._asdict() for one in found])
    else:
        run_list.print_stats(found)


async def wait(runs: Ids, as_json: AsJson = False) -> int:
    """Follow runs until each ends or needs you, and exit as `run` would."""
    return await foreground.watch_all(await _open(), runs, as_json=as_json)


async def pick(
    run: Id,
    name: Name,
    force: Annotated[bool, Option("--force", help="Even if it fails the check.")] = False,
    as_json: AsJson = False,
) -> int:
    """Choose a candidate yourself, and go on to the landing."""
    return await foreground.execute(
        cyberined.Pick.of(run=run, name=name, force=force), as_json=as_json
    )


async def judge(run: Id, as_json: AsJson = False) -> int:
    """Have the judge choose, and go on to the landing."""
    return await foreground.execute(cyberined.Judge.of(run=run), as_json=as_json)


async def synthesize(run: Id, as_json: AsJson = False) -> int:
    """Have the candidates blended, and go on to the landing."""
    return await foreground.execute(cyberined.Synthesize.of(run=run), as_json=as_json)


async def tell(
    run: Id,
    words: Annotated[
        list[str], Argument(metavar="[NAME] TEXT", help="The text, after a candidate if need be.")
    ],
    as_json: AsJson = False,
) -> int:
    """Answer a run's question, or ask for more. After a landing, this starts a new run."""
    if len(words) > 2:
        raise UsageError("the text is more than one argument", hint="Put it in quotes.")
    name = words[0] if words[1:] else None
    return await foreground.execute(
        cyberined.Tell.of(run=run, name=name, text=words[-1]), as_json=as_json
    )


async def land(
    runs: Ids,
    message: Annotated[
        list[str] | None,
        Option("-m", "--message", metavar="TEXT", help="The commit's message; each a paragraph."),
    ] = None,
    take: Annotated[
        Text,
        Option(metavar="WHICH", help="Of the files left out: ignored (the default), all or none."),
    ] = None,
    force: Annotated[
        bool, Option("--force", help="Skip the check and the hooks; the verdict says so.")
    ] = False,
    as_json: AsJson = False,
) -> int:
    """Merge each result with its target, check the merge, and land it."""
    text = "\n\n".join(message) if message else None
    if text and len(runs) > 1:
        raise UsageError("a message is for one run", hint="Land them one by one.")
    commands = [cyberined.Land.of(run=run, force=force, take=take, message=text) for run in runs]
    return await foreground.execute_all(commands, as_json=as_json)


async def apply(run: Id, as_json: AsJson = False) -> None:
    """Put a result into your working tree, uncommitted."""
    client = await _open(run)
    paths = await client.apply(run)
    applied = f"applied {count(len(paths), 'file')}, uncommitted: {abbreviate_list(paths)}"
    words = applied if paths else "nothing to apply: your files hold all of the result"
    print_result(as_json, {"id": (await client.get(run)).id, "applied": paths}, words)


async def undo(
    run: Id,
    force: Annotated[bool, Option("--force", help="Skip the check and the hooks.")] = False,
    as_json: AsJson = False,
) -> None:
    """Revert a landing with a new commit."""
    await foreground.execute(cyberined.Undo.of(run=run, force=force), as_json=as_json)


async def cancel(runs: Ids, as_json: AsJson = False) -> int:
    """Stop runs and their agents. All work so far is kept."""
    return await foreground.cancel_all(runs, as_json=as_json)


async def resume(
    run: Id,
    check: Annotated[Text, Option(metavar="CMD", help="Go on with this check.")] = None,
    budget: Annotated[Text, Option(metavar="USD", help="The run's new total.")] = None,
    as_json: AsJson = False,
) -> int:
    """Go on with an interrupted run, or try a failed step again."""
    check = options.from_variables(os.environ).get(options.CHECK) if check is None else check
    return await foreground.execute(
        cyberined.Resume.of(run=run, check=check, budget=budget), as_json=as_json
    )


async def sync(
    remote: Annotated[
        Text, Argument(metavar="[REMOTE]", help="Default: the last used, or origin.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Fetch a remote's runs, results and notes, to read them here."""
    changed = await (await _open()).sync(remote)
    words = f"fetched {count(len(changed), 'run')}: {abbreviate_list(changed)}"
    print_result(as_json, {"fetched": changed}, words if changed else "nothing new")


COMMANDS = (
    *(run, status, show, logs, diff, agents, stats, wait),
    *(pick, judge, synthesize, tell, land, apply, undo, cancel, resume, sync),
)
