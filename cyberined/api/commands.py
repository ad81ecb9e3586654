"""The commands that act on a run. Each is defined once: its fields, its text form and its effect.

The text form is what a clone, or plain git, pushes as a commit's message: `pick ID NAME --force`.
"""

import json
import math
import re
import secrets
import shlex
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Annotated, Any, ClassVar, Literal, Self, cast
from urllib.parse import quote, unquote

from pydantic import BeforeValidator, Field, StringConstraints

from cyberined.api.submit import draft
from cyberined.config.files import read_user_settings
from cyberined.errors import CyberineError, UsageError
from cyberined.git.checkout import uncommitted_ref
from cyberined.git.leftovers import missing_files
from cyberined.git.upstream import RemoteBranch, UnreachableError, upstream_of
from cyberined.landing.land import revert
from cyberined.lifecycle.admit import admit_pushed
from cyberined.lifecycle.backlog import wake_backlog
from cyberined.lifecycle.driver import drive, record_selection, settle
from cyberined.lifecycle.finish import write_verdict
from cyberined.lifecycle.forge import forge_remote, head_remote_for
from cyberined.lifecycle.forge_sync import look_at_pull_request
from cyberined.lifecycle.locked_settings import require_unlocked
from cyberined.lifecycle.requests import configured
from cyberined.model.base import FrozenModel, evolve
from cyberined.model.doubts import Take
from cyberined.model.names import titled_run_id
from cyberined.model.options import CHECK, TARGET
from cyberined.model.parsing import parse_json, validate
from cyberined.model.policy import actions, may_choose, must_name_a_candidate, next_step, version_of
from cyberined.model.request import Request, fold, unfold
from cyberined.model.run import Run
from cyberined.model.run_config import RunConfig
from cyberined.model.selection import MERGED
from cyberined.model.settings import BudgetUsd, Seconds, Settings, lower_case
from cyberined.model.states import Landed, NoChanges, Undone, Verb
from cyberined.model.steps import key_of
from cyberined.model.wording import refusal
from cyberined.model.work import Instruction, LineComment
from cyberined.modes.candidates import choose, take_in_edits
from cyberined.modes.turns import resumed
from cyberined.runs.context import RunContext, open_context
from cyberined.runs.journal import Journal
from cyberined.runs.liveness import (
    ensure_daemon,
    is_driven,
    is_served,
    require_run_lock,
    run_lock,
    run_lock_unless,
    wait_until_inactive,
)
from cyberined.runs.lookup import current, record_if_dropped, target_has_changes
from cyberined.text import one_line
from cyberined.workers.pauses import unpause

_DRIVER_STOPS_SECONDS = 120
_TELL_OPTIONS = re.compile(
    r"(?P<bg> --bg)?( --if_version=(?P<version>\w+))?( --comments=(?P<comments>%5B\S+))?$"
)


class RunChangedError(CyberineError):
    def __init__(self, run: Run) -> None:
        fact = f"run {run.id} has changed since you looked, so nothing was done"
        super().__init__(fact, hint="Look at it again.")


