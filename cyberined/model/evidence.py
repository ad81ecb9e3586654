"""What candidates' tests say about each other."""

from collections.abc import Iterable, Mapping
from typing import Literal

Cell = Literal["passed", "failed", "flaky"]
Matrix = Mapping[str, Mapping[str, Cell]]
"""By candidate, how its code fares under each rival's tests. Its own it has passed already."""

NewTests = Literal["fail-at-start", "pass-at-start", "inconclusive", "none"]


def _passers(matrix: Matrix, author: str) -> int:
    return sum(name == author or row.get(author) == "passed" for name, row in matrix.items())


def _failed(matrix: Matrix, name: str) -> Iterable[str]:
    return (author for author, cell in matrix[name].items() if cell == "failed")


def damning(matrix: Matrix, name: str) -> list[str]:
    """The authors of the tests that it fails although most candidates pass them."""
    return [
        author for author in _failed(matrix, name) if 2 * _passers(matrix, author) > len(matrix)
    ]


def telling_failures(matrix: Matrix, name: str) -> list[str]:
    """Tests that only their author passes may be wrong or tied to its names, and do not count."""
    return [author for author in _failed(matrix, name) if _passers(matrix, author) > 1]


def survivors(matrix: Matrix) -> list[str]:
    """Those that fail no tests which most pass; if all do, those that fail the fewest."""
    fewest = min(len(damning(matrix, name)) for name in matrix)
    return [name for name in matrix if len(damning(matrix, name)) == fewest]


def best_attested(matrix: Matrix) -> list[str]:
    """The survivors in the order to take them with no judge: fewest failures, then as given."""
    return sorted(survivors(matrix), key=lambda name: len(telling_failures(matrix, name)))
