"""What a program sees in bubblewrap: the worktree at the checkout's path, a throwaway home and
/tmp, no login or socket of the user's, and nothing else to write to.
"""

import os
import re
import secrets
import shutil
import sys
from collections.abc import AsyncIterator, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path

from cyberined.sandbox.base import SessionSpec, View, ViewSpec
from cyberined.sandbox.home import Home, MountPlan, mount_points, overlay_at
from cyberined.sandbox.logins import LoginCopy, synced
from cyberined.sandbox.network import NOBODY
from cyberined.sandbox.private_network import PrivateNetwork, listening_sockets
from cyberined.system.files import (
    config_home,
    is_in_any,
    is_real_directory,
    read_untrusted,
    remove_tree,
    skill_directories,
    special_files,
    state_home,
    visible_worktrees_home,
)
from cyberined.system.process import Command
from cyberined.system.tasks import in_thread
from cyberined.system.terminal import has_terminal, run_for_user

_BASE = (
    *("--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc"),
    *("--unshare-pid", "--unshare-ipc", "--die-with-parent", "--new-session", "--cap-drop", "ALL"),
)
_TEMPORARY = (Path("/tmp"), Path("/var/tmp"))
_CREDENTIALS = (
    *(".ssh", ".gnupg", ".aws", ".azure", ".kube", ".docker", ".netrc", ".git-credentials"),
    *(".pypirc", ".password-store", ".cargo/credentials.toml", ".cache/huggingface/token"),
    *(".config/anthropic", ".config/gh", ".config/glab-cli", ".config/gcloud"),
    *(".local/share/keyrings", ".claude", ".claude.json", ".codex", ".gemini", ".reasonix"),
    *(".local/share/opencode", ".aider", ".aider.conf.yml", ".comate", ".config/git/credentials"),
    *(".copilot", ".qwen", ".cursor", ".config/cursor", ".config/goose", ".local/share/goose"),
    ".config/opencode",  # its settings may hold providers' keys
    *(".config/tea", ".tea", ".config/hub", ".local/share/forgejo-cli", ".python-gitlab.cfg"),
    *("snap/gh", "snap/glab", ".gcm", ".git-credential-cache", ".cache/git/credential"),
    # Browsers' profiles hold the cookies of the user's logins.
    *(".mozilla", ".config/mozilla", ".config/google-chrome", ".config/chromium", "snap/firefox"),
    *(".config/BraveSoftware", ".config/microsoft-edge", "snap/chromium", ".var/app"),
    # These may be links to files elsewhere.
    *(".config/gh/hosts.yml", ".config/glab-cli/config.yml", ".config/tea/config.yml"),
)
# The variables that move a directory of the home, and the credentials in it.
_MOVED_BY = {
    "XDG_CONFIG_HOME": ".config",
    "XDG_DATA_HOME": ".local/share",
    "XDG_CACHE_HOME": ".cache",
    "GH_CONFIG_DIR": ".config/gh",
    "GLAB_CONFIG_DIR": ".config/glab-cli",
}
# The variables that move an agent CLI's login, each with the subdirectory that then holds it.
# They are not read from the adapters, as loading all of those would slow every job.
_LOGIN_MOVED_BY = {
    **dict.fromkeys(("CLAUDE_CONFIG_DIR", "ANTHROPIC_CONFIG_DIR", "CODEX_HOME", "QWEN_HOME"), ""),
    **dict.fromkeys(("COPILOT_HOME", "CURSOR_CONFIG_DIR", "REASONIX_HOME", "COMATE_AUTH_DIR"), ""),
    "GEMINI_CLI_HOME": ".gemini",
}
# In git's config: a password or a token in a URL, and the settings that hold one.
_GIT_LOGIN = re.compile(
    rb'(?:(?<=http://)|(?<=https://))(?:[^\s/@:"]*:[^\s/@"]*|[^\s/@"]{20,})@'
    rb"|^[ \t]*(?:extraheader|[\w-]*token|helper(?=.*password=))[ \t]*=(?:.*\\\n)*.*",
    re.IGNORECASE | re.MULTILINE,
)
_MAX_CONFIG_BYTES = 2**20
# Through these sockets in /run, a job could have a program started outside the sandbox.
_ESCAPES = tuple(
    Path("/run", name)
    for name in ("docker.sock", "podman", "containerd", "dbus", "systemd/private", "WSL")
)
_ESCAPE_VARIABLES = ("XDG_RUNTIME_DIR", "SSH_AUTH_SOCK")
_TOOL_DIRECTORY_VARIABLE = re.compile(r"CACHE|(HOME|DIR|PATH|ROOT|STORE|PREFIX|_ENV)$", re.I)
# Database servers make their sockets here by default, so a job has each as an empty directory.
_SOCKET_DIRECTORIES = tuple(Path("/run", name) for name in ("postgresql", "mysqld", "redis"))
# Without these, a job could not look up users or hosts, or get its tools from Nix.
_NEEDED_SOCKETS = re.compile(r"/(systemd|nscd|sss|winbindd|avahi-daemon|daemon-socket)/")