class Command(FrozenModel):
    """Fields without a default are the text form's arguments, and the others its options."""

    claims: ClassVar[bool] = False
    """Whether it applies to a request that no daemon has claimed yet."""

    run: str
    """The run's id, or any unique start of it."""
    if_version: str | None = None
    """A report's `version`. The command is refused if the run has changed since that report."""
    bg: bool = False
    """Return once the command is recorded, and leave the work that follows to the daemon."""

    @classmethod
    def verb(cls) -> Verb:
        return cast(Verb, cls.__name__.lower())

    @classmethod
    def of(cls, **fields: object) -> Self:
        """Make a command of the user's words, or raise `UsageError`."""
        return validate(cls, fields, cls.verb())

    async def subject(self, journal: Journal, giver: str) -> Journal:
        """Return the run to execute it on, given the run that it names. Raise if it may not be."""
        if keys := self._overrides(journal.run):
            require_unlocked(keys, read_user_settings().user_only)
        if self.if_version:
            self._require_version(await current(journal.repo, journal.run))
        return journal

    def _overrides(self, run: Run) -> list[str]:
        """List the settings that it changes or gets around."""
        return []

    def _is_moot(self, run: Run) -> bool:
        """Say whether the run is as the command would leave it, so that it succeeds as it is."""
        return False

    def _require_version(self, run: Run) -> None:
        if self.if_version and self.if_version != version_of(run):
            raise RunChangedError(run)

    def _require_offered(self, run: Run, *, is_stalled: bool) -> None:
        """Raise unless the command is among the run's actions, and the user has seen the run."""
        self._require_version(run)
        if not (self._is_offered(run, is_stalled=is_stalled) or self._is_moot(run)):
            raise refusal(run, self.verb())

    def _is_offered(self, run: Run, *, is_stalled: bool) -> bool:
        return any(action.verb == self.verb() for action in actions(run, is_stalled=is_stalled))

    @asynccontextmanager
    async def _as_driver(self, journal: Journal, seconds: float = 5) -> AsyncIterator[Run]:
        """Take the run's lock, and give the run as its target shows it. Raise if it has changed."""
        async with require_run_lock(journal, seconds):
            run = await current(journal.repo, journal.run)
            self._require_offered(run, is_stalled=True)
            await record_if_dropped(journal, run)
            yield run

    async def execute(self, journal: Journal, giver: str) -> None:
        """Carry it out in the repository that owns the run, and drive the run as far as it goes."""
        raise NotImplementedError

    async def _drive(self, journal: Journal) -> None:
        if self.bg:
            return
        # Or the item's backlog would read as at rest for as long as an agent works on the item.
        needs_an_agent = journal.run.active and next_step(journal.run) != "deliver"
        if journal.run.item and needs_an_agent and await wake_backlog(journal):
            await ensure_daemon(journal.repo)
        await drive(journal)

    async def _drive_to_its_end(self, journal: Journal) -> None:
        """Wait while another process drives the run, and take over if that leaves."""
        async with self._lock_unless_finished_by_another(journal) as taken:
            if taken:
                await self._drive(journal)

    def _lock_unless_finished_by_another(
        self, journal: Journal
    ) -> AbstractAsyncContextManager[bool]:
        """Become the run's driver. While another drives it, wait until that ends it or dies."""
        was_active = False

        def has_finished(run: Run) -> bool:
            nonlocal was_active
            was_active |= run.active
            return was_active and (self.bg or not run.active)

        return run_lock_unless(journal, has_finished)

    def to_text(self) -> str:
        words: list[str] = [self.verb()]
        for name, value in self.model_dump(exclude_defaults=True).items():
            if type(self).model_fields[name].is_required():
                words.append(fold(value))
            else:
                words.append(f"--{name}" + ("" if value is True else f"={fold(str(value))}"))
        return f"{shlex.join(words)}\n"


class Cancel(Command):
    """Stop a run. It returns once the agents are gone and their work is kept."""

    claims = True

    def _is_moot(self, run: Run) -> bool:
        return run.state == "cancelled"

    async def request(self, journal: Journal, giver: str) -> None:
        """Ask the run's driver to stop, without waiting for that."""
        await record_if_dropped(journal, await current(journal.repo, journal.run))

        def cancel(run: Run) -> Run:
            self._require_offered(run, is_stalled=False)
            return run.turned_down() if self._is_moot(run) else run.request_cancellation()

        await journal.update(f"cancellation requested by {giver}", cancel)

    async def execute(self, journal: Journal, giver: str) -> None:
        await self.request(journal, giver)
        if not self.bg:
            async with require_run_lock(journal, _DRIVER_STOPS_SECONDS):
                await drive(journal)


