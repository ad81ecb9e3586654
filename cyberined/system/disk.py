"""Telling that a disk is full, which git often reports only as "unable to write file"."""

import shutil
from contextlib import suppress
from pathlib import Path

_NEARLY_NOTHING_BYTES = 2**17


def full_disk(*directories: Path) -> str | None:
    """The cause in words, if one of the directories is on a full disk."""
    for directory in directories:
        with suppress(OSError):
            usage = shutil.disk_usage(directory)
            if usage.total and usage.free < _NEARLY_NOTHING_BYTES:
                return f"the disk of {directory} is full (No space left on device)"
    return None
