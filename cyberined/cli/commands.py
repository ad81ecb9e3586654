"""The commands that start and steer runs. Each calls `Client`, and prints the result."""

import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import cyberined
from cyberined.cli.arguments import (
    AsJson,
    Id,
    Ids,
    InBackground,
    InstallOrUninstall,
    Name,
    Text,
    open_client,
)
from cyberined.cli.output import print_err, print_out, print_result
from cyberined.errors import UsageError
from cyberined.lazy import lazy_imports
from cyberined.text import abbreviate_list, count

with lazy_imports():  # `--help` needs none of these
    from cyberined.cli import backlog as backlog_view
    from cyberined.cli import foreground, plan_command
    from cyberined.cli import shell as shell_view
    from cyberined.cli.views import run_detail
    from cyberined.config import files
    from cyberined.model import check_reply, options


async def run(
    words: Annotated[list[str] | None, Argument(metavar="[TASK]", help="What to do.")] = None,
    file: Annotated[
        Path | None,
        Option("-F", "--file", metavar="FILE", help="Read the task from a file; - is stdin."),
    ] = None,
    each: Annotated[bool, Option("--each", help="Run a Markdown list as a backlog.")] = False,
    order: Annotated[
        Text, Option(metavar="HOW", help="A backlog's order: planned, list or any.")
    ] = None,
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
    create_target: Annotated[
        bool, Option("--create-target", help="Make that branch, from the current one.")
    ] = False,
    dirty: Annotated[
        bool, Option("--dirty", help="Start from your uncommitted work, and land it too.")
    ] = False,
    run_id: Annotated[
        Text, Option("--id", metavar="ID", help="Name the run, or the backlog.")
    ] = None,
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
    total_budget: Annotated[
        Text, Option(metavar="USD", help="The same for all items of a backlog together.")
    ] = None,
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
    bg: InBackground = False,
    as_json: AsJson = False,
) -> int:
    """Have agents carry out a task, check the result, and land it."""

    task = words[0] if words else None
    if words and len(words) > 1:
        raise UsageError("the task is more than one argument", hint="Put it in quotes.")
    if dry_run and remote:
        raise UsageError("a dry run is made here, not in a remote", hint="Drop one flag.")
    if each and (issue or plan):
        raise UsageError("--each makes many runs", hint="Drop --issue and --plan.")
    if (order or total_budget) and not (each or issue):
        raise UsageError("--order and --total-budget are for a backlog", hint="Add --each.")
    if create_target and not target:
        raise UsageError("--create-target needs a name", hint="Give it with --target.")
    if issue and (task or file):
        raise UsageError("the task is given twice", hint="With --issue, give no other.")
    flags = (
        ("--mode", options.MODE, mode or None),
        (
            "--plan" if plan else "--split-by",
            options.MODE,
            "swarm" if (plan or split_by) and not mode else None,
        ),
        ("--fleet", options.FLEET, fleet),
        ("--check", options.CHECK, check),
        ("--target", options.TARGET, target),
        ("--land", options.LAND, "always" if land else None),
        ("--no-land", options.LAND, "never" if land is False else None),
        ("--squash", options.LANDING, {True: "squash", False: "merge", None: None}[squash]),
        ("--manual", options.MANUAL, "true" if manual else None),
        ("--pr", options.PULL_REQUEST, "true" if pr else None),
        ("--first", options.RACE, "first" if first else None),
        ("--ladder", options.RACE, "ladder" if ladder else None),
        ("--priority", options.PRIORITY, priority),
        ("--budget", options.BUDGET, budget),
        ("--total-budget", options.TOTAL_BUDGET, total_budget),
        ("--order", options.ORDER, order),
        ("--repairs", options.REPAIRS, repairs),
        ("--timeout", options.TIMEOUT, timeout),
    )
    chosen = options.from_choices(
        map(options.Choice._make, flags), os.environ, autopilot="--autopilot" if autopilot else None
    )
    client = await open_client()
    like = cyberined.Request(
        "Task",  # which is filled in below
        chosen,
        files.read_plan(plan) if plan else None,
        split_by,
        tuple(after or ()),
        files=tuple(attach or ()),
        dirty=dirty,
        create_target=create_target,
    )
    if not dirty:
        await foreground.note_uncommitted_changes(client)
    if each:
        text = await foreground.read_task(client.repo, task, file)
        await backlog_view.give(
            client, text, like, run_id, file, remote, dry_run=dry_run, as_json=as_json
        )
        return 0
    if issue:
        request = await client.request_from_issue(issue, like)
        if (order or total_budget) and not request.each:
            raise UsageError(f"#{issue} is no epic", hint="Drop --order and --total-budget.")
    else:
        request = replace(like, task=await foreground.read_task(client.repo, task, file))
    if dry_run and request.each:
        await backlog_view.give(
            client, request.task, request, None, None, None, dry_run=True, as_json=as_json
        )
    elif dry_run:
        run_detail.print_preview(await client.preview(request), as_json=as_json)
    elif bg:
        await foreground.submit(client, request, run_id, remote, as_json=as_json)
    else:
        return await foreground.run(client, request, run_id, remote, as_json=as_json)
    return 0


