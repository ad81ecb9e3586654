"""OpenAI's Codex CLI.

A job differs from a run by hand in these ways:

- Of the checkout's untracked files only `.codex/config.toml` counts, and `memories` is off.
- A project's command rules come from the worktree, and only if the user trusts the checkout.
- Without cyberine's sandbox, what codex would ask about is denied, such as `rm -f` and the network.
  A command then cannot reach a server that another command has started, and two jobs that are
  already running may both try to refresh the login.

An author gets no schema, as codex would force every message into it. The cost leaves out the fees
for web search and for faster service tiers.
"""

import json
import re
import secrets
import shutil
import tempfile
import time
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import tomlkit
from pydantic import Field

from cyberined.engines.base import (
    NAMESPACE_HINT,
    EngineError,
    EngineRequest,
    Environment,
    SessionFiles,
    home_path,
)
from cyberined.engines.cli_engine import (
    MAX_MODELS,
    HeadlessCli,
    Launch,
    at_any_depth,
    write_scratch,
)
from cyberined.engines.codex_transcript import ROLLOUTS, CodexTranscript
from cyberined.engines.logins import REFRESH_SECONDS, expiring, read_login, refresh_lock
from cyberined.engines.prices import why_no_price
from cyberined.engines.providers import CLOUD_OF_PROGRAM, provider_credentials, select_variables
from cyberined.engines.settings_files import (
    LenientModel,
    dotenv_variables,
    merged,
    nested,
    project_roots,
    read_or_empty,
    read_settings,
)
from cyberined.model.artifacts import ARTIFACTS_DIRECTORY
from cyberined.system.files import CACHES
from cyberined.system.locks import wait_for_lock
from cyberined.text import last_lines

_KEY_VARIABLES = ("CODEX_API_KEY", "OPENAI_API_KEY")
# Its own sandbox may not start inside cyberine's, and it then exits 0 with nothing done.
_NO_SANDBOX = "--sandbox=danger-full-access"
# `exec` refuses whatever it is to ask about, while an automatic reviewer might allow a write.
_REFUSE_REQUESTS = {"approval_policy": "on-request", "approvals_reviewer": "user"}
# Commands get a loopback of their own, and a proxy that lets nothing out.
_LOOPBACK_ONLY = {"features.network_proxy": {"enabled": True, "allow_local_binding": True}}
# It asks about `rm -f` even with no sandbox. A rule that forbids a command still wins over this.
_ALLOW_REMOVAL = 'prefix_rule(pattern=[["rm", "sh", "bash", "zsh"]], decision="allow")\n'
_FLAG_WITH_VALUE = re.compile(r"(--config|--sandbox|--profile|--model|--add-dir)=(.*)", re.DOTALL)
_LONG_FLAGS = {"-c": "--config", "-s": "--sandbox", "-p": "--profile", "-m": "--model"}
_SANDBOX_FLAGS = (
    *("--sandbox", "--approve-for-me", "--yolo", "--dangerously-bypass-approvals-and-sandbox"),
)
_SANDBOX_SETTINGS = ("sandbox_mode", "default_permissions")
# The settings that are passed on from a project's untracked file. They go into a profile, which has
# the authority of the user's own settings, so none of them may name an endpoint.
_UNTRACKED_SETTINGS = (
    *("model", "model_reasoning_effort", "model_reasoning_summary", "model_verbosity"),
    *("developer_instructions", "project_doc_fallback_filenames", "project_doc_max_bytes"),
    *("mcp_servers", "tools", "web_search", "shell_environment_policy", "sandbox_workspace_write"),
)
_PROFILE = "cyberine-checkout"
_PROJECT_SETTINGS = ".codex/config.toml"
_SESSION_STORES = ("sessions", "archived_sessions", "session_index.jsonl", "*.sqlite*")


class _Provider(LenientModel):
    env_key: str = ""
    env_http_headers: dict[str, str] = Field(default_factory=dict)
    token_command: str = nested("auth.command", "")
    requires_openai_auth: bool = False


class _Profile(LenientModel):
    extends: str = ""
    filesystem: dict[str, Any] = Field(default_factory=dict)
    network: dict[str, Any] = Field(default_factory=dict)


class _McpServer(LenientModel):
    default_tools_approval_mode: str = ""


class _Project(LenientModel):
    trust_level: str = ""


