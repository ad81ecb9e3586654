"""Reading a request: its commit, and the options that it was pushed with."""

import hashlib
import json
import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from cyberined.errors import UsageError
from cyberined.git.repository import Repository
from cyberined.git.state_files import damaged_states, read_state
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
    path = _push_options_file(repo, ref, oid)
    try:
        push_options = read_state(path, list[str])
    except FileNotFoundError:
        return []
    if push_options is None:  # one of them may have been `land=never`
        raise UsageError(
            "the options that the request was pushed with are damaged",
            hint="Push it again under a new name. "
            f"Or, to go without them, run `rm {shlex.quote(str(path))}` and resume it.",
        )
    return push_options


def damaged_push_options(repo: Repository) -> list[Path]:
    return damaged_states(_push_options_directory(repo).glob("[!.]*"), list[str])


def _push_options_file(repo: Repository, ref: str, oid: Oid) -> Path:
    return _push_options_directory(repo) / hashlib.sha256(os.fsencode(f"{ref} {oid}")).hexdigest()


def _push_options_directory(repo: Repository) -> Path:
    return repo.git_dir / "cyberine" / "push-options"