@dataclass(frozen=True)
class Mount:
    source: Path
    destination: Path
    writable: bool = False

    def arguments(self) -> list[str]:
        how = "--bind-try" if self.writable else "--ro-bind-try"
        return [how, str(self.source), str(self.destination)]


@dataclass(frozen=True)
class Confinement:
    """How bubblewrap works on this machine, and what the user's settings open and close."""

    program: str
    overlays: bool
    """Whether it can make directories copy-on-write."""
    writable: Sequence[Path] = ()
    secrets: Sequence[Path] = ()
    hides_sockets: bool = False
    """Whether jobs are kept from the sockets of the machine's servers."""

    def opens(self, path: Path) -> bool:
        return is_in_any(path.resolve(), self.writable)

    def hides(self, socket: Path) -> bool:
        path = socket.resolve()
        is_always_hidden = is_in_any(path, (*_TEMPORARY, *_ESCAPES))
        is_needed = self.opens(path) or _NEEDED_SOCKETS.search(str(path))
        return (self.hides_sockets or is_always_hidden) and not is_needed


@dataclass
class BubblewrapView(View):
    confines = True
    confinement: Confinement
    session: SessionSpec
    spec: ViewSpec
    home: Home
    network: PrivateNetwork | None = None
    mounts: Sequence[Mount] = ()
    """The worktree and the job's repository, which cover the home and the hidden paths."""
    borrowed: Sequence[Path] = ()
    """Ignored directories of the checkout, which lie over the worktree."""
    hidden: Sequence[Path] = ()
    mentioned: Sequence[str] = ()
    """The text of the commands, in which to look for paths in the real /tmp."""

    def __post_init__(self) -> None:
        self._keep_writes_in = self.spec.stage and self.home.layer_of(self.spec.stage)
        self._session_mounts: list[Mount] = []
        """What `mount` has added. It covers the engine's state, even if that is `writable`."""
        self._copies: dict[Path, list[str]] = {}
        self._uppers: dict[Path, Path] = {}
        self._logins: list[LoginCopy] = []

    @property
    def directory(self) -> Path:
        """The directory for the files that are mounted in place of the user's."""
        return self.session.scratch / "sandbox"

    @asynccontextmanager
    async def wrapping(
        self, env: Mapping[str, str], exposed: Iterable[Path] = ()
    ) -> AsyncIterator[list[str]]:
        uppers = self.session.temporary / f"writes-{secrets.token_hex(4)}"
        credentials = [*self.spec.engine.paths, *exposed]
        arguments, plan = await in_thread(self._arguments, env, credentials, uppers)
        try:
            async with synced(self._logins):
                yield arguments
        finally:
            if self._keep_writes_in:
                await in_thread(plan.save_writes)
            await in_thread(remove_tree, uppers)

    def mount(self, directory: Path, place: Path) -> Path:
        parent = place.parent.resolve()
        # bubblewrap would fail where it cannot make the mount point, or finds a link there.
        if parent.is_dir() or parent.parent == Path.home().resolve():
            point = place.resolve() if self.confinement.opens(parent) else parent / place.name
            self._session_mounts.append(Mount(directory, point, writable=True))
        return directory

    def unmount(self) -> None:
        self._session_mounts.clear()

    def keep_home_writes(self) -> None:
        self._keep_writes_in = self.home.job_layer

    def home_writes(self) -> Mapping[Path, Path]:
        copies = {path: self._place_of_copy(number) for number, path in enumerate(self._copies)}
        mounted = {mount.destination: mount.source for mount in self._session_mounts}
        return {Path("/"): self.home.job_layer, **copies, **self._uppers, **mounted}

    @property
    def synced_logins(self) -> Sequence[Path]:
        return self.spec.engine.logins

    async def run_on_terminal(self, prefix: Sequence[str], command: Command) -> int:
        relays = has_terminal()
        # The sandbox starts a new session, which has no terminal to send Ctrl-C or Ctrl-Z from.
        attach = ["setsid", "--ctty", "--wait"] if relays and shutil.which("setsid") else []
        command = replace(command, argv=[*prefix, *attach, *command.argv])
        return await run_for_user(command, on_own_terminal=relays)

    def _place_of_copy(self, number: int) -> Path:
        return self.directory / "credentials" / str(number)

    def _arguments(
        self, env: Mapping[str, str], credentials: Sequence[Path], uppers: Path
    ) -> tuple[list[str], MountPlan]:
        """Build bubblewrap's arguments. A later mount lies over an earlier one."""
        writable, overlays = self.confinement.writable, self.confinement.overlays
        self.directory.mkdir(parents=True, exist_ok=True)
        logins = _credential_paths(env)
        hidden = sorted({*self._hidden(env), *logins})
        covered = [mount.destination for mount in self.mounts]
        # A directory that merely contains the repository or a secret does not open either.
        inner = [
            path
            for path in writable
            if is_in_any(path, (*hidden, *covered)) and path not in covered
        ]
        outer = [path for path in writable if path not in inner]
        borrowed = [path for path in self.borrowed if path not in inner]
        taken = [*(path for path in hidden if path not in logins), *covered, *outer]
        roots = _roots(env, taken, overlays=overlays)
        roots = [root for root in roots if not is_in_any(root, logins)]
        plan = self.home.plan(uppers, hidden, self._keep_writes_in)
        in_tmp = self._needed_in_temporary_directories(env)

        arguments = [*self._namespaces(), *self._own_directories(), *_bind_in_place(in_tmp)]
        arguments += [word for root in roots for word in plan.cover(root, is_root=True)]
        arguments += _bind_in_place(outer, writable=True)
        for path in (*self._sockets(in_tmp, [*hidden, *covered]), *hidden):
            arguments += self._hide(path)
        arguments += self._replaced_files(env)
        arguments += _search_path_within(hidden, env)
        arguments += [word for mount in self.mounts for word in mount.arguments()]
        for path in borrowed:
            arguments += plan.cover(path, is_root=True) if overlays else _bind_in_place([path])
        for path in _existing(credentials):
            arguments += self._copy_of(path)
        arguments += _bind_in_place(inner, writable=True)
        arguments += [word for mount in self._session_mounts for word in mount.arguments()]
        for path in _existing(skill_directories().values()):  # or a job might hand its task on
            arguments += [] if is_in_any(path, covered) else self._hide(path)
        return [*arguments, "--chdir", str(self.cwd), "--setenv", "TMPDIR", "/tmp", "--"], plan

    def _namespaces(self) -> list[str]:
        """Return the arguments that start bubblewrap in the job's network, as the right user."""
        # PostgreSQL refuses to start as root.
        as_nobody = self.spec.service_directory is not None and os.getuid() == 0
        uid, gid = (NOBODY, NOBODY) if as_nobody else (os.getuid(), os.getgid())
        as_user = ["--unshare-user", "--uid", str(uid), "--gid", str(gid)]
        start = [self.confinement.program, *_BASE, *(as_user if self.network or as_nobody else [])]
        return [*(self.network.entering if self.network else []), *start]

    def _hidden(self, env: Mapping[str, str]) -> list[Path]:
        """List the paths that the job must not see, apart from the user's logins."""
        paths = [*_ESCAPES]
        paths += [Path(env[name]) for name in _ESCAPE_VARIABLES if env.get(name, "")[:1] == "/"]
        paths += [Path(f"/run/user/{os.getuid()}"), config_home(), state_home()]
        paths += [visible_worktrees_home(), *self.confinement.secrets, *self.hidden]
        # Under WSL, the user's Windows home has logins of its own.
        drives = [path for path, kind in mount_points().items() if kind in ("9p", "drvfs")]
        paths += [Path("/mnt/wslg"), *(one / "Users" for one in (*Path("/mnt").glob("?"), *drives))]
        return sorted(set(_existing(paths)) - set(_TEMPORARY))

    def _sockets(self, in_tmp: Sequence[Path], out_of_sight: Sequence[Path]) -> Iterator[Path]:
        """Yield the sockets of the machine's servers that the job would see, and may not use."""
        for path in _existing(listening_sockets() if self.confinement.hides_sockets else ()):
            is_in_tmp = is_in_any(path, _TEMPORARY)
            is_seen = is_in_any(path, in_tmp) or not is_in_tmp
            is_seen &= not is_in_any(path, (*out_of_sight, *_SOCKET_DIRECTORIES))
            if is_seen and self.confinement.hides(path):
                yield path

    def _hide(self, path: Path) -> list[str]:
        if path.is_dir():
            return ["--tmpfs", str(path)]
        # Not /dev/null, which cannot be opened through such a mount: programs would fail on it.
        (blank := self.directory / "blank").touch()
        return Mount(blank, path).arguments()

    def _replaced_files(self, env: Mapping[str, str]) -> Iterator[str]:
        """Cover git's global config with a copy that has no login, and name a usable resolver."""
        places = [Path.home() / ".gitconfig", Path.home() / ".config/git/config"]
        places += [Path(env.get("XDG_CONFIG_HOME", "/"), "git/config")]
        places += [Path("/", env.get("GIT_CONFIG_GLOBAL", ""))]
        contents = self.network.replaced_files() if self.network else {}
        for path in set(_existing(places)) - set(self.confinement.writable):
            content, logins = _GIT_LOGIN.subn(b"", read_untrusted(path, _MAX_CONFIG_BYTES))
            if logins:
                contents[path] = content
        for path, content in contents.items():
            # Named by its content, as another of the job's programs may have it mounted.
            if not (copy := self.directory / sha256(content).hexdigest()).exists():
                (draft := self.directory / secrets.token_hex(8)).write_bytes(content)
                with suppress(FileExistsError):
                    copy.hardlink_to(draft)
            yield from Mount(copy, path).arguments()

    def _own_directories(self) -> Iterator[str]:
        """Give the job its own /tmp and its own places for sockets, shared by its programs."""
        for_sockets = _SOCKET_DIRECTORIES if self.confinement.hides_sockets else ()
        for directory in _existing([*_TEMPORARY, *for_sockets]):
            own = _own_version(self.session, directory)
            own.mkdir(parents=True, exist_ok=True)
            yield from Mount(own, directory, writable=True).arguments()

    def _needed_in_temporary_directories(self, env: Mapping[str, str]) -> list[Path]:
        """List the paths in the real /tmp that the job is pointed at."""
        places = [str(Path.home()), str(self.cwd), sys.prefix, __file__]
        texts = [*self.mentioned, *places, env.get("PATH", "")]
        values = [value for name, value in env.items() if not re.search("TMP|TEMP|PWD", name)]
        wanted = set[Path]()
        for directory in _existing(_TEMPORARY):
            tops = _paths_below(directory, r"[^/\s'\":;]+", texts)
            tops |= {Path("/".join(one.split("/")[: len(directory.parts) + 1])) for one in places}
            # A variable gets only the path that it names, as a job may want to write beside it.
            named = _paths_below(directory, r"[^:;'\"]+", values)
            named |= _paths_below(directory, r"[^\s:;'\"]+", values)
            wanted |= {path for path in tops | named if is_in_any(path, [directory])} - {directory}
        if self.confinement.hides_sockets:  # the job's own server may want the same path
            wanted = {path for path in wanted if not path.is_socket()}
        return sorted(_outermost(wanted))

    def _copy_of(self, path: Path) -> list[str]:
        """Mount a throwaway copy of an engine's state, or of a cloud's credentials."""
        if path not in self._copies:
            copy = self._place_of_copy(len(self._copies))
            remove_tree(copy)
            copy.parent.mkdir(parents=True, exist_ok=True)
            self._copies[path] = Mount(copy, path, writable=True).arguments()
            if path.is_dir():
                copy.mkdir()
                self._copies[path] += self._fill(copy, path)
            else:
                shutil.copy2(path, copy)
        return self._copies[path]

    def _fill(self, copy: Path, directory: Path) -> Iterator[str]:
        """Copy a directory but for its history, and yield the mounts of what is overlaid."""
        logins, history = (
            {path.parent.resolve() / path.name for path in paths}
            for paths in (self.spec.engine.logins, self.spec.engine.history)
        )
        for entry in (entry for entry in directory.iterdir() if entry not in history):
            if entry in logins:
                self._logins.append(LoginCopy(entry, copy / entry.name))
            elif is_real_directory(entry) and self.confinement.overlays:
                if not entry.name.endswith(".lock"):
                    remove_tree(upper := self.directory / "layers" / str(len(self._uppers)))
                    self._uppers[entry] = upper
                    yield from ("--overlay-src", str(entry), *overlay_at(entry, upper))
            elif is_real_directory(entry):
                shutil.copytree(entry, copy / entry.name, symlinks=True, ignore=special_files)
            elif entry.is_symlink() or entry.is_file():
                shutil.copy2(entry, copy, follow_symlinks=False)


