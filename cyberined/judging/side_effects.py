"""Whether new code in a test file could change how the old tests come out.

Where a runner loads all files into one process, a new test can patch the code that the old ones
are meant to catch. A suspicion only costs one more run of the suite, without that file.
"""

import ast
import operator
import re
from collections import Counter, deque
from collections.abc import Iterator
from pathlib import PurePosixPath

_JAVASCRIPT = (".js", ".cjs", ".mjs", ".ts", ".cts", ".mts", ".jsx", ".tsx")
_JAVASCRIPT_STRING = re.compile(r"""'(?:\\.|[^'\\\n])*'|"(?:\\.|[^"\\\n])*\"""")
_JAVASCRIPT_TESTS = re.compile(r"(?:\s*(?:import \{\} from ''|(?:it|test|describe)\(\));?)*\s*")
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
        (*_JAVASCRIPT, ".rb", ".php"),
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


def only_adds_tests(path: str, old: bytes, new: bytes) -> bool:
    """Say whether the file's old tests are as they were, with nothing new but further tests."""
    suffix = PurePosixPath(path).suffix
    if suffix in _JAVASCRIPT:
        return _only_adds_calls(old.decode(errors="replace"), new.decode(errors="replace"))
    try:
        words = set(re.findall(r"\w+", old.decode(errors="replace")))
        return suffix == ".py" and _only_adds_definitions(
            ast.parse(old).body, ast.parse(new).body, words
        )
    except (SyntaxError, ValueError, RecursionError):
        return False


def _only_adds_definitions(old: list[ast.stmt], new: list[ast.stmt], taken: set[str]) -> bool:
    pending = deque(old)
    for statement in new:
        if pending and _is_kept(pending[0], statement, taken):
            pending.popleft()
        elif not _is_new_test(statement, taken):
            return False
    return not pending


def _is_kept(old: ast.stmt, new: ast.stmt, taken: set[str]) -> bool:
    if isinstance(old, ast.ClassDef) and isinstance(new, ast.ClassDef):
        heads = (
            [one.name, *map(ast.dump, (*one.bases, *one.keywords, *one.decorator_list))]
            for one in (old, new)
        )
        return operator.eq(*heads) and _only_adds_definitions(old.body, new.body, taken)
    if isinstance(old, ast.ImportFrom) and isinstance(new, ast.ImportFrom):
        before, after = ({(name.name, name.asname) for name in one.names} for one in (old, new))
        added = {alias or name for name, alias in after - before}
        is_same_module = (old.module, old.level) == (new.module, new.level)
        return is_same_module and before <= after and added.isdisjoint({*taken, "*"})
    return ast.dump(old) == ast.dump(new)


def _is_new_test(statement: ast.stmt, taken: set[str]) -> bool:
    """Say whether it is a test or an import, under a name that no old code uses."""
    if isinstance(statement, ast.Import | ast.ImportFrom):
        names = {(one.asname or one.name).partition(".")[0] for one in statement.names}
        return names.isdisjoint({*taken, "*"})
    return (
        isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
        and statement.name.lower().startswith("test")
        and statement.name not in taken
        and "autouse" not in ast.dump(statement)
    )


def _only_adds_calls(old: str, new: str) -> bool:
    """Say whether one run of lines was inserted, which holds only imports and calls of tests."""
    before, after = old.splitlines(), new.splitlines()
    at = next(
        (at for at, (one, other) in enumerate(zip(before, after, strict=False)) if one != other),
        len(before),
    )
    end = at + len(after) - len(before)
    added = "\n".join(after[at:end])
    # Comments and regular expressions could hide a bracket, and mocks are moved to the file's top.
    code = _JAVASCRIPT_STRING.sub("''", added)
    if end < at or after[end:] != before[at:] or re.search(r"[/`]|\bonly\b|[mM]ock\(", code):
        return False
    outermost, depth = "", 0
    for character in code:
        depth -= character in ")]}"
        outermost += character if depth <= 0 else ""
        depth += character in "([{"
    return depth == 0 and bool(_JAVASCRIPT_TESTS.fullmatch(outermost))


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
