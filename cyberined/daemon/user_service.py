"""Installing the daemon or a worker as the user's service: a systemd unit or a launchd agent."""

import os
import plistlib
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from cyberined.engines.settings_files import dotenv_variables
from cyberined.system import service_manager
from cyberined.system.files import config_home, write_atomically
from cyberined.system.process import Command, capture, module_command
from cyberined.system.tasks import Backoff
from cyberined.text import one_line

_STOP_SECONDS = 300
_KEYS_VARIABLE = "CYBERINE_ENVIRONMENT_FILE"
_KEYS_FILE = """\
# Variables for cyberine's services and their agents, one NAME=value a line. After a change:
#   {restart}
# DEEPSEEK_API_KEY=
# OPENROUTER_API_KEY=
"""


@dataclass(frozen=True)
class UserService(ABC):
    name: str
    program: Sequence[str]

    async def install(self) -> AsyncIterator[str]:
        keys = config_home() / "environment"
        if not keys.exists():
            restart = service_manager.restart_command(self.name)
            write_atomically(keys, _KEYS_FILE.format(restart=restart), mode=0o600)
        # A service starts with a bare PATH, and agents often lie in a version manager's directory.
        carried = ("PATH", "XDG_CONFIG_HOME", "XDG_STATE_HOME")
        env = {name: os.environ[name] for name in carried if name in os.environ}
        write_atomically(self._file, self._content(env, keys), mode=0o644)
        yield f"wrote {self._file}, with your present PATH"
        yield f"keys go into {keys}"
        yield await self._start()

    async def uninstall(self) -> AsyncIterator[str]:
        if not self._file.exists():
            yield "the service is not installed"
            return
        if error := await self._remove():
            yield f"not stopped ({error})"
        yield f"removed {self._file}; your keys and runs stay"

    @property
    def _file(self) -> Path:
        return service_manager.service_file(self.name)

    @abstractmethod
    def _content(self, env: dict[str, str], keys: Path) -> str | bytes: ...

    @abstractmethod
    async def _start(self) -> str:
        """Start or restart the service, and say how that went."""

    @abstractmethod
    async def _remove(self) -> str | None:
        """Stop the service and delete its file. Say why if it could not be stopped."""


class _SystemdUnit(UserService):
    def _content(self, env: dict[str, str], keys: Path) -> str:
        values = {
            "ExecStart": " ".join(_quoted(word.replace("$", "$$")) for word in self.program),
            "Environment": " ".join(_quoted(f"{name}={value}") for name, value in env.items()),
            "EnvironmentFile": f"-{keys}".replace("%", "%%"),
        }
        template = files("cyberined.daemon").joinpath("systemd", self._file.name)
        return re.sub(
            rf"(?m)^({'|'.join(values)})=.*",
            lambda key: f"{key[1]}={values[key[1]]}",
            template.read_text(encoding="utf-8"),
        )

    async def _start(self) -> str:
        for step in (("daemon-reload",), ("enable", self._file.name), ("restart", self._file.name)):
            if error := await _run("systemctl", "--user", *step):
                later = f"systemctl --user enable --now {self.name}"
                return f"not started ({error}); run `{later}` once you can"
        if await service_manager.lingers():
            return "started"
        return "started; run `loginctl enable-linger`, or it stops when you log out"

    async def _remove(self) -> str | None:
        error = await _run("systemctl", "--user", "disable", "--now", self._file.name)
        self._file.unlink()
        await _run("systemctl", "--user", "daemon-reload")
        return error


class _LaunchdAgent(UserService):
    def _content(self, env: dict[str, str], keys: Path) -> bytes:
        return plistlib.dumps(
            {
                "Label": self.name,
                "ProgramArguments": list(self.program),
                "EnvironmentVariables": {**env, _KEYS_VARIABLE: str(keys)},
                "RunAtLoad": True,
                "KeepAlive": {"SuccessfulExit": False},
                "ExitTimeOut": _STOP_SECONDS,
                "ProcessType": "Interactive",  # any other has its processor time and I/O limited
                "SoftResourceLimits": {"NumberOfFiles": 4096},  # the default is 256
                "StandardOutPath": str(self._log),
                "StandardErrorPath": str(self._log),
            }
        )

    async def _start(self) -> str:
        self._log.parent.mkdir(parents=True, exist_ok=True)
        domain = service_manager.launchd_domain()
        await _run("launchctl", "enable", self._target)
        if error := await self._stop() or await _run("launchctl", "bootstrap", domain, self._file):
            return f"not started ({error}); it starts when you next log in at the screen"
        return f"started; it runs while you are logged in, and logs to {self._log}"

    async def _remove(self) -> str | None:
        self._file.unlink()
        return await self._stop()

    async def _stop(self) -> str | None:
        """Unload the agent if it is loaded. `bootout` may return before it has ended."""
        await _run("launchctl", "bootout", self._target)
        retry = Backoff(_STOP_SECONDS, 0.05, 1)
        while await _run("launchctl", "print", self._target) is None:
            if not await retry.wait():
                return f"{self._target} is still running"
        return None

    @property
    def _target(self) -> str:
        return f"{service_manager.launchd_domain()}/{self.name}"

    @property
    def _log(self) -> Path:
        return Path.home() / "Library/Logs" / f"{self.name}.log"


def user_service(*, is_worker: bool) -> UserService:
    kind = _LaunchdAgent if service_manager.has_launchd() else _SystemdUnit
    if is_worker:
        return kind(service_manager.WORKER_UNIT, [*module_command("cyberined"), "worker"])
    return kind(service_manager.DAEMON_UNIT, module_command("cyberined.cli.daemon"))


def load_keys() -> None:
    """Under launchd, read the file of keys, as systemd does by itself."""
    if name := os.environ.pop(_KEYS_VARIABLE, ""):
        os.environ.update(dotenv_variables(Path(name)))


def _quoted(word: str) -> str:
    return '"' + re.sub(r'(["\\])', r"\\\1", word).replace("%", "%%") + '"'


async def _run(*words: str | Path) -> str | None:
    """Run a command of the service manager, and say why if it fails."""
    try:
        command = Command([*map(str, words)], Path.home(), os.environ)
        finished = await capture(command, timeout=_STOP_SECONDS + 60)
    except OSError as error:
        return f"{words[0]}: {error.strerror or 'no answer'}"
    if finished.code:
        return one_line(finished.stderr.decode(errors="replace")) or f"{words[0]} failed"
    return None
