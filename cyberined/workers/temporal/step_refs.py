"""What goes through the git remote: a step's request and its response, each a commit under a ref.

The commit's tree holds the document, and its parents are the commits that the document names.
"""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple, Self, TypeVar
from urllib.parse import unquote

from pydantic import Field, ValidationError

from cyberined.errors import CyberineError
from cyberined.git.command import GitError
from cyberined.git.commits import Author
from cyberined.git.remote import RefUpdate, RetryingRemote
from cyberined.git.store import Store, with_file
from cyberined.model.base import FrozenModel
from cyberined.model.names import DELIVERIES, ORDERS, Oid, RunId
from cyberined.model.steps import CheckResult, CheckSpec, JobResult, StepId, StepSpec
from cyberined.workers.temporal.messages import LogPiece
from cyberined.workspace.collect import pin

_DOCUMENT = "document.json"

Done = Annotated[JobResult | CheckResult, Field(discriminator="kind")]


class StepRequest(FrozenModel):
    order: Annotated[StepSpec, Field(discriminator="kind")]
    author: Author

    def commits(self) -> list[Oid]:
        if isinstance(self.order, CheckSpec):
            return [self.order.commit]
        return [self.order.start, *filter(None, [self.order.partial])]


class StepResponse(FrozenModel):
    ticket: StepId
    outcome: Done
    results: dict[str, Oid]
    """All that the job left under `results/`, by name."""
    log: LogPiece | None

    def commits(self) -> list[Oid]:
        return list(self.results.values())


D = TypeVar("D", StepRequest, StepResponse)


async def pack(store: Store, document: StepRequest | StepResponse, title: str) -> Oid:
    blob = await store.write_blob(document.model_dump_json().encode())
    tree = await with_file(store, None, [_DOCUMENT], blob)
    parents = dict.fromkeys(document.commits())
    return await store.write_commit(tree, list(parents), f"{title}\n")


async def unpack(store: Store, kind: type[D], commit: Oid) -> D:
    try:
        files = await store.read_tree((await store.read_commit(commit)).tree)
        return kind.model_validate_json(await store.read_blob(files[_DOCUMENT].oid))
    except (LookupError, ValidationError):
        raise CyberineError(
            f"the commit {commit[:12]} from `temporal.remote` cannot be read",
            hint="Drivers and workers need the same version of cyberine.",
        ) from None


class Contents(NamedTuple):
    """Each by its ref's last part: a step's id, or more than that for work that was set aside."""

    orders: dict[str, Oid]
    deliveries: dict[str, Oid]


@dataclass(frozen=True)
class StepRefs:
    git_remote: RetryingRemote
    run: RunId
    request: Oid

    @property
    def with_long_retry(self) -> Self:
        return replace(self, git_remote=self.git_remote.with_long_retry)

    def step(self, ticket: StepId) -> RunId:
        """Any driver of the run comes to the same id, and so finds what an earlier one sent."""
        return RunId(f"{self._prefix}{ticket.key}-{ticket.repeat}")

    async def look(self, step: str | None = None) -> Contents:
        name = step or f"{self._prefix}*"
        refs = await self.git_remote.refs(ORDERS + name, DELIVERIES + name)
        return Contents(
            *(
                {ref.removeprefix(kind): oid for ref, oid in refs.items() if ref.startswith(kind)}
                for kind in (ORDERS, DELIVERIES)
            )
        )

    async def lodge_history(self, base: Oid) -> None:
        """It stays there, so that no order has to bring it again."""
        try:
            await self.git_remote.put(ORDERS + self.git_remote.repo.identity, base)
        except GitError as error:
            if "shallow update not allowed" in error.output:
                error.hint = "This clone is shallow: run `git fetch --unshallow`, then try again."
            raise

    async def send(self, order: StepSpec, author: Author) -> Oid:
        parcel = StepRequest(order=order, author=author)
        for commit in parcel.commits():
            await self.git_remote.transfer_lfs_files("push", commit)
        commit = await pack(self.git_remote.repo.store, parcel, f"Order for {order.name}")
        await self.git_remote.put(ORDERS + self.step(order.ticket), commit)
        return commit

    async def withdraw(self, step: str, parcel: Oid) -> None:
        """Once the order's ref has gone, no worker can deliver an outcome for it."""
        await self.git_remote.swap({ORDERS + step: RefUpdate(parcel, None)})

    async def receive(self, name: str, commit: Oid) -> StepResponse:
        """Its results are kept under the run's `results/`. It can be received twice."""
        repo = self.git_remote.repo
        await self.git_remote.fetch(DELIVERIES + name)
        delivery, pins = await unpack(repo.store, StepResponse, commit), {}
        for result_name, result in delivery.results.items():
            await self.git_remote.transfer_lfs_files("fetch", result)
            pins[result_name] = await pin(repo, self.run, unquote(result_name), result)
        if isinstance(job := delivery.outcome, JobResult) and job.ref:
            job = job.model_copy(update={"ref": pins[job.ref.rpartition("/")[2]]})
        return delivery.model_copy(update={"outcome": job})

    async def clear(self, name: str, commit: Oid) -> None:
        with suppress(GitError):  # the end of the run comes by again
            await self.git_remote.swap({DELIVERIES + name: RefUpdate(commit, None)})

    async def empty(self) -> None:
        for name, commit in (await self.look()).deliveries.items():
            await self.clear(name, commit)

    @property
    def _prefix(self) -> str:
        # Repositories that share the remote may have runs of one name.
        digest = hashlib.sha256(
            f"{self.git_remote.repo.identity} {self.request}".encode()
        ).hexdigest()
        return f"{self.run}--{digest[:8]}-"
