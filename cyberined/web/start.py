"""The form that starts a run."""

import os
from typing import Literal

from starlette.requests import Request as HttpRequest
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route

from cyberined.model import options
from cyberined.model.base import FrozenModel
from cyberined.model.request import Request
from cyberined.web.parameters import form_of
from cyberined.web.rendering import render, visible
from cyberined.web.repositories import Repositories, run_path


class StartForm(FrozenModel):
    repository: str
    task: str
    mode: str = ""
    fleet: str = ""
    check: str = ""
    landing: Literal["", "never", "manual"] = ""
    autopilot: bool = False

    def request(self) -> Request:
        """A blank field leaves its setting as it is."""
        mode, landing = ("fusion", "always") if self.autopilot else (self.mode, self.landing)
        fields = {
            options.MODE: ("the mode", mode),
            options.FLEET: ("the fleet", self.fleet),
            options.CHECK: ("the check", self.check),
            options.LAND: ("the landing", "" if landing == "manual" else landing),
            options.MANUAL: ("the landing", "true" if landing == "manual" else ""),
        }
        given = {option: (name, text.strip() or None) for option, (name, text) in fields.items()}
        return Request(self.task, options.from_variables(os.environ) | options.from_flags(given))


class Start:
    def __init__(self, repositories: Repositories) -> None:
        self._repositories = repositories

    def routes(self) -> list[Route]:
        return [Route("/new", self._start_form), Route("/runs", self._start, methods=["POST"])]

    async def _start_form(self, _: HttpRequest) -> Response:
        return HTMLResponse(render("start", clients=await self._repositories.all()))

    async def _start(self, request: HttpRequest) -> Response:
        form = await form_of(request, StartForm)
        client = await self._repositories.get(form.repository)
        report = await client.submit(form.request())
        notices = list(report.notices)
        if await client.has_uncommitted_changes():
            notices.append("agents will not see your uncommitted changes")
        path = run_path(client.repo.root, report.id)
        return JSONResponse({"path": path, "notices": list(map(visible, notices))}, 201)
