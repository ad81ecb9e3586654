"""Who may use the page. It can run code as the user, and every job can reach its port.

There are three secrets, all made afresh at each start and kept in memory:

    prefix  The first part of every path. It ends up in the browser's history, where a job may
            read it, so it opens only the files that are the same for everyone.
    link    Is printed in the terminal, and is exchanged once for the token.
    token   Goes in a header of every other request. It is no cookie, because a browser would send
            that to every port of the host, and would write it to the disk.
"""

import re
import secrets
import time
from collections.abc import Callable

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

ADDRESS = "127.0.0.1"
LINK_MINUTES = 10
# Any port, for an ssh tunnel. Not `localhost`: a job could listen on the same port of ::1.
_HOST = re.compile(rf"{re.escape(ADDRESS)}(:\d+)?")
_SAME_FOR_EVERYONE = re.compile(r"/(static/\w+\.\w+)?")
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}
_NO_TOKEN = 401, "Open the link that `cyberine web` printed. Enter there prints a new one."


def _same(given: str, secret: str) -> bool:
    return secrets.compare_digest(given.encode(errors="replace"), secret.encode())


class Access:
    def __init__(self, on_sign_in: Callable[[], None]) -> None:
        self.prefix, self.token = f"/{secrets.token_hex(8)}", secrets.token_hex(32)
        self._link, self._link_ends, self._on_sign_in = "", 0.0, on_sign_in

    def new_link(self) -> str:
        """Return the path of a link that replaces any earlier one."""
        self._link, self._link_ends = secrets.token_hex(16), time.time() + 60 * LINK_MINUTES
        return f"{self.prefix}/#link={self._link}"

    def guard(self, app: ASGIApp) -> ASGIApp:
        """Let only permitted requests reach the app, and add the headers to every reply."""

        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            async def with_headers(message: Message) -> None:
                if message["type"] == "http.response.start":
                    # The prefix is new at each start, so a cached file is never out of date.
                    is_static = scope["path"].startswith(f"{self.prefix}/static/")
                    caching = "max-age=86400" if is_static and not refusal else "no-store"
                    MutableHeaders(scope=message).update(_HEADERS | {"Cache-Control": caching})
                await send(message)

            refusal = self._refusal(scope["method"], scope["path"], Headers(scope=scope))
            answer = PlainTextResponse(refusal[1], refusal[0]) if refusal else app
            await answer(scope, receive, with_headers)

        return guarded

    def _refusal(self, method: str, path: str, headers: Headers) -> tuple[int, str] | None:
        if not _HOST.fullmatch(host := headers.get("host", "")):
            return 403, f"Open the page at {ADDRESS}, as in the link that `cyberine web` printed."
        prefix, path = path[: len(self.prefix)], path[len(self.prefix) :]
        is_read, own = method == "GET", f"http://{host}"
        is_followed_link = is_read and path == "/"
        if headers.get("origin", own if is_read else None) != own or not (
            is_followed_link or headers.get("sec-fetch-site", "none") in ("none", "same-origin")
        ):
            return 403, "The request comes from another page."
        if not _same(prefix, self.prefix):
            return _NO_TOKEN
        if is_read and _SAME_FOR_EVERYONE.fullmatch(path):
            return None
        given = headers.get("authorization", "").removeprefix("Bearer ")
        is_sign_in = (method, path) == ("POST", "/session")
        is_allowed = self._spend_link(given) if is_sign_in else _same(given, self.token)
        return None if is_allowed else _NO_TOKEN

    def _spend_link(self, given: str) -> bool:
        if not (time.time() < self._link_ends and _same(given, self._link)):
            return False
        self._link_ends = 0
        self._on_sign_in()
        return True
