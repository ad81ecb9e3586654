"""From a request to its landing, beside a plain script and ralphy."""

import json
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

from benchmarks.rig import Rig, Row, medians, plan_trailer, rig, timed, until

_RALPHY = Path(__file__).parent / "node_modules/.bin/ralphy"
_ROUNDS = 3
# A task's name ends in its length, as in task3-2.
_WORK = 'sleep "${1##*-}"; date +%s%N > "$1.txt"; git add "$1.txt"; git commit -qm "$1"'
_SCRIPT = """\
for task in {tasks}; do git worktree add -q -b "$task" "../plain/$task"; done
printf '%s\\n' {tasks} | xargs -P4 -I@ sh -c 'cd ../plain/@ && ../../work @'
for task in {tasks}; do git merge -q --no-edit "$task"; done
"""
_CLAUDE = """#!/bin/sh
[ "$1" = --version ] && { echo 1.0.0; exit; }
"$HOME/work" "$({ echo "$*"; cat; } | grep -o 'task[0-9]-[0-9]' | head -1)"
echo '{"type":"result","subtype":"success","is_error":false,"result":"done"}'
"""


def _prepare(bench: Rig, swarm: str = "") -> None:
    bench.write(bench.root / "work", f"#!/bin/sh\n{_WORK}\n")
    bench.configure('exec "$HOME/work" "$CYBERINE_CHUNK"', swarm=swarm)


def _plain(tasks: list[str]) -> float:
    with rig() as bench:
        _prepare(bench)
        return timed(lambda: bench.sh(_SCRIPT.format(tasks=" ".join(tasks))))


def run_ralphy(bench: Rig, groups: Mapping[str, int], at_once: int) -> None:
    """Have ralphy do tasks with the stand-in for `claude`, given the parallel group of each."""
    listed = (
        f"  - title: {task}\n    completed: false\n    parallel_group: {group}\n"
        for task, group in groups.items()
    )
    bench.write(bench.path / "tasks.yaml", f"tasks:\n{''.join(listed)}")
    bench.write(bench.path / ".git/info/exclude", "/tasks.yaml\n/.ralphy*\n")
    flags = "--yaml tasks.yaml --base-branch main --fast --no-browser"
    flags += f" --parallel --max-parallel {at_once}" if at_once > 1 else ""
    # It exits 1 if a task has failed. The caller counts what has landed.
    bench.sh(f"unshare -rn '{_RALPHY}' {flags} || [ $? = 1 ]")


def _ralphy(tasks: list[str]) -> float:
    with rig() as bench:
        bench.write(bench.root / "bin/claude", _CLAUDE)
        _prepare(bench)
        seconds = timed(lambda: run_ralphy(bench, dict.fromkeys(tasks, 1), 4))
        assert all(f"{task}.txt" in bench.sh("git ls-tree main") for task in tasks)
        return seconds


def _cold(plan: str) -> float:
    with rig() as bench:
        _prepare(bench)
        file = bench.write(bench.root / "plan.json", plan.partition(": ")[2])
        return timed(lambda: bench.run("cyberine", "run", "Task", f"--plan={file}"))


def independent_chunks() -> Iterator[Row]:
    for work, lengths, lead in (
        ("8 chunks of 2 s, 4 at once", "22222222", 1.0),
        ("two of 5 s, six of 1 s", "51115111", 1.6),
    ):
        tasks = [f"task{number}-{length}" for number, length in enumerate(lengths)]
        plan = plan_trailer(*((task, []) for task in tasks))
        with rig() as bench:
            _prepare(bench)
            with bench.daemon():
                ours, plain, ralphy = medians(
                    _ROUNDS,
                    partial(bench.landing_time, plan),
                    partial(_plain, tasks),
                    partial(_ralphy, tasks),
                )
        versus = f"{ours:.2f} s (cold start {_cold(plan):.2f} s); plain script {plain:.2f} s"
        yield Row(work, f"{versus}: {ours / plain:.2f}x", "at most 1.15x", ours / plain <= 1.15)
        yield Row(
            "the same",
            f"ralphy takes {ralphy:.2f} s: {ralphy / ours:.2f}x as long",
            f"over {lead}x",
            ralphy / ours > lead,
        )


