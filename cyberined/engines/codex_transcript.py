"""Following codex's turn, in its events and in the rollout files that hold its threads.

The events have the conversation. Only the rollouts have each request's model and tokens, the
subagents, an error's code, and the commands that codex did not let run.
"""

import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date, timedelta
from pathlib import Path
from typing import Any

from pydantic import Field, NonNegativeInt

from cyberined.engines.base import EngineError, SessionFiles
from cyberined.engines.failures import ReportedError
from cyberined.engines.prices import Tokens, usage_of
from cyberined.engines.settings_files import LenientModel, json_object
from cyberined.engines.transcript import Transcript, Turn
from cyberined.system.files import GrowingFile, read_untrusted
from cyberined.text import last_lines

# New ones lie under their date, and restored ones at the top.
ROLLOUTS = ("rollout-*.jsonl", "*/*/*/rollout-*.jsonl")
_TOOL_ERROR = re.compile(r"\S+ ERROR codex_core::tools::router: error=(.*)")
_REFUSED = re.compile(
    r"(?:Script error:\n)?(?:approval request failed|patch rejected"
    r'|\w+ failed: \w+ \{ message: "(?:Rejected\(|Network access to ))'
)
# In the head of a command's result, or in the JSON in which a script passes that on.
_EXIT_CODE = re.compile(r'(?:\A(?:.*\n){2}Process exited with code |"exit_code":)(\d+)')
_SANDBOX_ERRORS = ("read-only file system", "operation not permitted")
_COMMAND = re.compile(r'\bcmd"?: ?("(?:[^"\\]|\\.)*")')
_PATCHED_FILE = re.compile(r"\*\*\* \w+ File: ([^\n\\]+)")
_USUAL_CODES = {
    "unauthorized": "authentication_error",
    "usage_limit_exceeded": "usage_limit_reached",
    "rate_limit_exceeded": "rate_limit_error",
    **dict.fromkeys(
        (f"{owner}_spend_limit_exceeded" for owner in ("api_key", "project", "organization")),
        "billing_error",
    ),
}


class _Tokens(LenientModel):
    input_tokens: NonNegativeInt = 0
    output_tokens: NonNegativeInt = 0
    cached_input_tokens: NonNegativeInt = 0
    cache_write_input_tokens: NonNegativeInt = 0

    @property
    def counts(self) -> Tokens:
        cached = (self.cached_input_tokens, self.cache_write_input_tokens)
        return Tokens(self.input_tokens, self.output_tokens, *cached)


class _HttpError(LenientModel):
    http_status_code: int = 0


class _Error(LenientModel):
    message: str = ""
    type: str = ""
    code: str = ""
    codex_error_info: str | dict[str, _HttpError] = ""

    @property
    def reported(self) -> ReportedError:
        info = self.codex_error_info
        if isinstance(info, dict):
            status = max((one.http_status_code for one in info.values()), default=0)
            return ReportedError(self.message, status)
        # codex passes on the body of a 400 as it is, and that may quote the conversation.
        if (body := _Event.parse(self.message).error).message:
            return ReportedError(body.message, 400, body.code or body.type)
        return ReportedError(self.message or "its turn failed", code=_USUAL_CODES.get(info, info))


class _Change(LenientModel):
    path: str = ""


class _Item(LenientModel):
    type: str = ""
    status: str = ""
    text: str = ""
    message: str = ""
    command: str = ""
    aggregated_output: str = ""
    exit_code: int | None = None
    server: str = ""
    tool: str = ""
    arguments: dict[str, Any] = Field(default_factory=dict)
    query: str = ""
    prompt: str = ""
    changes: tuple[_Change, ...] = ()
    error: _Error = _Error()

    @property
    def script(self) -> str:
        """The command without the shell that runs it."""
        with suppress(ValueError):
            match shlex.split(self.command):
                case [_, "-lc" | "-c", script]:
                    return script
        return self.command


class _Event(LenientModel):
    type: str = ""
    thread_id: str = ""
    message: str = ""
    item: _Item = _Item()
    usage: _Tokens = _Tokens()
    error: _Error = _Error()


