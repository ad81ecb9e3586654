"""Reasonix, an agent for DeepSeek and other OpenAI-compatible providers."""

from dataclasses import dataclass
from pathlib import Path

import tomlkit
from pydantic import Field

from cyberined.engines.base import (
    NAMESPACE_REMEDY,
    EngineError,
    EngineRequest,
    Environment,
    directory,
)
from cyberined.engines.cli_engine import (
    LINE_UP,
    AgentCli,
    Launch,
    LenientModel,
    Transcript,
    as_prose,
    hand_over,
    json_object,
    known_usage,
    project_roots,
    strings,
    text_of,
    toml_table,
)

_PROJECT_SETTINGS = "reasonix.toml"
_REDIRECTIONS = {_PROJECT_SETTINGS: r"""^[ \t\["']*(providers|default_model|network)\b"""}
_WRITING_TOOLS = ("write_file", "edit_file", "bash", "use_capability")


class _Rules(LenientModel):
    deny: tuple[object, ...] = ()
    ask: tuple[object, ...] = ()


class _Confinement(LenientModel):
    forbid_read: tuple[object, ...] = ()


class _Settings(LenientModel):
    permissions: _Rules = _Rules()
    sandbox: _Confinement = _Confinement()

    @property
    def refused(self) -> list[str]:
        """The `ask` rules count too, since nobody is there to answer."""
        return strings([*self.permissions.deny, *self.permissions.ask])

    @property
    def needs_own_sandbox(self) -> bool:
        """Whether `danger-full-access` would lift any of these rules."""
        return bool(self.permissions.ask or self.sandbox.forbid_read)


class _Provider(LenientModel):
    name: str = ""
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


class _Sandbox(LenientModel):
    available: bool = False


class _Permission(LenientModel):
    allow_rules: int = 0


class _Diagnostics(LenientModel):
    providers: tuple[_Provider, ...] = ()
    sandbox: _Sandbox = _Sandbox()
    permission: _Permission = _Permission()


class _Tool(LenientModel):
    name: str = ""
    args: str = ""
    run_state: str = Field(default="", alias="runState")


class _Step(LenientModel):
    prompt_tokens: int = Field(default=0, alias="promptTokens")
    completion_tokens: int = Field(default=0, alias="completionTokens")
    cost: float = 0
    currency: str = Field(default="", alias="currencyCode")


class _Recovery(LenientModel):
    reason: str = ""
    waiting: bool = False


class _Event(LenientModel):
    kind: str = ""
    tool: _Tool = _Tool()
    usage: _Step = _Step()
    recovery: _Recovery = _Recovery()
    type: str = ""
    is_error: bool = True
    result: str = ""


class _Transcript(Transcript):
    def on_stdout(self, line: str) -> None:
        event = _Event.parse(line)
        if event.kind == "tool_dispatch" and event.tool.run_state == "pending":
            self.used_tool(event.tool.name, json_object(event.tool.args))
        elif event.kind == "usage":
            step = event.usage
            dollars = step.cost if step.currency == "USD" else 0
            self.add_usage(known_usage(step.prompt_tokens, step.completion_tokens, dollars))
        elif event.kind == "retrying":
            if event.recovery.waiting:  # out of retries, it would now wait for ten minutes
                raise self.failure(f"the provider keeps failing: {event.recovery.reason}")
            self.retrying(event.recovery.reason)
        elif event.type == "result":
            self.answer, self.finished = event.result, True
            if event.is_error:
                self.complaint = event.result or "its turn failed"


