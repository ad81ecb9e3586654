"""The form that starts a run, or a backlog once its order has been shown."""

import asyncio
import os
import secrets
import time
from dataclasses import replace
from typing import Literal, NamedTuple

from cachetools import LRUCache
from starlette.requests import Request as HttpRequest
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route

from cyberined.api.backlogs import OrderPreview
from cyberined.api.client import Client, ItemSummary
from cyberined.errors import UsageError
from cyberined.model import options
from cyberined.model.base import FrozenModel
from cyberined.model.request import Request
from cyberined.model.steps import key_of
from cyberined.web.parameters import form_of
from cyberined.web.plan_graph import backlog_of
from cyberined.web.rendering import render, visible
from cyberined.web.repositories import Repositories, run_path

_KEPT = 32


class StartForm(FrozenModel):
    """A blank field leaves its setting as it is."""

    repository: str
    kind: Literal["task", "backlog"] = "task"
    task: str = ""
    target: str = ""
    mode: str = ""
    fleet: str = ""
    check: str = ""
    landing: str = ""
    delivery: Literal["", "merge", "squash", "pull_request"] = ""
    budget: str = ""
    order: str = ""
    total_budget: str = ""
    autopilot: bool = False
    nonce: str = ""
    """Is new for each blank form, and so tells a repeated request from the same task anew."""
    shown_target: str = ""
    """The branch that the page has shown as the one in force."""
    ordering: str = ""
    """The key of the backlog's order that the page has shown."""

    def like(self) -> Request:
        """Make a request that has the form's options, and only a stand-in for its task."""
        is_manual, is_proposed = self.landing == "manual", self.delivery == "pull_request"
        fields = [
            ("the field Branch", options.TARGET, self.target),
            ("the field Mode", options.MODE, self.mode),
            ("the field Fleet", options.FLEET, self.fleet),
            ("the field Check", options.CHECK, self.check),
            ("the field Landing", options.LAND, "" if is_manual else self.landing),
            ("the field Landing", options.MANUAL, "true" if is_manual else ""),
            ("the field Delivery", options.LANDING, "" if is_proposed else self.delivery),
            (
                "the field Delivery",
                options.PULL_REQUEST,
                self.delivery and str(is_proposed).lower(),
            ),
            ("the field Budget", options.BUDGET, self.budget),
        ]
        if self.kind == "backlog":
            fields += [
                ("the field Order", options.ORDER, self.order),
                ("the field Total budget", options.TOTAL_BUDGET, self.total_budget),
            ]
        choices = (options.Choice(name, one, text.strip() or None) for name, one, text in fields)
        autopilot = "Autopilot" if self.autopilot else None
        chosen = options.from_choices(choices, os.environ, autopilot=autopilot)
        return Request("- Task", chosen, each=self.kind == "backlog")

    @property
    def order_inputs(self) -> tuple[str, ...]:
        """The fields that a backlog's order depends on. The others may change after it is shown."""
        return self.repository, self.task, self.target, self.order


class _Ordering(NamedTuple):
    form: StartForm
    preview: asyncio.Task[OrderPreview]
    began: float


