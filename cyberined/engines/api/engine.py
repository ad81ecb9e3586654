"""An engine that needs no program: one forced call where that will do, else the tool loop."""

from dataclasses import dataclass, field

from cyberined.engines.api.bounds import Bounds
from cyberined.engines.api.client import key_for, open_chat
from cyberined.engines.api.dialects import schema_request
from cyberined.engines.api.files import attachments
from cyberined.engines.api.loop import work_with_tools
from cyberined.engines.api.providers import Endpoint
from cyberined.engines.base import Assignment, Bench


@dataclass(frozen=True)
class ApiEngine:
    endpoint: Endpoint
    bounds: Bounds = field(default_factory=Bounds)

    async def probe(self, bench: Bench) -> None:
        key_for(self.endpoint, bench)

    async def work(self, assignment: Assignment, bench: Bench) -> str:
        async with open_chat(self.endpoint, self.bounds, bench) as chat:
            bench.doing(f"ask {self.endpoint.model}")
            if assignment.schema is None or _has_attachments(assignment, bench):
                return await work_with_tools(assignment, bench, chat, self.bounds)
            request = schema_request(self.endpoint.provider, assignment.prompt, assignment.schema)
            reply = await chat.ask(request, seconds=self.bounds.schema_call_seconds)
        bench.log(reply.text)
        return reply.text


def _has_attachments(assignment: Assignment, bench: Bench) -> bool:
    prompt_file = assignment.prompt_file.resolve()
    return any(path.is_file() and path != prompt_file for path in attachments(bench).rglob("*"))
