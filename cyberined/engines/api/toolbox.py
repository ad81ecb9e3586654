"""Offering tools to a model, and answering its calls, the faulty ones too."""

from collections.abc import Sequence

from pydantic import ValidationError

from cyberined.engines.api.completion import Function, Json
from cyberined.engines.api.excerpt import clipped
from cyberined.engines.api.files import ToolError
from cyberined.engines.api.tools import Tool
from cyberined.engines.base import Bench
from cyberined.text import one_line


class Toolbox:
    def __init__(self, tools: Sequence[type[Tool]], bench: Bench) -> None:
        self._tools = {tool.name: tool for tool in tools}
        self._bench = bench
        self.offer = [_declaration(tool) for tool in tools]

    async def answer(self, call: Function) -> str:
        try:
            tool = self._parse(call)
            activity = f"{tool.name} {tool.subject}"
            self._bench.doing(activity)
            self._bench.log(f"> {activity}")
            return await tool.use(self._bench)
        except (ToolError, OSError, ValueError) as error:  # ValueError: a NUL in a path or command
            self._bench.log(f"{one_line(call.name)} failed: {error}")
            return clipped(f"Error: {error}")

    def _parse(self, call: Function) -> Tool:
        if call.name not in self._tools:
            raise ToolError(f"there is no tool '{call.name}'; you have {', '.join(self._tools)}")
        try:
            return self._tools[call.name].model_validate_json(call.arguments or "{}")
        except ValidationError as error:
            faults = (": ".join([*map(str, f["loc"]), f["msg"]]) for f in error.errors())
            raise ToolError(f"bad arguments, so nothing was done: {'; '.join(faults)}") from None


def _declaration(tool: type[Tool]) -> Json:
    parameters = tool.model_json_schema()
    description = parameters.pop("description")
    function = {"name": tool.name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}
