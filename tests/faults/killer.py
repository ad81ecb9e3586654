"""Sending SIGKILL to the processes of one scene, and to no others."""

import os
import re
import time
from collections import Counter
from contextlib import suppress

import psutil

from cyberined.system.locks import is_held

# By kind of victim: how often it is hunted. The landing's processes are rare and live for
# milliseconds, so they are looked out for during every hunt.
_WEIGHTS = {"git": 66, "agent": 12, "check": 8, "reaper": 6, "sandbox": 2, "daemon": 3, "driver": 3}
_WEIGHTS |= {"service": 1, "network": 1, "teardown": 8}
_HUNT_SECONDS = 0.1
_PAUSE_SECONDS = 0.15
# The files that cyberine reads again and does not flush. test_damage.py shows that it flushes its
# records of moves, ref changes, worktrees, push options and `lease-flushed.json`.
_IN_GIT_DIR = ("cyberine/locks/upstream/fetched*",)
_IN_STATE_DIR = tuple(
    f".local/state/cyberine/{name}"
    for name in (
        *("engines/*.json", "*/checks/[!.]*"),
        *("*/worktrees/*/lease.json", "*/worktrees/*/tree/pristine-index"),
        *("*/worktrees/*/git/job/HEAD", "*/worktrees/*/git/job/index"),
    )
)
_SHARE_TRUNCATED = 0.3
_AMBUSHES_A_LOOK = 0.1
_SHARE_WITH_ANCESTORS = {"mover": 0.4, "landing git": 0.4, "reaper": 0.15, "git": 0.03}


class Killer:
    def __init__(self, scene, random):
        self._scene, self._desk, self._random = scene, str(scene.desk), random
        self._strangers, self._own = set(psutil.pids()), {}
        self.kills = Counter()
        self.truncations = Counter()

    def hunt(self):
        """Wait a moment, then kill one process of a random kind if one shows itself."""
        [wanted] = self._random.choices(list(_WEIGHTS), list(_WEIGHTS.values()))
        begins = time.monotonic() + self._random.uniform(0, _PAUSE_SECONDS)
        while time.monotonic() < begins + _HUNT_SECONDS:
            living = self._living()
            self._ambush_landing(living)
            if time.monotonic() > begins and self._strike(wanted, living):
                return
            time.sleep(0.004)

    def _ambush_landing(self, living):
        """A mover mostly imports or waits for a move, so it is left alone until it runs git."""
        if "landing git" in living.values() and self._random.random() < _AMBUSHES_A_LOOK:
            self._strike(self._random.choice(["mover", "landing git"]), living)

    def _strike(self, wanted, living):
        candidates = [process for process, kind in living.items() if kind == wanted]
        if not candidates:
            return False
        victims = [self._random.choice(candidates)]
        if self._random.random() < _SHARE_WITH_ANCESTORS.get(wanted, 0):
            # Nobody is left to tidy up, as after an out-of-memory kill.
            with suppress(psutil.Error):
                victims += [parent for parent in victims[0].parents() if parent in living]
        before = self.kills.total()
        for victim in reversed(victims):
            with suppress(psutil.Error):
                if victim.status() != psutil.STATUS_ZOMBIE:
                    victim.kill()
                    self.kills[living[victim]] += 1
        if any(living[victim] in ("daemon", "driver", "mover") for victim in victims):
            self._truncate_files()
        return self.kills.total() > before

    def _truncate_files(self):
        """Leave some of cyberine's files empty or half written, as a loss of power would."""
        time.sleep(0.02)  # for the victims' locks to be freed
        tops = {_IN_GIT_DIR: self._scene.path / ".git", _IN_STATE_DIR: self._scene.home}
        for globs, top in tops.items():
            for glob in globs:
                with suppress(OSError):
                    for path in top.glob(glob):
                        if not _is_in_use(path) and self._random.random() < _SHARE_TRUNCATED:
                            os.truncate(path, self._random.choice([0, path.stat().st_size // 2]))
                            self.truncations[re.findall(r"/(\w[\w.-]*)", glob)[-1]] += 1

    def _living(self):
        living, pids = {}, set(psutil.pids())
        self._strangers &= pids
        self._own = {pid: process for pid, process in self._own.items() if pid in pids}
        for pid in sorted(pids - self._strangers):
            with suppress(psutil.Error):
                process = self._own.get(pid) or self._identify(pid)
                if process and (kind := _kind(process)):
                    living[process] = kind
        return living

    def _identify(self, pid):
        """Return the process if it is the scene's. One with no desk may yet get one by an exec."""
        desk = (process := psutil.Process(pid)).environ().get("DESK")
        if desk == self._desk:
            self._own[pid] = process
        elif desk is not None:
            self._strangers.add(pid)
        return self._own.get(pid)


def _is_in_use(path):
    """A file of a worktree that a living process holds is not one that was left behind."""
    slot = next((up for up in path.parents if up.parent.name == "worktrees"), None)
    return slot is not None and is_held(slot / "lock")


def _kind(process):
    names = [word.rpartition("/")[2] for word in process.cmdline()]
    if names[:1] == ["git"] and "gc.auto=0" in names:
        # A landing leaves submodules alone. So do the worktrees, which have more such settings.
        lands = "submodule.recurse=false" in names and "core.splitIndex=false" not in names
        is_push = "push" in names and "--porcelain" in names
        return "landing git" if lands or is_push else "git"
    signs = {
        "reaper.py": "reaper",
        "bwrap": "sandbox",
        "agent.sh": "agent",
        "check.sh": "check",
        "teardown.sh": "teardown",
        "redis-server": "service",
        **dict.fromkeys(("pasta", "pasta.avx2", "holder.py"), "network"),
        "cyberined.landing.target": "mover",
        "cyberined": "daemon",
        "cyberine": "driver",
    }
    return next((signs[name] for name in names[:6] if name in signs), None)
