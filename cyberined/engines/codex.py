"""OpenAI's Codex CLI."""

import json
import secrets
import tempfile
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field

from cyberined.engines.base import (
    NAMESPACE_HINT,
    EngineError,
    EngineRequest,
    Environment,
    SessionFiles,
    home_path,
)
from cyberined.engines.cli_engine import MAX_MODELS, AgentCli, Launch, at_any_depth, write_scratch
from cyberined.engines.failures import ReportedError
from cyberined.engines.prices import Tokens, usage_of
from cyberined.engines.providers import CLOUD_OF_PROGRAM, provider_credentials, select_variables
from cyberined.engines.settings_files import (
    LenientModel,
    TurnError,
    dotenv_variables,
    project_roots,
    read_or_empty,
    read_toml,
)
from cyberined.engines.transcript import Transcript
from cyberined.model.settings import stack
from cyberined.text import last_lines

_KEY_VARIABLES = ("CODEX_API_KEY", "OPENAI_API_KEY")
_EDIT_OPTIONS = ("--sandbox=workspace-write",)
# A command that one of the user's rules allows would run outside the sandbox.
_READ_ONLY_OPTIONS = ("--sandbox=read-only", "--ignore-rules")
# Its own sandbox may not start inside cyberine's, and it then exits 0 with nothing done.
_NO_SANDBOX_OPTIONS = ("--sandbox=danger-full-access",)
# New ones lie under their date, and restored ones at the top.
_SESSION_FILES = ("rollout-*.jsonl", "*/*/*/rollout-*.jsonl")
_SESSION_STORES = ("sessions", "archived_sessions", "session_index.jsonl", "*.sqlite*")


class _TokenCommand(LenientModel):
    command: str = ""


class _Provider(LenientModel):
    env_key: str = ""
    env_http_headers: dict[str, str] = Field(default_factory=dict)
    auth: _TokenCommand = _TokenCommand()
    requires_openai_auth: bool = False


class _Profile(LenientModel):
    extends: str = ""
    filesystem: dict[str, Any] = Field(default_factory=dict)


class _Project(LenientModel):
    trust_level: str = ""


class _Settings(LenientModel):
    model_provider: str = "openai"
    model_providers: dict[str, _Provider] = Field(default_factory=dict)
    default_permissions: str = ""
    permissions: dict[str, _Profile] = Field(default_factory=dict)
    projects: dict[str, _Project] = Field(default_factory=dict)

    @property
    def provider(self) -> _Provider:
        return self.model_providers.get(self.model_provider, _Provider())

    @property
    def uses_openai_login(self) -> bool:
        return self.model_provider == "openai" or self.provider.requires_openai_auth


class _Model(LenientModel):
    slug: str = ""
    visibility: str = ""
    priority: int = 0


class _Catalog(LenientModel):
    models: tuple[_Model, ...] = ()


class _Change(LenientModel):
    path: str = ""


class _Item(LenientModel):
    type: str = ""
    text: str = ""
    command: str = ""
    tool: str = ""
    query: str = ""
    changes: tuple[_Change, ...] = ()


class _Tokens(LenientModel):
    input_tokens: int = 0
    output_tokens: int = 0


class _Event(LenientModel):
    type: str = ""
    thread_id: str = ""
    message: str = ""
    item: _Item = _Item()
    usage: _Tokens = _Tokens()
    error: TurnError = TurnError()


class _Transcript(Transcript):
    def on_stdout(self, line: str) -> None:
        event = _Event.parse(line)
        item = event.item
        if item.type not in ("", "error") or event.type == "turn.completed":
            self.on_reply()
        match event.type, item.type:
            case "thread.started", _:
                self._on_thread(event.thread_id)
            case "item.completed", "agent_message":
                self.answer = item.text
            case "item.started", "command_execution":
                self.on_tool_call("run", {"command": item.command})
            case "item.started", "mcp_tool_call" | "web_search":
                self.on_tool_call(item.tool or "search", {"query": item.query})
            case "item.completed", "file_change":
                for change in item.changes:
                    self.on_tool_call("edit", {"path": change.path})
            case "error", _:
                self.on_retry(ReportedError(event.message))
            case "turn.failed", _:
                self.error = ReportedError(event.error.message)
            case "turn.completed", _:
                totals = usage_of(Tokens(event.usage.input_tokens, event.usage.output_tokens))
                self.set_usage(self.share_of(totals))
                self.finished = True

    def _on_thread(self, thread_id: str) -> None:
        if self._earlier and not self._has_replied and thread_id != self._earlier.id:
            raise EngineError("other", "codex began a new thread in its place")
        self.on_session(thread_id)


