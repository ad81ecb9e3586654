"""A scripted OpenAI-compatible server on loopback.

with ChatServer(calls(call("read", path="a.txt")), says("Done.")) as server:
    ...  # point a provider's base_url at server.url
assert server.requests[1].results == ["1\\thello"]
"""

import json
import threading
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from typing import Any, Literal, Self

Json = dict[str, Any]

_POLL_SECONDS = 0.01
_call_numbers = count(1)


@dataclass(frozen=True)
class Request:
    path: str
    headers: Mapping[str, str]
    """With names in lower case."""
    body: Json

    @property
    def prompt(self) -> str:
        return next(m["content"] for m in self.body["messages"] if m["role"] == "user")

    @property
    def tools(self) -> list[str]:
        return [tool["function"]["name"] for tool in self.body.get("tools", [])]

    @property
    def results(self) -> list[str]:
        """What the tools have answered so far, oldest first."""
        return [m["content"] for m in self.body["messages"] if m["role"] == "tool"]


@dataclass(frozen=True)
class Reply:
    body: Json | bytes = b""
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict)
    behaviour: Literal["send", "hang up", "stall"] = "send"

    @property
    def content(self) -> bytes:
        return self.body if isinstance(self.body, bytes) else json.dumps(self.body).encode()


Step = Reply | Callable[[Request], Reply]

HANGS_UP = Reply(behaviour="hang up")
STALLS = Reply(behaviour="stall")
"""Sends blank lines for as long as the client listens."""


def says(
    content: str | None, *, finish: str = "stop", usage: Json | None = None, **message: Any
) -> Reply:
    choice = {"message": {"role": "assistant", "content": content, **message}}
    return Reply({"choices": [choice | {"finish_reason": finish}], "usage": usage})


def call(tool: str, arguments: str | Json | None = None, /, **fields: Any) -> Json:
    """Build a tool call. `arguments` is sent unchanged, in place of the fields."""
    function = {"name": tool, "arguments": json.dumps(fields) if arguments is None else arguments}
    return {"id": f"call_{next(_call_numbers)}", "type": "function", "function": function}


def calls(*tool_calls: Json, usage: Json | None = None, **message: Any) -> Reply:
    return says(None, finish="tool_calls", usage=usage, tool_calls=tool_calls, **message)


def refuses(status: int, message: str = "no", *, retry_after: str | None = None) -> Reply:
    headers = {} if retry_after is None else {"Retry-After": retry_after}
    return Reply({"error": {"code": status, "message": message}}, status, headers)


_SCRIPT_IS_OVER = refuses(400, "the test's script has no further reply")


class ChatServer(ThreadingHTTPServer):
    """Answers with each step in turn, then with `otherwise`. A step may be a function."""

    def __init__(self, *steps: Step, otherwise: Step = _SCRIPT_IS_OVER) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests: list[Request] = []
        self.otherwise = otherwise
        self.pages: dict[str, Json] = {}
        """What a GET is answered with, by path."""
        self.closing = threading.Event()
        self._steps = deque(steps)
        self._lock = threading.Lock()

    def script(self, *steps: Step) -> None:
        self._steps.extend(steps)

    def reply_to(self, request: Request) -> Reply:
        with self._lock:
            self.requests.append(request)
            step = self._steps.popleft() if self._steps else self.otherwise
        return step if isinstance(step, Reply) else step(request)

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=[_POLL_SECONDS], daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: ChatServer

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        headers = {name.lower(): value for name, value in self.headers.items()}
        reply = self.server.reply_to(Request(self.path, headers, body))
        self._send(reply)

    def do_GET(self) -> None:
        page = self.server.pages.get(self.path)
        self._send(Reply(page) if page else Reply(status=404))

    def _send(self, reply: Reply) -> None:
        if reply.behaviour == "hang up":
            return
        with suppress(ConnectionError):  # the client may have given up
            self.send_response(reply.status)
            for name, value in {"Content-Type": "application/json", **reply.headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(reply.content)
            while reply.behaviour == "stall" and not self.server.closing.wait(_POLL_SECONDS):
                self.wfile.write(b"\n")

    def log_message(self, format: str, *args: Any) -> None:
        pass
