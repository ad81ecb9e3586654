"""opencode, which reaches the models of many providers."""

import json
import re
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import Field

from cyberined.engines.base import (
    EngineError,
    EngineRequest,
    Environment,
    SessionFiles,
    home_path,
    user_path,
)
from cyberined.engines.cli_engine import MAX_MODELS, AgentCli, Launch, at_any_depth
from cyberined.engines.failures import ReportedError
from cyberined.engines.prices import Tokens, usage_of
from cyberined.engines.providers import cloud_of, needs_key, provider_credentials, select_variables
from cyberined.engines.settings_files import (
    LenientModel,
    json_object,
    jsonc_object,
    project_roots,
    read_or_empty,
)
from cyberined.engines.transcript import Transcript
from cyberined.model.settings import stack
from cyberined.system.tasks import in_thread

_INLINE_SETTINGS = "OPENCODE_CONFIG_CONTENT"
_READ_ONLY_AGENT = "cyberine-reader"
_STREAM_ERROR = re.compile(r'message="stream error".* error\.error="?(.*?)"?$')
_SHORT_CATALOG = 8
_DATABASE = "opencode.db"
_MAX_SQL_STEPS = 10**7
_READING_TOOLS = ("read", "grep", "glob", "list")
_PROJECT_SETTINGS = (
    *("opencode.json", "opencode.jsonc"),
    *(".opencode/opencode.json", ".opencode/opencode.jsonc"),
)


class _Rule(NamedTuple):
    """One entry of `permission`. The last rule that matches a call decides."""

    tool: str
    pattern: str
    action: str

    def covers(self, other: "_Rule") -> bool:
        return fnmatchcase(other.tool, self.tool) and fnmatchcase(other.pattern, self.pattern)


class _Agent(LenientModel):
    permission: str | dict[str, Any] = Field(default_factory=dict)
    tools: dict[str, object] = Field(default_factory=dict)

    def rules(self) -> Iterator[_Rule]:
        for tool in (tool for tool, enabled in self.tools.items() if enabled is False):
            yield _Rule("edit" if tool in ("write", "patch") else tool, "*", "deny")
        for tool, patterns in _as_table(self.permission).items():
            for pattern, action in _as_table(patterns).items():
                if action in ("allow", "ask", "deny"):
                    yield _Rule(tool, pattern, action)


class _Provider(LenientModel):
    npm: str = ""
    env: tuple[str, ...] = ()


class _Settings(_Agent):
    agent: dict[str, _Agent] = Field(default_factory=dict)
    model: str = ""
    provider: dict[str, Any] = Field(default_factory=dict)
    instructions: tuple[str, ...] = ()


class _Cache(LenientModel):
    read: int = 0
    write: int = 0


class _Tokens(LenientModel):
    input: int = 0
    output: int = 0
    reasoning: int = 0
    cache: _Cache = _Cache()


class _ToolState(LenientModel):
    input: dict[str, Any] = Field(default_factory=dict)


class _Part(LenientModel):
    text: str = ""
    tool: str = ""
    state: _ToolState = _ToolState()
    reason: str = ""
    tokens: _Tokens = _Tokens()
    cost: float = 0


class _ErrorData(LenientModel):
    message: str = ""
    status: int = Field(default=0, alias="statusCode")
    headers: dict[str, str] = Field(default_factory=dict, alias="responseHeaders")


class _Error(LenientModel):
    name: str = "error"
    data: _ErrorData = _ErrorData()

    def __str__(self) -> str:
        status = f" (HTTP {self.data.status})" if self.data.status else ""
        wait = self.data.headers.get("retry-after", "")
        retry_hint = f", retry in {wait}s" if wait.isdigit() else ""
        return f"{self.name}: {self.data.message}{status}{retry_hint}"


class _Event(LenientModel):
    type: str = ""
    session_id: str = Field(default="", alias="sessionID")
    part: _Part = _Part()
    error: _Error = _Error()


class _Transcript(Transcript):
    def on_stdout(self, line: str) -> None:
        event = _Event.parse(line)
        part, tokens = event.part, event.part.tokens
        match event.type:
            case "step_start":
                self.on_session(event.session_id)
                self.on_reply()
                self.answer, self.finished = "", False
            case "text":
                self.extend_answer(f"{part.text}\n")
            case "tool_use":
                self.on_tool_call(part.tool, part.state.input)
            case "step_finish":
                sent = tokens.input + tokens.cache.read + tokens.cache.write
                self.add_usage(
                    usage_of(Tokens(sent, tokens.output + tokens.reasoning), cost_usd=part.cost)
                )
                self.finished = part.reason == "stop"
            case "error":
                self.error = ReportedError(
                    str(event.error),
                    code="authentication_error" * (event.error.name == "ProviderAuthError"),
                )

    def on_stderr(self, line: str) -> None:
        super().on_stderr(line)
        if found := _STREAM_ERROR.search(line):  # only its log shows that it is retrying
            self.on_retry(ReportedError(found[1]))


