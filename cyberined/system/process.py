"""Starting processes, and the environment that they inherit. No other module starts one."""

import asyncio
import os
import secrets
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import IO

from cyberined.system import package, reaper
from cyberined.system.tasks import Spares, awake_timeout, in_thread

# A hook sets these, and they beat the working directory: a child would act on the wrong
# repository or index. It is `git rev-parse --local-env-vars`, less the ways to pass config.
_REPOSITORY_LOCATORS = frozenset(
    {"GIT_DIR", "GIT_COMMON_DIR", "GIT_WORK_TREE", "GIT_IMPLICIT_WORK_TREE", "GIT_INDEX_FILE"}
    | {"GIT_OBJECT_DIRECTORY", "GIT_ALTERNATE_OBJECT_DIRECTORIES", "GIT_QUARANTINE_PATH"}
    | {"GIT_CONFIG", "GIT_GRAFT_FILE", "GIT_SHALLOW_FILE", "GIT_NAMESPACE", "GIT_PREFIX"}
    | {"GIT_INTERNAL_SUPER_PREFIX"}
)
_PATHSPEC_DIALECTS = frozenset(
    f"GIT_{dialect}_PATHSPECS" for dialect in ("GLOB", "ICASE", "LITERAL", "NOGLOB")
)
Sink = Callable[[bytes], None]

_DRAIN_SECONDS = 2.0


def inherited_env() -> dict[str, str]:
    dropped = _REPOSITORY_LOCATORS | _PATHSPEC_DIALECTS
    return {name: value for name, value in os.environ.items() if name not in dropped}


class InputPipe:
    """The standard input of a program that is written to while it runs."""

    def __init__(self) -> None:
        self._early = bytearray()
        self._transport: asyncio.WriteTransport | None = None
        self._is_closed = False

    def write(self, data: bytes) -> None:
        """Send data, or drop it if the program has stopped reading."""
        if self._transport is None:
            self._early += data
        elif not self._transport.is_closing():
            self._transport.write(data)

    def close(self) -> None:
        self._is_closed = True
        if self._transport:
            self._transport.close()

    def connect(self, transport: asyncio.WriteTransport) -> None:
        self._transport = transport
        self.write(bytes(self._early))
        if self._is_closed:
            transport.close()


@dataclass(frozen=True)
class Command:
    argv: Sequence[str]
    cwd: Path
    env: Mapping[str, str]
    stdin: bytes | InputPipe = b""
    keep_open: Sequence[int] = ()
    """Descriptors, such as locks, that stay held for as long as the process lives."""
    on_terminal: bool = False
    """Whether it keeps the terminal, to ask the user for a password."""

    @property
    def full_env(self) -> dict[str, str]:
        # Some programs, opencode among them, prefer $PWD to the real directory.
        return {**self.env, "PWD": str(self.cwd)}


@dataclass(frozen=True)
class ProcessResult:
    code: int
    stdout: bytes
    stderr: bytes


def module_command(name: str) -> list[str]:
    """Return the command for a module of cyberine, which no file in the directory can shadow."""
    return [sys.executable, "-X", "utf8", "-P", "-m", name]


async def capture(command: Command, *, timeout: float) -> ProcessResult:
    """Run a well-behaved program, such as git, and keep all that it prints."""
    stdout, stderr = bytearray(), bytearray()
    _, code = await _run(command, stdout.extend, stderr.extend, timeout)
    return ProcessResult(code, bytes(stdout), bytes(stderr))


def capture_blocking(command: Command, *, timeout: float) -> ProcessResult:
    """Run a program that ends at once, for a caller that cannot await."""
    try:
        done = subprocess.run(
            command.argv,
            cwd=command.cwd,
            env=command.full_env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=timeout,
            start_new_session=True,
        )
    except subprocess.TimeoutExpired:
        raise TimeoutError from None
    return ProcessResult(done.returncode, done.stdout, done.stderr)


async def supervise(command: Command, on_stdout: Sink, on_stderr: Sink, *, timeout: float) -> int:
    """Run anyone's program under a reaper, and return once it and all it started have ended.

    A deadline (`TimeoutError`), a cancellation and an exception from a sink each stop it first.
    The reaper keeps the deadline, so it holds even while this process is suspended.
    """
    await package.until_settled()
    psutil_spec = find_spec("psutil")
    assert psutil_spec
    assert psutil_spec.origin
    site_packages = str(Path(psutil_spec.origin).parents[1])
    lifeline, held_end = socket.socketpair()
    marker = secrets.token_hex(8)
    arguments = [site_packages, str(lifeline.fileno()), str(timeout)]
    wrapped = replace(
        command,
        argv=[sys.executable, "-IS", reaper.__file__, *arguments, *command.argv],
        env={**command.env, reaper.MARKER: marker},
        keep_open=[lifeline.fileno(), *command.keep_open],
    )
    timed_out = False
    with lifeline, held_end:
        pid, code = await _run(wrapped, on_stdout, on_stderr, timeout + 4 * reaper.GRACE_SECONDS)
        with suppress(BlockingIOError):
            timed_out = held_end.recv(1, socket.MSG_DONTWAIT) == reaper.TIMED_OUT
    if code < 0:  # the reaper was itself killed
        await in_thread(kill_marked, reaper.MARKER, marker, pid)
    if timed_out:
        raise TimeoutError
    return code


