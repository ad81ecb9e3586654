"""A run's ref, with one commit for each event, and the cache of step results that it holds.

The state is in `run.json`. Steps lie beside it under `steps/`, so that an event costs the same
however many came before.
"""

import asyncio
import os
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from datetime import datetime
from functools import cached_property
from typing import NamedTuple, Self, TypeVar, cast

from pydantic import BaseModel, ValidationError
from pydantic_core import to_json

from cyberined.errors import CyberineError
from cyberined.git.notes import write_note
from cyberined.git.repository import Repository
from cyberined.git.store import (
    REF_TIMEOUT_SECONDS,
    Entry,
    NoSuchObjectError,
    Store,
    StuckRefError,
    create_ref,
    update_ref,
    with_files,
)
from cyberined.model.names import RESULTS, RUNS, Oid, RunId
from cyberined.model.run import Run
from cyberined.model.run_config import RunConfig
from cyberined.model.run_json import damaged, parse_run, to_document
from cyberined.model.steps import (
    UNUSED_SUFFIX,
    ChunkResult,
    JobResult,
    PlanResult,
    Record,
    StepId,
    StepResult,
)
from cyberined.redaction import Secrets
from cyberined.runs import archive
from cyberined.text import one_line

T = TypeVar("T", bound=StepResult)
V = TypeVar("V")
_POLL_SECONDS = 0.1
_STILL_STUCK_SECONDS = 2.0
_STEPS_PER_DIRECTORY = 100


class Event(NamedTuple):
    commit: Oid
    time: int
    text: str


