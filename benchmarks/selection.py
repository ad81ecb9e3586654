"""How often a right candidate wins: python -m benchmarks.selection PATH_TO_QUIXBUGS

The candidates are constructed, not written by agents. A right one is a QuixBugs program as
corrected. A wrong one is its published bug, or a mutant of it, that passes a weak check and fails
the full tests. All are really run; what each returns for each input decides every test.
"""

import ast
import copy
import json
import random
import resource
import signal
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import mean
from types import GeneratorType
from typing import Any, NamedTuple

from cyberined.judging.cross_test import MAX_SUITES
from cyberined.model.selection import Cell, Matrix, rank_by_failures, survivors

_FIELDS_A_PROGRAM = 3000
_TESTS_EACH = 3
_WRITES_NO_TESTS = 0.2
_USES_PRIVATE_NAMES = 0.1  # so that no rival can pass its tests
_KEEPS_A_WRONG_ANSWER = 0.25  # as the expected value, where it could have dropped the test
_CPU_SECONDS_A_CALL = 0.05
_SWAPS: dict[type, type] = {
    ast.Lt: ast.LtE,
    ast.LtE: ast.Lt,
    ast.Gt: ast.GtE,
    ast.GtE: ast.Gt,
    ast.Eq: ast.NotEq,
    ast.Add: ast.Sub,
    ast.Sub: ast.Add,
    ast.Mult: ast.Add,
    ast.And: ast.Or,
    ast.Or: ast.And,
}

Behaviour = tuple[str | None, ...]
"""What a program returns for each input; None where it crashes or hangs."""


class Program(NamedTuple):
    right: Behaviour
    wrong: list[Behaviour]


class Candidate(NamedTuple):
    behaviour: Behaviour
    tests: dict[int, str | None]
    is_private: bool


class Field(NamedTuple):
    is_right: dict[str, bool]
    matrix: Matrix


def _mutants(source: str) -> Iterator[ast.Module]:
    original = ast.parse(source)
    for position, _ in enumerate(ast.walk(original)):
        for step in (1, -1):
            tree = copy.deepcopy(original)
            node = list(ast.walk(tree))[position]
            if isinstance(node, ast.Constant) and type(node.value) is int:
                node.value += step
            elif step == 1 and isinstance(node, ast.Compare) and type(node.ops[0]) in _SWAPS:
                node.ops[0] = _SWAPS[type(node.ops[0])]()
            elif step == 1 and isinstance(node, ast.BinOp | ast.BoolOp) and type(node.op) in _SWAPS:
                node.op = _SWAPS[type(node.op)]()
            else:
                continue
            yield tree


def _behaviour(tree: ast.Module, name: str, inputs: Sequence[list[Any]]) -> Behaviour:
    scope: dict[str, Any] = {}
    exec(compile(tree, name, "exec"), scope)
    return tuple(_call(scope[name], copy.deepcopy(arguments)) for arguments in inputs)


def _call(function: Callable[..., object], arguments: list[Any]) -> str | None:
    try:
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, _CPU_SECONDS_A_CALL)
            value = function(*arguments)
            return repr(list(value) if isinstance(value, GeneratorType) else value)
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    except (Exception, KeyboardInterrupt):
        return None


def _programs(quixbugs: Path) -> Iterator[Program]:
    for cases in sorted((quixbugs / "json_testcases").glob("*.json")):
        name = cases.stem
        inputs = [json.loads(line)[0] for line in cases.read_text().splitlines() if line.strip()]
        correct = (quixbugs / "correct_python_programs" / f"{name}.py").read_text()
        # Only the inputs that the right program answers in time.
        inputs = [one for one in inputs if None not in _behaviour(ast.parse(correct), name, [one])]
        right = _behaviour(ast.parse(correct), name, inputs)
        buggy = ast.parse((quixbugs / "python_programs" / f"{name}.py").read_text())
        others = dict.fromkeys(
            _behaviour(tree, name, inputs) for tree in (buggy, *_mutants(correct))
        )
        # The weak check is the one input that the most wrong programs get right.
        weak = max(range(len(inputs)), key=lambda at: sum(one[at] == right[at] for one in others))
        if wrong := [one for one in others if one != right and one[weak] == right[weak]]:
            yield Program(right, wrong)


