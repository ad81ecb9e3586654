"""What readers are told: a run in summary and in full."""

import heapq
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, field_serializer

from cyberined.git.commits import user_of
from cyberined.git.diff import Size
from cyberined.git.repository import Repository
from cyberined.model.agent_answers import read_review
from cyberined.model.artifacts import Artifact
from cyberined.model.backlog_policy import shortfall_of
from cyberined.model.base import FORMAT, FrozenModel, now
from cyberined.model.doubts import Doubt, Review
from cyberined.model.engine import Usage
from cyberined.model.evidence import Dispute, SuiteSummary
from cyberined.model.items import ClosingReview
from cyberined.model.names import EDITS, FINAL, Oid, RunId
from cyberined.model.pause import Pause
from cyberined.model.policy import Action, actions, version_of
from cyberined.model.queue import in_order, latest_starts
from cyberined.model.run import Run
from cyberined.model.run_json import public_fields
from cyberined.model.selection import (
    Analysis,
    Candidate,
    Cell,
    Contest,
    Decider,
    NewTests,
)
from cyberined.model.settings import Mode
from cyberined.model.states import (
    ACTIVE,
    NEEDS_THE_USER,
    MergeState,
    Phase,
    Standing,
    State,
    Verb,
)
from cyberined.model.steps import CheckResult, ChunkResult, JobResult, PlanResult
from cyberined.model.wording import cause_of, landing_doubts, next_command
from cyberined.model.work import Instruction
from cyberined.runs import archive
from cyberined.runs.backlog_reports import (
    BacklogProgress,
    ItemSummary,
    links_of,
    may_start_again,
    view_of,
)
from cyberined.runs.backlogs import runs_named
from cyberined.runs.journal import Journal
from cyberined.runs.liveness import driver_of, is_served
from cyberined.runs.lookup import (
    Unreadable,
    all_current,
    current,
    list_runs,
    of_broken_ref,
    requests_without_a_claim,
    unarchived_runs,
    unclaimed,
)
from cyberined.runs.people import names_of
from cyberined.runs.periods import times_of
from cyberined.runs.sizes import sizes_of
from cyberined.system.locks import Holder
from cyberined.text import prose_of
from cyberined.workers.pauses import machine_pause, pause_before_start
from cyberined.workspace.pool import Pool

_DAEMON_STARTS_WITHIN = timedelta(seconds=10)


