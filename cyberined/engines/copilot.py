"""GitHub's Copilot CLI.

A job's cost is the list price of its tokens, and not a count of premium requests. Copilot gets
`GH_TOKEN` only through `pass_env`.
"""

from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic import AwareDatetime, Field

from cyberined.engines.acp import AcpCli, AcpLaunch
from cyberined.engines.acp_transcript import AcpTranscript, CamelCaseModel
from cyberined.engines.base import EngineRequest, Environment, home_path
from cyberined.engines.cli_engine import at_any_depth
from cyberined.engines.failures import ReportedError
from cyberined.engines.prices import Tokens
from cyberined.engines.settings_files import nested
from cyberined.system.files import GrowingFile


class _Usage(CamelCaseModel):
    model: str = ""
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0


class _Event(CamelCaseModel):
    type: str = ""
    timestamp: AwareDatetime = Field(default_factory=lambda: datetime.now(UTC))
    usage: _Usage = nested("data.usage", _Usage())
    message: str = nested("data.message", "its turn failed")
    status_code: int = nested("data.statusCode", 0)


class _Transcript(AcpTranscript):
    """Reads the session's own file too, as over ACP a failed turn ends like any other."""

    _events: GrowingFile | None = None

    def on_prompt(self) -> None:
        super().on_prompt()
        self._prompted_at = datetime.now(UTC)
        directory = _sessions(self._environment) / Path(self.session_id).name
        self._events = GrowingFile(directory / "events.jsonl")

    def on_update(self, update: Any) -> None:
        text = getattr(getattr(update, "content", None), "text", "")
        if self.is_at_denial and text.startswith("Info: "):
            return  # its notice that it has stopped, which is no answer
        super().on_update(update)
        if update.session_update in ("usage_update", "tool_call"):
            self.end_message()  # its notices about retries come as the model's text
            self._read_events()

    def on_result(self, result: Mapping[str, Any]) -> None:
        self._read_events()
        super().on_result(result)

    def finish(self, exit_code: int) -> str:
        if self.finished:
            self._read_events()
        if not (self._events and self._events.offset) and self.answer.startswith("Error: "):
            raise self.failure(self.answer)
        return super().finish(exit_code)

    def _read_events(self) -> None:
        for event in map(_Event.parse, self._events.new_lines() if self._events else ()):
            if event.timestamp < self._prompted_at:
                continue
            if event.type == "session.usage_record":
                used = event.usage
                cache = (used.cache_read_tokens, used.cache_write_tokens)
                self.on_request(Tokens(used.input_tokens, used.output_tokens, *cache), used.model)
            elif event.type == "session.error":
                self.error = ReportedError(event.message, event.status_code)
            elif event.type == "assistant.message":
                self.error = None  # it has recovered


class Copilot(AcpCli):
    program = "copilot"
    acp_arguments = ("--acp", "--no-auto-update", "--no-ask-user")
    key_variables = (
        *("COPILOT_GITHUB_TOKEN", "COPILOT_PROVIDER_API_KEY"),
        *("COPILOT_PROVIDER_BEARER_TOKEN", "COPILOT_PROVIDER_HEADERS"),
    )
    state = (".copilot",)
    state_variables = (("COPILOT_HOME", ""),)
    logins = ("config.json",)
    history = ("session-state", "session-store.db*", "logs")
    user_files = ("config.json", "settings.json", "mcp-config.json")
    endpoint_variables = "COPILOT_PROVIDER_BASE_URL"
    project_files = (
        *(".mcp.json", ".github/mcp.json", ".github/lsp.json", ".github/copilot-instructions.md"),
        *(
            f".github/{name}/**"
            for name in ("instructions", "agents", "skills", "hooks", "copilot")
        ),
        *at_any_depth("AGENTS.md", "CLAUDE.md", "GEMINI.md", ".agents/", ".claude/"),
    )
    login_hint = "run `copilot login`, or set COPILOT_GITHUB_TOKEN"
    reports_tokens = True
    transcript = _Transcript

    async def launch(self, request: EngineRequest, environment: Environment) -> AcpLaunch:
        if environment.sandboxed:
            _sessions(environment).mkdir(exist_ok=True)
            environment.mount(_sessions(environment), _users_sessions(environment))
        # "true" also trusts the directory, without which it loads no skills or MCP servers.
        trust = {"COPILOT_ALLOW_ALL": "false" if request.read_only else "true"}
        arguments = [*self.arguments, f"--add-dir={environment.scratch}"]
        return AcpLaunch(arguments, self.variables(environment) | trust)


def _users_sessions(environment: Environment) -> Path:
    return home_path(environment, ".copilot", moved_by="COPILOT_HOME") / "session-state"


def _sessions(environment: Environment) -> Path:
    """Return where cyberine's process finds the sessions that the job writes."""
    return (
        environment.scratch / "copilot" if environment.sandboxed else _users_sessions(environment)
    )