class Journal:
    """Reads and appends to one run's ref. `run` is its state as last read or written.

    An archived run reads like any other, and gets its refs back when it is written to.
    """

    def __init__(self, repo: Repository, tip: Oid, run: Run) -> None:
        self.repo, self.tip, self.run = repo, tip, run
        self._ref = RUNS + run.id
        self._records: list[Record] = []
        self._states: dict[Oid, Run] = {}
        self._lock = asyncio.Lock()
        self._timeout: float = REF_TIMEOUT_SECONDS

    @cached_property
    def secrets(self) -> Secrets:
        """What is redacted in every event, record and note. A driver adds those of its jobs."""
        return _secrets_in_environment()

    @property
    def is_local(self) -> bool:
        """Whether this repository owns the run, rather than having fetched it."""
        return self.run.owner == self.repo.identity

    @classmethod
    async def open(cls, repo: Repository, run_id: RunId) -> Self | None:
        tip = await _latest_event(repo, run_id)
        return cls(repo, tip, await read_run(repo.store, run_id, tip)) if tip else None

    @classmethod
    async def create(cls, repo: Repository, run: Run) -> Self | None:
        """Claim the run's id, which succeeds for one caller only. The others get None."""
        if await archive.find(repo, run.id):
            return None
        run = _redacted(run, _secrets_in_environment())
        tree = await with_files(repo.store, None, await _write_run(repo.store, run))
        first = await repo.store.write_commit(tree, [], f"queued: {run.title}\n")
        return cls(repo, first, run) if await create_ref(repo.store, RUNS + run.id, first) else None

    async def refresh(self) -> Run:
        async with self._lock:
            await self._catch_up(await _latest_event(self.repo, self.run.id))
        return self.run

    async def until(self, condition: Callable[[Run], object]) -> Run:
        """Wait until another writer has made the condition true."""
        while not condition(await self.refresh()):
            await asyncio.sleep(_POLL_SECONDS)
        return self.run

    async def update(
        self, event: str, change: Callable[[Run], Run], record: Record | None = None
    ) -> Run:
        """Add an event, unless it changes nothing. `change` sees the latest state, or raises."""
        store, written = self.repo.store, self.run
        event, record = self.secrets.redact_text(event), record and _redacted(record, self.secrets)

        async def advance(seen: Oid | None) -> Oid:
            nonlocal written
            await self._catch_up(seen or await archive.restore(self.repo, self.run.id))
            written = _redacted(change(self.run), self.secrets)
            if written == self.run:
                return self.tip
            written = written.touch()
            files = await _write_run(store, written)
            if record:
                blob = await store.write_blob(record.model_dump_json(indent=1).encode() + b"\n")
                files["/".join(_step_path(self.run.steps))] = blob
            tree = await with_files(store, (await store.read_commit(self.tip)).tree, files)
            return await store.write_commit(tree, [self.tip], one_line(event, 600) + "\n")

        async with self._lock:
            try:
                self.tip = await update_ref(store, self._ref, advance, self._timeout)
            except StuckRefError:
                self._timeout = _STILL_STUCK_SECONDS  # reporting the failure writes here too
                raise
            self.run, self._timeout = written, REF_TIMEOUT_SECONDS
            if record and len(self._records) == written.steps - 1:
                self._records.append(record)
        return written

    async def note(self, event: str) -> None:
        """Add an event that only the timeline shows."""
        await self.update(event, Run.touch)

    async def notice(self, text: str) -> None:
        """Record something that the user should know, and that does not stop the run."""
        await self.update(text, lambda run: run.add_notice(text))

    async def record(self, record: Record) -> None:
        result = record.outcome
        await self.update(result.describe(), lambda run: run.add_step(result), record)

    async def attach_note(self, ref: str, commit: Oid, text: str) -> None:
        try:
            await write_note(self.repo.store, ref, commit, self.secrets.redact_text(text))
        except NoSuchObjectError:
            await self.notice(f"{ref} is damaged, so no note was written; delete it or fix it")

    async def records(self) -> list[Record]:
        """Return every recorded step, oldest first."""
        store = self.repo.store
        async with self._lock:
            directories: dict[str, dict[str, Entry]] = {}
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

    async def results(self, kind: type[T]) -> list[T]:
        """Return the results of the recorded steps of one kind, oldest first."""
        records = await self.records()
        return [record.outcome for record in records if isinstance(record.outcome, kind)]

    async def plan(self) -> PlanResult | None:
        return next(reversed(await self.results(PlanResult)), None)

    async def chunks(self) -> dict[str, ChunkResult]:
        """Return the latest result of each chunk, by its id."""
        return {chunk.id: chunk for chunk in await self.results(ChunkResult)}

    async def kept_refs(self) -> dict[str, Oid]:
        """Return the refs under which the run's work is kept, or was until it was archived."""
        prefix = f"{RESULTS}{self.run.id}/"
        refs = await self.repo.refs(prefix, self._ref)
        if self._ref not in refs and (found := await archive.find(self.repo, self.run.id)):
            refs = found[1].refs | refs
        return {ref: refs[ref] for ref in sorted(refs) if ref.startswith(prefix)}

    async def events(self, after: Oid | None = None) -> list[Event]:
        """Return the timeline, oldest first."""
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

    async def states(self) -> list[Run]:
        """Return the run as each event left it, oldest first. A later call reads only new ones."""
        for event in await self.events(after=next(reversed(self._states), None)):
            self._states[event.commit] = await read_run(self.repo.store, self.run.id, event.commit)
        return list(self._states.values())

    async def _catch_up(self, tip: Oid | None) -> None:
        if tip is None:
            raise damaged(self.run.id)
        if tip != self.tip:
            self.run = await read_run(self.repo.store, self.run.id, tip)
            self.tip = tip


class UnrecordedJournal(Journal):
    """Keeps its events in memory only, for steps that are taken outside any run."""

    async def refresh(self) -> Run:
        return self.run

    async def update(
        self, event: str, change: Callable[[Run], Run], record: Record | None = None
    ) -> Run:
        self.run = _redacted(change(self.run), self.secrets)
        self._records += [_redacted(record, self.secrets)] if record else []
        return self.run


async def _latest_event(repo: Repository, run_id: RunId) -> Oid | None:
    return await repo.store.resolve(RUNS + run_id) or await archive.unpack(repo, run_id)


