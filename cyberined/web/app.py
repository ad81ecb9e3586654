"""The page's addresses. Pages are HTML that the script puts in place; the rest is JSON."""

import asyncio
import json
import secrets
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import (
    FileResponse,
    HTMLResponse,
    JSONResponse,
    Response,
    StreamingResponse,
)
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from cyberined.api.background import BackgroundCommand, Outcome
from cyberined.api.client import Client
from cyberined.errors import CyberineError, UsageError
from cyberined.system.tasks import first_of
from cyberined.web.access import Access
from cyberined.web.board import Board
from cyberined.web.diffs import PART_LINES
from cyberined.web.forms import CommandForm
from cyberined.web.parameters import form_of, number_in
from cyberined.web.rendering import render, visible
from cyberined.web.repositories import Repositories, run_path
from cyberined.web.run_page import Diffs, run_page
from cyberined.web.start import Start

_STATIC = Path(__file__).with_name("static")
_TABS = ("overview", "changes", "candidates", "conversation")
_LOG_LINES = 2000


class App:
    def __init__(self, directory: Path, access: Access, tell: Callable[[str], None]) -> None:
        self._directory, self._access, self._tell = directory, access, tell
        self._repositories, self._diffs = Repositories(directory), Diffs()
        self._commands: dict[str, tuple[Path, asyncio.Task[Outcome]]] = {}
        self.stopping = asyncio.Event()

    def asgi(self) -> ASGIApp:
        run = "/runs/{repository}/{run}"
        routes = [
            Route("/", lambda _: FileResponse(_STATIC / "index.html")),
            Mount("/static", StaticFiles(directory=_STATIC)),
            Route("/session", lambda _: JSONResponse(self._access.token), methods=["POST"]),
            *Board(self._directory, self._repositories).routes(),
            *Start(self._repositories).routes(),
            Route(run, self._run),
            Route(run, self._command, methods=["POST"]),
            Route(f"{run}/part", self._part),
            Route(f"{run}/artifact", self._artifact),
            Route(f"{run}/logs", self._logs),
            Route("/commands/{command}", self._outcome),
        ]
        handlers = dict.fromkeys((CyberineError, OSError), _refusal)
        app = Starlette(
            routes=[Mount(self._access.prefix, routes=routes)], exception_handlers=handlers
        )
        return self._access.guard(app)

    async def _client(self, request: Request) -> Client:
        return await self._repositories.get(request.path_params["repository"])

    async def _run(self, request: Request) -> Response:
        query = request.query_params
        tab = next((one for one in _TABS if one == query.get("tab")), _TABS[0])
        client, run = await self._client(request), request.path_params["run"]
        name, with_diffs = query.get("name", ""), "live" not in query
        values = await run_page(client, self._diffs, run, tab, name, with_diffs=with_diffs)
        return HTMLResponse(render("run", part_lines=PART_LINES, **values))

    async def _part(self, request: Request) -> Response:
        client, run = await self._client(request), request.path_params["run"]
        name, digest = (request.query_params.get(key, "") for key in ("name", "digest"))
        diff = await self._diffs.as_shown(client, run, name, digest)
        files = diff.files[number_in(request, "file", 0) :][:1]
        rows = [row for file in files for row in file.rows(number_in(request, "start", 0))]
        return HTMLResponse(render("rows", rows=rows))

    async def _artifact(self, request: Request) -> Response:
        """Send an agent's file as bytes to be saved, so that no browser takes it for a page."""
        client, name = await self._client(request), request.query_params.get("name") or "?"
        content = await client.artifact(request.path_params["run"], name)
        headers = {"Content-Disposition": "attachment"}
        return Response(content, headers=headers, media_type="application/octet-stream")

    async def _logs(self, request: Request) -> Response:
        """Stream a line of JSON for each batch of a step's lines, while the run is active."""
        client = await self._client(request)
        run = await client.get(request.path_params["run"])
        logs = client.logs(run.id, follow=run.active)

        async def next_batch() -> str | None:
            try:
                step, lines = await anext(logs)
            except StopAsyncIteration:
                return None
            except CyberineError as error:
                step, lines = "No more can be read", [f"error: {error.in_full()}"]
            shown = list(map(visible, lines[-_LOG_LINES:]))
            batch = {"step": visible(step), "lines": shown, "cut": len(lines) > len(shown)}
            return f"{json.dumps(batch)}\n"

        async def stopped() -> str | None:
            await self.stopping.wait()
            return None

        async def batches() -> AsyncIterator[str]:
            while batch := await first_of(next_batch(), stopped()):
                yield batch

        return StreamingResponse(batches(), media_type="application/x-ndjson")

    async def _command(self, request: Request) -> Response:
        client = await self._client(request)
        form = await form_of(request, CommandForm)
        run = await client.get(request.path_params["run"])
        if run.version and not form.version:
            raise UsageError(f"run {run.id} has started since you looked", hint="Look at it again.")
        started = BackgroundCommand(client.repo.root, form.command(run.id))
        key = secrets.token_hex(8)
        self._commands[key] = client.repo.root, asyncio.create_task(self._wait_for(started))
        return JSONResponse({"command": key}, 202)

    async def _wait_for(self, started: BackgroundCommand) -> Outcome:
        outcome = await started.wait()
        if outcome.error:  # the page may have been closed
            self._tell(f"{started.command.verb()} {outcome.run}: {outcome.error}. {outcome.hint}")
        return outcome

    async def _outcome(self, request: Request) -> Response:
        """Say how a command has ended. Wait a little for one that has not."""
        if not (known := self._commands.get(request.path_params["command"])):
            raise UsageError("that command was not given here", hint="Look at the run.")
        root, task = known
        if not (await asyncio.wait([task], timeout=0.5))[0]:
            return JSONResponse({"ended": False})
        if (outcome := task.result()).error:
            raise CyberineError(outcome.error, hint=outcome.hint)
        return JSONResponse({"ended": True, "path": run_path(root, outcome.run)})


def _refusal(_: Request, error: Exception) -> Response:
    hint = error.hint if isinstance(error, CyberineError) else "Fix that, then try again."
    said = {"error": visible(str(error)), "hint": visible(hint)}
    return JSONResponse(said, 400 if isinstance(error, UsageError) else 409)
