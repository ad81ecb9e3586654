"""Keeping a run from starting while its issue is closed, or is blocked by one that is open."""

import asyncio
from contextlib import suppress

from cyberined.errors import CyberineError
from cyberined.forges.base import Forge, ForgeError, ForgeUnavailableError, Issue
from cyberined.lifecycle.forge import comment_once_on_issue, forge_of, through_forge_outage
from cyberined.lifecycle.forge_texts import block
from cyberined.lifecycle.issue_links import blockers_among, is_same_project, name_of, open_blockers
from cyberined.lifecycle.issues import stop_if_issue_closed
from cyberined.model.run_config import IssueLink
from cyberined.model.states import StopError
from cyberined.model.steps import key_of
from cyberined.runs.backlogs import backlog_of
from cyberined.runs.context import RunContext
from cyberined.system.locks import waiting
from cyberined.text import abbreviate_list, one_line


async def wait_for_blockers(ctx: RunContext) -> bool:
    """Wait until no open issue blocks the run. Say whether it lost its place in the queue."""
    if not (ctx.config.starts_at_tip and (link := ctx.config.issue)):
        return False
    blockers = _Blockers(ctx, link)
    async with waiting("waiting for an issue") as report:
        while names := await through_forge_outage(ctx, blockers.look):
            await report(f"{names} to be closed")
            await asyncio.sleep(ctx.user_only.forge.poll)
    was_blocked = ctx.run.is_blocked
    await _record(ctx, "no open issue blocks it", is_blocked=False)
    return was_blocked


async def _record(ctx: RunContext, event: str, *, is_blocked: bool) -> None:
    await ctx.update(event, lambda run: run.admit(run.config.with_issue(is_blocked=is_blocked)))


class _Blockers:
    def __init__(self, ctx: RunContext, link: IssueLink) -> None:
        self._ctx, self._link = ctx, link
        self._names = ""

    async def look(self) -> str:
        """Name the open blockers. Raise if the run can never start."""
        ctx, link = self._ctx, self._link
        if stop := await stop_if_issue_closed(ctx.journal):
            raise StopError(stop)
        forge = await forge_of(ctx.repo, link.remote)
        numbers = [link.number] if link.parts else [link.number, *link.between]
        if not (found := [one for number in numbers for one in await open_blockers(forge, number)]):
            return ""
        issue, epic = await forge.issue(link.number), await self._epic() or link
        # Among an epic's own issues, its backlog keeps the order.
        ordered = epic.numbers if epic.parts else set()
        found = [
            one for one in found if not (is_same_project(one, issue) and one.number in ordered)
        ]
        names = one_line(abbreviate_list(sorted({name_of(one, issue) for one in found})), 400)
        if names and names != self._names:
            await self._refuse_a_cycle(forge, issue, found, {epic.number, *link.numbers})
            await _record(ctx, f"it is blocked by {names}", is_blocked=True)
            await self._post(forge, names)
        self._names = names
        return names

    async def _epic(self) -> IssueLink | None:
        backlog = await backlog_of(self._ctx.repo, self._ctx.run)
        return backlog.run.config.issue if backlog else None

    async def _refuse_a_cycle(
        self, forge: Forge, issue: Issue, blockers: list[Issue], own: set[int]
    ) -> None:
        """Raise if a blocker waits for an issue that stays open until the run has landed."""
        for blocker in (one for one in blockers if is_same_project(one, issue)):
            if reached := await blockers_among(forge, blocker, own):
                raise CyberineError(
                    f"#{issue.number} is blocked by #{blocker.number}, "
                    f"which in turn waits for #{min(reached)}",
                    hint="Remove one of those links on the forge, "
                    f"then run `cyberine resume {self._ctx.run.id}`.",
                )

    async def _post(self, forge: Forge, names: str) -> None:
        """Say on the issue, only the first time, what the run waits for."""
        journal, run = self._ctx.journal, self._ctx.run
        text = f"Run `{run.id}` starts by itself once these are closed:\n\n{block(names)}"
        key = key_of(run.request, "blocked")
        with suppress(ForgeError, ForgeUnavailableError):  # the run's own record says it too
            await comment_once_on_issue(journal, forge, self._link.number, key, text)
