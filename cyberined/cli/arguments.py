"""The arguments that several commands share."""

from enum import StrEnum
from typing import Annotated

from typer import Argument, Option

import cyberined
from cyberined.errors import CyberineError


async def open_client(run: str | None = None) -> "cyberined.Client":
    """Open the current directory's repository, and fetch the run if only a remote has it."""
    client = await cyberined.Client.open()
    if run is not None:
        await client.fetch_if_unknown(run)
    return client


def _complete_id(start: str) -> list[str]:
    import asyncio  # `--help` does not need it

    async def run_ids() -> list[str]:
        return await (await open_client()).run_ids()

    try:
        return [run_id for run_id in asyncio.run(run_ids()) if run_id.startswith(start)]
    except CyberineError:
        return []


class _Action(StrEnum):
    INSTALL = "install"
    UNINSTALL = "uninstall"


_ID_HELP = "A run's id, or any unique start of it."
Id = Annotated[str, Argument(metavar="ID", help=_ID_HELP, autocompletion=_complete_id)]
Ids = Annotated[list[str], Argument(metavar="ID...", help=_ID_HELP, autocompletion=_complete_id)]
OptionalId = Annotated[
    str | None,
    Argument(metavar="[ID]", help=f"{_ID_HELP} Default: the latest.", autocompletion=_complete_id),
]
Name = Annotated[str, Argument(metavar="NAME", help="A candidate, as `show` lists it.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
InBackground = Annotated[bool, Option("--bg", help="Leave it to the daemon; print the id.")]
InstallOrUninstall = Annotated[_Action, Argument(metavar="install|uninstall", case_sensitive=False)]
Text = str | None
