"""Lessons: what reviewers have found that the authors of later tasks should know.

A lesson is an agent's text. It is quoted to authors as advice, and no reviewer is shown it.
Only the latest few are kept, in a commit with no parent, so a removed one leaves no history.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from datetime import datetime

from pydantic import Field

from cyberined.errors import UsageError
from cyberined.git.store import NoSuchObjectError, Store, update_ref, with_files
from cyberined.model.base import FrozenModel, now
from cyberined.model.names import Oid, RunId
from cyberined.model.steps import key_of
from cyberined.text import one_line

LESSONS = "refs/cyberine/lessons"
MAX_LESSONS = 10
_MAX_OF_A_RUN = 3
"""So that one run, with all its reviews, cannot push out what the others have taught."""
_MAX_CHARACTERS = 400
_FILE = "lessons.json"


class Lesson(FrozenModel):
    id: str
    """Made from its text, so that the same lesson is kept once."""
    text: str
    run: RunId
    created: datetime = Field(default_factory=now)

    @classmethod
    def of(cls, text: str, run: RunId) -> "Lesson":
        line = one_line(text, _MAX_CHARACTERS)
        return cls(id=key_of(line.casefold().rstrip("."))[:6], text=line, run=run)


class _File(FrozenModel):
    lessons: list[Lesson]


def with_lessons(kept: Sequence[Lesson], new: Sequence[Lesson]) -> list[Lesson]:
    """Add lessons, the latest last. A lesson that another run repeats counts as new again."""
    lessons = list(kept)
    for lesson in new:
        of_its_run = [one.id for one in lessons if one.run == lesson.run]
        if lesson.id not in of_its_run and len(of_its_run) < _MAX_OF_A_RUN:
            lessons = [*(one for one in lessons if one.id != lesson.id), lesson]
    return lessons[-MAX_LESSONS:]


async def read_lessons(store: Store) -> list[Lesson]:
    return await _lessons_in(store, await store.resolve(LESSONS))


async def add_lessons(store: Store, run: RunId, texts: Sequence[str]) -> None:
    new = [Lesson.of(text, run) for text in texts]
    await _update(store, lambda kept: with_lessons(kept, new))


async def withdraw_lessons(store: Store, run: RunId, texts: Collection[str]) -> None:
    """Remove a run's lessons that have these texts."""
    named = {(run, Lesson.of(text, run).id) for text in texts}
    await _update(store, lambda kept: [one for one in kept if (one.run, one.id) not in named])


async def remove_lessons(store: Store, names: Sequence[str]) -> list[Lesson]:
    """Remove and return the lessons that are named by their ids, or by those of their runs."""
    lessons = await read_lessons(store)
    for name in names:
        if not any(name in (one.id, one.run) for one in lessons):
            raise UsageError(
                f"no lesson has the id '{name}', or comes from a run with that id",
                hint="`cyberine lessons` lists them.",
            )
    named = [one for one in lessons if one.id in names or one.run in names]
    if named:
        await _update(store, lambda kept: [one for one in kept if one not in named])
    return named


async def _lessons_in(store: Store, commit: Oid | None) -> list[Lesson]:
    if commit:
        with suppress(NoSuchObjectError, KeyError, ValueError):  # damaged advice must stop no run
            files = await store.read_tree((await store.read_commit(commit)).tree)
            return _File.model_validate_json(await store.read_blob(files[_FILE].oid)).lessons
    return []


async def _update(store: Store, change: Callable[[list[Lesson]], list[Lesson]]) -> None:
    async def advance(tip: Oid | None) -> Oid:
        text = _File(lessons=change(await _lessons_in(store, tip))).model_dump_json(indent=1)
        tree = await with_files(store, None, {_FILE: await store.write_blob(f"{text}\n".encode())})
        return await store.write_commit(tree, [], "Lessons\n")

    await update_ref(store, LESSONS, advance)
