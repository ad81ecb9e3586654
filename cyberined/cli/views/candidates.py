"""The candidates of a contest, side by side."""

from rich.table import Table

from cyberined.cli.views import style
from cyberined.cli.views.words import money
from cyberined.model.run import Run
from cyberined.text import duration


def candidates_table(run: Run) -> Table:
    table = style.table("CANDIDATE", "CHECK", "FILES", "LINES", "TIME", "COST", elastic="CHECK")
    for one in run.candidates:
        table.add_row(
            style.clipped(f"{one.name} ★" if one.name == run.winner else one.name, "bold"),
            style.state(one.standing),
            str(one.files),
            f"+{one.added} -{one.removed}",
            duration(one.seconds),
            money(one.cost_usd),
        )
    return table
