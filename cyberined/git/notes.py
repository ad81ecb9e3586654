"""Notes, written by compare-and-swap: parallel `git notes add` calls lose each other's work."""

from contextlib import suppress

from cyberined.git.command import ANY_EXIT
from cyberined.git.commits import is_ancestor
from cyberined.git.refs import RefBusyError
from cyberined.git.repository import Repository
from cyberined.git.store import Store, update_ref, with_files
from cyberined.model.names import Oid

_MAX_NOTES_IN_A_DIRECTORY = 64
_MAX_HISTORY = 100


async def write_note(store: Store, ref: str, oid: Oid, text: str) -> None:
    blob = await store.write_blob(text.encode())

    async def advance(tip: Oid | None) -> Oid:
        before = (await store.read_commit(tip)).tree if tip else None
        after = await with_files(store, before, {await _note_path(store, before, oid): blob})
        if tip and after == before:
            return tip
        return await store.write_commit(after, [tip] if tip else [], f"Note on {oid}\n")

    await update_ref(store, ref, advance)


async def _note_path(store: Store, tree: Oid | None, name: str) -> str:
    """Return a note's path. Git fans notes out as it likes, and joins two on one object."""
    entries = await store.read_tree(tree) if tree else {}
    directory, rest = name[:2], name[2:]
    if name in entries:
        return name
    if directory in entries:
        return f"{directory}/{await _note_path(store, entries[directory].oid, rest)}"
    return name if len(entries) < _MAX_NOTES_IN_A_DIRECTORY else f"{directory}/{rest}"


async def drop_history(repo: Repository, ref: str) -> None:
    """Replace a long history with one commit of the same notes, as `git gc` walks all of it."""
    tip = await repo.store.resolve(ref)
    if tip and await repo.git.text("rev-list", "-1", f"--skip={_MAX_HISTORY}", tip, "--"):
        tree = (await repo.store.read_commit(tip)).tree
        with suppress(RefBusyError):  # a note is being added, so this can wait for the next time
            await _replace(repo, ref, tip, await repo.store.write_commit(tree, [], "All notes\n"))


async def _replace(repo: Repository, ref: str, old: Oid | None, new: Oid) -> bool:
    """Move the ref to another history, and empty its reflog, which would keep the old one."""
    if not await repo.store.swap(ref, old, new):
        return False
    if (repo.git_dir / "reftable").is_dir():
        await repo.git.run("reflog", "expire", "--expire=all", ref, ok=ANY_EXIT)
    else:  # without git, which would leave the ref locked if it were killed
        (repo.git_dir / "logs" / ref).unlink(missing_ok=True)
    return True


async def merge_notes(repo: Repository, ref: str, fetched: str) -> None:
    """Add the notes of `fetched` to `ref`. Where both have one, the fetched one wins."""
    ours, theirs = await repo.store.resolve(ref), await repo.store.resolve(fetched)
    if theirs is None or ours == theirs:
        return
    is_behind = ours is None or await is_ancestor(repo.git, ours, theirs)
    if is_behind and await repo.store.swap(ref, ours, theirs):
        return
    have, want = await _notes_in(repo, ref), await _notes_in(repo, fetched)
    # The histories also part when the other side has dropped its own.
    if have.keys() <= want.keys() and await _replace(repo, ref, ours, theirs):
        return
    for commit, blob in want.items() - have.items():
        await write_note(
            repo.store, ref, commit, (await repo.store.read_blob(blob)).decode(errors="replace")
        )
    await drop_history(repo, ref)


async def _notes_in(repo: Repository, ref: str) -> dict[Oid, Oid]:
    listing = await repo.git.text(
        "ls-tree", "-r", "--full-tree", "--format=%(path) %(objectname)", ref
    )
    pairs = (line.replace("/", "").split() for line in listing.splitlines())
    return {Oid(commit): Oid(blob) for commit, blob in pairs}
