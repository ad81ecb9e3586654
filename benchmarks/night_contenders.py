"""The contenders of the night benchmark, and the count of what each has landed."""

import asyncio
import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from subprocess import DEVNULL
from typing import NamedTuple

from benchmarks import night_agent
from benchmarks.night_agent import NEED_THE_USER, Git, Patch
from benchmarks.night_history import CHECK_SECONDS, History, Task, levels
from benchmarks.rig import Rig, rig, timed, until
from benchmarks.throughput import run_ralphy
from cyberined.config.recipes import project as recipes
from cyberined.config.recipes import setting_line
from cyberined.config.recipes.from_commands import check_files_for
from cyberined.git.command import Git as GitCommand
from cyberined.model.names import Oid

_BACKLOG = "night"
_REPAIRS = 2
_LIMIT, _OVERLOAD = "Usage limit reached. Try again in {seconds}s", "API Error: 529 Overloaded"
_TROUBLE_SECONDS = 10
_CLAUDE = """#!/bin/sh
[ "$1" = --version ] && { echo 1.0.0; exit; }
task=$({ echo "$*"; cat; } | grep -o 'task-[0-9]*' | head -1)
CYBERINE_ROLE=implement CYBERINE_RUN=$task "$HOME/agent" </dev/null | grep -q 'STATUS: done' &&
    git commit -qa -m 'Do a task' -m "Cyberine-Run: $task"
git clean -qfd
echo '{"type":"result","subtype":"success","is_error":false,"result":"done"}'
"""


class Night(NamedTuple):
    """What every contender is given."""

    history: History
    tasks: Sequence[Task]
    behaviours: Sequence[str]
    seconds: float
    """The working time of each agent call."""
    timeout: int
    """The seconds after which an author is stopped."""
    is_unprotected: bool
    """Whether cyberine may land changes to protected paths, as its rivals do."""


class Outcome(NamedTuple):
    counts: Counter[str]
    seconds: float


class Project:
    """A repository at the commit before the first task, with the stand-ins as its agents."""

    def __init__(self, bench: Rig, night: Night) -> None:
        self.bench, self.night, self.marks = bench, night, bench.root / "marks"
        counting = f"echo >> {self.marks}/suites; "
        self.check = counting + night.history.check
        bench.run("git", "fetch", "-q", str(night.history.git.directory), "HEAD:refs/night/history")
        bench.run("git", "reset", "-q", "--hard", night.tasks[0].patch.old)
        script = shutil.copy(night_agent.__file__, self.marks)
        python = os.path.realpath(sys.executable)
        check_files = asyncio.run(_check_files(bench, night.history.check, counting))
        bench.configure(
            f"exec {shlex.join([python, '-IS', str(script), str(self.marks)])}",
            top=f'roles.review = "agent"\nroles.plan = "agent"\nrepairs = {_REPAIRS}\n'
            f'limits.timeout = "{night.timeout}s"\nlimits.check_timeout = "{CHECK_SECONDS}s"\n'
            + ('protect = ["!**"]\n' if night.is_unprotected else "")
            + (setting_line("check_files", check_files) if check_files else ""),
            check=self.check,
        )
        self.start = bench.run("git", "rev-parse", "main")

    def brief_agents(self, ids: Sequence[str], order: Sequence[object] = ()) -> None:
        tasks = {
            name: {"patch": task.patch, "behaviour": behaviour}
            for name, task, behaviour in zip(
                ids, self.night.tasks, self.night.behaviours, strict=True
            )
        }
        brief = {"seconds": self.night.seconds, "backlog": _BACKLOG, "plan": order, "tasks": tasks}
        brief["check"] = self.check
        self.bench.write(self.marks / "new", json.dumps(brief)).rename(self.marks / "night.json")

    def number_tasks(self) -> list[str]:
        """Brief the agents for a contender that gives the tasks no ids, and return theirs."""
        self.brief_agents(ids := [f"task-{at + 1}" for at in range(len(self.night.tasks))])
        return ids

    def passes(self) -> bool:
        command = ["timeout", str(CHECK_SECONDS), "sh", "-c", self.check]
        bench = self.bench
        done = subprocess.run(command, cwd=bench.path, env=bench.env, capture_output=True)
        bench.run("git", "clean", "-qfdx")
        return done.returncode == 0

    def count(self, ids: Sequence[str]) -> tuple[Counter[str], set[int]]:
        """Count the calls and the landings, and return the tasks that have landed right too."""
        calls = (self.marks / "calls").read_text().splitlines()
        suites = len((self.marks / "suites").read_text())
        right, faults = judge(Git(self.bench.path), self.start, self.night.tasks, ids)
        self.bench.sh("git checkout -qf main && git clean -qfdx")
        if not self.passes():
            faults.append("the branch fails the check")
        for fault in faults:
            print(f"  wrong: {fault}")
        counts = Counter(
            tasks=len(ids),
            right=len(right),
            wrong=len(faults),
            first_attempts=sum(call.startswith("implement 1 ") for call in calls),
            calls=len(calls),
            suites=suites,
        )
        return counts, right


