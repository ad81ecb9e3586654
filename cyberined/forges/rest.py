"""Requests to a forge's REST API: the token, paging, caching, rate limits, retries and errors."""

import asyncio
import math
import ssl
import time
import zlib
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from functools import cache, partial
from typing import Any, Literal, NamedTuple, TypeVar, cast

import httpx
from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError
from pydantic.alias_generators import to_camel

from cyberined.errors import CyberineError, UsageError
from cyberined.forges.base import ForgeError, ForgeUnavailableError, RefusedError, suppress_refusal
from cyberined.forges.logins import Login
from cyberined.forges.logs import LogExcerpt
from cyberined.model.base import now
from cyberined.redaction import Secrets
from cyberined.system.http import parse_retry_after
from cyberined.system.tasks import Backoff, retrying
from cyberined.text import one_line

T = TypeVar("T")

PAGE_SIZE = 100
MAX_FILE_BYTES = 10 << 20
FIRST_PAUSE_SECONDS = 0.6
_MAX_TRIES = 3
_MAX_WAIT = timedelta(seconds=5)
_UNNAMED_WAIT, _LONGEST_WAIT = timedelta(minutes=1), timedelta(hours=1)
_MAX_REDIRECTS = 5
_MAX_REPLY_BYTES = 32 << 20
_CACHE_BYTES, _ENTRY_BYTES = 16 << 20, 1000
_TIMEOUT = httpx.Timeout(30, connect=10)
_TOTAL_SECONDS = 180
_ACCESS_HINT = "Check the token's scopes, and its user's access to the project."


