"""Any command as an engine: the prompt on stdin, the answer on stdout, exit 0 for success."""

import filecmp
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from cyberined.engines.base import EngineError, EngineRequest, Environment
from cyberined.engines.failures import kind_of, reset_time
from cyberined.model.engine import MAX_ANSWER_BYTES
from cyberined.text import last_lines


@dataclass(frozen=True)
class CommandEngine:
    argv: tuple[str, ...]
    model: str | None = None

    async def probe(self, environment: Environment) -> None:
        """A command has no login, and may lie in a tree that is yet to be checked out."""

    async def work(self, job_request: EngineRequest, environment: Environment) -> str:
        answer = bytearray()

        def keep(line: str) -> None:
            answer.extend(f"{line}\n".encode())
            if len(answer) > MAX_ANSWER_BYTES + 1:
                raise EngineError("other", "its answer is over the limit of 4 MiB")

        _expose_users_copy(environment, Path(self.argv[0]))
        code = await environment.execute(
            self.argv,
            env={"CYBERINE_MODEL": self.model} if self.model else None,
            stdin=job_request.prompt,
            # Where the edits are the answer, it may print as much as it likes.
            on_stdout=keep if job_request.read_only else None,
        )
        if code:
            said = last_lines(environment.last_output(), 2)
            kind = kind_of(said)
            resets_at = reset_time(said, datetime.now().astimezone()) if kind == "limit" else None
            raise EngineError(kind, f"exit {code}: {said}" if said else f"exit {code}", resets_at)
        return (
            answer.decode().removesuffix("\n")
            if job_request.read_only
            else environment.last_output()
        )


def _expose_users_copy(environment: Environment, program: Path) -> None:
    """Keep a program in the checkout from being covered by the worktree that is mounted there."""
    if environment.cwd != environment.checkout or not program.is_relative_to(environment.cwd):
        return
    cover = environment.worktree / program.relative_to(environment.cwd)
    if program.is_file() and not (cover.is_file() and filecmp.cmp(program, cover, shallow=False)):
        environment.expose(program)
