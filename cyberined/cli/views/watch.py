"""The list of runs, kept live."""

import asyncio

from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from cyberined.cli.output import say
from cyberined.cli.views import style
from cyberined.cli.views.live import run_view
from cyberined.cli.views.status import status_text
from cyberined.git.repository import Repository
from cyberined.model.run import ACTIVE
from cyberined.operations.listing import listing
from cyberined.runs.journal import Journal
from cyberined.workers.progress import Sizes

_FRAME_SECONDS = 0.5
_RUNS_SHOWN = 10


async def watch_status(repo: Repository) -> None:
    """Until Ctrl-C. In a pipe, a line for each change of state."""
    screen = style.console()
    await (_live(repo) if screen.is_terminal else _lines(repo))


async def _live(repo: Repository) -> None:
    sizes = Sizes()
    journals: dict[str, Journal | None] = {}
    with Live(console=style.console(), auto_refresh=False) as live:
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
                say(f"{row['id']} {row['state']}")
        await asyncio.sleep(_FRAME_SECONDS)
