"""Carrying the conversation of any ACP agent from one throwaway home to the next.

The protocol does not say where an agent keeps a session. So the session is taken to be those files
that the agent wrote in its home and that have the session's id in their path or their content.
"""

import os
import re
import stat
import tarfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from cyberined.engines.base import Environment, SessionFiles
from cyberined.system.files import read_untrusted

_ARCHIVE = "home.tar"
_MAX_BYTES = 200 * 2**20
_CLOCK_SLACK_SECONDS = 2
_DOWNLOADS = frozenset({".cache", ".npm", ".cargo", ".gradle", ".m2", "go", "node_modules"})
_SQLITE_HEADER = b"SQLite format 3"
_SQLITE_SUFFIX = re.compile(r"-(wal|shm|journal)$")


def stored_files(directory: Path, session_id: str) -> SessionFiles:
    return SessionFiles(directory=directory, needed=(_ARCHIVE,))


def restoring(directory: Path, environment: Environment) -> list[str]:
    """Return what to put before the agent's command, for it to find its earlier session."""
    environment.keep_home_writes()
    if not (directory / _ARCHIVE).exists():
        return []
    # Moved, so that a job whose driver dies does not store it as holding the new prompt.
    archive = (directory / _ARCHIVE).rename(environment.scratch / _ARCHIVE)
    if not environment.sandboxed:
        return []
    # Unpacked inside the sandbox, as part of the home lasts only as long as one program.
    return ["sh", "-c", 'tar -xmf "$0" -C / >&2 && exec "$@"', str(archive)]


def save(directory: Path, environment: Environment, session_id: str, since: float) -> None:
    """Archive the session's files. There are none if the agent wrote to the user's real home."""
    with suppress(OSError):  # the next turn then starts afresh
        written = dict(_written(environment.home_writes(), since))
        for login in environment.synced_logins:  # an old copy would pass for a refresh
            written.pop(login.parent.resolve() / login.name, None)
        mark = session_id.encode()
        found = {
            _database_of(seen)
            for seen, path in written.items()
            if session_id in str(seen) or mark in read_untrusted(path, _MAX_BYTES)
        }
        files = {seen: path for seen, path in written.items() if _database_of(seen) in found}
        if sum(path.lstat().st_size for path in files.values()) > _MAX_BYTES:
            return
        with tarfile.open(draft := directory / "draft", "w") as archive:
            for seen, path in files.items():
                archive.add(path, str(seen))
                log = Path(f"{seen}-wal")
                if log not in files and read_untrusted(path, len(_SQLITE_HEADER)) == _SQLITE_HEADER:
                    # The user's own log of that name would be applied to the wrong database.
                    archive.addfile(tarfile.TarInfo(str(log).lstrip("/")))
        draft.replace(directory / _ARCHIVE)


def _written(places: Mapping[Path, Path], since: float) -> Iterator[tuple[Path, Path]]:
    """Yield the regular files that have changed, as the agent saw them and as they are stored."""
    for place, directory in places.items():
        for parent, directories, names in os.walk(directory):
            directories[:] = [name for name in directories if name not in _DOWNLOADS]
            for path in (Path(parent, name) for name in names):
                status = path.lstat()
                if stat.S_ISREG(status.st_mode) and status.st_mtime > since - _CLOCK_SLACK_SECONDS:
                    yield place / path.relative_to(directory), path


def _database_of(path: Path) -> str:
    """Name the files of an SQLite database alike, as they are of use only together."""
    return _SQLITE_SUFFIX.sub("", str(path))
