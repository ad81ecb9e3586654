"""Reading a job's work out of its worktree, without secrets, build output or what `setup` made.

The files are what counts, whether the agent committed them, staged them or did neither. Its own
commits are not taken over, so neither is a secret that one of them held for a moment.
"""

import hashlib
import mmap
import os
import re
import shutil
import stat
import tempfile
from collections import Counter
from collections.abc import AsyncIterator, Collection, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from pydantic import Field

from cyberined.git.checkout import ignored_among
from cyberined.git.command import Git, GitError, nul_terminated
from cyberined.git.commits import graft, merge_trees, object_format, temporary_commit, tree_of
from cyberined.git.diff import (
    EXECUTABLE,
    GITLINK,
    REGULAR,
    SYMLINK,
    Change,
    Size,
    blob_sizes,
    changes,
    with_changes,
)
from cyberined.git.private_repository import PrivateRepository
from cyberined.git.worktree import Worktree, submodules_of
from cyberined.model.base import FrozenModel
from cyberined.model.doubts import Doubt
from cyberined.model.names import Oid
from cyberined.redaction import Secrets
from cyberined.system.files import is_real_directory, read_untrusted, replace_file
from cyberined.system.tasks import in_thread
from cyberined.text import utf8_safe

MAX_NEW_FILE_BYTES = 25 * 2**20
MAX_FILES_IN_A_NEW_DIRECTORY = 2000
_KEY_FILE = re.compile(r"\.env(\.(?!example|sample|template|dist)\w+)*|.*\.(pem|key|p12|pfx)")


class SetupOutputs(FrozenModel):
    """What `setup` and `.worktreeinclude` put into a worktree. It is never part of a result."""

    paths: tuple[str, ...] = ()
    """Untracked files, and ignored directories as a whole."""
    tree: Oid | None = None
    """The tracked files as `setup` left them."""
    stamps: dict[str, int] = Field(default_factory=dict)
    """When each file that is not ignored was last written, to tell if an agent takes it over."""

    def includes(self, paths: Iterable[str]) -> set[str]:
        listed = set(self.paths)
        return {path for path in paths if is_within(utf8_safe(path), listed)}


@dataclass(frozen=True)
class Snapshot:
    tree: Oid
    everything: Oid
    """`tree` and all the files that the three lists name."""
    left_out: Sequence[str] = ()
    """Work that cannot be part of a result, such as a nested repository."""
    ignored: Sequence[str] = ()
    """Files that an ignore rule hides, and that are not plainly build output."""
    bulky: Sequence[str] = ()
    """Very large new files and directories."""
    redacted: dict[str, bytes] = field(default_factory=dict)
    """The content as it was stored, of each file that held a secret."""


class _Entry(NamedTuple):
    mode: str
    blob: Oid


class _Status(NamedTuple):
    modified: dict[str, _Entry]
    """With the entries that they were checked out from."""
    untracked: list[str]
    """A nested repository ends in a slash."""
    ignored: list[str]