@dataclass(frozen=True)
class Codex(AgentCli):
    program = "codex"
    state = (".codex",)
    state_variables = (("CODEX_HOME", ""),)
    logins = ("auth.json", ".credentials.json")
    history = (
        *("sessions", "archived_sessions", "session_index.jsonl", "history.jsonl", "log"),
        *("shell_snapshots", "tmp", ".tmp", "worktrees", "*.sqlite*"),
    )
    project_files = at_any_depth("AGENTS.md", "AGENTS.override.md", ".codex/", ".agents/")
    keeps_sessions = True
    login_hint = "run `codex login`, or set OPENAI_API_KEY"
    transcript = _Transcript

    async def probe(self, environment: Environment) -> None:
        await self.check_installed(environment)
        await self._credentials(environment)
        await self._sandbox_options(environment, read_only=False)

    async def models(self, environment: Environment) -> list[str]:
        if not _Settings.model_validate(_user_settings(environment)).uses_openai_login:
            return []
        catalog = _Catalog.parse((await self.query(environment, "debug", "models")).stdout)
        ranked = sorted(catalog.models, key=lambda model: model.priority)
        return [model.slug for model in ranked if model.visibility == "list"][:MAX_MODELS]

    async def launch(self, request: EngineRequest, environment: Environment) -> Launch:
        mode_options = await self._sandbox_options(environment, read_only=request.read_only)
        arguments = [
            "exec",
            "--json",
            f"--cd={environment.cwd}",  # or a resumed thread works in its first directory
            *mode_options,
            *_trust_options(environment),
            *self.user_options,
        ]
        if request.schema:
            path = write_scratch(environment, "codex-schema.json", json.dumps(dict(request.schema)))
            arguments.append(f"--output-schema={path}")
        env = await self._credentials(environment)
        if (directory := request.session_directory) is None:
            return Launch([*arguments, "--ephemeral", "-"], env, request.prompt)
        if environment.sandboxed:
            environment.mount(directory, _home(environment) / "sessions")
        elif home := await self._linked_home(environment, directory, credentials=env):
            env["CODEX_HOME"] = str(home)
        elif request.session:
            raise EngineError("other", "codex keeps no sessions with these settings")
        else:
            return Launch([*arguments, "--ephemeral", "-"], env, request.prompt)
        # Its index of threads is rebuilt from their files. A setting could name the user's own.
        (index := environment.scratch / "codex-index").mkdir(exist_ok=True)
        arguments.append(f"--config=sqlite_home={_inline_toml(str(index))}")
        arguments += ["resume", "--", request.session.id] if request.session else []
        files = SessionFiles(directory=directory, needed=_SESSION_FILES)
        return Launch([*arguments, "-"], env, request.prompt, lambda _: files)

    async def _linked_home(
        self, environment: Environment, sessions: Path, credentials: Mapping[str, str]
    ) -> Path | None:
        """Make a home of links to the user's settings and login, with the job's own sessions.

        Return None where codex would act differently there: it ties the user's trust in a hook, and
        a login in the system's keyring, to the home's path.
        """
        real, settings = _home(environment).absolute(), _user_settings(environment)
        if "hooks" in settings or (real / "hooks.json").exists():
            environment.log("codex keeps no session, as your hooks would not run if it did")
            return None
        home = Path(tempfile.mkdtemp(prefix="codex-home-", dir=environment.scratch))
        for entry in real.glob("*"):
            if not any(map(entry.match, _SESSION_STORES)):
                (home / entry.name).symlink_to(entry)
        (home / "sessions").symlink_to(sessions)
        has_key = "CODEX_API_KEY" in credentials or "CODEX_ACCESS_TOKEN" in credentials
        if not has_key and _Settings.model_validate(settings).uses_openai_login:
            status = await self.query(environment, "login", "status", env={"CODEX_HOME": str(home)})
            if status.exit_code:
                environment.log("codex keeps no session, as its login is not in a file")
                return None
        return home

    async def _sandbox_options(self, environment: Environment, *, read_only: bool) -> list[str]:
        """Choose how codex confines its commands, and make sure that it can."""
        denied = _denied_paths(environment)
        if environment.sandboxed and not denied:
            return list(_NO_SANDBOX_OPTIONS)
        await self._check_sandbox(environment)
        if read_only and not environment.sandboxed and _forbids_commands(environment):
            # While any path is denied, codex keeps even an allowed command in its sandbox. So
            # the rules can stay, which `--ignore-rules` would drop with the forbidding ones.
            denied[str(environment.scratch / "codex-denied")] = "deny"
        if not denied:
            return list(_READ_ONLY_OPTIONS if read_only else _EDIT_OPTIONS)
        # `--sandbox` would replace the permission profile, and its denied paths with it.
        base = ":read-only" if read_only else ":workspace"
        network = {"enabled": environment.sandboxed}  # as without denied paths
        return _profile_options({"extends": base, "filesystem": denied, "network": network})

    async def _check_sandbox(self, environment: Environment) -> None:
        """Fail if its sandbox cannot start, as codex would fail every command and exit 0."""
        profile = _profile_options({"extends": ":read-only"})
        output = await self.query(environment, "sandbox", *profile, "--", "true")
        if not output.exit_code or "bwrap" not in output.stderr:
            return
        hint = NAMESPACE_HINT
        if environment.sandboxed:
            hint = (
                "It needs that for the paths that its permission profile denies. Use another "
                'engine, or set sandbox = "off" in your own cyberine.toml.'
            )
        reason = last_lines(output.stderr, 1)
        raise EngineError("missing", f"codex cannot start its own sandbox ({reason}). {hint}")

    async def _credentials(self, environment: Environment) -> dict[str, str]:
        settings = _Settings.model_validate(_user_settings(environment))
        provider = settings.provider
        headers = select_variables(environment, provider.env_http_headers.values())
        if provider.env_key:
            if key := select_variables(environment, [provider.env_key]):
                return headers | key
            if provider.env_key not in dotenv_variables(_home(environment) / ".env"):
                raise EngineError("login", f"codex's provider has no key; set {provider.env_key}")
            return headers
        if settings.uses_openai_login:
            return headers | await self._openai_login(environment)
        if cloud := CLOUD_OF_PROGRAM.get(Path(provider.auth.command).name):
            return headers | cloud.grant(environment)
        if settings.model_provider.startswith("amazon-bedrock"):
            configured = dotenv_variables(_home(environment) / ".env")
            return headers | provider_credentials(environment, settings.model_provider, configured)
        return headers

    async def _openai_login(self, environment: Environment) -> dict[str, str]:
        # A key overrides the stored login, which is wanted only if `pass_env` let the key in.
        passed = [name for name in _KEY_VARIABLES if environment.env.get(name)]
        token = select_variables(environment, ["CODEX_ACCESS_TOKEN"])
        if not passed and (
            token or (await self.query(environment, "login", "status")).exit_code == 0
        ):
            return token
        if keys := list(select_variables(environment, passed or _KEY_VARIABLES).values()):
            return {"CODEX_API_KEY": keys[0]}  # it ignores OPENAI_API_KEY
        raise self.login_error()


