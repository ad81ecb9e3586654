"""The agent: ask the model, use the tools that it calls, and ask again until it answers."""

from collections.abc import Sequence
from importlib.resources import files

from cyberined.engines.api.bounds import Bounds
from cyberined.engines.api.client import Chat, ContextFullError
from cyberined.engines.api.completion import Json, Message, ToolCall
from cyberined.engines.api.history import History
from cyberined.engines.api.toolbox import Toolbox
from cyberined.engines.api.tools import ALL_TOOLS, READING_TOOLS
from cyberined.engines.base import Assignment, Bench, EngineError
from cyberined.text import count

_WARNING_TURNS = 5
_NO_ROOM = "Error: not done, as this turn's results are too long already. Call it again."


async def work_with_tools(assignment: Assignment, bench: Bench, chat: Chat, bounds: Bounds) -> str:
    system_prompt = files("cyberined").joinpath("prompts/api_system.md").read_text(encoding="utf-8")
    history = History(system_prompt, assignment.prompt, bounds.history_characters)
    toolbox = Toolbox(READING_TOOLS if assignment.read_only else ALL_TOOLS, bench)
    for turns_left in reversed(range(bounds.turns)):
        reply = await _next_reply(chat, history, toolbox, bounds.turn_seconds)
        if reply.text:
            bench.log(reply.text)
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
