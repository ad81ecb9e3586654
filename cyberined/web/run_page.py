"""A run's page: its tabs, its artifacts, and what its agents print."""

import asyncio
import json
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response, StreamingResponse
from starlette.routing import Route

from cyberined.api.client import Client, RunReport
from cyberined.api.diffs import Turn
from cyberined.errors import CyberineError
from cyberined.model.request import parse_request
from cyberined.system.tasks import first_of
from cyberined.web.actions import buttons_for
from cyberined.web.changes import Changes, Selection, Shown, last_looked_at, recipient_of
from cyberined.web.diffs import PART_LINES
from cyberined.web.parameters import number_in
from cyberined.web.plan_graph import plan_values
from cyberined.web.rendering import download, render, visible
from cyberined.web.repositories import Repositories

_TABS = ("overview", "changes", "candidates", "conversation")
_LOG_LINES = 2000


class Column(NamedTuple):
    """One piece of work on the page. An update of the page leaves its diff and its turns out."""

    name: str
    """A candidate or a chunk. It is empty for the result."""
    recipient: str
    shown: Shown | None = None
    turns: tuple[Turn, ...] = ()
    last_seen: Turn | None = None


class RunPage:
    def __init__(self, repositories: Repositories, changes: Changes, stop: asyncio.Event) -> None:
        self._repositories, self._changes, self._stop = repositories, changes, stop

    def routes(self, run: str) -> list[Route]:
        return [
            Route(run, self._page),
            Route(f"{run}/artifact", self._artifact),
            Route(f"{run}/logs", self._logs),
        ]

    async def _page(self, request: Request) -> Response:
        """Render a tab. Its diffs are those of the version that its buttons act on."""
        client, query = await self._repositories.of(request), request.query_params
        run = await client.get(request.path_params["run"], with_position=True)
        tab = query["tab"] if query.get("tab") in _TABS else _first_tab(run)
        while True:
            names = _names_shown(run, tab, query.get("name", ""))
            if "live" in query or not names:
                columns = [Column(name, recipient_of(run, name)) for name in names]
                break
            columns = [await self._column(client, run, name, request) for name in names]
            before, run = run, await client.get(run.id, with_position=True)
            if run.version == before.version:
                break
        steps = await client.progress_of(run.id) if run.active and run.created else []
        values: dict[str, Any] = {
            "root": client.repo.root,
            "repository": self._repositories.label(client.repo.root),
            "run": run,
            "tab": tab,
            "columns": columns,
            "looked": query.get("looked", ""),
            "part_lines": PART_LINES,
            "steps": steps,
            "buttons": buttons_for(run),
            "has_changes": bool(_names_shown(run, "changes", "")),
            "recipient": recipient_of(run, ""),
        }
        if tab in ("overview", "conversation"):
            values["task"] = await _task_of(client, run)
        if tab == "conversation":
            values["parts"] = await client.conversation(run.id) if run.created else []
        if tab == "overview":
            at_work = {step.job.chunk for step in steps if step.job}
            values |= {
                "events": await client.events(run.id) if run.created else [],
                **plan_values(client.repo.root, run, at_work),
            }
        return HTMLResponse(render("run", **values))

    async def _column(self, client: Client, run: RunReport, name: str, request: Request) -> Column:
        """Read a piece of work. By default, Changes shows what the user has yet to see of it."""
        query, turns = request.query_params, tuple(await client.turns(run.id, name or None))
        seen = None if run.landed else last_looked_at(turns, query.get("looked", "").split(","))
        selection = Selection(name, number_in(request, "turn", 0))
        if seen and query.get("tab") == "changes" and not (selection.turn or "all" in query):
            selection = Selection(name, since=seen.commit)
        shown = await self._changes.read(client, run.id, selection)
        return Column(name, recipient_of(run, name), shown, turns, seen)

    async def _artifact(self, request: Request) -> Response:
        client, name = await self._repositories.of(request), request.query_params.get("name") or "?"
        return download(await client.artifact(request.path_params["run"], name))

    async def _logs(self, request: Request) -> Response:
        """Stream a line of JSON for each batch of a step's lines, while the run is active."""
        client = await self._repositories.of(request)
        run = await client.get(request.path_params["run"])
        logs = client.logs(run.id, follow=run.active)

        async def next_batch() -> str | None:
            try:
                step, lines = await anext(logs)
            except StopAsyncIteration:
                return None
            except CyberineError as error:
                return json.dumps({"error": visible(error.in_full())})
            shown = list(map(visible, lines[-_LOG_LINES:]))
            return json.dumps(
                {"step": visible(step), "lines": shown, "cut": len(shown) < len(lines)}
            )

        async def stopped() -> str | None:
            await self._stop.wait()
            return None

        async def batches() -> AsyncIterator[str]:
            while batch := await first_of(next_batch(), stopped()):
                yield f"{batch}\n"

        return StreamingResponse(batches(), media_type="application/x-ndjson")


def _first_tab(run: RunReport) -> str:
    return "candidates" if run.standing == "decision" and run.candidates else "overview"


def _names_shown(run: RunReport, tab: str, name: str) -> list[str]:
    if tab == "candidates":
        return [one.name for one in run.candidates]
    if tab != "changes":
        return []
    if name or run.result or (run.work and not run.candidates):
        return [name]
    # Before the choice, these are the changes of the candidate that the user last wrote to.
    told = [one.name for one in run.instructions if one.name][-1:]
    return [
        one.name
        for one in run.candidates
        if one.commit and (one.name in told or len(run.candidates) == 1)
    ]


async def _task_of(client: Client, run: RunReport) -> str:
    try:
        commit = run.request and await client.repo.store.read_commit(run.request)
        return parse_request(commit.message, admitted=True).task if commit else ""
    except CyberineError:  # the request was refused, and the run's reason says why
        return ""