def _own_version(session: SessionSpec, path: Path) -> Path:
    """Return where the job's own version of a directory such as /tmp is stored."""
    return session.temporary / "root" / path.relative_to("/")


def has_own_socket(session: SessionSpec, path: Path) -> bool:
    """Say whether a program of the job has made a socket at a path where the machine has one."""
    return _own_version(session, path.resolve()).is_socket()


def _credential_paths(env: Mapping[str, str]) -> set[Path]:
    """Find the user's logins, in the home and wherever a variable has moved them."""
    home = Path.home()
    paths = [f"{home}/{name}" for name in _CREDENTIALS]
    paths += [
        place + name.removeprefix(directory)
        for variable, directory in _MOVED_BY.items()
        for place in {env.get(variable, ""), os.environ.get(variable, "")}
        if place.startswith("/")
        for name in _CREDENTIALS
        if name.startswith(f"{directory}/")
    ]
    # Not from `env`, in which an engine may have moved its own state for this job.
    moved = (Path(os.environ.get(name, ""), below) for name, below in _LOGIN_MOVED_BY.items())
    paths += [str(one) for one in moved if one.is_absolute() and not home.is_relative_to(one)]
    return _outermost(set(_existing(paths)) - set(_TEMPORARY))


def _outermost(paths: set[Path]) -> set[Path]:
    return {path for path in paths if not is_in_any(path, paths - {path})}


