"""The commands that act on a run. Each is defined once: its fields, its text form and its effect.

The text form is what a clone, or plain git, pushes as a commit's message: `pick ID NAME --force`.
"""

import asyncio
import math
import re
import secrets
import shlex
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, StringConstraints

from cyberined.api.submit import draft
from cyberined.config.files import read_user_settings
from cyberined.errors import CyberineError, UsageError
from cyberined.git.checkout import uncommitted_ref
from cyberined.git.snapshot import missing_files
from cyberined.git.upstream import upstream_of
from cyberined.landing.land import revert
from cyberined.lifecycle.admit import admit_pushed, configured
from cyberined.lifecycle.finish import write_verdict
from cyberined.lifecycle.following import look_at_pull_request
from cyberined.lifecycle.forge import forge_remote, head_remote_for
from cyberined.lifecycle.locked_settings import require_unlocked
from cyberined.lifecycle.runner import context_of, drive, record_selection
from cyberined.model.base import FrozenModel
from cyberined.model.names import RunId
from cyberined.model.options import CHECK, TARGET
from cyberined.model.parsing import validate
from cyberined.model.request import Request, fold, unfold
from cyberined.model.run import (
    AdmittedRun,
    AlreadyDecidedError,
    DecidedRun,
    Instruction,
    LandedRun,
    Run,
    RunConfig,
)
from cyberined.model.selection import SYNTHESIS, Candidate, Take
from cyberined.model.settings import BudgetUsd, Settings, lower_case
from cyberined.model.steps import key_of
from cyberined.modes.candidates import choose, take_in_edits
from cyberined.runs.context import RunContext, turn_for
from cyberined.runs.journal import Journal
from cyberined.runs.liveness import require_run_lock, run_lock
from cyberined.runs.lookup import current, target_has_changes
from cyberined.runs.next_step import version_of
from cyberined.text import one_line, slug
from cyberined.workers.engine_health import unpause

_DRIVER_STOPS_SECONDS = 120
_POLL_SECONDS = 0.1


class RunChangedError(CyberineError):
    pass


class Command(FrozenModel):
    """Fields without a default are the text form's arguments, and the others its options."""

    claims: ClassVar[bool] = False
    """Whether it applies to a request that no daemon has claimed yet."""

    run: str
    """The run's id, or any unique start of it."""
    if_version: str | None = None
    """A report's `version`. The command is refused if the run has changed since that report."""

    @classmethod
    def verb(cls) -> str:
        return cls.__name__.lower()

    @classmethod
    def of(cls, **fields: object) -> Self:
        """Make a command of the user's words, or raise `UsageError`."""
        return validate(cls, fields, cls.verb())

    async def subject(self, journal: Journal, giver: str) -> Journal:
        """Return the run to execute it on, given the run that it names. Raise if it may not be."""
        if keys := self._overrides(journal.run):
            require_unlocked(keys, read_user_settings().user_only)
        self.require_version(await current(journal.repo, journal.run) if self.if_version else None)
        return journal

    def require_version(self, run: Run | None) -> None:
        """Raise if the run has changed. It can do so until the command holds its lock."""
        if run and self.if_version and self.if_version != version_of(run):
            raise RunChangedError(
                f"run {run.id} has changed since you looked, so nothing was done",
                hint="Look at it again.",
            )

    def _overrides(self, run: Run) -> list[str]:
        """List the settings that it changes or gets around."""
        return ["check"] if getattr(self, "force", False) else []

    async def execute(self, journal: Journal, giver: str) -> None:
        """Carry it out in the repository that owns the run, and drive the run as far as it goes."""
        raise NotImplementedError

    def to_text(self) -> str:
        words = [self.verb()]
        for name, value in self.model_dump(exclude_defaults=True).items():
            if type(self).model_fields[name].is_required():
                words.append(fold(value))
            else:
                words.append(f"--{name}" + ("" if value is True else f"={fold(str(value))}"))
        return f"{shlex.join(words)}\n"


class Cancel(Command):
    """Stop a run. It returns once the agents are gone and their work is kept."""

    claims = True

    async def execute(self, journal: Journal, giver: str) -> None:
        def cancel(run: Run) -> Run:
            self.require_version(None if run.state == "completed" else run)
            return run.request_cancellation()

        await journal.update(f"cancellation requested by {giver}", cancel)
        async with require_run_lock(journal, _DRIVER_STOPS_SECONDS):
            await drive(journal)


