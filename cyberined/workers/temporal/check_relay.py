"""Carrying `cyberine check` from a job on a worker to its driver, and the reply back.

The worker pushes the job's files to a new ref, and names that in its heartbeats. The driver moves
the ref twice: at once, to show that it is there, and again with the reply. The check itself is a
step like any other, and never waits for a job's slot, as workers count checks apart.
"""

import asyncio
import secrets
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn

from cyberined.errors import CyberineError
from cyberined.git.remote import RefUpdate, RetryingRemote
from cyberined.model.check_reply import Checker, CheckReply
from cyberined.model.names import CHECK_REQUESTS, Oid
from cyberined.system.tasks import first_of
from cyberined.workers.temporal.protocol import (
    CheckRequest,
    CheckResponse,
    read_message,
    write_message,
)

_POLL_SECONDS = 0.5


@dataclass
class CheckSender:
    """The worker's side."""

    git_remote: RetryingRemote
    timeout: float
    """How long the driver may take to show that it is there. A job goes on without one."""
    request: CheckRequest | None = None

    async def ask(self, commit: Oid) -> CheckReply:
        request = CheckRequest(id=secrets.token_hex(8), commit=commit)
        await self.git_remote.transfer_lfs_files("push", commit)
        try:
            await self.git_remote.put(CHECK_REQUESTS + request.id, commit)
            self.request = request
            return await self._reply_to(request)
        finally:
            self.request = None
            await _withdraw(self.git_remote, request)

    async def _reply_to(self, request: CheckRequest) -> CheckReply:
        ref, seen = CHECK_REQUESTS + request.id, request.commit
        deadline = time.monotonic() + self.timeout
        while seen != request.commit or time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
            if (tip := (await self.git_remote.refs(ref)).get(ref)) is None:
                break
            if tip != seen:
                await self.git_remote.fetch(ref)
                seen = tip
                with suppress(CyberineError):  # the ref has moved again before it was fetched
                    response = await read_message(self.git_remote.repo.store, CheckResponse, tip)
                    if response.reply:
                        return response.reply
        return CheckReply.refusal("the run's driver, on another machine, does not answer")


class CheckReceiver:
    """The driver's side, for one job."""

    def __init__(self, git_remote: RetryingRemote, checker: Checker) -> None:
        self._git_remote, self._checker = git_remote, checker
        self._latest: CheckRequest | None = None
        self._has_changed = asyncio.Event()

    def on_request(self, request: CheckRequest | None) -> None:
        """Take note of what the job's latest heartbeat asks for."""
        if request != self._latest:
            self._latest = request
            self._has_changed.set()

    async def serve(self) -> NoReturn:
        while True:
            await self._has_changed.wait()
            self._has_changed.clear()
            if request := self._latest:
                try:
                    await first_of(self._answer(request), self._has_changed.wait())
                except CyberineError:  # the worker then tells the agent that there is no answer
                    await _withdraw(self._git_remote, request)

    async def _answer(self, request: CheckRequest) -> bool:
        git_remote, ref = self._git_remote, CHECK_REQUESTS + request.id
        # An earlier driver may have moved it already.
        if (tip := (await git_remote.refs(ref)).get(ref)) is None:
            return False

        async def move(old: Oid, reply: CheckReply | None) -> Oid:
            response = CheckResponse(commit=request.commit, reply=reply)
            new = await write_message(git_remote.repo.store, response, "Reply to `cyberine check`")
            await git_remote.swap({ref: RefUpdate(old, new)})
            return new

        await git_remote.fetch(ref)
        tip = await move(tip, None)
        await git_remote.transfer_lfs_files("fetch", request.commit)
        return bool(await move(tip, await self._checker(request.commit)))


async def _withdraw(git_remote: RetryingRemote, request: CheckRequest) -> None:
    with suppress(CyberineError):
        await git_remote.delete(CHECK_REQUESTS + request.id)
