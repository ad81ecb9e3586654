"""Reading a job's work out of its worktree, and sorting out what is no part of a result.

The files are what counts, whether the agent committed them, staged them or did neither. Its own
commits are not taken over, so neither is a secret that one of them held for a moment.
"""

import hashlib
import os
import shutil
import stat
import tempfile
from collections import Counter
from collections.abc import AsyncIterator, Collection, Iterable, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import accumulate
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from pydantic import Field

from cyberined.git.checkout import ignored_among
from cyberined.git.command import ANY_EXIT, Git, GitError, nul_terminated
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
from cyberined.git.secret_scan import (
    copies_of_tracked,
    is_key_file,
    key_stores_among,
    not_tracked,
    secrets_in_file,
)
from cyberined.git.untracked import (
    MAX_FILE_BYTES,
    BuildOutput,
    File,
    by_kind,
    files_at,
    is_cache,
    names_of,
)
from cyberined.git.worktree import Worktree, all_submodules_of, fetch_submodule
from cyberined.model.base import FrozenModel
from cyberined.model.doubts import TAKES, Doubt, is_among
from cyberined.model.names import Oid
from cyberined.redaction import Secrets
from cyberined.system.files import is_real_directory, read_untrusted, replace_file
from cyberined.system.tasks import in_thread
from cyberined.text import utf8_safe

MAX_FILES_IN_A_NEW_DIRECTORY = 2000
_MAX_OUTPUT_FILES, _MAX_OUTPUT_BYTES = 200, 2**20
"""How much of a job's build output goes into git."""
_MAX_LOOSE_OBJECTS = 100


class SetupOutputs(FrozenModel):
    """What `setup` and `.worktreeinclude` put into a worktree. It is never part of a result."""

    paths: tuple[str, ...] = ()
    """Untracked files, and ignored directories as a whole."""
    tree: Oid | None = None
    """The tracked files as `setup` left them."""
    stamps: dict[str, int] = Field(default_factory=dict)
    """When each file that is not ignored was last written, to tell if an agent takes it over."""
    key_stores: dict[str, str] = Field(default_factory=dict)
    """The digest of each tracked key store that it rewrote, as `tree` cannot have those."""

    def includes(self, paths: Iterable[str]) -> set[str]:
        listed = set(self.paths)
        return {path for path in paths if is_within(utf8_safe(path), listed)}

    def key_stores_among(self, top: Path, paths: Iterable[str]) -> set[str]:
        """Return the tracked key stores that are still as `setup` left them."""
        digests = {path: self.key_stores.get(utf8_safe(path)) for path in paths}
        return {path for path, one in digests.items() if one and one == _digest(top / path)}


@dataclass
class Leftovers:
    """The files that a job wrote, and that are no part of its result."""

    left_out: list[str] = field(default_factory=list)
    """Work that cannot be part of a result, such as a nested repository."""
    key_stores: list[str] = field(default_factory=list)
    """Key stores, state and ignored key files. These are not stored."""
    ignored: list[File] = field(default_factory=list)
    """Files that an ignore rule hides, and that are not plainly build output."""
    bulky: list[File] = field(default_factory=list)
    """Very many files in one place."""
    too_large: list[File] = field(default_factory=list)
    """These are not stored."""
    output: list[File] = field(default_factory=list)
    """What looks like build output."""

    def add_ignored(self, top: Path, files: Iterable[File], generated: Collection[str]) -> None:
        """Sort ignored files. `generated` has the kinds of which the check makes many."""
        output, work = BuildOutput(top), []
        for file in files:
            if output.has_file(file.path) or not _can_be_stored(top, file.path):
                self.output.append(file)
            elif file.size > MAX_FILE_BYTES:
                self.too_large.append(file)
            elif is_key_file(file.path):
                self.key_stores.append(file.path)
            else:
                work.append(file)
        for group in by_kind(work):
            if len(group) > _MAX_OUTPUT_FILES and utf8_safe(group[0].kind) in generated:
                self.output += group
                continue
            stored = _smallest(group, MAX_FILE_BYTES)
            is_bulky = len(stored) < len(group) or len(group) > MAX_FILES_IN_A_NEW_DIRECTORY
            (self.bulky if is_bulky else self.ignored).extend(stored)
            self.too_large += sorted(set(group) - set(stored))

    def set_apart(self, key_stores: Collection[str]) -> None:
        """List these files as key stores, and as nothing that git has."""
        self.key_stores = sorted({*self.key_stores, *key_stores})
        self.left_out = [path for path in self.left_out if path not in key_stores]
        self.ignored = [one for one in self.ignored if one.path not in key_stores]
        self.bulky = [one for one in self.bulky if one.path not in key_stores]

    def output_for_git(self, top: Path) -> list[File]:
        """Choose the build output that is cheap to store, and likeliest to be written by hand."""
        chosen = list[File]()
        for group in by_kind(self.output):
            if len(chosen) + len(group) <= _MAX_OUTPUT_FILES:
                room = _MAX_OUTPUT_BYTES - sum(one.size for one in chosen)
                chosen += _smallest(group, room)
        return [
            one for one in chosen if _can_be_stored(top, one.path) and not is_key_file(one.path)
        ]


