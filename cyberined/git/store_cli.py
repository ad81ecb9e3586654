"""The store through the git CLI, for repositories that only git itself can read."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from cyberined.git.command import Git, GitError, KilledError, nul_terminated
from cyberined.git.commits import CYBERINE
from cyberined.git.crash_recovery import change_refs
from cyberined.git.store import TREE_MODE, Commit, Entry, NoSuchObjectError, RefBusyError
from cyberined.model.names import Oid


class CliStore:
    def __init__(self, git: Git, git_dir: Path | None = None) -> None:
        """Without `git_dir`, it cannot move refs."""
        self._git_dir = git_dir
        self._git = git.with_env(**CYBERINE.variables())

    async def resolve(self, ref: str) -> Oid | None:
        found = await self._git.text("rev-parse", "--verify", "--quiet", ref, ok=(0, 1))
        return Oid(found) if found else None

    async def swap(self, ref: str, old: Oid | None, new: Oid) -> bool:
        assert self._git_dir
        order = f"update {ref} {new} {old}\n" if old else f"create {ref} {new}\n"
        try:
            await change_refs(self._git, self._git_dir, order, [ref])
        except GitError as error:
            if (found := await self.resolve(ref)) != old:
                return isinstance(error, KilledError) and await self._got_through(new, found)
            raise RefBusyError(error.said) from None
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
            about, _, name = line.partition("\t")
            mode, _, inner = about.split()
            entries[name] = Entry(int(mode, 8), Oid(inner))
        return entries

    async def read_blob(self, oid: Oid) -> bytes:
        return await self._read(oid, "blob")

    async def write_commit(self, tree: Oid, parents: Sequence[Oid], message: str) -> Oid:
        links = (word for parent in parents for word in ("-p", parent))
        return Oid(await self._git.text("commit-tree", *links, tree, stdin=os.fsencode(message)))

    async def write_tree(self, entries: Mapping[str, Entry]) -> Oid:
        lines = (
            f"{mode:o} {'tree' if mode == TREE_MODE else 'blob'} {oid}\t{name}"
            for name, (mode, oid) in entries.items()
        )
        return Oid(await self._git.text("mktree", "-z", stdin=nul_terminated(lines)))

    async def write_blob(self, data: bytes) -> Oid:
        return Oid(await self._git.text("hash-object", "-w", "--stdin", stdin=data))

    async def _got_through(self, new: Oid, found: Oid | None) -> bool:
        """A killed git may have moved the ref first, and another writer may have built on that."""
        return bool(found and await self._git.succeeds("merge-base", "--is-ancestor", new, found))

    async def _read(self, oid: Oid, kind: str) -> bytes:
        reply = await self._git.run("cat-file", "--batch", stdin=f"{oid}\n".encode(), ok=(0, 128))
        about, _, content = reply.stdout.partition(b"\n")
        if reply.code or about.split()[1:2] != [kind.encode()]:  # git dies on a damaged object
            raise NoSuchObjectError(oid)
        return content[:-1]
