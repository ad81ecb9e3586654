"""Acting on one ref for the daemon: claiming a request, driving a run, executing a command."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Literal

from cyberined.api.commands import parse_command
from cyberined.config.files import read_user_settings
from cyberined.errors import CyberineError, UsageError
from cyberined.git.checkout import can_update_branch
from cyberined.git.repository import Repository
from cyberined.git.store import NoSuchObjectError, set_ref
from cyberined.lifecycle.admit import claim, find_or_claim, require_signature
from cyberined.lifecycle.runner import drive
from cyberined.model.names import CLAIMS, COMMANDS, REPLIES, REQUESTS, RUNS, Oid, RunId, run_id_for
from cyberined.model.run import AdmittedRun, DecidedRun, Run
from cyberined.model.steps import key_of
from cyberined.runs.journal import Journal
from cyberined.runs.liveness import daemon_lock, is_driven, run_lock
from cyberined.runs.lookup import read_runs, run_for
from cyberined.system.locks import Lock, try_lock
from cyberined.text import one_line

_MAX_RUNS_AT_ONCE = 48
_log = logging.getLogger(__name__)

Reconciled = Literal["done", "look again", "back off"]
"""The ref needs nothing more unless it moves; or another look soon; or one after a pause."""


class Reconciler:
    """`on_claim` is called with the ref of each run that it makes."""

    def __init__(self, repo: Repository, on_claim: Callable[[str], None]) -> None:
        self._repo, self._on_claim = repo, on_claim
        self._slots = asyncio.Semaphore(_MAX_RUNS_AT_ONCE)
        self.held_landings: set[str] = set()
        """The refs of the runs that only wait for a checkout to become free."""

    async def mark_served(self) -> Lock | None:
        return await daemon_lock(self._repo)

    async def reconcile(self, ref: str, oid: Oid) -> Reconciled:
        if ref.startswith(COMMANDS):
            await self._execute(ref, oid)
            return "look again"
        if ref.startswith(REQUESTS):
            return await self._claim(ref, oid)
        return await self._continue(RunId(ref.removeprefix(RUNS)), oid)

    async def done_among(self, refs: dict[str, Oid]) -> set[str]:
        """Find the runs that need nothing. Git reads them, as libgit2's caches never shrink."""
        runs = await read_runs(self._repo, {ref: refs[ref] for ref in refs if ref.startswith(RUNS)})
        return {RUNS + run.id for run in runs if isinstance(run, Run) and self._is_done(run)}

    def _is_done(self, run: Run) -> bool:
        return run.owner != self._repo.identity or not (run.active or _waits_for_checkout(run))

    async def _claim(self, ref: str, oid: Oid) -> Reconciled:
        if await self._repo.store.resolve(CLAIMS + run_id_for(ref)) == oid:
            return "done"
        run_id, claimed = await run_for(self._repo, ref, oid)
        if not claimed and await claim(self._repo, run_id, ref, oid):
            _log.info("%s: claimed", run_id)
            self._on_claim(RUNS + run_id)
        return "done" if claimed else "look again"

    async def _continue(self, run_id: RunId, oid: Oid) -> Reconciled:
        journal = await Journal.open(self._repo, run_id)
        if journal is None or journal.tip != oid:
            return "look again"
        if self._is_done(journal.run):
            return "done"
        if is_driven(self._repo, run_id):
            return "look again"
        if journal.run.active:
            await self._drive(journal)
            return "look again"
        run = journal.run.as_decided()
        self.held_landings.add(RUNS + run_id)
        if not await can_update_branch(self._repo, run.config.target, run.config.base, run.result):
            return "look again"
        await self._drive(journal)
        # What held it again cannot be seen from here, so trying at once would do no good.
        return "back off" if _waits_for_checkout(journal.run) else "look again"

    async def _drive(self, journal: Journal) -> None:
        run = journal.run
        self.held_landings.discard(RUNS + run.id)
        # One that waits for another run must not keep that from getting a slot.
        waits = isinstance(run, AdmittedRun) and run.config.after
        if self._slots.locked() and not waits:
            await journal.note(f"waiting for a slot: the daemon drives {_MAX_RUNS_AT_ONCE} runs")
        async with nullcontext() if waits else self._slots, run_lock(self._repo, run.id) as taken:
            run = await journal.refresh()
            if taken and _waits_for_checkout(run) and not run.active:
                event = "the checkout is free again"
                run = await journal.update(event, lambda run: run.as_decided().reactivate())
            if taken and run.active:
                _log.info("%s: driving", run.id)
                run = await drive(journal)
                _log.info("%s: %s: %s", run.id, run.state, one_line(run.reason or "", 600))

    async def _execute(self, ref: str, oid: Oid) -> None:
        """Reply under `replies/`, with `done` or `refused` as the subject; remove the command."""
        repo, name = self._repo, ref.removeprefix(COMMANDS)
        if (lock := try_lock(repo.lock_path("commands", name))) is None:
            return
        with lock:
            if await repo.store.resolve(ref) != oid:
                return  # another daemon has executed it
            try:
                await require_signature(repo.git, oid, read_user_settings().user_only)
                message = ""
                with suppress(NoSuchObjectError):
                    message = (await repo.store.read_commit(oid)).message
                command = parse_command(message, key_of(ref, oid))
                journal = await find_or_claim(repo, command.run)
                if not journal.is_local:
                    fact = f"run {journal.run.id} belongs to another repository"
                    raise UsageError(fact, hint="Push the command there.")
                await command.execute(journal := await command.subject(journal))
                reply = f"done\n\n{journal.run.id}\n"
            except CyberineError as error:
                reply = f"refused\n\n{error.in_full()}\n"
            answer = await repo.store.write_commit(await repo.store.write_tree({}), [], reply)
            await set_ref(repo.store, REPLIES + name, answer)
            await repo.delete_refs({ref: oid})


def _waits_for_checkout(run: Run) -> bool:
    return isinstance(run, DecidedRun) and run.waits_for_checkout
