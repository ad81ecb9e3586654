"""What a person can ask of a run that exists: cancel it, try again, land it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from cyberined.config.files import read_user_settings
from cyberined.errors import CyberineError, UsageError
from cyberined.landing.undo import revert
from cyberined.model.options import CHECK
from cyberined.model.run import Brief, Run
from cyberined.model.settings import Settings
from cyberined.operations.admission import configured
from cyberined.operations.claims import admit_pushed
from cyberined.operations.conclusion import write_verdict
from cyberined.operations.driver import drive, steps_of
from cyberined.runs.journal import Journal
from cyberined.runs.wheel import wheel
from cyberined.workers.health import unpause

_DRIVER_STOPS_SECONDS = 120


def require_ours(journal: Journal) -> None:
    if journal.run.home != journal.repo.identity:
        raise UsageError(
            f"run {journal.run.id} belongs to another repository",
            hint="This cannot be sent through git, so run the command there.",
        )


@asynccontextmanager
async def in_charge(journal: Journal, seconds: float = 5) -> AsyncIterator[Run]:
    """Take the wheel of a run that nobody is driving."""
    require_ours(journal)
    run_id = journal.run.id
    async with wheel(journal.repo, run_id, seconds) as taken:
        if not taken:
            raise CyberineError(
                f"run {run_id} is in progress", hint=f"Follow it with `cyberine wait {run_id}`."
            )
        yield await journal.refresh()


async def request_cancellation(journal: Journal) -> None:
    def cancelling(run: Run) -> Run:
        if run.state in ("completed", "failed"):
            raise UsageError(
                f"run {run.id} has already ended as {run.state}", hint="Nothing to do."
            )
        if run.state == "cancelled":
            return run
        return run.with_(cancel_requested=True, state=run.state if run.active else "judging")

    await journal.update("cancellation requested", cancelling)


async def cancel(journal: Journal) -> Run:
    """Returns once the agents are gone and their work is kept."""
    require_ours(journal)
    await request_cancellation(journal)
    async with in_charge(journal, _DRIVER_STOPS_SECONDS):
        return await drive(journal)


async def resume(journal: Journal, check: str | None = None, budget: float | None = None) -> Run:
    """Go on with an interrupted run; or try again what failed, was cancelled or was held."""
    require_ours(journal)
    while True:
        async with wheel(journal.repo, journal.run.id) as taken:
            run = await journal.refresh()
            if taken:
                if run.state in ("failed", "cancelled") or run.held:
                    unpause(limits_too=False)  # the person may just have logged in again
                    await try_again(journal, "resumed", check)
                if budget and journal.run.active:
                    await _set_budget(journal, budget)
                return await drive(journal)
        if not run.active:
            continue
        # Someone else is driving it, and this takes over only if they die.
        await asyncio.sleep(0.2)
        if not (await journal.refresh()).active:
            return journal.run


async def land(journal: Journal, *, force: bool = False) -> Run:
    async with in_charge(journal, _DRIVER_STOPS_SECONDS if journal.run.result else 5) as run:
        if run.undone:
            raise UsageError(
                f"run {run.id} was undone",
                hint=f"`git revert {run.undone[:12]}` or `cyberine apply {run.id}` brings it back.",
            )
        if run.state != "completed":
            require_result(run)
            event = "a person asks to land" + (", skipping the check" if force else "")
            await try_again(journal, event, land_requested=True, forced=force or run.forced)
        return await drive(journal)


async def undo(journal: Journal, *, force: bool = False) -> Run:
    async with in_charge(journal) as run:
        if run.landed is None:
            raise UsageError(f"run {run.id} has not landed", hint="There is nothing to undo.")
        if run.undone:
            raise UsageError(
                f"run {run.id} is undone already", hint=f"See `git show {run.undone}`."
            )
        commit = await revert(await steps_of(journal), run.landed, force=force)
        reason = f"landed as {run.landed[:12]}, then undone by {commit[:12]}"
        reason += ", with the check skipped" if force else ""
        await write_verdict(journal, journal.run.with_(undone=commit, reason=reason))
        return await journal.set(f"undone by {commit[:12]}", undone=commit, reason=reason)


def require_result(run: Run) -> None:
    if run.result is None:
        raise UsageError(
            f"run {run.id} has no result: it is {run.state}",
            hint=f"`cyberine show {run.id}` names the next step.",
        )


async def try_again(journal: Journal, event: str, check: str | None = None, **also: Any) -> None:
    run = journal.run
    brief = await _read_afresh(journal, check)
    if not (run.result or run.asked) and brief.settings.mode == "swarm":
        also |= {"mode": "swarm", "contest": None, "candidates": (), "matrix": {}}
    await journal.set(
        event,
        **going_on(run),
        brief=brief,
        attempt=run.attempt + 1,
        **{"mode": run.mode or brief.settings.mode} | also,
    )


async def _set_budget(journal: Journal, budget: float) -> None:
    if brief := journal.run.brief:
        limits = brief.settings.limits.model_copy(update={"budget_usd": budget})
        settings = brief.settings.model_copy(update={"limits": limits})
        brief = brief.model_copy(update={"settings": settings})
        await journal.set(f"the budget is now ${budget:g}", brief=brief)


def going_on(run: Run) -> dict[str, Any]:
    state = "judging" if run.result else "queued"
    return {
        "state": state,
        "reason": None,
        "merge": None,
        "held": False,
        "waits_for_checkout": False,
    }


async def _read_afresh(journal: Journal, check: str | None) -> Brief:
    """A mended `check` or `setup` must not cost the agents' work. The rest stays as it was."""
    repo, run = journal.repo, journal.run
    if run.brief is None:
        return await admit_pushed(repo, run.request_ref, run.request)
    brief = run.brief
    files, _ = await configured(repo, read_user_settings(), brief.target)
    if check is None and files.get("check") != brief.configured_check:
        check = files.get("check") or ""
    fresh = {"check": Settings(**CHECK.layer(check, "--check")).check} if check is not None else {}
    is_default = brief.check_is_default and not fresh
    if "setup" in files or not is_default:
        fresh["setup"] = files.get("setup")
    return brief.model_copy(
        update={
            "settings": brief.settings.model_copy(update=fresh),
            "check_is_default": is_default,
            "configured_check": files.get("check"),
        }
    )
