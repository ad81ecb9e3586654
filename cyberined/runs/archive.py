"""Old runs, held under one ref, so that their refs and objects do not slow git down.

An archive's tree has `index`, with a line for each run, and a directory for each batch of runs.
That has a bundle of each run's refs, and `records`, from which runs are listed without unpacking.

A run's own ref, where it has one, outranks its archived copy. The copy is written before the ref
is deleted, so a reader that looks at the ref first and at the archive second misses no run.
"""

import io
import json
import os
import re
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cache, cached_property, partial
from pathlib import Path
from typing import NamedTuple

from cyberined.errors import CyberineError
from cyberined.git.command import GitError
from cyberined.git.commits import independent
from cyberined.git.packs import keep_packed, make_bundle, size_on_disk, unbundle
from cyberined.git.refs import RefCache, RefListing, list_refs
from cyberined.git.repository import Repository
from cyberined.git.store import (
    FILE_MODE,
    TREE_MODE,
    Entry,
    NoSuchObjectError,
    StuckRefError,
    broken_ref,
    create_ref,
    update_ref,
)
from cyberined.model.names import CLAIMS, REQUESTS, RESULTS, RUNS, Oid, RunId, is_run_id
from cyberined.model.run import Run
from cyberined.model.run_json import damaged, parse_run, to_document
from cyberined.model.search import Searchable
from cyberined.system.files import write_atomically
from cyberined.system.locks import holding, on_behalf_of, try_lock
from cyberined.system.process import Command, detach, inherited_env, module_command

ARCHIVES = "refs/cyberine/archives/"
"""Each repository's archive is named by its identity, so a clone's can lie beside a remote's."""
REMOVED = "removed"
"""In the index, the state of a run that `gc` has removed. Its id and its request stay taken."""

LATEST_RUNS_KEPT = 100
SMALLEST_BATCH = 50

_KINDS_OF_REFS = (REQUESTS, CLAIMS, RESULTS, RUNS)
_LOOK_EVERY_SECONDS = 3600
_MAX_BUNDLE_BYTES = 50 * 2**20  # it is held in memory, and some hosts refuse larger files
_MAX_CACHED_BUNDLE_BYTES = 2**20
_LOCK_SECONDS = 300


class Listed(NamedTuple):
    """A line of the index. The lines are in the order of `updated`, the latest first."""

    id: RunId
    state: str
    updated: str
    """As `timestamp` writes it, so that comparing the texts compares the times."""
    batch: str

    @classmethod
    def parse(cls, line: bytes) -> "Listed":
        run_id, state, updated, batch = line.decode().split()
        return cls(RunId(run_id), state, updated, batch)


def timestamp(moment: datetime) -> str:
    return moment.astimezone(UTC).isoformat(timespec="microseconds")


class Archived(NamedTuple):
    """A line of a batch's `records`."""

    id: RunId
    refs: dict[str, Oid]
    """The refs that it had."""
    disposable: bool
    """Whether it holds nothing that is worth keeping, other than what it landed."""
    document: bytes
    """Its `run.json` on one line. A run that was removed has none."""
    searchable: Searchable | None = None
    """Kept here, as the task is only in the bundle. Earlier releases did not write it."""

    @classmethod
    def parse(cls, line: bytes) -> "Archived":
        run_id, about, document = line.split(b"\t")
        fields = json.loads(about)
        found_by = Searchable(*fields["search"]) if fields.get("search") else None
        return cls(RunId(run_id.decode()), fields["refs"], fields["disposable"], document, found_by)

    @classmethod
    def of(cls, run: Run, refs: dict[str, Oid], *, disposable: bool) -> "Archived":
        return cls(run.id, refs, disposable, json.dumps(to_document(run)).encode())

    @classmethod
    def removed(cls, run_id: RunId, request: Oid) -> "Archived":
        return cls(run_id, {CLAIMS + run_id: request}, disposable=False, document=b"")

    def to_line(self) -> bytes:
        about = {"refs": self.refs, "disposable": self.disposable, "search": self.searchable}
        return f"{self.id}\t{json.dumps(about)}\t".encode() + self.document

    @property
    def tip(self) -> Oid | None:
        return self.refs.get(RUNS + self.id)

    @property
    def request(self) -> Oid:
        return self.refs[CLAIMS + self.id]

    def run(self) -> Run:
        return parse_run(self.id, self.document)


