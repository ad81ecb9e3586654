"""Engines that run a program: the base class of the agent CLIs, and any configured command."""

import asyncio
import filecmp
import json
import re
import tomllib
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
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
    SessionFiles,
    classify_error,
    is_usage_limit,
    reset_time,
)
from cyberined.model.engine import MAX_ANSWER_BYTES, FailureKind, N, Session, Usage
from cyberined.text import last_lines, one_line

_STRING = r'("(?:[^"\\]|\\.)*")'
_COMMENT = re.compile(rf"{_STRING}|//[^\n]*|/\*.*?\*/", re.DOTALL)
_TRAILING_COMMA = re.compile(rf"{_STRING}|,(?=\s*[}}\]])")
_SUBJECT_KEYS = (
    "command",
    "file_path",
    "filePath",
    "path",
    "pattern",
    "url",
    "query",
    "description",
)
_SESSION_ID = re.compile(r"[0-9A-Za-z][\w-]{7,63}", re.ASCII)
_STDERR_LINES = 3
_MAX_ERROR_CHARACTERS = 4000
MAX_MODELS = 3
"""The maximum number of models that `AgentCli.models` returns."""

_QUERY_SECONDS = 90.0
_ASSIGNMENT = re.compile(
    r"""^[ \t]*(?:export[ \t]+)?(\w+)[ \t]*=[ \t]*(["']?)(.*?)\2(?:[ \t]+#.*|[ \t]*)$""",
    re.MULTILINE,
)


class LenientModel(BaseModel):
    """A model whose fields fall back to their defaults if a value has an unexpected type."""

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
    """Parse a JSON object. Return an empty one if `text` holds anything else."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def read_toml(path: Path) -> dict[str, Any]:
    """Read a TOML file. Return an empty table if it is missing or invalid."""
    try:
        return tomllib.loads(read_or_empty(path))
    except (ValueError, RecursionError):
        return {}


def strings(values: Iterable[object]) -> list[str]:
    """Keep only the strings, so that one bad entry does not invalidate a whole list of rules."""
    return [value for value in values if isinstance(value, str)]


def jsonc_object(text: str) -> dict[str, Any]:
    """Parse a JSON object that may have comments and trailing commas, as settings files do."""
    return json_object(_TRAILING_COMMA.sub(r"\1", _COMMENT.sub(r"\1", text)))


class TurnError(LenientModel):
    message: str = "its turn failed"


class PermissionRules(LenientModel):
    deny: tuple[object, ...] = ()
    ask: tuple[object, ...] = ()

    @property
    def denied(self) -> list[str]:
        """The `deny` and the `ask` rules, since nobody is there to answer a question."""
        return strings([*self.deny, *self.ask])


def known_usage(input_tokens: int, output_tokens: int, cost_usd: float = 0) -> Usage:
    """Build a `Usage` in which 0 becomes unknown, as the CLIs print 0 for an unknown figure."""
    return Usage(
        input_tokens=input_tokens or None,
        output_tokens=output_tokens or None,
        cost_usd=cost_usd or None,
    )


def _since(before: N | None, total: N | None) -> N | None:
    if before is None or total is None or total < before:  # then it has begun to count anew
        return total
    return round(total - before, 12) or None


class Transcript(ABC):
    """Parses a CLI's output into its answer, usage and error. Each CLI has a subclass."""

    def __init__(
        self,
        program: str,
        login_hint: str,
        environment: Environment,
        earlier: Session | None = None,
        session_files: Callable[[str], SessionFiles] | None = None,
    ) -> None:
        self._program, self._login_hint, self._environment = program, login_hint, environment
        self._earlier, self._session_files = earlier, session_files
        self._session_id = ""
        self._has_replied = False
        self._earlier_totals = earlier.totals if earlier else Usage()
        self._usage = Usage()
        self._login_failures = 0
        self._last_stderr: deque[str] = deque(maxlen=_STDERR_LINES)
        self.answer = ""
        self.finished = False
        """Whether the CLI reported success, which its exit code alone does not show."""
        self.error_message = ""
        """The error that the CLI reported."""
        self.resets_at: datetime | None = None

    @abstractmethod
    def on_stdout(self, line: str) -> None: ...

    def on_stderr(self, line: str) -> None:
        if line.strip() and not line.startswith((" ", "\t")):  # indented lines are stack frames
            self._last_stderr.append(line[:_MAX_ERROR_CHARACTERS])

    def finish(self, exit_code: int) -> str:
        """Return the answer once the CLI has exited, or raise `EngineError`."""
        if self.error_message:
            raise self.failure(self.error_message)
        if exit_code:
            raise self.failure(" ".join([f"exit code {exit_code}.", *self._last_stderr]))
        if not self.finished:
            raise self.failure("it ended in the middle of its turn")
        self._check_size()
        return self.answer.encode(errors="replace").decode().strip()

    def extend_answer(self, text: str) -> None:
        self.answer += text
        self._check_size()

    def on_tool_call(self, name: str, arguments: Mapping[str, object]) -> None:
        subject = next((str(arguments[key]) for key in _SUBJECT_KEYS if arguments.get(key)), "")
        subject = subject.removeprefix(f"{self._environment.cwd}/")
        self._environment.report_activity(f"{name.lower()} {subject}")
        self._login_failures = 0

    def add_usage(self, step: Usage) -> None:
        self.set_usage(self._usage + step)

    def set_usage(self, total: Usage) -> None:
        if total != Usage():
            self._usage = total
            self._environment.report_usage(total)

    def on_session(self, session_id: str) -> None:
        """Note the session's id. Only the first counts: the agent's commands can print too."""
        if self._session_files and not self._session_id and _SESSION_ID.fullmatch(session_id):
            self._session_id = session_id
            self._environment.report_session_files(self._session_files(session_id))

    def on_reply(self) -> None:
        """Note that the model has begun to answer."""
        if self._session_id and not self._has_replied:
            self._has_replied = True
            self._environment.report_session(self._session_id, self._earlier_totals)

    def share_of(self, totals: Usage) -> Usage:
        """Return this job's share of figures that the CLI counts over the whole session."""
        if self._earlier and not self._has_replied:
            return Usage()  # the next job starts from the same session, and would count it again
        before = self._earlier_totals
        if self._has_replied and totals != Usage():
            self._environment.report_session(self._session_id, totals)
        return Usage(
            input_tokens=_since(before.input_tokens, totals.input_tokens),
            output_tokens=_since(before.output_tokens, totals.output_tokens),
            cost_usd=_since(before.cost_usd, totals.cost_usd),
        )

    def on_retry(self, error_message: str) -> None:
        """Stop the CLI if retrying cannot help. It may wait out an outage or a rate limit."""
        kind = classify_error(error_message[:_MAX_ERROR_CHARACTERS])
        self._login_failures = self._login_failures + 1 if kind == "login" else 0
        # One refusal may only mean that a token has expired, which the CLI then renews.
        login_is_invalid = self._login_failures > 1
        if (
            login_is_invalid
            or kind == "credit"
            or (kind == "limit" and is_usage_limit(error_message))
        ):
            raise self.failure(error_message)

    def failure(self, error_message: str, kind: FailureKind | None = None) -> EngineError:
        for key in self._environment.keys.values():  # a provider may quote the key that it refuses
            error_message = error_message.replace(key, "[redacted]")
        error_message = error_message[:_MAX_ERROR_CHARACTERS]
        kind = kind or classify_error(error_message)
        hint = {
            "login": self._login_hint,
            "credit": "add credit to the account, or use another engine",
            "limit": "wait for the limit to reset, or use another engine",
        }.get(kind, "see the job's log")
        resets_at = self.resets_at or reset_time(error_message, datetime.now())
        detail = f"{self._program}: {one_line(error_message).rstrip('.')}; {hint}"
        return EngineError(kind, detail, resets_at if kind == "limit" else None)

    def _check_size(self) -> None:
        if len(self.answer) > MAX_ANSWER_BYTES:
            raise self.failure(f"its answer is longer than {MAX_ANSWER_BYTES // 2**20} MiB")


