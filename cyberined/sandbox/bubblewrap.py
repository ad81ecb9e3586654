"""The bubblewrap sandbox: the worktree at the checkout's path, a throwaway home, and nothing else
to write to. The network stays open.
"""

import os
import re
import shutil
import sys
import tempfile
from collections.abc import AsyncIterator, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

from cyberined.engines.base import NAMESPACE_HINT, EngineState
from cyberined.errors import UsageError
from cyberined.model.settings import UserOnlySettings
from cyberined.sandbox.home import Home, Stage
from cyberined.sandbox.logins import LoginCopy, synced
from cyberined.system.files import (
    config_home,
    is_real_directory,
    read_untrusted,
    remove_tree,
    special_files,
    state_home,
    user_path,
    visible_worktrees_home,
    write_atomically,
)
from cyberined.system.locks import holding
from cyberined.system.process import Command, capture
from cyberined.system.tasks import in_thread
from cyberined.text import one_line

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
# In git's config: a password or a token in a URL, and the settings that hold one.
_GIT_LOGIN = re.compile(
    rb'(?:(?<=http://)|(?<=https://))(?:[^\s/@:"]*:[^\s/@"]*|[^\s/@"]{20,})@'
    rb"|^[ \t]*(?:extraheader|[\w-]*token|helper(?=.*password=))[ \t]*=(?:.*\\\n)*.*",
    re.IGNORECASE | re.MULTILINE,
)
_MAX_CONFIG_BYTES = 2**20
# Through these sockets in /run, a job could have a program started outside the sandbox.
_ESCAPES = ("docker.sock", "podman", "containerd", "dbus", "systemd/private")
_ESCAPE_VARIABLES = ("XDG_RUNTIME_DIR", "SSH_AUTH_SOCK")
_TOOL_DIRECTORY_VARIABLE = re.compile(r"CACHE|(HOME|DIR|PATH|ROOT|STORE|PREFIX|_ENV)$", re.I)
_PROBE_SECONDS = 60


@dataclass(frozen=True)
class Sandbox:
    program: str
    overlays: bool
    """Whether it can make directories copy-on-write."""
    writable: Sequence[Path] = ()
    secrets: Sequence[Path] = ()


@dataclass(frozen=True)
class NoSandbox:
    cause: str
    remedy: str


@dataclass(frozen=True)
class Mount:
    source: Path
    destination: Path
    writable: bool = False

    def arguments(self) -> list[str]:
        how = "--bind-try" if self.writable else "--ro-bind-try"
        return [how, str(self.source), str(self.destination)]