@dataclass(frozen=True)
class Archive:
    repo: Repository
    ref: str
    tip: Oid | None
    tree: Mapping[str, Entry]
    index: bytes
    """Not parsed, as searching it is far quicker."""
    _latest: dict[str, Archived] = field(default_factory=dict, init=False, compare=False)
    _latest_bundle: dict[str, bytes] = field(default_factory=dict, init=False, compare=False)

    @classmethod
    async def read(cls, repo: Repository, ref: str, tip: Oid | None) -> "Archive":
        if tip is None:
            return cls(repo, ref, None, {}, b"")
        try:
            tree = await repo.store.read_tree((await repo.store.read_commit(tip)).tree)
            return cls(repo, ref, tip, tree, await repo.store.read_blob(tree["index"].oid))
        except LookupError:
            raise broken_ref(ref) from None

    @property
    def owner(self) -> str:
        return self.ref.removeprefix(ARCHIVES)

    @property
    def is_own(self) -> bool:
        return self.owner == self.repo.identity

    @cached_property
    def ids(self) -> frozenset[RunId]:
        """All that are taken, those of removed runs too."""
        return frozenset(map(RunId, self.index.decode().split()[:: len(Listed._fields)]))

    def listed(self, states: Collection[str] | None = None) -> Iterator[Listed]:
        """Yield the lines of the index, or those with one of the states."""
        if states is None:
            yield from map(Listed.parse, io.BytesIO(self.index))
        elif states:
            for found in re.finditer(f" (?:{'|'.join(states)}) ".encode(), self.index):
                yield self._line_at(found.start())

    def newer_than(self, earlier: "Archive | None") -> Iterator[Listed]:
        """Yield the lines of the runs that were added since an earlier version."""
        known = set(earlier.listed()) if earlier else set()
        return (one for one in self.listed() if one not in known and one.state != REMOVED)

    def count(self, states: Collection[str] | None = None) -> int:
        if states is None:
            return self.index.count(b"\n") - self.count([REMOVED])
        return sum(self.index.count(f" {state} ".encode()) for state in states)

    def find(self, run_id: str) -> Listed | None:
        return next(self.starting_with(f"{run_id} "), None) if is_run_id(run_id) else None

    def starting_with(self, prefix: str) -> Iterator[Listed]:
        start = os.fsencode(prefix)
        if self.index and self.index.startswith(start):
            yield self._line_at(0)
        for found in re.finditer(re.escape(b"\n" + start), self.index):
            if found.end() < len(self.index):
                yield self._line_at(found.start() + 1)

    def _line_at(self, position: int) -> Listed:
        start = self.index.rfind(b"\n", 0, position) + 1
        return Listed.parse(self.index[start : self.index.index(b"\n", position)])

    async def records(self, wanted: Iterable[Listed]) -> list[Archived]:
        """Read the runs' records, in any order."""
        by_batch = defaultdict[str, list[RunId]](list)
        for one in wanted:
            by_batch[one.batch].append(one.id)
        found = []
        for batch, ids in by_batch.items():
            lines = await self._record_lines(batch)
            found += [Archived.parse(lines[run_id]) for run_id in ids]
        return found

    async def record(self, run_id: str) -> Archived | None:
        """Read one run's record. The latest is kept, as a run that is followed is read often."""
        if not (record := self._latest.get(run_id)) and (listed := self.find(run_id)):
            [record] = await self.records([listed])
            self._latest.clear()
            self._latest[run_id] = record
        return record

    async def unpack(self, record: Archived) -> None:
        """Make a run's objects readable. This changes no ref."""
        if not (bundle := self._latest_bundle.get(record.id)):
            listed = self.find(record.id)
            assert listed
            try:
                blob = (await self._files(listed.batch))[_bundle_name(record.id)].oid
                bundle = await self.repo.store.read_blob(blob)
            except LookupError:
                raise damaged(record.id) from None
            self._latest_bundle.clear()
            if len(bundle) <= _MAX_CACHED_BUNDLE_BYTES:
                self._latest_bundle[record.id] = bundle
        await unbundle(self.repo, bundle, record.request)

    async def _files(self, batch: str) -> dict[str, Entry]:
        return await self.repo.store.read_tree(self.tree[batch].oid) if batch in self.tree else {}

    async def _record_lines(self, batch: str) -> dict[str, bytes]:
        try:
            files = await self._files(batch)
            data = await self.repo.store.read_blob(files["records"].oid) if files else b""
        except LookupError:
            raise broken_ref(self.ref) from None
        return {line[: line.index(b"\t")].decode(): line for line in data.split(b"\n") if line}

    async def write(
        self,
        changes: Sequence[tuple[Archived, Oid | None]],
        bases: Collection[Oid] = (),
        *,
        keeps_history: bool = True,
    ) -> None:
        """Put records, with their bundles, in place of the runs' earlier ones. Hold the lock."""
        store, ids = self.repo.store, {record.id for record, _ in changes}
        index = list(self.listed())
        new_batch = f"{max((int(one.batch) for one in index), default=0) + 1:05}"
        tree = dict(self.tree)
        for batch in {one.batch for one in index if one.id in ids} | {new_batch}:
            lines, files = await self._record_lines(batch), await self._files(batch)
            for run_id in ids & lines.keys():
                del lines[run_id]
                files.pop(_bundle_name(run_id), None)
            for record, bundle in changes if batch == new_batch else ():
                lines[record.id] = record.to_line()
                files |= {_bundle_name(record.id): Entry(FILE_MODE, bundle)} if bundle else {}
            tree.pop(batch, None)
            if lines:
                records = await store.write_blob(b"\n".join([*lines.values(), b""]))
                files["records"] = Entry(FILE_MODE, records)
                tree[batch] = Entry(TREE_MODE, await store.write_tree(files))
        index = [one for one in index if one.id not in ids]
        index += [_listed(record, new_batch) for record, _ in changes]
        index.sort(key=lambda one: one.updated, reverse=True)
        text = "".join(f"{' '.join(one)}\n" for one in index)
        tree["index"] = Entry(FILE_MODE, await store.write_blob(text.encode()))
        # With the earlier commit as a parent, a fetch gets only what is new.
        parents = [await self._keeping(bases), *([self.tip] if self.tip and keeps_history else [])]
        message = f"{'Archive' if keeps_history else 'Remove'} runs: {len(changes)}\n"
        commit = await store.write_commit(await store.write_tree(tree), parents, message)

        async def advance(tip: Oid | None) -> Oid:
            if tip not in (self.tip, commit):
                raise GitError("update-ref", f"{self.ref} was moved meanwhile")
            return commit

        await update_ref(store, self.ref, advance)

    async def _keeping(self, bases: Collection[Oid]) -> Oid:
        """Return a commit that leads to all that the bundles build on, whatever becomes of it."""
        store = self.repo.store
        earlier = (await store.read_commit(self.tip)).parents[:1] if self.tip else ()
        if earlier and not bases:
            return earlier[0]
        parents = [*earlier, *(await independent(self.repo.git, sorted(bases)) if bases else ())]
        message = "Keep the commits that archived runs build on\n"
        return await store.write_commit(await store.write_tree({}), parents, message)


