import os
import shlex
import subprocess
from itertools import count
from pathlib import Path

import pytest

from cyberined.model.shell_scripts import scripts_in, shell_command
from cyberined.redaction import Secrets
from cyberined.runners.collector import ReportCollector
from cyberined.runners.commands import infer_check_files
from cyberined.text import plain
from tests.project import need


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

    def run_files(self, check, *files):
        package = self.project.path / "package.json"
        runner = infer_check_files(check, scripts_in(package.exists() and package.read_bytes()))
        assert all(file.endswith(runner.suffixes) for file in files)
        return self.run(f"set -- {shlex.join(files)}; {runner.command}")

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
