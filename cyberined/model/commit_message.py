"""A task's title, and the messages of the commits that reach the target."""

import json
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from cyberined.text import escape_controls, one_line, plain

RUN_TRAILER = "Cyberine-Run"
REQUESTER_TRAILER = "Cyberine-Requester"
UNDO_TRAILER = "Cyberine-Undo"

_WIDTH = 72
_MAX_BODY_CHARACTERS = 20_000
_REFERENCE = re.compile(
    r"\b(?:clos(?:e[sd]?)|fix(?:e[sd])?|resolve[sd]?|refs?):? +"
    r"(?:[\w./-]*#\d+|(?-i:[A-Z][A-Z0-9]+-\d+)|https?://\S+/(?:issues|pull)/\d+)",
    re.IGNORECASE,
)
_TRAILER = re.compile(r"[\w-]+: \S.*|BREAKING CHANGE: .*")
_CONVENTIONAL = re.compile(r"[a-z]+(\([^)]*\))?!?: \S")
_TYPES = {
    "fix": r"fix|repair|correct|handle|prevent|resolve|stop",
    "docs": r"document|describe|.*\b(readme|docs?)\b",
    "test": r"test|(add|write) (\w+ )?tests?\b",
    "refactor": r"refactor|rename|simplify|move|extract|split",
    "feat": r"add|implement|support|allow|create|build|make",
    "revert": r"revert",
}


def from_task(title: str, task: str) -> str:
    """Make a message of the task's title and the rest of its text."""
    return _joined(title, task_body(title, task))


def task_body(title: str, task: str) -> str:
    """Return the task's text without its title, in lines that commit linters accept."""
    task = escape_controls(task.replace("\r\n", "\n"))
    references, task = _references(task), _without_metadata(task)
    first, _, rest = task.strip().partition("\n")
    text = rest if " ".join(first.lstrip("# ").split()) == title else task
    if len(text) > _MAX_BODY_CHARACTERS:
        text = text[:_MAX_BODY_CHARACTERS] + "…"
    text = _joined(
        text, *(one for one in references.split("\n") if not _says(f"{title} {text}", one))
    )
    lines = []
    for line in text.strip("\n").rstrip().split("\n"):
        lines += textwrap.wrap(line, _WIDTH, break_long_words=False, break_on_hyphens=False) or [""]
    # Git's tools would take these for a comment, the end of the message or cyberine's own.
    return re.sub(r"(?im)^(?=#|---|diff --git|Cyberine-)", " ", "\n".join(lines))


def added_text(text: str, question: str | None) -> str:
    """Make a paragraph of what the user has added to a task, or has answered to a question."""
    label = f'In answer to "{one_line(question)}"' if question else "Added to the task"
    return task_body("", f"{label}: {text}")


def work_message(own: Sequence[str], from_the_task: str) -> str:
    """Combine an agent's commit messages, and keep the task's references such as "Closes #12"."""
    messages = [
        re.sub(r"(?im)^(?=Cyberine-)", " ", plain(one).strip()) for one in own if one.strip()
    ]
    if not messages:
        return from_the_task
    # As a list, or git would take a last subject such as "docs: ..." for a trailer.
    first, *later = dict.fromkeys(messages)
    return with_text(first, *(f"* {message}" for message in later), _references(from_the_task))


def with_text(message: str, *paragraphs: str) -> str:
    """Add the paragraphs that a message lacks, before its trailers."""
    parts = message.strip().split("\n\n")
    trailers = [parts.pop()] if _ends_in_trailers(message) else []
    added = [one for one in paragraphs if not _says(message, one)]
    # References that were copied from the task need not stand beside the task's text.
    repeated = set(_REFERENCE.findall("\n".join(added)))
    parts[1:] = [part for part in parts[1:] if not set(part.split("\n")) <= repeated]
    return _joined(*parts, *added, *trailers)


def with_trailer(message: str, name: str, value: str) -> str:
    gap = "\n" if _ends_in_trailers(message) else "\n\n"
    return f"{message.strip()}{gap}{name}: {value}\n"


def _ends_in_trailers(message: str) -> bool:
    _, *body = message.strip().split("\n\n")
    return bool(body) and all(map(_TRAILER.fullmatch, body[-1].split("\n")))


def fallbacks(message: str) -> list[str]:
    """List the message, and then plainer messages to try if a commit-msg hook refuses it."""
    subject, _, body = message.strip().partition("\n")
    subjects = [subject]
    if not _CONVENTIONAL.match(subject):
        kinds = (kind for kind, sign in _TYPES.items() if re.match(sign, subject, re.IGNORECASE))
        words = subject[:1].lower() + subject[1:] if not subject[:2].isupper() else subject.lower()
        subjects.append(f"{next(kinds, 'chore')}: {words}"[:_WIDTH].rstrip(". …"))
    bodies = (body.strip("\n"), _references(body))
    return list(dict.fromkeys(_joined(one, text) for text in bodies for one in subjects))


def _says(message: str, text: str) -> bool:
    words = re.escape(" ".join(text.split()))
    return bool(re.search(rf"{words}(?!\w)", " ".join(message.split())))


def _references(text: str) -> str:
    return "\n".join(dict.fromkeys(_REFERENCE.findall(text)))


def _joined(*paragraphs: str) -> str:
    return "\n\n".join(one.strip("\n") for one in paragraphs if one.strip()) + "\n"


