"""The check that applies where none is set."""

from collections.abc import Collection

from cyberined.git.command import Git
from cyberined.git.diff import list_files, read_file
from cyberined.model.base import evolve
from cyberined.model.names import Oid
from cyberined.model.settings import Settings
from cyberined.model.shell_scripts import scripts_in

_NODE_INSTALLS = {
    "pnpm-lock.yaml": "pnpm install --frozen-lockfile",
    ".yarnrc.yml": "yarn install --immutable",
    "yarn.lock": "yarn install --frozen-lockfile",
    "bun.lock": "bun install --frozen-lockfile",
    "bun.lockb": "bun install --frozen-lockfile",
    "package-lock.json": "npm ci",
    "npm-shrinkwrap.json": "npm ci",
    "pnpm-workspace.yaml": "pnpm install --no-lockfile",
}


async def with_default_check(git: Git, commit: Oid, settings: Settings) -> Settings:
    """Return the settings with the default check added, if they set none."""
    given = settings.model_fields_set
    if "check" in given or "typecheck" not in scripts_in(
        await read_file(git, commit, "package.json")
    ):
        return settings
    install = settings.install
    if given.isdisjoint({"install", "setup"}):
        install = node_install(set(await list_files(git, commit)))
    return evolve(settings, check="npm run typecheck", install=install)


def node_install(files: Collection[str]) -> str:
    locked = (install for lock, install in _NODE_INSTALLS.items() if lock in files)
    return next(locked, "npm install --no-package-lock")
