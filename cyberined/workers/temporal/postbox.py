"""A run's refs in the remote, as its driver uses them: orders go out, deliveries come back."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple, Self
from urllib.parse import unquote

from cyberined.git.command import GitError
from cyberined.git.ferry import Ferry, Move
from cyberined.git.identity import Author
from cyberined.model.ids import Oid, RunId
from cyberined.model.names import DELIVERIES, ORDERS
from cyberined.model.orders import Order, Ticket
from cyberined.model.outcomes import Job
from cyberined.workers.collection import pin
from cyberined.workers.temporal.parcels import Delivery, Parcel, pack, unpack


class Contents(NamedTuple):
    """Each by its ref's last part: a step's id, or more than that for work that was set aside."""

    orders: dict[str, Oid]
    deliveries: dict[str, Oid]


@dataclass(frozen=True)
class Postbox:
    ferry: Ferry
    run: RunId
    request: Oid

    @property
    def patient(self) -> Self:
        return replace(self, ferry=self.ferry.patient)

    def step(self, ticket: Ticket) -> RunId:
        """Any driver of the run comes to the same id, and so finds what an earlier one sent."""
        return RunId(f"{self._prefix}{ticket.key}-{ticket.repeat}")

    async def look(self, step: str | None = None) -> Contents:
        name = step or f"{self._prefix}*"
        refs = await self.ferry.refs(ORDERS + name, DELIVERIES + name)
        return Contents(
            *(
                {ref.removeprefix(kind): oid for ref, oid in refs.items() if ref.startswith(kind)}
                for kind in (ORDERS, DELIVERIES)
            )
        )

    async def lodge_history(self, base: Oid) -> None:
        """It stays there, so that no order has to bring it again."""
        try:
            await self.ferry.put(ORDERS + self.ferry.repo.identity, base)
        except GitError as error:
            if "shallow update not allowed" in error.said:
                error.hint = "This clone is shallow: run `git fetch --unshallow`, then try again."
            raise

    async def send(self, order: Order, author: Author) -> Oid:
        parcel = Parcel(order=order, author=author)
        for commit in parcel.commits():
            await self.ferry.carry_large_files("push", commit)
        commit = await pack(self.ferry.repo.store, parcel, f"Order for {order.name}")
        await self.ferry.put(ORDERS + self.step(order.ticket), commit)
        return commit

    async def withdraw(self, step: str, parcel: Oid) -> None:
        """Once the order's ref has gone, no worker can deliver an outcome for it."""
        await self.ferry.swap({ORDERS + step: Move(parcel, None)})

    async def receive(self, name: str, commit: Oid) -> Delivery:
        """Its results are kept under the run's `results/`. It can be received twice."""
        repo = self.ferry.repo
        await self.ferry.fetch(DELIVERIES + name)
        delivery, pins = await unpack(repo.store, Delivery, commit), {}
        for result_name, result in delivery.results.items():
            await self.ferry.carry_large_files("fetch", result)
            pins[result_name] = await pin(repo, self.run, unquote(result_name), result)
        if isinstance(job := delivery.outcome, Job) and job.ref:
            job = job.model_copy(update={"ref": pins[job.ref.rpartition("/")[2]]})
        return delivery.model_copy(update={"outcome": job})

    async def clear(self, name: str, commit: Oid) -> None:
        with suppress(GitError):  # the end of the run comes by again
            await self.ferry.swap({DELIVERIES + name: Move(commit, None)})

    async def empty(self) -> None:
        for name, commit in (await self.look()).deliveries.items():
            await self.clear(name, commit)

    @property
    def _prefix(self) -> str:
        # Repositories that share the remote may have runs of one name.
        digest = hashlib.sha256(f"{self.ferry.repo.identity} {self.request}".encode()).hexdigest()
        return f"{self.run}--{digest[:8]}-"
