"""Runs in another repository: submitting, following and controlling them through its refs."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from pydantic import ValidationError

from cyberined.api.commands import Cancel, Command, Tell
from cyberined.api.logs import LOG_COMMANDS, LOG_FILE, LogLines, LogReply, LogRequest
from cyberined.api.mentions import require_named_files
from cyberined.api.submit import fresh_id, source_of_new_branch, starting_point, tree_and_message
from cyberined.config.files import read_user_settings
from cyberined.errors import CyberineError, UsageError
from cyberined.git.checkout import current_branch
from cyberined.git.command import Git, GitError
from cyberined.git.commits import commit_tree, is_ancestor
from cyberined.git.notes import merge_notes
from cyberined.git.remote import Transport, remotes_of, require_remote
from cyberined.git.repository import Repository
from cyberined.git.store import Commit
from cyberined.model.base import now
from cyberined.model.names import (
    BRANCHES,
    CLAIMS,
    COMMANDS,
    LANES,
    NO_DAEMON,
    PLAN_NOTES,
    REPLIES,
    REQUESTS,
    RESULTS,
    RUNS,
    VERDICT_NOTES,
    Oid,
    RunId,
    chosen_run_id,
    escaped,
    is_run_id,
)
from cyberined.model.request import Request
from cyberined.model.run import Run
from cyberined.runs import archive
from cyberined.runs.archive import ARCHIVES
from cyberined.runs.journal import Journal
from cyberined.runs.liveness import active_run_behind
from cyberined.runs.lookup import find_run, read_runs, taken_ids
from cyberined.runs.reports import RunReport
from cyberined.system.files import write_atomically
from cyberined.system.tasks import Backoff
from cyberined.text import plain
from cyberined.workspace.checkout_files import secrets_of

_NOTES = "refs/notes/cyberine/"
_LATEST = "latest"
_NETWORK_SECONDS = 300
_POLL_SECONDS = 1.0
_DAEMON_ANSWERS_SECONDS = 120
_SILENCE_SECONDS = 7 * 3600  # longer than a wait for a usage limit


@dataclass(frozen=True)
class Remote:
    repo: Repository
    name: str

    @classmethod
    async def named(cls, repo: Repository, name: str | None) -> "Remote":
        known = await remotes_of(repo.git)
        name = (
            name or _remembered_remote(repo, _LATEST) or (known[0] if len(known) == 1 else "origin")
        )
        require_remote(name, known)
        return cls(repo, name)

    @classmethod
    async def owner_of(cls, repo: Repository, run: Run) -> "Remote":
        return await cls.named(repo, _remembered_remote(repo, run.owner))

    @classmethod
    def latest(cls, repo: Repository) -> "Remote | None":
        """Return the remote that was last submitted to, or that last had runs."""
        name = _remembered_remote(repo, _LATEST)
        return cls(repo, name) if name else None

    def remember(self, *owners: str) -> None:
        for owner in (_LATEST, *owners):
            write_atomically(_remote_file(self.repo, owner), self.name)

    @property
    def transport(self) -> Transport:
        git = replace(self.repo.git, timeout=_NETWORK_SECONDS, on_terminal=True)
        return Transport(git, self.name)

    async def fetch_run(self, run_id: RunId) -> None:
        # As a pattern, since a ref that is named outright must exist.
        runs = f"{RUNS}{run_id}*"
        await self.transport.fetch(f"+{runs}:{runs}", *await self._refspecs_sparing_own_runs(runs))

    async def taken_ids(self, ids: Collection[RunId]) -> set[RunId]:
        """Return the ids that a request or a run has or once had, on the remote or here."""
        prefixes = (REQUESTS, RUNS, CLAIMS)
        refs = await self.transport.refs(*(f"{prefix}*" for prefix in (*prefixes, ARCHIVES)))
        there = {one for one in ids for prefix in prefixes if prefix + one in refs}
        known = (await archive.archive_refs(self.repo)).tips
        if any(ref.startswith(ARCHIVES) and known.get(ref) != tip for ref, tip in refs.items()):
            await self.sync()
        return there | await taken_ids(self.repo, ids)

    async def sync(self) -> list[RunId]:
        """Fetch the runs, results and notes. Return the runs that are new or have changed."""
        repo, staging = self.repo, f"refs/cyberine/remotes/{escaped(self.name)}/notes/"
        before = await repo.refs(RUNS)
        archived = {one.ref: one for one in await archive.archives(repo)}
        await self.transport.fetch(
            *await self.transport.tracking_refspecs(),
            *(f"+{prefix}*:{prefix}*" for prefix in (RUNS, RESULTS, CLAIMS, ARCHIVES)),
            f"^{archive.own_ref(repo)}",
            f"^{LANES}*",
            f"+{_NOTES}*:{staging}*",
            *await self._refspecs_sparing_own_runs(RUNS),
        )
        for ref in (PLAN_NOTES, VERDICT_NOTES):
            await merge_notes(repo, ref, staging + ref.removeprefix(_NOTES))
        changed = dict((await repo.refs(RUNS)).items() - before.items())
        owners = {run.owner for run in await read_runs(repo, changed) if isinstance(run, Run)}
        ids = {RunId(ref.removeprefix(RUNS)) for ref in changed}
        moved = [
            one
            for one in await archive.archives(repo)
            if not one.is_own and (one.ref not in archived or archived[one.ref].tip != one.tip)
        ]
        for one in moved:
            owners.add(one.owner)
            records = await one.records(one.newer_than(archived.get(one.ref)))
            ids.update(new.id for new in records if new.tip != before.get(RUNS + new.id))
        await self._delete_archived_refs()
        if moved:
            await archive.pack(repo)
        if owners:
            self.remember(*owners)
        return sorted(ids)

    async def _delete_archived_refs(self) -> None:
        """Delete the refs of the fetched runs that the remote has archived since."""
        repo = self.repo
        fetched = [one for one in await archive.archives(repo) if not one.is_own]
        if not fetched:
            return
        tips, going = await repo.refs(RUNS), dict[str, Oid]()
        for one in fetched:
            lines = filter(None, map(one.find, one.ids & {ref.removeprefix(RUNS) for ref in tips}))
            records = {new.id: new for new in await one.records(lines) if new.tip}
            for run in await read_runs(repo, {RUNS + name: tips[RUNS + name] for name in records}):
                # A run that is newer than its archived copy has been restored since.
                if (
                    isinstance(run, Run)
                    and run.owner == one.owner
                    and run.updated <= records[run.id].run().updated
                ):
                    going[RUNS + run.id] = tips[RUNS + run.id]
        # A run that the remote has restored unchanged would otherwise be fetched as new each time.
        there = await self.transport.refs(f"{RUNS}*") if going else {}
        await repo.delete_refs({ref: tip for ref, tip in going.items() if ref not in there})
        await archive.delete_leftover_refs(repo)

    async def _refspecs_sparing_own_runs(self, pattern: str) -> list[str]:
        """Make refspecs that keep a run of the same name from replacing one that was made here."""
        runs = await read_runs(self.repo, await self.repo.refs(pattern))
        own = [
            run.id for run in runs if not isinstance(run, Run) or run.owner == self.repo.identity
        ]
        for held in await archive.archives(self.repo):
            if held.is_own:
                there = await self.transport.refs(f"{RUNS}*", f"{CLAIMS}*")
                own += held.ids & {ref.split("/", 3)[3] for ref in there}
        return [f"^{ref}" for one in own for ref in (RUNS + one, CLAIMS + one, f"{RESULTS}{one}/*")]


def _remote_file(repo: Repository, owner: str) -> Path:
    return repo.git_dir / "cyberine" / "homes" / escaped(owner)


def _remembered_remote(repo: Repository, owner: str) -> str | None:
    path = _remote_file(repo, owner)
    return path.read_text("utf-8") if path.exists() else None


async def fetch_by_prefix(remote: Remote, prefix: str) -> Journal:
    """Fetch a run that is not known here yet."""
    if is_run_id(prefix) and await remote.transport.refs(REQUESTS + prefix):
        return await fetch_once_claimed(remote, RunId(prefix))
    await remote.sync()
    return await find_run(remote.repo, prefix)


async def submit(
    remote: Remote, here: Git, request: Request, name: str | None, *, needs_daemon: bool
) -> RunReport:
    run_id = chosen_run_id(name) if name is not None else fresh_id(request)
    if await remote.taken_ids([run_id]):
        raise UsageError(f"the id {run_id} is taken", hint="Choose another.")
    notices = (await push_request(remote, here, run_id, request, needs_daemon=needs_daemon)).notices
    return RunReport(
        id=run_id,
        state="queued",
        standing="queued",
        reason=f"pushed to {remote.name}",
        notices=notices,
    )


class Pushed(NamedTuple):
    request: Oid
    is_served: bool
    notices: tuple[str, ...]
    """What the user should know."""


async def push_request(
    remote: Remote, here: Git, run_id: RunId, request: Request, *, needs_daemon: bool = False
) -> Pushed:
    repo = remote.repo
    target = request.target or await current_branch(here)
    if not target:
        raise UsageError("HEAD is detached", hint="Name the branch to land on with --target.")
    # The base is the branch as it is over there: nothing else could land on it.
    base = (await remote.transport.refs(BRANCHES + target)).get(BRANCHES + target)
    source = target
    if base is None and request.create_target and not await repo.branch_tip(target):
        source = await source_of_new_branch(here, target)
        base = (await remote.transport.refs(BRANCHES + source)).get(BRANCHES + source)
    if base is None:
        hint = "Push it first. `cyberine run --create-target` makes a new one."
        raise UsageError(f"{remote.name} has no branch '{source}'", hint=hint)
    await remote.transport.fetch(BRANCHES + source)
    start = await starting_point(repo, here, request, base, f"{remote.name}/{source}")
    # In the same push, so that a request which is refused leaves no branch.
    refspecs = [] if source == target else [f"{base}:{BRANCHES}{target}"]
    notices = [*request.notices, *start.notices]
    notices += await require_named_files(repo, here, request, start.files, is_local=False)
    tree, message = await tree_and_message(repo, start.files, request, target, run_id)
    commit = await _signed(remote, tree, [base], message)
    # A backlog's next version takes the place of the last.
    refspecs.append(f"{'+' if request.each else ''}{commit}:{REQUESTS}{run_id}")
    said = await remote.transport.push(*refspecs)
    remote.remember()
    local = await repo.branch_tip(target)
    if start.uncommitted:
        notices += [
            "once it has landed, run `git stash -u` before you pull: the landing has these edits"
        ]
    if local and not await is_ancestor(repo.git, local, base):
        notices += [
            f"commits that you have not pushed to {remote.name} are not part of the request"
        ]
    if "cyberine:" not in said and not await remote.transport.refs(f"{RUNS}*"):
        notices += [
            f"{remote.name} shows no sign of cyberine. If it is the wrong remote, remove the "
            f"request with `git push {remote.name} :{REQUESTS}{run_id}`"
        ]
    if NO_DAEMON in said:
        if needs_daemon:
            raise no_daemon(remote, f"the request {run_id}")
        notices += [no_daemon(remote, run_id).in_full()]
    return Pushed(commit, NO_DAEMON not in said, tuple(notices))


async def fetch_once_claimed(remote: Remote, run_id: RunId) -> Journal:
    began = time.monotonic()
    while time.monotonic() - began < _DAEMON_ANSWERS_SECONDS:
        await remote.fetch_run(run_id)
        if journal := await Journal.open(remote.repo, run_id):
            remote.remember(journal.run.owner)
            await remote.sync()
            return journal
        await asyncio.sleep(_POLL_SECONDS)
    raise no_daemon(remote, f"the request {run_id}")


async def follow(remote: Remote, journal: Journal) -> None:
    """Fetch the run until it is no longer active, and then its results and notes."""
    if not await remote.transport.refs(RUNS + journal.run.id):
        await remote.sync()
        if not await remote.repo.store.resolve(RUNS + journal.run.id):  # it is archived there
            await journal.refresh()
            return
        raise CyberineError(
            f"{remote.name} has no run {journal.run.id}",
            hint="Name the remote that it runs in: `cyberine sync REMOTE`.",
        )
    last_progress = time.monotonic()
    while True:
        seen = journal.tip
        # The progress of a backlog is in its items.
        await (remote.sync() if journal.run.backlog else remote.fetch_run(journal.run.id))
        if item := journal.run.item:
            await remote.fetch_run(item.backlog)
        if not (active := await active_run_behind(journal)):
            await remote.sync()
            return
        if journal.tip != seen or active.backlog:
            last_progress = time.monotonic()
        elif time.monotonic() - last_progress > _SILENCE_SECONDS:
            raise CyberineError(
                f"{remote.name} has long shown no progress", hint="Check its daemon."
            )
        await asyncio.sleep(_POLL_SECONDS)


async def send(remote: Remote, journal: Journal, command: Command) -> Journal:
    """Push a command for the remote's daemon, and return the run that it acted on."""
    repo, name = remote.repo, f"{journal.run.id}-{secrets.token_hex(4)}"
    known = await secrets_of(repo, read_user_settings().user_only)
    await _push_command(remote, name, known.redact_text(command.to_text()))
    began = last_progress = time.monotonic()
    while not (answer := await _take_reply(remote, name)):
        await remote.fetch_run(journal.run.id)
        if isinstance(command, Tell) and journal.run.landed:
            last_progress = began + _SILENCE_SECONDS  # the work is in a new run, of an unknown id
        elif (await journal.refresh()).active and journal.run.backlog:
            last_progress = time.monotonic()
        elif journal.run.active and not isinstance(command, Cancel):
            age = (now() - journal.run.updated).total_seconds()
            last_progress = max(last_progress, time.monotonic() - age + _SILENCE_SECONDS)
        if time.monotonic() - last_progress > _DAEMON_ANSWERS_SECONDS:
            raise no_daemon(remote, f"`{command.verb()}`")
        await asyncio.sleep(_POLL_SECONDS)
    outcome, _, said = answer.message.partition("\n\n")
    await remote.sync()
    if outcome.strip() != "done":
        raise CyberineError(
            f"{remote.name} refused: {said.strip()}", hint="Nothing was changed here."
        )
    return await find_run(repo, said.strip() or journal.run.id)


