"""A small change with a test in real projects, from the request to the landing, beside a script.

`python -m benchmarks.real_projects [--candidates N] [--rounds N] [NAME...]` times some of them.
"""

import argparse
import asyncio
import itertools
import json
import os
import resource
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil

from benchmarks.projects import PROJECTS
from benchmarks.rig import Rig, Row, rig, timed
from cyberined.config.recipes import setting_line
from cyberined.config.recipes.from_commands import check_files_for
from cyberined.config.recipes.project import Project, chain
from cyberined.git.command import Git
from cyberined.model.names import Oid

_ROUNDS = 3
_CMAKE = "cmake -S . -B build{} && cmake --build build -j2 && ctest --test-dir build"
_NPM = ("npm ci", "npm run build")
_PYTEST = "python -m pytest -q"
# Rivals write the function added_$n, each in its own way, and each a test of its own for it.
# Each then runs the tests once.
_AGENT = """\
n=$(cat "$HOME/marks/round") own=1$(date +%N | cut -c1-8)
case ${{CYBERINE_ROLE:-implement}} in
implement) {edit}
    if [ -n "$CYBERINE_CLIENT" ]; then cyberine check; else ({tests}); fi >&2 ;;
review) echo VERDICT: approve ;;
*) echo '{{"winner": "A", "consensus": "", "disagreement": "", "unique": "", "blind_spots": ""}}' ;;
esac"""
_CANDIDATE = """#!/bin/sh -e
cd "$HOME/plain-$1"
({install})
"$HOME/agent"
git add --all && git commit -qm "Add a function"
({tests})
"""
_SCRIPT = """\
cd ../plain
for one in {candidates}; do git worktree add -q -B "c$one" "../plain-$one" main; done
printf '%s\\n' {candidates} | xargs -P0 -n1 ../candidate
CYBERINE_ROLE=review ../agent
git merge -q --no-ff --no-edit c1
"""


class Case(NamedTuple):
    project: str
    edit: str
    check: str
    install: str | None = None
    setup: str | None = None
    speed: float = 2
    """The target, as a multiple of the script's speed."""
    is_held_out: bool = False
    """Whether it was first timed after all tuning."""


def _rust_edit(source: str) -> str:
    return (
        f'echo "/// Added.\npub fn added_$n() -> u64 {{ $n + 0 * $own }}\n'
        f'#[test]\nfn adds_$own() {{ assert_eq!(added_$n(), $n); }}" >> {source}'
    )


def _typescript_edit(tests: str, module: str) -> str:
    return (
        'echo "export const added_$n = () => $n + 0 * $own;" >> src/index.ts\n'
        f"echo \"import {{ added_$n }} from '{module}';\n"
        f"it('adds $own', () => {{ if (added_$n() !== $n) throw Error(); }});\" >> {tests}"
    )


def _python_edit(source: str, module: str, tests: str) -> str:
    return (
        f'echo "\n\ndef added_$n():\n    return $n + 0 * $own" >> {source}\n'
        f'echo "\n\ndef test_adds_$own():\n    from {module} import added_$n\n\n'
        f'    assert added_$n() == $n" >> {tests}'
    )


def _c_edit(source: str, tests: str, test: str, *, is_at_end: str) -> str:
    """Add a function, and put a test of it before the line that `is_at_end` matches."""
    return (
        f'echo "int added_$n(void); int added_$n(void) {{ return $n + 0 * $own; }}" >> {source}\n'
        f'sed -i -e "1i int added_$n(void);" -e "/{is_at_end}/i {test} /* $own */" {tests}'
    )


