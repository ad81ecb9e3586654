"""The settings that opencode gets: the user's, and those of the project that move no key.

opencode would take endpoints and plugins from a repository too, and write into its `.opencode`. So
it is told to load nothing from there, and is given the rest in a directory of the job's own.
"""

import json
import os
import re
import tempfile
from collections.abc import Collection, Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import Field

from cyberined.engines.base import Environment, home_path, user_path
from cyberined.engines.project_copy import copy_file, files_in, root_with, untracked_files
from cyberined.engines.providers import cloud_of, needs_key, provider_credentials, select_variables
from cyberined.engines.settings_files import (
    LenientModel,
    jsonc_object,
    merged,
    nested,
    project_roots,
    read_or_empty,
    read_settings,
    strings,
)

READ_ONLY_AGENT = "cyberine-reader"

_INLINE_SETTINGS = "OPENCODE_CONFIG_CONTENT"
_DIRECTORY = "OPENCODE_CONFIG_DIR"
_READING_TOOLS = ("read", "grep", "glob", "list")
_TRYING_TOOLS = (*_READING_TOOLS, "bash", "external_directory")
_FILES = ("opencode.json", "opencode.jsonc")
_PROJECT_SETTINGS = (*_FILES, *(f".opencode/{name}" for name in _FILES))
_INSTRUCTION_FILES = ("AGENTS.md", "CLAUDE.md", "CONTEXT.md")
_PASSED_SETTINGS = (
    *("agent", "mode", "default_agent", "subagent_depth", "command", "skills", "mcp", "tools"),
    *("formatter", "lsp", "shell", "reference", "references", "watcher", "attachment"),
    *("tool_output", "compaction", "experimental"),
)
_AGENT_FILES = tuple(f".opencode/{name}/**/*" for name in ("agent", "agents", "mode", "modes"))
_TOOL_FILES = (".opencode/tool/**/*", ".opencode/tools/**/*")
_TOOL_IMPORTS = (".opencode/lib/**/*", ".opencode/package.json")
_PACKAGE_FILES = ("node_modules", "package.json", "package-lock.json")
_UNTRACKED = "untracked"
_OWN_SKILLS = (".opencode/skill", ".opencode/skills")
_SHARED_SKILLS = (".claude/skills", ".agents/skills")
_REFERENCE = re.compile(r"\{(env|file):([^}]+)\}")


class _Rule(NamedTuple):
    """One entry of `permission`. The last rule that matches a call decides."""

    tool: str
    pattern: str
    action: str

    def covers(self, other: "_Rule") -> bool:
        return fnmatchcase(other.tool, self.tool) and fnmatchcase(other.pattern, self.pattern)


class _Agent(LenientModel):
    permission: str | dict[str, Any] = Field(default_factory=dict)
    tools: dict[str, object] = Field(default_factory=dict)

    def rules(self) -> Iterator[_Rule]:
        for tool in (tool for tool, enabled in self.tools.items() if enabled is False):
            yield _Rule("edit" if tool in ("write", "patch") else tool, "*", "deny")
        for tool, patterns in _as_table(self.permission).items():
            for pattern, action in _as_table(patterns).items():
                if action in ("allow", "ask", "deny"):
                    yield _Rule(tool, pattern, action)


class _Provider(LenientModel):
    npm: str = ""
    env: tuple[str, ...] = ()


class Settings(_Agent):
    agent: dict[str, _Agent] = Field(default_factory=dict)
    model: str = ""
    provider: dict[str, Any] = Field(default_factory=dict)
    instructions: tuple[object, ...] = ()
    skill_paths: tuple[object, ...] = nested("skills.paths", ())


def _user_directory(environment: Environment) -> Path:
    return home_path(environment, ".config", moved_by="XDG_CONFIG_HOME") / "opencode"


def user_settings(environment: Environment) -> Settings:
    """Read the user's settings files. `opencode debug config` would log the keys in them."""
    files = [_user_directory(environment) / name for name in ("config.json", *_FILES)]
    files.append(Path(environment.env.get("OPENCODE_CONFIG", "")))
    extras = [home_path(environment, ".opencode"), environment.env.get(_DIRECTORY)]
    files += [Path(extra, name) for extra in extras if extra for name in _FILES]
    texts = [*map(read_or_empty, files), environment.env.get(_INLINE_SETTINGS, "")]
    return Settings.model_validate(merged(*(jsonc_object(text) for text in texts)))


def _settings_of(environment: Environment, provider: str) -> str:
    return json.dumps(user_settings(environment).provider.get(provider))


def has_login(environment: Environment, provider: str) -> bool:
    settings = _settings_of(environment, provider)
    has_key = provider_keys(environment, provider) or '"apiKey"' in settings
    return bool(has_key) or not needs_key(provider) or _has_stored_login(environment, provider)


def _has_stored_login(environment: Environment, provider: str) -> bool:
    logins = home_path(environment, ".local/share", moved_by="XDG_DATA_HOME") / "opencode/auth.json"
    return provider in read_settings(logins)


