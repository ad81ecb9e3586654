"""A run's steps and the user's messages, in the order in which they happened."""

import itertools
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, NamedTuple
from urllib.parse import unquote

from cyberined.git.repository import Repository
from cyberined.lazy import lazy_imports
from cyberined.model.engine import READ_ONLY_ROLES
from cyberined.model.names import RunId, escaped
from cyberined.model.run import Run
from cyberined.model.selection import MERGED
from cyberined.model.steps import CheckResult, JobResult, Record
from cyberined.model.work import Cause, Instruction
from cyberined.runs.journal import Journal
from cyberined.system.log import raw_log
from cyberined.workspace.pool import log_directory

with lazy_imports():  # every command imports this module, and few need the workers
    from cyberined.workers import progress

Kind = Literal["user", "agent", "check"]
FIRST_ATTEMPT = "first attempt"
REASONS: dict[Cause, str] = {
    "check": "repair",
    "merge": "repair of the merge",
    "dispute": "repair for a rival's tests",
    "review": "repair for the review",
    "hook": "repair for a commit hook",
    "ci": "repair for CI",
    "timeout": "more time",
    "lanes": "repair of the merged chunks",
    "conflict": "resolving a conflict",
    "status": "asked if it is done",
    "retry": "another try",
    "user": "your message",
}


class Part(NamedTuple):
    """A message of the user's, a call of an agent, or a check or another command."""

    kind: Kind
    step: str
    """The `LogLines.step` of its lines, which is unique in the run. It is empty for a message."""
    title: str
    instruction: Instruction | None = None
    job: JobResult | None = None
    """An agent's job, once that has ended."""
    check: CheckResult | None = None
    """A check's result, once that has ended."""


class Step(NamedTuple):
    """One call of an agent, or one run of a check."""

    label: str
    """Its name, with a number from the second step of that name on: `ann`, `ann.2`."""
    name: str
    started: datetime
    is_agent: bool
    job: JobResult | None = None
    """None for a check, and for a job whose agent has not started."""
    record: int | None = None
    """The place of its job among the run's records, once the job has ended."""
    reason: str = ""
    """Why an agent that edits has been called."""
    check: CheckResult | None = None


class _Labels:
    """Gives each step of a run a label of its own."""

    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._numbers = defaultdict[str, Iterator[int]](lambda: itertools.count(2))

    def next_for(self, name: str) -> str:
        label = name
        while label in self._taken:
            label = f"{name}.{next(self._numbers[name])}"
        self._taken.add(label)
        return label


def log_files(repo: Repository, run: RunId) -> dict[Path, str]:
    """Map a run's logs, oldest first, to the labels of their steps."""
    labels, paths = _Labels(), sorted(log_directory(repo, run).glob("*.log"))
    return {path: labels.next_for(_name_in(path)) for path in paths}


def _name_in(log: Path) -> str:
    return unquote(log.stem.partition("-")[2])


def _start_in(log: Path) -> datetime:
    return datetime.strptime(log.stem.partition("-")[0], "%Y%m%dT%H%M%S%f").replace(tzinfo=UTC)


async def read_steps(journal: Journal) -> list[Step]:
    """List the steps that have begun, oldest first, whether or not their logs are here."""
    states, records = await journal.states(), await journal.records()
    run, labels = states[-1], _Labels()
    before_record = {state.steps: state for state in states}
    jobs = _jobs(journal, records, before_record)
    competitors = run.work.contest.competitors() if run.work.contest else ()
    agents = {*competitors, *(step.name for step in jobs)}
    logged = defaultdict[str, list[Step]](list)
    for path in log_files(journal.repo, run.id):
        name = _name_in(path)
        is_agent = name in agents or raw_log(path).exists()
        logged[name].append(Step(labels.next_for(name), name, _start_in(path), is_agent))
    unlogged, has_logs = list[Step](), bool(logged)
    for step in jobs:
        # A job's log is opened just before the job starts.
        logs, at = _latest_log(logged, step.name, step.started)
        if at >= 0 and not logs[at].job:
            logs[at] = step._replace(label=logs[at].label, started=logs[at].started)
        else:
            unlogged.append(step._replace(label=labels.next_for(step.name)))
    recorded_at = {state.steps - 1: state.updated for state in reversed(states)}
    for number, record in enumerate(records):
        if not isinstance(check := record.outcome, CheckResult):
            continue
        logs, at = _latest_log(logged, check.name, recorded_at.get(number, run.updated))
        if at >= 0 and not logs[at].check:
            logs[at] = logs[at]._replace(check=check)
        elif not has_logs:  # a clone has none, and `gc` removes them
            label, started = labels.next_for(check.name), before_record.get(number, run).updated
            unlogged.append(Step(label, check.name, started, False, check=check))
    return sorted(itertools.chain(unlogged, *logged.values()), key=lambda step: step.started)


