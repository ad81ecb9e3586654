"""Runs one command, and ends every process that the command started.

    python -I -S reaper.py SITE_PACKAGES LIFELINE_FD TIMEOUT PROGRAM [ARGUMENT...]

Agents start servers and shells in process groups of their own, so killing a group is not enough.
The reaper adopts every orphan below it, and ends them all when the command exits or the lifeline
closes. The kernel closes that socket however cyberine dies, SIGKILL included. macOS lets no process
adopt orphans, so there they are known by their session, their process group or a variable.

It also acts for a driver that is suspended: it ends the command at its timeout, and it holds
the command's input and output, so that the command never waits on a pipe to the driver.

It runs once per job, so it imports next to nothing, and nothing of cyberine.
"""

import os
import select
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal

    import psutil
else:
    import _signal as signal  # `signal` only adds enums, which cost a quarter of the start-up

GRACE_SECONDS = 4.0  # gemini takes 2.5 s to obey SIGTERM
_ORPHAN_GRACE_SECONDS = 0.3
_LAST_PROCESS_PAUSES = (0.001, 0.001, 0.002, 0.004, 0.008, 0.016, 0.032, 0)
TIMED_OUT = b"t"
"""Written to the lifeline, as any exit code could also be the command's own."""
MARKER = "CYBERINE_PROCESS_TREE"
"""The variable whose value is unique to one reaper and what it starts."""
_PR_SET_CHILD_SUBREAPER = 36
_CHUNK_BYTES = 2**16
_MAX_PIPE_BYTES = 2**20
_MAX_BACKLOG_BYTES = 2**28
_STALLED_SECONDS = 0.2
_MAX_POLL_SECONDS = 3600.0


class _Relay:
    """Copies a stream, and reads ahead only while its reader has stopped reading."""

    def __init__(self, source: int, sink: int) -> None:
        self.source, self.sink = source, sink
        self.backlog = bytearray()
        self.reading = self.writing = True
        self._last_taken = 0.0
        for fd in (source, sink):
            os.set_blocking(fd, False)

    @property
    def has_room(self) -> bool:
        # A reader that is only slow should slow the writer down, rather than fill the memory.
        is_stalled = time.monotonic() - self._last_taken > _STALLED_SECONDS
        limit = _MAX_BACKLOG_BYTES if is_stalled else _CHUNK_BYTES
        return self.reading and len(self.backlog) < limit

    def read(self, limit: int = _CHUNK_BYTES) -> None:
        try:
            data = os.read(self.source, limit)
        except BlockingIOError:
            return
        self.backlog += data
        if not data:
            self.stop_reading()

    def write(self) -> None:
        try:
            del self.backlog[: os.write(self.sink, self.backlog)]
            self._last_taken = time.monotonic()
        except BlockingIOError:
            return
        except ConnectionError:
            self.backlog.clear()
            self.stop_reading()
        self._close_if_done()

    def stop_reading(self) -> None:
        if self.reading:
            self.reading = False
            os.close(self.source)
        self._close_if_done()

    def _close_if_done(self) -> None:
        if self.writing and not (self.reading or self.backlog):
            self.writing = False
            os.close(self.sink)


def _pump(relays: list[_Relay], seconds: float, *watched: int) -> list[int]:
    """Wait for at most this long, copy what can be copied, and return the readable descriptors."""
    sources = {relay.source: relay for relay in relays if relay.has_room}
    sinks = {relay.sink: relay for relay in relays if relay.backlog}
    seconds = min(seconds, _STALLED_SECONDS if sinks else _MAX_POLL_SECONDS)
    poller = select.poll()  # `select` cannot take an inherited descriptor above 1023
    for fd in (*watched, *sources, *sinks):
        poller.register(fd, select.POLLOUT if fd in sinks else select.POLLIN)
    ready = [fd for fd, _ in poller.poll(seconds * 1000)]
    readable = [fd for fd in ready if fd not in sinks]
    for fd in sources.keys() & readable:
        sources[fd].read()
    for fd in sinks.keys() & ready:
        sinks[fd].write()
    return readable


def _adopt_orphans() -> bool:
    if sys.platform != "linux":
        return False
    import ctypes  # the driver imports this module for its constants, and needs no ctypes

    return not ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def marked_processes(variable: str, value: str, *leaders: int) -> "set[psutil.Process]":
    """Find the processes with a variable, or in a leader's session or group, and all below them.

    The variable alone is not enough, as macOS hides the environment of Apple's own programs.
    """
    from contextlib import suppress

    import psutil

    found = set()
    # macOS lists its kernel as process 0, above all others. To `getsid`, 0 means the caller.
    for process in (one for one in psutil.process_iter() if one.pid):
        with suppress(psutil.Error, OSError):
            is_led = os.getsid(process.pid) in leaders or os.getpgid(process.pid) in leaders
            if process not in found and (is_led or process.environ().get(variable) == value):
                found |= {process, *process.children(recursive=True)}
    return {process for process in found if process.pid != os.getpid()}


