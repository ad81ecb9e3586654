"""Finding in few checks which chunk, or which landing of a batch, breaks the check."""

from collections.abc import Awaitable, Callable, Sequence

from cyberined.judging.baseline import run_check
from cyberined.model.steps import ChunkResult
from cyberined.runs.context import RunContext


async def first_failing(failing: int, fails: Callable[[int], Awaitable[bool]]) -> int:
    """Find the least count that fails, given that 0 passes and that `failing` fails."""
    passing = 0
    while failing - passing > 1:
        middle = (passing + failing) // 2
        passing, failing = (passing, middle) if await fails(middle) else (middle, failing)
    return failing


class _CannotTellError(Exception):
    pass


async def find_breaking_chunks(ctx: RunContext, chunks: Sequence[ChunkResult]) -> str | None:
    """Say which chunks break the check. `chunks` must have prerequisites first."""
    done = [chunk for chunk in chunks if chunk.commit]

    async def fails(some: Sequence[ChunkResult]) -> bool:
        commits = [ctx.config.start, *(chunk.commit for chunk in some if chunk.commit)]
        merge = await ctx.steps.merge("part", commits, "Merge some of the chunks\n")
        check = None if merge.conflicts else await run_check(ctx, "check-part", merge.commit)
        if check is None:
            raise _CannotTellError
        return not check.ok

    try:
        if len(done) < 2 or await fails([]):
            return None  # a check that fails without any of them cannot be run on a part
        last = await first_failing(len(done), lambda count: fails(done[:count]))
        breaker = done[last - 1]
        if await fails([breaker]):
            return f"chunk {breaker.id} fails the check by itself, with only what it builds on"
        first = await first_failing(last - 1, lambda count: fails([*done[:count], breaker]))
        if not await fails([done[first - 1], breaker]):
            return f"the check passes until chunk {breaker.id} joins the chunks before it"
    except _CannotTellError:
        return None
    return (
        f"chunks {done[first - 1].id} and {breaker.id} pass the check apart, and fail it together"
    )