def detach(
    command: Command, output: IO[bytes] | int, stdin: int = subprocess.DEVNULL
) -> "subprocess.Popen[bytes]":
    """Start a process that may outlive this one."""
    return subprocess.Popen(
        command.argv,
        cwd=command.cwd,
        env=command.full_env,
        stdin=stdin,
        stdout=output,
        stderr=output,
        pass_fds=command.keep_open,
        start_new_session=True,
    )


def restart(module: str) -> None:
    """Replace this process with a new start of the module, with the same arguments."""
    Spares.close_all()  # the new start would not wait for their processes
    os.execv(sys.executable, [*module_command(module), *sys.argv[1:]])


def run_interactively(argv: Sequence[str]) -> int:
    """Run the user's editor on the terminal. It is the only program with no timeout."""
    return subprocess.call(argv)


@asynccontextmanager
async def open_process(command: Command) -> AsyncIterator[asyncio.subprocess.Process]:
    """Start a program with pipes to it. It must end when its input does."""
    process = await asyncio.create_subprocess_exec(
        *command.argv,
        cwd=command.cwd,
        env=command.full_env,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        pass_fds=command.keep_open,
    )
    try:
        yield process
    finally:
        assert process.stdin
        process.stdin.close()
        await process.wait()


class _Child(asyncio.SubprocessProtocol):
    """Tells a process's exit apart from the end of its pipes, which a stray child may hold open."""

    def __init__(self, on_stdout: Sink, on_stderr: Sink) -> None:
        self.sinks = {1: on_stdout, 2: on_stderr}
        self.exited, self.drained, self.done = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self.sink_error: Exception | None = None

    def pipe_data_received(self, fd: int, data: bytes | str) -> None:
        assert isinstance(data, bytes)
        if self.sink_error is None:
            try:
                self.sinks[fd](data)
            except Exception as error:  # the event loop would only log it; `_run` raises it
                self.sink_error = error
                self.done.set()

    def process_exited(self) -> None:
        self.exited.set()
        self.done.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.drained.set()


async def _run(
    command: Command, on_stdout: Sink, on_stderr: Sink, timeout: float
) -> tuple[int, int]:
    """Run a program, and return its process id and its exit code."""
    transport, child = await asyncio.get_running_loop().subprocess_exec(
        lambda: _Child(on_stdout, on_stderr),
        *command.argv,
        cwd=command.cwd,
        env=command.full_env,
        pass_fds=command.keep_open,
        # Ctrl-C is for cyberine, which then stops its children in order.
        start_new_session=not command.on_terminal,
    )
    try:
        stdin = transport.get_pipe_transport(0)
        assert isinstance(stdin, asyncio.WriteTransport)
        if isinstance(command.stdin, InputPipe):
            command.stdin.connect(stdin)
        else:
            stdin.write(command.stdin)
            stdin.close()
        async with awake_timeout(timeout):
            await child.done.wait()
    finally:
        for number in (signal.SIGTERM, signal.SIGKILL):
            if not child.exited.is_set():
                # macOS refuses to signal a group in which only zombies are left.
                with suppress(ProcessLookupError, PermissionError):
                    (os.kill if command.on_terminal else os.killpg)(transport.get_pid(), number)
                await _wait(child.exited, 2 * reaper.GRACE_SECONDS)
        await _wait(child.drained, _DRAIN_SECONDS)
        transport.close()
    if child.sink_error:
        raise child.sink_error
    code = transport.get_returncode()
    assert code is not None
    return transport.get_pid(), code


async def _wait(event: asyncio.Event, seconds: float) -> None:
    if event.is_set():
        return
    with suppress(TimeoutError):
        async with awake_timeout(seconds):
            await event.wait()


def listening_ports(variable: str, program: str) -> list[int]:
    """List the machine's ports of the processes whose variable names a program.

    Those that have called the program are left out, as an agent's CLI may be a server itself.
    """
    import psutil  # slow to import

    marked = reaper.marked_processes(variable, program)
    callers, ports = set[psutil.Process](), set[int]()
    for process in marked:
        with suppress(psutil.Error):
            callers.update(process.parents() if program in process.cmdline() else ())
    for process in marked - callers:
        with suppress(psutil.Error):
            sockets = process.net_connections("tcp")
            ports |= {one.laddr.port for one in sockets if one.status == psutil.CONN_LISTEN}
    return sorted(ports)


def kill_marked(variable: str, value: str, *leaders: int) -> None:
    """End the processes that have inherited a mark, for when no reaper is left to do it."""
    import psutil  # slow to import, and a reaper is seldom killed

    killed: set[psutil.Process] = set()
    # One of them may have forked meanwhile.
    while found := reaper.marked_processes(variable, value, *leaders) - killed:
        killed |= found
        for process in found:
            with suppress(psutil.Error):
                process.kill()
