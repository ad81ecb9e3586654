"""The engines' records."""

from collections.abc import Sequence

from cyberined.cli.output import say
from cyberined.cli.views import style
from cyberined.cli.views.words import money
from cyberined.operations.statistics import Standing
from cyberined.text import duration


def print_standings(standings: Sequence[Standing]) -> None:
    if not standings:
        say("No contest has ended yet.")
        return
    table = style.table("ENGINE", "ATTEMPTS", "PASS", "WIN", "UNDONE", "MEDIAN TIME", "MEDIAN COST")
    for one in standings:
        rates = ("-" if rate is None else f"{rate:.0%}" for rate in (one.pass_rate, one.win_rate))
        figures = (str(one.undone), duration(one.median_seconds), money(one.median_cost_usd))
        table.add_row(style.clipped(one.engine, "bold"), str(one.attempts), *rates, *figures)
    style.print_trimmed(style.console(), table)
