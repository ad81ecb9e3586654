import os
import sys
import zlib
from pathlib import Path

import pytest
from hypothesis import settings

from cyberined.model.engine import CLIS
from tests.project import Project, tool

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

_ONLY_IF_ASKED = {
    "aider": "drives the real aider",
    "toolchains": "needs a toolchain that CI does not install, such as Go or Maven",
    "slow": "is a further case with a slow program, for which CI's fifteen minutes have no room",
}
# Each start of these takes several seconds of processor time.
_SLOW_CLIS = ("opencode", "gemini")
_WITH_EVERY_CLI = ("test_opencode", "test_gemini", "test_a_job_edits", "test_a_read_only_job")
_SLOW_WITHOUT_A_SANDBOX = ("test_five_clis", "test_after_random", "test_it_has_what_it_has")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "no_sandbox: the case of `either` with the sandbox off")
    for marker, meaning in _ONLY_IF_ASKED.items():
        config.addinivalue_line("markers", f"{marker}: {meaning}; runs only with `-m {marker}`")


def _is_slow(item):
    values = list(map(str, item.callspec.params.values())) if hasattr(item, "callspec") else []
    if any(name in item.name for name in _SLOW_WITHOUT_A_SANDBOX):
        return "off" in values or "no sandbox" in values
    return (
        ("lab" in item.fixturenames or item.path.name == "test_sessions.py")
        and not any(name in item.nodeid for name in _WITH_EVERY_CLI)
        and any(cli in values for cli in _SLOW_CLIS)
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    for item in filter(_is_slow, items):
        item.add_marker("slow")
    for marker in _ONLY_IF_ASKED:
        if marker not in config.getoption("markexpr"):
            unasked = [item for item in items if item.get_closest_marker(marker)]
            config.hook.pytest_deselected(items=unasked)
            items[:] = [item for item in items if item not in unasked]
    if hasattr(config, "workerinput"):
        # In the files' order, all processes would be in the tests that mostly wait at one time.
        items.sort(key=lambda item: zlib.crc32(item.nodeid.encode()))


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if (
        os.environ.get("CYBERINE_TESTS_MUST_NOT_SKIP")
        and reporter
        and reporter.stats.get("skipped")
    ):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(scope="session", autouse=True)
def bubblewrap_on_path(tmp_path_factory):
    """The one that .ci/run installs lies beside a git that most tests must not use."""
    if path := tool("bwrap"):
        (directory := tmp_path_factory.mktemp("bwrap")).joinpath("bwrap").symlink_to(path)
        os.environ["PATH"] += f"{os.pathsep}{directory}"


@pytest.fixture(scope="session")
def programs(tmp_path_factory):
    """A directory for PATH with this machine's programs, but none of its agents."""
    directory = tmp_path_factory.mktemp("bin")
    found = {}
    for place in ("/bin", "/usr/bin", *reversed(os.environ["PATH"].split(os.pathsep))):
        if place in ("/bin", "/usr/bin") or (Path(place) / "git").exists():
            found |= {path.name: path for path in Path(place).glob("*")}
    found |= {name: path for name in ("bwrap", "git-lfs") if (path := tool(name))}
    for name, path in found.items():
        if name not in (*CLIS, "cursor-agent"):
            (directory / name).symlink_to(path)
    return f"{Path(sys.executable).parent}{os.pathsep}{directory}"


@pytest.fixture
def blank(tmp_path, programs):
    """A sealed home, with no repository yet."""
    project = Project(tmp_path, programs)
    yield project
    project.end_processes()


@pytest.fixture
def project(blank):
    blank.git("init", "--quiet", "--initial-branch=main")
    blank.commit({"README.md": "hello\n", ".gitignore": "*.ignored\n.env\n__pycache__/\n"})
    return blank


@pytest.fixture(params=["sandbox", pytest.param("no sandbox", marks=pytest.mark.no_sandbox)])
def either(project, request):
    project.needs_sandbox() if request.param == "sandbox" else project.configure_user(sandbox="off")
    return project
