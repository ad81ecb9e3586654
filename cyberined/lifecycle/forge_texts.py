"""What cyberine writes on a forge.

All that an agent, a check or a task has said goes into code blocks, where it can mention nobody,
load no image, close no issue and give no command.
"""

import re
import textwrap
from collections.abc import Iterator, Sequence

from cyberined.forges.base import Comment
from cyberined.model.names import Oid
from cyberined.model.steps import CheckResult
from cyberined.prompts import fenced
from cyberined.runs.reports import RunReport
from cyberined.text import abbreviate_list, count, one_line, shortened

_MAX_BLOCK = 10_000  # characters: six blocks stay within GitHub's limit for a body
_WIDTH = 100
_MARK = "<!-- cyberine: "
_PLACE = f"{_MARK}stack -->"
_ORDERS = (
    "With write access, you can ask it a question or for a change here. "
    "`/cyberine stop` stops it, and `/cyberine resume` allows it more turns."
)
_NEW_TESTS = {
    "fail-at-start": "They fail without the change.",
    "pass-at-start": "They pass without the change too.",
    "none": "No test file is added or changed.",
}


def mark(key: str) -> str:
    """Make the invisible first line of a comment, by which it is known as cyberine's."""
    return f"{_MARK}{key} -->\n"


def is_own(comment: Comment) -> bool:
    return comment.body.startswith(_MARK)


def with_place(body: str, below: Sequence[str], above: Sequence[str]) -> str:
    """Make a description's first line name the pull requests of its stack, by their URLs."""
    said = [f"It builds on {', '.join(below)}, which must be merged first."] if below else []
    said += [f"Next: {', '.join(above)}."] if above else []
    place = f"**Number {len(below) + 1} of a stack.** {' '.join(said)} {_PLACE}\n\n" if said else ""
    return place + re.sub(rf"\A[^\n]*{_PLACE}\s*", "", body)


def pull_request_body(
    run: RunReport, task: str, check: CheckResult | None, closes: int | None
) -> str:
    """Describe a run. `check` is the check of the tree that was pushed, if there was one."""
    parts = [f"Closes #{closes}."] if closes else []
    if run.doubts:
        parts += ["## Look at this first", block("\n".join(one.detail for one in run.doubts))]
    if run.notes:
        parts += ["## The agent's notes", block("\n".join(run.notes))]
    parts += ["## Task", block(task)]
    if run.summary:
        parts += ["## The agent's summary", block(run.summary)]
    parts += [
        "## Evidence",
        "\n".join(f"- **{name}:** {text}" for name, text in _evidence(run, check)),
    ]
    if run.review:
        tag = "<details open>" if run.review.notes else "<details>"
        parts.append(
            f"{tag}<summary>The review</summary>\n\n{block(run.review.text)}\n\n</details>"
        )
    by = f", for {_code(run.requester)}" if run.requester else ""
    return "\n\n".join([*parts, f"Made by cyberine as run {_code(run.id)}{by}. {_ORDERS}\n"])


def _evidence(run: RunReport, check: CheckResult | None) -> Iterator[tuple[str, str]]:
    status = check.status if check else "was skipped" if run.forced else "was not run"
    yield "Check", f"{_code(run.check)} {status}." if run.check else "None is set."
    if check and not check.ok and check.failed_tests:
        yield "Not run", "Any tests or steps that the check has after its failure."
    if run.replaced_check:
        yield "Replaced check", f"The project's own, {_code(run.replaced_check)}, was not run."
    if run.tests:
        lists = run.tests.model_dump(exclude={"passed"}, exclude_defaults=True)
        named = (
            f"{key.replace('_', ' ')}: {_code(abbreviate_list(v))}" for key, v in lists.items()
        )
        yield "Tests", "; ".join([f"{run.tests.passed:,} passed", *named]) + "."
    if words := _NEW_TESTS.get(run.new_tests or ""):
        yield "New tests", words
    if run.review:
        yield "Review", f"{run.review.outcome}, by {_code(run.review.engine)}."
    elif run.not_reviewed:
        yield "Review", f"None: {_code(run.not_reviewed)}."
    if run.winner and len(run.candidates) > 1:
        among = count(len(run.candidates), "candidate")
        yield "Chosen", f"{_code(run.winner)}, of {among}: {_code(run.explanation or '')}."
    if names := abbreviate_list([one.name for one in run.artifacts]):
        yield "Artifacts", f"{_code(names)}. {_code(f'cyberine artifacts {run.id}')} has them."
    yield "Cost", _cost(run)


def _cost(run: RunReport) -> str:
    if run.cost_usd is None:
        return "Unknown."
    unknown = (
        f", and {count(run.unpriced_jobs, 'job')} of unknown cost" if run.unpriced_jobs else ""
    )
    return f"{'About ' * run.cost_estimated}${run.cost_usd:.2f}{unknown}."


def outcome_comment(run: RunReport, *, with_summary: bool) -> str:
    name = f"Run {_code(run.id)}"
    if run.question:
        return (
            f"{name} has a question:\n\n{block(run.question)}\n\n"
            "A reply here, from someone with write access, answers it."
        )
    if run.phase == "waiting on a pull request":
        text = f"{name} is in {run.pull_request}."
    else:
        state = "has landed" if run.landed else "is held" if run.held else f"is {run.state}"
        state = "needs a decision" if run.exit_code == 3 and not run.held else state
        text = f"{name} {state}:\n\n{block(run.reason or '')}"
    if not with_summary:
        return text
    said = {"Its agent's notes": "\n".join(run.notes), "Its agent says": run.summary}
    return text + "".join(f"\n\n{label}:\n\n{block(one)}" for label, one in said.items() if one)


def reply_comment(said: str, *, head: Oid | None = None, has_changed: bool = False) -> str:
    """Give an agent's answer to a question; or, with the branch's `head`, to a request."""
    outcome = f"The change is in {head}. " if has_changed else "Nothing was changed. "
    return f"{outcome if head else ''}The agent says:\n\n{block(said)}"


def block(text: str) -> str:
    """Put a text in a code block, shortened and wrapped."""
    lines = (
        textwrap.fill(line, _WIDTH, break_long_words=False, break_on_hyphens=False)
        for line in shortened(text, _MAX_BLOCK).split("\n")
    )
    return fenced("\n".join(lines), "text")


def _code(text: str) -> str:
    return "`" + one_line(text, 300).replace("`", "'") + "`"
