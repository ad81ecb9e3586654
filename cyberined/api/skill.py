"""Installing the skill with which the user's own agent hands work to cyberine."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from importlib.resources import files
from pathlib import Path

from cyberined.errors import CyberineError
from cyberined.system.files import skill_directories, write_atomically

_FILE = "SKILL.md"
_STAMP = b"\n<!-- Written by `cyberine skill install`, which leaves it alone once it is edited. "


def install() -> Iterator[str]:
    """Write or upgrade the skill for each agent, and yield a line on each."""
    content, foreign = _stamped(files(__package__).joinpath("skill.md").read_bytes()), []
    for agent, directory in skill_directories().items():
        path = directory / _FILE
        if _is_users(path):
            foreign.append(str(path))
        elif path.exists() and path.read_bytes() == content:
            yield f"{agent}: {path} is up to date"
        else:
            verb = "upgraded" if path.exists() else "installed"
            write_atomically(path, content)
            yield f"{agent}: {verb} {path}"
    if foreign:
        raise CyberineError(
            f"not replaced, as you have written or edited it: {', '.join(foreign)}",
            hint="Move it away, and install again.",
        )


def uninstall() -> Iterator[str]:
    for agent, directory in skill_directories().items():
        path = directory / _FILE
        if _is_users(path):
            yield f"{agent}: {path} stays, as you have written or edited it"
        elif path.exists():
            path.unlink()
            with suppress(OSError):  # it holds other files
                directory.rmdir()
            yield f"{agent}: removed {path}"
        else:
            yield f"{agent}: not installed"


def _stamped(text: bytes) -> bytes:
    return text + _STAMP + f"{hashlib.sha256(text).hexdigest()[:16]} -->\n".encode()


def _is_users(path: Path) -> bool:
    """Say whether the path holds anything other than a file exactly as `install` wrote it."""
    if path.is_symlink() or not path.is_file():
        return path.is_symlink() or path.exists()
    content = path.read_bytes()
    return content != _stamped(content.rpartition(_STAMP)[0])
