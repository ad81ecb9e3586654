"""Claude Code."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pydantic import Field

from cyberined.engines.base import EngineError, EngineRequest, Environment, SessionFiles, home_path
from cyberined.engines.cli_engine import AgentCli, Launch, at_any_depth, escape_prompt, only_file
from cyberined.engines.failures import ReportedError
from cyberined.engines.prices import Tokens, usage_of
from cyberined.engines.providers import cloud_of, provider_credentials, select_variables
from cyberined.engines.settings_files import (
    LenientModel,
    PermissionRules,
    jsonc_object,
    project_roots,
    read_or_empty,
)
from cyberined.engines.transcript import Transcript
from cyberined.model.engine import Usage

# A repository's settings can name another endpoint, add hooks and start MCP servers.
_USER_SETTINGS_ONLY = "--setting-sources=user"
# Unlike the flag that bypasses permissions, these also work for root.
_EDIT_OPTIONS = ("--permission-mode=acceptEdits", "--allowedTools=Bash")
_READ_ONLY_OPTIONS = ("--permission-mode=dontAsk", "--tools=Read,Grep,Glob", "--strict-mcp-config")

_PROJECT_SETTINGS = (".claude/settings.json", ".claude/settings.local.json")
_MANAGED_DIRECTORIES = (Path("/etc/claude-code"), Path("/Library/Application Support/ClaudeCode"))
_PATH_RULE = re.compile(r"(Read|Edit|Write|MultiEdit|NotebookEdit|Glob|Grep)\((.+)\)")
# Only claude uses these, so a user who sets one means it for claude.
_ALWAYS_PASSED = (
    "ANTHROPIC_AUTH_TOKEN",
    "ANTHROPIC_CUSTOM_HEADERS",
    "CLAUDE_CODE_CLIENT_KEY_PASSPHRASE",
)
# What a Claude Code session tells its commands about itself: its id, sockets and files.
_OUTER_SESSION = re.compile(
    r"CLAUDECODE|CLAUDE_(PID|ENV_FILE|JOB_DIR|PROJECT_DIR)|CLAUDE_\w+_FILE_DESCRIPTOR"
    r"|CLAUDE_CODE_(ENTRYPOINT|EXECPATH|SSE_PORT|DIAGNOSTICS_FILE|SESSION_(ID|ATTENDED))"
    r"|CLAUDE_CODE_(CHILD|MESSAGING|STARTER)_\w+"
)


class _Settings(LenientModel):
    env: dict[str, object] = Field(default_factory=dict)
    permissions: PermissionRules = PermissionRules()


class _Status(LenientModel):
    logged_in: bool = Field(default=False, alias="loggedIn")
    provider: str = Field(default="", alias="apiProvider")


class _Tokens(LenientModel):
    input_tokens: int = 0
    cache_creation_input_tokens: int = 0
    cache_read_input_tokens: int = 0
    output_tokens: int = 0

    def usage(self) -> Usage:
        cached = self.cache_creation_input_tokens + self.cache_read_input_tokens
        return usage_of(Tokens(self.input_tokens + cached, self.output_tokens))


class _Block(LenientModel):
    type: str = ""
    name: str = ""
    input: dict[str, Any] = Field(default_factory=dict)


class _Message(LenientModel):
    id: str = ""
    content: tuple[_Block, ...] = ()
    usage: _Tokens = _Tokens()


class _RateLimit(LenientModel):
    status: str = ""
    resets_at: int = Field(default=0, alias="resetsAt")


class _Event(LenientModel):
    type: str = ""
    subtype: str = ""
    session_id: str = ""
    cwd: str = ""
    message: _Message = _Message()
    error: str = ""
    error_status: int = 0
    rate_limit_info: _RateLimit = _RateLimit()
    is_error: bool = True
    api_error_status: int = 0
    result: str = ""
    structured_output: Any = None
    usage: _Tokens = _Tokens()
    total_cost_usd: float = 0


class _Transcript(Transcript):
    _last_message_id = ""

    def on_stdout(self, line: str) -> None:
        event = _Event.parse(line)
        if event.type == "assistant":
            if not event.error:  # it words an API error as a message of the model's
                self.on_reply()
            self._on_message(event.message)
        elif event.subtype == "init":
            self._on_init(event)
        elif event.subtype == "api_retry":
            self.on_retry(ReportedError(event.error, event.error_status, event.error))
        elif event.type == "rate_limit_event":
            self._on_rate_limit(event.rate_limit_info)
        elif event.type == "result":
            self._on_result(event)

    def _on_init(self, event: _Event) -> None:
        # It returns to a worktree that the agent entered by itself in an earlier turn.
        is_resuming = self._earlier and not self._has_replied
        if is_resuming and Path(event.cwd) != self._environment.cwd.resolve():
            raise EngineError("other", f"claude would go on in {event.cwd}")
        self.on_session(event.session_id)

    def _on_message(self, message: _Message) -> None:
        # Each block of a message comes as an event of its own, with the same usage.
        if message.id != self._last_message_id:
            self._last_message_id = message.id
            self.add_usage(message.usage.usage())
        for block in message.content:
            if block.type == "tool_use":
                self.on_tool_call(block.name, block.input)

    def _on_rate_limit(self, rate_limit: _RateLimit) -> None:
        if rate_limit.status == "rejected" and rate_limit.resets_at:
            with suppress(OverflowError, ValueError):
                self.resets_at = datetime.fromtimestamp(rate_limit.resets_at, UTC)

    def _on_result(self, event: _Event) -> None:
        cost = self.share_of(Usage(cost_usd=event.total_cost_usd or None))
        self.set_usage(event.usage.usage() + cost)
        structured = event.structured_output
        self.answer = event.result if structured is None else json.dumps(structured)
        self.finished = True
        if event.is_error:  # `subtype` says "success" even after an API error
            message = event.result or event.subtype or "failed"
            self.error = ReportedError(message, event.api_error_status)


@dataclass(frozen=True)
class Claude(AgentCli):
    program = "claude"
    state = (".claude", ".claude.json", ".config/anthropic")
    state_variables = (("CLAUDE_CONFIG_DIR", ""), ("ANTHROPIC_CONFIG_DIR", ""))
    logins = (".credentials.json", "credentials/*.json")
    history = (
        *("projects", "sessions", "history.jsonl", "file-history", "shell-snapshots"),
        *("session-env", "backups", "debug", "ide", "paste-cache", "plans", "tasks", "todos"),
    )
    project_files = (
        ".mcp.json",
        *at_any_depth("CLAUDE.md", "CLAUDE.local.md", "AGENTS.md", ".claude/"),
    )
    keeps_sessions = True
    login_hint = "run `claude auth login`, or set ANTHROPIC_API_KEY"
    transcript = _Transcript

    async def probe(self, environment: Environment) -> None:
        await self._credentials(environment)

    async def models(self, environment: Environment) -> list[str]:
        return ["opus", "sonnet", "haiku"]

    async def launch(self, request: EngineRequest, environment: Environment) -> Launch:
        session_options, session_files = _session(request, environment)
        arguments = [
            "--print",
            "--output-format=stream-json",
            "--verbose",
            *session_options,
            _USER_SETTINGS_ONLY,
            f"--add-dir={environment.scratch}",
            *(_READ_ONLY_OPTIONS if request.read_only else _EDIT_OPTIONS),
            *self.user_options,
        ]
        # Without the repository's settings, it does not load the repository's instructions either.
        if (environment.worktree / "CLAUDE.md").is_file():
            arguments.append(f"--append-system-prompt-file={environment.cwd / 'CLAUDE.md'}")
        if request.schema:
            arguments.append(f"--json-schema={json.dumps(dict(request.schema))}")
        if rules := _deny_rules(environment):
            arguments.append(f"--settings={json.dumps({'permissions': {'deny': rules}})}")
        env = _detached_session_env(environment) | await self._credentials(environment)
        return Launch(arguments, env, escape_prompt(request.prompt), session_files)

    async def _credentials(self, environment: Environment) -> dict[str, str]:
        """Choose the credentials that claude gets, and expose its cloud's files if it uses one."""
        configured = _configured_variables(environment)
        env = {**environment.env, **configured}
        passed = select_variables(environment, _ALWAYS_PASSED)
        subscription = select_variables(environment, ["CLAUDE_CODE_OAUTH_TOKEN"])
        api_key = select_variables(environment, ["ANTHROPIC_API_KEY", "ANTHROPIC_IDENTITY_TOKEN"])
        output = await self.query(
            environment,
            _USER_SETTINGS_ONLY,
            "auth",
            "status",
            env=_detached_session_env(environment) | subscription,
        )
        status = _Status.parse(output.stdout)
        if cloud_of(status.provider):
            if _skips_cloud_login(env, status.provider):
                return passed
            return passed | provider_credentials(environment, status.provider, configured)
        has_token = "ANTHROPIC_AUTH_TOKEN" in passed
        if _is_gateway(env.get("ANTHROPIC_BASE_URL", "")) and (api_key or has_token):
            return passed | api_key
        # An API key silently overrides a subscription, so it is the last resort.
        if status.logged_in:
            return passed | subscription
        if api_key or has_token:
            return passed | api_key
        raise self.login_error()


