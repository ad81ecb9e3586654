"""The project's services, such as a database, which start afresh for a job and end with it."""

import asyncio
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from cyberined.model.settings import Service, port_variable
from cyberined.model.shell_scripts import SHELL_CANNOT_RUN, shell_command
from cyberined.sandbox.base import Session
from cyberined.sandbox.network import reserve_ports
from cyberined.system.files import remove_tree, state_home
from cyberined.system.locks import file_semaphore
from cyberined.system.log import Log
from cyberined.system.tasks import Backoff, all_of, awake_timeout, first_of, in_thread
from cyberined.text import duration, last_lines
from cyberined.workspace.environment import LocalEnvironment, SetupError

NewEnvironment = Callable[[Log, Path], LocalEnvironment]
"""Makes a service's environment from its log and its directory."""

_LIFETIME_SECONDS = 10**8  # the job's own deadlines end it
_LOG_LINES = 15


@dataclass
class _Running:
    environment: LocalEnvironment
    process: "asyncio.Task[int]"
    was_ready: bool = False
    probe_said: str = ""
    """The last line from its `ready` command."""

    def log_tail(self) -> str:
        return last_lines(self.environment.last_output(), _LOG_LINES) or "(it printed nothing)"


@dataclass
class Services:
    """One job's services. What they hold is released when `stack` is closed."""

    entries: Mapping[str, Service]
    session: Session
    log: Log
    stack: AsyncExitStack
    ports: dict[str, int] = field(default_factory=dict)
    locks: list[int] = field(default_factory=list)
    _running: dict[str, _Running] = field(default_factory=dict)

    async def take_ports(self, fixed: Sequence[int]) -> None:
        """Give each service its port. On the machine's network, wait until it is free."""
        if shared := next((port for port in fixed if fixed.count(port) > 1), None):
            raise SetupError(f"two services have the port {shared}; give each its own")
        for port in () if self.session.network.is_private else sorted(fixed):
            in_turn = file_semaphore(state_home() / "ports" / f"port {port}", 1)
            self.locks.append((await self.stack.enter_async_context(in_turn)).fd)
        for name, service in self.entries.items():
            if service.port == "any":
                self.ports[name] = self.stack.enter_context(reserve_ports())
            elif service.port:
                self.ports[name] = service.port
        if self.entries:
            self.stack.push_async_callback(self._stop)
        for name, port in self.ports.items():
            # That program would pass for the service, and the job would use the user's data.
            if await self.session.network.is_listening(port):
                raise SetupError(
                    f"the service {name} cannot start, as another program has its port, {port}. "
                    f'Stop that one; or set port = "any", and write ${port_variable(name)} for '
                    "the port in its command and in [env]; or see what `cyberine doctor` says "
                    "about a network of each job's own"
                )

    async def require_no_other_server(self, stray: Mapping[int, str]) -> None:
        """Raise if `[env]` leads past the services, to a server that may hold the user's data."""
        for port in stray.keys() - self.session.user_only.host_ports:
            if await self.session.network.is_listening(port):
                raise SetupError(
                    f"{self.describe_stray(stray[port], port)} A server of yours has that port; "
                    f"`host_ports = [{port}]` in your own cyberine.toml lets jobs change its data"
                )

    def describe_stray(self, variable: str, port: int) -> str:
        names = " or ".join(f"${port_variable(name)}" for name in self.ports)
        remedy = f": write {names} there" if names else ""
        return f"{variable} in [env] names the port {port}, which no service has{remedy}."

    def start(self, after: str, new_environment: NewEnvironment) -> None:
        """Start the services that wait for this stage of the preparation."""
        for name, service in self.entries.items():
            if service.after == after:
                self._start(name, service, new_environment)

    def _start(self, name: str, service: Service, new_environment: NewEnvironment) -> None:
        directory = self.session.spec.temporary / "services" / name
        (directory / "data").mkdir(mode=0o700, parents=True)
        path = self.log.path.with_suffix(f".{name}-service")
        self.log.write_line(f"starting the service {name}, whose log is {path}")
        environment = new_environment(Log(path, self.log.secrets), directory)
        environment.env = {**environment.env, "CYBERINE_SERVICE_DIR": str(directory / "data")}
        cwd = Path()
        if service.after == "checkout":
            # Files that a service writes here, such as dump.rdb, must not pass for the job's work.
            (cwd := directory / "project").mkdir()
            for entry in self.session.spec.worktree.iterdir():
                (cwd / entry.name).symlink_to(self.session.cwd / entry.name)
        # The shell stays, as many servers overwrite the variables by which strays are found.
        argv = ["sh", "-c", 'cd "$0" && "$@"; exit', str(cwd), *shell_command(service.command)]
        process = asyncio.create_task(environment.execute(argv, timeout=_LIFETIME_SECONDS))
        self._running[name] = _Running(environment, process)

    async def until_ready(self) -> None:
        """Wait until the started services are ready, or raise `SetupError` with one's log."""
        starting = (name for name, one in self._running.items() if not one.was_ready)
        await all_of(map(self._until_ready, starting))

    async def _until_ready(self, name: str) -> None:
        service, running = self.entries[name], self._running[name]
        with suppress(TimeoutError):
            async with awake_timeout(service.timeout):
                await first_of(self._poll(name), asyncio.wait([running.process]))
                running.was_ready = not running.process.done()
        if running.was_ready:
            return
        what, code = f"was not ready within {duration(service.timeout)} (its `timeout`)", None
        what += f" (`ready` says: {running.probe_said})" if running.probe_said else ""
        if running.process.done():
            code = running.process.result()
            what = f"failed (exit {code})" if code else "ended, but must stay in the foreground"
        if service.after == "checkout" and code in SHELL_CANNOT_RUN:
            what += ' (if `install` or `setup` makes its program, add after = "install" or "setup")'
        raise SetupError(f"the service {name} {what}:\n{running.log_tail()}")

    async def _poll(self, name: str) -> None:
        service, running = self.entries[name], self._running[name]
        retry = Backoff(_LIFETIME_SECONDS, 0.02, 0.1)
        while name in self.ports and not await self.session.network.is_listening(self.ports[name]):
            await retry.wait()
        retry = Backoff(_LIFETIME_SECONDS, 0.1, 1)
        # Not into the service's log, where its repeats would bury the service's own error.
        with Log(Path(os.devnull), self.log.secrets) as output:
            probe = replace(running.environment, output=output)
            while service.ready and await probe.execute(shell_command(service.ready)):
                running.probe_said = last_lines(probe.last_output(), 1)
                await retry.wait()

    def explain_failure(self) -> list[str]:
        return [
            f"The service {name} ended during the job: {last_lines(running.log_tail(), 1)}"
            for name, running in self._running.items()
            if running.process.done() and running.was_ready
        ]

    async def _stop(self) -> None:
        for running in self._running.values():
            running.process.cancel()
        processes = (one.process for one in self._running.values())
        await asyncio.gather(*processes, return_exceptions=True)
        for running in self._running.values():
            running.environment.output.close()
        await in_thread(remove_tree, self.session.spec.temporary / "services")
