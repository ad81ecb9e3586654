"""The lists of runs: the board, the results of a search, and all of one repository's."""

from datetime import date, timedelta
from itertools import groupby
from pathlib import Path

from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route

from cyberined.api.client import Client, RunSummary
from cyberined.api.inbox import labels_of, pauses_of
from cyberined.model.base import now
from cyberined.model.states import ACTIVE, State
from cyberined.web.parameters import number_in
from cyberined.web.rendering import render
from cyberined.web.repositories import Repositories, run_path

_RUNS_ON_A_PAGE = 50
_FILTERS: dict[str, frozenset[State] | None] = {
    "all": None,
    "open": ACTIVE | {"awaiting-decision", "ready"},
    "completed": frozenset({"completed"}),
    "failed": frozenset({"failed"}),
    "cancelled": frozenset({"cancelled"}),
}


class Board:
    def __init__(self, directory: Path, repositories: Repositories) -> None:
        self._directory, self._repositories = directory, repositories

    def routes(self) -> list[Route]:
        return [
            Route("/board", self._board),
            Route("/inbox", self._inbox),
            Route("/search", self._search),
            Route("/runs/{repository}", self._all_runs),
        ]

    async def _board(self, request: Request) -> Response:
        days = number_in(request, "days", 1, digits=4)
        limit = None if "all" in request.query_params else _RUNS_ON_A_PAGE
        inbox = await Client.inbox(self._directory, since=now() - timedelta(days=days), limit=limit)
        return HTMLResponse(render("board", inbox=inbox, days=days, limit=limit))

    async def _inbox(self, _: Request) -> Response:
        """List the paths of the runs that need the user, in the board's order.

        A backlog is left out while its items have something to decide or to do.
        """
        inbox, paths = await Client.inbox(self._directory, limit=None), []
        for one in inbox.needs_you:
            items = one.run.progress
            if not (items and (items.undecided or items.in_progress or items.queued)):
                paths.append(run_path(one.repository, one.run.id))
        return JSONResponse(paths)

    async def _search(self, request: Request) -> Response:
        words = request.query_params.get("q", "").strip()
        pages = max(1, number_in(request, "pages", 1))
        limit = pages * _RUNS_ON_A_PAGE
        found = await Client.search(words, self._directory, limit + 1) if words else []
        roots = [client.repo.root for client in (await self._repositories.all()).values()]
        html = render(
            "search",
            words=words,
            found=found[:limit],
            labels=labels_of(roots) if len(roots) > 1 else {},
            pages=pages,
            has_more=len(found) > limit,
        )
        return HTMLResponse(html)

    async def _all_runs(self, request: Request) -> Response:
        client = await self._repositories.of(request)
        page = max(1, number_in(request, "page", 1))
        chosen = next((one for one in _FILTERS if one == request.query_params.get("show")), "all")
        end = page * _RUNS_ON_A_PAGE
        latest = await client.list_runs(end + 1, states=_FILTERS[chosen])
        latest.sort(key=lambda one: one.updated or now(), reverse=True)
        runs = latest[end - _RUNS_ON_A_PAGE : end]
        html = render(
            "all_runs",
            root=client.repo.root,
            label=self._repositories.label(client.repo.root),
            total=await client.count_runs(),
            filters=_FILTERS,
            chosen=chosen,
            days=_by_day(runs),
            paused=pauses_of(runs),
            page=page,
            has_more=len(latest) > end,
        )
        return HTMLResponse(html)


def _by_day(runs: list[RunSummary]) -> list[tuple[str, list[RunSummary]]]:
    """Group runs under the names of their days, the latest first."""
    runs = sorted(runs, key=lambda one: one.dated or now(), reverse=True)
    days = groupby(runs, lambda one: (one.dated or now()).astimezone().date())
    names = {date.today(): "Today", date.today() - timedelta(days=1): "Yesterday"}
    return [(names.get(day, f"{day:%A} {day.day} {day:%B %Y}"), list(some)) for day, some in days]
