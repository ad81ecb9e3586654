"""Telling the user that a run has ended, waits for them, or has met a pause."""

import asyncio
import json
import re

from cyberined.config.files import read_user_settings
from cyberined.errors import CyberineError, TemporaryError
from cyberined.model.base import evolve, now
from cyberined.model.pause import Pause
from cyberined.model.settings import UserOnlySettings
from cyberined.redaction import REDACTED, Secrets
from cyberined.runs.chat_messages import Post, is_url, post_for
from cyberined.runs.journal import Journal
from cyberined.runs.reports import RunReport, report
from cyberined.system.process import Command, supervise
from cyberined.system.tasks import Backoff, retrying
from cyberined.text import last_lines, one_line
from cyberined.workspace.variables import without_keys

_TIMEOUT_SECONDS = 30
_CONNECT_SECONDS = 5
_MAX_TRIES = 4
_FIRST_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 0.5, 2
_MAX_STDERR_BYTES = 2**16
_PATH_OF_A_URL = re.compile(r"(://[^/\s]+/)[^\s'\"]+")
_TOKEN = re.compile(r"(?=[\w-]*\d)[\w-]{16,}")


async def notify(journal: Journal, pause: Pause | None = None) -> None:
    """Send the run's report to the user's `notify`. A failure is only a notice on the run."""
    try:
        user_only = read_user_settings().user_only
    except CyberineError:
        return  # the run's own reason says what is wrong with the file
    if not (setting := user_only.notify):
        return
    run = await report(journal)
    if pause:
        run = evolve(run, pause=pause, reason=str(pause))
    elif run.may_start_again:  # its backlog notifies the user if the item stays stopped
        return
    try:
        if is_url(setting):
            failure = await _post(post_for(setting, run, journal.repo.name))
        else:
            failure = await _run(setting, run, journal, user_only)
    except TimeoutError:
        failure = f"no answer within {_TIMEOUT_SECONDS} s"
    except ValueError:
        failure = "the setting is malformed"
    except OSError as error:
        failure = one_line(str(error))
    if failure:
        await journal.notice(f"notify failed: {failure}")


async def _run(
    script: str, run: RunReport, journal: Journal, user_only: UserOnlySettings
) -> str | None:
    """Run the command once, and say why if it fails."""
    stderr = bytearray()

    def keep_the_end(data: bytes) -> None:
        stderr.extend(data)
        del stderr[:-_MAX_STDERR_BYTES]

    body = json.dumps(run.to_json()).encode()
    command = Command(["sh", "-c", script], journal.repo.root, without_keys(user_only), body)
    code = await supervise(command, lambda _: None, keep_the_end, timeout=_TIMEOUT_SECONDS)
    if not code:
        return None
    # The notice is stored in git, and the command often holds a token or a secret URL.
    own = Secrets(_TOKEN.findall(script))
    own.add_file("notify", script)
    said = own.redact_text(journal.secrets.redact_text(stderr.decode(errors="replace")))
    said = one_line(last_lines(_PATH_OF_A_URL.sub(rf"\1{REDACTED.decode()}", said), 3), 400)
    return f"exit {code}: {said}" if said else f"exit {code}"


async def _post(post: Post) -> str | None:
    """Post with retries, and say why if that fails. The URL is left out, as it is often secret."""
    import httpx  # slow to import, and seldom needed

    from cyberined.forges.rest import named_wait

    limits = httpx.Timeout(None, connect=_CONNECT_SECONDS)
    try:
        client = httpx.AsyncClient(timeout=limits)
    except (ImportError, OSError, ValueError, httpx.InvalidURL) as error:
        return f"the environment's proxy or certificate settings cannot be used: {error}"

    async def attempt() -> str | None:
        try:
            reply = await client.post(post.url, content=post.body, headers=post.headers)
        except (httpx.NetworkError, httpx.TimeoutException, httpx.RemoteProtocolError) as error:
            raise TemporaryError(type(error).__name__) from None
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            return type(error).__name__
        status = f"HTTP {reply.status_code}"
        if reply.is_server_error or reply.status_code in (408, 429):
            asked = named_wait(reply.headers)
            raise TemporaryError(status, retry_at=now() + asked if asked else None)
        return None if reply.is_success else status

    backoff = Backoff(
        _TIMEOUT_SECONDS, _FIRST_PAUSE_SECONDS, _MAX_PAUSE_SECONDS, max_tries=_MAX_TRIES
    )
    try:
        async with asyncio.timeout(_TIMEOUT_SECONDS), client:
            return await retrying(attempt, TemporaryError, backoff)
    except TemporaryError as error:
        pause = round((error.retry_at - now()).total_seconds()) if error.retry_at else 0
        if pause >= _TIMEOUT_SECONDS:
            return f"{error}, and the server asks for a pause of {pause} s"
        return f"{error}, after {backoff.tries} tries" if backoff.tries > 1 else str(error)
