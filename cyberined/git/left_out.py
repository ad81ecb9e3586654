"""The ignored and the very large files that a job wrote, which are kept beside its result."""

from collections.abc import Iterable

from cyberined.git.command import Git
from cyberined.git.diff import Change, changes
from cyberined.model.names import Oid
from cyberined.model.selection import HoldReason


async def missing_files(git: Git, result: Oid, doubts: Iterable[HoldReason]) -> list[Change]:
    """List the doubts' files that the result lacks, each in its latest version.

    One that the result has was added by a later job, so the result's version is the newer.
    """
    missing: dict[str, Change] = {}
    for commit in (doubt.files for doubt in doubts if doubt.files):
        own = {one.path for one in await changes(git, Oid(f"{commit}^"), commit)}
        added = (one for one in await changes(git, result, commit) if one.added)
        missing |= {one.path: one for one in added if one.path in own}
    return list(missing.values())
