"""opencode, which reaches the models of many providers."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field

from cyberined.engines.agent_cli import LINE_UP, AgentCli, Launch, folder, keys_named, text_of
from cyberined.engines.base import Assignment, Bench, EngineError
from cyberined.engines.keys import key_variables, needs_key
from cyberined.engines.shapes import Shape, json_object, plain_json
from cyberined.engines.transcript import Transcript, known_usage
from cyberined.model.settings import stack

_INLINE_SETTINGS = "OPENCODE_CONFIG_CONTENT"
_READER = "cyberine-reader"
_STREAM_ERROR = re.compile(r'message="stream error".* error\.error="?(.*?)"?$')
_SHORT_CATALOG = 8


class _Settings(Shape):
    model: str = ""
    provider: dict[str, Any] = Field(default_factory=dict)
    instructions: tuple[str, ...] = ()


class _Cache(Shape):
    read: int = 0
    write: int = 0


class _Tokens(Shape):
    input: int = 0
    output: int = 0
    reasoning: int = 0
    cache: _Cache = _Cache()


class _ToolState(Shape):
    input: dict[str, Any] = Field(default_factory=dict)


class _Part(Shape):
    text: str = ""
    tool: str = ""
    state: _ToolState = _ToolState()
    reason: str = ""
    tokens: _Tokens = _Tokens()
    cost: float = 0


class _ErrorData(Shape):
    message: str = ""
    status: int = Field(default=0, alias="statusCode")
    headers: dict[str, str] = Field(default_factory=dict, alias="responseHeaders")


class _Error(Shape):
    name: str = "error"
    data: _ErrorData = _ErrorData()

    def __str__(self) -> str:
        status = f" (HTTP {self.data.status})" if self.data.status else ""
        wait = self.data.headers.get("retry-after", "")
        advice = f", retry in {wait}s" if wait.isdigit() else ""
        return f"{self.name}: {self.data.message}{status}{advice}"


class _Event(Shape):
    type: str = ""
    part: _Part = _Part()
    error: _Error = _Error()


class _Transcript(Transcript):
    def on_stdout(self, line: str) -> None:
        event = _Event.parse(line)
        part, tokens = event.part, event.part.tokens
        match event.type:
            case "step_start":
                self.answer, self.finished = "", False
            case "text":
                self.extend_answer(f"{part.text}\n")
            case "tool_use":
                self.used_tool(part.tool, part.state.input)
            case "step_finish":
                sent = tokens.input + tokens.cache.read + tokens.cache.write
                self.add_usage(known_usage(sent, tokens.output + tokens.reasoning, part.cost))
                self.finished = part.reason == "stop"
            case "error":
                self.complaint = str(event.error)

    def on_stderr(self, line: str) -> None:
        super().on_stderr(line)
        if found := _STREAM_ERROR.search(line):  # only its log tells that it is retrying
            self.retrying(found[1])


@dataclass(frozen=True)
class Opencode(AgentCli):
    program = "opencode"
    state = (
        ".cache/opencode",
        ".config/opencode",
        ".local/share/opencode",
        ".local/state/opencode",
    )
    state_variables = ("XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME")
    logins = ("auth.json",)
    history = ("log", "storage", "snapshot", "*.db*")
    login_remedy = "run `opencode auth login`, or set the provider's key"
    transcript = _Transcript

    async def probe(self, bench: Bench) -> None:
        offered = await self._offered(bench)
        if not offered:
            raise self.logged_out()
        if (model := self._model(bench)) not in offered:
            raise EngineError("other", f"opencode has no model {model}; see `opencode models`")

    async def models(self, bench: Bench) -> list[str]:
        offered, chosen = await self._offered(bench), self._model(bench)
        # A long catalog is in no order of merit, so any pick from it would be arbitrary.
        fitting = [name for name in offered if name == chosen or len(offered) <= _SHORT_CATALOG]
        return sorted(fitting, key=lambda name: name != chosen)[:LINE_UP]

    async def launch(self, assignment: Assignment, bench: Bench) -> Launch:
        arguments = [
            "run",
            "--format=json",
            "--print-logs",
            "--log-level=ERROR",
            "--title=cyberine",  # or it spends a model call on one
            f"--dir={bench.cwd}",
            f"--model={self._model(bench)}",
            # A question about permission, which no one is there to answer, would end the run.
            f"--agent={_READER}" if assignment.read_only else "--auto",
        ]
        return Launch(arguments, self._environment(bench), assignment.prompt)

    def _model(self, bench: Bench) -> str:
        model = self.model or _user_settings(bench).model
        if "/" not in model:
            raise self.no_model()
        return model

    async def _offered(self, bench: Bench) -> list[str]:
        """The chosen provider's models, or none without a login for it."""
        provider = self._model(bench).partition("/")[0]
        printed = await self.ask(bench, "models", env=self._environment(bench))
        if printed.exit_code:
            raise EngineError("other", "`opencode models` fails; try it by hand")
        # It also lists a provider that the settings mention, whether or not it has its key.
        has_key = _keys(bench, provider) or '"apiKey"' in _settings_of(bench, provider)
        if needs_key(provider) and not has_key and not _has_stored_login(bench, provider):
            return []
        return [name for name in printed.stdout.splitlines() if name.startswith(f"{provider}/")]

    def _environment(self, bench: Bench) -> dict[str, str]:
        return {
            **_keys(bench, provider=self._model(bench).partition("/")[0]),
            # A repository's settings can name another endpoint, and load plugins.
            "OPENCODE_DISABLE_PROJECT_CONFIG": "1",
            "OPENCODE_DISABLE_AUTOUPDATE": "1",
            _INLINE_SETTINGS: json.dumps(_job_settings(bench)),
        }


