"""Submitting to another repository, following a run there, and telling it what to do."""

import asyncio
import secrets
import shlex
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from cyberined.errors import CyberineError, UsageError
from cyberined.git.command import Git, GitError
from cyberined.git.history import commit_tree, is_ancestor, tree_of
from cyberined.git.workplace import current_branch
from cyberined.model.base import now
from cyberined.model.ids import Oid, RunId
from cyberined.model.names import (
    BRANCHES,
    CLAIMS,
    COMMANDS,
    REPLIES,
    REQUESTS,
    RUNS,
    chosen_run_id,
    is_run_id,
)
from cyberined.model.options import TARGET
from cyberined.model.request import Request
from cyberined.operations.lookup import find_run
from cyberined.operations.requests import NO_DAEMON
from cyberined.operations.submission import fresh_id
from cyberined.remote.sync import Remote
from cyberined.runs.journal import Journal

_POLL_SECONDS = 1.0
_DAEMON_ANSWERS_SECONDS = 120
_SILENCE_SECONDS = 7 * 3600  # longer than a wait for a usage limit


class Submitted(NamedTuple):
    id: RunId
    is_ahead: bool
    """The local branch has commits that the request goes without."""
    is_served: bool
    """False if the remote's hook has said that no daemon is there."""


async def find_there(remote: Remote, prefix: str) -> Journal:
    """For a run that was submitted from here, and has not been fetched yet."""
    if is_run_id(prefix) and await remote.transport.refs(REQUESTS + prefix):
        return await claimed(remote, RunId(prefix))
    await remote.sync()
    return await find_run(remote.repo, prefix)


async def submit(remote: Remote, here: Git, request: Request, name: str | None) -> Submitted:
    repo = remote.repo
    run_id = chosen_run_id(name) if name is not None else fresh_id(request)
    target = request.target or await current_branch(here)
    if not target:
        raise UsageError("HEAD is detached", hint="Name the branch to land on with --target.")
    names = [prefix + run_id for prefix in (REQUESTS, RUNS, CLAIMS)]
    there = await remote.transport.refs(BRANCHES + target, *names)
    if there.keys() & names or await repo.refs(RUNS + run_id):
        raise UsageError(f"the id {run_id} is taken", hint="Choose another.")
    if BRANCHES + target not in there:
        raise UsageError(f"{remote.name} has no branch '{target}'", hint="Push it first.")
    # The base is the branch as it is over there: nothing else could land on it.
    base = there[BRANCHES + target]
    await remote.transport.fetch(BRANCHES + target)
    message = replace(request, options={**request.options, TARGET: target}).message(run_id)
    commit = await _signed(remote, await tree_of(repo.git, base), [base], message)
    said = await remote.transport.push(f"{commit}:{REQUESTS}{run_id}")
    remote.remember()
    local = await repo.branch_tip(target)
    is_ahead = bool(local and not await is_ancestor(repo.git, local, base))
    return Submitted(run_id, is_ahead, is_served=NO_DAEMON not in said)


async def claimed(remote: Remote, run_id: RunId) -> Journal:
    began = time.monotonic()
    while time.monotonic() - began < _DAEMON_ANSWERS_SECONDS:
        await remote.fetch_run(run_id)
        if journal := await Journal.open(remote.repo, run_id):
            remote.remember(journal.run.home)
            await remote.sync()
            return journal
        await asyncio.sleep(_POLL_SECONDS)
    raise no_daemon(remote, f"the request {run_id}")


async def follow(remote: Remote, journal: Journal) -> None:
    """Until the run rests; its results and notes are then here too."""
    if not await remote.transport.refs(RUNS + journal.run.id):
        raise CyberineError(
            f"{remote.name} has no run {journal.run.id}",
            hint="Name the remote that it runs in: `cyberine sync REMOTE`.",
        )
    last_news = time.monotonic()
    while True:
        seen = journal.tip
        await remote.fetch_run(journal.run.id)
        if not (await journal.refresh()).active:
            await remote.sync()
            return
        if journal.tip != seen:
            last_news = time.monotonic()
        elif time.monotonic() - last_news > _SILENCE_SECONDS:
            raise CyberineError(f"{remote.name} has long had no news", hint="See to its daemon.")
        await asyncio.sleep(_POLL_SECONDS)


async def order(remote: Remote, journal: Journal, words: Sequence[str]) -> None:
    """Have the daemon over there carry out a command, and follow the run until it has."""
    repo, name = remote.repo, f"{journal.run.id}-{secrets.token_hex(4)}"
    commit = await _signed(remote, await repo.store.write_tree({}), [], f"{shlex.join(words)}\n")
    if NO_DAEMON in await remote.transport.push(f"{commit}:{COMMANDS}{name}"):
        # Taken back, or it would be obeyed at some unexpected hour.
        await remote.transport.push(f":{COMMANDS}{name}")
        raise CyberineError(f"{NO_DAEMON} on {remote.name}", hint="Start `cyberined` there.")
    last_news = time.monotonic()
    while not await remote.transport.refs(REPLIES + name):
        await remote.fetch_run(journal.run.id)
        if (await journal.refresh()).active and words[0] != "cancel":
            last_news = max(last_news, time.monotonic() - _age(journal) + _SILENCE_SECONDS)
        if time.monotonic() - last_news > _DAEMON_ANSWERS_SECONDS:
            raise no_daemon(remote, f"`{words[0]}`")
        await asyncio.sleep(_POLL_SECONDS)
    await remote.transport.fetch(f"+{REPLIES}{name}:{REPLIES}{name}")
    reply = await repo.refs(REPLIES + name)
    answer = await repo.store.read_commit(reply[REPLIES + name])
    outcome, _, said = answer.message.partition("\n\n")
    await repo.delete_refs(reply)
    with suppress(GitError):
        await remote.transport.push(f":{REPLIES}{name}")
    await remote.sync()
    if outcome.strip() != "done":
        raise CyberineError(
            f"{remote.name} refused: {said.strip()}", hint="Nothing was changed here."
        )


def _age(journal: Journal) -> float:
    return (now() - journal.run.updated).total_seconds()


async def _signed(remote: Remote, tree: Oid, parents: Sequence[Oid], message: str) -> Oid:
    """Signed if the user has a key, as the other side may accept nothing else."""
    git = remote.transport.git
    signs = (
        await git.setting("user.signingKey")
        or await git.setting("commit.gpgsign", "bool") == "true"
    )
    return await commit_tree(git, tree, parents, message, sign=bool(signs))


def no_daemon(remote: Remote, what: str) -> CyberineError:
    return CyberineError(
        f"no daemon on {remote.name} has taken up {what}",
        hint="It stays queued there until `cyberined` runs. `cyberine sync` fetches the news.",
    )
