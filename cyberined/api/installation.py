"""Setting a repository up with `init`."""

import shlex
import sys
from collections.abc import AsyncIterator
from importlib.resources import files
from pathlib import Path

import tomlkit

from cyberined.config.files import register
from cyberined.config.recipes import Recipe, suggested_recipe
from cyberined.errors import CyberineError
from cyberined.git.checkout import head_of
from cyberined.git.commits import is_linear
from cyberined.git.repository import Repository
from cyberined.model.names import (
    SETTINGS_FILE,
    VERDICT_NOTES,
)
from cyberined.system.files import write_atomically

HOOKS = ("pre-receive", "post-receive")
_OUR_HOOK = b"# cyberine's receive hook."


async def initialise(repo: Repository) -> AsyncIterator[str]:
    """Do each part that has not been done yet, and yield a line on it."""
    yield await _write_settings(repo)
    register(repo.root)
    yield "registered: `cyberined` with no arguments serves this repository"
    # A glob, because git warns about a plain name until the first verdict is written.
    await repo.git.add_setting("notes.displayRef", f"{VERDICT_NOTES}*")
    yield "`git log` shows verdicts"
    await repo.git.configure("receive.advertisePushOptions", "true")
    directory = await receive_hooks_directory(repo)
    try:
        for name in HOOKS:
            _install_hook(directory / name)
        yield f"hooks in {directory} answer a pushed request at once"
    except OSError as error:
        await repo.git.configure("receive.advertisePushOptions", None)
        yield (
            f"no hooks were installed in {directory} ({error.strerror}); pushed requests still run"
        )


async def receive_hooks_directory(repo: Repository) -> Path:
    # A push runs in the git directory, so that is what a relative core.hooksPath is relative to.
    return repo.git_dir / (await repo.users_git.setting("core.hooksPath", "path") or "hooks")


def is_our_hook(path: Path) -> bool:
    return path.is_file() and _OUR_HOOK in path.read_bytes()


async def _write_settings(repo: Repository) -> str:
    if repo.checkout is None:
        return f"a bare repository reads {SETTINGS_FILE} from the target branch: commit one there"
    path = repo.checkout / SETTINGS_FILE
    if path.exists():
        return f"{SETTINGS_FILE} is there already, and stays as it is"
    head = await head_of(repo.git)
    recipe = await suggested_recipe(repo.git, head) if head else Recipe()
    only_forwards = (await repo.config()).get("merge.ff").lower() == "only"
    squashes = only_forwards or (head is not None and await is_linear(repo.git, head))
    text = files("cyberined.config").joinpath("starter.toml").read_text(encoding="utf-8")
    for key, value, example in (
        ("check", recipe.check, "make test"),
        ("setup", recipe.setup, "npm ci"),
        ("landing", "squash" if squashes else None, "merge"),
    ):
        line = tomlkit.dumps({key: value or example}).strip()
        text = text.replace(f"@{key.upper()}@", line if value else f"# {line}")
    path.write_text(text, encoding="utf-8")
    linear = "; runs land as squashes, as the history is linear" if squashes else ""
    if recipe.check:
        setup = f" and the setup `{recipe.setup}`" if recipe.setup else ""
        return f"wrote {SETTINGS_FILE}, with the check `{recipe.check}`{setup}{linear}"
    return (
        f"wrote {SETTINGS_FILE}, but found no tests; "
        f"set `check` there, or nothing lands by itself{linear}"
    )


def _install_hook(path: Path) -> None:
    if (path.exists() or path.is_symlink()) and not is_our_hook(path):
        theirs = path.with_name(f"{path.name}.local")
        if theirs.exists():
            raise CyberineError(
                f"cannot move your {path} to {theirs.name}, which exists",
                hint="Merge the two into the latter, then run `cyberine init` again.",
            )
        path.rename(theirs)
    script = files("cyberined").joinpath("hooks", "receive").read_text(encoding="utf-8")
    write_atomically(path, script.replace("@PYTHON@", shlex.quote(sys.executable)))
    path.chmod(0o755)
