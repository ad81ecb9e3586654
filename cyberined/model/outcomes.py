"""What the steps of a run come to. Each is recorded once, and given back when the run resumes."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from cyberined.model.base import Value
from cyberined.model.decision import CheckStatus, Doubt
from cyberined.model.engine import UNAVAILABLE, Failure, Role, Usage
from cyberined.model.ids import Oid
from cyberined.model.plan import Plan
from cyberined.text import duration, last_lines, one_line


def _on(worker: str | None) -> str:
    return f" on {worker}" if worker else ""


class Job(Value):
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
    called: bool = True
    """False if no agent is known to have started, so that it adds nothing to the cost."""
    answer: str = ""
    failure: Failure | None = None
    usage: Usage = Usage()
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

    def summary(self) -> str:
        who = self.name if self.name == self.engine else f"{self.name}: {self.engine}"
        who += _on(self.worker)
        if self.failure:
            may_have_run = self.called or self.failure.kind == "other"
            fate = "did not finish" if may_have_run else "was not started"
            return f"{who} {fate}: {one_line(self.failure.detail)}"
        return f"{who} finished in {duration(self.seconds)}"


class Check(Value):
    kind: Literal["check"] = "check"
    name: str
    commit: Oid
    tree: Oid
    command: str
    status: CheckStatus
    exit_code: int | None = None
    output: str = ""
    """The end of it."""
    hint: str | None = None
    """What a failed check may have lacked, and the setting that would give it that."""
    rewritten: Oid | None = None
    """A commit of the tree as `setup` and the check left it, if they changed tracked files."""
    generated: tuple[str, ...] = ()
    """The ignored files that they made, and that do not look like build output."""
    seconds: float = 0
    worker: str | None = None

    @property
    def ok(self) -> bool:
        return self.status == "passed"

    @property
    def last_words(self) -> str:
        return one_line(last_lines(self.output, 3), 300) or "it printed nothing"

    def phrase(self) -> str:
        return {
            "passed": "the check passed",
            "failed": f"the check failed (exit {self.exit_code})",
            "timeout": "the check ran into its time limit",
            "not-found": f"the check's command was not found (exit {self.exit_code})",
            "setup-failed": "setup failed, so the check did not run",
        }[self.status]

    def summary(self) -> str:
        return f"{self.name}{_on(self.worker)}: {self.phrase()}"


class Merge(Value):
    kind: Literal["merge"] = "merge"
    name: str
    commit: Oid
    """With conflicts, it has two parents and holds git's markers."""
    conflicts: tuple[str, ...] = ()
    remaining: tuple[Oid, ...] = ()
    """What was still to be merged when the conflict arose."""

    @property
    def ok(self) -> bool:
        return True  # a conflict is as good an answer as any: the same commits would give it again

    def summary(self) -> str:
        return f"{self.name}: {'conflict' if self.conflicts else 'merged'}"


class Planned(Value):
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

    def summary(self) -> str:
        if self.planner is None:
            return f"plan: none came back, so one worker does the whole task: {self.fallback}"
        return f"plan ({self.planner}): chunks {len(self.plan.chunks)}, lanes {len(self.lanes)}"


class ChunkResult(Value):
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

    @property
    def ok(self) -> bool:
        return self.status in ("done", "empty")

    def summary(self) -> str:
        return f"chunk {self.id}: {self.status}" + (f": {self.detail}" if self.detail else "")


Outcome = Job | Check | Merge | Planned | ChunkResult


class Record(Value):
    key: str
    """Names the step and all that its outcome depends on."""
    attempt: int
    outcome: Annotated[Outcome, Field(discriminator="kind")]

    def stands(self, attempt: int) -> bool:
        """A success stands for good, and a failure until a person asks to try again."""
        outcome = self.outcome
        if isinstance(outcome, Job) and outcome.was_interrupted:
            return False
        if isinstance(outcome, Job) and outcome.was_unavailable:
            return True  # the next shift follows on from it
        return outcome.ok or self.attempt == attempt
