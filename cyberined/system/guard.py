"""Runs one command, and sees to it that nothing the command started lives on.

    python -I -S guard.py SITE_PACKAGES LIFELINE_FD PROGRAM [ARGUMENT...]

Agents start servers and shells in process groups of their own, so killing a group is not enough.
The guard adopts every orphan below it, and ends them all when the command exits or the lifeline
closes. The kernel closes that pipe however cyberine dies, SIGKILL included.

It runs once per job, so it imports next to nothing, and nothing of cyberine.
"""

import os
import select
import signal
import sys
import time

GRACE_SECONDS = 4.0  # gemini takes 2.5 s to obey SIGTERM
GRACE_FOR_STRAYS_SECONDS = 0.3
_PR_SET_CHILD_SUBREAPER = 36


def _adopt_orphans() -> None:
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _reap(exits: dict[int, int]) -> bool:
    """Collect the children that have ended, and say whether any is left."""
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            exits.setdefault(ended[0], os.waitstatus_to_exitcode(ended[1]))
    except ChildProcessError:
        return False
    return True


def _signal_descendants(number: signal.Signals) -> None:
    from contextlib import suppress

    import psutil

    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            # The sandbox would take all that is in it along, before any of that could tidy up.
            if number == signal.SIGKILL or process.name() != "bwrap":
                process.send_signal(number)


def _sweep(exits: dict[int, int], grace: float) -> None:
    if _reap(exits):
        time.sleep(0.005)  # a sandbox's last process is about to go by itself
    if not _reap(exits):
        return
    _signal_descendants(signal.SIGTERM)
    patience_ends = time.monotonic() + grace
    while _reap(exits):
        if time.monotonic() > patience_ends:
            _signal_descendants(signal.SIGKILL)
        time.sleep(0.01)


def _guard(lifeline: int, argv: list[str]) -> int:
    _adopt_orphans()
    signals, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    # Locks that were handed to the guard must end with the guard, not with some stray.
    inherited = [int(fd) for fd in os.listdir("/dev/fd") if int(fd) > 2]  # noqa: PTH208
    try:
        child = os.posix_spawnp(
            argv[0],
            argv,
            os.environ,
            file_actions=[(os.POSIX_SPAWN_CLOSE, fd) for fd in inherited],
            setpgroup=0,
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),  # Python ignores these two
        )
    except OSError as error:
        print(f"cannot run {argv[0]}: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126

    exits: dict[int, int] = {}
    while child not in exits:
        readable, _, _ = select.select([lifeline, signals], [], [])
        if lifeline in readable or set(os.read(signals, 4096)) != {signal.SIGCHLD}:
            break
        _reap(exits)
    stopped = child not in exits
    _sweep(exits, GRACE_SECONDS if stopped else GRACE_FOR_STRAYS_SECONDS)
    # A command that exits 0 on being stopped has not succeeded.
    code = -signal.SIGTERM if stopped else exits[child]
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.path.append(sys.argv[1])
    sys.exit(_guard(int(sys.argv[2]), sys.argv[3:]))
