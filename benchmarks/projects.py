"""Real published projects at pinned versions, fetched from the package registries on first use.

`python -m benchmarks.projects NAME DIRECTORY` makes a git repository of one.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

_DEBIAN_RELEASE = "bookworm"
_DEBIAN_KEYS = "/usr/share/keyrings/debian-archive-keyring.gpg"
_DEBIAN_MAVEN = "/usr/share/maven-repo"
_CHROMIUM = "/usr/bin/chromium"


def cache_directory() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    (directory := base / "cyberine-projects").mkdir(parents=True, exist_ok=True)
    return directory


def _run(directory: Path, *argv: str) -> str:
    done = subprocess.run(argv, cwd=directory, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(argv)} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout


def _unpack(scratch: Path, archive: str) -> Path:
    (tree := scratch / "tree").mkdir()
    (file,) = (path for path in scratch.glob(archive) if path.suffix != ".asc")
    _run(tree, "tar", "--extract", "--no-same-owner", "--strip-components=1", f"--file={file}")
    return tree


def sdist(package: str, version: str, scratch: Path) -> Path:
    download = ("pip", "download", "--quiet", "--no-deps", "--no-binary", package)
    _run(scratch, sys.executable, "-m", *download, f"{package}=={version}")
    return _unpack(scratch, "*.tar.gz")


def npm_package(package: str, version: str, scratch: Path) -> Path:
    _run(scratch, "npm", "pack", "--silent", f"{package}@{version}")
    return _unpack(scratch, "*.tgz")


def debian_source(package: str, version: str, scratch: Path) -> Path:
    """Fetch the upstream archive of a source package, without Debian's patches."""
    state = cache_directory() / "apt"
    # An index of its own, as few machines list sources and changing that takes root.
    apt = (
        *("apt-get", "-qq", "-o", f"Dir::Etc::SourceList={state}/sources.list"),
        *("-o", "Dir::Etc::SourceParts=-", "-o", f"Dir::State::Lists={state}/lists"),
        *("-o", f"Dir::Cache={state}"),
    )
    if not any(state.glob("lists/*Sources*")):
        query = ("indextargets", "--format", "$(REPO_URI)", f"Codename: {_DEBIAN_RELEASE}")
        if not (mirrors := _run(scratch, "apt-get", *query, "Label: Debian").split()):
            raise RuntimeError(f"apt knows no mirror of Debian {_DEBIAN_RELEASE}.")
        (state / "lists/partial").mkdir(parents=True, exist_ok=True)
        line = f"deb-src [signed-by={_DEBIAN_KEYS}] {mirrors[0]} {_DEBIAN_RELEASE} main\n"
        (state / "sources.list").write_text(line)
        _run(scratch, *apt, "update")
    _run(scratch, *apt, "source", "--tar-only", "--download-only", package)
    return _unpack(scratch, f"{package}_{version}*.orig.tar.*")


def debian_crate(package: str, version: str, scratch: Path) -> Path:
    """Fetch a published crate, which Debian ships as source in a binary package."""
    _run(scratch, "apt-get", "-qq", "download", f"librust-{package}-dev")
    _run(scratch, "dpkg-deb", "--extract", str(next(scratch.glob("*.deb"))), "files")
    tree = scratch / f"files/usr/share/cargo/registry/{package}-{version}"
    (tree / ".cargo-checksum.json").unlink()
    return tree


def _use_debian_maven(tree: Path) -> None:
    """Build offline with Debian's Maven artifacts, as Debian does.

    The plugins that publish, or that generate files which are committed, are dropped.
    """
    pom = (tree / "pom.xml").read_text()
    pom = re.sub(
        r"(?s)[ \t]*<plugin>.*?</plugin>\s*\n",
        lambda plugin: plugin[0] if "maven-compiler-plugin" in plugin[0] else "",
        pom,
    )
    for artifact, version in (("junit", "4.x"), ("maven-compiler-plugin", "3.10.1")):
        pom = re.sub(
            rf"(<artifactId>{artifact}</artifactId>\s*<version>)[^<]*", rf"\g<1>{version}", pom
        )
    (tree / "pom.xml").write_text(pom)
    (tree / ".mvn").mkdir()
    (tree / ".mvn/maven.config").write_text(f"--offline\n-Dmaven.repo.local={_DEBIAN_MAVEN}\n")


_SERDE = (
    *("serde", "serde-derive", "serde-json", "proc-macro2", "quote", "syn", "unicode-ident"),
    *("itoa", "ryu", "indexmap", "hashbrown", "autocfg"),
)


def _use_debian_serde(tree: Path) -> None:
    """Have cargo take serde, and what that needs, from Debian's packages in place of crates.io."""
    if not (crates := cache_directory() / "crates").exists():
        with tempfile.TemporaryDirectory(dir=cache_directory()) as name:
            scratch = Path(name)
            _run(scratch, "apt-get", "-qq", "download", *(f"librust-{one}-dev" for one in _SERDE))
            for archive in scratch.glob("*.deb"):
                _run(scratch, "dpkg-deb", "--extract", str(archive), "files")
            (scratch / "files/usr/share/cargo/registry").rename(crates)
    (tree / ".cargo").mkdir()
    (tree / ".cargo/config.toml").write_text(
        f'[source.crates-io]\nreplace-with = "debian"\n[source.debian]\ndirectory = "{crates}"\n'
    )


def _replace(path: Path, old: str, new: str) -> None:
    if old not in (text := path.read_text()):
        raise RuntimeError(f"{path} does not have {old!r}")
    path.write_text(text.replace(old, new, 1))


def _test_kintos_databases(tree: Path) -> None:
    """Run only the tests of the caches and the migrations, as all of them take minutes."""
    paths = '["tests/core/test_cache*.py", "tests/core/test_storage_migrations.py"]'
    _replace(tree / "pyproject.toml", 'testpaths = ["tests"]', f"testpaths = {paths}")