async def _check_files(bench: Rig, check: str, counting: str) -> str | None:
    """Return the `check_files` that `init` writes. Where it runs the whole check, that counts."""
    head = Oid(bench.run("git", "rev-parse", "HEAD"))
    found = await check_files_for(await recipes.Project.read(GitCommand(bench.path), head), check)
    return found and found.replace(f"then\n  {check}\n", f"then\n  {counting}{check}\n")


def judge(
    git: Git, start: str, tasks: Sequence[Task], ids: Sequence[str]
) -> tuple[set[int], list[str]]:
    """Read main's history. Return the tasks that have landed right, and all that is wrong."""
    right: set[int] = set()
    faults = []
    for commit in git("rev-list", "--first-parent", "--reverse", f"{start}..main").split():
        # ralphy's merge commit has no trailer, and the commit that it merges has.
        named = git("log", "--format=%(trailers:key=Cyberine-Run,valueonly)", f"{commit}^-")
        name = next(iter(named.split()), "")
        if name not in ids or (at := ids.index(name)) in right:
            faults.append(f"{commit} belongs to no task, or to one that had landed")
        elif git.effect(Patch(f"{commit}^", commit)) != git.effect(tasks[at].patch):
            faults.append(f"{name} has landed with another change than its own")
        elif not right.issuperset(tasks[at].needs):
            faults.append(f"{name} has landed without what it builds on")
        else:
            right.add(at)
    # An effect does not say where in a file its lines are, so the whole tree is compared too.
    tree: str | None = start
    for at in sorted(right):
        tree = tree and git.applied(tasks[at].patch, tree)
    if not faults and (tree is None or git.paths(Patch(tree, "main"))):
        faults.append("the branch differs from its tasks' patches, applied in the history's order")
    return right, faults


@contextmanager
def project_for(night: Night) -> Iterator[Project]:
    with rig() as bench:
        yield Project(bench, night)


def serial_loop(night: Night) -> Outcome:
    """Take the tasks in order. Keep each that passes the check and the review, and skip others."""
    with project_for(night) as project:
        ids = project.number_tasks()
        began = time.monotonic()
        for name in ids:
            project.bench.sh("git checkout -qf --detach main && git clean -qfdx")
            if _is_finished(project, name):
                project.bench.run("git", "branch", "-f", "main")
        seconds = time.monotonic() - began
        return Outcome(project.count(ids)[0], seconds)


def _is_finished(project: Project, name: str) -> bool:
    bench = project.bench

    def call(role: str, turn: int) -> str:
        env = bench.env | {"CYBERINE_ROLE": role, "CYBERINE_RUN": name, "CYBERINE_TURN": str(turn)}
        return subprocess.check_output(
            [bench.root / "agent"],
            cwd=bench.path,
            env=env,
            input="",
            text=True,
            timeout=project.night.timeout,
        ).strip()

    for turn in range(1, _REPAIRS + 2):
        try:
            if not call("implement", turn).endswith("STATUS: done"):
                return False
        except subprocess.TimeoutExpired:
            continue
        message = f"Do a task\n\nCyberine-Run: {name}"
        bench.sh(f"git reset -q --soft main && git commit -qa --allow-empty -m '{message}'")
        if project.passes() and call("review", turn).endswith("VERDICT: approve"):
            return True
    return False


