"""This machine's own folders, and writing to them safely."""

import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path


def state_home() -> Path:
    """Private, as worktrees and logs hold whatever the repository does."""
    folder = _xdg("XDG_STATE_HOME", ".local/state") / "cyberine"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def config_home() -> Path:
    return _xdg("XDG_CONFIG_HOME", ".config") / "cyberine"


def user_path(setting: str) -> Path:
    """A file that the user's settings name. A relative one lies beside them."""
    return config_home() / Path(setting).expanduser()


def _xdg(variable: str, default: str) -> Path:
    folder = Path(os.environ.get(variable, ""))
    return (folder if folder.is_absolute() else Path.home() / default).resolve()


def write_atomically(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    draft.write_text(text, encoding="utf-8", errors="surrogateescape")
    draft.replace(path)


def remove_tree(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():  # tools such as Go leave folders that even their owner cannot empty
        folder.chmod(stat.S_IRWXU)
        for parent, names, _ in os.walk(folder):
            for inner in (Path(parent, name) for name in names):
                with suppress(OSError):
                    if not inner.is_symlink():
                        inner.chmod(stat.S_IRWXU)
        shutil.rmtree(folder)
