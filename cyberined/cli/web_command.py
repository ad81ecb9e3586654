"""The command that serves the web page."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Option

from cyberined.cli.output import print_err, print_out
from cyberined.errors import UsageError


async def web(
    port: Annotated[
        int, Option(metavar="N", min=0, max=65535, help="Default: a free one.", show_default=False)
    ] = 0,
) -> None:
    """Serve a page on which to start, follow and review the runs of all your repositories."""
    if not (find_spec("starlette") and find_spec("uvicorn")):
        raise UsageError(
            "the web page needs the extra `web`, which is not installed",
            hint="In cyberine's source directory, run `pip install '.[web]'`.",
        )
    from cyberined.web.server import serve

    await serve(Path.cwd(), port, show_link=print_out, tell=print_err)
