"""A project's committed files and the commands of its CI, as evidence of how it is tested."""

import re
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Any, NamedTuple, Self

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from cyberined.config.shell_parser import programs_run_by
from cyberined.git.command import Git
from cyberined.git.diff import list_files, read_file, read_matching
from cyberined.model.names import Oid
from cyberined.model.shell_scripts import scripts_in
from cyberined.text import escape_glob

ALL_CORES = '"$(getconf _NPROCESSORS_ONLN)"'
_CI_FILES = (
    *(".github/workflows/*.y*ml", ".gitlab-ci.yml", ".circleci/config.yml", ".travis.yml"),
    *("azure-pipelines.yml", "bitbucket-pipelines.yml", ".woodpecker.yml", ".drone.yml"),
)
_COMMAND_KEYS = frozenset({"run", "script", "before_script", "command", "commands", "bash"})


class Recipe(NamedTuple):
    """Settings, under their names in cyberine.toml."""

    check: str | None = None
    install: str | None = None
    programs: tuple[str, ...] = ()
    """The programs by which a CI would run these tests."""
    setup: str | None = None
    check_files: str | None = None
    check_report: str | None = None
    activate: str | None = None
    """A command that puts what `install` made on PATH, for setup steps that come from a CI."""


def chain(*commands: str | None) -> str | None:
    return " && ".join(filter(None, commands)) or None


def table(value: object, *keys: str) -> dict[str, Any]:
    """Return the table under the keys, or an empty one if anything else is there."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}


@dataclass(frozen=True)
class Project:
    git: Git
    commit: Oid
    files: frozenset[str]
    ci: tuple[list[str], ...]
    """The words of each command that CI runs, in order."""
    top_ignore_rules: str
    prefix: str = ""
    """The project's directory in the repository, with a slash."""
    servers: frozenset[str] = frozenset()
    """The kinds of server that its tests get, such as PostgreSQL."""

    @classmethod
    async def read(cls, git: Git, commit: Oid) -> Self:
        documents = await read_matching(git, commit, _CI_FILES)
        ci = tuple(words for _, content in documents for words in _commands_in(content))
        rules = (await read_file(git, commit, ".gitignore") or b"").decode(errors="replace")
        return cls(git, commit, frozenset(await list_files(git, commit)), ci, rules)

    def directories(self) -> list[str]:
        return sorted({path.partition("/")[0] for path in self.files if "/" in path})

    def inside(self, directory: str) -> Self:
        lead = f"{directory}/"
        files = frozenset(path.removeprefix(lead) for path in self.files if path.startswith(lead))
        return replace(self, files=files, prefix=self.prefix + lead)

    def matching(self, pattern: str) -> list[str]:
        return sorted(filter(re.compile(pattern).fullmatch, self.files))

    async def text(self, path: str) -> str:
        if path not in self.files:
            return ""
        content = await read_file(self.git, self.commit, self.prefix + path)
        return (content or b"").decode("utf-8-sig", errors="replace")

    async def toml(self, path: str) -> dict[str, Any]:
        try:
            return tomllib.loads(await self.text(path))
        except tomllib.TOMLDecodeError:
            return {}

    async def scripts(self, path: str = "package.json") -> dict[str, str]:
        return scripts_in((await self.text(path)).encode())

    async def grep(self, pattern: str, *globs: str) -> list[str]:
        """List the matches of a POSIX extended expression in the files, whatever their case."""
        paths = (f":(top,glob){escape_glob(self.prefix)}{glob}" for glob in globs)
        options = ("-hoiIE", "--no-line-number", "--no-column", "--no-color", "-e", pattern)
        found = await self.git.run("grep", *options, self.commit, "--", *paths, ok=(0, 1))
        return found.stdout.decode(errors="replace").splitlines()

    def ci_commands(self, *programs: str) -> list[list[str]]:
        return [words for words in self.ci if PurePosixPath(words[0]).name in programs]

    def ci_options(self, program: str, subcommand: str, pattern: str) -> list[str]:
        """List the options that CI gives a command every time, so not for one platform only."""
        lines = [" ".join(words) for words in self.ci_commands(program) if subcommand in words]
        found = [re.findall(rf"(?<= )(?:{pattern})(?= |$)", line) for line in lines]
        return [one for one in found[0] if all(one in other for other in found)] if found else []

    async def ignoring(self, directory: str) -> str | None:
        """Return a command that has git ignore a build directory, unless it does so already."""
        rules = (await self.text(".gitignore")).split()
        rules += (rule for rule in self.top_ignore_rules.split() if rule[0] != "/")
        patterns = (rule.removeprefix("**/").removesuffix("/*").strip("/") for rule in rules)
        if directory in self.directories() or any(fnmatchcase(directory, one) for one in patterns):
            return None
        return f"mkdir -p {directory} && echo '*' > {directory}/.gitignore"


def yaml_table(document: str | bytes) -> dict[str, Any]:
    """Read YAML with every value as the text that it is written as. A bad file is empty."""
    with suppress(YAMLError, ValueError, TypeError, RecursionError):
        return table(_merged(YAML(typ="base").load(document), {}))
    return {}


def _merged(node: object, done: dict[int, object]) -> object:
    """Apply the `<<` keys, which the loader for plain text does not. Aliases stay shared."""
    if id(node) not in done:
        done[id(node)] = None
        if isinstance(node, dict):
            own = {key: _merged(one, done) for key, one in node.items() if isinstance(key, str)}
            bases = own.pop("<<", [])
            for base in bases if isinstance(bases, list) else [bases]:
                own = table(base) | own
            done[id(node)] = own
        else:
            done[id(node)] = [_merged(one, done) for one in node] if type(node) is list else node
    return done[id(node)]


def _commands_in(document: bytes) -> Iterator[list[str]]:
    scripts = scripts_in_node(yaml_table(document), set(), is_command=False)
    for line in "\n".join(scripts).replace("\\\n", " ").splitlines():
        yield from programs_run_by(line)


def scripts_in_node(node: object, seen: set[int], *, is_command: bool) -> Iterator[str]:
    """Yield the shell scripts in a part of a CI's YAML. `seen` has the nodes already visited."""
    if isinstance(node, str):
        yield from [node] if is_command else []
    elif id(node) not in seen:  # aliases can repeat a node without bound
        seen.add(id(node))
        for key, value in table(node).items():
            yield from scripts_in_node(value, seen, is_command=key in _COMMAND_KEYS)
        for value in node if isinstance(node, list) else ():
            yield from scripts_in_node(value, seen, is_command=is_command)