@dataclass
class JobSandbox:
    """What the programs of one job see."""

    sandbox: Sandbox
    directory: Path
    """The directory for its own files, such as the private /tmp."""
    home: Home
    cwd: Path
    mounts: list[Mount]
    """The worktree and the job's repository. They lie over all else."""
    borrowed: Sequence[Path] = ()
    """Ignored directories of the checkout, which lie over the worktree."""
    hidden: Sequence[Path] = ()
    mentioned: Sequence[str] = ()
    """The text of the commands."""
    engine: EngineState = field(default_factory=EngineState)
    keep_writes_in: Path | None = None
    session_mounts: list[Mount] = field(default_factory=list)
    """They lie over the engine's state, even if that is `writable`."""
    _copies: dict[Path, list[str]] = field(default_factory=dict)
    _uppers: dict[Path, Path] = field(default_factory=dict)
    _logins: list[LoginCopy] = field(default_factory=list)

    @asynccontextmanager
    async def wrapping(
        self, env: Mapping[str, str], exposed: Iterable[Path]
    ) -> AsyncIterator[list[str]]:
        """Yield the arguments that go before a command, and sync the logins while it runs."""
        arguments = await in_thread(self._arguments, env, [*self.engine.paths, *exposed])
        try:
            async with synced(self._logins):
                yield arguments
        finally:
            if self.keep_writes_in:
                await in_thread(self.home.save_writes)

    def mount_session(self, directory: Path, place: Path) -> None:
        """Mount a job's session directory in place of the one that the engine would write to."""
        parent = place.parent.resolve()
        # bubblewrap would fail where it cannot make the mount point, or finds a link there.
        if parent.is_dir() or parent.parent == Path.home().resolve():
            is_real = any(map(parent.is_relative_to, self.sandbox.writable))
            point = place.resolve() if is_real else parent / place.name
            self.session_mounts.append(Mount(directory, point, writable=True))

    def home_writes(self) -> dict[Path, Path]:
        """Return where the writes to the home and to the engine's state are, by their paths."""
        copies = {path: self._place_of_copy(number) for number, path in enumerate(self._copies)}
        mounted = {mount.destination: mount.source for mount in self.session_mounts}
        return {Path("/"): self.home.job_layer, **copies, **self._uppers, **mounted}

    def _place_of_copy(self, number: int) -> Path:
        return self.directory / "credentials" / str(number)

    def _arguments(self, env: Mapping[str, str], credentials: Sequence[Path]) -> list[str]:
        """Build bubblewrap's arguments. A later mount lies over an earlier one."""
        logins = _credential_paths(env)
        hidden = sorted({*self._hidden(env), *logins})
        covered = [mount.destination for mount in self.mounts]
        # A directory that merely contains the repository or a secret does not open those up.
        inner = [
            path
            for path in self.sandbox.writable
            if any(map(path.is_relative_to, (*hidden, *covered))) and path not in covered
        ]
        outer = [path for path in self.sandbox.writable if path not in inner]
        borrowed = [path for path in self.borrowed if path not in inner]
        taken = [*(path for path in hidden if path not in logins), *covered, *outer]
        roots = _roots(env, taken, overlays=self.sandbox.overlays)
        roots = [root for root in roots if not any(map(root.is_relative_to, logins))]
        copied = borrowed if self.sandbox.overlays else []
        # Planned together, as they share the layers, but mounted before and after the worktree.
        layered = self.home.mounts([*roots, *copied], hidden, self.keep_writes_in)

        arguments = [self.sandbox.program, *_BASE, *self._temporary_directories(env)]
        arguments += [word for root in roots for word in layered[root]]
        arguments += _bind_in_place(outer, writable=True)
        arguments += [word for path in hidden for word in self._hide(path)]
        arguments += self._git_config_without_logins(env)
        arguments += _search_path_within(hidden, env)
        arguments += [word for mount in self.mounts for word in mount.arguments()]
        for path in borrowed:
            arguments += layered[path] if copied else _bind_in_place([path])
        for path in _existing(credentials):
            arguments += self._copy_of(path)
        arguments += _bind_in_place(inner, writable=True)
        arguments += [word for mount in self.session_mounts for word in mount.arguments()]
        for path in _existing(skill_directories().values()):  # or a job might hand its task on
            arguments += [] if any(map(path.is_relative_to, covered)) else self._hide(path)
        return [*arguments, "--chdir", str(self.cwd), "--setenv", "TMPDIR", "/tmp", "--"]

    def _hidden(self, env: Mapping[str, str]) -> list[Path]:
        paths = [Path("/run", name) for name in _ESCAPES]
        paths += [Path(env[name]) for name in _ESCAPE_VARIABLES if env.get(name, "")[:1] == "/"]
        paths += [Path(f"/run/user/{os.getuid()}"), config_home(), state_home()]
        paths += [visible_worktrees_home(), *self.sandbox.secrets, *self.hidden]
        return sorted(set(_existing(paths)) - set(_TEMPORARY))

    def _hide(self, path: Path) -> list[str]:
        if path.is_dir():
            return ["--tmpfs", str(path)]
        # Not /dev/null, which cannot be opened through such a mount: programs would fail on it.
        (blank := self.directory / "blank").touch()
        return Mount(blank, path).arguments()

    def _git_config_without_logins(self, env: Mapping[str, str]) -> Iterator[str]:
        """Cover each global config file of git's that holds a login with a copy that does not."""
        places = [Path.home() / ".gitconfig", Path.home() / ".config/git/config"]
        places += [Path(env.get("XDG_CONFIG_HOME", "/"), "git/config")]
        places += [Path("/", env.get("GIT_CONFIG_GLOBAL", ""))]
        for number, path in enumerate(set(_existing(places)) - set(self.sandbox.writable)):
            content, logins = _GIT_LOGIN.subn(b"", read_untrusted(path, _MAX_CONFIG_BYTES))
            if logins:
                write_atomically(copy := self.directory / f"gitconfig-{number}", content)
                yield from Mount(copy, path).arguments()

    def _temporary_directories(self, env: Mapping[str, str]) -> Iterator[str]:
        """Give the job its own /tmp, with the paths that it needs from the real one."""
        places = [str(Path.home()), str(self.cwd), sys.prefix, __file__]
        texts = [*self.mentioned, *places, env.get("PATH", "")]
        values = [value for name, value in env.items() if not re.search("TMP|TEMP|PWD", name)]
        for number, directory in enumerate(_existing(_TEMPORARY)):
            (private := self.directory / f"tmp-{number}").mkdir(parents=True, exist_ok=True)
            yield from Mount(private, directory, writable=True).arguments()
            tops = _paths_below(directory, r"[^/\s'\":;]+", texts)
            tops |= {Path(*Path(one).parts[: len(directory.parts) + 1]) for one in places}
            # Not all that lies beside these, as a program in the job may want to write there.
            named = _paths_below(directory, r"[^:;'\"]+", values)
            named |= _paths_below(directory, r"[^\s:;'\"]+", values)
            wanted = {path for path in tops | named if directory in path.parents}
            yield from _bind_in_place(
                sorted(one for one in wanted if wanted.isdisjoint(one.parents))
            )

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

    def _upper_layer(self, path: Path) -> list[str]:
        if not self.keep_writes_in:
            return ["--tmp-overlay"]
        remove_tree(layer := self.directory / "layers" / str(len(self._uppers)))
        for name in ("upper", "work"):
            (layer / name).mkdir(parents=True)
        self._uppers[path] = layer / "upper"
        return ["--overlay", str(layer / "upper"), str(layer / "work")]

    def _fill(self, copy: Path, directory: Path) -> Iterator[str]:
        logins, history = (
            {path.parent.resolve() / path.name for path in paths}
            for paths in (self.engine.logins, self.engine.history)
        )
        for entry in (entry for entry in directory.iterdir() if entry not in history):
            if entry in logins:
                self._logins.append(LoginCopy(entry, copy / entry.name))
            elif is_real_directory(entry) and self.sandbox.overlays:
                if not entry.name.endswith(".lock"):
                    yield from ("--overlay-src", str(entry), *self._upper_layer(entry), str(entry))
            elif is_real_directory(entry):
                shutil.copytree(entry, copy / entry.name, symlinks=True, ignore=special_files)
            elif entry.is_symlink() or entry.is_file():
                shutil.copy2(entry, copy, follow_symlinks=False)


