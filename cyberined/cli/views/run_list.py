"""The tables over many runs: `status` and `agents`."""

import asyncio
from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

from rich.console import Group, RenderableType
from rich.live import Live

from cyberined.api import phrases
from cyberined.api.client import Client, RunSummary
from cyberined.api.inbox import pauses_of
from cyberined.api.phrases import age
from cyberined.cli.output import print_err, print_json, print_out
from cyberined.cli.views import formatting
from cyberined.cli.views.formatting import clipped
from cyberined.cli.views.live import run_view
from cyberined.model.states import ACTIVE
from cyberined.text import count, one_line

if TYPE_CHECKING:
    from cyberined.workers.progress import Progress

RECENT_RUNS = 20
_WIDE = 120
_FRAME_SECONDS = 0.5
_RUNS_WATCHED = 10


async def print_status(
    client: Client, *, everything: bool, since: datetime | None, mine: bool
) -> None:
    limit = None if everything or since else RECENT_RUNS
    runs = await client.list_runs(limit, since=since, mine=mine, brief=not everything)
    screen, ids = formatting.console(), {run.id for run in runs}
    shown = sum(run.created is not None or run.state == "unreadable" for run in runs)
    is_whole = not (since or mine) and (limit is None or shown < limit)
    # A backlog's lines account for its items.
    shown_as_items = sum(
        one.id not in ids and one.standing != "missing" for run in runs for one in run.items
    )
    left_out = 0 if is_whole else await client.count_runs() - shown - shown_as_items
    if runs or not left_out:
        formatting.print_trimmed(screen, _status(runs, screen.width))
    for pause in pauses_of(runs):
        print_out(str(pause))
    if left_out > 0:
        kinds = ["older"] * bool(since or (limit and shown >= limit)) + ["others'"] * mine
        others = count(left_out, f"{' or '.join(kinds)} run")
        print_err(f"Not shown: {others}. See `cyberine status --all`, or `cyberine inbox`.")


def _status(runs: Sequence[RunSummary], width: int) -> RenderableType:
    """Lay the runs out as lines, as rich takes seconds for a table of thousands of rows."""
    if not runs:
        return 'No runs yet. Start one with `cyberine run "TASK"`.'
    is_wide = width >= _WIDE
    headings = ("ID", "STATE", "MODE" * is_wide, "AGE", "COST", "TASK")
    rows = [
        (
            one_line(run.id),
            phrases.standing(run) if is_wide else run.standing,
            ("backlog" if run.is_backlog else run.mode or "") * is_wide,
            age(run.created) if run.created else "",
            "?" if run.spent.cost_usd is None else phrases.short_cost(run.spent),
            one_line(run.title or "", 600),
        )
        for run in runs
    ]
    longest = [max(map(len, column)) for column in zip(headings, *rows, strict=True)]
    widths = [*(length and length + 2 for length in longest[:-1]), 0]
    text = clipped("").append("".join(map(str.ljust, headings, widths)), "dim")
    for run, row in zip(runs, rows, strict=True):
        name, state, *rest = map(str.ljust, row, widths)
        text.append("\n").append(name, "bold").append(state, phrases.colour_of(row[1]))
        text.append("".join(rest))
        details = [] if is_wide else phrases.unexplained_remarks(run)
        details += filter(None, [phrases.explanation(run)])
        for line in filter(None, (one_line(", ".join(details), 600), *phrases.holds(run))):
            text.append(f"\n  {line}", "dim")
    return Group(text)


async def watch_status(client: Client) -> None:
    """Keep the list live until Ctrl-C. In a pipe, print a line for each change of state."""
    screen = formatting.console()
    if screen.is_terminal:
        with Live(console=screen, auto_refresh=False) as live:
            while True:
                runs, parts = (
                    await client.list_runs(_RUNS_WATCHED, brief=True),
                    list[RenderableType](),
                )
                for run in (run for run in runs if run.active and run.created and not run.progress):
                    parts += [await run_view(client, await client.get(run.id)), ""]
                live.update(Group(*parts, _status(runs, screen.width)), refresh=True)
                await asyncio.sleep(_FRAME_SECONDS)
    printed: dict[str, str] = {}
    while True:
        for run in reversed(await client.list_runs(_RUNS_WATCHED, brief=True)):
            if printed.get(run.id) != run.state:
                printed[run.id] = run.state
                print_out(f"{run.id} {run.state}")
        await asyncio.sleep(_FRAME_SECONDS)


async def print_agents(client: Client, *, as_json: bool) -> None:
    steps, paused = client.agents(), client.paused_engines()
    busy = {step.step_id.run for step in steps}
    # Every run is read only if one that is at rest has work in progress, as during an `undo`.
    active = {one.id for one in await client.list_runs(states=ACTIVE)}
    states = ACTIVE if busy <= active else None
    runs = [
        one
        for one in await client.list_runs(states=states)
        if one.created and ((one.active and one.standing != "waiting") or one.id in busy)
    ]
    if as_json:
        listed = [
            run.to_json() | {"agents": [_agent(one) for one in steps if one.step_id.run == run.id]}
            for run in runs
        ]
        print_json({"runs": listed, "paused": [one.model_dump(mode="json") for one in paused]})
        return
    for run in runs:
        formatting.print_trimmed(
            formatting.console(), await run_view(client, await client.get(run.id))
        )
    if not runs:
        print_out("No run is in progress.")
    for pause in paused:
        print_out(str(pause))


def _agent(step: "Progress") -> dict[str, Any]:
    about = step.model_dump(
        mode="json", include={"name", "started", "lane", "activity", "worker", "heard", "worktree"}
    )
    if step.job is None:
        return about | {"role": "check", "engine": None, "chunk": None, "usage": None}
    return about | step.job.model_dump(mode="json", include={"role", "engine", "chunk", "usage"})
