"""Reading what a run's agents and checks printed."""

import asyncio
import re
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from cyberined.runs.journal import Journal
from cyberined.runs.liveness import wait_until_inactive
from cyberined.system.log import raw_log
from cyberined.text import plain
from cyberined.workspace.pool import log_directory

_LOG_POLL_SECONDS = 0.2
_GAP = re.compile(b"\0{16,}")  # what a worker wrote while no driver was listening


class LogLines(NamedTuple):
    step: str
    lines: list[str]


class LogReader:
    """Reads a run's logs, going on each time from where it stopped."""

    def __init__(self, journal: Journal, *, raw: bool) -> None:
        self._raw = raw
        self._directory = log_directory(journal.repo, journal.run.id)
        self._offsets: dict[Path, int] = {}

    def read(self, *, whole_lines: bool) -> Iterator[LogLines]:
        for path in sorted(self._directory.glob("*.log")):
            if self._raw and raw_log(path).exists():
                path = raw_log(path)
            with path.open("rb") as file:
                file.seek(self._offsets.setdefault(path, 0))
                data = file.read()
            if data := data[: data.rfind(b"\n") + 1] if whole_lines else data:
                self._offsets[path] += len(data)
                data = _GAP.sub(b"[left out here; the worker sends it when the step ends]\n", data)
                lines = plain(data.decode(errors="replace")).removesuffix("\n").split("\n")
                yield LogLines(unquote(path.stem.partition("-")[2]), lines)


async def read_logs(journal: Journal, *, follow: bool, raw: bool) -> AsyncIterator[LogLines]:
    reader = LogReader(journal, raw=raw)
    if follow:
        end = asyncio.create_task(wait_until_inactive(journal))
        try:
            while not (await asyncio.wait([end], timeout=_LOG_POLL_SECONDS))[0]:
                for lines in reader.read(whole_lines=True):
                    yield lines
            end.result()
        finally:
            end.cancel()
    for lines in reader.read(whole_lines=False):
        yield lines
