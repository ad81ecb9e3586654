"""The client's side of the Agent Client Protocol: one process, one session and one turn."""

import asyncio
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

from acp import AGENT_METHODS, CLIENT_METHODS, PROTOCOL_VERSION, RequestError, schema
from acp.connection import Connection
from acp.utils import serialize_params, validate_model
from pydantic import BaseModel, ValidationError

from cyberined.engines.acp_transcript import AcpTranscript
from cyberined.engines.base import (
    CANCEL_SECONDS,
    EngineError,
    EngineRequest,
    Environment,
    encoded_image,
)
from cyberined.engines.cli_engine import escape_prompt
from cyberined.engines.prices import why_no_price
from cyberined.engines.settings_files import json_object
from cyberined.system.process import InputPipe
from cyberined.system.tasks import awake_timeout
from cyberined.text import abbreviate_list, duration, one_line, utf8_safe

M = TypeVar("M", bound=BaseModel)

_START_SECONDS = 60
_EXIT_SECONDS = 2.0
_REPLAY_SECONDS = 3.0
_QUIET_SECONDS = 0.2
_MAX_PROMPTS = 5
_GO_ON = "That action is not permitted in this job. Go on without it, and give your answer."
_READING_KINDS = ("read", "search", "think")
# The protocol does not say what a mode permits. These are the agents' names, the best first.
# A `plan` mode is of no use, as it tells the model to answer with a plan.
_ASKING_MODES = ("read-only", "ask", "approve", "default")
_MODES_WITHOUT_SANDBOX = ("danger-full-access", "agent-full-access", "full-access")
_MODE_CATEGORIES = ("mode", "tool_approval")
_CAPABILITIES = schema.ClientCapabilities(
    session=schema.ClientSessionCapabilities(token_usage=schema.TokenUsageCapabilities())
)


class _Pipes:
    """The SDK's transport, over the input and the output of a job's program."""

    def __init__(self) -> None:
        self.stdin = InputPipe()
        self.received = asyncio.Queue[dict[str, Any] | None]()

    async def send(self, message: dict[str, Any]) -> None:
        self.stdin.write(f"{json.dumps(message)}\n".encode())

    async def receive(self) -> dict[str, Any] | None:
        return await self.received.get()

    async def close(self) -> None:
        self.stdin.close()