async def plan(
    words: Annotated[list[str] | None, Argument(metavar="[TASK]", help="What to plan.")] = None,
    file: Annotated[
        Path | None,
        Option("-F", "--file", metavar="FILE", help="A specification or a task file; - is stdin."),
    ] = None,
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="FILE", help="Write it to this new file.")
    ] = None,
    tag: Annotated[
        Text, Option("--tag", metavar="TAG", help="Which list of a Task Master file.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Turn a task or a specification into a backlog, to edit and give to `run --each`."""
    if words and len(words) > 1:
        raise UsageError("the task is more than one argument", hint="Put it in quotes.")
    task = words[0] if words else None
    await plan_command.plan(await open_client(), task, file, output, tag, as_json=as_json)


async def check(
    command: Annotated[
        Text, Option("--check", metavar="CMD", help="In place of the project's check.")
    ] = None,
    as_json: AsJson = False,
) -> int:
    """Check your working tree as a run would: in a clean worktree, and against the old tests."""
    # In a job, this program is reached by its full path, or as `git cyberine`.
    if os.access(of_job := os.environ.get(check_reply.CLIENT_VARIABLE, ""), os.X_OK):
        os.execv(of_job, [of_job, *sys.argv[1:]])
    command = command or options.from_variables(os.environ).get(options.CHECK)
    reply = await (await open_client()).check(command, print_err)
    print_result(as_json, reply.model_dump(), reply.text.rstrip())
    return reply.exit_code


async def wait(runs: Ids, as_json: AsJson = False) -> int:
    """Follow runs or backlogs until each ends or needs you, and exit as `run` would."""
    return await foreground.watch_all(await open_client(), runs, as_json=as_json)


async def pick(
    run: Id,
    name: Name,
    force: Annotated[bool, Option("--force", help="Even if it fails the check.")] = False,
    bg: InBackground = False,
    as_json: AsJson = False,
) -> int:
    """Choose a candidate yourself, and go on to the landing."""
    return await foreground.execute(
        cyberined.Pick.of(run=run, name=name, force=force, bg=bg), as_json=as_json
    )


async def judge(run: Id, bg: InBackground = False, as_json: AsJson = False) -> int:
    """Have the judge choose, and go on to the landing."""
    return await foreground.execute(cyberined.Judge.of(run=run, bg=bg), as_json=as_json)


async def synthesize(run: Id, bg: InBackground = False, as_json: AsJson = False) -> int:
    """Have the candidates blended, and go on to the landing."""
    return await foreground.execute(cyberined.Synthesize.of(run=run, bg=bg), as_json=as_json)


async def tell(
    run: Id,
    words: Annotated[
        list[str], Argument(metavar="[NAME] TEXT", help="The text, after a candidate if need be.")
    ],
    bg: InBackground = False,
    as_json: AsJson = False,
) -> int:
    """Answer a run, correct its agents or ask for more. After a landing, this starts a new run."""
    if len(words) > 2:
        raise UsageError("the text is more than one argument", hint="Put it in quotes.")
    name = words[0] if words[1:] else None
    return await foreground.execute(
        cyberined.Tell.of(run=run, name=name, text=words[-1], bg=bg), as_json=as_json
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
    pr: Annotated[bool, Option("--pr", help="Open a pull request instead.")] = False,
    bg: InBackground = False,
    as_json: AsJson = False,
) -> int:
    """Merge each result with its target, check the merge, and land it."""
    text = "\n\n".join(message) if message else None
    if text and len(runs) > 1:
        raise UsageError("a message is for one run", hint="Land them one by one.")
    commands = [
        cyberined.Land.of(run=run, force=force, take=take, message=text, pr=pr, bg=bg)
        for run in runs
    ]
    return await foreground.execute_all(commands, as_json=as_json)


async def apply(run: Id, as_json: AsJson = False) -> None:
    """Put a result into your working tree, uncommitted."""
    client = await open_client(run)
    paths = await client.apply(run)
    applied = f"applied {count(len(paths), 'file')}, uncommitted: {abbreviate_list(paths)}"
    words = applied if paths else "nothing to apply: your files hold all of the result"
    print_result(as_json, {"id": (await client.get(run)).id, "applied": paths}, words)


async def shell(
    run: Id,
    words: Annotated[
        list[str] | None,
        Argument(metavar="[NAME] [-- CMD...]", help="A candidate or a chunk; a command to run."),
    ] = None,
    keep: Annotated[
        bool | None,
        Option(
            "--keep/--discard",
            help="What to do with edits. Default: ask, or save them.",
            show_default=False,
        ),
    ] = None,
    no_sandbox: Annotated[
        bool, Option("--no-sandbox", help="Let the agents' code run with all your rights.")
    ] = False,
) -> int:
    """Open a shell in a worktree of a result, with setup done. Your edits can be kept."""
    # The parser drops `--`, which alone tells a name from a command.
    argv = sys.argv[sys.argv.index("--") + 1 :] if "--" in sys.argv else []
    names = (words or [])[: len(words or []) - len(argv)]
    if len(names) > 1 or len(argv) > len(words or []):
        raise UsageError(
            "a command goes after ID, NAME and `--`",
            hint=f"For example: `cyberine shell {run} -- make test`.",
        )
    name = names[0] if names else None
    return await shell_view.shell(
        await open_client(run), run, name, argv, keep=keep, sandbox=not no_sandbox
    )


async def skill(action: InstallOrUninstall) -> None:
    """Teach your own Claude Code and Codex to hand work to cyberine. Safe to repeat."""
    client = cyberined.Client
    for line in client.install_skill() if action == "install" else client.uninstall_skill():
        print_out(line)


async def undo(
    run: Id,
    force: Annotated[bool, Option("--force", help="Skip the check and the hooks.")] = False,
    as_json: AsJson = False,
) -> None:
    """Revert a landing with a new commit."""
    await foreground.execute(cyberined.Undo.of(run=run, force=force), as_json=as_json)


async def cancel(runs: Ids, as_json: AsJson = False) -> int:
    """Stop runs or backlogs, and their agents. All work so far is kept."""
    return await foreground.cancel_all(runs, as_json=as_json)


async def resume(
    runs: Ids,
    check: Annotated[Text, Option(metavar="CMD", help="Go on with this check.")] = None,
    budget: Annotated[
        Text, Option(metavar="USD", help="The new total of the run, or the backlog.")
    ] = None,
    timeout: Annotated[Text, Option(metavar="20m", help="For each implementing agent.")] = None,
    bg: InBackground = False,
    as_json: AsJson = False,
) -> int:
    """Go on with interrupted runs, or try their failed steps again."""
    check = options.from_variables(os.environ).get(options.CHECK) if check is None else check
    given = {"check": check, "budget": budget, "timeout": timeout, "bg": bg}
    commands = [cyberined.Resume.of(run=run, **given) for run in runs]
    return await foreground.execute_all(commands, as_json=as_json)


async def sync(
    remote: Annotated[
        Text, Argument(metavar="[REMOTE]", help="Default: the last used, or origin.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Fetch a remote's runs, results and notes, to read them here."""
    changed = await (await open_client()).sync(remote)
    words = f"fetched {count(len(changed), 'run')}: {abbreviate_list(changed)}"
    print_result(as_json, {"fetched": changed}, words if changed else "nothing new")


COMMANDS = (
    *(run, plan, check, wait),
    *(pick, judge, synthesize, tell, land, apply, shell, undo, cancel, resume, sync, skill),
)