class Resume(Command):
    """Go on with an interrupted run, or try again what failed, was cancelled or was held."""

    claims = True

    check: str | None = None
    budget: BudgetUsd | None = None

    def _overrides(self, run: Run) -> list[str]:
        given = {"check": self.check, "limits.budget_usd": self.budget}
        return [key for key, value in given.items() if value is not None]

    async def execute(self, journal: Journal, giver: str) -> None:
        async with _lock_unless_finished_by_another(journal) as taken:
            if not taken:
                return
            self.require_version(run := journal.run)
            if run.state in ("failed", "cancelled") or (isinstance(run, DecidedRun) and run.held):
                unpause(limits_too=False)  # the user may just have logged in again
                config = await _reread_config(journal, self.check)
                await journal.update(f"resumed by {giver}", lambda run: _resumed(run.retry(config)))
            elif run.active:
                await journal.note(f"resumed by {giver}")
            else:
                await look_at_pull_request(journal)
            if (budget := self.budget) and journal.run.active:
                event = f"the budget is now ${budget:g}, by {giver}"
                await journal.update(event, lambda run: run.as_admitted().set_budget(budget))
            await drive(journal)


def _resumed(run: AdmittedRun) -> AdmittedRun:
    """Give a new turn to an agent that gave up. Other work gets one if it fails its check again."""
    work = run.leader
    if work and not run.turn and (work.gave_up or (work.amended and work.unfinished)):
        return run.begin_turn(turn_for(work.name, "retry"))
    return run.grant_repair()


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
    pr: bool = False
    """Open a pull request with it instead."""

    def _overrides(self, run: Run) -> list[str]:
        proposes = isinstance(run, AdmittedRun) and run.config.settings.pull_request
        return super()._overrides(run) + (["pull_request"] if proposes != self.pr else [])

    async def execute(self, journal: Journal, giver: str) -> None:
        seconds = _DRIVER_STOPS_SECONDS if isinstance(journal.run, DecidedRun) else 5
        async with require_run_lock(journal, seconds):
            run = (await _record_if_dropped(journal)).as_decided()
            self.require_version(run)
            if isinstance(run, LandedRun):
                await self._refuse_if_too_late(journal, run)
            elif self.pr and run.state != "completed":
                await self._propose(journal, giver)
            elif run.state != "completed":
                config = await _reread_config(journal)
                config = config.model_copy(update={"remote": await upstream_of(journal.repo)})
                await journal.update(
                    f"{giver} asks to land" + (", skipping the check" if self.force else ""),
                    lambda run: (
                        run.as_decided()
                        .retry(config)
                        .request_landing(force=self.force, take=self.take, message=self.message)
                    ),
                )
            await drive(journal)

    async def _propose(self, journal: Journal, giver: str) -> None:
        if self.force or self.take or self.message:
            raise UsageError("--pr proposes the result as it is", hint="Drop the other flags.")
        config = await _reread_config(journal)
        remote = await forge_remote(journal.repo, config.target)
        await head_remote_for(journal.repo, remote, config.target)
        await journal.update(
            f"{giver} asks for a pull request",
            lambda run: run.as_decided().retry(config).request_proposal(remote),
        )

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

    async def execute(self, journal: Journal, giver: str) -> None:
        async with require_run_lock(journal):
            self.require_version(run := await current(journal.repo, journal.run))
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
            commit, remark = await revert(await context_of(journal), force=self.force), ""
            if await journal.repo.store.resolve(own := uncommitted_ref(run.id)):
                remark = (
                    f". Your own edits went with it; `git cherry-pick -nm1 {own}` restores them"
                )

            def finished(run: Run) -> Run:
                return run.as_landed().finish_undo(commit, forced=self.force, remark=remark)

            await write_verdict(journal, finished(journal.run))
            await journal.update(f"undone by {commit[:12]}, as {giver} asked", finished)


