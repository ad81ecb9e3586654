"""Whether this machine is ready."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from cyberined.cli.doctor.finding import Finding
from cyberined.daemon.presence import is_served
from cyberined.git.command import Git
from cyberined.git.repository import Repository
from cyberined.model.trust import Trust
from cyberined.operations.initialisation import HOOKS, is_our_hook, receive_hooks_folder
from cyberined.system.folders import state_home
from cyberined.text import count
from cyberined.workers.pool import Pool
from cyberined.workers.sandbox import NoSandbox, find_sandbox

_OLDEST_GIT = (2, 39)
_LOW_DISK_BYTES = 2**30


async def git() -> Finding:
    version = await Git(Path.cwd()).version()
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_GIT:
        return Finding("problem", "git", version, "Install git 2.39 or later.")
    return Finding("ok", "git", version)


async def sandbox(trust: Trust) -> Finding:
    found = await find_sandbox(trust)
    if isinstance(found, NoSandbox):
        return Finding(
            "problem" if trust.sandbox == "required" else "note",
            "sandbox",
            f"none, as {found.cause}. Each job has its own git repository, but can read and write "
            "whatever you can, your checkout and credentials included",
            found.remedy,
        )
    if found.overlays:
        return Finding("ok", "sandbox", "on, with a copy-on-write home; the network stays open")
    return Finding(
        "note",
        "sandbox",
        "on, but it cannot make your home copy-on-write. Your files are safe. Jobs start with "
        "empty package caches, and a tool that writes to another directory of yours fails",
        f"Install bubblewrap 0.11 or later, and keep {state_home()} on a local file system. "
        "Or name such directories in `writable`.",
    )


def daemon(repo: Repository) -> Finding:
    if is_served(repo):
        return Finding("ok", "daemon", "serving this repository")
    remedy = "Run `cyberined`, or `cyberine service install`."
    return Finding("note", "daemon", "none, so pushed requests wait; `run` needs none", remedy)


async def hooks(repo: Repository) -> Finding:
    folder = await receive_hooks_folder(repo)
    if all(is_our_hook(folder / name) for name in HOOKS):
        return Finding("ok", "hooks", f"installed in {folder}")
    return Finding("note", "hooks", "a push gets no answer at once", "Run `cyberine init`.")


def disk(repo: Repository) -> Finding:
    used = sum(_sizes(repo.state_dir))
    free = shutil.disk_usage(repo.state_dir if repo.state_dir.exists() else repo.root).free
    worktrees = count(sum(slot.worktree.path.exists() for slot in Pool(repo).slots()), "worktree")
    detail = (
        f"{used / 1e6:.1f} MB in {worktrees} and logs at {repo.state_dir}; {free / 1e9:.1f} GB free"
    )
    if free < _LOW_DISK_BYTES:
        return Finding("problem", "disk", detail, "Free some: `cyberine gc` is a start.")
    return Finding("ok", "disk", detail)


def _sizes(folder: Path) -> Iterator[int]:
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                yield Path(parent, name).lstat().st_size
