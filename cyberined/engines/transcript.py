"""Following a CLI's turn: its conversation, answer, usage, session and errors."""

import re
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import NamedTuple

from cyberined.engines.base import EngineError, Environment, SessionFiles
from cyberined.engines.failures import ReportedError, reset_time
from cyberined.model.engine import MAX_ANSWER_BYTES, TEMPORARY, FailureKind, Session, Usage
from cyberined.redaction import Secrets
from cyberined.text import one_line

_SUBJECT_KEYS = (
    "command",
    "file_path",
    "filePath",
    "path",
    "pattern",
    "url",
    "query",
    "description",
    "agent_name",
)
_SESSION_ID = re.compile(r"[0-9A-Za-z][\w-]{7,63}", re.ASCII)
_STDERR_LINES = 3
_MAX_ERROR_CHARACTERS = 4000
_MAX_RETRIES = 10
_HINTS = {
    "credit": "add credit to the account, or use another engine",
    "limit": "wait for the limit to reset, or use another engine",
    "overload": "wait, or use another engine",
}


class Turn(NamedTuple):
    """One run of an agent's CLI."""

    program: str
    login_hint: str
    environment: Environment
    earlier: Session | None = None
    """The session that the turn continues."""
    session_files: Callable[[str], SessionFiles] | None = None
    """Returns the files of the session with a given id, if the CLI writes a session."""


class Transcript(ABC):
    """Turns a CLI's events into reports to the job's environment. Each CLI has a subclass."""

    def __init__(self, turn: Turn) -> None:
        self._program, self._login_hint = turn.program, turn.login_hint
        self._environment = turn.environment
        self._earlier, self._session_files = turn.earlier, turn.session_files
        self._session_id = ""
        self._has_replied = False
        self._earlier_totals = turn.earlier.totals if turn.earlier else Usage()
        self._usage = Usage()
        self._login_failures = self._retries = 0
        self._last_stderr: deque[str] = deque(maxlen=_STDERR_LINES)
        self._first_stderr: list[str] = []
        self.answer = ""
        self.finished = False
        """Whether the CLI reported success, which its exit code alone does not show."""
        self.error: ReportedError | None = None
        """The error with which the CLI ended its turn."""
        self.resets_at: datetime | None = None

    @abstractmethod
    def on_stdout(self, line: str) -> None: ...

    def on_stderr(self, line: str) -> None:
        if line.strip() and not line.startswith((" ", "\t")):  # indented lines are stack frames
            self._last_stderr.append(line[:_MAX_ERROR_CHARACTERS])
            if len(self._first_stderr) < _STDERR_LINES:
                self._first_stderr.append(self._last_stderr[-1])

    def poll(self) -> None:  # noqa: B027 - most CLIs print all that there is to know
        """Read what the CLI writes only to its files. Called while it runs, and after its end."""

    def finish(self, exit_code: int) -> str:
        """Return the answer once the CLI has exited, or raise `EngineError`."""
        if self.error:
            raise self.failure(str(self.error), self.error.kind)
        if exit_code:
            # A complaint about a flag comes first, and is followed by a page of help.
            for line in (line for line in self._first_stderr if line not in self._last_stderr):
                self.on_error(line)
            raise self.failure(" ".join([f"exit code {exit_code}.", *self._last_stderr]))
        if not self.finished:
            raise self.failure("it ended in the middle of its turn")
        self._check_size()
        return self.answer.encode(errors="replace").decode().strip()

    def extend_answer(self, text: str) -> None:
        self.answer += text
        self._check_size()

    def on_message(self, text: str) -> None:
        """Log one whole message of the agent's."""
        self._environment.report_message(text)

    def on_tool_call(self, name: str, arguments: Mapping[str, object]) -> None:
        self._environment.report_tool_call(self._describe(name, arguments))
        self._login_failures = self._retries = 0

    def on_denial(self, name: str, arguments: Mapping[str, object]) -> None:
        """Note a tool call that a permission rule or a sandbox refused."""
        self._environment.report_denial(self._describe(name, arguments))

    def on_error(self, text: str) -> None:
        """Log an error that the turn survives, such as a failed tool call."""
        self._environment.report_error(text[:_MAX_ERROR_CHARACTERS])

    def add_usage(self, step: Usage) -> None:
        self.set_usage(self._usage + step)

    def set_usage(self, total: Usage) -> None:
        if total != Usage():
            self._usage = total
            self._environment.report_usage(total)

    def on_session(self, session_id: str) -> None:
        """Note the session's id. Only the first counts: the agent's commands can print too."""
        if self._session_files and not self._session_id and _SESSION_ID.fullmatch(session_id):
            self._session_id = session_id
            self._environment.report_session_files(self._session_files(session_id))

    def on_reply(self) -> None:
        """Note that the model has begun to answer."""
        if self._session_id and not self._has_replied:
            self._has_replied = True
            self._environment.report_session(self._session_id, self._earlier_totals)

    def share_of(self, totals: Usage) -> Usage:
        """Return this job's share of figures that the CLI counts over the whole session."""
        if self._earlier and not self._has_replied:
            return Usage()  # the next job starts from the same session, and would count it again
        if self._has_replied and totals != Usage():
            self._environment.report_session(self._session_id, totals)
        return totals.since(self._earlier_totals)

    def on_retry(self, error: ReportedError) -> None:
        """Let the CLI retry through a short outage or rate limit, and otherwise stop it."""
        error = error._replace(message=error.message[:_MAX_ERROR_CHARACTERS])
        self._login_failures = self._login_failures + 1 if error.kind == "login" else 0
        self._retries += error.kind in TEMPORARY
        # One refusal may only mean that a token has expired, which the CLI then renews.
        is_futile = self._login_failures > 1 or error.kind == "credit" or error.is_usage_limit
        # Some CLIs would retry until the job's timeout, which would use up its turn.
        if is_futile or self._retries > _MAX_RETRIES:
            raise self.failure(str(error), error.kind)
        self.on_error(f"{error}; retrying")

    def failure(self, message: str, kind: FailureKind = "other") -> EngineError:
        """Return the error that ends the job, with a hint at the remedy."""
        # A provider may quote the key that it refuses.
        message = Secrets(self._environment.keys.values()).redact_text(message)
        message = message[:_MAX_ERROR_CHARACTERS]
        hint = self._login_hint if kind == "login" else _HINTS.get(kind, "see the job's log")
        resets_at = self.resets_at or reset_time(message, datetime.now())
        detail = f"{self._program}: {one_line(message).rstrip('.')}; {hint}"
        return EngineError(kind, detail, resets_at if kind in TEMPORARY else None)

    def _describe(self, name: str, arguments: Mapping[str, object]) -> str:
        subject = next((str(arguments[key]) for key in _SUBJECT_KEYS if arguments.get(key)), "")
        return f"{name.lower()} {subject.removeprefix(f'{self._environment.cwd}/')}"

    def _check_size(self) -> None:
        if len(self.answer) > MAX_ANSWER_BYTES:
            raise self.failure(f"its answer is longer than {MAX_ANSWER_BYTES // 2**20} MiB")
