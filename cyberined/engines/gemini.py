"""Google's Gemini CLI."""

import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import tomlkit
from pydantic import Field

from cyberined.engines.base import EngineRequest, Environment, SessionFiles, home_path, user_path
from cyberined.engines.cli_engine import (
    MAX_MODELS,
    AgentCli,
    Launch,
    at_any_depth,
    escape_prompt,
    only_file,
    write_scratch,
)
from cyberined.engines.failures import ReportedError
from cyberined.engines.prices import Tokens, usage_of
from cyberined.engines.providers import provider_credentials, select_variables
from cyberined.engines.settings_files import (
    LenientModel,
    TurnError,
    dotenv_setting,
    dotenv_variables,
    jsonc_object,
    project_roots,
    read_or_empty,
    read_toml,
    strings,
)
from cyberined.engines.transcript import Transcript

_READING_TOOLS = ("read_file", "list_directory", "glob", "grep_search")
_TOP_PRIORITY = 999
_ENDPOINT = dotenv_setting(
    r"GOOGLE_\w+_BASE_URL|GOOGLE_GENAI_USE_\w+|CODE_ASSIST_ENDPOINT|GEMINI_CLI_\w+|HTTPS?_PROXY"
)
_REDIRECTIONS = {
    ".env": _ENDPOINT,
    ".gemini/.env": _ENDPOINT,
    ".gemini/settings.json": r'"(selectedType|baseUrl|proxy)"\s*:',
}
_KEY_OF_METHOD = {
    "gemini-api-key": "GEMINI_API_KEY",
    "gateway": "GEMINI_API_KEY",
    "oauth-personal": "GOOGLE_CLOUD_ACCESS_TOKEN",
}
_RETRY = re.compile(r"Attempt \d+ failed")
_LOOP = "Loop detected"  # a mere warning, although it ends the turn
_NO_LOGIN_EXIT_CODE = 41


class _Auth(LenientModel):
    method: str = Field(default="", alias="selectedType")


class _Security(LenientModel):
    auth: _Auth = _Auth()


class _Tools(LenientModel):
    exclude: tuple[object, ...] = ()


class _Settings(LenientModel):
    security: _Security = _Security()
    tools: _Tools = _Tools()
    policy_paths: tuple[str, ...] = Field(default=(), alias="policyPaths")


class _Rule(LenientModel):
    tools: str | tuple[str, ...] = Field(default="*", alias="toolName")
    priority: int = 0

    def covers(self, tool: str) -> bool:
        names = [self.tools] if isinstance(self.tools, str) else self.tools
        return tool in names or "*" in names


class _Policy(LenientModel):
    rule: tuple[dict[str, Any], ...] = ()


class _Model(LenientModel):
    id: str = ""


class _Catalog(LenientModel):
    models: tuple[_Model, ...] = ()


class _Stats(LenientModel):
    input_tokens: int = 0
    output_tokens: int = 0
    total_tokens: int = 0


class _Event(LenientModel):
    type: str = ""
    session_id: str = ""
    role: str = ""
    content: str = ""
    tool_name: str = ""
    parameters: dict[str, Any] = Field(default_factory=dict)
    severity: str = ""
    message: str = ""
    status: str = ""
    error: TurnError = TurnError()
    stats: _Stats = _Stats()


class _Transcript(Transcript):
    def on_stdout(self, line: str) -> None:
        event = _Event.parse(line)
        if event.type == "init":
            self.on_session(event.session_id)
        elif event.type == "message" and event.role == "assistant":
            self.on_reply()
            self.extend_answer(event.content)
        elif event.type == "tool_use":
            self.on_reply()
            self.answer = ""  # what came before was commentary
            self.on_tool_call(event.tool_name, event.parameters)
        elif event.type == "error" and (event.severity == "error" or _LOOP in event.message):
            self.error = ReportedError(event.message)
        elif event.type == "result":
            stats = event.stats
            # Its output count omits reasoning tokens, which its total includes.
            written = max(stats.output_tokens, stats.total_tokens - stats.input_tokens)
            self.set_usage(usage_of(Tokens(stats.input_tokens, written)))
            self.finished = event.status == "success"
            if not self.finished:
                self.error = self.error or ReportedError(event.error.message)

    def on_stderr(self, line: str) -> None:
        super().on_stderr(line)
        if _RETRY.match(line):
            self.on_retry(ReportedError(line))

    def finish(self, exit_code: int) -> str:
        if exit_code == _NO_LOGIN_EXIT_CODE:
            raise self.failure("not logged in", "login")
        return super().finish(exit_code)


