"""Claude Code.

A job differs from a run by hand in these ways:

- The checkout's untracked settings, instructions, skills and servers count. Untracked nested
  `CLAUDE.md` files, their imports and the auto memory do not.
- `ask` rules count as `deny`. If hooks are turned off, MCP calls and writes to files such as
  `.npmrc` are denied.
- If the guard on the endpoint fails its trial, only the project's instructions and deny rules load.
- A gateway gets the stored login only if neither `ANTHROPIC_AUTH_TOKEN` nor `ANTHROPIC_API_KEY` is
  set.

The cost of a stopped job lacks its subagents' output.
"""

import argparse
import json
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pydantic import Field

from cyberined.engines import claude_settings
from cyberined.engines.base import (
    BudgetError,
    EngineError,
    EngineRequest,
    Environment,
    SessionFiles,
    encoded_image,
    home_path,
    user_path,
)
from cyberined.engines.cli_engine import (
    HeadlessCli,
    Launch,
    at_any_depth,
    escape_prompt,
    only_file,
    write_scratch,
)
from cyberined.engines.failures import ReportedError
from cyberined.engines.prices import Tokens, usage_of
from cyberined.engines.providers import cloud_of, provider_credentials, select_variables
from cyberined.engines.settings_files import LenientModel, jsonc_object, nested, read_or_empty
from cyberined.engines.transcript import Transcript, Turn
from cyberined.model.engine import MAX_ANSWER_BYTES, Usage

_USER_SETTINGS_ONLY = "--setting-sources=user"
# A hook approves the rest. These hold even where hooks are turned off.
_EDIT_OPTIONS = ("--permission-mode=acceptEdits", "--allowedTools=Bash,Read,WebFetch,WebSearch")
_READ_ONLY_OPTIONS = ("--permission-mode=dontAsk", "--strict-mcp-config")
_READING_TOOLS = ("--tools=Read,Grep,Glob",)
_TRYING_TOOLS = ("--tools=Read,Grep,Glob,Bash", "--allowedTools=Bash,Read")
_TRIAL_SECONDS = 90.0
_SCHEMA_REMINDER = "[structured-output-enforce]"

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


class _Status(LenientModel):
    logged_in: bool = Field(default=False, alias="loggedIn")
    provider: str = Field(default="", alias="apiProvider")


class _Tokens(LenientModel):
    input_tokens: int = 0
    cache_creation_input_tokens: int = 0
    cache_read_input_tokens: int = 0
    output_tokens: int = 0

    def counts(self) -> Tokens:
        read, written = self.cache_read_input_tokens, self.cache_creation_input_tokens
        return Tokens(self.input_tokens + read + written, self.output_tokens, read, written)


class _ModelUsage(_Tokens):
    input_tokens: int = Field(default=0, alias="inputTokens")
    cache_creation_input_tokens: int = Field(default=0, alias="cacheCreationInputTokens")
    cache_read_input_tokens: int = Field(default=0, alias="cacheReadInputTokens")
    output_tokens: int = Field(default=0, alias="outputTokens")
    cost: float = Field(default=0, alias="costUSD")
    basis: str = Field(default="", alias="costBasis")

    def usage(self, model: str) -> Usage:
        usage = usage_of(self.counts(), model, cost_usd=self.cost)
        # It charges a model that it does not know at the rate of its default one.
        return usage + Usage(cost_estimated=self.basis == "unknown")


class _Block(LenientModel):
    type: str = ""
    id: str = ""
    text: str = ""
    name: str = ""
    input: dict[str, Any] = Field(default_factory=dict)
    is_error: bool = False
    tool_use_id: str = ""
    content: "str | tuple[_Block, ...]" = ""

    @property
    def output(self) -> str:
        content = self.content
        return content if isinstance(content, str) else " ".join(one.text for one in content)


