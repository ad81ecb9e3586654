"""The consoles and tables that all views share."""

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from cyberined.api.phrases import colour_of
from cyberined.text import escape_controls

_WIDTH_OF_A_PIPE = 10_000  # a script must not meet an id that was cut or wrapped


def console(*, stderr: bool = False) -> Console:
    """Make a console with markup off, so that brackets in users' text stay as they are."""
    screen = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not screen.is_terminal:
        screen.width = _WIDTH_OF_A_PIPE
    return screen


def state(words: str) -> Text:
    return Text(escape_controls(words), style=colour_of(words))


def table(*headings: str, elastic: str = "") -> Table:
    """Make a table in which only the `elastic` column shrinks on a narrow terminal."""
    columns = (Column(heading, no_wrap=heading != elastic) for heading in headings)
    return Table(*columns, box=None, pad_edge=False, header_style="dim")


def clipped(text: str, style: str = "") -> Text:
    return Text(escape_controls(text), style=style, no_wrap=True, overflow="ellipsis")


def print_trimmed(screen: Console, renderable: object) -> None:
    """Print without the spaces that rich pads a table's last column with."""
    with screen.capture() as captured:
        screen.print(renderable)
    screen.file.write("".join(f"{line.rstrip()}\n" for line in captured.get().splitlines()))
