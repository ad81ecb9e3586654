"""Cutting text down to what one tool result may hold, and saying where it was cut."""

from collections import deque

from cyberined.text import count

RESULT_CHARACTERS = 30_000
LINE_CHARACTERS = 2_000


def clipped(line: str) -> str:
    excess = len(line) - LINE_CHARACTERS
    return line if excess <= 0 else f"{line[:LINE_CHARACTERS]}[{excess} more characters left out]"


def page(text: str, first: int, most: int) -> str:
    """Number up to `most` lines from line `first` on, and say how to get the rest."""
    # Not splitlines(): it also breaks at form feeds, and the numbers would differ from git's.
    lines = text.removesuffix("\n").split("\n") if text else []
    if first > len(lines):
        return f"[the file has {count(len(lines), 'line')}]"
    shown: list[str] = []
    room = RESULT_CHARACTERS
    for number, line in enumerate(lines[first - 1 : first - 1 + most], first):
        numbered = f"{number}\t" + clipped(line.removesuffix("\r"))
        room -= len(numbered) + 1
        if room < 0:
            break
        shown.append(numbered)
    following = first + len(shown)
    if following <= len(lines):
        shown.append(f"[the file has {len(lines)} lines; go on with first_line={following}]")
    return "\n".join(shown)


class Excerpt:
    """The start and the end of a program's output, which is where its cause and its result are."""

    def __init__(self) -> None:
        self._head: list[str] = []
        self._head_size = 0
        self._tail: deque[str] = deque()
        self._tail_size = 0
        self._left_out = 0

    def add(self, line: str) -> None:
        line = clipped(line)
        if self._head_size < RESULT_CHARACTERS // 3:
            self._head.append(line)
            self._head_size += len(line) + 1
            return
        self._tail.append(line)
        self._tail_size += len(line) + 1
        while self._head_size + self._tail_size > RESULT_CHARACTERS:
            self._tail_size -= len(self._tail.popleft()) + 1
            self._left_out += 1

    def __str__(self) -> str:
        gap = [f"[{count(self._left_out, 'line')} left out]"] if self._left_out else []
        return "\n".join([*self._head, *gap, *self._tail])
