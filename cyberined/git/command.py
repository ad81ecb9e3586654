"""Running the git CLI, which alone honours all of the user's configuration."""

import os
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from cyberined.errors import CyberineError
from cyberined.system.environment import inherited
from cyberined.system.process import Command, Finished, capture
from cyberined.text import duration, one_line

_TIMEOUT_SECONDS = 20 * 60  # a checkout may have to download LFS files or a partial clone's blobs
_NO_HOUSEKEEPING = ("gc.auto=0", "maintenance.auto=false", "core.fsmonitor=false")
ANY_EXIT = range(256)


class GitError(CyberineError):
    def __init__(self, command: str, said: str) -> None:
        super().__init__(
            f"git {command} failed: {one_line(said, 600)}", hint="Mend that, then try again."
        )
        self.said = said


class KilledError(GitError):
    """Git was cut short, and may have left its locks and its work half done."""


@dataclass(frozen=True)
class Git:
    cwd: Path
    env: Mapping[str, str] = field(default_factory=dict)
    config: tuple[str, ...] = ()
    hooks: bool = False
    """The user's hooks are for what lands, not for cyberine's own bookkeeping."""
    timeout: float = _TIMEOUT_SECONDS
    locks: tuple[int, ...] = ()
    """Held for as long as git runs, even if it outlives its caller."""

    def with_env(self, **variables: str) -> Self:
        return replace(self, env={**self.env, **variables})

    def with_config(self, *settings: str) -> Self:
        return replace(self, config=(*self.config, *settings))

    def command(self, *args: str, stdin: bytes = b"") -> Command:
        config = (*_NO_HOUSEKEEPING, *self.config)
        if not self.hooks:
            config += (f"core.hooksPath={os.devnull}",)
        options = (word for setting in config for word in ("-c", setting))
        env = {**inherited(), "GIT_TERMINAL_PROMPT": "0", "GIT_OPTIONAL_LOCKS": "0", **self.env}
        return Command(["git", *options, *args], self.cwd, env, stdin, self.locks)

    async def run(self, *args: str, stdin: bytes = b"", ok: Container[int] = (0,)) -> Finished:
        try:
            finished = await capture(self.command(*args, stdin=stdin), timeout=self.timeout)
        except TimeoutError:
            raise GitError(args[0], f"no answer within {duration(self.timeout)}") from None
        except OSError as error:
            raise GitError(args[0], str(error)) from None
        if finished.code < 0:
            raise KilledError(args[0], f"it was killed by signal {-finished.code}")
        if finished.code not in ok:
            said = (finished.stderr or finished.stdout).decode(errors="replace").strip()
            raise GitError(args[0], said or f"exit {finished.code}")
        return finished

    async def text(self, *args: str, stdin: bytes = b"", ok: Container[int] = (0,)) -> str:
        finished = await self.run(*args, stdin=stdin, ok=ok)
        return os.fsdecode(finished.stdout).removesuffix("\n")

    async def fields(self, *args: str, stdin: bytes = b"", ok: Container[int] = (0,)) -> list[str]:
        """The NUL-terminated output of a command that was given `-z`."""
        finished = await self.run(*args, stdin=stdin, ok=ok)
        return os.fsdecode(finished.stdout).split("\0")[:-1]

    async def agrees(self, *args: str) -> bool:
        """The answer of a command that says yes with 0 and no with 1."""
        return (await self.run(*args, ok=(0, 1))).code == 0

    async def setting(self, key: str, kind: str | None = None) -> str:
        return await self.text("config", *([f"--type={kind}"] if kind else []), key, ok=(0, 1))


def nul_terminated(items: Iterable[str]) -> bytes:
    return os.fsencode("".join(f"{item}\0" for item in items))