async def _push_command(remote: Remote, name: str, text: str) -> None:
    commit = await _signed(remote, await remote.repo.store.write_tree({}), [], text)
    if NO_DAEMON in await remote.transport.push(f"{commit}:{COMMANDS}{name}"):
        # Taken back, or it would be executed at some unexpected hour.
        await remote.transport.push(f":{COMMANDS}{name}")
        raise CyberineError(f"{NO_DAEMON} on {remote.name}", hint="Start `cyberined` there.")


async def _take_reply(remote: Remote, name: str) -> Commit | None:
    """Fetch the daemon's reply to a pushed command, if there is one yet, and delete it there."""
    transport, ref = remote.transport, REPLIES + name
    if not (oid := (await transport.refs(ref)).get(ref)):
        return None
    await transport.fetch_objects(ref)
    with suppress(GitError):  # the command has been answered in any case
        await transport.push(f":{ref}")
    return await remote.repo.store.read_commit(oid)


async def read_logs(
    remote: Remote, run_id: RunId, *, follow: bool, raw: bool
) -> AsyncIterator[LogLines]:
    """Ask the remote's daemon for a run's logs; with `follow`, again until the run has ended."""
    request = LogRequest(run=run_id, raw=raw, follow=follow)
    while True:
        reply = await _ask_for_logs(remote, request)
        for step, lines in reply.logs:
            yield LogLines(plain(step), [plain(line) for line in lines])
        if not (follow and reply.active):
            return
        request = request.model_copy(update={"offsets": reply.offsets})


