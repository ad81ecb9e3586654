"""One agent's turn in a prepared worktree."""

import asyncio
from pathlib import Path

from cyberined.engines.base import Assignment, Engine, EngineError
from cyberined.git.private import PrivateRepository
from cyberined.model.engine import MAX_ANSWER_BYTES, Failure
from cyberined.model.ids import Oid
from cyberined.model.orders import JobOrder
from cyberined.system.clock import awake_timeout
from cyberined.system.tasks import first_of
from cyberined.text import duration
from cyberined.workers.bench import LocalBench

_COMMIT_POLL_SECONDS = 0.2


def prompt_file(scratch: Path) -> Path:
    return scratch / "prompt.md"


async def run_agent(
    engine: Engine, order: JobOrder, bench: LocalBench, private: PrivateRepository
) -> tuple[str, Failure | None]:
    """The answer, or why there is none. Nothing of the agent is running afterwards."""
    assignment = _hand_over(order, bench.scratch)
    endings = [engine.work(assignment, bench)]
    on_commit = order.command and order.command.settles_on == "commit" and not order.read_only
    if on_commit:
        endings.append(_first_commit(private, start := await private.head()))
    try:
        async with awake_timeout(order.timeout):
            answer = await first_of(*endings)
    except TimeoutError:
        if on_commit and await private.head() not in (start, None):
            return "", None  # it committed in time, while the driver was suspended
        return "", Failure(kind="timeout", detail=f"stopped after {duration(order.timeout)}")
    except EngineError as error:
        return "", error.failure.model_copy(update={"detail": bench.redact(error.failure.detail)})
    if len(answer.encode(errors="replace")) > MAX_ANSWER_BYTES:
        return "", Failure(kind="other", detail="its answer is over the limit of 4 MiB")
    return bench.redact(answer), None


def _hand_over(order: JobOrder, scratch: Path) -> Assignment:
    text = order.prompt.text
    if order.prompt.attachments:
        folder = scratch / "attachments"
        folder.mkdir()
        text += "\n# Attached files\n\n"
        for name, content in order.prompt.attachments.items():
            (folder / name).write_text(content, encoding="utf-8")
            text += f"- {name}: {folder / name}\n"
    prompt_file(scratch).write_text(text, encoding="utf-8")
    return Assignment(text, prompt_file(scratch), order.read_only, order.prompt.answer_schema)


async def _first_commit(private: PrivateRepository, start: Oid | None) -> str:
    while await private.head() in (start, None):
        await asyncio.sleep(_COMMIT_POLL_SECONDS)
    return ""
