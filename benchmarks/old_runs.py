"""Whether cyberine and plain git stay quick in a repository with 10,000 old runs."""

import asyncio
import json
import os
import random
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import pygit2

from benchmarks.latency import MARKS_ITS_START, to_agent_start
from benchmarks.rig import Rig, Row, medians, rig, timed
from cyberined.git.repository import Repository
from cyberined.runs import lookup

_PROJECT = os.environ.get("BENCH_PROJECT") or str(Path(__file__).parents[1])
_RUNS = int(os.environ.get("BENCH_RUNS") or 10_000)
_FEW = 10
_NOTES = "refs/notes/cyberine/verdicts"
_ONE_LANDS_IN = 2


def _data(content: bytes | str) -> bytes:
    content = content.encode() if isinstance(content, str) else content
    return b"data %d\n%s\n" % (len(content), content)


def _copy_seed(bench: Rig, number: int) -> None:
    """Add copies of the run `seed` with all of its objects and refs."""
    repo, seed, draw = pygit2.Repository(str(bench.path)), bench.state("seed"), random.Random(0)
    events = []
    for commit in bench.sh("git rev-list --reverse refs/cyberine/runs/seed").split():
        paths = bench.sh(f"git diff-tree -r --root --no-commit-id --name-only {commit}").split()
        files = {path: repo.revparse_single(f"{commit}:{path}").read_raw() for path in paths}
        events.append((bench.sh(f"git log -1 --format=%s {commit}"), files))
    verdict = bench.sh(f"git notes --ref={_NOTES} show {seed['request']}")
    sources = bench.sh("git ls-files '*.py'").split()
    texts = {path: (bench.path / path).read_bytes() for path in sources}
    with subprocess.Popen(
        ["git", "fast-import", "--quiet"], cwd=bench.path, env=bench.env,
        stdin=subprocess.PIPE, stdout=subprocess.PIPE,
    ) as importer:  # fmt: skip
        assert importer.stdin
        assert importer.stdout
        to_git, from_git = importer.stdin, importer.stdout
        marks: dict[str, str] = {}
        began = int(time.time()) - 10 * 86400 - 60 * number

        def commit_to(ref: str, message: str, rest: bytes, *, is_needed: bool = True) -> str:
            who = f"committer c <c@example.com> {when} +0000"
            mark = f":{len(marks) + 1}"
            to_git.write(
                f"commit {ref}\nmark {mark}\n{who}\n".encode() + _data(message) + rest + b"\n"
            )
            if not is_needed:
                return ""
            to_git.write(f"get-mark {mark}\n".encode())
            to_git.flush()
            marks[commit := from_git.readline().decode().strip()] = mark
            return commit

        def file(path: str, content: bytes) -> bytes:
            return f"M 644 inline {path}\n".encode() + _data(content)

        tip, notes = bench.sh("git rev-parse main"), f"from {_NOTES}^0\n".encode()
        for index in range(number):
            name, when, path = f"old{index}", began + 60 * index, draw.choice(sources)
            on_tip, results = (
                f"from {marks.get(tip, tip)}\n".encode(),
                f"refs/cyberine/results/{name}",
            )
            request = commit_to(f"refs/cyberine/requests/{name}", f"Task {name}", on_tip)
            for job in ("agent-2", "agent"):
                edit = file(path, texts[path] + f"# {name} by {job}\n".encode())
                result = commit_to(f"{results}/{job}", f"Task {name}", on_tip + edit)
            to_git.write(f"reset refs/cyberine/claims/{name}\nfrom {marks[request]}\n".encode())
            to_git.write(f"reset {results}/final\nfrom {marks[result]}\n".encode())
            changes = {"seed": name, seed["request"]: request, seed["result"]: result}
            changes[seed["admitted"]["base"]] = tip
            if lands := index % _ONE_LANDS_IN == 0:
                merge = on_tip + f"merge {marks[result]}\n".encode() + edit
                tip = commit_to("refs/heads/main", f"Merge {name}\n\nCyberine-Run: {name}", merge)
            changes[seed["landed"]] = tip

            def copied(text: str, changes: dict[str, str] = changes) -> str:
                for old, new in changes.items():
                    text = text.replace(old, new)
                return text

            for step, (subject, files) in enumerate(events):
                own = {path: copied(text.decode()) for path, text in files.items()}
                run = json.loads(own["run.json"])
                run["created"] = datetime.fromtimestamp(when, UTC).isoformat()
                run["updated"] = datetime.fromtimestamp(when + step, UTC).isoformat()
                if run["landed"] and not lands:
                    run |= {"state": "ready", "landed": None, "landing": None}
                # Real steps differ, if only in their times.
                own = {
                    path: text + " " * (index % 97) + "\n" * (index // 97)
                    for path, text in own.items()
                }
                own["run.json"] = json.dumps(run, indent=1)
                written = b"".join(file(path, text.encode()) for path, text in own.items())
                commit_to(f"refs/cyberine/runs/{name}", subject, written, is_needed=False)
            for noted in (request, tip) if lands else (request,):
                note = file(f"{noted[:2]}/{noted[2:]}", copied(verdict).encode())
                commit_to(_NOTES, f"Note on {noted}", notes + note, is_needed=False)
                notes = b""
        to_git.close()
    assert importer.returncode == 0


def _with_old_runs(bench: Rig, number: int) -> None:
    bench.run("git", "fetch", "-q", "--update-head-ok", _PROJECT, "+HEAD:main")
    bench.sh("git reset -q --hard")
    bench.configure(f"{MARKS_ITS_START}; echo $CYBERINE_RUN > $CYBERINE_RUN.txt")
    bench.run("cyberine", "run", "Task", "--id=seed", "--fleet=agent,agent")
    _copy_seed(bench, number)
    bench.sh("git reset -q --hard; git pack-refs --all")


@contextmanager
def many_and_few_runs() -> Iterator[tuple[Rig, Rig]]:
    """Yield a repository with many old runs, which are archived, and one with few."""
    with rig() as many, rig() as few:
        _with_old_runs(few, _FEW)
        _with_old_runs(many, _RUNS)
        many.run(sys.executable, "-m", "cyberined.api.maintenance", ".")
        for one in (many, few):
            one.sh("git gc -q --prune=now")
        yield many, few


def _push(bench: Rig) -> float:
    """Time the push of a new commit to the repository, from a clone of its branch."""
    clone = bench.root / "clone"
    if not clone.exists():
        bench.sh(f"git clone -q --no-local --single-branch . {clone}")
    bench.sh(f"cd {clone}; date +%N > new.txt; git add .; git commit -qm New")
    return timed(lambda: bench.run("git", "-C", str(clone), "push", "-q", "origin", "HEAD:side"))


def _gc(bench: Rig) -> float:
    return timed(lambda: bench.run("git", "gc", "-q"))


def _look_up(bench: Rig) -> float:
    """Time what a list of runs needs, in a process that stays."""
    repo = Repository(bench.path / ".git", bench.path)

    async def look_up() -> None:
        await lookup.list_runs(repo, 10)
        await lookup.list_runs(repo, 5, states=("ready", "awaiting-decision", "failed"))
        await lookup.count_runs(repo, ("ready", "awaiting-decision", "failed"))
        await lookup.count_runs(repo)
        await lookup.find_run(repo, "old4")

    return timed(lambda: asyncio.run(look_up()))


def ratio_row(work: str, old: float, young: float, limit: float, against: str = str(_FEW)) -> Row:
    """Compare the seconds with many old runs to those with few, or with none."""
    measured = f"{old * 1000:.0f} ms; with {against}, {young * 1000:.0f} ms: {old / young:.2f}x"
    return Row(
        f"{work} with {_RUNS:,} old runs", measured, f"at most {limit}x", old / young <= limit
    )


def old_runs() -> Iterator[Row]:
    with rig() as none, many_and_few_runs() as (many, few):
        shutil.rmtree(none.path / ".git")
        none.sh(f"git init -q -b main; git fetch -q --update-head-ok {many.path} main:main")
        none.sh("git gc -q --prune=now")
        for work, measure, rounds in (("`git push`", _push, 15), ("`git gc`", _gc, 5)):
            old, young = medians(rounds, partial(measure, many), partial(measure, none))
            yield ratio_row(work, old, young, 2, against="none")
        for words in (("status",), ("show", "old4")):
            runs = (partial(timed, partial(one.run, "cyberine", *words)) for one in (many, few))
            old, young = medians(9, *runs)
            yield ratio_row(f"`{words[0]}`", old, young, 1.5)
        old, young = medians(15, partial(_look_up, many), partial(_look_up, few))
        yield ratio_row("listing, counting and finding runs", old, young, 2)
        with few.daemon(), many.daemon() as daemon:
            old, young = medians(9, *(partial(to_agent_start, one) for one in (many, few)))
            time.sleep(5)
            before = sum(daemon.cpu_times()[:4])
            time.sleep(20)
            percent = (sum(daemon.cpu_times()[:4]) - before) * 5
            megabytes = daemon.memory_info().rss / 1e6
    yield ratio_row("pick-up", old, young, 1.5)
    measured = f"{megabytes:.0f} MB, {percent:.1f}% of a core"
    yield Row("that daemon, idle", measured, "under 80 MB and 1%", megabytes < 80 and percent < 1)
