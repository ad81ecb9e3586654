"""The agent of the `api:` engine: its tools, and the loop that offers them to the model."""

import asyncio
import codecs
import json
import os
import re
import uuid
from abc import abstractmethod
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any, ClassVar

from pydantic import Field, ValidationError

from cyberined.engines.base import (
    EngineError,
    EngineRequest,
    Environment,
    SessionFiles,
    encoded_image,
    image_type,
)
from cyberined.engines.chat_api.client import (
    Chat,
    ContextFullError,
    Function,
    Json,
    Limits,
    Message,
    ToolCall,
    key_for,
    open_chat,
    report_error,
    schema_payload,
    text_part,
)
from cyberined.engines.cli_engine import output_of
from cyberined.engines.prices import why_no_price
from cyberined.engines.providers import Endpoint
from cyberined.model.artifacts import ARTIFACTS_DIRECTORY
from cyberined.model.base import FrozenModel
from cyberined.model.engine import Usage
from cyberined.system.files import write_atomically
from cyberined.text import count, duration, one_line

MAX_FILE_BYTES = 32 * 2**20
_LINE_END = re.compile(rb"\r?\n")
MAX_RESULT_CHARACTERS = 30_000
MAX_LINE_LENGTH = 2_000
_GIT_SECONDS = 60
_FILE = "Relative to the worktree's root."
_SCOPE = "A directory, a file, or a pattern such as 'src/*.py', in which * also matches '/'."
_PDF_SECONDS = 60
_ANSWER_TOOL = "answer"
_HOW_TO_ANSWER = "Give your answer and end the job. Call it alone, once you have read enough."
_BINARY_TEST_BYTES = 8000  # as in git
_SAY_IF_NEEDED = "If the job depends on it, say in your answer that you could not read it"
_WARNING_TURNS = 5
_SESSION_FILE = "conversation.json"
_RESULTS_TOO_LONG = "Error: not done, as this turn's results are too long already. Call it again."


class ToolError(Exception):
    """A failed tool call. The message goes to the model, and the job continues."""


class DeniedError(ToolError):
    """A tool call that the job is not permitted."""


def attachments_directory(environment: Environment) -> Path:
    return (environment.scratch / "attachments").resolve()


def readable_path(environment: Environment, name: str) -> Path:
    """Resolve a path that the model gave, which may also be an attachment."""
    return writable_path(environment, name, attachments_directory(environment))


def writable_path(environment: Environment, name: str, *other_roots: Path) -> Path:
    """Resolve a path that the model gave, which may also be among the job's artifacts."""
    # Only the parent is resolved, as a command could replace the directory with a link.
    artifacts = environment.scratch.resolve() / ARTIFACTS_DIRECTORY
    return worktree_path(environment, name, artifacts, *other_roots)


def _outside_sandbox(environment: Environment, name: str) -> Path:
    """Translate a path as the model's commands see it to the one that cyberine's process sees."""
    path = environment.cwd / name
    # These two may themselves lie below the checkout, whose path `cwd` is in the sandbox.
    is_real = any(map(path.is_relative_to, (environment.worktree, environment.scratch)))
    if is_real or not path.is_relative_to(environment.cwd):
        return path
    return environment.worktree / path.relative_to(environment.cwd)


def worktree_path(environment: Environment, name: str, *other_roots: Path) -> Path:
    """Resolve a path that the model gave, and require it to be in the worktree or another root."""
    roots = (environment.worktree.resolve(), *other_roots)
    path = Path(os.path.realpath(_outside_sandbox(environment, name)))
    # At a loop of links, realpath gives up and leaves the later links of the path unresolved.
    if os.path.realpath(path) != str(path):
        raise ToolError(f"{name} leads through a loop of symbolic links")
    root = next((root for root in roots if path.is_relative_to(root)), None)
    if root is None:
        raise DeniedError(f"{name} is outside the worktree")
    # On a file system that ignores case, .GIT is the same directory.
    if any(part.lower() == ".git" for part in path.relative_to(root).parts):
        raise DeniedError(f"{name} is git's own data, which is off limits")
    return path


def read_file(path: Path) -> bytes:
    _require_regular(path)
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ToolError(f"{path.name} is larger than {MAX_FILE_BYTES >> 20} MiB; search it instead")
    return path.read_bytes()


def image_url(path: Path) -> str:
    media_type, data = encoded_image(path)
    return f"data:{media_type};base64,{data}"


