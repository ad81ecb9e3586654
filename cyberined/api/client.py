"""The one way into cyberine: for the CLI, the daemon, the hooks and users' scripts."""

from collections.abc import AsyncIterator, Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Self

from cachetools import LRUCache

from cyberined.api.inbox import Entry, Inbox, read_inbox, repositories
from cyberined.api.logs import LogLines, read_logs
from cyberined.api.search import search
from cyberined.errors import UsageError
from cyberined.git.checkout import top_of, uncommitted
from cyberined.git.command import Git
from cyberined.git.commits import CYBERINE, user_of
from cyberined.git.diff import Size
from cyberined.git.repository import Repository
from cyberined.lazy import lazy_imports
from cyberined.model.names import SETTINGS_FILE, Oid, RunId
from cyberined.model.pause import Pause
from cyberined.model.request import Request
from cyberined.model.states import State
from cyberined.runs import archive, lessons, liveness, lookup, reports
from cyberined.runs.backlog_reports import ItemSummary
from cyberined.runs.conversation import Part, read_conversation
from cyberined.runs.journal import Event, Journal
from cyberined.runs.lessons import Lesson
from cyberined.runs.lookup import NoSuchRunError, NotClaimedError, find_run, run_for
from cyberined.runs.reports import RunReport, RunSummary
from cyberined.runs.stats import EngineStats, Outcomes, Stats, read_stats
from cyberined.system.locks import Holder
from cyberined.text import one_line

if TYPE_CHECKING:
    from cyberined.api.submit import Preview
    from cyberined.model.check_reply import CheckReply
    from cyberined.model.proposal import Proposal
    from cyberined.model.run_config import RunConfig

# These load the engines and the modes, which would double the time of `status`.
with lazy_imports():
    from cyberined.api import (
        adoption,
        backlogs,
        commands,
        crash_damage,
        diffs,
        doctor,
        installation,
        intake,
        maintenance,
        pushed_refs,
        remote,
        results,
        skill,
        submit,
    )
    from cyberined.api import check as checks
    from cyberined.api import shell as shells
    from cyberined.lifecycle import admit, backlog, requests
    from cyberined.model import task_files
    from cyberined.planning import propose
    from cyberined.workers import pauses, progress

__all__ = [
    "Client",
    "EngineStats",
    "Entry",
    "Event",
    "Inbox",
    "ItemSummary",
    "Lesson",
    "OnStart",
    "Outcomes",
    "Part",
    "Request",
    "RunReport",
    "RunSummary",
    "Stats",
]

OnStart = Callable[[str], None]
"""Is called with a run's id once the run exists, so that the caller can follow it."""

_MAX_OPEN_RUNS = 32


def _ignore(_: str) -> None:
    pass


