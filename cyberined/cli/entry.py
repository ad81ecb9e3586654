"""The program's start. A bare `status` is asked for often, and need not wait for typer to load."""

import gc
import sys


def main() -> None:
    if sys.argv[1:] == ["status"] and sys.getfilesystemencoding() == "utf-8" and _quick_status():
        gc.freeze()  # a last collection on the way out would only cost time
        return
    from cyberined.cli.main import main as in_full

    in_full()


def _quick_status() -> bool:
    """False if anything is amiss, which the full program then explains."""
    import asyncio
    from pathlib import Path

    from cyberined.cli.views.status import RECENT_RUNS, status_text
    from cyberined.errors import CyberineError
    from cyberined.git.repository import Repository
    from cyberined.operations.listing import listing

    async def text() -> str:
        return status_text(await listing(await Repository.discover(Path.cwd()), RECENT_RUNS))

    try:
        print(asyncio.run(text()), flush=True)
    except (CyberineError, OSError):
        return False
    return True