class _Settings(LenientModel):
    model: str = ""
    model_provider: str = "openai"
    model_providers: dict[str, _Provider] = Field(default_factory=dict)
    default_permissions: str = ""
    permissions: dict[str, _Profile] = Field(default_factory=dict)
    projects: dict[str, _Project] = Field(default_factory=dict)
    mcp_servers: dict[str, _McpServer] = Field(default_factory=dict)
    network_access: bool = nested("sandbox_workspace_write.network_access", False)

    def profiles(self) -> Iterator[_Profile]:
        """Yield the permission profile in use, and then those that it extends."""
        name, unread = self.default_permissions, dict(self.permissions)
        while profile := unread.pop(name, None):
            yield profile
            name = profile.extends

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


class _Flag(NamedTuple):
    name: str
    value: str | None = None

    @property
    def chooses_sandbox(self) -> bool:
        settings = _parse_override(self.value or "") if self.name == "--config" else {}
        return self.name in _SANDBOX_FLAGS or any(key in settings for key in _SANDBOX_SETTINGS)

    def __str__(self) -> str:
        return self.name if self.value is None else f"{self.name}={self.value}"


class Codex(HeadlessCli):
    program = "codex"
    state = (".codex",)
    state_variables = (("CODEX_HOME", ""),)
    logins = ("auth.json", ".credentials.json")
    history = (
        *_SESSION_STORES,
        *("history.jsonl", "log", "shell_snapshots", "tmp", ".tmp", "worktrees"),
    )
    user_files = ("config.toml", "*.config.toml", ".env", "/etc/codex/*config.toml")
    endpoint_variables = r"(OPENAI|CODEX_OSS)_BASE_URL"
    project_files = at_any_depth("AGENTS.md", "AGENTS.override.md", ".codex/", ".agents/")
    keeps_sessions = True
    login_hint = "run `codex login`, or set OPENAI_API_KEY"

    async def probe(self, environment: Environment) -> None:
        await self.check_installed(environment)
        await self._credentials(environment)
        if not environment.sandboxed or _denied_paths(environment):
            await self._check_sandbox(environment)

    async def models(self, environment: Environment) -> list[str]:
        if not _Settings.model_validate(self._own_settings(environment)).uses_openai_login:
            return []
        return (await self._listed_models(environment))[:MAX_MODELS]

    async def why_unpriced(self, environment: Environment) -> str | None:
        settings = self._settings(environment, self._untracked_settings(environment))
        model = settings.model or next(iter(await self._listed_models(environment)), "")
        if not model:
            return "its default model is not known"
        return why_no_price(model, settings.model_provider)

    async def launch(self, request: EngineRequest, environment: Environment) -> Launch:
        env = await self._credentials(environment)
        if not (environment.sandboxed or env):
            await self._refresh_login(environment)
        # Even a job that keeps no session has rollouts, as nothing else tells what it costs.
        directory = request.session_directory or _new_directory(environment, "sessions")
        home = await self._own_home(environment, request, directory, env)
        if home and not environment.sandboxed:
            env["CODEX_HOME"] = str(home)
        if home is None and request.session:
            raise EngineError("other", "codex keeps no sessions with these settings")
        untracked = self._untracked_settings(environment) if home else {}
        if request.read_only:  # the last value of a setting wins
            flags = [
                one for one in self._flags if not one.chooses_sandbox and one.name != "--add-dir"
            ]
            options = [*map(str, flags), *await self._read_only_options(request, environment)]
        else:
            settings = self._settings(environment, untracked)
            options = [*await self._edit_options(environment, settings), *map(str, self._flags)]
        # Without `--cd`, a resumed thread works in its first directory.
        arguments = ["exec", "--json", f"--cd={environment.cwd}", *options]
        if self._is_trusted(environment) and environment.cwd != environment.checkout:
            # Only then do the project's settings and rules load.
            trust = {str(environment.cwd): {"trust_level": "trusted"}}
            arguments += _config_options({"projects": trust})
        if request.schema and (not request.accepts_text or self._calls_openai(environment)):
            path = write_scratch(environment, "codex-schema.json", json.dumps(dict(request.schema)))
            arguments.append(f"--output-schema={path}")
        if home and untracked:
            # Not as flags, which every user of the machine can read: they may hold tokens.
            name = f"{_PROFILE}.config.toml"
            path = write_scratch(environment, name, tomlkit.dumps(untracked))
            if environment.sandboxed:
                environment.mount(path, home / name)
            else:
                path.replace(home / name)
            arguments.append(f"--profile={_PROFILE}")
        # Its index of threads is rebuilt from their files. A setting could name the user's own.
        arguments += _config_options({"sqlite_home": str(_new_directory(environment, "index"))})
        # It would rewrite the user's memories from that empty index, at a cost that nothing logs.
        arguments += _config_options({"features.memories": False})
        arguments += ["resume"] if request.session else []
        arguments += [f"--image={_without_comma(environment, path)}" for path in request.images]
        arguments += ["--", *([request.session.id] if request.session else []), "-"]
        files = SessionFiles(directory=directory, needed=ROLLOUTS)
        transcript = partial(
            CodexTranscript,
            directory=directory if home else (_home(environment) / "sessions").resolve(),
            is_shared=home is None,
            has_sandbox=_NO_SANDBOX not in options,
            hides_paths=bool(_denied_paths(environment)),
        )
        session_files = (lambda _: files) if home and request.session_directory else None
        return Launch(arguments, transcript, env, request.prompt, session_files)

    @property
    def _flags(self) -> list[_Flag]:
        return list(_parse_flags(self.user_options))

    def _calls_openai(self, environment: Environment) -> bool:
        """Say whether the provider is OpenAI. Under a schema, others may allow no tool calls."""
        provider = _Settings.model_validate(self._own_settings(environment)).model_provider
        return provider == "openai" and not self._values_of("--oss")

    def _values_of(self, name: str) -> list[str]:
        return [flag.value or "" for flag in self._flags if flag.name == name]

    def _own_settings(self, environment: Environment, *project: dict[str, Any]) -> dict[str, Any]:
        """Merge the user's settings and flags, with a project's settings between them."""
        layers = [] if self._values_of("--ignore-user-config") else [_user_settings(environment)]
        for name in self._values_of("--profile"):
            layers.append(read_settings(_home(environment) / f"{name}.config.toml"))
        overrides = map(_parse_override, self._values_of("--config"))
        models = ({"model": model} for model in self._values_of("--model"))
        return merged(*layers, *project, *overrides, *models)

    def _settings(self, environment: Environment, untracked: dict[str, Any]) -> _Settings:
        """Return the settings that a job has, apart from those that cyberine makes."""
        tracked = read_settings(environment.worktree / _PROJECT_SETTINGS)
        layers = [untracked, tracked] if self._is_trusted(environment) else []
        return _Settings.model_validate(self._own_settings(environment, *layers))

    def _is_trusted(self, environment: Environment) -> bool:
        projects = _Settings.model_validate(self._own_settings(environment)).projects
        return projects.get(str(environment.checkout), _Project()).trust_level == "trusted"

    def _untracked_settings(self, environment: Environment) -> dict[str, Any]:
        """Return the settings of the project that only the user's checkout has."""
        if (
            environment.checkout is None
            or (environment.worktree / _PROJECT_SETTINGS).exists()
            or not self._is_trusted(environment)
            or self._values_of("--profile")  # it takes only one
        ):
            return {}
        settings = read_settings(environment.checkout / _PROJECT_SETTINGS)
        return {key: settings[key] for key in _UNTRACKED_SETTINGS if key in settings}

    async def _listed_models(self, environment: Environment) -> list[str]:
        """Return the models that codex offers. The first is its default."""
        catalog = _Catalog.parse((await self.query(environment, "debug", "models")).stdout)
        ranked = sorted(catalog.models, key=lambda model: model.priority)
        return [model.slug for model in ranked if model.visibility == "list"]

    async def _own_home(
        self,
        environment: Environment,
        request: EngineRequest,
        sessions: Path,
        credentials: Mapping[str, str],
    ) -> Path | None:
        """Give codex a home with the user's settings and login, and the job's own sessions.

        Without the sandbox it is made of links. Return None where codex would act differently
        there: it ties the user's trust in a hook, and a login in the system's keyring, to the
        home's path.
        """
        real, settings = _home(environment).absolute(), self._own_settings(environment)
        if environment.sandboxed:
            environment.mount(sessions, real / "sessions")
            return real
        home, obstacle = _new_directory(environment, "home"), ""
        for entry in real.glob("*"):
            if not any(map(entry.match, _SESSION_STORES)):
                (home / entry.name).symlink_to(entry)
        (home / "sessions").symlink_to(sessions)
        has_key = "CODEX_API_KEY" in credentials or "CODEX_ACCESS_TOKEN" in credentials
        if "hooks" in settings or (real / "hooks.json").exists():
            obstacle = "your hooks would not run if it did"
        elif not has_key and _Settings.model_validate(settings).uses_openai_login:
            status = await self.query(environment, "login", "status", env={"CODEX_HOME": str(home)})
            obstacle = "its login is not in a file" if status.exit_code else ""
        if obstacle and request.session_directory:
            environment.log(f"codex keeps no session, as {obstacle}")
        if obstacle and self._untracked_settings(environment):
            environment.log(
                f"codex does not get your untracked {_PROJECT_SETTINGS}; "
                "name it in .gitignore and .worktreeinclude"
            )
        return None if obstacle else home

    async def _read_only_options(
        self, request: EngineRequest, environment: Environment
    ) -> list[str]:
        options, denied = _config_options(_REFUSE_REQUESTS), _denied_paths(environment)
        if environment.sandboxed and not denied:
            if request.tries_code:
                _add_rule(environment, _ALLOW_REMOVAL)
            return [_NO_SANDBOX, *options]
        await self._check_sandbox(environment)
        if not environment.sandboxed and _forbids_commands(environment):
            # While any path is denied, codex keeps even an allowed command in its sandbox. So
            # the rules can stay, which `--ignore-rules` would drop with the forbidding ones.
            denied[str(environment.scratch / "codex-denied")] = "deny"
        if not denied:
            # A command that one of the user's rules allows would run outside the sandbox.
            rules = [] if self._values_of("--ignore-rules") else ["--ignore-rules"]
            return ["--sandbox=read-only", *rules, *options]
        # `--sandbox` would replace the permission profile, and its denied paths with it.
        network = {"enabled": environment.sandboxed}  # as without denied paths
        if request.tries_code:
            options += _writable_directories(environment)
            return [*_profile_options(_workspace_profile(denied, network)), *options]
        profile = {"extends": ":read-only", "filesystem": denied, "network": network}
        return [*_profile_options(profile), *options]

    async def _edit_options(self, environment: Environment, settings: _Settings) -> list[str]:
        denied = _denied_paths(environment)
        user_chooses = any(flag.chooses_sandbox for flag in self._flags)
        if environment.sandboxed and not denied and not user_chooses:
            _add_rule(environment, _ALLOW_REMOVAL)
            return [_NO_SANDBOX, *_config_options({"approval_policy": "never"})]
        options = _mcp_approvals(settings)
        if user_chooses:
            if not re.search("danger|yolo", " ".join(self.args)):
                await self._check_sandbox(environment)
            return options
        options += _writable_directories(environment)
        has_proxy = await self._check_sandbox(environment)
        network = merged(*reversed([profile.network for profile in settings.profiles()]))
        if network.get("enabled") is True:
            return options + _profile_options(_workspace_profile(denied, network))
        is_open = environment.sandboxed or settings.network_access
        if has_proxy and not is_open:
            options += _config_options(_LOOPBACK_ONLY)
        enabled = is_open or has_proxy
        if denied:
            return options + _profile_options(_workspace_profile(denied, {"enabled": enabled}))
        access = {"sandbox_workspace_write.network_access": enabled}
        return ["--sandbox=workspace-write", *options, *_config_options(access)]

    async def _check_sandbox(self, environment: Environment) -> bool:
        """Fail if its sandbox cannot start, as codex would fail every command and exit 0.

        Return whether its proxy works, which a version or an administrator may rule out.
        """
        options = _profile_options({"extends": ":read-only", "network": {"enabled": True}})
        options += _config_options(_LOOPBACK_ONLY)
        test = ("printenv", "CODEX_NETWORK_PROXY_ACTIVE")
        output = await self.query(environment, "sandbox", *options, "--", *test)
        if not output.exit_code or "bwrap" not in output.stderr:
            return not output.exit_code
        hint = NAMESPACE_HINT
        if environment.sandboxed:
            hint = (
                "It needs that for the paths that its permission profile denies. Use another "
                'engine, or set sandbox = "off" in your own cyberine.toml.'
            )
        reason = last_lines(output.stderr, 1)
        raise EngineError("missing", f"codex cannot start its own sandbox ({reason}). {hint}")

    async def _credentials(self, environment: Environment) -> dict[str, str]:
        settings = _Settings.model_validate(self._own_settings(environment))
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
        if cloud := CLOUD_OF_PROGRAM.get(Path(provider.token_command).name):
            return headers | cloud.grant(environment)
        if settings.model_provider.startswith("amazon-bedrock"):
            configured = dotenv_variables(_home(environment) / ".env")
            return headers | provider_credentials(environment, settings.model_provider, configured)
        return headers

    async def _refresh_login(self, environment: Environment) -> None:
        """Have one job refresh an expired login, as codex takes no lock for that by itself."""
        login = (_home(environment) / "auth.json").resolve()
        if expiring(read_login(login), time.time()):
            with await wait_for_lock(refresh_lock(login), REFRESH_SECONDS) or nullcontext():
                if expiring(read_login(login), time.time()):
                    await self._listed_models(environment)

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