class Client:
    """One repository's runs. Wherever a run is named, any unique start of its id will do."""

    def __init__(self, repo: Repository, directory: Path) -> None:
        self.repo, self._here = repo, Git(directory)
        self._open_runs: LRUCache[str, Journal] = LRUCache(_MAX_OPEN_RUNS)
        self._sizes: progress.DiffSizes | None = None

    @classmethod
    async def open(cls, directory: str | Path = ".") -> Self:
        """Find the repository of a directory, whose branch is then the default target."""
        path = Path(directory).absolute()
        return cls(await Repository.discover(path), path)

    # Reading. None of these changes a run or a branch.

    async def run_ids(self) -> list[str]:
        return await lookup.run_ids(self.repo)

    async def list_runs(
        self,
        limit: int | None = None,
        *,
        since: datetime | None = None,
        states: Collection[State] | None = None,
        mine: bool = False,
        brief: bool = False,
    ) -> list[RunSummary]:
        """List the runs, newest first. `limit` keeps those that were last active.

        With `brief`, a backlog stands for those of its items that wait, or have never started.
        """
        return await reports.summaries(
            self.repo, limit, since=since, states=states, mine=mine, brief=brief
        )

    async def count_runs(self) -> int:
        return await lookup.count_runs(self.repo)

    @classmethod
    async def open_all(cls, directory: str | Path = ".") -> list[Self]:
        """Open the repositories that `inbox` reads. The directory's own comes first."""
        path = Path(directory).absolute()
        repos, _ = await repositories(path)
        return [
            cls(repo, path if path.resolve().is_relative_to(repo.root) else repo.root)
            for repo in repos
        ]

    @staticmethod
    async def inbox(
        directory: str | Path = ".",
        *,
        since: datetime | None = None,
        limit: int | None = 20,
        mine: bool = False,
    ) -> Inbox:
        """List what needs the user in all their repositories, and what has ended in the last day.

        `limit` bounds the runs from before that which are listed, for each state and repository.
        """
        return await read_inbox(Path(directory).absolute(), since, limit=limit, mine=mine)

    @staticmethod
    async def search(text: str, directory: str | Path = ".", limit: int | None = 50) -> list[Entry]:
        """Find runs in all the user's repositories, archived ones too, the last active first.

        Each word must be in a run's id, task, notes or messages, in any case, or be the start of
        the commit that landed or undid it.
        """
        return await search(text, Path(directory).absolute(), limit)

    async def get(self, run: str | None = None, *, with_position: bool = False) -> RunReport:
        """Report on a run, by default the one that was last active.

        Its `position` takes reading the whole queue, and so is left out unless it is asked for.
        """
        try:
            return await reports.report(await self._read(run), with_position=with_position)
        except NotClaimedError as request:
            is_stalled = not self.is_served()
            return RunReport.of_request(request.run_id, request.in_full(), is_stalled=is_stalled)

    async def events(self, run: str, after: Event | None = None) -> list[Event]:
        """Return a run's timeline, oldest first."""
        return await (await self._read(run)).events(after.commit if after else None)

    async def latest_event(self, run: str) -> Event:
        journal = await self._read(run)
        commit = await self.repo.store.read_commit(journal.tip)
        return Event(journal.tip, commit.time, commit.message.strip())

    async def diff(
        self,
        run: str | None = None,
        name: str | None = None,
        *,
        turn: int | None = None,
        since: str | None = None,
    ) -> "diffs.Diff":
        """Return the diff of a run's result, or of a candidate, a chunk or a job.

        `turn` gives what that turn alone changed, and `since` what has changed since the `new` of
        an earlier diff. Both leave out what came from the target.
        """
        return await diffs.diff(await self._read(run), name, turn=turn, since=since)

    async def turns(self, run: str, name: str | None = None) -> "list[diffs.Turn]":
        """List the turns that made the result, or a candidate or a chunk, oldest first."""
        return await diffs.turns(await self._read(run), name)

    async def read_file(self, tree_ish: str, path: str) -> bytes | None:
        """Read a file from one side of a diff. Return None if it is missing, or over 10 MiB."""
        return await diffs.read_file(self.repo.git, tree_ish, path)

    async def diff_between(self, old: str, new: str) -> str:
        """Compare two sides of any diffs, with renames and without lines of context."""
        return await diffs.diff_between(self.repo.git, old, new)

    async def edited_candidates(self, run: str) -> dict[str, Size]:
        """Measure the candidates that the user has edited since they were last checked."""
        edited = await diffs.uncollected_edits(await self._read(run))
        return {name: edits.size for name, edits in edited.items()}

    async def conversation(self, run: str) -> list[Part]:
        """List a run's steps in order, with each message before the first agent that had it."""
        return await read_conversation(await self._read(run))

    async def logs(
        self, run: str, *, follow: bool = False, raw: bool = False
    ) -> AsyncIterator[LogLines]:
        """Yield what a run's agents and checks printed; with `follow`, while it is active.

        An agent's part reads as a conversation, or with `raw` is its CLI's own stream.
        """
        journal = await find_run(self.repo, run)
        if journal.is_local:
            logs = read_logs(journal, follow=follow, raw=raw)
        else:
            there = await remote.Remote.owner_of(self.repo, journal.run)
            logs = remote.read_logs(there, journal.run.id, follow=follow, raw=raw)
        async for lines in logs:
            yield lines

    async def artifact(self, run: str, name: str) -> bytes:
        """Read one of a run's artifacts, by a name such as `claude/shot.png`."""
        return (await results.read_artifacts(self.repo, (await self._read(run)).run, name))[name]

    async def save_artifacts(self, run: str, directory: Path | None = None) -> list[Path]:
        """Write a run's artifacts to files, and return their paths."""
        return await results.save_artifacts(self.repo, (await self._read(run)).run, directory)

    async def kept_refs(self, run: str) -> dict[str, Oid]:
        """Return the refs under which a run's work is kept."""
        return await (await self._read(run)).kept_refs()

    def agents(self) -> "list[progress.Progress]":
        """List the agents and checks that are at work."""
        return [step for step in progress.in_flight_steps(self.repo) if step.at_work]

    async def progress_of(self, run: str) -> "list[progress.Progress]":
        """List one run's agents and checks at work, each with the size of its diff so far."""
        self._sizes = self._sizes or progress.DiffSizes()
        return await progress.running_steps(self.repo, (await self._read(run)).run.id, self._sizes)

    def paused_engines(self) -> list[Pause]:
        return pauses.paused_engines()

    async def stats(self, *, since: datetime | None = None) -> list[EngineStats]:
        """Say how each engine has done."""
        return (await self.full_stats(since=since)).engines

    async def full_stats(self, *, since: datetime | None = None) -> Stats:
        """Say what came of the runs: in total, by requester and by engine.

        A remote target is fetched first, so that its latest reverts count.
        """
        return await read_stats(self.repo, since)

    async def lessons(self) -> list[Lesson]:
        """List what reviewers have told the authors of later tasks, the latest last."""
        return await lessons.read_lessons(self.repo.store)

    def driver_of(self, run_id: str) -> Holder | None:
        return liveness.driver_of(self.repo, RunId(run_id))

    async def user(self) -> str:
        """Name git's user, as the requester of their runs."""
        return one_line(str(await user_of(self._here) or CYBERINE))

    def is_served(self) -> bool:
        """Say whether a daemon is serving the repository."""
        return liveness.is_served(self.repo)

    async def has_uncommitted_changes(self) -> bool:
        """Say whether the checkout has changes, which no request would include."""
        # The settings file is read from the checkout, so it counts whether committed or not.
        changed = await uncommitted(self._here) if await top_of(self._here) else ()
        return bool(set(changed) - {SETTINGS_FILE})

    # Starting and steering runs

    async def run(
        self,
        request: Request | str,
        run_id: str | None = None,
        *,
        remote_name: str | None = None,
        on_start: OnStart = _ignore,
    ) -> RunReport:
        """Drive a new run in this process, or follow it in a remote, until it is not active."""
        request = Request(request) if isinstance(request, str) else request
        if remote_name is None:
            drafted = await submit.draft(self.repo, self._here, request, run_id)
            journal = await drafted.submit_and_drive(on_start)
            await archive.start_if_due(self.repo)
            return await self._report_at_rest(journal)
        there = await remote.Remote.named(self.repo, remote_name)
        queued = await remote.submit(there, self._here, request, run_id, needs_daemon=True)
        await remote.fetch_once_claimed(there, RunId(queued.id))
        on_start(queued.id)
        report = await self.wait(queued.id)
        return report.model_copy(update={"notices": (*queued.notices, *report.notices)})

    async def submit(
        self, request: Request | str, run_id: str | None = None, *, remote_name: str | None = None
    ) -> RunReport:
        """Queue a run for a daemon. Locally, one is started if none is serving."""
        request = Request(request) if isinstance(request, str) else request
        if remote_name is not None:
            there = await remote.Remote.named(self.repo, remote_name)
            return await remote.submit(there, self._here, request, run_id, needs_daemon=False)
        journal = await (await submit.draft(self.repo, self._here, request, run_id)).submit()
        notices = await intake.start_daemon(self.repo)
        warnings = await submit.warnings_of(journal.run)
        notices += [*journal.run.notices, *warnings]
        return (await reports.report(journal)).model_copy(update={"notices": tuple(notices)})

    async def submit_each(
        self,
        backlog: str,
        like: Request | None = None,
        *,
        source: str = "the backlog",
        name: str | None = None,
        file: Path | None = None,
        remote_name: str | None = None,
    ) -> "backlogs.Submitted":
        """Give a Markdown list as a backlog, whose items get the options of `like`.

        A list with the same `name`, or from the same `file`, updates that backlog.
        """
        request = backlogs.request_of(backlog, like or Request(source), source)
        there = None if remote_name is None else await remote.Remote.named(self.repo, remote_name)
        run_id = await backlogs.name_for(self.repo, self._here, request, name, file, there)
        return await backlogs.submit(self.repo, self._here, request, run_id, there)

    async def preview_each(
        self,
        backlog: str,
        like: Request | None = None,
        *,
        source: str = "the backlog",
        name: str | None = None,
        file: Path | None = None,
    ) -> "backlogs.OrderPreview":
        """Read and order a backlog without running it. Only its planner is called."""
        request = backlogs.request_of(backlog, like or Request(source), source)
        run_id = await backlogs.name_for(self.repo, self._here, request, name, file)
        return await backlogs.preview(await submit.draft(self.repo, self._here, request, run_id))

    async def submit_previewed(
        self, backlog: str, like: Request, shown: "backlogs.OrderPreview"
    ) -> "backlogs.Submitted":
        """Give a new backlog in the order from `preview_each`, with no further planner's call."""
        return await backlogs.submit_previewed(self.repo, self._here, backlog, like, shown)

    async def request_from_issue(self, number: int, like: Request | None = None) -> Request:
        """Make a request of an issue on the forge, with the options of `like`."""
        like = like or Request(f"Issue {number}")
        return await intake.request_from_issue(self.repo, self._here, number, like)

    async def validate(self, request: Request) -> None:
        """Raise `UsageError` if the request would be refused."""
        await submit.draft(self.repo, self._here, request, None)

    async def resolve(self, request: Request) -> "RunConfig":
        """Return the branch and the settings that a request would get. No agent is called."""
        return (await submit.draft(self.repo, self._here, request, None)).run.config

    async def preview(self, request: Request) -> "Preview":
        """Resolve a request's settings and plan, without running it."""
        return await submit.preview(await submit.draft(self.repo, self._here, request, None))

    async def check(
        self, command: str | None = None, on_progress: Callable[[str], None] = _ignore
    ) -> "CheckReply":
        """Check the working tree as a run checks a result, with `command` or the set check."""
        return await checks.check_working_tree(self.repo, self._here, command, on_progress)

    async def plan(
        self,
        text: str,
        like: Request | None = None,
        *,
        source: str = "the task",
        tag: str | None = None,
    ) -> "Proposal":
        """Make a backlog of a task, a specification or another tool's task file. Start no run.

        A planner gets the options of `like`. `tag` chooses among the lists of a `tasks.json`.
        """
        if converted := task_files.convert(text, source, tag):
            return converted
        request = replace(like, task=text) if like else Request(text)
        drafted = await submit.draft(self.repo, self._here, request, None)
        return await propose.propose(self.repo, drafted.run, request)

    async def wait(self, run: str, on_start: OnStart = _ignore) -> RunReport:
        """Wait until a run that someone else drives is no longer active."""
        journal = await liveness.wait_until_claimed(self.repo, run)
        on_start(journal.run.id)
        if journal.is_local:
            await liveness.wait_until_inactive(journal)
        else:
            await remote.follow(await remote.Remote.owner_of(self.repo, journal.run), journal)
        return await reports.report(journal)

    async def execute(self, command: "commands.Command", on_start: OnStart = _ignore) -> RunReport:
        """Carry out a command here, or in the remote that owns the run, and wait for its end.

        With the command's `bg`, a daemon goes on with the run. Locally, one is started if need be.
        """
        find = admit.find_or_claim if command.claims else find_run
        journal = await find(self.repo, command.run)
        giver = await self.user()
        journal = await command.subject(journal, giver) if journal.is_local else journal
        on_start(journal.run.id)
        if journal.is_local:
            await command.execute(journal, giver)
        else:
            there = await remote.Remote.owner_of(self.repo, journal.run)
            command = command.model_copy(update={"run": journal.run.id})
            journal = await remote.send(there, journal, command)
            if (await journal.refresh()).active and not command.bg:
                await remote.follow(there, journal)
        await journal.refresh()
        return await self._report_at_rest(journal)

    async def request_cancellation(self, run: str) -> None:
        """Ask a local run's driver to cancel it, without waiting for that."""
        await commands.Cancel(run=run).request(await find_run(self.repo, run), await self.user())

    async def apply(self, run: str) -> list[str]:
        """Put a result into the working tree, uncommitted, and return the paths that changed."""
        return await results.apply(await find_run(self.repo, run), self._here)

    async def shell(
        self,
        run: str,
        name: str | None,
        argv: Sequence[str],
        *,
        sandbox: bool = True,
        on_ready: "Callable[[shells.OpenShell], None]" = lambda _: None,
        on_port: Callable[[int, int], None] = lambda *_: None,
    ) -> "shells.ShellOutcome":
        """Run a program in a ready worktree of a result, a candidate or a chunk. Save its edits.

        `on_port` is given each port that opens in the shell's own network, and the machine's port
        that leads to it.
        """
        journal = await find_run(self.repo, run)
        return await shells.open_shell(journal, name, argv, on_ready, on_port, sandbox=sandbox)

    async def keep_edits(self, edits: "shells.Edits", on_start: OnStart = _ignore) -> RunReport:
        """Make a shell's edits part of the work, which is checked and then waits for the user."""
        on_start(edits.run)
        await shells.keep(journal := await find_run(self.repo, edits.run), edits)
        return await self._report_at_rest(journal)

    async def discard_edits(self, edits: "shells.Edits") -> str:
        """Leave a shell's edits out of later shells, and return the ref that still has them."""
        return await shells.discard(self.repo, edits)

    async def sync(self, remote_name: str | None = None) -> list[RunId]:
        """Fetch a remote's runs, results and notes, and return the runs that have changed."""
        return await (await remote.Remote.named(self.repo, remote_name)).sync()

    async def fetch_if_unknown(self, run: str | None) -> None:
        """Look for a run that is not known here in the remote that was last used."""
        try:
            await self._read(run)
        except NotClaimedError:
            pass
        except NoSuchRunError:
            if not (run and (there := remote.Remote.latest(self.repo))):
                raise
            await remote.fetch_by_prefix(there, run)
            with suppress(NotClaimedError):
                if (await self._read(run)).run.backlog:  # its progress is in its items
                    await there.sync()

    # Maintenance

    def init(self) -> AsyncIterator[str]:
        """Set the repository up, and yield a line on each part."""
        return installation.initialise(self.repo)

    def undo_init(self) -> AsyncIterator[str]:
        """Take back what `init` did, and yield a line on each part. Runs and notes stay."""
        return installation.undo(self.repo)

    async def set_upstream(self, remote_name: str | None) -> str:
        """Follow a remote, or with None stop that, and say what changes."""
        return await installation.follow(self.repo, remote_name)

    def adopt(self, *, force: bool = False) -> AsyncIterator[str]:
        """Make a mirror clone the owner of its runs, and yield a line on each part."""
        return adoption.adopt(self.repo, force=force)

    def gc(
        self, runs: Sequence[str], older_than: timedelta, *, unlanded: bool, dry_run: bool
    ) -> AsyncIterator[tuple[str, str]]:
        """Free space, and yield the kind and the name of each thing that is removed."""
        return maintenance.collect_garbage(
            self.repo, runs, older_than=older_than, unlanded=unlanded, dry_run=dry_run
        )

    @staticmethod
    def doctor(directory: Path, *, run_check: bool = True) -> "AsyncIterator[doctor.Finding]":
        """Test all that a run in the directory needs, a repository included."""
        return doctor.diagnose(directory, run_check=run_check)

    @staticmethod
    def install_skill() -> Iterator[str]:
        """Teach the user's Claude Code and Codex to call cyberine, and yield a line on each."""
        return skill.install()

    @staticmethod
    def uninstall_skill() -> Iterator[str]:
        return skill.uninstall()

    async def repair(self) -> None:
        """Finish or take back a landing that a crash interrupted."""
        await crash_damage.repair_interrupted(self.repo)

    async def remove_lessons(self, names: Sequence[str]) -> list[Lesson]:
        """Remove and return the lessons with these ids, and those from runs with these ids."""
        return await lessons.remove_lessons(self.repo.store, names)

    def unpause(self, engine: str) -> None:
        if not pauses.unpause(engine):
            raise UsageError(f"{engine} is not paused", hint="See `cyberine agents`.")

    async def ensure_daemon(self) -> Path | None:
        """Start a daemon that exits when idle, if none is serving, and return its log."""
        return await liveness.ensure_daemon(self.repo)

    # For the receive hooks and the daemon

    async def validate_push(self, refs: Mapping[str, Oid], push_options: list[str]) -> None:
        await requests.validate_push(self.repo, refs, push_options)

    async def run_id_for(self, request_ref: str, oid: Oid) -> RunId:
        """Name the run that a pushed request has or will get, or the backlog that it updates."""
        run_id, is_claimed = await run_for(self.repo, request_ref, oid)
        updated = (
            None if is_claimed else await requests.backlog_updated_by(self.repo, request_ref, oid)
        )
        return updated or run_id

    def reconciler(self, on_claim: Callable[[str], None]) -> "pushed_refs.Reconciler":
        return pushed_refs.Reconciler(self.repo, on_claim)

    async def _report_at_rest(self, journal: Journal) -> RunReport:
        """Report on a run that this process has driven, and have a daemon go on from there."""
        wakes_a_backlog = await backlog.wake_backlog(journal)
        goes_on = journal.run.active or journal.run.waits_on_a_forge or wakes_a_backlog
        started = await intake.start_daemon(self.repo) if journal.is_local and goes_on else []
        if started:  # or the report would call the run stalled
            await liveness.wait_until_served(journal)
        report = await reports.report(journal)
        return report.model_copy(update={"notices": (*report.notices, *started)})

    async def _read(self, run: str | None) -> Journal:
        """Open a run for reading. It stays open, so that following it reads each step once."""
        if journal := self._open_runs.get(run or ""):
            await journal.refresh()
            return journal
        journal = await find_run(self.repo, run)
        self._open_runs[journal.run.id] = journal
        return journal
