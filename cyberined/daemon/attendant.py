"""What the daemon does about one ref: claim a request, drive a run, or obey a command."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import nullcontext
from typing import Literal

from cyberined.daemon.commands import obey
from cyberined.git.obstacles import looks_clear
from cyberined.git.repository import Repository
from cyberined.model.ids import Oid, RunId
from cyberined.model.names import CLAIMS, COMMANDS, REQUESTS, RUNS, run_id_for
from cyberined.model.run import Run
from cyberined.operations.claims import claim
from cyberined.operations.driver import drive
from cyberined.operations.lookup import run_for
from cyberined.operations.retry import going_on
from cyberined.runs.index import read_runs
from cyberined.runs.journal import Journal
from cyberined.runs.wheel import is_driven, wheel
from cyberined.text import one_line

Outcome = Literal["settled", "open", "setback"]
"""The ref needs nothing more unless it moves; or another look soon; or one after a pause."""

_MOST_RUNS_AT_ONCE = 48

_log = logging.getLogger(__name__)


class Attendant:
    def __init__(self, repo: Repository, look_at: Callable[[str], None]) -> None:
        self._repo, self._look_at = repo, look_at
        self._places = asyncio.Semaphore(_MOST_RUNS_AT_ONCE)
        self.held_landings: set[str] = set()

    async def attend(self, ref: str, oid: Oid) -> Outcome:
        if ref.startswith(COMMANDS):
            await obey(self._repo, ref, oid)
            return "open"
        if ref.startswith(REQUESTS):
            return await self._request(ref, oid)
        return await self._run(RunId(ref.removeprefix(RUNS)), oid)

    async def old_runs_among(self, refs: dict[str, Oid]) -> set[str]:
        """Through git, as reading thousands through libgit2 fills caches that never shrink."""
        runs = await read_runs(self._repo, {ref: refs[ref] for ref in refs if ref.startswith(RUNS)})
        return {RUNS + run.id for run in runs if isinstance(run, Run) and self._needs_nothing(run)}

    def _needs_nothing(self, run: Run) -> bool:
        return run.home != self._repo.identity or not (run.active or run.waits_for_checkout)

    async def _request(self, ref: str, oid: Oid) -> Outcome:
        if await self._repo.store.resolve(CLAIMS + run_id_for(ref)) == oid:
            return "settled"
        run_id, claimed = await run_for(self._repo, ref, oid)
        if not claimed and (journal := await claim(self._repo, run_id, ref, oid)):
            _log.info("%s: claimed", run_id)
            self._look_at(RUNS + journal.run.id)
        return "settled" if claimed else "open"

    async def _run(self, run_id: RunId, oid: Oid) -> Outcome:
        journal = await Journal.open(self._repo, run_id)
        if journal is None or journal.tip != oid:
            return "open"
        run = journal.run
        if self._needs_nothing(run):
            return "settled"
        if is_driven(self._repo, run_id):
            return "open"
        if run.active:
            await self._drive(journal)
            return "open"
        assert run.brief
        assert run.result
        self.held_landings.add(RUNS + run_id)
        if not await looks_clear(self._repo, run.brief.target, run.brief.base, run.result):
            return "open"
        await self._drive(journal)
        # What held it again cannot be seen from here, so asking at once would do no good.
        return "setback" if journal.run.waits_for_checkout else "open"

    async def _drive(self, journal: Journal) -> None:
        run_id = journal.run.id
        self.held_landings.discard(RUNS + run_id)
        # One that waits for another run must not keep that from getting a place.
        waits = journal.run.brief and journal.run.brief.after
        async with nullcontext() if waits else self._places, wheel(self._repo, run_id) as taken:
            run = await journal.refresh()
            if taken and run.waits_for_checkout and not run.active:
                run = await journal.set("the checkout is free again", **going_on(run))
            if taken and run.active:
                _log.info("%s: driving", run_id)
                run = await drive(journal)
                _log.info("%s: %s: %s", run_id, run.state, one_line(run.reason or "", 600))