def ralphy(night: Night, *, is_parallel: bool) -> Outcome:
    """Give ralphy the tasks in order, or in parallel groups by what they build on."""
    with project_for(night) as project:
        bench, ids = project.bench, project.number_tasks()
        bench.write(bench.root / "bin/claude", _CLAUDE)
        groups = dict(zip(ids, levels(night.tasks), strict=True))
        if is_parallel:
            groups = dict(sorted(groups.items(), key=lambda task: task[1]))
        seconds = timed(lambda: run_ralphy(bench, groups, 8 if is_parallel else 1))
        return Outcome(project.count(ids)[0], seconds)


def backlog(night: Night, order: Sequence[object], *, is_troubled: bool = False) -> Outcome:
    """Give cyberine all tasks as one backlog, and wait until nothing can move without the user."""
    with project_for(night) as project, ExitStack() as daemon:
        bench = project.bench
        daemon.enter_context(bench.daemon())
        items = (f"- [ ] {task.subject} ({task.patch.new[:7]})\n" for task in night.tasks)
        file = bench.write(bench.root / "backlog.md", "".join(items))
        began = time.monotonic()
        ids = bench.run("cyberine", "run", "--each", "-F", str(file), "--id", _BACKLOG).split()
        project.brief_agents(ids, order)
        # Its exit code only says whether anything needs the user.
        wait = ["cyberine", "wait", _BACKLOG]
        with subprocess.Popen(
            wait, cwd=bench.path, env=bench.env, stdout=DEVNULL, stderr=DEVNULL
        ) as waiting:
            if is_troubled:
                _make_trouble(project, daemon, waiting)
        seconds = time.monotonic() - began
        counts, right = project.count(ids)
        for at in sorted(can_finish(night) - right):
            run = bench.state(ids[at])
            print(f"  not landed: {ids[at]} ({night.behaviours[at]}): {run['reason'][:200]}")
        return Outcome(counts, seconds)


def _make_trouble(project: Project, daemon: ExitStack, waiting: "subprocess.Popen[bytes]") -> None:
    """Bring a limit, an overload and another limit, and restart the daemon in and between them."""
    bench, calls = project.bench, project.marks / "calls"

    def count(*, refused: bool) -> int:
        lines = calls.read_text().splitlines() if calls.exists() else []
        return sum(line.startswith("refused") == refused for line in lines)

    def await_calls(number: float, *, refused: bool = False) -> None:
        until(lambda: waiting.poll() is not None or count(refused=refused) >= number, 0.05)

    def refuse(message: str) -> None:
        before, trouble = count(refused=True), [message, time.time() + _TROUBLE_SECONDS]
        bench.write(project.marks / "next", json.dumps(trouble)).rename(project.marks / "trouble")
        await_calls(before + 1, refused=True)

    def restart() -> None:
        daemon.close()
        daemon.enter_context(bench.service("cyberined", ".", ready="serving"))

    # Each task takes at least two calls, unless it needs the user.
    step = len(can_finish(project.night)) / 2
    await_calls(step)
    refuse(_LIMIT)
    restart()
    await_calls(2 * step)
    refuse(_OVERLOAD)
    await_calls(3 * step)
    restart()
    await_calls(4 * step)
    refuse(_LIMIT)
    print(f"  the provider has refused {count(refused=True)} calls by the start of the last limit")


def can_finish(night: Night) -> set[int]:
    stuck = {at for at, one in enumerate(night.behaviours) if one in NEED_THE_USER}
    return {at for at, task in enumerate(night.tasks) if stuck.isdisjoint([at, *task.needs])}
