"""Importing a module on first use, so that `--help` and `status` load only what they need."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import LazyLoader


@contextmanager
def lazy_imports() -> Iterator[None]:
    """Within this context, `from PACKAGE import MODULE` loads cyberine's modules lazily."""
    sys.meta_path.insert(0, finder := _LazyFinder())
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


class _LazyFinder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, _: object = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith("cyberined.") else None
        if spec and spec.loader:
            spec.loader = LazyLoader(spec.loader)
        return spec
