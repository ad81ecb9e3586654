"""What a daemon records about itself in each repository, and what `doctor` makes of that."""

import asyncio
import hashlib
import json
import os
import secrets
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import cyberined
from cyberined.api.findings import Finding
from cyberined.git.crash_recovery import read_state
from cyberined.git.repository import Repository
from cyberined.runs.liveness import is_served
from cyberined.system.locks import Holder, is_held, try_lock
from cyberined.system.service_manager import (
    DAEMON_UNIT,
    WORKER_UNIT,
    lingers,
    restart_command,
    service_file,
)
from cyberined.text import duration

_HEARTBEAT_SECONDS = 5
_FROZEN_SECONDS = 30
_PACKAGE = Path(cyberined.__file__).resolve().parent


class _Daemon(NamedTuple):
    pid: int
    package: str
    digest: str
    """A hash of the package's files at the daemon's start. The version changes too seldom."""


@cache
def digest_at_start() -> str:
    return _digest_of(_PACKAGE)


def _digest_of(package: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(package.rglob("[!.]*")):
        if path.parent.name != "__pycache__":
            with suppress(IsADirectoryError, FileNotFoundError):
                content = path.read_bytes()
                digest.update(os.fsencode(f"{path.relative_to(package)} {len(content)} ") + content)
    return digest.hexdigest()


@contextmanager
def heartbeat(repo: Repository) -> Iterator[None]:
    """Keep a locked record of this daemon, which the event loop touches while it turns."""
    directory, name = repo.lock_path("daemons").parent, secrets.token_hex(8)
    draft, record = directory / f".{name}", directory / name
    timer: asyncio.TimerHandle

    def beat() -> None:
        nonlocal timer
        with suppress(OSError):
            os.utime(record)
        timer = asyncio.get_running_loop().call_later(_HEARTBEAT_SECONDS, beat)

    with ExitStack() as held:
        with suppress(OSError):  # on a full disk, serving matters more
            for dead in (path for path in _records(repo) if not is_held(path)):
                dead.unlink(missing_ok=True)
            if lock := try_lock(draft):
                held.enter_context(lock)
                held.callback(draft.unlink, missing_ok=True)
                draft.write_text(json.dumps(_Daemon(os.getpid(), str(_PACKAGE), digest_at_start())))
                held.callback(draft.rename(record).unlink, missing_ok=True)
        beat()
        try:
            yield
        finally:
            timer.cancel()


def _records(repo: Repository) -> list[Path]:
    return sorted(repo.lock_path("daemons").parent.glob("[!.]*"))


async def daemon_findings(repo: Repository) -> AsyncIterator[Finding]:
    if not is_served(repo):
        remedy = "Run `cyberined`, or `cyberine service install`."
        yield Finding("note", "daemon", "none, so pushed requests wait; `run` needs none", remedy)
    elif found := [finding for path in _records(repo) if (finding := _finding_on(path))]:
        for finding in found:
            yield finding
    else:
        detail = "outdated: it was started before cyberine was upgraded"
        yield Finding("problem", "daemon", detail, _how_to_restart("end it"))
    is_installed = any(service_file(name).exists() for name in (DAEMON_UNIT, WORKER_UNIT))
    if is_installed and await lingers() is False:
        detail = "the service stops when you log out, and does not start at boot"
        yield Finding("note", "linger", detail, "Run `loginctl enable-linger`.")


def _finding_on(record: Path) -> Finding | None:
    try:
        daemon = read_state(record, _Daemon) if is_held(record) else None
        silence = time.time() - record.stat().st_mtime
    except FileNotFoundError:
        return None
    if daemon is None:
        return None
    name, restart = f"process {daemon.pid}", _how_to_restart(f"run `kill {daemon.pid}`")
    if (holder := Holder(daemon.pid, None)).is_suspended():
        remedy = f"Continue it with `fg` in its terminal, or with `{holder.continue_command}`."
        return Finding("problem", "daemon", f"frozen: {name} is suspended", remedy)
    if silence > _FROZEN_SECONDS:
        detail = f"frozen: {name} has done nothing for {duration(silence)}"
        return Finding("problem", "daemon", detail, _how_to_restart(f"run `kill -9 {daemon.pid}`"))
    if daemon.digest != digest_at_start():
        if Path(daemon.package) == _PACKAGE or _has_changed(daemon):
            detail = f"outdated: cyberine has changed since {name} started"
            return Finding("problem", "daemon", detail, restart)
        detail = f"{name} runs another version of cyberine, from {daemon.package}"
        remedy = "Upgrade that one, or run `cyberine service install` to serve with this one."
        return Finding("note", "daemon", detail, remedy)
    return Finding("ok", "daemon", "serving this repository")


def _has_changed(daemon: _Daemon) -> bool:
    with suppress(PermissionError):  # another user's installation
        return _digest_of(Path(daemon.package)) != daemon.digest
    return False


def _how_to_restart(how_to_end: str) -> str:
    if service_file(DAEMON_UNIT).exists():
        return f"Run `{restart_command(DAEMON_UNIT)}`. Its runs then go on."
    return f"Restart its service, or {how_to_end} and start `cyberined`. Its runs then go on."
