"""What needs the user, what has landed and what it cost, over all their repositories."""

import os
import shlex
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple, Self

from cyberined.config.files import registered
from cyberined.errors import CyberineError
from cyberined.git.repository import Repository
from cyberined.model.base import FORMAT, now
from cyberined.model.pause import Pause
from cyberined.model.states import ACTIVE, NEEDS_THE_USER, State
from cyberined.runs.lookup import count_runs, list_runs
from cyberined.runs.periods import Cost, cost_since
from cyberined.runs.reports import RunSummary, own_runs, separate_unread, summarise
from cyberined.system.files import state_home
from cyberined.workers.pauses import paused_engines

DEFAULT_PERIOD = timedelta(hours=24)
_NEEDING_STATES: tuple[State, ...] = ("awaiting-decision", "ready", "failed")


class Entry(NamedTuple):
    repository: Path
    run: RunSummary
    command: str | None
    """The run's next command, in a form that works from the directory that was given."""

    @classmethod
    def of(cls, repo: Repository, run: RunSummary, *, is_here: bool) -> Self:
        """`is_here` says that a command in the user's directory would find this repository."""
        return cls(repo.root, run, run.next if is_here else _from_elsewhere(run.next, repo.root))

    def to_json(self) -> dict[str, Any]:
        return self.run.to_json() | {"repository": str(self.repository), "next": self.command}


class Inbox(NamedTuple):
    since: datetime
    needs_you: list[Entry]
    """However old, the most pressing first."""
    left_out: int
    """How many older runs need the user too."""
    in_progress: list[Entry]
    ended: list[Entry]
    """Those that landed or otherwise ended in the period, latest first."""
    problems: list[str]
    """About repositories that could not be read."""
    waiting: list[Entry]
    """The items that their backlogs hold back. They need nothing of their own."""
    paused: list[Pause]
    cost_usd: float | None
    """The known cost of the jobs that started in the period."""
    cost_estimated: bool
    unpriced_jobs: int
    labels: dict[Path, str]
    """The name to show for each repository."""

    @property
    def needs_you_total(self) -> int:
        return len(self.needs_you) + self.left_out

    @property
    def has_cost(self) -> bool:
        """Whether any job started in the period, be its cost known or not."""
        return self.cost_usd is not None or self.unpriced_jobs > 0

    @property
    def entries(self) -> list[Entry]:
        return [*self.needs_you, *self.in_progress, *self.ended, *self.waiting]

    @property
    def noted(self) -> list[Entry]:
        """The runs with notes, landings first. A backlog's notes are listed with its items."""
        noted = (one for one in self.entries if one.run.notes and not one.run.is_backlog)
        return sorted(noted, key=lambda one: one.run.standing != "landed")

    @property
    def backlogs(self) -> list[Entry]:
        """The backlogs that are in progress or have finished, and so do not need the user."""
        finished = (one for one in self.ended if one.run.standing == "finished")
        return [*(one for one in self.in_progress if one.run.is_backlog), *finished]

    @property
    def tasks_in_progress(self) -> list[Entry]:
        return [one for one in self.in_progress if not one.run.is_backlog]

    @property
    def landed(self) -> list[Entry]:
        """The period's landings, the doubtful ones first."""
        landed = (one for one in self.ended if one.run.standing == "landed")
        return sorted(landed, key=lambda one: not one.run.doubtful)

    @property
    def not_landed(self) -> list[Entry]:
        return [one for one in self.ended if one.run.standing not in ("landed", "finished")]

    def to_json(self) -> dict[str, Any]:
        lists = ("needs_you", "in_progress", "waiting", "ended")
        others = ("needs_you_total", "left_out", *Cost._fields, "problems")
        return {
            "format": FORMAT,
            "since": self.since.isoformat(),
            **{name: [one.to_json() for one in getattr(self, name)] for name in lists},
            **{name: getattr(self, name) for name in others},
            "paused": [pause.model_dump(mode="json") for pause in self.paused],
        }


def labels_of(roots: Iterable[Path]) -> dict[Path, str]:
    """Name each repository by the shortest end of its path that no other's path has."""
    ends = {root: [root.parts[-n:] for n in range(1, len(root.parts) + 1)] for root in roots}
    uses = Counter(end for own in ends.values() for end in own)
    return {
        root: str(Path(*next((end for end in own if uses[end] == 1), root.parts)))
        for root, own in ends.items()
    }


