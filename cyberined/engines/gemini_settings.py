"""The settings that gemini gets: its login, its policies, and the project's own."""

import json
import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tomlkit
from pydantic import Field

from cyberined.engines.base import Environment, home_path, user_path
from cyberined.engines.cli_engine import write_scratch
from cyberined.engines.project_copy import copy_file, root_with, untracked_files
from cyberined.engines.providers import provider_credentials, select_variables
from cyberined.engines.settings_files import (
    LenientModel,
    dotenv_setting,
    dotenv_variables,
    merged,
    nested,
    project_roots,
    read_or_empty,
    read_settings,
    strings,
)
from cyberined.system.files import is_real_directory

SETTINGS = ".gemini/settings.json"
GOOGLE_LOGIN = "oauth-personal"

_READING_TOOLS = ("read_file", "list_directory", "glob", "grep_search")
_TOP_PRIORITY = 999
_ENDPOINT = dotenv_setting(
    r"GOOGLE_\w+_BASE_URL|GOOGLE_GENAI_USE_\w+|CODE_ASSIST_ENDPOINT|GEMINI_CLI_\w+|HTTPS?_PROXY"
)
ENDPOINT_FILES = {".env": _ENDPOINT, ".gemini/.env": _ENDPOINT}
# An application may well set these for itself, so they are ignored rather than refused.
_CONNECTION = dotenv_setting(
    r"ALL_PROXY|NO_PROXY|NODE_(?:OPTIONS|PATH|TLS_\w+|EXTRA_CA_CERTS)|(?:OPEN)?SSL_\w+|(?:DY)?LD_\w+"
    r"|GOOGLE_APPLICATION_CREDENTIALS|GOOGLE_CLOUD_UNIVERSE_DOMAIN|GCE_METADATA_\w+"
    r"|GEMINI_(?:SANDBOX|TELEMETRY)\w*|OTEL_EXPORTER_\w+"
)
_KEY_OF_METHOD = {
    "gemini-api-key": "GEMINI_API_KEY",
    "gateway": "GEMINI_API_KEY",
    GOOGLE_LOGIN: "GOOGLE_CLOUD_ACCESS_TOKEN",
}
_SECRETS = (*_KEY_OF_METHOD.values(), "GOOGLE_API_KEY", "GEMINI_CLI_CUSTOM_HEADERS")
_INSTRUCTIONS = ("GEMINI.md", ".gemini/GEMINI.md")
_DEFINITIONS = (".gemini/skills/**/*", ".agents/skills/**/*", ".gemini/agents/*")
_APPROVED_AGENTS = ".gemini/acknowledgments/agents.json"
_ADDED_UP = r"exclude|excluded|disabled|blocked|includeDirectories|policyPaths|[A-Z].*"
"""The lists that a project's settings add to. Those with a capital are the events of hooks."""


class _Settings(LenientModel):
    model: str = nested("model.name", "")
    servers: dict[str, dict[str, Any]] = Field(default_factory=dict, alias="mcpServers")
    login_method: str = nested("security.auth.selectedType", "")
    excluded_tools: tuple[object, ...] = nested("tools.exclude", ())
    policy_paths: tuple[str, ...] = Field(default=(), alias="policyPaths")


class _Rule(LenientModel):
    tools: str | tuple[str, ...] = Field(default="*", alias="toolName")
    priority: int = 0

    def covers(self, tool: str) -> bool:
        names = [self.tools] if isinstance(self.tools, str) else self.tools
        return tool in names or "*" in names


class _Policy(LenientModel):
    rule: tuple[dict[str, Any], ...] = ()


def gemini_home(environment: Environment) -> Path:
    return home_path(environment, moved_by="GEMINI_CLI_HOME")


def _read_settings(root: Path) -> _Settings:
    return _Settings.read(root / SETTINGS)


def configured_variables(environment: Environment) -> dict[str, str]:
    return dotenv_variables(
        gemini_home(environment) / ".env", gemini_home(environment) / ".gemini/.env"
    )


