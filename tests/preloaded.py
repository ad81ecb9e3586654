"""What the process that `forked` forks from does once."""

import gc
import io
from contextlib import redirect_stdout
from importlib import import_module

from cyberined.cli.main import build
from cyberined.engines.registry import agent_settings
from cyberined.model.base import FrozenModel
from cyberined.prompts import _templates

for name in ("cli.daemon", "cli.foreground", "cli.views.run_detail", "cli.views.run_list"):
    vars(import_module(f"cyberined.{name}"))
for name in ("commands", "doctor", "installation", "intake", "maintenance", "remote", "results"):
    vars(import_module(f"cyberined.api.{name}"))
agent_settings()
for name in ("cyberined.git.store_pygit2", "tests.forked", "psutil", "concurrent.futures.thread"):
    import_module(name)
for name in ("markdown_it", "importlib.readers", "encodings.utf_8_sig"):
    import_module(name)
with redirect_stdout(io.StringIO()):  # typer imports more as it parses
    build()(["run", "--help"], standalone_mode=False)

models = [FrozenModel]
for model in models:
    models += model.__subclasses__()
    model.model_rebuild()
for name in _templates().list_templates(extensions=["md"]):
    _templates().get_template(name)
gc.freeze()