def fan_out() -> Iterator[Row]:
    plan = plan_trailer(("root-3", []), *((f"leaf{number}-3", ["root-3"]) for number in range(7)))
    with rig() as bench:
        _prepare(bench, "lanes = 8")
        with bench.daemon():
            auto, both = (
                bench.landing_time(plan, f"Cyberine-Group-By: {how}") for how in ("auto", "both")
            )
    measured = f"{auto:.2f} s; in one lane {both:.2f} s: {both / auto:.2f}x as long"
    yield Row(
        "a root and 7 dependants, 3 s each (one round)",
        measured,
        "at least 3.3x",
        both / auto >= 3.3,
    )


def landing_together() -> Iterator[Row]:
    for bad in (None, "r7"):
        with rig() as bench:
            # A candidate's own check is free. The 2 s are for each tree that has the moved target.
            check = (
                'test -e moved || exit 0; echo >> "$HOME/marks/checks"; sleep 2; '
                + f"test ! -e {bad}.txt"
            )
            bench.configure(
                'echo 1 > "$CYBERINE_RUN.txt"', top='land = "never"\nrepairs = 0', check=check
            )
            with bench.daemon():
                requests = [bench.request() for _ in range(20)]
                bench.run("git", "push", "-q", ".", *(refspec for _, refspec in requests))
                names = [bench.wait_for(name)["id"] for name, _ in requests]
                bench.sh("touch moved; git add moved; git commit -qm Move")
                empty = bench.run("git", "mktree")
                commands = [
                    bench.run("git", "commit-tree", "-m", f"land {name}", empty)
                    + f":refs/cyberine/commands/{name}"
                    for name in names
                ]
                bench.run("git", "push", "-q", ".", *commands)
                until(lambda: not bench.sh("git for-each-ref refs/cyberine/commands"), pause=0.5)
            landed = {name for name in names if bench.state(name)["landed"]}
            assert landed == set(names) - {bad}
            checks = len((bench.root / "marks/checks").read_text())
        work = "20 runs land together" + (", one of them bad" if bad else "")
        yield Row(work, f"checks: {checks}; landed: {len(landed)}", "at most 8 checks", checks <= 8)


def chain() -> Iterator[Row]:
    items, work, suite = 8, 5, 0.5
    # Besides the authors, only the planner, the last review and the closing review must take turns.
    own = items * (work + suite) + 3 * work
    order = {"items": [{"item": one + 1, "after": [one]} for one in range(1, items)]}
    agent = f"""sleep {work}; case $CYBERINE_ROLE in
        order) echo '{json.dumps(order)}' ;;
        review) echo VERDICT: approve ;;
        *) echo 1 > "$CYBERINE_RUN.txt"; cyberine check ;;
    esac"""
    listed = "".join(f"- Write file number {number}\n" for number in range(items))

    def backlog() -> float:
        with rig() as bench:
            bench.configure(agent, top='roles.review = "agent"', check=f"sleep {suite}")
            with bench.daemon():
                give = partial(bench.run, "cyberine", "run", "--each", "--id=all", "-F-")
                seconds = timed(lambda: (give(stdin=listed), bench.wait_for("all", 0.05)))
            assert len(bench.sh("git ls-files '*.txt'").split()) == items
            return seconds

    (ours,) = medians(_ROUNDS, backlog)
    yield Row(
        f"a chain of {items} items, with calls of {work} s and a suite of {suite} s",
        f"{ours:.1f} s; the agents' own time {own:.0f} s: {ours / own:.2f}x",
        "at most 1.1x",
        ours / own <= 1.1,
    )
