"""The seam between cyberine and an agent."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Protocol

from cyberined.model.engine import Failure, FailureKind, Usage

OnLine = Callable[[str], None]

NAMESPACE_REMEDY = (
    "Allow bubblewrap to create user namespaces. On Ubuntu 24.04, install apparmor-profiles, copy "
    "/usr/share/apparmor/extra-profiles/bwrap-userns-restrict to /etc/apparmor.d/, and run "
    "`sudo apparmor_parser -r /etc/apparmor.d/bwrap-userns-restrict`."
)
"""What to do where bubblewrap is installed but cannot start a sandbox."""


class EngineError(Exception):
    """The engine did not do its job. Raised from an `OnLine`, it also stops the program."""

    def __init__(self, kind: FailureKind, detail: str, resets_at: datetime | None = None) -> None:
        super().__init__(detail)
        self.failure = Failure(kind=kind, detail=detail, resets_at=resets_at)


@dataclass(frozen=True)
class EngineRequest:
    prompt: str
    prompt_file: Path
    read_only: bool = False
    schema: Mapping[str, Any] | None = None
    """Of the answer, in the strict dialect. The prompt states it too, and the caller validates."""


@dataclass(frozen=True)
class EngineState:
    """Where a CLI keeps its settings and its login. A sandboxed job gets a throwaway copy."""

    paths: Sequence[Path] = ()
    logins: Sequence[Path] = ()
    """The files whose refresh must reach the user's own copy."""
    history: Sequence[Path] = ()
    """Sessions, logs and temporary files, which start empty."""


class Environment(Protocol):
    """What an engine works with. The caller keeps the job's deadline, by cancelling."""

    @property
    def worktree(self) -> Path:
        """Where cyberine's own process finds the job's files."""

    @property
    def cwd(self) -> Path:
        """Where the job's programs find them: in the sandbox, at the path of the checkout."""

    @property
    def checkout(self) -> Path | None:
        """The user's own checkout, for cyberine's process to read their settings from."""

    @property
    def scratch(self) -> Path:
        """A private directory outside the worktree. Files that the prompt refers to lie here."""

    @property
    def env(self) -> Mapping[str, str]:
        """What every program gets: no credential is in it unless `pass_env` names it."""

    @property
    def keys(self) -> Mapping[str, str]:
        """The variables that hold credentials. An engine hands on only those that it needs."""

    @property
    def sandboxed(self) -> bool:
        """Whether every program runs in cyberine's own sandbox."""

    def expose(self, *credentials: Path) -> None:
        """Give later programs a throwaway copy of files that the sandbox hides, such as ~/.aws."""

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
        """Run a program in the worktree, with `env` added, and return its exit code.

        Its output is logged, and given to the callbacks line by line, without the line feed.
        Raises `TimeoutError` past `timeout`, and `EngineError` if there is no such program.
        """

    def last_output(self) -> str:
        """The end of what the job's programs have printed."""

    def log(self, line: str) -> None: ...

    def report_activity(self, activity: str) -> None:
        """Tell whoever watches what the agent is at, such as `edit src/app.py`."""

    def report_usage(self, total: Usage) -> None:
        """Report the job's whole usage so far, so that it is known even if the job is stopped."""


class Engine(Protocol):
    async def probe(self, environment: Environment) -> None:
        """Raise `EngineError` unless installed and logged in. Calls no model."""

    async def work(self, job_request: EngineRequest, environment: Environment) -> str:
        """Do the job and return the agent's answer, or raise `EngineError`."""
