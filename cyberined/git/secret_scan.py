"""Finding the secrets that a job or a request would add to the repository.

What the project tracks already, such as a test's key, is no secret, wherever it is copied to.
"""

import os
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from cyberined.git.command import ANY_EXIT, Git
from cyberined.model.names import Oid
from cyberined.redaction import Secrets
from cyberined.secret_formats import decoded_key_lines, starts_as_key_store
from cyberined.system.files import read_untrusted

_BLOCK_BYTES, _OVERLAP_BYTES = 32 * 2**20, 2**16
_MAX_KEY_FILE_BYTES = 2**20
_START_BYTES = 128
_KEY_STORE = re.compile(r".*\.(tfstate(\.[\d.]*backup)?|p12|pfx|jks|keystore|kdbx)")
_KEY_FILE = re.compile(
    r"(?!(.*\.)?(example|sample|template|dist)\b)(\.env([._-][\w-]+)*|.*\.env|\.envrc)"
    r"|.*\.(pem|key|ppk|tfvars)|id_(rsa|dsa|ecdsa|ed25519)(_\w+)?|[._]netrc"
    r"|\.(pypirc|pgpass|git-credentials|htpasswd)|kubeconfig|credentials(\.json)?"
    r"|secrets?\.(json|ya?ml|toml)"
)


def is_key_store(path: str, content: bytes = b"") -> bool:
    """Say whether a file is, by name or content, a key or a store that no redaction can clear."""
    return bool(_KEY_STORE.fullmatch(path.rpartition("/")[2])) or starts_as_key_store(content)


def key_stores_among(top: Path, paths: Iterable[str]) -> set[str]:
    return {
        path
        for path in paths
        if is_key_store(path, read_untrusted(top / path, _START_BYTES)) and (top / path).is_file()
    }


async def is_new_key_store(git: Git, path: str, content: bytes, commit: Oid) -> bool:
    """Say whether a file is a key store of which the commit has no copy. This stores nothing."""
    if not is_key_store(path, content):
        return False
    return await git.text("hash-object", "--stdin", stdin=content) not in await _blobs(git, commit)


async def _blobs(git: Git, commit: Oid) -> set[str]:
    return set((await git.text("ls-tree", "-r", "--format=%(objectname)", commit)).split())


def is_key_file(path: str) -> bool:
    """Say whether a file's name is one under which keys or state are commonly kept."""
    return is_key_store(path) or bool(_KEY_FILE.fullmatch(path.rpartition("/")[2]))


def learn_key_files(secrets: Secrets, top: Path, paths: Iterable[str]) -> None:
    for path in paths:
        content = read_untrusted(top / path, _MAX_KEY_FILE_BYTES)
        secrets.add_file(Path(path).name, content.decode("utf-8-sig", "surrogateescape"))


def secrets_in_file(top: Path, path: str, secrets: Secrets) -> set[bytes]:
    """Find the secrets in a file's name and in its content, or in a link's target."""
    on_disk, found = top / path, set(secrets.found_in(os.fsencode(path)))
    if on_disk.is_symlink():
        return found.union(secrets.found_in(os.fsencode(on_disk.readlink())))
    if not on_disk.is_file():
        return set()
    for start in range(0, on_disk.stat().st_size, _BLOCK_BYTES):
        found.update(
            secrets.found_in(read_untrusted(on_disk, _BLOCK_BYTES + _OVERLAP_BYTES, start))
        )
    return found


async def not_tracked(git: Git, found: Iterable[bytes], commits: Sequence[Oid]) -> set[bytes]:
    """Return the secrets that no file of the commits holds."""
    unknown = set(found)
    search = ("grep", "-ahoF", "--no-color", "--no-line-number", "--no-column", "-f", "-")
    # Git prints only one of two values that overlap, so ask again for those that are left.
    while lines := [secret for secret in unknown if b"\n" not in secret]:
        matches = await git.run(*search, *commits, "--", ":/", stdin=b"\n".join(lines), ok=(0, 1))
        if not (tracked := unknown.intersection(matches.stdout.split(b"\n"))):
            break
        unknown -= tracked
    for secret in list(unknown):
        if (key := decoded_key_lines(secret)) and not await not_tracked(git, key, commits):
            unknown.remove(secret)
    return unknown


async def copies_of_tracked(git: Git, paths: Collection[str], commit: Oid) -> set[str]:
    """Return the files that have the content of one of the commit's. This stores nothing."""
    if not paths:
        return set()
    blobs = await _blobs(git, commit)
    return {one for one in paths if await git.text("hash-object", "--", one, ok=ANY_EXIT) in blobs}
