"""The `api:` engine: one forced call where that will do, or else a loop of tool calls."""

import asyncio
import json
import os
import re
from abc import abstractmethod
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import ClassVar

from pydantic import Field, ValidationError

from cyberined.engines.api.client import (
    Bounds,
    Chat,
    ContextFullError,
    Function,
    Json,
    Message,
    ToolCall,
    key_for,
    open_chat,
    schema_request,
)
from cyberined.engines.base import EngineError, EngineRequest, Environment
from cyberined.engines.providers import Endpoint
from cyberined.model.base import FrozenModel
from cyberined.text import count, duration, one_line

MAX_FILE_BYTES = 32 * 2**20
_LINE_END = re.compile(rb"\r?\n")


class ToolError(Exception):
    """Told to the model, which can then do something else."""


def attachments(environment: Environment) -> Path:
    return (environment.scratch / "attachments").resolve()


def in_worktree(environment: Environment, name: str) -> Path:
    return _confined(environment, name, [environment.worktree.resolve()])


def readable(environment: Environment, name: str) -> Path:
    return _confined(environment, name, [environment.worktree.resolve(), attachments(environment)])


def _outside_sandbox(environment: Environment, name: str) -> Path:
    """Translate a path as the model's commands see it to the one that cyberine's process sees."""
    path = environment.cwd / name
    # These two may themselves lie below the checkout, whose path `cwd` is in the sandbox.
    is_real = any(map(path.is_relative_to, (environment.worktree, environment.scratch)))
    if is_real or not path.is_relative_to(environment.cwd):
        return path
    return environment.worktree / path.relative_to(environment.cwd)


def _confined(environment: Environment, name: str, roots: list[Path]) -> Path:
    path = Path(os.path.realpath(_outside_sandbox(environment, name)))
    # At a loop of links, realpath gives up and leaves the later links of the path unresolved.
    if os.path.realpath(path) != str(path):
        raise ToolError(f"{name} leads through a loop of symbolic links")
    root = next((root for root in roots if path.is_relative_to(root)), None)
    if root is None:
        raise ToolError(f"{name} is outside the worktree")
    # On a file system that ignores case, .GIT is the same directory.
    if any(part.lower() == ".git" for part in path.relative_to(root).parts):
        raise ToolError(f"{name} is git's own data, which is off limits")
    return path


def load(path: Path) -> bytes:
    _require_regular(path)
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ToolError(f"{path.name} is larger than {MAX_FILE_BYTES >> 20} MiB; search it instead")
    return path.read_bytes()


