"""Stands in for `cargo` or `go` on a check's PATH, as their tests write no report.

It runs inside the check, from a copy. So it and what it imports need only the standard library.
"""

import json
import os
import selectors
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from cyberined.runners.cargo import CargoTest
from cyberined.runners.go import GoTest
from cyberined.runners.records import (
    END,
    GO_ON_VARIABLE,
    REPORTS_VARIABLE,
    TOP_VARIABLE,
    UnreadableReportError,
)

_POLL_SECONDS = 0.2


def main(argv: Sequence[str]) -> NoReturn:
    reports = os.environ.pop(REPORTS_VARIABLE)
    top = Path(os.environ[TOP_VARIABLE]).resolve()
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    run = (CargoTest if argv[0] == "cargo" else GoTest).of(argv, Path.cwd(), top, _show)
    if run is None or not os.access(reports, os.W_OK):
        os.environ[REPORTS_VARIABLE] = reports
        os.execvp(argv[0], list(argv))
    with Path(reports, f"{os.getpid()}-{os.urandom(6).hex()}.jsonl").open("xb") as report:
        code = _relay(run.argv, run.read, merged=run.needs_one_stream)
        if isinstance(run, GoTest):
            run.show_ending(code)
        with suppress(OSError, UnreadableReportError):
            report.writelines(f"{json.dumps(one)}\n".encode() for one in run.records(code))
            report.write(END)
            if GO_ON_VARIABLE in os.environ and code > 0 and run.has_run_all_tests:
                code = 0
    sys.exit(code if code >= 0 else 128 - code)


def _show(output: bytes, is_stderr: bool) -> None:
    stream = (sys.stderr if is_stderr else sys.stdout).buffer
    stream.write(output)
    stream.flush()


def _relay(argv: Sequence[str], read: Callable[[bytes, bool], None], *, merged: bool) -> int:
    stderr = subprocess.STDOUT if merged else subprocess.PIPE
    # Other descriptors stay open for make's job server.
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=stderr, close_fds=False) as process:
        for signum in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(signum, lambda received, _: process.send_signal(received))
        for line, is_stderr in _lines(process):
            read(line, is_stderr)
    return process.returncode


def _lines(process: subprocess.Popen[bytes]) -> Iterator[tuple[bytes, bool]]:
    """Yield the output until the process ends. A server that a test left may keep the pipe open."""
    selector, pending = selectors.DefaultSelector(), {False: bytearray(), True: bytearray()}
    for is_stderr, pipe in ((False, process.stdout), (True, process.stderr)):
        if pipe:
            selector.register(pipe, selectors.EVENT_READ, is_stderr)
    has_ended = False
    while selector.get_map() and not has_ended:
        has_ended = process.poll() is not None
        for key, _ in selector.select(0 if has_ended else _POLL_SECONDS):
            data = os.read(key.fd, 2**20)  # all that a pipe can hold
            if not data:
                selector.unregister(key.fileobj)
            *whole, rest = data.split(b"\n")
            for line in whole:
                yield bytes(pending[key.data]) + line + b"\n", key.data
                pending[key.data].clear()
            pending[key.data] += rest
    yield from ((bytes(rest), is_stderr) for is_stderr, rest in pending.items() if rest)
