"""The bubblewrap sandbox: trying it out, and a job's session with its mounts and its network."""

import os
import re
import socket
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from cyberined.engines.base import NAMESPACE_HINT
from cyberined.git.private_repository import PrivateRepository
from cyberined.git.worktree import submodules_of
from cyberined.model.settings import UserOnlySettings
from cyberined.sandbox.base import Assessment, Sandbox, Session, SessionSpec, View, ViewSpec
from cyberined.sandbox.borrowed import (
    Borrowed,
    borrowed_paths,
    checkouts_named_in,
    make_mount_point,
)
from cyberined.sandbox.none import NoSandbox
from cyberined.sandbox.private_network import (
    NetworkError,
    PrivateNetwork,
    has_route,
    listening_sockets,
    private_network,
    with_loopback_only,
    with_pasta,
)
from cyberined.sandbox.view import BubblewrapView, Confinement, Mount, has_own_socket
from cyberined.system.files import (
    read_untrusted,
    remove_tree,
    state_home,
    user_path,
    visible_worktrees_home,
)
from cyberined.system.process import Command, capture
from cyberined.system.tasks import in_thread
from cyberined.text import one_line

_PROBE_SECONDS = 60
_REFUSED_WRITE = re.compile(r".*(Read-only file system|\bEROFS\b).*")
_OWN_SERVICE = "An entry under [services] gives each job a server of its own"
_PASTA_REMEDY = "Install pasta (the package passt), which needs access to /dev/net/tun."

_probed: dict[str, Confinement | str] = {}
"""For each path of bubblewrap that has been tried, how it works here or why it does not."""
_joinable: set[bool] = set()
"""The values of `has_outside` for which a program has been seen to start in such a network."""


async def try_bubblewrap(program: str, user_only: UserOnlySettings) -> Sandbox:
    if program not in _probed:
        _probed[program] = await _probe(program)
    if isinstance(found := _probed[program], str):
        cause = f"bubblewrap is installed, but does not work here: {found}"
        return NoSandbox(user_only, cause, NAMESPACE_HINT)
    key = user_only.temporal and user_only.temporal.client_key
    confinement = replace(
        found,
        writable=[user_path(directory).resolve() for directory in user_only.writable],
        secrets=[user_path(key)] if key else [],
        hides_sockets=user_only.network == "private",
    )
    return Bubblewrap(user_only, confinement)


async def _probe(program: str) -> Confinement | str:
    """Try bubblewrap out: overlays need 0.11, and a file system that can hold their layers."""
    error = await _try_a_program(found := Confinement(program, overlays=True))
    error = error and await _try_a_program(found := Confinement(program, overlays=False))
    return error or found


async def _try_a_program(
    confinement: Confinement, network: PrivateNetwork | None = None
) -> str | None:
    """Run a program in a sandbox of its own, and return the error if that fails."""
    spec = SessionSpec(Path(tempfile.mkdtemp(prefix="probe-", dir=state_home())), None)
    home = spec.home(overlays=confinement.overlays)
    view = BubblewrapView(Path("/"), confinement, spec, ViewSpec(), home, network)
    try:
        async with view.wrapping({}) as prefix:
            command = Command([*prefix, "true"], Path("/"), os.environ)
            result = await capture(command, timeout=_PROBE_SECONDS)
    except OSError as error:
        return str(error)
    finally:
        await in_thread(remove_tree, spec.directory)
    said = one_line(result.stderr.decode(errors="replace"))
    return (said or f"exit {result.code}") if result.code else None


async def _join(
    stack: AsyncExitStack, confinement: Confinement, *, has_outside: bool
) -> PrivateNetwork:
    """Make a network that lasts as long as the stack, or raise `NetworkError`."""
    prefix = with_pasta() if has_outside else with_loopback_only(confinement.program)
    network = await stack.enter_async_context(private_network(prefix, has_outside=has_outside))
    if has_outside not in _joinable and (error := await _try_a_program(confinement, network)):
        raise NetworkError(error)
    _joinable.add(has_outside)
    return network


async def _best_network(
    stack: AsyncExitStack, confinement: Confinement, *, is_check: bool
) -> tuple[PrivateNetwork | None, str | None]:
    """Return a job's own network, or None for the machine's, and what is wrong with pasta."""
    try:
        return await _join(stack, confinement, has_outside=True), None
    except NetworkError as error:
        # Some versions of pasta do not start offline, where a loopback alone is just as good.
        if is_check or not has_route():
            with suppress(NetworkError):
                return await _join(stack, confinement, has_outside=False), str(error)
        return None, str(error)


