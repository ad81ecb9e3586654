"""Telling a tree that fails its check from a worker on which the check cannot pass."""

from collections.abc import Awaitable, Callable

from cyberined.model.engine import Failure
from cyberined.model.orders import CheckOrder
from cyberined.model.outcomes import Check
from cyberined.workers.base import Note


class Opinions:
    """A worker's failure counts at once only if the check has passed on that worker before."""

    def __init__(
        self,
        workers: Callable[[], Awaitable[list[str]]],
        check_on: Callable[[str, CheckOrder], Awaitable[Check | Failure]],
        note: Note,
    ) -> None:
        self._workers, self._check_on, self._note = workers, check_on, note
        self._proven: set[str | None] = set()
        self._doubted: set[str | None] = set()

    async def confirmed(self, order: CheckOrder, first: Check) -> Check:
        if first.ok:
            self._proven.add(first.worker)
        if first.worker in self._proven:
            return first
        others = set(await self._workers()) - {first.worker, *self._doubted}
        for worker in sorted(others, key=lambda other: (other not in self._proven, other)):
            second = await self._check_on(worker, order)
            if isinstance(second, Failure):
                self._doubted.add(worker)
                continue
            if second.ok:
                self._proven.add(worker)
                self._doubted.add(first.worker)
                await self._note(
                    f"the check failed on {first.worker}, and passed on {worker} with the same "
                    f"tree: it is flaky, or {first.worker} lacks something that it needs"
                )
            return second
        return first