def _use_debian_chromium(tree: Path) -> None:
    """Test Tabulator in a browser that needs no download, and build only the script under test."""
    device = "...devices['Desktop Chrome']"
    browser = f"launchOptions: {{ executablePath: '{_CHROMIUM}' }}"
    _replace(tree / "playwright.config.js", device, f"{device}, {browser}")
    _replace(tree / "package.json", 'rollup.mjs",', 'rollup.mjs --environment TARGET:umd",')
    # Its tests' server is `npx serve`, which would be fetched at any version during the check.
    _replace(tree / "package.json", '"sass":', '"serve": "14.2.8",\n    "sass":')


class Project(NamedTuple):
    name: str
    version: str
    language: str
    source: Callable[[str, str, Path], Path]
    package: str
    """Its name in the registry."""
    needs: tuple[str, ...]
    """The programs, or the absolute paths, that its tests need."""
    ignored: tuple[str, ...] = ()
    """What to put in .gitignore, where the published archive leaves that file out."""
    adapt: Callable[[Path], None] | None = None

    def missing_tools(self) -> list[str]:
        return [
            need
            for need in self.needs
            if not (Path(need).exists() if need[0] == "/" else shutil.which(need))
        ]

    def fetch(self) -> Path:
        """Return the directory of its published files, in the cache. Do not change it."""
        cached = cache_directory() / f"{self.name}-{self.version}"
        if not cached.exists():
            with tempfile.TemporaryDirectory(dir=cache_directory()) as scratch:
                self.source(self.package, self.version, Path(scratch)).rename(cached)
        return cached

    def create(self, directory: Path) -> Path:
        """Make `directory` a git repository whose branch main has the project as one commit."""
        shutil.copytree(self.fetch(), directory, symlinks=True, dirs_exist_ok=True)
        if self.ignored:
            (directory / ".gitignore").write_text("".join(f"{line}\n" for line in self.ignored))
        if self.adapt:
            self.adapt(directory)
        identity = ("-c", "user.name=Bench", "-c", "user.email=bench@example.com")
        _run(directory, "git", "init", "--quiet", "--initial-branch=main")
        # A project may track files that its own rules ignore.
        _run(directory, "git", "add", "--all", *(() if self.ignored else ["--force"]))
        subject = f"Import {self.name} {self.version}"
        _run(directory, "git", *identity, "commit", "--quiet", "--no-gpg-sign", "-m", subject)
        return directory


_PYTHON_OUTPUT = ("__pycache__/", "*.egg-info/", ".venv/")
_CMAKE = ("cmake", "make", "cc")
_MAVEN = (
    *("mvn", "javac", f"{_DEBIAN_MAVEN}/junit/junit/4.x"),
    *(
        f"{_DEBIAN_MAVEN}/org/apache/maven/plugins/maven-{name}-plugin"
        for name in ("compiler", "resources", "surefire")
    ),
)

PROJECTS = {
    project.name: project
    for project in (
        Project("click", "8.1.8", "Python", sdist, "click", ("python3",), _PYTHON_OUTPUT),
        Project("pygments", "2.18.0", "Python", sdist, "pygments", ("python3",)),
        Project("cachetools", "5.5.2", "Python", sdist, "cachetools", ("python3",), _PYTHON_OUTPUT),
        Project(
            "cron-validator", "1.3.1", "TypeScript", debian_source, "node-cron-validator", ("npm",)
        ),
        Project(
            "compare-versions",
            "5.0.1",
            "TypeScript",
            debian_source,
            "node-compare-versions",
            ("npm",),
        ),
        Project("htmlparser2", "8.0.1", "TypeScript", debian_source, "node-htmlparser2", ("npm",)),
        Project("strsim", "0.10.0", "Rust", debian_crate, "strsim", ("cargo",)),
        Project("mux", "1.8.0", "Go", debian_source, "golang-github-gorilla-mux", ("go",)),
        Project("envy", "0.4.2", "Rust", debian_crate, "envy", ("cargo",), adapt=_use_debian_serde),
        Project(
            "toml", "0.5.11", "Rust", debian_crate, "toml", ("cargo",), adapt=_use_debian_serde
        ),
        Project("nanomsg", "1.1.5", "C", debian_source, "nanomsg", (*_CMAKE, "bwrap")),
        Project("jsoncpp", "1.9.5", "C++", debian_source, "libjsoncpp", (*_CMAKE, "c++")),
        Project("cjson", "1.7.15", "C", debian_source, "cjson", _CMAKE),
        Project("tinyxml2", "9.0.0", "C++", debian_source, "tinyxml2", (*_CMAKE, "c++")),
        Project(
            "json-simple",
            "2.3.0",
            "Java",
            debian_source,
            "json-simple",
            _MAVEN,
            adapt=_use_debian_maven,
        ),
        Project(
            "kinto",
            "26.5.0",
            "Python, PostgreSQL, Redis",
            sdist,
            "kinto",
            ("uv", "psql", "/usr/lib/postgresql", "redis-server"),
            adapt=_test_kintos_databases,
        ),
        Project(
            "tabulator",
            "6.4.0",
            "JavaScript, Playwright",
            npm_package,
            "tabulator-tables",
            ("npm", _CHROMIUM),
            ("node_modules/", "dist/js/", "playwright-report/", "test-results/"),
            adapt=_use_debian_chromium,
        ),
    )
}

if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in PROJECTS:
        sys.exit(f"usage: python -m benchmarks.projects {{{','.join(PROJECTS)}}} DIRECTORY")
    PROJECTS[sys.argv[1]].create(Path(sys.argv[2]))
