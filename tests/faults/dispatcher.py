"""Keeping two daemons and a few runs going, with the commands that a user would use."""

from collections import Counter

from cyberined.model.names import COMMANDS, REPLIES, REQUESTS
from cyberined.model.states import ACTIVE
from tests.faults.scene import is_turned_down, rival_of, squashes

_MODES = ("compete", "swarm", "fusion")
_RUNS_AT_ONCE = 3
_RUNS_FOR_EACH_BACKLOG = 3


def _is_blocked(record):
    return any(one["kind"] == "blocked" for one in record["decision"]["doubts"])


def _is_approved(record):
    """A careful user gives `land` only for a version that is reviewed and not rejected."""
    review = record["decision"]["review"]
    return review and review["verdict"] != "reject" and not review["error"]


class Dispatcher:
    def __init__(self, scene, user, random):
        self._scene, self._user, self._random = scene, user, random
        self._daemons = [None, None]
        self._commands = {}
        """By run: the latest foreground command."""
        self.hints = {}
        """By text: the latest `tell` to an active run, as its process or the name of its ref."""
        self.modes = {}
        self.backlogs = []
        self.open = []
        self.interventions = Counter()

    def tend(self, *, submitting):
        for number, daemon in enumerate(self._daemons):
            if daemon is None or daemon.poll() is not None:
                self._daemons[number] = self._scene.spawn("cyberined", self._scene.path)
        for run in list(self.open):
            if not (command := self._commands.get(run)) or command.poll() is not None:
                self._attend_backlog(run) if run in self.backlogs else self._attend(run)
        waits = (one for one in self._scene.ledger() if one.deed.startswith("awaits"))
        for run, number in {(one.run, one.deed[-1]) for one in waits if one.run in self.open}:
            self._steer(run, f"hint-{run}-{number}")
        while submitting and len(self.open) < _RUNS_AT_ONCE:
            self._submit()

    def stop_daemons(self):
        for daemon in self._daemons:
            daemon.terminate()
        for daemon in self._daemons:
            daemon.wait(60)

    def _submit(self):
        if len(self.modes) > _RUNS_FOR_EACH_BACKLOG * len(self.backlogs) + 1:
            self.backlogs.append(name := f"b{len(self.backlogs)}")
            self.open.append(name)
            self._give(name)
            return
        run = f"r{len(self.modes)}"
        self.modes[run] = mode = _MODES[len(self.modes) % len(_MODES)]
        self.open.append(run)
        if mode != "swarm" and self._random.random() < 0.2:
            self._user.obstruct(run)
        if self._random.random() < 0.5:
            self._start(run)
        else:
            self._push(run)

    def _push(self, run):
        landing = "squash" if squashes(run) else "merge"
        trailers = f"Cyberine-Mode: {self.modes[run]}\nCyberine-Landing: {landing}\n"
        request = self._scene.request(f"Do {run}\n\n{trailers}")
        self._scene.execute("git", "push", ".", f"{request}:{REQUESTS}{run}")

    def _start(self, run):
        self._commands[run] = self._scene.start(
            f"--mode={self.modes[run]}", "--squash" if squashes(run) else "--no-squash", id=run
        )

    def _give(self, name):
        scene, landing = self._scene, "squash" if squashes(name) else "merge"
        text = "".join(f"- {name}x{number}\n" for number in (1, 2, 3, 4))
        if self._random.random() < 0.5:
            scene.write({name: text}, scene.root)
            flags = ("--squash" if squashes(name) else "--no-squash", f"-F{scene.root / name}")
            self._commands[name] = scene.spawn("cyberine", "run", "--each", f"--id={name}", *flags)
        else:
            trailers = f"Cyberine-Each: true\nCyberine-Landing: {landing}\n"
            request = scene.request(f"A backlog\n\n{text}\n{trailers}")
            scene.execute("git", "push", ".", f"{request}:{REQUESTS}{name}")

    def _attend_backlog(self, name):
        """Wait until the backlog is at rest, and make the decision that it names."""
        record = self._scene.state(name)
        if record["state"] is None:
            if not self._scene.refs(REQUESTS + name):
                self._give(name)
        elif record["state"] == "completed":
            self.open.remove(name)
        elif item := record["status"].get("decision"):
            own = self._scene.state(item)
            if own["state"] not in (*ACTIVE, "completed", "cancelled"):
                self._ask("cancel", item) if is_turned_down(item) else self._decide(item, own)
                self._commands[name] = self._commands.get(item)
        elif record["state"] not in ACTIVE:
            self._ask("resume", name)

    def _attend(self, run):
        record = self._scene.state(run)
        state = record["state"]
        if state is None:
            if run in self._commands:  # it was killed before it had made its request
                self._start(run)
            elif not self._scene.refs(REQUESTS + run):  # the push met a lock
                self._push(run)
        elif state in ("completed", "cancelled") or (state == "failed" and self._has_lost(run)):
            self._user.make_way(run)
            self.open.remove(run)
        elif state not in ACTIVE and self._has_lost(run):
            self._ask("cancel", run)
        else:
            self._decide(run, record)

    def _decide(self, run, record):
        state = record["state"]
        if record["status"].get("cause") == "checkout":
            self._user.make_way(run)  # the daemons do the rest
        elif record["question"]:
            self._answer(run)
        elif state == "awaiting-decision":
            self._ask("synthesize" if record["mode"] == "fusion" else "judge", run)
        elif state == "ready" and _is_blocked(record):  # `resume` would only hold it again
            self._ask("tell", run, "Finish the task")
        elif state not in ACTIVE:
            self._ask("land" if state == "ready" and _is_approved(record) else "resume", run)

    def _has_lost(self, run):
        return (rival := rival_of(run)) and self._scene.state(rival)["state"] == "completed"

    def _answer(self, run):
        """Push the answer for the daemons, or type it."""
        if self._scene.refs(COMMANDS + run):
            return
        if self._random.random() < 0.5:
            self._ask("tell", run, "The answer")
            return
        scene = self._scene
        command = scene.git("commit-tree", "-m", f"tell {run} The answer", "HEAD^{tree}")
        if not scene.execute("git", "push", ".", f"{command}:{COMMANDS}{run}").returncode:
            self.interventions["pushed tell"] += 1

    def _steer(self, run, hint):
        """Tell an active run more. Do so again only after an error, and if the run lacks it."""
        scene, sent = self._scene, self.hints.get(hint)
        if isinstance(sent, str):
            reply = scene.execute("git", "log", "--format=%s", REPLIES + sent).stdout
            has_failed = reply.strip() == "refused"
        else:
            has_failed = sent is None or sent.poll()
        if not has_failed or hint in (one["text"] for one in scene.state(run)["instructions"]):
            return
        self.interventions["tell to an active run"] += 1
        if self._random.random() < 0.5:
            self.hints[hint] = scene.spawn("cyberine", "tell", run, hint, "--bg")
            return
        name = f"{hint}-{self.interventions['tell to an active run']}"
        command = scene.git("commit-tree", "-m", f"tell {run} {hint}", "HEAD^{tree}")
        if not scene.execute("git", "push", ".", f"{command}:{COMMANDS}{name}").returncode:
            self.hints[hint] = name

    def _ask(self, command, run, *arguments):
        self.interventions[command] += 1
        self._commands[run] = self._scene.spawn("cyberine", command, run, *arguments)
