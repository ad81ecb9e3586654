"""What needs the user, what has landed and what it cost, over all their repositories."""

import asyncio
import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

from cyberined.config.files import registered
from cyberined.errors import CyberineError
from cyberined.git.command import GitError
from cyberined.git.diff import Size, size
from cyberined.git.repository import Repository
from cyberined.model.base import FORMAT, now
from cyberined.model.pause import Pause
from cyberined.model.states import ACTIVE, NEEDS_THE_USER, State
from cyberined.runs.lookup import count_runs
from cyberined.runs.reports import RunSummary, summaries
from cyberined.system.files import state_home
from cyberined.system.tasks import all_of
from cyberined.workers.pauses import paused_engines

DEFAULT_PERIOD = timedelta(hours=24)
_WAITING: tuple[State, ...] = ("awaiting-decision", "ready", "failed")
_GITS_AT_ONCE = 8


class Entry(NamedTuple):
    repository: Path
    run: RunSummary
    command: str | None
    """The run's next command, in a form that works from the directory that was given."""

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
    """Those that landed, changed nothing or were cancelled in the period, latest first."""
    problems: list[str]
    """About repositories that could not be read."""
    waiting: list[Entry]
    """The items that their backlogs hold back. They need nothing of their own."""
    paused: list[Pause]

    @property
    def in_period(self) -> list[RunSummary]:
        runs = (one.run for one in (*self.needs_you, *self.in_progress, *self.ended, *self.waiting))
        return [run for run in runs if run.updated and run.updated >= self.since]

    @property
    def cost_usd(self) -> float | None:
        """The known cost of the runs that were active in the period."""
        costs = [run.cost_usd for run in self.in_period if run.cost_usd is not None]
        return sum(costs) if costs else None

    @property
    def cost_estimated(self) -> bool:
        return any(run.cost_estimated for run in self.in_period)

    @property
    def unpriced_jobs(self) -> int:
        return sum(run.unpriced_jobs for run in self.in_period)

    def to_json(self) -> dict[str, Any]:
        lists = ("needs_you", "in_progress", "waiting", "ended")
        others = ("left_out", "cost_usd", "cost_estimated", "unpriced_jobs", "problems")
        return {
            "format": FORMAT,
            "since": self.since.isoformat(),
            **{name: [one.to_json() for one in getattr(self, name)] for name in lists},
            **{name: getattr(self, name) for name in others},
            "paused": [pause.model_dump(mode="json") for pause in self.paused],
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


async def read_inbox(
    directory: Path, since: datetime | None, *, limit: int | None, mine: bool
) -> Inbox:
    since = since or now() - DEFAULT_PERIOD
    repos, problems = await repositories(directory)
    entries, left_out = list[Entry](), 0
    for repo in repos:
        try:
            runs, more = await _runs_of(repo, since, limit, mine=mine)
        except CyberineError as error:
            problems.append(f"{repo.root}: {error.in_full()}")
            continue
        is_here = repo is repos[0] and directory.resolve().is_relative_to(repo.root)
        entries += [Entry(repo.root, run, _command(run, repo, is_here=is_here)) for run in runs]
        left_out += more
    entries.sort(key=lambda one: one.run.updated or now(), reverse=True)
    needing = [one for one in entries if one.run.needs_the_user]
    waiting = [one for one in entries if one.run.standing == "waiting"]
    others = [
        one for one in entries if not (one.run.needs_the_user or one.run.standing == "waiting")
    ]
    decisions = {(one.repository, one.run.progress.decision) for one in entries if one.run.progress}

    def urgency(one: Entry) -> tuple[bool, bool, int, int]:
        is_best = (one.repository, one.run.id) in decisions
        pressing = NEEDS_THE_USER.index(one.run.standing)
        return not one.run.is_backlog, not is_best, pressing, one.run.stack_depth

    def place(one: Entry) -> tuple[bool, bool, int]:
        return not one.run.is_backlog, one.run.state == "queued", one.run.position or 0

    active = [one for one in others if one.run.active]
    return Inbox(
        since,
        sorted(needing, key=urgency),
        left_out,
        sorted(active, key=place),
        [one for one in others if not one.run.active],
        problems,
        waiting,
        pauses_of([one.run for one in active]),
    )


def pauses_of(runs: Sequence[RunSummary]) -> list[Pause]:
    """List what is paused on this machine, and whatever else the runs are paused for."""
    pauses = (*filter(None, (run.pause for run in runs)), *paused_engines())
    return list({(pause.engine, pause.kind): pause for pause in pauses}.values())


async def _runs_of(
    repo: Repository, since: datetime, limit: int | None, *, mine: bool
) -> tuple[list[RunSummary], int]:
    """List the period's runs and the open ones. Also count the open ones beyond the limit."""
    limit = None if mine else limit  # how many of those left out are the user's is not known
    runs = {run.id: run for run in await summaries(repo, since=since, mine=mine)}
    runs |= {run.id: run for run in await summaries(repo, states=ACTIVE, mine=mine)}
    left_out = 0
    for state in _WAITING:
        latest = await summaries(repo, limit, states=[state], mine=mine)
        runs |= {run.id: run for run in latest}
        if limit and len(latest) >= limit:
            shown = sum(run.state == state and not run.dropped for run in runs.values())
            left_out += await count_runs(repo, [state]) - shown
    return await with_sizes(repo, list(runs.values())), left_out


async def with_sizes(repo: Repository, runs: Sequence[RunSummary]) -> list[RunSummary]:
    """Measure the work of the runs that need the user, where their records do not say."""
    gits = asyncio.Semaphore(_GITS_AT_ONCE)

    async def measured(run: RunSummary) -> RunSummary:
        found: Size | None = None
        if run.needs_the_user and run.size is None and run.base and run.work:
            async with gits:
                with suppress(GitError):  # a clone may not have the work
                    found = await size(repo.git, run.base, run.work)
        return run.model_copy(update={"size": found}) if found else run

    return await all_of(map(measured, runs))


def _command(run: RunSummary, repo: Repository, *, is_here: bool) -> str | None:
    program, _, rest = (run.next or "").partition(" ")
    if is_here or program not in ("cyberine", "git"):
        return run.next
    home, root = Path.home(), repo.root
    is_below = root != home and root.is_relative_to(home)
    place = f"~/{shlex.quote(str(root.relative_to(home)))}" if is_below else shlex.quote(str(root))
    return f"git -C {place} {rest if program == 'git' else run.next}"
