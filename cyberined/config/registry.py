"""The repositories that a daemon without arguments serves: one path a line."""

import os
from pathlib import Path

from cyberined.system.folders import config_home


def registry_file() -> Path:
    return config_home() / "repositories"


def registered() -> list[Path]:
    if not registry_file().exists():
        return []
    lines = os.fsdecode(registry_file().read_bytes()).splitlines()
    return [Path(line) for line in dict.fromkeys(lines) if line.strip() and line[0] != "#"]


def register(root: Path) -> bool:
    """Say whether it is new."""
    if root in registered():
        return False
    config_home().mkdir(parents=True, exist_ok=True)
    with registry_file().open("a+b") as file:
        file.seek(0)
        unended = file.read()[-1:] not in (b"", b"\n")
        file.write(b"\n" * unended + os.fsencode(root) + b"\n")
    return True