@dataclass(frozen=True)
class Reasonix(AgentCli):
    """It gets no key: it reads keys only from its own `.env` file, never from the environment."""

    program = "reasonix"
    state = (".cache/reasonix", ".reasonix")
    state_variables = (
        ("REASONIX_CACHE_HOME", ""),
        ("REASONIX_HOME", ""),
        ("REASONIX_STATE_HOME", ""),
        ("XDG_CACHE_HOME", "reasonix"),
    )
    history = ("projects", "sessions", "stats", "history-search", "usage-catalog")
    login_remedy = "run `reasonix setup`, or put the key in ~/.reasonix/.env"
    transcript = _Transcript

    async def probe(self, environment: Environment) -> None:
        providers = (await self._diagnose(environment)).providers
        serving = [provider for provider in providers if provider.serves(self.model)]
        if not serving:
            model = self.model or "its default model"
            raise EngineError("other", f"reasonix has no provider for {model}; {self.login_remedy}")
        if not any(provider.usable for provider in serving):
            raise self.logged_out()

    async def models(self, environment: Environment) -> list[str]:
        providers = (await self._diagnose(environment)).providers
        return [provider.name for provider in providers if provider.usable][:LINE_UP]

    async def launch(self, job_request: EngineRequest, environment: Environment) -> Launch:
        diagnostics = await self._diagnose(environment)
        prompt = as_prose(job_request.prompt)
        if not job_request.read_only:
            # Without bubblewrap, the confined mode fails every command and still reports success.
            needed = _read_settings(environment.worktree / _PROJECT_SETTINGS).needs_own_sandbox
            if needed and not diagnostics.sandbox.available:
                raise _no_sandbox(environment)
            confines_itself = diagnostics.sandbox.available and (
                needed or not environment.sandboxed
            )
            mode = "workspace-write" if confines_itself else "danger-full-access"
            form = [f"--permission-mode={mode}", f"--add-dir={environment.scratch}"]
        else:
            form = ["--permission-mode=read-only"]
            project = [
                _read_settings(root / _PROJECT_SETTINGS) for root in project_roots(environment)
            ]
            if diagnostics.permission.allow_rules or project[0] != project[-1]:
                # An allow rule beats that mode. Only a deny rule beats an allow rule, and only
                # the project's root can supply one, so the root moves out of the worktree.
                # That also restores the checkout's rules where a result has changed them.
                settings = _reader_settings(environment, project)
                root = hand_over(environment, f"reasonix/{_PROJECT_SETTINGS}", settings).parent
                form.append(f"--dir={root}")
                prompt = f"The repository is at {environment.cwd}; use full paths.\n\n{prompt}"
        arguments = ["run", "--output-format=stream-json", *form, *self.model_option]
        return Launch(arguments, stdin=prompt)

    async def _diagnose(self, environment: Environment) -> _Diagnostics:
        self.refuse_redirection(environment, _REDIRECTIONS)
        return _Diagnostics.parse((await self.ask(environment, "doctor", "--json")).stdout)


def _read_settings(path: Path) -> _Settings:
    return _Settings.model_validate(toml_table(text_of(path)))


def _reader_settings(environment: Environment, project: list[_Settings]) -> str:
    """Write settings that deny writing, and all that the user and the project deny."""
    own = _read_settings(
        directory(environment, ".reasonix", moved_by="REASONIX_HOME") / "config.toml"
    )
    rules = [rule for settings in (own, *project) for rule in settings.refused]
    # A rule is matched against the path as the model spells it, which is now in full.
    in_full = [
        rule.replace("(./", "(", 1).replace("(", f"({environment.cwd}/", 1) for rule in rules
    ]
    hidden = [
        path if path.startswith(("~", "$")) else str(environment.cwd / path)
        for settings in (own, *project)
        for path in strings(settings.sandbox.forbid_read)
    ]
    deny = list(dict.fromkeys([*_WRITING_TOOLS, *rules, *in_full]))
    return tomlkit.dumps({"permissions": {"deny": deny}, "sandbox": {"forbid_read": hidden}})


def _no_sandbox(environment: Environment) -> EngineError:
    remedy = f"Install bubblewrap if it is missing. {NAMESPACE_REMEDY}"
    if environment.sandboxed:
        remedy = 'Use another engine, or set sandbox = "off" in your own cyberine.toml.'
    return EngineError(
        "missing",
        "reasonix cannot start its own sandbox, which it needs for the `ask` and `forbid_read` "
        f"rules in {_PROJECT_SETTINGS}. {remedy}",
    )
