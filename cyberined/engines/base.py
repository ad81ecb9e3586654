"""The interface between cyberine and an agent."""

import base64
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar, Protocol

from cyberined.model.base import FrozenModel
from cyberined.model.engine import (
    MAX_ANSWER_BYTES,
    OVER_BUDGET,
    Failure,
    FailureKind,
    Session,
    Usage,
)
from cyberined.system.process import InputPipe

OnLine = Callable[[str], None]

CANCEL_SECONDS = 3.0
"""How long a program that reads an `InputPipe` gets to end its turn when it is asked to."""

_IMAGE_TYPES = {
    "image/png": rb"\x89PNG",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF....WEBP",
}
NAMESPACE_HINT = (
    "Allow bubblewrap to create user namespaces. On Ubuntu 24.04, install apparmor-profiles, copy "
    "/usr/share/apparmor/extra-profiles/bwrap-userns-restrict to /etc/apparmor.d/, and run "
    "`sudo apparmor_parser -r /etc/apparmor.d/bwrap-userns-restrict`."
)
"""What to do where bubblewrap is installed but cannot start a sandbox."""


class EngineError(Exception):
    """A failure of the engine. Raised from an `OnLine` callback, it also stops the program."""

    def __init__(self, kind: FailureKind, detail: str, resets_at: datetime | None = None) -> None:
        super().__init__(detail)
        self.failure = Failure(kind=kind, detail=detail, resets_at=resets_at)


class BudgetError(EngineError):
    """The CLI stopped at its cap. Like any interrupted job, it goes on if the run is resumed."""

    def __init__(self) -> None:
        super().__init__(OVER_BUDGET.kind, OVER_BUDGET.detail)


class AnswerTooLongError(EngineError):
    def __init__(self) -> None:
        super().__init__("other", f"its answer is over the limit of {MAX_ANSWER_BYTES >> 20} MiB")


@dataclass(frozen=True)
class EngineRequest:
    prompt: str
    prompt_file: Path
    read_only: bool = False
    """Whether only the answer counts. Such a job gets none of the project's hooks or servers."""
    tries_code: bool = False
    """Whether a read-only job may run commands, as it is in the sandbox and no file is kept."""
    schema: Mapping[str, Any] | None = None
    """The answer's strict JSON Schema. Some engines ignore it, so the caller validates."""
    session_directory: Path | None = None
    """A private directory for the conversation's files, if the job is to keep a session."""
    session: Session | None = None
    """The session to continue, whose files are in that directory.

    If the engine fails with `other` before the model has replied, the caller starts afresh.
    """
    images: Sequence[Path] = ()
    """Attached images, for the model to be shown. The prompt gives their paths too."""
    max_cost_usd: float | None = None
    """What is left of the run's budget, for a CLI that has a cap. Raise `BudgetError` at it."""
    accepts_text: bool = False
    """Whether the prompt asks for text, which the caller reads as well as an answer in the schema.

    The schema is then only offered: it must not cost the model its tools, or a further call.
    """

    @property
    def runs_commands(self) -> bool:
        return self.tries_code or not self.read_only


class SessionFiles(FrozenModel):
    """Where an engine writes a conversation. The files are taken from there after the job."""

    directory: Path
    """As cyberine's own process sees it, with no link in its path."""
    needed: tuple[str, ...]
    """Globs of the files that a later job needs. It gets them side by side."""
    others: tuple[str, ...] = ()
    """Globs of what else belongs to this session alone, and is only removed."""


@dataclass(frozen=True)
class EngineState:
    """The paths of a CLI's settings and login. A sandboxed job gets a throwaway copy."""

    paths: Sequence[Path] = ()
    logins: Sequence[Path] = ()
    """The files whose refresh must reach the user's own copy."""
    history: Sequence[Path] = ()
    """Sessions, logs and temporary files, which start empty."""
    endpoints: Sequence[str] = ()
    """The URLs of the model servers and gateways that it may call.

    A job with a network of its own still reaches those that are on this machine.
    """