def _listed(record: Archived, batch: str) -> Listed:
    if not record.tip:
        return Listed(record.id, REMOVED, "-", batch)
    run = record.run()
    return Listed(run.id, run.state, timestamp(run.updated), batch)


def _bundle_name(run_id: str) -> str:
    return f"{run_id}.bundle"


def own_ref(repo: Repository) -> str:
    return ARCHIVES + repo.identity


@cache
def _listings(git_dir: Path) -> RefCache[RefListing]:
    return RefCache(git_dir)


async def archive_refs(repo: Repository) -> RefListing:
    # Each look for a run that has no ref comes here, and must not start a git each time.
    return await _listings(repo.git_dir).get(ARCHIVES, partial(list_refs, repo.git, ARCHIVES))


_last_read: dict[tuple[Path, str], Archive] = {}


async def archives(repo: Repository) -> list[Archive]:
    """Open the repository's own archive, and then those that were fetched. Skip damaged ones."""
    found = []
    for ref, tip in (await archive_refs(repo)).tips.items():
        known = _last_read.get((repo.git_dir, ref))
        with suppress(CyberineError):
            if not (known and known.tip == tip):
                known = _last_read[repo.git_dir, ref] = await Archive.read(repo, ref, tip)
            found.append(known)
    return sorted(found, key=lambda archive: not archive.is_own)


async def find(repo: Repository, run_id: str) -> tuple[Archive, Archived] | None:
    for archive in await archives(repo):
        if record := await archive.record(run_id):
            return archive, record
    return None


