"""Telling the user that a run has ended, or waits for them."""

import asyncio
import json

from cyberined.config.files import read_user_settings
from cyberined.errors import CyberineError
from cyberined.runs.journal import Journal
from cyberined.runs.reports import report
from cyberined.system.process import Command, supervise
from cyberined.workspace.variables import without_keys

_TIMEOUT_SECONDS = 30


async def notify(journal: Journal) -> None:
    """Send the run's report to the user's `notify`. A failure is only a notice on the run."""
    try:
        user_only = read_user_settings().user_only
    except CyberineError:
        return  # the run's own reason says what is wrong with the file
    if not user_only.notify:
        return
    body = json.dumps((await report(journal)).to_json()).encode()
    try:
        if user_only.notify.startswith(("http://", "https://")):
            failure = await _post(user_only.notify, body)
        else:
            command = Command(
                ["sh", "-c", user_only.notify], journal.repo.root, without_keys(user_only), body
            )
            code = await supervise(command, _discard, _discard, timeout=_TIMEOUT_SECONDS)
            failure = f"exit {code}" if code else None
    except TimeoutError:
        failure = f"no answer within {_TIMEOUT_SECONDS} s"
    if failure:
        await journal.notice(f"notify failed: {failure}")


async def _post(url: str, body: bytes) -> str | None:
    """Post the body, and say why if that fails. The URL is left out, as it is often a secret."""
    import httpx  # slow to import, and seldom needed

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
