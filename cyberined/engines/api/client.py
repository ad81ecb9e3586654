"""The client for OpenAI-compatible chat completions: requests, replies, errors and retries."""

import asyncio
import json
import re
import secrets
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import Annotated, Any

import httpx
from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    NonNegativeInt,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from cyberined.engines.base import EngineError, Environment
from cyberined.engines.providers import Endpoint
from cyberined.model.engine import MAX_ANSWER_BYTES, FailureKind, Usage
from cyberined.system.tasks import awake_timeout
from cyberined.text import duration, one_line

Json = dict[str, Any]
_MAX_RESET_SECONDS = 7 * 24 * 3600
_CONTEXT_OVERFLOW = re.compile(r"context[ _](length|size|window)", re.IGNORECASE)
_FINAL_ENDINGS = {
    "length": "cut its answer off at the model's length limit",
    "content_filter": "withheld its answer (content_filter)",
}
_PASSING_ENDINGS = frozenset({"aborted", "error", "insufficient_system_resource"})
_DEEPSEEK_ANSWER_TOKENS = 32_768
_CONNECT_SECONDS = 5
_DETAIL_WIDTH = 500


@dataclass(frozen=True)
class Bounds:
    schema_call_seconds: float = 180
    turn_seconds: float = 600
    first_pauses: tuple[float, ...] = (0.5, 1, 2)
    """Seconds before each retry, until the server has answered once: the caller has fallbacks."""
    later_pauses: tuple[float, ...] = (1, 2, 4, 8, 15, 30)
    """From then on there is work to lose, so an outage is worth sitting out."""
    longest_retry_after: float = 30
    turns: int = 200
    history_characters: int = 400_000


def _unknown_if_odd(value: object, validate: ValidatorFunctionWrapHandler) -> object:
    # A bill in an unforeseen shape is no reason to throw away the answer that it paid for.
    try:
        return validate(value)
    except ValidationError:
        return None


def _json_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _as_complaint(value: object) -> object:
    return {"message": value} if isinstance(value, str) else value


Tokens = Annotated[NonNegativeInt | None, WrapValidator(_unknown_if_odd)]
Dollars = Annotated[float | None, Field(ge=0, allow_inf_nan=False), WrapValidator(_unknown_if_odd)]


class Bill(BaseModel):
    prompt_tokens: Tokens = None
    completion_tokens: Tokens = None
    cost: Dollars = None

    def as_usage(self) -> Usage:
        return Usage(
            input_tokens=self.prompt_tokens,
            output_tokens=self.completion_tokens,
            cost_usd=self.cost,
        )


class Function(BaseModel):
    name: str
    arguments: Annotated[str, BeforeValidator(_json_text)] = "{}"


class ToolCall(BaseModel, extra="allow"):
    """Further fields are kept, as some servers sign a call and want the signature back."""

    id: str = Field(default_factory=lambda: f"call_{secrets.token_hex(6)}")
    type: str = "function"
    function: Function

    def for_history(self) -> Json:
        call = self.model_dump()
        try:
            json.loads(self.function.arguments)
        except ValueError:
            # Servers parse the history's arguments, and would refuse every later request.
            call["function"]["arguments"] = "{}"
        return call


class Message(BaseModel):
    content: str | None = None
    tool_calls: list[ToolCall] | None = None
    reasoning_content: Any = None
    reasoning_details: Any = None

    @property
    def text(self) -> str:
        return (self.content or "").strip()

    def for_history(self) -> Json:
        # DeepSeek answers 400 unless its reasoning comes back with the tool calls, even if empty.
        # `reasoning_details` is OpenRouter's name for the same.
        reasoning = self.model_dump(exclude={"content", "tool_calls"}, exclude_none=True)
        calls = [call.for_history() for call in self.tool_calls or ()]
        return {"role": "assistant", "content": self.text, "tool_calls": calls, **reasoning}


class Complaint(BaseModel):
    message: str = ""
    code: int | str | None = None


class Selection(BaseModel):
    message: Message = Message()
    finish_reason: str | None = None
    error: Annotated[Complaint | None, BeforeValidator(_as_complaint)] = None


class Completion(BaseModel):
    choices: list[Selection] | None = None
    usage: Bill | None = None
    error: Annotated[Complaint | None, BeforeValidator(_as_complaint)] = None

    @property
    def choice(self) -> Selection:
        return self.choices[0] if self.choices else Selection()

    @property
    def complaint(self) -> Complaint | None:
        error = self.error or self.choice.error
        return error if error and (error.message or error.code) else None


