"""The engines that speak the Agent Client Protocol (ACP).

Some built-in CLIs that speak ACP are run headless instead. Over ACP, reasonix reports no tokens,
gemini and opencode report them too late for a budget, and claude and codex need a further package.
"""

import asyncio
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from cyberined.engines import acp_sessions
from cyberined.engines.acp_transcript import AcpTranscript
from cyberined.engines.base import EngineRequest, Environment
from cyberined.engines.cli_engine import AgentCli
from cyberined.engines.command import AnyCommand
from cyberined.engines.prices import why_no_price
from cyberined.engines.providers import select_variables
from cyberined.engines.transcript import Turn
from cyberined.system.tasks import in_thread

if TYPE_CHECKING:
    from cyberined.engines.acp_client import Client

_MAY_BE_UNPRICED = "ACP leaves it to the agent whether and when it reports a cost"


class AcpLaunch(NamedTuple):
    arguments: Sequence[str]
    env: Mapping[str, str]


class AcpCli(AgentCli):
    """The base class of the built-in CLIs that are driven over ACP."""

    acp_arguments: ClassVar[tuple[str, ...]]
    key_variables: ClassVar[tuple[str, ...]] = ()
    reports_tokens: ClassVar[bool] = False
    """Whether the CLI is known to report the tokens of each request."""
    keeps_sessions: ClassVar[bool] = True
    transcript: ClassVar[type[AcpTranscript]] = AcpTranscript

    @property
    def arguments(self) -> list[str]:
        return [*self.user_options, *self.acp_arguments]

    def variables(self, environment: Environment) -> dict[str, str]:
        return select_variables(environment, self.key_variables)

    async def probe(self, environment: Environment) -> None:
        """Ask the agent to open a session, which it refuses if it has no login."""
        transcript = self.transcript(Turn(self.program, self.login_hint, environment))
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

    async def launch(self, request: EngineRequest, environment: Environment) -> AcpLaunch:
        """Prepare the job, and return how to start the CLI."""
        return AcpLaunch(self.arguments, self.variables(environment))

    async def work(self, request: EngineRequest, environment: Environment) -> str:
        launch = await self.launch(request, environment)
        argv = [self.program, *launch.arguments]
        return await _converse(
            argv, launch.env, self.login_hint, request, environment, self.transcript
        )


class AcpCommand(AnyCommand):
    """Any command with `protocol = "acp"`."""

    keeps_sessions: ClassVar[bool] = True

    async def why_unpriced(self, environment: Environment) -> str | None:
        return _MAY_BE_UNPRICED

    async def work(self, request: EngineRequest, environment: Environment) -> str:
        await self.expose_users_copy(environment)
        model = None if any("CYBERINE_MODEL" in word for word in self.argv[1:]) else self.model
        hint = "log in to it by hand, or name its key in `pass_env` in your own cyberine.toml"
        return await _converse(self.argv, self.variables, hint, request, environment, model=model)


async def _converse(
    argv: Sequence[str],
    env: Mapping[str, str],
    login_hint: str,
    request: EngineRequest,
    environment: Environment,
    kind: type[AcpTranscript] = AcpTranscript,
    model: str | None = None,
) -> str:
    """Take an agent through a job. `model` is chosen through the protocol."""
    program, files = Path(argv[0]).name, None
    if directory := request.session_directory:
        argv = [*acp_sessions.restoring(directory, environment), *argv]
        files = partial(acp_sessions.stored_files, directory)
    transcript = kind(Turn(program, login_hint, environment, request.session, files))
    client = (await _client_class())(transcript, environment, request, model)
    started_at = time.time()
    try:
        return await client.run(argv, env)
    finally:
        if directory and transcript.can_go_on:
            session_id = transcript.session_id
            await in_thread(acp_sessions.save, directory, environment, session_id, started_at)


async def _client_class() -> "type[Client]":
    """Load the SDK, which takes a second, without holding up the other jobs."""

    def load() -> "type[Client]":
        from cyberined.engines.acp_client import Client

        return Client

    return await asyncio.to_thread(load)
