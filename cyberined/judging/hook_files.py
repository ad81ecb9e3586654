"""The files of the tree that the user's commit hooks run. A result could edit them to pass."""

import posixpath
import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from cyberined.git.changes import EXECUTABLE, SYMLINK, files_matching, read_files
from cyberined.git.repository import Repository
from cyberined.judging.guarded_files import named_task_files, runs_its_argument
from cyberined.model.ids import Oid
from cyberined.model.package_json import scripts_in
from cyberined.text import literal
from cyberined.workers.hooks import UserHooks

_MAX_DEPTH = 5
_WORD = re.compile(r"[\w./@+-]+")
_MANAGERS = {
    "pre-commit": (".pre-commit-config.y*ml",),
    "lefthook": ("*lefthook*", ".config/lefthook*", ".lefthook/**"),
    "husky": (".huskyrc*", "husky.config.*"),
    "lint-staged": (".lintstagedrc*", "lint-staged.config.*"),
    "commitlint": (".commitlintrc*", "commitlint.config.*"),
    "overcommit": (".overcommit.yml", ".git-hooks/**"),
}
_READS_PACKAGE_JSON = re.compile(r"\b(npm|npx|pnpm|yarn|bun|lint-staged|commitlint)\b")


async def run_by_hooks(repo: Repository, start: Oid) -> list[str]:
    """Return globs of the hooks' scripts and settings, and of the scripts that those run."""
    hooks = await UserHooks.of(repo)
    if not hooks.names:
        return []
    leads = {literal(str(path)) for path in hooks.linked_files()}
    if directory := hooks.in_tree:
        # husky's hooks lie in `.husky/_`, and run the files beside that.
        leads.add(literal(str(directory.parent if directory.name == "_" else directory)) + "/**")
    found: set[str] = set()
    texts = [("", text.replace(f"{repo.root}/", "./")) for text in hooks.texts()]
    for _ in range(_MAX_DEPTH):
        mentioned: set[str] = set()
        for place, text in texts:
            for glob, is_run in _named_in(place, text):
                (leads if is_run else mentioned).add(glob)
        scripts = await files_matching(repo.git, start, sorted(mentioned))
        leads |= {
            literal(one.path)
            for one in scripts
            if literal(one.path) in mentioned
            and (one.new_mode == EXECUTABLE or one.path.endswith(".sh"))
        }
        if not (leads := leads - found):
            break
        found |= leads
        files = await files_matching(repo.git, start, sorted(leads))
        contents = await read_files(repo.git, [(start, file.path) for file in files])
        texts = [
            (posixpath.dirname(file.path), _text(file.path, file.new_mode, content or b""))
            for file, content in zip(files, contents, strict=True)
        ]
    return sorted(found)


def _text(path: str, mode: str, content: bytes) -> str:
    if PurePosixPath(path).name == "package.json":
        return "\n".join(scripts_in(content).values())
    text = content.decode(errors="replace")
    return f"sh {text}" if mode == SYMLINK else "" if "\0" in text else text


def _named_in(directory: str, text: str) -> Iterator[tuple[str, bool]]:
    """Yield a glob for each path that the text names, and whether it is plainly run or obeyed."""
    for name, globs in _MANAGERS.items():
        yield from ((glob, True) for glob in globs if name in text)
    if _READS_PACKAGE_JSON.search(text):
        yield "package.json", True
    for line in text.splitlines():
        words = [word for word in _WORD.findall(line) if word[0] != "-"]
        for before, word in zip(["", *words], words, strict=False):
            yield from ((glob, True) for glob in named_task_files(word))
            # After `$(dirname "$0")` or `$ROOT`, what remains starts with a slash.
            tail = re.sub(r"^\w*/", "", word) if f"${word}" in line else word.lstrip("/")
            is_run = runs_its_argument(PurePosixPath(before).name) or before == "entry"
            for base in {"", directory}:
                path = posixpath.normpath(posixpath.join(base, tail))
                if ("." in path or "/" in path) and path.split("/")[0] not in ("", ".", ".."):
                    yield literal(path), is_run and "." in PurePosixPath(path).name
