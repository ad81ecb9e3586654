"""Finding what matters in an agent's answer."""

import json
import re
from typing import Any, Literal

_VERDICT = re.compile(r"^[ \t*_#`]*VERDICT[*_` ]*:(.*)$", re.IGNORECASE | re.MULTILINE)
_MOST_FALSE_STARTS = 200  # each one can cost a pass over the whole answer


def json_object_with(key: str, answer: str) -> dict[str, Any] | None:
    """The last JSON object that has the key, whatever prose or code fence is around it."""
    decoder, found, resume_at, false_starts = json.JSONDecoder(strict=False), None, 0, 0
    for opening in re.finditer(r'\{\s*"', answer):
        if opening.start() < resume_at:
            continue
        try:
            value, resume_at = decoder.raw_decode(answer, opening.start())
        except (ValueError, RecursionError):
            if (false_starts := false_starts + 1) > _MOST_FALSE_STARTS:
                break
        else:
            found = value if key in value else found
    return found


def verdict_in(answer: str) -> Literal["approve", "risk"] | None:
    """What the last `VERDICT:` line says. Only a plain approval is one."""
    lines = _VERDICT.findall(answer)
    word = lines[-1].strip(" \t\r*_`.!").lower() if lines else ""
    if word in ("approve", "approved"):
        return "approve"
    return "risk" if word.startswith("risk") else None
