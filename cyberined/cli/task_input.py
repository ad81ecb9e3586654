"""Where `run` gets its task from."""

import os
import sys
from pathlib import Path

from cyberined.config.files import read_bounded
from cyberined.errors import UsageError
from cyberined.git.repository import Repository
from cyberined.git.workplace import editor_of
from cyberined.model.documents import decode
from cyberined.model.options import TASK_VARIABLE
from cyberined.model.request import MAX_TASK_BYTES, task_too_long
from cyberined.system.process import hand_over_terminal

_SCISSORS = "# ------------------------ >8 ------------------------"
_GUIDANCE = "# Write the task above this line. Its first line is its title. An empty one aborts.\n"


async def read_task(repo: Repository, argument: str | None, file: Path | None) -> str:
    if argument is not None and file is not None:
        raise UsageError("the task is given twice", hint="Give it as an argument or with -F.")
    if file is not None:
        if str(file) == "-":
            return decode(_from_stdin(), "standard input")
        return decode(read_bounded(file, MAX_TASK_BYTES, "a task"), str(file))
    if (task := os.environ.get(TASK_VARIABLE) if argument is None else argument) is not None:
        return task
    if sys.stdin.isatty() and sys.stderr.isatty():
        return await _from_editor(repo)
    raise UsageError("no task is given", hint='Run `cyberine run "TASK"`, or give it with -F FILE.')


async def _from_editor(repo: Repository) -> str:
    """The file stays, and is offered again, so that a refused run costs none of the typing."""
    path = repo.git_dir / "CYBERINE_EDITMSG"
    earlier = _typed(path) if path.exists() else ""
    path.write_text(
        f"\n{_SCISSORS}\n{_GUIDANCE}"
        + (f"# Your last task was:\n{earlier}" if earlier.strip() else ""),
        encoding="utf-8",
    )
    editor = await editor_of(repo.git)
    if hand_over_terminal(["sh", "-c", f'{editor} "$@"', editor, str(path)]):
        raise UsageError(f"the editor ({editor}) failed", hint="Give the task with -F FILE.")
    return _typed(path)


def _typed(path: Path) -> str:
    # Only what is below the line goes: a line that starts with # may be a Markdown heading.
    text = decode(read_bounded(path, 2 * MAX_TASK_BYTES, "a task"), str(path))
    return text.partition(_SCISSORS)[0]


def _from_stdin() -> bytes:
    data = sys.stdin.buffer.read(MAX_TASK_BYTES + 1)
    if len(data) > MAX_TASK_BYTES:
        raise task_too_long()
    return data
