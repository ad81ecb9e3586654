"""Commands for getting started."""

from typing import Annotated

from typer import Option

from cyberined.cli.output import say
from cyberined.cli.wiring import repository


async def init() -> None:
    """Set this repository up. Safe to repeat."""
    from cyberined.operations.initialisation import initialise

    async for line in initialise(await repository()):
        say(line)


async def demo(
    mode: Annotated[
        str | None, Option("--mode", metavar="MODE", help="Show only this mode.")
    ] = None,
    fleet: Annotated[
        str | None, Option(metavar="A,B", help="Use real agents, which costs money.")
    ] = None,
) -> int:
    """Watch real runs on a small sample repository. Needs no agent and no key."""
    from cyberined.cli.demo.tour import tour

    return await tour(mode, fleet)
