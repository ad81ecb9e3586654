"""Reading the HTTP headers that forges, model providers and webhooks have in common."""

import re
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime

_LONGEST_WAIT = timedelta(days=7)


def parse_retry_after(header: str, sent_at: datetime) -> timedelta | None:
    """Return the wait that a `Retry-After` header asks for, in seconds or as a date."""
    if re.fullmatch(r"\d+(\.\d+)?", header):
        return timedelta(seconds=min(float(header), _LONGEST_WAIT.total_seconds()))
    try:
        moment = parsedate_to_datetime(header)
    except (ValueError, OverflowError):
        return None
    wait = moment.replace(tzinfo=moment.tzinfo or UTC) - sent_at
    return min(max(wait, timedelta(0)), _LONGEST_WAIT)
