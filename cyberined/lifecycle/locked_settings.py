"""The settings that the owner has listed under `locked`, which no request or command may change."""

from collections.abc import Iterable
from functools import reduce

from cyberined.errors import UsageError
from cyberined.model.settings import Layer, Settings, UserOnlySettings


def is_locked(key: str, user_only: UserOnlySettings) -> bool:
    # A swarm's own fleet would be a way around a locked fleet.
    names = {key, key.partition(".")[0], *(["fleet"] if key == "swarm.fleet" else [])}
    return not names.isdisjoint(user_only.locked)


def part_of(layer: Layer, user_only: UserOnlySettings, *, locked: bool) -> Layer:
    """Return the part of a layer whose keys are locked, or the part whose keys are not."""
    part: Layer = {}
    for key, value in layer.items():
        if isinstance(value, dict):
            names = (name for name in value if is_locked(f"{key}.{name}", user_only) == locked)
            part[key] = {name: value[name] for name in names}
        elif is_locked(key, user_only) == locked:
            part[key] = value
    return part


def require_unchanged(configured: Layer, asked: Layer, user_only: UserOnlySettings) -> None:
    """Raise if a locked key has another value in what was asked for."""
    before, after = Settings.model_validate(configured), Settings.model_validate(asked)
    changed = (
        key
        for key in Settings.names()
        if reduce(getattr, key.split("."), before) != reduce(getattr, key.split("."), after)
    )
    require_unlocked(changed, user_only)


def require_unlocked(keys: Iterable[str], user_only: UserOnlySettings) -> None:
    for key in keys:
        if is_locked(key, user_only):
            raise UsageError(
                f"`{key}` is locked by this machine's owner",
                hint="Leave out what changes it, or ask them to take it off `locked`.",
            )
