"""The commands that act on a run. Each is defined once: its fields, its text form and its effect.

The text form is what a clone, or plain git, pushes as a commit's message: `pick ID NAME --force`.
"""

import asyncio
import math
import shlex
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, StringConstraints

from cyberined.config.files import read_user_settings
from cyberined.engines.api.client import Dollars
from cyberined.errors import CyberineError, UsageError
from cyberined.git.snapshot import missing_files
from cyberined.landing.land import revert
from cyberined.lifecycle.admit import admit_pushed, configured
from cyberined.lifecycle.finish import write_verdict
from cyberined.lifecycle.runner import context_of, drive, record_selection
from cyberined.model.base import FrozenModel
from cyberined.model.options import CHECK
from cyberined.model.parsing import validate
from cyberined.model.request import Request, fold, unfold
from cyberined.model.run import (
    AdmittedRun,
    AlreadyDecidedError,
    DecidedRun,
    LandedRun,
    Run,
    RunConfig,
)
from cyberined.model.selection import SYNTHESIS, Contest, Take
from cyberined.model.settings import Settings, lower_case
from cyberined.modes.candidates import choose, continue_candidate, take_in_edits
from cyberined.runs.journal import Journal
from cyberined.runs.liveness import require_run_lock, run_lock
from cyberined.runs.lookup import current, target_has_changes
from cyberined.workers.engine_health import unpause

_DRIVER_STOPS_SECONDS = 120
_POLL_SECONDS = 0.1


class Command(FrozenModel):
    """Fields without a default are the text form's arguments, and the others its options."""

    claims: ClassVar[bool] = False
    """Whether it applies to a request that no daemon has claimed yet."""

    run: str
    """The run's id, or any unique start of it."""

    async def execute(self, journal: Journal) -> None:
        """Carry it out in the repository that owns the run, and drive the run as far as it goes."""
        raise NotImplementedError

    def to_text(self) -> str:
        words = [type(self).__name__.lower()]
        for name, value in self.model_dump(exclude_defaults=True).items():
            if type(self).model_fields[name].is_required():
                words.append(fold(value))
            else:
                words.append(f"--{name}" + ("" if value is True else f"={fold(str(value))}"))
        return f"{shlex.join(words)}\n"


class Cancel(Command):
    """Stop a run. It returns once the agents are gone and their work is kept."""

    claims = True

    async def execute(self, journal: Journal) -> None:
        await journal.update("cancellation requested", Run.request_cancellation)
        async with require_run_lock(journal, _DRIVER_STOPS_SECONDS):
            await drive(journal)


class Resume(Command):
    """Go on with an interrupted run, or try again what failed, was cancelled or was held."""

    claims = True

    check: str | None = None
    budget: Dollars | None = None

    async def execute(self, journal: Journal) -> None:
        while True:
            async with run_lock(journal.repo, journal.run.id) as taken:
                run = await journal.refresh()
                if taken:
                    return await self._resume(journal, run)
            if run.active:  # someone else is driving it, and this takes over only if they die
                await asyncio.sleep(_POLL_SECONDS)
                if not (await journal.refresh()).active:
                    return None

    async def _resume(self, journal: Journal, run: Run) -> None:
        if run.state in ("failed", "cancelled") or (isinstance(run, DecidedRun) and run.held):
            unpause(limits_too=False)  # the user may just have logged in again
            config = await _reread_config(journal, self.check)
            await journal.update("resumed", lambda run: run.retry(config))
        if (budget := self.budget) and journal.run.active:
            event = f"the budget is now ${budget:g}"
            await journal.update(event, lambda run: run.as_admitted().set_budget(budget))
        await drive(journal)


