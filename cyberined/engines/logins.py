"""The JSON files in which the CLIs keep their logins: when they expire, and what a refresh is."""

import base64
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from cyberined.engines.settings_files import json_object
from cyberined.model.steps import key_of
from cyberined.system.files import read_untrusted, state_home

REFRESH_SECONDS = 15
"""How long jobs wait for another job's refresh."""

_EXPIRY_MARGIN_SECONDS = 301  # claude and codex refresh from five minutes before the end
_MAX_LOGIN_BYTES = 2**20
_CREDENTIAL = re.compile(r"(?i)(token|key|secret|access|refresh)$")
_JWT = re.compile(r"[\w-]+\.([\w-]+)\.[\w-]+", re.ASCII)


def refresh_lock(login: Path) -> Path:
    return state_home() / "logins" / key_of(str(login))


def read_login(path: Path) -> bytes:
    return read_untrusted(path, _MAX_LOGIN_BYTES)


def _parse(content: bytes) -> dict[str, Any]:
    return json_object(content.decode(errors="replace"))


def with_refreshes(base: bytes, users: bytes, jobs: bytes) -> bytes:
    """Return the user's login file with the entries that a job has refreshed since `base`.

    An entry that has lost a credential is a logout, a refused refresh or a careless command's work.
    The user's own changes come first, unless they only blank the tokens that the job has spent.
    """
    before, merged, after = map(_parse, (base, users, jobs))
    if not (before and merged):  # it is not JSON, or the user has logged out
        return users
    for name, new in after.items():
        old, own = ({name: login.get(name)} for login in (before, merged))
        is_refresh = new != old[name] and _credentials(old) <= _credentials({name: new})
        if is_refresh and (own == old or _is_blanked(old, own)):
            merged[name] = new
    if merged == _parse(users):
        return users
    return jobs if merged == after else json.dumps(merged).encode()


def was_blanked(old: bytes, new: bytes) -> bool:
    return _is_blanked(_parse(old), _parse(new))


def _is_blanked(old: dict[str, Any], new: dict[str, Any]) -> bool:
    """Say whether tokens have become empty strings, as claude leaves them after a refusal."""
    return any(value == "" and path in _credentials(old) for path, value in _leaves(new))


def _credentials(login: dict[str, Any]) -> set[tuple[str, ...]]:
    texts = (path for path, value in _leaves(login) if isinstance(value, str) and value.strip())
    return {path for path in texts if _CREDENTIAL.search(path[-1])}


def expiring(content: bytes, now: float) -> list[float]:
    """Return the expiry time of each token that a CLI would refresh by now."""
    return [end for end in _expiries(content) if end < now + _EXPIRY_MARGIN_SECONDS]


def _expiries(content: bytes) -> Iterator[float]:
    """Yield when each token for a model expires. MCP servers' tokens, deeper down, are skipped."""
    for path, value in (leaf for leaf in _leaves(_parse(content)) if len(leaf[0]) <= 2):
        if path[-1] in ("expires", "expiresAt") and isinstance(value, int) and 0 < value < 2**53:
            yield value / 1000
        elif path[-1] == "access_token" and (token := _JWT.fullmatch(str(value))):
            with suppress(ValueError):
                end = _parse(base64.urlsafe_b64decode(f"{token[1]}==")).get("exp")
                yield from [end] if isinstance(end, int) else []


def _leaves(table: dict[str, Any], *above: str) -> Iterator[tuple[tuple[str, ...], object]]:
    for name, value in table.items():
        if isinstance(value, dict) and len(above) < 4:
            yield from _leaves(value, *above, name)
        else:
            yield (*above, name), value
