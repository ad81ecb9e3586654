"""What the engines that drive an agent's own CLI have in common."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import ClassVar, NamedTuple

from cyberined.engines.base import Assignment, Bench, EngineError
from cyberined.engines.transcript import Transcript
from cyberined.model.engine import MAX_ANSWER_BYTES

LINE_UP = 3
"""The most models that `models` names."""

_QUESTION_SECONDS = 90.0
_ASSIGNMENT = re.compile(
    r"""^[ \t]*(?:export[ \t]+)?(\w+)[ \t]*=[ \t]*(["']?)(.*?)\2(?:[ \t]+#.*|[ \t]*)$""",
    re.MULTILINE,
)


class Printed(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str


@dataclass(frozen=True)
class Launch:
    arguments: Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict)
    stdin: str = ""


@dataclass(frozen=True)
class AgentCli(ABC):
    model: str | None = None

    program: ClassVar[str]
    state: ClassVar[tuple[str, ...]]
    """The files and folders below HOME that hold its login and state, and that it writes to."""
    state_variables: ClassVar[tuple[tuple[str, str], ...]] = ()
    """The variables that move those, each with the subdirectory that it then uses."""
    logins: ClassVar[tuple[str, ...]] = ()
    """Globs of the files in those directories that it rewrites when it refreshes its login."""
    history: ClassVar[tuple[str, ...]] = ()
    """Globs of what it keeps there that a job has no use for: sessions, logs, temporary files."""
    login_remedy: ClassVar[str]
    transcript: ClassVar[type[Transcript]]

    @abstractmethod
    async def probe(self, bench: Bench) -> None: ...

    @abstractmethod
    async def models(self, bench: Bench) -> list[str]:
        """A few models that this login can use, or none where that cannot be known."""

    @abstractmethod
    async def launch(self, assignment: Assignment, bench: Bench) -> Launch:
        """Prepare the job, and say how to start it."""

    async def work(self, assignment: Assignment, bench: Bench) -> str:
        launch = await self.launch(assignment, bench)
        transcript = self.transcript(self.program, self.login_remedy, bench)
        exit_code = await bench.execute(
            [self.program, *launch.arguments],
            env=launch.env,
            stdin=launch.stdin,
            on_stdout=transcript.on_stdout,
            on_stderr=transcript.on_stderr,
        )
        return transcript.conclude(exit_code)

    async def ask(
        self, bench: Bench, *arguments: str, env: Mapping[str, str] | None = None
    ) -> Printed:
        """Run a subcommand that calls no model."""
        command = [self.program, *arguments]
        stdout, stderr = bytearray(), bytearray()

        def keep(output: bytearray, line: str) -> None:
            if len(output) < MAX_ANSWER_BYTES:
                output.extend(f"{line}\n".encode())

        try:
            code = await bench.execute(
                command,
                env=env,
                on_stdout=partial(keep, stdout),
                on_stderr=partial(keep, stderr),
                timeout=_QUESTION_SECONDS,
            )
        except TimeoutError:
            raise EngineError("other", f"`{' '.join(command)}` hangs; try it by hand") from None
        return Printed(code, stdout.decode(), stderr.decode())

    async def check_installed(self, bench: Bench) -> None:
        if (await self.ask(bench, "--version")).exit_code:
            raise EngineError("missing", f"`{self.program} --version` fails; install it again")

    @property
    def model_option(self) -> list[str]:
        # Joined to its flag, a name that starts with a dash cannot become a flag of its own.
        return [f"--model={self.model}"] if self.model else []

    def logged_out(self) -> EngineError:
        return EngineError("login", f"{self.program} is not logged in; {self.login_remedy}")

    def no_model(self) -> EngineError:
        return EngineError(
            "login",
            f"{self.program} has no model in its settings, and would pick a provider by itself; "
            f"name one, as `{self.program}:provider/model`",
        )

    def refuse_redirection(self, bench: Bench, patterns: Mapping[str, str]) -> None:
        """For a CLI that cannot be told to ignore its settings files in the worktree."""
        for name, pattern in patterns.items():
            if found := re.search(pattern, text_of(bench.worktree / name), re.MULTILINE):
                raise EngineError(
                    "other",
                    f"the repository's {name} sets `{found[1]}`, which could send {self.program} "
                    "and its key elsewhere; move that to your own settings, or use another engine",
                )


def keys_named(bench: Bench, variables: Iterable[str]) -> dict[str, str]:
    available = {**bench.keys, **bench.env}
    return {name: available[name] for name in variables if available.get(name)}


def folder(bench: Bench, below_home: str = "", *, moved_by: str = "") -> Path:
    return Path(bench.env.get(moved_by) or Path(bench.env.get("HOME") or Path.home(), below_home))


def text_of(path: Path) -> str:
    """The text of a settings file, which need not exist."""
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""
    except OSError:
        return ""


def project_roots(bench: Bench) -> list[Path]:
    """Where the project's deny rules are read from, the most trusted directory first.

    The checkout counts too: it has the untracked settings, and a result cannot edit it.
    """
    return [root for root in (bench.checkout, bench.worktree) if root]


def dotenv_variables(*paths: Path) -> dict[str, str]:
    """Read the plain assignments of `.env` files. A later file wins."""
    found = (match for path in paths for match in _ASSIGNMENT.finditer(text_of(path)))
    return {match[1]: match[3] for match in found}


def hand_over(bench: Bench, name: str, text: str) -> Path:
    path = bench.scratch / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(text, encoding="utf-8", errors="replace")
    return path


def as_prose(prompt: str) -> str:
    """Keep a prompt that starts with `/` or `!` from being run as one of the CLI's commands."""
    return f"Task:\n{prompt}" if prompt.lstrip().startswith(("/", "!")) else prompt


def dotenv_setting(names: str) -> str:
    """A pattern for a line of a `.env` file that sets one of `names`, itself a pattern."""
    return rf"""(?i)^[ \t]*(?:export[ \t]+)?['"]?({names})['"]?[ \t]*[=:]"""
