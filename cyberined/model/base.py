"""What all stored values share."""

from datetime import UTC, datetime

from pydantic import BaseModel, ConfigDict

FORMAT = 1


class FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


def now() -> datetime:
    return datetime.now(UTC)