CASES = (
    Case(
        "cjson",
        _c_edit(
            "cJSON.c",
            "tests/misc_tests.c",
            "if (added_$n() != $n) return $own;",
            is_at_end="return UNITY_END",
        ),
        _CMAKE.format(""),
    ),
    Case(
        "jsoncpp",
        'echo "int added_$n() { return $n + 0 * $own; }" >> src/lib_json/json_writer.cpp\n'
        'echo "__attribute__((visibility(\\"default\\"))) int added_$n();" > declared\n'
        "sed -i '1r declared' src/lib_json/json_writer.cpp; rm declared\n"
        'echo "int added_$n();\nJSONTEST_FIXTURE_LOCAL(VersionTest, adds$own) '
        '{ JSONTEST_ASSERT_EQUAL($n, added_$n()); }" >> src/test_lib_json/main.cpp',
        _CMAKE.format(""),
        speed=5,
    ),
    Case("envy", _rust_edit("src/lib.rs"), "cargo test", speed=5),
    Case("regex-syntax", _rust_edit("src/lib.rs"), "cargo test"),
    Case("compare-versions", _typescript_edit("test/sort.ts", "../src/index"), "npm test", *_NPM),
    Case(
        "click",
        _python_edit("src/click/utils.py", "click.utils", "tests/test_utils.py"),
        _PYTEST,
        speed=1 / 1.15,
    ),
    Case(
        "jansson",
        _c_edit(
            "src/value.c",
            "test/suites/api/test_simple.c",
            'if (added_$n() != $n) fail(\\"added\\");',
            is_at_end="value = json_boolean(1);",
        ),
        _CMAKE.format(" -DJANSSON_BUILD_DOCS=OFF"),
        is_held_out=True,
    ),
    Case(
        "pugixml",
        'echo "#ifndef PUGIXML_HEADER_ONLY\nint added_$n() { return $n + 0 * $own; }\n#endif" '
        ">> src/pugixml.cpp\n"
        'echo "#include \\"test.hpp\\"\nint added_$n();\nTEST(adds_$own) '
        '{ CHECK(added_$n() == $n); }" > tests/test_added_$n.cpp',
        _CMAKE.format(" -DPUGIXML_BUILD_TESTS=ON"),
        speed=5,
        is_held_out=True,
    ),
    Case("toml", _rust_edit("src/lib.rs"), "cargo test", speed=5, is_held_out=True),
    Case(
        "cron-validator",
        _typescript_edit("src/index.test.ts", "./index"),
        "npm test",
        *_NPM,
        is_held_out=True,
    ),
    Case(
        "cachetools",
        _python_edit("src/cachetools/keys.py", "cachetools.keys", "tests/test_keys.py"),
        _PYTEST,
        speed=1 / 1.15,
        is_held_out=True,
    ),
    Case(
        "more-itertools",
        _python_edit(
            "more_itertools/recipes.py", "more_itertools.recipes", "tests/test_recipes.py"
        ),
        _PYTEST,
        speed=1 / 1.15,
        is_held_out=True,
    ),
)


class _Cost(NamedTuple):
    seconds: float
    cpu: float


async def _settings(bench: Rig, case: Case) -> str:
    """Return the case's settings, with the `check_files` that `init` derives from its check."""
    project = await Project.read(Git(bench.path), Oid(bench.run("git", "rev-parse", "HEAD")))
    check_files = await check_files_for(project, case.check)
    settings = {"install": case.install, "setup": case.setup, "check_files": check_files}
    return "\n".join(setting_line(key, value) for key, value in settings.items() if value)


def _prepare(bench: Rig, case: Case) -> None:
    # The package managers need this machine's settings to reach their registries.
    own = {"RUSTUP_HOME": str(Path.home() / ".rustup")} | dict(os.environ)
    wanted = ("RUSTUP_", "PIP_", "NODE_EXTRA_CA", "SSL_CERT", "npm_config", "NPM_CONFIG")
    bench.env |= {name: value for name, value in own.items() if name.startswith(wanted)}
    if (npmrc := Path.home() / ".npmrc").exists():
        shutil.copy(npmrc, bench.root)
    shutil.rmtree(bench.path)
    PROJECTS[case.project].create(bench.path)
    if case.check == _PYTEST:
        bench.run(sys.executable, "-m", "venv", str(venv := bench.root / "venv"))
        bench.run(f"{venv}/bin/pip", "install", "--quiet", "pytest==8.3.4")
        bench.env |= {"PATH": f"{venv}/bin:{bench.env['PATH']}", "PYTHONPATH": "src"}
    bench.write(bench.path / ".git/info/exclude", "/build\n/target\n/Cargo.lock\n.pytest_cache\n")
    top = asyncio.run(_settings(bench, case))
    tests = chain(case.setup, case.check)
    top += '\nroles.review = "agent"'
    bench.configure(_AGENT.format(edit=case.edit, tests=tests), top=top, check=case.check)
    script = _CANDIDATE.format(install=case.install or "true", tests=tests)
    bench.write(bench.root / "candidate", script)
    bench.sh("git clone -q . ../plain; cp .git/info/exclude ../plain/.git/info")