async def _ask_for_logs(remote: Remote, request: LogRequest) -> LogReply:
    store, name = remote.repo.store, LOG_COMMANDS + secrets.token_hex(8)
    await _push_command(remote, name, request.to_text())
    retry = Backoff(_DAEMON_ANSWERS_SECONDS, 0.1, _POLL_SECONDS)
    while not (answer := await _take_reply(remote, name)):
        if not await retry.wait():
            await remote.transport.push(f":{COMMANDS}{name}")
            raise CyberineError(
                f"the daemon on {remote.name} has not sent the logs", hint="Check that it runs."
            )
    outcome, _, said = answer.message.partition("\n\n")
    with suppress(LookupError, ValidationError):
        if outcome.strip() == "done":
            blob = (await store.read_tree(answer.tree))[LOG_FILE].oid
            return LogReply.model_validate_json(await store.read_blob(blob))
    raise CyberineError(f"{remote.name} refused: {said.strip()}", hint="Read the logs there.")


async def _signed(remote: Remote, tree: Oid, parents: Sequence[Oid], message: str) -> Oid:
    """Make a commit, signed if the user has a key: the remote may accept nothing else."""
    git = remote.transport.git
    signs = (
        await git.setting("user.signingKey")
        or await git.setting("commit.gpgsign", "bool") == "true"
    )
    return await commit_tree(git, tree, parents, message, sign=bool(signs))


def no_daemon(remote: Remote, what: str) -> CyberineError:
    return CyberineError(
        f"no daemon on {remote.name} has taken up {what}",
        hint="It stays queued there until `cyberined` runs. `cyberine sync` fetches its runs.",
    )