class Index:
    """A temporary index of the worktree, which relies on nothing that a job could change."""

    def __init__(self, git: Git, start: Oid, secrets: Secrets) -> None:
        self.git, self._start, self._secrets = git, start, secrets
        self.redacted: dict[str, bytes] = {}

    async def add(
        self,
        paths: Collection[str],
        known: dict[str, _Entry] | None = None,
        *,
        or_redacted: bool = True,
    ) -> None:
        """Add, update or remove files as `git add` would, but store no secret."""
        # Git refuses a path whose directory has become a symbolic link.
        gone = await in_thread(_beyond_links, self.git.cwd, paths)
        await self.git.set_index_entries([f"0 {self._start}\t{path}" for path in gone])
        paths = [path for path in paths if path not in gone]
        plain, with_secrets = await in_thread(self._partition, paths, known or {})
        public = {one for one in set().union(*with_secrets.values()) if await self.is_public(one)}
        entries = []
        for path, found in with_secrets.items():
            if found <= public:
                plain.append(path)
            elif or_redacted:
                entries.append(await self._store_redacted(path, found - public))
        if plain:
            options = ("--add", "--remove", "--replace", "-z", "--stdin")
            await self.git.run("update-index", *options, stdin=nul_terminated(plain))
        await self.git.set_index_entries(entries)

    async def tree(self) -> Oid:
        return Oid(await self.git.text("write-tree"))

    def _partition(
        self, paths: Collection[str], known: dict[str, _Entry]
    ) -> tuple[list[str], dict[str, frozenset[bytes]]]:
        plain, with_secrets = [], {}
        for path in paths:
            on_disk = self.git.cwd / path
            if path in known and _is_as_committed(on_disk, known[path]):
                continue
            if found := self._secrets_in(path):
                with_secrets[path] = frozenset(found)
            else:
                plain.append(path)
        return plain, with_secrets

    def _secrets_in(self, path: str) -> list[bytes]:
        on_disk = self.git.cwd / path
        with suppress(FileNotFoundError, NotADirectoryError):
            if not self._secrets:
                return []
            status, in_name = on_disk.lstat(), self._secrets.found_in(os.fsencode(path))
            if stat.S_ISLNK(status.st_mode):
                return in_name + self._secrets.found_in(os.fsencode(on_disk.readlink()))
            if not (stat.S_ISREG(status.st_mode) and status.st_size):
                return in_name if stat.S_ISREG(status.st_mode) else []
            with (
                on_disk.open("rb") as file,
                mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data,
            ):
                return in_name + self._secrets.found_in(data)
        return []

    async def is_public(self, secret: bytes) -> bool:
        """Say whether the project's own files hold the value, as they may a test password."""
        search = ("grep", "-qF", "-f", "-", self._start)
        return (
            b"\n" not in secret and not (await self.git.run(*search, stdin=secret, ok=(0, 1))).code
        )

    async def _store_redacted(self, path: str, found: Collection[bytes]) -> str:
        on_disk = self.git.cwd / path
        is_link = on_disk.is_symlink()
        raw = os.fsencode(on_disk.readlink()) if is_link else await in_thread(on_disk.read_bytes)
        self.redacted[path] = content = await in_thread(self._secrets.remove, found, raw)
        name = os.fsdecode(self._secrets.remove(found, os.fsencode(path)))
        how = "--no-filters" if is_link else f"--path={name}"
        blob = await self.git.text("hash-object", "-w", "--stdin", how, stdin=content)
        return f"{_mode_of(on_disk)} {blob}\t{name}"


async def record_setup_outputs(worktree: Worktree, start: Oid, secrets: Secrets) -> SetupOutputs:
    """Record what is in a worktree beside the files of its commit."""
    async with _own_index(worktree, start, secrets) as index:
        status = await _status(index.git)
        await index.add(status.modified, status.modified)
        tree = await index.tree() if status.modified else None
    files = (path for path in status.untracked if path[-1] != "/")
    return SetupOutputs(
        paths=tuple(map(utf8_safe, status.untracked + status.ignored)),
        tree=tree,
        stamps={utf8_safe(path): _mtime(worktree, path) for path in files},
    )


