"""Claude Code."""

import json
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from pydantic import Field

from cyberined.engines.agent_cli import AgentCli, Launch, as_prose, keys_named
from cyberined.engines.base import Assignment, Bench
from cyberined.engines.keys import key_variables
from cyberined.engines.shapes import Shape
from cyberined.engines.transcript import Transcript, known_usage
from cyberined.model.engine import Usage

# A repository's settings can name another endpoint, add hooks and start MCP servers.
_OWN_SETTINGS_ONLY = "--setting-sources=user"
# Unlike the flag that bypasses permissions, these also work for root.
_WORKER = ("--permission-mode=acceptEdits", "--allowedTools=Bash")
_READER = ("--permission-mode=dontAsk", "--tools=Read,Grep,Glob", "--strict-mcp-config")


class _Status(Shape):
    logged_in: bool = Field(default=False, alias="loggedIn")
    provider: str = Field(default="", alias="apiProvider")


class _Tokens(Shape):
    input_tokens: int = 0
    cache_creation_input_tokens: int = 0
    cache_read_input_tokens: int = 0
    output_tokens: int = 0

    def usage(self, cost_usd: float = 0) -> Usage:
        cached = self.cache_creation_input_tokens + self.cache_read_input_tokens
        return known_usage(self.input_tokens + cached, self.output_tokens, cost_usd)


class _Block(Shape):
    type: str = ""
    name: str = ""
    input: dict[str, Any] = Field(default_factory=dict)


class _Message(Shape):
    id: str = ""
    content: tuple[_Block, ...] = ()
    usage: _Tokens = _Tokens()


class _Window(Shape):
    status: str = ""
    resets_at: int = Field(default=0, alias="resetsAt")


class _Event(Shape):
    type: str = ""
    subtype: str = ""
    message: _Message = _Message()
    error: str = ""
    error_status: int = 0
    rate_limit_info: _Window = _Window()
    is_error: bool = True
    api_error_status: int = 0
    result: str = ""
    structured_output: Any = None
    usage: _Tokens = _Tokens()
    total_cost_usd: float = 0


class _Transcript(Transcript):
    _counted_message = ""

    def on_stdout(self, line: str) -> None:
        event = _Event.parse(line)
        if event.type == "assistant":
            self._on_message(event.message)
        elif event.subtype == "api_retry":
            self.retrying(f"{event.error} (HTTP {event.error_status})")
        elif event.type == "rate_limit_event":
            self._on_window(event.rate_limit_info)
        elif event.type == "result":
            self._on_result(event)

    def _on_message(self, message: _Message) -> None:
        # Each block of a message comes as an event of its own, with the same figures.
        if message.id != self._counted_message:
            self._counted_message = message.id
            self.add_usage(message.usage.usage())
        for block in message.content:
            if block.type == "tool_use":
                self.used_tool(block.name, block.input)

    def _on_window(self, window: _Window) -> None:
        if window.status == "rejected" and window.resets_at:
            with suppress(OverflowError, ValueError):
                self.resets_at = datetime.fromtimestamp(window.resets_at, UTC)

    def _on_result(self, event: _Event) -> None:
        self.set_usage(event.usage.usage(event.total_cost_usd))
        structured = event.structured_output
        self.answer = event.result if structured is None else json.dumps(structured)
        self.finished = True
        if event.is_error:  # `subtype` says "success" even after an API error
            status = f" (HTTP {event.api_error_status})" if event.api_error_status else ""
            self.complaint = f"{event.result or event.subtype or 'failed'}{status}"


@dataclass(frozen=True)
class Claude(AgentCli):
    program = "claude"
    state = (".claude", ".claude.json")
    state_variables = ("CLAUDE_CONFIG_DIR",)
    logins = (".credentials.json",)
    history = ("projects", "history.jsonl", "file-history", "shell-snapshots", "session-env")
    login_remedy = "run `claude auth login`, or set ANTHROPIC_API_KEY"
    transcript = _Transcript

    async def probe(self, bench: Bench) -> None:
        await self._credentials(bench)

    async def models(self, bench: Bench) -> list[str]:
        return ["opus", "sonnet", "haiku"]

    async def launch(self, assignment: Assignment, bench: Bench) -> Launch:
        arguments = [
            "--print",
            "--output-format=stream-json",
            "--verbose",
            "--no-session-persistence",
            _OWN_SETTINGS_ONLY,
            f"--add-dir={bench.scratch}",
            *(_READER if assignment.read_only else _WORKER),
            *self.model_option,
        ]
        # Without the repository's settings, it does not load the repository's instructions either.
        if (bench.worktree / "CLAUDE.md").is_file():
            arguments.append(f"--append-system-prompt-file={bench.cwd / 'CLAUDE.md'}")
        if assignment.schema:
            arguments.append(f"--json-schema={json.dumps(dict(assignment.schema))}")
        return Launch(arguments, await self._credentials(bench), as_prose(assignment.prompt))

    async def _credentials(self, bench: Bench) -> dict[str, str]:
        """An API key silently overrides a subscription, so it is the last resort."""
        subscription = keys_named(bench, ["CLAUDE_CODE_OAUTH_TOKEN"])
        printed = await self.ask(bench, _OWN_SETTINGS_ONLY, "auth", "status", env=subscription)
        status = _Status.parse(printed.stdout)
        if status.logged_in:
            return subscription | keys_named(bench, key_variables(status.provider))
        if keys := keys_named(bench, ["ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"]):
            return keys
        raise self.logged_out()