def _parse_flags(words: Sequence[str]) -> Iterator[_Flag]:
    """Give the flags that matter here their long names, and join each to its value."""
    unread = iter(words)
    for word in unread:
        if (name := _LONG_FLAGS.get(word[:2])) and word[2:]:
            word = f"{name}={word[2:].removeprefix('=')}"
        elif _FLAG_WITH_VALUE.fullmatch(f"{name or word}=") and "=" not in word:
            word = f"{name or word}={next(unread, '')}"
        yield _Flag(*found.groups()) if (found := _FLAG_WITH_VALUE.fullmatch(word)) else _Flag(word)


def _parse_override(text: str) -> dict[str, Any]:
    """Parse `KEY=VALUE`, in which a value that is not TOML is a string."""
    key, _, value = text.partition("=")
    for written in (value, _inline_toml(value)):
        with suppress(ValueError):
            return tomllib.loads(f"{key}={written}")
    return {}


def _new_directory(environment: Environment, name: str) -> Path:
    return Path(tempfile.mkdtemp(prefix=f"codex-{name}-", dir=environment.scratch))


def _without_comma(environment: Environment, image: Path) -> Path:
    """Return a path that `--image` does not take for a list."""
    if "," not in image.name:
        return image
    return Path(shutil.copy(image, _new_directory(environment, "image") / f"image{image.suffix}"))