class Resume(Command):
    """Go on with an interrupted run, or try again what failed, was cancelled or was held.

    Any other run is left as it is, after a look at its pull request.
    """

    claims = True

    check: str | None = None
    budget: BudgetUsd | None = None
    timeout: Seconds | None = None

    def _limits(self, run: Run) -> dict[str, float]:
        given = {"total_budget_usd" if run.backlog else "budget_usd": self.budget}
        return {name: value for name, value in (given | {"timeout": self.timeout}).items() if value}

    def _overrides(self, run: Run) -> list[str]:
        limits = [f"limits.{name}" for name in self._limits(run)]
        return ["check"] * (self.check is not None) + limits

    async def execute(self, journal: Journal, giver: str) -> None:
        async with self._lock_unless_finished_by_another(journal) as taken:
            if not taken:
                return
            self._require_version(run := await current(journal.repo, journal.run))
            if run.active:
                await journal.update(f"resumed by {giver}", Run.renew_calls)
                await _reread_limits(journal)
            elif self._is_offered(run, is_stalled=False):
                await record_if_dropped(journal, run)
                unpause(limits_too=False)  # the user may just have logged in again
                config = await _reread_config(journal, self.check)
                await journal.update(f"resumed by {giver}", lambda run: resumed(run, config))
            else:
                await look_at_pull_request(journal)
            if (limits := self._limits(journal.run)) and journal.run.active:
                event = f"{giver} sets " + ", ".join(f"{key} to {limits[key]:g}" for key in limits)
                await journal.update(event, lambda run: run.admit(run.config.with_limits(**limits)))
            await self._drive(journal)


class Land(Command):
    """Land a result that was held, or that was not to land by itself.

    This consents to the version that the run has when the command is given, and to no later one.
    """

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
        proposes = run.admitted is not None and run.admitted.settings.pull_request
        return ["check"] * self.force + ["pull_request"] * (proposes != self.pr)

    def _is_moot(self, run: Run) -> bool:
        return isinstance(run.status, Landed | NoChanges)

    async def execute(self, journal: Journal, giver: str) -> None:
        seen = await current(journal.repo, journal.run)
        self._require_offered(seen, is_stalled=not is_driven(journal.repo, seen.id))
        async with self._as_driver(journal, _DRIVER_STOPS_SECONDS) as run:
            if self._is_moot(run):
                await self._refuse_if_too_late(journal, run)
            elif (run.latest_work, run.decided.doubts) != (seen.latest_work, seen.decided.doubts):
                raise RunChangedError(run)
            elif self.pr:
                await self._propose(journal, giver)
            else:
                config = evolve(
                    await _reread_config(journal), remote=await upstream_of(journal.repo)
                )
                await journal.update(
                    f"{giver} asks to land" + (", skipping the check" if self.force else ""),
                    lambda run: self._consented(seen, run.retry(config)),
                )
            await self._drive(journal)

    def _consented(self, seen: Run, run: Run) -> Run:
        if run.task_version != seen.task_version:  # a `tell` needs no lock
            raise RunChangedError(run)
        return run.consent(seen.doubts, force=self.force, take=self.take, message=self.message)

    async def _propose(self, journal: Journal, giver: str) -> None:
        if self.force or self.take or self.message:
            raise UsageError("--pr proposes the result as it is", hint="Drop the other flags.")
        config = await _reread_config(journal)
        remote = await forge_remote(journal.repo, config.target)
        await head_remote_for(journal.repo, remote, config.target)
        event = f"{giver} asks for a pull request"
        await journal.update(event, lambda run: run.retry(config).request_proposal(remote))

    async def _refuse_if_too_late(self, journal: Journal, run: Run) -> None:
        if not run.landed:
            return
        fact = f"run {run.id} has landed already"
        if self.message:
            raise UsageError(fact, hint="Its message stays as it is.")
        for doubt in run.doubts if self.take == "all" else ():
            if doubt.files and await missing_files(journal.repo.git, run.landed, [doubt]):
                command = f"git cherry-pick --no-commit {doubt.files[:12]}"
                raise UsageError(fact, hint=f"`{command}` stages the files that were left out.")


