"""What readers are told: a run in summary and in full, and each engine's statistics."""

import asyncio
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from pathlib import Path
from statistics import median
from typing import Any, Literal, NamedTuple, Self

from pydantic import Field, field_serializer

from cyberined.git.commits import user_of
from cyberined.git.diff import Size
from cyberined.git.repository import Repository
from cyberined.model.base import FORMAT, FrozenModel, now
from cyberined.model.engine import Usage
from cyberined.model.evidence import Dispute, SuiteSummary
from cyberined.model.names import EDITS, FINAL, Oid, RunId
from cyberined.model.queue import in_order, latest_starts
from cyberined.model.run import (
    ACTIVE,
    AdmittedRun,
    DecidedRun,
    Instruction,
    LandedRun,
    Phase,
    Run,
    State,
)
from cyberined.model.selection import (
    SYNTHESIS,
    Analysis,
    Candidate,
    Cell,
    Contest,
    Decider,
    HoldReason,
    MergeState,
    NewTests,
    Review,
)
from cyberined.model.settings import Mode
from cyberined.model.steps import CheckResult, ChunkResult, JobResult, PlanResult
from cyberined.runs import archive
from cyberined.runs.journal import Journal
from cyberined.runs.liveness import driver_of, is_served
from cyberined.runs.lookup import (
    all_current,
    current,
    list_runs,
    of_broken_ref,
    requests_without_a_claim,
    unarchived_runs,
    unclaimed,
)
from cyberined.runs.next_step import NEEDS_THE_USER, Standing, next_command, standing_of, version_of
from cyberined.system.locks import Holder
from cyberined.text import one_line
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
    """The one command that moves it."""
    version: str | None = None
    """Changes with its result. A command's `if_version` takes it."""
    phase: Phase | None = None
    reason: str | None = None
    question: str | None = None
    finding: str | None = None
    """The start of a review that does not approve."""
    requester: str | None = None
    position: int | None = None
    """In the queue, from 1."""
    follows: str | None = None
    merge: MergeState | None = None
    winner: str | None = None
    base: Oid | None = None
    work: Oid | None = None
    """The furthest that the work came, whether or not it became the result."""
    size: Size | None = None
    """Of the work that leads, where that is known."""
    result: Oid | None = None
    landed: Oid | None = None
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
    request: Oid | None = None
    target: str | None = None
    driven: bool | None = None
    """Whether a process is driving it. None for a run that was fetched from a remote."""
    suspended: bool | None = None
    waiting_for: str | None = None
    driver: Holder | None = Field(default=None, exclude=True)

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
        return cls(id=run_id, state="queued", standing=standing, reason=reason, next=command)

    @property
    def exit_code(self) -> int:
        if self.state in ("failed", "cancelled"):
            return 1
        return 3 if self.state == "awaiting-decision" or self.held else 0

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
    """Of the result, or of the work that leads. None if the check gives no single tests."""
    worktrees: dict[str, Path] = Field(default_factory=dict)
    """By candidate, the worktrees that are kept for the user to edit."""
    decided_by: Decider | None = None
    explanation: str | None = None
    new_tests: NewTests | None = None
    analysis: Analysis | None = None
    review: Review | None = None
    not_reviewed: str | None = None
    instructions: tuple[Instruction, ...] = ()
    doubts: tuple[HoldReason, ...] = ()
    notices: tuple[str, ...] = ()
    issue: int | None = None
    plan: PlanResult | None = None
    chunks: tuple[ChunkResult, ...] = ()
    jobs: tuple[JobResult, ...] = ()
    checks: tuple[CheckResult, ...] = ()

    @property
    def usage(self) -> Usage:
        return Usage.of(self)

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
) -> list[RunSummary]:
    """List unclaimed requests, then runs that cannot be read, then the rest, newest first."""
    runs, requests = await asyncio.gather(
        list_runs(repo, None if mine else limit, since=since, states=states),
        requests_without_a_claim(repo),
    )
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
    if mine:
        readable = (await _own(repo, readable))[:limit]
    return [*queued, *unreadable.values(), *await summarise(repo, readable)]


async def _own(repo: Repository, runs: Sequence[Run]) -> list[Run]:
    """Keep those that git's user has asked for, whether as an author, a signer or on a forge."""
    user = await user_of(repo.git)
    names = {name.lower() for name in user or () if name}

    def is_own(run: Run) -> bool:
        if run.requester is None:  # as in the first release's runs
            return run.owner == repo.identity
        name, _, email = run.requester.lower().partition(" <")
        return (email.removesuffix(">") or name) in names

    return list(filter(is_own, runs))


async def summarise(repo: Repository, runs: Sequence[Run]) -> list[RunSummary]:
    positions = await _positions(repo, runs)
    return [
        RunSummary.model_validate(_fields_of(repo, run, positions), extra="ignore")
        for run in await all_current(repo, runs)
    ]


