"""The variables of a job or a check, and the secrets that are kept from it."""

import os
import re
from collections.abc import Collection, Mapping, Set
from pathlib import Path
from string import Template

from cyberined.engines.providers import model_keys
from cyberined.model.options import VARIABLES
from cyberined.model.settings import UserOnlySettings
from cyberined.redaction import Secrets, is_credential
from cyberined.system.process import inherited_env
from cyberined.text import abbreviate_list

_OUTER_JOB_VARIABLES = frozenset(
    f"CYBERINE_{name}"
    for name in ("CHUNK", "CLIENT", "FILES", "MODEL", "PROMPT_FILE", "ROLE", "RUN")
)
_ENGINE_SETTING = re.compile(
    r"^(ANTHROPIC|CLAUDE|OPENAI|CODEX|OPENCODE|OPENROUTER|GEMINI|GOOGLE|AWS|AZURE|OLLAMA|AIDER"
    r"|DEEPSEEK|COPILOT|CURSOR|GOOSE|QWEN|XDG)_|_PROXY$",
    re.IGNORECASE,
)
_PROXY = re.compile(r"(npm_config_)?(https?_|all_)?proxy", re.IGNORECASE)
_BUILD_DIRECTORY = re.compile(
    r"(\w+_)?(TARGET_DIR|BUILD_?(DIR|PATH|ROOT))|UV_PROJECT_ENVIRONMENT|TOX_WORK_DIR|GOBIN"
)


def local_model_keys(user_only: UserOnlySettings) -> dict[str, str]:
    """Return the model keys that are set."""
    return model_keys(inherited_env(), user_only)


def local_credentials(user_only: UserOnlySettings) -> dict[str, str]:
    """Return what an engine may log in with: the model keys, and all that looks like a credential.

    The forge's token is never among them.
    """
    others = {name: value for name, value in inherited_env().items() if is_credential(name, value)}
    return _without_forge_token(user_only, others | local_model_keys(user_only))


def local_secrets(user_only: UserOnlySettings) -> Secrets:
    secrets = Secrets().add_variables(inherited_env())
    for name, key in local_model_keys(user_only).items():
        secrets.add(name, key)
    if token := _forge_token(user_only):
        secrets.add(user_only.forge.token_env or "", token)
    return secrets


def without_keys(user_only: UserOnlySettings) -> dict[str, str]:
    """Return the environment for the user's own tools, such as `gh` and `notify`."""
    withheld = local_model_keys(user_only).keys() | VARIABLES | _OUTER_JOB_VARIABLES
    return {name: value for name, value in inherited_env().items() if name not in withheld}


def job_environment(user_only: UserOnlySettings, *, is_agent: bool = False) -> dict[str, str]:
    """Return the environment less its credentials. `pass_env` gives model keys to agents only."""
    env = {
        name: value
        for name, value in without_keys(user_only).items()
        if name in user_only.pass_env or not is_credential(name, value)
    }
    keys = local_model_keys(user_only) if is_agent and user_only.pass_env else {}
    passed = {name: key for name, key in keys.items() if name in user_only.pass_env}
    return _without_forge_token(user_only, env | passed)


def explain_withheld(user_only: UserOnlySettings, output: str) -> list[str]:
    """Name the variables that a failed job may have lacked, and the setting that passes them."""
    withheld = sorted(_withheld(user_only), key=lambda name: (name not in output, name))
    remedy = "`pass_env` in your own cyberine.toml hands a variable over"
    return [f"Jobs do not get {abbreviate_list(withheld)}; {remedy}."] if withheld else []


def unknown_names(declared: Mapping[str, str], env: Mapping[str, str]) -> list[str]:
    """List the variables of cyberine's own that `[env]` uses, and that a job does not have."""
    names = (name for value in declared.values() for name in Template(value).get_identifiers())
    return [name for name in names if name.startswith("CYBERINE_") and name not in env]


def expanded(declared: Mapping[str, str], env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables of `[env]`, with `$NAME` replaced from the others, or else from `env`.

    The order of the variables does not matter, as they may come from two files.
    """

    def value_of(name: str, others: Set[str]) -> str:
        template, others = Template(declared[name]), others - {name}
        named = {one: value_of(one, others) for one in template.get_identifiers() if one in others}
        return template.safe_substitute(env, **named)

    return {name: value_of(name, declared.keys()) for name in declared}


def without_engine_settings(declared: Mapping[str, str]) -> dict[str, str]:
    """Leave out of `[env]` what would change where an agent's own model calls go."""
    return {name: value for name, value in declared.items() if not _ENGINE_SETTING.search(name)}


def proxies_in(env: Mapping[str, str]) -> list[str]:
    return [value for name, value in env.items() if value and _PROXY.fullmatch(name)]


def without_proxy_for_loopback(env: Mapping[str, str]) -> dict[str, str]:
    """Exempt localhost from the proxy, which would reach the user's machine and not the job."""
    given = (env.get("no_proxy") or env.get("NO_PROXY") or "").split(",")
    hosts = dict.fromkeys(filter(None, [*given, "localhost", "127.0.0.1", "::1"]))
    return {} if "*" in given else dict.fromkeys(("no_proxy", "NO_PROXY"), ",".join(hosts))


def own_build_directories(env: Mapping[str, str], scratch: Path, cwd: Path) -> dict[str, str]:
    """Return the variables that keep a job from building where another job or the user does."""
    changed = {
        name: str(scratch / name)
        for name, value in env.items()
        if _BUILD_DIRECTORY.fullmatch(name) and value.startswith(("/", "~", ".."))
    }
    for directory in changed.values():
        Path(directory).mkdir(parents=True, exist_ok=True)
    if "CARGO_TARGET_DIR" not in env and _cargo_shares_a_target(env):
        changed["CARGO_TARGET_DIR"] = str(cwd / "target")
    return changed


def own_environments(directory: Path) -> dict[str, str]:
    """Return the variables that give a job virtualenvs of its own, in the worktree or a directory.

    Poetry, Pipenv, PDM and Hatch keep a virtualenv in the home for each project's path. A job would
    find the user's or an earlier job's, which Poetry uses even when told to make its own.
    """
    places = ("POETRY_VIRTUALENVS_PATH", "WORKON_HOME", "PDM_VENV_LOCATION", "HATCH_DATA_DIR")
    in_project = {"POETRY_VIRTUALENVS_IN_PROJECT": "true", "PIPENV_VENV_IN_PROJECT": "1"}
    return in_project | dict.fromkeys(places, str(directory))


def _forge_token(user_only: UserOnlySettings) -> str:
    return os.environ.get(user_only.forge.token_env or "", "").strip()


def _without_forge_token(user_only: UserOnlySettings, env: dict[str, str]) -> dict[str, str]:
    """Leave out the variable that `forge.token_env` names, and any other with the same value."""
    token = _forge_token(user_only)
    return {name: value for name, value in env.items() if not token or value.strip() != token}


def _withheld(user_only: UserOnlySettings) -> Collection[str]:
    exempt = {*local_model_keys(user_only), *user_only.pass_env}
    return local_credentials(user_only).keys() - exempt


def _cargo_shares_a_target(env: Mapping[str, str]) -> bool:
    home = Path(env.get("CARGO_HOME") or Path.home() / ".cargo")
    return any(
        b"target-dir" in path.read_bytes() for path in home.glob("config*") if path.is_file()
    )
