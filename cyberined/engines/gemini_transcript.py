"""Following gemini's turn, in what it prints and in the sessions that it writes."""

import math
import re
from collections import defaultdict, deque
from datetime import UTC, datetime
from http import HTTPStatus
from pathlib import Path
from typing import Any

from pydantic import AwareDatetime, Field

from cyberined.engines.base import SessionFiles
from cyberined.engines.failures import ReportedError
from cyberined.engines.prices import Tokens, usage_of
from cyberined.engines.settings_files import LenientModel, nested
from cyberined.engines.transcript import Transcript, Turn
from cyberined.model.engine import Usage
from cyberined.system.files import GrowingFile

_RETRY = re.compile(
    r"Attempt \d+ failed(?: with status (\d+))?.*\. Retrying (?:with backoff|after)"
)
_LOOP = "Loop detected"  # a mere warning, although it ends the turn
_NO_LOGIN_EXIT_CODE = 41
_STATUS_OF_EXIT_CODE = {status % 256: status for status in range(400, 512)}
_DENIAL_TYPES = ("policy_violation", "path_not_in_workspace")
# A tool that a policy denies altogether is not offered.
_DENIAL = re.compile(
    r"Tool execution (?:denied|blocked)|Path not in workspace|File path .* is ignored by"
    r'|Tool "(?:run_shell_command|write_file|replace|read_file|web_fetch|google_web_search'
    r'|invoke_agent)" not found'
)
_SHORT_CONTEXT = 200_000
_KEPT_TOOL_ERRORS = 20


class _Counts(LenientModel):
    input_tokens: int = 0
    output_tokens: int = 0
    total_tokens: int = 0
    cached: int = 0

    @property
    def tokens(self) -> Tokens:
        # Its output count omits reasoning tokens, which its total includes.
        written = max(self.output_tokens, self.total_tokens - self.input_tokens)
        return Tokens(self.input_tokens, written, self.cached)


class _StoredCounts(_Counts):
    input_tokens: int = Field(default=0, alias="input")
    output_tokens: int = Field(default=0, alias="output")
    total_tokens: int = Field(default=0, alias="total")


class _Error(LenientModel):
    message: str = "its turn failed"
    type: str = ""


class _Event(LenientModel):
    type: str = ""
    session_id: str = ""
    role: str = ""
    content: str = ""
    tool_id: str = ""
    tool_name: str = ""
    parameters: dict[str, Any] = Field(default_factory=dict)
    severity: str = ""
    message: str = ""
    status: str = ""
    error: _Error = _Error()
    by_model: dict[str, _Counts] = nested("stats.models", {})


class _StoredCall(LenientModel):
    id: str = ""
    name: str = ""
    args: dict[str, Any] = Field(default_factory=dict)


class _StoredPart(LenientModel):
    call_id: str = nested("functionResponse.id", "")
    error: str = nested("functionResponse.response.error", "")


class _StoredMessage(LenientModel):
    """A line of a session. A message is written again whenever it changes."""

    id: str = ""
    timestamp: AwareDatetime | None = None
    model: str = ""
    tokens: _StoredCounts | None = None
    calls: tuple[_StoredCall, ...] = Field(default=(), alias="toolCalls")
    content: tuple[_StoredPart, ...] = ()


def session_files(projects: Path, name: str) -> SessionFiles:
    return SessionFiles(
        directory=projects,
        needed=(f"*/chats/session-*-{name[:8]}.jsonl",),
        others=(f"*/{name}", f"*/chats/{name}", f"*/tool-outputs/session-{name}"),
    )