class Undo(Command):
    """Revert a landing with a new commit."""

    bg: Literal[False] = False
    force: bool = False

    def _overrides(self, run: Run) -> list[str]:
        return ["check"] * self.force

    async def execute(self, journal: Journal, giver: str) -> None:
        repo = journal.repo
        if journal.run.landed and (remote := journal.run.config.remote):
            with suppress(UnreachableError):  # the revert waits for it
                await RemoteBranch(repo, remote, journal.run.config.target).fetch()
        run = await current(repo, journal.run)
        if run.dropped and await target_has_changes(repo, run):
            hint = f"Its changes are on {run.config.target} in other commits. "
            hint += "Revert those with `git revert`."
            raise CyberineError(str(refusal(run, "undo")), hint=hint)
        async with self._as_driver(journal) as run, open_context(journal) as ctx:
            assert run.landed
            await _reread_limits(journal)
            own_edits = uncommitted_ref(run.id)
            undone = Undone(
                commit=run.landed,
                revert=await revert(ctx, run.landed, force=self.force),
                forced=self.force,
                own_edits=own_edits if await repo.store.resolve(own_edits) else None,
            )
            await write_verdict(journal, evolve(journal.run, status=undone))
            event = f"undone by {undone.revert[:12]}, as {giver} asked"
            await journal.update(event, lambda run: evolve(run, status=undone))


class Pick(Command):
    """Choose a candidate. This may overtake a judge that is still at work."""

    name: str
    force: bool = False

    def _overrides(self, run: Run) -> list[str]:
        return ["check"] * self.force

    def _is_offered(self, run: Run, *, is_stalled: bool) -> bool:
        return may_choose(run)  # `_choose` says what is wrong with a candidate that is not listed

    async def execute(self, journal: Journal, giver: str) -> None:
        def is_being_judged(run: Run) -> bool:
            self._require_offered(run, is_stalled=False)
            return run.state == "judging"

        async with run_lock_unless(journal, is_being_judged) as taken:
            self._require_offered(journal.run, is_stalled=taken)
            async with open_context(journal) as ctx:
                if taken:
                    await take_in_edits(ctx)
                await self._choose(ctx, giver)
            if taken or self.bg:
                await self._drive(journal)
                return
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


class _Ask(Command):
    """Has an agent decide among the candidates."""

    async def execute(self, journal: Journal, giver: str) -> None:
        decider = cast(Literal["judge", "synthesize"], self.verb())
        if not may_choose(journal.run):  # at once, and not after a wait for the driver
            raise refusal(journal.run, decider)
        async with self._as_driver(journal, _DRIVER_STOPS_SECONDS):
            await _reread_limits(journal)
            async with open_context(journal) as ctx:
                await take_in_edits(ctx)
            await journal.update(f"{giver} asks to {decider}", lambda run: run.ask(decider))
            await self._drive(journal)


class Judge(_Ask):
    """Have the judge choose among the candidates."""


class Synthesize(_Ask):
    """Have the candidates blended into one."""


