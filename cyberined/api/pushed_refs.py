"""Acting on one ref for the daemon: claiming a request, driving a run, executing a command."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import asynccontextmanager, suppress
from datetime import datetime, timedelta
from typing import Literal

from cyberined.api.commands import Tell, parse_command
from cyberined.api.intake import LabelledIssues
from cyberined.api.logs import REPLY_KEPT_SECONDS, LogRequest, delete_stale_replies
from cyberined.api.run_queue import RunQueue
from cyberined.config.files import read_user_settings
from cyberined.errors import CyberineError, UsageError
from cyberined.forges.base import ForgeUnavailableError
from cyberined.git.checkout import can_update_branch
from cyberined.git.repository import Repository
from cyberined.git.store import NoSuchObjectError, set_ref
from cyberined.lifecycle.admit import claim, find_or_claim
from cyberined.lifecycle.backlog import wake_backlog
from cyberined.lifecycle.driver import drive
from cyberined.lifecycle.forge_sync import conclude, look_at_pull_request, post_outcome
from cyberined.lifecycle.issues import replies_to_question, stop_if_issue_closed
from cyberined.lifecycle.requests import sender_of
from cyberined.model.base import evolve, now
from cyberined.model.names import CLAIMS, COMMANDS, REPLIES, REQUESTS, RUNS, Oid, RunId, run_id_for
from cyberined.model.run import Run
from cyberined.model.settings import ForgeSettings
from cyberined.model.states import Unfinished
from cyberined.model.steps import key_of
from cyberined.model.wording import reason_of
from cyberined.runs import archive
from cyberined.runs.backlogs import backlog_of
from cyberined.runs.journal import Journal
from cyberined.runs.liveness import daemon_lock, is_driven, run_lock
from cyberined.runs.lookup import read_runs, run_for
from cyberined.system.locks import Lock, try_lock
from cyberined.text import one_line

_CLAIMS_AT_ONCE = _LOOKS_AT_ONCE = 4
_REST_OF_A_PUSH_SECONDS = 0.5
_IDLE_SHARE = 0.05
_MAX_SLOWDOWN = 10
_log = logging.getLogger(__name__)

Reconciled = Literal["done", "look again", "back off"]
"""The ref needs nothing more unless it moves; or another look soon; or one after a pause."""


class Reconciler:
    """Does what a ref's value calls for. `on_claim` is called with the ref of each new run."""

    def __init__(self, repo: Repository, on_claim: Callable[[str], None]) -> None:
        self._repo, self._on_claim = repo, on_claim
        self.queue = RunQueue()
        self._claiming = asyncio.Semaphore(_CLAIMS_AT_ONCE)
        self._looking = asyncio.Semaphore(_LOOKS_AT_ONCE)
        self._issues = LabelledIssues(repo)
        self._forge_is_back, self._last_warning = now(), ""
        self._replies_expire: datetime | None = now()
        self._tips_at_wake: dict[Hashable, Oid | None] = {}
        """By a run's ref, or by a backlog and its target: the tip that the backlog was told of."""
        self.followed: dict[str, tuple[Oid, datetime]] = {}
        """By ref, the runs that wait on a forge: the ref's value, and when to look there again."""
        self.held_landings: set[str] = set()
        """The refs of the runs that only wait for a checkout to become free."""

    async def mark_served(self) -> Lock | None:
        return await daemon_lock(self._repo)

    async def tidy(self) -> None:
        """Have old runs archived, and delete the logs that were sent and never fetched."""
        await archive.start_if_due(self._repo)
        if self._replies_expire and now() > self._replies_expire:
            self._replies_expire = None
            await delete_stale_replies(self._repo)

    async def reconcile(self, ref: str, oid: Oid) -> Reconciled:
        if ref.startswith(COMMANDS):
            await self._execute(ref, oid)
            return "look again"
        if ref.startswith(REQUESTS):
            with self.queue.held():
                outcome = await self._claim(ref, oid)
                await asyncio.sleep(0)  # for the new run to join the queue
                return outcome
        if (known := self.followed.get(ref)) and known[0] == oid and now() < known[1]:
            return "look again"
        return await self._continue(RunId(ref.removeprefix(RUNS)), oid)

    async def done_among(self, refs: dict[str, Oid]) -> set[str]:
        """Find the runs that need nothing. Git reads them, as libgit2's caches never shrink."""
        runs = await read_runs(self._repo, {ref: refs[ref] for ref in refs if ref.startswith(RUNS)})
        self.queue.remember_starts(run for run in runs if isinstance(run, Run))
        done = {run.id: run for run in runs if isinstance(run, Run) and self._is_done(run)}
        # An item's end may let its backlog go on. A look at one of its items is enough for that.
        for item in {run.item.backlog: run for run in done.values() if run.item}.values():
            backlog = await backlog_of(self._repo, item)
            if backlog and isinstance(backlog.run.status, Unfinished):
                del done[item.id]
        # Its items may also have changed just as a backlog came to rest.
        return {RUNS + run.id for run in done.values() if not isinstance(run.status, Unfinished)}

    def _is_done(self, run: Run) -> bool:
        return run.owner != self._repo.identity or not run.needs_the_daemon

    async def _claim(self, ref: str, oid: Oid) -> Reconciled:
        if await self._repo.store.resolve(CLAIMS + run_id_for(ref)) == oid:
            return "done"
        async with self._claiming:
            run_id, claimed = await run_for(self._repo, ref, oid)
            journal = None if claimed else await claim(self._repo, run_id, ref, oid)
        if journal:
            _log.info("%s: claimed", journal.run.id)
            self._on_claim(RUNS + journal.run.id)
            if journal.run.admitted and journal.run.config.item:
                await asyncio.sleep(_REST_OF_A_PUSH_SECONDS)  # git writes its refs by name
        return "done" if claimed else "look again"

    async def _continue(self, run_id: RunId, oid: Oid) -> Reconciled:
        with self.queue.held():
            journal = await Journal.open(self._repo, run_id)
        if journal is None or journal.tip != oid:
            return "look again"
        if journal.is_local and (journal.run.item or journal.run.backlog):
            await self._wake_backlog_of(journal)
        self._look_at_its_stack(journal)
        if self._is_done(journal.run):
            self.followed.pop(RUNS + run_id, None)
            self._tips_at_wake.pop(RUNS + run_id, None)
            return "done"
        if is_driven(self._repo, run_id):
            return "look again"
        if journal.run.active:
            await self._drive(journal)
            return "look again"
        if not journal.run.waits_for_checkout:
            await self._follow(journal)
            return "look again"
        run, config = journal.run, journal.run.config
        self.held_landings.add(RUNS + run_id)
        if not (
            config.remote
            or await can_update_branch(self._repo, config.target, config.base, run.decided.commit)
        ):
            return "look again"
        await self._drive(journal)
        # If it is held again, `can_update_branch` has missed the cause, and would miss it again.
        return "back off" if journal.run.waits_for_checkout else "look again"

    async def _wake_backlog_of(self, journal: Journal) -> None:
        """Tell a backlog that this run or the target has moved.

        The backlog then reads all its items, which is too much for each look at a pull request.
        """
        run = journal.run
        backlog, target = run.item.backlog if run.item else run.id, run.config.target_ref
        tips: dict[Hashable, Oid | None] = {
            RUNS + run.id: journal.tip,
            (backlog, target): await self._repo.store.resolve(target),
        }
        if not tips.items() <= self._tips_at_wake.items():
            await wake_backlog(journal)
            self._tips_at_wake |= tips

    def _look_at_its_stack(self, journal: Journal) -> None:
        """Once a run has changed, have the pull requests that build on it looked at soon."""
        run, known = journal.run, self.followed.get(RUNS + journal.run.id)
        if run.item and run.delivery.proposal and not (known and known[0] == journal.tip):
            for ref in self.followed.keys() & {RUNS + one for one in run.item.dependants}:
                self.followed[ref] = self.followed[ref][0], now()

    async def _drive(self, journal: Journal) -> None:
        run = journal.run
        self.held_landings.discard(RUNS + run.id)
        with self.queue.place(journal) as wait_in_queue:
            # A run with `--after` queues only once the other has landed. Neither a
            # backlog nor an item that has landed in another's batch needs an agent.
            needs_no_place = (
                run.backlog or run.cancel_requested or (run.item and run.delivery.landings)
            )
            if run.admitted and not (run.config.after or needs_no_place):
                await wait_in_queue(run)
            async with run_lock(self._repo, run.id) as taken:
                run = await journal.refresh()
                if taken and run.waits_for_checkout:
                    event = "the checkout is free again"
                    run = await journal.update(
                        event, lambda run: run if run.active else run.enter("landing")
                    )
                if taken and run.active:
                    _log.info("%s: driving", run.id)
                    run = await drive(journal, None if needs_no_place else wait_in_queue)
                    _log.info("%s: %s: %s", run.id, run.state, one_line(reason_of(run) or "", 600))

    async def _follow(self, journal: Journal) -> None:
        """Look at a run's issue and pull request, less often the longer it has been at rest."""
        repo, ref, replies, failure = self._repo, RUNS + journal.run.id, [], None
        try:
            async with self._at_the_forge(), run_lock(repo, journal.run.id) as taken:
                if taken and not (await journal.refresh()).active:
                    await post_outcome(journal)
                    await look_at_pull_request(journal)
                    if not journal.run.active and (stop := await stop_if_issue_closed(journal)):
                        await conclude(journal, stop)
                    replies = await replies_to_question(journal)
        except CyberineError as error:
            failure = one_line(error.in_full(), 600)
            if self._last_warning != failure:
                _log.warning("%s: %s", journal.run.id, failure)
            self._last_warning = failure
        await journal.update(
            failure or "the forge answers again", lambda run: evolve(run, forge_error=failure)
        )
        if replies:
            text = "\n\n".join(one.body.strip() for one in replies)
            tell = Tell(run=journal.run.id, text=text, token=key_of(ref, replies[0].id))
            await tell.execute(journal, replies[0].author)
        poll, idle = read_user_settings().user_only.forge.poll, now() - journal.run.updated
        pause = min(max(poll, idle.total_seconds() * _IDLE_SHARE), poll * _MAX_SLOWDOWN)
        if not journal.run.active:
            self.followed[ref] = journal.tip, now() + timedelta(seconds=pause)

    async def take_labelled_issues(self) -> None:
        """Keep making runs of labelled issues, whenever the user's settings name a label."""
        last_error = None
        while True:
            settings = ForgeSettings()
            try:
                settings = read_user_settings().user_only.forge
                if settings.label:
                    async with self._at_the_forge():
                        await self._issues.take_new(settings.label)
                last_error = None
            except (CyberineError, OSError) as error:
                if str(error) != last_error:
                    _log.warning("no issue is taken in %s: %s", self._repo.root, error)
                last_error = str(error)
            await asyncio.sleep(settings.poll)

    @asynccontextmanager
    async def _at_the_forge(self) -> AsyncIterator[None]:
        """Let a few calls go at a time, and none until a rate limit has ended."""
        async with self._looking:
            await asyncio.sleep((self._forge_is_back - now()).total_seconds())
            try:
                yield
            except ForgeUnavailableError as error:
                self._forge_is_back = error.retry_at or now()
                raise

    async def _execute(self, ref: str, oid: Oid) -> None:
        """Reply under `replies/`, with `done` or `refused` as the subject; remove the command."""
        repo, name = self._repo, ref.removeprefix(COMMANDS)
        if (lock := try_lock(repo.lock_path("commands", name))) is None:
            return
        with lock:
            if await repo.store.resolve(ref) != oid:
                return  # another daemon has executed it
            tree = await repo.store.write_tree({})
            try:
                message = ""
                with suppress(NoSuchObjectError):
                    message = (await repo.store.read_commit(oid)).message
                command = LogRequest.parse(message) or parse_command(message, key_of(ref, oid))
                giver = await sender_of(repo.git, oid, read_user_settings().user_only)
                journal = await find_or_claim(repo, command.run)
                if not journal.is_local:
                    fact = f"run {journal.run.id} belongs to another repository"
                    raise UsageError(fact, hint="Push the command there.")
                if isinstance(command, LogRequest):
                    tree = await command.answer(journal, oid)
                    self._replies_expire = now() + timedelta(seconds=REPLY_KEPT_SECONDS + 5)
                else:
                    # The reply does not wait for another driver, so that the next can be pushed.
                    run = journal.run
                    if isinstance(command, Tell) and run.active and not command.is_applied(run):
                        command = evolve(command, bg=True)
                    await command.execute(journal := await command.subject(journal, giver), giver)
                reply = f"done\n\n{journal.run.id}\n"
            except CyberineError as error:
                reply = f"refused\n\n{error.in_full()}\n"
            answer = await repo.store.write_commit(tree, [], reply)
            await set_ref(repo.store, REPLIES + name, answer)
            await repo.delete_refs({ref: oid})
