"""What a worker is asked to do. An order is plain data, so it says nothing of where it runs."""

import hashlib
import json
from typing import Any, Literal, Self

from pydantic import Field

from cyberined.model.base import Value, now
from cyberined.model.engine import INTERRUPTED, READ_ONLY_ROLES, Failure, Role
from cyberined.model.ids import Oid, RunId
from cyberined.model.outcomes import Job
from cyberined.model.settings import CommandEngineSettings, Settings


class Prompt(Value):
    text: str
    attachments: dict[str, str] = Field(default_factory=dict)
    """What is too large for the text, by file name."""
    answer_schema: dict[str, Any] | None = None

    def followed_by(self, more: "Prompt") -> "Prompt":
        return self.model_copy(update={"text": self.text + more.text})


class Setup(Value):
    command: str
    inputs: tuple[str, ...] | None
    timeout: float
    start: Oid | None = None
    """The run's start commit. Only what setup downloads for that is shared with other jobs."""

    @classmethod
    def of(cls, settings: Settings, start: Oid) -> Self | None:
        if settings.setup is None:
            return None
        return cls(
            command=settings.setup,
            inputs=settings.setup_inputs,
            timeout=settings.limits.check_timeout,
            start=start,
        )


def key_of(*inputs: object) -> str:
    return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:24]


class Ticket(Value):
    """Under which key, in which run, an outcome is to be recorded."""

    run: RunId
    key: str
    attempt: int = 1
    repeat: int = 0
    """How many outcomes the key has had, so that none of those is taken for this one."""


class JobOrder(Value):
    kind: Literal["job"] = "job"
    ticket: Ticket
    name: str
    role: Role
    engine: str
    command: CommandEngineSettings | None
    """The engine's definition, unless it is built in."""
    start: Oid
    partial: Oid | None = None
    """Unfinished work on top of `start`, to go on from."""
    prompt: Prompt
    message: str
    """For the commit that holds the agent's edits."""
    setup: Setup | None
    timeout: float
    lane: str | None = None
    chunk: str | None = None
    files: tuple[str, ...] = ()
    keep_worktree: bool = False
    commands: tuple[str, ...] = ()
    """What the agent is asked to run, such as the check."""
    has_rivals: bool = False
    """Whether other agents attempt the same task, whose work it must not see."""

    @property
    def read_only(self) -> bool:
        return self.role in READ_ONLY_ROLES

    def variables(self) -> dict[str, str]:
        about_chunk = {"CYBERINE_CHUNK": self.chunk or "", "CYBERINE_FILES": "\n".join(self.files)}
        return {"CYBERINE_ROLE": self.role, **(about_chunk if self.chunk else {})}

    def job(self, *, failure: Failure = INTERRUPTED, called: bool = True) -> Job:
        """The job as it stands before its agent has done anything."""
        return Job(
            name=self.name,
            role=self.role,
            engine=self.engine,
            chunk=self.chunk,
            start=self.start,
            started=now(),
            commit=self.partial,
            failure=failure,
            called=called,
        )


class CheckOrder(Value):
    kind: Literal["check"] = "check"
    ticket: Ticket
    name: str
    commit: Oid
    tree: Oid
    command: str
    setup: Setup | None
    timeout: float


Order = JobOrder | CheckOrder
