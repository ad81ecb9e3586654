"""The board of all repositories' runs, and the list of one repository's."""

from datetime import timedelta
from pathlib import Path

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from cyberined.api.client import Client
from cyberined.model.base import now
from cyberined.web.parameters import number_in
from cyberined.web.rendering import render
from cyberined.web.repositories import Repositories

_RUNS_ON_A_PAGE = 50


class Board:
    def __init__(self, directory: Path, repositories: Repositories) -> None:
        self._directory, self._repositories = directory, repositories

    def routes(self) -> list[Route]:
        return [Route("/board", self._board), Route("/runs/{repository}", self._all_runs)]

    async def _board(self, request: Request) -> Response:
        days = number_in(request, "days", 1, digits=4)
        inbox = await Client.inbox(self._directory, since=now() - timedelta(days=days))
        clients = await self._repositories.all()
        return HTMLResponse(render("board", inbox=inbox, days=days, clients=clients))

    async def _all_runs(self, request: Request) -> Response:
        client, page = (
            await self._repositories.get(request.path_params["repository"]),
            max(1, number_in(request, "page", 1)),
        )
        end = page * _RUNS_ON_A_PAGE
        runs = sorted(await client.list_runs(end), key=lambda one: one.updated or now())[::-1]
        total = await client.count_runs()
        runs = runs[end - _RUNS_ON_A_PAGE : end if total > end else None]
        values = {"runs": runs, "page": page, "total": total, "has_more": total > end}
        return HTMLResponse(render("all_runs", root=client.repo.root, **values))