class Pick(Command):
    """Choose a candidate. This may overtake a judge that is still at work."""

    name: str
    force: bool = False

    async def execute(self, journal: Journal, giver: str) -> None:
        while True:
            async with run_lock(journal.repo, journal.run.id) as taken:
                self.require_version(await journal.refresh())
                _require_open_contest(journal.run)
                ctx = await context_of(journal)
                if taken:
                    await take_in_edits(ctx)
                    await self._choose(ctx, giver)
                    await drive(journal)
                    return
            if journal.run.state == "judging":
                await self._choose(ctx, giver)
                break
            await asyncio.sleep(_POLL_SECONDS)
        async with require_run_lock(journal, math.inf):  # the driver lands it, unless it has left
            await drive(journal)

    async def _choose(self, ctx: RunContext, giver: str) -> None:
        run = ctx.run
        candidate = run.candidate(self.name)
        if candidate.commit is None:
            raise CyberineError(f"{candidate.name} changed nothing", hint="Pick another.")
        if not (candidate.eligible or self.force):
            raise CyberineError(
                f"{candidate.name} does not pass the check ({candidate.check})",
                hint=f"See `cyberine logs {run.id}`. Pick another, or insist with --force.",
            )
        why = "the user picked it" + ("" if candidate.eligible else ", although it fails the check")
        await record_selection(ctx.journal, choose(ctx, candidate, "person", why), giver)


class Judge(Command):
    """Have the judge choose among the candidates."""

    async def execute(self, journal: Journal, giver: str) -> None:
        await _ask(self, journal, "judge", giver)


class Synthesize(Command):
    """Have the candidates blended into one."""

    async def execute(self, journal: Journal, giver: str) -> None:
        await _ask(self, journal, "synthesize", giver)


class Tell(Command):
    """Answer a run's question, or ask for more. On a run that has landed, this starts a new one."""

    text: str
    name: str | None = None
    """The candidate that it is for. By default the one that asked, or whose work is the result."""
    token: str = Field(default_factory=lambda: secrets.token_hex(8), exclude=True)
    """Tells a command that is executed again after a crash from a new one with the same words."""

    def to_text(self) -> str:
        words = ["tell", self.run, *([self.name] if self.name else [])]
        words += [f"--if_version={self.if_version}"] if self.if_version else []
        return f"{shlex.join(words)}\n\n{self.text}\n"

    @classmethod
    def parse(cls, message: str, token: str) -> Self:
        """Read `tell ID [NAME]` with the text as the body, or `tell ID [NAME] TEXT` in one line."""
        subject, _, body = message.partition("\n")
        if guard := re.search(r" --if_version=(\w+)$", subject):
            told = cls.parse(f"{subject[: guard.start()]}\n{body}", token)
            return told.model_copy(update={"if_version": guard[1]})
        _, run, rest = [*subject.split(maxsplit=2), "", ""][:3]
        words = []
        with suppress(ValueError):
            words = shlex.split(rest)
        if body.strip() and len(words) <= 1 and (words or not rest):
            return cls(run=run, name=next(iter(words), None), text=body.strip("\n"), token=token)
        if 1 <= len(words) <= 2 and rest.rstrip().endswith(("'", '"')) and not body.strip():
            return cls(run=run, name=words[0] if words[1:] else None, text=words[-1], token=token)
        return cls(run=run, text=f"{rest}\n{body}".strip(), token=token)

    async def subject(self, journal: Journal, giver: str) -> Journal:
        request, repo = Request(self.text), journal.repo  # held to the limits of a task
        run = await current(repo, journal.run)
        if self._is_applied(run):
            return journal
        self.require_version(run)
        if not isinstance(run, LandedRun):
            return journal
        run_id = RunId(f"{slug(request.title, 24) or 'task'}-{key_of(self.token)[:6]}")
        if earlier := await Journal.open(repo, run_id):
            return earlier
        request = Request(self.text, {TARGET: run.config.target}, follows=run.id)
        return await (await draft(repo, repo.git, request, run_id, giver)).submit()

    async def execute(self, journal: Journal, giver: str) -> None:
        if self._is_applied(journal.run):
            async with _lock_unless_finished_by_another(journal) as taken:
                if taken:
                    await drive(journal)
            return
        async with require_run_lock(journal):
            self.require_version(run := await _record_if_dropped(journal))
            if isinstance(run, LandedRun):
                raise CyberineError(f"run {run.id} has just landed", hint="Send it again.")
            if isinstance(run, AdmittedRun):
                await (ctx := await context_of(journal)).steps.recover()
                await take_in_edits(ctx)
            unpause(limits_too=False)
            config = await _reread_config(journal)
            event = f"{giver} says: {one_line(self.text)}"
            await journal.update(event, lambda run: self._applied(run, config))
            await drive(journal)

    def _is_applied(self, run: Run) -> bool:
        if not isinstance(run, AdmittedRun):
            return False
        is_its_follow_up = run.config.follows and run.id.endswith(key_of(self.token)[:6])
        return bool(is_its_follow_up) or any(one.id == self.token for one in run.instructions)

    def _applied(self, run: Run, config: RunConfig) -> Run:
        work, question = None, run.question
        if isinstance(run, AdmittedRun):
            work = run.candidate(self.name) if self.name else self._default_work(run)
            if isinstance(run, DecidedRun) and run.proposal and work != run.leader:
                fact = f"the work of run {run.id} is in {run.pull_request}"
                raise UsageError(fact, hint="Leave the candidate's name out.")
            question = work.question if work else question
            if isinstance(run, DecidedRun) and run.config.settings.manual and run.contest:
                run = run.reopen()
        told = Instruction(
            id=self.token, text=self.text, name=work.name if work else None, question=question
        )
        # First, so that a swarm that has escalated keeps the candidate that is told.
        if work and isinstance(run, AdmittedRun):
            run = run.begin_turn(turn_for(work.name, "user", text=self.text, question=question))
        return run.retry(config).instruct(told)

    def _default_work(self, run: AdmittedRun) -> Candidate | None:
        is_open = not (isinstance(run, DecidedRun) or run.question)
        if run.config.settings.manual and is_open and len(run.candidates) > 1:
            names = ", ".join(one.name for one in run.candidates)
            raise UsageError(
                f"run {run.id} has several candidates: {names}",
                hint=f"Name one: `cyberine tell {run.id} NAME TEXT`.",
            )
        return run.leader


