"""How much of a backlog lands right with nobody there, beside a serial loop.

python -m benchmarks.night --project PATH CHECK TASKS [--project ...]

docs/night.md has the method.
"""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from random import Random
from statistics import geometric_mean
from subprocess import DEVNULL
from typing import NamedTuple

from benchmarks import night_agent
from benchmarks.night_agent import NEED_THE_USER, Git, Patch
from benchmarks.night_history import CHECK_SECONDS, History, Task, direct_dependencies
from benchmarks.rig import Rig, rig, until

_SHARES = {"wrong": 0.2, "weakens": 0.1, "slow": 0.05, "blocked": 0.03, "asks": 0.03}
_SCENARIOS = {"all": "every task can finish", "some": "some tasks need the user"}
_BACKLOG = "night"
_LOOP = "serial loop"
_REPAIRS = 2
_TROUBLED = "limits, overload and restarts"
_LIMIT, _OVERLOAD = "Usage limit reached. Try again in {seconds}s", "API Error: 529 Overloaded"
_TROUBLE_SECONDS = 10


class Night(NamedTuple):
    """What every contender is given."""

    history: History
    tasks: Sequence[Task]
    behaviours: Sequence[str]
    seconds: float
    """The working time of each agent call."""
    timeout: int
    """The seconds after which an author is stopped."""


class Outcome(NamedTuple):
    counts: Counter[str]
    seconds: float


def deal(number: int, draw: Random) -> list[str]:
    """Give each behaviour its share of the tasks."""
    behaviours = [one for one, share in _SHARES.items() for _ in range(round(share * number))]
    behaviours += ["right"] * (number - len(behaviours))
    return draw.sample(behaviours, number)


def plan(tasks: Sequence[Task], missed: float, draw: Random) -> list[dict[str, object]]:
    """Return the planner's answer, which lacks a share of the direct dependencies."""
    edges = direct_dependencies(tasks)
    known = sorted(draw.sample(edges, len(edges))[round(missed * len(edges)) :])
    return [
        {"item": at + 1, "after": [needed + 1 for task, needed in known if task == at]}
        for at in range(len(tasks))
    ]


class Project:
    """A repository at the commit before the first task, with the stand-ins as its agents."""

    def __init__(self, bench: Rig, night: Night) -> None:
        self.bench, self.night, self.marks = bench, night, bench.root / "marks"
        self.check = f"echo >> {self.marks}/suites; {night.history.check}"
        bench.run("git", "fetch", "-q", str(night.history.git.directory), "HEAD:refs/night/history")
        bench.run("git", "reset", "-q", "--hard", night.tasks[0].patch.old)
        script = shutil.copy(night_agent.__file__, self.marks)
        python = os.path.realpath(sys.executable)
        bench.configure(
            f"exec {shlex.join([python, '-IS', str(script), str(self.marks)])}",
            top=f'roles.review = "agent"\nroles.plan = "agent"\nrepairs = {_REPAIRS}\n'
            f'limits.timeout = "{night.timeout}s"\nlimits.check_timeout = "{CHECK_SECONDS}s"',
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


def judge(
    git: Git, start: str, tasks: Sequence[Task], ids: Sequence[str]
) -> tuple[set[int], list[str]]:
    """Read main's history. Return the tasks that have landed right, and all that is wrong."""
    right: set[int] = set()
    faults = []
    for commit in git("rev-list", "--first-parent", "--reverse", f"{start}..main").split():
        name = git("log", "-1", "--format=%(trailers:key=Cyberine-Run,valueonly)", commit).strip()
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
        ids = [f"task-{at + 1}" for at in range(len(night.tasks))]
        project.brief_agents(ids)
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


def play(
    path: Path, check: str, number: int, arguments: argparse.Namespace
) -> dict[tuple[str, str], Outcome]:
    """Run every contender on one project, in each scenario."""
    outcomes = {}
    with tempfile.TemporaryDirectory(prefix="cyberine-night-") as directory:
        history = History(path, check, Path(directory, "project"))
        tasks, seed = history.tasks(number), f"{arguments.seed} {path.name}"
        dealt = deal(number, Random(seed))
        print(f"{path.name}: {len(direct_dependencies(tasks))} direct dependencies", flush=True)
        for scenario in arguments.scenarios:
            replaced = NEED_THE_USER if scenario == "all" else ()
            behaviours = ["right" if one in replaced else one for one in dealt]
            night = Night(history, tasks, behaviours, arguments.seconds, arguments.timeout)
            outcomes[scenario, _LOOP] = loop = serial_loop(night)
            title = f"{path.name}, {len(can_finish(night))} can finish"
            print(_row(f"{title}, {_LOOP}", [loop], [loop]), flush=True)
            rows = {f"the planner misses {missed:.0%}": missed for missed in arguments.misses}
            for name, missed in (rows | ({_TROUBLED: 0} if arguments.trouble else {})).items():
                order = plan(tasks, missed, Random(seed))
                outcome = backlog(night, order, is_troubled=name == _TROUBLED)
                outcomes[scenario, name] = outcome
                print(_row(f"{title}, {name}", [outcome], [loop]), flush=True)
    return outcomes


def _row(name: str, outcomes: Sequence[Outcome], loops: Sequence[Outcome]) -> str:
    counts = sum((one.counts for one in outcomes), Counter[str]())
    share = counts["right"] / max(sum(loop.counts["right"] for loop in loops), 1)
    speeds = (loop.seconds / one.seconds for one, loop in zip(outcomes, loops, strict=True))
    cells = (
        name,
        f"{counts['right']}: {share:.0%}",
        str(counts["wrong"]),
        *(f"{counts[one] / counts['tasks']:.2f}" for one in ("first_attempts", "calls", "suites")),
        f"{sum(one.seconds for one in outcomes):.0f} s: {geometric_mean(speeds):.2f}x",
    )
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.night")
    add = parser.add_argument
    add("--project", nargs=3, action="append", required=True, metavar=("PATH", "CHECK", "TASKS"))
    add("--misses", nargs="*", type=float, default=[0, 0.2, 1], help="the planner's shares")
    add("--scenarios", nargs="+", choices=list(_SCENARIOS), default=list(_SCENARIOS))
    add("--trouble", action=argparse.BooleanOptionalAction, default=True, help=_TROUBLED)
    add("--seconds", type=float, default=1, help="the working time of each agent call")
    add("--timeout", type=int, default=30, help="the seconds after which an author is stopped")
    add("--at-once", type=int, default=1, help="projects at once; above 1, times mean little")
    add("--seed", type=int, default=1)
    arguments = parser.parse_args()
    rows = defaultdict(list)
    with ThreadPoolExecutor(arguments.at_once) as pool:
        projects = [
            pool.submit(play, Path(path).resolve(), check, int(number), arguments)
            for path, check, number in arguments.project
        ]
        for project in projects:
            for key, outcome in project.result().items():
                rows[key].append(outcome)
    for (scenario, name), outcomes in rows.items():
        if name == _LOOP:
            print(f"\n| {_SCENARIOS[scenario]} | landed right | landed wrong ", end="")
            print("| first attempts | agent calls | suite runs | time, and speed |")
            print("|---" * 7 + "|")
        print(_row(name, outcomes, rows[scenario, _LOOP]))
    print(f"\nLoad over the last 15 minutes: {os.getloadavg()[2]:.1f}, on {os.cpu_count()} cores.")


if __name__ == "__main__":
    main()
