"""The bubblewrap sandbox. It limits writing and hides credentials; the network stays open."""

import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from cyberined.errors import UsageError
from cyberined.model.trust import Trust
from cyberined.system.folders import config_home, state_home, user_path
from cyberined.system.process import Command, capture
from cyberined.text import one_line
from cyberined.workers.pool import Slot

_BASE = (
    *("--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc"),
    *("--unshare-pid", "--die-with-parent", "--new-session", "--cap-drop", "ALL"),
)
_TMP = Path("/tmp")
_CACHES = (
    *(".cache", ".npm", ".cargo/registry", ".cargo/git", "go/pkg", ".gradle/caches"),
    *(".gradle/wrapper", ".m2/repository", ".nuget/packages", ".bun/install/cache", ".yarn/berry"),
    *(".local/share/pnpm/store", ".local/share/uv/python", ".hex/packages", ".bundle/cache"),
)
_CACHE_VARIABLES = (
    "XDG_CACHE_HOME",
    "UV_CACHE_DIR",
    "PIP_CACHE_DIR",
    "GOCACHE",
    "GOMODCACHE",
    "npm_config_cache",
)
_CREDENTIALS = (
    *(".ssh", ".gnupg", ".aws", ".azure", ".kube", ".docker", ".netrc", ".git-credentials"),
    *(".pypirc", ".password-store", ".cargo/credentials.toml", ".cache/huggingface/token"),
    *(".config/gh", ".config/glab-cli", ".config/gcloud", ".config/git/credentials"),
    *(".local/share/keyrings", ".claude", ".claude.json", ".codex", ".gemini", ".reasonix"),
    *(".local/share/opencode", ".aider", ".aider.conf.yml", ".comate"),
)
# Through these sockets, a job could have a program started outside the sandbox.
_ESCAPES = ("/run/docker.sock", "/run/podman")
_ESCAPE_VARIABLES = ("XDG_RUNTIME_DIR", "SSH_AUTH_SOCK")

_troubles: dict[str, str | None] = {}


@dataclass(frozen=True)
class Sandbox:
    program: str
    writable: Sequence[Path]
    secrets: Sequence[Path]

    def around(
        self,
        slot: Slot,
        env: Mapping[str, str],
        mentioned: Iterable[str],
        own: Sequence[Path],
        *,
        read_only: bool,
    ) -> list[str]:
        """What goes before a command. A later mount lies over an earlier one.

        `mentioned` is the text of the commands, and `own` the engine's own state.
        """
        repo, home = slot.repo, Path.home()
        private_tmp = slot.scratch / "tmp"
        private_tmp.mkdir(exist_ok=True)
        # Not /dev/null, which cannot be opened through such a mount: programs would fail on it.
        (blank := slot.folder / "blank").touch()
        for path in (path for path in own if not path.suffix):
            path.mkdir(parents=True, exist_ok=True)
        for cache in _CACHES[:2]:
            if home.is_dir() and os.access(home, os.W_OK):
                (home / cache).mkdir(exist_ok=True)
        caches = [home / name for name in _CACHES] + _paths_in(env, _CACHE_VARIABLES)
        hidden = [*(home / name for name in _CREDENTIALS), *map(Path, _ESCAPES)]
        hidden += [*_paths_in(env, _ESCAPE_VARIABLES), config_home(), state_home(), *self.secrets]
        protected = [*hidden, repo.root, repo.git_dir]
        # A folder that merely contains the repository or a secret does not open those up.
        named = [path for path in self.writable if any(map(path.is_relative_to, protected))]
        needed = [*mentioned, *env.values(), str(repo.root), str(slot.folder), sys.prefix, __file__]

        mounts = ["--bind", str(private_tmp), str(_TMP)]
        mounts += _mount("--ro-bind", _tops_in_tmp(needed))
        mounts += _mount("--bind", [*caches, *(p for p in self.writable if p not in named)])
        for path in _existing(hidden):
            mounts += (
                ["--tmpfs", str(path)] if path.is_dir() else ["--ro-bind", str(blank), str(path)]
            )
        mounts += _mount("--ro-bind", [repo.root, repo.git_dir])
        mounts += _mount("--bind", [*named, *own, slot.scratch])
        mounts += _mount("--ro-bind" if read_only else "--bind", [slot.worktree.path])
        if git_dir := slot.worktree.git_dir:  # enough to commit on a detached HEAD
            objects = repo.git_dir / "objects"
            mounts += _mount("--bind", [git_dir, objects, repo.git_dir / "lfs"])
            links = [git_dir / name for name in ("commondir", "gitdir", "config.worktree")]
            packed = [objects / "pack", objects / "info"]
            mounts += _mount("--ro-bind", [slot.worktree.path / ".git", *links, *packed])
        return [self.program, *_BASE, *mounts, "--setenv", "TMPDIR", str(_TMP), "--"]


async def sandbox_for(trust: Trust) -> Sandbox | None:
    if trust.sandbox == "off":
        return None
    if (trouble := await sandbox_trouble()) is None:
        writable = [user_path(folder).resolve() for folder in trust.writable]
        key = trust.temporal and trust.temporal.client_key
        return Sandbox(str(shutil.which("bwrap")), writable, [user_path(key)] if key else [])
    if trust.sandbox == "required":
        raise UsageError(
            f"the sandbox is required, but {trouble}",
            hint='Install bubblewrap, or set sandbox = "auto" in your own cyberine.toml.',
        )
    return None


async def sandbox_trouble() -> str | None:
    """Why there can be no sandbox here. Some systems forbid the namespaces that it needs."""
    program = shutil.which("bwrap")
    if program is None:
        return "bubblewrap (bwrap) is not installed"
    if program not in _troubles:
        tried = await capture(Command([program, *_BASE, "true"], Path("/"), os.environ), timeout=60)
        said = one_line(tried.stderr.decode(errors="replace"))
        _troubles[program] = f"bubblewrap does not work here: {said}" if tried.code else None
    return _troubles[program]


def _paths_in(env: Mapping[str, str], variables: Iterable[str]) -> list[Path]:
    return [Path(env[name]) for name in variables if env.get(name, "").startswith("/")]


def _tops_in_tmp(texts: Iterable[str]) -> list[Path]:
    """The job's /tmp is its own, but what it was pointed at in the real one stays readable."""
    patterns = (r"(?<![\w/])/tmp/[^/\s'\":;]+", r"^/tmp/[^/]+")
    return sorted(
        {Path(top) for text in texts for one in patterns for top in re.findall(one, text)}
    )


def _existing(paths: Iterable[Path]) -> Iterator[Path]:
    return (path.resolve() for path in dict.fromkeys(paths) if os.path.exists(path))  # noqa: PTH110


def _mount(how: str, paths: Iterable[Path]) -> list[str]:
    return [word for path in _existing(paths) for word in (f"{how}-try", str(path), str(path))]