@dataclass(frozen=True)
class Opencode(AgentCli):
    program = "opencode"
    state = (
        ".cache/opencode",
        ".config/opencode",
        ".local/share/opencode",
        ".local/state/opencode",
    )
    state_variables = tuple(
        (f"XDG_{kind}_HOME", "opencode") for kind in ("CACHE", "CONFIG", "DATA", "STATE")
    )
    logins = ("auth.json", "mcp-auth.json")
    history = (
        *("log", "storage", "snapshot", "tool-output", "worktree", "locks"),
        *("prompt-history.jsonl", "*.db*"),
    )
    project_files = at_any_depth(
        *("AGENTS.md", "CLAUDE.md", "CONTEXT.md", "opencode.json", "opencode.jsonc"),
        *(".opencode/", ".claude/", ".agents/"),
    )
    keeps_sessions = True
    login_hint = "run `opencode auth login`, or set the provider's key"
    transcript = _Transcript

    async def probe(self, environment: Environment) -> None:
        available = await self._available_models(environment)
        if not available:
            raise self.login_error()
        if (model := self._model(environment)) not in available:
            raise EngineError("other", f"opencode has no model {model}; see `opencode models`")

    async def models(self, environment: Environment) -> list[str]:
        available, chosen = await self._available_models(environment), self._model(environment)
        # A long catalog is not ranked, so any pick from it would be arbitrary.
        listed = [name for name in available if name == chosen or len(available) <= _SHORT_CATALOG]
        return sorted(listed, key=lambda name: name != chosen)[:MAX_MODELS]

    async def launch(self, request: EngineRequest, environment: Environment) -> Launch:
        arguments = [
            "run",
            "--format=json",
            "--print-logs",
            "--log-level=ERROR",
            "--title=cyberine",  # or it spends a model call on one
            f"--dir={environment.cwd}",
            f"--model={self._model(environment)}",
            # A question about permission, which no one is there to answer, would end the run.
            f"--agent={_READ_ONLY_AGENT}" if request.read_only else "--auto",
            *self.args,
        ]
        env = self._variables(environment)
        if (directory := request.session_directory) is None:
            return Launch(arguments, env, request.prompt)
        environment.mount(directory, directory)
        env["OPENCODE_DB"] = str(database := directory / _DATABASE)
        if request.session:
            await in_thread(_move_session, database, request.session.id, environment.cwd)
            arguments.append(f"--session={request.session.id}")
        # After a kill, the latest messages are only in the write-ahead log.
        files = SessionFiles(directory=directory, needed=(_DATABASE, f"{_DATABASE}-wal"))
        return Launch(arguments, env, request.prompt, lambda _: files)

    def _model(self, environment: Environment) -> str:
        model = self.model or _user_settings(environment).model
        if "/" not in model:
            raise self.no_model_error()
        return model

    async def _available_models(self, environment: Environment) -> list[str]:
        """Return the chosen provider's models, or none if there is no login for it."""
        provider = self._model(environment).partition("/")[0]
        output = await self.query(environment, "models", env=self._variables(environment))
        if output.exit_code:
            raise EngineError("other", "`opencode models` fails; try it by hand")
        # It also lists a provider that the settings mention, whether or not it has its key.
        has_key = _keys(environment, provider) or '"apiKey"' in _settings_of(environment, provider)
        if needs_key(provider) and not has_key and not _has_stored_login(environment, provider):
            return []
        return [name for name in output.stdout.splitlines() if name.startswith(f"{provider}/")]

    def _variables(self, environment: Environment) -> dict[str, str]:
        return {
            **_keys(environment, provider=self._model(environment).partition("/")[0]),
            # A repository's settings can name another endpoint, and load plugins.
            "OPENCODE_DISABLE_PROJECT_CONFIG": "1",
            "OPENCODE_DISABLE_AUTOUPDATE": "1",
            # The user's database would list the session for every worktree of the project.
            "OPENCODE_DB": ":memory:",
            _INLINE_SETTINGS: json.dumps(_job_settings(environment)),
        }


def _move_session(database: Path, session_id: str, cwd: Path) -> None:
    """Point a session at this job's worktree. Despite `--dir`, it would work in its first one."""
    try:
        with closing(sqlite3.connect(database, isolation_level=None)) as connection:
            # An agent could write to this file, and a trigger could loop or undo the change.
            connection.set_progress_handler(lambda: 1, _MAX_SQL_STEPS)
            connection.execute("PRAGMA trusted_schema = OFF")
            connection.execute(
                "UPDATE session SET directory = ?, path = '', workspace_id = NULL", [str(cwd)]
            )
            found = connection.execute("SELECT directory FROM session WHERE id = ?", [session_id])
            is_moved = found.fetchall() == [(str(cwd),)]
    except (sqlite3.Error, UnicodeError) as error:
        raise EngineError("other", f"opencode's database cannot be changed: {error}") from None
    if not is_moved:
        raise EngineError("other", "opencode's database does not have it in this worktree")


