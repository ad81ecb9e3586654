"""How soon things start, and whether that holds in large and old repositories."""

import json
import sys
import time
from collections.abc import Iterator
from functools import partial

from benchmarks.rig import Rig, Row, medians, rig, timed

_MARKS_ITS_START = 'date +%s.%N >> "$HOME/marks/$CYBERINE_RUN"'


def _to_agent_start(bench: Rig, *trailers: str, pushed: bool = True) -> float:
    """Time a request until the last of its agents has started."""
    name, refspec = bench.request(*trailers)
    began = time.time()
    bench.run(
        "git",
        *(("push", "-q", ".", refspec) if pushed else ("update-ref", *refspec.split(":")[::-1])),
    )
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


def pick_up() -> Iterator[Row]:
    with rig() as bench, rig() as other:
        bench.configure(_MARKS_ITS_START)
        with bench.daemon():
            ours, git = medians(11, partial(_to_agent_start, bench), partial(_push_and_add, other))
    measured = (
        f"{ours * 1000:.0f} ms; a push and a `worktree add` {git * 1000:.0f} ms: {ours / git:.1f}x"
    )
    yield Row("from a push to the agent's start", measured, "at most 4x", ours / git <= 4)


def large_repository() -> Iterator[Row]:
    with rig() as bench:
        for number in range(50_000):
            bench.write(bench.path / f"d{number // 250}/f{number}.txt", f"line {number}\n" * 300)
        bench.configure(f"{_MARKS_ITS_START}; sleep 3", top='land = "never"', check="")
        bench.sh("git gc -q")
        four = partial(_to_agent_start, bench, "Cyberine-Fleet: agent,agent,agent,agent")
        with bench.daemon():
            four()
            ours, fresh = medians(3, four, partial(_fresh_worktrees, bench, 4))
    measured = f"{ours:.2f} s; fresh worktrees {fresh:.2f} s: {fresh / ours:.1f}x as long"
    yield Row("4 competitors start in 50,000 files", measured, "at least 5x", fresh / ours >= 5)


def _with_old_runs(bench: Rig, number: int) -> None:
    """Add copies of one real run under other ids, packed as `git gc` would have by then."""
    bench.configure(_MARKS_ITS_START)
    bench.run("cyberine", "run", "Task", "--id=seed")
    run, lines = bench.state("seed"), []
    for index in range(number):
        name = f"old{index}"
        text = json.dumps(
            run | {"id": name, "request_ref": f"refs/cyberine/requests/{name}", "steps": 0}
        )
        who = f"committer c <c@example.com> {1_700_000_000 + index} +0000"
        lines.append(
            f"commit refs/cyberine/runs/{name}\n{who}\ndata 0\n"
            f"M 644 inline run.json\ndata {len(text)}\n{text}\n"
        )
        lines += [
            f"reset refs/cyberine/{kind}/{name}\nfrom {run['request']}\n"
            for kind in ("requests", "claims")
        ]
    bench.run("git", "fast-import", "--quiet", stdin="\n".join(lines))
    bench.sh("git gc -q")


def old_runs() -> Iterator[Row]:
    with rig() as few, rig() as many:
        _with_old_runs(few, 10)
        _with_old_runs(many, 10_000)
        status = medians(
            9, *(partial(timed, partial(one.run, "cyberine", "status")) for one in (few, many))
        )
        with few.daemon(), many.daemon() as daemon:
            # Not by a push, which git itself makes slower with each ref that it must advertise.
            pick_up = medians(
                9, *(partial(_to_agent_start, one, pushed=False) for one in (few, many))
            )
            time.sleep(5)
            before = sum(daemon.cpu_times()[:4])
            time.sleep(20)
            percent, megabytes = (
                (sum(daemon.cpu_times()[:4]) - before) * 5,
                daemon.memory_info().rss / 1e6,
            )
    for work, (young, old) in (("`status`", status), ("pick-up", pick_up)):
        measured = f"{old * 1000:.0f} ms; with 10, {young * 1000:.0f} ms: {old / young:.2f}x"
        yield Row(f"{work} with 10,000 old runs", measured, "at most 1.5x", old / young <= 1.5)
    measured = f"{megabytes:.0f} MB, {percent:.1f}% of a core"
    yield Row("that daemon, idle", measured, "under 80 MB and 1%", megabytes < 80 and percent < 1)


def start_up() -> Iterator[Row]:
    with rig() as bench:
        _with_old_runs(bench, 10)
        commands = ((sys.executable, "-c", "pass"), ("cyberine", "--help"), ("cyberine", "status"))
        bare, *ours = medians(15, *(partial(timed, partial(bench.run, *argv)) for argv in commands))
    for name, seconds, limit in zip(("--help", "status"), ours, (10, 30), strict=True):
        measured = (
            f"{seconds * 1000:.0f} ms; `python -c pass` {bare * 1000:.0f} ms: {seconds / bare:.1f}x"
        )
        yield Row(f"`{name}`", measured, f"at most {limit}x", seconds / bare <= limit)
