"""Setting a repository up with `init`, and taking that back."""

import os
import re
import shlex
import sys
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

from cyberined.api.adoption import adoption_finding
from cyberined.api.remote_health import unattended, upstream_finding
from cyberined.config.files import read_user_settings, register, registered, registry_file
from cyberined.config.recipes import Recipe, application_tables, setting_line, suggested_settings
from cyberined.config.recipes.application import Application
from cyberined.config.recipes.project import Project
from cyberined.errors import CyberineError
from cyberined.git.checkout import head_of
from cyberined.git.command import GitError
from cyberined.git.commits import is_linear
from cyberined.git.packs import undo_cruft_packs
from cyberined.git.remote import remotes_of, require_remote
from cyberined.git.repository import Repository
from cyberined.git.upstream import UPSTREAM_SETTING
from cyberined.lifecycle.requests import configured
from cyberined.model.names import (
    OWN_REFS,
    SETTINGS_FILE,
    VERDICT_NOTES,
)
from cyberined.model.settings import Settings
from cyberined.redaction import Secrets
from cyberined.runs.lookup import unarchived_runs
from cyberined.system.files import write_atomically
from cyberined.system.sharing import make_directory, share, share_tree, sharing_below
from cyberined.text import abbreviate_list, one_line

HOOKS = ("pre-receive", "post-receive")
_OUR_HOOK = b"# cyberine's receive hook."
_PUSH_OPTIONS = "receive.advertisePushOptions"
_USERS_PUSH_OPTIONS = "cyberine.formerAdvertisePushOptions"
# A glob, because git warns about a plain name until the first verdict is written.
_SHOWN_NOTES = ("notes.displayRef", f"{VERDICT_NOTES}*")


async def initialise(repo: Repository) -> AsyncIterator[str]:
    """Do each part that has not been done yet, and yield a line on it."""
    async for written in _write_settings(repo):
        yield written
    register(repo.root)
    yield "registered: `cyberined` with no arguments serves this repository"
    await repo.git.add_setting(*_SHOWN_NOTES)
    yield "`git log` shows verdicts"
    yield await _install_hooks(repo)
    if sharing_below(repo.git_dir):
        _share_existing_files(repo)
        yield "core.sharedRepository is set: your files of cyberine's here now follow it too"
    if line := await _about_the_remote(repo):
        yield line


async def follow(repo: Repository, remote: str | None) -> str:
    """Set the upstream, once it has answered. None stops following."""
    if remote is None:
        await repo.git.unset(UPSTREAM_SETTING)
        return "following no remote: new runs start from the local branch, and land there"
    require_remote(remote, await remotes_of(repo.git))
    try:
        await unattended(repo, remote).refs("HEAD")
    except GitError as error:
        raise CyberineError(
            f"{remote} does not answer: {one_line(Secrets().redact_text(error.output), 400)}",
            hint=f"See that `git fetch {remote}` works here with no prompt, then try again.",
        ) from None
    await repo.git.configure(UPSTREAM_SETTING, remote)
    return f"following {remote}: new runs start from its branch, and each landing is pushed there"


async def _about_the_remote(repo: Repository) -> str | None:
    # A new `Repository`, as the old one may have cached the configuration from before `init`.
    repo, finding = replace(repo), None
    with suppress(CyberineError):  # `doctor` reports on the settings
        layer, target = await configured(repo, read_user_settings(), None)
        finding = await adoption_finding(repo)
        if target and not finding:
            proposes = Settings.model_validate(layer).pull_request
            finding, _ = await upstream_finding(repo, target, proposes=proposes)
    if finding is None or finding.status == "ok":
        return None
    return f"{finding.subject}: {finding.detail}. {finding.remedy}"


def _share_existing_files(repo: Repository) -> None:
    """Adjust what was written before the setting was made, or by a release that ignored it."""
    patterns = ("cyberine", "cyberine-identity", "objects/??", "refs/notes", "logs/refs", *OWN_REFS)
    for pattern in patterns:
        for path in repo.git_dir.glob(pattern.rstrip("/")):
            share_tree(path)


async def _install_hooks(repo: Repository) -> str:
    directory = await receive_hooks_directory(repo)
    try:
        make_directory(directory)
        if not await _own_setting(repo, _USERS_PUSH_OPTIONS):
            was_ours = any(is_our_hook(directory / name) for name in HOOKS)
            former = "" if was_ours else await _own_setting(repo, _PUSH_OPTIONS)
            await repo.git.configure(_USERS_PUSH_OPTIONS, former or "unset")
        for name in HOOKS:
            _install_hook(directory / name)
    except OSError as error:
        return (
            f"no hooks were installed in {directory} ({error.strerror}); pushed requests still run"
        )
    await repo.git.configure(_PUSH_OPTIONS, "true")
    return f"hooks in {directory} answer a pushed request at once"


