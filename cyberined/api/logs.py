"""Reading what a run's agents and checks printed, here or for a clone."""

import asyncio
import json
import math
import re
import time
from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import suppress
from typing import NamedTuple, Self

from pydantic import Field, NonNegativeInt

from cyberined.config.files import read_user_settings
from cyberined.errors import UsageError
from cyberined.git.command import GitError
from cyberined.git.repository import Repository
from cyberined.git.store import NoSuchObjectError, with_files
from cyberined.model.base import FrozenModel
from cyberined.model.names import REPLIES, Oid
from cyberined.runs.conversation import log_files
from cyberined.runs.journal import Journal
from cyberined.runs.liveness import wait_until_inactive
from cyberined.system.log import raw_log
from cyberined.system.tasks import in_thread
from cyberined.text import plain

LOG_COMMANDS = "logs--"
"""How the name of a command for logs starts. No run's id does."""
LOG_FILE = "logs.json"
REPLY_KEPT_SECONDS = 300

_LOG_POLL_SECONDS = 0.2
_MAX_REPLY_BYTES = 2 * 2**20
_LEFT_OUT = "[{} bytes left out; `cyberine logs` on the remote's machine prints them]\n"
_REPLY_EVERY_SECONDS = 2
_LONGEST_WAIT_SECONDS = 30
_STALE_SECONDS = 3600
_GAP = re.compile(b"\0{16,}")  # what a worker wrote while no driver was listening


class LogLines(NamedTuple):
    step: str
    """It is unique in the run: a further step of the same name has a number, as in `ann.2`."""
    lines: list[str]


class LogReader:
    """Reads a run's logs, going on each time from where it stopped."""

    def __init__(self, journal: Journal, *, raw: bool) -> None:
        self._raw = raw
        self._repo, self._run = journal.repo, journal.run.id
        self.offsets: dict[str, int] = {}
        """By the name of a log's file, how much of it has been read."""

    def read(self, *, whole_lines: bool, limit: float = math.inf) -> Iterator[LogLines]:
        """Yield what is new. Beyond `limit` bytes in all, the longest logs lose their middle."""
        steps = {
            raw_log(path) if self._raw and raw_log(path).exists() else path: label
            for path, label in log_files(self._repo, self._run).items()
        }
        unread = {path: path.stat().st_size - self.offsets.get(path.name, 0) for path in steps}
        unread = {path: size for path, size in unread.items() if size > 0}
        most = _equal_share(unread.values(), limit)
        for path, size in unread.items():
            start = self.offsets.get(path.name, 0)
            head = b""
            with path.open("rb") as file:
                file.seek(start)
                if size > most:
                    head = _whole_lines(file.read(int(most) // 4))
                    file.seek(start + size - int(most) * 3 // 4)
                data = file.read(start + size - file.tell())
            end = start + size
            if size > most:
                data = data[data.find(b"\n") + 1 :]
                head += _LEFT_OUT.format(size - len(head) - len(data)).encode()
            if whole_lines:
                end -= len(data) - len(data := _whole_lines(data))
            if data := head + data:
                self.offsets[path.name] = end
                data = _GAP.sub(b"[left out here; the worker sends it when the step ends]\n", data)
                lines = plain(data.decode(errors="replace")).removesuffix("\n").split("\n")
                yield LogLines(steps[path], lines)


def _whole_lines(data: bytes) -> bytes:
    return data[: data.rfind(b"\n") + 1]


def _equal_share(sizes: Collection[int], limit: float) -> float:
    """Find the largest size to which the longer ones can be cut, so that all fit in the limit."""
    for number, size in enumerate(sorted(sizes)):
        if size > (share := limit / (len(sizes) - number)):
            return share
        limit -= size
    return math.inf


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


class LogRequest(FrozenModel):
    """A pushed command that asks for logs: `logs ID [--raw] [--follow]`, with offsets as its body.

    Logs are sent on demand, and no ref keeps them, so they cost a run and the repository nothing.
    """

    run: str
    raw: bool = False
    follow: bool = False
    """Whether to wait for new lines, and to hold back one that is unfinished."""
    offsets: dict[str, NonNegativeInt] = Field(default_factory=dict)

    def to_text(self) -> str:
        options = (f"--{name}" for name in ("raw", "follow") if getattr(self, name))
        return f"{' '.join(['logs', self.run, *options])}\n\n{json.dumps(self.offsets)}\n"

    @classmethod
    def parse(cls, message: str) -> Self | None:
        """Read a command's message. Return None if it is another command."""
        subject, _, body = message.partition("\n")
        match subject.split():
            case ["logs", run, *options] if set(options) <= {"--raw", "--follow"}:
                with suppress(ValueError):
                    flags = {option.removeprefix("--"): True for option in options}
                    offsets = json.loads(body.strip() or "{}")
                    return cls.model_validate({"run": run, "offsets": offsets, **flags})
            case words if words[:1] != ["logs"]:
                return None
        raise UsageError("that is no command", hint="Write `logs ID [--raw] [--follow]`.")

    async def answer(self, journal: Journal, command: Oid) -> Oid:
        """Write the tree of the reply."""
        store = journal.repo.store
        # A signed command can be pushed again by anyone who has seen it.
        age = time.time() - (await store.read_commit(command)).time
        if age > _STALE_SECONDS and read_user_settings().user_only.allowed_signers:
            raise UsageError(
                "this request for logs is over an hour old", hint="Check the clocks, and ask again."
            )
        await delete_stale_replies(journal.repo)
        reader = LogReader(journal, raw=self.raw)
        reader.offsets = dict(self.offsets)
        deadline = time.monotonic() + (_LONGEST_WAIT_SECONDS if self.follow else 0)
        while True:
            if self.follow and self.offsets:  # each reply costs the machine two pushes
                await asyncio.sleep(_REPLY_EVERY_SECONDS)
            active = (await journal.refresh()).active
            new = reader.read(whole_lines=self.follow and active, limit=_MAX_REPLY_BYTES)
            logs = await in_thread(tuple, new)
            if logs or not active or time.monotonic() >= deadline:
                break
            await asyncio.sleep(_LOG_POLL_SECONDS)
        reply = LogReply(logs=logs, offsets=reader.offsets, active=active)
        blob = await store.write_blob(reply.model_dump_json().encode())
        return await with_files(store, None, {LOG_FILE: blob})


class LogReply(FrozenModel):
    logs: tuple[LogLines, ...]
    offsets: dict[str, int]
    active: bool


async def delete_stale_replies(repo: Repository) -> None:
    """Delete the logs that nobody came for, as after a Ctrl-C."""
    stale = {}
    for ref, commit in (await repo.refs(f"{REPLIES}{LOG_COMMANDS}*")).items():
        with suppress(NoSuchObjectError):
            if time.time() - (await repo.store.read_commit(commit)).time >= REPLY_KEPT_SECONDS:
                stale[ref] = commit
    with suppress(GitError):  # its reader has just deleted one
        if stale:
            await repo.delete_refs(stale)
