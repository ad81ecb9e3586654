"""Finding, in few checks, how many parts it takes to fail."""

from collections.abc import Awaitable, Callable


async def first_failing(failing: int, fails: Callable[[int], Awaitable[bool]]) -> int:
    """The least count that fails. None at all is taken to pass, and `failing` to fail."""
    passing = 0
    while failing - passing > 1:
        middle = (passing + failing) // 2
        passing, failing = (passing, middle) if await fails(middle) else (middle, failing)
    return failing