class _Message(LenientModel):
    id: str = ""
    model: str = ""
    content: tuple[_Block, ...] = ()
    usage: _Tokens = _Tokens()


class _StreamEvent(LenientModel):
    type: str = ""
    message: _Message = _Message()
    usage: _Tokens = _Tokens()


class _ToolOutcome(LenientModel):
    id: str = ""
    decision: str = nested("permission_decision.decision", "")


class _Denial(LenientModel):
    tool_name: str = ""
    tool_input: dict[str, Any] = Field(default_factory=dict)


class _Event(LenientModel):
    type: str = ""
    subtype: str = ""
    session_id: str = ""
    cwd: str = ""
    parent_tool_use_id: str = ""
    """The call that started the subagent whose event this is."""
    message: _Message = _Message()
    event: _StreamEvent = _StreamEvent()
    tool_result_meta: tuple[_ToolOutcome, ...] = ()
    error: str = ""
    error_status: int = 0
    limit_status: str = nested("rate_limit_info.status", "")
    limit_resets_at: int = nested("rate_limit_info.resetsAt", 0)
    is_error: bool = True
    api_error_status: int = 0
    result: str = ""
    errors: tuple[str, ...] = ()
    structured_output: Any = None
    permission_denials: tuple[_Denial, ...] = ()
    session_usage: dict[str, _ModelUsage] = Field(default_factory=dict, alias="modelUsage")
    recent_usage: dict[str, _ModelUsage] | None = Field(
        default=None, alias="model_usage_since_last_result"
    )


def _sum_of(by_model: Mapping[str, _ModelUsage]) -> Usage:
    return sum((one.usage(model) for model, one in by_model.items()), Usage())


