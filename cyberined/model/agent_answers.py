"""Reading agents' answers: the JSON in one, an author's last line, and a reviewer's verdict."""

import json
import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from cyberined.text import one_line, plain

Verdict = Literal["approve", "risk", "reject"]

_MAX_FALSE_STARTS = 200  # each one can cost a pass over the whole answer
_MAX_SUMMARY_CHARACTERS = 3000
# With emphasis, but never after a space, `+`, `-`, `>` or `|`, as in a diff or a quotation.
_MARKER = re.compile(r"(?:#+ )?[*_`]*(STATUS|QUESTION|VERDICT|TESTS)[*_` ]*:(.*)", re.IGNORECASE)
_OPTION = re.compile(r" *(?:[-*]|\(?\w[.)]) +\S")
_FENCE = re.compile(r" {0,3}(`{3,}(?=[^`]*$)|~{3,})")


class LastMessage(NamedTuple):
    summary: str = ""
    is_blocked: bool = False
    question: str | None = None
    is_done: bool = False


def read_last_message(answer: str, task: str, *, is_log: bool) -> LastMessage:
    """Split an author's answer into its summary and what its closing line says.

    A command's answer is a log of whatever it ran, so only its very last line can be that line,
    or a question that only a list of options follows.
    """
    lines = plain(answer).strip("\n").rstrip().split("\n")
    of_task = {line.strip() for line in task.split("\n")}
    summary, is_blocked, question, is_done = lines, False, None, False
    for number, key, value in _markers(lines):
        rest = [line for line in lines[number + 1 : number + 21] if line.strip("` ")]
        is_last = not rest or (key == "question" and all(map(_OPTION.match, rest)))
        is_copied = lines[number].strip() in of_task and (key == "question" or not is_last)
        if key in ("status", "question") and (is_last or not is_log) and not is_copied:
            word = value.lower()
            if key == "status" and not word.startswith(("done", "blocked")):
                continue
            is_blocked = key == "status" and word.startswith("blocked")
            is_done = key == "status" and not is_blocked
            asked = " ".join([value, *lines[number + 1 :]]).strip("` ")
            question = one_line(asked, 2000) if key == "question" and asked else None
            # A reason that is given in the line itself stays.
            is_bare = key == "question" or word in ("done", "blocked")
            summary = [*lines[:number], *lines[number + is_bare :]]
    text = "\n".join(summary).strip()
    if len(text) > _MAX_SUMMARY_CHARACTERS:
        text = f"…{text[-_MAX_SUMMARY_CHARACTERS:]}"
    return LastMessage(text, is_blocked, question, is_done)


def read_review(answer: str) -> tuple[Verdict | None, bool]:
    """Read the last `VERDICT:` line, and whether the last `TESTS:` line says `justified`."""
    last = {key: value.lower() for _, key, value in _markers(plain(answer).strip().split("\n"))}
    word, justified = last.get("verdict", ""), last.get("tests") == "justified"
    if word in ("approve", "approved"):  # only a plain approval is one
        return "approve", justified
    if word.startswith("reject"):
        return "reject", False
    return ("risk" if word.startswith("risk") else None), False


def _markers(lines: list[str]) -> Iterator[tuple[int, str, str]]:
    """Yield the number, key and value of each line such as `STATUS: done` outside code blocks."""
    fence, opened_at = "", 0
    for number, line in enumerate(lines):
        if found := _FENCE.match(line):
            if not fence:
                fence, opened_at = found[1], number
            elif found[1].startswith(fence) and line.strip() == found[1]:
                fence = ""
        # Some models put their closing line alone into a block.
        elif (not fence or number == opened_at + 1 == len(lines) - 2) and (
            found := _MARKER.fullmatch(line)
        ):
            yield number, found[1].lower(), found[2].strip(" \t*_`.!")


def json_object_with(key: str, answer: str) -> dict[str, Any] | None:
    """Find the last JSON object that has the key, whatever prose or code fence is around it."""
    decoder, found, resume_at, false_starts = json.JSONDecoder(strict=False), None, 0, 0
    for opening in re.finditer(r'\{\s*"', answer):
        if opening.start() < resume_at:
            continue
        try:
            value, resume_at = decoder.raw_decode(answer, opening.start())
        except (ValueError, RecursionError):
            if (false_starts := false_starts + 1) > _MAX_FALSE_STARTS:
                break
        else:
            found = value if key in value else found
    return found
