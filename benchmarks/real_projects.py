"""A small change with a test in real projects, from the request to the landing, beside a script.

`python -m benchmarks.real_projects [--candidates N] [--rounds N] [--work SECONDS] [NAME...]`
"""

import argparse
import itertools
import json
import os
import re
import resource
import shutil
import sys
import tomllib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import psutil

from benchmarks.projects import PROJECTS
from benchmarks.rig import Rig, Row, rig, timed

_ROUNDS = 3
_COUNTS = (1, 3)
_WORK_SECONDS = 1.0
_SLOW_SUITE, _SLOW_BUILD = 1.7, 5
"""The targets for one candidate, as multiples of the script's speed."""
# Rivals write the function added_$n, each in its own way, and each a test of its own for it.
# Each then runs the tests once.
_AGENT = """\
#!/bin/bash -e
n=$(cat "$HOME/marks/round") own=1$(date +%N | cut -c1-8)
case ${{CYBERINE_ROLE:-implement}} in
implement) sleep {seconds}
    {edit}
    if [ -n "$CYBERINE_CLIENT" ]; then cyberine check; else ({check}); fi >&2 ;;
review) echo VERDICT: approve ;;
*) echo '{{"winner": "A", "consensus": "", "disagreement": "", "unique": "", "blind_spots": ""}}' ;;
esac"""
_CANDIDATE = """\
#!/bin/bash -e
cd "$HOME/plain-$1"
({install})
touch "$HOME/marks/installed"
({setup})
"$HOME/agent"
git add --all && git commit -qm "Add a function"
({check})
CYBERINE_ROLE=review "$HOME/agent"
"""
_SCRIPT = """\
cd ../plain
touch ../marks/begun
for one in {candidates}; do git worktree add -q -B "c$one" "../plain-$one" main; done
printf '%s\\n' {candidates} | xargs -P0 -n1 {launcher} ../candidate
git merge -q --no-ff --no-edit c1
"""


class Case(NamedTuple):
    project: str
    edit: str
    speed: float
    is_held_out: bool = False
    """Whether nothing was tuned on it."""
    has_fixed_ports: bool = False
    """Whether the script must give each candidate a network of its own."""


def _rust_edit(source: str) -> str:
    return (
        f'echo "/// Added.\npub fn added_$n() -> u64 {{ $n + 0 * $own }}\n'
        f'#[test]\nfn adds_$own() {{ assert_eq!(added_$n(), $n); }}" >> {source}'
    )


def _typescript_edit(tests: str, module: str) -> str:
    """Add a function and a test, in a form that the project's linters accept."""
    return (
        'echo "\nexport const added$n = (): number => $n + 0 * $own;" >> src/index.ts\n'
        f"""sed -i '1i import {{ added'$n' }} from "{module}";' {tests}\n"""
        f"""echo '\nit("adds '$own'", () => expect(added'$n'()).toBe('$n'));' >> {tests}"""
    )


def _python_edit(source: str, module: str, tests: str) -> str:
    return (
        f'echo "\n\ndef added_$n():\n    return $n + 0 * $own" >> {source}\n'
        f'echo "\n\ndef test_adds_$own():\n    from {module} import added_$n\n\n'
        f'    assert added_$n() == $n" >> {tests}'
    )


CASES = (
    Case(
        "pygments",
        _python_edit("pygments/util.py", "pygments.util", "tests/test_util.py"),
        _SLOW_SUITE,
    ),
    Case("htmlparser2", _typescript_edit("src/index.spec.ts", "./index"), _SLOW_SUITE),
    Case(
        "nanomsg",
        'echo "NN_EXPORT int added_$n (void) { return $n + 0 * $own; }" >> src/core/symbol.c\n'
        'sed -i -e "1i int added_$n (void);" '
        '-e "/^    return 0;/i nn_assert (added_$n () == $n + 0 * $own);" tests/symbol.c',
        _SLOW_SUITE,
        has_fixed_ports=True,
    ),
    Case("envy", _rust_edit("src/lib.rs"), _SLOW_BUILD),
    Case("toml", _rust_edit("src/lib.rs"), _SLOW_BUILD, is_held_out=True),
    Case(
        "jsoncpp",
        'echo "int added_$n() { return $n + 0 * $own; }" >> src/lib_json/json_writer.cpp\n'
        'echo "__attribute__((visibility(\\"default\\"))) int added_$n();" > declared\n'
        "sed -i '1r declared' src/lib_json/json_writer.cpp; rm declared\n"
        'echo "int added_$n();\nJSONTEST_FIXTURE_LOCAL(VersionTest, adds$own) '
        '{ JSONTEST_ASSERT_EQUAL($n, added_$n()); }" >> src/test_lib_json/main.cpp',
        _SLOW_BUILD,
    ),
)


class _Cost(NamedTuple):
    seconds: float
    cpu: float


class _Round(NamedTuple):
    theirs: _Cost
    install: float
    """The seconds until the script's last worktree has its dependencies."""
    ours: _Cost
    checks: list[dict[str, Any]]


def _prepare(bench: Rig, case: Case, seconds: float) -> str:
    """Give both sides the commands that `init` writes. Return the one that installs."""
    # The package managers need this machine's settings to reach their registries.
    own = {"RUSTUP_HOME": str(Path.home() / ".rustup")} | dict(os.environ)
    wanted = ("RUSTUP_", "PIP_", "NODE_EXTRA_CA", "SSL_CERT", "npm_config", "NPM_CONFIG")
    bench.env |= {name: value for name, value in own.items() if name.startswith(wanted)}
    if (npmrc := Path.home() / ".npmrc").exists():
        shutil.copy(npmrc, bench.root)
    shutil.rmtree(bench.path)
    PROJECTS[case.project].create(bench.path)
    with (bench.root / ".config/cyberine/cyberine.toml").open("a") as settings:
        settings.write('fleet = ["agent"]\nroles.review = "agent"\n')
        settings.write(f'engines.agent.command = ["{bench.root}/agent"]\n')
    bench.sh("cyberine init; git add .; git commit -qm Settings; git clone -q . ../plain")
    written = tomllib.loads((bench.path / "cyberine.toml").read_text())
    values = {"install": "true", "setup": "true", "edit": case.edit, "seconds": seconds} | written
    bench.write(bench.root / "agent", _AGENT.format_map(values))
    bench.write(bench.root / "candidate", _CANDIDATE.format_map(values))
    return str(values["install"])