async def read_run(store: Store, run_id: str, tip: Oid) -> Run:
    try:
        files = await store.read_tree((await store.read_commit(tip)).tree)
        return parse_run(run_id, await store.read_blob(files["run.json"].oid))
    except (NoSuchObjectError, KeyError):
        raise damaged(run_id) from None


def _secrets_in_environment() -> Secrets:
    """Collect the variables that look like credentials, and those that the user's settings name."""
    # Only a writer needs these, and they are slow to import.
    from cyberined.config.files import read_user_settings
    from cyberined.workspace.variables import local_secrets

    try:
        return local_secrets(read_user_settings().user_only)
    except CyberineError:  # the run that fails for the settings must still be recorded
        return Secrets().add_variables(os.environ)


def _redacted(value: V, secrets: Secrets) -> V:
    """Redact every text within a stored value. The settings stay whole, as a resume runs them."""
    if isinstance(value, str):
        return cast(V, secrets.redact_text(value))
    if isinstance(value, tuple):
        return cast(V, tuple(_redacted(item, secrets) for item in value))
    if isinstance(value, dict):
        return cast(V, {key: _redacted(item, secrets) for key, item in value.items()})
    if isinstance(value, BaseModel) and not isinstance(value, RunConfig):
        fields = ((name, old, _redacted(old, secrets)) for name, old in value)
        changed = {name: new for name, old, new in fields if new is not old and new != old}
        return value.model_copy(update=changed) if changed else value
    return value


async def _write_run(store: Store, run: Run) -> dict[str, Oid]:
    return {"run.json": await store.write_blob(to_json(to_document(run), indent=1) + b"\n")}


def _step_path(number: int) -> list[str]:
    return ["steps", f"{number // _STEPS_PER_DIRECTORY:03}", f"{number:05}.json"]


class StepCache:
    """Answers a step from the journal if it has been recorded, and records it otherwise."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._read = 0
        self._latest: dict[str, Record] = {}
        self._repeats = Counter[str]()
        self._interrupted: defaultdict[str, list[tuple[int, JobResult]]] = defaultdict(list)
        self._jobs: set[tuple[str, datetime]] = set()
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def get(self, key: str) -> Record | None:
        """Return the key's latest record, if that is still valid."""
        await self._catch_up()
        record = self._latest.get(key)
        return record if record and record.is_valid_in(self._journal.run.attempt) else None

    def interrupted(self, key: str) -> list[tuple[int, JobResult]]:
        """List the key's interrupted calls since one last came to an end, each with its attempt."""
        return sorted(self._interrupted.get(key, ()), key=lambda call: call[1].started)

    def new_id(self, key: str) -> StepId:
        """Identify a step for which `get` has just found no record."""
        run = self._journal.run
        return StepId(run=run.id, key=key, attempt=run.attempt, repeat=self._repeats[key])

    async def get_or_run(self, key: str, kind: type[T], produce: Callable[[], Awaitable[T]]) -> T:
        async with self._locks[key]:
            if (record := await self.get(key)) and isinstance(record.outcome, kind):
                return record.outcome
            result = await produce()
            await self._record(self.new_id(key), result)
            return _redacted(result, self._journal.secrets)  # as a resumed run would get it

    async def record_job(self, step: StepId, job: JobResult) -> None:
        await self._catch_up()
        # A driver can die between recording a job and releasing its worktree.
        if (job.name, job.started) not in self._jobs:
            await self._record(step, job)

    async def _record(self, step: StepId, result: StepResult) -> None:
        await self._journal.record(Record(key=step.key, attempt=step.attempt, outcome=result))

    async def _catch_up(self) -> None:
        records = await self._journal.records()
        for record in records[self._read :]:
            self._latest[record.key] = record
            self._repeats[record.key] += 1
            if not isinstance(job := record.outcome, JobResult):
                continue
            self._jobs.add((job.name, job.started))
            if job.was_interrupted:
                key = record.key.removesuffix(UNUSED_SUFFIX)
                self._interrupted[key].append((record.attempt, job))
            elif job.called and not job.was_unavailable:
                self._interrupted.pop(record.key, None)
        self._read = len(records)
