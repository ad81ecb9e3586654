"""Keeping what `setup` built in a worktree for the next job, while its inputs stay the same.

A stale build would make the check test the wrong code, so in doubt nothing is kept.
"""

import json
import os
import re
import stat
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple, Self

from cyberined.git.command import Git, GitError
from cyberined.git.diff import changes, files_matching, read_file
from cyberined.git.snapshot import SetupOutputs
from cyberined.model.names import Oid
from cyberined.model.shell_scripts import scripts_in, simple_commands
from cyberined.model.steps import Setup
from cyberined.system.files import remove_tree, write_atomically
from cyberined.system.tasks import in_thread
from cyberined.text import escape_glob
from cyberined.workspace.pool import Slot

_INSTALLER = re.compile(
    r"(npm|pnpm|bun) (ci|i|install)|yarn( install|$)|uv (sync|venv)|(poetry|pdm) install"
    r"|pdm sync|bundle install|mix deps\.get|cargo fetch|go mod download|python[\d.]* -m venv"
    r"|(uv |python[\d.]* -m )?pip3? install( -q| --quiet| -U| -r \S+| -e \S+"
    r"| --group \S+| [A-Za-z][^ /]*)*$"
)
_BUILDER = re.compile(r"(npm run|(pnpm|yarn|bun)( -r)?( run)?) (build|compile)|(npx )?tsc\b")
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
Stamp = list[int]

_THROWAWAY_OUTPUT = ("build/*/*", "python/*/lib/*/site-packages/*.dist-info")
_MAX_PATHS = 500  # they go into a command line


async def inputs_of(git: Git, commit: Oid, setup: str) -> list[str] | None:
    """Return globs of what `setup` reads, or None if it may read anything, as `make` does."""
    inputs = _inputs_by_command(setup)
    # These copy the sources of a dependency within the project, where npm links to them.
    copies = bool(re.search(r"\b(yarn|pnpm|bun)\b|--install-links", setup))
    return None if inputs is None or await _install_builds(git, commit, copies=copies) else inputs


def _inputs_by_command(setup: str) -> list[str] | None:
    # `init` has git ignore a virtualenv in this way, and that star names no files.
    setup = setup.replace("echo '*' > .venv/.gitignore", "true")
    named: list[str] = []
    for program, *words in filter(None, simple_commands(setup)):
        if _is_installer([program, *words]):
            named += [word for word in words if "." in word.strip(".")]
        elif program in _READS_ONLY_WHAT_IT_NAMES:
            named += words
        else:
            return None
    if re.search(r"[$`*?<]|--no-editable", setup):
        return None
    paths = (PurePosixPath(word) for word in named if word and word[0] not in "-/")
    inside = [str(path) if path.name else "**" for path in paths if ".." not in path.parts]
    return [*(f"**/{name}" for name in _MANIFESTS), *inside]


async def split_setup(git: Git, commit: Oid, setup: Setup) -> tuple[Setup, Setup | None]:
    """Part a setup into an install, which can be kept, and a build that follows it."""
    command = setup.command.strip()
    # With one of these operators, a failed install would not simply end the whole.
    has_other_operators = re.search(r"\|\||;|(?<![&>])&(?!&)", command)
    if setup.inputs is not None or has_other_operators or _inputs_by_command(command):
        return setup, None
    for joint in reversed(list(re.finditer(r"\s*(&&|\n)\s*", command))):
        install, build = command[: joint.start()], command[joint.end() :]
        if (
            not re.search(r"[|(){}#\\'\"]", install)  # the joint may lie within one of these
            and any(map(_is_installer, simple_commands(install)))
            and await inputs_of(git, commit, install)
        ):
            build += "\n" if "\n" in command else ""  # as lines stop at the first failure
            return setup.with_command(install), setup.with_command(build)
    return setup, None


def only_builds(setup: Setup) -> bool:
    """Say whether it is run for its files alone, unlike one that may start or fill a database."""
    return all(_BUILDER.match(" ".join(words)) for words in simple_commands(setup.command) if words)


def _is_installer(words: Sequence[str]) -> bool:
    return bool(words and _INSTALLER.match(" ".join([PurePosixPath(words[0]).name, *words[1:]])))


async def _install_builds(git: Git, commit: Oid, *, copies: bool) -> bool:
    for manifest in await files_matching(git, commit, ["**/package.json"]):
        scripts = scripts_in(text := await read_file(git, commit, manifest.path))
        if copies and re.search(rb':\s*"file:', text or b""):
            return True
        if any("husky" not in scripts[name] for name in _RUN_BY_AN_INSTALL & scripts.keys()):
            return True
    return False


class _Record(NamedTuple):
    recipe: str
    commit: Oid
    paths: list[str]
    """Untracked files, and ignored directories as a whole."""
    stamps: dict[str, Stamp]


