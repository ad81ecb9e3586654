"""Detecting the check and the setup from a project's files."""

import re
from collections.abc import Collection
from typing import NamedTuple

from cyberined.git.command import Git
from cyberined.git.diff import list_files, read_file
from cyberined.model.names import Oid
from cyberined.model.settings import Settings
from cyberined.model.shell_scripts import scripts_in


class Recipe(NamedTuple):
    check: str | None = None
    setup: str | None = None


_NODE_INSTALLS = {
    "pnpm-lock.yaml": "pnpm install --frozen-lockfile",
    "yarn.lock": "yarn install --frozen-lockfile",
    "bun.lock": "bun install --frozen-lockfile",
    "bun.lockb": "bun install --frozen-lockfile",
    "package-lock.json": "npm ci",
    "npm-shrinkwrap.json": "npm ci",
}
_BY_FILE = {
    "uv.lock": Recipe("uv run pytest -q", "uv sync"),
    "poetry.lock": Recipe("poetry run pytest -q", "poetry install"),
    "pdm.lock": Recipe("pdm run pytest -q", "pdm sync"),
    "Cargo.toml": Recipe("cargo test", "cargo fetch"),
    "go.mod": Recipe("go test ./...", "go mod download"),
    "gradlew": Recipe("./gradlew test"),
    "pom.xml": Recipe("mvn -B -q test"),
    "mix.exs": Recipe("mix test", "mix deps.get"),
    ".rspec": Recipe("bundle exec rspec", "bundle install"),
}
_PYTHON_MANIFESTS = ("pyproject.toml", "setup.cfg", "setup.py", "tox.ini", "requirements.txt")
_PYTHON_TEST = re.compile(r"(.*/)?(test_[^/]*|[^/]*_test)\.py")


async def with_default_check(git: Git, commit: Oid, settings: Settings) -> Settings:
    """Return the settings with the default check added, if they set none."""
    given = settings.model_fields_set
    if "check" in given or "typecheck" not in scripts_in(
        await read_file(git, commit, "package.json")
    ):
        return settings
    setup = (
        settings.setup if "setup" in given else _node_install(set(await list_files(git, commit)))
    )
    return settings.model_copy(update={"check": "npm run typecheck", "setup": setup})


async def suggested_recipe(git: Git, commit: Oid) -> Recipe:
    """Guess the check and the setup, which `init` writes for the user to review."""
    files = set(await list_files(git, commit))
    scripts = scripts_in(await read_file(git, commit, "package.json"))
    useful = [
        name
        for name in ("typecheck", "test")
        if "no test specified" not in scripts.get(name, "no test specified")
    ]
    if useful:
        install = _node_install(files)
        return Recipe(" && ".join(f"{install.split()[0]} run {name}" for name in useful), install)
    for name, recipe in _BY_FILE.items():
        if name in files:
            return recipe
    if re.search(rb"^test *:", await read_file(git, commit, "Makefile") or b"", re.MULTILINE):
        return Recipe("make test")
    tests = sorted(filter(_PYTHON_TEST.fullmatch, files))
    if tests or files.intersection(_PYTHON_MANIFESTS):
        evidence = [*_PYTHON_MANIFESTS, *tests[:1]]
        text = b"".join([await read_file(git, commit, path) or b"" for path in evidence])
        if tests and b"unittest" in text and b"pytest" not in text:
            directory = tests[0].split("/")[0] if "/" in tests[0] else "."
            in_package = directory == "." or f"{directory}/__init__.py" in files
            return Recipe(
                "python3 -m unittest" + ("" if in_package else f" discover -s {directory}")
            )
        return Recipe("python3 -m pytest -q")
    return Recipe()


def _node_install(files: Collection[str]) -> str:
    locked = (install for lock, install in _NODE_INSTALLS.items() if lock in files)
    return next(locked, "npm install --no-package-lock")
