"""The page's addresses. Pages are HTML that the script puts in place; the rest is JSON."""

import asyncio
from collections.abc import Callable
from pathlib import Path

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from cyberined.errors import CyberineError, UsageError
from cyberined.web.access import Access
from cyberined.web.actions import Actions
from cyberined.web.board import Board
from cyberined.web.changes import Changes, OutdatedError
from cyberined.web.rendering import visible
from cyberined.web.repositories import Repositories
from cyberined.web.run_page import RunPage
from cyberined.web.start import Start

_STATIC = Path(__file__).with_name("static")
_RUN = "/runs/{repository}/{run}"


def application(
    directory: Path, access: Access, tell: Callable[[str], None], stop: asyncio.Event
) -> ASGIApp:
    """Make the app. `tell` prints to the terminal, and `stop` ends the replies that stream."""
    repositories = Repositories(directory)
    changes = Changes(repositories)
    routes = [
        Route("/", lambda _: FileResponse(_STATIC / "index.html")),
        Mount("/static", StaticFiles(directory=_STATIC)),
        Route("/session", lambda _: JSONResponse(access.token), methods=["POST"]),
        *Board(directory, repositories).routes(),
        *Start(repositories).routes(),
        *RunPage(repositories, changes, stop).routes(_RUN),
        *changes.routes(_RUN),
        *Actions(repositories, changes, tell).routes(_RUN),
    ]
    handlers = dict.fromkeys((CyberineError, OSError), _refusal)
    app = Starlette(routes=[Mount(access.prefix, routes=routes)], exception_handlers=handlers)
    return access.guard(app)


def _refusal(_: Request, error: Exception) -> Response:
    hint = error.hint if isinstance(error, CyberineError) else "Fix that, then try again."
    status = 412 if isinstance(error, OutdatedError) else 409
    said = {"error": visible(str(error)), "hint": visible(hint)}
    return JSONResponse(said, 400 if isinstance(error, UsageError) else status)
