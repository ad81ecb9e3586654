"""The list of runs. It is asked for often, so it does without rich, which is slow to load."""

import os
import shutil
import sys
from collections.abc import Sequence
from datetime import datetime

from cyberined.cli.views.words import age, colour_of, money
from cyberined.operations.listing import Report
from cyberined.text import one_line

RECENT_RUNS = 20
_HEADINGS = ("ID", "STATE", "MODE", "AGE", "COST", "TASK")
_SGR = {"red": 31, "green": 32, "yellow": 33, "cyan": 36, "dim": 2, "bold": 1}


def status_text(rows: Sequence[Report]) -> str:
    if not rows:
        return 'No runs yet. Start one with `cyberine run "TASK"`.'
    table = [_HEADINGS, *map(_cells, rows)]
    widths = [max(len(line[column]) for line in table) + 2 for column in range(len(_HEADINGS) - 1)]
    on_terminal = sys.stdout.isatty()
    room = max(12, shutil.get_terminal_size().columns - sum(widths)) if on_terminal else 600
    lines: list[str] = []
    waits = [None, *(row.get("waiting_for") for row in rows)]
    for (*cells, task), wait in zip(table, waits, strict=True):
        padded = [*map(str.ljust, cells, widths), one_line(task, room)]
        if on_terminal and not os.environ.get("NO_COLOR"):
            styles = ["bold", colour_of(cells[1])] if lines else ["dim"] * len(padded)
            padded[: len(styles)] = map(_styled, padded, styles)
        lines.append("".join(padded))
        if wait:
            lines.append(f"  waiting for {one_line(wait, 600)}")
    return "\n".join(lines)


def _cells(row: Report) -> tuple[str, ...]:
    state = row["state"]
    if state in ("planning", "running", "judging") and row["driven"] is False:
        state += ", no driver"
    state += "".join(f", {word}" for word in ("suspended", "undone", "dropped") if row.get(word))
    return (
        one_line(row["id"]),
        state,
        row["mode"] or "",
        age(datetime.fromisoformat(row["created"])) if row["created"] else "",
        money(row["cost_usd"]),
        row["title"] or row["reason"] or "",
    )


def _styled(text: str, style: str) -> str:
    return f"\x1b[{_SGR[style]}m{text}\x1b[0m" if style else text
