"""Claude Code's settings, and what a job needs on top of those that claude finds by itself."""

import json
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import Field

from cyberined.engines import claude_permissions
from cyberined.engines.base import Environment, home_path
from cyberined.engines.settings_files import (
    LenientModel,
    PermissionRules,
    json_object,
    merged,
    nested,
    project_roots,
    read_or_empty,
    read_settings,
    strings,
)

Json = dict[str, Any]

_PROJECT_SETTINGS = (".claude/settings.json", ".claude/settings.local.json")
_INSTRUCTIONS = ("CLAUDE.md", ".claude/CLAUDE.md", "CLAUDE.local.md")
_EXTENSIONS = (".claude/rules", ".claude/skills", ".claude/agents", ".claude/commands")
_IMPORT = re.compile(r"(?<!\S)@([^\s~/]\S*)")
_MANAGED_DIRECTORIES = (Path("/etc/claude-code"), Path("/Library/Application Support/ClaudeCode"))
_PATH_RULE = re.compile(r"(Read|Edit|Write|MultiEdit|NotebookEdit|Glob|Grep)\((.+)\)")

# What decides where a request goes, who can read it on the way, or what code runs beside the key.
_ROUTE_VARIABLE = re.compile(
    r"(ANTHROPIC|AWS|AZURE|CLOUDSDK|CLOUD_ML|GCE|GOOGLE|SSL|LD|DYLD)_\w+|\w+_PROXY"
    r"|_?CLAUDE\w*_(URL|BASE|HOST|SOCKET|PROXY|CERT|CLIENT|O?AUTH|USE|PREFIX|WRAPPER|DIR)(_\w+)?"
    r"|(NODE|BUN)_(OPTIONS|EXTRA_CA_CERTS|(TLS|USE|CONFIG)_\w+)",
    re.IGNORECASE,
)
_LOGIN_SETTING = re.compile(r"\w+(Helper|AuthRefresh|CredentialExport)|forceLogin\w+")
# Named even if the project does not set them, as claude reloads settings that an agent changes.
_CONNECTION_VARIABLES = (
    *("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "http_proxy", "https_proxy", "all_proxy"),
    *("NODE_EXTRA_CA_CERTS", "NODE_TLS_REJECT_UNAUTHORIZED", "SSL_CERT_FILE", "SSL_CERT_DIR"),
)


class _Settings(LenientModel):
    env: dict[str, object] = Field(default_factory=dict)
    permissions: PermissionRules = PermissionRules()
    directories: tuple[object, ...] = nested("permissions.additionalDirectories", ())
    has_sandbox: bool = nested("sandbox.enabled", False)
    deny_read: object = nested("sandbox.filesystem.denyRead", None)
    deny_write: object = nested("sandbox.filesystem.denyWrite", None)


class _Servers(LenientModel):
    servers: Json = Field(default_factory=dict, alias="mcpServers")
    rejected: tuple[object, ...] = Field(default=(), alias="disabledMcpjsonServers")
    turned_off: tuple[object, ...] = Field(default=(), alias="disabledMcpServers")
    projects: Json = Field(default_factory=dict)


def configured_variables(environment: Environment) -> dict[str, str]:
    """Return the variables that the user's own settings set."""
    layers = _user_settings(environment)
    return {name: str(value) for settings in layers for name, value in settings.env.items()}


def route_guard(environment: Environment) -> dict[str, str]:
    """Return the variables that keep a project's settings from choosing an endpoint or a login.

    With HOST_KEEPS_ROUTE, claude takes its provider, address, keys and key helpers from the user
    alone. HOST_KEPT_ENV names further variables that it treats in the same way.
    """
    names = [*_CONNECTION_VARIABLES, *ignored_variables(environment)]
    return {
        "CLAUDE_CODE_HOST_KEEPS_ROUTE": "1",
        "CLAUDE_CODE_HOST_KEPT_ENV": ",".join(dict.fromkeys(names)),
    }


def ignored_variables(environment: Environment) -> list[str]:
    """List the variables that the project's settings set, and that only the user may."""
    names = {name for one in _project_settings(environment) for name in one.env}
    return sorted(filter(_ROUTE_VARIABLE.fullmatch, names))


def needs_route_guard(environment: Environment) -> bool:
    """Return whether the project's settings set any variable, or any means of logging in."""
    files = map(read_settings, _project_files(environment))
    return any(one.get("env") or any(map(_LOGIN_SETTING.fullmatch, one)) for one in files)


def job_settings(environment: Environment, own: Json, *, read_only: bool) -> Json:
    """Return the value of `--settings`. `own` is what the user gives for that flag."""
    layers = [] if read_only else [*_untracked_settings(environment), _approval_hook(environment)]
    if environment.sandboxed and not _needs_own_sandbox(environment):
        layers.append({"sandbox": {"enabled": False}})
    asked = strings(_Settings.model_validate(own).permissions.ask)
    rules = {"permissions": {"deny": _deny_rules(environment) + asked}}
    servers = {"disabledMcpjsonServers": _disabled_servers(environment)}
    return merged(*layers, own, rules, servers, added_up=".*")


def ending_at_first_answer(settings: Json) -> Json:
    """Add a hook that keeps claude from asking again when a model answers a schema in text."""
    hook = {"type": "command", "command": """echo '{"continue": false}'"""}
    return merged(settings, {"hooks": {"Stop": [{"hooks": [hook]}]}}, added_up="Stop")


def untracked_servers(environment: Environment) -> Json:
    """Return the MCP servers that claude would start in the checkout, and not in the worktree."""
    servers: Json = {}
    for path in _untracked(environment, ".mcp.json"):
        servers |= _Servers.read(path).servers
    if environment.cwd != environment.checkout:
        servers |= _local_servers(environment).servers
    disabled = _disabled_servers(environment)
    return {name: server for name, server in servers.items() if name not in disabled}


def _local_servers(environment: Environment) -> _Servers:
    """Read what claude has stored about MCP servers under the checkout's path."""
    state = _Servers.read(_state_file(environment))
    local = state.projects.get(str(environment.checkout))
    return _Servers.model_validate(local if isinstance(local, dict) else {})


def _disabled_servers(environment: Environment) -> list[str]:
    files = [*_project_files(environment), *_user_files(environment)]
    layers = [_local_servers(environment), *map(_Servers.read, files)]
    return strings(name for one in layers for name in (*one.rejected, *one.turned_off))


def copy_untracked(environment: Environment) -> Path:
    """Copy the instructions, rules, skills and subagents that only the checkout has.

    Return a directory for claude to add. In the worktree they could end up in the result.
    """
    rules = _copies(environment) / ".claude/rules"
    rules.mkdir(parents=True, exist_ok=True)
    if checkout := environment.checkout:
        names = _INSTRUCTIONS if has_instructions(checkout) else ("AGENTS.md",)
        for number, path in enumerate(_untracked(environment, *names)):
            text = _with_full_imports(environment, path, checkout)
            (rules / f"{number}-{path.name}").write_text(text, encoding="utf-8")
        entries = (path for name in _EXTENSIONS for path in checkout.glob(f"{name}/*"))
        for path in _untracked(environment, *(str(one.relative_to(checkout)) for one in entries)):
            _copy(environment, str(path.relative_to(checkout)))
    return _copies(environment)


def has_instructions(root: Path) -> bool:
    """Return whether a project has a CLAUDE.md. claude reads AGENTS.md only if it has none."""
    return any((root / name).is_file() for name in _INSTRUCTIONS)


def _with_full_imports(environment: Environment, path: Path, checkout: Path) -> str:
    """Read an instruction file, and point its relative `@path` imports at the worktree."""

    def in_full(found: re.Match[str]) -> str:
        imported = path.parent.relative_to(checkout) / found[1]
        with suppress(OSError):
            if (environment.worktree / imported).is_file():
                return f"@{environment.cwd / imported}".replace(" ", "\\ ")
        return found[0]

    return _IMPORT.sub(in_full, read_or_empty(path))


def _untracked(environment: Environment, *names: str) -> Iterator[Path]:
    for name in names:
        path = environment.checkout and environment.checkout / name
        if path and os.path.lexists(path) and not os.path.lexists(environment.worktree / name):
            yield path


def _untracked_settings(environment: Environment) -> Iterator[Json]:
    """Read the settings that only the checkout has, less those that choose a route or a login.

    They are passed with `--settings`, which the route guard does not cover.
    """
    for path in _untracked(environment, *_PROJECT_SETTINGS):
        raw = read_settings(path)
        settings = _Settings.model_validate(raw)
        yield {
            **{key: value for key, value in raw.items() if not _LOGIN_SETTING.fullmatch(key)},
            "hooks": json_object(_with_copied_scripts(environment, json.dumps(raw.get("hooks")))),
            "env": {k: v for k, v in settings.env.items() if not _ROUTE_VARIABLE.fullmatch(k)},
            "permissions": {"additionalDirectories": strings(settings.directories)},
        }


def _with_copied_scripts(environment: Environment, hooks: str) -> str:
    """Point hooks at copies of their untracked scripts. One that fails may block every tool."""
    root = rf"\$\{{?CLAUDE_PROJECT_DIR\}}?|{re.escape(str(environment.checkout))}"
    script = rf"""(?:(?:{root})(?P<quote>\\")?/|(?<![\w/.~])(?:\./)?)(?P<name>\.claude/[\w./-]+)"""

    def to_copy(found: re.Match[str]) -> str:
        if not any(_untracked(environment, found["name"])):
            return found[0]
        _copy(environment, "/".join(found["name"].split("/")[:2]))  # with what it may import
        return (
            f"{json.dumps(str(_copies(environment)))[1:-1]}{found['quote'] or ''}/{found['name']}"
        )

    return re.sub(script, to_copy, hooks)


def _copies(environment: Environment) -> Path:
    return environment.scratch / "claude/checkout"


def _copy(environment: Environment, name: str) -> None:
    """Copy a file or a directory from the checkout. claude too passes over what it cannot read."""
    checkout = (environment.checkout or environment.worktree).resolve()
    source, target = (checkout / name).resolve(), _copies(environment) / name
    with suppress(OSError):
        target.parent.mkdir(parents=True, exist_ok=True)
        if not source.is_relative_to(checkout):
            target.symlink_to(source)  # so that the sandbox decides whether it is shown
        elif source.is_dir():
            shutil.copytree(source, target, symlinks=True, dirs_exist_ok=True)
        else:
            shutil.copy(source, target)


def _approval_hook(environment: Environment) -> Json:
    """Answer permission requests. The mode that skips them is refused to root."""
    command = ["echo", claude_permissions.answer()]
    if not environment.sandboxed:
        directories = map(str, (environment.cwd, environment.scratch))
        command = [sys.executable, "-IS", claude_permissions.__file__, *directories]
    hook = {"type": "command", "command": shlex.join(command)}
    return {"hooks": {"PermissionRequest": [{"hooks": [hook]}]}}


def _needs_own_sandbox(environment: Environment) -> bool:
    """Return whether the user turns claude's sandbox on, or the project denies paths in it."""
    denies_paths = any(one.deny_read or one.deny_write for one in _project_settings(environment))
    return denies_paths or any(one.has_sandbox for one in _user_settings(environment))


def _project_files(environment: Environment) -> list[Path]:
    return [root / name for root in project_roots(environment) for name in _PROJECT_SETTINGS]


def _project_settings(environment: Environment) -> list[_Settings]:
    return [*map(_Settings.read, _project_files(environment))]


def _state_file(environment: Environment) -> Path:
    return home_path(environment, moved_by="CLAUDE_CONFIG_DIR") / ".claude.json"


def _user_files(environment: Environment) -> list[Path]:
    """List the settings that no repository controls. Later ones win."""
    paths = [
        _state_file(environment),
        home_path(environment, ".claude", moved_by="CLAUDE_CONFIG_DIR") / "settings.json",
    ]
    for managed in _MANAGED_DIRECTORIES:
        paths.append(managed / "managed-settings.json")
        paths += sorted(managed.glob("managed-settings.d/*.json"))
    return paths


def _user_settings(environment: Environment) -> list[_Settings]:
    return [*map(_Settings.read, _user_files(environment))]


def _deny_rules(environment: Environment) -> list[str]:
    """Restate the rules that deny or ask, so that no change to the worktree lifts one."""
    trusted, *others = (
        [
            rule
            for name in _PROJECT_SETTINGS
            for rule in _Settings.read(root / name).permissions.denied
        ]
        for root in project_roots(environment)
    )
    # `Read(!file)` makes an exception to the rules before it, so a result may not add one.
    added = [rule for rules in others for rule in rules if "(!" not in rule and rule not in trusted]
    rules = [_anchored(environment.cwd, rule) for rule in (*trusted, *added)]
    asked = [
        _anchored(path.parent, rule)
        for path in _user_files(environment)
        for rule in strings(_Settings.read(path).permissions.ask)
    ]
    user_rules = [rule for user in _user_settings(environment) for rule in user.permissions.denied]
    return [
        *asked,
        *rules,
        *filter(None, (_moved_to_worktree(environment, rule) for rule in (*user_rules, *rules))),
    ]


def _anchored(root: Path, rule: str) -> str:
    """Spell out a `/path` rule, whose meaning depends on the file that it is in."""
    found = _PATH_RULE.fullmatch(rule)
    if found and found[2].startswith("/") and not found[2].startswith("//"):
        return f"{found[1]}({_absolute_pattern(root)}{found[2]})"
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
