"""The store of cyberine's own objects and refs, as the git CLI provides it."""

import os
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from cyberined.errors import CyberineError
from cyberined.git.command import Git, GitError, KilledError, nul_terminated
from cyberined.git.commits import CYBERINE, is_ancestor
from cyberined.git.crash_recovery import change_refs
from cyberined.git.diff import store_blob
from cyberined.git.refs import RefBusyError, RefCache
from cyberined.model.names import Oid
from cyberined.system.tasks import Backoff

FILE_MODE = 0o100644
TREE_MODE = 0o040000
REF_TIMEOUT_SECONDS = 15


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


class StuckRefError(CyberineError):
    """The ref stayed locked or unwritable until the timeout."""


def broken_ref(ref: str) -> CyberineError:
    return CyberineError(f"{ref} is damaged", hint="`cyberine doctor` says how to repair it.")


class Store:
    """Reads and writes objects and refs. Each write is durable, so no ref outlasts its object.

    This class starts git for each call. Its subclasses do without, where libgit2 can stand in.
    """

    def __init__(self, git: Git, git_dir: Path | None = None) -> None:
        """Make a store. Without `git_dir`, it cannot move refs."""
        self._git_dir = git_dir
        self._resolved = RefCache[str](git_dir) if git_dir else None
        self._git = git.with_env(**CYBERINE.variables())

    async def resolve(self, ref: str) -> Oid | None:
        ask_git = partial(self._git.text, "rev-parse", "--verify", "--quiet", ref, ok=(0, 1))
        # A waiting driver polls its run's ref, which must not start a git each time.
        found = await (self._resolved.get(ref, ask_git) if self._resolved else ask_git())
        return Oid(found) if found else None

    async def swap(self, ref: str, old: Oid | None, new: Oid) -> bool:
        """Move the ref if it is still at `old` (None: if it does not exist)."""
        assert self._git_dir
        instruction = f"update {ref} {new} {old}\n" if old else f"create {ref} {new}\n"
        try:
            await change_refs(self._git, self._git_dir, instruction, [ref])
        except GitError as error:
            if (found := await self.resolve(ref)) != old:
                # A killed git may have moved the ref first, and another writer built on that.
                was_killed = isinstance(error, KilledError)
                return bool(was_killed and found and await is_ancestor(self._git, new, found))
            raise RefBusyError(error.output) from None
        return True

    async def read_commit(self, oid: Oid) -> Commit:
        head, _, message = (await self._read(oid, "commit")).partition(b"\n\n")
        lines = [line.split(" ") for line in head.decode(errors="replace").split("\n")]
        parents = tuple(Oid(words[1]) for words in lines if words[0] == "parent")
        time = next(int(words[-2]) for words in lines if words[0] == "committer")
        return Commit(Oid(lines[0][1]), parents, message.decode(errors="replace"), time)

    async def read_tree(self, oid: Oid) -> dict[str, Entry]:
        await self._read(oid, "tree")  # `ls-tree` does not tell a wrong type from other failures
        entries = {}
        for line in await self._git.fields("ls-tree", "-z", "--full-tree", oid):
            header, _, name = line.partition("\t")
            mode, _, inner = header.split()
            entries[name] = Entry(int(mode, 8), Oid(inner))
        return entries

    async def read_blob(self, oid: Oid) -> bytes:
        return await self._read(oid, "blob")

    async def write_commit(self, tree: Oid, parents: Sequence[Oid], message: str) -> Oid:
        """Write a commit in cyberine's own name, for its records."""
        links = (word for parent in parents for word in ("-p", parent))
        return Oid(await self._git.text("commit-tree", *links, tree, stdin=os.fsencode(message)))

    async def write_tree(self, entries: Mapping[str, Entry], base: Oid | None = None) -> Oid:
        """Write a tree of the entries, and of those in `base` that have other names."""
        entries = {**await self.read_tree(base), **entries} if base else entries
        lines = (
            f"{mode:o} {'tree' if mode == TREE_MODE else 'blob'} {oid}\t{name}"
            for name, (mode, oid) in entries.items()
        )
        return Oid(await self._git.text("mktree", "-z", stdin=nul_terminated(lines)))

    async def write_blob(self, data: bytes) -> Oid:
        return await store_blob(self._git, data)

    def read_object(self, oid: str) -> tuple[str, bytes] | None:
        """Return an object's type and content at once, or None if git must be asked."""
        return None

    async def _read(self, oid: Oid, kind: str) -> bytes:
        reply = await self._git.run("cat-file", "--batch", stdin=f"{oid}\n".encode(), ok=(0, 128))
        header, _, content = reply.stdout.partition(b"\n")
        if reply.code or header.split()[1:2] != [kind.encode()]:  # git dies on a damaged object
            raise NoSuchObjectError(oid)
        return content[:-1]


async def update_ref(
    store: Store,
    ref: str,
    advance: Callable[[Oid | None], Awaitable[Oid]],
    timeout: float = REF_TIMEOUT_SECONDS,
) -> Oid:
    """Update a ref by compare-and-swap. Each attempt calls `advance` with the current value."""
    retry = Backoff(timeout, 0.001, 0.15)
    while True:
        old = await store.resolve(ref)
        new = await advance(old)
        try:
            if new == old or await store.swap(ref, old, new):
                return new
            retry.extend(REF_TIMEOUT_SECONDS)  # another writer succeeded, so nothing is stuck
            await retry.wait()
        except RefBusyError as busy:
            if not await retry.wait():
                raise StuckRefError(
                    f"cannot write {ref}: {busy}",
                    hint="Check the disk. If a lock file is in the way and no git is running, "
                    "remove it. Then try again.",
                ) from None


async def set_ref(store: Store, ref: str, new: Oid) -> None:
    async def advance(_: Oid | None) -> Oid:
        return new

    await update_ref(store, ref, advance)


async def create_ref(store: Store, ref: str, new: Oid) -> bool:
    """Create a ref unless it exists, and say whether it now holds `new`."""

    async def advance(old: Oid | None) -> Oid:
        return old or new

    return await update_ref(store, ref, advance) == new


async def with_files(store: Store, tree: Oid | None, blobs: Mapping[str, Oid]) -> Oid:
    """Write the tree with files added or replaced, each given by its path."""
    entries, directories = {}, defaultdict[str, dict[str, Oid]](dict)
    for path, blob in blobs.items():
        name, _, below = path.partition("/")
        if below:
            directories[name][below] = blob
        else:
            entries[name] = Entry(FILE_MODE, blob)
    present = await store.read_tree(tree) if tree and directories else {}
    for name, files in directories.items():
        inner = present[name].oid if name in present else None
        entries[name] = Entry(TREE_MODE, await with_files(store, inner, files))
    return await store.write_tree(entries, tree)
