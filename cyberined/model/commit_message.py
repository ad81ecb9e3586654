"""The messages of the commits that reach the target."""

import re
import textwrap
from collections.abc import Sequence

from cyberined.model.title import without_metadata
from cyberined.text import escape_controls, plain

RUN_TRAILER = "Cyberine-Run"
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
    references, task = _references(task), without_metadata(task)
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
    has_trailers = len(parts) > 1 and all(map(_TRAILER.fullmatch, parts[-1].split("\n")))
    trailers = [parts.pop()] if has_trailers else []
    added = [one for one in paragraphs if not _says(message, one)]
    # References that were copied from the task need not stand beside the task's text.
    repeated = set(_REFERENCE.findall("\n".join(added)))
    parts[1:] = [part for part in parts[1:] if not set(part.split("\n")) <= repeated]
    return _joined(*parts, *added, *trailers)


def with_trailer(message: str, name: str, value: str) -> str:
    last = message.strip().split("\n\n")[1:][-1:]
    joins = last and all(map(_TRAILER.fullmatch, last[0].split("\n")))
    return f"{message.strip()}{chr(10) if joins else chr(10) * 2}{name}: {value}\n"


def fallbacks(message: str) -> list[str]:
    """List the message, and plainer ones for a commit-msg hook that refuses it."""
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
