"""The test settings inside a manifest, which are guarded while its dependencies are not."""

import configparser
import io
import json
from collections.abc import Callable
from typing import Any

import tomlkit

_PACKAGE_JSON_TOOLS = (
    *("jest", "mocha", "ava", "vitest", "nyc", "c8", "tap"),
    *("lint-staged", "commitlint", "husky", "simple-git-hooks"),
)


def _carry_over(old: Any, new: Any, keys: tuple[str, ...]) -> bool:
    """Make `new` agree with `old` on the keys, and say whether it did not before."""
    differing = [key for key in keys if old.get(key) != new.get(key)]
    for key in differing:
        if key in old:
            new[key] = old[key]
        else:
            del new[key]
    return bool(differing)


def _package_json(old_text: str, new_text: str) -> str | None:
    old, new = json.loads(old_text or "{}"), json.loads(new_text)
    scripts, known = new.setdefault("scripts", {}), old.get("scripts", {})
    # A new script is harmless, unless npm runs it by itself around another.
    hooks = [name for name in scripts if name.startswith(("pre", "post"))]
    changed = _carry_over(known, scripts, (*dict.fromkeys([*known, *hooks]),))
    changed |= _carry_over(old, new, _PACKAGE_JSON_TOOLS)
    return json.dumps(new, indent=2) + "\n" if changed else None


def _toml_tables(table: str | None, *keys: str) -> Callable[[str, str], str | None]:
    def restore(old_text: str, new_text: str) -> str | None:
        old, new = tomlkit.parse(old_text).unwrap(), tomlkit.parse(new_text).unwrap()
        was, now = (old.get(table, {}), new.setdefault(table, {})) if table else (old, new)
        return tomlkit.dumps(new) if _carry_over(was, now, keys) else None

    return restore


def _setup_cfg(old_text: str, new_text: str) -> str | None:
    def sections(text: str) -> dict[str, dict[str, str]]:
        parser = configparser.RawConfigParser()
        parser.read_string(text)
        return {name: dict(parser[name]) for name in parser.sections()}

    new = sections(new_text)
    if not _carry_over(sections(old_text), new, ("tool:pytest", "tox:tox", "mypy", "flake8")):
        return None
    parser, text = configparser.RawConfigParser(), io.StringIO()
    parser.read_dict(new)
    parser.write(text)
    return text.getvalue()


MANIFESTS: dict[str, Callable[[str, str], str | None]] = {
    "package.json": _package_json,
    "pyproject.toml": _toml_tables("tool", "pytest", "tox", "coverage", "mypy", "pyright", "ruff"),
    "Cargo.toml": _toml_tables(None, "test", "lib", "lints"),
    "setup.cfg": _setup_cfg,
}
"""Each gives the new manifest with the old one's test settings, or None if those are the same."""