class Land(Command):
    """Land a result that was held, or that was not to land by itself."""

    force: bool = False
    take: Annotated[Take, BeforeValidator(lower_case)] | None = None
    """If it is not given: as the last `land` had it, or else the ignored files."""
    message: (
        Annotated[
            str, StringConstraints(strip_whitespace=True, min_length=1, pattern=r"^[^\x00]*$")
        ]
        | None
    ) = None

    async def execute(self, journal: Journal) -> None:
        seconds = _DRIVER_STOPS_SECONDS if isinstance(journal.run, DecidedRun) else 5
        async with require_run_lock(journal, seconds):
            run = (await current(journal.repo, journal.run)).as_decided()
            if isinstance(run, LandedRun):
                await self._refuse_if_too_late(journal, run)
            elif run.state != "completed":
                if run.dropped:
                    event = f"its landing {run.dropped[:12]} was dropped from the target"
                    await journal.update(event, lambda _: run)
                config = await _reread_config(journal)
                await journal.update(
                    "the user asks to land" + (", skipping the check" if self.force else ""),
                    lambda run: (
                        run.as_decided()
                        .retry(config)
                        .request_landing(force=self.force, take=self.take, message=self.message)
                    ),
                )
            await drive(journal)

    async def _refuse_if_too_late(self, journal: Journal, run: LandedRun) -> None:
        if run.undone:
            raise UsageError(
                f"run {run.id} was undone",
                hint=f"`git revert {run.undone[:12]}` or `cyberine apply {run.id}` brings it back.",
            )
        fact = f"run {run.id} has landed already"
        if self.message:
            raise UsageError(fact, hint="Its message stays as it is.")
        for doubt in run.doubts if self.take == "all" else ():
            if doubt.files and await missing_files(journal.repo.git, run.landed, [doubt]):
                command = f"git cherry-pick --no-commit {doubt.files[:12]}"
                raise UsageError(fact, hint=f"`{command}` stages the files that were left out.")


class Undo(Command):
    """Revert a landing with a new commit."""

    force: bool = False

    async def execute(self, journal: Journal) -> None:
        async with require_run_lock(journal):
            run = await current(journal.repo, journal.run)
            if isinstance(run, DecidedRun) and run.dropped:
                target = run.config.target
                hint = f"There is nothing to undo. `cyberine land {run.id}` lands it again."
                if await target_has_changes(journal.repo, run):
                    hint = f"Its changes are on {target} in other commits. "
                    hint += "Revert those with `git revert`."
                fact = f"landed as {run.dropped[:12]}, which is no longer part of {target}"
                raise CyberineError(f"run {run.id} {fact}", hint=hint)
            if undone := run.as_landed().undone:
                raise UsageError(
                    f"run {run.id} is undone already", hint=f"See `git show {undone}`."
                )
            commit = await revert(await context_of(journal), force=self.force)

            def finished(run: Run) -> Run:
                return run.as_landed().finish_undo(commit, forced=self.force)

            await write_verdict(journal, finished(journal.run))
            await journal.update(f"undone by {commit[:12]}", finished)


class Pick(Command):
    """Choose a candidate. This may overtake a judge that is still at work."""

    name: str
    force: bool = False

    async def execute(self, journal: Journal) -> None:
        while True:
            async with run_lock(journal.repo, journal.run.id) as taken:
                contest = _open_contest(await journal.refresh())
                if taken:
                    await take_in_edits(await context_of(journal))
                    await self._choose(journal, contest)
                    await drive(journal)
                    return
            if journal.run.state == "judging":
                await self._choose(journal, contest)
                break
            await asyncio.sleep(_POLL_SECONDS)
        async with require_run_lock(journal, math.inf):  # the driver lands it, unless it has left
            await drive(journal)

    async def _choose(self, journal: Journal, contest: Contest) -> None:
        run = journal.run.as_admitted()
        candidate = run.candidate(self.name)
        if candidate.commit is None:
            raise CyberineError(f"{candidate.name} changed nothing", hint="Pick another.")
        if not (candidate.eligible or self.force):
            raise CyberineError(
                f"{candidate.name} does not pass the check ({candidate.check})",
                hint=f"See `cyberine logs {run.id}`. Pick another, or insist with --force.",
            )
        why = "the user picked it" + ("" if candidate.eligible else ", although it fails the check")
        await record_selection(journal, choose(contest, candidate, "person", why))


class Judge(Command):
    """Have the judge choose among the candidates."""

    async def execute(self, journal: Journal) -> None:
        await _ask(journal, "judge")


