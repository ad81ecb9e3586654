"""The inputs and the results of a run's steps. All are plain data, wherever the step runs."""

import hashlib
import json
import re
from collections.abc import Sequence
from datetime import datetime
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field

from cyberined.model.artifacts import Artifact, StepArtifacts
from cyberined.model.base import FrozenModel, now, omitted_default
from cyberined.model.doubts import Doubt
from cyberined.model.engine import (
    INTERRUPTED,
    READ_ONLY_ROLES,
    UNAVAILABLE,
    Failure,
    Role,
    Session,
    Usage,
)
from cyberined.model.evidence import CheckStatus, CheckSummary, FailedTest, SuiteResults
from cyberined.model.items import BacklogPlan
from cyberined.model.names import Oid, RunId
from cyberined.model.plan import Plan
from cyberined.model.settings import CommandEngineSettings, Service, Settings
from cyberined.text import abbreviate_list, duration, first_and_last_lines, last_lines, one_line

NEW_TESTS_AT_START = "new-tests-at-start"


def _on(worker: str | None) -> str:
    return f" on {worker}" if worker else ""


def describe_call(name: str, engine: str, turn: int, worker: str | None = None) -> str:
    """Name a call of an agent for the timeline, as in "review: codex" or "claude (turn 2)"."""
    who = name if name == engine else f"{name}: {engine}"
    return who + _on(worker) + (f" (turn {turn})" if turn > 1 else "")


class BuildOutputKept(FrozenModel):
    """The files of a job that look like build output, and where they are kept until `gc`."""

    paths: tuple[str, ...]
    ref: str | None
    directory: str | None
    """On the machine that ran the job. It has what would cost too much in git."""

    def describe(self) -> str:
        places = " and in ".join(filter(None, (self.ref, self.directory)))
        return f"build output ({abbreviate_list(self.paths)}) is kept in {places}"


class JobResult(FrozenModel):
    kind: Literal["job"] = "job"
    name: str
    role: Role
    engine: str
    chunk: str | None = None
    start: Oid
    started: datetime
    seconds: float = 0
    commit: Oid | None = None
    """The agent's edits, as one commit on `start`. None if it made none."""
    ref: str | None = None
    left_out: tuple[str, ...] = ()
    """What is not in `commit`: what `ref` alone keeps, such as nested repositories."""
    merged: tuple[Oid, ...] = ()
    """The history that the agent merged, which `commit` has as further parents."""
    doubts: tuple[Doubt, ...] = ()
    """About secrets in its work, and about ignored or very large files."""
    build_output: BuildOutputKept | None = omitted_default(None)
    artifacts: StepArtifacts | None = omitted_default(None)
    called: bool = True
    """False if no agent is known to have started, so that it adds nothing to the cost."""
    answer: str = ""
    failure: Failure | None = None
    usage: Usage = Usage()
    """Of this job alone, even if it went on in a session."""
    denied: tuple[str, ...] = ()
    """The tool calls that the agent was not permitted."""
    turn: int = 1
    session: Session | None = None
    told: tuple[str, ...] = omitted_default(())
    """The ids of the user's instructions that its agent was given."""
    worker: str | None = None
    """Where it ran, if not on the driver's machine."""

    @property
    def ok(self) -> bool:
        return self.failure is None

    @property
    def was_unavailable(self) -> bool:
        return self.failure is not None and self.failure.kind in UNAVAILABLE

    @property
    def was_interrupted(self) -> bool:
        return self.failure is not None and self.failure.kind == "interrupted"

    @property
    def tip(self) -> Oid:
        return self.commit or self.start

    def describe(self) -> str:
        who = describe_call(self.name, self.engine, self.turn, self.worker)
        if self.failure:
            may_have_run = self.called or self.failure.kind == "other"
            verb = "did not finish" if may_have_run else "was not started"
            return f"{who} {verb}: {one_line(self.failure.detail)}"
        denials = f", and was denied {abbreviate_list(self.denied, 3)}" if self.denied else ""
        output = f"; its {self.build_output.describe()}" if self.build_output else ""
        return f"{who} finished in {duration(self.seconds)}{denials}{output}"


def unfinished_work(jobs: Sequence[JobResult]) -> dict[str, JobResult]:
    """Find, by name, the jobs that were cut off with edits, and that no later one has finished."""
    latest = {job.name: job for job in sorted(jobs, key=lambda job: job.started)}
    cut_off = (job for job in latest.values() if job.was_interrupted or job.was_unavailable)
    return {job.name: job for job in cut_off if job.commit}