def _session(
    request: EngineRequest, environment: Environment
) -> tuple[list[str], Callable[[str], SessionFiles] | None]:
    """Return the options that keep or continue a session, and where its files will be."""
    if (directory := request.session_directory) is None:
        return ["--no-session-persistence"], None
    if request.session:
        # Given a path, it appends to that file, and writes none in the user's home.
        environment.mount(directory, directory)
        files = SessionFiles(directory=directory, needed=("*.jsonl",))
        return [f"--resume={only_file(directory, '*.jsonl')}"], lambda _: files
    home = home_path(environment, ".claude", moved_by="CLAUDE_CONFIG_DIR")
    projects = environment.mount(directory, home / "projects")
    return [], lambda name: SessionFiles(
        directory=projects, needed=(f"*/{name}.jsonl",), others=(f"*/{name}",)
    )


def _detached_session_env(environment: Environment) -> dict[str, str]:
    """Detach claude from a Claude Code session that cyberine may have been started in."""
    temporary = environment.scratch / "claude-tmp"
    temporary.mkdir(mode=0o700, exist_ok=True)
    # claude takes an empty variable for an unset one.
    outer = dict.fromkeys(filter(_OUTER_SESSION.fullmatch, environment.env), "")
    return {**outer, "CLAUDE_CODE_TMPDIR": str(temporary)}