def save(path: Path, content: bytes) -> None:
    """Write in place, so that an existing file keeps its mode."""
    _require_regular(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def _require_regular(path: Path) -> None:
    # Opening a FIFO would wait for ever, in a thread that nothing can cancel.
    if path.exists() and not path.is_file():
        raise ToolError(f"{path.name} is {'a folder' if path.is_dir() else 'not a regular file'}")


def replaced(content: bytes, old: str, new: str) -> tuple[bytes, int]:
    """Replace each `old`, and count them. Every byte outside them stays as it is.

    A model cannot see line endings, so either kind matches, and `new` takes the kind in use there.
    """
    wanted = _LINE_END.pattern.join(map(re.escape, _LINE_END.split(old.encode())))
    new_lines = _LINE_END.split(new.encode())
    first_ending = _LINE_END.search(content)
    last_line = content.rfind(b"\n") + 1

    def replacement(found: re.Match[bytes]) -> bytes:
        start = found.start()
        ending = _LINE_END.search(content, start) if start < last_line else first_ending
        return (ending[0] if ending else b"\n").join(new_lines)

    return re.subn(wanted, replacement, content)


RESULT_CHARACTERS = 30_000
LINE_CHARACTERS = 2_000
_GIT_SECONDS = 60
_FILE = "Relative to the worktree's root."
_SCOPE = "A directory, a file, or a pattern such as 'src/*.py', in which * also matches '/'."


def clipped(line: str) -> str:
    excess = len(line) - LINE_CHARACTERS
    return line if excess <= 0 else f"{line[:LINE_CHARACTERS]}[{excess} more characters left out]"


def page(text: str, first: int, most: int) -> str:
    """Number up to `most` lines from line `first` on, and say how to get the rest."""
    # Not splitlines(): it also breaks at form feeds, and the numbers would differ from git's.
    lines = text.removesuffix("\n").split("\n") if text else []
    if first > len(lines):
        return f"[the file has {count(len(lines), 'line')}]"
    shown: list[str] = []
    room = RESULT_CHARACTERS
    for number, line in enumerate(lines[first - 1 : first - 1 + most], first):
        numbered = f"{number}\t" + clipped(line.removesuffix("\r"))
        room -= len(numbered) + 1
        if room < 0:
            break
        shown.append(numbered)
    following = first + len(shown)
    if following <= len(lines):
        shown.append(f"[the file has {len(lines)} lines; go on with first_line={following}]")
    return "\n".join(shown)


class Excerpt:
    """The start and the end of a program's output, which is where its cause and its result are."""

    def __init__(self) -> None:
        self._head: list[str] = []
        self._head_size = 0
        self._tail: deque[str] = deque()
        self._tail_size = 0
        self._left_out = 0

    def add(self, line: str) -> None:
        line = clipped(line)
        if self._head_size < RESULT_CHARACTERS // 3:
            self._head.append(line)
            self._head_size += len(line) + 1
            return
        self._tail.append(line)
        self._tail_size += len(line) + 1
        while self._head_size + self._tail_size > RESULT_CHARACTERS:
            self._tail_size -= len(self._tail.popleft()) + 1
            self._left_out += 1

    def __str__(self) -> str:
        gap = [f"[{count(self._left_out, 'line')} left out]"] if self._left_out else []
        return "\n".join([*self._head, *gap, *self._tail])


class Tool(FrozenModel):
    name: ClassVar[str]

    @property
    @abstractmethod
    def subject(self) -> str:
        """What the call is about, for whoever watches."""

    @abstractmethod
    async def use(self, environment: Environment) -> str: ...


class Read(Tool):
    """Read a text file. Each line comes after its number and a tab, which are not in the file."""

    name = "read"
    path: str = Field(description=f"{_FILE} A file that the task names by its full path works too.")
    first_line: int = Field(default=1, ge=1)
    line_count: int = Field(default=1000, ge=1)

    @property
    def subject(self) -> str:
        return self.path

    async def use(self, environment: Environment) -> str:
        return await asyncio.to_thread(self._read, environment)

    def _read(self, environment: Environment) -> str:
        text = load(readable(environment, self.path)).decode(errors="replace")
        return page(text, self.first_line, self.line_count)


class List(Tool):
    """List the worktree's files at any depth, new ones too, without those that git ignores."""

    name = "list"
    path: str = Field(default=".", description=_SCOPE)

    @property
    def subject(self) -> str:
        return self.path

    async def use(self, environment: Environment) -> str:
        command = ["ls-files", "--cached", "--others", "--exclude-standard", "--deduplicate"]
        scope = in_worktree(environment, self.path)
        return (
            await _ask_git(environment, command, environment.worktree.resolve(), scope)
            or "[no files]"
        )


class Search(Tool):
    """Find lines in text files that git does not ignore. Each match is given as path:line:text."""

    name = "search"
    pattern: str = Field(min_length=1, description="A POSIX extended regular expression.")
    path: str = Field(default=".", description=_SCOPE)
    ignore_case: bool = False

    @property
    def subject(self) -> str:
        return self.pattern

    async def use(self, environment: Environment) -> str:
        scope = readable(environment, self.path)
        attached = scope.is_relative_to(attachments(environment))
        root = attachments(environment) if attached else environment.worktree.resolve()
        command = [
            *("grep", "--no-index" if attached else "--untracked", "-I", "-n", "-E"),
            *("--no-color", "--no-column", "--no-recurse-submodules"),  # whatever is configured
            *(["--ignore-case"] if self.ignore_case else []),
            *("-e", self.pattern),
        ]
        matches = await _ask_git(environment, command, root, scope) or "[no matches]"
        return f"[in {root}]\n{matches}" if attached else matches


class Edit(Tool):
    """Replace an exact piece of a file's text, and leave the rest as it is."""

    name = "edit"
    path: str = Field(description=_FILE)
    old: str = Field(
        min_length=1,
        description="The text as it stands, with its indentation and without line numbers. "
        "It must occur just once, unless replace_all is set.",
    )
    new: str
    replace_all: bool = False

    @property
    def subject(self) -> str:
        return self.path

    async def use(self, environment: Environment) -> str:
        return await asyncio.to_thread(self._edit, environment)

    def _edit(self, environment: Environment) -> str:
        path = in_worktree(environment, self.path)
        content, found = replaced(load(path), self.old, self.new)
        if not found:
            raise ToolError(f"`old` is not in {self.path}; read the file and copy the text exactly")
        if found > 1 and not self.replace_all:
            raise ToolError(f"`old` occurs {found} times; quote more lines, or set replace_all")
        save(path, content)
        return f"Replaced {count(found, 'occurrence')} in {self.path}."


class Write(Tool):
    """Create a file, with any missing directories, or replace all that a file holds."""

    name = "write"
    path: str = Field(description=_FILE)
    content: str

    @property
    def subject(self) -> str:
        return self.path

    async def use(self, environment: Environment) -> str:
        await asyncio.to_thread(save, in_worktree(environment, self.path), self.content.encode())
        return f"Wrote {self.path}."


class Run(Tool):
    """Run a POSIX sh command at the worktree's root, and get its output and exit code.

    It has no terminal and no input. No directory, variable or background process outlasts it.
    """

    name = "run"
    command: str = Field(min_length=1)
    timeout_seconds: float = Field(default=120, gt=0, le=900)

    @property
    def subject(self) -> str:
        return self.command

    async def use(self, environment: Environment) -> str:
        output = Excerpt()
        try:
            code = await environment.execute(
                # One pipe keeps errors in their place among the other output.
                ["sh", "-c", f"exec 2>&1; {self.command}"],
                on_stdout=output.add,
                on_stderr=output.add,
                timeout=self.timeout_seconds,
            )
        except TimeoutError:
            output.add(f"[stopped: still running after {duration(self.timeout_seconds)}]")
        else:
            output.add(f"[exit code {code}]")
        return str(output)


READING_TOOLS: tuple[type[Tool], ...] = (Read, List, Search)
ALL_TOOLS: tuple[type[Tool], ...] = (*READING_TOOLS, Edit, Write, Run)


async def _ask_git(
    environment: Environment, command: Sequence[str], root: Path, scope: Path
) -> str:
    pathspec = f"./{scope.relative_to(root)}"  # a leading colon would be pathspec magic
    directory = environment.cwd if root == environment.worktree.resolve() else root
    output, errors = Excerpt(), Excerpt()
    try:
        code = await environment.execute(
            ["git", "-C", str(directory), "-c", "core.quotePath=false", *command, "--", pathspec],
            on_stdout=output.add,
            on_stderr=errors.add,
            timeout=_GIT_SECONDS,
        )
    except TimeoutError:
        raise ToolError(f"git took more than {duration(_GIT_SECONDS)}; narrow the path") from None
    if code not in (0, 1):  # 1 is grep's "no match"
        raise ToolError(str(errors))
    return str(output)


class Toolbox:
    def __init__(self, tools: Sequence[type[Tool]], environment: Environment) -> None:
        self._tools = {tool.name: tool for tool in tools}
        self._environment = environment
        self.offer = [_declaration(tool) for tool in tools]

    async def answer(self, call: Function) -> str:
        try:
            tool = self._parse(call)
            activity = f"{tool.name} {tool.subject}"
            self._environment.report_activity(activity)
            self._environment.log(f"> {activity}")
            return await tool.use(self._environment)
        except (ToolError, OSError, ValueError) as error:  # ValueError: a NUL in a path or command
            self._environment.log(f"{one_line(call.name)} failed: {error}")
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