def skill_directories() -> dict[str, Path]:
    """Return, by agent, where `skill install` puts cyberine's skill."""
    claude = Path(os.environ.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude")
    return {"claude": claude / "skills/cyberine", "codex": Path.home() / ".agents/skills/cyberine"}


async def share_downloads(home: Home, stage: Stage) -> None:
    async with holding(home.downloads.with_suffix(".lock"), 600, what="the downloads"):
        await in_thread(home.share_downloads, stage)


async def sandbox_for(user_only: UserOnlySettings) -> Sandbox | None:
    """Return the sandbox that jobs get here. Raise if one is required and there is none."""
    found = await find_sandbox(user_only)
    if isinstance(found, Sandbox):
        return found
    if user_only.sandbox == "required":
        raise UsageError(
            f"the sandbox is required, but {found.cause}",
            hint=f'{found.remedy} Or set sandbox = "auto" in your own cyberine.toml.',
        )
    return None


_probed: dict[str, Sandbox | NoSandbox] = {}


async def find_sandbox(user_only: UserOnlySettings) -> Sandbox | NoSandbox:
    if user_only.sandbox == "off":
        return NoSandbox('it is set to "off"', 'Set sandbox = "auto" in your own cyberine.toml.')
    program = shutil.which("bwrap")
    if program is None:
        return NoSandbox("bubblewrap (bwrap) is not installed", "Install bubblewrap.")
    if program not in _probed:
        _probed[program] = await _probe(program)
    if isinstance(found := _probed[program], NoSandbox):
        return found
    key = user_only.temporal and user_only.temporal.client_key
    writable = [user_path(directory).resolve() for directory in user_only.writable]
    return Sandbox(program, found.overlays, writable, [user_path(key)] if key else [])


async def _probe(program: str) -> Sandbox | NoSandbox:
    """Try bubblewrap out: overlays need 0.11, and a file system that can hold their layers."""
    for overlays in (True, False):
        directory = Path(tempfile.mkdtemp(prefix="probe-", dir=state_home()))
        home = Home(directory, directory / "downloads", overlays)
        try:
            mounts = (
                home.mounts(_roots({}, [], overlays=True), [], home.job_layer) if overlays else {}
            )
            argv = [program, *_BASE, *(word for words in mounts.values() for word in words), "true"]
            result = await capture(Command(argv, Path("/"), os.environ), timeout=_PROBE_SECONDS)
        finally:
            await in_thread(remove_tree, directory)
        if result.code == 0:
            return Sandbox(program, overlays)
    output = one_line(result.stderr.decode(errors="replace"))
    return NoSandbox(f"bubblewrap is installed, but does not work here: {output}", NAMESPACE_HINT)


def _credential_paths(env: Mapping[str, str]) -> set[Path]:
    """Find the user's logins, in the home and wherever a variable has moved them."""
    paths = [Path.home() / name for name in _CREDENTIALS]
    paths += [
        Path(place, name.removeprefix(f"{directory}/"))
        for variable, directory in _MOVED_BY.items()
        for place in {env.get(variable, ""), os.environ.get(variable, "")}
        for name in _CREDENTIALS
        if place.startswith("/") and name.startswith(f"{directory}/")
    ]
    found = set(_existing(paths)) - set(_TEMPORARY)
    return {path for path in found if found.isdisjoint(path.parents)}


def _roots(env: Mapping[str, str], taken: Collection[Path], *, overlays: bool) -> list[Path]:
    """List the home directory, and those that links in it or variables make a part of it."""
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
    return {Path(found) for text in texts for found in re.findall(pattern, text)}


def _existing(paths: Iterable[Path]) -> Iterator[Path]:
    return (path.resolve() for path in dict.fromkeys(paths) if os.path.exists(path))  # noqa: PTH110


def _bind_in_place(paths: Iterable[Path], *, writable: bool = False) -> list[str]:
    return [word for path in _existing(paths) for word in Mount(path, path, writable).arguments()]
