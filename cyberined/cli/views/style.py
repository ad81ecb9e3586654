"""The look of tables. Rich drops the colours in a pipe and under NO_COLOR."""

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from cyberined.cli.views.words import colour_of
from cyberined.text import harmless

_WIDTH_OF_A_PIPE = 10_000  # a script must not meet an id that was cut or wrapped


def console(*, stderr: bool = False) -> Console:
    """With markup off, so that brackets and colons in people's text stay as they are."""
    screen = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not screen.is_terminal:
        screen.width = _WIDTH_OF_A_PIPE
    return screen


def state(words: str) -> Text:
    return Text(harmless(words), style=colour_of(words))


def table(*headings: str, elastic: str = "") -> Table:
    """On a narrow terminal only the `elastic` column gives way."""
    columns = (Column(heading, no_wrap=heading != elastic) for heading in headings)
    return Table(*columns, box=None, pad_edge=False, header_style="dim")


def clipped(text: str, style: str = "") -> Text:
    return Text(harmless(text), style=style, no_wrap=True, overflow="ellipsis")


def print_trimmed(screen: Console, renderable: object) -> None:
    """Rich pads a table's last column with spaces."""
    with screen.capture() as captured:
        screen.print(renderable)
    screen.file.write("".join(f"{line.rstrip()}\n" for line in captured.get().splitlines()))
