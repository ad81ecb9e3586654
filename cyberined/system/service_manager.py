"""Asking the user's service manager: systemd, or launchd on macOS."""

import os
import sys
from pathlib import Path

from cyberined.system.files import config_home
from cyberined.system.process import Command, capture

DAEMON_UNIT, WORKER_UNIT = "cyberined", "cyberine-worker"


def has_launchd() -> bool:
    return sys.platform == "darwin"


def service_file(name: str) -> Path:
    if has_launchd():
        return Path.home() / "Library/LaunchAgents" / f"{name}.plist"
    return config_home().parent / "systemd/user" / f"{name}.service"


def launchd_domain() -> str:
    return f"gui/{os.getuid()}"


def restart_command(name: str) -> str:
    if has_launchd():
        return f"launchctl kickstart -k {launchd_domain()}/{name}"
    return f"systemctl --user restart {name}"


async def lingers() -> bool | None:
    """Say whether the user's services outlast a logout. None if logind cannot be asked."""
    argv = ["loginctl", "show-user", str(os.getuid()), "--property=Linger"]
    try:
        answer = await capture(Command(argv, Path("/"), {**os.environ, "LC_ALL": "C"}), timeout=10)
    except OSError:
        return None
    if answer.code:  # logind does not know a user who neither is logged in nor lingers
        return False if b"not logged in or lingering" in answer.stderr else None
    return answer.stdout.strip() == b"Linger=yes"
