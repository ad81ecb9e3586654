"""The messages between a driver and a worker, and the refs that carry them.

Temporal carries `WorkflowInput` and `Heartbeat`, which hold no prompt, file or key. The git remote
carries `StepRequest` and `StepResponse`, each as a commit under a ref: its tree holds the message,
and its parents are the commits that the message names.
"""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Annotated, NamedTuple, Self, TypeVar
from urllib.parse import unquote

from pydantic import ConfigDict, Field, ValidationError

from cyberined.engines.registry import login_for
from cyberined.errors import CyberineError
from cyberined.git.command import GitError
from cyberined.git.commits import Author
from cyberined.git.diff import Size
from cyberined.git.remote import RefUpdate, RetryingRemote
from cyberined.git.store import Store, with_files
from cyberined.model.base import FrozenModel, evolve
from cyberined.model.check_reply import CheckReply
from cyberined.model.names import STEP_INPUTS, STEP_OUTPUTS, Oid, RunId
from cyberined.model.steps import (
    CheckResult,
    CheckSpec,
    JobResult,
    JobSpec,
    StepId,
    StepSpec,
)
from cyberined.workspace.collect import pin

PROTOCOL = 4
"""The version of these messages. It is in each queue's name, so that two versions never meet."""

CHECKS, COMMANDS = "checks", "commands"
"""The capabilities that every worker has."""

# These values become file names on the other machine, so their form is checked.
WorkflowId = Annotated[RunId, Field(pattern=r"^[\w.-]+--[0-9a-f]{8}-[0-9a-f]{24}-\d+$")]
LogName = Annotated[str, Field(pattern=r"^\d{8}T\d{12}-[\w%-]+\.(log|raw|[\w-]+-service)$")]
_CommitId = Annotated[Oid, Field(pattern=r"^([0-9a-f]{40}|[0-9a-f]{64})$")]
_MESSAGE_FILE = "message.json"

StepResult = Annotated[JobResult | CheckResult, Field(discriminator="kind")]


class WorkflowInput(FrozenModel):
    step: WorkflowId
    request_commit: _CommitId
    project: Annotated[str, Field(pattern=r"^[a-z0-9-]+$")]
    capability: str
    seconds: float
    """The timeout of the setup and the work together."""
    heartbeat_timeout: float
    may_decline: bool = False
    """Whether a worker on which a job cannot start may leave it to another."""


class LogChunk(FrozenModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    name: LogName
    offset: Annotated[int, Field(ge=0)] = 0
    data: bytes


class CheckRequest(FrozenModel):
    """An agent's `cyberine check` that is waiting for its reply."""

    id: Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]
    commit: _CommitId


class Heartbeat(FrozenModel):
    worker: str
    started: datetime
    beat: int = 0
    log: LogChunk | None
    """None until the step has a worktree."""
    job: JobResult | None = None
    activity: str = ""
    size: Size | None = None
    delay: str = ""
    check_request: CheckRequest | None = None


def capability_for(spec: JobSpec) -> str:
    """Return the capability that a worker needs to run the job."""
    return COMMANDS if spec.command else login_for(spec.engine)


def checks_on(worker: str) -> str:
    """Return the capability that only this worker has, which routes a check to it."""
    return f"{CHECKS} on {worker}"


def queue_for(capability: str) -> str:
    return f"cyberine-{PROTOCOL}-{capability}"


class StepRequest(FrozenModel):
    spec: Annotated[StepSpec, Field(discriminator="kind")]
    author: Author

    def commits(self) -> list[Oid]:
        if isinstance(self.spec, CheckSpec):
            return [self.spec.commit]
        attached = self.spec.attached.commit if self.spec.attached else None
        prompts = filter(None, (self.spec.prompt, self.spec.follow_up))
        artifacts = dict.fromkeys(one.commit for prompt in prompts for one in prompt.artifacts)
        return [self.spec.start, *filter(None, [self.spec.partial, attached]), *artifacts]


class StepResponse(FrozenModel):
    step_id: StepId
    outcome: StepResult
    results: dict[str, Oid]
    """All that the job left under `results/`, by name."""
    logs: tuple[LogChunk, ...]
    notices: tuple[str, ...] = ()

    def commits(self) -> list[Oid]:
        return list(self.results.values())


class CheckResponse(FrozenModel):
    commit: Oid
    reply: CheckReply | None
    """None while the check runs."""

    def commits(self) -> list[Oid]:
        return [self.commit]


Message = TypeVar("Message", StepRequest, StepResponse, CheckResponse)


