"""What a worker tells of a step with each heartbeat."""

from collections import deque
from contextlib import suppress

from cyberined.model.base import now
from cyberined.workers.logs import log_folder
from cyberined.workers.progress import Sizes, at_work
from cyberined.workers.temporal.errand import Errand
from cyberined.workers.temporal.messages import LogPiece, News

_LOG_BYTES_A_BEAT = 16 * 1024
# The server keeps only the latest heartbeat, so each repeats what the driver may have missed.
_BEATS_REPEATED = 5


class Reporter:
    def __init__(self, errand: Errand) -> None:
        self._errand = errand
        self._repo, self._step = errand.mirror.repo, errand.call.step
        self._sizes = Sizes()
        self._offsets = deque([0], maxlen=_BEATS_REPEATED)
        self._news = News(worker=errand.site.name, started=now(), log=None)

    async def news(self) -> News:
        """What was last known stays, as the lease and the log go before the step ends."""
        fresh: dict[str, object] = {
            "beat": self._news.beat + 1,
            "log": self._next_piece() or self._news.log,
            "delay": self._errand.delay,
        }
        for progress in await at_work(self._repo, self._step, self._sizes):
            job = progress.job and progress.job.model_copy(update={"answer": ""})
            fresh |= {"job": job, "activity": progress.activity, "size": progress.size}
        self._news = self._news.model_copy(update=fresh)
        return self._news

    def _next_piece(self) -> LogPiece | None:
        for path in log_folder(self._repo, self._step).glob("*.log"):
            with suppress(FileNotFoundError), path.open("rb") as file:
                offset = file.seek(self._offsets[0])
                data = file.read(self._offsets[-1] - offset + _LOG_BYTES_A_BEAT)
                self._offsets.append(offset + len(data))
                return LogPiece(name=path.name, offset=offset, data=data)
        return None
