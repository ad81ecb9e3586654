"""The client for OpenAI-compatible chat completions: requests, replies, errors and retries."""

import asyncio
import json
import re
import secrets
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from http import HTTPStatus
from typing import Annotated, Any

import httpx
from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    ValidationError,
)

from cyberined.engines.base import EngineError, Environment
from cyberined.engines.chat_api import ollama
from cyberined.engines.failures import ReportedError
from cyberined.engines.prices import Tokens, usage_of
from cyberined.engines.providers import Endpoint
from cyberined.engines.settings_files import LenientModel, nested
from cyberined.model.engine import MAX_ANSWER_BYTES, TEMPORARY, FailureKind, Usage
from cyberined.redaction import Secrets
from cyberined.system.http import parse_retry_after
from cyberined.system.tasks import awake_timeout
from cyberined.text import duration, one_line

Json = dict[str, Any]
_CONTEXT_OVERFLOW = re.compile(  # in an error's code, or in the words of a server that has none
    r"context[ _](length|size|window)|prompt is too long|reduce the length of the messages",
    re.IGNORECASE,
)
_ABOUT_IMAGES = re.compile(r"image|\bvision|multi-?modal", re.IGNORECASE)
_FATAL_FINISH_REASONS = {
    "length": "cut its answer off at the model's length limit",
    "content_filter": "withheld its answer (content_filter)",
}
_RETRYABLE_FINISH_REASONS = frozenset({"aborted", "error", "insufficient_system_resource"})
_INVALID_REQUEST = (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY)
_DEEPSEEK_ANSWER_TOKENS = 32_768
_CONNECT_SECONDS = 5
_DETAIL_WIDTH = 500


@dataclass(frozen=True)
class Limits:
    schema_call_seconds: float = 180
    turn_seconds: float = 600
    first_retry_delays: tuple[float, ...] = (0.5, 1, 2)
    """Seconds before each retry until the first reply. Short, as the caller has fallbacks."""
    later_retry_delays: tuple[float, ...] = (1, 2, 4, 8, 15, 30)
    """Seconds before each retry after that. Longer, as there is now work to lose."""
    max_retry_after: float = 30
    turns: int = 200
    history_characters: int = 400_000


def _json_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _as_error_body(value: object) -> object:
    return {"message": value} if isinstance(value, str) else value


class ReportedUsage(LenientModel):
    """Lenient, as usage in an unexpected format is no reason to discard the answer."""

    prompt_tokens: NonNegativeInt = 0
    completion_tokens: NonNegativeInt = 0
    cached_tokens: NonNegativeInt = nested("prompt_tokens_details.cached_tokens", 0)
    cache_write_tokens: NonNegativeInt = nested("prompt_tokens_details.cache_write_tokens", 0)
    prompt_cache_hit_tokens: NonNegativeInt = 0
    """DeepSeek's name for the cached tokens."""
    cost: NonNegativeFloat | None = None
    is_byok: bool = False
    """Whether OpenRouter used the user's own key for the host, so that `cost` is only its fee."""
    upstream_cost: NonNegativeFloat = nested("cost_details.upstream_inference_cost", 0)

    @property
    def tokens(self) -> Tokens:
        sent, written = self.prompt_tokens, self.cache_write_tokens
        cached = self.cached_tokens or self.prompt_cache_hit_tokens
        # A count below that of the cached tokens cannot include them.
        return Tokens(sent + cached * (sent < cached), self.completion_tokens, cached, written)

    def as_usage(self, model: str, provider: str) -> Usage:
        if self.cost is None:
            return usage_of(self.tokens, model, provider=provider)
        upstream = self.upstream_cost if self.is_byok else 0
        # Here a cost of 0 is that of a free model.
        return usage_of(self.tokens).model_copy(update={"cost_usd": self.cost + upstream})


class Function(BaseModel):
    name: str
    arguments: Annotated[str, BeforeValidator(_json_text)] = "{}"


class ToolCall(BaseModel, extra="allow"):
    """A tool call. Unknown fields are kept, as some servers sign calls and want that back."""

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
        message = {"role": "assistant", "content": self.text, **reasoning}
        return message | {"tool_calls": calls} if calls else message  # an empty list is refused


class ErrorBody(BaseModel):
    message: str = ""
    code: int | str | None = None
    type: Any = None


class Choice(BaseModel):
    message: Message = Message()
    finish_reason: str | None = None
    error: Annotated[ErrorBody | None, BeforeValidator(_as_error_body)] = None


class Completion(BaseModel):
    choices: list[Choice] | None = None
    usage: ReportedUsage | None = None
    system_fingerprint: Any = None
    error: Annotated[ErrorBody | None, BeforeValidator(_as_error_body)] = None

    @property
    def choice(self) -> Choice:
        return self.choices[0] if self.choices else Choice()

    @property
    def is_from_ollama(self) -> bool:
        return bool(self.system_fingerprint == ollama.FINGERPRINT)

    @property
    def error_body(self) -> ErrorBody | None:
        error = self.error or self.choice.error
        return error if error and (error.message or error.code) else None


