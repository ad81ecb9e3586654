"""Making what a worker tells of a step visible on the driver's machine."""

import os

from cyberined.git.repository import Repository
from cyberined.model.ids import RunId
from cyberined.model.orders import JobOrder, Order
from cyberined.workers.logs import log_folder
from cyberined.workers.progress import Board, Progress
from cyberined.workers.temporal import Note
from cyberined.workers.temporal.messages import LogPiece, News, offer_for


class Relay:
    def __init__(self, repo: Repository, order: Order, note: Note) -> None:
        self._repo, self._order, self._note = repo, order, note
        self._board = Board(repo)
        self._latest: News | None = None
        self._said_that_it_waits = False

    async def heard(self, news: News) -> None:
        if news.log is None:
            return
        order, before = self._order, self._latest
        if not (before and before.log and before.log.name == news.log.name):
            await self._lose_track()
        self._latest = news
        write_log(self._repo, order.ticket.run, news.log)
        job, lane = None, None
        if isinstance(order, JobOrder):
            job = (news.job or order.job(called=False)).model_copy(update={"worker": news.worker})
            lane = order.lane
        progress = Progress(
            ticket=order.ticket,
            name=order.name,
            lane=lane,
            started=news.started,
            job=job,
            activity=news.activity,
            size=news.size,
            worker=news.worker,
        )
        self._board.post(news.log.name, progress)

    async def queued(self, *, is_served: bool) -> None:
        await self._lose_track()
        if not (is_served or self._said_that_it_waits):
            self._said_that_it_waits = True
            offer = offer_for(self._order)
            await self._note(f"{self._order.name} waits for a worker that offers {offer}")

    async def _lose_track(self) -> None:
        self._board.mark_idle(self._order.ticket)
        if lost := self._latest:
            self._latest = None
            await self._note(f"{self._order.name} has lost {lost.worker}, and is queued again")


def write_log(repo: Repository, run: RunId, piece: LogPiece) -> None:
    """At its own place, so that pieces may overlap, and the whole log fills any gap at the end."""
    path = log_folder(repo, run) / piece.name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), piece.data, piece.offset)
