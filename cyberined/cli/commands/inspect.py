"""The commands that show runs, logs, diffs, agents and statistics."""

from typing import Annotated

from typer import Argument, Option

from cyberined.cli.common import AsJson, OptionalId, journal_of, repository
from cyberined.cli.output import print_json, print_result
from cyberined.errors import UsageError


async def status(
    everything: Annotated[bool, Option("--all", help="Not only the latest.")] = False,
    watch: Annotated[
        bool, Option("--watch", help="Keep it live, with the agents at work.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """List the runs."""
    if watch and not as_json:
        from cyberined.cli.views.run_list import watch_status

        await watch_status(await repository())
    from cyberined.cli.views.run_list import RECENT_RUNS, status_text
    from cyberined.runs.reports import listing

    rows = await listing(await repository(), None if everything or as_json else RECENT_RUNS)
    if as_json:
        print_json(rows)
    else:
        print(status_text(rows))


async def show(run: OptionalId = None, as_json: AsJson = False) -> None:
    """Show one run: its plan or candidates, its verdict, and what to do next."""
    from cyberined.runs.lookup import NotClaimedError
    from cyberined.runs.reports import full_report, waiting_report

    try:
        journal = await journal_of(run)
    except NotClaimedError as waiting:
        why = waiting.in_full()
        print_result(as_json, waiting_report(waiting.run_id, why), why)
        return
    if as_json:
        print_json(await full_report(journal))
    else:
        from cyberined.cli.views.run_detail import print_details

        await print_details(journal)


async def logs(
    run: OptionalId = None,
    follow: Annotated[bool, Option("-f", "--follow", help="Go on until the run rests.")] = False,
    as_json: AsJson = False,
) -> None:
    """Print what a run's agents and checks printed."""
    from cyberined.cli.views.logs import print_logs

    await print_logs(await journal_of(run), follow=follow, as_json=as_json)


async def diff(
    run: OptionalId = None,
    name: Annotated[
        str | None, Argument(metavar="[NAME]", help="A candidate, a chunk or a job.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show a run's result, one candidate or chunk, or all candidates as a table."""
    from cyberined.cli.views.diff import print_diff

    await print_diff(await journal_of(run), name, as_json=as_json)


async def agents(
    unpause: Annotated[
        str | None, Option(metavar="ENGINE", help="Call a paused engine again from now on.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List the runs in progress, the agents at work in each, and any paused engine."""
    from cyberined.cli.views.engines import print_agents
    from cyberined.workers import engine_health

    if unpause and not engine_health.unpause(unpause):
        raise UsageError(f"{unpause} is not paused", hint="See `cyberine agents`.")
    await print_agents(await repository(), as_json=as_json)


async def stats(as_json: AsJson = False) -> None:
    """Show how each engine has done in this repository's contests."""
    from cyberined.cli.views.engines import print_standings
    from cyberined.runs.reports import engine_stats

    found = await engine_stats(await repository())
    if as_json:
        print_json([one._asdict() for one in found])
    else:
        print_standings(found)
