"""Running under systemd: installing the units, signals and readiness notification."""

import asyncio
import logging
import os
import re
import signal
import socket
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from cyberined.system.files import config_home, write_atomically
from cyberined.system.process import Command, capture, module_command
from cyberined.system.systemd import DAEMON_UNIT, WORKER_UNIT, lingers, user_unit_file
from cyberined.system.tasks import first_of
from cyberined.text import one_line

_log = logging.getLogger(__name__)
_KEYS_FILE = """\
# Variables for cyberine's services and their agents, one NAME=value a line. After a change:
#   systemctl --user try-restart cyberined cyberine-worker
# DEEPSEEK_API_KEY=
# OPENROUTER_API_KEY=
"""


async def supervised(service: Coroutine[Any, Any, object]) -> None:
    stop, notifier = asyncio.Event(), _Notifier()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)

    async def stopped() -> None:
        await stop.wait()
        notifier.send("STOPPING=1")
        _log.info("stopping")

    notifier.send("READY=1")
    await first_of(service, stopped(), notifier.ping_watchdog())


class _Notifier:
    def __init__(self) -> None:
        # Taken out of the environment, so that no agent or check speaks for the daemon.
        self._address = os.environ.pop("NOTIFY_SOCKET", "")
        self._watchdog_seconds = int(os.environ.pop("WATCHDOG_USEC", "0")) / 1e6
        os.environ.pop("WATCHDOG_PID", None)

    def send(self, state: str) -> None:
        if self._address:
            abstract = self._address.startswith("@")
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
                channel.setblocking(False)
                channel.sendto(
                    state.encode(), f"\0{self._address[1:]}" if abstract else self._address
                )

    async def ping_watchdog(self) -> None:
        """Ping from the event loop, so that systemd notices if that hangs."""
        while self._watchdog_seconds:
            self.send("WATCHDOG=1")
            await asyncio.sleep(self._watchdog_seconds / 3)
        await asyncio.Event().wait()


@dataclass(frozen=True)
class Unit:
    name: str
    program: Sequence[str]

    async def install(self) -> AsyncIterator[str]:
        keys = config_home() / "environment"
        if not keys.exists():
            keys.parent.mkdir(parents=True, exist_ok=True)
            keys.touch(mode=0o600)
            keys.write_text(_KEYS_FILE, encoding="utf-8")
        write_atomically(self._file, self._text(keys))
        yield f"wrote {self._file}, with your present PATH"
        yield f"keys go into {keys}"
        steps = (("daemon-reload",), ("enable", self._file.name), ("restart", self._file.name))
        if error := await _systemctl(*steps):
            later = f"systemctl --user enable --now {self.name}"
            yield f"not started ({error}); run `{later}` once you can"
        elif await lingers():
            yield "started"
        else:
            yield "started; run `loginctl enable-linger`, or it stops when you log out"

    async def uninstall(self) -> AsyncIterator[str]:
        if not self._file.exists():
            yield "the service is not installed"
            return
        if error := await _systemctl(("disable", "--now", self._file.name)):
            yield f"not stopped ({error})"
        self._file.unlink()
        await _systemctl(("daemon-reload",))
        yield f"removed {self._file}; your keys and runs stay"

    @property
    def _file(self) -> Path:
        return user_unit_file(self.name)

    def _text(self, keys: Path) -> str:
        # A service starts with a bare PATH, and agents often lie in a version manager's directory.
        carried = ("PATH", "XDG_CONFIG_HOME", "XDG_STATE_HOME")
        values = {
            "ExecStart": " ".join(_quoted(word.replace("$", "$$")) for word in self.program),
            "Environment": " ".join(
                _quoted(f"{n}={os.environ[n]}") for n in carried if n in os.environ
            ),
            "EnvironmentFile": f"-{keys}".replace("%", "%%"),
        }
        template = files("cyberined.daemon").joinpath("systemd", self._file.name)
        return re.sub(
            rf"(?m)^({'|'.join(values)})=.*",
            lambda key: f"{key[1]}={values[key[1]]}",
            template.read_text(encoding="utf-8"),
        )


DAEMON = Unit(DAEMON_UNIT, module_command("cyberined.cli.daemon"))
WORKER = Unit(WORKER_UNIT, [*module_command("cyberined"), "worker"])


def _quoted(word: str) -> str:
    return '"' + re.sub(r'(["\\])', r"\\\1", word).replace("%", "%%") + '"'


async def _systemctl(*steps: tuple[str, ...]) -> str | None:
    """Run systemctl once for each step, and say why if one fails."""
    for step in steps:
        command = Command(["systemctl", "--user", *step], Path.home(), os.environ)
        try:
            finished = await capture(command, timeout=360)
        except OSError as error:
            return f"systemctl: {error.strerror or 'no answer'}"
        if finished.code:
            return one_line(finished.stderr.decode(errors="replace"))
    return None
