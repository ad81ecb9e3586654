"""Which sandbox jobs get on this machine."""

import shutil
import sys

from cyberined.errors import UsageError
from cyberined.model.settings import UserOnlySettings
from cyberined.sandbox.base import Sandbox
from cyberined.sandbox.bubblewrap import try_bubblewrap
from cyberined.sandbox.none import NoSandbox


async def find_sandbox(user_only: UserOnlySettings) -> Sandbox:
    if user_only.sandbox == "off":
        remedy = 'Set sandbox = "auto" in your own cyberine.toml.'
        return NoSandbox(user_only, 'it is set to "off"', remedy)
    if sys.platform != "linux":
        remedy = "To confine jobs, run cyberine or its workers in a Linux virtual machine."
        return NoSandbox(user_only, "it needs Linux", remedy)
    if program := shutil.which("bwrap"):
        return await try_bubblewrap(program, user_only)
    remedy = "Install bubblewrap, and passt for a network of each job's own."
    return NoSandbox(user_only, "bubblewrap (bwrap) is not installed", remedy)


async def sandbox_for(user_only: UserOnlySettings) -> Sandbox:
    """Return the sandbox that jobs get here. Raise if one is required and there is none."""
    found = await find_sandbox(user_only)
    if isinstance(found, NoSandbox) and user_only.sandbox == "required":
        raise UsageError(
            f"the sandbox is required, but {found.cause}",
            hint=f'{found.remedy} Or set sandbox = "auto" in your own cyberine.toml.',
        )
    return found
