"""A run's ref, with one commit for each event, and the cache of step results that it holds.

The state is in `run.json`. Steps lie beside it under `steps/`, so that an event costs the same
however many came before.
"""

import asyncio
import os
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeVar, cast

from pydantic import BaseModel, ValidationError

from cyberined.errors import CyberineError
from cyberined.git.notes import write_note
from cyberined.git.repository import Repository
from cyberined.git.store import NoSuchObjectError, Store, create_ref, update_ref, with_file
from cyberined.model.base import now
from cyberined.model.names import RUNS, Oid, RunId
from cyberined.model.run import Run, RunConfig, damaged, parse_run
from cyberined.model.steps import JobResult, Record, StepId, StepResult
from cyberined.redaction import Secrets
from cyberined.text import one_line

T = TypeVar("T", bound=StepResult)
V = TypeVar("V")

_POLL_SECONDS = 0.1
_STEPS_A_DIRECTORY = 100


class Event(NamedTuple):
    commit: Oid
    time: int
    text: str


class Journal:
    def __init__(self, repo: Repository, tip: Oid, run: Run) -> None:
        self.repo, self.tip, self.run = repo, tip, run
        self._ref = RUNS + run.id
        self._records: list[Record] = []
        self._turn = asyncio.Lock()

    @cached_property
    def secrets(self) -> Secrets:
        """What is redacted in every event, record and note. A driver adds those of its jobs."""
        return Secrets().add_variables(os.environ)

    @classmethod
    async def open(cls, repo: Repository, run_id: RunId) -> Self | None:
        tip = await repo.store.resolve(RUNS + run_id)
        return cls(repo, tip, await read_run(repo.store, run_id, tip)) if tip else None

    @classmethod
    async def create(cls, repo: Repository, run: Run) -> Self | None:
        """None if the id is taken. This is the claim: it succeeds for one caller only."""
        run = _redacted(run, Secrets().add_variables(os.environ))
        tree = await _with_run(repo.store, None, run)
        first = await repo.store.write_commit(tree, [], f"queued: {run.title}\n")
        return cls(repo, first, run) if await create_ref(repo.store, RUNS + run.id, first) else None

    async def refresh(self) -> Run:
        async with self._turn:
            await self._catch_up(await self.repo.store.resolve(self._ref))
        return self.run

    async def until(self, condition: Callable[[Run], object]) -> Run:
        """Wait for another writer."""
        while not condition(await self.refresh()):
            await asyncio.sleep(_POLL_SECONDS)
        return self.run

    async def note(self, event: str) -> None:
        """An event for the timeline alone."""
        await self.set(event, updated=now())

    async def set(self, event: str, **fields: Any) -> Run:
        return await self.update(event, lambda run: run.with_(**fields))

    async def update(
        self, event: str, change: Callable[[Run], Run], record: Record | None = None
    ) -> Run:
        """Add an event, unless it changes nothing. `change` sees the latest state, or raises."""
        store, written = self.repo.store, self.run
        event, record = self.secrets.redact_text(event), record and _redacted(record, self.secrets)

        async def advance(seen: Oid | None) -> Oid:
            nonlocal written
            await self._catch_up(seen)
            written = _redacted(change(self.run), self.secrets)
            if written == self.run:
                return self.tip
            written = written.with_(updated=now())
            tree = await _with_run(store, (await store.read_commit(self.tip)).tree, written)
            if record:
                blob = await store.write_blob(record.model_dump_json(indent=1).encode() + b"\n")
                tree = await with_file(store, tree, _step_path(self.run.steps), blob)
            return await store.write_commit(tree, [self.tip], one_line(event, 600) + "\n")

        async with self._turn:
            self.tip = await update_ref(store, self._ref, advance)
            self.run = written
            if record and len(self._records) == written.steps - 1:
                self._records.append(record)
        return written

    async def record(self, record: Record) -> None:
        outcome = record.outcome

        def counted(run: Run) -> Run:
            run = run.with_(steps=run.steps + 1)
            if not isinstance(outcome, JobResult) or not outcome.called:
                return run
            unpriced = run.unpriced_jobs + (outcome.usage.cost_usd is None)
            return run.with_(unpriced_jobs=unpriced, **dict(run.usage + outcome.usage))

        await self.update(outcome.summary(), counted, record)

    async def notice(self, text: str) -> None:
        """Something that the user should know, and that does not stop the run."""
        await self.update(
            text, lambda run: run.with_(notices=dict.fromkeys((*run.notices, text)).keys())
        )

    async def attach_note(self, ref: str, commit: Oid, text: str) -> None:
        try:
            await write_note(self.repo.store, ref, commit, self.secrets.redact_text(text))
        except NoSuchObjectError:
            await self.notice(f"{ref} is damaged, so no note was written; delete it or fix it")

    async def records(self) -> list[Record]:
        """Every recorded step, oldest first."""
        store = self.repo.store
        async with self._turn:
            directories: dict[str, Any] = {}
            try:
                for number in range(len(self._records), self.run.steps):
                    top, directory, name = _step_path(number)
                    if directory not in directories:
                        root = await store.read_tree((await store.read_commit(self.tip)).tree)
                        steps = await store.read_tree(root[top].oid)
                        directories[directory] = await store.read_tree(steps[directory].oid)
                    data = await store.read_blob(directories[directory][name].oid)
                    self._records.append(Record.model_validate_json(data))
            except (LookupError, ValidationError):
                raise damaged(self.run.id) from None
        return self._records

    async def outcomes(self, kind: type[T]) -> list[T]:
        records = await self.records()
        return [record.outcome for record in records if isinstance(record.outcome, kind)]

    async def events(self, after: Oid | None = None) -> list[Event]:
        """Oldest first."""
        found: list[Event] = []
        at: Oid | None = self.tip
        while at and at != after:
            try:
                commit = await self.repo.store.read_commit(at)
            except NoSuchObjectError:
                raise damaged(self.run.id) from None
            found.append(Event(at, commit.time, commit.message.strip()))
            at = commit.parents[0] if commit.parents else None
        return found[::-1]

    async def _catch_up(self, tip: Oid | None) -> None:
        if tip is None:
            raise damaged(self.run.id)
        if tip != self.tip:
            self.run = await read_run(self.repo.store, self.run.id, tip)
            self.tip = tip


