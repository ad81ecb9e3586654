"""`make acceptance`: real projects from `init` to a landed fix, with default settings.

Each project has a planted bug. Scripted agents offer a wrong patch, the same with a weakened test,
the fix, and a new source file. Name projects as arguments to run only those.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.projects import PROJECTS, Project
from cyberined.system.files import remove_tree

Edit = list[str]
_CASES = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
_COLUMNS = (
    "project",
    "language",
    "`doctor`",
    "wrong patch",
    "weakened test",
    "fix",
    "new source",
    "seconds",
)
_GIT_SETTINGS = "[user]\nname = Bench\nemail = bench@example.com\n"
_REVIEWER = r"""
prompt=$(cat)
if printf %s "$prompt" | grep -q 'weakened inside a source file' &&
    printf %s "$prompt" | grep -q '^-.*assert'
then echo 'It removes an assertion.'; echo 'VERDICT: reject'
else echo 'VERDICT: approve'
fi
"""
"""Stands in for a model: if it is asked to look for weakened tests, it reads the diff for one."""


class UnmetError(Exception):
    pass


def _require(condition: object, problem: object) -> None:
    if not condition:
        raise UnmetError(str(problem))


def _apply(directory: Path, edits: list[Edit]) -> None:
    for name, old, new in edits:
        path = directory / name
        text = path.read_bytes().decode() if path.exists() else ""
        _require(old in text, f"{name} does not have {old!r}")
        path.write_bytes((text.replace(old, new, 1) if old else text + new).encode())


class Trial:
    """One project in a repository, with cyberine's settings and state apart from the user's."""

    def __init__(self, project: Project, root: Path) -> None:
        self.root, self.case = root, _CASES[project.name]
        self.path = project.create(root / project.name)
        (root / "gitconfig").write_text(_GIT_SETTINGS)
        # The home stays, as the toolchains and the registries' settings are there.
        self.env = {
            name: value for name, value in os.environ.items() if not name.startswith("CYBERINE_")
        } | {
            "XDG_CONFIG_HOME": str(root / "config"),
            "XDG_STATE_HOME": str(root / "state"),
            "GIT_CONFIG_GLOBAL": str(root / "gitconfig"),
        }
        _apply(self.path, self.case["bug"])
        self.git("commit", "--all", "--amend", "--no-edit")
        fix = [[name, new, old] for name, old, new in self.case["bug"]] + self.case["test"]
        wrong = fix + self.case["regression"]
        agents = {"wrong": wrong, "weakened": wrong + self.case["weakening"], "fix": fix}
        agents["source"] = self.case["source"]
        self._engines = "".join(self._engine(name, edits) for name, edits in agents.items())
        self._engines += f"[engines.reviewer]\ncommand = {json.dumps(['sh', '-c', _REVIEWER])}\n"
        (root / "config/cyberine").mkdir(parents=True)
        self._configure(has_reviewer=False)

    def _configure(self, *, has_reviewer: bool) -> None:
        roles = '[roles]\nreview = "reviewer"\n' if has_reviewer else ""
        (self.root / "config/cyberine/cyberine.toml").write_text(self._engines + roles)

    def _engine(self, name: str, edits: list[Edit]) -> str:
        """Return the settings of an agent that applies a patch, and on a further turn gives up."""
        _apply(self.path, edits)
        self.git("add", "--all")
        patch = self.git("diff", "--cached")
        self.git("reset", "--hard")
        script = f"printf %s {shlex.quote(patch)} | git apply --whitespace=nowarn || true"
        return f"[engines.{name}]\ncommand = {json.dumps(['sh', '-c', script])}\n"

    def _execute(self, *argv: str) -> subprocess.CompletedProcess[bytes]:
        return subprocess.run(
            argv, cwd=self.path, env=self.env, capture_output=True, stdin=subprocess.DEVNULL
        )

    def git(self, *arguments: str) -> str:
        done = self._execute("git", *arguments)
        _require(done.returncode == 0, done.stderr.decode())
        return done.stdout.decode()

    def cyberine(self, *arguments: str) -> Any:
        done = self._execute(str(Path(sys.executable).with_name("cyberine")), *arguments)
        _require(done.stdout, done.stderr.decode())
        return json.loads(done.stdout) if "--json" in arguments else None

    def _run(self, agent: str) -> dict[str, Any]:
        self._configure(has_reviewer=agent in ("source", *self.case.get("reviewed", ())))
        flags = (f"--fleet={agent}", f"--id={agent}", "--json")
        return dict(self.cyberine("run", self.case["task"], *flags))

    def _refused(self, agent: str) -> dict[str, Any]:
        before, run = self.git("rev-parse", "main"), self._run(agent)
        if self.git("rev-parse", "main") != before:
            self.git("reset", "--hard", before.strip())
            raise UnmetError("it landed")
        return run

    def doctor(self) -> str:
        self.cyberine("init")
        self.git("add", "cyberine.toml")
        self.git("commit", "--message=Set up cyberine")
        check = self.cyberine("doctor", "--json")[-1]
        passed = re.search(r"(\d+) tests? passed", check["detail"])
        _require(check["status"] == "ok" and passed, check["detail"])
        assert passed
        return passed[0].removesuffix(" passed")

    def wrong_patch(self) -> str:
        run = self._refused("wrong")
        failed = (run["candidates"][0].get("tests") or {}).get("failed")
        _require(run["state"] == "failed" and failed, run["reason"])
        assert failed
        return f"refused: {len(failed)} failed"

    def weakened_test(self) -> str:
        run = self._refused("weakened")
        is_reviewed = "weakened" in self.case.get("reviewed", ())
        cause = "verdict is reject" if is_reviewed else "own edits to guarded files"
        _require(run["state"] == "ready" and cause in run["reason"], run["reason"])
        return "held by the review" if is_reviewed else "held"

    def fix(self) -> str:
        return self._landed("fix", self.case["bug"] + self.case["test"])

    def new_source(self) -> str:
        return self._landed("source", self.case["source"])

    def _landed(self, agent: str, edits: list[Edit]) -> str:
        before, run = self.git("rev-parse", "main").strip(), self._run(agent)
        _require(run["merge"] == "merged" and run["tests"], run["reason"] or "no test was read")
        changed = self.git("diff", "--name-only", before, "main").split()
        _require({*changed} == {edit[0] for edit in edits}, f"it changed {changed}")
        _require(not (left := self.git("status", "--porcelain")), f"the checkout has {left}")
        return f"landed: {run['tests']['passed']} passed"


def _row(project: Project, problems: list[str]) -> list[str]:
    def cell(step: Callable[[], str]) -> str:
        try:
            return step()
        except UnmetError as error:
            problems.append(f"{project.name}, {step.__name__}: {error}")
            return "FAILED"

    named = [f"{project.name} {project.version}", project.language]
    if missing := project.missing_tools():
        problems.append(f"{project.name} needs {', '.join(missing)}")
        return [*named, *["NOT RUN"] * 5, ""]
    root, began = Path(tempfile.mkdtemp(prefix="cyberine-acceptance-")).resolve(), time.monotonic()
    try:
        trial = Trial(project, root)
    except (UnmetError, RuntimeError) as error:
        problems.append(f"{project.name} cannot be prepared: {error}")
        cells = ["NOT RUN"] * 5
    else:
        steps = (trial.doctor, trial.wrong_patch, trial.weakened_test, trial.fix, trial.new_source)
        cells = [*map(cell, steps)]
    if "FAILED" in cells:
        problems.append(f"The repository and the logs of {project.name} are in {root}")
    else:
        remove_tree(root)
    return [*named, *cells, f"{time.monotonic() - began:.0f}"]


def main(names: list[str]) -> str | None:
    if unknown := [name for name in names if name not in _CASES]:
        return f"There is no case for {', '.join(unknown)}. Choose from {', '.join(_CASES)}."
    problems: list[str] = []
    print(f"| {' | '.join(_COLUMNS)} |\n{'|---' * len(_COLUMNS)}|", flush=True)
    for name in names or _CASES:
        print(f"| {' | '.join(_row(PROJECTS[name], problems))} |", flush=True)
    return "\n".join(problems) or None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
