"""The paths that no agent changes without a person's look: the `protect` setting, and its defaults.

Letter case is ignored, as it is by some forges and by the file systems of macOS and Windows.
"""

import posixpath
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Annotated, NamedTuple, Self

from pydantic import AfterValidator

from cyberined.model.globs import ANY_NAME, ANY_PATH, ONE_BYTE, readings_of, tidy_glob
from cyberined.model.names import SETTINGS_FILE
from cyberined.text import escape_glob, utf8_safe

_FORGES = (".github", ".gitea", ".forgejo")
DEFAULTS = (
    *("CODEOWNERS", ".mailmap"),
    *(f"{place}/CODEOWNERS" for place in (*_FORGES, ".gitlab", ".bitbucket", "docs")),
    *(f"{forge}/{kind}" for forge in _FORGES for kind in ("workflows", "actions")),
    *(".gitlab-ci.y*ml", ".gitlab/ci", "bitbucket-pipelines.yml", ".circleci", ".travis.yml"),
    *("azure-pipelines*.y*ml", ".azure-pipelines*", ".buildkite", "Jenkinsfile*", ".teamcity"),
    *(".woodpecker*", ".drone.*", ".cirrus.*", ".semaphore", "appveyor.yml", ".appveyor.yml"),
    *("cloudbuild.y*ml", "buildspec.y*ml"),
)
_MAX_LINKS_IN_A_ROW = 8
_WILDCARDS = {f"{ANY_PATH}/": "(?:.*/)?", ANY_PATH: ".*", ANY_NAME: "[^/]*", ONE_BYTE: "[^/]"}


def is_exemption(entry: str) -> bool:
    return entry.startswith("!")


def _tidy_entry(text: str) -> str:
    entry = text.strip()
    return f"!{tidy_glob(entry[1:])}" if is_exemption(entry) else tidy_glob(entry)


ProtectEntry = Annotated[str, AfterValidator(_tidy_entry)]
"""A glob to protect; or after a `!`, one to which the defaults do not apply."""


class Protection(NamedTuple):
    listed: Sequence[str]
    defaults: Sequence[str]
    exempt: Sequence[str]
    """Globs to which the defaults do not apply. No settings file can exempt what another lists."""

    @classmethod
    def of(cls, entries: Sequence[str], links: Mapping[str, str]) -> Self:
        """Make the rules. `links` maps the tree's symbolic links to their targets.

        What a protected path leads to through a link is protected too.
        """
        listed = [SETTINGS_FILE, *(one for one in entries if not is_exemption(one))]
        exempt = [one[1:] for one in entries if is_exemption(one)]
        return cls(_through(links, listed), _through(links, DEFAULTS), exempt)

    def covers(self, path: str, *, is_link: bool = False) -> bool:
        """Say whether a path is protected.

        A link or a submodule is protected also where a directory above a protected path would be.
        """

        def is_among(globs: Iterable[str]) -> bool:
            return any(
                _below(path, glob) is not None if is_link else _matches(path, glob)
                for glob in globs
            )

        is_exempt = any(_matches(path, glob) for glob in self.exempt)
        return is_among(self.listed) or (not is_exempt and is_among(self.defaults))


def _through(links: Mapping[str, str], globs: Sequence[str]) -> list[str]:
    """Add to the globs the places that they lead to by way of the links."""
    found, latest = set(globs), set(globs)
    for _ in range(_MAX_LINKS_IN_A_ROW):
        places = {
            posixpath.join(escape_glob(posixpath.join(posixpath.dirname(link), target)), *rest)
            for link, target in links.items()
            for glob in latest
            if (rest := _below(link, glob)) is not None
        }
        latest = {"**" if one == "." else one for one in map(posixpath.normpath, places)} - found
        found |= latest
    return sorted(found)


def _below(path: str, glob: str) -> list[str] | None:
    """Return the rest of a glob below a path: `[]` if the glob matches it, None if it cannot."""
    if _matches(path, glob):
        return []
    segments, depth = glob.split("/"), path.count("/") + 1
    above, below = segments[:depth], segments[depth:]
    return below if below and "**" not in above and _matches(path, "/".join(above)) else None


def _matches(path: str, glob: str) -> bool:
    """Say whether the glob matches the path, or a directory above it."""
    return _pattern(glob).fullmatch(_folded(path).encode().decode("latin-1")) is not None


@cache
def _pattern(glob: str) -> re.Pattern[str]:
    """Make a pattern for a path's bytes. A class such as `[ab]` stands for any one of them."""
    readings = readings_of(_folded(glob))
    pieces = (re.findall(f"(?s){ANY_PATH}/|.", reading.outline) for reading in readings)
    forms = ("".join(_WILDCARDS.get(one, re.escape(one)) for one in some) for some in pieces)
    return re.compile(f"(?s)(?:{'|'.join(forms)})(?:/.*)?")


@lru_cache(maxsize=1)  # a path is matched with each glob in turn
def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", utf8_safe(text)).casefold()
