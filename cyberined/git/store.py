"""The narrow way to cyberine's own objects and refs, and what is built on it alone."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from cyberined.errors import CyberineError
from cyberined.model.names import Oid

FILE_MODE = 0o100644
TREE_MODE = 0o040000
_TIMEOUT_SECONDS = 15


class Entry(NamedTuple):
    mode: int
    oid: Oid


class Commit(NamedTuple):
    tree: Oid
    parents: tuple[Oid, ...]
    message: str
    time: int


class NoSuchObjectError(LookupError):
    """The object is missing, or is of another type."""


class RefBusyError(Exception):
    """The ref could not be written just now, most often because someone holds its lock."""


def broken_ref(ref: str) -> CyberineError:
    return CyberineError(f"{ref} is damaged", hint="`cyberine doctor` says how to repair it.")


class Store(Protocol):
    """Each write reaches the disk before it returns, so no ref outlasts what it points to."""

    async def resolve(self, ref: str) -> Oid | None: ...

    async def swap(self, ref: str, old: Oid | None, new: Oid) -> bool:
        """Move the ref if it is still at `old` (None: if it does not exist)."""

    async def read_commit(self, oid: Oid) -> Commit: ...

    async def read_tree(self, oid: Oid) -> dict[str, Entry]: ...

    async def read_blob(self, oid: Oid) -> bytes: ...

    async def write_commit(self, tree: Oid, parents: Sequence[Oid], message: str) -> Oid:
        """A commit in cyberine's own name, for its records."""

    async def write_tree(self, entries: Mapping[str, Entry]) -> Oid: ...

    async def write_blob(self, data: bytes) -> Oid: ...


async def update_ref(
    store: Store, ref: str, advance: Callable[[Oid | None], Awaitable[Oid]]
) -> Oid:
    """Compare-and-swap. `advance` decides afresh on each pass, as another writer may have won."""
    loop = asyncio.get_running_loop()
    deadline, pause = loop.time() + _TIMEOUT_SECONDS, 0.002
    while True:
        old = await store.resolve(ref)
        new = await advance(old)
        try:
            if new == old or await store.swap(ref, old, new):
                return new
            deadline = loop.time() + _TIMEOUT_SECONDS  # someone got through, so nothing is stuck
        except RefBusyError as busy:
            if loop.time() > deadline:
                raise CyberineError(
                    f"cannot write {ref}: {busy}",
                    hint="Check the disk. If a lock file is in the way and no git is running, "
                    "remove it. Then try again.",
                ) from None
        await asyncio.sleep(random.uniform(0, pause))
        pause = min(2 * pause, 0.2)


async def set_ref(store: Store, ref: str, new: Oid) -> None:
    async def advance(_: Oid | None) -> Oid:
        return new

    await update_ref(store, ref, advance)


async def create_ref(store: Store, ref: str, new: Oid) -> bool:
    """Say whether the ref now holds `new`: it does not if it held something else before."""

    async def advance(old: Oid | None) -> Oid:
        return old or new

    return await update_ref(store, ref, advance) == new


async def with_file(store: Store, tree: Oid | None, path: Sequence[str], blob: Oid) -> Oid:
    """The tree with one file added or replaced."""
    entries = await store.read_tree(tree) if tree else {}
    name, *below = path
    if below:
        inner = entries[name].oid if name in entries else None
        entries[name] = Entry(TREE_MODE, await with_file(store, inner, below, blob))
    else:
        entries[name] = Entry(FILE_MODE, blob)
    return await store.write_tree(entries)