class CheckResult(FrozenModel):
    kind: Literal["check"] = "check"
    name: str
    commit: Oid
    tree: Oid
    command: str
    status: CheckStatus
    exit_code: int | None = None
    output: str = ""
    """The end of the output."""
    hint: str | None = None
    """What a failed check may have lacked, and the setting that would give it that."""
    unreached: tuple[str, ...] = omitted_default(())
    """The machine's own services that a failed check wanted, and the sandbox kept from it."""
    rewritten: Oid | None = None
    """A commit of the tree as `setup` and the check left it, if they changed tracked files."""
    generated: tuple[str, ...] = ()
    """The untracked files that they made, and that do not look like build output."""
    artifacts: StepArtifacts | None = omitted_default(None)
    tests: SuiteResults | None = None
    """None if no test runner that reports single tests is known to have started."""
    files: tuple[str, ...] = ()
    """The test files, if only those were run."""
    flaky: tuple[FailedTest, ...] = ()
    """The tests that failed in an earlier check of the same tree."""
    is_recheck: bool = omitted_default(False)
    """Whether it ran again because an agent asked for that."""
    is_trial: bool = omitted_default(False)
    """Whether it ran only to learn more about another check, and so is not its tree's check."""
    seconds: float = 0
    worker: str | None = None

    @property
    def ok(self) -> bool:
        return self.status in ("passed", "known-failures")

    @property
    def fails_as_expected(self) -> bool:
        """Whether it shows that an author's new tests need the author's change."""
        return self.name == NEW_TESTS_AT_START and not self.ok

    @property
    def passes_every_test(self) -> bool:
        return self.status == "passed" and not self.failed_tests

    def failures_beyond(self, known: SuiteResults | None) -> list[FailedTest]:
        """List the tests that fail here and did not fail in the known results."""
        names = set(known.failed_names if known else ())
        return [test for test in self.failed_tests if test.name not in names]

    @property
    def failed_tests(self) -> tuple[FailedTest, ...]:
        return self.tests.failed if self.tests else ()

    @property
    def has_results(self) -> bool:
        return bool(self.tests and (self.tests.passed or self.tests.failed))

    @property
    def may_be_a_failed_build(self) -> bool:
        is_in_a_test = any(not test.is_load_error for test in self.failed_tests)
        return self.status in ("failed", "setup-failed") and not (is_in_a_test or self.unreached)

    def tail(self, lines: int = 3) -> str:
        """Name the tests that failed, or else quote the last lines of the output."""
        if names := [test.name for test in self.failed_tests]:
            return one_line(f"{abbreviate_list(names, 3)} failed", 300)
        if self.status == "setup-failed":
            return first_and_last_lines(self.output, lines)
        return one_line(last_lines(self.output, lines), 300) or "it printed nothing"

    @property
    def summary(self) -> CheckSummary:
        return CheckSummary(
            status=self.status, exit_code=self.exit_code, tail=self.tail(), hint=self.hint
        )

    def phrase(self) -> str:
        return self.summary.phrase()

    def describe(self) -> str:
        return f"{self.name}{_on(self.worker)}: {self.phrase()}"


def latest_check_of(checks: Sequence[CheckResult], tree: Oid) -> CheckResult | None:
    """Find the latest whole check of a tree."""
    whole = (one for one in reversed(checks) if not (one.files or one.is_trial))
    return next((one for one in whole if one.tree == tree), None)


class MergeResult(FrozenModel):
    kind: Literal["merge"] = "merge"
    name: str
    commit: Oid
    """With conflicts, it has two parents and holds git's markers."""
    conflicts: tuple[str, ...] = ()
    remaining: tuple[Oid, ...] = ()
    """What was still to be merged when the conflict arose."""

    @property
    def ok(self) -> bool:
        return True  # a conflict is replayed too, as the same commits would give it again

    def describe(self) -> str:
        return f"{self.name}: {'conflict' if self.conflicts else 'merged'}"


class PlanResult(FrozenModel):
    kind: Literal["plan"] = "plan"
    plan: Plan
    lanes: tuple[tuple[str, ...], ...]
    planner: str | None
    """The engine that made the plan, or "given"; None if there was no valid plan."""
    fallback: str | None = None
    """Why the planners that were asked before gave none."""

    @property
    def ok(self) -> bool:
        return True

    def to_document(self) -> dict[str, Any]:
        return self.model_dump(include={"planner", "fallback", "lanes"}) | self.plan.model_dump()

    def describe(self) -> str:
        if self.planner is None:
            return f"plan: none came back, so one worker does the whole task: {self.fallback}"
        return f"plan ({self.planner}): chunks {len(self.plan.chunks)}, lanes {len(self.lanes)}"


