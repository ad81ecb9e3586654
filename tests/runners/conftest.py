import asyncio
import os
import shlex
import subprocess
from itertools import count
from pathlib import Path

import pytest

from cyberined.config.recipes.from_commands import check_files_for
from cyberined.config.recipes.project import Project
from cyberined.git.command import Git
from cyberined.model.shell_scripts import shell_command
from cyberined.redaction import Secrets
from cyberined.runners.collector import ReportCollector
from cyberined.runners.records import GO_ON_VARIABLE
from cyberined.text import plain
from tests.project import need
from tests.trees import tree_of

READ = ("package.json", ".mocharc.json", "CMakeLists.txt")


class Checks:
    """Runs commands in a project's directory as a check does, but with no run around them."""

    def __init__(self, project):
        self.project, self._numbers = project, count()

    def run(self, command, report=None, secrets=()):
        top, scratch = self.project.path, self.project.root / f"scratch {next(self._numbers)}"
        reports = ReportCollector(command, report, top, top, scratch)
        env = reports.prepare(self.project.env)
        done = subprocess.run(shell_command(command), cwd=top, env=env, capture_output=True)
        reports.read_output(done.stdout)
        self.code, self.output = done.returncode, plain((done.stdout + done.stderr).decode())
        print(f"$ {command}\n{self.output}")
        return reports.results(Secrets(secrets), self.output if self.code else "")

    def goes_on(self, command):
        """Say whether the command exits 0 once its runner is told to go on after failed tests."""
        assert self.run(f"export {GO_ON_VARIABLE}=1; {command}").failed
        return self.code == 0

    def run_files(self, check, *files):
        """Run the files through the `check_files` that `doctor` suggests for the check."""
        top, copy = self.project.path, self.project.root / f"copy {next(self._numbers)}"
        paths = (Path(parent, name) for parent, _, names in os.walk(top) for name in names)
        texts = {
            str(path.relative_to(top)): path.read_text() if path.name in READ else ""
            for path in paths
            if ".git" not in path.parts
        }
        project = asyncio.run(Project.read(Git(copy), tree_of(copy, texts)))
        command = asyncio.run(check_files_for(project, check))
        assert command
        return self.run(f"set -- {shlex.join(files)}; {command}")

    def needs(self, *programs):
        (directory := self.project.root / "toolchain").mkdir()
        for name in programs:
            (directory / name).symlink_to(need(name))
        self.project.env["PATH"] = f"{directory}:{self.project.env['PATH']}"
        self.project.env["RUSTUP_HOME"] = os.environ.get("RUSTUP_HOME", f"{Path.home()}/.rustup")


@pytest.fixture
def checks(blank):
    return Checks(blank)


def outcomes(results):
    """Each test's outcome by its name: for a failure, its file and the first line of its cause."""
    failed = {
        test.name: ("unloadable" if test.is_load_error else test.file, test.message.split("\n")[0])
        for test in results.failed
    }
    return (
        dict.fromkeys(results.passed, "passed") | dict.fromkeys(results.skipped, "skipped") | failed
    )
