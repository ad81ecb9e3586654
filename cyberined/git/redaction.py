"""Taking secrets out of a tree before any ref can reach it."""

from collections.abc import Collection
from typing import NamedTuple

from cyberined.git.changes import ABSENT, GITLINK, changes, store_blob, with_changes
from cyberined.git.command import Git
from cyberined.model.ids import Oid

_SHORTEST_KEY = 12  # a placeholder for a local server's key may stand in code by right
_PATHS_A_CALL = 500


class Redacted(NamedTuple):
    tree: Oid
    paths: list[str]


async def redacted(git: Git, start: Oid, tree: Oid, secrets: Collection[str]) -> Redacted:
    """The tree without the secrets that came into it since `start`."""
    keys = [secret.encode() for secret in secrets if len(secret) >= _SHORTEST_KEY]
    made = {change.path: change for change in await changes(git, start, tree)} if keys else {}
    paths = [path for path, change in made.items() if change.new_mode not in (ABSENT, GITLINK)]
    mended = []
    for first in range(0, len(paths), _PATHS_A_CALL):
        pathspecs = (f":(top,literal){path}" for path in paths[first : first + _PATHS_A_CALL])
        search = ("grep", "--no-color", "-lzF", "-f", "-", tree, "--", *pathspecs)
        for hit in await git.fields(*search, stdin=b"\n".join(keys), ok=(0, 1)):
            change = made[hit.removeprefix(f"{tree}:")]
            before = b"" if change.added else (await git.run("cat-file", "-p", change.old)).stdout
            content = (await git.run("cat-file", "blob", change.new)).stdout
            for key in (key for key in keys if key not in before):
                content = content.replace(key, b"[redacted]")
            if (blob := await store_blob(git, content)) != change.new:
                mended.append(change._replace(new=blob))
    clean = await with_changes(git, tree, mended) if mended else tree
    return Redacted(clean, [change.path for change in mended])
