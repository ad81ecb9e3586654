"""The list of runs."""

from collections.abc import Sequence
from datetime import datetime

from rich.table import Table

from cyberined.cli.output import say
from cyberined.cli.views import style
from cyberined.cli.views.words import age, money
from cyberined.operations.report import Report


def print_status(rows: Sequence[Report]) -> None:
    if rows:
        style.print_trimmed(style.console(), status_table(rows))
    else:
        say('No runs yet. Start one with `cyberine run "TASK"`.')


def status_table(rows: Sequence[Report]) -> Table:
    table = style.table("ID", "STATE", "MODE", "AGE", "COST", "TASK", elastic="TASK")
    for row in rows:
        abandoned = row["state"] in ("planning", "running", "judging") and row["driven"] is False
        table.add_row(
            style.clipped(row["id"], "bold"),
            style.state(
                row["state"] + ", no driver" * abandoned + ", undone" * bool(row.get("undone"))
            ),
            row["mode"],
            row["created"] and age(datetime.fromisoformat(row["created"])),
            money(row["cost_usd"]),
            style.clipped(row["title"] or row["reason"]),
        )
    return table
