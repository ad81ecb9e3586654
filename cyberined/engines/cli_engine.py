"""The base class of the engines that run an agent's CLI."""

import asyncio
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import ClassVar, NamedTuple, NoReturn

from cyberined.engines.base import EngineError, EngineRequest, Environment, SessionFiles
from cyberined.engines.prices import why_no_price
from cyberined.engines.providers import ENDPOINT_VARIABLES
from cyberined.engines.settings_files import read_or_empty
from cyberined.engines.transcript import Transcript, Turn
from cyberined.model.engine import MAX_ANSWER_BYTES
from cyberined.system.tasks import first_of

MAX_MODELS = 3
"""The maximum number of models that `AgentCli.models` returns."""

_QUERY_SECONDS = 90.0
_POLL_SECONDS = 0.5


class CommandOutput(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str


@dataclass(frozen=True)
class Launch:
    """How to start a CLI for one job, and how to follow its output."""

    arguments: Sequence[str]
    transcript: Callable[[Turn], Transcript]
    env: Mapping[str, str] = field(default_factory=dict)
    stdin: str = ""
    session_files: Callable[[str], SessionFiles] | None = None
    """Returns the files of the session with a given id, if the CLI writes a session."""


@dataclass(frozen=True)
class AgentCli(ABC):
    """What cyberine knows of a built-in CLI: where its files are, and how to ask it things."""

    model: str | None = None
    args: tuple[str, ...] = ()
    """The user's own flags for the CLI."""

    program: ClassVar[str]
    state: ClassVar[tuple[str, ...]]
    """The files and directories below HOME in which the CLI keeps its login and its state."""
    state_variables: ClassVar[tuple[tuple[str, str], ...]] = ()
    """The variables that move the state directories, each with the subdirectory then used."""
    logins: ClassVar[tuple[str, ...]] = ()
    """Globs of the files in the state directories that a refresh of the login rewrites."""
    history: ClassVar[tuple[str, ...]] = ()
    """Globs of the state that a job has no use for: sessions, logs and temporary files."""
    user_files: ClassVar[tuple[str, ...]] = ()
    """Globs of the user's settings files: in the state directories, or from `~/` or `/`."""
    endpoint_variables: ClassVar[str] = ENDPOINT_VARIABLES
    """A pattern for the variables in which the CLI looks for its model's server."""
    project_files: ClassVar[tuple[str, ...]]
    """Git globs of the files in a project that configure or instruct the CLI."""
    keeps_sessions: ClassVar[bool] = False
    probes_login: ClassVar[bool] = True
    """Whether `probe` proves a login. If not, the CLI never joins the default fleet."""
    login_hint: ClassVar[str]

    @abstractmethod
    async def probe(self, environment: Environment) -> None: ...

    async def models(self, environment: Environment) -> list[str]:
        """Return a few models that this login can use, or none if that cannot be known."""
        return []

    async def why_unpriced(self, environment: Environment) -> str | None:
        return why_no_price(self.model) if self.model else None

    @abstractmethod
    async def work(self, request: EngineRequest, environment: Environment) -> str: ...

    async def query(
        self, environment: Environment, *arguments: str, env: Mapping[str, str] | None = None
    ) -> CommandOutput:
        """Run a subcommand that calls no model."""
        command = [self.program, *arguments]
        try:
            return await output_of(environment, command, _QUERY_SECONDS, env)
        except TimeoutError:
            raise EngineError("other", f"`{' '.join(command)}` hangs; try it by hand") from None

    async def check_installed(self, environment: Environment) -> None:
        if (await self.query(environment, "--version")).exit_code:
            raise EngineError("missing", f"`{self.program} --version` fails; install it again")

    @property
    def user_options(self) -> list[str]:
        # Joined to its flag, a name that starts with a dash cannot become a flag of its own.
        return [*([f"--model={self.model}"] if self.model else []), *self.args]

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
                raise self.redirection_error(name, found[1])

    def redirection_error(self, name: str, setting: str) -> EngineError:
        return EngineError(
            "other",
            f"the repository's {name} sets `{setting}`, which could send {self.program} "
            "and its key elsewhere; move that to your own settings, or use another engine",
        )


class HeadlessCli(AgentCli):
    """A CLI that is given its prompt when it starts, prints what it does, and exits."""

    @abstractmethod
    async def launch(self, request: EngineRequest, environment: Environment) -> Launch:
        """Prepare the job, and return how to start the CLI."""

    async def work(self, request: EngineRequest, environment: Environment) -> str:
        launch = await self.launch(request, environment)
        transcript = launch.transcript(
            Turn(self.program, self.login_hint, environment, request.session, launch.session_files)
        )
        running = environment.execute(
            [self.program, *launch.arguments],
            env=launch.env,
            stdin=launch.stdin,
            on_stdout=transcript.on_stdout,
            on_stderr=transcript.on_stderr,
        )
        try:
            exit_code = await first_of(running, _keep_polling(transcript))
        finally:
            transcript.poll()
        return transcript.finish(exit_code)


async def output_of(
    environment: Environment,
    argv: Sequence[str],
    timeout: float,
    env: Mapping[str, str] | None = None,
    limit: int = MAX_ANSWER_BYTES,
) -> CommandOutput:
    """Run a program, and keep about `limit` bytes of each of its streams."""
    stdout, stderr = bytearray(), bytearray()

    def collect(buffer: bytearray, line: str) -> None:
        if len(buffer) < limit:
            buffer.extend(f"{line}\n".encode())

    on_stdout, on_stderr = partial(collect, stdout), partial(collect, stderr)
    code = await environment.execute(
        argv, env=env, on_stdout=on_stdout, on_stderr=on_stderr, timeout=timeout
    )
    return CommandOutput(code, stdout.decode(), stderr.decode())


async def _keep_polling(transcript: Transcript) -> NoReturn:
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        transcript.poll()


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


def write_scratch(environment: Environment, name: str, text: str) -> Path:
    path = environment.scratch / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(text, encoding="utf-8", errors="replace")
    return path


def escape_prompt(prompt: str) -> str:
    """Keep a prompt that starts with `/` or `!` from being run as one of the CLI's commands."""
    return f"Task:\n{prompt}" if prompt.lstrip().startswith(("/", "!")) else prompt
