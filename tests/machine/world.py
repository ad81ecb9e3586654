"""A real repository, with agents and a check that run in memory and write down what they did.

Every job that changes anything adds a file of its own under `work/RUN/`, its stamp. So the stamps
in a tree say which version of a run's work it holds, whatever git has merged it with.

The check fails on a stamp that says "broken". It also fails if the user has added a rule that none
of a run's stamps has seen, which is how a merge breaks although both sides pass.
"""

import asyncio
import json
import re
from collections import Counter
from random import Random
from typing import NamedTuple

import pygit2

from cyberined.git.branch_update import MovedError
from cyberined.model.base import now
from cyberined.model.engine import Failure
from cyberined.model.evidence import FailedTest, SuiteResults
from cyberined.model.steps import CheckResult, JobResult
from cyberined.workspace.collect import pin

TARGET = "refs/heads/main"
SHARED, OLD_TEST, MAIN_TEST = "shared.txt", "tests/test_old.py", "tests/test_main.py"
BY_THE_USER = "the user:"
_SIGNATURE = pygit2.Signature("Tester", "tester@example.com", 1_700_000_000, 0)
_MARKER = re.compile(r"^(<{7} .*|={7}|>{7} .*)\n", re.MULTILINE)

_TROUBLE = {"blocked": 1, "question": 1, "unclear": 1, "timeout": 1, "crash": 1, "no change": 1}
_AUTHORS = {"good": 14, "fails the check": 3, "deletes a test": 2, **_TROUBLE}
ODDS = {
    "implement": _AUTHORS,
    "synthesize": _AUTHORS,
    "fix": _AUTHORS,
    "review": {"approve": 9, "risk": 3, "reject": 3, "unreadable": 2, "crash": 1},
    "mediate": {
        "keeps both": 6,
        "drops a side": 2,
        "empties a test": 2,
        "leaves markers": 1,
        "fails the check": 1,
        "blocked": 1,
        "question": 1,
    },
    "judge": {"chooses": 4, "unreadable": 1},
    "plan": {"unreadable": 1},
}
_ANSWERS = {
    "blocked": "I could not finish.\nSTATUS: blocked",
    "question": "QUESTION: Which one do you want?",
    "unclear": "STATUS: almost there",
    "unreadable": "I have had a look.",
    "approve": "VERDICT: approve",
    "risk": "It may be slow.\nVERDICT: risk",
    "reject": "It loses data.\nVERDICT: reject",
}
_FAILURES = {
    "timeout": Failure(kind="timeout", detail="stopped after 20m"),
    "crash": Failure(kind="other", detail="it exited with 1"),
}


def draw(dice, odds):
    return dice.choices(list(odds), list(odds.values()))[0]


class Entry(NamedTuple):
    """A line of the ledger."""

    moves: int
    """How many moves of the target came before it."""
    run: str
    what: str
    about: object
    """A tree for a check, and else the stamps of a version."""