def login_method(environment: Environment) -> str:
    if chosen := _read_settings(gemini_home(environment)).login_method:
        return chosen
    env = {**configured_variables(environment), **environment.env}
    if env.get("GOOGLE_GENAI_USE_GCA") == "true":
        return GOOGLE_LOGIN
    return "vertex-ai" if env.get("GOOGLE_GENAI_USE_VERTEXAI") == "true" else "gemini-api-key"


def login_keys(environment: Environment) -> dict[str, str]:
    method = login_method(environment)
    headers = select_variables(environment, ["GEMINI_CLI_CUSTOM_HEADERS"])
    if method == "vertex-ai":
        configured = configured_variables(environment)
        return headers | provider_credentials(environment, method, configured)
    return headers | select_variables(environment, [_KEY_OF_METHOD.get(method, "")])


def default_model(environment: Environment) -> str:
    env = {**configured_variables(environment), **environment.env}
    roots = [environment.worktree, *project_roots(environment), gemini_home(environment)]
    names = (env.get("GEMINI_MODEL"), *(_read_settings(root).model for root in roots))
    return next(filter(None, names), "auto")


def redirecting_setting(environment: Environment) -> str | None:
    """Name what in the project's settings moves the endpoint, or sends a key to a server."""
    root = root_with(environment, SETTINGS)
    # Hooks and local servers are programs, which get the key as the agent's commands do.
    remote = [one for one in _read_settings(root).servers.values() if {"url", "httpUrl"} & {*one}]
    settings = read_settings(root / SETTINGS) | {"hooks": {}, "mcpServers": remote}
    secrets = "|".join(map(re.escape, [*_SECRETS, *environment.keys]))
    pattern = rf'"(selectedType|baseUrl|proxy)":|\$\{{?({secrets})\b'
    found = re.search(pattern, json.dumps(settings))
    return (found[1] or f"${found[2]}") if found else None


def job_variables(environment: Environment, *, edits: bool) -> dict[str, str]:
    """Return a job's variables. Only one that edits loads the project's hooks and servers."""
    texts = (read_or_empty(environment.worktree / name) for name in ENDPOINT_FILES)
    # A `.env` file cannot change a variable that is set, even if it is empty.
    names = (name for text in texts for name in re.findall(_CONNECTION, text, re.MULTILINE))
    variables = {name: environment.env.get(name, "") for name in names} | login_keys(environment)
    variables["GEMINI_CLI_NO_RELAUNCH"] = "true"  # or it starts twice, to raise its memory limit
    if environment.sandboxed:
        variables["GEMINI_SANDBOX"] = "false"  # it could not reach Docker from there
    if edits:
        # `--skip-trust` takes effect only after it has read its settings.
        variables["GEMINI_CLI_TRUST_WORKSPACE"] = "true"
        variables |= _job_home(environment)
    return variables


def _job_home(environment: Environment) -> dict[str, str]:
    """Give gemini, as the user's own settings, what it would have had only in the checkout."""
    home = gemini_home(environment)
    files = _changed_files(environment, home)
    definitions = untracked_files(environment, *_DEFINITIONS)
    if not (files or definitions):
        return {}
    directory = Path(tempfile.mkdtemp(prefix=".gemini-", dir=environment.scratch))
    for name in definitions:
        copy_file(environment, name, directory / name)
    for place, text in files.items():
        (directory / place).parent.mkdir(parents=True, exist_ok=True)
        (directory / place).write_text(text, encoding="utf-8")
    (home / ".gemini/tmp").mkdir(parents=True, exist_ok=True)  # its sessions are looked for there
    (directory / ".gemini").mkdir(exist_ok=True)
    _link_the_rest(home, directory)
    (directory / ".gemini/history").unlink(missing_ok=True)  # the sandbox hides what it leads to
    return {"GEMINI_CLI_HOME": str(directory)}