def _roots(env: Mapping[str, str], taken: Collection[Path], *, overlays: bool) -> list[Path]:
    """List what to make copy-on-write: the home, and where its links and the variables lead."""
    home = Path.home().resolve()
    if not (home.is_dir() and home.name):
        return []
    named = {name: value for name, value in env.items() if _TOOL_DIRECTORY_VARIABLE.search(name)}
    others = [Path(value) for name, value in named.items() if overlays or "CACHE" in name.upper()]
    if overlays and taken:
        others += [entry for entry in home.glob(".*") if entry.is_symlink()]
    roots = [home]
    for path in sorted(_existing(path for path in others if path.is_absolute())):
        is_apart = not any(
            path.is_relative_to(other) or other.is_relative_to(path) for other in (*roots, *taken)
        )
        if is_apart and path not in _TEMPORARY and _can_overlay(path):
            roots.append(path)
    return roots


def _can_overlay(path: Path) -> bool:
    """Say whether to overlay a directory: not a system's, nor one whose socket it would hide."""
    if not (path.is_dir() and os.access(path, os.R_OK | os.W_OK)) or len(path.parts) < 3:
        return False
    is_virtual = path.parts[1] in ("proc", "sys", "dev", "run")
    return not is_virtual and not any(entry.is_socket() for entry in path.iterdir())


