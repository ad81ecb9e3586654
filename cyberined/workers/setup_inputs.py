"""Which files a `setup` command reads, where that can be told from the command.

Keeping a stale build would make the check test the wrong code, so in doubt there is no answer.
"""

import re
from pathlib import PurePosixPath

from cyberined.git.changes import files_matching, read_file
from cyberined.git.command import Git
from cyberined.model.ids import Oid
from cyberined.model.package_json import scripts_in
from cyberined.model.shell import simple_commands

_INSTALLER = re.compile(
    r"(npm|pnpm|bun) (ci|i|install)|yarn( install|$)|uv (sync|venv)|(poetry|pdm) install"
    r"|pdm sync|bundle install|mix deps\.get|cargo fetch|go mod download|python[\d.]* -m venv"
    r"|(uv |python[\d.]* -m )?pip3? install( -q| --quiet| -U| -r \S+| -e \S+| [A-Za-z][^ /]*)*$"
)
_READS_ONLY_WHAT_IT_NAMES = frozenset(
    {"cat", "cp", "echo", "ln", "mkdir", "printf", "sleep", "touch", "true"}
)
_MANIFESTS = (
    *("package.json", "*lock.json", "*lock.yaml", "*.lock", "*.lockb", "npm-shrinkwrap.json"),
    *("pnpm-workspace.yaml", ".npmrc", ".yarnrc*", "*.patch", "*.prisma", "pyproject.toml"),
    *("setup.cfg", "uv.toml", "poetry.toml", "*requirements*", "*requirements*/**", "constraints*"),
    *(".python-version", ".tool-versions", ".nvmrc", "Gemfile", "*.gemspec", "mix.exs"),
    *("Cargo.toml", "go.mod", "go.sum", "*.pyx", "*.c", "*.cc", "*.cpp", "*.h", "*.rs", "setup.py"),
)
_RUN_BY_AN_INSTALL = frozenset({"preinstall", "install", "postinstall", "prepare"})


async def inputs_of(git: Git, commit: Oid, setup: str) -> list[str] | None:
    """As globs. None for a command that may read anything, such as `make`."""
    named: list[str] = []
    for program, *words in filter(None, simple_commands(setup)):
        line = " ".join([PurePosixPath(program).name, *words])
        if _INSTALLER.match(line):
            named += [word for word in words if "." in word.strip(".")]
        elif program in _READS_ONLY_WHAT_IT_NAMES:
            named += words
        else:
            return None
    if re.search(r"[$`*?<]|--no-editable", setup) or await _install_builds(git, commit):
        return None
    paths = (PurePosixPath(word) for word in named if word and word[0] not in "-/")
    inside = [str(path) if path.name else "**" for path in paths if ".." not in path.parts]
    return [*(f"**/{name}" for name in _MANIFESTS), *inside]


async def _install_builds(git: Git, commit: Oid) -> bool:
    for manifest in await files_matching(git, commit, ["**/package.json"]):
        scripts = scripts_in(await read_file(git, commit, manifest.path))
        if any("husky" not in scripts[name] for name in _RUN_BY_AN_INSTALL & scripts.keys()):
            return True
    return False