def text_of(name: str, content: bytes) -> str:
    if image_type(content):
        raise ToolError(f"{name} is an image; you see only those that came with the task")
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", errors="replace")
    if b"\0" in content[:_BINARY_TEST_BYTES]:
        raise ToolError(f"{name} is a binary file. {_SAY_IF_NEEDED}")
    return content.decode(errors="replace")


async def text_of_pdf(environment: Environment, path: Path) -> str:
    root = environment.worktree.resolve()
    seen = environment.cwd / path.relative_to(root) if path.is_relative_to(root) else path
    command = ["pdftotext", "-layout", "-enc", "UTF-8", str(seen), "-"]
    try:
        code, text, errors = await output_of(
            environment, command, _PDF_SECONDS, limit=MAX_FILE_BYTES
        )
    except EngineError:
        reason = "pdftotext, from poppler, is not installed"
    except TimeoutError:
        reason = f"pdftotext took more than {duration(_PDF_SECONDS)}"
    else:
        if not code and text.strip():
            return text
        reason = f"pdftotext failed: {one_line(errors)}" if code else "it holds no text"
    raise ToolError(f"{path.name} is a PDF, and {reason}. {_SAY_IF_NEEDED}")


def write_file(path: Path, content: bytes) -> None:
    """Write a file in place, so that an existing one keeps its mode."""
    _require_regular(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def _require_regular(path: Path) -> None:
    # Opening a FIFO would wait for ever, in a thread that nothing can cancel.
    if path.exists() and not path.is_file():
        kind = "a directory" if path.is_dir() else "not a regular file"
        raise ToolError(f"{path.name} is {kind}")


def replace_text(content: bytes, old: str, new: str) -> tuple[bytes, int]:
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


def truncate(line: str) -> str:
    excess = len(line) - MAX_LINE_LENGTH
    return line if excess <= 0 else f"{line[:MAX_LINE_LENGTH]}[{excess} more characters left out]"


def numbered_lines(text: str, first: int, limit: int) -> str:
    """Number up to `limit` lines from line `first` on, and say how to get the rest."""
    # Not splitlines(): it also breaks at form feeds, and the numbers would differ from git's.
    lines = text.removesuffix("\n").split("\n") if text else []
    if first > len(lines):
        return f"[the file has {count(len(lines), 'line')}]"
    shown: list[str] = []
    remaining = MAX_RESULT_CHARACTERS
    for number, line in enumerate(lines[first - 1 : first - 1 + limit], first):
        numbered = f"{number}\t" + truncate(line.removesuffix("\r"))
        remaining -= len(numbered) + 1
        if remaining < 0:
            break
        shown.append(numbered)
    following = first + len(shown)
    if following <= len(lines):
        shown.append(f"[the file has {len(lines)} lines; go on with first_line={following}]")
    return "\n".join(shown)


class OutputExcerpt:
    """Keeps the start and the end of a program's output, which show its cause and result."""

    def __init__(self) -> None:
        self._head: list[str] = []
        self._head_size = 0
        self._tail: deque[str] = deque()
        self._tail_size = 0
        self._omitted = 0

    def add(self, line: str) -> None:
        line = truncate(line)
        if self._head_size < MAX_RESULT_CHARACTERS // 3:
            self._head.append(line)
            self._head_size += len(line) + 1
            return
        self._tail.append(line)
        self._tail_size += len(line) + 1
        while self._head_size + self._tail_size > MAX_RESULT_CHARACTERS:
            self._tail_size -= len(self._tail.popleft()) + 1
            self._omitted += 1

    def __str__(self) -> str:
        gap = [f"[{count(self._omitted, 'line')} left out]"] if self._omitted else []
        return "\n".join([*self._head, *gap, *self._tail])


class Tool(FrozenModel):
    """A tool call's arguments. A subclass's docstring and fields are sent to the model."""

    name: ClassVar[str]

    @property
    def subject(self) -> str:
        """The first argument, to show in progress reports: a path, a pattern or a command."""
        return str(next(iter(dict(self).values())))

    @abstractmethod
    async def call(self, environment: Environment) -> str: ...


class Read(Tool):
    """Read a text file or a PDF. Each line comes after a number and a tab that are not in it."""

    name = "read"
    path: str = Field(description=f"{_FILE} A file that the task names by its full path works too.")
    first_line: int = Field(default=1, ge=1)
    line_count: int = Field(default=1000, ge=1)

    async def call(self, environment: Environment) -> str:
        path = readable_path(environment, self.path)
        content = await asyncio.to_thread(read_file, path)
        is_pdf = content.startswith(b"%PDF-")
        text = await text_of_pdf(environment, path) if is_pdf else text_of(path.name, content)
        return await asyncio.to_thread(numbered_lines, text, self.first_line, self.line_count)


class List(Tool):
    """List the worktree's files at any depth, new ones too, without those that git ignores."""

    name = "list"
    path: str = Field(default=".", description=_SCOPE)

    async def call(self, environment: Environment) -> str:
        command = ["ls-files", "--cached", "--others", "--exclude-standard", "--deduplicate"]
        scope = worktree_path(environment, self.path)
        root = environment.worktree.resolve()
        return await _run_git(environment, command, root, scope) or "[no files]"


class Search(Tool):
    """Find lines in text files that git does not ignore. Each match is given as path:line:text."""

    name = "search"
    pattern: str = Field(min_length=1, description="A POSIX extended regular expression.")
    path: str = Field(default=".", description=_SCOPE)
    ignore_case: bool = False

    async def call(self, environment: Environment) -> str:
        scope = readable_path(environment, self.path)
        attached = scope.is_relative_to(attachments_directory(environment))
        root = attachments_directory(environment) if attached else environment.worktree.resolve()
        command = [
            *("grep", "--no-index" if attached else "--untracked", "-I", "-n", "-E"),
            *("--no-color", "--no-column", "--no-recurse-submodules"),  # whatever is configured
            *(["--ignore-case"] if self.ignore_case else []),
            *("-e", self.pattern),
        ]
        matches = await _run_git(environment, command, root, scope) or "[no matches]"
        return f"[in {root}]\n{matches}" if attached else matches


class Edit(Tool):
    """Replace an exact piece of a file's text, and leave the rest as it is."""

    name = "edit"
    path: str = Field(description=_FILE)
    old: str = Field(
        min_length=1,
        description="The current text, with its indentation and without line numbers. "
        "It must occur just once, unless replace_all is set.",
    )
    new: str
    replace_all: bool = False

    async def call(self, environment: Environment) -> str:
        return await asyncio.to_thread(self._edit, environment)

    def _edit(self, environment: Environment) -> str:
        path = writable_path(environment, self.path)
        content, found = replace_text(read_file(path), self.old, self.new)
        if not found:
            raise ToolError(f"`old` is not in {self.path}; read the file and copy the text exactly")
        if found > 1 and not self.replace_all:
            raise ToolError(f"`old` occurs {found} times; quote more lines, or set replace_all")
        write_file(path, content)
        return f"Replaced {count(found, 'occurrence')} in {self.path}."


class Write(Tool):
    """Create a file, with any missing directories, or replace all that a file holds."""

    name = "write"
    path: str = Field(description=_FILE)
    content: str

    async def call(self, environment: Environment) -> str:
        path = writable_path(environment, self.path)
        await asyncio.to_thread(write_file, path, self.content.encode())
        return f"Wrote {self.path}."


class Run(Tool):
    """Run a POSIX sh command at the worktree's root, and get its output and exit code.

    It has no terminal and no input. No directory, variable or background process outlasts it.
    """

    name = "run"
    command: str = Field(min_length=1)
    timeout_seconds: float = Field(default=120, gt=0, le=900)

    async def call(self, environment: Environment) -> str:
        output = OutputExcerpt()
        try:
            code = await environment.execute(
                # One pipe keeps errors in their place among the other output.
                ["sh", "-c", f"exec 2>&1; {self.command}"],
                on_stdout=output.add,
                on_stderr=output.add,
                timeout=self.timeout_seconds,
            )
        except TimeoutError:
            code, ending = None, f"stopped: still running after {duration(self.timeout_seconds)}"
        else:
            ending = f"exit code {code}"
        output.add(f"[{ending}]")
        if code != 0:
            report_error(environment, ending)
        return str(output)


READING_TOOLS: tuple[type[Tool], ...] = (Read, List, Search)
ALL_TOOLS: tuple[type[Tool], ...] = (*READING_TOOLS, Edit, Write, Run)


async def _run_git(
    environment: Environment, command: Sequence[str], root: Path, scope: Path
) -> str:
    pathspec = f"./{scope.relative_to(root)}"  # a leading colon would be pathspec magic
    directory = environment.cwd if root == environment.worktree.resolve() else root
    output, errors = OutputExcerpt(), OutputExcerpt()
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


class ToolSet:
    """Declares tools to the model, and executes its calls of them."""

    def __init__(self, tools: Sequence[type[Tool]], environment: Environment) -> None:
        self._tools = {tool.name: tool for tool in tools}
        self._environment = environment
        self.declarations = [_declaration(tool.name, tool.model_json_schema()) for tool in tools]

    async def execute(self, call: Function) -> str:
        activity = call.name
        try:
            tool = self._parse(call)
            activity = f"{tool.name} {tool.subject}"
            self._environment.log(f"> {activity}", raw_only=True)
            self._environment.report_tool_call(activity)
            return await tool.call(self._environment)
        except (ToolError, OSError, ValueError) as error:  # ValueError: a NUL in a path or command
            report_error(self._environment, f"{one_line(call.name)} failed: {error}")
            if isinstance(error, DeniedError):
                self._environment.report_denial(activity)
            return truncate(f"Error: {error}")

    def _parse(self, call: Function) -> Tool:
        if call.name not in self._tools:
            raise ToolError(f"there is no tool '{call.name}'; you have {', '.join(self._tools)}")
        try:
            return self._tools[call.name].model_validate_json(call.arguments or "{}")
        except ValidationError as error:
            problems = (": ".join([*map(str, f["loc"]), f["msg"]]) for f in error.errors())
            raise ToolError(f"bad arguments, so nothing was done: {'; '.join(problems)}") from None


def _declaration(name: str, schema: Mapping[str, Any], description: str = "") -> Json:
    parameters = dict(schema)
    description = description or parameters.pop("description")
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def _with_answer_as_text(reply: Message) -> Message:
    """Turn a call of the answer's tool into the reply that ends the job."""
    for call in reply.tool_calls or ():
        if call.function.name == _ANSWER_TOOL:
            return Message(content=call.function.arguments)
    return reply


class _StoredHistory(FrozenModel):
    task: str
    turns: list[list[Json]]
    dropped: int
    images: tuple[str, ...] = ()


@dataclass
class History:
    """The conversation. Turns are dropped whole, as servers refuse a result without its call."""

    system_prompt: str
    task: str
    max_characters: int
    images: Sequence[str] = ()
    """The `data:` URLs of the images that go with the task."""
    _turns: deque[tuple[list[Json], int]] = field(default_factory=deque)
    _size: int = 0
    _dropped: int = 0

    @property
    def messages(self) -> list[Json]:
        task = self.task
        if self._dropped:
            task += (
                f"\n\n[To save room, this conversation omits your first "
                f"{count(self._dropped, 'turn')}. Any change that you made is still in place.]"
            )
        images = [{"type": "image_url", "image_url": {"url": url}} for url in self.images]
        return [
            {"role": "system", "content": self.system_prompt},
            {"role": "user", "content": [text_part(task), *images] if images else task},
            *(message for turn, _ in self._turns for message in turn),
        ]

    def add(self, turn: list[Json]) -> None:
        size = len(json.dumps(turn, ensure_ascii=False))
        self._turns.append((turn, size))
        self._size += size
        if self._size > self.max_characters:
            self.shorten()

    def shorten(self) -> bool:
        """Drop the oldest turns, but never the newest. Return whether any was dropped."""
        # Half at once: each change to the start of the conversation invalidates the server's cache.
        before = self._size
        while len(self._turns) > 1 and self._size > before // 2:
            turn, size = self._turns.popleft()
            self._size -= size
            if turn[0]["role"] == "user":  # a follow-up is part of the task
                self.task += f"\n\n{turn[0]['content']}"
            else:
                self._dropped += 1
        return self._size < before

    def save(self, path: Path) -> None:
        turns = [turn for turn, _ in self._turns]
        stored = {
            "task": self.task,
            "turns": turns,
            "dropped": self._dropped,
            "images": self.images,
        }
        with suppress(OSError):  # the job does not depend on it
            write_atomically(path, json.dumps(stored))

    def restore(self, path: Path) -> None:
        """Put a saved conversation first, so that the present task becomes a follow-up to it."""
        try:
            stored = _StoredHistory.model_validate(json.loads(path.read_bytes()))
        except (OSError, ValueError):
            raise EngineError("other", "its conversation cannot be read") from None
        follow_up, self.task, self._dropped = self.task, stored.task, stored.dropped
        self.images = list(dict.fromkeys([*stored.images, *self.images]))
        for turn in (*stored.turns, [{"role": "user", "content": follow_up}]):
            self.add(turn)


class _SessionWriter:
    """Saves the conversation after each whole turn, as the job may be stopped at any time."""

    def __init__(self, request: EngineRequest, environment: Environment, history: History) -> None:
        self._environment, self._history = environment, history
        self._id = request.session.id if request.session else str(uuid.uuid4())
        self._path = None
        if directory := request.session_directory:
            self._path = directory / _SESSION_FILE
            files = SessionFiles(directory=directory, needed=(_SESSION_FILE,))
            environment.report_session_files(files)
            if request.session:
                history.restore(self._path)

    def save(self) -> None:
        if self._path:
            self._history.save(self._path)
            self._environment.report_session(self._id, Usage())


async def work_with_tools(
    request: EngineRequest, environment: Environment, chat: Chat, limits: Limits
) -> str:
    """Call the model and its tools in turn, until it replies without a tool call."""
    system_prompt = files("cyberined").joinpath("prompts/api_system.md").read_text(encoding="utf-8")
    images = [await asyncio.to_thread(image_url, path) for path in request.images]
    history = History(system_prompt, request.prompt, limits.history_characters, images)
    tool_set = ToolSet(ALL_TOOLS if request.runs_commands else READING_TOOLS, environment)
    offered_schema = request.schema if request.accepts_text else None
    if offered_schema:  # as a `response_format`, it can rule out all tool calls
        tool_set.declarations.append(_declaration(_ANSWER_TOOL, offered_schema, _HOW_TO_ANSWER))
    session = _SessionWriter(request, environment, history)
    for turns_left in reversed(range(limits.turns)):
        reply = await _next_reply(chat, history, tool_set, limits.turn_seconds)
        reply = _with_answer_as_text(reply) if offered_schema else reply
        _report_message(environment, reply.text)
        if not reply.tool_calls:
            history.add([reply.for_history()])
            session.save()
            return reply.text
        if turns_left == limits.turns - 1:
            session.save()
        results = await _call_tools(reply.tool_calls, tool_set, limits.history_characters // 2)
        if turns_left <= _WARNING_TURNS:
            results[-1]["content"] += f"\n[{count(turns_left, 'turn')} left, with your answer]"
        history.add([reply.for_history(), *results])
        session.save()
    raise EngineError("other", f"the model had not finished after {count(limits.turns, 'turn')}")


async def _next_reply(chat: Chat, history: History, tool_set: ToolSet, seconds: float) -> Message:
    while True:
        try:
            payload = {"messages": history.messages, "tools": tool_set.declarations}
            return await chat.ask(payload, seconds=seconds)
        except ContextFullError:
            if not history.shorten():
                raise


async def _call_tools(calls: Sequence[ToolCall], tool_set: ToolSet, remaining: int) -> list[Json]:
    results = []
    for call in calls:
        content = await tool_set.execute(call.function) if remaining > 0 else _RESULTS_TOO_LONG
        remaining -= len(content)
        results.append({"role": "tool", "tool_call_id": call.id, "content": content})
    return results


@dataclass(frozen=True)
class ApiEngine:
    """Makes one call if the answer must fit a schema, and runs the tool loop for any other job."""

    endpoint: Endpoint
    limits: Limits = field(default_factory=Limits)

    keeps_sessions: ClassVar[bool] = True

    async def probe(self, environment: Environment) -> None:
        key_for(self.endpoint, environment)

    async def why_unpriced(self, environment: Environment) -> str | None:
        if self.endpoint.provider == "openrouter":  # each of its replies states its cost
            return None
        return why_no_price(self.endpoint.model, self.endpoint.provider)

    async def work(self, request: EngineRequest, environment: Environment) -> str:
        async with open_chat(self.endpoint, self.limits, environment) as chat:
            environment.report_activity(f"ask {self.endpoint.model}")
            needs_tools = request.accepts_text or request.images
            if request.schema is None or needs_tools or _has_attachments(request, environment):
                return await work_with_tools(request, environment, chat, self.limits)
            payload = schema_payload(self.endpoint.provider, request.prompt, request.schema)
            reply = await chat.ask(payload, seconds=self.limits.schema_call_seconds)
        _report_message(environment, reply.text)
        return reply.text


def _report_message(environment: Environment, text: str) -> None:
    if text:
        environment.log(text, raw_only=True)
        environment.report_message(text)


def _has_attachments(request: EngineRequest, environment: Environment) -> bool:
    paths = attachments_directory(environment).rglob("*")
    return any(path.is_file() and path != request.prompt_file.resolve() for path in paths)
