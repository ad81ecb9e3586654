"""Variables that would make a job build or import anything but its own worktree."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from cyberined.workers.fence import install
from cyberined.workers.pool import Slot

_SEARCH_PATHS = (
    *("PATH", "PYTHONPATH", "NODE_PATH", "PERL5LIB", "RUBYLIB", "CLASSPATH", "GOWORK"),
    *("BUNDLE_GEMFILE", "CPATH", "MYPYPATH", "LD_LIBRARY_PATH"),
)
_BUILD_FOLDER = re.compile(
    r"(\w+_)?(TARGET_DIR|BUILD_?(DIR|PATH|ROOT))|UV_PROJECT_ENVIRONMENT|TOX_WORK_DIR|GOBIN"
)


def isolated(slot: Slot, env: Mapping[str, str]) -> dict[str, str]:
    """The variables to change, once the worktree holds its files."""
    checkout, worktree = slot.repo.checkout, slot.worktree.path
    changed = {
        name: str(slot.scratch / "build" / name)
        for name, value in env.items()
        if _BUILD_FOLDER.fullmatch(name) and value.startswith(("/", "~", ".."))
    }
    for folder in changed.values():
        Path(folder).mkdir(parents=True, exist_ok=True)
    if "CARGO_TARGET_DIR" not in env and _cargo_shares_a_target(env):
        changed["CARGO_TARGET_DIR"] = str(worktree / "target")
    # Poetry keeps an environment per path, where it would outlive the job.
    changed["POETRY_VIRTUALENVS_IN_PROJECT"] = "true"

    def moved(entry: str) -> str:
        path = Path(entry).resolve()
        if checkout and entry.startswith("/") and path.is_relative_to(checkout):
            # What the worktree lacks, such as a virtualenv, is still best found in the checkout.
            twin = worktree / path.relative_to(checkout)
            return str(twin) if twin.exists() else entry
        return entry

    for name in (name for name in _SEARCH_PATHS if env.get(name)):
        changed[name] = os.pathsep.join(map(moved, env[name].split(os.pathsep)))
    places = (str(slot.repo.root), str(slot.folder.parent), str(worktree))
    install(
        "sitecustomize.py.in", slot.scratch / "python" / "sitecustomize.py", PLACES=ascii(places)
    )
    first = [str(slot.scratch / "python"), *filter(None, [changed.get("PYTHONPATH")])]
    return changed | {"PYTHONPATH": os.pathsep.join(first)}


def _cargo_shares_a_target(env: Mapping[str, str]) -> bool:
    home = Path(env.get("CARGO_HOME") or Path.home() / ".cargo")
    return any(
        b"target-dir" in path.read_bytes() for path in home.glob("config*") if path.is_file()
    )
