"""The interface between cyberine and an agent, and the classification of an agent's errors."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, ClassVar, Protocol

from cyberined.model.base import FrozenModel
from cyberined.model.engine import Failure, FailureKind, Session, Usage

OnLine = Callable[[str], None]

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


@dataclass(frozen=True)
class EngineRequest:
    prompt: str
    prompt_file: Path
    read_only: bool = False
    schema: Mapping[str, Any] | None = None
    """The answer's strict JSON Schema. The prompt states it too, and the caller validates."""
    session_directory: Path | None = None
    """A private directory for the conversation's files, if the job is to keep a session."""
    session: Session | None = None
    """The session to continue, whose files are in that directory.

    If the engine fails with `other` before the model has replied, the caller starts afresh.
    """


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

    def expose(self, *credentials: Path) -> None:
        """Give later programs a throwaway copy of files that the sandbox hides, such as ~/.aws."""

    def mount(self, directory: Path, place: Path) -> Path:
        """In the sandbox, show later programs a directory at `place`, writable.

        Return where cyberine's process finds what they write there.
        """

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
        """Return the tail of what the job's programs have printed."""

    def last_stdout(self) -> str:
        """Return the tail of the standard output that no `on_stdout` has taken."""

    def log(self, line: str) -> None: ...

    def report_activity(self, activity: str) -> None:
        """Report what the agent is doing, such as `edit src/app.py`."""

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


_STATUS = r"\b(?:status|HTTP|code|error)\W{0,3}"
# In this order, because an empty account is often reported with the status of a rate limit.
_ERROR_PATTERNS: dict[FailureKind, str] = {
    "credit": (
        rf"{_STATUS}402\b|payment required|billing_error|insufficient[ _](?:quota|balance|credit)"
        r"|credit balance|credits are depleted|out of credits|quota exceeded\. check your plan"
        # Google phrases its rate limit the same way, and only the link differs.
        r"|exceeded your current quota.*platform\.openai\.com"
    ),
    "login": (
        rf"{_STATUS}401\b|unauthori[sz]ed|authentication|not logged in|(?:log|sign) in again"
        r"|(?:invalid|incorrect|missing)[ _](?:x-)?(?:api[ _-]?key|credential)"
        r"|api key (?:not valid|is missing|expired)|ProviderAuthError"
    ),
    "limit": (
        rf"{_STATUS}429\b|rate[ _-]?limit|too many requests|usage[ _]limit|hit your .{{0,30}}limit"
        r"|quota|resource[ _]exhausted|exhausted your capacity|请求较多|请求过于频繁"
    ),
}
_USAGE_LIMIT = re.compile(r"usage[ _]limit|daily|per day|weekly|monthly", re.IGNORECASE)

_SECONDS_IN = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_SPAN = r"(\d{1,7}(?:\.\d+)?) ?(ms|[smhd])[a-z]*[ ,]*"
_WAIT = re.compile(rf"(?:try again|retry|resets?) (?:in|after) ((?:{_SPAN}){{1,4}})", re.IGNORECASE)
_TIMESTAMP = re.compile(
    r"(?:\||(?:resets?|again|until)\W*(?:at\W*)?)"
    r"(?:(?P<epoch>\d{10})\b|(?P<iso>\d{4}-\d\d-\d\d[T ][\d:]{5,8}(?:Z|[+-]\d\d:?\d\d)?))",
    re.IGNORECASE,
)
_CLOCK = re.compile(r"[Tt]ry again at (?:(\w{3} \d+)\w\w, (\d{4}) )?(\d+):(\d\d) ([AP])M")


def classify_error(message: str) -> FailureKind:
    """Return the kind of failure that a provider's error message describes."""
    matching = (
        kind
        for kind, pattern in _ERROR_PATTERNS.items()
        if re.search(pattern, message, re.IGNORECASE)
    )
    return next(matching, "other")


def is_usage_limit(message: str) -> bool:
    """Return whether the error is a plan's usage limit, which lasts hours, not a rate limit."""
    return bool(_USAGE_LIMIT.search(message))


def reset_time(message: str, now: datetime) -> datetime | None:
    """Parse `retry in 1h5m`, a timestamp, or `Try again at 3:05 PM` in the time zone of `now`."""
    if wait := _WAIT.search(message):
        spans = re.findall(_SPAN, wait[1].lower())
        with suppress(OverflowError):
            seconds = sum(float(amount) * _SECONDS_IN[unit] for amount, unit in spans)
            return (now + timedelta(seconds=seconds)).astimezone(UTC)
    if timestamp := _TIMESTAMP.search(message):
        with suppress(ValueError):
            if timestamp["epoch"]:
                return datetime.fromtimestamp(int(timestamp["epoch"]), UTC)
            return datetime.fromisoformat(timestamp["iso"]).astimezone(UTC)
    if clock := _CLOCK.search(message):
        date, year, hour, minute, half = clock.groups()
        with suppress(ValueError):
            day = datetime.strptime(f"{date} {year}", "%b %d %Y") if date else now
            hours = int(hour) % 12 + 12 * (half == "P")
            moment = datetime(day.year, day.month, day.day, hours, int(minute), tzinfo=now.tzinfo)
            return moment.astimezone(UTC)
    return None
