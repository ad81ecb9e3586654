"""Which chunks can touch the same file, found without comparing every pair of globs.

Sets of globs are bit masks. An index of the fixed text in each path segment rules out nearly all
pairs with a few operations on those, and only the remaining pairs are compared in full.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import chain
from operator import and_

from cyberined.model.globs import ANY_NAME, ANY_PATH, ONE_BYTE, Reading, readings_of

_Place = tuple[int, int, int]
"""A segment's number, the end of the path that it counts from, and the end of the segment."""
_DEPTH: _Place = (0, 0, 0)
_UNINDEXED = re.compile(f"{ONE_BYTE}|{ANY_NAME}[^/]+{ANY_NAME}")


def overlaps(owned: Sequence[tuple[str, Sequence[str]]]) -> Iterator[tuple[str, str]]:
    """Yield pairs of an earlier and a later chunk whose globs can name one file.

    `owned` has each chunk's id and globs. A pair that follows from other pairs is left out.
    """
    readings: list[Reading] = []
    owners: list[int] = []
    starts = [0]
    for number, (_, globs) in enumerate(owned):
        readings += dict.fromkeys(reading for glob in globs for reading in readings_of(glob))
        owners += [number] * (len(readings) - starts[-1])
        starts.append(len(readings))
    index = _Index(readings)
    behind: list[int] = []  # by chunk: its readings, and those of every chunk that it waits for
    for number, (name, _) in enumerate(owned):
        own = range(starts[number], starts[number + 1])
        earlier = (1 << own.start) - 1
        suspects = [(readings[at], mask) for at in own if (mask := index.compatible(at, earlier))]
        undecided, reached = 0, (1 << own.stop) - 1 - earlier
        for _, mask in suspects:
            undecided |= mask
        while undecided:
            at = undecided.bit_length() - 1  # the latest, which decides the most
            bit, other = 1 << at, readings[at]
            if any(mask & bit and _confirmed(one, other) for one, mask in suspects):
                yield owned[owners[at]][0], name
                reached |= behind[owners[at]]
                undecided &= ~reached
            else:
                undecided ^= bit
        behind.append(reached)


def _confirmed(one: Reading, other: Reading) -> bool:
    """Compare in full a pair that the index has not ruled out."""
    # A path can be long enough for all that two `**` ask for, so only their ends can differ.
    ours, theirs = _open_ends(one), _open_ends(other)
    if ours and theirs and all(map(_index_decides, ours, theirs)):
        return True
    return one.meets(other)


def _open_ends(reading: Reading) -> tuple[str, ...]:
    """Return what precedes the first `**` and what follows the last, if there is one."""
    parts = reading.outline.split(ANY_PATH)
    # The outline of `a**/b` does not say what may come right before the `b`.
    is_exact = reading.pattern.count(b"**/") == reading.outline.count(f"{ANY_PATH}/")
    return (parts[0], parts[-1]) if len(parts) > 1 and is_exact else ()


def _index_decides(one: str, other: str) -> bool:
    return not (one and other and _UNINDEXED.search(f"{one}/{other}"))


class _Index:
    def __init__(self, readings: Sequence[Reading]) -> None:
        fixed = [list(_fixed_texts(reading.outline)) for reading in readings]
        # Text goes on after a `?`, so every reading is also compared from such offsets.
        offsets: dict[_Place, set[int]] = defaultdict(lambda: {0})
        for place, text in chain.from_iterable(fixed):
            if ONE_BYTE in text:
                offsets[place].update(found.end() for found in re.finditer(ONE_BYTE, text))
        holders: dict[tuple[_Place, int], dict[str, list[int]]] = defaultdict(dict)
        for at, texts in enumerate(fixed):
            for place, text in texts:
                for offset in offsets[place]:
                    if run := text[offset:].partition(ONE_BYTE)[0]:
                        holders[place, offset].setdefault(run, []).append(at)
        everything = (1 << len(readings)) - 1
        self._masks: list[list[int]] = [[] for _ in readings]
        for runs in holders.values():
            for run, mask in _compatible(runs, everything).items():
                for at in runs[run]:
                    self._masks[at].append(mask)

    def compatible(self, at: int, among: int) -> int:
        """Return the readings whose fixed texts do not contradict this one's."""
        return reduce(and_, self._masks[at], among)


def _fixed_texts(outline: str) -> Iterator[tuple[_Place, str]]:
    """Yield what the segments of a matching path start and end with. A whole one ends in `/`."""
    is_open = ANY_PATH in outline
    if not is_open:
        yield _DEPTH, f"{outline.count('/')}/"
    for path_end in (1, -1):
        segments = outline[::path_end].partition(ANY_PATH)[0].split("/")
        for number, segment in enumerate(segments):
            is_cut = is_open and number == len(segments) - 1
            for segment_end in (1,) if is_cut else (1, -1):
                text = segment[::segment_end] + ("" if is_cut else "/")
                yield (number, path_end, segment_end), text.partition(ANY_NAME)[0]


def _compatible(holders: dict[str, list[int]], everything: int) -> dict[str, int]:
    """Map each text to the readings whose text starts it or continues it, or that have none."""
    exact = {text: sum(1 << at for at in found) for text, found in holders.items()}
    unconstrained = everything - sum(exact.values())
    masks: dict[str, int] = {}
    prefixes: list[str] = []
    for text in sorted(exact):  # so that a text comes right before those that continue it
        while prefixes and not text.startswith(prefixes[-1]):
            prefixes.pop()
        masks[text] = unconstrained | exact[text]
        for prefix in prefixes:
            masks[text] |= exact[prefix]
            masks[prefix] |= exact[text]
        prefixes.append(text)
    return masks
