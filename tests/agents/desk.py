"""A linked worktree in which an engine is put to work, as a job would."""

import asyncio
import subprocess
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import pytest

from cyberined.engines.agent_cli import AgentCli
from cyberined.engines.aider import Aider
from cyberined.engines.base import Assignment, EngineError
from cyberined.engines.claude import Claude
from cyberined.engines.codex import Codex
from cyberined.engines.gemini import Gemini
from cyberined.engines.keys import model_keys
from cyberined.engines.opencode import Opencode
from cyberined.engines.reasonix import Reasonix
from cyberined.engines.zulu import Zulu
from cyberined.model.engine import Failure, Usage
from cyberined.model.trust import Trust
from cyberined.redaction import Secrets
from cyberined.system.log import Log
from cyberined.workers.bench import LocalBench

T = TypeVar("T")

ENGINES: dict[str, type[AgentCli]] = {
    engine.program: engine for engine in (Claude, Codex, Opencode, Gemini, Aider, Reasonix, Zulu)
}


def marks_of(program: str) -> list[pytest.MarkDecorator]:
    return [pytest.mark.aider] if program == "aider" else []


def each(*programs: str) -> pytest.MarkDecorator:
    """Run the test with each of these real CLIs."""
    cases = [pytest.param(program, marks=marks_of(program)) for program in programs]
    return pytest.mark.parametrize("program", cases)


def failure_of(action: Callable[..., object], *arguments: object, **options: object) -> Failure:
    with pytest.raises(EngineError) as raised:
        action(*arguments, **options)
    return raised.value.failure


class Desk:
    def __init__(self, root: Path, env: Mapping[str, str]) -> None:
        self.keys = model_keys(env, Trust())
        self.env = {name: value for name, value in env.items() if name not in self.keys}
        self.checkout, self.worktree = root / "checkout", root / "work tree"
        self.scratch, self.log_file = root / "scratch", root / "job.log"
        self.activities: list[str] = []
        self.usage = Usage()
        self.exposed: list[Path] = []
        self.scratch.mkdir()
        self.checkout.mkdir()
        (self.checkout / "greeting.txt").write_text("hello\n")
        self.git("init", "--quiet", cwd=self.checkout)
        self.git("add", ".", cwd=self.checkout)
        identity = ("-c", "user.name=Tester", "-c", "user.email=tester@example.com")
        self.git(*identity, "commit", "--quiet", "--message=Start", cwd=self.checkout)
        self.git("worktree", "add", "--quiet", "--detach", str(self.worktree), cwd=self.checkout)

    def git(self, *arguments: str, cwd: Path | None = None) -> str:
        command = ["git", *arguments]
        return subprocess.check_output(command, cwd=cwd or self.worktree, env=self.env, text=True)

    def put(self, name: str, text: str, root: Path | None = None) -> None:
        path = (root or self.worktree) / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    def files(self) -> dict[str, str]:
        """All that is in the worktree, ignored or not."""
        paths = [path for path in self.worktree.rglob("*") if path.name != ".git"]
        return {str(p.relative_to(self.worktree)): p.read_text() for p in paths if p.is_file()}

    def work(self, engine: AgentCli, prompt: str = "Do the task.", **options: Any) -> str:
        prompt_file = self.scratch / "prompt.md"
        prompt_file.write_text(prompt)
        assignment = Assignment(prompt, prompt_file, **options)
        return self.call(lambda bench: engine.work(assignment, bench))

    def call(self, method: Callable[[LocalBench], Awaitable[T]]) -> T:
        async def on(bench: LocalBench) -> T:
            return await method(bench)

        with Log(self.log_file, Secrets(self.keys.values())) as log:
            bench = LocalBench(
                worktree=self.worktree,
                scratch=self.scratch,
                env=self.env,
                keys=self.keys,
                output=log,
                timeout=120,
                checkout=self.checkout,
                exposed=self.exposed,
            )
            bench.on_change = lambda: self._watch(bench)
            return asyncio.run(on(bench))

    def _watch(self, bench: LocalBench) -> None:
        self.usage = bench.usage
        if bench.activity and [bench.activity] != self.activities[-1:]:
            self.activities.append(bench.activity)
