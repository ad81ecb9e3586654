"""Reasonix, an agent for DeepSeek and other OpenAI-compatible providers.

In a job that edits, the project's `deny`, `ask` and `forbid_read` rules come from the worktree
only. `ask` and `forbid_read` need reasonix's own sandbox.
"""

import re

import tomlkit
from pydantic import Field

from cyberined.engines.base import (
    NAMESPACE_HINT,
    EngineError,
    EngineRequest,
    Environment,
    home_path,
)
from cyberined.engines.cli_engine import (
    MAX_MODELS,
    HeadlessCli,
    Launch,
    at_any_depth,
    escape_prompt,
    write_scratch,
)
from cyberined.engines.failures import ReportedError
from cyberined.engines.prices import Tokens, usage_of, why_no_price
from cyberined.engines.settings_files import (
    LenientModel,
    PermissionRules,
    json_object,
    nested,
    project_roots,
    strings,
)
from cyberined.engines.transcript import Transcript
from cyberined.model.engine import Usage

_PROJECT_SETTINGS = "reasonix.toml"
_REDIRECTIONS = {_PROJECT_SETTINGS: r"""^[ \t\["']*(providers|default_model|network)\b"""}
_WRITING_TOOLS = ("write_file", "edit_file", "bash", "use_capability")
# How it begins an error of the provider's. Any other may quote what a tool printed.
_PROVIDER_ERROR = re.compile(r"[^:\n]*(?:\(HTTP |: status )(\d{3})\b")


class _ProviderSettings(LenientModel):
    name: str = ""
    currency: str = nested("price.currency", "")


class _Settings(LenientModel):
    providers: tuple[_ProviderSettings, ...] = ()
    permissions: PermissionRules = PermissionRules()
    forbid_read: tuple[object, ...] = nested("sandbox.forbid_read", ())

    @property
    def needs_own_sandbox(self) -> bool:
        """Whether `danger-full-access` would lift any of these rules."""
        return bool(self.permissions.ask or self.forbid_read)


class _Provider(LenientModel):
    name: str = ""
    model: str = ""
    models: tuple[str, ...] = ()
    api_key_env: str = ""
    key_present: bool = False
    is_default: bool = False

    @property
    def usable(self) -> bool:
        return self.key_present or not self.api_key_env

    def serves(self, model: str | None) -> bool:
        if model is None:
            return self.is_default
        return model.partition("/")[0] == self.name or model in self.models


class _Diagnostics(LenientModel):
    providers: tuple[_Provider, ...] = ()
    has_sandbox: bool = nested("sandbox.available", False)
    allow_rules: int = nested("permission.allow_rules", 0)


class _Tool(LenientModel):
    name: str = ""
    args: str = ""
    run_state: str = Field(default="", alias="runState")
    err: str = ""


class _Usage(LenientModel):
    prompt_tokens: int = Field(default=0, alias="promptTokens")
    completion_tokens: int = Field(default=0, alias="completionTokens")
    cached_tokens: int = Field(default=0, alias="cacheHitTokens")
    cost: float = 0
    currency: str = Field(default="", alias="currencyCode")
    model: str = nested("costQuote.modelRef", "")

    def usage(self) -> Usage:
        tokens = Tokens(self.prompt_tokens, self.completion_tokens, self.cached_tokens)
        dollars = self.cost if self.currency == "USD" else 0
        return usage_of(tokens, self.model.partition("/")[2], cost_usd=dollars)


class _Event(LenientModel):
    kind: str = ""
    text: str = ""
    tool: _Tool = _Tool()
    usage: _Usage = _Usage()
    retry_reason: str = nested("recovery.reason", "")
    is_waiting: bool = nested("recovery.waiting", False)
    type: str = ""
    is_error: bool = True
    result: str = ""
    error_code: str = ""


class _Transcript(Transcript):
    def on_stdout(self, line: str) -> None:
        event = _Event.parse(line)
        if event.kind == "tool_dispatch" and event.tool.run_state == "pending":
            self.on_tool_call(event.tool.name, json_object(event.tool.args))
        elif event.kind == "tool_result" and event.tool.err:
            self._on_tool_error(event.tool)
        elif event.kind == "message":
            self.on_message(event.text)
        elif event.kind == "usage":
            self.add_usage(event.usage.usage())
        elif event.kind == "retrying":
            error = ReportedError(event.retry_reason, code=event.retry_reason)
            if event.is_waiting:  # out of retries, it would now wait for ten minutes
                raise self.failure(f"the provider keeps failing: {error}", error.kind)
            self.on_retry(error)
        elif event.type == "result":
            self.answer, self.finished = event.result, True
            if event.is_error:
                raise self._failure_of(event)

    def _on_tool_error(self, tool: _Tool) -> None:
        if tool.run_state == "not_started" and tool.err.startswith("blocked"):
            self.on_denial(tool.name, json_object(tool.args))
        else:
            self.on_error(tool.err)

    def _failure_of(self, event: _Event) -> EngineError:
        message = event.result or "its turn failed"
        if found := _PROVIDER_ERROR.match(message):
            # It drops the body of a 403, so a key at its spending cap looks like a refused one.
            code = "authentication_failed" if message.startswith("authentication failed") else ""
            return self.failure(message, ReportedError(message, int(found[1]), code).kind)
        return self.failure(
            message, "login" if event.error_code == "missing_credential" else "other"
        )


