"""The tools that the model is offered, and carrying out its calls of them."""

import asyncio
from abc import abstractmethod
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from pydantic import Field, ValidationError

from cyberined.engines.api import files
from cyberined.engines.api.client import Function, Json
from cyberined.engines.api.files import ToolError
from cyberined.engines.base import Environment
from cyberined.model.base import FrozenModel
from cyberined.text import count, duration, one_line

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
        text = files.load(files.readable(environment, self.path)).decode(errors="replace")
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
        scope = files.in_worktree(environment, self.path)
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
        scope = files.readable(environment, self.path)
        attached = scope.is_relative_to(files.attachments(environment))
        root = files.attachments(environment) if attached else environment.worktree.resolve()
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
        path = files.in_worktree(environment, self.path)
        content, found = files.replaced(files.load(path), self.old, self.new)
        if not found:
            raise ToolError(f"`old` is not in {self.path}; read the file and copy the text exactly")
        if found > 1 and not self.replace_all:
            raise ToolError(f"`old` occurs {found} times; quote more lines, or set replace_all")
        files.save(path, content)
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
        await asyncio.to_thread(
            files.save, files.in_worktree(environment, self.path), self.content.encode()
        )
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