def _user_settings(environment: Environment) -> _Settings:
    """Read the user's settings files. `opencode debug config` would log the keys in them."""
    config = home_path(environment, ".config", moved_by="XDG_CONFIG_HOME") / "opencode"
    names = ("opencode.json", "opencode.jsonc")
    files = [config / name for name in ("config.json", *names)]
    files.append(Path(environment.env.get("OPENCODE_CONFIG", "")))
    extras = [home_path(environment, ".opencode"), environment.env.get("OPENCODE_CONFIG_DIR")]
    files += [Path(extra, name) for extra in extras if extra for name in names]
    texts = [*map(read_or_empty, files), environment.env.get(_INLINE_SETTINGS, "")]
    return _Settings.model_validate(stack(*(jsonc_object(text) for text in texts)))


def _settings_of(environment: Environment, provider: str) -> str:
    return json.dumps(_user_settings(environment).provider.get(provider))


def _has_stored_login(environment: Environment, provider: str) -> bool:
    logins = home_path(environment, ".local/share", moved_by="XDG_DATA_HOME") / "opencode/auth.json"
    return provider in json_object(read_or_empty(logins))


def _keys(environment: Environment, provider: str) -> dict[str, str]:
    settings = _settings_of(environment, provider)
    files = re.findall(r"\{file:(~?/[^}]+)\}", settings)
    environment.expose(*(user_path(environment, name) for name in files))
    named = select_variables(environment, re.findall(r"\{env:(\w+)\}", settings))
    if _has_stored_login(environment, provider):
        return named
    definition = _Provider.parse(settings)
    named |= select_variables(environment, definition.env)
    # A provider under a name of the user's choosing reveals its cloud by the SDK that it loads.
    sdk = definition.npm.removeprefix("@ai-sdk/").partition("/")[0]
    uses_cloud = cloud_of(sdk) and '"apiKey"' not in settings
    return named | provider_credentials(environment, sdk if uses_cloud else provider)


def _as_table(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {"*": value}


def _project_rules(environment: Environment) -> list[_Rule]:
    """Collect the project's denials, and the exceptions that its most trusted settings make."""
    rules: list[_Rule] = []
    for root in project_roots(environment):
        layers = (jsonc_object(read_or_empty(root / name)) for name in _PROJECT_SETTINGS)
        settings = _Settings.model_validate(stack(*layers))
        found = [*settings.rules(), *settings.agent.get("build", _Agent()).rules()]
        earlier = set(rules)
        for rule in (rule for rule in found if rule not in earlier):
            is_exception = not earlier and any(denial.covers(rule) for denial in rules)
            if rule.action == "deny" or is_exception:
                rules.append(rule)
    return rules


def _read_only_rules(denials: Iterable[_Rule]) -> Iterator[_Rule]:
    yield _Rule("*", "*", "deny")
    rules = [_Rule("*", "*", "allow"), *denials]
    for tool in _READING_TOOLS:
        for rule in (rule for rule in rules if fnmatchcase(tool, rule.tool)):
            # A question would end the run.
            yield _Rule(tool, rule.pattern, "deny" if rule.action == "deny" else "allow")


def _permission(rules: Iterable[_Rule]) -> dict[str, dict[str, str]]:
    table: dict[str, dict[str, str]] = {}
    for tool, pattern, action in rules:
        table.setdefault(tool, {}).pop(pattern, None)  # a repeated rule takes the later place
        table[tool][pattern] = action
    return table


def _job_settings(environment: Environment) -> dict[str, Any]:
    inline = jsonc_object(environment.env.get(_INLINE_SETTINGS, ""))
    # Without the repository's settings, it does not load the repository's instructions either.
    instruction_files = ("AGENTS.md", "CLAUDE.md")
    instructions = [
        str(environment.cwd / name)
        for name in instruction_files
        if (environment.worktree / name).is_file()
    ][:1]
    project = _project_rules(environment)
    scratch = _Rule("external_directory", f"{environment.scratch}/*", "allow")
    # An agent's own permissions outrank the general ones. The built-in `plan` may run commands.
    reading = [*_read_only_rules([*_user_settings(environment).rules(), *project]), scratch]
    job: dict[str, Any] = {
        "snapshot": False,
        "instructions": [*_Settings.model_validate(inline).instructions, *instructions],
        "agent": {_READ_ONLY_AGENT: {"mode": "primary", "permission": _permission(reading)}},
    }
    if any(rule.covers(scratch) for rule in project):
        project.append(scratch)
    if project:
        job["permission"] = _permission(project)
    return stack(inline, job)
