"""Claude Code."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pydantic import Field

from cyberined.engines.base import EngineRequest, Environment, directory
from cyberined.engines.cli_engine import (
    AgentCli,
    Launch,
    LenientModel,
    Transcript,
    as_prose,
    known_usage,
    plain_json,
    project_roots,
    strings,
    text_of,
)
from cyberined.engines.providers import cloud_of, keys_named, provider_credentials
from cyberined.model.engine import Usage

# A repository's settings can name another endpoint, add hooks and start MCP servers.
_OWN_SETTINGS_ONLY = "--setting-sources=user"
# Unlike the flag that bypasses permissions, these also work for root.
_WORKER = ("--permission-mode=acceptEdits", "--allowedTools=Bash")
_READER = ("--permission-mode=dontAsk", "--tools=Read,Grep,Glob", "--strict-mcp-config")

_PROJECT_SETTINGS = (".claude/settings.json", ".claude/settings.local.json")
_MANAGED_DIRECTORIES = (Path("/etc/claude-code"), Path("/Library/Application Support/ClaudeCode"))
_PATH_RULE = re.compile(r"(Read|Edit|Write|MultiEdit|NotebookEdit|Glob|Grep)\((.+)\)")
# Nobody sets these but for claude to use them.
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


class _Permissions(LenientModel):
    deny: tuple[object, ...] = ()
    ask: tuple[object, ...] = ()


class _Settings(LenientModel):
    env: dict[str, object] = Field(default_factory=dict)
    permissions: _Permissions = _Permissions()

    @property
    def refused(self) -> list[str]:
        """The `ask` rules count too, since nobody is there to answer."""
        return strings([*self.permissions.deny, *self.permissions.ask])


class _Status(LenientModel):
    logged_in: bool = Field(default=False, alias="loggedIn")
    provider: str = Field(default="", alias="apiProvider")


class _Tokens(LenientModel):
    input_tokens: int = 0
    cache_creation_input_tokens: int = 0
    cache_read_input_tokens: int = 0
    output_tokens: int = 0

    def usage(self, cost_usd: float = 0) -> Usage:
        cached = self.cache_creation_input_tokens + self.cache_read_input_tokens
        return known_usage(self.input_tokens + cached, self.output_tokens, cost_usd)


class _Block(LenientModel):
    type: str = ""
    name: str = ""
    input: dict[str, Any] = Field(default_factory=dict)


class _Message(LenientModel):
    id: str = ""
    content: tuple[_Block, ...] = ()
    usage: _Tokens = _Tokens()


class _Window(LenientModel):
    status: str = ""
    resets_at: int = Field(default=0, alias="resetsAt")


class _Event(LenientModel):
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
    state = (".claude", ".claude.json", ".config/anthropic")
    state_variables = (("CLAUDE_CONFIG_DIR", ""), ("ANTHROPIC_CONFIG_DIR", ""))
    logins = (".credentials.json", "credentials/*.json")
    history = (
        *("projects", "sessions", "history.jsonl", "file-history", "shell-snapshots"),
        *("session-env", "backups", "debug", "ide", "paste-cache", "plans", "tasks", "todos"),
    )
    login_remedy = "run `claude auth login`, or set ANTHROPIC_API_KEY"
    transcript = _Transcript

    async def probe(self, environment: Environment) -> None:
        await self._credentials(environment)

    async def models(self, environment: Environment) -> list[str]:
        return ["opus", "sonnet", "haiku"]

    async def launch(self, job_request: EngineRequest, environment: Environment) -> Launch:
        arguments = [
            "--print",
            "--output-format=stream-json",
            "--verbose",
            "--no-session-persistence",
            _OWN_SETTINGS_ONLY,
            f"--add-dir={environment.scratch}",
            *(_READER if job_request.read_only else _WORKER),
            *self.model_option,
        ]
        # Without the repository's settings, it does not load the repository's instructions either.
        if (environment.worktree / "CLAUDE.md").is_file():
            arguments.append(f"--append-system-prompt-file={environment.cwd / 'CLAUDE.md'}")
        if job_request.schema:
            arguments.append(f"--json-schema={json.dumps(dict(job_request.schema))}")
        if rules := _deny_rules(environment):
            arguments.append(f"--settings={json.dumps({'permissions': {'deny': rules}})}")
        env = _own_session(environment) | await self._credentials(environment)
        return Launch(arguments, env, as_prose(job_request.prompt))

    async def _credentials(self, environment: Environment) -> dict[str, str]:
        """Choose the credentials that claude gets, and expose its cloud's files if it uses one."""
        configured = _configured_variables(environment)
        env = {**environment.env, **configured}
        passed = keys_named(environment, _ALWAYS_PASSED)
        subscription = keys_named(environment, ["CLAUDE_CODE_OAUTH_TOKEN"])
        api_key = keys_named(environment, ["ANTHROPIC_API_KEY", "ANTHROPIC_IDENTITY_TOKEN"])
        printed = await self.ask(
            environment,
            _OWN_SETTINGS_ONLY,
            "auth",
            "status",
            env=_own_session(environment) | subscription,
        )
        status = _Status.parse(printed.stdout)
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
        raise self.logged_out()


def _own_session(environment: Environment) -> dict[str, str]:
    """Detach claude from a Claude Code session that cyberine may have been started in."""
    temporary = environment.scratch / "claude-tmp"
    temporary.mkdir(mode=0o700, exist_ok=True)
    # claude takes an empty variable for an unset one.
    outer = dict.fromkeys(filter(_OUTER_SESSION.fullmatch, environment.env), "")
    return {**outer, "CLAUDE_CODE_TMPDIR": str(temporary)}


def _read_settings(path: Path) -> _Settings:
    return _Settings.parse(plain_json(text_of(path)))


def _user_settings(environment: Environment) -> list[_Settings]:
    """Read the settings that no repository controls. Later ones win."""
    paths = [
        directory(environment, moved_by="CLAUDE_CONFIG_DIR") / ".claude.json",
        directory(environment, ".claude", moved_by="CLAUDE_CONFIG_DIR") / "settings.json",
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
    """Whether a gateway in front of the cloud signs the requests."""
    name = re.sub(r"(?=[A-Z])", "_", provider).upper()
    return env.get(f"CLAUDE_CODE_SKIP_{name}_AUTH", "").lower() in ("1", "true", "yes", "on")


def _deny_rules(environment: Environment) -> list[str]:
    """Collect the project's deny rules, which claude drops with the rest of its settings."""
    trusted, *others = (
        [rule for name in _PROJECT_SETTINGS for rule in _read_settings(root / name).refused]
        for root in project_roots(environment)
    )
    # `Read(!file)` makes an exception to the rules before it, so a result may not add one.
    added = [rule for rules in others for rule in rules if "(!" not in rule and rule not in trusted]
    rules = [_anchored(environment, rule) for rule in (*trusted, *added)]
    own = [rule for settings in _user_settings(environment) for rule in settings.refused]
    return [
        *rules,
        *filter(None, (_moved_to_worktree(environment, rule) for rule in (*own, *rules))),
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
    pattern = f"/{directory(environment)}{found[2][1:]}" if found[2].startswith("~/") else found[2]
    if not pattern.startswith(f"/{environment.checkout}/"):
        return None
    within = pattern.removeprefix(f"/{environment.checkout}")
    return f"{found[1]}({_absolute_pattern(environment.cwd)}{within})"


def _absolute_pattern(directory: Path) -> str:
    return "/" + re.sub(r"[][*?\\]", r"\\\g<0>", str(directory))