class Reasonix(HeadlessCli):
    """Runs reasonix. It is given no key, as it reads keys only from its own `.env` file."""

    program = "reasonix"
    state = (".cache/reasonix", ".reasonix")
    state_variables = (
        ("REASONIX_CACHE_HOME", ""),
        ("REASONIX_HOME", ""),
        ("REASONIX_STATE_HOME", ""),
        ("XDG_CACHE_HOME", "reasonix"),
    )
    history = ("projects", "sessions", "stats", "history-search", "usage-catalog")
    user_files = ("config.toml", ".env")
    endpoint_variables = ""
    project_files = (
        *(_PROJECT_SETTINGS, ".mcp.json"),
        *at_any_depth(
            "REASONIX.md", "AGENTS.md", "CLAUDE.md", ".reasonix/", ".agents/", ".claude/"
        ),
        *at_any_depth("REASONIX.local.md", "AGENTS.local.md", "CLAUDE.local.md"),
    )
    login_hint = "run `reasonix setup`, or put the key in ~/.reasonix/.env"

    async def probe(self, environment: Environment) -> None:
        providers = (await self._diagnose(environment)).providers
        serving = [provider for provider in providers if provider.serves(self.model)]
        if not serving:
            model = self.model or "its default model"
            raise EngineError("other", f"reasonix has no provider for {model}; {self.login_hint}")
        if not any(provider.usable for provider in serving):
            raise self.login_error()

    async def models(self, environment: Environment) -> list[str]:
        providers = (await self._diagnose(environment)).providers
        return [provider.name for provider in providers if provider.usable][:MAX_MODELS]

    async def why_unpriced(self, environment: Environment) -> str | None:
        providers = (await self._diagnose(environment)).providers
        provider = next((one for one in providers if one.serves(self.model)), None)
        if provider is None:
            return "it has no provider for the model"
        listed = _user_settings(environment).providers
        if any(one.name == provider.name and one.currency == "USD" for one in listed):
            return None
        named = (self.model or "").removeprefix(f"{provider.name}/")
        return why_no_price(named if named in provider.models else provider.model)

    async def launch(self, request: EngineRequest, environment: Environment) -> Launch:
        diagnostics = await self._diagnose(environment)
        prompt = escape_prompt(request.prompt)
        if request.runs_commands:
            # Without bubblewrap, the confined mode fails every command and still reports success.
            needed = _Settings.read(environment.worktree / _PROJECT_SETTINGS).needs_own_sandbox
            if needed and not diagnostics.has_sandbox:
                raise _no_sandbox_error(environment)
            confined = diagnostics.has_sandbox and (needed or not environment.sandboxed)
            mode = "workspace-write" if confined else "danger-full-access"
            mode_options = [f"--permission-mode={mode}", f"--add-dir={environment.scratch}"]
        else:
            mode_options = ["--permission-mode=read-only"]
            roots = project_roots(environment)
            project = [_Settings.read(root / _PROJECT_SETTINGS) for root in roots]
            if diagnostics.allow_rules or project[0] != project[-1]:
                # An allow rule beats that mode. Only a deny rule beats an allow rule, and only
                # the project's root can supply one, so the root moves out of the worktree.
                # That also restores the checkout's rules where a result has changed them.
                settings = _read_only_settings(environment, project)
                root = write_scratch(environment, f"reasonix/{_PROJECT_SETTINGS}", settings).parent
                mode_options.append(f"--dir={root}")
                prompt = f"The repository is at {environment.cwd}; use full paths.\n\n{prompt}"
        # The later of two values wins, and the user's may not lift the read-only mode.
        own = self.user_options
        options = [*mode_options, *own] if request.runs_commands else [*own, *mode_options]
        return Launch(["run", *options, "--output-format=stream-json"], _Transcript, stdin=prompt)

    async def _diagnose(self, environment: Environment) -> _Diagnostics:
        self.refuse_redirection(environment, _REDIRECTIONS)
        return _Diagnostics.parse((await self.query(environment, "doctor", "--json")).stdout)


def _user_settings(environment: Environment) -> _Settings:
    home = home_path(environment, ".reasonix", moved_by="REASONIX_HOME")
    return _Settings.read(home / "config.toml")


def _read_only_settings(environment: Environment, project: list[_Settings]) -> str:
    """Return settings that deny writing, and all that the user and the project deny."""
    layers = [_user_settings(environment), *project]
    rules = [rule for settings in layers for rule in settings.permissions.denied]
    # A rule is matched against the path as the model spells it, which is now in full.
    full = [rule.replace("(./", "(", 1).replace("(", f"({environment.cwd}/", 1) for rule in rules]
    hidden = [
        path if path.startswith(("~", "$")) else str(environment.cwd / path)
        for settings in layers
        for path in strings(settings.forbid_read)
    ]
    deny = list(dict.fromkeys([*_WRITING_TOOLS, *rules, *full]))
    return tomlkit.dumps({"permissions": {"deny": deny}, "sandbox": {"forbid_read": hidden}})


def _no_sandbox_error(environment: Environment) -> EngineError:
    hint = f"Install bubblewrap if it is missing. {NAMESPACE_HINT}"
    if environment.sandboxed:
        hint = 'Use another engine, or set sandbox = "off" in your own cyberine.toml.'
    return EngineError(
        "missing",
        "reasonix cannot start its own sandbox, which it needs for the `ask` and `forbid_read` "
        f"rules in {_PROJECT_SETTINGS}. {hint}",
    )