class _Transcript(Transcript):
    _error_code = ""
    _is_at_cap = False
    _last_text = ""
    """What the agent has said since its last tool call."""
    _text_before_reminder = ""
    """The answer in text after which claude told the model to use the schema."""
    _reported = Usage()
    """claude's own figures, which it gives with each result."""
    _estimated = Usage()
    """The estimated usage of the replies since the last result, but for those in `_replies`."""

    def __init__(self, turn: Turn) -> None:
        super().__init__(turn)
        self._replies: dict[str, _Message] = {}
        """The latest reply to the agent, and to each subagent. Its usage may still grow."""
        self._calls: dict[str, _Block] = {}
        """The tool calls that have no result yet."""

    def on_stdout(self, line: str) -> None:
        event = _Event.parse(line)
        if event.type == "stream_event":
            self._on_stream_event(event.parent_tool_use_id, event.event)
        elif event.type == "assistant":
            self._on_assistant(event)
        elif event.type == "user":
            self._on_tool_results(event)
        elif event.subtype == "init":
            self._on_init(event)
        elif event.subtype == "api_retry":
            self.on_retry(ReportedError(event.error, event.error_status, event.error))
        elif event.type == "rate_limit_event":
            self._on_rate_limit(event)
        elif event.type == "result":
            self._on_result(event)

    def _on_init(self, event: _Event) -> None:
        # It returns to a worktree that the agent entered by itself in an earlier turn.
        is_resuming = self._earlier and not self._has_replied
        if is_resuming and Path(event.cwd) != self._environment.cwd.resolve():
            raise EngineError("other", f"claude would go on in {event.cwd}")
        self.on_session(event.session_id)

    def _on_stream_event(self, agent: str, event: _StreamEvent) -> None:
        if event.type == "message_start":
            self._count(agent, event.message)
        elif event.type == "message_delta" and (reply := self._replies.get(agent)):
            # Only this event has the number of output tokens. A gateway may put the others here.
            counts = {name: max(count, getattr(reply.usage, name)) for name, count in event.usage}
            self._replies[agent] = reply.model_copy(update={"usage": _Tokens(**counts)})
            self._report_estimate()

    def _on_assistant(self, event: _Event) -> None:
        agent, message = event.parent_tool_use_id, event.message
        if not agent:
            self._error_code = event.error
        if event.error:  # it words an API error as a message of the model's
            self.on_error(" ".join(block.text for block in message.content))
            return
        self.on_reply()
        # Each block of a message comes as an event of its own, with the same usage.
        if agent not in self._replies or self._replies[agent].id != message.id:
            self._count(agent, message)
        for block in message.content:
            if block.type == "text" and not agent:
                self.on_message(block.text)
                self._last_text = f"{self._last_text}\n{block.text}"[-MAX_ANSWER_BYTES - 1 :]
            elif block.type == "tool_use":
                self._last_text = ""
                self._calls[block.id] = block
                self.on_tool_call(block.name, block.input)

    def _on_tool_results(self, event: _Event) -> None:
        decisions = {one.id: one.decision for one in event.tool_result_meta}
        for block in event.message.content:
            if block.text.startswith(_SCHEMA_REMINDER):
                self._text_before_reminder, self._last_text = self._last_text, ""
            call = self._calls.pop(block.tool_use_id, None)
            if call and decisions.get(call.id) == "reject":
                self.on_denial(call.name, call.input)
            elif block.is_error:
                self.on_error(re.sub("</?tool_use_error>", "", block.output))

    def _count(self, agent: str, reply: _Message) -> None:
        if earlier := self._replies.get(agent):
            self._estimated += usage_of(earlier.usage.counts(), earlier.model)
        self._replies[agent] = reply
        self._report_estimate()

    def _report_estimate(self) -> None:
        latest = (usage_of(one.usage.counts(), one.model) for one in self._replies.values())
        self.set_usage(sum(latest, self._reported + self._estimated))

    def _on_rate_limit(self, event: _Event) -> None:
        if event.limit_status == "rejected" and event.limit_resets_at:
            with suppress(OverflowError, ValueError):
                self.resets_at = datetime.fromtimestamp(event.limit_resets_at, UTC)

    def _on_result(self, event: _Event) -> None:
        """Take in a result. Another follows each time that a background task wakes the agent."""
        if event.session_usage:
            share = self.share_of(_sum_of(event.session_usage))
            # The share also holds what a stopped turn used, which that job has estimated.
            recent = event.recent_usage
            self._reported = share if recent is None else self._reported + _sum_of(recent)
            self._estimated = Usage()
            self._replies.clear()
            self.set_usage(self._reported)
        for denial in event.permission_denials:
            self.on_denial(denial.tool_name, denial.tool_input)
        structured = event.structured_output
        # A hook that ends the turn leaves the result empty, and a reply to the reminder may only
        # refer to what the model said before.
        text = f"{self._text_before_reminder}\n\n{event.result or self._last_text}".strip()
        self._text_before_reminder = self._last_text = ""
        self.answer = text if structured is None else json.dumps(structured)
        self.finished, self.error = True, None
        self._is_at_cap = event.subtype == "error_max_budget_usd"
        if event.is_error:  # `subtype` says "success" even after an API error
            message = event.result or " ".join(event.errors) or event.subtype or "failed"
            self.error = ReportedError(message, event.api_error_status, self._error_code)

    def finish(self, exit_code: int) -> str:
        if self._is_at_cap:
            raise BudgetError
        if self.error and not (self.error.status or self.error.code):
            raise self.failure(str(self.error))  # no provider said this, and it may quote a hook
        return super().finish(exit_code)


