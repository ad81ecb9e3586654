"""A job's files that git is not to have: very large ones, bulky build output, and secrets.

They are kept in the state directory, which only the user can read, until `gc` removes their run.
"""

import filecmp
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from cyberined.git.command import nul_terminated
from cyberined.git.repository import Repository
from cyberined.git.untracked import files_at
from cyberined.model.names import RunId, escaped
from cyberined.model.steps import JobResult
from cyberined.system.files import is_real_directory, read_untrusted, remove_tree, write_atomically

_MAX_KINDS_BYTES = 2**20


def kept_files_of(repo: Repository, run: RunId) -> Path:
    return repo.state_dir / "kept" / run


def kept_directory(repo: Repository, run: RunId, job: JobResult) -> Path:
    return kept_files_of(repo, run) / f"{escaped(job.name)}-{job.started:%H%M%S%f}"


def keep_files(worktree: Path, paths: Iterable[str], directory: Path) -> None:
    """Give each file a second name in the directory, which costs no copy on one file system."""
    made: set[str] = set()
    for path in paths:
        source, copy = f"{worktree}/{path}", f"{directory}/{path}"
        if (parent := path.rpartition("/")[0]) not in made:
            _make_directory(directory, parent)
            made.add(parent)
        if os.path.lexists(copy):  # a kept worktree is read again and again
            remove_tree(Path(copy))
        try:
            os.link(source, copy, follow_symlinks=False)
        except OSError:
            shutil.copy2(source, copy, follow_symlinks=False)


def _make_directory(top: Path, path: str) -> None:
    """Make a directory, though a file or a link may have had its name at an earlier reading."""
    top.mkdir(mode=0o700, parents=True, exist_ok=True)
    for name in Path(path).parts:
        if not is_real_directory(top := top / name):
            top.unlink(missing_ok=True)
            top.mkdir()


def generated_kinds(repo: Repository) -> list[str]:
    """Return the kinds of ignored files, such as `lib/*.js`, of which a check lately made many."""
    return os.fsdecode(read_untrusted(_kinds_file(repo), _MAX_KINDS_BYTES)).split("\0")[:-1]


def _kinds_file(repo: Repository) -> Path:
    return repo.state_dir / "generated"


def learn_from_check(
    repo: Repository, run: RunId, worktree: Path, generated: Iterable[str]
) -> None:
    """Note what a check has made, and delete the kept files that it made again byte for byte."""
    kinds = [name for name in generated if "*" in name]
    if kinds and kinds != generated_kinds(repo):
        write_atomically(_kinds_file(repo), nul_terminated(kinds))
    for directory in kept_files_of(repo, run).glob("*"):
        with suppress(OSError):  # another check of the run may be doing the same
            names = [one.name for one in directory.iterdir() if (worktree / one.name).is_dir()]
            for file in files_at(directory, names):
                copy, remade = directory / file.path, worktree / file.path
                # A link to the same file is one that a warm worktree has merely retained.
                is_remade = remade.is_file() and not (copy.is_symlink() or remade.samefile(copy))
                if is_remade and filecmp.cmp(copy, remade, shallow=False):
                    copy.unlink()
