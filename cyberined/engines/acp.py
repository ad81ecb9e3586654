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
from cyberined.engines.command import AnyCommand
from cyberined.engines.prices import why_no_price
from cyberined.engines.providers import select_variables
from cyberined.system.tasks import in_thread

if TYPE_CHECKING:
    from cyberined.engines.acp_client import Client

_MAY_BE_UNPRICED = "ACP leaves it to the agent whether and when it reports a cost"


class AcpCli(AgentCli):
    """The base class of the built-in CLIs that are driven over ACP."""

    acp_arguments: ClassVar[tuple[str, ...]]
    key_variables: ClassVar[tuple[str, ...]] = ()
    reports_tokens: ClassVar[bool] = False
    """Whether it is known to report them request by request."""
    keeps_sessions: ClassVar[bool] = True
    transcript: ClassVar[type[AcpTranscript]] = AcpTranscript

    @property
    def arguments(self) -> list[str]:
        return [*self.user_options, *self.acp_arguments]

    def variables(self, environment: Environment) -> dict[str, str]:
        return select_variables(environment, self.key_variables)

    async def probe(self, environment: Environment) -> None:
        """Have it open a session, which an agent without a login refuses."""
        transcript = self.transcript(self.program, self.login_hint, environment)
        client = (await _client_class())(transcript, environment)
        try:
            await client.run([self.program, *self.arguments], self.variables(environment))
        except TimeoutError:
            raise transcript.failure("it hangs before it opens a session") from None

    async def why_unpriced(self, environment: Environment) -> str | None:
        if not self.reports_tokens:
            return _MAY_BE_UNPRICED
        if self.model:
            return why_no_price(self.model)
        return f"its default model may have no known price; name one, as `{self.program}:MODEL`"

    async def launch(self, request: EngineRequest, environment: Environment) -> Launch:
        return Launch(self.arguments, self.variables(environment))

    async def work(self, request: EngineRequest, environment: Environment) -> str:
        launch = await self.launch(request, environment)
        agent = _Agent(self.program, launch, self.login_hint, self.transcript)
        return await agent.work(request, environment)


class AcpCommand(AnyCommand):
    """Any command with `protocol = "acp"`."""

    keeps_sessions: ClassVar[bool] = True

    async def why_unpriced(self, environment: Environment) -> str | None:
        return _MAY_BE_UNPRICED

    async def work(self, request: EngineRequest, environment: Environment) -> str:
        await self.expose_users_copy(environment)
        program, *arguments = self.argv
        names_model = any("CYBERINE_MODEL" in word for word in arguments)
        hint = "log in to it by hand, or name its key in `pass_env` in your own cyberine.toml"
        launch, model = Launch(arguments, self.variables), None if names_model else self.model
        return await _Agent(program, launch, hint, model=model).work(request, environment)


@dataclass(frozen=True)
class _Agent:
    program: str
    launch: Launch
    login_hint: str
    transcript: type[AcpTranscript] = AcpTranscript
    model: str | None = None
    """The model to choose through the protocol, if no argument names it."""

    async def work(self, request: EngineRequest, environment: Environment) -> str:
        argv, files = [self.program, *self.launch.arguments], None
        if directory := request.session_directory:
            argv = [*acp_sessions.restoring(directory, environment), *argv]
            files = partial(acp_sessions.stored_files, directory)
        transcript = self.transcript(
            Path(self.program).name, self.login_hint, environment, request.session, files
        )
        client = (await _client_class())(transcript, environment, request, self.model)
        started_at = time.time()
        try:
            return await client.run(argv, self.launch.env)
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