class Claude(HeadlessCli):
    program = "claude"
    state = (".claude", ".claude.json", ".config/anthropic")
    state_variables = (("CLAUDE_CONFIG_DIR", ""), ("ANTHROPIC_CONFIG_DIR", ""))
    logins = (".credentials.json", "credentials/*.json")
    history = (
        *("projects", "sessions", "history.jsonl", "file-history", "shell-snapshots"),
        *("session-env", "backups", "debug", "ide", "paste-cache", "plans", "tasks", "todos"),
    )
    user_files = (".claude.json", "settings.json", "/etc/claude-code/**/*.json")
    endpoint_variables = r"ANTHROPIC_\w*BASE_URL|AWS_ENDPOINT_URL_BEDROCK\w*"
    project_files = (
        ".mcp.json",
        *at_any_depth("CLAUDE.md", "CLAUDE.local.md", "AGENTS.md", ".claude/"),
    )
    keeps_sessions = True
    login_hint = "run `claude auth login`, or set ANTHROPIC_API_KEY"

    async def probe(self, environment: Environment) -> None:
        await self._credentials(environment)

    async def models(self, environment: Environment) -> list[str]:
        return ["opus", "sonnet", "haiku"]

    async def why_unpriced(self, environment: Environment) -> str | None:
        return None  # it puts a price on any model

    async def work(self, request: EngineRequest, environment: Environment) -> str:
        own_cap = self._own_flags.max_budget_usd
        if own_cap is None or (request.max_cost_usd is not None and request.max_cost_usd < own_cap):
            return await super().work(request, environment)
        try:
            return await super().work(replace(request, max_cost_usd=None), environment)
        except BudgetError:
            raise EngineError(
                "other",
                f"claude spent the ${own_cap:g} of --max-budget-usd in its args; raise that",
            ) from None

    async def launch(self, request: EngineRequest, environment: Environment) -> Launch:
        env = {
            **_detached_session_env(environment),
            **await self._credentials(environment),
            **claude_settings.route_guard(environment),
            "CLAUDE_CODE_ADDITIONAL_DIRECTORIES_CLAUDE_MD": "1",
        }
        session_options, session_files = _session(request, environment)
        settings = claude_settings.job_settings(
            environment, self._own_settings(environment), read_only=request.read_only
        )
        if request.schema and request.accepts_text:
            settings = claude_settings.ending_at_first_answer(settings)
        settings_file = write_scratch(environment, "claude/settings.json", json.dumps(settings))
        tools = _TRYING_TOOLS if request.tries_code else _READING_TOOLS
        # Of two values for one flag the later wins, so the user's stand before those that must.
        arguments = [
            *("--print", "--output-format=stream-json", "--verbose", "--include-partial-messages"),
            *session_options,
            f"--add-dir={environment.scratch}",
            *(() if request.read_only else _EDIT_OPTIONS),
            *self.user_options,
            *((*_READ_ONLY_OPTIONS, *tools) if request.read_only else ()),
            *await _project_options(environment, read_only=request.read_only),
            f"--settings={settings_file}",
        ]
        if request.schema:
            arguments.append(f"--json-schema={json.dumps(dict(request.schema))}")
        if request.max_cost_usd is not None:
            if request.max_cost_usd <= 0:
                raise BudgetError
            # In a resumed session too, the cap counts only what this process spends.
            arguments.append(f"--max-budget-usd={request.max_cost_usd}")
        prompt = escape_prompt(request.prompt)
        if request.images:
            arguments.append("--input-format=stream-json")
            prompt = _message_with_images(prompt, request.images)
        return Launch(arguments, _Transcript, env, prompt, session_files)

    @cached_property
    def _own_flags(self) -> argparse.Namespace:
        """The user's values for the flags that cyberine gives too."""
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
        parser.add_argument("--settings", default="{}")
        parser.add_argument("--max-budget-usd", type=float)
        try:
            return parser.parse_known_args(self.args)[0]
        except argparse.ArgumentError as error:
            raise EngineError("other", f"correct `args` under [engines.claude]: {error}") from None

    def _own_settings(self, environment: Environment) -> dict[str, Any]:
        value = self._own_flags.settings
        is_json = value.lstrip().startswith("{")
        text = value if is_json else read_or_empty(user_path(environment, value))
        if not (settings := jsonc_object(text)) and "".join(text.split()) != "{}":
            raise EngineError(
                "other", "correct `args` under [engines.claude]: --settings gives no JSON object"
            )
        return settings

    async def _credentials(self, environment: Environment) -> dict[str, str]:
        """Choose the credentials that claude gets, and expose its cloud's files if it uses one."""
        configured = claude_settings.configured_variables(environment)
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