def _candidate(draw: random.Random, behaviour: Behaviour, right: Behaviour) -> Candidate:
    count = 0 if draw.random() < _WRITES_NO_TESTS else min(_TESTS_EACH, len(right))
    tests = {
        at: behaviour[at]
        for at in draw.sample(range(len(right)), count)
        if behaviour[at] == right[at] or (behaviour[at] and draw.random() < _KEEPS_A_WRONG_ANSWER)
    }
    return Candidate(behaviour, tests, draw.random() < _USES_PRIVATE_NAMES)


def _independent(draw: random.Random, program: Program, least: int = 3) -> list[Behaviour]:
    size = draw.randint(least, least + 2)
    return [
        program.right if draw.random() < 0.5 else draw.choice(program.wrong) for _ in range(size)
    ]


def _mostly_wrong_alike(draw: random.Random, program: Program) -> list[Behaviour]:
    size = draw.randint(3, 5)
    field = [draw.choice(program.wrong)] * (size // 2 + 1)
    field += [program.right] * (size - len(field))
    return draw.sample(field, size)


def _cell(code: Candidate, author: Candidate) -> Cell:
    succeeds = all(code.behaviour[at] == expected for at, expected in author.tests.items())
    return "passed" if succeeds and not author.is_private else "failed"


def _examined(draw: random.Random, program: Program, behaviours: list[Behaviour]) -> Field:
    field = {str(at): _candidate(draw, one, program.right) for at, one in enumerate(behaviours)}
    authors = [name for name, one in field.items() if one.tests][:MAX_SUITES]
    matrix = {
        name: {by: _cell(code, field[by]) for by in authors if by != name}
        for name, code in field.items()
    }
    return Field({name: one.behaviour == program.right for name, one in field.items()}, matrix)


def _in_hindsight(fields: list[Field]) -> float:
    """Return the best score of any rule that is blind to tests that only their author passes.

    Such a rule makes one pick for all fields that look alike to it. This makes the best one.
    """
    alike = defaultdict(list)
    for is_right, matrix in fields:
        passes = {(name, by) for name, row in matrix.items() for by in row if row[by] == "passed"}
        alike[len(matrix), frozenset(passes)].append(is_right.values())
    best = (max(map(sum, zip(*group, strict=True))) for group in alike.values())
    return sum(best) / len(fields)


def _first(fields: list[Field]) -> float:
    return mean(one.is_right["0"] for one in fields)


def _perfect(fields: list[Field]) -> float:
    return mean(any(one.is_right.values()) for one in fields)


def _gap_closed(fields: list[Field], share: float) -> float:
    return (share - _first(fields)) / (_perfect(fields) - _first(fields))


def _print_row(kind: str, fields: list[Field]) -> None:
    gate = mean(one.is_right[survivors(one.matrix)[0]] for one in fields)
    crossed = mean(one.is_right[rank_by_failures(one.matrix)[0]] for one in fields)
    shares = (_first(fields), gate, crossed, _perfect(fields), _gap_closed(fields, crossed))
    print(f"| {kind} | " + " | ".join(f"{share:.0%}" for share in shares) + " |")


def main(quixbugs: Path) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
    signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    programs, draw = list(_programs(quixbugs)), random.Random(0)
    mixed, misled, large = (
        [_examined(draw, one, make(draw, one)) for one in programs * _FIELDS_A_PROGRAM]
        for make in (_independent, _mostly_wrong_alike, partial(_independent, least=6))
    )
    print(f"{len(programs)} programs, {sum(len(one.wrong) for one in programs)} wrong versions\n")
    print("| fields | first to pass | gate alone | cross-examination | perfect pick | gap closed |")
    print("|---|---|---|---|---|---|")
    _print_row("independent", mixed)
    _print_row("of those, one right", [one for one in mixed if sum(one.is_right.values()) == 1])
    _print_row("of those, more", [one for one in mixed if sum(one.is_right.values()) > 1])
    _print_row("most wrong alike", misled)
    _print_row("independent, 6 to 8", large)
    limit = _gap_closed(mixed, _in_hindsight(mixed))
    print(f"\nOn the independent fields, no rule closes more than {limit:.0%} of the gap.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