@dataclass(frozen=True)
class Gemini(AgentCli):
    program = "gemini"
    state = (".gemini",)
    state_variables = (("GEMINI_CLI_HOME", ".gemini"),)
    logins = ("oauth_creds.json", "gemini-credentials.json", "mcp-oauth-tokens.json")
    history = ("tmp", "history")
    project_files = (".env", *at_any_depth("GEMINI.md", ".geminiignore", ".gemini/", ".agents/"))
    keeps_sessions = True
    login_hint = "run `gemini` and sign in, or set GEMINI_API_KEY"
    transcript = _Transcript

    async def probe(self, environment: Environment) -> None:
        """Look for the login in gemini's files, as it has no command that reports one."""
        await self.check_installed(environment)
        home, method = _home(environment), _login_method(environment)
        if method == "oauth-personal":
            found = (home / ".gemini/oauth_creds.json").exists()
        elif method == "gemini-api-key":
            found = "GEMINI_API_KEY" in _keys(environment) | _configured_variables(environment)
        else:
            found = True  # Google Cloud's credentials, which only a request can verify
        if not found and not (home / ".gemini/gemini-credentials.json").exists():
            raise self.login_error()

    async def models(self, environment: Environment) -> list[str]:
        output = await self.query(
            environment, "models", "--output-format=json", env=_keys(environment)
        )
        catalog = _Catalog.parse(f'{{"models": {output.stdout}}}')
        return [model.id for model in catalog.models if model.id.startswith("gemini")][:MAX_MODELS]

    async def launch(self, request: EngineRequest, environment: Environment) -> Launch:
        self.refuse_redirection(environment, _REDIRECTIONS)
        mode_options, rules = ["--approval-mode=yolo"], _excluded_tools(environment)
        if request.read_only:
            mode_options, rules = (
                ["--approval-mode=default"],
                [*rules, *_read_only_rules(environment)],
            )
        elif rules:  # this flag replaces the user's policies
            mode_options += [f"--policy={path}" for path in _user_policies(environment)]
        if rules:
            policy = write_scratch(
                environment, "gemini-policy.toml", tomlkit.dumps({"rule": rules})
            )
            mode_options.append(f"--policy={policy}")
        arguments = [
            "--output-format=stream-json",
            "--skip-trust",
            f"--include-directories={environment.scratch}",
            *mode_options,
            *self.user_options,
        ]
        # It always writes a session, which must be removed even if the job keeps none.
        (directory := request.session_directory or environment.scratch / "gemini").mkdir(
            exist_ok=True
        )
        projects = environment.mount(directory, _home(environment) / ".gemini/tmp")
        if request.session:
            # `--resume` looks only among the sessions of the same directory.
            earlier = only_file(directory, "*.jsonl").rename(environment.scratch / "session.jsonl")
            arguments.append(f"--session-file={earlier}")
        files = partial(_session_files, projects)
        return Launch(arguments, _keys(environment), escape_prompt(request.prompt), files)


def _session_files(projects: Path, name: str) -> SessionFiles:
    return SessionFiles(
        directory=projects,
        needed=(f"*/chats/session-*-{name[:8]}.jsonl",),
        others=(f"*/{name}", f"*/chats/{name}", f"*/tool-outputs/session-{name}"),
    )


def _home(environment: Environment) -> Path:
    return home_path(environment, moved_by="GEMINI_CLI_HOME")


def _read_settings(root: Path) -> _Settings:
    return _Settings.model_validate(jsonc_object(read_or_empty(root / ".gemini/settings.json")))


def _configured_variables(environment: Environment) -> dict[str, str]:
    return dotenv_variables(_home(environment) / ".env", _home(environment) / ".gemini/.env")


def _login_method(environment: Environment) -> str:
    if chosen := _read_settings(_home(environment)).security.auth.method:
        return chosen
    env = {**_configured_variables(environment), **environment.env}
    if env.get("GOOGLE_GENAI_USE_GCA") == "true":
        return "oauth-personal"
    return "vertex-ai" if env.get("GOOGLE_GENAI_USE_VERTEXAI") == "true" else "gemini-api-key"


def _keys(environment: Environment) -> dict[str, str]:
    method = _login_method(environment)
    headers = select_variables(environment, ["GEMINI_CLI_CUSTOM_HEADERS"])
    if method == "vertex-ai":
        configured = _configured_variables(environment)
        return headers | provider_credentials(environment, method, configured)
    return headers | select_variables(environment, [_KEY_OF_METHOD.get(method, "")])


def _user_policies(environment: Environment) -> list[Path]:
    home = _home(environment)
    named = [user_path(environment, name) for name in _read_settings(home).policy_paths]
    return named or [home / ".gemini/policies"]


def _excluded_tools(environment: Environment) -> list[dict[str, Any]]:
    """Restate the project's `tools.exclude`, since `--skip-trust` does not load its settings."""
    rules = []
    for root in project_roots(environment):
        for entry in strings(_read_settings(root).tools.exclude):
            tool, _, command = entry.removesuffix(")").partition("(")
            rule = {"toolName": tool, "decision": "deny", "priority": _TOP_PRIORITY}
            if command and tool in ("run_shell_command", "ShellTool"):
                rule |= {"toolName": "run_shell_command", "commandPrefix": command}
            if tool:
                rules.append(rule)
    return rules


def _read_only_rules(environment: Environment) -> list[dict[str, Any]]:
    """Return rules that deny all but reading, and keep the user's policies on reading.

    Plan mode is not enough, as the model can leave it by itself.
    """
    files = [file for path in _user_policies(environment) for file in (path, *path.glob("*.toml"))]
    policies = [_Policy.model_validate(read_toml(file)) for file in files]
    user_rules = [rule for policy in policies for rule in policy.rule if "mcpName" not in rule]
    rules = []
    for rule in sorted(user_rules, key=lambda rule: -_Rule.model_validate(rule).priority):
        if tools := list(filter(_Rule.model_validate(rule).covers, _READING_TOOLS)):
            rules.append({**rule, "toolName": tools})
    rules.append({"toolName": list(_READING_TOOLS), "decision": "allow"})
    rules.append({"toolName": "*", "decision": "deny"})
    # Counted from the top, to outrank what gemini derives from `tools.allowed`.
    return [{**rule, "priority": _TOP_PRIORITY - rank} for rank, rule in enumerate(rules, 1)]
