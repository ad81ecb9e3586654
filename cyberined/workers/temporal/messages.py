"""What goes through Temporal: names, ids and news. No prompt, no file and no key."""

from datetime import datetime
from typing import Annotated

from pydantic import ConfigDict, Field

from cyberined.engines.registry import login_for
from cyberined.git.diff import Size
from cyberined.model.base import FrozenModel
from cyberined.model.names import Oid, RunId
from cyberined.model.steps import JobResult, JobSpec

PROTOCOL = 2
"""Part of each queue's name, so that a driver and a worker that differ in it never meet."""

CHECKS, COMMANDS = "checks", "commands"
"""What every worker offers."""

# These become names of files on the other machine.
WorkflowId = Annotated[RunId, Field(pattern=r"^[\w.-]+--[0-9a-f]{8}-[0-9a-f]{24}-\d+$")]
LogName = Annotated[str, Field(pattern=r"^\d{8}T\d{12}-[\w%-]+\.log$")]


class WorkflowInput(FrozenModel):
    step: WorkflowId
    parcel: Annotated[Oid, Field(pattern=r"^([0-9a-f]{40}|[0-9a-f]{64})$")]
    project: Annotated[str, Field(pattern=r"^[a-z0-9-]+$")]
    offer: str
    seconds: float
    """The longest that the setup and the work may take."""
    heartbeat_timeout: float
    may_decline: bool = False
    """Whether a worker on which a job cannot start may leave it to another."""


class LogPiece(FrozenModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    name: LogName
    offset: Annotated[int, Field(ge=0)] = 0
    data: bytes


class Heartbeat(FrozenModel):
    worker: str
    started: datetime
    beat: int = 0
    log: LogPiece | None
    """None until the step has a worktree."""
    job: JobResult | None = None
    activity: str = ""
    size: Size | None = None
    delay: str = ""


def offer_for(order: JobSpec) -> str:
    return COMMANDS if order.command else login_for(order.engine)


def checks_on(worker: str) -> str:
    """What that worker alone offers."""
    return f"{CHECKS} on {worker}"


def queue_for(offer: str) -> str:
    return f"cyberine-{PROTOCOL}-{offer}"