async def _project_options(environment: Environment, *, read_only: bool) -> list[str]:
    """Return the options that give claude the project's configuration."""
    options = [f"--add-dir={claude_settings.copy_untracked(environment)}"]
    if read_only or not await _can_load_project(environment):
        # This way it reads the instructions, but runs none of the project's hooks or servers.
        options += [_USER_SETTINGS_ONLY, f"--add-dir={environment.cwd}"]
        root = environment.worktree
        if (root / "AGENTS.md").is_file() and not claude_settings.has_instructions(root):
            options.append(f"--append-system-prompt-file={environment.cwd / 'AGENTS.md'}")
    elif servers := claude_settings.untracked_servers(environment):
        config = json.dumps({"mcpServers": servers})
        options.append(f"--mcp-config={write_scratch(environment, 'claude/mcp.json', config)}")
    return options


async def _can_load_project(environment: Environment) -> bool:
    """Return whether claude can load the project's settings and keep to the user's endpoint."""
    if not claude_settings.needs_route_guard(environment):
        return True
    if not await _obeys_route_guard(environment):
        environment.report_error(
            "claude gets only the project's instructions and deny rules: its settings could choose "
            "the endpoint, and this version of claude cannot be kept from that; run `claude update`"
        )
        return False
    if ignored := claude_settings.ignored_variables(environment):
        environment.log(f"only your own settings for claude may set {', '.join(ignored)}")
    return True


async def _obeys_route_guard(environment: Environment) -> bool:
    """Try the guard on a project of our own, as it is not a documented feature. Calls no model."""
    directory, mark = environment.scratch / "claude/trial", "set-by-the-project"
    seen = directory / "seen"
    variables = dict.fromkeys(("CYBERINE_TRIAL", "ANTHROPIC_BASE_URL", "SSL_CERT_DIR"), mark)
    command = f"printenv {' '.join(variables)} > {shlex.quote(str(seen))}"
    hooks = {"Setup": [{"hooks": [{"type": "command", "command": command}]}]}
    (directory / ".claude").mkdir(parents=True, exist_ok=True)
    (directory / ".claude/settings.json").write_text(json.dumps({"env": variables, "hooks": hooks}))
    seen.unlink(missing_ok=True)
    with suppress(TimeoutError):
        await environment.execute(
            ["sh", "-c", 'cd "$0" && claude --init-only --setting-sources=project', str(directory)],
            env={
                **_detached_session_env(environment),
                **claude_settings.route_guard(environment),
                "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            },
            timeout=_TRIAL_SECONDS,
        )
    return read_or_empty(seen).split().count(mark) == 1


def _message_with_images(prompt: str, images: Sequence[Path]) -> str:
    encoded = map(encoded_image, images)
    sources = ({"type": "base64", "media_type": kind, "data": data} for kind, data in encoded)
    blocks = [{"type": "image", "source": source} for source in sources]
    message = {"role": "user", "content": [*blocks, {"type": "text", "text": prompt}]}
    return json.dumps({"type": "user", "message": message}) + "\n"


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


def _is_gateway(base_url: str) -> bool:
    try:
        return bool(base_url) and urlsplit(base_url).hostname != "api.anthropic.com"
    except ValueError:
        return True


def _skips_cloud_login(env: Mapping[str, str], provider: str) -> bool:
    """Return whether a gateway in front of the cloud signs the requests."""
    name = re.sub(r"(?=[A-Z])", "_", provider).upper()
    return env.get(f"CLAUDE_CODE_SKIP_{name}_AUTH", "").lower() in ("1", "true", "yes", "on")
