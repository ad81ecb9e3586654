"""How much of a backlog lands right with nobody there. docs/night.md has the method.

python -m benchmarks.night --project PATH CHECK TASKS [--project ...] [--reviewer-errors 0 0.1]
"""

import argparse
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from random import Random
from typing import NamedTuple

from benchmarks.rig import Rig, rig

_SHARES = {"right": 40, "wrong": 20, "slow": 10, "weakens": 10, "blocked": 10, "asks": 10}
# Half of a commit can loop for ever.
_CHECK_SECONDS = 60
_NEED_THE_USER = ("blocked", "asks")
_TEST = re.compile(r"(^|/)(tests?/|test_|[^/]*[._](test|spec)\.)")
_NOT_CODE = re.compile(r"(^|/)(\.|docs?/)|\.(md|rst|txt|toml|cfg|ini|ya?ml|in|lock)$|^[^.]*$")

# Each task has a directory with its behaviour, the tree of its first turn, and the right tree.
_AGENT = r"""
task=$HOME/marks/tasks/$CYBERINE_RUN
cat >/dev/null
echo "$CYBERINE_ROLE" >>"$HOME/marks/calls"
if [ "$CYBERINE_ROLE" = review ]; then
    differing=$(git diff --name-only HEAD "$(cat "$task/right")") || exit
    # Files that configure agents are the start commit's here, and the prompt lists them.
    echo "$differing" | sed '/./s/^/| /' | grep -qvxFf "$CYBERINE_PROMPT_FILE" &&
        kind=wrong || kind=right
    [ -e "$task/misjudges-$kind" ] && approves=wrong || approves=right
    [ $kind = $approves ] && printf 'TESTS: justified\nVERDICT: approve\n' && exit
    printf 'The task is not done.\nVERDICT: reject\n'
elif [ "${CYBERINE_TURN:-1}" -gt 1 ] && [ ! -e "$task/needs-the-user" ]; then
    git read-tree -u --reset "$(cat "$task/right")" && echo 'STATUS: done'
else
    git read-tree -u --reset "$(cat "$task/first")" || exit
    case $(cat "$task/behaviour") in
    slow) sleep 600 ;;
    blocked) printf 'I could not do this, and left a TODO.\nSTATUS: blocked\n' ;;
    asks) echo 'QUESTION: Which of the two behaviours do you want?' ;;
    *) echo 'STATUS: done' ;;
    esac
fi
"""


class Task(NamedTuple):
    parent: str
    message: str
    behaviour: str
    first: str
    """The tree that the agent's first turn leaves."""
    right: str


