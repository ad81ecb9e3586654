"""What the engines that drive an agent's CLI share: starting it, and reading its output."""

import filecmp
import json
import re
import tomllib
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
)
from pydantic_core import PydanticUseDefault

from cyberined.engines.base import (
    EngineError,
    EngineRequest,
    Environment,
    is_lasting,
    kind_of,
    reset_time,
)
from cyberined.model.engine import MAX_ANSWER_BYTES, FailureKind, Usage
from cyberined.text import last_lines, one_line

_STRING = r'("(?:[^"\\]|\\.)*")'
_COMMENT = re.compile(rf"{_STRING}|//[^\n]*|/\*.*?\*/", re.DOTALL)
_TRAILING_COMMA = re.compile(rf"{_STRING}|,(?=\s*[}}\]])")
_SUBJECTS = ("command", "file_path", "filePath", "path", "pattern", "url", "query", "description")
_STDERR_LINES = 3
_MAX_COMPLAINT = 4000
LINE_UP = 3
"""The most models that `models` names."""

_QUESTION_SECONDS = 90.0
_ASSIGNMENT = re.compile(
    r"""^[ \t]*(?:export[ \t]+)?(\w+)[ \t]*=[ \t]*(["']?)(.*?)\2(?:[ \t]+#.*|[ \t]*)$""",
    re.MULTILINE,
)


class LenientModel(BaseModel):
    """Every field has a default, which also stands in for a value of an unexpected type."""

    model_config = ConfigDict(frozen=True, defer_build=True, allow_inf_nan=False)

    @field_validator("*", mode="wrap")
    @classmethod
    def _or_default(cls, value: object, validate: ValidatorFunctionWrapHandler) -> object:
        try:
            return validate(value)
        except ValidationError:
            raise PydanticUseDefault from None

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls.model_validate(json_object(text))


def json_object(text: str) -> dict[str, Any]:
    """The object in `text`, or an empty one if it holds anything else."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def toml_table(text: str) -> dict[str, Any]:
    """The table in `text`, or an empty one if it is not TOML."""
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError):
        return {}


def strings(values: Iterable[object]) -> list[str]:
    """Keep the strings, so that one faulty entry does not void a whole list of rules."""
    return [value for value in values if isinstance(value, str)]


def plain_json(commented: str) -> str:
    """Drop the comments and trailing commas that settings files may have."""
    return _TRAILING_COMMA.sub(r"\1", _COMMENT.sub(r"\1", commented))


def known_usage(input_tokens: int, output_tokens: int, cost_usd: float = 0) -> Usage:
    """The CLIs print 0 for a figure that they do not know, such as an unlisted model's cost."""
    return Usage(
        input_tokens=input_tokens or None,
        output_tokens=output_tokens or None,
        cost_usd=cost_usd or None,
    )