@dataclass(frozen=True)
class Bubblewrap(Sandbox):
    confines = True
    confinement: Confinement

    def session(self, spec: SessionSpec) -> Session:
        return _Session(spec, self.user_only, self.confinement)

    async def assess(self) -> list[Assessment]:
        files = Assessment("sandbox", "on, with a copy-on-write home")
        if not self.confinement.overlays:
            files = Assessment(
                "sandbox",
                "on, but it cannot make your home copy-on-write. Your files are safe. Jobs start "
                "with empty package caches, and a tool that writes to another directory of yours "
                "fails",
                f"Install bubblewrap 0.11 or later, and keep {state_home()} on a local file "
                "system. Or name such directories in `writable`.",
            )
        return [files, Assessment("network", *await self._assess_network())]

    async def _assess_network(self) -> tuple[str, str | None]:
        shared = "reach this machine's servers and databases"
        if self.user_only.network == "host":
            return f"the machine's, as you have set: jobs {shared}; checks run one at a time", None
        async with AsyncExitStack() as stack:
            network, problem = await _best_network(stack, self.confinement, is_check=True)
        if not network:
            return f"the machine's ({problem}): jobs {shared}", _PASTA_REMEDY
        if problem:
            return f"checks have no outside network, and agents {shared}: {problem}", _PASTA_REMEDY
        ports = ", ".join(map(str, self.user_only.host_ports))
        opened = f", with the machine's {ports}, so checks run one at a time" if ports else ""
        return f"each job has its own loopback{opened}; the outside is open", None


