"""The upstream's other users, who push to it, and its network, which fails at times."""

import copy
import time

_OUTAGE_SECONDS = (0.2, 2.5)


class Others:
    def __init__(self, scene, random):
        self._scene, self._random = scene, random
        self.clone = copy.copy(scene)
        self.clone.path = scene.root / "others"
        scene.git("clone", "--quiet", scene.target.path, self.clone.path)
        self.commits = set()
        self.outages, self._back_at = 0, 0

    def act(self):
        if time.monotonic() > self._back_at:
            self.end_outage()
            if self._random.random() < 0.04:
                self._scene.link.unlink()
                self.outages += 1
                self._back_at = time.monotonic() + self._random.uniform(*_OUTAGE_SECONDS)
        if self._random.random() < 0.12:
            self.catch_up()
            commit = self.clone.commit({"theirs.txt": f"{len(self.commits)}\n"})
            if self.clone.execute("git", "push", "--quiet").returncode == 0:
                self.commits.add(commit)

    def end_outage(self):
        if not self._scene.link.exists():
            self._scene.link.symlink_to(self._scene.target.path)

    def catch_up(self):
        self.clone.git("fetch", "--quiet")
        self.clone.git("reset", "--quiet", "--hard", "origin/main")