@dataclass(frozen=True)
class Snapshot:
    tree: Oid
    everything: Oid
    """`tree`, and the leftovers that are left out, ignored or bulky."""
    output: Oid | None
    """A tree with some of the build output."""
    leftovers: Leftovers
    redacted: dict[str, bytes]
    """The content as it was stored, of each file that held a secret and may land."""
    not_stored: Sequence[str]
    """The files that git does not have as they were written."""


class _Entry(NamedTuple):
    mode: str
    blob: Oid


class _Status(NamedTuple):
    modified: dict[str, _Entry]
    """With the entries that they were checked out from."""
    untracked: list[str]
    """A nested repository ends in a slash."""
    ignored: list[str]

    def with_repositories(self, paths: Iterable[str]) -> "_Status":
        """List these directories as nested repositories.

        Git does not see one whose `.git` file leads to a path that only the sandbox has.
        """
        untracked, ignored = self.untracked, self.ignored
        for directory in (f"{path}/" for path in paths):
            if any(one.startswith(directory) for one in untracked):
                untracked = [
                    *(one for one in untracked if not one.startswith(directory)),
                    directory,
                ]
                ignored = [one for one in ignored if not one.startswith(directory)]
        return _Status(self.modified, untracked, ignored)


class Index:
    """A temporary index of the worktree, which relies on nothing that a job could change."""

    def __init__(self, git: Git, tracked: Sequence[Oid], secrets: Secrets) -> None:
        """`tracked` has the worktree's commit, and then any other whose files hold no secret."""
        self.git, self._start, self._tracked, self._secrets = git, tracked[0], tracked, secrets
        self.redacted: dict[str, bytes] = {}
        self.key_stores: set[str] = set()

    async def add(
        self,
        paths: Collection[str],
        known: dict[str, _Entry] | None = None,
        *,
        or_redacted: bool = True,
    ) -> None:
        """Add, update or remove files as `git add` would, but store no secret and no key store."""
        # Git refuses a path whose directory has become a symbolic link.
        gone = await in_thread(_beyond_links, self.git.cwd, paths)
        await self.git.set_index_entries([f"0 {self._start}\t{path}" for path in gone])
        unchanged = await in_thread(self._unchanged, known or {})
        paths = [path for path in paths if path not in gone and path not in unchanged]
        stores = await in_thread(key_stores_among, self.git.cwd, paths)
        stores -= await copies_of_tracked(self.git, stores, self._tracked)
        self.key_stores |= stores
        paths = [path for path in paths if path not in stores]
        leaking = await self.secrets_in(paths)
        if plain := [path for path in paths if path not in leaking]:
            # Git then writes one pack, and not a file for each object.
            packing = ["core.bigFileThreshold=0"] * (len(plain) > _MAX_LOOSE_OBJECTS)
            options = ("--add", "--remove", "--replace", "-z", "--stdin")
            git = self.git.with_config(*packing)
            await git.run("update-index", *options, stdin=nul_terminated(plain))
        if or_redacted:
            entries = [await self._store_redacted(*pair) for pair in leaking.items()]
            await self.git.set_index_entries(entries)

    async def tree(self) -> Oid:
        return Oid(await self.git.text("write-tree"))

    async def secrets_in(self, paths: Collection[str]) -> dict[str, set[bytes]]:
        """Return the secrets of each file that has any that the project does not track."""

        def scan() -> dict[str, set[bytes]]:
            return {one: secrets_in_file(self.git.cwd, one, self._secrets) for one in paths}

        found, leaking = await in_thread(scan), {}
        new = await not_tracked(self.git, set[bytes]().union(*found.values()), self._tracked)
        for path in (path for path in found if found[path] & new):
            # A filter such as git-crypt hides the tracked version from a search.
            reading = ("cat-file", "--filters", f"{self._start}:{path}")
            before = (await self.git.run(*reading, ok=ANY_EXIT)).stdout
            if added := {secret for secret in found[path] & new if secret not in before}:
                leaking[path] = added
        return leaking

    def _unchanged(self, known: dict[str, _Entry]) -> set[str]:
        return {one for one, entry in known.items() if _is_as_committed(self.git.cwd / one, entry)}

    async def _store_redacted(self, path: str, found: Collection[bytes]) -> str:
        on_disk = self.git.cwd / path
        is_link = on_disk.is_symlink()
        raw = os.fsencode(on_disk.readlink()) if is_link else await in_thread(on_disk.read_bytes)
        self.redacted[path] = content = await in_thread(self._secrets.remove, found, raw)
        name = os.fsdecode(self._secrets.remove(found, os.fsencode(path)))
        how = "--no-filters" if is_link else f"--path={name}"
        blob = await self.git.text("hash-object", "-w", "--stdin", how, stdin=content)
        return f"{_mode_of(on_disk)} {blob}\t{name}"