@dataclass(eq=False)
class ChatError(Exception):
    """The failure of one request. Its message follows the provider's name in a sentence."""

    message: str
    kind: FailureKind = "other"
    retryable: bool = False
    retry_after: float | None = None
    context_is_full: bool = False
    status: int = 0


def response_error(status: int, error_body: ErrorBody, retry_after_header: str) -> ChatError:
    """Classify an error response, and decide whether it is worth retrying."""
    if status == HTTPStatus.OK:
        # Once generation has begun the status cannot change, so the real one is in the body.
        code = str(error_body.code)
        status = int(code) if re.fullmatch("[45][0-9]{2}", code) else HTTPStatus.BAD_GATEWAY
        message = f"reported an error: {error_body.message or code}"
    else:
        message = f"answered HTTP {status}: {error_body.message}".removesuffix(": ")
    asked = parse_retry_after(retry_after_header, datetime.now(UTC))
    wait = None if asked is None else asked.total_seconds()
    name = error_body.code if isinstance(error_body.code, str) else error_body.type
    reported = ReportedError(error_body.message, status, str(name))
    error = ChatError(message, reported.kind, retry_after=wait, status=status)
    if error.kind == "credit":
        # With Retry-After, OpenRouter means that calls in flight hold the credit for now.
        error.retryable = wait is not None
    elif error.kind == "limit":
        error.retryable = True
    elif error.kind != "login":
        is_too_large = status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE
        if is_too_large or _CONTEXT_OVERFLOW.search(f"{name} {message}"):
            return ChatError(message, context_is_full=True, status=status)
        error.retryable = (
            status == HTTPStatus.REQUEST_TIMEOUT or status >= HTTPStatus.INTERNAL_SERVER_ERROR
        )
    return error


def require_complete_answer(choice: Choice) -> None:
    if choice.finish_reason in _FATAL_FINISH_REASONS:
        raise ChatError(_FATAL_FINISH_REASONS[choice.finish_reason])
    if choice.finish_reason in _RETRYABLE_FINISH_REASONS:
        raise ChatError(f"broke off its answer ({choice.finish_reason})", retryable=True)
    if not (choice.message.text or choice.message.tool_calls):
        raise ChatError("gave an empty answer", retryable=True)


def schema_payload(provider: str, prompt: str, schema: Mapping[str, Any]) -> Json:
    """Build a request that forces a JSON answer, in the provider's dialect."""
    user_message = {"role": "user", "content": prompt}
    if provider == "deepseek":
        # It refuses `json_schema`, and takes `json_object` only from a prompt that says "json".
        rule = f"Answer with one json object that fits this schema:\n{json.dumps(dict(schema))}"
        return {
            "messages": [{"role": "system", "content": rule}, user_message],
            "response_format": {"type": "json_object"},
            "thinking": {"type": "disabled"},  # reasoning would use up the answer's tokens
            "max_tokens": _DEEPSEEK_ANSWER_TOKENS,
        }
    payload: Json = {
        "messages": [user_message],
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "answer", "strict": True, "schema": dict(schema)},
        },
    }
    if provider == "openrouter":
        # Otherwise it may route the call to a host that ignores the schema.
        payload["provider"] = {"require_parameters": True}
    return payload


def with_cache_marks(messages: list[Json]) -> list[Json]:
    """Mark where Claude is to cache: after the task, and at the ends of the last two requests.

    The marks go on parts of messages. Some hosts refuse one at the top of a request.
    """
    ends = [n - 1 for n, message in enumerate(messages) if message["role"] == "assistant"]
    marked = list(messages)
    for number in {*ends[:1], *ends[-1:], len(messages) - 1}:
        if content := messages[number]["content"]:
            *parts, last = [text_part(content)] if isinstance(content, str) else content
            parts.append(last | {"cache_control": {"type": "ephemeral"}})
            marked[number] = messages[number] | {"content": parts}
    return marked


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def _has_images(payload: Json) -> bool:
    contents = (one["content"] for one in payload["messages"] if isinstance(one["content"], list))
    return any(part["type"] == "image_url" for content in contents for part in content)


class ContextFullError(EngineError):
    """The model's context is full. The conversation can continue once it is shorter."""


def report_error(environment: Environment, text: str) -> None:
    environment.log(text, raw_only=True)
    environment.report_error(text)


def key_for(endpoint: Endpoint, environment: Environment) -> str | None:
    if endpoint.key_variable is None:
        return None
    key = environment.keys.get(endpoint.key_variable, "").strip()
    if not key:
        raise EngineError("login", f"{endpoint.key_variable} is not set")
    # The HTTP library would refuse such a header too, but its error would quote the key.
    if not (key.isascii() and key.isprintable()):
        raise EngineError("login", f"{endpoint.key_variable} holds characters that no key has")
    return key


