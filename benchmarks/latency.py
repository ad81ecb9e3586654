"""How soon things start, and whether that holds in large repositories."""

import sys
import time
from collections.abc import Iterator
from functools import partial

from benchmarks.rig import Rig, Row, medians, rig, timed

MARKS_ITS_START = 'date +%s.%N >> "$HOME/marks/$CYBERINE_RUN"'
_INSTANT_AGENT = """\
case "$CYBERINE_ROLE" in
review) echo "VERDICT: approve" ;;
*) date +%s%N > "$CYBERINE_RUN.txt" ;;
esac"""
_ONE_TASK = """\
export CYBERINE_RUN={name}
git worktree add -q -b {name} ../{name}
cd ../{name}
CYBERINE_ROLE=implement ../agent
git add -A
git commit -qm {name}
sh -c true
git diff main | CYBERINE_ROLE=review ../agent | grep -q approve
cd ../repo
git merge -q --no-ff --no-edit {name}
"""


def to_agent_start(bench: Rig, *trailers: str) -> float:
    """Time a request until the last of its agents has started."""
    name, refspec = bench.request(*trailers)
    began = time.time()
    bench.run("git", "push", "-q", ".", refspec)
    time.sleep(0.3)  # polling would take a core from what is being timed
    bench.wait_for(name)
    return max(map(float, (bench.root / "marks" / name).read_text().split())) - began


def _fresh_worktrees(bench: Rig, number: int) -> float:
    directory = f"../fresh-{time.monotonic_ns()}"
    # Side by side, which is the quickest that git allows.
    adds = (
        f"git worktree add -q --detach --no-checkout {directory}/{n}; "
        f"git -C {directory}/{n} reset -q --hard &"
        for n in range(number)
    )
    seconds = timed(lambda: bench.sh(" ".join(adds) + " wait"))
    bench.sh(f"rm -rf {directory}; git worktree prune")
    return seconds


def _push_and_add(bench: Rig) -> float:
    name, refspec = bench.request()
    push = timed(lambda: bench.run("git", "push", "-q", ".", refspec.replace("cyberine", "plain")))
    return push + timed(lambda: bench.run("git", "worktree", "add", "-q", "--detach", f"../{name}"))


def _by_script(bench: Rig) -> float:
    name = f"task{time.monotonic_ns()}"
    seconds = timed(lambda: bench.sh(_ONE_TASK.format(name=name)))
    bench.sh(f"git worktree remove ../{name}")
    return seconds


def fixed_cost() -> Iterator[Row]:
    for files, rounds in ((10, 15), (10_000, 5)):
        with rig() as bench, rig() as other:
            for one in (bench, other):
                one.write_files(files)
                one.configure(_INSTANT_AGENT, top='roles.review = "agent"')
                one.sh("git gc -q")
            with bench.daemon():
                bench.landing_time()
                ours, script = medians(rounds, bench.landing_time, partial(_by_script, other))
        yield Row(
            f"one candidate that takes no time and runs no test, in {files:,} files",
            f"{ours:.2f} s; the script {script:.2f} s: {ours - script:+.2f} s",
            "at most 0.3 s, or 10%, more",
            ours - script <= max(0.3, script / 10),
        )


def pick_up() -> Iterator[Row]:
    with rig() as bench, rig() as other:
        bench.configure(MARKS_ITS_START)
        with bench.daemon():
            ours, git = medians(11, partial(to_agent_start, bench), partial(_push_and_add, other))
    measured = (
        f"{ours * 1000:.0f} ms; a push and a `worktree add` {git * 1000:.0f} ms: {ours / git:.1f}x"
    )
    yield Row("from a push to the agent's start", measured, "at most 4x", ours / git <= 4)


def large_repository() -> Iterator[Row]:
    with rig() as bench:
        bench.write_files(50_000)
        bench.configure(f"{MARKS_ITS_START}; sleep 3", top='land = "never"', check="")
        bench.sh("git gc -q")
        four = partial(to_agent_start, bench, "Cyberine-Fleet: agent,agent,agent,agent")
        with bench.daemon():
            four()
            ours, fresh = medians(3, four, partial(_fresh_worktrees, bench, 4))
    measured = f"{ours:.2f} s; fresh worktrees {fresh:.2f} s: {fresh / ours:.1f}x as long"
    yield Row("4 competitors start in 50,000 files", measured, "at least 5x", fresh / ours >= 5)


def start_up() -> Iterator[Row]:
    with rig() as bench:
        bench.configure(MARKS_ITS_START)
        for _ in range(10):
            bench.run("cyberine", "run", "Task")
        commands = ((sys.executable, "-c", "pass"), ("cyberine", "--help"), ("cyberine", "status"))
        bare, *ours = medians(15, *(partial(timed, partial(bench.run, *argv)) for argv in commands))
    for name, seconds, limit in zip(("--help", "status"), ours, (10, 30), strict=True):
        measured = (
            f"{seconds * 1000:.0f} ms; `python -c pass` {bare * 1000:.0f} ms: {seconds / bare:.1f}x"
        )
        yield Row(f"`{name}`", measured, f"at most {limit}x", seconds / bare <= limit)
