"""The environment of a job or a check."""

from collections.abc import Collection

from cyberined.engines.keys import model_keys
from cyberined.model.options import VARIABLES
from cyberined.model.trust import Trust
from cyberined.system.environment import inherited

_OF_AN_OUTER_JOB = frozenset(
    f"CYBERINE_{name}" for name in ("CHUNK", "FILES", "MODEL", "PROMPT_FILE", "ROLE", "RUN")
)


def keys_here(trust: Trust) -> dict[str, str]:
    return model_keys(inherited(), trust)


def without_keys(trust: Trust, but: Collection[str] = ()) -> dict[str, str]:
    withheld = (keys_here(trust).keys() - set(but)) | VARIABLES | _OF_AN_OUTER_JOB
    return {name: value for name, value in inherited().items() if name not in withheld}
