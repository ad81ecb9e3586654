"""Blocking work in threads, and retries."""

import asyncio
import threading
import time
from datetime import timedelta

import pytest

from cyberined.errors import TemporaryError
from cyberined.model.base import now
from cyberined.system.tasks import Backoff, in_thread, retrying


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


class Flaky:
    """Raises its errors one by one, and then succeeds."""

    def __init__(self, *errors: Exception) -> None:
        self.errors, self.calls = errors, 0
        self.reported: list[Exception] = []

    def retry(self, backoff: Backoff) -> str:
        on = (TemporaryError, OSError)
        return asyncio.run(retrying(self._attempt, on, backoff, report=self._report))

    async def _attempt(self) -> str:
        self.calls += 1
        if self.calls <= len(self.errors):
            raise self.errors[self.calls - 1]
        return "done"

    async def _report(self, error: Exception) -> None:
        self.reported.append(error)


@pytest.mark.parametrize("failures", [0, 1, 3])
def test_retries_end_with_a_success_and_report_only_the_first_error(failures):
    flaky = Flaky(*(OSError(number) for number in range(failures)))
    assert flaky.retry(Backoff(60, 0)) == "done"
    assert (flaky.calls, flaky.reported) == (failures + 1, list(flaky.errors[:1]))


def test_an_error_of_another_kind_is_not_retried():
    flaky = Flaky(ValueError("a bug"))
    with pytest.raises(ValueError, match="a bug"):
        flaky.retry(Backoff(60, 0))
    assert (flaky.calls, flaky.reported) == (1, [])


@pytest.mark.parametrize(("timeout", "max_tries", "calls"), [(0, None, 1), (60, 1, 1), (60, 3, 3)])
def test_the_last_error_is_raised_when_the_time_or_the_tries_end(timeout, max_tries, calls):
    flaky = Flaky(*(OSError(f"error {number}") for number in range(1, 9)))
    backoff = Backoff(timeout, 0, max_tries=max_tries)
    with pytest.raises(OSError, match=f"error {calls}"):
        flaky.retry(backoff)
    assert flaky.calls == backoff.tries == calls


def test_a_named_time_is_waited_for():
    began = time.monotonic()
    flaky = Flaky(TemporaryError("limit", retry_at=now() + timedelta(seconds=0.1)))
    assert flaky.retry(Backoff(60, 0)) == "done"
    assert time.monotonic() - began >= 0.09


@pytest.mark.parametrize(("timeout", "seconds"), [(60, 61), (0, -60)])
def test_a_named_time_does_not_move_the_deadline(timeout, seconds):
    flaky = Flaky(TemporaryError("limit", retry_at=now() + timedelta(seconds=seconds)))
    with pytest.raises(TemporaryError):
        flaky.retry(Backoff(timeout, 0))
    assert flaky.calls == 1
