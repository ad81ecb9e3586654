"""A person at work in the checkout, who remembers every byte that they wrote."""

import itertools

_TRACKED = [f"mine/{number}.txt" for number in range(4)]
_LOOSE = ["notes.txt", "mine/draft.txt", "mine/secret.ignored"]


class User:
    def __init__(self, scene, random, *, commits):
        self._weights = [5, 2, int(commits), 2]
        self._scene, self._random = scene, random
        self._serial = itertools.count()
        self.files = dict.fromkeys(_TRACKED, "at first\n")
        scene.commit(self.files)
        self.staged, self.committed = dict(self.files), dict(self.files)
        self.first_commit = scene.tip()
        self.commits = []
        """Their subjects."""
        self.edits = self.packs = 0
        self.complaints = []

    def act(self):
        self.look()
        deeds = [self._edit, self._stage, self._commit, self._pack]
        self._random.choices(deeds, self._weights)[0]()

    def look(self):
        for name, content in self.files.items():
            path = self._scene.path / name
            found = path.read_text() if path.exists() else None
            if found != content:
                self.complaints.append(f"{name} holds {found!r}, not {content!r}")
                self._write(name)

    def obstruct(self, run):
        """Put an untracked file where the run's result will want one."""
        self._write(f"work/{run}/whole/first")

    def make_way(self, run):
        self.look()
        if self.files.pop(name := f"work/{run}/whole/first", None):
            (self._scene.path / name).unlink()

    def _write(self, name):
        self.files[name] = f"edit {next(self._serial)}\n"
        self._scene.write({name: self.files[name]})
        self.edits += 1

    def _edit(self):
        self._write(self._random.choice(_TRACKED + _LOOSE))

    def _stage(self):
        self._write(name := self._random.choice(_TRACKED))
        if self._git("add", name):
            self.staged[name] = self.files[name]

    def _commit(self):
        """Without naming paths, so that it takes along whatever a landing has left staged."""
        self._stage()
        subject = f"The user's commit {next(self._serial)}"
        if self._git("commit", "--message", subject):
            self.commits.append(subject)
            self.committed = dict(self.staged)

    def _pack(self):
        self.packs += self._git("pack-refs", "--all")

    def _git(self, *args):
        """Git refuses while a landing has the checkout, and the person just goes on."""
        return self._scene.execute("git", *args).returncode == 0
