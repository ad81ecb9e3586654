"""Reading a request commit, and all that can be verified of it before it has a run.

The pre-receive hook loads this module for each push, so it imports no workers and no planner.
"""

import hashlib
import json
import os
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from cyberined.config.files import UserSettings, read_repository_settings, read_user_settings
from cyberined.engines.registry import require_known
from cyberined.errors import CyberineError, UsageError
from cyberined.git.checkout import current_branch
from cyberined.git.command import Git
from cyberined.git.commits import author_of, signer_of
from cyberined.git.crash_recovery import read_state
from cyberined.git.repository import Repository
from cyberined.git.store import Commit, NoSuchObjectError, Store
from cyberined.git.upstream import FRESH_SECONDS, RemoteBranch, UnreachableError, upstream_of
from cyberined.lifecycle.locked_settings import part_of, require_unchanged
from cyberined.lifecycle.pushed_secrets import (
    require_no_secret,
    require_not_replaced,
)
from cyberined.model import options
from cyberined.model.backlog import backlog_in
from cyberined.model.names import (
    BRANCHES,
    CLAIMS,
    COMMANDS,
    EDITS,
    REQUESTS,
    RESULTS,
    RUNS,
    UPSTREAM,
    Oid,
    RunId,
    run_id_for,
)
from cyberined.model.request import Request, not_a_request, parse_request
from cyberined.model.run_json import UnreadableRunError
from cyberined.model.settings import Layer, UserOnlySettings, stack
from cyberined.runs.archive import ARCHIVES
from cyberined.runs.journal import Journal
from cyberined.runs.lessons import LESSONS
from cyberined.system.files import user_path, write_atomically
from cyberined.text import one_line

_WRITTEN_BY_CYBERINE = (
    RUNS,
    RESULTS,
    CLAIMS,
    ARCHIVES,
    EDITS,
    UPSTREAM,
    LESSONS,
    "refs/notes/cyberine/",
)

_QUARANTINE = ("GIT_OBJECT_DIRECTORY", "GIT_ALTERNATE_OBJECT_DIRECTORIES")


async def read_request(
    store: Store, oid: Oid, push_options: Sequence[str] = (), *, admitted: bool = False
) -> tuple[Commit, Request]:
    try:
        commit = await store.read_commit(oid)
    except NoSuchObjectError:
        raise not_a_request("is not a commit") from None
    require_not_replaced(commit)
    if not commit.parents:
        raise not_a_request("has no parent to be its base")
    return commit, parse_request(commit.message, push_options, admitted=admitted)


def save_push_options(repo: Repository, ref: str, oid: Oid, push_options: list[str]) -> None:
    """Save the options, which git tells only the hook, before the ref appears and is claimed."""
    path = _push_options_file(repo, ref, oid)
    if push_options:
        write_atomically(path, json.dumps(push_options), durably=True)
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


def _push_options_file(repo: Repository, ref: str, oid: Oid) -> Path:
    name = hashlib.sha256(os.fsencode(f"{ref} {oid}")).hexdigest()
    return repo.git_dir / "cyberine" / "push-options" / name


async def sender_of(
    git: Git, oid: Oid, user_only: UserOnlySettings, push_options: Sequence[str] = ()
) -> str:
    """Name who has sent a pushed commit. Raise if it lacks a signature that is required."""
    if user_only.allowed_signers is None:
        return one_line(str(await author_of(git, oid)))
    signer = await signer_of(git, oid, user_path(user_only.allowed_signers))
    if signer is None:
        raise UsageError(
            "it is not signed by one of the allowed signers",
            hint="Set gpg.format to ssh and user.signingKey, and use `git commit-tree -S`.",
        )
    if push_options:
        raise UsageError("a signature does not cover push options", hint="Use trailers.")
    return one_line(signer)


