"""A user who gives random commands to real runs, and holds each answer against the rules."""

import asyncio
import json
import os
import re
from contextlib import contextmanager, suppress
from random import Random
from unittest import mock

import tomlkit

from cyberined.api.client import Client
from cyberined.api.commands import COMMANDS, RunChangedError, Tell
from cyberined.errors import CyberineError
from cyberined.landing.merge_queue import MergeQueue
from cyberined.model.plan import Plan
from cyberined.model.request import Request
from cyberined.model.run_json import parse_run, to_document
from cyberined.runs.journal import Journal
from cyberined.workers.local import LocalWorker
from tests.machine.audit import BrokenRuleError, audit_move, require
from tests.machine.world import SHARED, World, draw
from tests.project import chunk

_STEPS = 9
_HANGS_AFTER_SECONDS = 60
_MOVES = {"clean": 2, "conflicting": 5, "breaking": 3, "reset": 1}
_VERBS = {"land": 6, "pick": 6, "resume": 4, "tell": 3, "undo": 3}
"""The others have a weight of 1."""
_UNDO_MAY_FAIL = re.compile("later commits have changed|without it the check failed")


def has_two_runs(seed):
    """Say whether two runs go side by side. How those interleave differs from time to time."""
    return seed % 5 == 4


def is_steered(seed):
    """Say whether active runs are told more. When a driver sees that differs from time to time."""
    return seed >= 200


def play(seed, directory, programs):
    """Play one seed and return the count of its events, or raise `BrokenRuleError`."""
    user = User(seed, directory)
    with _sealed(user, directory / "home", programs):
        try:
            asyncio.run(user.play())
        except Exception as error:
            error.add_note("\n".join([f"seed {seed}: {user.settings}", *user.world.story]))
            raise
    return user.world.events


@contextmanager
def _sealed(user, home, programs):
    engine = {"command": ["false"], "protocol": "acp"}
    settings = user.settings | {"sandbox": "off", "engines": {"a": engine, "b": engine}}
    (home / ".config/cyberine").mkdir(parents=True)
    (home / ".config/cyberine/cyberine.toml").write_text(tomlkit.dumps(settings))
    (home / ".gitconfig").write_text("[user]\nname = Tester\nemail = tester@example.com\n")
    env = {"HOME": str(home), "PATH": programs, "LANG": "C.UTF-8", "GIT_CONFIG_NOSYSTEM": "1"}

    def workers_for(repo, run, user_only, timeline):
        return user.world, LocalWorker(repo, user_only, 1, run.id)  # that one only merges

    with (
        mock.patch.dict(os.environ, env, clear=True),
        mock.patch("cyberined.runs.context.workers_for", workers_for),
        mock.patch("cyberined.landing.land.move_target", user.world.move_target),
    ):
        yield


