"""Running cyberine's programs in a process forked from one which has imported them already.

Importing is half of a short command's time, and the tests run thousands. Commands that a test
pushes, starts from a script or gives Python variables start the installed program instead.
`fork_server.py` is the other end.
"""

import atexit
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

PROGRAMS = {"cyberine": "cyberined.cli.main", "cyberined": "cyberined.cli.daemon"}
CAN_FORK = sys.platform == "linux"
_ROOM = "." * 2**14
"""In the server's arguments and environment, for a forked process to write its own over."""


@cache
def _server():
    """Start the server, which ends with this process, and return its address."""
    stack = ExitStack()
    atexit.register(stack.close)
    address = str(Path(stack.enter_context(tempfile.TemporaryDirectory()), "socket"))
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        server = subprocess.Popen(
            [
                sys.executable,
                "-X",
                "utf8",
                "-m",
                "tests.fork_server",
                f"{listener.fileno()}",
                _ROOM,
            ],
            cwd=Path(__file__).parents[1],
            env={"LANG": "C.UTF-8", "PYDANTIC_DISABLE_PLUGINS": "1", "ROOM": _ROOM},
            stdin=subprocess.PIPE,
            pass_fds=[listener.fileno()],
        )
    stack.enter_context(server)
    return address


class Forked:
    """One of the programs at work, with those methods of `subprocess.Popen` that are in use.

    `argv` starts with one of `PROGRAMS`, or runs a module with Python's `-m`.
    `streams` are its three standard descriptors. `joins` is a process whose namespaces it enters.
    """

    def __init__(self, argv, cwd, env, streams, *, joins=None, new_session=False, server=None):
        self.args, self._code = list(map(str, argv)), None
        request = {
            "argv": self.args,
            "cwd": str(cwd),
            "env": {name: str(value) for name, value in env.items()},
            "umask": int(Path("/proc/self/status").read_text().split("Umask:")[1].split()[0], 8),
            "cores": list(os.sched_getaffinity(0)),
            "joins": joins,
            "new_session": new_session,
        }
        with socket.socket(socket.AF_UNIX) as channel:
            channel.connect(server or _server())
            socket.send_fds(channel, [b"\n"], streams)
            channel.sendall(f"{json.dumps(request)}\n".encode())
            self._replies = channel.makefile("rb", buffering=0)
        self.pid = int(self._replies.readline())

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    returncode = property(poll)

    def wait(self, timeout=None):
        if self._code is None:
            (poller := select.poll()).register(self._replies, select.POLLIN)
            if not poller.poll(timeout and timeout * 1000):
                raise subprocess.TimeoutExpired(self.args, timeout)
            with self._replies:
                self._code = int(self._replies.readline())
        return self._code

    def send_signal(self, number):
        if self.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def run_forked(argv, cwd, env, stdin, timeout, joins):
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        given, *printed = (Path(directory, name) for name in ("stdin", "stdout", "stderr"))
        given.write_text(stdin)
        files = [given.open("rb"), *(path.open("ab") for path in printed)]
        streams = [stack.enter_context(file).fileno() for file in files]
        process = Forked(argv, cwd, env, streams, joins=joins)
        stack.callback(process.kill)
        code = process.wait(timeout)
        texts = (path.read_text(errors="replace") for path in printed)
        return subprocess.CompletedProcess(argv, code, *texts)
