"""Running the git CLI, which alone honours all of the user's configuration."""

import os
import tempfile
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Container,
    Coroutine,
    Iterable,
    Mapping,
    Sequence,
)
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ParamSpec, Self, TypeVar

from cyberined.errors import CyberineError
from cyberined.system.process import Command, ProcessResult, capture, inherited_env
from cyberined.text import duration, one_line

T = TypeVar("T")
P = ParamSpec("P")

_TIMEOUT_SECONDS = 20 * 60  # a checkout may have to download LFS files or a partial clone's blobs
_NO_MAINTENANCE = ("gc.auto=0", "maintenance.auto=false", "core.fsmonitor=false")
_DURABLE = "core.fsync=committed,reference"  # by default, git flushes no loose object or ref
ANY_EXIT = range(256)
_MAX_TRIES = 8
_NOT_SET = 5  # git's exit code for unsetting what is not there
# These only read, or add objects, so a killed git leaves nothing in the way of the next.
_LOCK_FREE = frozenset(
    {"cat-file", "check-attr", "check-ignore", "check-ref-format", "diff-files", "diff-tree"}
    | {"for-each-ref", "grep", "log", "ls-files", "ls-tree", "merge-base", "rev-list", "rev-parse"}
    | {"diff-index", "status", "var", "commit-tree", "hash-object", "merge-tree", "mktree"}
    | {"pack-objects", "unpack-objects"}
)
_LOCK_THE_INDEX = frozenset({"add", "read-tree", "update-index", "write-tree"})


class GitError(CyberineError):
    def __init__(self, command: str, output: str) -> None:
        super().__init__(
            f"git {command} failed: {one_line(output, 600)}", hint="Fix that, then try again."
        )
        self.output = output


class KilledError(GitError):
    """Git was interrupted, and may have left its locks and its work half done."""


