"""Recording what a run is waiting for, so that `status` and its timeline show it."""

from contextlib import suppress

from cyberined.errors import CyberineError
from cyberined.git.repository import Repository
from cyberined.model.ids import RunId


class RunWaiter:
    """Several of a run's steps may wait at once. The one that began first is shown."""

    def __init__(self, repo: Repository, name: RunId) -> None:
        self._repo, self.name = repo, name
        self._waits: dict[object, str] = {}

    async def report(self, wait: object, cause: str | None) -> None:
        from cyberined.runs.journal import Journal  # `status` loads this module, and must be quick

        if cause:
            self._waits[wait] = cause
        else:
            self._waits.pop(wait, None)
        with suppress(CyberineError, OSError):  # the work itself will meet the error, and name it
            if journal := await Journal.open(self._repo, RunId(self.name)):
                shown = next(iter(self._waits.values()), None)
                event = f"waiting for {shown}" if shown else "no longer waiting"
                await journal.set(event, waiting_for=shown)
