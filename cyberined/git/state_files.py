"""Cyberine's small JSON files in the git directory, which a power loss can leave half written."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")


def read_state(path: Path, shape: type[T]) -> T | None:
    """None if the file is damaged."""
    from pydantic import TypeAdapter  # seldom needed, and slow to import

    try:
        # Not `validate_json`, which refuses the escapes for a name that is not UTF-8.
        return TypeAdapter(shape).validate_python(json.loads(path.read_bytes()))
    except ValueError:
        return None


def damaged_states(paths: Iterable[Path], shape: type[T]) -> list[Path]:
    found = []
    for path in paths:
        with suppress(FileNotFoundError):
            if read_state(path, shape) is None:
                found.append(path)
    return found
