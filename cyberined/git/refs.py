"""Listing refs together with those that git cannot read, and would pass over with a warning."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from cyberined.git.command import Git
from cyberined.model.names import Oid
from cyberined.system.tasks import all_of


class RefBusyError(Exception):
    """The ref could not be written just now, most often because someone holds its lock."""


class Listing(NamedTuple):
    tips: dict[str, Oid]
    broken: list[str]


async def list_refs(git: Git, *patterns: str) -> Listing:
    listed = await git.with_env(LC_ALL="C").run(
        "for-each-ref", "--format=%(objectname) %(refname)", *patterns
    )
    pairs = (line.split(" ", 1) for line in os.fsdecode(listed.stdout).split("\n") if line)
    return Listing({name: Oid(oid) for oid, name in pairs}, _broken(listed.stderr))


async def unmatched_refs(git: Git, prefix: str, twin_prefix: str) -> Listing:
    """The refs below `prefix` that have no twin of the same name and value below the other."""
    # As whole lines, since there may be tens of thousands and only a few are wanted.
    listing = ("for-each-ref", f"--format=%(refname:lstrip={prefix.count('/')}) %(objectname)")
    both = await all_of(
        git.with_env(LC_ALL="C").run(*listing, one) for one in (prefix, twin_prefix)
    )
    refs, twins = (set(os.fsdecode(one.stdout).split("\n")) for one in both)
    pairs = (line.split(" ") for line in sorted(refs - twins) if line)
    tips = {prefix + name: Oid(oid) for name, oid in pairs}
    return Listing(tips, [ref for one in both for ref in _broken(one.stderr)])


def packed_value(git_dir: Path, ref: str) -> Oid | None:
    """An earlier value, which git hides while the ref has a file of its own."""
    with suppress(FileNotFoundError):
        packed = os.fsdecode((git_dir / "packed-refs").read_bytes())
        if found := re.search(rf"(?m)^(\w+) {re.escape(ref)}$", packed):
            return Oid(found[1])
    return None


def _broken(warnings: bytes) -> list[str]:
    return re.findall(r"(?m)ignoring broken ref (.+)$", os.fsdecode(warnings))
