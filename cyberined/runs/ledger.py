"""A run's recorded outcomes, by the key of the step that each one answers."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from datetime import datetime
from typing import TypeVar

from cyberined.model.orders import Ticket
from cyberined.model.outcomes import Job, Outcome, Record
from cyberined.runs.journal import Journal

T = TypeVar("T", bound=Outcome)


class Ledger:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._read = 0
        self._latest: dict[str, Record] = {}
        self._repeats = Counter[str]()
        self._jobs: set[tuple[str, datetime]] = set()
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def recall(self, key: str, kind: type[T]) -> T | None:
        """The outcome, if there is one that still stands."""
        await self._catch_up()
        record = self._latest.get(key)
        if record and record.stands(self._journal.run.attempt) and isinstance(record.outcome, kind):
            return record.outcome
        return None

    def is_of_this_attempt(self, key: str) -> bool:
        return self._latest[key].attempt == self._journal.run.attempt

    def ticket(self, key: str) -> Ticket:
        """For a step that `recall` has just had no answer to."""
        run = self._journal.run
        return Ticket(run=run.id, key=key, attempt=run.attempt, repeat=self._repeats[key])

    async def once(self, key: str, kind: type[T], produce: Callable[[], Awaitable[T]]) -> T:
        async with self._turns[key]:
            if recorded := await self.recall(key, kind):
                return recorded
            outcome = await produce()
            await self._record(self.ticket(key), outcome)
            return outcome

    async def record_job(self, ticket: Ticket, job: Job) -> None:
        await self._catch_up()
        # A driver can die between recording a job and letting go of it.
        if (job.name, job.started) not in self._jobs:
            await self._record(ticket, job)

    async def _record(self, ticket: Ticket, outcome: Outcome) -> None:
        await self._journal.record(Record(key=ticket.key, attempt=ticket.attempt, outcome=outcome))

    async def _catch_up(self) -> None:
        records = await self._journal.records()
        for record in records[self._read :]:
            self._latest[record.key] = record
            self._repeats[record.key] += 1
            if isinstance(record.outcome, Job):
                self._jobs.add((record.outcome.name, record.outcome.started))
        self._read = len(records)
