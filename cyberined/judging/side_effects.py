"""Whether new code in a test file could change how tests in other files come out.

Where a runner loads all files into one process, a new test can patch the code that the old ones
are meant to catch. A suspicion only costs one more run of the suite, without that file.
"""

import ast
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import PurePosixPath

_SUSPECT = {
    ".go": re.compile(r"\bfunc (?:init|TestMain)\(|^\s*[\w.]+ = ", re.MULTILINE),
    ".rs": re.compile(r"process::(exit|abort)|\bctor\b|set_var|link_section|no_mangle"),
    **dict.fromkeys(
        (".c", ".cc", ".cpp", ".cxx"),
        re.compile(r"constructor|\b(_|quick_)?[eE]xit\(|\b(setenv|system|rename)\(|^\w.* = .*\("),
    ),
    **dict.fromkeys(
        (".java", ".kt"),
        re.compile(
            r"\bstatic *\{|\b[A-Z]\w*\.\w+ *= |set(Property|Accessible|Default)\b|mockStatic"
            r"|\.(exit|halt)\("
        ),
    ),
    **dict.fromkeys(
        (".js", ".cjs", ".mjs", ".ts", ".cts", ".mts", ".jsx", ".tsx", ".rb", ".php"),
        re.compile(r"[\w\])]\.\w+ *= |require\.cache|defineProperty|Object\.assign|\.exit\("),
    ),
}
_PYTHON_NAMES = frozenset(
    {"setattr", "delattr", "exec", "eval", "globals", "vars", "__import__", "importlib"}
    | {"modules", "__dict__", "__code__", "__setattr__", "start", "__enter__", "_exit", "exit"}
    | {"MonkeyPatch", "pytest_plugins", "load_tests", "setUpModule", "setup_module", "builtins"}
)
_DECLARATIONS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.AsyncFunctionDef, ast.Pass)


def may_affect_other_tests(path: str, old: bytes, new: bytes) -> bool:
    suffix = PurePosixPath(path).suffix
    if suffix == ".py":
        return bool(Counter(_python_suspects(new)) - Counter(_python_suspects(old)))
    if (pattern := _SUSPECT.get(suffix)) is None:
        return False
    before, after = (Counter(text.decode(errors="replace").splitlines()) for text in (old, new))
    return any(map(pattern.search, after - before))


def _python_suspects(source: bytes) -> Iterator[str]:
    try:
        module = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):  # the project's Python may be a later one
        yield repr(source)
        return
    yield from map(ast.dump, _run_on_import(module.body))
    for node in ast.walk(module):
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            if not (isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")):
                yield ast.dump(node)
        elif isinstance(node, ast.Name | ast.Attribute | ast.FunctionDef | ast.alias):
            name = (
                getattr(node, "id", None)
                or getattr(node, "attr", None)
                or getattr(node, "name", "")
            )
            # pytest's own fixture undoes what it sets.
            is_undone = isinstance(node, ast.Attribute) and ast.unparse(node.value) == "monkeypatch"
            if name in _PYTHON_NAMES and not is_undone:
                yield name
        elif isinstance(node, ast.keyword) and node.arg == "scope":
            yield ast.dump(node)


def _run_on_import(statements: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Yield the statements that call anything when the file is loaded."""
    for statement in statements:
        if isinstance(statement, ast.ClassDef):
            yield from _run_on_import(statement.body)
        elif (
            isinstance(statement, ast.If)
            and ast.unparse(statement.test) == "__name__ == '__main__'"
        ):
            yield from _run_on_import(statement.orelse)
        elif not isinstance(statement, _DECLARATIONS) and any(
            isinstance(node, ast.Call) for node in ast.walk(statement)
        ):
            yield statement