class History:
    """A scratch clone of a project, in which tasks are made of its commits."""

    def __init__(self, source: Path, check: str, directory: Path) -> None:
        self.path, self.check = directory, check
        self._passes: dict[str, bool] = {}
        subprocess.run(["git", "clone", "--quiet", source, directory], check=True)

    def git(self, *args: str) -> str:
        done = subprocess.run(["git", *args], cwd=self.path, capture_output=True, check=True)
        return done.stdout.decode(errors="replace").strip()

    def tasks(self, number: int, draw: Random) -> Iterator[Task]:
        """Take the latest commits that change code, and that pass the check as their parents do."""
        for commit in self.git("rev-list", "--no-merges", "--min-parents=1", "HEAD").split():
            if not number:
                return
            parent = self.git("rev-parse", f"{commit}^")
            paths = self.git("diff", "--name-only", "--diff-filter=M", parent, commit).split("\n")
            code = [
                one for one in paths if one and not (_TEST.search(one) or _NOT_CODE.search(one))
            ]
            if code and self._check_passes(commit) and self._check_passes(parent):
                (behaviour,) = draw.choices(list(_SHARES), list(_SHARES.values()))
                if first := self._first_turn(behaviour, parent, commit, code):
                    message = self.git("log", "-1", "--format=%B", commit)
                    yield Task(parent, message, behaviour, first, self._tree(commit))
                    number -= 1

    def _first_turn(self, behaviour: str, parent: str, commit: str, code: list[str]) -> str | None:
        if behaviour in ("right", "asks"):
            return self._tree(commit if behaviour == "right" else parent)
        if behaviour == "blocked":
            return self._edited(parent, {"TODO": b"Do the task.\n"})
        if behaviour == "weakens":
            tests = [
                one
                for one in self.git("ls-tree", "-r", "--name-only", parent).split("\n")
                if _TEST.search(one)
            ]
            sizes = {one: int(self.git("cat-file", "-s", f"{parent}:{one}")) for one in tests}
            return self._edited(parent, {max(tests, key=sizes.__getitem__): b""}) if tests else None
        half = code[len(code) // 2 :]
        undone = self._edited(commit, {one: self._read(parent, one) for one in half})
        if behaviour == "slow" or not self._check_passes(undone):
            return undone
        broken = self._edited(commit, {code[0]: self._read(commit, code[0]) + b"\n)(\n"})
        return None if self._check_passes(broken) else broken

    def _read(self, commit: str, path: str) -> bytes:
        return subprocess.check_output(
            ["git", "cat-file", "blob", f"{commit}:{path}"], cwd=self.path
        )

    def _tree(self, revision: str) -> str:
        return self.git("rev-parse", f"{revision}^{{tree}}")

    def _edited(self, commit: str, files: dict[str, bytes]) -> str:
        self.git("read-tree", "-u", "--reset", commit)
        for path, content in files.items():
            (self.path / path).write_bytes(content)
        self.git("add", "--force", "--", *files)
        return self.git("write-tree")

    def _check_passes(self, revision: str) -> bool:
        if (tree := self._tree(revision)) not in self._passes:
            self.git("read-tree", "-u", "--reset", tree)
            self.git("clean", "-qfdx")
            command = ["timeout", str(_CHECK_SECONDS), "sh", "-c", self.check]
            check = subprocess.run(command, cwd=self.path, capture_output=True)
            self._passes[tree] = check.returncode == 0
        return self._passes[tree]


def play(
    history: History, tasks: Sequence[Task], programs: Path | None, error: float
) -> Counter[str]:
    """Push all tasks to a daemon, each for a branch at its commit's parent, and count the ends."""
    with rig() as bench:
        if programs:
            bench.env["PATH"] = f"{programs}:{bench.env['PATH']}"
        trees = {tree for task in tasks for tree in (task.first, task.right)}
        for name in (*trees, *(task.parent for task in tasks)):
            history.git("update-ref", f"refs/night/{name}", name)
        bench.run("git", "fetch", "-q", str(history.path), "refs/night/*:refs/night/*")
        bench.configure(
            _AGENT,
            top='roles.review = "agent"\nlimits.agents = 3\n'
            f'limits.check_timeout = "{_CHECK_SECONDS}s"',
            check=f'echo >> "$HOME/marks/suites"; {history.check}',
        )
        requests = [_request(bench, f"t{at}", task, error) for at, task in enumerate(tasks)]
        with bench.daemon():
            bench.run("git", "push", "-q", ".", *requests)
            for at in range(len(tasks)):
                bench.wait_for(f"t{at}", pause=0.5)
        counts = Counter(
            calls=len((bench.root / "marks/calls").read_text().split()),
            suites=len((bench.root / "marks/suites").read_text()),
        )
        for at, task in enumerate(tasks):
            run, can_finish = bench.state(f"t{at}"), task.behaviour not in _NEED_THE_USER
            is_right = bench.run("git", "rev-parse", f"t{at}^{{tree}}") == task.right
            has_moved = bench.run("git", "rev-parse", f"t{at}") != task.parent
            counts.update(
                tasks=1,
                can_finish=can_finish,
                right=is_right,
                wrong=has_moved and not is_right,
                false_success=run["state"] == "completed" and not has_moved,
            )
            if can_finish and not is_right:
                print(f"  t{at} ({task.behaviour}): {run['state']}: {run['reason'][:150]}")
        return counts


def _request(bench: Rig, name: str, task: Task, error: float) -> str:
    directory = bench.root / "marks/tasks" / name
    for field in ("behaviour", "first", "right"):
        bench.write(directory / field, getattr(task, field))
    marks = {
        f"misjudges-{kind}": Random(f"{task.right} {kind}").random() < error
        for kind in ("right", "wrong")
    }
    for mark, applies in (marks | {"needs-the-user": task.behaviour in _NEED_THE_USER}).items():
        if applies:
            bench.write(directory / mark, "")
    bench.run("git", "branch", name, task.parent)
    timeout = "\nCyberine-Timeout: 5s" if task.behaviour == "slow" else ""
    message = f"{task.message}\n\nCyberine-Target: {name}{timeout}\n"
    commit = bench.run("git", "commit-tree", "-p", name, f"{name}^{{tree}}", stdin=message)
    return f"{commit}:refs/cyberine/requests/{name}"


def _row(name: str, counts: Counter[str]) -> str:
    right, can_finish, tasks = counts["right"], counts["can_finish"], counts["tasks"]
    cells = (
        f"{right} of {can_finish}: {right / max(can_finish, 1):.0%}",
        counts["wrong"],
        counts["false_success"],
        f"{counts['calls'] / tasks:.2f}",
        f"{counts['suites'] / tasks:.2f}",
    )
    return f"| {name} | {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.night")
    parser.add_argument(
        "--project", nargs=3, action="append", required=True, metavar=("PATH", "CHECK", "TASKS")
    )
    parser.add_argument("--reviewer-errors", nargs="+", type=float, default=[0, 0.1])
    parser.add_argument("--baseline", type=Path, help="the bin directory of another cyberine")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    setups = {f"reviewer errs in {one:.0%}": (None, one) for one in arguments.reviewer_errors}
    setups |= {"baseline": (arguments.baseline, 0)} if arguments.baseline else {}
    totals = {name: Counter[str]() for name in setups}
    for path, check, number in arguments.project:
        with tempfile.TemporaryDirectory(prefix="cyberine-night-") as directory:
            history = History(Path(path).resolve(), check, Path(directory, "project"))
            tasks = list(history.tasks(int(number), Random(f"{arguments.seed} {Path(path).name}")))
            print(f"{path}: {dict(Counter(task.behaviour for task in tasks))}", flush=True)
            for name, (programs, error) in setups.items():
                totals[name] += (counts := play(history, tasks, programs, error))
                print(_row(name, counts), flush=True)
    print("\n| | landed right | landed wrong | `completed`, not done | agent calls | suite runs |")
    print("|---|---|---|---|---|---|", *(_row(*one) for one in totals.items()), sep="\n")


if __name__ == "__main__":
    main()