class GeminiTranscript(Transcript):
    def __init__(self, turn: Turn, projects: Path) -> None:
        super().__init__(turn)
        self._projects, self._start = projects, datetime.now(UTC)
        self._has_result = False
        self._files: dict[Path, GrowingFile] = {}
        self._seen: set[tuple[Path, str]] = set()
        self._counted: dict[str, list[Tokens]] = defaultdict(list)
        self._calls: dict[str, _Event] = {}
        self._subagent_calls: dict[tuple[Path, str], _StoredCall] = {}
        self._tool_errors: deque[str] = deque(maxlen=_KEPT_TOOL_ERRORS)
        self._own_error = ""

    def on_stdout(self, line: str) -> None:
        event = _Event.parse(line)
        match event.type:
            case "init":
                self.on_session(event.session_id)
            case "message" if event.role == "assistant":
                self.on_reply()
                self.extend_answer(event.content)
            case "tool_use":
                self.on_reply()
                self.on_message(self.answer)
                self.answer = ""  # what came before was commentary
                self._calls[event.tool_id] = event
                self.on_tool_call(event.tool_name, event.parameters)
            case "tool_result":
                self.poll()  # so that a subagent's calls come before the next message
                call = self._calls.pop(event.tool_id, event)
                if event.status == "error":
                    self._on_tool_error(call.tool_name, call.parameters, event.error)
            case "error" if event.severity == "error" or _LOOP in event.message:
                self._own_error = event.message
            case "error":
                self.on_error(event.message)
            case "result":
                self._on_result(event)

    def on_stderr(self, line: str) -> None:
        super().on_stderr(line)
        # It prints a tool's error there too.
        if (found := _RETRY.match(line)) and not any(line in one for one in self._tool_errors):
            self.on_retry(ReportedError(line, int(found[1] or 0)))

    def poll(self) -> None:
        """Report each request's tokens, and the subagents' calls, which gemini does not print."""
        if self._has_result or not self._session_id:
            return
        (main,) = session_files(self._projects, self._session_id).needed
        for pattern in (main, f"*/chats/{self._session_id}/*.jsonl"):
            for path in self._projects.glob(pattern):
                for line in self._files.setdefault(path, GrowingFile(path)).new_lines():
                    self._on_stored(path, _StoredMessage.parse(line), is_subagent=pattern != main)

    def finish(self, exit_code: int) -> str:
        if exit_code == _NO_LOGIN_EXIT_CODE:
            raise self.failure("not logged in", "login")
        if self._own_error:
            raise self.failure(self._own_error)
        if self.error and not self.error.status:  # it exits with the status of a refused request
            self.error = self.error._replace(status=_STATUS_OF_EXIT_CODE.get(exit_code, 0))
        return super().finish(exit_code)

    def _on_stored(self, path: Path, message: _StoredMessage, *, is_subagent: bool) -> None:
        if not message.timestamp or message.timestamp < self._start:  # of an earlier job
            return
        if message.tokens and self._is_new(path, message.id):
            self._counted[message.model].append(tokens := message.tokens.tokens)
            self.add_usage(usage_of(tokens, message.model, provider="google"))
        for call in message.calls if is_subagent else ():
            if self._is_new(path, call.id):
                self._subagent_calls[path, call.id] = call
                self.on_tool_call(call.name, call.args)
        for part in message.content:
            ended = self._subagent_calls.pop((path, part.call_id), None)
            if ended and part.error:
                self._on_tool_error(ended.name, ended.args, _Error(message=part.error))

    def _is_new(self, path: Path, name: str) -> bool:
        is_new = (path, name) not in self._seen
        self._seen.add((path, name))
        return is_new

    def _on_tool_error(self, name: str, arguments: dict[str, Any], error: _Error) -> None:
        self._tool_errors.append(error.message)
        if error.type in _DENIAL_TYPES or _DENIAL.match(error.message):
            self.on_denial(name, arguments)
        else:
            self.on_error(error.message)

    def _on_result(self, event: _Event) -> None:
        self.poll()
        self._has_result = True  # whose totals include all that is still to be written to a file
        self._add_the_rest(event.by_model)
        self.on_message(self.answer)
        self.finished = event.status == "success"
        if self.finished:
            return
        if event.error.type.startswith("Fatal"):  # not a provider's, and it can quote a tool
            self._own_error = self._own_error or event.error.message
        is_quota = event.error.type.endswith("QuotaError")
        self.error = ReportedError(
            event.error.message, HTTPStatus.TOO_MANY_REQUESTS.value * is_quota
        )

    def _add_the_rest(self, by_model: dict[str, _Counts]) -> None:
        """Add what no session holds: routing, summaries and web searches."""
        total = self._usage
        if by_model and not self._counted.keys() <= by_model.keys():
            total, self._counted = Usage(), defaultdict(list)  # they name the models otherwise
        for model, counts in by_model.items():
            columns = zip(counts.tokens, *self._counted[model], strict=True)
            rest = Tokens(*(max(whole - sum(parts), 0) for whole, *parts in columns))
            requests = math.ceil(rest.input / _SHORT_CONTEXT)
            total += usage_of(rest, model, provider="google", requests=requests)
        self.set_usage(total)
