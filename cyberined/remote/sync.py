"""Fetching another repository's runs, to be read here.

Requests are never fetched, and a run is driven only in its home, so nothing runs a second time.
"""

from dataclasses import dataclass, replace
from pathlib import Path

from cyberined.errors import UsageError, suggest
from cyberined.git.notes import take_notes
from cyberined.git.repository import Repository
from cyberined.git.transport import Transport, remotes_of
from cyberined.model.ids import RunId
from cyberined.model.names import CLAIMS, LANES, PLAN_NOTES, RESULTS, RUNS, VERDICT_NOTES, escaped
from cyberined.model.run import Run
from cyberined.runs.index import read_runs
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
        known = await remotes_of(repo.git)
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
    def transport(self) -> Transport:
        git = replace(self.repo.git, timeout=_NETWORK_SECONDS, on_terminal=True)
        return Transport(git, self.name)

    async def fetch_run(self, run_id: RunId) -> None:
        # As a pattern, since a ref that is named outright must exist.
        runs = f"{RUNS}{run_id}*"
        await self.transport.fetch(f"+{runs}:{runs}", *await self._own_runs(runs))

    async def sync(self) -> list[RunId]:
        """The runs that are new or have changed."""
        repo, staging = self.repo, f"refs/cyberine/remotes/{escaped(self.name)}/notes/"
        before = await repo.refs(RUNS)
        await self.transport.fetch(
            *await self.transport.tracking_refspecs(),
            *(f"+{prefix}*:{prefix}*" for prefix in (RUNS, RESULTS, CLAIMS)),
            f"^{LANES}*",
            f"+{_NOTES}*:{staging}*",
            *await self._own_runs(RUNS),
        )
        for ref in (PLAN_NOTES, VERDICT_NOTES):
            await take_notes(repo, ref, staging + ref.removeprefix(_NOTES))
        changed = dict((await repo.refs(RUNS)).items() - before.items())
        if homes := {run.home for run in await read_runs(repo, changed) if isinstance(run, Run)}:
            self.remember(*homes)
        return sorted(RunId(ref.removeprefix(RUNS)) for ref in changed)

    async def _own_runs(self, pattern: str) -> list[str]:
        """Refspecs that keep a run of the same name from replacing one that was made here."""
        runs = await read_runs(self.repo, await self.repo.refs(pattern))
        own = [run.id for run in runs if not isinstance(run, Run) or run.home == self.repo.identity]
        return [f"^{ref}" for one in own for ref in (RUNS + one, CLAIMS + one, f"{RESULTS}{one}/*")]


def _record(repo: Repository, home: str) -> Path:
    return repo.git_dir / "cyberine" / "homes" / escaped(home)


def _recalled(repo: Repository, home: str) -> str | None:
    return _record(repo, home).read_text("utf-8") if _record(repo, home).exists() else None
