"""The candidates of a contest, side by side."""

from rich.table import Table

from cyberined.cli.views import style
from cyberined.cli.views.words import money
from cyberined.model.evidence import damning, survivors
from cyberined.model.run import Run
from cyberined.text import duration, harmless, some_of


def candidates_table(run: Run) -> Table:
    table = style.table("CANDIDATE", "CHECK", "FILES", "LINES", "TIME", "COST", elastic="CHECK")
    out = run.matrix.keys() - survivors(run.matrix) if run.matrix else set()
    for one in run.candidates:
        table.add_row(
            style.clipped(f"{one.name} ★" if one.name == run.winner else one.name, "bold"),
            style.state(f"{one.standing}, out" if one.name in out else one.standing),
            str(one.files),
            f"+{one.added} -{one.removed}",
            duration(one.seconds),
            money(one.cost_usd),
        )
    return table


def matrix_table(run: Run) -> Table:
    authors = [name for name in run.matrix if any(name in row for row in run.matrix.values())]
    table = style.table(
        "CODE OF", *(harmless(f"{name}'s tests") for name in authors), "SO", elastic="SO"
    )
    standing = survivors(run.matrix)
    for name, row in run.matrix.items():
        if name not in standing:
            so = f"out: fails what most pass ({some_of(damning(run.matrix, name))})"
        elif name == run.winner:
            so = f"★ wins: {run.explanation}"
        else:
            so = "stays in"
        cells = (style.state(row.get(author, "own")) for author in authors)
        table.add_row(style.clipped(name, "bold"), *cells, harmless(so))
    return table
