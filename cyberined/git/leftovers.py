"""The files in a job's worktree that are no part of its result, and taking them in later."""

import hashlib
import os
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path, PurePosixPath

from pydantic import Field

from cyberined.git.command import Git
from cyberined.git.diff import Change, changes, with_changes
from cyberined.git.index import Status
from cyberined.git.secret_scan import is_key_file
from cyberined.git.untracked import (
    MAX_FILE_BYTES,
    BuildOutput,
    File,
    by_kind,
    files_at,
    is_cache,
    is_within,
)
from cyberined.model.base import FrozenModel
from cyberined.model.doubts import TAKES, Doubt, is_among
from cyberined.model.names import Oid
from cyberined.system.files import read_untrusted
from cyberined.text import utf8_safe

MAX_FILES_IN_A_NEW_DIRECTORY = 2000
_MAX_OUTPUT_FILES, _MAX_OUTPUT_BYTES = 200, 2**20
"""How much of a job's build output goes into git. Keeping it outside is several times quicker."""


class SetupOutputs(FrozenModel):
    """What `setup` and `.worktreeinclude` put into a worktree. It is never part of a result."""

    paths: tuple[str, ...] = ()
    """Untracked files, and ignored directories as a whole."""
    tree: Oid | None = None
    """The tracked files as `setup` left them."""
    stamps: dict[str, int] = Field(default_factory=dict)
    """When each file that is not ignored was last written, to tell if an agent takes it over."""
    key_stores: dict[str, str] = Field(default_factory=dict)
    """The digest of each tracked key store that `setup` rewrote, which `tree` may not hold."""

    def includes(self, paths: Iterable[str]) -> set[str]:
        """Return the paths that `setup` made, or that lie in a directory that it made."""
        listed = set(self.paths)
        return {path for path in paths if is_within(utf8_safe(path), listed)}

    def key_stores_among(self, top: Path, paths: Iterable[str]) -> set[str]:
        """Return the tracked key stores that are still as `setup` left them."""
        digests = {path: self.key_stores.get(utf8_safe(path)) for path in paths}
        return {path for path, one in digests.items() if one and one == digest_of(top / path)}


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
        """Put each ignored file into one of the lists.

        `generated` has the globs, as in `File.kind`, of which the check makes many files.
        """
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
        """Move these files to `key_stores`, out of the lists of files that are stored."""
        self.key_stores = sorted({*self.key_stores, *key_stores})
        self.left_out = [path for path in self.left_out if path not in key_stores]
        self.ignored = [one for one in self.ignored if one.path not in key_stores]
        self.bulky = [one for one in self.bulky if one.path not in key_stores]

    def paths_to_store(self, others: Iterable[str]) -> list[str]:
        """List the files that are stored beside the result: these and `others`, if small enough."""
        paths = {*self.left_out, *others, *(one.path for one in (*self.ignored, *self.bulky))}
        return sorted(paths - {one.path for one in self.too_large})

    def not_stored(self, stored_output: Collection[str], redacted: Iterable[str]) -> list[str]:
        """List the files that git does not have as they were written."""
        output = (one.path for one in self.output if one.size <= MAX_FILE_BYTES)
        rest = (path for path in output if path not in stored_output)
        return [*rest, *redacted, *self.key_stores, *(one.path for one in self.too_large)]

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


def sort_untracked(
    top: Path,
    status: Status,
    forced: set[str],
    setup: SetupOutputs,
    began: float,
    generated: Collection[str],
) -> tuple[list[File], Leftovers]:
    """Return the new files that are meant for the result, and all others that the job wrote.

    `forced` has the ignored files that the job has staged.
    """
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


def may_be_bulky(new: Sequence[str]) -> bool:
    is_many = len(new) > MAX_FILES_IN_A_NEW_DIRECTORY
    return is_many or any("node_modules" in path.split("/") for path in new)


async def bulky_directories(git: Git, start: Oid, made: list[Change]) -> list[str]:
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


async def missing_files(git: Git, result: Oid, doubts: Iterable[Doubt]) -> list[Change]:
    """List the left-out files that the doubts name and the result lacks, in their latest versions.

    A file that the result has was added by a later job, so the result's version is the newer.
    """
    missing: dict[str, Change] = {}
    for doubt in doubts:
        if commit := doubt.files:
            own = {one.path for one in await changes(git, Oid(f"{commit}^"), commit)}
            own = {path for path in own if not is_among(utf8_safe(path), doubt.reproduced)}
            added = (one for one in await changes(git, result, commit) if one.added)
            missing |= {one.path: one for one in added if one.path in own}
    return list(missing.values())


async def as_it_would_land(git: Git, result: Oid, doubts: Iterable[Doubt]) -> Oid:
    """Return the result, or a tree that also has the files that a plain `land` takes."""
    taken = [doubt for doubt in doubts if doubt.kind in TAKES["ignored"]]
    missing = await missing_files(git, result, taken)
    return await with_changes(git, result, missing) if missing else result


def digest_of(on_disk: Path) -> str:
    return hashlib.sha256(read_untrusted(on_disk, MAX_FILE_BYTES)).hexdigest()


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