class Synthesize(Command):
    """Have the candidates blended into one."""

    async def execute(self, journal: Journal) -> None:
        await _ask(journal, "synthesize")


class Tell(Command):
    """Have one competitor of a manual run go on from its work so far."""

    name: str
    text: str

    async def execute(self, journal: Journal) -> None:
        Request(self.text)  # held to the limits of a task
        async with require_run_lock(journal) as run:
            contest, ctx = _open_contest(run), await context_of(journal)
            if run.state != "awaiting-decision":
                raise UsageError(
                    f"run {run.id} is {run.state}", hint="`tell` is for a --manual run."
                )
            await ctx.steps.recover()
            await take_in_edits(ctx)
            await continue_candidate(ctx, contest, ctx.run.candidate(self.name), self.text)
            await write_verdict(journal, journal.run)


COMMANDS = {kind.__name__.lower(): kind for kind in Command.__subclasses__()}


def parse_command(message: str) -> Command:
    """Read a command from the subject of a pushed commit."""
    try:
        name, *words = shlex.split(message.partition("\n")[0])
        kind = COMMANDS[name]
        required = [name for name, field in kind.model_fields.items() if field.is_required()]
        arguments = (unfold(word) for word in words if not word.startswith("--"))
        fields: dict[str, object] = dict(zip(required, arguments, strict=True))
    except (ValueError, KeyError):
        forms = ", ".join(map(_usage, COMMANDS.values()))
        raise UsageError("that is no command", hint=f"Valid commands: {forms}.") from None
    options = (word[2:].partition("=") for word in words if word.startswith("--"))
    fields |= {option: unfold(value) if has_one else True for option, has_one, value in options}
    return validate(kind, fields, name)


def _usage(kind: type[Command]) -> str:
    fields = list(kind.model_fields.items())[1:]
    words = (name.upper() if field.is_required() else f"[--{name}]" for name, field in fields)
    return " ".join([kind.__name__.lower(), "ID", *words])


async def _ask(journal: Journal, decider: Literal["judge", "synthesize"]) -> None:
    _open_contest(journal.run)
    async with require_run_lock(journal, _DRIVER_STOPS_SECONDS) as run:
        _open_contest(run)
        await take_in_edits(ctx := await context_of(journal))
        await ctx.update(f"the user asks to {decider}", lambda run: run.ask(decider))
        await drive(journal)


def _open_contest(run: Run) -> Contest:
    """Return the run's contest, or raise if the user cannot decide it now."""
    if isinstance(run, DecidedRun):
        raise AlreadyDecidedError(run)
    if isinstance(run, AdmittedRun) and run.contest and run.state != "running":
        # One that was stopped, say by its budget, is decided among those that finished.
        entered = [one for one in run.candidates if one.name != SYNTHESIS]
        if len(entered) == len(run.contest.fleet) or (entered and not run.active):
            return run.contest
    if run.active:
        raise CyberineError(
            f"the competitors of run {run.id} have not all finished",
            hint=f"Wait for them with `cyberine wait {run.id}`.",
        )
    raise UsageError(f"run {run.id} has no candidates", hint=f"See `cyberine show {run.id}`.")


async def _reread_config(journal: Journal, check: str | None = None) -> RunConfig:
    """Read `check` and `setup` again, so that fixing them does not cost the agents' work."""
    repo, run = journal.repo, journal.run
    if not isinstance(run, AdmittedRun):
        return await admit_pushed(repo, run.request_ref, run.request)
    config = run.config
    files, _ = await configured(repo, read_user_settings(), config.target)
    if check is None and files.get("check") != config.configured_check:
        check = files.get("check") or ""
    fresh = {"check": Settings(**CHECK.layer(check, "--check")).check} if check is not None else {}
    is_default = config.check_is_default and not fresh
    if "setup" in files or not is_default:
        fresh["setup"] = files.get("setup")
    return config.model_copy(
        update={
            "settings": config.settings.model_copy(update=fresh),
            "check_is_default": is_default,
            "configured_check": files.get("check"),
        }
    )