def _mcp_approvals(settings: _Settings) -> list[str]:
    """Approve the tools of each MCP server for which the settings say nothing else."""
    approved = {
        name: {"default_tools_approval_mode": "approve"}
        for name, server in settings.mcp_servers.items()
        if not server.default_tools_approval_mode
    }
    return _config_options({"mcp_servers": approved}) if approved else []


def _writable_directories(environment: Environment) -> list[str]:
    """Return the options that let a job write to its artifacts and to the user's caches."""
    paths = {home_path(environment, name) for name in CACHES}
    paths.add(home_path(environment, ".cache", moved_by="XDG_CACHE_HOME"))
    # One that holds the checkout, or cyberine's worktrees, is more than a cache.
    roots = [root.resolve() for root in project_roots(environment)]
    real = sorted({path.resolve() for path in paths if path.is_dir()})
    caches = [path for path in real if not any(root.is_relative_to(path) for root in roots)]
    return [f"--add-dir={path}" for path in (environment.scratch / ARTIFACTS_DIRECTORY, *caches)]


def _add_rule(environment: Environment, rule: str) -> None:
    """In the sandbox, show codex the user's command rules with one more."""
    real = _home(environment) / "rules"
    if real.is_symlink():  # nothing can be mounted on it
        return
    rules = _new_directory(environment, "rules")
    for path in real.glob("*.rules"):
        (rules / path.name).write_text(read_or_empty(path), encoding="utf-8")
    (rules / f"{rules.name}.rules").write_text(rule, encoding="utf-8")
    environment.mount(rules, real)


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
        project = read_settings(root / _PROJECT_SETTINGS)
        settings = _Settings.model_validate(merged(_user_settings(environment), project))
        for profile in settings.profiles():
            denied = merged(_denials(profile.filesystem), denied)
    return denied


def _denials(table: Mapping[str, Any]) -> dict[str, Any]:
    kept: dict[str, Any] = {}
    for path, access in table.items():
        if isinstance(access, dict) and (below := _denials(access)):
            kept[path] = below
        elif access in ("deny", "none"):
            kept[path] = "deny"
    return kept


def _workspace_profile(denied: Mapping[str, Any], network: Mapping[str, Any]) -> dict[str, Any]:
    return {"extends": ":workspace", "filesystem": denied, "network": network}


def _config_options(settings: Mapping[str, Any]) -> list[str]:
    return [f"--config={key}={_inline_toml(value)}" for key, value in settings.items()]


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
