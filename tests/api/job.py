"""One job for the `api:` engine, in a real environment, against the scripted server."""

import asyncio
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from cyberined.engines.base import EngineError, EngineRequest
from cyberined.engines.chat_api.agent import ApiEngine
from cyberined.engines.chat_api.client import Limits
from cyberined.engines.providers import Endpoint
from cyberined.model.engine import Failure
from cyberined.workspace.workspace import LocalEnvironment
from tests.api.server import ChatServer, Json, calls, says

KEY = "sk-test-0123456789"
PROMPT = "Do the task."
SCHEMA = {
    "type": "object",
    "properties": {"winner": {"type": "string"}},
    "required": ["winner"],
    "additionalProperties": False,
}


@dataclass
class Job:
    server: ChatServer
    environment: LocalEnvironment
    engine: ApiEngine
    request: EngineRequest

    @property
    def worktree(self) -> Path:
        return self.environment.worktree

    @property
    def log(self) -> str:
        return self.environment.output.tail(2**20, since=0)

    @property
    def conversation(self) -> str:
        return self.environment.output.readable.tail(2**20, since=0)

    def set_endpoint(self, **fields: str | None) -> None:
        self.engine = replace(self.engine, endpoint=replace(self.engine.endpoint, **fields))

    def set_limits(self, **fields: object) -> None:
        self.engine = replace(self.engine, limits=replace(self.engine.limits, **fields))

    def set_request(self, **fields: object) -> None:
        self.request = replace(self.request, **fields)

    def attach(self, name: str, content: str | bytes) -> Path:
        path = self.environment.scratch / "attachments" / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def work(self) -> str:
        return asyncio.run(self.engine.work(self.request, self.environment))

    def failure(self) -> Failure:
        with pytest.raises(EngineError) as raised:
            self.work()
        return raised.value.failure

    def results_of(self, *tool_calls: Json) -> list[str]:
        """Have the model make these calls in one turn, and return what it is told."""
        self.server.script(calls(*tool_calls), says("Done."))
        assert self.work() == "Done."
        return self.server.requests[-1].results


def job_on(environment: LocalEnvironment, server: ChatServer) -> Job:
    endpoint = Endpoint("local", server.url, "small", "LOCAL_KEY")
    no_delays = Limits(first_retry_delays=(0, 0), later_retry_delays=(0, 0, 0, 0))
    prompt_file = environment.scratch / "prompt.md"
    prompt_file.write_text(PROMPT)
    return Job(
        server, environment, ApiEngine(endpoint, no_delays), EngineRequest(PROMPT, prompt_file)
    )
