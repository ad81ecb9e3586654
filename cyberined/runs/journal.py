"""A run's ref: one commit per event, with the state in `run.json` and each step under `steps/`.

Steps lie beside `run.json`, not in it, so that an event costs the same however many came before.
"""

import asyncio
import os
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeVar, cast

from pydantic import BaseModel, ValidationError

from cyberined.git.notes import write_note
from cyberined.git.repository import Repository
from cyberined.git.store import NoSuchObjectError, Store, create_ref, update_ref, with_file
from cyberined.model.base import now
from cyberined.model.ids import Oid, RunId
from cyberined.model.names import RUNS
from cyberined.model.outcomes import Job, Outcome, Record
from cyberined.model.run import Brief, Run, damaged, parse_run
from cyberined.redaction import Secrets
from cyberined.text import one_line

T = TypeVar("T", bound=Outcome)
V = TypeVar("V")

_POLL_SECONDS = 0.1
_STEPS_A_FOLDER = 100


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
            if not isinstance(outcome, Job) or not outcome.called:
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
            await self.notice(f"{ref} is damaged, so no note was written; delete it or mend it")

    async def records(self) -> list[Record]:
        """Every recorded step, oldest first."""
        store = self.repo.store
        async with self._turn:
            folders: dict[str, Any] = {}
            try:
                for number in range(len(self._records), self.run.steps):
                    top, folder, name = _step_path(number)
                    if folder not in folders:
                        root = await store.read_tree((await store.read_commit(self.tip)).tree)
                        steps = await store.read_tree(root[top].oid)
                        folders[folder] = await store.read_tree(steps[folder].oid)
                    data = await store.read_blob(folders[folder][name].oid)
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
    if isinstance(value, BaseModel) and not isinstance(value, Brief):
        fields = ((name, old, _redacted(old, secrets)) for name, old in value)
        changed = {name: new for name, old, new in fields if new is not old and new != old}
        return value.model_copy(update=changed) if changed else value
    return value


async def _with_run(store: Store, tree: Oid | None, run: Run) -> Oid:
    blob = await store.write_blob(run.model_dump_json(indent=1).encode() + b"\n")
    return await with_file(store, tree, ["run.json"], blob)


def _step_path(number: int) -> list[str]:
    return ["steps", f"{number // _STEPS_A_FOLDER:03}", f"{number:05}.json"]