async def snapshot(
    worktree: Worktree,
    private: PrivateRepository,
    start: Oid,
    setup_outputs: SetupOutputs,
    secrets: Secrets,
    staged: Sequence[Change],
) -> Snapshot:
    """Store the worktree's files. `staged` is how the job's own index differs from `start`."""
    async with _own_index(worktree, start, secrets) as index:
        status = await _status(index.git)
        forced = [one.path for one in staged if one.added and _is_file(worktree.path, one.path)]
        forced = sorted(set(forced) - set(status.untracked))
        from_setup = setup_outputs.includes([*status.untracked, *status.ignored, *forced])
        new = [one for one in status.untracked if one not in from_setup and not is_cache(one)]
        nested = [path.rstrip("/") for path in new if path.endswith("/")]
        hidden = await in_thread(_ignored_work, worktree, status, from_setup)
        left_out = [path for path in hidden if is_key_file(path)]
        forced = [path for path in forced if path not in from_setup and path not in left_out]
        # Output that the agent staged along with all else, by `git add -f .`, may be meant or not.
        ignored = sorted((set(hidden) ^ set(forced)) - set(left_out))
        ignored = [path for path in ignored if not is_cache(path)]
        taken = [path for path in new if not path.endswith("/")]
        taken += sorted(set(forced) & set(hidden))

        await index.add([*status.modified, *taken], status.modified)
        edited, entries = await _submodule_changes(worktree, private)
        untracked = await _untracked_by_the_job(index.git, staged)
        entries += [f"0 {start}\t{path}" for path in untracked]
        entries += await _staged_modes(index.git, staged)
        await index.git.set_index_entries(entries)
        is_changed = status.modified or taken or entries
        tree = await index.tree() if is_changed else await tree_of(worktree.repo.git, start)
        redacted = dict(index.redacted)

        if untracked:
            left_out += await in_thread(_edited_among, worktree, status, untracked)
        left_out += [
            path
            for path in status.untracked
            if setup_outputs.stamps.get(utf8_safe(path)) not in (None, _mtime(worktree, path))
        ]
        inner = await _inner_files(worktree, nested, edited)
        excluded = [*left_out, *ignored, *(path for paths in inner.values() for path in paths)]
        await index.git.set_index_entries([f"0 {start}\t{directory}" for directory in inner])
        await index.add(excluded)
        everything = await index.tree() if excluded or inner else tree
    bulky = []
    if setup_outputs.tree or may_be_bulky(worktree.path, taken):
        git = await worktree.repo.merging_git()
        made = wanted = await changes(git, start, tree)
        if setup_outputs.tree:
            wanted = await _without_setup(git, start, setup_outputs.tree, tree, made)
        bulky = await _bulky(git, start, wanted)
        wanted = [one for one in wanted if not is_within(one.path, bulky)]
        tree = tree if wanted == made else await with_changes(git, start, wanted)
        kept = {one.path for one in wanted}
        redacted = {path: content for path, content in redacted.items() if path in kept}
    left_out += [f"{directory}/" for directory in inner]
    redacted |= {path: index.redacted[path] for path in excluded if path in index.redacted}
    return Snapshot(tree, everything, left_out, ignored, bulky, redacted)


async def tracked_files(
    worktree: Worktree, start: Oid, secrets: Secrets, also: Collection[str] = ()
) -> tuple[Oid, list[str]]:
    """Return the tracked files' tree as they now are, and the other files that look written."""
    async with _own_index(worktree, start, secrets) as index:
        status = await _status(index.git)
        added = [path for path in also if _is_file(worktree.path, path)]
        # A file that `setup` fills with a token stays as it was committed.
        await index.add([*status.modified, *added], status.modified, or_redacted=False)
        is_changed = status.modified or added
        tree = await index.tree() if is_changed else await tree_of(worktree.repo.git, start)
    ignored = await in_thread(_ignored_work, worktree, status, set())
    return tree, [*ignored, *(path for path in status.untracked if not is_cache(path))]


def write_redacted(worktree: Worktree, redacted: dict[str, bytes]) -> None:
    """Take the secrets out of the files too, for a worktree that will be read again."""
    for path, content in redacted.items():
        on_disk = worktree.path / path
        if on_disk.is_symlink():
            on_disk.unlink()
            on_disk.symlink_to(os.fsdecode(content))
        else:
            replace_file(on_disk, content, stat.S_IMODE(on_disk.stat().st_mode))