class CommandOutput(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str


@dataclass(frozen=True)
class Launch:
    arguments: Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict)
    stdin: str = ""
    session_files: Callable[[str], SessionFiles] | None = None
    """Gives the files of the session with an id, if the CLI writes one."""


@dataclass(frozen=True)
class AgentCli(ABC):
    """The base class of the engines that run an agent's CLI."""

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
    project_files: ClassVar[tuple[str, ...]]
    """Git globs of the files in a project that configure or instruct it."""
    keeps_sessions: ClassVar[bool] = False
    login_hint: ClassVar[str]
    transcript: ClassVar[type[Transcript]]

    @abstractmethod
    async def probe(self, environment: Environment) -> None: ...

    async def models(self, environment: Environment) -> list[str]:
        """Return a few models that this login can use, or none if that cannot be known."""
        return []

    @abstractmethod
    async def launch(self, request: EngineRequest, environment: Environment) -> Launch:
        """Prepare the job, and return how to start the CLI."""

    async def work(self, request: EngineRequest, environment: Environment) -> str:
        launch = await self.launch(request, environment)
        transcript = self.transcript(
            self.program, self.login_hint, environment, request.session, launch.session_files
        )
        exit_code = await environment.execute(
            [self.program, *launch.arguments],
            env=launch.env,
            stdin=launch.stdin,
            on_stdout=transcript.on_stdout,
            on_stderr=transcript.on_stderr,
        )
        return transcript.finish(exit_code)

    async def query(
        self, environment: Environment, *arguments: str, env: Mapping[str, str] | None = None
    ) -> CommandOutput:
        """Run a subcommand that calls no model."""
        command = [self.program, *arguments]
        stdout, stderr = bytearray(), bytearray()

        def collect(buffer: bytearray, line: str) -> None:
            if len(buffer) < MAX_ANSWER_BYTES:
                buffer.extend(f"{line}\n".encode())

        try:
            code = await environment.execute(
                command,
                env=env,
                on_stdout=partial(collect, stdout),
                on_stderr=partial(collect, stderr),
                timeout=_QUERY_SECONDS,
            )
        except TimeoutError:
            raise EngineError("other", f"`{' '.join(command)}` hangs; try it by hand") from None
        return CommandOutput(code, stdout.decode(), stderr.decode())

    async def check_installed(self, environment: Environment) -> None:
        if (await self.query(environment, "--version")).exit_code:
            raise EngineError("missing", f"`{self.program} --version` fails; install it again")

    @property
    def model_option(self) -> list[str]:
        # Joined to its flag, a name that starts with a dash cannot become a flag of its own.
        return [f"--model={self.model}"] if self.model else []

    def login_error(self) -> EngineError:
        return EngineError("login", f"{self.program} is not logged in; {self.login_hint}")

    def no_model_error(self) -> EngineError:
        return EngineError(
            "login",
            f"{self.program} has no model in its settings, and would pick a provider by itself; "
            f"name one, as `{self.program}:provider/model`",
        )

    def refuse_redirection(self, environment: Environment, patterns: Mapping[str, str]) -> None:
        """Raise `EngineError` if a settings file in the worktree matches its pattern.

        This is for CLIs that cannot be told to ignore such files.
        """
        for name, pattern in patterns.items():
            if found := re.search(
                pattern, read_or_empty(environment.worktree / name), re.MULTILINE
            ):
                raise EngineError(
                    "other",
                    f"the repository's {name} sets `{found[1]}`, which could send {self.program} "
                    "and its key elsewhere; move that to your own settings, or use another engine",
                )