def _read_settings(path: Path) -> _Settings:
    return _Settings.model_validate(jsonc_object(read_or_empty(path)))


def _user_settings(environment: Environment) -> list[_Settings]:
    """Read the settings that no repository controls. Later ones win."""
    paths = [
        home_path(environment, moved_by="CLAUDE_CONFIG_DIR") / ".claude.json",
        home_path(environment, ".claude", moved_by="CLAUDE_CONFIG_DIR") / "settings.json",
    ]
    for managed in _MANAGED_DIRECTORIES:
        paths.append(managed / "managed-settings.json")
        paths += sorted(managed.glob("managed-settings.d/*.json"))
    return [_read_settings(path) for path in paths]


def _configured_variables(environment: Environment) -> dict[str, str]:
    layers = _user_settings(environment)
    return {name: str(value) for settings in layers for name, value in settings.env.items()}


def _is_gateway(base_url: str) -> bool:
    try:
        return bool(base_url) and urlsplit(base_url).hostname != "api.anthropic.com"
    except ValueError:
        return True


def _skips_cloud_login(env: Mapping[str, str], provider: str) -> bool:
    """Return whether a gateway in front of the cloud signs the requests."""
    name = re.sub(r"(?=[A-Z])", "_", provider).upper()
    return env.get(f"CLAUDE_CODE_SKIP_{name}_AUTH", "").lower() in ("1", "true", "yes", "on")


def _deny_rules(environment: Environment) -> list[str]:
    """Collect the project's deny rules, which claude drops with the rest of its settings."""
    trusted, *others = (
        [
            rule
            for name in _PROJECT_SETTINGS
            for rule in _read_settings(root / name).permissions.denied
        ]
        for root in project_roots(environment)
    )
    # `Read(!file)` makes an exception to the rules before it, so a result may not add one.
    added = [rule for rules in others for rule in rules if "(!" not in rule and rule not in trusted]
    rules = [_anchored(environment, rule) for rule in (*trusted, *added)]
    user_rules = [rule for user in _user_settings(environment) for rule in user.permissions.denied]
    return [
        *rules,
        *filter(None, (_moved_to_worktree(environment, rule) for rule in (*user_rules, *rules))),
    ]


def _anchored(environment: Environment, rule: str) -> str:
    """Spell out a `/path` rule, which means the project's root only in the project's own file."""
    found = _PATH_RULE.fullmatch(rule)
    if found and found[2].startswith("/") and not found[2].startswith("//"):
        return f"{found[1]}({_absolute_pattern(environment.cwd)}{found[2]})"
    return rule


def _moved_to_worktree(environment: Environment, rule: str) -> str | None:
    """Restate a rule that names the checkout by its full path, for a job that runs elsewhere."""
    found = _PATH_RULE.fullmatch(rule)
    if not found or environment.checkout in (None, environment.cwd):
        return None
    pattern = f"/{home_path(environment)}{found[2][1:]}" if found[2].startswith("~/") else found[2]
    if not pattern.startswith(f"/{environment.checkout}/"):
        return None
    within = pattern.removeprefix(f"/{environment.checkout}")
    return f"{found[1]}({_absolute_pattern(environment.cwd)}{within})"


def _absolute_pattern(directory: Path) -> str:
    return "/" + re.sub(r"[][*?\\]", r"\\\g<0>", str(directory))
