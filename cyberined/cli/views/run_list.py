"""The list of runs that `status` prints, once or continuously."""

import asyncio
import os
import shutil
import sys
from collections.abc import Sequence
from datetime import datetime

from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from cyberined.cli.output import print_out
from cyberined.cli.views import formatting
from cyberined.cli.views.formatting import age, colour_of, money
from cyberined.cli.views.live import run_view
from cyberined.git.repository import Repository
from cyberined.model.run import ACTIVE
from cyberined.runs.journal import Journal
from cyberined.runs.reports import Report, listing
from cyberined.text import one_line
from cyberined.workers.progress import DiffSizes

RECENT_RUNS = 20
_HEADINGS = ("ID", "STATE", "MODE", "AGE", "COST", "TASK")
_SGR = {"red": 31, "green": 32, "yellow": 33, "cyan": 36, "dim": 2, "bold": 1}
_FRAME_SECONDS = 0.5
_RUNS_SHOWN = 10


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


async def watch_status(repo: Repository) -> None:
    """Until Ctrl-C. In a pipe, a line for each change of state."""
    screen = formatting.console()
    await (_live(repo) if screen.is_terminal else _lines(repo))


async def _live(repo: Repository) -> None:
    sizes = DiffSizes()
    journals: dict[str, Journal | None] = {}
    with Live(console=formatting.console(), auto_refresh=False) as live:
        while True:
            rows = await listing(repo, _RUNS_SHOWN)
            active = [row["id"] for row in rows if row["state"] in ACTIVE]
            journals = {one: journals.get(one) or await Journal.open(repo, one) for one in active}
            parts: list[RenderableType] = []
            for journal in filter(None, journals.values()):
                await journal.refresh()
                parts += [await run_view(journal, sizes), ""]
            live.update(Group(*parts, Text.from_ansi(status_text(rows))), refresh=True)
            await asyncio.sleep(_FRAME_SECONDS)


async def _lines(repo: Repository) -> None:
    told: dict[str, str] = {}
    while True:
        for row in reversed(await listing(repo, _RUNS_SHOWN)):
            if told.get(row["id"]) != row["state"]:
                told[row["id"]] = row["state"]
                print_out(f"{row['id']} {row['state']}")
        await asyncio.sleep(_FRAME_SECONDS)