class _CopyingIndex(Index):
    """For a job that is still at work, and could write a secret into a file that has been scanned.

    So it is copies of the files that are scanned and stored.
    """

    async def add(
        self,
        paths: Collection[str],
        known: dict[str, _Entry] | None = None,
        *,
        or_redacted: bool = True,
    ) -> None:
        git = self.git
        with tempfile.TemporaryDirectory(prefix=".files-", dir=git.cwd.parent) as directory:
            await in_thread(_copy_files, git.cwd, paths, Path(directory))
            self.git = replace(git, cwd=Path(directory)).with_env(GIT_WORK_TREE=directory)
            try:
                await super().add(paths, known, or_redacted=or_redacted)
            finally:
                self.git = git


def _copy_files(top: Path, paths: Iterable[str], directory: Path) -> None:
    """Copy the files and links that are still there, following no link on the way to them."""
    for path in paths:
        with ExitStack() as stack, suppress(FileNotFoundError, NotADirectoryError):
            *parents, name = path.split("/")
            at = None
            for part in (str(top), *parents):
                flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
                stack.callback(os.close, at := os.open(part, flags, dir_fd=at))
            mode, copy = os.lstat(name, dir_fd=at).st_mode, directory / path
            copy.parent.mkdir(parents=True, exist_ok=True)
            if stat.S_ISLNK(mode):
                copy.symlink_to(os.readlink(name, dir_fd=at))
            elif stat.S_ISREG(mode):
                opened = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=at)
                with os.fdopen(opened, "rb") as source, copy.open("wb") as target:
                    shutil.copyfileobj(source, target)
                copy.chmod(0o700 if mode & stat.S_IXUSR else 0o600)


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
        stamps={utf8_safe(path): (worktree.path / path).lstat().st_mtime_ns for path in files},
        key_stores={utf8_safe(one): _digest(worktree.path / one) for one in index.key_stores},
    )


