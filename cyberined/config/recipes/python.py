"""The test command of a Python project, and an environment in the worktree to run it in."""

import configparser
import re
import shlex
from contextlib import suppress
from typing import Any

from cyberined.config.recipes.project import Project, Recipe, chain, table

_MANIFESTS = ("pyproject.toml", "setup.cfg", "setup.py", "tox.ini", "requirements.txt")
_TEST = r"(.*/)?(test_[^/]*|[^/]*_test|tests?)\.py"
_GROUPS = ("test", "tests", "testing", "dev")
_PROGRAMS = (
    *("python", "python3", "pytest", "py.test", "coverage"),
    *("tox", "nox", "uv", "uvx", "poetry", "pdm", "hatch"),
)
_ACTIVATE = ". .venv/bin/activate"
_DRIVER_EXTRAS = {
    "PostgreSQL": ("postgres", "postgresql", "pg", "psycopg", "psycopg2"),
    "Redis": ("redis",),
    "Valkey": ("valkey", "redis"),
    "MySQL": ("mysql",),
    "MariaDB": ("mariadb", "mysql"),
}


async def recipe(project: Project) -> Recipe | None:
    if not (project.files.intersection(_MANIFESTS) and project.matching(_TEST)):
        return None
    found = await _by_package_manager(project)
    if found.activate and await project.grep("pytest-playwright", *_MANIFESTS, "*requirements*"):
        download = f"({found.activate} && playwright install chromium)"
        return found._replace(install=chain(found.install, download))
    return found


async def _by_package_manager(project: Project) -> Recipe:
    pyproject, module = await project.toml("pyproject.toml"), await _test_module(project)
    runner = module.removeprefix("-m ") if "pytest" in module else f"python {module}"
    extras = _extras(project, table(pyproject, "project", "optional-dependencies"))
    group = _first_group(table(pyproject, "dependency-groups"))
    if "uv.lock" in project.files:
        install = "uv sync" + (f" --group {group}" if group not in (None, "dev") else "")
        install += "".join(f" --extra {one}" for one in extras)
        return Recipe(f"uv run {runner}", install, _PROGRAMS, activate=_ACTIVATE)
    if "poetry.lock" in project.files or table(pyproject, "tool", "poetry"):
        install = "poetry install" + "".join(f" --extras {one}" for one in extras)
        groups = table(pyproject, "tool", "poetry", "group")
        optional = [name for name in _GROUPS if table(groups, name).get("optional")]
        install += f" --with {optional[0]}" if optional else ""
        activate = '. "$(poetry env info --path)/bin/activate"'
        return Recipe(f"poetry run {runner}", install, _PROGRAMS, activate=activate)
    if "pdm.lock" in project.files:
        return Recipe(f"pdm run {runner}", "pdm sync", _PROGRAMS, activate=_ACTIVATE)
    if not (wanted := await _to_install(project, pyproject)):
        return Recipe(f"python3 {module}", None, _PROGRAMS)
    wanted += ["pytest"] if "pytest" in module else []
    commands = chain(
        await project.ignoring(".venv"),
        "python3 -m venv .venv",
        ".venv/bin/pip install -q -U pip" if "--group" in wanted else None,  # new in 25.1
        f".venv/bin/pip install -q {shlex.join(wanted)}",
    )
    return Recipe(f".venv/bin/python {module}", commands, _PROGRAMS, activate=_ACTIVATE)


async def without_a_manifest(project: Project) -> Recipe | None:
    return Recipe(f"python3 {await _test_module(project)}") if project.matching(_TEST) else None


async def _test_module(project: Project) -> str:
    """Return the arguments of `python` that run the tests."""
    settings = (*_MANIFESTS, "*requirements*.txt", "requirements/*", "noxfile.py")
    uses_pytest = (
        project.matching(r"(.*/)?conftest\.py|pytest\.ini")
        or any("pytest" in words for words in project.ci)
        or await project.grep(r"py\.?test", *settings, "**/test*.py", "**/*_test.py")
    )
    if not uses_pytest and "manage.py" in project.files:
        return "manage.py test"
    tests = project.matching(_TEST)
    first = tests[0]
    is_discovered = all(re.search(r"(^|/)test[^/]*$", path) for path in tests)
    if uses_pytest or not is_discovered or "unittest" not in await project.text(first):
        return "-m pytest -q"
    directory = first.partition("/")[0]
    in_package = directory == first or f"{directory}/__init__.py" in project.files
    return "-m unittest" + ("" if in_package else f" discover -s {shlex.quote(directory)}")


def _first_group(groups: dict[str, Any]) -> str | None:
    return next((name for name in _GROUPS if name in groups), None)


def _extras(project: Project, declared: dict[str, Any]) -> list[str]:
    """Choose the extra for tests, and the servers' drivers, without which their tests skip."""
    drivers = {name for server in project.servers for name in _DRIVER_EXTRAS[server]}
    return [*filter(None, [_first_group(declared)]), *sorted(drivers & declared.keys())]


async def _to_install(project: Project, pyproject: dict[str, Any]) -> list[str]:
    """Return pip's arguments for the project and for what its tests need."""
    setup_cfg, setup_py = _sections(await project.text("setup.cfg")), await project.text("setup.py")
    extras = table(pyproject, "project", "optional-dependencies")
    extras |= table(setup_cfg, "options.extras_require")
    extras |= dict.fromkeys(
        re.findall(r"""["'](\w+)["']\s*:""", setup_py.partition("extras_require")[2])
    )
    extra, group = _first_group(extras), _first_group(table(pyproject, "dependency-groups"))
    wanted = []
    # Without an install, the tests of a `src` layout would import a released copy, or none.
    if "setup.py" in project.files or pyproject.keys() & {"project", "build-system"}:
        chosen = ",".join(_extras(project, extras))
        wanted += ["-e", f".[{chosen}]" if chosen else "."]
    if "requirements.txt" in project.files:
        wanted += ["-r", "requirements.txt"]
    if group:
        return [*wanted, "--group", group]
    for name in () if extra else _GROUPS:
        if found := project.matching(rf"(requirements[/_-]{name}|{name}[/_-]requirements)\.txt"):
            return [*wanted, "-r", found[0]]
    tox = table(_sections(await project.text("tox.ini")), "testenv").get("deps", "")
    plain = re.findall(r"(?m)^(?!pytest$)[A-Za-z][\w.\[\],<>=!~-]*$", tox)
    return [*wanted, *plain] if wanted and not extra else wanted


def _sections(text: str) -> dict[str, Any]:
    parser = configparser.RawConfigParser(strict=False)
    with suppress(configparser.Error):
        parser.read_string(text)
        return {name: dict(parser[name]) for name in parser.sections()}
    return {}