class Tell(Command):
    """Answer a run's question, or add to its task. On a run that has landed, this starts a new one.

    An active run takes the text by a compare-and-swap of its record, with no lock. Its driver sees
    that, interrupts the agents and starts over.
    """

    claims = True

    text: str
    name: str | None = None
    """The candidate that it is for. By default the one that asked, or whose work is the result."""
    comments: tuple[LineComment, ...] = ()
    """The places of the line comments that `text` spells out, for the page to show them at."""
    token: str = Field(default_factory=lambda: secrets.token_hex(8))
    """Tells a command that is executed again after a crash from a new one with the same words."""

    def to_text(self) -> str:
        words = ["tell", self.run, *([self.name] if self.name else [])]
        words += ["--bg"] * self.bg
        words += [f"--if_version={self.if_version}"] if self.if_version else []
        if self.comments:
            places = json.dumps([comment.model_dump() for comment in self.comments])
            words.append(f"--comments={quote(places)}")
        return f"{shlex.join(words)}\n\n{self.text}\n"

    @classmethod
    def parse(cls, message: str, token: str) -> Self:
        """Read `tell ID [NAME]` with the text as the body, or `tell ID [NAME] TEXT` in one line."""
        subject, _, body = message.partition("\n")
        options = _TELL_OPTIONS.search(subject)
        assert options  # each part may be missing
        fields: dict[str, object] = {"token": token, "if_version": options["version"]}
        if options["comments"]:
            fields["comments"] = parse_json(unquote(options["comments"]), "--comments")
        fields["bg"] = bool(options["bg"] and body.strip())  # or it is the text's last word
        subject = subject[: options.start()] + ("" if fields["bg"] else options["bg"] or "")
        run, name, text = _tell_arguments(subject, body)
        return cls.of(run=run, name=name, text=text, **fields)

    async def subject(self, journal: Journal, giver: str) -> Journal:
        request, repo = Request(self.text), journal.repo  # held to the limits of a task
        if not self.is_applied(journal.run):
            self._require_version(await current(repo, journal.run))
            await self._steer(journal, giver)
        run = await current(repo, journal.run)
        if self.is_applied(run) or not run.landed:
            return journal
        run_id = titled_run_id(request.title, follow_up_suffix(self.token))
        if earlier := await Journal.open(repo, run_id):
            return earlier
        request = Request(self.text, {TARGET: run.config.target}, follows=run.id)
        return await (await draft(repo, repo.git, request, run_id, giver)).submit()

    async def execute(self, journal: Journal, giver: str) -> None:
        while not self.is_applied(journal.run):
            async with run_lock_unless(journal, lambda run: run.active):
                if not journal.run.active:
                    await self._go_on_from_its_stop(journal, giver)
                    return
            await self._steer(journal, giver)
        # A run that the daemon has queued keeps its place.
        if self._is_its_follow_up(journal.run) or not is_served(journal.repo):
            await self._drive_to_its_end(journal)
        elif not self.bg:
            await wait_until_inactive(journal)

    async def _steer(self, journal: Journal, giver: str) -> None:
        """Give the text to the run if it is active. Wait for one that is about to stop."""

        def steered(run: Run) -> Run:
            if self.is_applied(run) or not run.can_be_steered:
                return run
            self._require_offered(run, is_stalled=False)
            return run.steer(self._instruction(name=self._addressee(run), is_due=True))

        while journal.run.active:
            if self.is_applied(await journal.update(self._event(giver), steered)):
                return
            async with run_lock(journal.repo, journal.run.id) as taken:
                if taken:
                    await settle(journal)

    async def _go_on_from_its_stop(self, journal: Journal, giver: str) -> None:
        self._require_offered(run := await current(journal.repo, journal.run), is_stalled=True)
        if run.landed:
            raise CyberineError(f"run {run.id} has just landed", hint="Send it again.")
        await record_if_dropped(journal, run)
        unpause(limits_too=False)
        config = await _reread_config(journal)
        await journal.update(self._event(giver), lambda run: self._instructed(run).retry(config))
        await self._drive(journal)

    def _event(self, giver: str) -> str:
        return f"{giver} says: {one_line(self.text)}"

    def _is_its_follow_up(self, run: Run) -> bool:
        follows = run.admitted and run.admitted.follows
        return bool(follows) and run.id.endswith(follow_up_suffix(self.token))

    def is_applied(self, run: Run) -> bool:
        """Say whether the run has this very command's text, as an instruction or as its task."""
        return self._is_its_follow_up(run) or any(one.id == self.token for one in run.instructions)

    def _instruction(self, **fields: Any) -> Instruction:
        return Instruction(id=self.token, text=self.text, comments=self.comments, **fields)

    def _instructed(self, run: Run) -> Run:
        """Add the text to a run that has stopped. A turn that was cut off goes on with it."""
        told, turn = self._instruction(question=run.question), run.work.turn
        if run.is_mediating and not self.name:
            return run.instruct([evolve(told, name=MERGED)])
        if name := self._addressee(run):
            work = run.work.find(name)
            told = evolve(told, name=name, question=work.question if work else None)
            run = run.without_turn() if turn and turn.name != name else run
        # A chunk that has asked takes its answer by itself.
        return run.instruct([evolve(told, is_due=bool(name) or not run.question)])

    def _addressee(self, run: Run) -> str | None:
        """Name the work that the text is for. None means all, while agents are yet to finish."""
        if not self.name and must_name_a_candidate(run):
            names = ", ".join(one.name for one in run.work.candidates)
            raise UsageError(
                f"run {run.id} has several candidates: {names}",
                hint=f"Name one: `cyberine tell {run.id} NAME TEXT`.",
            )
        contest = None if run.result else run.work.contest
        unfinished = (
            [one for one in contest.competitors() if not run.work.find(one)] if contest else []
        )
        if not self.name:
            is_for_all = run.active or run.work.turn or (unfinished and not run.question)
            return None if is_for_all or not run.leader else run.leader.name
        name = run.candidate_name(self.name, unfinished)
        if run.delivery.proposal and run.work.find(name) != run.leader:
            fact = f"the work of run {run.id} is in {run.delivery.pull_request}"
            raise UsageError(fact, hint="Leave the candidate's name out.")
        return name