def _search_path_within(hidden: Collection[Path], env: Mapping[str, str]) -> Iterator[str]:
    """Bring back the parts of PATH that lie in hidden directories, as fnm's do."""
    restored = set[Path]()
    for entry in map(Path, env.get("PATH", "").split(os.pathsep)):
        if not is_in_any(entry, hidden):
            continue
        top = next((path for path in hidden if path in entry.parents), None)
        if top is None or not entry.is_dir() or top == state_home():
            continue
        below = [path for path in (*reversed(entry.parents), entry) if top in path.parents]
        link = next((path for path in below if path.is_symlink()), None)
        # The programs in a `bin` are often links into the `lib` beside it.
        place = link or (entry.parent if entry.name == "bin" and entry.parent != top else entry)
        if restored.isdisjoint((place, *place.parents)):
            restored.add(place)
            yield from (
                ("--symlink", str(link.resolve()), str(link)) if link else _bind_in_place([place])
            )


def _paths_below(directory: Path, rest: str, texts: Iterable[str]) -> set[Path]:
    pattern = rf"(?<![\w/]){re.escape(str(directory))}/{rest}"
    return set(map(Path, {found for text in texts for found in re.findall(pattern, text)}))


def _existing(paths: Iterable[Path | str]) -> Iterator[Path]:
    found = (path for path in dict.fromkeys(map(str, paths)) if os.access(path, os.F_OK))
    return map(Path, map(os.path.realpath, found))


def _bind_in_place(paths: Iterable[Path], *, writable: bool = False) -> list[str]:
    return [word for path in _existing(paths) for word in Mount(path, path, writable).arguments()]
