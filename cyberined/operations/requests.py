"""Reading a request: its commit, and the options that it was pushed with."""

import hashlib
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from cyberined.git.repository import Repository
from cyberined.git.store import Commit, NoSuchObjectError, Store
from cyberined.model.ids import Oid
from cyberined.model.request import Request, not_a_request, parse_request
from cyberined.system.folders import write_atomically

NO_DAEMON = "no daemon is serving the repository"
"""What the hook tells a pusher, and a client looks for."""


async def read_request(
    store: Store, oid: Oid, push_options: Sequence[str] = (), *, admitted: bool = False
) -> tuple[Commit, Request]:
    try:
        commit = await store.read_commit(oid)
    except NoSuchObjectError:
        raise not_a_request("is not a commit") from None
    if not commit.parents:
        raise not_a_request("has no parent to be its base")
    return commit, parse_request(commit.message, push_options, admitted=admitted)


def leave_push_options(repo: Repository, ref: str, oid: Oid, push_options: list[str]) -> None:
    """Git tells only the hook, which must leave them before the ref appears and is claimed."""
    path = _push_options_file(repo, ref, oid)
    if push_options:
        write_atomically(path, json.dumps(push_options))
    else:
        path.unlink(missing_ok=True)


def push_options_of(repo: Repository, ref: str, oid: Oid) -> list[str]:
    with suppress(FileNotFoundError):
        return list(json.loads(_push_options_file(repo, ref, oid).read_bytes()))
    return []


def _push_options_file(repo: Repository, ref: str, oid: Oid) -> Path:
    name = hashlib.sha256(os.fsencode(f"{ref} {oid}")).hexdigest()
    return repo.git_dir / "cyberine" / "push-options" / name