async def size_so_far(worktree: Worktree, setup_outputs: SetupOutputs) -> Size | None:
    """Measure an agent's diff so far, storing nothing. Return None if the worktree is reset."""
    with suppress(GitError, OSError):
        async with _own_index(worktree, Oid("HEAD"), Secrets()) as index:
            await _intend_to_add_new_files(index.git, setup_outputs)
            numstat = await index.git.text("diff-files", "--numstat", "--ignore-submodules=all")
            return Size.of_numstat(numstat)
    return None


async def diff_if_edited(
    worktree: Worktree, setup_outputs: SetupOutputs, collected: Oid, start: Oid
) -> tuple[Size, str] | None:
    """Compare a worktree with `start` if it is not as it was collected, storing nothing."""
    async with _own_index(worktree, collected, Secrets()) as index:
        git = index.git.with_config("core.quotePath=false")
        await git.run("read-tree", "--reset", collected)
        await _intend_to_add_new_files(git, setup_outputs)
        compare = ("diff-index", "-M", "--ignore-submodules=all")
        if not await git.text(*compare, "--patch", collected):
            return None
        size = Size.of_numstat(await git.text(*compare, "--numstat", start))
        return size, (await git.run(*compare, "--patch", start)).stdout.decode(errors="replace")


async def _intend_to_add_new_files(git: Git, setup_outputs: SetupOutputs) -> None:
    """Have diffs show the untracked files, without storing their content."""
    git = git.with_env(GIT_LITERAL_PATHSPECS="1")
    others = await git.fields("ls-files", "-z", "--others", "--exclude-standard")
    if new := {path for path in others if path[-1] != "/"} - setup_outputs.includes(others):
        adding = ("add", "--intent-to-add", "--pathspec-from-file=-", "--pathspec-file-nul")
        await git.run(*adding, stdin=nul_terminated(new))


@asynccontextmanager
async def _own_index(worktree: Worktree, start: Oid, secrets: Secrets) -> AsyncIterator[Index]:
    with tempfile.TemporaryDirectory(prefix=".index-", dir=worktree.path.parent) as directory:
        copy = shutil.copy2(worktree.pristine_index, directory)
        yield Index((await worktree.git()).with_env(GIT_INDEX_FILE=str(copy)), start, secrets)


async def _status(git: Git) -> _Status:
    # Git would look into a submodule by running there, with config that the job can write.
    options = ("--porcelain=v2", "-z", "--no-renames", "--ignore-submodules=all")
    status = _Status({}, [], [])
    for line in await git.fields("status", *options, "--untracked-files=all", "--ignored=matching"):
        if line[0] in "?!":
            (status.untracked if line[0] == "?" else status.ignored).append(line[2:])
        elif line[0] == "1" and line[3] != ".":
            *_, mode, _, _, blob, path = line.split(" ", 8)
            status.modified[path] = _Entry(mode, Oid(blob))
    # Git does not list an ignored directory that has taken the place of a tracked file.
    places = {f"{path}/": git.cwd / path for path in status.modified}
    if replaced := [one for one, at in places.items() if at.is_dir() and at.resolve() == at]:
        status.ignored.extend(await ignored_among(git, replaced, "--no-index"))
    return status


def _is_as_committed(on_disk: Path, entry: _Entry) -> bool:
    """Say whether a file is unchanged, though later attributes would store it differently."""
    with suppress(OSError):
        if entry.mode != SYMLINK and _mode_of(on_disk) == entry.mode and on_disk.is_file():
            header = f"blob {on_disk.stat().st_size}\0".encode()
            name = object_format(entry.blob)
            with on_disk.open("rb") as file:
                digest = hashlib.file_digest(file, lambda: hashlib.new(name, header))
            return digest.hexdigest() == entry.blob
    return False


def _mode_of(on_disk: Path) -> str:
    mode = on_disk.lstat().st_mode
    return SYMLINK if stat.S_ISLNK(mode) else EXECUTABLE if mode & stat.S_IXUSR else REGULAR


