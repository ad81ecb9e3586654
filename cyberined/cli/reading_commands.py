"""The commands that show what is there, and start no work."""

import re
from contextlib import suppress
from datetime import datetime, time, timedelta
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import cyberined
from cyberined.cli.arguments import AsJson, OptionalId, Text, open_client
from cyberined.cli.output import print_err, print_json, print_notices, print_out, print_result
from cyberined.errors import UsageError
from cyberined.lazy import lazy_imports

with lazy_imports():  # `--help` needs none of these
    from cyberined.cli import logs as logs_view
    from cyberined.cli import search as search_view
    from cyberined.cli.views import inbox as inbox_view
    from cyberined.cli.views import run_detail, run_list
    from cyberined.cli.views import stats as stats_view
    from cyberined.model import settings

_MOST_FOUND = 50

Since = Annotated[
    Text, Option(metavar="WHEN", help="A duration such as 12h, a date, a time, or yesterday.")
]
Mine = Annotated[bool, Option("--mine", help="Only the runs that you asked for.")]


def _moment(text: str | None) -> datetime | None:
    """Read `--since`. A time of day is the latest one that has passed."""
    if text is None:
        return None
    now, words = datetime.now().astimezone(), text.strip().lower().removesuffix(" ago")
    if words in ("today", "yesterday"):
        midnight = now.replace(hour=0, minute=0, second=0, microsecond=0)
        return midnight - timedelta(days=words == "yesterday")
    with suppress(ValueError, OverflowError):
        if re.fullmatch(r"\d\d?:\d\d", words):
            at = datetime.combine(now, time.fromisoformat(words.zfill(5))).astimezone()
            return at - timedelta(days=at > now)
        if weeks := re.fullmatch(r"(\d+) ?w(?:eeks?)?", words):
            return now - timedelta(weeks=int(weeks[1]))
        if "-" in words:
            return datetime.fromisoformat(words.upper()).astimezone()
        if not words.replace(".", "").isdigit():  # a bare number could be hours or days
            return now - timedelta(seconds=float(str(settings.seconds_in(words))))
    raise UsageError(
        f"--since is {text!r}", hint="Give it as in 12h, 3d, 2w, 18:00, 2030-01-31 or yesterday."
    )


async def inbox(
    since: Since = None,
    mine: Mine = False,
    everything: Annotated[bool, Option("--all", help="Shorten no list.")] = False,
    as_json: AsJson = False,
) -> None:
    """List what needs you in all your repositories, what landed in the last day, and the cost."""
    limit = None if everything else run_list.RECENT_RUNS
    found = await cyberined.Client.inbox(since=_moment(since), limit=limit, mine=mine)
    if as_json:
        print_json(found.to_json())
    else:
        inbox_view.print_inbox(found, everything=everything)


