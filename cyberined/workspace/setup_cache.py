"""Keeping what `install` and `setup` made in a worktree, while their inputs stay the same.

The inputs of `install` are observed, and those of `setup` are what `setup_inputs` says. A stale
install would make the check test the wrong code, so in doubt nothing is kept.
"""

import json
import os
import stat
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from cyberined.git.command import ANY_EXIT, GitError
from cyberined.git.diff import changes, list_files
from cyberined.git.worktree import submodules_of
from cyberined.model.names import Oid
from cyberined.model.steps import Setup, key_of
from cyberined.sandbox.home import STAGES, Home, Stage
from cyberined.system.files import remove_tree, write_atomically
from cyberined.system.log import Log
from cyberined.system.tasks import in_thread
from cyberined.workspace.pool import Slot
from cyberined.workspace.reads import Reads, Watch, records_reads, renew

Stamp = list[int]

_RECORDS = "setup.json"
_THROWAWAY_OUTPUT = ("build/*/*", "python/*/lib/*/site-packages/*.dist-info")
_PYTHON_MANIFESTS = ("pyproject.toml", "setup.py", "setup.cfg")
_SHELL_STATE = frozenset({"_", "PWD", "OLDPWD", "SHLVL"})
_MAX_PATHS = 500  # they go into a command line


class _Record(NamedTuple):
    """A worktree as one stage left it."""

    recipe: str
    commit: Oid
    reads: Reads | None
    history: str | None
    """A digest of the commit and the refs, if the command asked git."""
    paths: list[str]
    """The files and whole directories that this stage and the one before have made."""
    stamps: dict[str, Stamp]


