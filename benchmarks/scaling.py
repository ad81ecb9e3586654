"""The scheduler's quality, and growth with the size of the job."""

import heapq
import json
import math
import random
import re
import subprocess
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import mean

from benchmarks.rig import Rig, Row, plan_trailer, rig, timed
from cyberined.model.plan import Chunk, Plan
from cyberined.planning.schedule import Schedule, group, order


def _over_the_bound(draw: random.Random, lengths: range) -> float:
    names = [f"c{number}" for number in range(draw.randint(2, 16))]
    chunks = [
        Chunk(
            id=name,
            title=name,
            owns_files=(name, *draw.sample(["x", "y", "z"], draw.random() < 0.2)),
            depends_on=tuple(other for other in names[:number] if draw.random() < 0.15),
        )
        for number, name in enumerate(names)
    ]
    length, cap = {name: draw.choice(lengths) for name in names}, draw.randint(2, 8)
    ordering = order(Plan(chunks=tuple(chunks)))
    schedule = Schedule(ordering, group(ordering, "auto", None), cap)
    clock, running = 0, list[tuple[int, str]]()
    while not schedule.done:
        for name in schedule.start():
            heapq.heappush(running, (clock + length[name], name))
        clock, ended = heapq.heappop(running)
        schedule.finish(ended)
    earliest_end: dict[str, int] = {}
    for name in ordering.chunks:
        before = (
            first for first, then in (*ordering.dependencies, *ordering.overlaps) if then == name
        )
        earliest_end[name] = length[name] + max(map(earliest_end.__getitem__, before), default=0)
    return clock / max(*earliest_end.values(), math.ceil(sum(length.values()) / cap))


def schedules() -> Iterator[Row]:
    for work, lengths in (
        ("of equal chunks", range(1, 2)),
        ("of chunks from 1 to 10 long", range(1, 11)),
    ):
        ratio = mean(_over_the_bound(random.Random(seed), lengths) for seed in range(200))
        yield Row(
            f"200 random plans {work}",
            f"{ratio:.3f}x the lower bound",
            "at most 1.05x",
            ratio <= 1.05,
        )


def _peak_megabytes(pid: int) -> float:
    """Return a process's peak memory, or 0 if it has just exited."""
    found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) / 1000 if found else 0


def _cost(bench: Rig, *flags: str) -> tuple[float, float]:
    """Return a foreground run's seconds, and its peak memory in MB."""
    began, quiet = time.perf_counter(), subprocess.DEVNULL
    driver = subprocess.Popen(
        ["cyberine", "run", "Task", *flags],
        cwd=bench.path,
        env=bench.env,
        stdout=quiet,
        stderr=quiet,
    )
    peak = 0.0
    # Not from `wait4`, whose figure starts at the size of the process that forked.
    while driver.poll() is None:
        peak = max(peak, _peak_megabytes(driver.pid))
        time.sleep(0.02)
    assert driver.returncode == 0
    return time.perf_counter() - began, peak


def _with_chunks(number: int) -> tuple[float, float]:
    with rig() as bench:
        bench.configure('echo 1 > "$CYBERINE_CHUNK.txt"')
        plan = plan_trailer(*((f"c{index}", []) for index in range(number))).partition(": ")[2]
        return _cost(bench, f"--plan={bench.write(bench.root / 'plan.json', plan)}")


def _with_output(megabytes: int) -> tuple[float, float]:
    with rig() as bench:
        bench.configure(f"yes a line of output | head -c {megabytes}000000; echo 1 > x.txt")
        return _cost(bench)


def _with_tests(hundreds: int) -> tuple[float, float]:
    """Time a run and its `show`, where the check reports `hundreds` times 100 tests."""
    cases = f'seq {hundreds}00 | sed \'s|.*|<testcase classname="c" name="t&"/>|\''
    check = f"(echo '<testsuite>'; {cases}; echo '</testsuite>') > r.xml"
    with rig() as bench:
        bench.write(bench.path / ".gitignore", "r.xml\n")
        bench.configure("echo 1 > x.txt", 'check_report = "r.xml"', check=check)
        seconds, megabytes = _cost(bench, "--id=r")
        return seconds + timed(lambda: bench.run("cyberine", "show", "r")), megabytes


def _planning(glob: str, number: int) -> tuple[float, float]:
    chunks = [
        {"id": f"c{c}", "title": "Task", "ownsFiles": [glob.format(f"{c}_{g}") for g in range(10)]}
        for c in range(number)
    ]
    with rig() as bench:
        bench.configure("true")
        plan = bench.write(bench.root / "plan.json", json.dumps({"chunks": chunks}))
        return _cost(bench, "--dry-run", f"--plan={plan}")


def growth() -> Iterator[Row]:
    for work, cost in (
        ("1,000 chunks against 100", _with_chunks),
        ("a run and `show` with 100,000 tests against 10,000", _with_tests),
        ("1 GB of output against 100 MB", _with_output),
        *(
            (f"a dry run of 1,000 chunks against 100, 10 `{glob}` each", partial(_planning, glob))
            for glob in ("src/app/m{}.py", "src/**/m{}_*.py", "**/m{}/*.py", "**/m{}/**")
        ),
    ):
        (short, small), (long, large) = cost(100), cost(1000)
        measured = f"{long:.1f} s against {short:.1f} s: {long / short:.1f}x; "
        measured += f"{large:.0f} MB against {small:.0f} MB"
        yield Row(
            f"{work} (one round)",
            measured,
            "at most 10x each",
            max(long / short, large / small) <= 10,
        )


def _backlog(tasks: int) -> tuple[float, float]:
    """Return the seconds from intake to the backlog's end, and the daemon's peak memory in MB."""
    with rig() as bench:
        chains = [{"item": one, "after": [one - 1]} for one in range(1, tasks + 1) if one % 4 != 1]
        plan = bench.write(bench.root / "order.json", json.dumps({"items": chains}))
        work = 'echo 1 > "$CYBERINE_RUN.txt"'
        bench.configure(f'if [ "$CYBERINE_ROLE" = order ]; then cat "{plan}"; else {work}; fi')
        listed = "".join(f"- Write file number {number}\n" for number in range(tasks))
        with bench.daemon() as daemon:
            began = time.perf_counter()
            ids = bench.run("cyberine", "run", "--each", "--id=all", "-F-", stdin=listed).split()
            while bench.state("all")["state"] in ("queued", "planning", "running", "judging"):
                time.sleep(0.1)
            seconds = time.perf_counter() - began
            assert (bench.state("all")["state"], bench.state("all")["notices"]) == ("completed", [])
            assert len(bench.sh("git ls-files '*.txt'").split()) == len(ids) == tasks
            return seconds, _peak_megabytes(daemon.pid)


def backlog() -> Iterator[Row]:
    (short, small), (long, large) = _backlog(100), _backlog(1000)
    yield Row(
        "a backlog of 1,000 items against 100, from intake to its end (one round)",
        f"{long:.1f} s against {short:.1f} s: {long / short:.1f}x; "
        f"the daemon takes {large:.0f} MB against {small:.0f} MB",
        "at most 10x each",
        max(long / short, large / small) <= 10,
    )
