"""The tables of `stats`."""

from cyberined.api import phrases
from cyberined.api.client import Outcomes, Stats
from cyberined.cli.output import print_out
from cyberined.cli.views import formatting
from cyberined.text import count, duration


def print_by_engine(stats: Stats) -> None:
    table = formatting.table(
        "ENGINE", "ATTEMPTS", "PASS", "WIN", "UNDONE", "MEDIAN TIME", "MEDIAN COST"
    )
    for one in stats.engines:
        rates = ("-" if rate is None else f"{rate:.0%}" for rate in (one.pass_rate, one.win_rate))
        figures = (duration(one.median_seconds), phrases.money(one.median_cost_usd))
        name = formatting.clipped(one.engine, "bold")
        table.add_row(name, str(one.attempts), *rates, str(one.undone), *figures)
    if stats.engines:
        formatting.print_trimmed(formatting.console(), table)
    elif not stats.since:
        print_out("No contest has ended yet.")
    if stats.since:
        total = stats.total
        text = (
            f"Since {stats.since:%a %d %b %Y %H:%M}: {count(total.runs, 'run')}, of which "
            f"{total.needed_a_person} needed a person; {total.landed} landed, "
            f"{total.reverted} reverted.\nCost: {_cost(total)}. "
            f"Median time from request to landing: {_time_to_land(total)}"
        )
        print_out("\n" * bool(stats.engines) + text)


def print_by_requester(stats: Stats) -> None:
    if not stats.requesters:
        print_out("Nothing has happened in that time." if stats.since else "There is no run yet.")
        return
    headings = ("RUNS", "NEEDED A PERSON", "LANDED", "REVERTED", "COST", "TO LAND")
    table = formatting.table("REQUESTER", *headings, elastic="REQUESTER")
    rows = [(name or "unknown", one) for name, one in stats.requesters.items()]
    for name, one in [*rows, ("all", stats.total)] if len(rows) > 1 else rows:
        counts = map(str, (one.runs, one.needed_a_person, one.landed, one.reverted))
        table.add_row(formatting.clipped(name, "bold"), *counts, _cost(one), _time_to_land(one))
    formatting.print_trimmed(formatting.console(), table)


def _cost(outcomes: Outcomes) -> str:
    has_jobs = outcomes.cost_usd is not None or outcomes.unpriced_jobs
    return phrases.short_cost(outcomes) if has_jobs else "-"


def _time_to_land(outcomes: Outcomes) -> str:
    if (seconds := outcomes.median_seconds_to_land) is None:
        return "-"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours}h{minutes:02}m" if hours else duration(round(seconds))