def at_any_depth(*names: str) -> tuple[str, ...]:
    """Return git globs for files with these names, and for all below a name that ends in `/`."""
    below = (f"**/{name}**" for name in names if name.endswith("/"))
    # The directory's own name counts too, as it may be a link.
    return (*(f"**/{name.removesuffix('/')}" for name in names), *below)


def only_file(directory: Path, glob: str) -> Path:
    """Find the one file of a restored session."""
    if len(found := list(directory.glob(glob))) != 1:
        raise EngineError("other", f"it has {len(found)} files that match {glob}")
    return found[0]


def read_or_empty(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""
    except OSError:
        return ""


def project_roots(environment: Environment) -> list[Path]:
    """Return the directories that hold the project's deny rules, the most trusted first.

    The checkout counts too: it has the untracked settings, and a result cannot edit it.
    """
    return [root for root in (environment.checkout, environment.worktree) if root]


def dotenv_variables(*paths: Path) -> dict[str, str]:
    """Read the plain assignments of `.env` files. A later file wins."""
    found = (match for path in paths for match in _ASSIGNMENT.finditer(read_or_empty(path)))
    return {match[1]: match[3] for match in found}


def write_scratch(environment: Environment, name: str, text: str) -> Path:
    path = environment.scratch / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(text, encoding="utf-8", errors="replace")
    return path


def escape_prompt(prompt: str) -> str:
    """Keep a prompt that starts with `/` or `!` from being run as one of the CLI's commands."""
    return f"Task:\n{prompt}" if prompt.lstrip().startswith(("/", "!")) else prompt


def dotenv_setting(names: str) -> str:
    """Return a pattern for a `.env` line that sets one of `names`, itself a pattern."""
    return rf"""(?i)^[ \t]*(?:export[ \t]+)?['"]?({names})['"]?[ \t]*[=:]"""


@dataclass(frozen=True)
class CommandEngine:
    """Runs any command: the prompt on stdin, the answer on stdout, exit 0 for success."""

    argv: tuple[str, ...]
    model: str | None = None

    keeps_sessions: ClassVar[bool] = False

    async def probe(self, environment: Environment) -> None:
        """Do nothing: a command has no login, and may be in a tree that is not checked out."""

    async def work(self, request: EngineRequest, environment: Environment) -> str:
        answer = bytearray()

        def collect(line: str) -> None:
            answer.extend(f"{line}\n".encode())
            if len(answer) > MAX_ANSWER_BYTES + 1:
                raise EngineError("other", "its answer is over the limit of 4 MiB")

        await _expose_users_copy(environment, Path(self.argv[0]))
        code = await environment.execute(
            self.argv,
            env={"CYBERINE_MODEL": self.model} if self.model else None,
            stdin=request.prompt,
            # A job that edits is judged by its edits, so its output is not limited.
            on_stdout=collect if request.read_only else None,
        )
        if code:
            tail = last_lines(environment.last_output(), 2)
            kind = classify_error(tail)
            resets_at = reset_time(tail, datetime.now().astimezone()) if kind == "limit" else None
            raise EngineError(kind, f"exit {code}: {tail}" if tail else f"exit {code}", resets_at)
        if request.read_only:
            return answer.decode().removesuffix("\n")
        return environment.last_stdout()


async def _expose_users_copy(environment: Environment, program: Path) -> None:
    """Keep a program in the checkout from being covered by the worktree that is mounted there."""
    if environment.cwd != environment.checkout or not program.is_relative_to(environment.cwd):
        return
    mounted = environment.worktree / program.relative_to(environment.cwd)
    if program.is_file() and not (
        mounted.is_file() and await asyncio.to_thread(filecmp.cmp, program, mounted, shallow=False)
    ):
        environment.expose(program)
