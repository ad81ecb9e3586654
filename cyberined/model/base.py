"""The base class of stored values, and the version of the stored format."""

from datetime import UTC, datetime

from pydantic import BaseModel, ConfigDict

FORMAT = 1


class FrozenModel(BaseModel):
    """Keeps the fields that it does not know, as a later release may have stored them.

    Users' files are read with `parsing.validate`, which refuses such fields. An alias is the name
    under which a field is stored.
    """

    model_config = ConfigDict(
        frozen=True, extra="allow", defer_build=True, validate_by_name=True, serialize_by_alias=True
    )


def now() -> datetime:
    return datetime.now(UTC)
