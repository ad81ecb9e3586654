"""Running jobs with no sandbox. Variables and links lead them away from the user's checkout."""

import os
import shutil
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from itertools import islice
from pathlib import Path

from cyberined.git.repository import Repository
from cyberined.git.worktree import Worktree
from cyberined.sandbox.base import Assessment, Sandbox, Session, SessionSpec, View, ViewSpec
from cyberined.sandbox.network import AS_NOBODY
from cyberined.system.files import read_untrusted, replace_file
from cyberined.system.process import Command, capture_blocking
from cyberined.system.tasks import in_thread

_SEARCH_PATHS = (
    *("PATH", "PYTHONPATH", "NODE_PATH", "PERL5LIB", "RUBYLIB", "CLASSPATH", "GOWORK"),
    *("BUNDLE_GEMFILE", "CPATH", "MYPYPATH", "LD_LIBRARY_PATH"),
)
_SHEBANG_BYTES = 512
_MAX_SIBLINGS = 500


@dataclass(frozen=True)
class NoSandbox(Sandbox):
    confines = False
    cause: str
    remedy: str

    def session(self, spec: SessionSpec) -> Session:
        return _Session(spec, self.user_only, spec.home(overlays=False))

    async def assess(self) -> list[Assessment]:
        detail = (
            f"none, as {self.cause}. Each job has its own git repository, but can read and write "
            "whatever you can, your checkout, credentials and databases included. Checks run one "
            "at a time"
        )
        return [Assessment("sandbox", detail, self.remedy)]


class _Session(Session):
    has_own_home = False

    def present_worktree(self, env: Mapping[str, str]) -> dict[str, str]:
        assert self.spec.repository
        worktree, private = self.spec.repository
        worktree.link(private.git_dir)
        _link_siblings(worktree)
        return _redirected_to_worktree(self.spec, worktree.repo, env)

    def view(self, spec: ViewSpec) -> View:
        return _ServiceView(self.cwd) if spec.service_directory else View(self.cwd)


class _ServiceView(View):
    @asynccontextmanager
    async def wrapping(
        self, env: Mapping[str, str], exposed: Iterable[Path] = ()
    ) -> AsyncIterator[list[str]]:
        """Keep a service from seeing itself as root, as PostgreSQL then refuses to start."""
        yield list(AS_NOBODY) if os.getuid() == 0 and await in_thread(_can_be_nobody) else []


@cache
def _can_be_nobody() -> bool:
    with suppress(OSError):
        command = Command([*AS_NOBODY, "true"], Path("/"), os.environ)
        return capture_blocking(command, timeout=60).code == 0
    return False


def _link_siblings(worktree: Worktree) -> None:
    """Make `../shared` lead where it does from the checkout."""
    if (checkout := worktree.repo.checkout) is None:
        return
    with suppress(OSError):
        for sibling in islice(checkout.parent.iterdir(), _MAX_SIBLINGS):
            link = worktree.path.parent / sibling.name
            if sibling.name[0] != "." and sibling.is_dir() and not os.path.lexists(link):
                link.symlink_to(worktree.path if sibling == checkout else sibling)


def _redirected_to_worktree(
    spec: SessionSpec, repo: Repository, env: Mapping[str, str]
) -> dict[str, str]:
    """Return the variables that lead a job's imports away from the checkout."""
    checkout, worktree = repo.checkout, spec.worktree

    def moved(entry: str) -> str:
        path = Path(entry).resolve()
        if checkout and entry.startswith("/") and path.is_relative_to(checkout):
            # What the worktree lacks, such as a virtualenv, is still best found in the checkout.
            mirror = worktree / path.relative_to(checkout)
            return str(mirror) if mirror.exists() else entry
        return entry

    changed = {
        name: os.pathsep.join(map(moved, env[name].split(os.pathsep)))
        for name in _SEARCH_PATHS
        if env.get(name)
    }
    places = (str(repo.root), str(spec.directory.parent), str(worktree))
    template = files(__package__).joinpath("sitecustomize.py.in").read_text(encoding="utf-8")
    (directory := spec.scratch / "python").mkdir(exist_ok=True)
    (directory / "sitecustomize.py").write_text(template.replace("@PLACES@", ascii(places)))
    first = [str(directory), *filter(None, [changed.get("PYTHONPATH")])]
    search_path = changed.get("PATH", os.defpath).split(os.pathsep)
    for number, entry in enumerate(search_path):
        mirror = _mirror_virtualenv(Path(entry).parent, directory / str(number), repo.root)
        search_path[number] = str(mirror or entry)
    return changed | {"PYTHONPATH": os.pathsep.join(first), "PATH": os.pathsep.join(search_path)}


def _mirror_virtualenv(venv: Path, mirror: Path, checkout: Path) -> Path | None:
    """Mirror a virtualenv that names the checkout, and return the mirror's `bin`.

    The mirror has the redirection among its packages, so it holds without PYTHONPATH too.
    """
    sites = list(venv.glob("lib/python*/site-packages")) if (venv / "pyvenv.cfg").is_file() else []
    hints = (
        file for site in sites for glob in ("*.pth", "_*editable*.py") for file in site.glob(glob)
    )
    if not any(os.fsencode(checkout) in file.read_bytes() for file in hints):
        return None
    for site in sites:
        (own := mirror / site.relative_to(venv)).mkdir(parents=True)
        # As a plain path too, by which pip tells what to keep out of an isolated build.
        (own / "packages.pth").write_text(f"{site}\nimport site; site.addsitedir({str(site)!a})\n")
        # Under another name, as the interpreter's own sitecustomize would come first.
        shutil.copy(mirror.parent / "sitecustomize.py", own / "_cyberine_redirect.py")
        (own / "redirect.pth").write_text("import _cyberine_redirect\n")
    shutil.copy(venv / "pyvenv.cfg", mirror)
    (mirror / "bin").mkdir()
    for program in (venv / "bin").iterdir():
        head = read_untrusted(program, _SHEBANG_BYTES)
        if head.startswith(b"#!") and os.fsencode(venv / "bin") in head:
            script = program.read_bytes().replace(
                os.fsencode(venv / "bin"), os.fsencode(mirror / "bin"), 1
            )
            replace_file(mirror / "bin" / program.name, script, 0o755)
        else:
            (mirror / "bin" / program.name).symlink_to(program.resolve())
    return mirror / "bin"
