"""Telling from a provider's words what went wrong, and until when."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from cyberined.model.engine import FailureKind

_STATUS = r"\b(?:status|HTTP|code|error)\W{0,3}"
# In this order, because an empty account is often reported with the status of a rate limit.
_SIGNS: dict[FailureKind, str] = {
    "credit": (
        rf"{_STATUS}402\b|payment required|billing_error|insufficient[ _](?:quota|balance|credit)"
        r"|credit balance|credits are depleted|out of credits|quota exceeded\. check your plan"
        # Google words its rate limit the same way, and only the link differs.
        r"|exceeded your current quota.*platform\.openai\.com"
    ),
    "login": (
        rf"{_STATUS}401\b|unauthori[sz]ed|authentication|not logged in|(?:log|sign) in again"
        r"|(?:invalid|incorrect|missing)[ _](?:x-)?(?:api[ _-]?key|credential)"
        r"|api key (?:not valid|is missing|expired)|ProviderAuthError"
    ),
    "limit": (
        rf"{_STATUS}429\b|rate[ _-]?limit|too many requests|usage[ _]limit|hit your .{{0,30}}limit"
        r"|quota|resource[ _]exhausted|exhausted your capacity|请求较多|请求过于频繁"
    ),
}
_LASTING = re.compile(r"usage[ _]limit|daily|per day|weekly|monthly", re.IGNORECASE)

_SECONDS_IN = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_SPAN = r"(\d{1,7}(?:\.\d+)?) ?(ms|[smhd])[a-z]*[ ,]*"
_WAIT = re.compile(rf"(?:try again|retry|resets?) (?:in|after) ((?:{_SPAN}){{1,4}})", re.IGNORECASE)
_STAMP = re.compile(
    r"(?:\||(?:resets?|again|until)\W*(?:at\W*)?)"
    r"(?:(?P<epoch>\d{10})\b|(?P<iso>\d{4}-\d\d-\d\d[T ][\d:]{5,8}(?:Z|[+-]\d\d:?\d\d)?))",
    re.IGNORECASE,
)
_CLOCK = re.compile(r"[Tt]ry again at (?:(\w{3} \d+)\w\w, (\d{4}) )?(\d+):(\d\d) ([AP])M")


def kind_of(complaint: str) -> FailureKind:
    matching = (kind for kind, sign in _SIGNS.items() if re.search(sign, complaint, re.IGNORECASE))
    return next(matching, "other")


def is_lasting(limit: str) -> bool:
    """Whether this is a plan's allowance, which takes hours to come back, and no mere burst."""
    return bool(_LASTING.search(limit))


def reset_time(limit: str, now: datetime) -> datetime | None:
    """Read `retry in 1h5m`, a time stamp, or `Try again at 3:05 PM` in the time zone of `now`."""
    if wait := _WAIT.search(limit):
        spans = re.findall(_SPAN, wait[1].lower())
        with suppress(OverflowError):
            seconds = sum(float(amount) * _SECONDS_IN[unit] for amount, unit in spans)
            return (now + timedelta(seconds=seconds)).astimezone(UTC)
    if stamp := _STAMP.search(limit):
        with suppress(ValueError):
            if stamp["epoch"]:
                return datetime.fromtimestamp(int(stamp["epoch"]), UTC)
            return datetime.fromisoformat(stamp["iso"]).astimezone(UTC)
    if clock := _CLOCK.search(limit):
        date, year, hour, minute, half = clock.groups()
        with suppress(ValueError):
            day = datetime.strptime(f"{date} {year}", "%b %d %Y") if date else now
            hours = int(hour) % 12 + 12 * (half == "P")
            moment = datetime(day.year, day.month, day.day, hours, int(minute), tzinfo=now.tzinfo)
            return moment.astimezone(UTC)
    return None