def _home(environment: Environment) -> Path:
    return home_path(environment, ".codex", moved_by="CODEX_HOME")


def _user_settings(environment: Environment) -> dict[str, Any]:
    path = _home(environment) / "config.toml"
    try:
        return tomllib.loads(read_or_empty(path))
    except tomllib.TOMLDecodeError as error:
        raise EngineError("other", f"{path} is not valid TOML: {error}") from None


def _trust_options(environment: Environment) -> list[str]:
    """Extend the user's trust in the checkout to the job: only then do the project's rules load."""
    projects = _Settings.model_validate(_user_settings(environment)).projects
    is_trusted = projects.get(str(environment.checkout), _Project()).trust_level == "trusted"
    if not is_trusted or environment.cwd == environment.checkout:
        return []
    return [f"--config=projects={_inline_toml({str(environment.cwd): {'trust_level': 'trusted'}})}"]


def _forbids_commands(environment: Environment) -> bool:
    directories = (_home(environment) / "rules", environment.worktree / ".codex/rules")
    return any(
        "forbidden" in read_or_empty(path)
        for directory in directories
        for path in directory.glob("*.rules")
    )


def _denied_paths(environment: Environment) -> dict[str, Any]:
    """Collect what the user's or the project's permission profile keeps commands from reading."""
    denied: dict[str, Any] = {}
    for root in project_roots(environment):
        project = read_toml(root / ".codex/config.toml")
        settings = _Settings.model_validate(stack(_user_settings(environment), project))
        name, unread = settings.default_permissions, dict(settings.permissions)
        while profile := unread.pop(name, None):
            denied, name = stack(_denials(profile.filesystem), denied), profile.extends
    return denied


def _denials(table: Mapping[str, Any]) -> dict[str, Any]:
    kept: dict[str, Any] = {}
    for path, access in table.items():
        if isinstance(access, dict) and (below := _denials(access)):
            kept[path] = below
        elif access in ("deny", "none"):
            kept[path] = "deny"
    return kept


def _profile_options(profile: Mapping[str, Any]) -> list[str]:
    # codex would merge in a profile of the same name from the repository's settings.
    name = f"cyberine-{secrets.token_hex(4)}"
    return [
        f"--config=default_permissions={name}",
        f"--config=permissions.{name}={_inline_toml(profile)}",
    ]


def _inline_toml(value: object) -> str:
    if not isinstance(value, Mapping):
        return json.dumps(value, ensure_ascii=False)
    pairs = (f"{_inline_toml(key)}={_inline_toml(item)}" for key, item in value.items())
    return f"{{{','.join(pairs)}}}"