class Reply(BaseModel):
    """The fields that cyberine reads of an object in a reply."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class GraphReply(Reply):
    """An object in a reply of GraphQL, whose fields are named in camel case."""

    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True)


class _Request(NamedTuple):
    method: str
    url: httpx.URL
    body: object = None
    wants: Literal["json", "log", "file"] = "json"
    accept: str | None = None
    """Another media type than the usual one. The reply is then not cached."""
    is_anonymous: bool = False


class _Response(NamedTuple):
    status: int
    headers: httpx.Headers
    content: bytes
    next_page: str | None = None
    """The query of the next page."""


class _GraphError(Reply):
    message: str
    type: str | None = None


class _GraphOutcome(Reply):
    data: object = None
    errors: tuple[_GraphError, ...] = ()


class _RepeatableError(ForgeUnavailableError):
    """The request may be sent again in a moment, with no risk that it takes effect twice."""


class RestClient:
    """One forge's API. It keeps no connection open, and sends the token to its own origin alone."""

    def __init__(
        self,
        url: str,
        login: Login,
        tls: ssl.SSLContext,
        headers: Mapping[str, str] | None = None,
        requests_per_minute: float = math.inf,
    ) -> None:
        try:
            self.url = httpx.URL(f"{url}/")
        except httpx.InvalidURL as error:
            fact = f"the forge's address is no URL: {error}"
            raise UsageError(fact, hint="Correct the remote, or `url` under [forge].") from None
        self._login, self._tls = login, tls
        self._headers = {"User-Agent": "cyberine", "Accept": "application/json", **(headers or {})}
        self._host = self.url.netloc.decode()
        self._cache: dict[httpx.URL, _Response] = {}
        self.requests_per_minute = requests_per_minute
        self._next_request_at = time.monotonic()
        self._limited_until = now()
        self._unnamed_wait = _UNNAMED_WAIT
        # Concurrent requests count against GitHub's secondary limits.
        self._one_at_a_time = asyncio.Lock()

    async def get(self, shape: type[T], path: str, *, accept: str | None = None, **query: str) -> T:
        response = await self._request(_Request("GET", self._url_of(path, query), accept=accept))
        return self._parse(shape, response, path)

    async def find(self, shape: type[T], path: str, **query: str) -> T | None:
        """Return the object, or None if there is no such thing."""
        with suppress_refusal(404):
            return await self.get(shape, path, **query)
        return None

    async def send(self, shape: type[T], method: str, path: str, **body: object) -> T:
        response = await self._request(_Request(method, self._url_of(path, {}), body))
        return self._parse(shape, response, path)

    async def graphql(self, shape: type[T], query: str, *path: str, **variables: object) -> T:
        """Return what lies at `path` in the data. An error in the reply is a refusal with 422."""
        endpoint = "graphql" if self.url.path == "/" else "../graphql"
        reply = await self.send(_GraphOutcome, "POST", endpoint, query=query, variables=variables)
        for error in reply.errors:
            fact = f"{self._host} refused a query: {one_line(self._redact(error.message), 400)}"
            if error.type == "RATE_LIMITED":
                raise ForgeUnavailableError(fact)
            raise RefusedError(fact, 422, hint=_ACCESS_HINT)
        found = reply.data
        for key in path:
            found = found.get(key) if isinstance(found, dict) else None
        try:
            return cast(T, _adapter(cast(Any, shape)).validate_python(found))
        except ValidationError as error:
            raise self._unreadable(error, "graphql") from None

    async def linked_pages(
        self, shape: type[T], path: str, key: str = "", /, accept: str | None = None, **query: str
    ) -> list[T]:
        """Return a whole list by its Link headers. `key` names the list in an object."""
        url, items = self._url_of(path, {**query, "per_page": PAGE_SIZE}), []
        seen = set()
        while url not in seen:
            seen.add(url)
            response = await self._request(_Request("GET", url, accept=accept))
            items += (page := self._parse_list(shape, response, path, key))
            if response.next_page:
                # The query alone is taken, as a forge behind a proxy may link to another host.
                url = url.copy_with(query=response.next_page.encode())
            elif len(page) >= PAGE_SIZE:
                self._cache.pop(url, None)  # a full page keeps its ETag when another follows it
        return items

    async def numbered_pages(
        self, shape: type[T], path: str, key: str = "", /, **query: str | int
    ) -> list[T]:
        """Return a whole list from Gitea, some of whose lists have no links or ignore `page`."""
        items: list[T] = []
        last: list[T] = []
        number = 0
        while True:
            url = self._url_of(path, {**query, "limit": PAGE_SIZE, "page": (number := number + 1)})
            page = self._parse_list(shape, await self._request(_Request("GET", url)), path, key)
            if not page or page[0] in last:
                return items + [item for item in page if item not in last]
            items += (last := page)

    async def log(self, path: str) -> str:
        """Return the part of a log that shows a failure, or nothing if it cannot be read."""
        with suppress(RefusedError):
            response = await self._request(_Request("GET", self._url_of(path, {}), wants="log"))
            return self._redact(response.content.decode())
        return ""

    async def file(self, url: str, *, is_anonymous: bool = False) -> bytes | None:
        """Download a file, or return None if it is too large or cannot be read."""
        with suppress(RefusedError, httpx.InvalidURL):
            request = _Request("GET", httpx.URL(url), None, "file", "*/*", is_anonymous)
            response = await self._request(request)
            is_login_page = response.headers.get("Content-Type", "").startswith("text/html")
            if not is_login_page and len(response.content) <= MAX_FILE_BYTES:
                return response.content
        return None

    async def answers(self, path: str) -> bool:
        """Say whether the API has this path, if only for those who are logged in."""
        response = await self._with_retries(_Request("GET", self._url_of(path, {})))
        is_json = "json" in response.headers.get("Content-Type", "")
        return is_json and response.status in (200, 401, 403)

    def _url_of(self, path: str, query: Mapping[str, str | int]) -> httpx.URL:
        return httpx.URL(f"{self.url}{path}", params=query or None)

    def _parse(self, shape: type[T], response: _Response, path: str) -> T:
        try:
            return cast(T, _adapter(cast(Any, shape)).validate_json(response.content or b"null"))
        except ValidationError as error:
            raise self._unreadable(error, path) from None

    def _parse_list(self, shape: Any, response: _Response, path: str, key: str) -> Any:
        found = self._parse(dict[str, Any], response, path).get(key) if key else None
        try:
            items = found if key else self._parse(object, response, path)
            return _adapter(list[shape]).validate_python(items or [])
        except ValidationError as error:
            raise self._unreadable(error, path) from None

    def _unreadable(self, error: ValidationError, path: str) -> CyberineError:
        first = error.errors()[0]
        if first["type"] == "json_invalid":  # such as a proxy's page during maintenance
            return ForgeUnavailableError(f"{self._host} answered {path} with no JSON")
        where = ".".join(map(str, first["loc"]))
        fact = f"{self._host} sent an unexpected reply to {path} ({where}: {first['msg']})"
        return ForgeError(fact, hint="Check `url` and `kind` under [forge].")

    async def _request(self, request: _Request) -> _Response:
        response = await self._with_retries(request)
        if response.status == 401 and self._login.renew:
            self._login.token = await self._login.renew() or self._login.token
            response = await self._with_retries(request)
        if response.status < 300:
            return response
        hints = {
            401: self._login.hint,
            403: _ACCESS_HINT,
            404: "Check that it exists, and that the token's user may see it.",
        }
        hint = hints.get(response.status, "Correct that, and try again.")
        if response.status < 400:
            hint = "The token goes to no other address. If the forge has moved, correct its URL."
        raise RefusedError(self._describe(request, response), response.status, hint=hint)

    async def _with_retries(self, request: _Request) -> _Response:
        """Return a reply that is neither an outage nor a rate limit."""
        attempt = partial(self._try_once, request)
        backoff = Backoff(math.inf, FIRST_PAUSE_SECONDS, math.inf, max_tries=_MAX_TRIES)
        return await retrying(attempt, _RepeatableError, backoff)

    async def _try_once(self, request: _Request) -> _Response:
        may_repeat, retry_at = request.method != "POST", None
        async with self._one_at_a_time:
            if (wait := self._limited_until - now()) > _MAX_WAIT:
                fact = f"{self._host} has asked for a pause in requests"
                raise ForgeUnavailableError(fact, retry_at=self._limited_until)
            await asyncio.sleep(max(wait.total_seconds(), self._next_request_at - time.monotonic()))
            self._next_request_at = time.monotonic() + 60 / self.requests_per_minute
            try:
                async with asyncio.timeout(_TOTAL_SECONDS):
                    response = await self._exchange(request)
            except (httpx.TimeoutException, TimeoutError):
                raise ForgeUnavailableError(f"{self._host} did not answer in time") from None
            except (httpx.RequestError, ssl.SSLError) as error:
                cause = self._redact(str(error)) or type(error).__name__
                fact = f"{self._host} could not be reached: {cause}"
                if "CERTIFICATE_VERIFY_FAILED" in cause:
                    hint = "Name your authority's certificate in SSL_CERT_FILE."
                    raise ForgeError(fact, hint=hint) from None
                may_repeat |= isinstance(error, httpx.ConnectError)
            else:
                is_limit = _is_rate_limit(response)
                if not is_limit and response.status < 500 and response.status != 408:
                    self._unnamed_wait = _UNNAMED_WAIT
                    return response
                fact = self._describe(request, response)
                may_repeat |= is_limit
                retry_at = self._pause(response, is_limit=is_limit)
        if may_repeat and not (retry_at and retry_at - now() > _MAX_WAIT):
            raise _RepeatableError(fact, retry_at=retry_at)
        raise ForgeUnavailableError(fact, retry_at=retry_at)

    def _pause(self, response: _Response, *, is_limit: bool) -> datetime | None:
        """Hold back all requests for as long as the forge asks, and return until when."""
        wait = named_wait(response.headers)
        if wait is None:
            if not is_limit:
                return None
            wait = self._unnamed_wait
            self._unnamed_wait = min(2 * wait, _LONGEST_WAIT)
        self._limited_until = now() + min(wait, _LONGEST_WAIT)
        return self._limited_until

    async def _exchange(self, request: _Request) -> _Response:
        method, url, body, wants, accept, is_anonymous = request
        is_cacheable = method == "GET" and wants == "json" and not accept
        cached = self._cache.get(url) if is_cacheable else None
        headers = self._headers | ({"Accept": accept} if accept else {})
        if cached:
            headers["If-None-Match"] = cached.headers["ETag"]
        if self._login.token and not is_anonymous:
            headers["Authorization"] = f"Bearer {self._login.token}"
        try:
            http = httpx.AsyncClient(verify=self._tls, timeout=_TIMEOUT)
        except (ImportError, ValueError, httpx.InvalidURL) as error:
            fact = f"the proxy settings cannot be used: {self._redact(str(error))}"
            raise ForgeError(fact, hint="Correct HTTPS_PROXY or ALL_PROXY.") from None
        async with http:
            at = url
            for _ in range(_MAX_REDIRECTS):
                sent = headers if self._is_own(at) else {}
                async with http.stream(method, at, headers=sent, json=body) as reply:
                    response = await self._read(reply, wants)
                if reply.next_request is None:
                    break
                at = reply.next_request.url
                # Logs and uploads may be kept on another host, under a signed URL.
                if not (
                    self._is_own(at) or (wants != "json" and at.scheme in ("https", url.scheme))
                ):
                    break
        if cached and response.status == 304:
            self._remember(url, cached)
            return cached._replace(content=zlib.decompress(cached.content))
        if is_cacheable and response.status == 200 and "ETag" in response.headers:
            etag = httpx.Headers({"ETag": response.headers["ETag"]})
            # The items of a list repeat each other, so that it shrinks to a tenth or less.
            content = zlib.compress(response.content, level=1)
            self._remember(url, response._replace(headers=etag, content=content))
        return response

    async def _read(self, reply: httpx.Response, wants: str) -> _Response:
        content, log = bytearray(), LogExcerpt()
        async for chunk in reply.aiter_bytes():
            if wants == "log":
                log.add(chunk)
                continue
            content += chunk
            if wants == "file" and len(content) > MAX_FILE_BYTES:
                break
            if len(content) > _MAX_REPLY_BYTES:
                fact = f"{self._host} sent more than {_MAX_REPLY_BYTES >> 20} MiB"
                raise ForgeError(fact, hint="Check `url` under [forge].")
        kept = log.text().encode() if wants == "log" else bytes(content)
        next_page = reply.links.get("next", {}).get("url", "").partition("?")[2]
        return _Response(reply.status_code, reply.headers, kept, next_page or None)

    def _is_own(self, url: httpx.URL) -> bool:
        return (url.scheme, url.netloc) == (self.url.scheme, self.url.netloc)

    def _remember(self, url: httpx.URL, response: _Response) -> None:
        self._cache.pop(url, None)
        self._cache[url] = response
        size = sum(len(entry.content) + _ENTRY_BYTES for entry in self._cache.values())
        while size > _CACHE_BYTES:
            size -= len(self._cache.pop(next(iter(self._cache))).content) + _ENTRY_BYTES

    def _describe(self, request: _Request, response: _Response) -> str:
        said = httpx.codes.get_reason_phrase(response.status)
        if moved := response.headers.get("Location"):
            said = f"moved to {moved.partition('?')[0]}"
        else:
            with suppress(ValidationError):
                said = _words(_adapter(dict[str, Any]).validate_json(response.content)) or said
        what = f"{request.method} {request.url.path.removeprefix(self.url.path)}"
        said = one_line(self._redact(said), 400)
        return f"{self._host} answered {what} with {response.status}: {said}"

    def _redact(self, text: str) -> str:
        return Secrets(filter(None, [self._login.token])).redact_text(text)