async def snapshot(
    worktree: Worktree,
    private: PrivateRepository,
    start: Oid,
    setup_outputs: SetupOutputs,
    secrets: Secrets,
    staged: Sequence[Change],
    *,
    began: float,
    merged: Sequence[Oid],
    generated: Collection[str],
    is_at_work: bool = False,
) -> Snapshot:
    """Store the files of a job that began at the given time, and that merged the given commits.

    `staged` is how the job's own index differs from `start`. `generated` has the kinds of ignored
    files of which the check is known to make many. Of a job that `is_at_work`, only what belongs
    to its result is stored.
    """
    top = worktree.path
    kind = _CopyingIndex if is_at_work else Index
    async with _own_index(worktree, start, secrets, merged, kind) as index:
        links = [one for one in staged if one.new_mode == GITLINK != one.old_mode]
        status = (await _status(index.git)).with_repositories(one.path for one in links)
        forced = {one.path for one in staged if one.added} - set(status.untracked)
        new, rest = await in_thread(
            _sort_untracked, top, status, forced, setup_outputs, began, generated
        )
        suspects = [one for one in new if one.size > MAX_FILE_BYTES]
        suspects += await _grown_too_large(index.git, status)
        unwanted = await _not_meant_for_git(index.git, suspects, start)
        rest.too_large += unwanted
        taken = {*status.modified, *(one.path for one in new)} - {one.path for one in unwanted}
        taken -= setup_outputs.key_stores_among(top, status.modified)

        await index.add(sorted(taken), status.modified)
        edited, hidden, entries = await _submodule_changes(worktree, private)
        nested = [path[:-1] for path in status.untracked if path.endswith("/")]
        nested = [path for path in nested if not setup_outputs.includes([f"{path}/"])]
        links = [one for one in links if one.path in nested]
        async for link, ignored in _added_submodules(index, private, links):
            nested.remove(link.path)
            entries.append(link.index_entry)
            hidden += ignored
        untracked = await _untracked_by_the_job(index.git, staged)
        entries += [f"0 {start}\t{path}" for path in untracked]
        entries += await _staged_modes(index.git, staged)
        await index.git.set_index_entries(entries)
        is_changed = taken or entries
        tree = await index.tree() if is_changed else await tree_of(worktree.repo.git, start)

        rest.left_out += await in_thread(_edited_among, worktree, status, untracked)
        inner = await _inner_files(worktree, nested, edited)
        within = {path for paths in inner.values() for path in paths}
        around = await in_thread(list, files_at(top, [*(f"{one}/" for one in nested), *hidden]))
        rest.output += [
            one for one in around if one.path not in within and one.is_written_since(began)
        ]
        aside = [*rest.left_out, *within, *(one.path for one in (*rest.ignored, *rest.bulky))]
        rest.too_large += [
            one for one in files_at(top, [*rest.left_out, *within]) if one.size > MAX_FILE_BYTES
        ]
        aside = [] if is_at_work else sorted(set(aside) - {one.path for one in rest.too_large})
        await index.git.set_index_entries([f"0 {start}\t{directory}" for directory in inner])
        await index.add([path for path in aside if not is_key_file(path)])
        redacted = {one: text for one, text in index.redacted.items() if one not in within}
        rest.set_apart({*index.key_stores, *filter(is_key_file, aside)})
        everything = await index.tree() if aside or inner else tree

        output = None
        if stored := set() if is_at_work else {one.path for one in rest.output_for_git(top)}:
            await index.git.run("read-tree", "--empty")
            await index.add(sorted(stored))
            stored -= index.key_stores
            output = await index.tree()
        not_stored = [
            one.path for one in rest.output if one.size <= MAX_FILE_BYTES and one.path not in stored
        ]
        not_stored += [*index.redacted, *rest.key_stores, *(one.path for one in rest.too_large)]
    if setup_outputs.tree or may_be_bulky([one.path for one in new if one.path in taken]):
        git = await worktree.repo.merging_git()
        made = wanted = await changes(git, start, tree)
        if setup_outputs.tree:
            wanted = await _without_setup(git, start, setup_outputs.tree, tree, made)
        bulky = await _bulky_directories(git, start, wanted)
        rest.bulky += await in_thread(list, files_at(top, bulky))
        wanted = [one for one in wanted if not is_within(one.path, bulky)]
        tree = tree if wanted == made else await with_changes(git, start, wanted)
        may_land = {*aside, *(one.path for one in wanted)}
        redacted = {path: content for path, content in redacted.items() if path in may_land}
    rest.left_out += [f"{directory}/" for directory in inner]
    return Snapshot(tree, everything, output, rest, redacted, not_stored)


def _sort_untracked(
    top: Path,
    status: _Status,
    forced: set[str],
    setup: SetupOutputs,
    began: float,
    generated: Collection[str],
) -> tuple[list[File], Leftovers]:
    """Return the new files that are meant for the result, and all others that the job wrote."""
    new, ignored, rest, output = list[File](), [], Leftovers(), BuildOutput(top)
    from_setup, provided = setup.includes(status.untracked), set(setup.paths)
    for file in files_at(top, (path for path in status.untracked if path[-1] != "/")):
        if setup.stamps.get(utf8_safe(file.path)) not in (None, file.status.st_mtime_ns):
            rest.left_out.append(file.path)
        elif file.path not in from_setup and not is_cache(file.path):
            (new if _fits_in_an_index(file.path) else rest.output).append(file)
        elif file.path not in from_setup or file.is_written_since(began):
            # The job may have stopped ignoring a directory of setup's, for a file of its own.
            is_own = utf8_safe(file.path) not in provided and not output.has_file(file.path)
            (new if is_own else rest.output).append(file)
    # The job may have added to a directory of setup's, or changed the rules that hide a file.
    for file in files_at(top, dict.fromkeys(status.ignored)):
        if not file.is_written_since(began) and is_within(utf8_safe(file.path), provided):
            continue
        if utf8_safe(file.path) in provided:
            rest.output.append(file)
        elif file.path not in forced or is_key_file(file.path) or is_cache(file.path):
            ignored.append(file)
        elif not output.has_file(file.path):
            new.append(file)
        elif output.is_in_marked_directory(file.path):
            ignored.append(file)
        else:  # it was staged along with all else, by `git add -f .`, and may be meant or not
            (rest.too_large if file.size > MAX_FILE_BYTES else rest.ignored).append(file)
    rest.add_ignored(top, ignored, generated)
    return new, rest


