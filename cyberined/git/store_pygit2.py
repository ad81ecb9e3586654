"""The store in this process: several times faster than starting git.

There is no deleting here. To delete a packed ref, libgit2 rewrites `packed-refs` from a copy that
it read before locking, and so can destroy the user's branches.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import pygit2
from pygit2.enums import FileMode, ObjectType, RepositoryOpenFlag

from cyberined.git.command import Git
from cyberined.git.commits import CYBERINE
from cyberined.git.crash_recovery import writing_ref
from cyberined.git.refs import RefBusyError
from cyberined.git.store import Commit, Entry, NoSuchObjectError, Store, broken_ref
from cyberined.model.names import Oid
from cyberined.system.sharing import sharing_below

T = TypeVar("T", pygit2.Commit, pygit2.Tree, pygit2.Blob)


def open_store(git: Git, git_dir: Path) -> Store:
    """Open the fastest store that suits the repository."""
    try:
        # libgit2 ignores `core.sharedRepository`, so git must write where that is set.
        return (_Pygit2Reader if sharing_below(git_dir) else Pygit2Store)(git, git_dir)
    except pygit2.GitError:  # as with reftable or SHA-256
        return Store(git, git_dir)


class _Pygit2Reader(Store):
    _git_dir: Path

    def __init__(self, git: Git, git_dir: Path) -> None:
        super().__init__(git, git_dir)
        pygit2.settings.enable_fsync_gitdir(True)
        self._repo = pygit2.Repository(str(git_dir), RepositoryOpenFlag.NO_SEARCH)
        self._packs, self._packs_changed = git_dir / "objects" / "pack", 0

    async def resolve(self, ref: str) -> Oid | None:
        self._close_old_packs()
        # While git packs a ref, one look can miss both its loose and its packed form.
        return self._read_ref(ref) or self._read_ref(ref)

    async def read_commit(self, oid: Oid) -> Commit:
        commit = self._get(oid, pygit2.Commit)
        parents = tuple(Oid(str(parent)) for parent in commit.parent_ids)
        message = commit.raw_message.decode(errors="replace")
        return Commit(Oid(str(commit.tree_id)), parents, message, commit.commit_time)

    async def read_tree(self, oid: Oid) -> dict[str, Entry]:
        tree = self._get(oid, pygit2.Tree)
        return {str(item.name): Entry(item.filemode, Oid(str(item.id))) for item in tree}

    async def read_blob(self, oid: Oid) -> bytes:
        return self._get(oid, pygit2.Blob).data

    def read_object(self, oid: str) -> tuple[str, bytes] | None:
        """Return an object's type and content, or None where git might give another answer."""
        if len(oid) == pygit2.GIT_OID_HEXSZ and not self._has_replacements():
            with suppress(KeyError, ValueError, OSError, pygit2.GitError):
                kind, content = self._repo.odb.read(oid)
                return ObjectType(kind).name.lower(), content
        return None

    def _close_old_packs(self) -> None:
        """Close the packs once they have changed, as libgit2 never closes one that git deletes.

        A daemon would else keep a descriptor, and a copy of the history, for each `git gc`.
        """
        with suppress(OSError):
            before, self._packs_changed = self._packs_changed, self._packs.stat().st_mtime_ns
            if before != self._packs_changed:
                self._repo.free()  # it opens again what it needs

    def _has_replacements(self) -> bool:
        """Say whether `git replace` is in use, which libgit2 ignores."""
        return (self._git_dir / "refs/replace").exists() or self._has_packed_replacements

    @cached_property
    def _has_packed_replacements(self) -> bool:
        with suppress(FileNotFoundError):
            return b" refs/replace/" in (self._git_dir / "packed-refs").read_bytes()
        return False

    def _read_ref(self, ref: str) -> Oid | None:
        try:
            return Oid(str(self._repo.lookup_reference(ref).resolve().target))
        except (KeyError, ValueError, pygit2.GitError):
            return None

    def _get(self, oid: Oid, kind: type[T]) -> T:
        try:
            found = self._repo.get(oid)
        except pygit2.GitError:
            found = None
        if not isinstance(found, kind):
            raise NoSuchObjectError(oid)
        return found


class Pygit2Store(_Pygit2Reader):
    """Writes in this process too."""

    async def swap(self, ref: str, old: Oid | None, new: Oid) -> bool:
        try:
            with writing_ref(self._git_dir, ref), self._repo.transaction() as transaction:
                transaction.lock_ref(ref)
                if self._read_ref(ref) != old:
                    return False
                transaction.set_target(ref, new, message=CYBERINE.name)
        except (pygit2.GitError, OSError) as error:
            if old is None and (self._git_dir / ref).is_file() and not await self.resolve(ref):
                raise broken_ref(ref) from None
            raise RefBusyError(str(error)) from None
        return True

    async def write_commit(self, tree: Oid, parents: Sequence[Oid], message: str) -> Oid:
        signature = pygit2.Signature(*CYBERINE)
        with _as_os_error():
            oid = self._repo.create_commit(None, signature, signature, message, tree, list(parents))
        return Oid(str(oid))

    async def write_tree(self, entries: Mapping[str, Entry], base: Oid | None = None) -> Oid:
        # libgit2 reads the object of each entry that is inserted, but not those of the base.
        builder = self._repo.TreeBuilder(*([self._get(base, pygit2.Tree)] if base else []))
        for name, entry in entries.items():
            builder.insert(name, entry.oid, FileMode(entry.mode))
        with _as_os_error():
            return Oid(str(builder.write()))

    async def write_blob(self, data: bytes) -> Oid:
        with _as_os_error():
            return Oid(str(self._repo.create_blob(data)))


@contextmanager
def _as_os_error() -> Iterator[None]:
    """Turn libgit2's errors into `OSError`: it reports a full disk as either kind."""
    try:
        yield
    except pygit2.GitError as error:
        raise OSError(str(error)) from None
