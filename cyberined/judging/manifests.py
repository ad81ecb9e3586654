"""Putting back what a manifest says about the check, and keeping its sources and dependencies."""

import configparser
import io
import json
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from functools import partial
from pathlib import PurePosixPath
from typing import Any
from xml.dom import minidom

import tomlkit

from cyberined.judging.build_scripts import (
    BAZEL,
    CMAKE,
    GRADLE,
    MAKE,
    MESON,
    FileEdits,
    restore_script,
)
from cyberined.judging.inline_tests import restore_doctests, restore_rust_tests

Restorer = Callable[[str, str, FileEdits], str | None]
"""From the old and the new text, gives the new with the old settings; None if they are the same."""

_PACKAGE_JSON_TOOLS = (
    *("jest", "mocha", "ava", "vitest", "nyc", "c8", "tap", "babel", "wireit"),
    *("eslintConfig", "eslintIgnore", "prettier", "stylelint", "xo", "standard"),
    *("lint-staged", "commitlint", "husky", "simple-git-hooks"),
)
_PYPROJECT_TOOLS = (
    *("pytest", "tox", "coverage", "mypy", "pyright", "basedpyright", "ty", "pyrefly"),
    *("ruff", "flake8", "pylint", "black", "isort", "bandit", "poe"),
)
_SETUP_CFG_TOOLS = (
    *("tool:pytest", "tox:tox", "testenv*", "coverage:*", "mypy*"),
    *("flake8", "pycodestyle", "pylint*", "isort"),
)
_POM_SETTINGS = ("build", "profiles", "reporting")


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


def _package_json(old_text: str, new_text: str, files: FileEdits) -> str | None:
    old, new = json.loads(old_text or "{}"), json.loads(new_text)
    scripts, known = new.setdefault("scripts", {}), old.get("scripts", {})
    # A new script is harmless, unless npm runs it by itself around another.
    hooks = [name for name in scripts if name.startswith(("pre", "post"))]
    changed = _carry_over(known, scripts, dict.fromkeys([*known, *hooks]))
    changed |= _carry_over(old, new, _PACKAGE_JSON_TOOLS)
    changed |= _may_grow(old, new, "workspaces")
    return json.dumps(new, indent=2) + "\n" if changed else None


def _pyproject(old_text: str, new_text: str, files: FileEdits) -> str | None:
    old, new = tomlkit.parse(old_text).unwrap(), tomlkit.parse(new_text).unwrap()
    changed = _carry_over(old.get("tool", {}), new.setdefault("tool", {}), _PYPROJECT_TOOLS)
    return tomlkit.dumps(new) if changed else None


def _cargo(old_text: str, new_text: str, files: FileEdits) -> str | None:
    old, new = tomlkit.parse(old_text).unwrap(), tomlkit.parse(new_text).unwrap()
    if not old:
        return None  # a new crate has no tests to lose
    staying = {PurePosixPath(path).stem for path in files.added if path not in files.withdrawn}
    known = {test.get("name") for test in old.get("test", [])}
    added = [
        test
        for test in new.get("test", [])
        if test.get("name") not in known
        and PurePosixPath(test.get("path") or test.get("name")).stem in staying
    ]
    if added:
        old["test"] = [*old.get("test", []), *added]
        for manifest in (old, new):
            manifest["test"].sort(key=lambda test: test.get("name"))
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


def _setup_cfg(old_text: str, new_text: str, files: FileEdits) -> str | None:
    def sections(text: str) -> dict[str, dict[str, str]]:
        parser = configparser.RawConfigParser()
        parser.read_string(text)
        return {name: dict(parser[name]) for name in parser.sections()}

    old, new = sections(old_text), sections(new_text)
    tools = [name for name in old | new if any(fnmatchcase(name, one) for one in _SETUP_CFG_TOOLS)]
    if not _carry_over(old, new, tools):
        return None
    parser, text = configparser.RawConfigParser(), io.StringIO()
    parser.read_dict(new)
    parser.write(text)
    return text.getvalue()


def _pom(old_text: str, new_text: str, files: FileEdits) -> str | None:
    # Not ElementTree, which would write the namespace with a prefix that Maven refuses.
    old, new = (minidom.parseString(text).documentElement for text in (old_text, new_text))
    assert old
    assert new

    def children(parent: minidom.Element | None) -> list[minidom.Element]:
        nodes = parent.childNodes if parent else ()
        return [node for node in nodes if isinstance(node, minidom.Element)]

    def content(element: minidom.Element) -> object:
        text = "".join(node.data for node in element.childNodes if isinstance(node, minidom.Text))
        inner = [content(child) for child in children(element)]
        return element.tagName, sorted(element.attributes.items()), text.strip(), inner

    def section(project: minidom.Element, name: str) -> minidom.Element | None:
        return next((one for one in children(project) if one.tagName == name), None)

    def carry_over(name: str, is_setting: Callable[[minidom.Element], bool]) -> bool:
        was, now = ([*filter(is_setting, children(section(one, name)))] for one in (old, new))
        if [*map(content, was)] == [*map(content, now)]:
            return False
        assert new.ownerDocument
        parent = section(new, name) or new.appendChild(new.ownerDocument.createElement(name))
        for element in now:
            parent.removeChild(element)
        first = parent.firstChild
        for element in was:
            parent.insertBefore(element, first)
        return True

    modules = [*map(content, children(section(old, "modules")))]
    changed = [
        *(carry_over(name, lambda _: True) for name in _POM_SETTINGS),
        carry_over("properties", lambda one: not one.tagName.lower().endswith("version")),
        carry_over("modules", lambda one: content(one) in modules),
    ]
    return new.toxml() if any(changed) else None


_MANIFESTS: dict[str, Restorer] = {
    "package.json": _package_json,
    "pyproject.toml": _pyproject,
    "Cargo.toml": _cargo,
    "setup.cfg": _setup_cfg,
    ".rs": restore_rust_tests,
    ".py": restore_doctests,
}
_BUILD_SCRIPTS: dict[str, Restorer] = {
    "pom.xml": _pom,
    **{
        name: partial(restore_script, syntax)
        for syntax, names in (
            (CMAKE, ("CMakeLists.txt", ".cmake")),
            (MESON, ("meson.build",)),
            (GRADLE, (".gradle", "build.gradle.kts", "settings.gradle.kts")),
            (BAZEL, ("BUILD", ".bazel")),
            (MAKE, ("Makefile", "makefile", "GNUmakefile", "Makefile.am", ".mk")),
        )
        for name in names
    },
}


def restorer_of(path: str) -> Restorer | None:
    file, restorers = PurePosixPath(path), _MANIFESTS | _BUILD_SCRIPTS
    return restorers.get(file.name) or restorers.get(file.suffix)


def is_build_script(path: str) -> bool:
    file = PurePosixPath(path)
    return file.name in _BUILD_SCRIPTS or file.suffix in _BUILD_SCRIPTS


def is_manifest(path: str) -> bool:
    return PurePosixPath(path).name in _MANIFESTS