class ChunkResult(FrozenModel):
    kind: Literal["chunk"] = "chunk"
    id: str
    lane: str
    status: Literal["done", "empty", "failed", "skipped"]
    engine: str | None = None
    commit: Oid | None = None
    left_out: tuple[str, ...] = ()
    left_out_ref: str | None = None
    doubts: tuple[Doubt, ...] = ()
    detail: str | None = None
    summary: str = ""
    question: str | None = None

    @property
    def ok(self) -> bool:
        return self.status in ("done", "empty")

    def describe(self) -> str:
        if self.question:
            return f"chunk {self.id} asks: {one_line(self.question)}"
        return f"chunk {self.id}: {self.status}" + (f": {self.detail}" if self.detail else "")


StepResult = JobResult | CheckResult | MergeResult | PlanResult | ChunkResult | BacklogPlan


class Record(FrozenModel):
    key: str
    """Names the step and all that its outcome depends on."""
    attempt: int
    outcome: Annotated[StepResult, Field(discriminator="kind")]

    def is_valid_in(self, attempt: int) -> bool:
        """Say whether to replay it: a success always, a failure until the user tries again."""
        outcome = self.outcome
        if isinstance(outcome, JobResult) and outcome.was_interrupted:
            return False
        if isinstance(outcome, JobResult) and outcome.was_unavailable:
            return True  # the next engine follows on from it
        return outcome.ok or self.attempt == attempt


class Prompt(FrozenModel):
    text: str
    attachments: dict[str, str] = Field(default_factory=dict)
    """What is too large for the text, by file name."""
    artifacts: tuple[Artifact, ...] = omitted_default(())
    """What earlier steps have left that the agent is to see."""
    answer_schema: dict[str, Any] | None = None
    digest: str = ""
    """Of the values that it was rendered from. It is part of its job's key."""
    told: tuple[str, ...] = omitted_default(())
    """The ids of the user's instructions that it quotes. Of several parts, only the first does."""

    def followed_by(self, *more: "Prompt") -> "Prompt":
        parts = (self, *more)
        return Prompt(
            text="".join(part.text for part in parts),
            attachments={name: text for part in parts for name, text in part.attachments.items()},
            artifacts=tuple(one for part in parts for one in part.artifacts),
            answer_schema=self.answer_schema,
            digest=key_of(*(part.digest for part in parts)),
            told=self.told,
        )


class FollowUp(NamedTuple):
    """What to say to an engine that can go on in its session, in place of the whole prompt."""

    engine: str
    session: Session
    prompt: Prompt


class Setup(FrozenModel):
    """What makes a job ready: first `install` and the services, and then `setup`."""

    install: str | None = None
    command: str | None
    """The `setup` command."""
    inputs: tuple[str, ...] | None
    """Globs of the files that `setup` reads. None if it may read anything."""
    timeout: float
    start: Oid | None = None
    """The run's start commit. Only what is downloaded for that is shared with other jobs."""
    services: dict[str, Service] = Field(default_factory=dict)
    env: dict[str, str] = Field(default_factory=dict)
    teardown: str | None = None

    @property
    def texts(self) -> list[str]:
        """Every command and value, in which to look for the paths that a job needs."""
        services = (text for one in self.services.values() for text in (one.command, one.ready))
        texts = (self.install, self.command, self.teardown, *services, *self.env.values())
        return list(filter(None, texts))

    @property
    def fixed_ports(self) -> list[int]:
        return sorted(one.port for one in self.services.values() if isinstance(one.port, int))

    def ports_of_no_service(self) -> dict[int, str]:
        """Find the local ports that `env` spells out and no service has, each with its variable."""
        found: dict[int, str] = {}
        for name, value in self.env.items() if self.services else ():
            ports = re.findall(r"(?:localhost|127\.0\.0\.1|\[::1\]):(\d{1,5})\b", value)
            ports += re.findall(r"^\d{1,5}$", value) if name.upper().endswith("PORT") else []
            found |= {port: name for port in map(int, ports) if 0 < port < 2**16}
        return {port: name for port, name in found.items() if port not in self.fixed_ports}

    @classmethod
    def of(cls, settings: Settings, start: Oid) -> Self | None:
        if not (settings.setup or settings.teardown or settings.surroundings_key):
            return None
        return cls(
            install=settings.install,
            command=settings.setup,
            inputs=settings.setup_inputs,
            timeout=settings.limits.check_timeout,
            start=start,
            services=settings.services,
            env=settings.env,
            teardown=settings.teardown,
        )


