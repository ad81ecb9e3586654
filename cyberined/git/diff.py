"""What differs between two trees, and trees made of part of that."""

import hashlib
import io
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from cyberined.git.command import ANY_EXIT, Git, newline_terminated, nul_terminated, temporary_index
from cyberined.git.commits import CYBERINE, commit_tree, object_format
from cyberined.model.names import Oid

ABSENT = "000000"
GITLINK = "160000"
REGULAR = "100644"
EXECUTABLE = "100755"
SYMLINK = "120000"
EMPTY_BLOBS = {digest(b"blob 0\0").hexdigest() for digest in (hashlib.sha1, hashlib.sha256)}


class Change(NamedTuple):
    path: str
    old_mode: str
    new_mode: str
    old: Oid
    new: Oid

    @property
    def added(self) -> bool:
        return self.old_mode == ABSENT

    @property
    def deleted(self) -> bool:
        return self.new_mode == ABSENT

    @property
    def index_entry(self) -> str:
        return f"{self.new_mode} {self.new}\t{self.path}"

    def undone(self) -> "Change":
        return Change(self.path, self.new_mode, self.old_mode, self.new, self.old)


class Size(NamedTuple):
    files: int
    added: int
    removed: int

    @classmethod
    def of_numstat(cls, listing: str) -> "Size":
        counts = re.findall(r"^(\d*)-?\t(\d*)-?\t", listing, re.MULTILINE)  # "-" for a binary file
        added, removed = (sum(int(pair[side] or 0) for pair in counts) for side in (0, 1))
        return cls(len(counts), added, removed)


async def changes(git: Git, old: Oid, new: Oid, globs: Sequence[str] = ("**",)) -> list[Change]:
    if not globs:
        return []
    pathspecs = (f":(top,glob){glob}" for glob in globs)
    options = ("-r", "-z", "--no-renames", "--ignore-submodules=none")
    return _parsed(await git.fields("diff-tree", *options, old, new, "--", *pathspecs))


async def paths_changed_by(git: Git, commits: Sequence[Oid]) -> set[str]:
    """List the paths in which any of the commits differs from its first parent."""
    options = ("--no-walk", "--stdin", "--first-parent", "-m", "--no-renames", "--name-only", "-z")
    quiet = ("--format=", "--no-notes", "--no-show-signature", "--no-relative")
    return set(await git.fields("log", *options, *quiet, stdin=newline_terminated(commits)))


async def net_edits(git: Git, commits: Collection[Oid]) -> dict[Oid, Counter[bytes]]:
    """Count for each commit the lines that it adds to its first parent, less those it removes.

    If that leaves nothing, as with a rename or a binary file, the files' entries stand for lines.
    """
    if not commits:
        return {}
    options = ("--stdin", "--always", "-r", "--raw", "-U0", "--no-renames", "--no-abbrev")
    marks = ("--diff-merges=first-parent", "--output-indicator-new=>", "--output-indicator-old=<")
    done = await git.run("diff-tree", *options, *marks, stdin=newline_terminated(commits))
    found = {commit: Counter[bytes]() for commit in commits}
    _, *parts = re.split(rb"(?m)^([0-9a-f]{40,64})$", done.stdout)
    for commit, diff in zip(parts[::2], parts[1::2], strict=True):
        edits = found[Oid(commit.decode())]
        for mark, line in re.findall(rb"(?m)^([<>])(.*\S)", diff):
            edits[line] += 1 if mark == b">" else -1
        entries = re.findall(rb"(?m)^:(\d+) (\d+) (\w+) (\w+) \w+(\t.*)", diff)
        for old_mode, new_mode, old, new, path in () if any(edits.values()) else entries:
            edits.update({new_mode + new + path: 1, old_mode + old + path: -1})
    return found


async def staged_changes(git: Git, commit: Oid, *, submodules: bool = False) -> list[Change]:
    """Return how the index differs from a commit. One that cannot be read does not differ."""
    ignoring = f"--ignore-submodules={'dirty' if submodules else 'all'}"
    options = ("--cached", "-z", "--no-renames", "--diff-filter=u", ignoring)
    return _parsed(await git.fields("diff-index", *options, commit, ok=ANY_EXIT))


def _parsed(fields: list[str]) -> list[Change]:
    found = []
    for header, path in zip(fields[::2], fields[1::2], strict=True):
        old_mode, new_mode, old_oid, new_oid, _ = header.lstrip(":").split()
        found.append(Change(path, old_mode, new_mode, Oid(old_oid), Oid(new_oid)))
    return found


async def files_matching(git: Git, commit: Oid, globs: Sequence[str]) -> list[Change]:
    """List the matching files as additions to the empty tree, because `ls-tree` takes no globs."""
    empty_tree = hashlib.new(object_format(commit), b"tree 0\0").hexdigest()
    return await changes(git, Oid(empty_tree), commit, globs)


async def with_changes(git: Git, base: Oid, wanted: Iterable[Change]) -> Oid:
    """Write the tree of `base` with the new side of each change."""
    async with temporary_index(git) as scratch:
        await scratch.run("read-tree", base)
        await scratch.set_index_entries(change.index_entry for change in wanted)
        return Oid(await scratch.text("write-tree"))