def retried_if_killed(work: Callable[P, Awaitable[T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    """Retry work that can start over, so that one git killed for lack of memory fails no run."""

    async def retried(*args: P.args, **kwargs: P.kwargs) -> T:
        for _ in range(_MAX_TRIES - 1):
            with suppress(KilledError):
                return await work(*args, **kwargs)
        return await work(*args, **kwargs)

    return retried


@dataclass(frozen=True)
class Git:
    cwd: Path
    env: Mapping[str, str] = field(default_factory=dict)
    config: tuple[str, ...] = ()
    hooks: bool = False
    """Whether the user's hooks run. They are for what lands, not for cyberine's bookkeeping."""
    timeout: float = _TIMEOUT_SECONDS
    locks: tuple[int, ...] = ()
    """Locks that stay held for as long as git runs, even if it outlives its caller."""
    on_terminal: bool = False
    read_object: Callable[[str], tuple[str, bytes] | None] = field(default=lambda _: None)
    """Returns an object's type and content without starting git, or None if git must be asked."""

    def with_env(self, **variables: str) -> Self:
        return replace(self, env={**self.env, **variables})

    def with_config(self, *settings: str) -> Self:
        return replace(self, config=(*self.config, *settings))

    def command(self, *args: str, stdin: bytes = b"") -> Command:
        config = (*_NO_MAINTENANCE, _DURABLE, *self.config)
        if not self.hooks:
            config += (f"core.hooksPath={os.devnull}",)
        options = (word for setting in config for word in ("-c", setting))
        env = {**inherited_env(), "GIT_OPTIONAL_LOCKS": "0", **self.env}
        return Command(["git", *options, *args], self.cwd, env, stdin, self.locks, self.on_terminal)

    async def run(self, *args: str, stdin: bytes = b"", ok: Container[int] = (0,)) -> ProcessResult:
        """Run git. If it is killed, run it again where that is safe, or raise `KilledError`."""
        own_index = self.env.get("GIT_INDEX_FILE")
        keeps_to_own_index = own_index and args[0] in _LOCK_THE_INDEX and "-u" not in args

        async def attempt() -> ProcessResult:
            try:
                return await self._run_once(args, stdin, ok)
            except KilledError:
                if keeps_to_own_index:
                    Path(f"{own_index}.lock").unlink(missing_ok=True)
                raise

        repeatable = keeps_to_own_index or args[0] in _LOCK_FREE
        return await (retried_if_killed(attempt) if repeatable else attempt)()

    async def _run_once(
        self, args: Sequence[str], stdin: bytes, ok: Container[int]
    ) -> ProcessResult:
        try:
            finished = await capture(self.command(*args, stdin=stdin), timeout=self.timeout)
        except TimeoutError:
            raise GitError(args[0], f"timed out after {duration(self.timeout)}") from None
        except OSError as error:
            raise GitError(args[0], str(error)) from None
        if finished.code < 0:
            raise KilledError(args[0], f"it was killed by signal {-finished.code}")
        if finished.code not in ok:
            output = (finished.stderr or finished.stdout).decode(errors="replace").strip()
            # Some commands, `worktree add` among them, leave part of their work to another git.
            kind = KilledError if "died of signal 9" in output else GitError
            raise kind(args[0], output or f"exit {finished.code}")
        return finished

    async def text(self, *args: str, stdin: bytes = b"", ok: Container[int] = (0,)) -> str:
        finished = await self.run(*args, stdin=stdin, ok=ok)
        return os.fsdecode(finished.stdout).removesuffix("\n")

    async def fields(self, *args: str, stdin: bytes = b"", ok: Container[int] = (0,)) -> list[str]:
        """Return the NUL-terminated output of a command that was given `-z`."""
        finished = await self.run(*args, stdin=stdin, ok=ok)
        return os.fsdecode(finished.stdout).split("\0")[:-1]

    async def succeeds(self, *args: str) -> bool:
        """Run a command that answers yes with exit code 0 and no with 1."""
        return (await self.run(*args, ok=(0, 1))).code == 0

    async def set_index_entries(self, entries: Iterable[str]) -> None:
        """Write `MODE OID<tab>PATH` entries to the index. Mode 0 removes the path."""
        if lines := nul_terminated(entries):
            await self.run("update-index", "-z", "--index-info", stdin=lines)

    async def refresh_index(self) -> None:
        """Record the status of the files on disk, so that only those with edits count as edited."""
        await self.run("update-index", "-q", "--refresh", ok=ANY_EXIT)

    async def version(self) -> str:
        return await self.look_up("version")

    async def setting(self, key: str, kind: str | None = None) -> str:
        return await self.look_up("config", *([f"--type={kind}"] if kind else []), key, ok=(0, 1))

    async def configure(self, key: str, value: str) -> None:
        """Set a key in the repository's own config file."""
        await self.run("config", key, value)

    async def unset(self, key: str, value: str | None = None) -> None:
        """Remove a key, or only one of its values, from the repository's own config file."""
        which = (
            ["--unset-all", key] if value is None else ["--fixed-value", "--unset-all", key, value]
        )
        await self.run("config", *which, ok=(0, _NOT_SET))

    async def add_setting(self, key: str, value: str) -> None:
        """Add a value to a multi-valued key, unless it is there already."""
        await self.run("config", "--replace-all", "--fixed-value", key, value, value)

    async def look_up(self, *args: str, ok: Container[int] = (0,)) -> str:
        """Run a command such as `config` in a form that only reads, and so is safe to retry."""
        return await retried_if_killed(self.text)(*args, ok=ok)


def index_removals(paths: Iterable[str], any_oid: str) -> list[str]:
    """Make the index entries that remove the paths. Git requires an id of the right length."""
    return [f"0 {any_oid}\t{path}" for path in paths]


def nul_terminated(items: Iterable[str]) -> bytes:
    return os.fsencode("".join(f"{item}\0" for item in items))


def newline_terminated(items: Iterable[str]) -> bytes:
    return os.fsencode("".join(f"{item}\n" for item in items))


@asynccontextmanager
async def temporary_index(git: Git) -> AsyncIterator[Git]:
    with tempfile.TemporaryDirectory(prefix="cyberine-") as directory:
        plain = ("core.splitIndex=false", "core.sparseCheckout=false", "core.ignoreStat=false")
        yield git.with_env(GIT_INDEX_FILE=str(Path(directory, "index"))).with_config(*plain)
