"""Telling the user's `notify` command or webhook that a run has come to rest."""

import asyncio
import json

from cyberined.config.files import read_user_settings
from cyberined.errors import CyberineError
from cyberined.operations.report import full_report
from cyberined.runs.journal import Journal
from cyberined.system.process import Command, supervise
from cyberined.workers.environment import without_keys

_TIMEOUT_SECONDS = 30


async def notify(journal: Journal) -> None:
    """A failure becomes a notice on the run, and changes nothing else."""
    try:
        trust = read_user_settings().trust
    except CyberineError:
        return  # the run's own reason says what is wrong with the file
    if not trust.notify:
        return
    body = json.dumps(await full_report(journal)).encode()
    try:
        if trust.notify.startswith(("http://", "https://")):
            trouble = await _post(trust.notify, body)
        else:
            command = Command(
                ["sh", "-c", trust.notify], journal.repo.root, without_keys(trust), body
            )
            code = await supervise(command, _discard, _discard, timeout=_TIMEOUT_SECONDS)
            trouble = f"exit {code}" if code else None
    except TimeoutError:
        trouble = f"no answer within {_TIMEOUT_SECONDS} s"
    if trouble:
        await journal.notice(f"notify failed: {trouble}")


async def _post(url: str, body: bytes) -> str | None:
    """Why it failed, without the URL: that is often a secret, and the run's record is not."""
    import httpx

    try:
        async with asyncio.timeout(_TIMEOUT_SECONDS), httpx.AsyncClient(timeout=None) as client:
            reply = await client.post(
                url, content=body, headers={"Content-Type": "application/json"}
            )
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        return type(error).__name__
    return None if reply.is_success else f"HTTP {reply.status_code}"


def _discard(_: bytes) -> None:
    pass