async def _grown_too_large(git: Git, status: _Status) -> list[File]:
    files = files_at(git.cwd, status.modified, skips=lambda _: True)
    large = [one for one in files if one.size > MAX_FILE_BYTES]
    sizes = (
        await blob_sizes(git, (status.modified[one.path].blob for one in large)) if large else []
    )
    return [one for one, before in zip(large, sizes, strict=True) if before <= MAX_FILE_BYTES]


async def _not_meant_for_git(git: Git, files: Sequence[File], start: Oid) -> list[File]:
    """Return the large files that are neither copies of tracked ones nor go to LFS."""
    meant = await copies_of_tracked(git, [one.path for one in files], [start])
    if large := [one.path for one in files]:
        said = await git.fields(
            "check-attr", "-z", "--stdin", "filter", stdin=nul_terminated(large)
        )
        meant |= {path for path, name in zip(said[::3], said[2::3], strict=True) if name == "lfs"}
    return [one for one in files if one.path not in meant]


def _smallest(files: Sequence[File], room: int) -> list[File]:
    """Return as many of the files as fit into a number of bytes."""
    ordered = sorted(files, key=lambda one: one.size)
    totals = accumulate(one.size for one in ordered)
    return sorted(one for one, total in zip(ordered, totals, strict=True) if total <= room)


def _can_be_stored(top: Path, path: str) -> bool:
    return _fits_in_an_index(path) and os.access(f"{top}/{path}", os.R_OK, follow_symlinks=False)


def _fits_in_an_index(path: str) -> bool:
    """Say whether git takes the path. It refuses whatever some file system may read as `.git`."""
    names = path.lower().replace("\\", "/").split("/")
    return not any(name.partition(":")[0].rstrip(". ") in (".git", "git~1") for name in names)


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
    return tree, await in_thread(_looking_written, worktree.path, status)


def _looking_written(top: Path, status: _Status) -> list[str]:
    output = BuildOutput(top)
    ignored = files_at(top, status.ignored, skips=output.has_directory)
    untracked = [path for path in status.untracked if not is_cache(path)]
    return [*names_of(one for one in ignored if not output.has_file(one.path)), *untracked]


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
async def _own_index(
    worktree: Worktree,
    start: Oid,
    secrets: Secrets,
    merged: Sequence[Oid] = (),
    kind: type[Index] = Index,
) -> AsyncIterator[Index]:
    with tempfile.TemporaryDirectory(prefix=".index-", dir=worktree.path.parent) as directory:
        copy = shutil.copy2(worktree.pristine_index, directory)
        yield kind(
            (await worktree.git()).with_env(GIT_INDEX_FILE=str(copy)), [start, *merged], secrets
        )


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


def _digest(on_disk: Path) -> str:
    return hashlib.sha256(read_untrusted(on_disk, MAX_FILE_BYTES)).hexdigest()


def _mode_of(on_disk: Path) -> str:
    mode = on_disk.lstat().st_mode
    return SYMLINK if stat.S_ISLNK(mode) else EXECUTABLE if mode & stat.S_IXUSR else REGULAR


def _beyond_links(top: Path, paths: Collection[str]) -> set[str]:
    parents = {path.rpartition("/")[0] for path in paths}
    directories = {up for one in parents for up in PurePosixPath(one, "x").parents[:-1]}
    links = {f"{directory}/" for directory in directories if (top / directory).is_symlink()}
    return {path for path in paths if is_within(path, links)} if links else set()


