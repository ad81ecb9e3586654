"""Running `cyberine` and `cyberined` in a process forked from one which has imported them already.

Importing is half of a short command's time, and the tests run thousands. Commands that a test
pushes, starts from a script or gives Python variables start the installed program instead.
"""

import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib import import_module
from pathlib import Path

PROGRAMS = {"cyberine": "cyberined.cli.main", "cyberined": "cyberined.cli.daemon"}
_context = multiprocessing.get_context("forkserver")
# Each forked process loads the main script again, which imports pytest unless xdist started it.
_of_main = ["pytest"] if hasattr(sys.modules["__main__"], "__file__") else []
_context.set_forkserver_preload(["tests.preloaded", *_of_main])


class Forked:
    """One of the programs at work, with those methods of `subprocess.Popen` that the tests use."""

    def __init__(self, argv, cwd, env, streams):
        self.args = list(map(str, argv))
        self._process = _context.Process(target=_main, args=(self.args, cwd, env, streams))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def run_forked(argv, cwd, env, stdin, timeout):
    with tempfile.TemporaryDirectory() as directory:
        streams = [Path(directory, name) for name in ("stdin", "stdout", "stderr")]
        streams[0].write_text(stdin)
        process = Forked(argv, cwd, env, streams)
        try:
            code = process.wait(timeout)
        finally:
            process.kill()
        printed = (path.read_text(errors="replace") for path in streams[1:])
        return subprocess.CompletedProcess(argv, code, *printed)


def _main(argv, cwd, env, streams):
    import pygit2

    for number, path in enumerate(streams):
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND if number else os.O_RDONLY
        os.dup2(os.open(path, flags), number)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115 - multiprocessing has replaced it
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None
    # libgit2 has looked for the user's home on import.
    for level in (pygit2.enums.ConfigLevel.GLOBAL, pygit2.enums.ConfigLevel.XDG):
        pygit2.settings.search_path[level] = env["HOME"]
    sys.argv = argv
    import_module(PROGRAMS[argv[0]]).main()