def _beyond_links(top: Path, paths: Collection[str]) -> set[str]:
    directories = {up for path in paths for up in PurePosixPath(path).parents[:-1]}
    links = {f"{directory}/" for directory in directories if (top / directory).is_symlink()}
    return {path for path in paths if is_within(path, links)} if links else set()


def _is_file(top: Path, path: str) -> bool:
    """Say whether a path from a job's index names a file or a link that lies in the worktree."""
    on_disk = top / path
    is_inside = on_disk.parent.resolve() == top / PurePosixPath(path).parent
    return (
        is_inside and ".git" not in path.split("/") and (on_disk.is_symlink() or on_disk.is_file())
    )


def _ignored_work(worktree: Worktree, status: _Status, from_setup: set[str]) -> list[str]:
    own = (path for path in status.ignored if path not in from_setup)
    return [file for path in own for file in written_files(worktree.path, path)]


def _edited_among(worktree: Worktree, status: _Status, paths: Iterable[str]) -> list[str]:
    return [
        file
        for path in sorted(paths)
        if path in status.modified
        and not _is_as_committed(worktree.path / path, status.modified[path])
        for file in written_files(worktree.path, path)
    ]


async def _untracked_by_the_job(git: Git, staged: Sequence[Change]) -> set[str]:
    """Return the files that are still there, but were taken out of the index and are ignored."""
    removed = [one.path for one in staged if one.deleted and _is_file(git.cwd, one.path)]
    return set(await ignored_among(git, removed, "--no-index")) if removed else set()


async def _staged_modes(git: Git, staged: Sequence[Change]) -> list[str]:
    """Return index entries for files whose mode was set in the index alone, with `--chmod`."""
    wanted = {
        f"{REGULAR if one.new_mode == EXECUTABLE else EXECUTABLE} {one.new} 0\t{one.path}": one
        for one in staged
        if (one.new_mode == EXECUTABLE) != (one.old_mode == EXECUTABLE)
        and one.new_mode in (REGULAR, EXECUTABLE)
    }
    present = await git.fields("ls-files", "--stage", "-z") if wanted else []
    return [one.index_entry for one in map(wanted.get, present) if one]


async def _submodule_changes(
    worktree: Worktree, private: PrivateRepository
) -> tuple[dict[str, list[str]], list[str]]:
    """Return the edited files of each submodule, and index entries for those moved or removed."""
    edited, entries = {}, []
    submodules = submodules_of(private)
    for submodule in submodules:
        path, on_disk = submodule.path, worktree.path / submodule.path
        is_outermost = not any(path.startswith(f"{other.path}/") for other in submodules)
        if not is_real_directory(on_disk) or on_disk.resolve() != on_disk:
            entries += [f"0 {submodule.commit}\t{path}"] if is_outermost else []
            continue
        git, head = await submodule.git(worktree.path), await submodule.private.head()
        status = await _status(git)
        files = [*status.modified, *(one for one in status.untracked if not is_cache(one))]
        if is_outermost and head and head != submodule.commit and await submodule.holds(head, git):
            entries.append(f"{GITLINK} {head}\t{path}")
        elif files:
            edited[path] = files
    return edited, entries


async def _inner_files(
    worktree: Worktree, nested: list[str], in_submodules: dict[str, list[str]]
) -> dict[str, list[str]]:
    """List the files of each nested repository, and the edited files of each submodule."""
    found = dict(in_submodules)
    listing = ("ls-files", "-z", "--others", "--exclude-standard")
    pending = list(nested)
    for directory in pending:
        on_disk = worktree.path / directory
        no_index = str(worktree.path.parent / "-")
        unindexed = {"GIT_WORK_TREE": str(on_disk), "GIT_INDEX_FILE": no_index}
        git = Git(on_disk, {"GIT_DIR": str(worktree.repo.git_dir), **unindexed})
        found[directory] = await git.fields(*listing)
        pending += [f"{directory}/{one[:-1]}" for one in found[directory] if one.endswith("/")]
    return {
        directory: [path for one in paths if _is_file(worktree.path, path := f"{directory}/{one}")]
        for directory, paths in found.items()
    }


