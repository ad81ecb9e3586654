"""Running a job's programs on this machine, supervised, logged and in the sandbox."""

import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from cyberined.engines.base import EngineError, OnLine
from cyberined.model.engine import Usage
from cyberined.system.log import Log, WholeLines
from cyberined.system.process import Command, supervise
from cyberined.text import one_line
from cyberined.workspace.checkout_files import add_secrets_in
from cyberined.workspace.sandbox import Confinement

_OUTPUT_KEPT_BYTES = 16 * 1024
_ACTIVITY_BYTES = 8 * 1024  # far more than is shown, so that no secret is cut in two


@dataclass
class LocalEnvironment:
    worktree: Path
    scratch: Path
    env: Mapping[str, str]
    keys: Mapping[str, str]
    output: Log
    timeout: float
    """The longest that any one program may take."""
    locks: Sequence[int] = ()
    """Held until the last process is gone, even if the driver dies first."""
    sandbox: Confinement | None = None
    checkout: Path | None = None
    exposed: list[Path] = field(default_factory=list)
    on_change: Callable[[], None] | None = None
    activity: str = ""
    usage: Usage = field(default_factory=Usage)

    def __post_init__(self) -> None:
        self._first_byte = self.output.size

    async def execute(
        self,
        argv: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        stdin: str = "",
        on_stdout: OnLine | None = None,
        on_stderr: OnLine | None = None,
        timeout: float | None = None,
    ) -> int:
        full_env = {**self.env, **(env or {})}
        self._require(argv[0], full_env.get("PATH", os.defpath))
        confined: AbstractAsyncContextManager[list[str]] = (
            self.sandbox.around(full_env, self.exposed) if self.sandbox else nullcontext([])
        )
        # Where no engine reads the output, its last line is the best news there is.
        unread = not (on_stdout or on_stderr)
        stdout, stderr = self._stream(on_stdout, echo=unread), self._stream(on_stderr, echo=unread)
        try:
            async with confined as prefix:
                data = stdin.encode(errors="replace")
                command = Command([*prefix, *argv], self.worktree, full_env, data, self.locks)
                return await supervise(
                    command, stdout.feed, stderr.feed, timeout=timeout or self.timeout
                )
        finally:
            stdout.flush()
            stderr.flush()

    @property
    def cwd(self) -> Path:
        return self.sandbox.cwd if self.sandbox else self.worktree

    def expose(self, *credentials: Path) -> None:
        self.exposed += credentials
        add_secrets_in(
            self.output.secrets,
            (one for one in credentials if one.is_dir() or not os.access(one, os.X_OK)),
        )

    @property
    def sandboxed(self) -> bool:
        return bool(self.sandbox)

    def last_output(self) -> str:
        return self.output.tail(_OUTPUT_KEPT_BYTES, since=self._first_byte)

    def log(self, line: str) -> None:
        self.output.say(line)

    def report_activity(self, activity: str) -> None:
        self.activity = one_line(self.redact(activity))
        self._changed()

    def report_usage(self, total: Usage) -> None:
        self.usage = total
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

    def _stream(self, on_line: OnLine | None, *, echo: bool) -> WholeLines:
        def deliver(piece: bytes) -> None:
            self.output.write(piece)
            if on_line:
                for line in piece.decode(errors="replace").removesuffix("\n").split("\n"):
                    on_line(line)
            elif echo and (last := piece.rstrip().rpartition(b"\n")[2]):
                self.report_activity(last[:_ACTIVITY_BYTES].decode(errors="replace"))

        return WholeLines(deliver)
