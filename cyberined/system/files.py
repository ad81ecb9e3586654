"""This machine's own directories, writing to them safely, and noticing a full disk."""

import errno
import os
import shutil
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from cyberined.system.sharing import make_directory, share

CACHES = (
    *(".cache", ".npm", ".cargo/registry", ".cargo/git", "go/pkg", ".gradle", ".m2/repository"),
    *(".nuget/packages", ".bun/install/cache", ".yarn/berry", ".local/share/pnpm/store"),
    *(".hex/packages", ".bundle/cache", ".config/configstore", ".local/state/pnpm"),
    *(("Library/Caches", "Library/pnpm/store") if sys.platform == "darwin" else ()),
)
"""The directories below HOME that build tools and package managers write to."""

_READ_BYTES = 8 * 2**20
_MIN_FREE_BYTES = 2**17


def state_home() -> Path:
    """Return the state directory. It is private, as worktrees and logs hold the user's code."""
    directory = _xdg("XDG_STATE_HOME", ".local/state") / "cyberine"
    if not directory.is_dir():
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    return directory


def visible_worktrees_home() -> Path:
    """Return the place for worktrees whose path must have no dot-directory in it."""
    return Path.home().resolve() / "cyberine-worktrees"


def has_dot_directory(path: Path) -> bool:
    return any(part.startswith(".") for part in path.parts)


def is_in_any(path: Path, tops: Iterable[Path]) -> bool:
    """Say whether an absolute path is one of the others, or below one.

    Each job asks hundreds of times, and `Path.is_relative_to` takes twenty times as long.
    """
    return f"{path}/".startswith(tuple(f"{str(top).rstrip('/')}/" for top in tops))


def config_home() -> Path:
    return _xdg("XDG_CONFIG_HOME", ".config") / "cyberine"


def skill_directories() -> dict[str, Path]:
    """Return, by agent, where `skill install` puts cyberine's skill."""
    claude = Path(os.environ.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude")
    return {"claude": claude / "skills/cyberine", "codex": Path.home() / ".agents/skills/cyberine"}


def user_path(setting: str) -> Path:
    """Resolve a path from the user's settings. A relative one starts at their directory."""
    return config_home() / Path(setting).expanduser()


def _xdg(variable: str, default: str) -> Path:
    given = os.environ.get(variable, "")
    return Path(os.path.realpath(given if given.startswith("/") else f"{Path.home()}/{default}"))


def write_atomically(
    path: Path, content: str | bytes, *, mode: int = 0o666, durably: bool = False
) -> None:
    """Replace a file in one step. If `durably`, the new content survives a loss of power."""
    new_directories = list(takewhile(lambda parent: not parent.exists(), path.parents))
    make_directory(path.parent)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    data = content if isinstance(content, bytes) else content.encode(errors="surrogateescape")
    replace_file(draft, data, mode)
    share(draft)
    if durably:
        flush(draft)
    draft.replace(path)
    if durably:
        flush(*(entry.parent for entry in (path, *new_directories)))


def flush(*paths: Path) -> None:
    """Make the content of each file, and the names in each directory, survive a loss of power."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno != errno.EINVAL:  # some network file systems cannot flush a directory
                raise
        finally:
            os.close(descriptor)


def replace_file(path: Path, content: bytes, mode: int = 0o644) -> None:
    """Put a new file at a path where a job may have left anything, such as a link."""
    remove_tree(path)
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
        file.write(content)


def read_untrusted(path: Path, limit: int, start: int = 0, dir_fd: int | None = None) -> bytes:
    """Read a part of a regular file. A link, a pipe or a missing file reads as empty."""

    def opener(name: str, flags: int) -> int:
        return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=dir_fd)

    # Unlike `os.fdopen`, this closes the descriptor if it turns out to be a directory's.
    with suppress(OSError), open(path, "rb", opener=opener) as file:
        if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            file.seek(start)
            return file.read(limit)
    return b""


@dataclass
class GrowingFile:
    """A file of lines to which an untrusted program is still adding."""

    path: Path
    offset: int = 0

    def new_lines(self) -> Iterator[str]:
        while data := read_untrusted(self.path, _READ_BYTES, start=self.offset):
            lines, newline, _ = data.rpartition(b"\n")
            if not newline and len(data) < _READ_BYTES:
                return  # the rest of the line is still to be written
            self.offset += len(lines) + 1 if newline else len(data)
            yield from lines.decode(errors="replace").split("\n")


def is_real_directory(path: Path) -> bool:
    return not path.is_symlink() and path.is_dir()


def special_files(directory: str, names: list[str]) -> list[str]:
    """Pick the sockets and pipes, for `shutil.copytree` to leave out."""
    paths = (Path(directory, name) for name in names)
    return [path.name for path in paths if path.is_socket() or path.is_fifo()]


def remove_tree(directory: Path) -> None:
    """Remove whatever is at the path, without following links."""
    if not is_real_directory(directory):
        directory.unlink(missing_ok=True)
        return
    shutil.rmtree(directory, ignore_errors=True)
    if directory.exists():  # tools such as Go leave directories that even their owner cannot empty
        directory.chmod(stat.S_IRWXU)
        for parent, names, _ in os.walk(directory):
            for inner in (Path(parent, name) for name in names):
                with suppress(OSError):
                    if not inner.is_symlink():
                        inner.chmod(stat.S_IRWXU)
        shutil.rmtree(directory)


def describe_full_disk(*directories: Path, needed: int = _MIN_FREE_BYTES) -> str | None:
    """Return an error message if one of the directories is on a full disk.

    That is one with less than `needed` bytes free, and less than a twentieth of its size.
    """
    for directory in directories:
        with suppress(OSError):
            usage = shutil.disk_usage(directory)
            if usage.free < min(needed, usage.total // 20):
                return f"the disk of {directory} is full (No space left on device)"
    return None
