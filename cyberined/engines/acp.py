"""The engines that speak the Agent Client Protocol (ACP)."""

import asyncio
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from cyberined.engines import acp_sessions
from cyberined.engines.acp_transcript import AcpTranscript
from cyberined.engines.base import EngineRequest, Environment
from cyberined.engines.cli_engine import AgentCli, Launch
from cyberined.engines.command import expose_users_copy
from cyberined.engines.prices import why_no_price
from cyberined.engines.providers import select_variables
from cyberined.system.tasks import in_thread

if TYPE_CHECKING:
    from cyberined.engines.acp_client import Client

MAY_BE_UNPRICED = "ACP leaves it to the agent whether it reports a cost"


@dataclass(frozen=True)
class AcpCli(AgentCli):
    """The base class of the built-in CLIs that are driven over ACP.

    `launch` gives the arguments and variables. The prompt is the request's, not `Launch.stdin`.
    With `Launch.session_files`, the subclass puts a stored session where `session/load` finds it.
    """

    keeps_sessions: ClassVar[bool] = True
    transcript: ClassVar[type[AcpTranscript]] = AcpTranscript
    has_model_flag: ClassVar[bool] = True
    """Whether `launch` names the model. Otherwise it is chosen through the protocol."""

    async def work(self, request: EngineRequest, environment: Environment) -> str:
        launch = await self.launch(request, environment)
        model = None if self.has_model_flag else self.model
        agent = _Agent(self.program, launch, self.login_hint, model, self.transcript)
        return await agent.work(request, environment)

    async def open_session(self, launch: Launch, environment: Environment) -> None:
        """Raise `EngineError` unless the agent opens a session. Calls no model."""
        transcript = self.transcript(self.program, self.login_hint, environment)
        client = (await _client_class())(transcript, environment)
        try:
            await client.run([self.program, *launch.arguments], launch.env)
        except TimeoutError:
            raise transcript.failure("it hangs before it opens a session") from None


@dataclass(frozen=True)
class AcpPreset(AcpCli):
    """A CLI that needs little more than its command and the names of its keys and files."""

    acp_arguments: ClassVar[tuple[str, ...]]
    key_variables: ClassVar[tuple[str, ...]] = ()
    reports_tokens: ClassVar[bool] = False
    """Whether it is known to report them request by request."""

    @property
    def arguments(self) -> list[str]:
        return [*self.user_options, *self.acp_arguments]

    def variables(self, environment: Environment) -> dict[str, str]:
        return select_variables(environment, self.key_variables)

    async def probe(self, environment: Environment) -> None:
        await self.open_session(Launch(self.arguments, self.variables(environment)), environment)

    async def why_unpriced(self, environment: Environment) -> str | None:
        if not self.reports_tokens:
            return MAY_BE_UNPRICED
        if self.model:
            return why_no_price(self.model)
        return f"its default model may have no known price; name one, as `{self.program}:MODEL`"

    async def launch(self, request: EngineRequest, environment: Environment) -> Launch:
        return Launch(self.arguments, self.variables(environment))


@dataclass(frozen=True)
class AcpCommand:
    """Any command with `protocol = "acp"`."""

    argv: tuple[str, ...]
    model: str | None = None

    keeps_sessions: ClassVar[bool] = True

    async def probe(self, environment: Environment) -> None:
        """Do nothing, as the command may be in a tree that is not checked out."""

    async def why_unpriced(self, environment: Environment) -> str | None:
        return MAY_BE_UNPRICED

    async def work(self, request: EngineRequest, environment: Environment) -> str:
        program, *arguments = self.argv
        await expose_users_copy(environment, Path(program))
        launch = Launch(arguments, {"CYBERINE_MODEL": self.model} if self.model else {})
        names_model = any("CYBERINE_MODEL" in word for word in arguments)
        hint = "log in to it by hand, or name its key in `pass_env` in your own cyberine.toml"
        agent = _Agent(program, launch, hint, None if names_model else self.model)
        return await agent.work(request, environment)


@dataclass(frozen=True)
class _Agent:
    program: str
    launch: Launch
    login_hint: str
    model: str | None
    """The model to choose through the protocol."""
    transcript: type[AcpTranscript] = AcpTranscript

    async def work(self, request: EngineRequest, environment: Environment) -> str:
        argv, files = [self.program, *self.launch.arguments], self.launch.session_files
        directory = None if files else request.session_directory
        if directory:
            argv = [*acp_sessions.restoring(directory, environment), *argv]
            files = partial(acp_sessions.stored_files, directory)
        transcript = self.transcript(
            Path(self.program).name, self.login_hint, environment, request.session, files
        )
        client, started_at = await _client_class(), time.time()
        try:
            return await client(transcript, environment, request, self.model).run(
                argv, self.launch.env
            )
        finally:
            if directory and transcript.can_go_on:
                await in_thread(
                    acp_sessions.save, directory, environment, transcript.session_id, started_at
                )


async def _client_class() -> "type[Client]":
    """Load the SDK, which takes a second, without holding up the other jobs."""

    def load() -> "type[Client]":
        from cyberined.engines.acp_client import Client

        return Client

    return await asyncio.to_thread(load)