class SetbackError(Exception):
    """One request came to nothing. The text follows the provider's name in a sentence."""

    def __init__(
        self,
        what: str,
        kind: FailureKind = "other",
        *,
        passing: bool = False,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(what)
        self.kind = kind
        self.passing = passing
        self.retry_after = retry_after


class OverflowSetbackError(SetbackError):
    """The request is larger than the model's context."""


def refusal(status: int, complaint: Complaint, retry_after_header: str) -> SetbackError:
    if status == HTTPStatus.OK:
        # Once generation has begun the status cannot change, so the real one is in the body.
        code = str(complaint.code)
        status = int(code) if re.fullmatch("[45][0-9]{2}", code) else HTTPStatus.BAD_GATEWAY
        what = f"reported an error: {complaint.message or code}"
    else:
        what = f"answered HTTP {status}: {complaint.message}".removesuffix(": ")
    wait = _seconds_to_wait(retry_after_header)
    if status == HTTPStatus.UNAUTHORIZED:
        return SetbackError(what, "login")
    if status == HTTPStatus.PAYMENT_REQUIRED or complaint.code == "insufficient_quota":
        # With Retry-After, OpenRouter means that calls in flight hold the credit for now.
        return SetbackError(what, "credit", passing=wait is not None, retry_after=wait)
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        return SetbackError(what, "limit", passing=True, retry_after=wait)
    if status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE or _CONTEXT_OVERFLOW.search(what):
        return OverflowSetbackError(what)
    if status == HTTPStatus.REQUEST_TIMEOUT or status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        return SetbackError(what, passing=True, retry_after=wait)
    return SetbackError(what)


def require_whole_answer(choice: Selection) -> None:
    if choice.finish_reason in _FINAL_ENDINGS:
        raise SetbackError(_FINAL_ENDINGS[choice.finish_reason])
    if choice.finish_reason in _PASSING_ENDINGS:
        raise SetbackError(f"broke off its answer ({choice.finish_reason})", passing=True)
    if not (choice.message.text or choice.message.tool_calls):
        raise SetbackError("gave an empty answer", passing=True)


def _seconds_to_wait(header: str) -> float | None:
    """Read Retry-After, which is either seconds or a date."""
    if re.fullmatch(r"\d+(\.\d+)?", header):
        seconds = float(header)
    else:
        try:
            moment = parsedate_to_datetime(header)
        except ValueError:
            return None
        seconds = (moment.replace(tzinfo=moment.tzinfo or UTC) - datetime.now(UTC)).total_seconds()
    return min(max(seconds, 0), _MAX_RESET_SECONDS)


def schema_request(provider: str, prompt: str, schema: Mapping[str, Any]) -> Json:
    question = {"role": "user", "content": prompt}
    if provider == "deepseek":
        # It refuses `json_schema`, and takes `json_object` only from a prompt that says "json".
        rule = f"Answer with one json object that fits this schema:\n{json.dumps(dict(schema))}"
        return {
            "messages": [{"role": "system", "content": rule}, question],
            "response_format": {"type": "json_object"},
            "thinking": {"type": "disabled"},  # reasoning would eat into the answer's tokens
            "max_tokens": _DEEPSEEK_ANSWER_TOKENS,
        }
    request: Json = {
        "messages": [question],
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "answer", "strict": True, "schema": dict(schema)},
        },
    }
    if provider == "openrouter":
        # Otherwise it may route the call to a host that ignores the schema.
        request["provider"] = {"require_parameters": True}
    return request


class ContextFullError(EngineError):
    """The same conversation may go on once it is shorter."""


def key_for(endpoint: Endpoint, environment: Environment) -> str | None:
    if endpoint.key_variable is None:
        return None
    key = environment.keys.get(endpoint.key_variable, "").strip()
    if not key:
        raise EngineError("login", f"{endpoint.key_variable} is not set")
    # The HTTP library would refuse such a header too, but in words that quote it.
    if not (key.isascii() and key.isprintable()):
        raise EngineError("login", f"{endpoint.key_variable} holds characters that no key has")
    return key


