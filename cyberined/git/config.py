"""A repository's effective git configuration: reading it, and writing parts of it to a file."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

from cyberined.git.command import Git, again_if_killed

_HAS_MANY_VALUES = re.compile(
    r"\.(fetch|push|helper|(push)?insteadof|displayref|active|directory|extraheader|ignorerevsfile)$"
)


class Setting(NamedTuple):
    key: str
    value: str
    scope: str = "local"


@dataclass(frozen=True)
class Config:
    settings: tuple[Setting, ...]
    """Lowest precedence first, with includes resolved."""

    @classmethod
    async def read(cls, git: Git) -> Self:
        fields = await again_if_killed(lambda: git.fields("config", "-z", "--list", "--show-scope"))
        settings = []
        for scope, entry in zip(fields[::2], fields[1::2], strict=True):
            key, has_value, value = entry.partition("\n")
            settings.append(Setting(key, value if has_value else "true", scope))
        return cls(tuple(settings))

    def get(self, key: str) -> str:
        """Return the value, or "". Git lists section and variable names in lower case."""
        return next((one.value for one in reversed(self.settings) if one.key == key), "")

    def is_on(self, key: str) -> bool:
        return self.get(key).lower() not in ("", "false", "no", "off", "0")

    def by_name(self, section: str, variable: str) -> dict[str, str]:
        """Return the value of `section.NAME.variable` for each NAME that has one."""
        prefix, suffix = f"{section}.", f".{variable}"
        return {
            key[len(prefix) : -len(suffix)]: value
            for key, value, _ in self.settings
            if key.startswith(prefix) and key[len(prefix) :].endswith(suffix)
        }


def config_file(settings: Iterable[Setting]) -> bytes:
    """Format settings as git would store them, without starting one git for each."""
    # Each key once, or `git config KEY VALUE` would refuse to replace it.
    latest = {one if _HAS_MANY_VALUES.search(one.key) else one.key: one for one in settings}
    lines = []
    for key, value, _ in latest.values():
        section, _, rest = key.partition(".")
        name, has_name, variable = rest.rpartition(".")
        header = f'{section} "{_escaped(name)}"' if has_name else section
        lines.append(f'[{header}]\n\t{variable} = "{_escaped(value)}"\n')
    return os.fsencode("".join(lines))


def _escaped(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