async def read_run(store: Store, run_id: str, tip: Oid) -> Run:
    try:
        files = await store.read_tree((await store.read_commit(tip)).tree)
        return parse_run(run_id, await store.read_blob(files["run.json"].oid))
    except (NoSuchObjectError, KeyError):
        raise damaged(run_id) from None


def _redacted(value: V, secrets: Secrets) -> V:
    """Redact every text within a stored value. The settings stay whole, as a resume runs them."""
    if isinstance(value, str):
        return cast(V, secrets.redact_text(value))
    if isinstance(value, tuple):
        return cast(V, tuple(_redacted(item, secrets) for item in value))
    if isinstance(value, BaseModel) and not isinstance(value, RunConfig):
        fields = ((name, old, _redacted(old, secrets)) for name, old in value)
        changed = {name: new for name, old, new in fields if new is not old and new != old}
        return value.model_copy(update=changed) if changed else value
    return value


async def _with_run(store: Store, tree: Oid | None, run: Run) -> Oid:
    blob = await store.write_blob(run.model_dump_json(indent=1).encode() + b"\n")
    return await with_file(store, tree, ["run.json"], blob)


def _step_path(number: int) -> list[str]:
    return ["steps", f"{number // _STEPS_A_DIRECTORY:03}", f"{number:05}.json"]


class StepCache:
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

    def ticket(self, key: str) -> StepId:
        """For a step that `recall` has just had no answer to."""
        run = self._journal.run
        return StepId(run=run.id, key=key, attempt=run.attempt, repeat=self._repeats[key])

    async def once(self, key: str, kind: type[T], produce: Callable[[], Awaitable[T]]) -> T:
        async with self._turns[key]:
            if recorded := await self.recall(key, kind):
                return recorded
            outcome = await produce()
            await self._record(self.ticket(key), outcome)
            return outcome

    async def record_job(self, ticket: StepId, job: JobResult) -> None:
        await self._catch_up()
        # A driver can die between recording a job and letting go of it.
        if (job.name, job.started) not in self._jobs:
            await self._record(ticket, job)

    async def _record(self, ticket: StepId, outcome: StepResult) -> None:
        await self._journal.record(Record(key=ticket.key, attempt=ticket.attempt, outcome=outcome))

    async def _catch_up(self) -> None:
        records = await self._journal.records()
        for record in records[self._read :]:
            self._latest[record.key] = record
            self._repeats[record.key] += 1
            if isinstance(record.outcome, JobResult):
                self._jobs.add((record.outcome.name, record.outcome.started))
        self._read = len(records)


class RunWaiter:
    """Several of a run's steps may wait at once. The one that began first is shown."""

    def __init__(self, repo: Repository, name: RunId) -> None:
        self._repo, self.name = repo, name
        self._waits: dict[object, str] = {}

    async def report(self, wait: object, cause: str | None) -> None:

        if cause:
            self._waits[wait] = cause
        else:
            self._waits.pop(wait, None)
        with suppress(CyberineError, OSError):  # the work itself will meet the error, and name it
            if journal := await Journal.open(self._repo, RunId(self.name)):
                shown = next(iter(self._waits.values()), None)
                event = f"waiting for {shown}" if shown else "no longer waiting"
                await journal.set(event, waiting_for=shown)
