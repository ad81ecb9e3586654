"""The model's tools. A tool's docstring and fields are also what the model is told about it."""

import asyncio
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from pydantic import Field

from cyberined.engines.api import files
from cyberined.engines.api.excerpt import Excerpt, page
from cyberined.engines.api.files import ToolError
from cyberined.engines.base import Bench
from cyberined.model.base import Value
from cyberined.text import count, duration

_GIT_SECONDS = 60
_FILE = "Relative to the worktree's root."
_SCOPE = "A folder, a file, or a pattern such as 'src/*.py', in which * also matches '/'."


class Tool(Value):
    name: ClassVar[str]

    @property
    @abstractmethod
    def subject(self) -> str:
        """What the call is about, for whoever watches."""

    @abstractmethod
    async def use(self, bench: Bench) -> str: ...


class Read(Tool):
    """Read a text file. Each line comes after its number and a tab, which are not in the file."""

    name = "read"
    path: str = Field(description=f"{_FILE} A file that the task names by its full path works too.")
    first_line: int = Field(default=1, ge=1)
    line_count: int = Field(default=1000, ge=1)

    @property
    def subject(self) -> str:
        return self.path

    async def use(self, bench: Bench) -> str:
        return await asyncio.to_thread(self._read, bench)

    def _read(self, bench: Bench) -> str:
        text = files.load(files.readable(bench, self.path)).decode(errors="replace")
        return page(text, self.first_line, self.line_count)


class List(Tool):
    """List the worktree's files at any depth, new ones too, without those that git ignores."""

    name = "list"
    path: str = Field(default=".", description=_SCOPE)

    @property
    def subject(self) -> str:
        return self.path

    async def use(self, bench: Bench) -> str:
        command = ["ls-files", "--cached", "--others", "--exclude-standard", "--deduplicate"]
        scope = files.in_worktree(bench, self.path)
        return await _ask_git(bench, command, bench.worktree.resolve(), scope) or "[no files]"


class Search(Tool):
    """Find lines in text files that git does not ignore. Each match is given as path:line:text."""

    name = "search"
    pattern: str = Field(min_length=1, description="A POSIX extended regular expression.")
    path: str = Field(default=".", description=_SCOPE)
    ignore_case: bool = False

    @property
    def subject(self) -> str:
        return self.pattern

    async def use(self, bench: Bench) -> str:
        scope = files.readable(bench, self.path)
        attached = scope.is_relative_to(files.attachments(bench))
        root = files.attachments(bench) if attached else bench.worktree.resolve()
        command = [
            *("grep", "--no-index" if attached else "--untracked", "-I", "-n", "-E"),
            *("--no-color", "--no-column", "--no-recurse-submodules"),  # whatever is configured
            *(["--ignore-case"] if self.ignore_case else []),
            *("-e", self.pattern),
        ]
        matches = await _ask_git(bench, command, root, scope) or "[no matches]"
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

    async def use(self, bench: Bench) -> str:
        return await asyncio.to_thread(self._edit, bench)

    def _edit(self, bench: Bench) -> str:
        path = files.in_worktree(bench, self.path)
        content, found = files.replaced(files.load(path), self.old, self.new)
        if not found:
            raise ToolError(f"`old` is not in {self.path}; read the file and copy the text exactly")
        if found > 1 and not self.replace_all:
            raise ToolError(f"`old` occurs {found} times; quote more lines, or set replace_all")
        files.save(path, content)
        return f"Replaced {count(found, 'occurrence')} in {self.path}."


class Write(Tool):
    """Create a file, with any missing folders, or replace all that a file holds."""

    name = "write"
    path: str = Field(description=_FILE)
    content: str

    @property
    def subject(self) -> str:
        return self.path

    async def use(self, bench: Bench) -> str:
        await asyncio.to_thread(
            files.save, files.in_worktree(bench, self.path), self.content.encode()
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

    async def use(self, bench: Bench) -> str:
        output = Excerpt()
        try:
            code = await bench.execute(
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


async def _ask_git(bench: Bench, command: Sequence[str], root: Path, scope: Path) -> str:
    pathspec = f"./{scope.relative_to(root)}"  # a leading colon would be pathspec magic
    directory = bench.cwd if root == bench.worktree.resolve() else root
    output, errors = Excerpt(), Excerpt()
    try:
        code = await bench.execute(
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
