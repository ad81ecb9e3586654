"""All that one job or check has to itself: a turn, a worktree, ports, a log and a sandbox."""

from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from cyberined.model.ids import Oid, RunId
from cyberined.model.orders import Setup
from cyberined.model.trust import Trust
from cyberined.system.folders import remove_tree, state_home
from cyberined.system.locks import one_of
from cyberined.system.log import Log
from cyberined.text import duration, last_lines
from cyberined.workers.bench import LocalBench
from cyberined.workers.environment import keys_here, without_keys
from cyberined.workers.fence import fence
from cyberined.workers.included import copy_included, included_files
from cyberined.workers.isolation import isolated
from cyberined.workers.logs import new_log_path
from cyberined.workers.pool import SLOT_MARK, Pool, Slot
from cyberined.workers.ports import reserve_ports
from cyberined.workers.sandbox import Sandbox, sandbox_for
from cyberined.workers.warmth import Warmth


class SetupError(Exception):
    def __init__(self, problem: str, exit_code: int | None = None) -> None:
        super().__init__(problem)
        self.exit_code = exit_code


@dataclass
class Station:
    slot: Slot
    bare_bench: LocalBench
    """Without the fence and the sandbox: for what is the user's own, such as their hooks."""
    sandbox: Sandbox | None

    def __post_init__(self) -> None:
        self._fence: dict[str, str] = {}

    def bench(
        self, commands: Iterable[str], own_state: Sequence[Path] = (), *, read_only: bool = False
    ) -> LocalBench:
        env = {**self.bare_bench.env, **self._fence}
        around = self.sandbox and self.sandbox.around(
            self.slot, env, commands, own_state, read_only=read_only
        )
        return replace(self.bare_bench, env=env, sandbox=around or ())

    async def prepare(self, commit: Oid, setup: Setup | None) -> bool:
        """Make the worktree ready. Say whether it got anything but the commit's own files."""
        slot, bare = self.slot, self.bare_bench
        included = await included_files(slot.repo)
        warmth = await Warmth.of(slot, commit, setup, included)
        is_warm = await warmth.reset_worktree()
        copy_included(slot.worktree, included)
        bare.env = {**bare.env, **isolated(slot, bare.env)}
        self._fence = fence(slot.repo, slot.scratch, bare.env)
        if setup and is_warm:
            bare.log("setup is not run again, as its inputs are the same")
        elif setup:
            await self._set_up(setup)
            await warmth.note_what_setup_made()
        return bool(included or setup)

    async def _set_up(self, setup: Setup) -> None:
        self.bare_bench.log(f"$ {setup.command}")
        bench = self.bench([setup.command])
        try:
            code = await bench.execute(["sh", "-c", setup.command], timeout=setup.timeout)
        except TimeoutError:
            raise SetupError(f"setup did not end within {duration(setup.timeout)}") from None
        if code:
            said = last_lines(bench.last_output(), 15)
            raise SetupError(f"setup failed (exit {code}):\n{said}", code)


@dataclass(frozen=True)
class Stations:
    pool: Pool
    trust: Trust
    at_once: int
    owner: RunId

    @asynccontextmanager
    async def take(
        self, queue: str, run: RunId, step: str, timeout: float, lane: str | None = None
    ) -> AsyncIterator[Station]:
        """Agents and checks queue apart, so that finished work never waits behind new work."""
        sandbox = await sandbox_for(self.trust)
        async with (
            one_of(state_home() / queue, self.at_once) as turn,
            self.pool.borrow(size=self.at_once, lane=lane) as slot,
        ):
            if slot.scratch.exists():
                remove_tree(slot.scratch)
            slot.scratch.mkdir(mode=0o700)
            secrets = keys_here(self.trust).values()
            with (
                reserve_ports() as port,
                Log(new_log_path(slot.repo, self.owner, step), secrets) as log,
            ):
                env = without_keys(self.trust) | {"CYBERINE_RUN": run, "CYBERINE_PORT": str(port)}
                env[SLOT_MARK] = str(slot.folder)
                locks = [turn.fd, *slot.locks]
                bench = LocalBench(slot.worktree.path, slot.scratch, env, {}, log, timeout, locks)
                yield Station(slot, bench, sandbox)
