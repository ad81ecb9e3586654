"""Noticing changes to the user's checkout while agents work without a sandbox."""

from contextlib import suppress

from cyberined.git.repository import Repository
from cyberined.git.workplace import uncommitted
from cyberined.text import harmless, some_of

Sighting = dict[str, tuple[int, int] | None]


async def look_at_checkout(repo: Repository) -> Sighting:
    if repo.checkout is None:
        return {}
    seen: Sighting = {}
    for path in await uncommitted(repo.git):
        seen[path] = None
        with suppress(OSError):
            status = (repo.checkout / path).lstat()
            seen[path] = (status.st_mtime_ns, status.st_size)
    return seen


def notice_of(before: Sighting, after: Sighting) -> str | None:
    """The user's own edits look just the same, so this is told and nothing is reverted."""
    changed = sorted(path for path, _ in after.items() - before.items())
    if not changed:
        return None
    return harmless(
        f"your checkout changed while agents worked without a sandbox: {some_of(changed)}. "
        "If that was not you, it was one of them."
    )
