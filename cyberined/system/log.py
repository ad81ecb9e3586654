"""A log that streams to disk, stays within a cap, and holds no secret."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self

from cyberined.redaction import OpenKey, Secrets
from cyberined.text import plain

HEAD_BYTES = 8 * 2**20
TAIL_BYTES = 2**20
_MAX_PIECE = 16 * 2**20


class LineBuffer:
    """Regroups a stream so that no piece ends in the middle of a line of any sane length."""

    def __init__(self, deliver: Callable[[bytes], None]) -> None:
        self._deliver = deliver
        self._pending = bytearray()

    def feed(self, data: bytes) -> None:
        end, view = data.rfind(b"\n") + 1, memoryview(data)  # slices of a view are not copies
        if end or len(self._pending) > _MAX_PIECE:
            self._deliver_with(view[:end])
        self._pending += view[end:]

    def flush(self) -> None:
        self._deliver_with(b"")

    def _deliver_with(self, more: bytes | memoryview) -> None:
        piece, self._pending = b"".join((self._pending, more)), bytearray()
        if piece:
            self._deliver(piece)


class Log:
    """A log file. Past the cap, the head stays on disk, and the tail is added when it is closed."""

    def __init__(self, path: Path, secrets: Secrets | None = None) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path, self._file = path, path.open("ab", buffering=0)
        self.secrets = Secrets() if secrets is None else secrets
        self._open_key = OpenKey()
        self.size = 0
        self._tail = bytearray()
        self.readable: Log | None = None
        """A second log, with an agent's conversation in place of the events that its CLI prints."""

    def write(self, data: bytes, *, raw_only: bool = False) -> bytes:
        """Write the data without its secrets, and return that."""
        if self.readable and not raw_only:
            self.readable.write(data)
        data = self.secrets.redact(self._open_key.redact(data))
        with suppress(OSError):  # a full disk must not end a job that did not fill it
            self._file.write(data[: max(0, HEAD_BYTES - self.size)])
        self.size += len(data)
        self._tail += data
        del self._tail[:-TAIL_BYTES]
        return data

    def write_line(self, line: str) -> None:
        self.write(f"{line}\n".encode(errors="replace"))

    def tail(self, limit: int, *, since: int) -> str:
        """Return the end of what was written after the log had the size `since`."""
        written = self.size - since
        text = plain(self._tail[len(self._tail) - min(limit, written) :].decode(errors="replace"))
        return text if written <= limit else f"[earlier output left out]\n{text}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._file, suppress(OSError):
            unwritten = self.size - HEAD_BYTES
            if unwritten > TAIL_BYTES:
                self._file.write(f"\n[{unwritten - TAIL_BYTES} bytes left out]\n".encode())
            if unwritten > 0:
                self._file.write(self._tail[-unwritten:])


@contextmanager
def open_log(path: Path, secrets: Secrets, *, has_conversation: bool) -> Iterator[Log]:
    """Open a step's log. If it has a conversation, that goes to `path`, and the rest beside it."""
    with ExitStack() as stack:
        log = stack.enter_context(Log(raw_log(path) if has_conversation else path, secrets))
        if has_conversation:
            log.readable = stack.enter_context(Log(path, secrets))
        yield log


def raw_log(path: Path) -> Path:
    return path.with_suffix(".raw")