class RunSummary(FrozenModel):
    """A run as `status` lists it. An unclaimed request has only an id, a state and a reason."""

    format: int = FORMAT
    id: str
    title: str | None = None
    mode: Mode | None = None
    state: Literal[State, "unreadable"]
    standing: Standing
    """One word that tells apart what `state` does not, such as `landed` and `no changes`."""
    next: str | None = None
    """The one command to type next."""
    actions: tuple[Action, ...] = ()
    """All the commands that it accepts now, the advised one first."""
    version: str | None = None
    """Changes with its result. A command's `if_version` takes it."""
    phase: Phase | None = None
    reason: str | None = None
    cause: str | None = Field(default=None, exclude=True)
    """The reason without its advice."""
    question: str | None = None
    finding: str | None = None
    """The start of a review that does not approve."""
    notes: tuple[str, ...] = ()
    """What its agents say that the user must know. A backlog has those of its items."""
    artifacts: tuple[Artifact, ...] = ()
    requester: str | None = None
    stack_depth: int = Field(default=0, exclude=True)
    position: int | None = None
    """In the queue, from 1."""
    follows: str | None = None
    merge: MergeState | None = None
    winner: str | None = None
    base: Oid | None = None
    work: Oid | None = None
    """The latest commit of its work, whether or not that became the result."""
    size: Size | None = None
    """Of what has landed, or else of the work that `land` would take, where that is known."""
    result: Oid | None = None
    landed: Oid | None = None
    doubtful: str | None = None
    """Why its landing deserves a look: all that was accepted or skipped for it to land."""
    undone: Oid | None = None
    dropped: Oid | None = None
    pull_request: str | None = None
    held: bool = False
    forced: bool = False
    cost_usd: float | None = None
    cost_estimated: bool = False
    unpriced_jobs: int = 0
    created: datetime | None = None
    updated: datetime | None = None
    stopped: datetime | None = None
    """When it landed, was undone or otherwise came to rest. None while it is active."""
    request: Oid | None = None
    target: str | None = None
    driven: bool | None = None
    """Whether a process is driving it. None for a run that was fetched from a remote."""
    suspended: bool | None = None
    waiting_for: str | None = None
    pause: Pause | None = None
    """Why it cannot go on for now, and until when. It then goes on by itself."""
    driver: Holder | None = Field(default=None, exclude=True)
    backlog: str | None = None
    """The backlog that it is an item of."""
    stands_on: tuple[str, ...] = ()
    """The items whose work had not landed when it started on top of that."""
    waits_for: tuple[str, ...] = ()
    may_start_again: bool = False
    """Whether it has failed or given up, and its backlog may retry it. It then reads as waiting."""
    is_backlog: bool = False
    progress: BacklogProgress | None = None
    items: tuple[ItemSummary, ...] = ()
    """Of a backlog, in order."""

    @property
    def spent(self) -> "RunSummary | BacklogProgress":
        """The object with the run's whole cost. A backlog's own `cost_usd` leaves out its items."""
        return self.progress or self

    @property
    def dated(self) -> datetime | None:
        """The time that lists show for it: when it stopped, or else its latest event."""
        return self.stopped or self.updated

    @property
    def active(self) -> bool:
        return self.state in ACTIVE

    @property
    def needs_the_user(self) -> bool:
        return self.standing in NEEDS_THE_USER

    @field_serializer("size")
    def _size_by_name(self, size: Size | None) -> dict[str, int] | None:
        return size._asdict() if size else None

    @classmethod
    def of_request(cls, run_id: str, reason: str, *, is_stalled: bool) -> Self:
        """Describe a request that no daemon has claimed yet."""
        standing: Standing = "stalled" if is_stalled else "queued"
        command = f"cyberine {'resume' if is_stalled else 'wait'} {run_id}"
        verbs: tuple[Verb, ...] = ("resume", "cancel") if is_stalled else ("cancel",)
        return cls(
            id=run_id,
            state="queued",
            standing=standing,
            reason=reason,
            next=command,
            actions=tuple(Action(verb=verb) for verb in verbs),
        )

    @property
    def exit_code(self) -> int:
        if self.state in ("failed", "cancelled"):
            return 1
        is_stuck = self.state == "awaiting-decision" or self.standing == "waiting"
        return 3 if is_stuck or self.held else 0

    def to_json(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        return self.model_dump(mode="json")


class RunReport(RunSummary):
    """A run as `show` prints it."""

    input_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    summary: str | None = None
    """The last message of the agent whose work it is."""
    attached: tuple[str, ...] = ()
    """The paths of its attachments in the request's commit."""
    check: str | None = None
    replaced_check: str | None = None
    """The project's check, if the request put another in its place."""
    priority: int = 0
    budget_usd: float | None = None
    manual: bool = False
    contest: Contest | None = Field(default=None, exclude=True)
    candidates: tuple[Candidate, ...] = ()
    matrix: dict[str, dict[str, Cell]] = Field(default_factory=dict)
    disputes: tuple[Dispute, ...] = ()
    tests: SuiteSummary | None = None
    """Of the result, or else the best candidate. None if the check reports no single tests."""
    worktrees: dict[str, Path] = Field(default_factory=dict)
    """By candidate, the worktrees that are kept for the user to edit."""
    decided_by: Decider | None = None
    explanation: str | None = None
    new_tests: NewTests | None = None
    analysis: Analysis | None = None
    review: Review | None = None
    not_reviewed: str | None = None
    instructions: tuple[Instruction, ...] = ()
    doubts: tuple[Doubt, ...] = ()
    notices: tuple[str, ...] = ()
    issue: int | None = None
    plan: PlanResult | None = None
    chunks: tuple[ChunkResult, ...] = ()
    jobs: tuple[JobResult, ...] = ()
    checks: tuple[CheckResult, ...] = ()
    order: str | None = None
    """How a backlog's items were ordered: `planned`, `list` or `any`."""
    total_budget_usd: float | None = None
    closing_review: ClosingReview | None = None

    @property
    def usage(self) -> Usage:
        return Usage.of(self)

    @property
    def replaced_chunks(self) -> tuple[str, ...]:
        """The chunks of its plan whose work was left to competitors, as the swarm escalated.

        Competitors go on from the finished chunks if others failed, and else do the whole task.
        """
        if not (self.plan and self.contest):
            return ()
        return self.contest.unfinished_chunks or tuple(one.id for one in self.plan.plan.chunks)

    @property
    def denied(self) -> list[str]:
        """The tool calls that its agents were not permitted, each after its job's name."""
        return [f"{job.name}: {call}" for job in self.jobs for call in job.denied]

    def to_json(self) -> dict[str, Any]:
        of_steps = {"__all__": {"kind", "answer", "session", "tests"}}
        left_out: Any = {"plan": {"kind"}, **dict.fromkeys(("chunks", "jobs", "checks"), of_steps)}
        return self.model_dump(mode="json", exclude=left_out)


async def summaries(
    repo: Repository,
    limit: int | None = None,
    *,
    since: datetime | None = None,
    states: Collection[State] | None = None,
    mine: bool = False,
    brief: bool = False,
) -> list[RunSummary]:
    """List unclaimed requests, then runs that cannot be read, then the rest, newest first.

    With `brief`, a backlog stands for those of its items that wait, or have never started.
    """
    runs = await list_runs(repo, None if mine else limit, since=since, states=states)
    unread, readable = await separate_unread(repo, runs)
    if brief and limit and not mine and any(run.item for run in readable):
        # Items that are to be left out may have taken the places of other runs.
        others = await unarchived_runs(repo)
        readable = list({run.id: run for run in (*readable, *others)}.values())
    if mine:
        readable = await own_runs(repo, readable, is_part=bool(since or states))
    if brief:
        readable = await _with_backlogs_for_items(repo, readable, limit)
    elif mine:
        readable = readable[:limit]
    return [*unread, *await summarise(repo, readable)]


async def separate_unread(
    repo: Repository, runs: Sequence[Run | Unreadable]
) -> tuple[list[RunSummary], list[Run]]:
    """Summarise the unclaimed requests and the unreadable runs. Also return the other runs."""
    requests = await requests_without_a_claim(repo)
    unreadable = {
        run.id: RunSummary(
            id=run.id,
            state="unreadable",
            standing="unreadable",
            reason=run.reason,
            next="cyberine doctor",
        )
        for run in (*map(of_broken_ref, requests.broken), *runs)
        if not isinstance(run, Run)
    }
    queued = [
        RunSummary.of_request(one.run_id, one.in_full(), is_stalled=not is_served(repo))
        for one in (await unclaimed(repo) if requests.tips else ())
        if one.run_id not in unreadable
    ]
    readable = [run for run in runs if isinstance(run, Run) and run.id not in unreadable]
    return [*queued, *unreadable.values()], readable


async def _with_backlogs_for_items(
    repo: Repository, runs: Sequence[Run], limit: int | None
) -> list[Run]:
    """Keep the latest runs, less items that wait or never started, and add the items' backlogs."""

    def is_idle(run: Run) -> bool:
        return run.is_waiting or (not run.started and run.state in ("queued", "cancelled"))

    kept = [run for run in runs if not (run.item and is_idle(run))]
    kept = heapq.nlargest(limit or len(kept), kept, lambda run: run.updated)
    items = (*kept, *(run for run in runs if run.state == "queued"))
    names = {run.item.backlog for run in items if run.item} - {run.id for run in kept}
    kept += (await runs_named(repo, names)).values()
    kept.sort(key=lambda run: run.created, reverse=True)
    # Each backlog goes above its items, which are newer.
    first = {run.item.backlog: at for at, run in reversed(list(enumerate(kept))) if run.item}
    places = {run.id: (first.get(run.id, at), run.id not in first) for at, run in enumerate(kept)}
    return sorted(kept, key=lambda run: places[run.id])


async def own_runs(repo: Repository, runs: Sequence[Run], *, is_part: bool) -> list[Run]:
    """Keep the runs that git's user has asked for, as an author, a signer or on a forge.

    `is_part` says that the repository has other runs, which may link the user to a login.
    """
    user = await user_of(repo.git)
    own = [str(user), user.name] if user else []  # many people's name is their login
    names = await names_of(repo, [*runs, *(await unarchived_runs(repo) if is_part else ())], *own)

    def is_own(run: Run) -> bool:
        if run.requester is None:  # its request could not be read, or it was not recorded
            return run.owner == repo.identity
        return any(names[run.requester] == names[one] for one in own)

    return list(filter(is_own, runs))


async def summarise(repo: Repository, runs: Sequence[Run]) -> list[RunSummary]:
    positions, known = await _positions(repo, runs), {run.id: run for run in runs}
    runs = await all_current(repo, runs)
    from_git = await _fields_from_git(repo, runs)
    return [
        RunSummary.model_validate(
            await _fields_with_backlog(repo, run, positions, known) | from_git[run.id],
            extra="ignore",
        )
        for run in runs
    ]


async def _fields_from_git(repo: Repository, runs: Sequence[Run]) -> dict[RunId, dict[str, object]]:
    """Gather the fields that git has to be asked for, for all the runs at once."""
    times, sizes = await times_of(repo, runs), await sizes_of(repo, runs)
    return {run.id: {"stopped": times[run.id].stopped, "size": sizes[run.id]} for run in runs}


async def _fields_with_backlog(
    repo: Repository, run: Run, positions: Mapping[RunId, int], known: dict[RunId, Run]
) -> dict[str, object]:
    """Gather a run's fields, with those that follow from its backlog or from its items."""
    journal = await Journal.open(repo, run.id) if run.backlog else None
    if journal and (view := await view_of(journal, known)):
        whole = {"progress": view.progress, "items": view.items, "order": view.plan.order}
        notes = [f"{item.id}: {note}" for item in view.items for note in item.notes]
        return _fields_of(repo, view.run, positions) | whole | {"notes": notes}
    fields = _fields_of(repo, run, positions)
    if run.item and shortfall_of(run):
        known |= await runs_named(repo, {run.item.backlog} - known.keys())
        if may_start_again(run, known.get(run.item.backlog)):
            cause = cause_of(run, may_start_again=True)
            fields |= {"standing": "waiting", "may_start_again": True, "cause": cause}
            fields |= {"reason": cause, "next": f"cyberine wait {run.id}"}
    return fields


async def _positions(repo: Repository, shown: Sequence[Run]) -> dict[RunId, int]:
    """Work out the queue of each repository that has a queued run among those shown."""
    owners = {run.owner for run in shown if run.is_in_queue}
    runs = await unarchived_runs(repo) if owners else []
    positions: dict[RunId, int] = {}
    for owner in owners:
        own = [run for run in runs if run.owner == owner]
        order = in_order((run for run in own if run.is_in_queue), latest_starts(own))
        positions |= {run.id: number for number, run in enumerate(order, 1)}
    return positions


async def report(
    journal: Journal, run: Run | None = None, *, with_position: bool = False
) -> RunReport:
    """Report on the run as its target shows it now, or else in the state that is given."""
    repo, run = journal.repo, run or await current(journal.repo, journal.run)
    positions = await _positions(repo, [run]) if with_position else {}
    fields = await _fields_with_backlog(repo, run, positions, {}) | {
        "notices": (
            *run.notices,
            *await archive.notices(repo, run.id),
            *await _saved_edits(repo, run),
        ),
        "plan": await journal.plan(),
        "chunks": (await journal.chunks()).values(),
        "jobs": await journal.results(JobResult),
        "checks": await journal.results(CheckResult),
        "worktrees": {
            lease.lane: slot.worktree.path
            for slot, lease in Pool(repo).leases(run.id)
            if lease.kept_at and lease.lane
        },
    }
    fields |= (await _fields_from_git(repo, [run]))[run.id]
    return RunReport.model_validate(fields, extra="ignore")


async def _saved_edits(repo: Repository, run: Run) -> list[str]:
    saved = await repo.store.resolve(f"{EDITS}{run.id}/{FINAL}")
    return (
        [f"your edits from `cyberine shell {run.id}` are not part of the result"] if saved else []
    )


def _fields_of(repo: Repository, run: Run, positions: Mapping[RunId, int]) -> dict[str, object]:
    """Gather the fields that follow from a run's record, and from whether it has a driver."""
    fields = dict(run) | dict(run.usage) | dict(run.work) | public_fields(run)
    fields |= {"dropped": run.dropped, "notes": run.notes, "position": positions.get(run.id)}
    fields |= _about_the_request(run) if run.admitted else {}
    fields |= _about_the_result(run) if run.result else {}
    fields |= links_of(run) | {
        "cause": cause_of(run),
        "doubtful": landing_doubts(run),
        "stack_depth": run.stack_depth,
        "backlog": run.item and run.item.backlog,
        "is_backlog": run.backlog is not None,
        "closing_review": run.backlog and run.backlog.closing,
    }
    is_local = run.owner == repo.identity
    driver = driver_of(repo, run.id) if is_local and (run.active or run.waiting_for) else None
    is_undriven = is_local and run.active and not driver
    is_new = run.state == "queued" and now() - run.updated < _DAEMON_STARTS_WITHIN
    is_stalled = is_undriven and not (is_new or is_served(repo))
    offered = actions(run, is_stalled=is_stalled)
    fields |= {
        "standing": "stalled" if is_stalled else run.status.standing,
        "actions": offered,
        "next": next_command(run, offered, is_stalled=is_stalled),
        "version": version_of(run),
    }
    if not is_local:
        return fields
    if is_stalled:  # it accepts `land`, which skips the turns that are due
        fields["doubts"] = (*run.doubts, *(one for one in run.omissions if one.instructions))
    if is_undriven:
        fields["phase"] = "waiting for a slot" if fields["standing"] == "queued" else None
    if driver and driver.is_suspended():
        fields["next"] = driver.continue_command
    # A full disk keeps the driver from recording its own pause.
    pause = machine_pause(repo.git_dir) if run.active else None
    pause = pause or (run.pause if driver else pause_before_start(run) if run.active else None)
    if pause and not (driver and run.pause):
        fields["phase"] = "paused"
    return fields | {
        "pause": pause,
        "driver": driver,
        "driven": run.active and driver is not None,
        "suspended": driver is not None and driver.is_suspended(),
        "waiting_for": pause.awaited if pause else run.waiting_for if driver else None,
    }


def _about_the_request(run: Run) -> dict[str, object]:
    config, settings, work = run.config, run.config.settings, run.leader
    return {
        "target": config.target,
        "base": config.base,
        "check": settings.check,
        "replaced_check": config.replaced_check,
        "budget_usd": settings.limits.budget_usd,
        "total_budget_usd": settings.limits.total_budget_usd if config.is_backlog else None,
        "not_reviewed": settings.why_not_reviewed() if config.is_backlog else None,
        "manual": settings.manual,
        "priority": settings.priority,
        "issue": config.issue and config.issue.number,
        "attached": config.attached.paths if config.attached else (),
        "follows": config.follows and config.follows.id,
        "summary": (work and work.summary) or None,
        "tests": work and work.tests,
    }


def _about_the_result(run: Run) -> dict[str, object]:
    result, review = run.decided, run.decided.review
    answer = read_review(review.text) if review and review.has_findings else None
    return dict(result.choice) | {
        "not_reviewed": run.why_not_reviewed,
        "finding": prose_of(" ".join(answer.serious) or answer.findings) if answer else None,
    }