def _user_settings(bench: Bench) -> _Settings:
    """Read here because `opencode debug config` would print the keys in them to the log."""
    own = folder(bench, ".config", moved_by="XDG_CONFIG_HOME") / "opencode"
    names = ("opencode.json", "opencode.jsonc")
    files = [own / name for name in ("config.json", *names)]
    files.append(Path(bench.env.get("OPENCODE_CONFIG", "")))
    for extra in filter(None, [folder(bench) / ".opencode", bench.env.get("OPENCODE_CONFIG_DIR")]):
        files += [Path(extra, name) for name in names]
    texts = [*map(text_of, files), bench.env.get(_INLINE_SETTINGS, "")]
    return _Settings.model_validate(stack(*(json_object(plain_json(text)) for text in texts)))


def _settings_of(bench: Bench, provider: str) -> str:
    return json.dumps(_user_settings(bench).provider.get(provider))


def _has_stored_login(bench: Bench, provider: str) -> bool:
    logins = folder(bench, ".local/share", moved_by="XDG_DATA_HOME") / "opencode/auth.json"
    return provider in json_object(text_of(logins))


def _keys(bench: Bench, provider: str) -> dict[str, str]:
    usual = () if _has_stored_login(bench, provider) else key_variables(provider)
    named = re.findall(r"\{env:(\w+)\}", _settings_of(bench, provider))
    return keys_named(bench, [*usual, *named])


def _job_settings(bench: Bench) -> dict[str, Any]:
    inline = json_object(plain_json(bench.env.get(_INLINE_SETTINGS, "")))
    # Without the repository's settings, it does not load the repository's instructions either.
    guides = ("AGENTS.md", "CLAUDE.md")
    guide = [str(bench.cwd / name) for name in guides if (bench.worktree / name).is_file()][:1]
    # An agent's own permissions outrank the general ones. The built-in `plan` may run commands.
    reading = {
        "*": "deny",
        **dict.fromkeys(("read", "grep", "glob", "list"), "allow"),
        "external_directory": {f"{bench.scratch}/*": "allow"},
    }
    job = {
        "snapshot": False,
        "instructions": [*_Settings.model_validate(inline).instructions, *guide],
        "agent": {_READER: {"mode": "primary", "permission": reading}},
    }
    return stack(inline, job)
