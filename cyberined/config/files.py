"""Reading the files that users write: settings, plans, and the list of served repositories."""

import os
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from cyberined.errors import UsageError, suggest
from cyberined.git.checkout import current_branch
from cyberined.git.diff import read_file
from cyberined.git.repository import Repository
from cyberined.git.upstream import known_tip
from cyberined.model.engine import CLIS
from cyberined.model.names import SETTINGS_FILE
from cyberined.model.parsing import decode, parse_toml, place_of, validate
from cyberined.model.plan import MAX_PLAN_BYTES, Plan, parse_plan
from cyberined.model.protection import is_exemption
from cyberined.model.settings import (
    BuiltInEngines,
    Layer,
    Settings,
    TrustSettings,
    UserFile,
    UserOnlySettings,
)
from cyberined.system.files import config_home

_MAX_SETTINGS_BYTES = 2**20
_DAILY_BUDGET = "daily_budget_usd"


@dataclass(frozen=True)
class UserSettings:
    layer: Layer
    user_only: UserOnlySettings


def user_file() -> Path:
    return config_home() / SETTINGS_FILE


def read_user_settings() -> UserSettings:
    source = str(user_file())
    return _parse_user_settings(decode(_read(user_file()), source), source)


@lru_cache(maxsize=1)  # a run reads the file at each step, so that a change counts at once
def _parse_user_settings(text: str, source: str) -> UserSettings:
    table = parse_toml(text, source)
    with_args = _take_tables_with_args(table)
    if name := next((name for name in with_args if name.strip().lower() not in CLIS), None):
        raise UsageError(
            f"{place_of(['engines', name, 'args'], source, text)}: '{name}' is not a built-in CLI, "
            "so it takes no 'args'",
            hint=f"{suggest(name, CLIS, kind='CLIs')} A command's flags go into its 'command'.",
        )
    built_in = validate(BuiltInEngines, {"engines": with_args}, source, toml=text).engines
    given = validate(UserFile, table, source, toml=text).model_dump(exclude_unset=True)
    user_only = {key: given.pop(key) for key in TrustSettings.model_fields if key in given}
    user_only[_DAILY_BUDGET] = given.get("limits", {}).pop(_DAILY_BUDGET, None)
    args = {name: engine.args for name, engine in built_in.items()}
    return UserSettings(given, UserOnlySettings(**user_only, engine_args=args))


def _take_tables_with_args(settings: Layer) -> dict[str, object]:
    """Remove and return the `[engines.NAME]` tables that give flags to a built-in CLI."""
    engines = settings.get("engines")
    if not isinstance(engines, dict):
        return {}
    names = [
        name
        for name, one in engines.items()
        if isinstance(one, dict) and ("args" in one or (name in CLIS and "command" not in one))
    ]
    return {name: engines.pop(name) for name in names}


async def read_repository_settings(repo: Repository, target: str | None) -> Layer:
    """Read the settings in the main checkout, or at a bare repository's target.

    A request or a result is never their source, as it could then choose its own check.
    """
    if repo.checkout:
        source, data = str(repo.checkout / SETTINGS_FILE), _read(repo.checkout / SETTINGS_FILE)
    else:
        tip = await known_tip(repo, target) if target else None
        source = f"{target}:{SETTINGS_FILE}"
        data = (await read_file(repo.git, tip, SETTINGS_FILE) if tip else None) or b""
    text = decode(data, source)
    table = parse_toml(text, source)
    trusted = [[key] for key in table if key in TrustSettings.model_fields]
    trusted += [["engines", name, "args"] for name in _take_tables_with_args(table)]
    if isinstance(limits := table.get("limits"), dict) and _DAILY_BUDGET in limits:
        trusted.append(["limits", _DAILY_BUDGET])
    if key := next(iter(trusted), None):
        raise UsageError(
            f"{place_of(key, source, text)}: '{'.'.join(key)}' cannot be set by a repository, "
            "as it decides what is trusted",
            hint=f"Move it to {user_file()}.",
        )
    layer = validate(Settings, table, source, toml=text).model_dump(exclude_unset=True)
    return layer | {"protect": await _protect_with(repo, layer, target)}


async def _protect_with(repo: Repository, layer: Layer, target: str | None) -> tuple[str, ...]:
    """Join the target's `protect` to the checkout's, or to a bare repository's default branch's.

    A request chooses its target, so the target's list can only add paths.
    """
    own: tuple[str, ...] = layer.get("protect", ())
    if repo.checkout:
        branches = dict.fromkeys(filter(None, (target, layer.get("target"))))
        of_target = [one for branch in branches for one in await _protect_on(repo, branch) or ()]
    else:
        default, of_target = await current_branch(repo.git), list(own)
        usual = await _protect_on(repo, default) if default and default != target else None
        own = own if usual is None else usual
    return (*own, *(one for one in of_target if not (is_exemption(one) or one in own)))


async def _protect_on(repo: Repository, branch: str) -> tuple[str, ...] | None:
    """Read a branch's `protect`, or None if there is no such branch. An invalid list is empty."""
    if not (tip := await known_tip(repo, branch)):
        return None
    data = await read_file(repo.git, tip, SETTINGS_FILE) or b""
    with suppress(UsageError):
        entries = parse_toml(decode(data, branch), branch).get("protect", ())
        return validate(Settings, {"protect": entries}, branch).protect
    return ()


def read_plan(path: Path) -> Plan:
    return parse_plan(decode(read_bounded(path, MAX_PLAN_BYTES, "a plan"), str(path)), str(path))


def _read(path: Path) -> bytes:
    if not path.exists():
        return b""
    return read_bounded(path, _MAX_SETTINGS_BYTES, "a settings file")


def read_bounded(path: Path, limit: int, what: str) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}", hint="Check the path.") from None
    if len(data) > limit:
        raise UsageError(
            f"{path} is over the limit of {limit // 2**20} MiB for {what}",
            hint="Commit the bulk as a file of its own, and refer to that.",
        )
    return data


def registry_file() -> Path:
    return config_home() / "repositories"


def registered() -> list[Path]:
    if not registry_file().exists():
        return []
    lines = os.fsdecode(registry_file().read_bytes()).splitlines()
    return [Path(line) for line in dict.fromkeys(lines) if line.strip() and line[0] != "#"]


def register(root: Path) -> None:
    if root in registered():
        return
    config_home().mkdir(parents=True, exist_ok=True)
    with registry_file().open("a+b") as file:
        file.seek(0)
        if file.read()[-1:] not in (b"", b"\n"):
            file.write(b"\n")
        file.write(os.fsencode(root) + b"\n")
