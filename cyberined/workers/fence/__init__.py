"""Keeping a job's git away from the user's branches, stash and configuration.

It stops accidents, with or without the sandbox. A job that means harm can step around it.
"""

import os
import shlex
import shutil
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path

from cyberined.git.repository import Repository
from cyberined.text import literal


def fence(repo: Repository, scratch: Path, env: Mapping[str, str]) -> dict[str, str]:
    """Put the fence up in `scratch`, and give the variables that make a job meet it."""
    folder, path = scratch / "fence", env.get("PATH", os.defpath)
    own_config, config = folder / "own-config", folder / "config"
    install(
        "git",
        folder / "bin" / "git",
        GIT=shlex.quote(shutil.which("git", path=path) or "/usr/bin/git"),
        REPOSITORY=shlex.quote(str(repo.git_dir)),
        OWN_CONFIG=shlex.quote(str(own_config)),
    )
    for hook in ("reference-transaction", "pre-push"):
        install(hook, folder / "hooks" / hook, MADE_REFS=shlex.quote(str(_made_refs(scratch))))
    _made_refs(scratch).touch()
    hooks = str(folder / "hooks").replace("\\", "\\\\").replace('"', '\\"')
    # An agent's commits are only its notes: they need no signer, and must start no `git gc`.
    config.write_bytes(
        os.fsencode(
            f'[include]\npath = {own_config.name}\n[core]\nhooksPath = "{hooks}"\n'
            "[commit]\ngpgSign = false\n[gc]\nauto = 0\n[maintenance]\nauto = false\n"
        )
    )
    variables = {"PATH": f"{folder / 'bin'}{os.pathsep}{path}"}
    # Only in this repository: a test suite may make repositories of its own.
    pattern = literal(str(repo.git_dir))
    first = int(env.get("GIT_CONFIG_COUNT") or 0)
    for number, place in enumerate((pattern, f"{pattern}/"), first):
        variables[f"GIT_CONFIG_KEY_{number}"] = f"includeIf.gitdir:{place}.path"
        variables[f"GIT_CONFIG_VALUE_{number}"] = str(config)
    return variables | {"GIT_CONFIG_COUNT": str(first + 2)}


def made_refs(scratch: Path) -> list[str]:
    """The branches and tags that the job has made."""
    listing = _made_refs(scratch)
    lines = os.fsdecode(listing.read_bytes()).split("\n") if listing.is_file() else []
    return [ref for ref in dict.fromkeys(lines) if ref.startswith(("refs/heads/", "refs/tags/"))]


def install(template: str, destination: Path, **values: str) -> None:
    text = files(__name__).joinpath(template).read_text(encoding="utf-8")
    for name, value in values.items():
        text = text.replace(f"@{name}@", value)
    destination.parent.mkdir(parents=True, exist_ok=True)
    destination.write_bytes(os.fsencode(text))
    destination.chmod(0o755)


def _made_refs(scratch: Path) -> Path:
    return scratch / "fence" / "made-refs"
