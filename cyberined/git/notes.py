"""Notes, written by compare-and-swap: parallel `git notes add` calls lose each other's work."""

from cyberined.git.store import Store, update_ref, with_file
from cyberined.model.ids import Oid

_MOST_NOTES_IN_A_FOLDER = 64


async def write_note(store: Store, ref: str, about: Oid, text: str) -> None:
    blob = await store.write_blob(text.encode())

    async def advance(tip: Oid | None) -> Oid:
        before = (await store.read_commit(tip)).tree if tip else None
        after = await with_file(store, before, await _place(store, before, about), blob)
        if tip and after == before:
            return tip
        return await store.write_commit(after, [tip] if tip else [], f"Note on {about}\n")

    await update_ref(store, ref, advance)


async def _place(store: Store, tree: Oid | None, name: str) -> list[str]:
    """Git fans notes out into two-digit folders as it likes, and joins two notes on one object."""
    entries = await store.read_tree(tree) if tree else {}
    folder, rest = name[:2], name[2:]
    if name in entries:
        return [name]
    if folder in entries:
        return [folder, *await _place(store, entries[folder].oid, rest)]
    return [name] if len(entries) < _MOST_NOTES_IN_A_FOLDER else [folder, rest]
