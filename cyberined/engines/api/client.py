"""One job's calls to a chat-completions endpoint: deadline, retries and the bill."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

import httpx
from pydantic import ValidationError

from cyberined.engines.api.bounds import Bounds
from cyberined.engines.api.completion import Complaint, Completion, Json, Message
from cyberined.engines.api.providers import Endpoint
from cyberined.engines.api.setbacks import (
    OverflowSetbackError,
    SetbackError,
    refusal,
    require_whole_answer,
)
from cyberined.engines.base import Bench, EngineError
from cyberined.model.engine import MAX_ANSWER_BYTES, Usage
from cyberined.system.clock import awake_timeout
from cyberined.text import duration, one_line

_CONNECT_SECONDS = 5
_DETAIL_WIDTH = 500


class ContextFullError(EngineError):
    """The same conversation may go on once it is shorter."""


def key_for(endpoint: Endpoint, bench: Bench) -> str | None:
    if endpoint.key_variable is None:
        return None
    key = bench.keys.get(endpoint.key_variable, "").strip()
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
    bench: Bench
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
                self.bench.log(f"{self._describe(setback)}; asking again in {duration(wait)}")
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
            self.bench.spent(self.usage)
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
async def open_chat(endpoint: Endpoint, bounds: Bounds, bench: Bench) -> AsyncIterator[Chat]:
    key = key_for(endpoint, bench)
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
        yield Chat(endpoint, bounds, bench, http, key)