async def repositories(directory: Path) -> tuple[list[Repository], list[str]]:
    """Find the directory's repository, those registered, and those in which a job has run.

    Also describe each registered one that cannot be opened.
    """
    used = []
    for record in state_home().glob("*/repository"):
        with suppress(OSError):
            used.append(Path(os.fsdecode(record.read_bytes()).strip()))
    # The demo's repository, and a worker's copies, are not the user's.
    used = [path for path in used if not path.is_relative_to(state_home().resolve())]
    listed, found, problems = registered(), dict[Path, Repository](), []
    for path in dict.fromkeys((directory, *listed, *sorted(used))):
        if path.resolve() in found or path.resolve() / ".git" in found:
            continue
        repo = None
        with suppress(CyberineError):
            repo = await Repository.discover(path) if path.is_dir() else None
        if repo:
            found.setdefault(repo.git_dir, repo)
        elif path in listed:
            problems.append(f"{path} is registered, but no repository is there")
    return list(found.values()), problems


def repository_at(directory: Path, repos: Sequence[Repository]) -> Repository | None:
    """Return the directory's own, of those that `repositories` has found for it."""
    return repos[0] if repos and directory.resolve().is_relative_to(repos[0].root) else None


async def read_inbox(
    directory: Path, since: datetime | None, *, limit: int | None, mine: bool
) -> Inbox:
    since = (since or now() - DEFAULT_PERIOD).astimezone(UTC)
    repos, problems = await repositories(directory)
    here = repository_at(directory, repos)
    entries, left_out, costs = list[Entry](), 0, list[Cost]()
    for repo in repos:
        try:
            part = await _read_part(repo, since, limit, mine=mine)
        except CyberineError as error:
            problems.append(f"{repo.root}: {error.in_full()}")
            continue
        entries += [Entry.of(repo, run, is_here=repo is here) for run in part.runs]
        left_out += part.left_out
        costs.append(part.cost)
    entries.sort(key=lambda one: one.run.updated or now(), reverse=True)
    # Commits are dated to the second, so the first order settles the ties.
    entries.sort(key=lambda one: one.run.stopped or since, reverse=True)
    needing, waiting, active, ended = (list[Entry]() for _ in range(4))
    for one in entries:
        if one.run.needs_the_user:
            needing.append(one)
        elif one.run.standing == "waiting":
            waiting.append(one)
        elif one.run.active:
            active.append(one)
        elif one.run.stopped and one.run.stopped >= since:
            ended.append(one)
    decisions = {(one.repository, one.run.progress.decision) for one in entries if one.run.progress}

    def urgency(one: Entry) -> tuple[bool, bool, int, int]:
        releases_most = (one.repository, one.run.id) in decisions
        pressing = NEEDS_THE_USER.index(one.run.standing)
        return not one.run.is_backlog, not releases_most, pressing, one.run.stack_depth

    def place_in_queue(one: Entry) -> tuple[bool, bool, int]:
        return not one.run.is_backlog, one.run.state == "queued", one.run.position or 0

    return Inbox(
        since=since,
        needs_you=sorted(needing, key=urgency),
        left_out=left_out,
        in_progress=sorted(active, key=place_in_queue),
        ended=ended,
        problems=problems,
        waiting=waiting,
        paused=pauses_of([one.run for one in active]),
        labels=labels_of(repo.root for repo in repos),
        **Cost.total(costs)._asdict(),
    )


def pauses_of(runs: Sequence[RunSummary]) -> list[Pause]:
    """List what is paused on this machine, and whatever else the runs are paused for."""
    pauses = (*filter(None, (run.pause for run in runs)), *paused_engines())
    return list({(pause.engine, pause.kind): pause for pause in pauses}.values())


class _Part(NamedTuple):
    """What one repository adds to the inbox."""

    runs: list[RunSummary]
    left_out: int
    cost: Cost


async def _read_part(repo: Repository, since: datetime, limit: int | None, *, mine: bool) -> _Part:
    """Read the runs that have changed in the period, are active, or need the user."""
    limit = None if mine else limit  # only a run's record says whose it is
    listed = [*await list_runs(repo, since=since), *await list_runs(repo, states=ACTIVE)]
    is_cut = False
    for state in _NEEDING_STATES:
        latest = await list_runs(repo, limit, states=[state])
        listed += latest
        is_cut |= limit is not None and len(latest) >= limit
    unread, runs = await separate_unread(repo, list({run.id: run for run in listed}.values()))
    read = sum(run.state in _NEEDING_STATES for run in runs)
    left_out = max(0, await count_runs(repo, _NEEDING_STATES) - read) if is_cut else 0
    runs = await own_runs(repo, runs, is_part=True) if mine else runs
    cost = Cost.total([await cost_since(repo, run, since) for run in runs])
    return _Part([*unread, *await summarise(repo, runs)], left_out, cost)


def _from_elsewhere(command: str | None, root: Path) -> str | None:
    """Rewrite a command so that it works on the repository from any directory."""
    program, _, rest = (command or "").partition(" ")
    if program not in ("cyberine", "git"):
        return command
    home = Path.home()
    is_below = root != home and root.is_relative_to(home)
    place = f"~/{shlex.quote(str(root.relative_to(home)))}" if is_below else shlex.quote(str(root))
    return f"git -C {place} {rest if program == 'git' else command}"
