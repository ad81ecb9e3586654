"""Making what a worker tells of a step visible on the driver's machine."""

import os

from cyberined.git.repository import Repository
from cyberined.model.base import now
from cyberined.model.ids import RunId
from cyberined.model.orders import JobOrder, Order
from cyberined.workers.base import Note
from cyberined.workers.logs import log_folder
from cyberined.workers.progress import Board, Progress
from cyberined.workers.temporal.messages import LogPiece, News


class Relay:
    def __init__(self, repo: Repository, order: Order, offer: str, note: Note) -> None:
        self._repo, self._order, self._offer, self._note = repo, order, offer, note
        self._board = Board(repo)
        self._latest: News | None = None
        self._said: set[str] = set()

    async def heard(self, news: News) -> None:
        order, before = self._order, self._latest
        if news == before:  # the server repeats the last heartbeat of a worker that is silent
            return
        self._latest = news
        if not before or before.started != news.started:
            self._board.mark_idle(order.ticket)
        if before and before.worker != news.worker:
            await self._note(f"{order.name} moves from {before.worker} to {news.worker}")
        if news.delay:
            await self._say_once(f"{order.name} on {news.worker} is {news.delay}")
        if news.log:
            write_log(self._repo, order.ticket.run, news.log)
            self._board.post(news.log.name, self._progress(news))

    async def queued(self, *, is_served: bool) -> None:
        """No worker has the step. `is_served` says whether one that could take it is alive."""
        self._board.mark_idle(self._order.ticket)
        if not is_served:
            await self._say_once(f"{self._order.name} waits for a worker that offers {self._offer}")

    async def _say_once(self, event: str) -> None:
        if event not in self._said:
            self._said.add(event)
            await self._note(event)

    def _progress(self, news: News) -> Progress:
        order = self._order
        job, lane = None, None
        if isinstance(order, JobOrder):
            job = (news.job or order.job(called=False)).model_copy(update={"worker": news.worker})
            lane = order.lane
        return Progress(
            ticket=order.ticket,
            name=order.name,
            lane=lane,
            started=news.started,
            job=job,
            activity=news.delay or news.activity,
            size=news.size,
            worker=news.worker,
            heard=now(),
        )


def write_log(repo: Repository, run: RunId, piece: LogPiece) -> None:
    """At its own place, so that pieces may overlap, and the whole log fills any gap at the end."""
    path = log_folder(repo, run) / piece.name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), piece.data, piece.offset)
