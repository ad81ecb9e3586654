"""Running the programs of a job on this machine, and taking their reports."""

import os
import shlex
import shutil
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from cyberined.engines.base import CANCEL_SECONDS, EngineError, OnLine, SessionFiles
from cyberined.model.engine import Session, Usage
from cyberined.sandbox.base import View
from cyberined.sandbox.space import Space, SpaceError
from cyberined.system.log import LineBuffer, Log
from cyberined.system.process import Command, InputPipe, supervise
from cyberined.text import one_line, utf8_safe
from cyberined.workspace.checkout_files import add_secrets_in

_OUTPUT_KEPT_BYTES = 16 * 1024
_ERROR_WIDTH = 400
_MAX_DENIALS = 20
_ACTIVITY_BYTES = 8 * 1024  # far more than is shown, so that no secret is cut in two


@dataclass
class LocalEnvironment:
    """Runs a job's programs on this machine: supervised, logged and in the sandbox."""

    worktree: Path
    scratch: Path
    env: Mapping[str, str]
    keys: Mapping[str, str]
    output: Log
    timeout: float
    """The longest that any one program may take."""
    locks: Sequence[int] = ()
    """Locks that stay held until the last process is gone, even if the driver dies first."""
    view: View | None = None
    space: Space | None = None
    """The bound on the job's writes, if its programs are to be stopped at the bound."""
    is_agents: bool = False
    """Whether it runs an agent, for which too many writes are an error and not an exit code."""
    declared: Mapping[str, str | None] = field(default_factory=dict)
    """The names that `[env]` has set, each with the value that it has outside the job."""
    checkout: Path | None = None
    exposed: list[Path] = field(default_factory=list)
    on_change: Callable[[], None] | None = None
    on_output: Callable[[bytes], None] | None = None
    """A callback for whole lines of the standard output that no engine reads."""
    activity: str = ""
    denied: tuple[str, ...] = ()
    usage: Usage = field(default_factory=Usage)
    session: Session | None = None
    session_files: SessionFiles | None = None

    def __post_init__(self) -> None:
        self.sandbox = self.view or View(self.worktree)
        self._first_byte = self.output.size
        self._stdout_tail = b""

    async def execute(
        self,
        argv: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        stdin: str | InputPipe = "",
        on_stdout: OnLine | None = None,
        on_stderr: OnLine | None = None,
        timeout: float | None = None,
    ) -> int:
        full_env = {**self.env, **(env or {})}
        self._require(argv[0], full_env.get("PATH", os.defpath))
        # Where no engine reads the output, its last line is the best sign of progress.
        unread = not (on_stdout or on_stderr)
        stdout = self._stream(on_stdout, echo=unread, keeps_tail=on_stdout is None)
        stderr = self._stream(on_stderr, echo=unread)
        data = stdin.encode(errors="replace") if isinstance(stdin, str) else stdin
        timeout = timeout or self.timeout + (0 if isinstance(stdin, str) else CANCEL_SECONDS)
        try:
            async with self.wrapped(argv, full_env) as (prefix, command):
                argv = [*prefix, *command.argv]
                command = replace(command, argv=argv, stdin=data, keep_open=self.locks)
                running = supervise(command, stdout.feed, stderr.feed, timeout=timeout)
                return await (self.space.bounding(running) if self.space else running)
        except SpaceError as error:
            if self.is_agents:
                raise
            self.log(str(error))
            return 1
        finally:
            stdout.flush()
            stderr.flush()

    @asynccontextmanager
    async def wrapped(
        self, argv: Sequence[str], env: Mapping[str, str]
    ) -> AsyncIterator[tuple[list[str], Command]]:
        """Yield the sandbox's arguments, and the command that is to follow them.

        The variables of `[env]` are set only inside, as LD_PRELOAD would reach the sandbox itself.
        """
        if self.declared:
            exports = (f"export {name}={shlex.quote(env[name])}" for name in self.declared)
            outside = {**env, **self.declared, "CYBERINE_ENV": "\n".join(exports)}
            env = {name: value for name, value in outside.items() if value is not None}
            argv = ["sh", "-c", 'eval "$CYBERINE_ENV"; unset CYBERINE_ENV; exec "$@"', "sh", *argv]
        async with self.sandbox.wrapping(env, self.exposed) as prefix:
            yield prefix, Command(argv, self.worktree, env)

    @property
    def cwd(self) -> Path:
        return self.sandbox.cwd

    def expose(self, *credentials: Path) -> None:
        self.exposed += credentials
        add_secrets_in(
            self.output.secrets,
            (one for one in credentials if one.is_dir() or not os.access(one, os.X_OK)),
        )

    def mount(self, directory: Path, place: Path) -> Path:
        return self.sandbox.mount(directory, place)

    def keep_home_writes(self) -> None:
        self.sandbox.keep_home_writes()

    def home_writes(self) -> Mapping[Path, Path]:
        return self.sandbox.home_writes()

    @property
    def synced_logins(self) -> Sequence[Path]:
        return self.sandbox.synced_logins

    @property
    def sandboxed(self) -> bool:
        return self.sandbox.confines

    def last_output(self) -> str:
        return self.output.tail(_OUTPUT_KEPT_BYTES, since=self._first_byte)

    def last_stdout(self) -> str:
        # Once more, as a secret of several lines may have come in several pieces.
        return self.output.secrets.redact(self._stdout_tail).decode(errors="replace")

    def log(self, line: str, *, raw_only: bool = False) -> None:
        self.output.write(f"{line}\n".encode(errors="replace"), raw_only=raw_only)

    def report_activity(self, activity: str) -> None:
        self.activity = one_line(self.redact(activity))
        self._changed()

    def report_message(self, text: str) -> None:
        if self.output.readable and text.strip():
            self.output.readable.write_line(text.strip("\n").rstrip())

    def report_tool_call(self, call: str) -> None:
        self.report_activity(call)
        self.report_message(f"> {self.activity}")

    def report_error(self, text: str) -> None:
        self.report_message(f"error: {one_line(self.redact(text), _ERROR_WIDTH)}")

    def report_denial(self, call: str) -> None:
        call = one_line(self.redact(call))
        if call not in self.denied:
            self.report_message(f"denied: {call}")
            self.denied = (*self.denied, call)[:_MAX_DENIALS]
            self._changed()

    def report_usage(self, total: Usage) -> None:
        self.usage = total
        self._changed()

    def report_session_files(self, files: SessionFiles) -> None:
        self.session_files = files
        self._changed()

    def report_session(self, session_id: str, totals: Usage) -> None:
        self.session = Session(id=session_id, cwd=utf8_safe(str(self.cwd)), totals=totals)
        self._changed()

    def redact(self, text: str) -> str:
        return self.output.secrets.redact(text.encode(errors="replace")).decode()

    def _changed(self) -> None:
        if self.on_change:
            self.on_change()

    def _require(self, program: str, path: str) -> None:
        if "/" in program and not shutil.which(self.worktree / program):
            raise EngineError("missing", f"{program} is not an executable file where the job runs")
        if "/" not in program and not shutil.which(program, path=path):
            raise EngineError("missing", f"{program} is not installed: it is not on PATH ({path})")

    def _stream(
        self, on_line: OnLine | None, *, echo: bool, keeps_tail: bool = False
    ) -> LineBuffer:
        def deliver(piece: bytes) -> None:
            redacted = self.output.write(piece, raw_only=on_line is not None)
            if keeps_tail and self.on_output:
                self.on_output(piece)
            if keeps_tail:
                # Redacted before it is cut, so that no secret is cut in two.
                tail = self._stdout_tail + redacted[-_OUTPUT_KEPT_BYTES:]
                self._stdout_tail = tail[-_OUTPUT_KEPT_BYTES:]
            if on_line:
                for line in piece.decode(errors="replace").removesuffix("\n").split("\n"):
                    on_line(line)
            elif echo and (text := piece.rstrip()):
                start = text.rfind(b"\n") + 1
                self.report_activity(text[start : start + _ACTIVITY_BYTES].decode(errors="replace"))

        return LineBuffer(deliver)


class SetupError(Exception):
    def __init__(self, message: str, exit_code: int | None = None) -> None:
        super().__init__(message)
        self.exit_code = exit_code
