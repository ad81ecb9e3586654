"""The scripts that a check reaches through a link, a Makefile, package.json or another script."""

import posixpath
import re
from pathlib import PurePosixPath

from cyberined.git.changes import SYMLINK, files_matching, read_files
from cyberined.git.command import Git
from cyberined.judging.guarded_files import named_by
from cyberined.model.ids import Oid
from cyberined.model.package_json import scripts_in
from cyberined.text import literal

_MOST_STEPS = 4


async def reached_by(git: Git, start: Oid, check: str) -> list[str]:
    """As globs. Beyond the command itself, a script counts if its name says that it checks."""
    found: set[str] = set()
    leads = set(named_by(check))
    if re.search(r"\b(npm|pnpm|yarn|bun)\b", check):
        leads.add("**/package.json")
    for _ in range(_MOST_STEPS):
        if not leads:
            break
        files = await files_matching(git, start, sorted(leads))
        contents = await read_files(git, [(start, file.path) for file in files])
        named: set[str] = set()
        for file, content in zip(files, contents, strict=True):
            path, text = PurePosixPath(file.path), (content or b"").decode(errors="replace")
            if file.new_mode != SYMLINK:
                is_manifest = path.name == "package.json"
                lines = scripts_in(content).values() if is_manifest else _shell_lines(path, text)
                for line in lines:
                    named.update(named_by(line, by_name_alone=True))
            elif (place := posixpath.normpath(path.parent / text))[:1] != "/":
                named.update(() if place.startswith("..") else [literal(place)])
        leads = named - found
        found |= named
    return sorted(found)


def _shell_lines(path: PurePosixPath, text: str) -> list[str]:
    is_shell = path.suffix in ("", ".sh", ".bash", ".mk") and "\0" not in text
    return [line.strip().lstrip("@-") for line in text.splitlines()] if is_shell else []
