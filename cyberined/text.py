"""Making other people's text fit a terminal, a line or a name."""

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
    """Spell out whatever could steer a terminal."""
    return _HARMFUL.sub(lambda found: ascii(found[0])[1:-1], text)


def plain(output: str) -> str:
    """A program's output, without its colours."""
    return escape_controls(_COLOUR.sub("", output).replace("\r\n", "\n"))


def one_line(text: str, width: int = 200) -> str:
    line = " ".join(plain(text[: 50 * width]).split())
    return line if len(line) <= width else f"{line[: width - 1]}…"


def last_lines(text: str, count: int) -> str:
    return "\n".join(text.rstrip().splitlines()[-count:])


def slug(text: str, width: int = 40) -> str:
    """Lower-case words joined by dashes: safe in a ref name and in a path. May be empty."""
    letters = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    dashed = "-".join(re.findall(r"[a-z0-9]+", letters.lower()))
    return dashed if len(dashed) <= width else dashed[: width + 1].rsplit("-", 1)[0][:width]


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def abbreviate_list(names: Sequence[str], most: int = 5) -> str:
    listed = ", ".join(names[:most])
    return listed if len(names) <= most else f"{listed} and {len(names) - most} more"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if not minutes:
        return f"{round(seconds, 1):g}s"
    return f"{minutes}m{rest:02}s" if rest else f"{minutes}m"


def utf8_safe(name: str) -> str:
    """JSON cannot hold the name of a file or ref that is not UTF-8."""
    return os.fsencode(name).decode(errors="backslashreplace")


def escape_glob(path: str) -> str:
    """As a glob of git's that matches only this."""
    return re.sub(r"([*?\[\\])", r"\\\1", path)