class User:
    def __init__(self, seed, directory):
        self.dice = dice = Random(seed)
        self.path = directory / "repo.git"
        self.world = World(self.path, seed, self._meanwhile)
        self.is_swarm = dice.random() < 0.2
        self.settings = {
            "check": "run-the-checks",
            "fleet": dice.choice([["a"], ["a"], ["a", "b"]]),
            "land": dice.choice(["verified", "verified", "always", "always", "never"]),
            "repairs": dice.choice([0, 1, 2]),
            "manual": not self.is_swarm and dice.random() < 0.2,
            "landing": dice.choice(["merge", "squash"]),
            "limits": dice.choice([{}, {}, {"calls": dice.randint(1, 4)}]),
        }
        if has_two_runs(seed):
            self.settings |= {"manual": False, "limits": {}}
        self.runs, self.versions = [], {}
        self.drivers, self.waiting = {}, {}
        """By run, the task that drives it, and that of a command which waits for the driver."""
        self.is_calm, self.audited = False, 0

    async def play(self):
        world, dice = self.world, self.dice
        self.client = await Client.open(self.path)
        world.repo = self.client.repo
        await self._act(*map(self._start, "rs" if has_two_runs(world.seed) else "r"))
        for _ in range(_STEPS):
            reports = [await self.client.get(run) for run in self.runs[-2:]]
            report, roll = dice.choice([reports[-1], *reports]), dice.random()
            landable = [one for one in reports if _offers(one, "land")]
            if roll < 0.2:
                world.move_as_the_user("reset" if report.landed else draw(dice, _MOVES))
                await self._act()
            elif roll < 0.35:
                await self._act(self._misuse(report))
            elif roll < 0.7 and len(landable) > 1 and has_two_runs(world.seed):
                await self._act(*(self._give(one, "land") for one in landable))
            else:
                await self._act(self._use(report))
        self.is_calm = True
        for run in self.runs:
            if (report := await self.client.get(run)).active:
                verb = dice.choice([one for one in ("resume", "cancel") if _offers(report, one)])
                await self._act(self._give(report, verb))
            require(not (await self.client.get(run)).active, "stop", f"{run} is still active")

    # Acting

    async def _act(self, *acts):
        """Do some things at once, and then look at all that has come of them."""
        async with asyncio.timeout(_HANGS_AFTER_SECONDS):
            await (self._in_one_queue(acts) if len(acts) > 1 else asyncio.gather(*acts))
            while self.waiting:
                await self.waiting[run := next(iter(self.waiting))]
                del self.waiting[run]
        self.world.events["step"] += 1
        for number in range(self.audited, moves := len(self.world.reflog())):
            audit_move(self.world, number, self.settings["land"])
        self.audited = moves
        for run in self.runs[-3:]:
            self._inspect(await self.client.get(run))

    async def _in_one_queue(self, acts):
        """Keep the merge queue busy until each run waits in it or has stopped, to get batches."""
        async with (queue := MergeQueue(self.client.repo, "main")).lock():
            tasks = [asyncio.create_task(act) for act in acts]
            for _ in range(100):
                await asyncio.sleep(0.02)
                with suppress(FileNotFoundError):  # no run has ever waited
                    if len(await queue.others("waiting", "")) == sum(
                        not one.done() for one in tasks
                    ):
                        break
                if all(one.done() for one in tasks):
                    break
        await asyncio.gather(*tasks)

    async def _drive(self, call):
        """Make a call that drives a run, in a task that may be interrupted."""

        def on_start(run):
            self.drivers[run] = task
            if run not in self.runs:
                self.runs.append(run)

        task = asyncio.create_task(call(await Client.open(self.path), on_start))
        await asyncio.wait([task])
        if not task.cancelled():
            report = task.result()
            require(not report.active, "stop", f"the command left {report.id} active")

    async def _start(self, run):
        plan = None
        if self.is_swarm:
            x, y = chunk("x", "work/*/*-x-*", SHARED), chunk("y", "work/*/*-y-*", "tests/**")
            plan = Plan.model_validate({"chunks": [x, y]})
        request = Request("Do the task", plan=plan)
        await self._drive(lambda client, on_start: client.run(request, run, on_start=on_start))

    async def _use(self, report):
        dice = self.dice
        require(report.actions, "actions", f"{report.id} offers nothing")
        weights = [_VERBS.get(action.verb, 1) for action in report.actions]
        action = dice.choices(report.actions, weights)[0]
        fields = {"name": action.name} if action.name else {}
        if action.force or (action.verb in ("land", "undo") and dice.random() < 0.15):
            fields["force"] = True
        if dice.random() < 0.5:
            fields["if_version"] = report.version
        earlier = len(self.world.ledger)
        await self._give(report, action.verb, **fields)
        later = [one.what for one in self.world.ledger[earlier:] if one.run == report.id]
        if action.then == "waits" and sum(what in COMMANDS for what in later) == 1:
            is_landed = (await self.client.get(report.id)).landed
            require(not is_landed, "actions", f"`{action.verb}` was not to land {report.id}")

    async def _give(self, report, verb, **fields):
        """Give a command that is offered, which therefore has to be accepted."""
        world, run = self.world, report.id
        world.note(run, f"command: {verb}", fields)
        self._write_down_consent(report, verb, fields)
        if verb not in ("cancel", "undo") and not report.landed:
            world.calls[run] = 0
        command = self._command(report, verb, fields)
        try:
            await self._drive(lambda client, on_start: client.execute(command, on_start))
        except CyberineError as error:
            is_excused = verb == "undo" and (
                _UNDO_MAY_FAIL.search(str(error)) or (await self.client.get(run)).dropped
            )
            require(is_excused, "actions", f"`{verb}` is offered for {run}, but: {error}")

    def _write_down_consent(self, report, verb, fields):
        world, run, version = self.world, report.id, None
        if verb == "land":
            version = world.stamps(run, report.work)
        elif verb == "pick":
            picked = next(one for one in report.candidates if one.name == fields["name"])
            version = world.stamps(run, picked.commit)
        if fields.get("force"):
            world.write_down(run, "forced undo" if verb == "undo" else "forced", version)
        return None if verb == "tell" and report.landed else world.write_down(run, verb, version)

    def _command(self, report, verb, fields):
        if verb == "tell":
            fields = fields | {"text": "Go on", "token": f"{self.dice.getrandbits(64):x}"}
        if verb == "pick":
            fields = {"name": "a"} | fields
        return COMMANDS[verb](run=report.id, **fields)

    async def _misuse(self, report):
        """Give a command that is not offered, or one for a version that the run has left behind."""
        world, dice, run = self.world, self.dice, report.id
        stale = [one for one in self.versions[run] if one != report.version]
        if stale and dice.random() < 0.6:
            verb, fields = dice.choice(report.actions).verb, {"if_version": dice.choice(stale)}
        else:
            verb, fields = dice.choice([one for one in COMMANDS if not _offers(report, one)]), {}
        world.note(run, "stale command" if fields else "command that is not offered", verb)

        def state():
            return self._stored(run), world.tip, world.calls.total()

        before, refusal, self.is_calm = state(), None, True
        try:
            await self.client.execute(self._command(report, verb, fields))
        except CyberineError as error:
            refusal = error
        self.is_calm = False
        require(state() == before, "refusal", f"`{verb}` {fields} has changed {run}")
        is_refused = isinstance(refusal, RunChangedError)
        require(is_refused or not fields, "refusal", f"a stale `{verb}` gave {refusal!r}")

    async def _meanwhile(self, run, moment, dice):
        """Let something happen while a job or a check is under way, or as the target moves."""
        world, roll = self.world, dice.random()
        if self.is_calm:
            return
        is_job = moment not in ("check", "before the move", "after the move")
        if roll < (0.25 if is_job else 0.1):
            world.move_as_the_user(draw(dice, _MOVES))
            world.events[f"move during a {'job' if is_job else 'check or a landing'}"] += 1
        elif run in self.waiting:
            return
        elif is_steered(world.seed) and dice.random() < (0.4 if "move" in moment else 0.12):
            await self._steer(run, moment, dice)
        elif roll > 0.95:
            world.note(run, "interruption", f"({moment})")
            self.drivers[run].cancel()
            await asyncio.Future()
        elif roll > 0.92 and is_job:
            world.note(run, "cancel during a job")
            await self.client.request_cancellation(run)
            await asyncio.Future()
        elif roll > 0.8 and moment == "review":
            report = await self.client.get(run)
            if _offers(report, "land"):
                world.note(run, "land during a review")
                self.waiting[run] = asyncio.create_task(self._land_after_the_driver(report))

    async def _steer(self, run, moment, dice):
        """Tell an active run more. Its step may be cut off by that, or end just before it is."""
        world, token = self.world, f"{dice.getrandbits(64):x}"
        if not (journal := await Journal.open(self.client.repo, run)).run.active:
            return  # this is the check or the move of an `undo`
        command = Tell(run=run, text=f"hint-{token}", token=token)
        world.note(run, f"tell during: {moment}", command.text)
        world.calls[run] = -len(self.settings["fleet"]) - self.is_swarm  # some may be starting
        if "move" in moment:
            self.waiting[run] = asyncio.create_task(self._tell_too_late(command))
            await asyncio.sleep(0.05)
            return
        await command.subject(journal, "Tester")
        world.write_down(run, "tell", command.text)
        if dice.random() < 0.5:
            await asyncio.Future()

    async def _tell_too_late(self, command):
        """Tell a run whose landing is under way. It or a new run must get the text, once."""
        world, client = self.world, await Client.open(self.path)

        def on_start(run):
            if run == command.run:
                world.write_down(run, "tell", command.text)
            else:
                world.note(run, "follow-up for a late tell")
                self.runs.append(run)
                self.waiting.setdefault(run, asyncio.ensure_future(asyncio.sleep(0)))

        report = await client.execute(command, on_start)
        times = [one.text for one in report.instructions].count(command.text)
        times += report.title == command.text
        require(times == 1, "tell", f"{report.id} has {command.text} {times} times")

    async def _land_after_the_driver(self, report):
        """Give `land` for a run that is being driven. By its turn, the run may have changed."""
        world, run = self.world, report.id
        entry = self._write_down_consent(report, "land", {})
        world.calls[run] -= self._allowance  # it is not known here when the command takes effect
        command = self._command(report, "land", {"if_version": report.version})
        try:
            await (await Client.open(self.path)).execute(command)
        except CyberineError:
            world.ledger.remove(entry)

    # Looking

    @property
    def _allowance(self):
        """Four calls for each competitor, chunk, repair and fix, and eight to spare."""
        parts = len(self.settings["fleet"]) + self.settings["repairs"] + 3 * self.is_swarm
        return self.settings["limits"].get("calls", 4 * parts + 8)

    def _stored(self, run):
        return self.world.git.revparse_single(f"refs/cyberine/runs/{run}:run.json").data

    def _inspect(self, report):
        world, run, stored = self.world, report.id, self._stored(report.id)
        status = json.loads(stored)["status"]
        if report.version not in self.versions.setdefault(run, []):
            self.versions[run].append(report.version)
            stop = "dropped" if report.dropped else status["kind"]
            world.note(run, f"stop: {stop} {status.get('cause', '')}".strip(), report.reason)
        require(status.get("cause") not in ("bug", "error"), "bug", report.reason)
        is_same = to_document(parse_run(run, stored)) == json.loads(stored)
        require(is_same, "storage", f"run.json of {run} changes when it is read and written")
        calls = world.calls[run]
        require(calls <= self._allowance, "allowance", f"{run} has made {calls} calls")
        for verb in re.findall(r"cyberine (\w+)", f"{report.next} {report.reason}"):
            if verb in COMMANDS and not _offers(report, verb):
                raise BrokenRuleError("advice", f"`{verb}` is not offered: {report.reason}")


def _offers(report, verb):
    return any(action.verb == verb for action in report.actions)