async def unpack(repo: Repository, run_id: str) -> Oid | None:
    """Make an archived run readable, and return its latest event. This changes no ref."""
    if (found := await find(repo, run_id)) and found[1].tip:
        await found[0].unpack(found[1])
        return found[1].tip
    return None


async def notices(repo: Repository, run_id: RunId) -> tuple[str, ...]:
    """Say how plain git gets at an archived run, as the refs that a report names do not exist."""
    for archive in () if await repo.store.resolve(RUNS + run_id) else await archives(repo):
        if listed := archive.find(run_id):
            name = _bundle_name(run_id)
            command = f"git cat-file blob {archive.ref}:{listed.batch}/{name} > ./{name}"
            return (
                f"archived; `{command} && git fetch ./{name} 'refs/*:refs/*'` restores its refs",
            )
    return ()


@asynccontextmanager
async def _locked(repo: Repository) -> AsyncIterator[None]:
    with on_behalf_of(None):  # recording a wait in an archived run would need this very lock
        async with holding(repo.lock_path("archive"), _LOCK_SECONDS, what="the archive"):
            yield


async def restore(repo: Repository, run_id: RunId) -> Oid | None:
    """Give an archived run its refs back, and return its latest event."""
    if not await find(repo, run_id):
        return None
    async with _locked(repo):
        if tip := await repo.store.resolve(RUNS + run_id):
            return tip
        if not ((found := await find(repo, run_id)) and found[1].tip):
            return None
        archive, record = found
        await archive.unpack(record)
        # The run's ref comes last: until then, the others are what `_delete_refs` left over.
        for ref in sorted(record.refs, key=lambda ref: ref.startswith(RUNS)):
            # A request's name may be a directory of other requests by now. The claim holds it too.
            with suppress(*([StuckRefError] if ref.startswith(REQUESTS) else [])):
                await create_ref(repo.store, ref, record.refs[ref])
        return record.tip


async def add(repo: Repository, records: Sequence[Archived]) -> list[RunId]:
    """Archive the runs, and return them. One that is in use, damaged or huge keeps its refs."""
    records = [await _with_searchable(repo, record) for record in records]
    bases = {record.id: await _bases(repo, record) for record in records}
    bundles = {}
    for record in await _whole_and_small(repo, records, bases):
        bundle = await make_bundle(repo.git, record.refs, bases[record.id])
        bundles[record.id] = await repo.store.write_blob(bundle)
    async with _locked(repo):
        with ExitStack() as run_locks:
            own = await Archive.read(repo, own_ref(repo), await repo.store.resolve(own_ref(repo)))
            tips, broken = await list_refs(repo.git, RUNS)
            ready = []
            for record in records:
                # A claim without a run may also be what an interrupted `restore` has left.
                is_wanted = record.id in bundles and (record.tip or not own.find(record.id))
                is_unmoved = tips.get(ref := RUNS + record.id) == record.tip and ref not in broken
                if (
                    is_wanted
                    and is_unmoved
                    and (lock := try_lock(repo.lock_path("runs", record.id)))
                ):
                    run_locks.enter_context(lock)
                    ready.append(record)
            if ready:
                await own.write(
                    [(record, bundles[record.id]) for record in ready],
                    {base for record in ready for base in bases[record.id]},
                )
                await _delete_refs(repo, ready)
    return [record.id for record in ready]


async def _with_searchable(repo: Repository, record: Archived) -> Archived:
    return (
        record._replace(searchable=await searchable(repo, record.run())) if record.tip else record
    )


async def searchable(repo: Repository, run: Run) -> Searchable:
    """Gather what a run that has its refs is found by."""
    try:
        return Searchable.of(run, (await repo.store.read_commit(run.request)).message)
    except NoSuchObjectError:  # a request that was refused may be any object
        return Searchable.of(run)


async def _bases(repo: Repository, record: Archived) -> list[Oid]:
    """Find the commits of the project that a run builds on, which its bundle leaves out."""
    wanted, found = list[Oid](), []
    with suppress(NoSuchObjectError):  # a request that was refused may be any object
        wanted += (await repo.store.read_commit(record.request)).parents[:1]
    if record.tip and (run := record.run()).admitted:
        wanted += filter(None, (run.config.base, run.landed))
    for commit in dict.fromkeys(wanted):
        with suppress(NoSuchObjectError):
            await repo.store.read_commit(commit)
            found.append(commit)
    return found