def _cpu_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _cost(action: Callable[[], object], cpu: Callable[[], float]) -> _Cost:
    before = cpu()
    return _Cost(timed(action), cpu() - before)


def _plain(bench: Rig, count: int) -> _Cost:
    candidates = " ".join(map(str, range(1, count + 1)))
    cost = _cost(partial(bench.sh, _SCRIPT.format(candidates=candidates)), _cpu_of_children)
    bench.sh(f"cd ../plain; for one in {candidates}; do git worktree remove -f ../plain-$one; done")
    return cost


def _ours(bench: Rig, daemon: psutil.Process, count: int) -> tuple[_Cost, int]:
    """Return what a run costs, and how often it ran the whole suite."""
    name, refspec = bench.request(f"Cyberine-Build-Fleet: {','.join(['agent'] * count)}")
    cost = _cost(
        lambda: (bench.run("git", "push", "-q", ".", refspec), bench.wait_for(name, 0.03)),
        lambda: sum(daemon.cpu_times()[:4]),
    )
    run = json.loads(bench.run("cyberine", "show", name, "--json"))
    assert run["merge"] == "merged", (run["reason"], run["checks"][-1]["output"])
    return cost, sum(not check["files"] for check in run["checks"])


def time_case(case: Case, counts: Sequence[int], rounds: int) -> Iterator[Row]:
    project = PROJECTS[case.project]
    name = f"{project.name} ({project.language}{', held out' * case.is_held_out})"
    if missing := project.missing_tools():
        yield Row(name, f"not run, as it needs {', '.join(missing)}", "", None)
        return
    with rig() as bench:
        _prepare(bench, case)
        with bench.daemon() as daemon:
            numbers = itertools.count(1)

            def one_round(count: int, *, script_too: bool) -> tuple[_Cost, _Cost, int]:
                bench.write(bench.root / "marks/round", str(next(numbers)))
                theirs = _plain(bench, count) if script_too else _Cost(0, 0)
                return theirs, *_ours(bench, daemon, count)

            for count in counts:
                # An install is kept in each worktree, and fills the package manager's cache too.
                if case.install or count == counts[0]:
                    one_round(count, script_too=bool(case.install) and count == counts[0])
                timings = [one_round(count, script_too=True) for _ in range(rounds)]
                yield _row(name, case, count, timings)


def _row(name: str, case: Case, count: int, timings: list[tuple[_Cost, _Cost, int]]) -> Row:
    *costs, counted = zip(*timings, strict=True)
    theirs, ours = (_Cost(*map(median, zip(*side, strict=True))) for side in costs)
    speed, suites = theirs.seconds / ours.seconds, max(counted)
    measured = (
        f"{ours.seconds:.1f} s; script {theirs.seconds:.1f} s: {speed:.2f}x its speed "
        f"({theirs.cpu / ours.cpu:.2f}x by CPU time); whole suites: {suites}"
    )
    work = f"{name}, {count} candidate{'s' * (count > 1)}"
    return Row(
        work, measured, f"{case.speed:.2g}x; {count}", speed >= case.speed and suites <= count
    )


def real_projects() -> Iterator[Row]:
    for case in CASES:
        yield from time_case(case, (1, 3), _ROUNDS)


if __name__ == "__main__":
    cases = {case.project: case for case in CASES}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"of {', '.join(cases)}; all by default"
    )
    parser.add_argument("--candidates", type=int, action="append")
    parser.add_argument("--rounds", type=int, default=_ROUNDS)
    options = parser.parse_args()
    if unknown := set(options.names) - cases.keys():
        parser.error(f"no such project: {', '.join(unknown)}")
    for one in options.names or cases:
        for row in time_case(cases[one], options.candidates or (1, 3), options.rounds):
            print(f"| {' | '.join(row[:3])} | {'yes' if row.met else 'no'} |", flush=True)
