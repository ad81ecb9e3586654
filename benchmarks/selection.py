"""How often the ranking picks a right candidate, on solutions and tests that models wrote.

    python -m benchmarks.selection PATH_TO_JSON

docs/measurements.md describes the data, credits its authors, and says what is simulated.

The data is a JSON list of problems, each with `id`, `reference`, `specified` and `candidates`. A
candidate has `model`, `right`, `examples` and `cells`, with one character for each test: a capital
if it passed, the same letter for the same answer, and `!` for an error.
"""

import argparse
import json
import random
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from cyberined.judging.cross_test import Trial, disputes_in
from cyberined.model.evidence import JUDGE, ranked
from cyberined.model.names import Oid

_DROPS_A_FAILING_TEST = 0.75


class Test(NamedTuple):
    number: int
    expects: str | None = None
    """The letter of its author's own answer, if the author has rewritten it."""

    def passes(self, cells: str) -> bool:
        cell = cells[self.number]
        return cell.upper() == self.expects if self.expects else cell.isupper()


def own_tests(problem, cells, size, draw):
    """Draw a candidate's tests. One that it fails it drops, or rewrites to expect its answer."""
    tests = []
    for number in draw.sample(range(len(cells)), min(size, len(cells))):
        if cells[number].isupper():
            tests.append(Test(number))
        elif cells[number] != "!" and draw.random() >= _DROPS_A_FAILING_TEST:
            tests.append(Test(number, cells[number].upper()))
    return tests


def disputes_of(field, suites):
    """Make the disputes as a run does. Each comes with its test."""
    for author, tests in suites.items():
        by_name = {str(test.number): test for test in tests}
        trials = {
            name: Trial(
                {key: "" for key, test in by_name.items() if not test.passes(one["cells"])},
                passed=tuple(key for key, test in by_name.items() if test.passes(one["cells"])),
            )
            for name, one in field.items()
            if name != author
        }
        yield from ((one, by_name[one.test]) for one in disputes_in(trials, author, Oid("")))


def true_ruling(problem, test):
    if problem["specified"][test.number] != "1":
        return "unspecified"
    return "upheld" if test.passes(problem["reference"]) else "wrong"


def pick(problem, field, options, draw, *, judged, judge_tests):
    """Return the ranking of one field. A judge's error turns upheld into wrong, and the reverse."""
    suites = {
        name: own_tests(problem, one["cells"], options.tests, draw) for name, one in field.items()
    }
    pool = range(len(problem["reference"]))
    suites[JUDGE] = list(map(Test, draw.sample(pool, min(judge_tests, len(pool)))))
    disputes, rulings = [], {}
    for dispute, test in disputes_of(field, suites):
        if test not in rulings:  # a judge rules alike on one test, whoever wrote it
            truth = true_ruling(problem, test)
            errs = draw.random() >= options.accuracy
            rulings[test] = ("wrong" if truth == "upheld" else "upheld") if errs else truth
        disputes.append(dispute.model_copy(update={"ruling": rulings[test] if judged else None}))
    return ranked(list(field), disputes)


def fields_of(problem, count, draw):
    """Draw fields of 2 to 5 candidates that pass the public examples, each from another model."""
    by_model = {}
    for candidate in problem["candidates"]:
        if candidate["examples"]:
            by_model.setdefault(candidate["model"], []).append(candidate)
    for _ in range(count if len(by_model) > 1 else 0):
        models = draw.sample(sorted(by_model), min(draw.randint(2, 5), len(by_model)))
        yield {model: draw.choice(by_model[model]) for model in models}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--problems", default="HumanEval", help="the start of their ids")
    parser.add_argument("--tests", type=int, default=15, help="drawn by each candidate")
    parser.add_argument("--accuracy", type=float, default=0.8, help="of the judge's rulings")
    parser.add_argument("--fields", type=int, default=300, help="for each problem")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    draw = random.Random(options.seed)
    problems = json.loads(options.data.read_bytes())
    problems = [one for one in problems if one["id"].startswith(options.problems)]
    fields = [(one, field) for one in problems for field in fields_of(one, options.fields, draw)]
    first = mean(next(iter(field.values()))["right"] for _, field in fields)
    perfect = mean(any(one["right"] for one in field.values()) for _, field in fields)

    print(f"{len(problems)} problems, {len(fields):,} fields\n")
    print("| pick | a right candidate wins | gap closed |")
    print(f"|---|---|---|\n| the first | {first:.1%} | 0% |")
    for label, judged, judge_tests in [
        ("no rulings", False, 0),
        ("the judge rules on each dispute", True, 0),
        (f"the judge also writes {options.tests} tests", True, options.tests),
    ]:
        wins = []
        for problem, field in fields:
            order = pick(problem, field, options, draw, judged=judged, judge_tests=judge_tests)
            wins.append(field[order[0]]["right"])
        closed = (mean(wins) - first) / (perfect - first)
        print(f"| {label} | {mean(wins):.1%} | {closed:.0%} |")
    print(f"| a perfect pick | {perfect:.1%} | 100% |")


if __name__ == "__main__":
    main()