@dataclass(frozen=True)
class SetupCache:
    slot: Slot
    commit: Oid
    setup: Setup | None
    inputs: Sequence[str] | None
    """The files that setup reads. None if they are not known, so that nothing is kept."""
    included: Sequence[str]
    recipe: str
    """All that goes into setup beside the tracked files."""

    @classmethod
    async def of(
        cls, slot: Slot, commit: Oid, setup: Setup | None, included: list[str], cwd: Path
    ) -> Self:
        inputs: Sequence[str] | None = setup.inputs if setup else ()
        if setup and inputs is None:
            inputs = await inputs_of(slot.repo.git, commit, setup.command)
        copies = await in_thread(sorted, _stamps(slot.repo.root, included))
        recipe = json.dumps([setup and setup.command, os.environ.get("PATH"), str(cwd), copies])
        return cls(slot, commit, setup, inputs, included, recipe)

    async def reset_worktree(self) -> bool:
        """Reset the worktree, and say whether it still holds exactly what setup would make."""
        worktree, record = self.slot.worktree, self._take_record()
        if record and await self._is_still_valid(record):
            await worktree.reset(self.commit, spare=record.paths)
            if await in_thread(_restore, worktree.path, record):
                write_atomically(self._record_path, json.dumps(record))
                return True
        await worktree.reset(self.commit)
        return False

    async def is_unaffected_by_agents(self) -> bool:
        """Say whether setup does here what it does at the run's start commit."""
        start = self.setup and self.setup.start
        if start == self.commit or not start or self.inputs is None:
            return start == self.commit
        return not await changes(self.slot.repo.git, start, self.commit, self.inputs)

    async def save(self, outputs: SetupOutputs, exclude: Collection[str]) -> None:
        """Record what setup made, and the included directories, which take long to copy."""
        # What it built in the job's own directories is gone by the next.
        if (
            self.inputs is None
            or outputs.tree
            or any(any(self.slot.scratch.glob(glob)) for glob in _THROWAWAY_OUTPUT)
        ):
            return
        made = [path for path in outputs.paths if path not in {*self.included, *exclude}]
        paths = made + [path for path in self.included if path.endswith("/")]
        # A setup that leaves nothing here is run for the sake of something else.
        if (made or not self.setup) and 0 < len(paths) <= _MAX_PATHS:
            top = self.slot.worktree.path
            stamps = await in_thread(dict[str, Stamp], _stamps(top, paths))
            record = _Record(self.recipe, self.commit, paths, stamps)
            write_atomically(self._record_path, json.dumps(record))

    def untouched_paths(self) -> list[str] | None:
        """List what is kept, unless a build has changed it, or has added more than caches."""
        with suppress(OSError, ValueError, TypeError):
            record = _Record(*json.loads(self._record_path.read_bytes()))
            found = _stamps(self.slot.worktree.path, record.paths)
            if all(record.stamps.get(name) == one or "/.cache" in name for name, one in found):
                return record.paths
        return None

    @property
    def _record_path(self) -> Path:
        return self.slot.directory / "setup.json"

    def _take_record(self) -> _Record | None:
        """Read and remove the record, so that an interrupted reset leaves none."""
        try:
            return _Record(*json.loads(self._record_path.read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            return None
        finally:
            self._record_path.unlink(missing_ok=True)

    async def _is_still_valid(self, record: _Record) -> bool:
        if self.inputs is None or record.recipe != self.recipe:
            return False
        outputs = (escape_glob(path.rstrip("/")) for path in record.paths)
        globs = [*self.inputs, "**/.gitignore", *outputs]
        with suppress(GitError):  # the earlier commit may have been pruned
            return not await changes(self.slot.repo.git, record.commit, self.commit, globs)
        return False


def _restore(worktree: Path, record: _Record) -> bool:
    """Remove what jobs have added, such as caches. Say whether all the rest is untouched."""
    found = dict(_stamps(worktree, record.paths))
    if any(found.get(name) != stamp for name, stamp in record.stamps.items()):
        return False
    for name in found.keys() - record.stamps.keys():
        remove_tree(worktree / name)
    return True


def _stamps(worktree: Path, paths: Iterable[str]) -> Iterator[tuple[str, Stamp]]:
    pending = [path.rstrip("/") for path in paths]
    while pending:
        name = pending.pop()
        with suppress(OSError):
            status = os.lstat(f"{worktree}/{name}")
            if stat.S_ISDIR(status.st_mode):
                yield name, [status.st_mode]
                pending += (f"{name}/{inner}" for inner in os.listdir(f"{worktree}/{name}"))  # noqa: PTH208
            else:
                # A file that is linked from a package cache gets a new ctime with each new link.
                changed = status.st_ctime_ns if status.st_nlink == 1 else status.st_mtime_ns
                yield name, [status.st_mode, status.st_size, status.st_ino, changed]