def _cpu_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _cost(action: Callable[[], object], cpu: Callable[[], float]) -> _Cost:
    before = cpu()
    return _Cost(timed(action), cpu() - before)


def _plain(bench: Rig, case: Case, count: int) -> tuple[_Cost, float]:
    """Return what the script costs, and the seconds of its install."""
    candidates = " ".join(map(str, range(1, count + 1)))
    launcher = "bwrap --dev-bind / / --unshare-net" if case.has_fixed_ports else ""
    script = _SCRIPT.format(candidates=candidates, launcher=launcher)
    cost = _cost(partial(bench.sh, script), _cpu_of_children)
    bench.sh(f"cd ../plain; for one in {candidates}; do git worktree remove -f ../plain-$one; done")
    marks = bench.root / "marks"
    return cost, (marks / "installed").stat().st_mtime - (marks / "begun").stat().st_mtime


def _ours(bench: Rig, daemon: psutil.Process, count: int) -> tuple[_Cost, list[dict[str, Any]]]:
    """Return what a run costs, and its checks."""
    name, refspec = bench.request(f"Cyberine-Build-Fleet: {','.join(['agent'] * count)}")
    cost = _cost(
        lambda: (bench.run("git", "push", "-q", ".", refspec), bench.wait_for(name, 0.03)),
        lambda: sum(daemon.cpu_times()[:4]),
    )
    run = json.loads(bench.run("cyberine", "show", name, "--json"))
    assert run["merge"] == "merged", (run["reason"], [one["output"] for one in run["checks"]])
    return cost, run["checks"]


def time_case(case: Case, counts: Sequence[int], rounds: int, seconds: float) -> Iterator[Row]:
    project = PROJECTS[case.project]
    name = f"{project.name} ({project.language}{', held out' * case.is_held_out})"
    if missing := project.missing_tools():
        yield Row(name, f"not run, as it needs {', '.join(missing)}", "", None)
        return
    with rig() as bench:
        install = _prepare(bench, case, seconds)
        with bench.daemon() as daemon:
            numbers = itertools.count(1)

            def next_task() -> None:
                bench.write(bench.root / "marks/round", str(next(numbers)))

            def one_round(count: int) -> _Round:
                next_task()
                return _Round(*_plain(bench, case, count), *_ours(bench, daemon, count))

            # This fills the script's cache of downloads, and cyberine's worktrees and caches.
            next_task()
            bench.run("bash", "-ec", f"cd ../plain; {install}\ngit clean -dfxq")
            _ours(bench, daemon, max(counts))
            for count in counts:
                yield _row(name, case, count, [one_round(count) for _ in range(rounds)])


def _is_whole(check: dict[str, Any]) -> bool:
    """Say whether a check ran all tests, as the `check_files` for ctest may decide to."""
    totals = re.findall(r"tests failed out of (\d+)", check["output"])
    return not check["files"] or any(int(total) > len(check["files"]) for total in totals)


def _row(name: str, case: Case, count: int, rounds: list[_Round]) -> Row:
    theirs, ours = (
        _Cost(*map(median, zip(*side, strict=True)))
        for side in ([one.theirs for one in rounds], [one.ours for one in rounds])
    )
    speed, install = theirs.seconds / ours.seconds, median(one.install for one in rounds)
    suites = max(sum(map(_is_whole, one.checks)) for one in rounds)
    checks = ", ".join(f"{one['name']} {one['seconds']:.1f} s" for one in rounds[-1].checks)
    print(f"The last checks of {name}: {checks}", file=sys.stderr)
    measured = (
        f"{ours.seconds:.1f} s; script {theirs.seconds:.1f} s: {speed:.2f}x its speed "
        f"({theirs.cpu / ours.cpu:.2f}x by CPU time, "
        f"{(theirs.seconds - install) / ours.seconds:.2f}x without its install); "
        f"whole suites: {suites}"
    )
    if count > 1:
        return Row(f"{name}, {count} candidates", measured, "at least 1x", speed >= 1)
    target = f"at least {case.speed}x; 1 suite"
    return Row(f"{name}, 1 candidate", measured, target, speed >= case.speed and suites == 1)


def real_projects() -> Iterator[Row]:
    for case in CASES:
        yield from time_case(case, _COUNTS, _ROUNDS, _WORK_SECONDS)


if __name__ == "__main__":
    cases = {case.project: case for case in CASES}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"of {', '.join(cases)}; all by default"
    )
    parser.add_argument("--candidates", type=int, action="append")
    parser.add_argument("--rounds", type=int, default=_ROUNDS)
    parser.add_argument(
        "--work", type=float, default=_WORK_SECONDS, metavar="SECONDS", help="an author's own time"
    )
    options = parser.parse_args()
    if unknown := set(options.names) - cases.keys():
        parser.error(f"no such project: {', '.join(unknown)}")
    for one in options.names or cases:
        for row in time_case(
            cases[one], options.candidates or _COUNTS, options.rounds, options.work
        ):
            print(f"| {' | '.join(row[:3])} | {'yes' if row.met else 'no'} |", flush=True)
