"""A run's buttons, and the commands that they give."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from cachetools import LRUCache
from pydantic import Field
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from cyberined.api.background import BackgroundCommand, Outcome
from cyberined.api.client import Client, Request, RunReport
from cyberined.api.commands import COMMANDS, Command, follow_up_suffix
from cyberined.errors import CyberineError, UsageError
from cyberined.model.base import FrozenModel
from cyberined.model.policy import Action, Sequel
from cyberined.model.states import Verb
from cyberined.model.steps import key_of
from cyberined.model.work import LineComment
from cyberined.web.changes import Changes
from cyberined.web.comments import Follower, message_with
from cyberined.web.parameters import form_of
from cyberined.web.repositories import Repositories, run_path

_COMMANDS_KEPT = 1000
_KEYS: dict[Verb, str] = {
    "land": "l",
    "pick": "p",
    "judge": "a",
    "synthesize": "s",
    "resume": "t",
    "undo": "u",
    "cancel": "x",
    "tell": "r",
}
_SEQUELS: dict[Sequel | None, str] = {
    "lands": "then land",
    "proposes": "then propose",
    "waits": "without landing",
}
_TAKES_IN_EDITS: tuple[Verb, ...] = ("pick", "judge", "synthesize")


class Button(NamedTuple):
    action: Action
    label: str
    key: str
    sequel: str
    """Says whether the work then lands."""
    question: str
    """What the user has to confirm first, if anything."""
    is_advised: bool


def buttons_for(run: RunReport) -> list[Button]:
    """Make a button of each of the run's actions."""
    advised = run.actions[:1] if run.needs_the_user and run.standing != "proposed" else ()
    buttons = []
    for action in run.actions:
        label, question = _words_for(action, run)
        sequel = _SEQUELS.get(action.then, "") if action.verb != "land" else ""
        is_advised = action in advised and not action.force
        buttons.append(Button(action, label, _KEYS[action.verb], sequel, question, is_advised))
    return buttons


def _words_for(action: Action, run: RunReport) -> tuple[str, str]:
    """Return a button's label, and the question that it asks first."""
    match action.verb:
        case "pick" if action.force:
            return f"Pick {action.name} anyway", f"{action.name} does not pass the check."
        case "pick":
            return f"Pick {action.name}", ""
        case "land" if run.pull_request:
            return "Land", f"This goes straight onto {run.target}, past its pull request."
        case "judge":
            return "Ask the judge", ""
        case "resume":
            return "Resume" if run.active or action.needs_budget else "Try again", ""
        case "undo":
            return "Undo", f"Revert this landing with a new commit on {run.target}?"
        case "cancel" if run.needs_the_user and not (run.active or run.is_backlog):
            return "Dismiss", ""
        case "cancel":
            return "Cancel run", "Cancel this run? The work so far is kept."
        case "tell":
            return "Answer" if run.question else "Send", ""
        case _:
            return action.verb.capitalize(), ""


class _CommandForm(FrozenModel):
    verb: Verb
    version: str
    """Of the run as it was shown. It is empty for a request that has no run yet."""
    nonce: str = Field(default="", pattern=r"^[\w-]{0,64}$")
    """Stays the same when the script sends a message again, not knowing if it has arrived."""
    name: str = ""
    force: bool = False
    budget: str = ""
    text: str = ""
    comments: tuple[LineComment, ...] = ()
    edits_shown: tuple[str, ...] = ()
    """The digests of the diffs on the page that have edits of the user's."""


class Actions:
    """Starts commands, each in a process of its own, and says how they have ended."""

    def __init__(
        self, repositories: Repositories, changes: Changes, tell: Callable[[str], None]
    ) -> None:
        self._repositories, self._changes, self._tell = repositories, changes, tell
        self._commands: LRUCache[str, asyncio.Task[Outcome]] = LRUCache(_COMMANDS_KEPT)

    def routes(self, run: str) -> list[Route]:
        return [
            Route(run, self._start, methods=["POST"]),
            Route(f"{run}/commands/{{key}}", self._outcome),
        ]

    async def _start(self, request: HttpRequest) -> Response:
        client, form = await self._repositories.of(request), await form_of(request, _CommandForm)
        run = await client.get(request.path_params["run"])
        if run.version and not form.version:
            raise UsageError(f"run {run.id} has started since you looked", hint="Look at it again.")
        if form.verb in _TAKES_IN_EDITS:
            await self._changes.require_edits_shown(client, run.id, form.edits_shown)
        key, command = await _command_of(form, client, run)
        if key not in self._commands or self._commands[key].done():
            started = BackgroundCommand(client.repo.root, command)
            self._commands[key] = asyncio.create_task(self._wait_for(started))
        return JSONResponse({"key": key}, 202)

    async def _wait_for(self, started: BackgroundCommand) -> Outcome:
        outcome = await started.wait()
        if outcome.error:  # the page may have been closed
            self._tell(f"{started.command.verb()} {outcome.run}: {outcome.error}. {outcome.hint}")
        return outcome

    async def _outcome(self, request: HttpRequest) -> Response:
        client = await self._repositories.of(request)
        run_id, key = request.path_params["run"], request.path_params["key"]
        task = self._commands.get(key)
        if task and not task.done():
            return JSONResponse({"ended": False})
        outcome = task.result() if task else await _outcome_on_record(client, run_id, key)
        if outcome.error:
            raise CyberineError(outcome.error, hint=outcome.hint)
        run = await client.get(outcome.run)
        path = run_path(client.repo.root, run.id)
        return JSONResponse({"ended": True, "path": path, "needs_you": run.needs_the_user})


async def _command_of(form: _CommandForm, client: Client, run: RunReport) -> tuple[str, Command]:
    """Make the command, and a key that is the same whenever the same one is sent again."""
    given = {"if_version": form.version, **form.model_dump(include={"name", "force", "budget"})}
    fields = {name: value for name, value in given.items() if value}
    if form.verb != "tell":
        return f"{form.verb}-{key_of(run.id, form.nonce)}", COMMANDS[form.verb].of(
            run=run.id, **fields
        )
    work = None
    if form.comments and (form.name or run.work):
        work = (await client.diff(run.id, form.name or None)).new
    follower = Follower(client)
    # While a swarm's chunks are at work, there is no work yet to follow them into.
    found = [(one, await follower.position_in(work or one.commit, one)) for one in form.comments]
    text = Request(message_with(form.text, found)).task
    key = f"tell-{form.nonce}{_digest(text)}"
    fields |= {"text": text, "comments": form.comments, "token": key}
    return key, COMMANDS["tell"].of(run=run.id, **fields)


def _digest(text: str) -> str:
    return f"-{key_of(text)[:12]}"


async def _outcome_on_record(client: Client, run_id: str, key: str) -> Outcome:
    """Say what has become of a command that was given before this server started.

    The run itself shows what any command has done, so only a message's arrival is looked up. It is
    known by its words, as a remote gives it an id of its own.
    """
    messages = (await client.get(run_id)).instructions
    if not key.startswith("tell-") or any(key.endswith(_digest(one.text)) for one in messages):
        return Outcome(run_id)
    follow_ups = (one for one in await client.run_ids() if one.endswith(follow_up_suffix(key)))
    if follow_up := next(follow_ups, None):
        return Outcome(follow_up)
    return Outcome(run_id, "your message has not reached the run", "Send it again.")