async def _without_setup(
    git: Git, start: Oid, set_up: Oid, tree: Oid, made: list[Change]
) -> list[Change]:
    """Take setup's edits out of the changes. Where they overlap, the agent's version stays."""
    by_setup = set(await changes(git, start, set_up))
    made = [one for one in made if one not in by_setup]
    if {one.path for one in made}.isdisjoint(one.path for one in by_setup):
        return made
    base = await temporary_commit(git, set_up, start)
    work = await temporary_commit(git, tree, base)
    merged = await merge_trees(git, await graft(git, start, base), work)
    own = {change.path: change for change in await changes(git, start, merged.tree)}
    own |= {change.path: change for change in made if change.path in merged.conflicts}
    return [own[change.path] for change in made if change.path in own]


def may_be_bulky(top: Path, new: Sequence[str]) -> bool:
    return len(new) > MAX_FILES_IN_A_NEW_DIRECTORY or any(
        "node_modules" in path.split("/") or (top / path).lstat().st_size > MAX_NEW_FILE_BYTES
        for path in new
    )


async def _bulky(git: Git, start: Oid, made: list[Change]) -> list[str]:
    """List new files that are very large, and new directories of very many. Moves do not count."""
    moved = {one.old for one in made if one.deleted}
    added = [one for one in made if one.added and one.new not in moved]
    added = [one for one in added if one.new_mode != GITLINK]
    if not added:
        return []
    sizes = await blob_sizes(git, (one.new for one in added))
    large = [one.path for one, size in zip(added, sizes, strict=True) if size > MAX_NEW_FILE_BYTES]
    existing = set(
        await git.fields("ls-tree", "-r", "-d", "-z", "--full-tree", "--name-only", start)
    )
    counts = Counter(str(up) for one in added for up in PurePosixPath(one.path).parents[:-1])
    full = {
        f"{directory}/"
        for directory, count in counts.items()
        if directory not in existing
        and (count > MAX_FILES_IN_A_NEW_DIRECTORY or directory.endswith("node_modules"))
    }
    return sorted(one for one in (*large, *full) if not is_within(one.rstrip("/"), full))


def _mtime(worktree: Worktree, path: str) -> int:
    return (worktree.path / path).lstat().st_mtime_ns


def is_within(path: str, listed: Collection[str]) -> bool:
    """Say whether the path is listed, or lies in a directory that is listed with a slash."""
    return path in listed or any(
        f"{directory}/" in listed for directory in PurePosixPath(path).parents
    )


