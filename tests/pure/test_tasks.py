"""Blocking work in threads."""

import asyncio
import threading

import pytest

from cyberined.system.tasks import in_thread


def test_a_cancelled_caller_waits_for_its_thread():
    may_end = threading.Event()

    async def story():
        caller = asyncio.create_task(in_thread(may_end.wait, 60))
        await asyncio.sleep(0)
        caller.cancel()
        ended, _ = await asyncio.wait([caller], timeout=0.1)
        may_end.set()
        assert not ended
        with pytest.raises(asyncio.CancelledError):
            await caller

    asyncio.run(story())