_CHARACTERS_PARSED = 2**15
_MAX_NESTING = 4
_TITLE_KEYS = ("title", "subject", "summary", "task", "prompt", "description", "body", "name")
_FRONT_MATTER = re.compile(r"(---|\+\+\+)[ \t]*\n(.*?)^(?:\1|\.\.\.)[ \t]*$", re.S | re.M)
_LEADING_COMMENTS = re.compile(r"(?:\s*(?:<!--.*?-->|/\*.*?\*/|(?://|#!)[^\n]*))+", re.S)
_SECTION_NAME = re.compile(
    r"(?i)(?:background|context|description|goal|issue|overview|problem|summary|task|title|todo):?"
)


def title_of(task: str) -> str:
    """Return the first line of prose, whatever markup comes before that."""
    text = task.removeprefix("\ufeff").replace("\r\n", "\n")
    if (first := text.strip().partition("\n")[0].strip()).isalpha():
        return one_line(first, _WIDTH)  # with no markup and no colon, it is not a section's name
    usable = (line for line in _candidates(text, _MAX_NESTING) if re.search(r"[^\W_]", line))
    found = next((line for line in usable if not _SECTION_NAME.fullmatch(line.strip())), None)
    return one_line(found or text.strip().partition("\n")[0].lstrip("# ") or text, _WIDTH)


def _without_metadata(task: str) -> str:
    """Remove the front matter, and the comments that an issue template leaves."""
    text = task.removeprefix("\ufeff").strip()
    if (front := _FRONT_MATTER.match(text)) and text[front.end() :].strip():
        text = text[front.end() :]
    return re.sub(r"(?ms)^<!--(?:(?!-->|<!--).)*-->[ \t]*$\n*", "", text)


def _candidates(text: str, depth: int) -> Iterator[str]:
    """Yield the lines that could be the title, best first."""
    text = textwrap.dedent(text).strip()
    if not text or not depth:
        return
    if text[0].isalpha():  # the usual case, which needs no parser to be loaded
        yield text.partition("\n")[0]
    if comments := _LEADING_COMMENTS.match(text):
        yield from _candidates(text[comments.end() :], depth - 1)
        yield from re.sub(r"<!--|-->|/\*+|\*/|//", "", comments[0]).split("\n")
    elif front := _FRONT_MATTER.match(text):
        fields = _fields(front[2])
        yield fields.get("title", "")
        yield from _candidates(text[front.end() :], depth - 1)
        yield from _from_data(fields, depth)
    elif parsed := _leading_json(text):
        data, rest = parsed
        yield from _candidates(rest, depth - 1)
        yield from _from_data(data, depth)
    else:
        yield from _from_markdown(text[:_CHARACTERS_PARSED], depth)


def _fields(front_matter: str) -> dict[str, str]:
    """Read the top-level texts of YAML or TOML, which is too often invalid for a parser."""
    pairs = re.findall(r"(?m)^(\w+)[ \t]*[:=](.*(?:\n[ \t]+.*)*)", front_matter)
    values = ((key.lower(), " ".join(value.split()).lstrip(">|-+ ")) for key, value in pairs)
    return {key: re.sub(r"""^(["']+)(.*?)\1(?: #.*)?$""", r"\2", value) for key, value in values}


def _leading_json(text: str) -> tuple[object, str] | None:
    if re.match(r'\{|\[\s*[{"]', text):
        with suppress(ValueError, RecursionError):
            data, end = json.JSONDecoder(strict=False).raw_decode(text)
            return data, text[end:]
    return None


def _from_data(data: object, depth: int) -> Iterator[str]:
    """Search breadth first: the values of keys that name a title, then any other text."""
    level, others = [data], list[str]()
    while level:
        tables = [item for item in level if isinstance(item, Mapping)]
        for table in tables:
            by_key = {key.lower(): value for key, value in table.items()}
            for value in map(by_key.get, _TITLE_KEYS):
                if isinstance(value, str):
                    yield from _candidates(value, depth - 1)
        others += (item for item in level if isinstance(item, str))
        level = [inner for item in level if isinstance(item, list) for inner in item]
        level += (value for table in tables for value in table.values())
    for value in sorted(others, key=lambda value: " " not in value):
        yield from _candidates(value, depth - 1)


def _from_markdown(text: str, depth: int) -> Iterator[str]:
    """Yield prose first, as a code block mostly holds an error or an example."""
    from markdown_it import MarkdownIt

    blocks = MarkdownIt().disable("inline").parse(text)
    for block in blocks:
        if block.type == "inline":
            yield from map(_without_markup, block.content.split("\n"))
        elif block.type == "html_block":
            yield from _candidates(re.sub(r"(?s)<!--.*?-->|<[^<>]*>", "", block.content), depth - 1)
    for block in blocks:
        if block.type in ("fence", "code_block"):
            yield from _candidates(block.content, depth - 1)


def _without_markup(line: str) -> str:
    """Remove only what cannot be code: `__init__` and `*.py` stay as they are."""
    line = re.sub(r"^\[[ xX]\] |^#+(?=[^\W\d])|!\[[^\]]*\]\([^)]*\)", "", line.strip())
    line = re.sub(r"(?<!\w)\[([^\]]*)\]\([^)]*\)", r"\1", line)
    return re.sub(r"^\*\*(.+?)\*\*", r"\1", line)
