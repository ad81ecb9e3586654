"""One job for the `api:` engine, on a real bench, against the scripted server."""

import asyncio
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from cyberined.engines.api.agent import ApiEngine
from cyberined.engines.api.client import Bounds
from cyberined.engines.api.providers import Endpoint
from cyberined.engines.base import EngineError, EngineRequest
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
    job_request: EngineRequest

    @property
    def worktree(self) -> Path:
        return self.environment.worktree

    @property
    def log(self) -> str:
        return self.environment.output.tail(2**20, since=0)

    def aim(self, **fields: str | None) -> None:
        self.engine = replace(self.engine, endpoint=replace(self.engine.endpoint, **fields))

    def bound(self, **fields: object) -> None:
        self.engine = replace(self.engine, bounds=replace(self.engine.bounds, **fields))

    def assign(self, **fields: object) -> None:
        self.job_request = replace(self.job_request, **fields)

    def attach(self, name: str, text: str) -> Path:
        path = self.environment.scratch / "attachments" / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
        return path

    def work(self) -> str:
        return asyncio.run(self.engine.work(self.job_request, self.environment))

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
    impatient = Bounds(first_pauses=(0, 0), later_pauses=(0, 0, 0, 0))
    prompt_file = environment.scratch / "prompt.md"
    prompt_file.write_text(PROMPT)
    return Job(
        server, environment, ApiEngine(endpoint, impatient), EngineRequest(PROMPT, prompt_file)
    )
