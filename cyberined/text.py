"""Making other people's text fit a terminal, a line or a name."""

import re
import unicodedata
from collections.abc import Sequence

_ESCAPE_SEQUENCE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# Controls but tab and newline, the marks that reorder text, and bytes that were not UTF-8.
_HARMFUL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def harmless(text: str) -> str:
    """Drop colour codes, and spell out whatever else could steer a terminal."""
    plain = _ESCAPE_SEQUENCE.sub("", text).replace("\r\n", "\n")
    return _HARMFUL.sub(lambda found: ascii(found[0])[1:-1], plain)


def one_line(text: str, width: int = 200) -> str:
    line = " ".join(harmless(text).split())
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


def some_of(names: Sequence[str], most: int = 5) -> str:
    listed = ", ".join(names[:most])
    return listed if len(names) <= most else f"{listed} and {len(names) - most} more"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if not minutes:
        return f"{round(seconds, 1):g}s"
    return f"{minutes}m{rest:02}s" if rest else f"{minutes}m"