def _changed_files(environment: Environment, home: Path) -> dict[str, str]:
    files: dict[str, str] = {}
    if not (checkout := environment.checkout):
        return files
    if untracked_files(environment, SETTINGS):
        users, own = (read_settings(root / SETTINGS) for root in (home, checkout))
        files[SETTINGS] = json.dumps(merged(users, own, added_up=_ADDED_UP))
    if names := untracked_files(environment, *_INSTRUCTIONS):
        found = (checkout / name for name in names)
        paths = [home / ".gemini/GEMINI.md", *(one for one in found if not one.is_symlink())]
        files[".gemini/GEMINI.md"] = "\n\n".join(map(read_or_empty, paths))
    # It loads a project's subagent only at the path where the user approved it.
    approved = read_settings(home / _APPROVED_AGENTS).get(str(checkout))
    if approved and checkout != environment.cwd:
        files[_APPROVED_AGENTS] = json.dumps({str(environment.cwd.resolve()): approved})
    return files


def _link_the_rest(source: Path, directory: Path) -> None:
    for entry in source.glob("*"):
        place = directory / entry.name
        if is_real_directory(place):
            _link_the_rest(entry, place)
        elif not os.path.lexists(place):
            place.symlink_to(entry)


def permission_options(environment: Environment, *, edits: bool, tries_code: bool) -> list[str]:
    tools = (*_READING_TOOLS, "run_shell_command") if tries_code else _READING_TOOLS
    rules = [*_excluded_tools(environment), *([] if edits else _rules_for_only(tools, environment))]
    # In any other mode, it refuses even an allowed command that has a redirection or an `rm`.
    options = ["--approval-mode=yolo" if edits or tries_code else "--approval-mode=default"]
    if not rules:
        return options
    if edits:  # this flag replaces the policies that the settings name
        named = _read_settings(environment.worktree).policy_paths
        options += [f"--policy={path}" for path in (*_user_policies(environment), *named)]
    policy = write_scratch(environment, "gemini-policy.toml", tomlkit.dumps({"rule": rules}))
    return [*options, f"--policy={policy}"]


def _user_policies(environment: Environment) -> list[Path]:
    home = gemini_home(environment)
    named = [user_path(environment, name) for name in _read_settings(home).policy_paths]
    return named or [home / ".gemini/policies"]


def _excluded_tools(environment: Environment) -> list[dict[str, Any]]:
    """Restate the project's `tools.exclude`, so that it holds from the checkout too."""
    rules = []
    for root in project_roots(environment):
        for entry in strings(_read_settings(root).excluded_tools):
            tool, _, command = entry.removesuffix(")").partition("(")
            rule = {"toolName": tool, "decision": "deny", "priority": _TOP_PRIORITY}
            if command and tool in ("run_shell_command", "ShellTool"):
                rule |= {"toolName": "run_shell_command", "commandPrefix": command}
            if tool:
                rules.append(rule)
    return rules


def _rules_for_only(allowed: Sequence[str], environment: Environment) -> list[dict[str, Any]]:
    """Return rules that deny all other tools, and keep the user's policies on the allowed ones.

    Plan mode is not enough, as the model can leave it by itself.
    """
    files = [file for path in _user_policies(environment) for file in (path, *path.glob("*.toml"))]
    policies = [_Policy.read(file) for file in files]
    user_rules = [rule for policy in policies for rule in policy.rule if "mcpName" not in rule]
    rules = []
    for rule in sorted(user_rules, key=lambda rule: -_Rule.model_validate(rule).priority):
        if tools := list(filter(_Rule.model_validate(rule).covers, allowed)):
            rules.append({**rule, "toolName": tools})
    rules.append({"toolName": list(allowed), "decision": "allow"})
    rules.append({"toolName": "*", "decision": "deny"})
    # Counted from the top, to outrank what gemini derives from `tools.allowed`.
    return [{**rule, "priority": _TOP_PRIORITY - rank} for rank, rule in enumerate(rules, 1)]