async def undo(repo: Repository) -> AsyncIterator[str]:
    """Take back all that `init` did but the settings file, and yield a line on each part."""
    directory = await receive_hooks_directory(repo)
    had_hooks = any(is_our_hook(directory / name) for name in HOOKS)
    _unregister(repo.root)
    yield "not registered: `cyberined` with no arguments leaves this repository alone"
    former = await _own_setting(repo, _USERS_PUSH_OPTIONS)
    sharers = await _others_with_hooks_in(directory, repo) if had_hooks else []
    if former and former != "unset":
        await repo.git.configure(_PUSH_OPTIONS, former)
    elif former or had_hooks:  # the first release kept no record
        await repo.git.unset(_PUSH_OPTIONS)
    for setting in ((_USERS_PUSH_OPTIONS,), (UPSTREAM_SETTING,), _SHOWN_NOTES):
        await repo.git.unset(*setting)
    await undo_cruft_packs(repo.git)
    yield "git's configuration has none of cyberine's settings"
    if sharers:
        yield f"the hooks in {directory} stay, as they also serve {abbreviate_list(sharers)}"
    else:
        restored = [name for name in HOOKS if _remove_hook(directory / name)]
        back = f"; your own {' and '.join(restored)} is back" if restored else ""
        yield f"no hook of cyberine's is in {directory}{back}"
    runs = await unarchived_runs(repo)
    if active := [run.id for run in runs if run.active and run.owner == repo.identity]:
        yield f"unfinished, and left to `cyberine resume` or `cancel`: {abbreviate_list(active)}"
    yield f"runs, their work, notes and {SETTINGS_FILE} stay. To delete those for good, run here:"
    for command in _removal_commands(repo):
        yield f"  {command}"


def _removal_commands(repo: Repository) -> list[str]:
    own = (repo.state_dir, repo.git_dir / "cyberine", repo.identity_file)
    settings = [repo.checkout / SETTINGS_FILE] if repo.checkout else []
    listing = shlex.join(["git", "for-each-ref", "--format=delete %(refname)", *OWN_REFS])
    return [
        "cyberine gc --unlanded --older-than 0s",
        f"{listing} | git update-ref --stdin",
        shlex.join(["rm", "-rf", *map(str, (*own, *settings))]),
    ]


def _unregister(root: Path) -> None:
    if root in registered():
        path = registry_file().resolve()  # it may be a link into the user's dotfiles
        lines = os.fsdecode(path.read_bytes()).splitlines()
        kept = "".join(f"{line}\n" for line in lines if not line or Path(line) != root)
        write_atomically(path, os.fsencode(kept))


async def _others_with_hooks_in(directory: Path, repo: Repository) -> list[str]:
    """List the registered repositories whose core.hooksPath leads to the same directory."""
    found = []
    for root in [] if directory.is_relative_to(repo.git_dir) else registered():
        with suppress(CyberineError):
            if await receive_hooks_directory(await Repository.discover(root)) == directory:
                found.append(str(root))
    return found


def _remove_hook(path: Path) -> bool:
    """Remove cyberine's hook, and say whether the user's own has taken its place again."""
    if not is_our_hook(path):
        return False
    try:
        path.with_name(f"{path.name}.local").replace(path)
    except FileNotFoundError:
        path.unlink()
        return False
    return True


async def _own_setting(repo: Repository, key: str) -> str:
    return await repo.git.look_up("config", "--local", key, ok=(0, 1))


async def receive_hooks_directory(repo: Repository) -> Path:
    # A push runs in the git directory, so that is what a relative core.hooksPath is relative to.
    return repo.git_dir / (await repo.users_git.setting("core.hooksPath", "path") or "hooks")


def is_our_hook(path: Path) -> bool:
    return path.is_file() and _OUR_HOOK in path.read_bytes()


async def _write_settings(repo: Repository) -> AsyncIterator[str]:
    if repo.checkout is None:
        yield f"a bare repository reads {SETTINGS_FILE} from the target branch: commit one there"
        return
    path = repo.checkout / SETTINGS_FILE
    if path.exists():
        yield f"{SETTINGS_FILE} is there already, and stays as it is"
        return
    head = await head_of(repo.git)
    recipe, application = Recipe(), Application()
    if head:
        project = await Project.read(repo.git, head)
        recipe, application = await suggested_settings(project, Settings())
    only_forwards = (await repo.config()).get("merge.ff").lower() == "only"
    squashes = only_forwards or (head is not None and await is_linear(repo.git, head))
    text = files("cyberined.config").joinpath("starter.toml").read_text(encoding="utf-8")
    lines = {}
    for key, value, example in (
        ("check", recipe.check, "make test"),
        ("check_files", recipe.check_files, 'pytest -q "$@"'),
        ("check_report", recipe.check_report, "reports/*.xml"),
        ("install", recipe.install, "npm ci"),
        ("setup", recipe.setup, "npm run build"),
        ("landing", "squash" if squashes else None, "merge"),
    ):
        line = setting_line(key, value or example)
        lines[key.upper()] = line if value else f"# {line}"
    text = re.sub(r"@(\w+)@", lambda found: lines[found[1]], text)
    if tables := "\n\n".join(application_tables(application)):
        source = one_line(application.source)
        text += f"\n# From {source}. Every job gets these variables, and servers of its own.\n"
        text += f"{tables}\n"
    path.write_text(text, encoding="utf-8")
    linear = "; runs land as squashes, as the history is linear" if squashes else ""
    if recipe.check:
        install = f" and the install `{recipe.install}`" if recipe.install else ""
        yield f"wrote {SETTINGS_FILE}, with the check `{recipe.check}`{install}{linear}"
    else:
        yield (
            f"wrote {SETTINGS_FILE}, but found no tests; "
            f"set `check` there, or nothing lands by itself{linear}"
        )
    source = one_line(application.source)
    if application.services:
        steps = ", and `setup` prepares their data" if application.setup else ""
        yield f"as in {source}, every job gets {', '.join(application.services)}{steps}"
    if application.missing:
        yield f"not taken from {source}:"
    for sentence in application.missing:
        yield f"  {sentence}"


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
    share(path)
