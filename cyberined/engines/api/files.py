"""The files that a model may touch, and how they are read and changed. These calls block."""

import os
import re
from pathlib import Path

from cyberined.engines.base import Environment

MAX_FILE_BYTES = 32 * 2**20
_LINE_END = re.compile(rb"\r?\n")


class ToolError(Exception):
    """Told to the model, which can then do something else."""


def attachments(environment: Environment) -> Path:
    return (environment.scratch / "attachments").resolve()


def in_worktree(environment: Environment, name: str) -> Path:
    return _confined(environment, name, [environment.worktree.resolve()])


def readable(environment: Environment, name: str) -> Path:
    return _confined(environment, name, [environment.worktree.resolve(), attachments(environment)])


def _outside_sandbox(environment: Environment, name: str) -> Path:
    """Translate a path as the model's commands see it to the one that cyberine's process sees."""
    path = environment.cwd / name
    # These two may themselves lie below the checkout, whose path `cwd` is in the sandbox.
    is_real = any(map(path.is_relative_to, (environment.worktree, environment.scratch)))
    if is_real or not path.is_relative_to(environment.cwd):
        return path
    return environment.worktree / path.relative_to(environment.cwd)


def _confined(environment: Environment, name: str, roots: list[Path]) -> Path:
    path = Path(os.path.realpath(_outside_sandbox(environment, name)))
    # At a loop of links, realpath gives up and leaves the later links of the path unresolved.
    if os.path.realpath(path) != str(path):
        raise ToolError(f"{name} leads through a loop of symbolic links")
    root = next((root for root in roots if path.is_relative_to(root)), None)
    if root is None:
        raise ToolError(f"{name} is outside the worktree")
    # On a file system that ignores case, .GIT is the same directory.
    if any(part.lower() == ".git" for part in path.relative_to(root).parts):
        raise ToolError(f"{name} is git's own data, which is off limits")
    return path


def load(path: Path) -> bytes:
    _require_regular(path)
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ToolError(f"{path.name} is larger than {MAX_FILE_BYTES >> 20} MiB; search it instead")
    return path.read_bytes()


def save(path: Path, content: bytes) -> None:
    """Write in place, so that an existing file keeps its mode."""
    _require_regular(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def _require_regular(path: Path) -> None:
    # Opening a FIFO would wait for ever, in a thread that nothing can cancel.
    if path.exists() and not path.is_file():
        raise ToolError(f"{path.name} is {'a folder' if path.is_dir() else 'not a regular file'}")


def replaced(content: bytes, old: str, new: str) -> tuple[bytes, int]:
    """Replace each `old`, and count them. Every byte outside them stays as it is.

    A model cannot see line endings, so either kind matches, and `new` takes the kind in use there.
    """
    wanted = _LINE_END.pattern.join(map(re.escape, _LINE_END.split(old.encode())))
    new_lines = _LINE_END.split(new.encode())
    first_ending = _LINE_END.search(content)
    last_line = content.rfind(b"\n") + 1

    def replacement(found: re.Match[bytes]) -> bytes:
        start = found.start()
        ending = _LINE_END.search(content, start) if start < last_line else first_ending
        return (ending[0] if ending else b"\n").join(new_lines)

    return re.subn(wanted, replacement, content)