async def validate_push(repo: Repository, refs: Mapping[str, Oid], push_options: list[str]) -> None:
    """Refuse a push whose request would fail anyway. A ref that is deleted has an id of zeros."""
    if ref := next((ref for ref in refs if ref.startswith(_WRITTEN_BY_CYBERINE)), None):
        raise UsageError(
            f"{ref} is written by cyberine alone",
            hint=f"Push a task to {REQUESTS}NAME, and leave this ref out.",
        )
    # Until the push is accepted, its objects lie in a directory that only these variables name.
    arriving = repo.git.with_env(**{k: v for k, v in os.environ.items() if k in _QUARANTINE})
    user = None
    with suppress(CyberineError):  # the pusher cannot fix these settings; the verdict names them
        user = read_user_settings()
    for ref, oid in refs.items():
        if ref.startswith((REQUESTS, COMMANDS)) and oid.strip("0"):
            await require_no_secret(repo, arriving, Store(arriving), oid, push_options)
        if ref.startswith(REQUESTS) and oid.strip("0"):
            _, request = await read_request(Store(arriving), oid, push_options)
            if request.each:
                require_a_backlog(request)
            if user and user.user_only.allowed_signers:
                await sender_of(arriving, oid, user.user_only, push_options)
            # A branch in the same push may bring the settings that allow the request.
            if user and not any(one.startswith(BRANCHES) for one in refs):
                await _require_allowed(repo, user, request)
            save_push_options(repo, ref, oid, push_options)


async def _require_allowed(repo: Repository, user: UserSettings, request: Request) -> None:
    if not (request.engines or user.user_only.locked):
        return
    try:
        layer, _ = await configured(repo, user, request.target or None, fetches=False)
    except CyberineError:
        return
    for engine in request.engines:
        require_known(engine, layer.get("engines", ()))
    await require_locked_settings_kept(repo, user, layer, request)


def requested_settings(request: Request) -> Layer:
    mode = {"mode": "swarm"} if request.plan or request.split_by else {}
    return stack(mode, *options.layers(request.options))


async def require_locked_settings_kept(
    repo: Repository, user: UserSettings, owners: Layer, request: Request
) -> None:
    """Raise if a request would change a locked setting from its value in the owner's layer."""
    if user.user_only.locked:
        usual = stack({"target": await current_branch(repo.git)}, owners)
        require_unchanged(usual, stack(usual, requested_settings(request)), user.user_only)


async def configured(
    repo: Repository, user: UserSettings, target: str | None, *, fetches: bool = True
) -> tuple[Layer, str | None]:
    """Read both settings files, and find the target: as given, as set, or HEAD's branch."""
    locked = part_of(user.layer, user.user_only, locked=True)

    async def read(branch: str | None) -> Layer:
        if fetches and branch and repo.checkout is None and (remote := await upstream_of(repo)):
            await fetch_if_possible(RemoteBranch(repo, remote, branch))
        return stack(user.layer, await read_repository_settings(repo, branch), locked)

    guess = target or user.layer.get("target") or await current_branch(repo.git)
    layer = await read(guess)
    target = target or layer.get("target") or guess
    if target != guess and repo.checkout is None:
        layer = await read(target)
    return layer, target


async def fetch_if_possible(branch: RemoteBranch) -> bool:
    """Fetch a branch, and say whether it may exist. An outage is left for the run to wait out."""
    with suppress(UnreachableError):
        return await branch.fetch(max_age=FRESH_SECONDS) is not None
    return True


def require_a_backlog(request: Request, *, has_own_changes: bool = False) -> None:
    backlog_in(request)
    if has_own_changes:
        raise UsageError(
            "each item would land the request's own changes", hint="Commit them first."
        )
    if request.plan or request.follows or (request.issue and not request.sub_tasks):
        raise UsageError(
            "a backlog is many tasks, and a plan, an issue or a follow-up is one", hint="Drop one."
        )


async def backlog_at(repo: Repository, ref: str) -> Journal | None:
    """Open the backlog that a list pushed to this request ref would be the next version of."""
    with suppress(UnreadableRunError):
        journal = await Journal.open(repo, run_id_for(ref))
        return journal if journal and journal.run.backlog and journal.is_local else None
    return None


async def backlog_updated_by(repo: Repository, ref: str, oid: Oid) -> RunId | None:
    with suppress(UsageError):
        if journal := await backlog_at(repo, ref):
            _, request = await read_request(repo.store, oid, push_options_of(repo, ref, oid))
            is_same_target = request.target in ("", journal.run.config.target)
            return journal.run.id if request.each and is_same_target else None
    return None