@dataclass
class Chat:
    """One job's requests to an endpoint, with their retries and their total usage."""

    endpoint: Endpoint
    limits: Limits
    environment: Environment
    http: httpx.AsyncClient
    key: str | None = field(repr=False)
    usage: Usage = field(default_factory=Usage)
    has_answered: bool = False

    def __post_init__(self) -> None:
        # Other models cache by themselves, and their servers may refuse the marks.
        self._marks_cache = "claude" in self.endpoint.model.lower()
        self._ollama = ollama.PromptCheck(self.endpoint.base_url, self.endpoint.model, self.http)

    async def ask(self, payload: Json, *, seconds: float) -> Message:
        """Return a complete, non-empty reply within `seconds`, retries included."""
        try:
            # A queued request is kept alive with blank lines, so no read timeout would fire.
            async with awake_timeout(seconds):
                message = await self._ask_with_retries(payload)
        except TimeoutError:
            detail = f"{self.endpoint.provider} gave no answer within {duration(seconds)}"
            raise EngineError("timeout", detail) from None
        except ChatError as error:
            raise self._failure(error) from None
        self.has_answered = True
        return message

    async def _ask_with_retries(self, payload: Json) -> Message:
        limits = self.limits
        for delay in limits.later_retry_delays if self.has_answered else limits.first_retry_delays:
            try:
                return await self._ask_once(payload)
            except ChatError as error:
                retry_after = error.retry_after or 0
                if not error.retryable or retry_after > limits.max_retry_after:
                    raise
                wait = max(delay, retry_after)
                report_error(
                    self.environment, f"{self._describe(error)}; retrying in {duration(wait)}"
                )
                await asyncio.sleep(wait)
        return await self._ask_once(payload)

    async def _ask_once(self, payload: Json) -> Message:
        # A call without tools has no second turn, and writing to the cache costs extra.
        is_marked = self._marks_cache and "tools" in payload
        messages = with_cache_marks(payload["messages"]) if is_marked else payload["messages"]
        try:
            completion = await self._complete(payload | {"messages": messages})
        except ChatError as error:
            if error.kind not in ("other", "overload") or error.context_is_full:
                raise
            if is_marked and error.status in _INVALID_REQUEST:  # a gateway may not know the marks
                self._marks_cache = False
                return await self._ask_once(payload)
            # Local servers refuse images with a 500.
            if error.status and _has_images(payload) and _ABOUT_IMAGES.search(error.message):
                raise ChatError(
                    f"refuses the attached images for {self.endpoint.model}; use a model that "
                    f"takes them, or leave them out. It {error.message}"
                ) from None
            raise
        if completion.is_from_ollama and completion.usage:
            counted = completion.usage.tokens.input
            if reason := await self._ollama.why_cut(payload, counted):
                raise ChatError(reason)
        require_complete_answer(completion.choice)
        return completion.choice.message

    async def _complete(self, payload: Json) -> Completion:
        fields = {**(self.endpoint.extra_body or {}), "model": self.endpoint.model, **payload}
        body = json.dumps(fields, ensure_ascii=False)
        response, content = await self._post(body.encode(errors="replace"))
        try:
            completion = Completion.model_validate_json(content)
        except ValidationError:
            completion = None
        if completion and completion.usage:
            # Others sell the models that Ollama runs, but it does not charge their prices.
            model = "" if completion.is_from_ollama else self.endpoint.model
            self.usage += completion.usage.as_usage(model, self.endpoint.provider)
            self.environment.report_usage(self.usage)
        error_body = completion.error_body if completion else None
        if error_body or not response.is_success:
            raise response_error(
                response.status_code,
                error_body or ErrorBody(message=content.decode(errors="replace").strip()),
                response.headers.get("Retry-After", ""),
            )
        if completion is None:
            text = content.decode(errors="replace").strip() or "an empty body"
            raise ChatError(f"sent no chat completion, but {text}", retryable=True)
        return completion

    async def _post(self, body: bytes) -> tuple[httpx.Response, bytes]:
        url = f"{self.endpoint.base_url}/chat/completions"
        content = bytearray()
        try:
            async with self.http.stream("POST", url, content=body) as response:
                async for chunk in response.aiter_bytes():
                    content += chunk
                    if len(content) > MAX_ANSWER_BYTES:
                        raise ChatError(f"sent more than {MAX_ANSWER_BYTES >> 20} MiB")
        except httpx.InvalidURL as error:
            raise ChatError(f"has an unusable base_url: {error}") from None
        except httpx.RequestError as error:
            server = error.request.url.netloc.decode()
            cause = str(error) or type(error).__name__
            raise ChatError(f"could not be reached at {server}: {cause}", retryable=True) from None
        return response, bytes(content)

    def _describe(self, error: ChatError) -> str:
        # Some servers quote the key that they refuse.
        message = Secrets([self.key] if self.key else []).redact_text(error.message)
        return one_line(f"{self.endpoint.provider} {message}", _DETAIL_WIDTH)

    def _failure(self, error: ChatError) -> EngineError:
        detail = self._describe(error)
        if error.context_is_full:
            return ContextFullError(error.kind, detail)
        if error.kind in TEMPORARY and error.retry_after is not None:
            resets_at = datetime.now(UTC) + timedelta(seconds=error.retry_after)
            return EngineError(error.kind, detail, resets_at)
        return EngineError(error.kind, detail)


@asynccontextmanager
async def open_chat(
    endpoint: Endpoint, limits: Limits, environment: Environment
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
        yield Chat(endpoint, limits, environment, http, key)
