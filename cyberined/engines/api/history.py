"""The conversation of one job, kept to a size that a model can take."""

import json
from collections import deque
from dataclasses import dataclass, field

from cyberined.engines.api.completion import Json
from cyberined.text import count


@dataclass
class History:
    """The task always stays. Turns go whole, since a server refuses a result without its call."""

    system_prompt: str
    task: str
    most_characters: int
    _turns: deque[tuple[list[Json], int]] = field(default_factory=deque)
    _size: int = 0
    _forgotten: int = 0

    @property
    def messages(self) -> list[Json]:
        task = self.task
        if self._forgotten:
            task += (
                f"\n\n[To save room, this conversation omits your first "
                f"{count(self._forgotten, 'turn')}. Any change that you made is still in place.]"
            )
        return [
            {"role": "system", "content": self.system_prompt},
            {"role": "user", "content": task},
            *(message for turn, _ in self._turns for message in turn),
        ]

    def add(self, turn: list[Json]) -> None:
        size = len(json.dumps(turn, ensure_ascii=False))
        self._turns.append((turn, size))
        self._size += size
        if self._size > self.most_characters:
            self.shorten()

    def shorten(self) -> bool:
        """Forget the oldest turns, but never the newest. False if there was none to forget."""
        # Half at once: each change to the start of the conversation voids the server's cache.
        before = self._size
        while len(self._turns) > 1 and self._size > before // 2:
            _, size = self._turns.popleft()
            self._size -= size
            self._forgotten += 1
        return self._size < before