def _reap(exits: dict[int, int]) -> bool:
    """Collect the children that have ended, and say whether any is left."""
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            exits.setdefault(ended[0], os.waitstatus_to_exitcode(ended[1]))
    except ChildProcessError:
        return False
    return True


class _Descendants:
    """All that the command has started, and the command itself."""

    def __init__(self, child: int, exits: dict[int, int], *, are_adopted: bool) -> None:
        self._child, self._exits, self._are_adopted = child, exits, are_adopted
        self._found: set[psutil.Process] = set()

    def end_by_themselves(self) -> bool:
        """Wait a moment, as a sandbox's last process outlives its command. Say if all are gone."""
        for pause in _LAST_PROCESS_PAUSES:
            if not self._any_left():
                return True
            time.sleep(pause)
        return False

    def kill(self, grace: float, relays: list[_Relay]) -> None:
        self._signal(signal.SIGTERM)
        kill_at = time.monotonic() + grace
        while self._any_left():
            if time.monotonic() > kill_at:
                self._signal(signal.SIGKILL)
            _pump(relays, 0.01)

    def _any_left(self) -> bool:
        # Signal 0 only asks whether a process could be signalled.
        return _reap(self._exits) or (not self._are_adopted and self._signal(0))

    def _signal(self, number: int) -> bool:
        """Send a signal to each, and say whether any has got it."""
        # Slow to import, and most commands leave no process behind.
        from contextlib import suppress

        import psutil

        # Earlier finds are kept, as one whose parent has ended since may bear no other sign.
        self._found.update(descendants := psutil.Process().children(recursive=True))
        if not self._are_adopted:
            self._found |= marked_processes(MARKER, os.environ[MARKER], os.getpid(), self._child)
        is_sent = False
        # Parents go first, or a shell whose command has ended would go on to its next one.
        for process in dict.fromkeys((*descendants, *self._found)):
            with suppress(psutil.Error):
                # The sandbox would take all that is in it along, before any of that could clean up.
                if number != signal.SIGTERM or process.name() != "bwrap":
                    process.send_signal(number)
                    is_sent |= process.status() != psutil.STATUS_ZOMBIE
        return is_sent


def _close_on_exec() -> None:
    """Keep the command from inheriting locks, which must end with the reaper and not an orphan."""
    for fd in map(int, os.listdir("/dev/fd")):  # noqa: PTH208
        try:
            os.set_inheritable(fd, fd <= 2)
        except OSError:  # the listing's own, which is closed by now
            continue


def _report_timeout(lifeline: int) -> None:
    from contextlib import suppress  # slow to import, and most commands end in time

    with suppress(ConnectionError):  # the driver has just died
        os.write(lifeline, TIMED_OUT)


def _flush(outputs: list[_Relay]) -> None:
    """Deliver the remaining output, without waiting for a process that may hold a pipe open."""
    for relay in outputs:
        if relay.reading:
            relay.read(_MAX_PIPE_BYTES)
        relay.stop_reading()
    while any(relay.backlog for relay in outputs):
        _pump(outputs, _STALLED_SECONDS)


def _supervise(lifeline: int, timeout: float, argv: list[str]) -> int:
    are_adopted = _adopt_orphans()
    _close_on_exec()
    signals, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    (stdin, to_stdin), (from_stdout, stdout), (from_stderr, stderr) = (os.pipe() for _ in range(3))
    streams = (stdin, stdout, stderr)
    try:
        child = os.posix_spawnp(
            argv[0],
            argv,
            os.environ,
            file_actions=[(os.POSIX_SPAWN_DUP2, fd, number) for number, fd in enumerate(streams)],
            setpgroup=0,
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),  # Python ignores these two
        )
    except OSError as error:
        print(f"cannot run {argv[0]}: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126

    for fd in streams:
        os.close(fd)
    # Standard error stays open for the reaper's own errors.
    outputs = [_Relay(from_stdout, 1), _Relay(from_stderr, os.dup(2))]
    relays = [_Relay(0, to_stdin), *outputs]

    exits: dict[int, int] = {}
    deadline = time.monotonic() + timeout
    while child not in exits:
        if (left := deadline - time.monotonic()) <= 0:
            _report_timeout(lifeline)
            break
        readable = _pump(relays, left, lifeline, signals)
        if lifeline in readable:
            break
        if signals in readable:
            if set(os.read(signals, 4096)) != {signal.SIGCHLD}:
                break
            _reap(exits)
    stopped = child not in exits
    descendants = _Descendants(child, exits, are_adopted=are_adopted)
    if stopped or not descendants.end_by_themselves():
        descendants.kill(GRACE_SECONDS if stopped else _ORPHAN_GRACE_SECONDS, outputs)
    _flush(outputs)
    # A command that exits 0 on being stopped has not succeeded.
    code = -signal.SIGTERM if stopped else exits[child]
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.path.append(sys.argv[1])
    # Nothing is buffered, and the job is not over until this process is.
    os._exit(_supervise(int(sys.argv[2]), float(sys.argv[3]), sys.argv[4:]))
