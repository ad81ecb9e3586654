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


def register(root: Path) -> None:
    if root in registered():
        return
    config_home().mkdir(parents=True, exist_ok=True)
    with registry_file().open("a+b") as file:
        file.seek(0)
        if file.read()[-1:] not in (b"", b"\n"):
            file.write(b"\n")
        file.write(os.fsencode(root) + b"\n")
