"""A scratch repository in a sealed home, and the means to time what happens in it."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import psutil
import pygit2

_FINISHED_OR_WAITING = ("completed", "ready", "failed", "cancelled", "awaiting-decision")


class Row(NamedTuple):
    work: str
    measured: str
    target: str
    met: bool | None


class Rig:
    def __init__(self, root: Path) -> None:
        self.root, self.path = root, root / "repo"
        self.path.mkdir()
        (root / ".gitconfig").write_text(
            "[user]\nname = Bench\nemail = bench@example.com\n[gc]\nauto = 0\n"
        )
        path = f"{root}/bin:{Path(sys.executable).parent}:{os.environ['PATH']}"
        self.env = {"HOME": str(root), "PATH": path, "LANG": "C.UTF-8", "GIT_CONFIG_NOSYSTEM": "1"}
        self.write(root / ".config/cyberine/cyberine.toml", f'writable = ["{root}/marks"]\n')
        (root / "marks").mkdir()
        self.sh(
            "git init -q -b main && echo hello > README.md && git add . && git commit -qm Start"
        )
        self._requests = 0

    def write(self, path: Path, text: str) -> Path:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        if text.startswith("#!"):
            path.chmod(0o755)
        return path

    def write_files(self, count: int, lines: int = 300) -> None:
        """Fill the checkout with text files, 250 to a directory."""
        for number in range(count):
            self.write(self.path / f"d{number // 250}/f{number}.txt", f"line {number}\n" * lines)

    def run(self, *argv: str, stdin: str = "") -> str:
        done = subprocess.run(
            argv, cwd=self.path, env=self.env, input=stdin, capture_output=True, text=True
        )
        if done.returncode:
            raise RuntimeError(f"{argv} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
        return done.stdout.strip()

    def sh(self, line: str) -> str:
        return self.run("sh", "-ec", line)

    def configure(self, agent: str, top: str = "", swarm: str = "", check: str = "true") -> None:
        script = self.write(self.root / "agent", f"#!/bin/sh\n{agent}\n")
        self.write(
            self.path / "cyberine.toml",
            f'check = {json.dumps(check)}\nfleet = ["agent"]\n{top}\n'
            f"[swarm]\nreview = false\n{swarm}\n"
            f'[engines.agent]\ncommand = ["{script}"]\n',
        )
        self.sh("git add . && git commit -qm Settings --allow-empty")

    def request(self, *trailers: str) -> tuple[str, str]:
        """Return a new run's id, and the refspec that requests it."""
        self._requests += 1
        name = f"r{self._requests}"
        message = "\n".join([f"Task {name}\n", *trailers])
        commit = self.run("git", "commit-tree", "-p", "HEAD", "HEAD^{tree}", stdin=message)
        return name, f"{commit}:refs/cyberine/requests/{name}"

    def state(self, name: str) -> dict[str, Any]:
        try:
            blob = pygit2.Repository(str(self.path)).revparse_single(
                f"refs/cyberine/runs/{name}:run.json"
            )
        except KeyError:
            return {}
        return dict(json.loads(blob.read_raw()))

    def wait_for(self, name: str, pause: float = 0.01) -> dict[str, Any]:
        until(lambda: self.state(name).get("state") in _FINISHED_OR_WAITING, pause)
        return self.state(name)

    def landing_time(self, *trailers: str) -> float:
        name, refspec = self.request(*trailers)
        seconds = timed(lambda: (self.run("git", "push", "-q", ".", refspec), self.wait_for(name)))
        assert self.state(name)["merge"] == "merged", self.state(name)["reason"]
        return seconds

    @contextmanager
    def service(self, *argv: str, ready: str, **env: str) -> Iterator[psutil.Process]:
        with (
            tempfile.NamedTemporaryFile(dir=self.root) as log,
            subprocess.Popen(
                argv, cwd=self.path, env=self.env | env, stdout=log, stderr=log
            ) as service,
        ):
            try:
                until(lambda: ready in Path(log.name).read_text())
                yield psutil.Process(service.pid)
            finally:
                service.terminate()

    @contextmanager
    def daemon(self) -> Iterator[psutil.Process]:
        with self.service("cyberined", ".", ready="serving") as process:
            until(lambda: process.cpu_percent(0.5) < 5)
            yield process


@contextmanager
def rig() -> Iterator[Rig]:
    with tempfile.TemporaryDirectory(prefix="cyberine-bench-") as directory:
        yield Rig(Path(directory).resolve())


def until(condition: Callable[[], object], pause: float = 0.005) -> None:
    deadline = time.monotonic() + 900
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(pause)


def timed(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def medians(rounds: int, *measures: Callable[[], float]) -> list[float]:
    """Return each measure's median. They alternate, so that a slow period affects all alike."""
    samples = [[measure() for measure in measures] for _ in range(rounds)]
    return [median(column) for column in zip(*samples, strict=True)]


def plan_trailer(*chunks: tuple[str, list[str]]) -> str:
    listed = [
        {"id": name, "title": name, "ownsFiles": [f"{name}.txt"], "dependsOn": after}
        for name, after in chunks
    ]
    return f"Cyberine-Plan: {json.dumps({'chunks': listed})}"
