"""The interface of a sandbox. Each job has one session, and its programs run in views of that.

The classes here confine nothing, so an implementation overrides only what it does differently.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, NamedTuple, Self

from cyberined.engines.base import EngineState
from cyberined.git.private_repository import PrivateRepository
from cyberined.git.worktree import Worktree
from cyberined.model.settings import UserOnlySettings
from cyberined.sandbox.borrowed import Borrowed
from cyberined.sandbox.home import Home, Stage
from cyberined.sandbox.network import Network
from cyberined.sandbox.space import Space
from cyberined.system.files import remove_tree
from cyberined.system.process import Command
from cyberined.system.tasks import in_thread
from cyberined.system.terminal import run_for_user


class JobRepository(NamedTuple):
    worktree: Worktree
    private: PrivateRepository


@dataclass(frozen=True)
class SessionSpec:
    directory: Path
    """The directory that holds the job's `scratch` directory and the layers of its home."""
    repository: JobRepository | None
    """None for a program that needs no project, such as the probe of an engine."""
    is_check: bool = False

    @property
    def scratch(self) -> Path:
        return self.directory / "scratch"

    @property
    def files(self) -> Path:
        """The directory for files that cyberine and the job's programs exchange."""
        return self.scratch / "files"

    @property
    def build(self) -> Path:
        """The directory for what tools would build outside the worktree."""
        return self.scratch / "build"

    @property
    def temporary(self) -> Path:
        """The directory for all that is of no use once the job has ended, such as its /tmp."""
        return self.scratch / "temporary"

    @property
    def worktree(self) -> Path:
        return self.repository.worktree.path if self.repository else self.files

    def home(self, *, overlays: bool) -> Home:
        shared = self.repository.worktree.repo.state_dir if self.repository else self.directory
        layers = self.directory / "home"
        # Not `downloads` itself, in which an earlier release may have left whole environments.
        return Home(layers, shared / "downloads/v2", layers / "job", overlays)


@dataclass(frozen=True)
class ViewSpec:
    """How the programs in one view differ from the job's others."""

    borrowed: Sequence[Borrowed] | None = None
    """What the programs get of the user's checkout. None means all that the session has found."""
    engine: EngineState = field(default_factory=EngineState)
    read_only: bool = False
    stage: Stage | None = None
    """The layer of the home that keeps the programs' writes."""
    needs_outside: bool = False
    """Whether the programs use the machine's network if the job's own has no way out."""
    service_directory: Path | None = None
    """For a service, the directory for its own files."""


@dataclass
class View:
    """What some of a job's programs see."""

    confines: ClassVar[bool] = False
    cwd: Path
    """Where the programs see the worktree."""

    @asynccontextmanager
    async def wrapping(
        self, env: Mapping[str, str], exposed: Iterable[Path] = ()
    ) -> AsyncIterator[list[str]]:
        """Yield the arguments that go before a command, for as long as that runs."""
        yield []

    def mount(self, directory: Path, place: Path) -> Path:
        """Show a directory at `place`, and return where cyberine finds what is written there."""
        return place.resolve()

    def unmount(self) -> None:
        """Undo every call of `mount`."""

    def keep_home_writes(self) -> None:
        """Keep what later programs write to their home until the job ends."""

    def home_writes(self) -> Mapping[Path, Path]:
        """Return where the writes to the home and to the engine's state are, by their paths."""
        return {}

    @property
    def synced_logins(self) -> Sequence[Path]:
        return ()

    async def run_on_terminal(self, prefix: Sequence[str], command: Command) -> int:
        """Run the user's own program, with no timeout. `prefix` is what `wrapping` yields."""
        return await run_for_user(command, on_own_terminal=False)


class Session:
    """What the programs of one job share: their files, their network and their space on disk."""

    has_own_home: ClassVar[bool]
    """Whether the job's writes to the home stay out of the user's."""

    def __init__(self, spec: SessionSpec, user_only: UserOnlySettings, home: Home) -> None:
        self.spec, self.user_only, self.home = spec, user_only, home
        self.cwd = spec.worktree
        self.network = Network()
        self.borrowed: Sequence[Borrowed] = ()
        self.space = Space(
            user_only.job_space, spec.worktree, spec.scratch, [spec.temporary, home.job_layer]
        )
        self._stack = AsyncExitStack()

    async def __aenter__(self) -> Self:
        self._stack.push_async_callback(in_thread, remove_tree, self.spec.temporary)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    async def connect(self, service_ports: Iterable[int] = ()) -> None:
        """Give the job its network, or raise `OSError`. This comes before its first program."""

    def present_worktree(self, env: Mapping[str, str]) -> dict[str, str]:
        """Make the worktree stand in for the checkout, and return the variables that do so."""
        return {}

    async def note_needs(self, commands: Sequence[str], env: Mapping[str, str]) -> None:
        """Note the paths that the commands and the variables name, for later views to show."""

    def view(self, spec: ViewSpec) -> View:
        return View(self.cwd)

    @property
    def surroundings(self) -> str:
        """A text that differs wherever an install may come out differently."""
        return f"{self.cwd} {self.has_own_home} {self.home.overlays} {self.user_only.writable}"

    @property
    def reaches_the_machine(self) -> bool:
        """Whether the job can use any of the machine's own services, such as a database."""
        return not self.network.is_private or bool(self.user_only.host_ports)

    def unreached(self, output: str) -> dict[str, str]:
        """Name the machine's services that the job tried in vain, each with its remedy."""
        return {}

    def explain_failure(self, output: str) -> list[str]:
        """Say what the sandbox has kept from a job that failed, and which setting allows it."""
        return []


class Assessment(NamedTuple):
    """How well a part of the sandbox works on this machine."""

    subject: str
    detail: str
    remedy: str | None = None
    """None if it works in full."""


@dataclass(frozen=True)
class Sandbox(ABC):
    user_only: UserOnlySettings
    confines: ClassVar[bool]
    """Whether jobs see their worktree at the checkout's path, and cannot change anything else."""

    @abstractmethod
    def session(self, spec: SessionSpec) -> Session: ...

    @abstractmethod
    async def assess(self) -> list[Assessment]: ...