def provider_keys(environment: Environment, provider: str) -> dict[str, str]:
    settings = _settings_of(environment, provider)
    files = re.findall(r"\{file:(~?/[^}]+)\}", settings)
    environment.expose(*(user_path(environment, name) for name in files))
    named = select_variables(environment, re.findall(r"\{env:(\w+)\}", settings))
    if _has_stored_login(environment, provider):
        return named
    definition = _Provider.parse(settings)
    named |= select_variables(environment, definition.env)
    # A provider under a name of the user's choosing reveals its cloud by the SDK that it loads.
    sdk = definition.npm.removeprefix("@ai-sdk/").partition("/")[0]
    uses_cloud = cloud_of(sdk) and '"apiKey"' not in settings
    return named | provider_credentials(environment, sdk if uses_cloud else provider)


def _as_table(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {"*": value}


def _project_rules(environment: Environment) -> list[_Rule]:
    """Collect the project's denials, and the exceptions that its most trusted settings make."""
    rules: list[_Rule] = []
    for root in project_roots(environment):
        layers = (read_settings(root / name) for name in _PROJECT_SETTINGS)
        settings = Settings.model_validate(merged(*layers))
        found = [*settings.rules(), *settings.agent.get("build", _Agent()).rules()]
        earlier = set(rules)
        for rule in (rule for rule in found if rule not in earlier):
            is_exception = not earlier and any(denial.covers(rule) for denial in rules)
            if rule.action == "deny" or is_exception:
                rules.append(rule)
    return rules


def _rules_for_only(tools: Iterable[str], denials: Iterable[_Rule]) -> Iterator[_Rule]:
    yield _Rule("*", "*", "deny")
    rules = [_Rule("*", "*", "allow"), *denials]
    for tool in tools:
        for rule in (rule for rule in rules if fnmatchcase(tool, rule.tool)):
            # A question would end the run.
            yield _Rule(tool, rule.pattern, "deny" if rule.action == "deny" else "allow")


def _permission(rules: Iterable[_Rule]) -> dict[str, object]:
    table: dict[str, dict[str, str]] = {}
    for tool, pattern, action in rules:
        table.setdefault(tool, {}).pop(pattern, None)  # a repeated rule takes the later place
        table[tool][pattern] = action
    # Some tools, such as webfetch, take no patterns.
    return {tool: one["*"] if list(one) == ["*"] else one for tool, one in table.items()}


def job_variables(
    environment: Environment, provider: str, *, edits: bool, tries_code: bool = False
) -> dict[str, str]:
    """Return the variables that configure a job. Only one that edits gets the project's tools."""
    keys = provider_keys(environment, provider)
    inline = jsonc_object(environment.env.get(_INLINE_SETTINGS, ""))
    project = _project_settings(environment, withheld={*keys, *environment.keys})
    instructions = [*Settings.model_validate(inline).instructions]
    instructions += _instructions(environment, Settings.model_validate(project))
    tools = _TRYING_TOOLS if tries_code else _READING_TOOLS
    job = merged(inline, _permissions(environment, tools), {"instructions": instructions})
    variables = {
        **keys,
        "OPENCODE_DISABLE_PROJECT_CONFIG": "1",
        "OPENCODE_DISABLE_AUTOUPDATE": "1",
        # The user's database would list the session for every worktree of the project.
        "OPENCODE_DB": ":memory:",
        _INLINE_SETTINGS: json.dumps({**job, "snapshot": False}),
    }
    return variables | (_job_directory(environment, project) if edits else {})


def _permissions(environment: Environment, read_only_tools: Iterable[str]) -> dict[str, Any]:
    project = _project_rules(environment)
    scratch = _Rule("external_directory", f"{environment.scratch}/*", "allow")
    # An agent's own permissions outrank the general ones. The built-in `plan` may run commands.
    denials = [*user_settings(environment).rules(), *project]
    reading = [*_rules_for_only(read_only_tools, denials), scratch]
    reader = {"agent": {READ_ONLY_AGENT: {"mode": "primary", "permission": _permission(reading)}}}
    if any(rule.covers(scratch) for rule in project):
        project.append(scratch)
    return {**reader, "permission": _permission(project)} if project else reader


def _project_settings(environment: Environment, withheld: Collection[str]) -> dict[str, Any]:
    """Merge the project's settings files, each from the worktree or else from the checkout."""
    layers = []
    for name in _PROJECT_SETTINGS:
        root = root_with(environment, name)
        layers.append(
            _References(environment, root, name, withheld).resolve(read_settings(root / name))
        )
    instructions = [one for layer in layers for one in Settings.model_validate(layer).instructions]
    return merged(*layers, {"instructions": instructions})


class _References(NamedTuple):
    """Fills in `{env:NAME}` and `{file:PATH}`, which could put a key into an MCP server's URL."""

    environment: Environment
    root: Path
    name: str
    withheld: Collection[str]

    def resolve(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self.resolve(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.resolve(item) for item in value]
        return _REFERENCE.sub(self._value_of, value) if isinstance(value, str) else value

    def _value_of(self, reference: re.Match[str]) -> str:
        kind, name = reference.groups()
        if kind == "env" and name not in self.withheld and not name.startswith("OPENCODE_"):
            return self.environment.env.get(name, "")
        if kind == "file" and "\0" not in name:
            path = Path(os.path.realpath((self.root / self.name).parent / name))
            if path.is_relative_to(self.root.resolve()) and path.is_file():
                return read_or_empty(path).strip()
        self.environment.log(f"{self.name} may not use {reference[0]}, which is left empty")
        return ""


def _instructions(environment: Environment, project: Settings) -> list[str]:
    """Find the project's instructions, which opencode would look for in its settings directory."""

    def visible(pattern: str, *, from_checkout: bool) -> list[str]:
        found = [environment.cwd / name for name in files_in(environment.worktree, pattern)]
        found += _untracked_copies(environment, pattern) if from_checkout else []
        return [str(path) for path in found]

    users_own = [*user_settings(environment).instructions]
    found = next(filter(None, (visible(one, from_checkout=True) for one in _INSTRUCTION_FILES)), [])
    if environment.checkout:  # an agent can edit the worktree's settings, to ask for hidden files
        settings = (Settings.read(environment.checkout / name) for name in _PROJECT_SETTINGS)
        users_own += [pattern for one in settings for pattern in one.instructions]
    for pattern in strings([*user_settings(environment).instructions, *project.instructions]):
        is_relative = not pattern.startswith(("/", "~/", "http://", "https://"))
        found += visible(pattern, from_checkout=pattern in users_own) if is_relative else [pattern]
    return list(dict.fromkeys(found))


def _untracked_copies(environment: Environment, pattern: str) -> list[Path]:
    names = untracked_files(environment, pattern)
    return [copy_file(environment, name, environment.scratch / _UNTRACKED / name) for name in names]


def _skill_directories(environment: Environment) -> list[str]:
    """Return those that opencode does not find by itself."""
    found = [environment.cwd / one for one in _OWN_SKILLS if (environment.worktree / one).is_dir()]
    for name in (*_OWN_SKILLS, *_SHARED_SKILLS):
        if _untracked_copies(environment, f"{name}/*/**/*"):
            found.append(environment.scratch / _UNTRACKED / name)
    return [str(path) for path in found]


def _project_files(environment: Environment, *patterns: str) -> list[Path]:
    return [*files_in(environment.worktree, *patterns), *untracked_files(environment, *patterns)]


def _job_directory(environment: Environment, project: dict[str, Any]) -> dict[str, str]:
    """Make a settings directory with the project's agents, skills, tools and MCP servers."""
    settings = {name: project[name] for name in _PASSED_SETTINGS if name in project}
    if skills := _skill_directories(environment):
        named = Settings.model_validate(project).skill_paths
        named = named or user_settings(environment).skill_paths
        settings = merged(settings, {"skills": {"paths": [*skills, *named]}})
    agents = _project_files(environment, *_AGENT_FILES)
    tools = _project_files(environment, *_TOOL_FILES)
    if not (settings or agents or tools):
        return {}

    directory = Path(tempfile.mkdtemp(prefix="opencode-", dir=environment.scratch))
    # Escaped, so that opencode fills in no reference that was put together from others.
    text = re.sub(r"\{(?=env:|file:)", r"\\u007b", json.dumps(settings))
    (directory / "opencode.json").write_text(text)
    _link_users_files(environment, directory)
    imports = _project_files(environment, *_TOOL_IMPORTS) if tools else []
    for name in (*agents, *tools, *imports):
        copy_file(environment, name, directory / name.relative_to(".opencode"))
    if not tools:  # or it would download the package that tools import, for every job
        (directory / "node_modules").mkdir()
        lock = {"packages": {"": {"dependencies": {"@opencode-ai/plugin": "*"}}}}
        (directory / "package-lock.json").write_text(json.dumps(lock))
    return {_DIRECTORY: str(directory)}


def _link_users_files(environment: Environment, directory: Path) -> None:
    """Keep what opencode no longer reads once OPENCODE_CONFIG_DIR names the job's directory."""
    if not (named := environment.env.get(_DIRECTORY)):
        (directory / "AGENTS.md").symlink_to(_user_directory(environment) / "AGENTS.md")
        return
    own = user_path(environment, named)
    settings = merged(*(read_settings(own / name) for name in _FILES))
    (directory / "opencode.jsonc").write_text(json.dumps(settings))
    entries = [path.name for path in own.glob("*") if path.name not in (*_FILES, *_PACKAGE_FILES)]
    for name in files_in(own, *entries, *(f"{entry}/**/*" for entry in entries)):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).symlink_to(own / name)