async def status(
    since: Since = None,
    mine: Mine = False,
    everything: Annotated[bool, Option("--all", help="Not only the latest.")] = False,
    watch: Annotated[
        bool, Option("--watch", help="Keep it live, with the agents at work.")
    ] = False,
    search: Annotated[
        Text,
        Option(metavar="TEXT", help="Find runs by their words or their commit, in any repository."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List this repository's runs."""
    if search is not None:
        if watch or since or mine:
            raise UsageError("--search looks at all runs", hint="Drop --watch, --since and --mine.")
        await _search(search, None if everything else _MOST_FOUND, as_json=as_json)
        return
    if watch and (since or mine):
        raise UsageError("--watch shows the latest runs", hint="Drop --since and --mine.")
    client, start = await open_client(), _moment(since)
    if as_json:
        print_json([run.to_json() for run in await client.list_runs(since=start, mine=mine)])
    elif watch:
        await run_list.watch_status(client)
    else:
        await run_list.print_status(client, everything=everything, since=start, mine=mine)


async def _search(text: str, limit: int | None, *, as_json: bool) -> None:
    found = await cyberined.Client.search(text, limit=limit and limit + 1)
    if as_json:
        print_json([entry.to_json() for entry in found[:limit]])
    else:
        search_view.print_found(found[:limit], Path.cwd(), is_cut=found[:limit] != found)


async def show(run: OptionalId = None, as_json: AsJson = False) -> None:
    """Show a run or a backlog: its plan, candidates or items, its verdict, and what to do next."""
    client = await open_client(run)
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
    """Print what you and a run's agents said, turn by turn, and what its checks printed."""
    client = await open_client(run)
    await logs_view.print_logs(
        client, await client.get(run), follow=follow, raw=raw, as_json=as_json
    )


async def diff(
    run: OptionalId = None,
    name: Annotated[Text, Argument(metavar="[NAME]", help="A candidate, a chunk or a job.")] = None,
    turn: Annotated[
        int | None, Option(metavar="N", help="Only what that turn changed. The first is 1.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show a run's result, one candidate or chunk, or all candidates as a table."""
    client = await open_client(run)
    await run_detail.print_diff(client, await client.get(run), name, turn=turn, as_json=as_json)


async def artifacts(
    run: OptionalId = None,
    directory: Annotated[
        Path | None, Option("-o", "--output", metavar="DIRECTORY", help="Write them there.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write out the files that a run's jobs left to look at, and print their paths."""
    client = await open_client(run)
    report = await client.get(run)
    paths = list(map(str, await client.save_artifacts(report.id, directory)))
    if paths or as_json:
        print_result(as_json, paths, "\n".join(paths))
    else:
        print_err(f"No job of {report.id} has left a file in $CYBERINE_ARTIFACTS.")


async def agents(
    unpause: Annotated[
        Text, Option(metavar="ENGINE", help="Call a paused engine again from now on.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List the runs in progress, the agents at work in each, and any paused engine."""
    client = await open_client()
    if unpause:
        client.unpause(unpause)
    await run_list.print_agents(client, as_json=as_json)


class _Grouping(StrEnum):
    ENGINE = "engine"
    REQUESTER = "requester"


async def stats(
    since: Since = None,
    by: Annotated[
        _Grouping,
        Option(metavar="engine|requester", case_sensitive=False, help="What a row is for."),
    ] = _Grouping.ENGINE,
    as_json: AsJson = False,
) -> None:
    """Show how each engine has done, or what each person's runs landed and cost."""
    start = _moment(since)
    found = await (await open_client()).full_stats(since=start)
    if by is _Grouping.REQUESTER and as_json:
        print_json(found.to_json())
    elif by is _Grouping.REQUESTER:
        stats_view.print_by_requester(found)
    elif as_json:
        print_json([one._asdict() for one in found.engines])
    else:
        stats_view.print_by_engine(found)
    print_notices(found.problems)


async def lessons(
    remove: Annotated[
        list[str] | None,
        Option(metavar="ID", help="Remove this lesson, or all from this run. May be repeated."),
    ] = None,
    markdown: Annotated[
        bool, Option("--markdown", help="Print them as a section for AGENTS.md.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """List what reviewers have told the authors of later tasks in this repository."""
    if markdown and (remove or as_json):
        raise UsageError("--markdown goes with no other option", hint="Give them one at a time.")
    client = await open_client()
    found = await (client.remove_lessons(remove) if remove else client.lessons())
    if as_json:
        print_json([one.model_dump(mode="json") for one in found])
    elif markdown:
        if found:
            print_out("\n## Lessons from reviews\n\n" + "\n".join(f"- {one.text}" for one in found))
    elif remove:
        print_out("\n".join(f"Removed {one.id}: {one.text}" for one in found))
    else:
        listed = "\n".join(f"{one.id}  from {one.run}\n  {one.text}" for one in found)
        print_out(listed or "No review in this repository has stated a lesson.")


READING_COMMANDS = (inbox, status, show, logs, diff, artifacts, agents, stats, lessons)