class Client:
    """Takes an agent through a request. With no request, it only opens a session."""

    def __init__(
        self,
        transcript: AcpTranscript,
        environment: Environment,
        request: EngineRequest | None = None,
        model: str | None = None,
    ) -> None:
        self._transcript, self._environment = transcript, environment
        self._request, self._model = request, model
        self._read_only = request is None or not request.runs_commands
        self._pipes = _Pipes()
        self._connection = Connection(self._answer, self._pipes)
        self._can = schema.AgentCapabilities()
        self._turn: asyncio.Task[None] | None = None
        self._replayed = asyncio.Event()
        self._is_cancelled = False

    async def run(self, argv: Sequence[str], env: Mapping[str, str]) -> str:
        """Start the agent, and return its answer once it has exited."""
        process = asyncio.create_task(
            self._environment.execute(
                argv,
                env=env,
                stdin=self._pipes.stdin,
                on_stdout=self._on_stdout,
                on_stderr=self._transcript.on_stderr,
            )
        )
        process.add_done_callback(lambda _: self._pipes.received.put_nowait(None))
        try:
            await self._converse()
        except ConnectionError:
            return self._transcript.finish(await process)
        finally:
            await self._end(process)
        return self._transcript.finish(0) if self._request else ""

    async def _converse(self) -> None:
        await self._initialize()
        opened = await self._open_session()
        if self._request is None:
            return
        await self._configure(opened)
        self._transcript.on_prompt()
        self._turn = asyncio.create_task(self._prompt(self._request))
        await asyncio.wait([self._turn])  # if this is cancelled, the turn is left for `_end`
        self._turn.result()

    async def _end(self, process: asyncio.Task[int]) -> None:
        """Cancel a turn that still runs, let the agent save its session and exit, then stop it."""
        tasks: list[asyncio.Task[Any]] = [process, *filter(None, [self._turn])]
        try:
            if self._turn and not self._turn.done():
                self._is_cancelled = True
                cancel = schema.CancelNotification(session_id=self._transcript.session_id)
                with suppress(ConnectionError):
                    await self._connection.send_notification(
                        AGENT_METHODS["session_cancel"], serialize_params(cancel)
                    )
                await asyncio.wait([self._turn], timeout=CANCEL_SECONDS)
            self._pipes.stdin.close()
            await asyncio.wait([process], timeout=_EXIT_SECONDS)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, self._connection.close(), return_exceptions=True)
            self._transcript.end_message()

    async def _initialize(self) -> None:
        hello = schema.InitializeRequest(
            protocol_version=PROTOCOL_VERSION,
            client_capabilities=_CAPABILITIES,
            client_info=schema.Implementation(name="cyberine", version=version("cyberine")),
        )
        try:
            async with awake_timeout(_START_SECONDS):
                agent = self._parse(
                    await self._call("initialize", hello), schema.InitializeResponse
                )
        except TimeoutError:
            raise self._transcript.failure(
                f"it did not answer as an ACP agent within {duration(_START_SECONDS)}"
            ) from None
        if agent.protocol_version != PROTOCOL_VERSION:
            raise self._transcript.failure(
                f"it speaks version {agent.protocol_version} of ACP, not {PROTOCOL_VERSION}"
            )
        self._can = agent.agent_capabilities or self._can
        self._transcript.can_load = bool(self._can.load_session or self._sessions.resume)

    @property
    def _sessions(self) -> schema.SessionCapabilities:
        return self._can.session_capabilities or schema.SessionCapabilities()

    async def _open_session(self) -> dict[str, Any]:
        where: dict[str, Any] = {"cwd": str(self._environment.cwd), "mcp_servers": []}
        if self._sessions.additional_directories:
            where["additional_directories"] = [str(self._environment.scratch)]
        if not (earlier := self._request and self._request.session):
            opened = await self._call("session_new", schema.NewSessionRequest(**where))
            self._transcript.session_id = self._parse(opened, schema.NewSessionResponse).session_id
            return opened
        self._transcript.session_id = where["session_id"] = earlier.id
        if self._can.load_session:
            opened = await self._call("session_load", schema.LoadSessionRequest(**where))
            await self._wait_for_replay()
            return opened
        if self._sessions.resume:
            return await self._call("session_resume", schema.ResumeSessionRequest(**where))
        raise EngineError("other", "the agent cannot load a session")

    async def _wait_for_replay(self) -> None:
        """Wait out the earlier conversation, which some agents send after their response."""
        try:
            async with awake_timeout(_REPLAY_SECONDS):
                await self._replayed.wait()
        except TimeoutError:  # the next prompt would lack the task
            raise EngineError("other", "the session that the agent loaded is empty") from None
        while self._replayed.is_set():
            self._replayed.clear()
            await asyncio.sleep(_QUIET_SECONDS)

    async def _configure(self, opened: dict[str, Any]) -> None:
        """Choose the model, and the mode that suits the role."""
        state = self._parse(opened, schema.LoadSessionResponse)
        options = [one for one in state.config_options or () if one.type == "select"]
        await self._choose_model(opened, [one for one in options if one.category == "model"])
        wanted: Sequence[str] = _ASKING_MODES
        if not self._read_only:  # an agent's own sandbox may not start inside cyberine's
            wanted = _MODES_WITHOUT_SANDBOX if self._environment.sandboxed else ()
        modes = [mode.id for mode in state.modes.available_modes] if state.modes else []
        for name in wanted:
            for option in options:
                if option.category in _MODE_CATEGORIES and name in _values(option).values():
                    return await self._set_option(option, name)
            if name in modes:
                if state.modes and state.modes.current_mode_id != name:
                    session_id = self._transcript.session_id
                    mode = schema.SetSessionModeRequest(session_id=session_id, mode_id=name)
                    await self._call("session_set_mode", mode)
                return None
        return None

    async def _choose_model(
        self, opened: dict[str, Any], options: Sequence[schema.SessionConfigOptionSelect]
    ) -> None:
        models = opened.get("models")  # the SDK has dropped this way, and gemini has kept it
        if not self._model:
            if options:
                self._transcript.model = _name_to_price(options[0], options[0].current_value)
            elif isinstance(models, dict):
                self._transcript.model = str(models.get("currentModelId", ""))
            return
        self._transcript.model = self._model
        if options:
            values = _values(options[0])
            if not (value := values.get(self._model.lower())):
                offered = abbreviate_list(list(dict.fromkeys(values.values())))
                raise self._transcript.failure(f"it has no model {self._model}, only {offered}")
            await self._set_option(options[0], value)
            self._transcript.model = _name_to_price(options[0], value)
        elif models:
            choice = {"sessionId": self._transcript.session_id, "modelId": self._model}
            await self._send("session/set_model", choice)
        else:
            raise self._transcript.failure(
                "it offers no choice of model. Pass $CYBERINE_MODEL to it in its `command`"
            )

    async def _set_option(self, option: schema.SessionConfigOptionSelect, value: str) -> None:
        if option.current_value != value:
            choice = schema.SetSessionConfigOptionSelectRequest(
                session_id=self._transcript.session_id, config_id=option.id, value=value
            )
            await self._call("session_set_config_option", choice)

    async def _prompt(self, request: EngineRequest) -> None:
        text, images = utf8_safe(escape_prompt(request.prompt)), list(self._images(request.images))
        for _ in range(_MAX_PROMPTS):
            prompt = schema.PromptRequest(
                session_id=self._transcript.session_id,
                prompt=[schema.TextContentBlock(type="text", text=text), *images],
            )
            self._transcript.is_at_denial = False
            self._transcript.on_result(result := await self._call("session_prompt", prompt))
            reason = str(result.get("stopReason"))
            # Some agents stop at a denial, to hear what the user wants instead.
            is_waiting = self._transcript.is_at_denial and reason in ("end_turn", "cancelled")
            if self._is_cancelled or not is_waiting:
                break
            text, images = _GO_ON, []
        self._transcript.on_stop(reason)

    def _images(self, paths: Sequence[Path]) -> Iterator[schema.ImageContentBlock]:
        takes_images = self._can.prompt_capabilities and self._can.prompt_capabilities.image
        for path in paths:
            if takes_images:
                kind, data = encoded_image(path)
                yield schema.ImageContentBlock(type="image", data=data, mime_type=kind)
            else:
                self._transcript.on_error(f"it takes no images, so it gets the path of {path.name}")

    async def _call(self, method: str, request: BaseModel) -> dict[str, Any]:
        return await self._send(AGENT_METHODS[method], serialize_params(request))

    async def _send(self, method: str, params: dict[str, Any]) -> dict[str, Any]:
        try:
            result = await self._connection.send_request(method, params)
        except RequestError as error:
            raise self._transcript.rpc_failure(error.code, str(error), error.data) from None
        return result if isinstance(result, dict) else {}

    def _parse(self, result: dict[str, Any], model: type[M]) -> M:
        try:
            return validate_model(result, model)
        except ValidationError as error:
            raise self._transcript.failure(f"it breaks ACP: {one_line(str(error))}") from None

    def _on_stdout(self, line: str) -> None:
        """Follow an update here and now, to keep their order. Leave other messages to the SDK."""
        message = json_object(line)
        if message.get("method") == CLIENT_METHODS["session_update"]:
            with suppress(ValidationError):  # a kind of update that is newer than the SDK
                self._on_update(validate_model(message.get("params"), schema.SessionNotification))
        elif "jsonrpc" in message and "id" in message:
            if not isinstance(message.get("error") or {}, dict):
                message["error"] = {"message": str(message["error"])}
            self._pipes.received.put_nowait(message)

    def _on_update(self, notification: schema.SessionNotification) -> None:
        kind = notification.update.session_update
        if self._turn is None:
            if kind.endswith("_chunk") or kind.startswith("tool_call"):
                self._replayed.set()
        elif notification.session_id == self._transcript.session_id or kind == "token_usage":
            self._transcript.on_update(notification.update)

    async def _answer(self, method: str, params: object, is_notification: bool) -> BaseModel:
        """Answer the agent. It is offered no files or terminals, as it has the job's own."""
        if method != CLIENT_METHODS["session_request_permission"]:
            raise RequestError.method_not_found(method)
        asked = validate_model(params, schema.RequestPermissionRequest)
        call = self._transcript.on_call(asked.tool_call, asks=True)
        offered = {option.kind: option.option_id for option in reversed(asked.options)}
        choice = None
        if not self._is_cancelled:
            if not self._read_only or call.kind in _READING_KINDS:
                # `always` comes last, as an agent may write it to the user's settings.
                choice = offered.get("allow_once") or offered.get("allow_always")
            if choice is None:
                self._transcript.deny(call)
                choice = offered.get("reject_once")
        if choice is None:
            return schema.RequestPermissionResponse(
                outcome=schema.DeniedOutcome(outcome="cancelled")
            )
        return schema.RequestPermissionResponse(
            outcome=schema.AllowedOutcome(outcome="selected", option_id=choice)
        )


def _name_to_price(option: schema.SessionConfigOptionSelect, value: str) -> str:
    """Return a model's id, or its label if only that is a model's name, as with qwen."""
    labels = (name for name, chosen in _values(option).items() if chosen == value)
    return next((name for name in (value, *labels) if not why_no_price(name)), value)


def _values(option: schema.SessionConfigOptionSelect) -> dict[str, str]:
    """Return an option's values, by their own lower case and by that of their names."""
    choices = [one for entry in option.options for one in getattr(entry, "options", [entry])]
    by_name = {one.name.lower(): one.value for one in choices}
    return by_name | {one.value.lower(): one.value for one in choices}
