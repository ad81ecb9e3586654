"""The commands that only read."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from cyberined.cli.arguments import AsJson, OptionalId, Text, open_client
from cyberined.cli.output import print_json
from cyberined.lazy import lazy_import

if TYPE_CHECKING:
    from cyberined.cli.views import run_detail, run_list
else:  # `--help` needs none of these
    run_detail = lazy_import("cyberined.cli.views.run_detail")
    run_list = lazy_import("cyberined.cli.views.run_list")


async def status(
    everything: Annotated[bool, Option("--all", help="Not only the latest.")] = False,
    watch: Annotated[
        bool, Option("--watch", help="Keep it live, with the agents at work.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """List the runs."""
    client = await open_client()
    if as_json:
        print_json([summary.to_json() for summary in await client.list_runs()])
    elif watch:
        await run_list.watch_status(client)
    else:
        run_list.print_status(await client.list_runs(None if everything else run_list.RECENT_RUNS))


async def show(run: OptionalId = None, as_json: AsJson = False) -> None:
    """Show one run: its plan or candidates, its verdict, and what to do next."""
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
    """Print what a run's agents said and did, and what its checks printed."""
    client = await open_client(run)
    await run_detail.print_logs(
        client, (await client.get(run)).id, follow=follow, raw=raw, as_json=as_json
    )


async def diff(
    run: OptionalId = None,
    name: Annotated[Text, Argument(metavar="[NAME]", help="A candidate, a chunk or a job.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show a run's result, one candidate or chunk, or all candidates as a table."""
    client = await open_client(run)
    await run_detail.print_diff(client, await client.get(run), name, as_json=as_json)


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


async def stats(as_json: AsJson = False) -> None:
    """Show how each engine has done in this repository's contests."""
    found = await (await open_client()).stats()
    if as_json:
        print_json([one._asdict() for one in found])
    else:
        run_list.print_stats(found)


READING_COMMANDS = (status, show, logs, diff, agents, stats)