def _is_file(top: Path, path: str) -> bool:
    """Say whether a path from a job's index names a file or a link that lies in the worktree."""
    on_disk = top / path
    is_inside = on_disk.parent.resolve() == top / PurePosixPath(path).parent
    return (
        is_inside and ".git" not in path.split("/") and (on_disk.is_symlink() or on_disk.is_file())
    )


def _edited_among(worktree: Worktree, status: _Status, paths: Iterable[str]) -> list[str]:
    return [
        path
        for path in sorted(paths)
        if path in status.modified
        and not _is_as_committed(worktree.path / path, status.modified[path])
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
) -> tuple[dict[str, list[str]], list[str], list[str]]:
    """Return each submodule's edits, all ignored paths, and entries for those moved or removed."""
    edited, ignored, entries = {}, [], []
    submodules = all_submodules_of(private)
    for submodule in submodules:
        path, on_disk = submodule.path, worktree.path / submodule.path
        is_outermost = not any(path.startswith(f"{other.path}/") for other in submodules)
        if not is_real_directory(on_disk) or on_disk.resolve() != on_disk:
            entries += [f"0 {submodule.commit}\t{path}"] if is_outermost else []
            continue
        git = await submodule.git(worktree.path)
        status = await _status(git)
        files = [*status.modified, *(one for one in status.untracked if not is_cache(one))]
        ignored += [
            f"{path}/{one}" for one in (*status.ignored, *filter(is_cache, status.untracked))
        ]
        if is_outermost and (head := await submodule.moved_to(git)):
            entries.append(f"{GITLINK} {head}\t{path}")
        elif files:
            edited[path] = files
    return edited, ignored, entries


async def _added_submodules(
    index: Index, private: PrivateRepository, links: Sequence[Change]
) -> AsyncIterator[tuple[Change, list[str]]]:
    """Yield each new submodule that a result can point to, with the paths that its commit lacks.

    It must have just the files of a commit that its URL gives. So none is lost, and a job cannot
    have a repository fetched for it that it could not read itself.
    """
    if not links:
        return
    tree = await with_changes(index.git, await index.tree(), links)
    for link in links:
        if submodule := await fetch_submodule(private, tree, link.path):
            git = await submodule.git(index.git.cwd)
            status = await _status(git)
            if not status.modified and all(map(is_cache, status.untracked)):
                listed = await git.fields("ls-files", "-z", "--stage")
                inner = [one.partition("\t")[2] for one in listed if one.startswith(GITLINK)]
                others = (*status.ignored, *status.untracked, *inner)
                yield link, [f"{link.path}/{one}" for one in others]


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


def may_be_bulky(new: Sequence[str]) -> bool:
    is_many = len(new) > MAX_FILES_IN_A_NEW_DIRECTORY
    return is_many or any("node_modules" in path.split("/") for path in new)


async def _bulky_directories(git: Git, start: Oid, made: list[Change]) -> list[str]:
    """List the new directories of very many files. Moves do not count."""
    moved = {one.old for one in made if one.deleted}
    added = [one for one in made if one.added and one.new not in moved]
    if not added:
        return []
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
    return sorted(one for one in full if not is_within(one.rstrip("/"), full))


def is_within(path: str, listed: Collection[str]) -> bool:
    """Say whether the path is listed, or lies in a directory that is listed with a slash."""
    directories = accumulate(f"{name}/" for name in path.split("/")[:-1])
    return path in listed or any(directory in listed for directory in directories)


async def missing_files(git: Git, result: Oid, hold_reasons: Iterable[Doubt]) -> list[Change]:
    """List the hold reasons' files that the result lacks, each in its latest version.

    One that the result has was added by a later job, so the result's version is the newer.
    """
    missing: dict[str, Change] = {}
    for reason in hold_reasons:
        if commit := reason.files:
            own = {one.path for one in await changes(git, Oid(f"{commit}^"), commit)}
            own = {path for path in own if not is_among(utf8_safe(path), reason.reproduced)}
            added = (one for one in await changes(git, result, commit) if one.added)
            missing |= {one.path: one for one in added if one.path in own}
    return list(missing.values())


async def as_it_would_land(git: Git, result: Oid, doubts: Iterable[Doubt]) -> Oid:
    """Return the result, or a tree that also has the files that a plain `land` takes."""
    taken = [doubt for doubt in doubts if doubt.kind in TAKES["ignored"]]
    missing = await missing_files(git, result, taken)
    return await with_changes(git, result, missing) if missing else result
