"""Putting back what a manifest says about the check, and keeping its sources and dependencies."""

import json
import re
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from cyberined.git.command import Git
from cyberined.git.diff import Change, read_blob, store_blob

_PACKAGE_JSON_TOOLS = (
    *("jest", "mocha", "ava", "vitest", "nyc", "c8", "tap", "babel", "wireit"),
    *("eslintConfig", "eslintIgnore", "prettier", "stylelint", "xo", "standard"),
    *("lint-staged", "commitlint", "husky", "simple-git-hooks"),
)
_PYPROJECT_TOOLS = (
    *("pytest", "tox", "coverage", "mypy", "pyright", "basedpyright", "ty", "pyrefly"),
    *("ruff", "flake8", "pylint", "black", "isort", "bandit", "poe"),
)
_LOCK_FILE = re.compile(r".*[.-]lock(\.json|\.yaml|b|file)?|go\.sum|npm-shrinkwrap\.json")


def is_lock_file(path: str) -> bool:
    """Say whether a package manager generates the file from a manifest."""
    return _LOCK_FILE.fullmatch(PurePosixPath(path).name) is not None


def is_manifest(path: str) -> bool:
    return PurePosixPath(path).name in _RESTORERS


async def undo_check_settings(git: Git, change: Change) -> Change | None:
    """Return the change that puts back what a manifest says about the check, if that is edited."""
    old, new = [await read_blob(git, blob) for blob in (change.old, change.new)]
    try:
        text = restored(change.path, old.decode("utf-8-sig"), new.decode("utf-8-sig"))
    except (ValueError, AttributeError, TypeError, RecursionError, TOMLKitError):
        return change.undone()  # what cannot be read in parts goes back as a whole
    if text is None or change.deleted:
        return None if text is None else change.undone()
    return change._replace(new=await store_blob(git, text.encode()))


def restored(path: str, old: str, new: str) -> str | None:
    """Return the new text with the old settings for the check, or None if they are the same."""
    return _RESTORERS[PurePosixPath(path).name](old, new)


def _carry_over(old: Any, new: Any, keys: Iterable[str]) -> bool:
    """Make `new` agree with `old` on the keys, and say whether it did not before."""
    differing = [key for key in keys if old.get(key) != new.get(key)]
    for key in differing:
        if key in old:
            new[key] = old[key]
        else:
            del new[key]
    return bool(differing)


def _may_grow(old: Any, new: Any, key: str) -> bool:
    """Put back what a list has lost, and say whether it had."""
    now = new.get(key, [])
    if not (isinstance(now, list) and isinstance(old.get(key, []), list)):
        return _carry_over(old, new, [key])
    if lost := [one for one in old.get(key, []) if one not in now]:
        new[key] = [*now, *lost]
    return bool(lost)


def _package_json(old_text: str, new_text: str) -> str | None:
    old, new = json.loads(old_text or "{}"), json.loads(new_text)
    scripts, known = new.setdefault("scripts", {}), old.get("scripts", {})
    # A new script is harmless, unless npm runs it by itself around another.
    hooks = [name for name in scripts if name.startswith(("pre", "post"))]
    changed = _carry_over(known, scripts, dict.fromkeys([*known, *hooks]))
    changed |= _carry_over(old, new, _PACKAGE_JSON_TOOLS)
    changed |= _may_grow(old, new, "workspaces")
    return json.dumps(new, indent=2) + "\n" if changed else None


def _pyproject(old_text: str, new_text: str) -> str | None:
    old, new = tomlkit.parse(old_text).unwrap(), tomlkit.parse(new_text).unwrap()
    changed = _carry_over(old.get("tool", {}), new.setdefault("tool", {}), _PYPROJECT_TOOLS)
    return tomlkit.dumps(new) if changed else None


def _cargo(old_text: str, new_text: str) -> str | None:
    old, new = tomlkit.parse(old_text).unwrap(), tomlkit.parse(new_text).unwrap()
    if not old:
        return None  # a new crate has no tests to lose
    changed = _carry_over(old, new, ("test", "lib", "lints", "profile"))
    for name, fixed, growing in (
        ("package", ("autotests", "autolib"), ()),
        ("workspace", ("lints", "exclude", "default-members"), ("members",)),
        ("features", (), ("default",)),
    ):
        was, now = old.get(name, {}), new.get(name, {})
        if any([_carry_over(was, now, fixed), *(_may_grow(was, now, key) for key in growing)]):
            new[name], changed = now, True
    return tomlkit.dumps(new) if changed else None


_RESTORERS = {"package.json": _package_json, "pyproject.toml": _pyproject, "Cargo.toml": _cargo}