class Transcript(ABC):
    """A subclass reads one CLI's format, and says here what it finds."""

    def __init__(self, program: str, login_remedy: str, environment: Environment) -> None:
        self._program, self._login_remedy, self._environment = program, login_remedy, environment
        self._usage = Usage()
        self._refused_logins = 0
        self._last_stderr: deque[str] = deque(maxlen=_STDERR_LINES)
        self.answer = ""
        self.finished = False
        """The CLI has said that its turn ended well. Its exit code alone does not say so."""
        self.complaint = ""
        """The CLI's own account of why it failed."""
        self.resets_at: datetime | None = None

    @abstractmethod
    def on_stdout(self, line: str) -> None: ...

    def on_stderr(self, line: str) -> None:
        if line.strip() and not line.startswith((" ", "\t")):  # as a stack trace's frames are
            self._last_stderr.append(line[:_MAX_COMPLAINT])

    def finish(self, exit_code: int) -> str:
        if self.complaint:
            raise self.failure(self.complaint)
        if exit_code:
            raise self.failure(" ".join([f"exit code {exit_code}.", *self._last_stderr]))
        if not self.finished:
            raise self.failure("it ended in the middle of its turn")
        self._check_size()
        return self.answer.encode(errors="replace").decode().strip()

    def extend_answer(self, text: str) -> None:
        self.answer += text
        self._check_size()

    def used_tool(self, name: str, arguments: Mapping[str, object]) -> None:
        subject = next((str(arguments[key]) for key in _SUBJECTS if arguments.get(key)), "")
        self._environment.report_activity(
            f"{name.lower()} {subject.removeprefix(f'{self._environment.cwd}/')}"
        )
        self._refused_logins = 0

    def add_usage(self, step: Usage) -> None:
        self.set_usage(self._usage + step)

    def set_usage(self, total: Usage) -> None:
        if total != Usage():
            self._usage = total
            self._environment.report_usage(total)

    def retrying(self, complaint: str) -> None:
        """Stop the CLI if its retries are in vain. It may sit out an outage or a burst."""
        kind = kind_of(complaint[:_MAX_COMPLAINT])
        self._refused_logins = self._refused_logins + 1 if kind == "login" else 0
        # One refusal may only mean that a token has expired, which the CLI then renews.
        dead_login = self._refused_logins > 1
        if dead_login or kind == "credit" or (kind == "limit" and is_lasting(complaint)):
            raise self.failure(complaint)

    def failure(self, complaint: str, kind: FailureKind | None = None) -> EngineError:
        for key in self._environment.keys.values():  # a provider may quote the key that it refuses
            complaint = complaint.replace(key, "[redacted]")
        complaint = complaint[:_MAX_COMPLAINT]
        kind = kind or kind_of(complaint)
        remedy = {
            "login": self._login_remedy,
            "credit": "add credit to the account, or use another engine",
            "limit": "wait for the limit to reset, or use another engine",
        }.get(kind, "see the job's log")
        resets_at = self.resets_at or reset_time(complaint, datetime.now())
        detail = f"{self._program}: {one_line(complaint).rstrip('.')}; {remedy}"
        return EngineError(kind, detail, resets_at if kind == "limit" else None)

    def _check_size(self) -> None:
        if len(self.answer) > MAX_ANSWER_BYTES:
            raise self.failure(f"its answer is longer than {MAX_ANSWER_BYTES // 2**20} MiB")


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
    """The files and directories below HOME that hold its login and state, and that it writes to."""
    state_variables: ClassVar[tuple[tuple[str, str], ...]] = ()
    """The variables that move those, each with the subdirectory that it then uses."""
    logins: ClassVar[tuple[str, ...]] = ()
    """Globs of the files in those directories that it rewrites when it refreshes its login."""
    history: ClassVar[tuple[str, ...]] = ()
    """Globs of what it keeps there that a job has no use for: sessions, logs, temporary files."""
    login_remedy: ClassVar[str]
    transcript: ClassVar[type[Transcript]]

    @abstractmethod
    async def probe(self, environment: Environment) -> None: ...

    @abstractmethod
    async def models(self, environment: Environment) -> list[str]:
        """A few models that this login can use, or none where that cannot be known."""

    @abstractmethod
    async def launch(self, job_request: EngineRequest, environment: Environment) -> Launch:
        """Prepare the job, and say how to start it."""

    async def work(self, job_request: EngineRequest, environment: Environment) -> str:
        launch = await self.launch(job_request, environment)
        transcript = self.transcript(self.program, self.login_remedy, environment)
        exit_code = await environment.execute(
            [self.program, *launch.arguments],
            env=launch.env,
            stdin=launch.stdin,
            on_stdout=transcript.on_stdout,
            on_stderr=transcript.on_stderr,
        )
        return transcript.finish(exit_code)

    async def ask(
        self, environment: Environment, *arguments: str, env: Mapping[str, str] | None = None
    ) -> Printed:
        """Run a subcommand that calls no model."""
        command = [self.program, *arguments]
        stdout, stderr = bytearray(), bytearray()

        def keep(output: bytearray, line: str) -> None:
            if len(output) < MAX_ANSWER_BYTES:
                output.extend(f"{line}\n".encode())

        try:
            code = await environment.execute(
                command,
                env=env,
                on_stdout=partial(keep, stdout),
                on_stderr=partial(keep, stderr),
                timeout=_QUESTION_SECONDS,
            )
        except TimeoutError:
            raise EngineError("other", f"`{' '.join(command)}` hangs; try it by hand") from None
        return Printed(code, stdout.decode(), stderr.decode())

    async def check_installed(self, environment: Environment) -> None:
        if (await self.ask(environment, "--version")).exit_code:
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

    def refuse_redirection(self, environment: Environment, patterns: Mapping[str, str]) -> None:
        """For a CLI that cannot be told to ignore its settings files in the worktree."""
        for name, pattern in patterns.items():
            if found := re.search(pattern, text_of(environment.worktree / name), re.MULTILINE):
                raise EngineError(
                    "other",
                    f"the repository's {name} sets `{found[1]}`, which could send {self.program} "
                    "and its key elsewhere; move that to your own settings, or use another engine",
                )