async def patch(git: Git, old: Oid, new: Oid, *options: str) -> bytes:
    return (await git.run("diff-tree", "-r", "-p", "-M", *options, old, new, "--")).stdout


async def size(git: Git, old: Oid, new: Oid) -> Size:
    return Size.of_numstat(await git.text("diff-tree", "-r", "-M", "--numstat", old, new))


async def read_file(git: Git, commit: Oid, path: str) -> bytes | None:
    return (await read_files(git, [(commit, path)]))[0]


async def read_small_file(git: Git, tree: Oid, path: str, max_bytes: int) -> bytes | None:
    """Read a file of a commit or a tree. Return None if there is none, or if it is too large."""
    if "\0" in path:
        return None
    length = await git.text("cat-file", "-s", f"{tree}:{path}", ok=ANY_EXIT)
    return await read_file(git, tree, path) if length and int(length) <= max_bytes else None


async def read_blob(git: Git, blob: Oid) -> bytes:
    """Read one side of a `Change`. One that is absent, or is a submodule, is empty."""
    if not blob.strip("0"):
        return b""
    if stored := git.read_object(blob):
        return stored[1] if stored[0] == "blob" else b""
    return (await git.run("cat-file", "blob", blob, ok=ANY_EXIT)).stdout


async def read_files(git: Git, wanted: Sequence[tuple[Oid, str]]) -> list[bytes | None]:
    names = [f"{commit}:{path}" for commit, path in wanted]
    reply = io.BytesIO(
        (await git.run("cat-file", "--batch", "-z", stdin=nul_terminated(names))).stdout
    )
    found: list[bytes | None] = []
    for name in names:
        if header := re.fullmatch(rb"\w+ (\w+) (\d+)\n", reply.readline()):
            content = reply.read(int(header[2]) + 1)[:-1]
            found.append(content if header[1] == b"blob" else None)
        else:  # the name again and "missing", over as many lines as the name has
            found.append(None)
            for _ in range(name.count("\n")):
                reply.readline()
    return found


async def read_matching(git: Git, commit: Oid, globs: Sequence[str]) -> list[tuple[Change, bytes]]:
    """Return each matching file with its content. A submodule's is empty."""
    files = await files_matching(git, commit, globs)
    contents = await read_files(git, [(commit, file.path) for file in files]) if files else []
    return [(file, content or b"") for file, content in zip(files, contents, strict=True)]


async def blob_sizes(git: Git, blobs: Iterable[Oid]) -> list[int]:
    wanted = newline_terminated(blobs)
    sizes = await git.text("cat-file", "--batch-check=%(objectsize)", stdin=wanted)
    return [int(size) for size in sizes.split()]


async def list_files(git: Git, commit: Oid) -> list[str]:
    return await git.fields("ls-tree", "-r", "-z", "--full-tree", "--name-only", commit)


async def symbolic_links(git: Git, commit: Oid) -> dict[str, str]:
    """Map the path of each link to what it holds."""
    listing = (await git.run("ls-tree", "-r", "-z", "--full-tree", commit)).stdout
    paths = list(map(os.fsdecode, re.findall(rb"\x00120000 blob \w+\t([^\0]*)", b"\0" + listing)))
    contents = await read_files(git, [(commit, path) for path in paths]) if paths else []
    return {path: os.fsdecode(text or b"") for path, text in zip(paths, contents, strict=True)}


async def store_blob(git: Git, data: bytes) -> Oid:
    return Oid(await git.text("hash-object", "-w", "--stdin", stdin=data))


async def reproducible_commit(git: Git, tree: Oid, parent: Oid) -> Oid:
    """Commit a tree only so that it can be compared. The same arguments give the same id."""
    dates = dict.fromkeys(("GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"), "@0 +0000")
    fixed = git.with_env(**CYBERINE.variables(), **dates)
    return await commit_tree(fixed, tree, [parent], "One side of a diff\n")


async def attribute_at(git: Git, commit: Oid, name: str, paths: Sequence[str]) -> dict[str, bool]:
    """Say whether a commit's attributes turn one on or off, for the paths for which they say."""
    if not paths:
        return {}
    files = await files_matching(git, commit, ["**/.gitattributes"])
    # Git 2.39 cannot read attributes from a commit, but it can from an index.
    async with temporary_index(git) as scratch:
        await scratch.set_index_entries(file.index_entry for file in files)
        options = ("--cached", "-z", "--stdin", name)
        said = await scratch.fields("check-attr", *options, stdin=nul_terminated(paths))
    values = zip(said[::3], said[2::3], strict=True)
    return {path: value in ("set", "true") for path, value in values if value != "unspecified"}


async def diff_text(git: Git, old: Oid, new: Oid, *options: str) -> str:
    """Return a diff for a reader rather than for `git apply`."""
    readable = git.with_config("core.quotePath=false")
    return (await patch(readable, old, new, *options)).decode(errors="replace")
