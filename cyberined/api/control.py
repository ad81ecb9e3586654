"""What the user can ask of a run: cancel, resume, land, apply and undo."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Annotated, Any, Literal, Self
from urllib.parse import quote, unquote

from pydantic import BeforeValidator, StringConstraints

from cyberined.config.files import read_user_settings
from cyberined.errors import CyberineError, UsageError
from cyberined.git.branch_update import change_files
from cyberined.git.checkout import BusyError, has_applied, head_of, top_of
from cyberined.git.command import Git
from cyberined.git.commits import graft
from cyberined.git.diff import changes
from cyberined.git.snapshot import missing_files
from cyberined.landing.land import revert
from cyberined.lifecycle.admit import admit_pushed, configured
from cyberined.lifecycle.finish import write_verdict
from cyberined.lifecycle.runner import drive, steps_of
from cyberined.model.base import FrozenModel
from cyberined.model.names import Oid
from cyberined.model.options import CHECK
from cyberined.model.parsing import validate
from cyberined.model.run import Run, RunConfig
from cyberined.model.settings import Settings, lower_case
from cyberined.model.steps import Setup
from cyberined.runs.journal import Journal
from cyberined.runs.lock import driver_of, run_lock
from cyberined.runs.reports import current, target_has_changes
from cyberined.text import abbreviate_list
from cyberined.workers.engine_health import unpause
from cyberined.workers.local import LocalWorker

_DRIVER_STOPS_SECONDS = 120
_LOOK_SECONDS = 0.5


async def try_again(journal: Journal, event: str, check: str | None = None, **also: Any) -> None:
    run = journal.run
    brief = await _read_afresh(journal, check)
    if not (run.result or run.asked) and brief.settings.mode == "swarm":
        also |= {"mode": "swarm", "contest": None, "candidates": (), "matrix": {}}
    if run.result and run.work:
        # The hooks, the signing key or the files to take may be what the user has changed.
        also |= {"result": run.work, "committed": None}
    await journal.set(
        event,
        **going_on(run),
        brief=brief,
        attempt=run.attempt + 1,
        **{"mode": run.mode or brief.settings.mode} | also,
    )


async def set_budget(journal: Journal, budget: float) -> None:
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


async def _read_afresh(journal: Journal, check: str | None) -> RunConfig:
    """A fixed `check` or `setup` must not cost the agents' work. The rest stays as it was."""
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


class LandOptions(FrozenModel):
    force: bool = False
    take: Annotated[Literal["none", "ignored", "all"], BeforeValidator(lower_case)] | None = None
    """If it is not given: as the last `land` had it, or else the ignored files."""
    message: (
        Annotated[
            str, StringConstraints(strip_whitespace=True, min_length=1, pattern="^[^\\x00]*$")
        ]
        | None
    ) = None

    @classmethod
    def of(cls, **given: object) -> Self:
        return validate(cls, given, "land")

    @classmethod
    def from_words(cls, words: Sequence[str]) -> Self:
        """Read the options of a pushed command."""
        pairs = (word.removeprefix("--").partition("=") for word in words)
        return cls.of(**{name: unquote(value) if has else True for name, has, value in pairs})

    def words(self) -> list[str]:
        given = self.model_dump(exclude_defaults=True).items()
        return [
            f"--{name}" + ("" if value is True else f"={quote(value)}") for name, value in given
        ]


def require_ours(journal: Journal) -> None:
    if journal.run.home != journal.repo.identity:
        raise UsageError(
            f"run {journal.run.id} belongs to another repository",
            hint="This cannot be sent through git, so run the command there.",
        )


@asynccontextmanager
async def require_run_lock(journal: Journal, seconds: float = 5) -> AsyncIterator[Run]:
    """Take the lock of a run that nobody is driving, or raise."""
    require_ours(journal)
    run_id = journal.run.id
    for _ in itertools.takewhile(
        lambda waited: waited < seconds, itertools.count(0, _LOOK_SECONDS)
    ):
        async with run_lock(journal.repo, run_id, _LOOK_SECONDS) as taken:
            if taken:
                yield await journal.refresh()
                return
        if (driver := driver_of(journal.repo, run_id)) and driver.is_suspended():
            cancelling = (await journal.refresh()).cancel_requested
            raise CyberineError(
                f"the driver of run {run_id} is suspended (process {driver.pid})",
                hint=f"Continue it with `fg` in its terminal, or with `{driver.continue_command}`. "
                + ("It then cancels the run." if cancelling else "Then try again."),
            )
    raise CyberineError(
        f"run {run_id} is in progress", hint=f"Follow it with `cyberine wait {run_id}`."
    )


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
    async with require_run_lock(journal, _DRIVER_STOPS_SECONDS):
        return await drive(journal)