def _tell_arguments(subject: str, body: str) -> tuple[str, str | None, str]:
    """Return the run, the candidate's name and the text of a `tell` that has no options."""
    _, run, rest = [*subject.split(maxsplit=2), "", ""][:3]
    words = []
    with suppress(ValueError):
        words = shlex.split(rest)
    if body.strip() and len(words) <= 1 and (words or not rest):
        return run, next(iter(words), None), body.strip("\n")
    if 1 <= len(words) <= 2 and rest.rstrip().endswith(("'", '"')) and not body.strip():
        return run, words[0] if words[1:] else None, words[-1]
    return run, None, f"{rest}\n{body}".strip()


def follow_up_suffix(token: str) -> str:
    """Return how the id ends of the run that a `tell` starts after a landing."""
    return key_of(token)[:6]


COMMANDS: dict[str, type[Command]] = {
    kind.verb(): kind for kind in (Cancel, Resume, Land, Undo, Pick, Judge, Synthesize, Tell)
}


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
    fields = list(kind.model_fields.items())[len(Command.model_fields) :]
    words = (name.upper() if field.is_required() else f"[--{name}]" for name, field in fields)
    return " ".join([kind.verb(), "ID", *words])


async def _reread_limits(journal: Journal) -> None:
    """Give the run today's limits. An invalid file is passed over, as `undo` may be its remedy."""
    with suppress(UsageError):
        files, _ = await configured(journal.repo, read_user_settings(), journal.run.config.target)
        latest = Settings(**files).limits
        await journal.update(
            "its limits have changed",
            lambda run: run.admit(run.config.with_configured_limits(latest)),
        )


async def _reread_config(journal: Journal, check: str | None = None) -> RunConfig:
    """Read the limits, the check and what prepares it again, so that a fix costs no work."""
    repo, run = journal.repo, journal.run
    if not run.admitted:
        return await admit_pushed(repo, run.request_ref, run.request)
    config = run.config
    files, _ = await configured(repo, read_user_settings(), config.target)
    if check is None and files.get("check") != config.configured_check:
        check = files.get("check") or ""
    settings, is_default = config.settings, config.check_is_default and check is None
    if check is not None:
        settings = evolve(settings, check=Settings(**CHECK.layer(check, "--check")).check)
    if "install" in files or "setup" in files or not is_default:
        settings = evolve(settings, install=files.get("install"), setup=files.get("setup"))
    latest, keys = Settings(**files), ("setup_inputs", "services", "env", "teardown")
    settings = evolve(settings, **{key: getattr(latest, key) for key in keys})
    is_the_projects = settings.check == files.get("check")
    settings = evolve(settings, check_files=files.get("check_files") if is_the_projects else None)
    return evolve(
        config, settings=settings, check_is_default=is_default, configured_check=files.get("check")
    ).with_configured_limits(latest.limits)
