"""Google's Gemini CLI."""

import re
from dataclasses import dataclass
from typing import Any

from pydantic import Field

from cyberined.engines.agent_cli import (
    LINE_UP,
    AgentCli,
    Launch,
    as_prose,
    dotenv_setting,
    folder,
    hand_over,
    keys_named,
    text_of,
)
from cyberined.engines.base import Assignment, Bench
from cyberined.engines.shapes import Shape, plain_json
from cyberined.engines.transcript import Transcript, known_usage

# Its plan mode is no such guard: the model can leave that by itself.
_READ_ONLY_POLICY = """\
[[rule]]
toolName = "*"
decision = "deny"
priority = 998

[[rule]]
toolName = ["read_file", "list_directory", "glob", "grep_search"]
decision = "allow"
priority = 999
"""
_ENDPOINT = dotenv_setting(
    r"GOOGLE_\w+_BASE_URL|GOOGLE_GENAI_USE_\w+|CODE_ASSIST_ENDPOINT|GEMINI_CLI_\w+|HTTPS?_PROXY"
)
_REDIRECTIONS = {
    ".env": _ENDPOINT,
    ".gemini/.env": _ENDPOINT,
    ".gemini/settings.json": r'"(selectedType|baseUrl|proxy)"\s*:',
}
_KEY_OF_METHOD = {"gemini-api-key": "GEMINI_API_KEY", "vertex-ai": "GOOGLE_API_KEY"}
_RETRY = re.compile(r"Attempt \d+ failed")
_LOOP = "Loop detected"  # a mere warning, although it ends the turn
_NO_LOGIN_EXIT_CODE = 41


class _Auth(Shape):
    method: str = Field(default="", alias="selectedType")


class _Security(Shape):
    auth: _Auth = _Auth()


class _Settings(Shape):
    security: _Security = _Security()


class _Model(Shape):
    id: str = ""


class _Catalog(Shape):
    models: tuple[_Model, ...] = ()


class _Stats(Shape):
    input_tokens: int = 0
    output_tokens: int = 0
    total_tokens: int = 0


class _Error(Shape):
    message: str = "its turn failed"


class _Event(Shape):
    type: str = ""
    role: str = ""
    content: str = ""
    tool_name: str = ""
    parameters: dict[str, Any] = Field(default_factory=dict)
    severity: str = ""
    message: str = ""
    status: str = ""
    error: _Error = _Error()
    stats: _Stats = _Stats()


class _Transcript(Transcript):
    def on_stdout(self, line: str) -> None:
        event = _Event.parse(line)
        if event.type == "message" and event.role == "assistant":
            self.extend_answer(event.content)
        elif event.type == "tool_use":
            self.answer = ""  # what came before was commentary
            self.used_tool(event.tool_name, event.parameters)
        elif event.type == "error" and (event.severity == "error" or _LOOP in event.message):
            self.complaint = event.message
        elif event.type == "result":
            stats = event.stats
            # Its output figure leaves the model's thoughts out, and its total does not.
            written = max(stats.output_tokens, stats.total_tokens - stats.input_tokens)
            self.set_usage(known_usage(stats.input_tokens, written))
            self.finished = event.status == "success"
            if not self.finished:
                self.complaint = self.complaint or event.error.message

    def on_stderr(self, line: str) -> None:
        super().on_stderr(line)
        if _RETRY.match(line):
            self.retrying(line)

    def conclude(self, exit_code: int) -> str:
        if exit_code == _NO_LOGIN_EXIT_CODE:
            raise self.failure("not logged in")
        return super().conclude(exit_code)


@dataclass(frozen=True)
class Gemini(AgentCli):
    program = "gemini"
    state = (".gemini",)
    state_variables = ("GEMINI_CLI_HOME",)
    logins = ("oauth_creds.json",)
    history = ("tmp", "history")
    login_remedy = "run `gemini` and sign in, or set GEMINI_API_KEY"
    transcript = _Transcript

    async def probe(self, bench: Bench) -> None:
        """It has no command that reports its login, so this looks where it would."""
        await self.check_installed(bench)
        home, method = folder(bench, moved_by="GEMINI_CLI_HOME"), _login_method(bench)
        if method == "oauth-personal":
            found = (home / ".gemini/oauth_creds.json").exists()
        elif method == "gemini-api-key":
            stored = f"{text_of(home / '.gemini/.env')}\n{text_of(home / '.env')}"
            found = bool(_keys(bench) or "GEMINI_API_KEY" in stored)
        else:
            found = True  # Google Cloud's credentials, which only a request can try
        if not found and not (home / ".gemini/gemini-credentials.json").exists():
            raise self.logged_out()

    async def models(self, bench: Bench) -> list[str]:
        printed = await self.ask(bench, "models", "--output-format=json", env=_keys(bench))
        catalog = _Catalog.parse(f'{{"models": {printed.stdout}}}')
        return [model.id for model in catalog.models if model.id.startswith("gemini")][:LINE_UP]

    async def launch(self, assignment: Assignment, bench: Bench) -> Launch:
        self.refuse_redirection(bench, _REDIRECTIONS)
        form = ["--approval-mode=yolo"]
        if assignment.read_only:
            policy = hand_over(bench, "gemini-policy.toml", _READ_ONLY_POLICY)
            form = ["--approval-mode=default", f"--policy={policy}"]
        arguments = [
            "--output-format=stream-json",
            "--skip-trust",
            f"--include-directories={bench.scratch}",
            *form,
            *self.model_option,
        ]
        return Launch(arguments, _keys(bench), as_prose(assignment.prompt))


def _login_method(bench: Bench) -> str:
    path = folder(bench, moved_by="GEMINI_CLI_HOME") / ".gemini/settings.json"
    if chosen := _Settings.parse(plain_json(text_of(path))).security.auth.method:
        return chosen
    if bench.env.get("GOOGLE_GENAI_USE_GCA") == "true":
        return "oauth-personal"
    return "vertex-ai" if bench.env.get("GOOGLE_GENAI_USE_VERTEXAI") == "true" else "gemini-api-key"


def _keys(bench: Bench) -> dict[str, str]:
    return keys_named(bench, [_KEY_OF_METHOD.get(_login_method(bench), "")])