_CACHE = re.compile(r"__pycache__|\.(pytest|mypy|ruff)_cache|\.DS_Store|.*\.py[co]")
_ANYWHERE = re.compile(
    r"node_modules|.*\.(egg-info|dist-info|dSYM|xcuserdata)|cmake-build-.*|CMakeFiles|bazel-.*"
    r"|htmlcov|test-results|playwright-report|\.(?!github$|config$|env)[^/]*(cache|coverage).*"
    r"|\.(tox|nox|venv|eggs|hypothesis|gradle|next|nuxt|turbo|svelte-kit|nyc_output|terraform|idea"
    r"|vscode|claude|codex|gemini|opencode|reasonix|aider.*|husky|yarn|pnp\..*|pnpm-store|bundle"
    r"|dart_tool|stack-work|build|vite|deps|libs|dirstamp|benchmarks|kotlin|swiftpm)"
)
_BESIDE_A_MANIFEST = re.compile(
    r"_?build.*|dist|target|out|bin|obj|coverage|vendor|deps|tmp|temp|logs?|site|venv|reports?"
    r"|Debug|Release|zig-out|dist-newstyle"
)
_MANIFEST = re.compile(
    r"package\.json|pyproject\.toml|setup\.py|Cargo\.toml|go\.mod|pom\.xml|build\.gradle(\.kts)?"
    r"|Makefile|CMakeLists\.txt|meson\.build|mix\.exs|Gemfile|composer\.json|conf\.py|.*\.\w+proj"
)
_OUTPUT_FILE = re.compile(
    r".*\.(o|obj|a|so|dylib|dll|exe|d|lo|la|class|beam|elc|gc(da|no|ov)|prof|profraw|out|log|pid"
    r"|tmp|bak|orig|rej|sw[op]|map|tsbuildinfo|whl|tgz|lock|(db|sqlite3?)-(wal|shm|journal))|.*~"
    r"|coverage\..*|lcov\.info|junit.*\.xml|package-lock\.json|CMakeCache\.txt|config\.status"
)
_FIXTURE = re.compile(r"(^|/)(tests?|specs?|testdata|_*fixtures_*)/.*\.(log|out|map|lock|tgz)$")
_OUTPUT_MARKERS = ("CACHEDIR.TAG", "pyvenv.cfg", "CMakeCache.txt")
_COMPILED = (b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe", b"!<arch>", b"SQLite format 3")
_MAX_WRITTEN_FILES = 2000


def is_key_file(path: str) -> bool:
    return bool(_KEY_FILE.fullmatch(PurePosixPath(path).name))


def is_cache(path: str) -> bool:
    """Say whether a file is never work, even in a project that does not ignore it."""
    return any(map(_CACHE.fullmatch, path.split("/")))


def written_files(worktree: Path, ignored: str) -> list[str]:
    """List the files at an ignored path that are not plainly build output.

    An ignore rule alone does not tell: `lib/` is meant for a build, but hides `src/lib/app.py`.
    """
    found = []
    for path in _possible_work(worktree, ignored.rstrip("/")):
        found.append(path)
        if len(found) > _MAX_WRITTEN_FILES:
            return []
    return found


def _possible_work(worktree: Path, path: str) -> Iterator[str]:
    on_disk = worktree / path
    if is_cache(path) or any(map(_ANYWHERE.fullmatch, path.split("/"))) or on_disk.name == ".git":
        return
    if any(_is_output_directory(worktree, one) for one in PurePosixPath(path, "x").parents):
        return
    if on_disk.is_symlink() or on_disk.is_file():
        is_compiled = read_untrusted(on_disk, 16).startswith(_COMPILED)
        if not (
            is_compiled or (_OUTPUT_FILE.fullmatch(on_disk.name) and not _FIXTURE.search(path))
        ):
            yield path
    elif on_disk.is_dir() and os.access(on_disk, os.R_OK | os.X_OK):
        for entry in sorted(on_disk.iterdir()):
            yield from _possible_work(worktree, f"{path}/{entry.name}")


def _is_output_directory(worktree: Path, path: PurePosixPath) -> bool:
    on_disk = worktree / path
    if not (path.name and on_disk.is_dir()):
        return False
    if any(os.path.lexists(on_disk / marker) for marker in _OUTPUT_MARKERS):
        return True
    return bool(_BESIDE_A_MANIFEST.fullmatch(path.name)) and (
        on_disk.parent == worktree
        or any(_MANIFEST.fullmatch(one.name) for one in on_disk.parent.iterdir())
    )


async def missing_files(git: Git, result: Oid, hold_reasons: Iterable[Doubt]) -> list[Change]:
    """List the hold reasons' files that the result lacks, each in its latest version.

    One that the result has was added by a later job, so the result's version is the newer.
    """
    missing: dict[str, Change] = {}
    for commit in (reason.files for reason in hold_reasons if reason.files):
        own = {one.path for one in await changes(git, Oid(f"{commit}^"), commit)}
        added = (one for one in await changes(git, result, commit) if one.added)
        missing |= {one.path: one for one in added if one.path in own}
    return list(missing.values())
