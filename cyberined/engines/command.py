"""The engine that runs any command."""

import asyncio
import filecmp
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import ClassVar

from cyberined.engines.base import AnswerTooLongError, EngineError, EngineRequest, Environment
from cyberined.engines.failures import failure_stated_in, reset_time
from cyberined.engines.settings_files import json_object
from cyberined.model.engine import MAX_ANSWER_BYTES
from cyberined.text import last_lines


@dataclass(frozen=True)
class AnyCommand:
    """An engine that is defined under `[engines.NAME]`."""

    argv: tuple[str, ...]
    model: str | None = None

    @property
    def variables(self) -> dict[str, str]:
        return {"CYBERINE_MODEL": self.model} if self.model else {}

    async def probe(self, environment: Environment) -> None:
        """Do nothing, as the command may be in a tree that is not checked out."""

    async def expose_users_copy(self, environment: Environment) -> None:
        """If the program lies in the checkout, show it over the worktree that is mounted there."""
        program = Path(self.argv[0])
        if environment.cwd != environment.checkout or not program.is_relative_to(environment.cwd):
            return
        mounted = environment.worktree / program.relative_to(environment.cwd)
        if program.is_file() and not (
            mounted.is_file()
            and await asyncio.to_thread(filecmp.cmp, program, mounted, shallow=False)
        ):
            environment.expose(program)


class CommandEngine(AnyCommand):
    """Runs any command: the prompt on stdin, the answer on stdout, exit 0 for success."""

    keeps_sessions: ClassVar[bool] = False

    async def why_unpriced(self, environment: Environment) -> str | None:
        return "a plain command reports no tokens"

    async def work(self, request: EngineRequest, environment: Environment) -> str:
        answer = bytearray()

        def collect(line: str) -> None:
            answer.extend(f"{line}\n".encode())
            if len(answer) > MAX_ANSWER_BYTES + 1:
                raise AnswerTooLongError

        await self.expose_users_copy(environment)
        code = await environment.execute(
            self.argv,
            env=self.variables,
            stdin=request.prompt,
            # A job that edits is judged by its edits, so its output is not limited.
            on_stdout=collect if request.read_only else None,
        )
        if code:
            tail = last_lines(environment.last_output(), 2)
            kind = failure_stated_in(tail)
            resets_at = reset_time(tail, datetime.now().astimezone()) if kind == "limit" else None
            raise EngineError(kind, f"exit {code}: {tail}" if tail else f"exit {code}", resets_at)
        if "jsonrpc" in json_object(last_lines(environment.last_output(), 1)):
            raise EngineError(
                "other", 'it answers in JSON-RPC; if it speaks ACP, set protocol = "acp"'
            )
        if request.read_only:
            return answer.decode().removesuffix("\n")
        return environment.last_stdout()