class Environment(Protocol):
    """The files and programs that an engine uses. The caller cancels it at the job's timeout."""

    @property
    def worktree(self) -> Path:
        """The job's files, as cyberine's own process sees them."""

    @property
    def cwd(self) -> Path:
        """The job's files, as its programs see them: in the sandbox, at the checkout's path."""

    @property
    def checkout(self) -> Path | None:
        """The user's checkout, from which cyberine's process reads the project's settings."""

    @property
    def scratch(self) -> Path:
        """A private directory outside the worktree, for files that the prompt refers to."""

    @property
    def env(self) -> Mapping[str, str]:
        """The variables that every program gets. No credentials, except those in `pass_env`."""

    @property
    def keys(self) -> Mapping[str, str]:
        """The variables that hold credentials. An engine passes on only those that it needs."""

    @property
    def sandboxed(self) -> bool:
        """Whether every program runs in cyberine's own sandbox."""

    @property
    def synced_logins(self) -> Sequence[Path]:
        """The files in the throwaway home whose changes reach the user's own."""

    def expose(self, *credentials: Path) -> None:
        """Give later programs a throwaway copy of files that the sandbox hides, such as ~/.aws."""

    def mount(self, directory: Path, place: Path) -> Path:
        """In the sandbox, show later programs a directory at `place`, writable.

        Return where cyberine's process finds what they write there.
        """

    def keep_home_writes(self) -> None:
        """In the sandbox, keep what later programs write to their home until the job ends."""

    def home_writes(self) -> Mapping[Path, Path]:
        """Return the directories that hold those writes, by the paths that programs saw."""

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
        """Run a program in the worktree, with `env` added, and return its exit code.

        Its output is logged, and given to the callbacks line by line, without the line feed.
        Raises `TimeoutError` past `timeout`, and `EngineError` if there is no such program.
        """

    def last_output(self) -> str:
        """Return the tail of what the job's programs have printed."""

    def last_stdout(self) -> str:
        """Return the tail of the standard output that no `on_stdout` has taken."""

    def log(self, line: str, *, raw_only: bool = False) -> None:
        """Write to the job's raw log, and unless `raw_only`, to its conversation too."""

    def report_activity(self, activity: str) -> None:
        """Report what the agent is doing, such as `edit src/app.py`."""

    def report_message(self, text: str) -> None:
        """Add one whole message of the agent's to the conversation that `logs` shows."""

    def report_tool_call(self, call: str) -> None:
        """Add a tool call to the conversation, and report it as the agent's activity."""

    def report_error(self, text: str) -> None:
        """Add an error to the conversation."""

    def report_denial(self, call: str) -> None:
        """Report a tool call that was not permitted. The user and the reviewer are told."""

    def report_usage(self, total: Usage) -> None:
        """Report the job's whole usage so far, so that it is known even if the job is stopped."""

    def report_session_files(self, files: SessionFiles) -> None:
        """Report where the conversation is written, as soon as that is known."""

    def report_session(self, session_id: str, totals: Usage) -> None:
        """Report that the model has replied, so that the session is known to hold the prompt."""


class Engine(Protocol):
    keeps_sessions: ClassVar[bool]
    """Whether it can go on in an earlier job's conversation."""

    async def probe(self, environment: Environment) -> None:
        """Raise `EngineError` unless installed and logged in. Calls no model."""

    async def why_unpriced(self, environment: Environment) -> str | None:
        """Say why a job's cost will be unknown, so that no budget binds it. Calls no model."""

    async def work(self, request: EngineRequest, environment: Environment) -> str:
        """Do the job and return the agent's answer, or raise `EngineError`."""


def home_path(environment: Environment, below_home: str = "", *, moved_by: str = "") -> Path:
    """Return a path below the job's HOME, or the value of the variable `moved_by` if it is set."""
    return Path(
        environment.env.get(moved_by)
        or Path(environment.env.get("HOME") or Path.home(), below_home)
    )


def user_path(environment: Environment, name: str) -> Path:
    """Resolve a path from the user's settings as a program started in the checkout would."""
    if name.startswith("~/"):
        return home_path(environment, name.removeprefix("~/"))
    return (environment.checkout or environment.cwd) / name


def encoded_image(path: Path) -> tuple[str, str]:
    """Return an image's media type, and its content in base64."""
    content = path.read_bytes()
    if (media_type := image_type(content)) is None:
        raise EngineError(
            "other", f"{path.name} is no PNG, JPEG, GIF or WebP image; convert it, or rename it"
        )
    return media_type, base64.b64encode(content).decode()


def image_type(content: bytes) -> str | None:
    return next((name for name, start in _IMAGE_TYPES.items() if re.match(start, content)), None)