async def _positions(repo: Repository, shown: Sequence[Run]) -> dict[RunId, int]:
    """Work out the queue of each repository that has a queued run among those shown."""
    owners = {run.owner for run in shown if isinstance(run, AdmittedRun) and run.is_in_queue}
    runs = (
        [run for run in await unarchived_runs(repo) if isinstance(run, AdmittedRun)]
        if owners
        else []
    )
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
    fields = _fields_of(repo, run, await _positions(repo, [run]) if with_position else {}) | {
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
    return RunReport.model_validate(fields, extra="ignore")


async def _saved_edits(repo: Repository, run: Run) -> list[str]:
    saved = await repo.store.resolve(f"{EDITS}{run.id}/{FINAL}")
    return (
        [f"your edits from `cyberine shell {run.id}` are not part of the result"] if saved else []
    )


def _fields_of(repo: Repository, run: Run, positions: Mapping[RunId, int]) -> dict[str, object]:
    fields = dict(run) | {"phase": run.phase, "position": positions.get(run.id)}
    if isinstance(run, AdmittedRun):
        settings = run.config.settings
        fields |= {"target": run.config.target, "base": run.config.base, "check": settings.check}
        fields |= {"budget_usd": settings.limits.budget_usd, "manual": settings.manual}
        fields |= {"replaced_check": run.config.replaced_check, "priority": settings.priority}
        fields["issue"] = run.config.issue and run.config.issue.number
        if (work := run.leader) and work.files and run.work in (None, work.commit):
            fields["size"] = Size(work.files, work.added, work.removed)
        fields["summary"] = (run.leader and run.leader.summary) or None
        fields["attached"] = run.config.attached.paths if run.config.attached else ()
        fields["tests"] = run.leader and run.leader.tests
        fields["follows"] = run.config.follows and run.config.follows.id
    if isinstance(run, DecidedRun) and run.review and run.review.has_findings:
        fields["finding"] = one_line(run.review.text.rpartition("VERDICT:")[0] or run.review.text)
    is_local = run.owner == repo.identity
    driver = driver_of(repo, run.id) if is_local and (run.active or run.waiting_for) else None
    is_undriven = is_local and run.active and not driver
    is_new = run.state == "queued" and now() - run.updated < _DAEMON_STARTS_WITHIN
    standing = standing_of(run, is_stalled=is_undriven and not (is_new or is_served(repo)))
    fields |= {"standing": standing, "next": next_command(run, standing)}
    fields["version"] = version_of(run)
    if not is_local:
        return fields
    if is_undriven:
        fields["phase"] = "waiting for a slot" if standing == "queued" else None
    if driver and driver.is_suspended():
        fields["next"] = driver.continue_command
    return fields | {
        "driver": driver,
        "driven": run.active and driver is not None,
        "suspended": driver is not None and driver.is_suspended(),
        "waiting_for": run.waiting_for if driver else None,
    }


class EngineStats(NamedTuple):
    engine: str
    attempts: int
    pass_rate: float | None
    """Of the attempts in runs with a check."""
    win_rate: float | None
    """Of the attempts in contests that one of several competitors won."""
    undone: int
    median_seconds: float
    median_cost_usd: float | None


async def engine_stats(repo: Repository, limit: int | None = None) -> list[EngineStats]:
    attempts: defaultdict[str, list[tuple[AdmittedRun, Candidate]]] = defaultdict(list)
    for run in await list_runs(repo, limit):
        if isinstance(run, AdmittedRun) and not run.active:
            for candidate in run.candidates:
                if candidate.name != SYNTHESIS and not candidate.degraded:
                    attempts[candidate.engine].append((run, candidate))
    return [_stats_of(engine, attempts[engine]) for engine in sorted(attempts)]


def _stats_of(engine: str, attempts: Sequence[tuple[AdmittedRun, Candidate]]) -> EngineStats:
    decided = [(run, one) for run, one in attempts if isinstance(run, DecidedRun)]
    won = [run for run, one in decided if run.winner == one.name]
    costs = [one.cost_usd for _, one in attempts if one.cost_usd is not None]
    return EngineStats(
        engine,
        len(attempts),
        _share(one.eligible for run, one in attempts if run.config.settings.check),
        _share(
            run.winner == one.name
            for run, one in decided
            if run.winner not in (None, SYNTHESIS) and len(run.candidates) > 1
        ),
        sum(isinstance(run, LandedRun) and bool(run.undone) for run in won),
        median(one.seconds for _, one in attempts),
        median(costs) if costs else None,
    )


def _share(outcomes: Iterable[bool]) -> float | None:
    listed = list(outcomes)
    return sum(listed) / len(listed) if listed else None