class Start:
    def __init__(self, repositories: Repositories) -> None:
        self._repositories = repositories
        self._starts: LRUCache[str, asyncio.Task[dict[str, object]]] = LRUCache(_KEPT)
        self._orderings: LRUCache[str, _Ordering] = LRUCache(_KEPT)

    def routes(self) -> list[Route]:
        return [
            Route("/new", self._blank_form),
            Route("/new/settings", self._settings, methods=["POST"]),
            Route("/new/orderings", self._begin_ordering, methods=["POST"]),
            Route("/new/orderings/{key}", self._order),
            Route("/new/orderings/{key}/cancel", self._cancel_ordering, methods=["POST"]),
            Route("/runs", self._start_once, methods=["POST"]),
        ]

    async def _blank_form(self, _: HttpRequest) -> Response:
        clients = await self._repositories.all()
        return HTMLResponse(render("start", clients=clients, nonce=secrets.token_hex(8)))

    async def _settings(self, request: HttpRequest) -> Response:
        """Show the settings that a run would get, as the code that admits it resolves them."""
        form = await form_of(request, StartForm)
        client = await self._repositories.get(form.repository)
        config, is_dirty = await client.resolve(form.like()), await client.has_uncommitted_changes()
        return HTMLResponse(render("start_settings", form=form, config=config, is_dirty=is_dirty))

    async def _begin_ordering(self, request: HttpRequest) -> Response:
        """Have a backlog ordered in the background, unless that is under way already."""
        form = await form_of(request, StartForm)
        client = await self._repositories.get(form.repository)
        like = await _like_as_shown(client, form)
        for key, one in self._orderings.items():
            if one.form.order_inputs == form.order_inputs and not one.preview.done():
                return JSONResponse({"key": key}, 202)
        preview = asyncio.create_task(client.preview_each(form.task, like, source="the list"))
        # Or asyncio would log a refusal that no page has asked for as a bug.
        preview.add_done_callback(lambda task: task.cancelled() or task.exception())
        key = secrets.token_hex(8)
        self._orderings[key] = _Ordering(form, preview, time.monotonic())
        return JSONResponse({"key": key}, 202)

    async def _order(self, request: HttpRequest) -> Response:
        """Show a backlog's order. Wait a little for one that is not ready, and then say so."""
        ordering = self._ordering(request.path_params["key"])
        await asyncio.wait([ordering.preview], timeout=1)
        if ordering.preview.cancelled():
            raise _not_ordered()
        if not ordering.preview.done():
            return JSONResponse({"seconds": round(time.monotonic() - ordering.began)}, 202)
        preview = ordering.preview.result()
        items = [
            ItemSummary(
                id=one.id,
                title=one.title,
                builds_on=one.after,
                follows=one.follows,
                planner_question=one.question,
            )
            for one in preview.plan.items
        ]
        root = (await self._repositories.get(ordering.form.repository)).repo.root
        values = {"preview": preview, "backlog": backlog_of(items, None), "root": root}
        return HTMLResponse(render("start_order", **values))

    async def _cancel_ordering(self, request: HttpRequest) -> Response:
        if ordering := self._orderings.pop(request.path_params["key"], None):
            ordering.preview.cancel()
        return Response(status_code=204)

    def _ordering(self, key: str) -> _Ordering:
        if key not in self._orderings:
            raise _not_ordered()
        return self._orderings[key]

    async def _start_once(self, request: HttpRequest) -> Response:
        """Start what the form asks for. A repeated request gets the first one's answer."""
        form = await form_of(request, StartForm)
        key = key_of(form.model_dump(exclude={"shown_target"}))
        start = self._starts.get(key)
        if start is None or (start.done() and start.exception()):
            start = self._starts[key] = asyncio.create_task(self._start(form))
        return JSONResponse(await asyncio.shield(start), 201)

    async def _start(self, form: StartForm) -> dict[str, object]:
        client = await self._repositories.get(form.repository)
        like = await _like_as_shown(client, form)
        if form.kind == "task":
            report = await client.submit(replace(like, task=form.task))
            run_id, notices = report.id, list(report.notices)
        else:
            ordering = self._ordering(form.ordering)
            if ordering.form.order_inputs != form.order_inputs or not ordering.preview.done():
                raise _not_ordered()
            submitted = await client.submit_previewed(form.task, like, ordering.preview.result())
            run_id, notices = submitted.backlog, submitted.notices
        return {"path": run_path(client.repo.root, run_id), "notices": list(map(visible, notices))}


async def _like_as_shown(client: Client, form: StartForm) -> Request:
    """Return `form.like()`, unless the checkout has left the branch that the page has shown."""
    like = form.like()
    if form.shown_target and not like.target:
        target = (await client.resolve(like)).target
        if visible(target) != form.shown_target:
            raise UsageError(
                f"the branch is now {target}, and no longer {form.shown_target}",
                hint="Try again to use it, or name another in the field Branch.",
            )
    return like


def _not_ordered() -> UsageError:
    return UsageError("the order of this list is not known", hint="Click “Show the order”.")
