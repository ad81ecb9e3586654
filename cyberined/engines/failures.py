"""Telling from a provider's error why a job failed, and when a limit ends."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from http import HTTPStatus
from typing import NamedTuple

from cyberined.model.engine import FailureKind

_KIND_OF_CODE: dict[str, FailureKind] = {
    **dict.fromkeys(("authentication_failed", "authentication_error", "invalid_api_key"), "login"),
    **dict.fromkeys(("billing_error", "insufficient_quota"), "credit"),
    **dict.fromkeys(("rate_limit", "rate_limit_error", "usage_limit_reached"), "limit"),
    **dict.fromkeys(("overloaded_error", "server_overloaded", "server_is_overloaded"), "overload"),
}
_KIND_OF_STATUS: dict[int, FailureKind] = {
    HTTPStatus.UNAUTHORIZED: "login",
    HTTPStatus.PAYMENT_REQUIRED: "credit",
    HTTPStatus.TOO_MANY_REQUESTS: "limit",
    **dict.fromkeys((500, 502, 503, 504, 529), "overload"),  # the last is Anthropic's own
}
# The providers' own words, for causes that they send under a status that means something else.
_MISLEADING_STATUS: dict[FailureKind, str] = {
    "credit": (
        r"insufficient[ _](?:quota|balance|credit)|credit balance|credits are depleted"
        r"|out of credits|quota exceeded\. check your plan|key limit exceeded"
        # Google phrases its rate limit the same way, and only the link differs.
        r"|exceeded your current quota.*platform\.openai\.com"
    ),
    "login": r"api key (?:not valid|is missing|expired)",
}
_STATUS = re.compile(r"\b(?:status|HTTP|code|error)\W{0,3}([45]\d\d)\b", re.IGNORECASE)
_WITHOUT_STATUS: dict[FailureKind, str] = {
    "credit": r"payment required|billing_error",
    "login": (
        r"unauthori[sz]ed|authentication|not logged in|(?:log|sign) in again"
        r"|(?:invalid|incorrect|missing)[ _](?:x-)?(?:api[ _-]?key|credential)"
    ),
    "limit": (
        r"rate[ _-]?limit|too many requests|usage[ _]limit|hit your .{0,30}limit"
        r"|quota|resource[ _]exhausted|exhausted your capacity|请求较多|请求过于频繁"
    ),
    "overload": r"overloaded|at capacity|experiencing high demand|service unavailable",
}
# A line that is an error about the account from its first word on, which no test report is.
_STATEMENT = re.compile(
    r"(?:(?:api )?error:? |fatal: )?(?:"
    r"(?:openai|anthropic|litellm)\.\w+Error: "
    r"|(?:HTTP |status )?(?:401|402|429|503|529)(?:$|: | [{(]| too| un| pay| overl| service)"
    r"|overloaded(?:$|[.:])|(?:selected |the )?model is (?:at capacity|overloaded)"
    r"|(?:claude ai )?(?:usage|rate)[ -]limit (?:reached|exceeded|hit)|too many requests"
    r"|you(?:.ve| have)? (?:hit|reached|exceeded) your |quota exceeded|not logged in"
    r"|(?:your )?credit balance|insufficient (?:balance|credit|quota)|out of credits"
    r"|(?:invalid|incorrect|missing) api key|authentication failed|unauthori[sz]ed(?:$|[.:]))",
    re.IGNORECASE,
)
_TEST_REPORT = re.compile(r"\bFAIL(?:ED)?\b|\b\d+ (?:tests? )?(?:failed|failing|failures?)\b")
_USAGE_LIMIT = re.compile(r"usage[ _]limit|daily|per day|weekly|monthly", re.IGNORECASE)

_SECONDS_IN = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_SPAN = r"(\d{1,7}(?:\.\d+)?) ?(ms|[smhd])[a-z]*[ ,]*"
_WAIT = re.compile(rf"(?:try again|retry|resets?) (?:in|after) ((?:{_SPAN}){{1,4}})", re.IGNORECASE)
_TIMESTAMP = re.compile(
    r"(?:\||(?:resets?|again|until)\W*(?:at\W*)?)"
    r"(?:(?P<epoch>\d{10})\b|(?P<iso>\d{4}-\d\d-\d\d[T ][\d:]{5,8}(?:Z|[+-]\d\d:?\d\d)?))",
    re.IGNORECASE,
)
_CLOCK = re.compile(r"[Tt]ry again at (?:(\w{3} \d+)\w\w, (\d{4}) )?(\d+):(\d\d) ([AP])M")


class ReportedError(NamedTuple):
    """An error as a provider or a CLI reports it in a field of its own. Never a tool's output."""

    message: str
    status: int = 0
    """The HTTP status, if it is given apart from the message."""
    code: str = ""
    """The name of the error's type, such as `rate_limit_error`."""

    def __str__(self) -> str:
        return f"{self.message} (HTTP {self.status})" if self.status else self.message

    @property
    def kind(self) -> FailureKind:
        """The cause. The wording decides only where the code and the status cannot."""
        if kind := self._worded(_MISLEADING_STATUS) or _KIND_OF_CODE.get(self.code):
            return kind
        quoted = _STATUS.search(self.message)
        if status := self.status or (quoted and int(quoted[1])):
            return _KIND_OF_STATUS.get(status, "other")
        return self._worded(_WITHOUT_STATUS) or "other"

    @property
    def is_usage_limit(self) -> bool:
        """Whether it is a plan's limit, which lasts hours, and not a rate limit."""
        return self.kind == "limit" and bool(_USAGE_LIMIT.search(f"{self.code} {self.message}"))

    def _worded(self, patterns: dict[FailureKind, str]) -> FailureKind | None:
        matching = (kind for kind in patterns if re.search(patterns[kind], self.message, re.I))
        return next(matching, None)


def failure_stated_in(output: str) -> FailureKind:
    """Return the cause that a plain command states in a line of its own."""
    if _TEST_REPORT.search(output):  # a test's name can be any sentence
        return "other"
    statements = (line for line in output.splitlines() if _STATEMENT.match(line))
    kinds = (ReportedError(f"error {line}").kind for line in statements)
    return next((kind for kind in kinds if kind != "other"), "other")


def reset_time(message: str, now: datetime) -> datetime | None:
    """Parse `retry in 1h5m`, a timestamp, or `Try again at 3:05 PM` in the time zone of `now`.

    A time of day has had its seconds cut off, so it stands for the end of its minute.
    """
    if wait := _WAIT.search(message):
        spans = re.findall(_SPAN, wait[1].lower())
        with suppress(OverflowError):
            seconds = sum(float(amount) * _SECONDS_IN[unit] for amount, unit in spans)
            return (now + timedelta(seconds=seconds)).astimezone(UTC)
    if timestamp := _TIMESTAMP.search(message):
        with suppress(ValueError):
            if timestamp["epoch"]:
                return datetime.fromtimestamp(int(timestamp["epoch"]), UTC)
            return datetime.fromisoformat(timestamp["iso"]).astimezone(UTC)
    if clock := _CLOCK.search(message):
        date, year, hour, minute, half = clock.groups()
        with suppress(ValueError):
            day = datetime.strptime(f"{date} {year}", "%b %d %Y") if date else now
            hours = int(hour) % 12 + 12 * (half == "P")
            moment = datetime(day.year, day.month, day.day, hours, int(minute), tzinfo=now.tzinfo)
            return moment.astimezone(UTC) + timedelta(minutes=1)
    return None
