"""Printing a run's logs as a conversation: the user's words, and each step's lines."""

import json
from collections.abc import Iterable

from cyberined.api import phrases
from cyberined.api.client import Client, Part, RunReport
from cyberined.cli.output import print_err, print_out
from cyberined.text import duration, plain

_USER = "(you)"


async def print_logs(
    client: Client, run: RunReport, *, follow: bool, raw: bool, as_json: bool
) -> None:
    def print_lines(step: str, lines: Iterable[str]) -> None:
        for_json = (json.dumps({"step": step, "line": line}) for line in lines)
        print_out("\n".join(for_json if as_json else (f"{step} | {line}" for line in lines)))

    announced: set[object] = set()
    parts: list[Part] = []

    async def announce_up_to(step: str | None) -> None:
        """Print the messages and the agents' headings that come before a step's lines."""
        if raw or step in announced:
            return
        if follow or not parts:
            parts[:] = await client.conversation(run.id)
        end = next((at + 1 for at, part in enumerate(parts) if part.step == step), 0)
        for part in parts[:end] if step else parts:
            if (key := (part.instruction.id,) if part.instruction else part.step) in announced:
                continue
            announced.add(key)
            if part.instruction:
                print_lines(_USER, plain(part.instruction.text).splitlines())
            elif part.kind == "agent" and not as_json:
                print_lines(part.step, [plain(_heading(part))])
        announced.add(step)

    step = None
    if run.is_backlog:
        print_err("These are the logs of its order and its closing review. Each item has its own.")
    async for step, lines in client.logs(run.id, follow=follow, raw=raw):
        await announce_up_to(step)
        print_lines(step, lines)
    await announce_up_to(None)
    if step is None:
        print_err(f"There are no logs of {run.id}. See `cyberine show {run.id}`.")


def _heading(part: Part) -> str:
    spent = [duration(part.job.seconds)] if part.job else []
    if part.job and part.job.usage.cost_usd is not None:
        spent.append(phrases.cost(part.job.usage))
    return f"== {part.title}" + (f" ({', '.join(spent)})" if spent else "")
