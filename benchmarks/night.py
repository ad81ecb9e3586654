"""How much of a backlog lands right with nobody there, and how fast, beside serial rivals.

python -m benchmarks.night --project PATH CHECK TASKS [--project ...]

docs/measurements.md has the method.
"""

import argparse
import os
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from random import Random
from statistics import geometric_mean
from typing import NamedTuple

from benchmarks.night_agent import NEED_THE_USER
from benchmarks.night_contenders import Night, Outcome, backlog, ralphy, serial_loop
from benchmarks.night_history import History, Task, direct_dependencies, levels

_SHARES = {"wrong": 0.2, "weakens": 0.1, "slow": 0.05, "blocked": 0.03, "asks": 0.03}
_SCENARIOS = {
    "all": ("every task can finish", NEED_THE_USER),
    "right": ("every first turn is right", tuple(_SHARES)),
    "some": ("some tasks need the user", ()),
}
"""Each scenario's title, and the behaviours that it replaces with the right one."""
_TROUBLED = "limits, overload and restarts"
_COLUMNS = (
    *("landed right", "landed wrong"),
    *("first attempts", "agent calls", "suite runs", "time", "speed"),
)


class Contender(NamedTuple):
    name: str
    play: Callable[[], Outcome]
    is_rival: bool = False


class Game(NamedTuple):
    """One night of a contender, and the same night of the rival that it is compared with."""

    project: str
    outcome: Outcome
    rival: Outcome

    @property
    def speed(self) -> float:
        return self.rival.seconds / self.outcome.seconds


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


def contenders(
    history: History, tasks: Sequence[Task], scenario: str, seed: str, options: argparse.Namespace
) -> Iterator[Contender]:
    """Yield first the rival that the others are compared with."""
    replaced = _SCENARIOS[scenario][1]
    behaviours = ["right" if one in replaced else one for one in deal(len(tasks), Random(seed))]
    night = Night(history, tasks, behaviours, options.seconds, options.timeout, options.unprotected)
    # ralphy checks and repairs nothing, so it can land as much only if no author errs.
    if scenario == "right":
        yield Contender("ralphy", partial(ralphy, night, is_parallel=False), is_rival=True)
        yield Contender("ralphy --parallel", partial(ralphy, night, is_parallel=True), True)
    else:
        yield Contender("serial loop", partial(serial_loop, night), is_rival=True)
    for missed in [0] if scenario == "right" else options.misses:
        order = plan(tasks, missed, Random(seed))
        yield Contender(f"the planner misses {missed:.0%}", partial(backlog, night, order))
    if options.trouble and scenario != "right":
        order = plan(tasks, 0, Random(seed))
        yield Contender(_TROUBLED, partial(backlog, night, order, is_troubled=True))


def play(
    projects: Mapping[str, tuple[History, Sequence[Task]]], options: argparse.Namespace
) -> Iterator[tuple[str, str, Game]]:
    """Yield each scenario, contender and game. The rivals mostly sleep, so they run meanwhile."""
    started: list[tuple[str, str, str, Future[Outcome], Future[Outcome]]] = []
    at_once = options.at_once
    with ThreadPoolExecutor(at_once) as ours, ThreadPoolExecutor(3 * at_once) as rivals:
        for scenario, seed, project in product(options.scenarios, options.seeds, projects):
            first = None
            for one in contenders(*projects[project], scenario, f"{seed} {project}", options):
                future = (rivals if one.is_rival else ours).submit(one.play)
                started.append((scenario, one.name, project, future, first := first or future))
        for scenario, name, project, future, first in started:
            yield scenario, name, Game(project, future.result(), first.result())


def _row(name: str, games: Sequence[Game]) -> str:
    counts = sum((one.outcome.counts for one in games), Counter[str]())
    share = counts["right"] / max(sum(one.rival.counts["right"] for one in games), 1)
    speeds = defaultdict(list)
    for game in games:
        speeds[game.project].append(game.speed)
    cells = (
        name,
        f"{counts['right']}: {share:.0%}",
        str(counts["wrong"]),
        *(f"{counts[one] / counts['tasks']:.2f}" for one in ("first_attempts", "calls", "suites")),
        f"{sum(one.outcome.seconds for one in games) / len(games):.0f} s",
        f"{geometric_mean(one.speed for one in games):.2f}x",
        ", ".join(f"{geometric_mean(some):.2f}" for some in speeds.values()),
    )
    return f"| {' | '.join(cells)} |"


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.night", formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--project", nargs=3, action="append", required=True, metavar=("PATH", "CHECK", "TASKS"))
    add("--misses", nargs="*", type=float, default=[0, 0.2], help="the planner's shares")
    titles = "; ".join(f"{name}: {title}" for name, (title, _) in _SCENARIOS.items())
    add("--scenarios", nargs="+", choices=list(_SCENARIOS), default=["all", "right"], help=titles)
    add("--trouble", action="store_true", help=f"add a row with {_TROUBLED}")
    add("--unprotected", action="store_true", help="let changes to CI's settings land unseen")
    add("--seconds", type=float, default=10, help="the working time of each agent call")
    add("--timeout", type=int, default=40, help="the seconds after which an author is stopped")
    add("--at-once", type=int, default=1, help="how many of cyberine's nights run at once")
    add("--seeds", nargs="+", type=int, default=[1, 2, 3], help="one for each round")
    return parser.parse_args()


def main() -> None:
    options, projects = _parse_options(), {}
    tables = defaultdict[str, dict[str, list[Game]]](lambda: defaultdict(list))
    with tempfile.TemporaryDirectory(prefix="cyberine-night-") as directory:
        for path, check, number in options.project:
            name = (source := Path(path).resolve()).name
            history = History(source, check, Path(directory, name))
            projects[name] = history, (tasks := history.tasks(int(number)))
            edges, longest = len(direct_dependencies(tasks)), max(levels(tasks))
            print(f"{name}: {edges} direct dependencies, and a chain of {longest}", flush=True)
        for scenario, name, game in play(projects, options):
            tables[scenario][name].append(game)
            print(_row(f"{game.project}, {scenario}, {name}", [game]), flush=True)
    for scenario, rows in tables.items():
        columns = (_SCENARIOS[scenario][0], *_COLUMNS, ", ".join(projects))
        print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
        for name, games in rows.items():
            print(_row(name, games))
    print(f"\nLoad over the last 15 minutes: {os.getloadavg()[2]:.1f}, on {os.cpu_count()} cores.")


if __name__ == "__main__":
    main()