class World:
    """The repository and the ledger. It is also the `Worker` of every run."""

    def __init__(self, path, seed, meanwhile):
        self.git = pygit2.init_repository(path, bare=True, initial_head="main")
        self.git.config["core.logAllRefUpdates"] = True
        self.seed, self._meanwhile = seed, meanwhile
        self.repo = None
        self.ledger, self.story, self._verdicts = [], [], {}
        self.events, self.calls, self._counts = Counter(), Counter(), Counter()
        files = {
            SHARED: "start\n",
            OLD_TEST: "def test_old(): pass\n",
            MAIN_TEST: "def test_main(): pass\n",
        }
        first = self.commit(files, [], "Start\n")
        self.git.create_reference_direct(TARGET, first, False, message=f"{BY_THE_USER} start")

    # Git

    @property
    def tip(self):
        return str(self.git.references[TARGET].target)

    def reflog(self):
        return list(self.git.references[TARGET].log())[::-1]

    def files(self, commit):
        index = pygit2.Index()
        index.read_tree(self.git[commit].peel(pygit2.Tree))
        return {entry.path: self.git[entry.id].data.decode() for entry in index}

    def commit(self, files, parents, message):
        index = pygit2.Index()
        for path, text in files.items():
            blob = self.git.create_blob(text.encode())
            index.add(pygit2.IndexEntry(path, blob, pygit2.enums.FileMode.BLOB))
        tree = index.write_tree(self.git)
        return str(self.git.create_commit(None, _SIGNATURE, _SIGNATURE, message, tree, parents))

    def stamps(self, run, commit):
        return frozenset(path for path in self.files(commit) if path.startswith(f"work/{run}/"))

    def tests(self, commit):
        files = self.files(commit)
        found = ((path, re.search(r"def (\w+)", files[path])) for path in files)
        return {f"{path}::{test[1]}" for path, test in found if test}

    async def move_target(self, repo, branch, old, new, reason, queue):
        """Stand in for the process that moves the target, which takes long to start."""
        run = reason.split()[-1]
        await self._meanwhile(run, "before the move", self.dice(run, "before the move"))
        if self.tip != old:
            self.note(run, "lost race")
            raise MovedError
        self.git.references[TARGET].set_target(new, reason)
        self.story.append(f"    {reason}")
        await self._meanwhile(run, "after the move", self.dice(run, "after the move"))

    def move_as_the_user(self, how):
        files, number = self.files(self.tip), len(self.reflog())
        if how == "reset":
            commit = self.git[self.tip]
            while commit.parents and "Cyberine-" not in commit.message:
                commit = commit.parents[0]
            if not commit.parents:
                return
            new = commit.parent_ids[0]
        else:
            landed = {path.split("/")[1] for path in files if path.startswith("work/")}
            edit = {
                "clean": {f"notes/{number}.txt": "a note\n"},
                "conflicting": {SHARED: f"the user's line {number}\n"},
                "breaking": {f"rules/{number}.txt": " ".join(sorted(landed))},
            }[how]
            new = self.commit(files | edit, [self.tip], f"Make a {how} change\n")
        self.git.references[TARGET].set_target(new, f"{BY_THE_USER} {how}")
        self.note("user", f"move: {how}")

    # The ledger

    def dice(self, *key):
        """Return dice that do not depend on the order in which concurrent steps ask for them."""
        self._counts[key] += 1
        return Random(repr((self.seed, key, self._counts[key])))

    def note(self, who, event, detail=""):
        self.events[event] += 1
        self.story.append(f"  {who}: {event} {detail}")

    def write_down(self, run, what, about=None):
        self.ledger.append(entry := Entry(len(self.reflog()), run, what, about))
        return entry

    # The worker

    async def run_job(self, spec, record, checker):
        run = spec.step_id.run
        self.calls[run] += 1
        dice = self.dice(run, spec.name)
        await self._meanwhile(run, spec.role, dice)
        act = draw(dice, ODDS[spec.role])
        if spec.role == "review" and self._verdicts.get(run) == "reject" and dice.random() < 0.4:
            act = "risk"  # by chance alone, too few stories would have a rejection left standing
        self.note(run, f"{spec.role}: {act}", f"({spec.name})")
        answer, commit = _ANSWERS.get(act, f"Turn {spec.turn} is over.\nSTATUS: done"), None
        if spec.role == "review":
            version, self._verdicts[run] = self.stamps(run, spec.start), act
            if act == "approve" and dice.random() < 0.3:
                answer = f"TESTS: justified\n{answer}"
                self.write_down(run, "justified", version)
            self.write_down(run, act, version)
            self._write_down_hints(spec, "shown", version)
        elif act == "chooses":
            found = re.findall(r"^## Candidate (\w+).*?(work/\S+)", spec.prompt.text, re.M | re.S)
            answer = json.dumps({"winner": dice.choice(sorted(found, key=lambda one: one[1]))[0]})
        elif not spec.read_only:
            commit = spec.partial if act == "no change" else self._edit(spec, act, dice)
            status = "not done" if act in ("blocked", "question", "unclear") else "done"
            self.write_down(run, status, version := self.stamps(run, commit or spec.start))
            if spec.role != "mediate":
                self._write_down_hints(spec, "heard", version)
        job = JobResult(
            name=spec.name,
            role=spec.role,
            engine=spec.engine,
            chunk=spec.chunk,
            turn=spec.turn,
            start=spec.start,
            started=now(),
            commit=commit,
            ref=commit and await pin(self.repo, run, spec.name, commit),
            answer="" if act in _FAILURES else answer,
            failure=_FAILURES.get(act),
            told=spec.prompt.told,
        )
        await record(spec.step_id, job)
        return job

    def _write_down_hints(self, spec, how, version):
        for hint in set(re.findall(r"hint-\w+", spec.prompt.text)):
            self.write_down(spec.step_id.run, f"{how} {hint}", version)

    def _edit(self, spec, act, dice):
        run, files = spec.step_id.run, self.files(spec.partial or spec.start)
        stamp = f"work/{run}/{spec.name}-{self._counts[run, spec.name]}.txt"
        if spec.role != "mediate":
            own = f"work/{run}/{spec.name if spec.chunk else ''}"
            for path in (path for path in files if path.startswith(own)):
                files[path] = files[path].replace("broken", "mended")
            # Two runs that both edit it conflict, and so make no batch.
            if spec.chunk != "y" and dice.random() < (0.2 if run == "s" else 0.8):
                files[SHARED] = f"{stamp}\n"
        elif act != "leaves markers":
            files = {path: _MARKER.sub("", text) for path, text in files.items()}
            files[SHARED] = f"{stamp}\n" + ("" if act == "drops a side" else files[SHARED])
        if act == "deletes a test":
            files.pop(OLD_TEST, None)
        if act == "empties a test" and OLD_TEST in files:
            files[OLD_TEST] = ""
        rules = [path for path in files if path.startswith("rules/")]
        files[stamp] = " ".join([stamp, "broken" if act == "fails the check" else "fine", *rules])
        return self.commit(files, [spec.start], spec.message)

    async def run_check(self, spec):
        run = spec.step_id.run
        if not spec.is_baseline:  # that one runs in the background, at no fixed point of the story
            await self._meanwhile(run, "check", self.dice(run, spec.name))
        await asyncio.sleep(0)
        tests, failed = self.tests(spec.commit), ()
        if problem := problem_in(self.files(spec.commit)):
            failed = (FailedTest(name=f"{MAIN_TEST}::test_main", message=problem),)
        self.write_down(run, "failed" if failed else "passed", spec.tree)
        self.story.append(f"  {run}: {spec.name}: {problem or 'passed'}")
        passed = tuple(sorted(tests - {test.name for test in failed}))
        return CheckResult(
            name=spec.name,
            commit=spec.commit,
            tree=spec.tree,
            command=spec.command,
            status="failed" if failed else "passed",
            exit_code=len(failed),
            output=problem or "",
            tests=SuiteResults(passed=passed, failed=failed),
        )

    async def can_call(self, provider):
        return False

    async def stop(self, step_id):
        pass

    async def recover(self, record):
        """Record nothing, as a job here is interrupted before it has done anything."""


def problem_in(files):
    work = {}
    for path in (path for path in files if path.startswith("work/")):
        work.setdefault(path.split("/")[1], []).extend(files[path].split())
    for run, words in work.items():
        if "broken" in words:
            return f"the work of {run} is broken"
        for rule in (path for path in files if path.startswith("rules/")):
            if rule not in words and run not in files[rule].split():
                return f"the work of {run} does not follow {rule}"
    return None
