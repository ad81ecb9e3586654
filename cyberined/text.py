"""Making users' and agents' text fit a terminal, a line or a name."""

import itertools
import os
import re
import unicodedata
from collections.abc import Sequence

_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")
# Controls but tabs and line ends, the marks that reorder text, and bytes that were not UTF-8.
_HARMFUL = re.compile(
    "\r(?!\n)|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)


def escape_controls(text: str) -> str:
    """Spell out the characters that could control a terminal."""
    return _HARMFUL.sub(lambda found: ascii(found[0])[1:-1], text)


def plain(output: str) -> str:
    """Remove the colours from a program's output, and spell out its other control characters."""
    return escape_controls(_COLOUR.sub("", output).replace("\r\n", "\n"))


def one_line(text: str, width: int = 200) -> str:
    """Fit a text into one harmless line of at most `width` characters."""
    line = " ".join(plain(text[: 50 * width]).split())
    return line if len(line) <= width else f"{line[: width - 1]}…"


def prose_of(markdown: str) -> str:
    """Fit the paragraphs of a Markdown text into one line. A text with none is taken whole."""
    from markdown_it import MarkdownIt  # slow to import

    parser = MarkdownIt("commonmark", {"html": False}).enable("table").disable("inline")
    pairs = itertools.pairwise(parser.parse(markdown[:10_000]))
    paragraphs = (words.content for opening, words in pairs if opening.type == "paragraph_open")
    return one_line(" ".join(paragraphs)) or one_line(markdown)


def shortened(text: str, width: int) -> str:
    """Keep the start of a text that is too long, and say that the rest is left out."""
    return text if len(text) <= width else f"{text[:width]}\n[the rest is left out]"


def both_ends(text: str, width: int) -> str:
    """Keep the start and the end of a text that is too long, and say how much is left out."""
    if len(text) <= width:
        return text
    gap = f"[{len(text) - width:,} characters are left out]"
    return f"{text[: width // 2]}\n{gap}\n{text[width // 2 - width :]}"


def first_and_last_lines(text: str, count: int = 3) -> str:
    """Fit into one line a text whose first line says what failed, and whose end says why."""
    first, _, rest = text.partition("\n")
    end = one_line(last_lines(rest, count), 10_000)
    return f"{one_line(first, 400)} {end if len(end) <= 300 else '…' + end[-300:]}".strip()


def last_lines(text: str, count: int) -> str:
    return "\n".join(text.rstrip().splitlines()[-count:])


def slug(text: str, width: int = 40) -> str:
    """Join the words with dashes, in lower case, for a ref's name or a path. It may be empty."""
    letters = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    dashed = "-".join(re.findall(r"[a-z0-9]+", letters.lower()))
    return dashed if len(dashed) <= width else dashed[: width + 1].rsplit("-", 1)[0][:width]


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def abbreviate_list(names: Sequence[str], limit: int = 5) -> str:
    listed = ", ".join(names[:limit])
    return listed if len(names) <= limit else f"{listed} and {len(names) - limit} more"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if not minutes:
        return f"{round(seconds, 1):g}s"
    return f"{minutes}m{rest:02}s" if rest else f"{minutes}m"


def utf8_safe(name: str) -> str:
    """Escape the bytes of a name that are not UTF-8, which JSON cannot hold."""
    return os.fsencode(name).decode(errors="backslashreplace")


def escape_glob(path: str) -> str:
    """Make a git glob that matches only this path."""
    return re.sub(r"([*?\[\\])", r"\\\1", path)