async def write_message(store: Store, message: Message, title: str) -> Oid:
    blob = await store.write_blob(message.model_dump_json().encode())
    tree = await with_files(store, None, {_MESSAGE_FILE: blob})
    parents = dict.fromkeys(message.commits())
    return await store.write_commit(tree, list(parents), f"{title}\n")


async def read_message(store: Store, kind: type[Message], commit: Oid) -> Message:
    try:
        files = await store.read_tree((await store.read_commit(commit)).tree)
        return kind.model_validate_json(await store.read_blob(files[_MESSAGE_FILE].oid))
    except (LookupError, ValidationError):
        raise CyberineError(
            f"the commit {commit[:12]} from `temporal.remote` cannot be read",
            hint="Drivers and workers need the same version of cyberine.",
        ) from None


class StepRefListing(NamedTuple):
    """Commits by the last part of their ref: a step's id, with a suffix for unused work."""

    requests: dict[str, Oid]
    responses: dict[str, Oid]


@dataclass(frozen=True)
class StepRefs:
    """The driver's access to one run's request and response refs in the remote."""

    git_remote: RetryingRemote
    run: RunId
    run_request: Oid

    @property
    def with_long_retry(self) -> Self:
        return replace(self, git_remote=self.git_remote.with_long_retry)

    def step(self, step_id: StepId) -> RunId:
        """Return the step's workflow id, which is the same for every driver of the run."""
        return RunId(f"{self._prefix}{step_id.key}-{step_id.repeat}")

    async def list_refs(self, step: str | None = None) -> StepRefListing:
        name = step or f"{self._prefix}*"
        refs = await self.git_remote.refs(STEP_INPUTS + name, STEP_OUTPUTS + name)
        requests, responses = (
            {ref.removeprefix(kind): oid for ref, oid in refs.items() if ref.startswith(kind)}
            for kind in (STEP_INPUTS, STEP_OUTPUTS)
        )
        return StepRefListing(requests, responses)

    async def push_history(self, base: Oid) -> None:
        """Push the base commit to a lasting ref, so that no request has to send it again."""
        try:
            await self.git_remote.put(STEP_INPUTS + self.git_remote.repo.identity, base)
        except GitError as error:
            if "shallow update not allowed" in error.output:
                error.hint = "This clone is shallow: run `git fetch --unshallow`, then try again."
            raise

    async def send(self, spec: StepSpec, author: Author) -> Oid:
        request = StepRequest(spec=spec, author=author)
        for commit in request.commits():
            await self.git_remote.transfer_lfs_files("push", commit)
        store = self.git_remote.repo.store
        commit = await write_message(store, request, f"Request for {spec.name}")
        await self.git_remote.put(STEP_INPUTS + self.step(spec.step_id), commit)
        return commit

    async def withdraw(self, step: str, request_commit: Oid) -> None:
        """Delete the request ref, after which no worker can deliver a response to it."""
        await self.git_remote.swap({STEP_INPUTS + step: RefUpdate(request_commit, None)})

    async def receive(self, name: str, commit: Oid) -> StepResponse:
        """Fetch a response and keep its commits under the run's `results/`. Safe to repeat."""
        repo = self.git_remote.repo
        await self.git_remote.fetch(STEP_OUTPUTS + name)
        response, pins = await read_message(repo.store, StepResponse, commit), {}
        for result_name, result in response.results.items():
            await self.git_remote.transfer_lfs_files("fetch", result)
            pins[result_name] = await pin(repo, self.run, unquote(result_name), result)
        if isinstance(job := response.outcome, JobResult) and job.ref:
            job = evolve(job, ref=pins[job.ref.rpartition("/")[2]])
        if isinstance(job, JobResult) and (output := job.build_output) and output.ref:
            job = evolve(job, build_output=evolve(output, ref=pins[output.ref.rpartition("/")[2]]))
        return evolve(response, outcome=job)

    async def delete_response(self, name: str, commit: Oid) -> None:
        with suppress(GitError):  # it is deleted again when the run ends
            await self.git_remote.swap({STEP_OUTPUTS + name: RefUpdate(commit, None)})

    async def delete_responses(self) -> None:
        for name, commit in (await self.list_refs()).responses.items():
            await self.delete_response(name, commit)

    @property
    def _prefix(self) -> str:
        # Repositories that share the remote may have runs of one name.
        identity = f"{self.git_remote.repo.identity} {self.run_request}"
        return f"{self.run}--{hashlib.sha256(identity.encode()).hexdigest()[:8]}-"
