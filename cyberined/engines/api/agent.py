"""The `api:` engine: one forced call where that will do, or else a loop of tool calls."""

import json
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.resources import files

from cyberined.engines.api.client import (
    Bounds,
    Chat,
    ContextFullError,
    Json,
    Message,
    ToolCall,
    key_for,
    open_chat,
    schema_request,
)
from cyberined.engines.api.files import attachments
from cyberined.engines.api.providers import Endpoint
from cyberined.engines.api.tools import ALL_TOOLS, READING_TOOLS, Toolbox
from cyberined.engines.base import EngineError, EngineRequest, Environment
from cyberined.text import count

_WARNING_TURNS = 5
_NO_ROOM = "Error: not done, as this turn's results are too long already. Call it again."


@dataclass
class History:
    """The task always stays. Turns go whole, since a server refuses a result without its call."""

    system_prompt: str
    task: str
    most_characters: int
    _turns: deque[tuple[list[Json], int]] = field(default_factory=deque)
    _size: int = 0
    _forgotten: int = 0

    @property
    def messages(self) -> list[Json]:
        task = self.task
        if self._forgotten:
            task += (
                f"\n\n[To save room, this conversation omits your first "
                f"{count(self._forgotten, 'turn')}. Any change that you made is still in place.]"
            )
        return [
            {"role": "system", "content": self.system_prompt},
            {"role": "user", "content": task},
            *(message for turn, _ in self._turns for message in turn),
        ]

    def add(self, turn: list[Json]) -> None:
        size = len(json.dumps(turn, ensure_ascii=False))
        self._turns.append((turn, size))
        self._size += size
        if self._size > self.most_characters:
            self.shorten()

    def shorten(self) -> bool:
        """Forget the oldest turns, but never the newest. False if there was none to forget."""
        # Half at once: each change to the start of the conversation voids the server's cache.
        before = self._size
        while len(self._turns) > 1 and self._size > before // 2:
            _, size = self._turns.popleft()
            self._size -= size
            self._forgotten += 1
        return self._size < before


async def work_with_tools(
    job_request: EngineRequest, environment: Environment, chat: Chat, bounds: Bounds
) -> str:
    system_prompt = files("cyberined").joinpath("prompts/api_system.md").read_text(encoding="utf-8")
    history = History(system_prompt, job_request.prompt, bounds.history_characters)
    toolbox = Toolbox(READING_TOOLS if job_request.read_only else ALL_TOOLS, environment)
    for turns_left in reversed(range(bounds.turns)):
        reply = await _next_reply(chat, history, toolbox, bounds.turn_seconds)
        if reply.text:
            environment.log(reply.text)
        if not reply.tool_calls:
            return reply.text
        results = await _results(reply.tool_calls, toolbox, room=bounds.history_characters // 2)
        if turns_left <= _WARNING_TURNS:
            results[-1]["content"] += f"\n[{count(turns_left, 'turn')} left, with your answer]"
        history.add([reply.for_history(), *results])
    raise EngineError("other", f"the model had not finished after {count(bounds.turns, 'turn')}")


async def _next_reply(chat: Chat, history: History, toolbox: Toolbox, seconds: float) -> Message:
    while True:
        try:
            request = {"messages": history.messages, "tools": toolbox.offer}
            return await chat.ask(request, seconds=seconds)
        except ContextFullError:
            if not history.shorten():
                raise


async def _results(calls: Sequence[ToolCall], toolbox: Toolbox, room: int) -> list[Json]:
    results = []
    for call in calls:
        content = await toolbox.answer(call.function) if room > 0 else _NO_ROOM
        room -= len(content)
        results.append({"role": "tool", "tool_call_id": call.id, "content": content})
    return results


@dataclass(frozen=True)
class ApiEngine:
    endpoint: Endpoint
    bounds: Bounds = field(default_factory=Bounds)

    async def probe(self, environment: Environment) -> None:
        key_for(self.endpoint, environment)

    async def work(self, job_request: EngineRequest, environment: Environment) -> str:
        async with open_chat(self.endpoint, self.bounds, environment) as chat:
            environment.report_activity(f"ask {self.endpoint.model}")
            if job_request.schema is None or _has_attachments(job_request, environment):
                return await work_with_tools(job_request, environment, chat, self.bounds)
            request = schema_request(self.endpoint.provider, job_request.prompt, job_request.schema)
            reply = await chat.ask(request, seconds=self.bounds.schema_call_seconds)
        environment.log(reply.text)
        return reply.text


def _has_attachments(job_request: EngineRequest, environment: Environment) -> bool:
    prompt_file = job_request.prompt_file.resolve()
    return any(
        path.is_file() and path != prompt_file for path in attachments(environment).rglob("*")
    )
