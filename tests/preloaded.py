"""What the fork server does once, so that no forked process has to."""

import gc
import io
import re
from contextlib import redirect_stdout
from importlib import import_module
from pkgutil import walk_packages

import cyberined
from cyberined.cli.main import build
from cyberined.engines.providers import ENDPOINT_VARIABLES
from cyberined.engines.registry import agent_settings
from cyberined.model.base import FrozenModel
from cyberined.model.commit_message import fallbacks
from cyberined.model.protection import Protection
from cyberined.prompts import _templates
from cyberined.redaction import is_credential
from cyberined.secret_formats import starts_as_token

# These run when imported, or take longer to import than they save the few tests that use them.
_LEFT_OUT = re.compile(r"cyberined\.(__main__|web|engines\.acp_client)")
_IMPORTED_ON_USE = (
    *(
        "concurrent.futures.thread",
        "encodings.utf_8_sig",
        "importlib.readers",
    ),
    *("genai_prices", "junitparser", "markdown_it", "psutil", "ruamel.yaml", "watchfiles"),
    *("anyio._backends._asyncio", "httpcore"),
)

for module in walk_packages(cyberined.__path__, "cyberined."):
    if not _LEFT_OUT.match(module.name):
        vars(import_module(module.name))  # which runs one that was imported lazily
for name in _IMPORTED_ON_USE:
    import_module(name)
agent_settings()
# Each run would compile these long patterns.
re.compile(ENDPOINT_VARIABLES)
starts_as_token(b"")
Protection.of([], {}).covers("file")
is_credential("NAME", "value")
fallbacks("Task")
with redirect_stdout(io.StringIO()):  # typer imports more as it parses
    build()(["run", "--help"], standalone_mode=False)

models = [FrozenModel]
for model in models:
    models += model.__subclasses__()
    model.model_rebuild()
for name in _templates().list_templates(extensions=["md"]):
    _templates().get_template(name)
gc.freeze()
