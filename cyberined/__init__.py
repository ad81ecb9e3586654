"""cyberine: hand a task to coding agents, and get back a checked merge.

`Client` is the entry point for scripts; docs/api.md describes it. The names here are imported on
first use, because short-lived helper processes import this package too.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cyberined.api.client import Client as Client
    from cyberined.api.commands import Cancel as Cancel
    from cyberined.api.commands import Judge as Judge
    from cyberined.api.commands import Land as Land
    from cyberined.api.commands import Pick as Pick
    from cyberined.api.commands import Resume as Resume
    from cyberined.api.commands import RunChangedError as RunChangedError
    from cyberined.api.commands import Synthesize as Synthesize
    from cyberined.api.commands import Tell as Tell
    from cyberined.api.commands import Undo as Undo
    from cyberined.errors import CyberineError as CyberineError
    from cyberined.errors import UsageError as UsageError
    from cyberined.model.request import Request as Request
    from cyberined.runs.reports import RunReport as RunReport
    from cyberined.runs.reports import RunSummary as RunSummary
else:

    def __getattr__(name: str) -> object:
        modules = ("errors", "api.client", "api.commands") if name[:1].isupper() else ()
        for module in modules:
            if found := getattr(import_module(f"{__name__}.{module}"), name, None):
                return found
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