@dataclass
class SetupCache:
    slot: Slot
    commit: Oid
    setup: Setup | None
    included: Sequence[str]
    home: Home
    log: Log
    _surroundings: str = ""
    _records: list[_Record] = field(default_factory=list)
    """A record for each stage that is kept. `setup` is kept only on top of `install`."""
    _before: dict[str, Stamp] = field(default_factory=dict)
    _watch: Watch | None = None
    _reads: Reads | None = None

    def command_of(self, stage: Stage) -> str | None:
        if self.setup is None:
            return None
        return self.setup.install if stage == "install" else self.setup.command

    @property
    def kept(self) -> Sequence[Stage]:
        """The stages whose output is in the worktree, exactly as they would make it."""
        return STAGES[: len(self._records)]

    async def reset_worktree(self, env: Mapping[str, str], place: str) -> None:
        """Reset the worktree, but for what can be kept. `place` describes where commands run."""
        self._surroundings = await in_thread(self._digest_surroundings, env, place)
        worktree, records = self.slot.worktree, self._take_records()
        while records:
            await worktree.reset(self.commit, spare=records[-1].paths)
            if not (why := await self._why_stale(records)):
                if await in_thread(_restore, worktree.path, records[-1]):
                    self._store(records)
                    return
                why = "a job has changed what it made"
            records.pop()
            if self.command_of(stage := STAGES[len(records)]):
                self.log.write_line(f"{stage} runs again, as {why}")
        await worktree.reset(self.commit)

    def may_keep(self, stage: Stage) -> bool:
        """Say whether the settings allow a stage's output to serve later jobs."""
        if stage == "install":
            return True
        # What `setup` puts into a service or undoes in `teardown` ends with the job.
        is_for_one_job = self.setup and (self.setup.services or self.setup.teardown)
        has_inputs = self.setup and self.setup.inputs is not None
        return bool(self._records and has_inputs and not is_for_one_job)

    async def before(self, stage: Stage) -> None:
        """Note what the worktree holds, just before a stage's command runs."""
        top = self.slot.worktree.path
        if stage == "install":
            found = await in_thread(_stamps, top, ["."])
            unwatched = {*self.included, *self._submodules}
            watched = [name for name in found if not _is_within(name, unwatched)]
            self._watch = await in_thread(Watch, top, watched, self.slot.private.git_dir)
            self._before = found
        elif self.may_keep(stage):
            self._before = await in_thread(_stamps, top, ["."])

    async def renew_python_manifests(self) -> None:
        """Keep uv from taking a wheel that an earlier job built here, out of the user's real home.

        uv goes by the times of the manifests alone. With an `install`, `Watch` renews them.
        """
        if self.command_of("install") or "setup" in self.kept:
            return
        # The index has each path, and reading it spares most projects a call of git.
        index = await in_thread(self.slot.worktree.pristine_index.read_bytes)
        if any(f"{name}\0".encode() in index for name in _PYTHON_MANIFESTS):
            tracked = await list_files(self.slot.repo.git, self.commit)
            renew(
                self.slot.worktree.path, (one for one in tracked if one.endswith(_PYTHON_MANIFESTS))
            )

    async def after(self) -> None:
        """Note what the command has read, before anything else looks at the files."""
        if self._watch:
            self._reads, self._watch = await in_thread(self._watch.collect), None
            await self._refresh_index()

    async def is_unaffected_by_agents(self, stage: Stage) -> bool:
        """Say whether the stages up to this one do here what they do at the run's start commit."""
        start = self.setup and self.setup.start
        if start == self.commit or not start:
            return start == self.commit
        records = self._records[: STAGES.index(stage) + 1]
        if len(records) <= STAGES.index(stage) or records[0].history:
            return False
        return not await self._why_stale([one._replace(commit=start) for one in records])

    async def save(
        self, stage: Stage, mount_points: Collection[str] = (), *, rewrote: bool = False
    ) -> None:
        """Record what a stage made, and the included directories, which take long to copy."""
        top, command = self.slot.worktree.path, self.command_of(stage)
        earlier = self._records[-1].paths if self._records else []
        paths = earlier or [path.rstrip("/") for path in self.included if path.endswith("/")]
        reads = self._reads if stage == "install" else None
        after = await in_thread(_stamps, top, ["."] if command else paths)
        if command:
            new = (name for name in after if name not in self._before and name not in mount_points)
            made = [name for name in new if (name.rpartition("/")[0] or ".") in self._before]
            why = "it changed tracked files" if rewrote else None
            if why := why or await self._why_not_kept(stage, paths, made, after, mount_points):
                self.log.write_line(f"{stage} will run for the next job too, as {why}")
                return
            paths = [*paths, *(name for name in made if not _is_within(name, paths))]
        if len(paths) <= _MAX_PATHS:
            kept = set(paths)
            stamps = {name: stamp for name, stamp in after.items() if _is_within(name, kept)}
            history = await self._history() if reads and reads.through_git else None
            record = _Record(self._recipe(stage), self.commit, reads, history, paths, stamps)
            self._store([*self._records, record])

    async def _why_not_kept(
        self,
        stage: Stage,
        kept: Collection[str],
        made: Sequence[str],
        after: dict[str, Stamp],
        mount_points: Collection[str],
    ) -> str | None:
        """Say why what a stage has just made cannot serve the next job, if it cannot."""
        top, repo = self.slot.worktree.path, self.slot.repo
        if any(any(self.slot.scratch.glob(glob)) for glob in _THROWAWAY_OUTPUT):
            return "it wrote to a directory that ends with the job"
        changed = [
            name for name in self._before | after if after.get(name) != self._before.get(name)
        ]
        # A command that leaves nothing is run for the sake of something else, such as a database.
        has_added = made or any(_is_within(name, kept) for name in changed)
        if not (has_added or self.home.has_files_of(stage)):
            return "it left nothing in the worktree or in the job's home"
        # These are made afresh for each job.
        renewed = {*self._submodules, *(path for path in self.included if path[-1] != "/")}
        if written := next((name for name in changed if _is_within(name, renewed)), None):
            return f"it wrote {written}"
        if stage == "setup" or not (reads := self._reads):
            return None
        if not await in_thread(records_reads, top.parent):
            return "this file system does not record every read"
        untracked = set(reads.files).difference(await list_files(repo.git, self.commit))
        outside = reads.paths_outside(top, repo.root, self.command_of(stage) or "")
        unseen = [*mount_points, *sorted(untracked), *await in_thread(list[Path], outside)]
        return f"it may depend on {unseen[0]}, which is not tracked" if unseen else None

    async def _why_stale(self, records: Sequence[_Record]) -> str | None:
        """Say why the recorded stages might come out differently at this commit, if they might."""
        git, top = self.slot.repo.git, self.slot.worktree.path
        for stage, record in zip(STAGES, records, strict=False):
            if record.recipe != self._recipe(stage):
                return "its command, its environment or an included file has changed"
            if record.history and record.history != await self._history():
                return "it asked git, and the commit or the refs have changed"
            try:
                changed = await changes(git, record.commit, self.commit)
            except GitError:
                return "the commit that it ran on is gone"
            outputs = set(record.paths)
            found = [one.path for one in changed if _is_within(one.path, outputs)]
            if stage == "setup" and self.setup:
                named = await changes(git, record.commit, self.commit, self.setup.inputs or ())
                found += [one.path for one in named]
            elif record.reads and changed:
                has_additions = any(one.added for one in changed)
                tracked = await list_files(git, record.commit) if has_additions else []
                command, ask = self.command_of(stage) or "", record.reads.first_that_matters
                found += filter(None, [await in_thread(ask, changed, tracked, top, command)])
            if found:
                return f"{found[0]} has changed"
        return None

    def _recipe(self, stage: Stage) -> str:
        """Digest all that goes into a stage beside the tracked files."""
        is_setup = self.setup and stage == "setup"
        inputs = is_setup and self.setup and (self.setup.inputs, self.setup.texts)
        declared = self.setup and self.setup.env
        return key_of(self._surroundings, self.command_of(stage), inputs, declared)

    def _digest_surroundings(self, env: Mapping[str, str], place: str) -> str:
        copies = sorted(_stamps(self.slot.repo.root, self.included).items())
        if not self.setup:
            return key_of(place, copies)
        variables = sorted(item for item in env.items() if item[0] not in _SHELL_STATE)
        # Installing or upgrading a tool changes the time of its directory.
        directories = [Path(one) for one in env.get("PATH", "").split(os.pathsep) if one[:1] == "/"]
        tools = [one.stat().st_mtime_ns for one in directories if os.access(one, os.X_OK)]
        return key_of(place, copies, variables, tools)

    async def _history(self) -> str:
        return key_of(self.commit, os.fsdecode(await self.slot.repo.packed_user_refs()))

    async def _refresh_index(self) -> None:
        """Have git note the files' new times, or it would rewrite them all for each job."""
        index, private = self.slot.worktree.pristine_index, self.slot.private
        is_untouched = not await in_thread(private.has_other_index_than, index)
        index.with_name(f"{index.name}.lock").unlink(missing_ok=True)
        git = (await self.slot.worktree.git()).with_env(GIT_INDEX_FILE=str(index))
        await git.run("update-index", "-q", "--ignore-submodules", "--refresh", ok=ANY_EXIT)
        if is_untouched:
            await in_thread(private.put_index, index)

    @property
    def _submodules(self) -> list[str]:
        return [submodule.path for submodule in submodules_of(self.slot.private)]

    @property
    def _record_path(self) -> Path:
        return self.slot.directory / _RECORDS

    def _store(self, records: list[_Record]) -> None:
        self._records = records
        if self.setup or self.included:
            write_atomically(self._record_path, json.dumps(records))

    def _take_records(self) -> list[_Record]:
        """Read and remove the records, so that an interrupted reset leaves none."""
        try:
            records = [_Record(*fields) for fields in json.loads(self._record_path.read_bytes())]
            return [one._replace(reads=one.reads and Reads(*one.reads)) for one in records]
        except (FileNotFoundError, ValueError, TypeError):
            return []
        finally:
            self._record_path.unlink(missing_ok=True)