class _Text(LenientModel):
    text: str = ""


class _Payload(_Event):
    id: str = ""
    session_id: str = ""
    model: str = ""
    model_provider: str = ""
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    input: str = ""
    output: str | tuple[_Text, ...] = ""

    @property
    def texts(self) -> list[str]:
        return [self.output] if isinstance(self.output, str) else [one.text for one in self.output]


class _Record(LenientModel):
    type: str = ""
    payload: _Payload = _Payload()


@dataclass
class _Rollout(GrowingFile):
    """One thread's file, which is read as it grows."""

    header: _Payload | None = None
    calls: dict[str, _Payload] = field(default_factory=dict)
    """The tool calls that have no result yet."""
    has_failed_item: bool = False
    """Whether codex has reported a failure since the last tool call began."""

    def read_header(self) -> _Payload | None:
        if self.header is None:
            line, is_whole, _ = read_untrusted(self.path, 2**20).partition(b"\n")
            self.header = _Record.parse(line.decode(errors="replace")).payload if is_whole else None
        return self.header

    def new_records(self) -> Iterator[_Record]:
        return map(_Record.parse, self.new_lines())


class CodexTranscript(Transcript):
    def __init__(
        self, turn: Turn, directory: Path, *, is_shared: bool, has_sandbox: bool, hides_paths: bool
    ) -> None:
        """Expect the rollouts in `directory`. If it `is_shared`, the user's own are there too."""
        super().__init__(turn)
        self._thread_id = ""
        self._directory, self._is_shared = directory, is_shared
        self._first_day = f"{date.today() - timedelta(days=1):%Y/%m/%d}"
        self._sandbox_errors = list(_SANDBOX_ERRORS) if has_sandbox else []
        self._sandbox_errors += ["permission denied"] if hides_paths else []
        # Earlier jobs have counted what a restored session holds.
        restored = self._paths() if self._earlier else []
        self._rollouts = {path: _Rollout(path, path.stat().st_size) for path in restored}
        self._has_request_usage = False
        self._recorded_error = _Error()

    def finish(self, exit_code: int) -> str:
        # A command could write to a rollout, so its error counts only if codex printed the same.
        if self.error and (recorded := self._recorded_error.reported).message == self.error.message:
            self.error = recorded
        return super().finish(exit_code)

    def on_stdout(self, line: str) -> None:
        event = _Event.parse(line)
        if event.item.type not in ("", "error") or event.type == "turn.completed":
            self.on_reply()
        match event.type:
            case "thread.started":
                self._on_thread(event.thread_id)
            case "item.started":
                self._on_item_started(event.item)
            case "item.completed":
                self._on_item_completed(event.item)
            case "error" if event.message.startswith("Reconnecting"):
                self.on_retry(ReportedError(event.message))
            case "error":
                self.on_error(event.message)
            case "turn.failed":
                self.error = event.error.reported
            case "turn.completed":
                self.poll()
                share = self.share_of(usage_of(event.usage.counts))
                if not self._has_request_usage:
                    self.set_usage(share)
                self.finished = True

    def on_stderr(self, line: str) -> None:
        if found := _TOOL_ERROR.match(line):
            self.on_error(found[1])
        else:
            super().on_stderr(line)

    def _on_thread(self, thread_id: str) -> None:
        if self._earlier and not self._has_replied and thread_id != self._earlier.id:
            raise EngineError("other", "codex began a new thread in its place")
        self._thread_id = self._thread_id or thread_id
        self.on_session(thread_id)

    def _on_item_started(self, item: _Item) -> None:
        match item.type:
            case "command_execution":
                self.on_tool_call("run", {"command": item.script})
            case "mcp_tool_call":
                self.on_tool_call(f"{item.server}.{item.tool}", item.arguments)
            case "collab_tool_call":
                self.on_tool_call(item.tool, {"description": item.prompt})

    def _on_item_completed(self, item: _Item) -> None:
        match item.type:
            case "agent_message":
                self.poll()  # so that a denial is logged before the words about it
                self.answer = item.text
                self.on_message(item.text)
            case "error":
                self.on_error(item.message)
            case "web_search":
                self.on_tool_call("search", {"query": item.query})
            case "file_change":
                for change in item.changes:
                    self.on_tool_call("edit", {"path": change.path})
            case "command_execution" if item.exit_code:
                said = last_lines(item.aggregated_output, 1)
                self.on_error(f"exit code {item.exit_code}: {said}".removesuffix(": "))
            case "mcp_tool_call" if item.status == "failed":
                self.on_error(item.error.message or f"{item.server}.{item.tool} failed")

    def _paths(self) -> list[Path]:
        root = self._directory
        days = (day for day in root.glob("*/*/*") if str(day.relative_to(root)) >= self._first_day)
        return [path for directory in (root, *days) for path in directory.glob(ROLLOUTS[0])]

    def _own_rollouts(self) -> list[_Rollout]:
        """Return the files of the job's thread and of its subagents."""
        with suppress(OSError):
            for path in self._paths():
                self._rollouts.setdefault(path, _Rollout(path))
        return [
            rollout
            for rollout in self._rollouts.values()
            if (header := rollout.read_header())
            and (not self._is_shared or self._thread_id in {header.id, header.session_id} - {""})
        ]

    def poll(self) -> None:
        rollouts = self._own_rollouts()
        if self._is_shared and any(not one.offset for one in rollouts):
            names = tuple(str(one.path.relative_to(self._directory)) for one in rollouts)
            files = SessionFiles(directory=self._directory, needed=(), others=names)
            self._environment.report_session_files(files)  # to have them removed
        for rollout in rollouts:
            for record in rollout.new_records():
                self._on_record(rollout, record.payload.type or record.type, record.payload)

    def _on_record(self, rollout: _Rollout, kind: str, payload: _Payload) -> None:
        header = rollout.header or _Payload()
        match kind:
            case "token_usage_record" if payload.thread_id == header.id:  # not a parent's, copied
                self._has_request_usage = True
                tokens = payload.usage.counts
                self.add_usage(usage_of(tokens, payload.model, provider=header.model_provider))
            case "task_complete" if header.id == self._thread_id:
                self._recorded_error = payload.error
            case "function_call" | "custom_tool_call":
                rollout.calls[payload.call_id], rollout.has_failed_item = payload, False
            case "item_completed" if (item := payload.item).status in ("failed", "declined"):
                rollout.has_failed_item = True
                if item.type == "McpToolCall" and "approval" in item.error.message:
                    self.on_denial(f"{item.server}.{item.tool}", item.arguments)
            case "function_call_output" | "custom_tool_call_output":
                if call := rollout.calls.pop(payload.call_id, None):
                    self._on_result(call, payload.texts, is_reported=rollout.has_failed_item)

    def _on_result(self, call: _Payload, texts: list[str], *, is_reported: bool) -> None:
        said, script = "\n".join(texts), f"{call.name} {call.input}"
        starts_command = "exec_command" in script and "write_stdin" not in script
        if any(map(_REFUSED.match, texts)):
            self.on_denial(*_action_of(call))
        elif starts_command and (found := _EXIT_CODE.search(said)) and int(found[1]):
            if any(words in said.lower() for words in self._sandbox_errors):
                self.on_denial(*_action_of(call))
            elif not is_reported:  # codex may have no event if it suspects its sandbox
                self.on_tool_call(*_action_of(call))
                self.on_error(f"exit code {found[1]}")


def _action_of(call: _Payload) -> tuple[str, dict[str, str]]:
    """Say what a call does. Newer models call their tools from a script in JavaScript."""
    text = call.arguments or call.input
    if paths := _PATCHED_FILE.findall(text):
        return "edit", {"path": ", ".join(paths)}
    if quoted := _COMMAND.findall(text):
        commands = (json_object(f'{{"cmd": {one}}}').get("cmd", one) for one in quoted)
        return "run", {"command": "; ".join(map(str, commands))}
    return call.name, {"description": text}
