"""Telling the user of files that a task names, and that its agents would not see."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from cyberined.errors import UsageError
from cyberined.git.checkout import top_of
from cyberined.git.command import ANY_EXIT, Git
from cyberined.git.repository import Repository
from cyberined.git.secret_scan import is_key_file
from cyberined.git.untracked import BuildOutput, is_within
from cyberined.model.backlog import backlog_in
from cyberined.model.names import SETTINGS_FILE, Oid
from cyberined.model.request import Request
from cyberined.text import escape_controls
from cyberined.workspace.checkout_files import included_paths

_QUOTED = re.compile(r"`([^`\n]+)`|\"([^\"\n]+)\"|(?<!\w)'([^'\n]+)'")
_WORD = re.compile(r"[^\s`\"'“”‘’()\[\]<>{}*,;:=#|!?]+")  # noqa: RUF001
_DOCUMENT = re.compile(r"(?i).*\.(md|markdown|txt|rst|adoc|org)")
_MAX_PATHS = 200
_COMMIT_IT = "Commit it, give it with `--attach {}`, or start from your files with --dirty."
_HINTS = {
    "ignored": "Give it with `--attach {}`, or name it in .worktreeinclude.",
    "untracked": _COMMIT_IT,
    "uncommitted": _COMMIT_IT,
    "elsewhere": "Push or merge its commit first, or give it with `--attach {}`.",
}
_FACTS = {
    "ignored": "git ignores it",
    "untracked": "it is untracked",
    "uncommitted": "your changes to it are uncommitted",
    "elsewhere": "the commit that the run starts from does not have it",
}


async def require_named_files(
    repo: Repository, here: Git, request: Request, start: Oid, *, is_local: bool
) -> list[str]:
    """Raise if the task names a file that agents lack, or return notices of the lesser cases.

    A task often mentions a directory, a log, or code that the user is editing, and can be done
    without it. Build directories and key files are expected to be missing.
    """
    top = await top_of(here)
    if request.each:  # its ticked items and its notes may name anything
        tasks = [item.task for item in backlog_in(request).items]
        request = replace(request, task="\n".join(tasks) or "Nothing")
    if not (top and (named := _named_paths(request, here.cwd, top)[:_MAX_PATHS])):
        return []
    git = Git(top).with_env(GIT_LITERAL_PATHSPECS="1")
    included = await included_paths(repo) if is_local else []
    output, notices = BuildOutput(top), []
    for path in named:
        is_directory = (top / path).is_dir()
        listed = f"{path}/" if is_directory else path
        if path == SETTINGS_FILE or is_key_file(path) or is_within(listed, included):
            continue
        why = await _why_unseen(git, path, start, is_dirty=request.dirty)
        is_ignored = why == "ignored"
        if why is None or (is_ignored and output.has_directory(listed.rpartition("/")[0])):
            continue
        shown = escape_controls(listed)
        fact = f"the task names {shown}, which agents will not see as you do: {_FACTS[why]}"
        is_code = why == "uncommitted" and not _DOCUMENT.fullmatch(path)
        hint = _HINTS[why].format(escape_controls(os.path.relpath(top / path, here.cwd)))
        if is_directory:
            how = ".worktreeinclude" if is_ignored else "a commit or --dirty"
            notices += [] if why == "uncommitted" else [f"{fact} ({how} would hand it over)"]
        elif is_code or (is_ignored and output.has_file(path)):
            notices.append(f"{fact}. {hint[:-1]}")
        else:
            raise UsageError(fact, hint=f"{hint} If they do not need it, leave its path out.")
    return notices


def _named_paths(request: Request, cwd: Path, top: Path) -> list[str]:
    """List the checkout's paths that the task or its plan names, but for the attachments."""
    prompts = [chunk.prompt for chunk in request.plan.chunks] if request.plan else []
    attached, found = {file.resolve() for file in request.files}, []
    for word in dict.fromkeys(_words("\n".join([request.task, *prompts]))):
        for directory in (cwd, top):
            with suppress(OSError, ValueError, RuntimeError):
                place = directory / Path(word).expanduser()
                if place.exists() and place.resolve() not in attached:
                    found.append(place.resolve().relative_to(top.resolve()))
                    break
    return [str(path) for path in dict.fromkeys(found) if path.parts and ".git" not in path.parts]


def _words(text: str) -> Iterator[str]:
    """Yield what may be a path. A plain word, such as `notes`, is not taken for one."""
    for word in (*map("".join, _QUOTED.findall(text)), *_WORD.findall(text)):
        word = word.removeprefix("@").rstrip(".")
        if "/" in word or "." in word or word.isupper():
            yield word


async def _why_unseen(git: Git, path: str, start: Oid, *, is_dirty: bool) -> str | None:
    listing = ("status", "--porcelain", "-z", "--no-renames", "--ignore-submodules=all", "-unormal")
    states = {line[:2] for line in await git.fields(*listing, "--", path, ok=ANY_EXIT)}
    if await git.text("ls-tree", start, "--", path):
        return "uncommitted" if states and not is_dirty else None
    if await git.text("ls-files", "--", path):
        return "untracked" if any("A" in state for state in states) else "elsewhere"
    # Within a submodule, neither command says anything.
    plain = git.with_env(GIT_LITERAL_PATHSPECS="0")
    if await plain.text("check-ignore", "--", f"./{path}", ok=ANY_EXIT):
        return "ignored"
    others = ("ls-files", "--others", "--exclude-standard", "--", path)
    return "untracked" if await git.text(*others, ok=ANY_EXIT) else None
