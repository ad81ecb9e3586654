"""Runs the reaper on Linux, with the ways in which macOS differs.

It has no subreaper, it fails a spawn that is to close a closed descriptor, and it hides the
environment of Apple's own programs. Here those are `sh` and `sleep`. It also lists a process 0,
which here fails the reaper if it is looked at.
"""

import os
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

sys.path.append(sys.argv[1])

import psutil

spawn, environ, process_iter = os.posix_spawnp, psutil.Process.environ, psutil.process_iter


def strict_spawn(*arguments, file_actions, **options):
    for action, fd, *_ in file_actions:
        if action == os.POSIX_SPAWN_CLOSE:
            os.fstat(fd)
    return spawn(*arguments, file_actions=file_actions, **options)


os.posix_spawnp = strict_spawn
psutil.process_iter = lambda: [SimpleNamespace(pid=0), *process_iter()]
psutil.Process.environ = lambda self: {} if self.name() in ("sh", "sleep") else environ(self)
sys.platform = "darwin"
runpy.run_path(str(Path(__file__).parents[2] / "cyberined/system/reaper.py"), run_name="__main__")