@cache
def _adapter(shape: Any) -> TypeAdapter[Any]:
    return TypeAdapter(shape)


def _words(error: object) -> str:
    """Return the messages in an error's body, which each forge nests in its own way."""
    if isinstance(error, dict):
        known = ("message", "errors", "error", "error_description")
        parts = [error[key] for key in known if error.get(key)]
        unnamed = (f"{key} {_words(value)}" for key, value in error.items())
        return _words(parts) if parts else ", ".join(unnamed)
    return "; ".join(map(_words, error)) if isinstance(error, list) else str(error)


def _is_rate_limit(response: _Response) -> bool:
    return response.status == 429 or (
        response.status == 403
        and (
            "Retry-After" in response.headers
            or response.headers.get("X-RateLimit-Remaining") == "0"
            or b"rate limit" in response.content.lower()
        )
    )


def named_wait(headers: httpx.Headers) -> timedelta | None:
    """Return the wait that the headers ask for, reading times by the forge's own clock."""
    sent_at = now()
    with suppress(ValueError):
        sent_at = parsedate_to_datetime(headers.get("Date", "")).replace(tzinfo=UTC)
    if after := headers.get("Retry-After"):
        return parse_retry_after(after, sent_at)
    with suppress(ValueError, OverflowError, OSError):
        for prefix in ("X-RateLimit", "RateLimit"):
            if headers.get(f"{prefix}-Remaining") == "0":
                reset = datetime.fromtimestamp(int(headers.get(f"{prefix}-Reset", "")), UTC)
                return max(reset - sent_at, timedelta(0)) + timedelta(seconds=1)
    return None
