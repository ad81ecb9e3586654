from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.agents.desk import Desk
from tests.agents.lab import Lab, open_lab


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "aider: drives the real aider; runs only with `-m aider`")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if "aider" not in config.getoption("markexpr"):
        unasked = [item for item in items if item.get_closest_marker("aider")]
        config.hook.pytest_deselected(items=unasked)
        items[:] = [item for item in items if item not in unasked]


@pytest.fixture
def lab(tmp_path: Path, program: str) -> Iterator[Lab]:
    """A lab for the CLI that the test's `program` parameter names."""
    with open_lab(tmp_path / "home", program) as opened:
        yield opened


@pytest.fixture
def desk(tmp_path: Path, lab: Lab) -> Desk:
    return Desk(tmp_path, lab.env)
