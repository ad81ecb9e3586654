"""What a reply that holds no answer means, and whether asking again can help."""

import re
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from http import HTTPStatus

from cyberined.engines.api.completion import Choice, Complaint
from cyberined.model.engine import FailureKind

_LONGEST_RESET_SECONDS = 7 * 24 * 3600
_CONTEXT_OVERFLOW = re.compile(r"context[ _](length|size|window)", re.IGNORECASE)
_FINAL_ENDINGS = {
    "length": "cut its answer off at the model's length limit",
    "content_filter": "withheld its answer (content_filter)",
}
_PASSING_ENDINGS = frozenset({"aborted", "error", "insufficient_system_resource"})


class SetbackError(Exception):
    """One request came to nothing. The text follows the provider's name in a sentence."""

    def __init__(
        self,
        what: str,
        kind: FailureKind = "other",
        *,
        passing: bool = False,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(what)
        self.kind = kind
        self.passing = passing
        self.retry_after = retry_after


class OverflowSetbackError(SetbackError):
    """The request is larger than the model's context."""


def refusal(status: int, complaint: Complaint, retry_after_header: str) -> SetbackError:
    if status == HTTPStatus.OK:
        # Once generation has begun the status cannot change, so the real one is in the body.
        code = str(complaint.code)
        status = int(code) if re.fullmatch("[45][0-9]{2}", code) else HTTPStatus.BAD_GATEWAY
        what = f"reported an error: {complaint.message or code}"
    else:
        what = f"answered HTTP {status}: {complaint.message}".removesuffix(": ")
    wait = _seconds_to_wait(retry_after_header)
    if status == HTTPStatus.UNAUTHORIZED:
        return SetbackError(what, "login")
    if status == HTTPStatus.PAYMENT_REQUIRED or complaint.code == "insufficient_quota":
        # With Retry-After, OpenRouter means that calls in flight hold the credit for now.
        return SetbackError(what, "credit", passing=wait is not None, retry_after=wait)
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        return SetbackError(what, "limit", passing=True, retry_after=wait)
    if status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE or _CONTEXT_OVERFLOW.search(what):
        return OverflowSetbackError(what)
    if status == HTTPStatus.REQUEST_TIMEOUT or status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        return SetbackError(what, passing=True, retry_after=wait)
    return SetbackError(what)


def require_whole_answer(choice: Choice) -> None:
    if choice.finish_reason in _FINAL_ENDINGS:
        raise SetbackError(_FINAL_ENDINGS[choice.finish_reason])
    if choice.finish_reason in _PASSING_ENDINGS:
        raise SetbackError(f"broke off its answer ({choice.finish_reason})", passing=True)
    if not (choice.message.text or choice.message.tool_calls):
        raise SetbackError("gave an empty answer", passing=True)


def _seconds_to_wait(header: str) -> float | None:
    """Read Retry-After, which is either seconds or a date."""
    if re.fullmatch(r"\d+(\.\d+)?", header):
        seconds = float(header)
    else:
        try:
            moment = parsedate_to_datetime(header)
        except ValueError:
            return None
        seconds = (moment.replace(tzinfo=moment.tzinfo or UTC) - datetime.now(UTC)).total_seconds()
    return min(max(seconds, 0), _LONGEST_RESET_SECONDS)
