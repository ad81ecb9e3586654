"""Forks a process for each request of `forked.py`, and replies with its id and its exit code.

    python -m tests.fork_server LISTENING_FD ROOM

A forked process takes on all that a started one would have, and looks like one in /proc.
"""

import ctypes
import json
import os
import runpy
import select
import socket
import sys
import tempfile
import traceback
from importlib import import_module
from pathlib import Path

import pygit2

from tests import stand_ins
from tests.forked import PROGRAMS

_NAMESPACES = {"user": 0x10000000, "net": 0x40000000, "mnt": 0x20000}
_CAPABILITY_VERSION = 0x20080522
_libc = ctypes.CDLL(None, use_errno=True)


def _serve(listener):
    """Serve until the standard input ends."""
    running = {}
    while True:
        ready, _, _ = select.select([0, listener, *running], [], [])
        if 0 in ready:
            return
        for ended in running.keys() & ready:
            pid, channel = running.pop(ended)
            os.close(ended)
            with channel:
                _reply(channel, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        if listener in ready:
            channel, _ = listener.accept()
            if not (pid := os.fork()):
                os._exit(_in_child(channel))
            running[os.pidfd_open(pid)] = pid, channel


def _reply(channel, number):
    try:
        channel.sendall(b"%d\n" % number)
    except ConnectionError:  # nobody waits for it
        return


def _in_child(channel):
    try:
        _run(_take_request(channel))
    except SystemExit as end:
        return end.code or 0
    except BaseException:
        traceback.print_exc()
        return 1
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
    return 0


def _take_request(channel):
    server = channel.getsockname()
    _, streams, _, _ = socket.recv_fds(channel, 1, 3)
    if not streams:  # the caller has been killed
        sys.exit()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    with channel.makefile("rb") as lines:
        request = json.loads(lines.readline() or sys.exit())
    argv, env = request["argv"], request["env"]
    os.environ.clear()
    os.environ.update(env)
    _show_in_proc(argv, env)
    if request["joins"]:
        _join(request["joins"])
    else:
        stand_ins.fork_modules(server)
    stand_ins.share_the_network_unless_asked()
    if request["new_session"]:
        os.setsid()
    os.chdir(request["cwd"])
    os.umask(request["umask"])
    os.sched_setaffinity(0, request["cores"])
    _reply(channel, os.getpid())
    os.closerange(3, 2**16)
    channel.detach()
    # These have been looked up already, for the server's own streams and environment.
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = open(1, "w", errors="surrogateescape", closefd=False)  # noqa: SIM115
    tempfile.tempdir = None
    for level in (pygit2.enums.ConfigLevel.GLOBAL, pygit2.enums.ConfigLevel.XDG):
        pygit2.settings.search_path[level] = env["HOME"]
    return argv


def _run(argv):
    if argv[0] in PROGRAMS:
        sys.argv = argv
        import_module(PROGRAMS[argv[0]]).main()
    else:
        sys.argv = argv[argv.index("-m") + 1 :]
        sys.modules.pop(module := sys.argv[0], None)  # or runpy warns
        runpy.run_module(module, run_name="__main__")


def _show_in_proc(argv, env):
    """Write the arguments and the environment over those with which the server started."""
    fields = Path("/proc/self/stat").read_text().rpartition(")")[2].split()
    arguments, arguments_end, variables, variables_end = map(int, fields[45:49])
    # If the last byte of the arguments is not NUL, /proc shows only what comes before the first.
    title = os.fsencode(" ".join(argv))[:4000] + b"\0"
    ctypes.memmove(arguments, title, len(title))
    ctypes.memset(arguments_end - 1, ord("."), 1)
    listed = os.fsencode("".join(f"{name}={value}\0" for name, value in env.items()))
    size = variables_end - variables
    ctypes.memmove(variables, listed.ljust(size, b"\0"), size)


def _join(pid):
    """Enter a process's namespaces, with no more capabilities than its programs have."""
    others = sum(
        flag
        for name, flag in _NAMESPACES.items()
        if not Path(f"/proc/{pid}/ns/{name}").samefile(f"/proc/self/ns/{name}")
    )
    assert not _libc.setns(os.pidfd_open(pid), others), os.strerror(ctypes.get_errno())
    if os.getuid():
        header, none = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()
        assert not _libc.capset(header, none)


if __name__ == "__main__":
    import_module("tests.preloaded")
    _serve(socket.socket(fileno=int(sys.argv[1])))
    os._exit(0)
