"""Fetching another repository's runs, to be read here.

Requests are never fetched, and a run is driven only in its home, so nothing runs a second time.
"""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from cyberined.errors import UsageError, suggest
from cyberined.git.command import Git
from cyberined.git.history import is_ancestor
from cyberined.git.notes import write_note
from cyberined.git.repository import Repository
from cyberined.model.ids import Oid, RunId
from cyberined.model.names import CLAIMS, LANES, PLAN_NOTES, RESULTS, RUNS, VERDICT_NOTES, escaped
from cyberined.model.run import Run
from cyberined.runs.index import list_runs
from cyberined.system.folders import write_atomically

_NOTES = "refs/notes/cyberine/"
_LATEST = "latest"
_NETWORK_SECONDS = 300


@dataclass(frozen=True)
class Remote:
    repo: Repository
    name: str

    @classmethod
    async def named(cls, repo: Repository, name: str | None) -> "Remote":
        known = (await repo.git.text("remote")).split()
        name = name or _recalled(repo, _LATEST) or (known[0] if len(known) == 1 else "origin")
        if name not in known:
            hint = (
                suggest(name, known, kind="remotes") if known else "Add it with `git remote add`."
            )
            raise UsageError(f"there is no remote '{name}'", hint=hint)
        return cls(repo, name)

    @classmethod
    async def home_of(cls, repo: Repository, run: Run) -> "Remote":
        return await cls.named(repo, _recalled(repo, run.home))

    @classmethod
    def latest(cls, repo: Repository) -> "Remote | None":
        """The one that was last submitted to, or that last had runs."""
        name = _recalled(repo, _LATEST)
        return cls(repo, name) if name else None

    def remember(self, *homes: str) -> None:
        for home in (_LATEST, *homes):
            write_atomically(_record(self.repo, home), self.name)

    @property
    def git(self) -> Git:
        return replace(self.repo.git, timeout=_NETWORK_SECONDS, on_terminal=True)

    async def fetch(self, *refspecs: str) -> None:
        options = ("--quiet", "--no-tags", "--no-write-fetch-head", "--no-prune", "--stdin")
        lines = os.fsencode("\n".join(refspecs) + "\n")
        await self.git.run("fetch", *options, "--no-recurse-submodules", self.name, stdin=lines)

    async def push(self, refspec: str) -> str:
        """What the other side's hooks said."""
        done = await self.git.run(
            "push", "--quiet", "--no-verify", "--no-follow-tags", self.name, refspec
        )
        return done.stderr.decode(errors="replace").strip()

    async def fetch_run(self, run_id: RunId) -> None:
        # As a pattern, since a ref that is named outright must exist.
        await self.fetch(f"+{RUNS}{run_id}*:{RUNS}{run_id}*", *await self._own_runs())

    async def sync(self) -> list[RunId]:
        """The runs that are new or have changed."""
        repo, staging = self.repo, f"refs/cyberine/remotes/{escaped(self.name)}/notes/"
        before = await repo.refs(RUNS)
        branches = await repo.git.text(
            "config", "--get-all", f"remote.{self.name}.fetch", ok=(0, 1)
        )
        await self.fetch(
            *(refspec for refspec in branches.split() if ":refs/remotes/" in refspec),
            *(f"+{prefix}*:{prefix}*" for prefix in (RUNS, RESULTS, CLAIMS)),
            f"^{LANES}*",
            f"+{_NOTES}*:{staging}*",
            *await self._own_runs(),
        )
        for ref in (PLAN_NOTES, VERDICT_NOTES):
            await _take_notes(repo, ref, staging + ref.removeprefix(_NOTES))
        changed = {
            ref.removeprefix(RUNS) for ref, _ in (await repo.refs(RUNS)).items() - before.items()
        }
        runs = await list_runs(repo) if changed else []
        if homes := {run.home for run in runs if isinstance(run, Run) and run.id in changed}:
            self.remember(*homes)
        return sorted(map(RunId, changed))

    async def _own_runs(self) -> list[str]:
        """Refspecs that keep a run of the same name from replacing one that was made here."""
        runs = await list_runs(self.repo)
        own = [run.id for run in runs if not isinstance(run, Run) or run.home == self.repo.identity]
        return [f"^{ref}" for one in own for ref in (RUNS + one, CLAIMS + one, f"{RESULTS}{one}/*")]


def _record(repo: Repository, home: str) -> Path:
    return repo.git_dir / "cyberine" / "homes" / escaped(home)


def _recalled(repo: Repository, home: str) -> str | None:
    return _record(repo, home).read_text("utf-8") if _record(repo, home).exists() else None


async def _take_notes(repo: Repository, ref: str, fetched: str) -> None:
    ours, theirs = await repo.store.resolve(ref), await repo.store.resolve(fetched)
    if theirs is None or ours == theirs:
        return
    if (ours is None or await is_ancestor(repo.git, ours, theirs)) and await repo.store.swap(
        ref, ours, theirs
    ):
        return
    have, want = await _notes_in(repo, ref), await _notes_in(repo, fetched)
    for commit, blob in want.items() - have.items():
        await write_note(
            repo.store, ref, commit, (await repo.store.read_blob(blob)).decode(errors="replace")
        )


async def _notes_in(repo: Repository, ref: str) -> dict[Oid, Oid]:
    listing = await repo.git.text(
        "ls-tree", "-r", "--full-tree", "--format=%(path) %(objectname)", ref
    )
    pairs = (line.replace("/", "").split() for line in listing.splitlines())
    return {Oid(commit): Oid(blob) for commit, blob in pairs}
