"""Following an agent CLI's output, line by line, to its answer or its failure."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Mapping
from datetime import datetime

from cyberined.engines.base import Bench, EngineError
from cyberined.engines.diagnosis import is_lasting, kind_of, reset_time
from cyberined.model.engine import MAX_ANSWER_BYTES, FailureKind, Usage
from cyberined.text import one_line

_SUBJECTS = ("command", "file_path", "filePath", "path", "pattern", "url", "query", "description")
_STDERR_LINES = 3
_LONGEST_COMPLAINT = 4000


def known_usage(input_tokens: int, output_tokens: int, cost_usd: float = 0) -> Usage:
    """The CLIs print 0 for a figure that they do not know, such as an unlisted model's cost."""
    return Usage(
        input_tokens=input_tokens or None,
        output_tokens=output_tokens or None,
        cost_usd=cost_usd or None,
    )


class Transcript(ABC):
    """A subclass reads one CLI's format, and says here what it finds."""

    def __init__(self, program: str, login_remedy: str, bench: Bench) -> None:
        self._program, self._login_remedy, self._bench = program, login_remedy, bench
        self._usage = Usage()
        self._refused_logins = 0
        self._last_stderr: deque[str] = deque(maxlen=_STDERR_LINES)
        self.answer = ""
        self.finished = False
        """The CLI has said that its turn ended well. Its exit code alone does not say so."""
        self.complaint = ""
        """The CLI's own account of why it failed."""
        self.resets_at: datetime | None = None

    @abstractmethod
    def on_stdout(self, line: str) -> None: ...

    def on_stderr(self, line: str) -> None:
        if line.strip() and not line.startswith((" ", "\t")):  # as a stack trace's frames are
            self._last_stderr.append(line[:_LONGEST_COMPLAINT])

    def conclude(self, exit_code: int) -> str:
        if self.complaint:
            raise self.failure(self.complaint)
        if exit_code:
            raise self.failure(" ".join([f"exit code {exit_code}.", *self._last_stderr]))
        if not self.finished:
            raise self.failure("it ended in the middle of its turn")
        self._check_size()
        return self.answer.encode(errors="replace").decode().strip()

    def extend_answer(self, text: str) -> None:
        self.answer += text
        self._check_size()

    def used_tool(self, name: str, arguments: Mapping[str, object]) -> None:
        subject = next((str(arguments[key]) for key in _SUBJECTS if arguments.get(key)), "")
        self._bench.doing(f"{name.lower()} {subject.removeprefix(f'{self._bench.cwd}/')}")
        self._refused_logins = 0

    def add_usage(self, step: Usage) -> None:
        self.set_usage(self._usage + step)

    def set_usage(self, total: Usage) -> None:
        if total != Usage():
            self._usage = total
            self._bench.spent(total)

    def retrying(self, complaint: str) -> None:
        """Stop the CLI if its retries are in vain. It may sit out an outage or a burst."""
        kind = kind_of(complaint[:_LONGEST_COMPLAINT])
        self._refused_logins = self._refused_logins + 1 if kind == "login" else 0
        # One refusal may only mean that a token has expired, which the CLI then renews.
        dead_login = self._refused_logins > 1
        if dead_login or kind == "credit" or (kind == "limit" and is_lasting(complaint)):
            raise self.failure(complaint)

    def failure(self, complaint: str, kind: FailureKind | None = None) -> EngineError:
        for key in self._bench.keys.values():  # a provider may quote the key that it refuses
            complaint = complaint.replace(key, "[redacted]")
        complaint = complaint[:_LONGEST_COMPLAINT]
        kind = kind or kind_of(complaint)
        remedy = {
            "login": self._login_remedy,
            "credit": "add credit to the account, or use another engine",
            "limit": "wait for the limit to reset, or use another engine",
        }.get(kind, "see the job's log")
        resets_at = self.resets_at or reset_time(complaint, datetime.now())
        detail = f"{self._program}: {one_line(complaint).rstrip('.')}; {remedy}"
        return EngineError(kind, detail, resets_at if kind == "limit" else None)

    def _check_size(self) -> None:
        if len(self.answer) > MAX_ANSWER_BYTES:
            raise self.failure(f"its answer is longer than {MAX_ANSWER_BYTES // 2**20} MiB")
