"""What goes through the git remote: an order or its outcome, as a commit.

The commit's tree holds the document, and its parents are the commits that the document names.
"""

from typing import Annotated, TypeVar

from pydantic import Field, ValidationError

from cyberined.errors import CyberineError
from cyberined.git.identity import Author
from cyberined.git.store import Store, with_file
from cyberined.model.base import Value
from cyberined.model.ids import Oid
from cyberined.model.orders import CheckOrder, Order, Ticket
from cyberined.model.outcomes import Check, Job
from cyberined.workers.temporal.messages import LogPiece

_DOCUMENT = "document.json"

Done = Annotated[Job | Check, Field(discriminator="kind")]


class Parcel(Value):
    order: Annotated[Order, Field(discriminator="kind")]
    author: Author

    def commits(self) -> list[Oid]:
        if isinstance(self.order, CheckOrder):
            return [self.order.commit]
        return [self.order.start, *filter(None, [self.order.partial])]


class Delivery(Value):
    ticket: Ticket
    outcome: Done
    results: dict[str, Oid]
    """All that the job left under `results/`, by name."""
    log: LogPiece | None

    def commits(self) -> list[Oid]:
        return list(self.results.values())


D = TypeVar("D", Parcel, Delivery)


async def pack(store: Store, document: Parcel | Delivery, title: str) -> Oid:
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
