import os
import sys
import zlib
from pathlib import Path

import pytest
from hypothesis import settings

from cyberined.model.engine import CLIS
from cyberined.system.interpreter import collect_garbage_less_often
from tests.project import Project, tool

collect_garbage_less_often()
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

_PASTA_STAND_IN = """#!/bin/sh
[ -z "$USE_REAL_PASTA" ] || exec {pasta} "$@"
until [ "$1" = -- ]; do shift; done
as_root="--unshare-user --uid 0 --gid 0 --cap-add ALL"
exec "${{0%/*}}/bwrap" --dev-bind / / --unshare-net $as_root "$@"
"""
"""A job's network with no way out, for tests that do not call `needs_sandbox`.

It takes a tenth of pasta's time to start, and the tests start thousands of jobs.
"""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if hasattr(config, "workerinput"):
        # In the files' order, all processes would be in the tests that mostly wait at one time.
        items.sort(key=lambda item: zlib.crc32(item.nodeid.encode()))
        items.sort(key=lambda item: not item.get_closest_marker("long"))


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if (
        os.environ.get("CYBERINE_TESTS_MUST_NOT_SKIP")
        and reporter
        and reporter.stats.get("skipped")
    ):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(autouse=True)
def one_core(request):
    """Keep a test's processes on one core if tests run side by side.

    Waking another core is slow in a virtual machine, and many tools start a thread for each core.
    """
    worker = getattr(request.config, "workerinput", None)
    if not worker or sys.platform != "linux" or request.node.get_closest_marker("races"):
        yield
        return
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[int(worker["workerid"].removeprefix("gw")) % len(cores)]])
    yield
    os.sched_setaffinity(0, cores)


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
    if "bwrap" in found and (pasta := found.pop("pasta", None)):
        (directory / "pasta").write_text(_PASTA_STAND_IN.format(pasta=pasta))
        (directory / "pasta").chmod(0o755)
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


@pytest.fixture(params=["sandbox", "no sandbox"])
def either(project, request):
    if request.param == "sandbox":
        project.needs_sandbox(real_pasta=False)
    else:
        project.configure_user(sandbox="off")
    return project
