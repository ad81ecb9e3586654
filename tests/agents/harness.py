"""Runs an engine in a linked worktree, as a job would."""

import asyncio
import subprocess
import tempfile
from collections.abc import Callable, Coroutine, Mapping
from pathlib import Path
from typing import Any, TypeVar

import pytest

from cyberined.engines.aider import Aider
from cyberined.engines.base import EngineError, EngineRequest
from cyberined.engines.claude import Claude
from cyberined.engines.cli_engine import AgentCli
from cyberined.engines.codex import Codex
from cyberined.engines.gemini import Gemini
from cyberined.engines.opencode import Opencode
from cyberined.engines.providers import model_keys
from cyberined.engines.reasonix import Reasonix
from cyberined.engines.zulu import Zulu
from cyberined.model.engine import Failure, Usage
from cyberined.model.settings import UserOnlySettings
from cyberined.redaction import Secrets
from cyberined.system.log import open_log, raw_log
from cyberined.workspace.environment import LocalEnvironment

T = TypeVar("T")

ENGINES: dict[str, type[AgentCli]] = {
    engine.program: engine for engine in (Claude, Codex, Opencode, Gemini, Aider, Reasonix, Zulu)
}


def each(*programs: str) -> pytest.MarkDecorator:
    """Run the test with each of these real CLIs."""
    return pytest.mark.parametrize("program", programs)


def failure_of(action: Callable[..., object], *arguments: object, **options: object) -> Failure:
    with pytest.raises(EngineError) as raised:
        action(*arguments, **options)
    return raised.value.failure


class Harness:
    def __init__(self, root: Path, env: Mapping[str, str]) -> None:
        self.keys = model_keys(env, UserOnlySettings())
        self.env = {name: value for name, value in env.items() if name not in self.keys}
        self.checkout, self.worktree = root / "checkout", root / "work tree"
        self.scratch, self.conversation_file = root / "scratch", root / "job.log"
        self.log_file = raw_log(self.conversation_file)
        self.denied: tuple[str, ...] = ()
        self.activities: list[str] = []
        self.usage = Usage()
        self.exposed: list[Path] = []
        self.artifacts = self.scratch / "artifacts"
        self.artifacts.mkdir(parents=True)
        self.env["CYBERINE_ARTIFACTS"] = str(self.artifacts)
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
        """Return all files in the worktree, ignored or not."""
        paths = [path for path in self.worktree.rglob("*") if path.name != ".git"]
        return {str(p.relative_to(self.worktree)): p.read_text() for p in paths if p.is_file()}

    def work(self, engine: AgentCli, prompt: str = "Do the task.", **options: Any) -> str:
        prompt_file = self.scratch / "prompt.md"
        prompt_file.write_text(prompt)
        if engine.keeps_sessions and not options.get("read_only"):
            options["session_directory"] = Path(tempfile.mkdtemp(dir=self.scratch.parent))
        request = EngineRequest(prompt, prompt_file, **options)
        return self.call(lambda environment: engine.work(request, environment))

    def call(self, method: Callable[[LocalEnvironment], Coroutine[Any, Any, T]]) -> T:
        secrets = Secrets(self.keys.values())
        with open_log(self.conversation_file, secrets, has_conversation=True) as log:
            environment = LocalEnvironment(
                worktree=self.worktree,
                scratch=self.scratch,
                env=self.env,
                keys=self.keys,
                output=log,
                timeout=120,
                checkout=self.checkout,
                exposed=self.exposed,
            )
            environment.on_change = lambda: self._watch(environment)
            return asyncio.run(method(environment))

    def _watch(self, environment: LocalEnvironment) -> None:
        self.usage, self.denied = environment.usage, environment.denied
        if environment.activity and [environment.activity] != self.activities[-1:]:
            self.activities.append(environment.activity)