def text_of(path: Path) -> str:
    """The text of a settings file, which need not exist."""
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""
    except OSError:
        return ""


def project_roots(environment: Environment) -> list[Path]:
    """Where the project's deny rules are read from, the most trusted directory first.

    The checkout counts too: it has the untracked settings, and a result cannot edit it.
    """
    return [root for root in (environment.checkout, environment.worktree) if root]


def dotenv_variables(*paths: Path) -> dict[str, str]:
    """Read the plain assignments of `.env` files. A later file wins."""
    found = (match for path in paths for match in _ASSIGNMENT.finditer(text_of(path)))
    return {match[1]: match[3] for match in found}


def hand_over(environment: Environment, name: str, text: str) -> Path:
    path = environment.scratch / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(text, encoding="utf-8", errors="replace")
    return path


def as_prose(prompt: str) -> str:
    """Keep a prompt that starts with `/` or `!` from being run as one of the CLI's commands."""
    return f"Task:\n{prompt}" if prompt.lstrip().startswith(("/", "!")) else prompt


def dotenv_setting(names: str) -> str:
    """A pattern for a line of a `.env` file that sets one of `names`, itself a pattern."""
    return rf"""(?i)^[ \t]*(?:export[ \t]+)?['"]?({names})['"]?[ \t]*[=:]"""


@dataclass(frozen=True)
class CommandEngine:
    argv: tuple[str, ...]
    model: str | None = None

    async def probe(self, environment: Environment) -> None:
        """A command has no login, and may lie in a tree that is yet to be checked out."""

    async def work(self, job_request: EngineRequest, environment: Environment) -> str:
        answer = bytearray()

        def keep(line: str) -> None:
            answer.extend(f"{line}\n".encode())
            if len(answer) > MAX_ANSWER_BYTES + 1:
                raise EngineError("other", "its answer is over the limit of 4 MiB")

        _expose_users_copy(environment, Path(self.argv[0]))
        code = await environment.execute(
            self.argv,
            env={"CYBERINE_MODEL": self.model} if self.model else None,
            stdin=job_request.prompt,
            # Where the edits are the answer, it may print as much as it likes.
            on_stdout=keep if job_request.read_only else None,
        )
        if code:
            said = last_lines(environment.last_output(), 2)
            kind = kind_of(said)
            resets_at = reset_time(said, datetime.now().astimezone()) if kind == "limit" else None
            raise EngineError(kind, f"exit {code}: {said}" if said else f"exit {code}", resets_at)
        return (
            answer.decode().removesuffix("\n")
            if job_request.read_only
            else environment.last_output()
        )


def _expose_users_copy(environment: Environment, program: Path) -> None:
    """Keep a program in the checkout from being covered by the worktree that is mounted there."""
    if environment.cwd != environment.checkout or not program.is_relative_to(environment.cwd):
        return
    cover = environment.worktree / program.relative_to(environment.cwd)
    if program.is_file() and not (cover.is_file() and filecmp.cmp(program, cover, shallow=False)):
        environment.expose(program)