def _latest_log(
    logged: Mapping[str, list[Step]], name: str, moment: datetime
) -> tuple[list[Step], int]:
    """Return the logs of a step's name, and the place of the last that had begun by then, or -1."""
    logs = logged.get(unquote(escaped(name)), [])  # a file's name may cut the step's short
    return logs, bisect_right(logs, moment, key=lambda log: log.started) - 1


def _jobs(journal: Journal, records: Sequence[Record], before_record: dict[int, Run]) -> list[Step]:
    """List the jobs that are recorded or at work, oldest first, as steps with no label yet."""
    found: dict[tuple[datetime, str], tuple[JobResult, int | None]] = {}
    for step in progress.in_flight_steps(journal.repo, journal.run.id):
        if step.job:
            found[step.job.started, step.job.name] = step.job, None
    for at, record in enumerate(records):
        if isinstance(job := record.outcome, JobResult):
            found[job.started, job.name] = job, at
    steps, latest = [], dict[str, JobResult]()
    for job, number in (found[key] for key in sorted(found)):
        state = journal.run if number is None else before_record.get(number, journal.run)
        reason = _reason(job, latest.get(job.name), state)
        steps.append(Step("", job.name, job.started, True, job, number, reason))
        latest[job.name] = job
    return steps


def _reason(job: JobResult, previous: JobResult | None, run: Run) -> str:
    """Say why a job was called, given the last job of its name and the run's state at its end."""
    if job.role in READ_ONLY_ROLES:
        return ""
    if job.role == "mediate":
        return REASONS["conflict"]
    if (due := run.work.turn) and due.name in (job.name, MERGED):
        return REASONS[due.cause]
    if job.turn == 1 and job.role != "fix":
        return FIRST_ATTEMPT
    has_news = previous and set(job.told) - set(previous.told)
    return REASONS["user"] if has_news else "further turn"


async def read_conversation(journal: Journal) -> list[Part]:
    """List a run's steps, with each of the user's messages before the first agent that had it."""
    steps, given_at = await read_steps(journal), dict[str, datetime]()
    states = await journal.states()
    for state in states:
        for one in state.instructions:
            given_at.setdefault(one.id, state.updated)
    messages = defaultdict[int, list[Part]](list)
    has_choice = len(states[-1].work.candidates) > 1
    for one in states[-1].instructions:
        title = "your answer" if one.question else "your message"
        title += f" to {one.name}" if has_choice and one.name not in (None, MERGED) else ""
        place = _place_of(one, given_at[one.id], steps)
        messages[place].append(Part("user", "", title, instruction=one))
    parts, latest = list[Part](), dict[str, JobResult | None]()
    for place, step in enumerate(steps):
        title = _title(step, latest.get(step.name))
        job = None if step.record is None else step.job
        parts += messages[place]
        kind: Kind = "agent" if step.is_agent else "check"
        parts.append(Part(kind, step.label, title, job=job, check=step.check))
        latest[step.name] = step.job
    return parts + messages[len(steps)]


def _place_of(message: Instruction, given_at: datetime, steps: Sequence[Step]) -> int:
    """Find the first step whose agent had the message.

    Failing that, find the first agent that began after it: a job that is still being set up has
    no record, and earlier releases did not record what a job was told.
    """
    told = (at for at, step in enumerate(steps) if step.job and message.id in step.job.told)
    later = (at for at, step in enumerate(steps) if step.is_agent and step.started >= given_at)
    return next(itertools.chain(told, later), len(steps))


def _title(step: Step, previous: JobResult | None) -> str:
    if not (job := step.job):
        return step.name
    if not step.reason:
        return f"{job.name}: {job.engine}"
    goes_on = previous and previous.was_interrupted and previous.turn == job.turn
    who = job.name if job.role in ("mediate", "fix") else f"{job.name}, turn {job.turn}"
    return f"{who}: {step.reason}" + (", continued" if goes_on else "")
