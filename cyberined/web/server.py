"""Listening on the loopback address, and handing out links in the terminal."""

import asyncio
import os
import signal
import socket
import stat
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

import uvicorn

from cyberined.errors import UsageError
from cyberined.web.access import ADDRESS, LINK_MINUTES, Access
from cyberined.web.app import application

Print = Callable[[str], None]


class _Server(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()  # uvicorn would raise the signal again, and Ctrl-C is no failure here


async def serve(directory: Path, port: int, *, show_link: Print, tell: Print) -> None:
    """Serve until Ctrl-C or SIGTERM."""
    _require_private_output()
    with _listen(port) as listener:
        access = Access(lambda: tell("A browser has signed in with the link."))
        stopping = asyncio.Event()
        config = uvicorn.Config(
            application(directory, access, tell, stopping),
            log_config=None,
            log_level="error",
            access_log=False,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=10,
        )
        server = _Server(config)

        def stop() -> None:
            server.should_exit = True
            stopping.set()

        def new_link() -> None:
            show_link(f"http://{ADDRESS}:{listener.getsockname()[1]}{access.new_link()}")

        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop)
        tell(f"Open this link. It works once, within {LINK_MINUTES} minutes.")
        new_link()
        tell("Enter prints a new link. Ctrl-C stops the page, and runs go on without it.")
        _on_enter(new_link)
        await server.serve([listener])


def _require_private_output() -> None:
    found = os.fstat(sys.stdout.fileno())
    is_journal = os.environ.get("JOURNAL_STREAM") == f"{found.st_dev}:{found.st_ino}"
    if stat.S_ISREG(found.st_mode) or is_journal:
        raise UsageError(
            "the link would be written to a file, where a job could read it",
            hint="Run `cyberine web` in a terminal, or in tmux to keep it running.",
        )


def _listen(port: int) -> socket.socket:
    try:
        listener = socket.create_server((ADDRESS, port))
    except OSError as error:
        raise UsageError(
            f"cannot listen on port {port}: {os.strerror(error.errno or 0).lower()}",
            hint="Choose another with --port, or leave that out to get a free one.",
        ) from None
    # Connections inherit this. Without it, each small reply waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _on_enter(action: Callable[[], None]) -> None:
    loop = asyncio.get_running_loop()

    def read() -> None:
        with suppress(OSError):  # the terminal has gone
            if os.isatty(0) and os.tcgetpgrp(0) != os.getpgrp():
                loop.call_later(1, _on_enter, action)  # a read in the background would stop us
            elif os.read(0, 4096):
                return action()
        loop.remove_reader(0)
        return None

    with suppress(OSError):  # it is a file, or closed
        loop.add_reader(0, read)