async def resume(journal: Journal, check: str | None = None, budget: float | None = None) -> Run:
    """Go on with an interrupted run; or try again what failed, was cancelled or was held."""
    require_ours(journal)
    while True:
        async with run_lock(journal.repo, journal.run.id) as taken:
            run = await journal.refresh()
            if taken:
                if run.state in ("failed", "cancelled") or run.held:
                    unpause(limits_too=False)  # the user may just have logged in again
                    await try_again(journal, "resumed", check)
                if budget and journal.run.active:
                    await set_budget(journal, budget)
                return await drive(journal)
        if not run.active:
            continue
        # Someone else is driving it, and this takes over only if they die.
        await asyncio.sleep(0.2)
        if not (await journal.refresh()).active:
            return journal.run


async def land(journal: Journal, options: LandOptions) -> Run:
    async with require_run_lock(journal, _DRIVER_STOPS_SECONDS if journal.run.result else 5):
        run = await current(journal.repo, journal.run)
        if run.dropped:
            event = f"its landing {run.dropped[:12]} was dropped from the target"
            await journal.update(event, lambda _: run.with_(dropped=None))
        if run.undone:
            raise UsageError(
                f"run {run.id} was undone",
                hint=f"`git revert {run.undone[:12]}` or `cyberine apply {run.id}` brings it back.",
            )
        if run.state != "completed":
            require_result(run)
            event = "the user asks to land" + (", skipping the check" if options.force else "")
            await try_again(
                journal,
                event,
                land_requested=True,
                forced=options.force or run.forced,
                take=options.take or (run.take if run.land_requested else "ignored"),
                message=options.message or run.message,
            )
        elif run.landed:
            await _refuse_late_options(journal, run.landed, options)
        return await drive(journal)


async def _refuse_late_options(journal: Journal, landed: Oid, options: LandOptions) -> None:
    fact = f"run {journal.run.id} has landed already"
    if options.message:
        raise UsageError(fact, hint="Its message stays as it is.")
    for doubt in journal.run.doubts if options.take == "all" else ():
        if doubt.files and await missing_files(journal.repo.git, landed, [doubt]):
            command = f"git cherry-pick --no-commit {doubt.files[:12]}"
            raise UsageError(fact, hint=f"`{command}` stages the files that were left out.")


async def undo(journal: Journal, *, force: bool = False) -> Run:
    async with require_run_lock(journal):
        run = await current(journal.repo, journal.run)
        if run.dropped:
            raise await _nothing_to_revert(journal, run)
        if run.landed is None:
            raise UsageError(f"run {run.id} has not landed", hint="There is nothing to undo.")
        if run.undone:
            raise UsageError(
                f"run {run.id} is undone already", hint=f"See `git show {run.undone}`."
            )
        commit = await revert(await steps_of(journal), run.landed, force=force)
        reason = f"landed as {run.landed[:12]}, then undone by {commit[:12]}"
        reason += ", with the check and the hooks skipped" if force else ""
        await write_verdict(journal, journal.run.with_(undone=commit, reason=reason))
        return await journal.set(f"undone by {commit[:12]}", undone=commit, reason=reason)


async def _nothing_to_revert(journal: Journal, run: Run) -> CyberineError:
    assert run.brief
    assert run.dropped
    target = run.brief.target
    hint = f"There is nothing to undo. `cyberine land {run.id}` lands it again."
    if await target_has_changes(journal.repo, run):
        hint = f"Its changes are on {target} in other commits. Revert those with `git revert`."
    return CyberineError(
        f"run {run.id} landed as {run.dropped[:12]}, which is no longer part of {target}", hint=hint
    )


def require_result(run: Run) -> None:
    if run.result is None:
        raise UsageError(
            f"run {run.id} has no result: it is {run.state}",
            hint=f"`cyberine show {run.id}` names the next step.",
        )


async def apply(journal: Journal, here: Git) -> list[str]:
    """All of the run's own changes or none, and never over the user's. Gives the changed paths."""
    run = journal.run
    require_result(run)
    assert run.brief
    assert run.result
    top, head = await top_of(here), await head_of(here)
    if not (top and head):
        raise UsageError("no commit is checked out here", hint="Use `cyberine land`.")
    git = Git(top)
    settings = run.brief.settings
    worker = LocalWorker(
        journal.repo, read_user_settings().user_only, settings.limits.agents, run.id
    )
    ours, setup = await graft(git, head, run.brief.base), Setup.of(settings, run.brief.start)
    merged = await worker.merge_trees(ours, run.result, setup, settings.limits.check_timeout)
    if merged.conflicts:
        raise CyberineError(
            f"the result conflicts with HEAD in {abbreviate_list(merged.conflicts)}",
            hint=f"`cyberine land {run.id}` would have an agent resolve that.",
        )
    paths = [change.path for change in await changes(git, head, merged.tree)]
    try:
        await change_files(git, head, merged.tree)
    except BusyError as error:
        if await has_applied(git, head, merged.tree):
            return []
        hint = "Commit or move them, then try again."
        raise CyberineError(f"nothing was applied: {error}", hint=hint) from None
    return paths
