"""Running `cyberine` in a process that is forked from one which has imported it already.

Importing is half of a short command's time, and the tests run thousands. Commands that a test
spawns, pushes or gives Python variables to start the installed program instead.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.preloaded"])


def run_cyberine(args, cwd, env, stdin, timeout):
    with tempfile.TemporaryDirectory() as directory:
        streams = [Path(directory, name) for name in ("stdin", "stdout", "stderr")]
        streams[0].write_text(stdin)
        process = _context.Process(target=_main, args=(list(map(str, args)), cwd, env, streams))
        process.start()
        process.join(timeout)
        if process.exitcode is None:
            process.kill()
            raise subprocess.TimeoutExpired(args, timeout)
        printed = (path.read_text(errors="replace") for path in streams[1:])
        return subprocess.CompletedProcess(args, process.exitcode, *printed)


def _main(args, cwd, env, streams):
    import pygit2

    from cyberined.cli.main import main

    for number, path in enumerate(streams):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT if number else os.O_RDONLY), number)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115 - multiprocessing has replaced it
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None
    # libgit2 has looked for the user's home on import.
    for level in (pygit2.enums.ConfigLevel.GLOBAL, pygit2.enums.ConfigLevel.XDG):
        pygit2.settings.search_path[level] = env["HOME"]
    sys.argv = ["cyberine", *args]
    main()