@dataclass
class Chat:
    endpoint: Endpoint
    bounds: Bounds
    environment: Environment
    http: httpx.AsyncClient
    key: str | None = field(repr=False)
    usage: Usage = field(default_factory=Usage)
    has_answered: bool = False

    async def ask(self, request: Json, *, seconds: float) -> Message:
        """Get a whole, non-empty reply within `seconds`, retries included."""
        body = json.dumps({"model": self.endpoint.model, **request}, ensure_ascii=False)
        try:
            # A queued request is kept alive with blank lines, so no read timeout would fire.
            async with awake_timeout(seconds):
                message = await self._ask_with_retries(body.encode(errors="replace"))
        except TimeoutError:
            detail = f"{self.endpoint.provider} gave no answer within {duration(seconds)}"
            raise EngineError("timeout", detail) from None
        except SetbackError as setback:
            raise self._failure(setback) from None
        self.has_answered = True
        return message

    async def _ask_with_retries(self, body: bytes) -> Message:
        for pause in self.bounds.later_pauses if self.has_answered else self.bounds.first_pauses:
            try:
                return await self._ask_once(body)
            except SetbackError as setback:
                asked_for = setback.retry_after or 0
                if not setback.passing or asked_for > self.bounds.longest_retry_after:
                    raise
                wait = max(pause, asked_for)
                self.environment.log(f"{self._describe(setback)}; asking again in {duration(wait)}")
                await asyncio.sleep(wait)
        return await self._ask_once(body)

    async def _ask_once(self, body: bytes) -> Message:
        response, content = await self._post(body)
        try:
            completion = Completion.model_validate_json(content)
        except ValidationError:
            completion = None
        if completion and completion.usage:
            self.usage += completion.usage.as_usage()
            self.environment.report_usage(self.usage)
        complaint = completion.complaint if completion else None
        if complaint or not response.is_success:
            raise refusal(
                response.status_code,
                complaint or Complaint(message=content.decode(errors="replace").strip()),
                response.headers.get("Retry-After", ""),
            )
        if completion is None:
            text = content.decode(errors="replace").strip() or "an empty body"
            raise SetbackError(f"sent no chat completion, but {text}", passing=True)
        require_whole_answer(completion.choice)
        return completion.choice.message

    async def _post(self, body: bytes) -> tuple[httpx.Response, bytes]:
        url = f"{self.endpoint.base_url}/chat/completions"
        content = bytearray()
        try:
            async with self.http.stream("POST", url, content=body) as response:
                async for piece in response.aiter_bytes():
                    content += piece
                    if len(content) > MAX_ANSWER_BYTES:
                        raise SetbackError(f"sent more than {MAX_ANSWER_BYTES >> 20} MiB")
        except httpx.InvalidURL as error:
            raise SetbackError(f"has an unusable base_url: {error}") from None
        except httpx.RequestError as error:
            server = error.request.url.netloc.decode()
            cause = str(error) or type(error).__name__
            raise SetbackError(f"could not be reached at {server}: {cause}", passing=True) from None
        return response, bytes(content)

    def _describe(self, setback: SetbackError) -> str:
        # Some servers quote the key that they refuse.
        what = str(setback).replace(self.key, "[redacted]") if self.key else str(setback)
        return one_line(f"{self.endpoint.provider} {what}", _DETAIL_WIDTH)

    def _failure(self, setback: SetbackError) -> EngineError:
        detail = self._describe(setback)
        if isinstance(setback, OverflowSetbackError):
            return ContextFullError(setback.kind, detail)
        if setback.kind == "limit" and setback.retry_after is not None:
            resets_at = datetime.now(UTC) + timedelta(seconds=setback.retry_after)
            return EngineError(setback.kind, detail, resets_at)
        return EngineError(setback.kind, detail)


@asynccontextmanager
async def open_chat(
    endpoint: Endpoint, bounds: Bounds, environment: Environment
) -> AsyncIterator[Chat]:
    key = key_for(endpoint, environment)
    authorization = {"Authorization": f"Bearer {key}"} if key else {}
    try:
        http = httpx.AsyncClient(
            headers={"Content-Type": "application/json", **authorization},
            timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),
            follow_redirects=False,  # the key and the code go only where the user said
        )
    except (ImportError, OSError, ValueError, httpx.InvalidURL) as error:
        detail = f"the environment's proxy or certificate settings cannot be used: {error}"
        raise EngineError("other", detail) from None
    async with http:
        yield Chat(endpoint, bounds, environment, http, key)
