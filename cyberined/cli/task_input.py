"""Where `run` gets its task from."""

import os
import sys
from pathlib import Path

from cyberined.config.files import read_bounded
from cyberined.errors import UsageError
from cyberined.model.documents import decode
from cyberined.model.options import TASK_VARIABLE
from cyberined.model.request import MAX_TASK_BYTES, task_too_long


def read_task(argument: str | None, file: Path | None) -> str:
    if argument is not None and file is not None:
        raise UsageError("the task is given twice", hint="Give it as an argument or with -F.")
    if file is not None:
        if str(file) == "-":
            return decode(_from_stdin(), "standard input")
        return decode(read_bounded(file, MAX_TASK_BYTES, "a task"), str(file))
    if (task := os.environ.get(TASK_VARIABLE) if argument is None else argument) is not None:
        return task
    raise UsageError("no task is given", hint='Run `cyberine run "TASK"`, or give it with -F FILE.')


def _from_stdin() -> bytes:
    data = sys.stdin.buffer.read(MAX_TASK_BYTES + 1)
    if len(data) > MAX_TASK_BYTES:
        raise task_too_long()
    return data