class Incremental(FrozenModel):
    """How a step takes part in incremental builds."""

    trusted: Oid | None
    """It may start from the caches of a tree in this commit's history. None builds afresh."""
    objects_of: tuple[Oid, ...] = omitted_default(())
    """The object files that those caches lack may come from these commits' caches."""
    takes_build: bool = omitted_default(False)
    """Whether it may start from a CMake build too, as a whole check decides if it fails."""
    saves: bool = False
    """Whether its caches are stored, for the time when its own tree is trusted."""
    for_agent: bool = False
    """Whether restored directories are kept out of `git status`, which a check may be about."""


class Attached(FrozenModel):
    """The files that go with a task."""

    commit: Oid
    """The request, which holds them."""
    paths: tuple[str, ...]


UNUSED_SUFFIX = "-unused"
"""Ends the key of a worker's job that is never replayed, as it was stopped, lost or too late."""


def key_of(*inputs: object) -> str:
    return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:24]


class StepId(FrozenModel):
    """The run and the key under which a step's outcome is to be recorded."""

    run: RunId
    key: str
    attempt: int = 1
    repeat: int = 0
    """How many outcomes the key has had, so that none of those is taken for this one."""


def timeout_name(role: Role) -> Literal["timeout", "judge_timeout"]:
    """Name the limit on the time of a job in this role."""
    return "judge_timeout" if role in READ_ONLY_ROLES or role == "synthesize" else "timeout"


class JobSpec(FrozenModel):
    kind: Literal["job"] = "job"
    step_id: StepId
    name: str
    role: Role
    engine: str
    command: CommandEngineSettings | None
    """The engine's definition, unless it is built in."""
    start: Oid
    partial: Oid | None = None
    """Unfinished work on top of `start`, to go on from."""
    doubts: tuple[Doubt, ...] = omitted_default(())
    """About `partial`, if a call that was cut off has left it."""
    prompt: Prompt
    message: str
    """For the commit that holds the agent's edits."""
    setup: Setup | None
    timeout: float
    lane: str | None = None
    chunk: str | None = None
    files: tuple[str, ...] = ()
    turn: int = 1
    """Counts the agent's jobs on this piece of work."""
    session: Session | None = None
    """That of the same engine's previous turn."""
    follow_up: Prompt | None = None
    """What to say in place of `prompt` if the session can be continued."""
    keep_worktree: bool = False
    commands: tuple[str, ...] = ()
    """What the agent is asked to run, such as the check."""
    has_rivals: bool = False
    """Whether other agents attempt the same task, whose work it must not see."""
    attached: Attached | None = None
    max_cost_usd: float | None = None
    """What is left of the run's budget."""
    incremental: Incremental | None = None

    @property
    def read_only(self) -> bool:
        return self.role in READ_ONLY_ROLES

    @property
    def may_ask_for_check(self) -> bool:
        return bool(self.commands) and not self.read_only

    @property
    def timeout_setting(self) -> str:
        return f"limits.{timeout_name(self.role)}"

    def variables(self) -> dict[str, str]:
        about_chunk = {"CYBERINE_CHUNK": self.chunk or "", "CYBERINE_FILES": "\n".join(self.files)}
        always = {"CYBERINE_ROLE": self.role, "CYBERINE_TURN": str(self.turn)}
        return always | (about_chunk if self.chunk else {})

    def job(self, *, failure: Failure = INTERRUPTED, called: bool = True) -> JobResult:
        """Return the job's result as it is before its agent has done anything."""
        return JobResult(
            name=self.name,
            role=self.role,
            engine=self.engine,
            chunk=self.chunk,
            turn=self.turn,
            start=self.start,
            started=now(),
            commit=self.partial,
            doubts=self.doubts,
            told=self.prompt.told,
            failure=failure,
            called=called,
        )


class CheckSpec(FrozenModel):
    kind: Literal["check"] = "check"
    step_id: StepId
    name: str
    commit: Oid
    tree: Oid
    command: str
    setup: Setup | None
    timeout: float
    report: str | None = None
    """A glob of the JUnit XML files that the command writes."""
    is_baseline: bool = False
    """Whether it checks code that lacks the work.

    Such a check may hang, as the task may be to fix that. So it waits in a queue of its own.
    """
    keeps_artifacts: bool = False
    incremental: Incremental | None = None


StepSpec = JobSpec | CheckSpec