COMMANDS = {kind.verb(): kind for kind in Command.__subclasses__()}


def parse_command(message: str, token: str = "") -> Command:
    """Read a command from the message of a pushed commit. `token` is unique to the push."""
    if message.split()[:1] == ["tell"] and len(message.split()) > 2:
        return Tell.parse(message, token)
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
    return kind.of(**fields)


def _usage(kind: type[Command]) -> str:
    if kind is Tell:
        return "tell ID [NAME] TEXT"
    fields = list(kind.model_fields.items())[2:]
    words = (name.upper() if field.is_required() else f"[--{name}]" for name, field in fields)
    return " ".join([kind.verb(), "ID", *words])


@asynccontextmanager
async def _lock_unless_finished_by_another(journal: Journal) -> AsyncIterator[bool]:
    """Become the run's driver. While another drives it, wait, and take over only if that dies."""
    while True:
        async with run_lock(journal.repo, journal.run.id) as taken:
            run = await journal.refresh()
            if taken:
                yield True
                return
        if run.active:
            await asyncio.sleep(_POLL_SECONDS)
            if not (await journal.refresh()).active:
                yield False
                return


async def _record_if_dropped(journal: Journal) -> Run:
    run = await current(journal.repo, journal.run)
    if isinstance(run, DecidedRun) and run.dropped:
        event = f"its landing {run.dropped[:12]} was dropped from the target"
        await journal.update(event, lambda _: run)
    return run


async def _ask(
    command: Command, journal: Journal, decider: Literal["judge", "synthesize"], giver: str
) -> None:
    _require_open_contest(journal.run)
    async with require_run_lock(journal, _DRIVER_STOPS_SECONDS) as run:
        command.require_version(run)
        _require_open_contest(run)
        await take_in_edits(ctx := await context_of(journal))
        await ctx.update(f"{giver} asks to {decider}", lambda run: run.ask(decider))
        await drive(journal)


def _require_open_contest(run: Run) -> None:
    """Raise unless the user can choose among the run's candidates now."""
    if isinstance(run, DecidedRun):
        raise AlreadyDecidedError(run)
    if isinstance(run, AdmittedRun) and run.contest and run.state != "running":
        # One that was stopped, say by its budget, is decided among those that finished.
        entered = [one for one in run.candidates if one.name != SYNTHESIS]
        if len(entered) == len(run.contest.fleet) or (entered and not run.active):
            return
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
