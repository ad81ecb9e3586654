from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.agents.harness import Harness
from tests.agents.lab import Lab, open_lab


@pytest.fixture
def lab(tmp_path: Path, program: str) -> Iterator[Lab]:
    """Open a lab for the CLI that the test's `program` parameter names."""
    with open_lab(tmp_path / "home", program) as opened:
        yield opened


@pytest.fixture
def harness(tmp_path: Path, lab: Lab) -> Harness:
    return Harness(tmp_path, lab.env)