class _Session(Session):
    has_own_home = True

    def __init__(
        self, spec: SessionSpec, user_only: UserOnlySettings, confinement: Confinement
    ) -> None:
        super().__init__(spec, user_only, spec.home(overlays=confinement.overlays))
        self._confinement = confinement
        self._private: PrivateNetwork | None = None
        self._pasta_problem: str | None = None
        self._commands: Sequence[str] = ()
        self._checkouts: Sequence[Path] = ()
        repo, home = spec.repository and spec.repository.worktree.repo, Path.home().resolve()
        if repo and repo.checkout and not home.is_relative_to(repo.checkout):
            self.cwd = repo.checkout
        elif repo and home.name and home.is_dir():
            self.cwd = visible_worktrees_home() / repo.name

    async def connect(self, service_ports: Iterable[int] = ()) -> None:
        if self.user_only.network == "host" or self._private:
            return
        self._private, self._pasta_problem = await _best_network(
            self._stack, self._confinement, is_check=self.spec.is_check
        )
        if not self._private and True in _joinable:  # it worked before, so the user counts on it
            raise NetworkError(f"the job got no network of its own: {self._pasta_problem}")
        if self._private:
            self.network = self._private
            self._private.service_ports.update(service_ports)
            self._private.observe_connections()
            await self._private.let_through(f"localhost:{one}" for one in self.user_only.host_ports)

    def present_worktree(self, env: Mapping[str, str]) -> dict[str, str]:
        return _shared_package_store(env, self.spec.worktree)

    async def note_needs(self, commands: Sequence[str], env: Mapping[str, str]) -> None:
        self._commands = commands
        if not self.spec.repository:
            return
        worktree = self.spec.repository.worktree
        texts = [*commands, *(env[name] for name in env if not name.endswith("PWD"))]
        others = checkouts_named_in(worktree.repo, [*texts, env.get("PWD", "")])
        others = [path for path in others if not Path.home().resolve().is_relative_to(path)]
        self._checkouts = [self.cwd, *(path for path in others if path != self.cwd)]
        users = [path for path in self._checkouts if path in (worktree.repo.checkout, *others)]
        self.borrowed = await borrowed_paths(worktree, users, texts)
        for inner in (path for path in others if self.cwd in path.parents):
            make_mount_point(worktree.path, Borrowed(self.cwd, str(inner.relative_to(self.cwd))))

    def view(self, spec: ViewSpec) -> View:
        borrowed = [
            one.place for one in (self.borrowed if spec.borrowed is None else spec.borrowed)
        ]
        home, network, own = self.home, self._private, [self.spec.build, self.spec.files]
        if spec.service_directory:  # a service runs while other programs fill the job's layer
            home = replace(home, job_layer=Path(f"{spec.service_directory}.home"))
            own.append(spec.service_directory)
        if network and spec.needs_outside and not network.has_outside:
            network = None
        mounts = self._repository_mounts(read_only=spec.read_only)
        mounts += [Mount(path, path, writable=True) for path in own]
        mounts += [Mount(path, path) for path in borrowed if path.is_file()]
        repos = [self.spec.repository.worktree.repo] if self.spec.repository else []
        return BubblewrapView(
            self.cwd,
            self._confinement,
            self.spec,
            spec,
            home,
            network,
            mounts,
            borrowed=[path for path in borrowed if path.is_dir()],
            hidden=[repo.git_dir for repo in repos],
            mentioned=[*self._commands, *(str(repo.root) for repo in repos)],
        )

    def _repository_mounts(self, *, read_only: bool) -> list[Mount]:
        if not self.spec.repository:
            return []
        mounts, private = [], self.spec.repository.private
        for checkout in sorted(self._checkouts):
            mounts.append(Mount(self.spec.worktree, checkout, writable=not read_only))
            mounts.append(Mount(private.gitfile, checkout / ".git"))
        for repository in (private, *(one.private for one in submodules_of(private))):
            mounts += _mounts_of(repository)
        return mounts

    @property
    def reaches_the_machine(self) -> bool:
        sockets = listening_sockets() if self._confinement.writable else ()
        return super().reaches_the_machine or any(map(self._confinement.opens, sockets))

    def unreached(self, output: str) -> dict[str, str]:
        remedies = {
            f"this machine's {_port_name(port)}": (
                f"{_OWN_SERVICE}; or `host_ports = [{port}]` in your own cyberine.toml lets jobs "
                "use yours, and change or empty its data."
            )
            for port in (self._private.unreached_ports() if self._private else ())
        }
        for path in sorted(listening_sockets()):
            is_named = str(path) in output or str(path.resolve()) in output
            if is_named and self._confinement.hides(path) and not has_own_socket(self.spec, path):
                remedies[f"this machine's socket {path}"] = (
                    f"{_OWN_SERVICE}; or naming the socket under `writable` in your own "
                    "cyberine.toml lets jobs use yours, and change or empty its data."
                )
        return remedies

    def explain_failure(self, output: str) -> list[str]:
        hints = [
            f"The sandbox kept the job from {service}. {remedy}"
            for service, remedy in self.unreached(output).items()
        ]
        if self._private and self._pasta_problem and self._private.has_tried_outside():
            hints.append(
                f"The job had no outside network ({self._pasta_problem}). {_PASTA_REMEDY} "
                "Or move the downloads to `install`."
            )
        if refused := _REFUSED_WRITE.search(output):
            where = re.search(
                r"(?<![\w.])/[^\s'\"`:\u2019]+", refused[0].partition(": ")[2] or refused[0]
            )
            hints.append(
                f"The sandbox refused a write{f' to {where[0]}' if where else ''}; "
                "`writable` in your own cyberine.toml allows one."
            )
        return hints


def _port_name(port: int) -> str:
    with suppress(OSError):
        return f"port {port} ({socket.getservbyport(port, 'tcp')})"
    return f"port {port}"


def _mounts_of(private: PrivateRepository) -> list[Mount]:
    store = private.borrowed.resolve()
    alternates = (private.reader_dir / "objects/info/alternates").read_bytes().splitlines()[2:]
    configs = private.directory.glob("*-config")
    return [
        Mount(private.git_dir, private.git_dir, writable=True),
        Mount(store / "objects", private.borrowed / "objects"),
        Mount(store / "lfs/objects", private.borrowed / "lfs/objects"),
        *(Mount(path, path) for path in (*map(Path, map(os.fsdecode, alternates)), *configs)),
    ]


def _shared_package_store(env: Mapping[str, str], worktree: Path) -> dict[str, str]:
    """Keep pnpm's store in the job's home, although pnpm cannot link from there."""
    names = ("npm_config_store_dir", "pnpm_config_store_dir")
    settings = (Path.home() / ".npmrc", Path.home() / ".config/pnpm/rc", worktree / ".npmrc")
    is_set = any(b"store-dir" in read_untrusted(path, 2**16) for path in settings)
    if is_set or not (worktree / "pnpm-lock.yaml").exists() or any(map(env.get, names)):
        return {}
    data = Path(env.get("XDG_DATA_HOME") or Path.home() / ".local/share")
    return dict.fromkeys(names, str(Path(env.get("PNPM_HOME") or data / "pnpm", "store")))
