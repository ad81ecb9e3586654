"""Storing an agent's conversation after its job, and giving a later job a copy of it.

A stored session never changes, and its directory is named by a digest of its files. So a turn that
is repeated after a crash starts from the same conversation, and damage is noticed.
"""

import hashlib
import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path

from cyberined.engines.base import SessionFiles
from cyberined.git.repository import Repository
from cyberined.model.base import evolve
from cyberined.model.engine import Session
from cyberined.model.names import RunId, is_run_id
from cyberined.system.files import read_untrusted, remove_tree, write_atomically
from cyberined.workspace.pool import Lease, Slot

_MAX_FILES = 100
_MAX_BYTES = 256 * 2**20
_DIGEST = re.compile(r"[0-9a-f]{32}")


class SessionUnavailableError(Exception):
    pass


def session_directory(repo: Repository, run: RunId) -> Path:
    return _root(repo) / run


def restore_session(repo: Repository, session: Session, destination: Path) -> None:
    """Copy a stored session's files into a job's directory, or raise with the reason."""
    stored = session_directory(repo, session.run) / session.digest
    # A record may come from another machine.
    if not (is_run_id(session.run) and _DIGEST.fullmatch(session.digest) and stored.is_dir()):
        raise SessionUnavailableError("it was removed, or is on another machine")
    files = _read(stored.glob("*"))
    if _digest(files) != session.digest:
        raise SessionUnavailableError("its files are damaged")
    for name, content in files.items():
        (destination / name).write_bytes(content)


def store_session(slot: Slot, lease: Lease) -> Lease:
    """Move the session of a job that has ended into the store. This is safe to repeat."""
    if lease.session_files is None:
        return lease
    session = lease.job.session
    if session and not session.digest:
        session = _store(slot.repo, session, lease.session_files)
        lease = evolve(lease, job=evolve(lease.job, session=session))
        slot.write_lease(lease)
    remove_session_files(lease.session_files)
    return evolve(lease, session_files=None)


def remove_session_files(files: SessionFiles | None) -> None:
    """Remove what a CLI wrote for a session, which may lie among the user's own sessions."""
    if files is None:
        return
    for path in list(_matches(files.directory, (*files.needed, *files.others))):
        with suppress(OSError):
            remove_tree(path)
            if path.parent != files.directory:
                path.parent.rmdir()


def remove_old_sessions(repo: Repository, max_seconds: float) -> None:
    """Remove the sessions of the runs that have stored none for this long."""
    for directory in list(_root(repo).glob("*")):
        if time.time() - directory.stat().st_mtime > max_seconds:
            remove_tree(directory)


def _root(repo: Repository) -> Path:
    return repo.state_dir / "sessions"


def _store(repo: Repository, session: Session, source: SessionFiles) -> Session | None:
    with suppress(OSError):  # the job's work must be collected even on a full disk
        if files := _read(_matches(source.directory, source.needed)):
            digest = _digest(files)
            for name, content in files.items():
                path = session_directory(repo, session.run) / digest / name
                write_atomically(path, content, mode=0o600)
            return evolve(session, digest=digest)
    return None


def _matches(directory: Path, globs: Iterable[str]) -> Iterator[Path]:
    """Find the matches that lie behind no link, as a job could point one at the user's files."""
    for glob in globs:
        with suppress(OSError):
            for path in directory.glob(glob):
                if os.path.realpath(path.parent) == str(path.parent):
                    yield path


def _read(paths: Iterable[Path]) -> dict[str, bytes]:
    """Read the regular files, by name. Return none if they are too many or too large."""
    files, room = {}, _MAX_BYTES
    for number, path in enumerate(islice(paths, _MAX_FILES + 1)):
        if content := read_untrusted(path, room + 1):
            files[path.name] = content
        if (room := room - len(content)) < 0 or number == _MAX_FILES:
            return {}
    return files


def _digest(files: Mapping[str, bytes]) -> str:
    digest = hashlib.sha256()
    for name, content in sorted(files.items()):
        digest.update(os.fsencode(name) + b"\0" + hashlib.sha256(content).digest())
    return digest.hexdigest()[:32]
