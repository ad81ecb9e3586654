"""Finding the secrets that a job or a request would add to the repository.

What the project tracks already, such as a test's key, is no secret, wherever it is copied to.
"""

import hashlib
import io
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from cyberined.git.command import ANY_EXIT, Git, newline_terminated
from cyberined.git.commits import object_format
from cyberined.model.names import Oid
from cyberined.redaction import Secrets
from cyberined.secret_formats import decoded_key_lines, starts_as_key_store
from cyberined.system.files import read_untrusted
from cyberined.system.tasks import in_thread

_BLOCK_BYTES, _OVERLAP_BYTES = 32 * 2**20, 2**16
_START_BYTES = 128
_KEY_STORE = re.compile(r".*\.(tfstate(\.[\d.]*backup)?|p12|pfx|jks|keystore|kdbx)")
_KEY_FILE = re.compile(
    r"(?!(.*\.)?(example|sample|template|dist)\b)(\.env([._-][\w-]+)*|.*\.env|\.envrc)"
    r"|.*\.(pem|key|ppk|tfvars)|id_(rsa|dsa|ecdsa|ed25519)(_\w+)?|[._]netrc"
    r"|\.(pypirc|pgpass|git-credentials|htpasswd)|kubeconfig|credentials(\.json)?"
    r"|secrets?\.(json|ya?ml|toml)"
)


class Content(NamedTuple):
    path: str
    """Empty for what is no file, such as a commit."""
    data: bytes


def is_key_store(path: str, content: bytes = b"") -> bool:
    """Say whether a file is, by name or content, a key or a store that no redaction can clear."""
    return bool(_KEY_STORE.fullmatch(path.rpartition("/")[2])) or starts_as_key_store(content)


def key_stores_among(top: Path, paths: Iterable[str]) -> set[str]:
    return {
        path
        for path in paths
        if is_key_store(path, read_untrusted(top / path, _START_BYTES)) and (top / path).is_file()
    }


def is_key_file(path: str) -> bool:
    """Say whether a file's name is one under which keys or state are commonly kept."""
    return is_key_store(path) or bool(_KEY_FILE.fullmatch(path.rpartition("/")[2]))


def learn_key_files(secrets: Secrets, files: Iterable[Content]) -> None:
    """Add the secrets of the files that have a key file's name."""
    for path, data in files:
        if is_key_file(path):
            secrets.add_file(Path(path).name, data.decode("utf-8-sig", "surrogateescape"))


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
    while commits and (lines := [secret for secret in unknown if b"\n" not in secret]):
        matches = await git.run(*search, *commits, "--", ":/", stdin=b"\n".join(lines), ok=(0, 1))
        if not (tracked := unknown.intersection(matches.stdout.split(b"\n"))):
            break
        unknown -= tracked
    for secret in list(unknown):
        if (key := decoded_key_lines(secret)) and not await not_tracked(git, key, commits):
            unknown.remove(secret)
    return unknown


async def new_secrets(
    git: Git, files: Sequence[Content], tracked: Sequence[Oid], secrets: Secrets
) -> list[set[bytes]]:
    """Return, for each file, the secrets in it that no file of the commits holds."""
    found = await in_thread(lambda: [set(secrets.found_in(one.data)) for one in files])
    new = await not_tracked(git, set[bytes]().union(*found), tracked)
    return [one & new for one in found]


async def holding_secrets(
    git: Git, files: Sequence[Content], tracked: Sequence[Oid], secrets: Secrets
) -> list[str]:
    """Name the files that are key stores, or hold secrets, which the commits do not have."""
    stores = await not_copies(git, [one for one in files if is_key_store(*one)], tracked)
    found = zip(files, await new_secrets(git, files, tracked, secrets), strict=True)
    return sorted({one.path for one in stores} | {one.path for one, new in found if new})


async def history_of(git: Git, tip: Oid, known: Sequence[Oid]) -> list[Content]:
    """Read every commit, directory and version of a file that only the tip leads to."""
    listing = await git.run("rev-list", "--objects", tip, "--not", *known, "--")
    reading = ("cat-file", "--batch=%(objectsize) %(rest)")
    reply, found = io.BytesIO((await git.run(*reading, stdin=listing.stdout)).stdout), []
    while header := os.fsdecode(reply.readline()):
        size, _, path = header[:-1].partition(" ")
        found.append(Content(path, reply.read(int(size) + 1)[:-1]))
    return found


async def not_copies(git: Git, files: Sequence[Content], tracked: Sequence[Oid]) -> list[Content]:
    """Return the files whose content no file of the commits has."""
    if not (files and tracked):
        return list(files)
    blobs, name = await _blobs(git, tracked), object_format(tracked[0])
    stored = (hashlib.new(name, b"blob %d\0%s" % (len(one.data), one.data)) for one in files)
    return [one for one, blob in zip(files, stored, strict=True) if blob.hexdigest() not in blobs]


async def copies_of_tracked(git: Git, paths: Iterable[str], tracked: Sequence[Oid]) -> set[str]:
    """Return the files on disk that have the content of a tracked one. This stores nothing."""
    files = [
        one for one in paths if (git.cwd / one).is_file() and os.access(git.cwd / one, os.R_OK)
    ]
    if not files:
        return set()
    quoted = ('"' + re.sub(r'["\\\n]', lambda c: f"\\{ord(c[0]):03o}", one) + '"' for one in files)
    hashing = ("hash-object", "--stdin-paths")
    hashed = await git.text(*hashing, stdin=newline_terminated(quoted), ok=ANY_EXIT)
    blobs = await _blobs(git, tracked)
    return {path for path, blob in zip(files, hashed.split(), strict=False) if blob in blobs}


async def _blobs(git: Git, commits: Sequence[Oid]) -> set[str]:
    listing = ("ls-tree", "-r", "--full-tree", "--format=%(objectname)")
    return {blob for commit in commits for blob in (await git.text(*listing, commit)).split()}
