"""OpenAI's Codex CLI."""

import json
import tomllib
from dataclasses import dataclass

from pydantic import Field

from cyberined.engines.agent_cli import (
    LINE_UP,
    AgentCli,
    Launch,
    folder,
    hand_over,
    keys_named,
    text_of,
)
from cyberined.engines.base import Assignment, Bench, EngineError
from cyberined.engines.shapes import Shape
from cyberined.engines.transcript import Transcript, known_usage

_KEY_VARIABLES = ("CODEX_API_KEY", "OPENAI_API_KEY")
_WORKER = ("--sandbox=workspace-write",)
# A command that one of the user's rules allows would run outside the sandbox.
_READER = ("--sandbox=read-only", "--ignore-rules")
# Its own sandbox may not start inside cyberine's, and it then exits 0 with nothing done.
_IN_OUR_SANDBOX = ("--sandbox=danger-full-access",)


class _Provider(Shape):
    env_key: str = ""
    requires_openai_auth: bool = False


class _Settings(Shape):
    model_provider: str = "openai"
    model_providers: dict[str, _Provider] = Field(default_factory=dict)


class _Model(Shape):
    slug: str = ""
    visibility: str = ""
    priority: int = 0


class _Catalog(Shape):
    models: tuple[_Model, ...] = ()


class _Change(Shape):
    path: str = ""


class _Item(Shape):
    type: str = ""
    text: str = ""
    command: str = ""
    tool: str = ""
    query: str = ""
    changes: tuple[_Change, ...] = ()


class _Tokens(Shape):
    input_tokens: int = 0
    output_tokens: int = 0


class _Error(Shape):
    message: str = "its turn failed"


class _Event(Shape):
    type: str = ""
    message: str = ""
    item: _Item = _Item()
    usage: _Tokens = _Tokens()
    error: _Error = _Error()


class _Transcript(Transcript):
    def on_stdout(self, line: str) -> None:
        event = _Event.parse(line)
        item = event.item
        match event.type, item.type:
            case "item.completed", "agent_message":
                self.answer = item.text
            case "item.started", "command_execution":
                self.used_tool("run", {"command": item.command})
            case "item.started", "mcp_tool_call" | "web_search":
                self.used_tool(item.tool or "search", {"query": item.query})
            case "item.completed", "file_change":
                for change in item.changes:
                    self.used_tool("edit", {"path": change.path})
            case "error", _:
                self.retrying(event.message)
            case "turn.failed", _:
                self.complaint = event.error.message
            case "turn.completed", _:
                self.add_usage(known_usage(event.usage.input_tokens, event.usage.output_tokens))
                self.finished = True


@dataclass(frozen=True)
class Codex(AgentCli):
    program = "codex"
    state = (".codex",)
    state_variables = ("CODEX_HOME",)
    logins = ("auth.json",)
    history = ("sessions", "history.jsonl", "log", "tmp", "*.sqlite*")
    login_remedy = "run `codex login`, or set OPENAI_API_KEY"
    transcript = _Transcript

    async def probe(self, bench: Bench) -> None:
        await self.check_installed(bench)
        await self._credentials(bench)

    async def models(self, bench: Bench) -> list[str]:
        if _other_provider(bench):
            return []
        catalog = _Catalog.parse((await self.ask(bench, "debug", "models")).stdout)
        ranked = sorted(catalog.models, key=lambda model: model.priority)
        return [model.slug for model in ranked if model.visibility == "list"][:LINE_UP]

    async def launch(self, assignment: Assignment, bench: Bench) -> Launch:
        own_sandbox = _READER if assignment.read_only else _WORKER
        form = _IN_OUR_SANDBOX if bench.sandboxed else own_sandbox
        arguments = ["exec", "--json", "--ephemeral", *form, *self.model_option]
        if assignment.schema:
            schema_file = hand_over(bench, "codex-schema.json", json.dumps(dict(assignment.schema)))
            arguments.append(f"--output-schema={schema_file}")
        return Launch([*arguments, "-"], await self._credentials(bench), assignment.prompt)

    async def _credentials(self, bench: Bench) -> dict[str, str]:
        if provider := _other_provider(bench):
            keys = keys_named(bench, [provider.env_key])
            if provider.env_key and not keys:
                raise EngineError("login", f"codex's provider has no key; set {provider.env_key}")
            return keys
        # A key overrides the stored login, which is wanted only if `pass_env` let the key in.
        passed = [name for name in _KEY_VARIABLES if bench.env.get(name)]
        if not passed and (await self.ask(bench, "login", "status")).exit_code == 0:
            return {}
        if key := next(iter(keys_named(bench, passed or _KEY_VARIABLES).values()), None):
            return {"CODEX_API_KEY": key}  # it ignores OPENAI_API_KEY
        raise self.logged_out()


def _other_provider(bench: Bench) -> _Provider | None:
    """The provider in the user's settings, unless that one takes OpenAI's login."""
    path = folder(bench, ".codex", moved_by="CODEX_HOME") / "config.toml"
    try:
        settings = _Settings.model_validate(tomllib.loads(text_of(path)))
    except tomllib.TOMLDecodeError as error:
        raise EngineError("other", f"{path} is not valid TOML: {error}") from None
    provider = settings.model_providers.get(settings.model_provider, _Provider())
    is_openai = settings.model_provider == "openai" or provider.requires_openai_auth
    return None if is_openai else provider