def forget_setup(slot: Slot) -> None:
    (slot.directory / _RECORDS).unlink(missing_ok=True)


def _is_within(name: str, paths: Collection[str]) -> bool:
    while name and name not in paths and f"{name}/" not in paths:
        name = name.rpartition("/")[0]
    return bool(name)


def _restore(worktree: Path, record: _Record) -> bool:
    """Remove what jobs have added, such as caches. Say whether all the rest is untouched."""
    found = _stamps(worktree, record.paths)
    if any(found.get(name) != stamp for name, stamp in record.stamps.items()):
        return False
    for name in found.keys() - record.stamps.keys():
        remove_tree(worktree / name)
    return True


def _stamps(top: Path, paths: Iterable[str]) -> dict[str, Stamp]:
    """Return, for each entry at or below the paths, numbers that change when the entry does."""
    found, pending = {}, [path.rstrip("/") for path in paths]
    while pending:
        name = pending.pop()
        with suppress(OSError):
            status = os.lstat(f"{top}/{name}")
            if stat.S_ISDIR(status.st_mode):
                found[name] = [status.st_mode]
                inner = os.listdir(f"{top}/{name}")  # noqa: PTH208
                pending += set(inner) - {".git"} if name == "." else (f"{name}/{x}" for x in inner)
            else:
                # A file that is linked from a package cache gets a new ctime with each new link.
                changed = status.st_ctime_ns if status.st_nlink == 1 else status.st_mtime_ns
                found[name] = [status.st_mode, status.st_size, status.st_ino, changed]
    return found
