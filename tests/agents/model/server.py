"""Serves the model in a fresh network namespace, until its standard input closes.

    python -m tests.agents.model.server RULES_FILE REQUESTS_FILE

It prints its port, reads the rules anew for each request, and appends each request as JSON.
Hundreds of tests start it, so it imports only the standard library.
"""

import fcntl
import json
import re
import socket
import ssl
import struct
import sys
import threading
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs

from tests.agents.model import tokens
from tests.agents.model.protocols import PROTOCOLS, Reply
from tests.agents.model.script import Rule, rule_for

_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_ENDED = {"reasonCode": "UNSUPPORTED_CLIENT", "reasonMessage": "This client is not supported."}
_PLANS = {
    "paid": {"currentTier": {"id": "standard-tier"}, "cloudaicompanionProject": "work"},
    "free": {"currentTier": {"id": "free-tier"}, "ineligibleTiers": [_ENDED]},
}


def _raise_loopback() -> None:
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def _serve(rules_file: Path, requests_file: Path) -> None:
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def log_message(self, format: str, *args: object) -> None:
            """The requests file is the log."""

        def do_GET(self) -> None:
            # codex tries a WebSocket first, and only this status makes it give that up at once.
            upgrade = "upgrade" in self.headers
            self._send(
                Reply("{}", HTTPStatus.UPGRADE_REQUIRED if upgrade else HTTPStatus.NOT_FOUND)
            )

        def do_CONNECT(self) -> None:
            """As a proxy, answer for the host itself: claude's token server cannot be moved."""
            self.send_response(HTTPStatus.OK)
            self.end_headers()
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(rules_file.with_name("host"))
            with suppress(OSError), context.wrap_socket(self.connection, server_side=True) as inner:
                Handler(inner, self.client_address, self.server)
            self.close_connection = True

        def do_POST(self) -> None:
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            if self.path.endswith("/oauth/token"):
                log = rules_file.with_name("refreshes")
                self._send(tokens.refresh(json.loads(body)["refresh_token"], log))
                return
            if self.path == "/token":  # Google's exchange, where a token here buys itself
                token = parse_qs(body.decode())["subject_token"][0]
                self._send(Reply(json.dumps({"access_token": token, "expires_in": 3600})))
                return
            if self.path.endswith(":loadCodeAssist"):  # Google's plan for a token that names one
                self._send(Reply(json.dumps(_PLANS[self.headers["authorization"].split("-")[-1]])))
                return
            protocol = next(
                (p for path, p in PROTOCOLS.items() if re.search(path, self.path)), None
            )
            if protocol is None:
                self._send(Reply("{}", HTTPStatus.NOT_FOUND))
                return
            headers = {name.lower(): value for name, value in self.headers.items()}
            exchange = protocol(self.path, headers, json.loads(body))
            with requests_file.open("ab", buffering=0) as requests:
                requests.write(f"{json.dumps(vars(exchange.request))}\n".encode())
            rules = [Rule(**rule) for rule in json.loads(rules_file.read_bytes())]
            if tokens.has_expired(exchange.key):
                self._send(exchange.refuse("login"))
            else:
                self._send(exchange.follow(rule_for(exchange.request, rules)))

        def _send(self, reply: Reply) -> None:
            body = reply.body.encode()
            self.send_response(reply.status)
            for name, value in {**reply.headers, "content-length": str(len(body))}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    _raise_loopback()
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.server_port, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), Path(sys.argv[2]))
