"""The engine that runs any command."""

import asyncio
import filecmp
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import ClassVar

from cyberined.engines.base import EngineError, EngineRequest, Environment
from cyberined.engines.failures import failure_stated_in, reset_time
from cyberined.model.engine import MAX_ANSWER_BYTES
from cyberined.text import last_lines


@dataclass(frozen=True)
class CommandEngine:
    """Runs any command: the prompt on stdin, the answer on stdout, exit 0 for success."""

    argv: tuple[str, ...]
    model: str | None = None

    keeps_sessions: ClassVar[bool] = False

    async def probe(self, environment: Environment) -> None:
        """Do nothing: a command has no login, and may be in a tree that is not checked out."""

    async def why_unpriced(self, environment: Environment) -> str | None:
        return "a plain command reports no tokens"

    async def work(self, request: EngineRequest, environment: Environment) -> str:
        answer = bytearray()

        def collect(line: str) -> None:
            answer.extend(f"{line}\n".encode())
            if len(answer) > MAX_ANSWER_BYTES + 1:
                raise EngineError("other", "its answer is over the limit of 4 MiB")

        await expose_users_copy(environment, Path(self.argv[0]))
        code = await environment.execute(
            self.argv,
            env={"CYBERINE_MODEL": self.model} if self.model else None,
            stdin=request.prompt,
            # A job that edits is judged by its edits, so its output is not limited.
            on_stdout=collect if request.read_only else None,
        )
        if code:
            tail = last_lines(environment.last_output(), 2)
            kind = failure_stated_in(tail)
            resets_at = reset_time(tail, datetime.now().astimezone()) if kind == "limit" else None
            raise EngineError(kind, f"exit {code}: {tail}" if tail else f"exit {code}", resets_at)
        if request.read_only:
            return answer.decode().removesuffix("\n")
        return environment.last_stdout()


async def expose_users_copy(environment: Environment, program: Path) -> None:
    """Keep a program in the checkout from being covered by the worktree that is mounted there."""
    if environment.cwd != environment.checkout or not program.is_relative_to(environment.cwd):
        return
    mounted = environment.worktree / program.relative_to(environment.cwd)
    if program.is_file() and not (
        mounted.is_file() and await asyncio.to_thread(filecmp.cmp, program, mounted, shallow=False)
    ):
        environment.expose(program)