async def _whole_and_small(
    repo: Repository, records: Sequence[Archived], bases: Mapping[RunId, list[Oid]]
) -> list[Archived]:
    """Leave out the damaged and the huge runs, by bisection, so that none costs one call."""
    tips = (tip for record in records for tip in record.refs.values())
    with suppress(GitError):
        known = (base for record in records for base in bases[record.id])
        if await size_on_disk(repo.git, tips, known) <= _MAX_BUNDLE_BYTES:
            return list(records)
    if len(records) <= 1:
        return []
    halves = (records[: len(records) // 2], records[len(records) // 2 :])
    return [record for half in halves for record in await _whole_and_small(repo, half, bases)]


async def _delete_refs(repo: Repository, records: Sequence[Archived]) -> None:
    """Delete the runs' own refs first: a git that is killed may have deleted any part of a list."""
    await repo.delete_refs({RUNS + record.id: record.tip for record in records if record.tip})
    rest = {ref: oid for record in records for ref, oid in record.refs.items()}
    await repo.delete_refs(dict(rest.items() & (await refs_of_runs(repo)).items()))


async def refs_of_runs(repo: Repository) -> dict[str, Oid]:
    return await repo.refs(*_KINDS_OF_REFS)


async def delete_leftover_refs(repo: Repository) -> None:
    """Delete the refs that the archives hold too, of runs that have no ref of their own.

    A crash leaves such refs, and so does a request that is pushed again.
    """
    if (await archive_refs(repo)).tips:
        async with _locked(repo):
            await _delete_leftover_refs(repo)


async def _delete_leftover_refs(repo: Repository) -> None:
    refs, broken = await list_refs(repo.git, *_KINDS_OF_REFS)
    names = {ref.split("/")[3] for ref in refs}
    ids = {name for name in names if RUNS + name not in refs and RUNS + name not in broken}
    for archive in await archives(repo) if ids else ():
        records = await archive.records(one for one in archive.listed() if one.id in ids)
        held = {pair for record in records for pair in record.refs.items()}
        await repo.delete_refs(dict(held & refs.items()))
        refs = dict(refs.items() - held)


async def remove(repo: Repository, ids: Collection[RunId], *, in_use_too: bool) -> set[RunId]:
    """Remove archived runs, and return them. One that has refs again counts as in use."""
    removed = set[RunId]()
    if not (await archive_refs(repo)).tips:
        return removed
    async with _locked(repo):
        await _delete_leftover_refs(repo)
        in_use = {} if in_use_too else await repo.refs(RUNS)
        for archive in await archives(repo):
            listed = (one for one in archive.listed() if one.id in ids and one.state != REMOVED)
            if records := await archive.records(
                one for one in listed if RUNS + one.id not in in_use
            ):
                changes = [(Archived.removed(one.id, one.request), None) for one in records]
                await archive.write(changes, keeps_history=False)
                removed.update(record.id for record in records)
    return removed


async def pack(repo: Repository) -> None:
    """Spare `git gc` the copying of the archives' contents, and let it free what was removed."""
    if lock := try_lock(repo.lock_path("archive", "packs")):
        with lock:
            blobs = set[Oid]()
            for tip in (await archive_refs(repo)).tips.values():
                entries = (
                    one.split()
                    for one in await repo.git.fields("ls-tree", "-rz", "--full-tree", tip)
                )
                blobs.update(Oid(oid) for _, _, oid, path in entries if path != "index")
            await keep_packed(repo, blobs)


async def start_if_due(repo: Repository) -> None:
    """Have old runs archived by a process of its own, if there are many. Look once an hour."""
    stamp = repo.git_dir / "cyberine" / "archive-looked-at"
    with suppress(OSError):
        if 0 <= time.time() - stamp.stat().st_mtime < _LOOK_EVERY_SECONDS:
            return
    with suppress(OSError, GitError):  # it is tried again, and nothing depends on it
        write_atomically(stamp, "")
        too_many = LATEST_RUNS_KEPT + SMALLEST_BATCH
        if len(await repo.refs(f"--count={too_many}", CLAIMS)) == too_many:
            argv = [*module_command("cyberined.api.maintenance"), str(repo.root)]
            repo.state_dir.mkdir(parents=True, exist_ok=True)
            with (repo.state_dir / "daemon.log").open("ab") as log:
                detach(Command(argv, repo.root, inherited_env()), log)
