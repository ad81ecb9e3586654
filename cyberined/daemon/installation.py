"""The daemon as a systemd user service."""

import os
import re
from collections.abc import AsyncIterator
from importlib.resources import files
from pathlib import Path

from cyberined.system.folders import config_home, write_atomically
from cyberined.system.process import Command, capture, own_module
from cyberined.text import one_line

_UNIT = "cyberined.service"
_KEYS_FILE = """\
# Variables for the daemon and its agents, one NAME=value a line. Restart it after a change:
#   systemctl --user restart cyberined
# DEEPSEEK_API_KEY=
# OPENROUTER_API_KEY=
"""


async def install() -> AsyncIterator[str]:
    keys = config_home() / "environment"
    if not keys.exists():
        keys.parent.mkdir(parents=True, exist_ok=True)
        keys.touch(mode=0o600)
        keys.write_text(_KEYS_FILE, encoding="utf-8")
    write_atomically(_unit_file(), _unit(keys))
    yield f"wrote {_unit_file()}, with your present PATH"
    yield f"keys go into {keys}"
    steps = (("daemon-reload",), ("enable", _UNIT), ("restart", _UNIT))
    if trouble := await _systemctl(*steps):
        yield f"not started ({trouble}); run `systemctl --user enable --now cyberined` once you can"
    else:
        yield "started; `loginctl enable-linger` keeps it running after you log out"


async def uninstall() -> AsyncIterator[str]:
    if not _unit_file().exists():
        yield "the service is not installed"
        return
    if trouble := await _systemctl(("disable", "--now", _UNIT)):
        yield f"not stopped ({trouble})"
    _unit_file().unlink()
    await _systemctl(("daemon-reload",))
    yield f"removed {_unit_file()}; your keys and runs stay"


def _unit_file() -> Path:
    return config_home().parent / "systemd" / "user" / _UNIT


def _unit(keys: Path) -> str:
    # A service starts with a bare PATH, and agents often lie in a version manager's folder.
    carried = ("PATH", "XDG_CONFIG_HOME", "XDG_STATE_HOME")
    program = (_quoted(word.replace("$", "$$")) for word in own_module("cyberined.cli.daemon"))
    values = {
        "ExecStart": " ".join(program),
        "Environment": " ".join(
            _quoted(f"{n}={os.environ[n]}") for n in carried if n in os.environ
        ),
        "EnvironmentFile": f"-{keys}".replace("%", "%%"),
    }
    template = files("cyberined.daemon").joinpath("systemd", _UNIT).read_text(encoding="utf-8")
    return re.sub(
        rf"(?m)^({'|'.join(values)})=.*", lambda key: f"{key[1]}={values[key[1]]}", template
    )


def _quoted(word: str) -> str:
    return '"' + re.sub(r'(["\\])', r"\\\1", word).replace("%", "%%") + '"'


async def _systemctl(*steps: tuple[str, ...]) -> str | None:
    """Why it did not work."""
    for step in steps:
        command = Command(["systemctl", "--user", *step], Path.home(), os.environ)
        try:
            finished = await capture(command, timeout=360)
        except OSError as error:
            return f"systemctl: {error.strerror or 'no answer'}"
        if finished.code:
            return one_line(finished.stderr.decode(errors="replace"))
    return None
