"""What all stored values share: their base class, the format's version, and the clock."""

from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ConfigDict, Field

__all__ = ["FORMAT", "NEVER", "FrozenModel", "evolve", "now", "omitted_default"]

FORMAT = 1
"""The version of the public JSON and of the notes."""
NEVER = datetime.min.replace(tzinfo=UTC)
"""Stands for the time of what has not happened, and sorts before any other."""


class FrozenModel(BaseModel):
    """Keeps the fields that it does not know, as a later release may have stored them.

    Users' files are read with `parsing.validate`, which refuses such fields. An alias is the name
    under which a field is stored.
    """

    model_config = ConfigDict(
        frozen=True, extra="allow", defer_build=True, validate_by_name=True, serialize_by_alias=True
    )


if TYPE_CHECKING:  # mypy checks the fields' names and types in calls of this function alone
    from dataclasses import replace as evolve
else:

    def evolve(model: BaseModel, /, **changes: object) -> BaseModel:
        """Return a copy of the model with some of its fields changed."""
        return model.model_copy(update=changes)


def omitted_default(default: object) -> Any:
    """Declare a field that is left out of the stored JSON while it has its default."""
    return Field(default=default, exclude_if=lambda value: value == default)


def now() -> datetime:
    return datetime.now(UTC)
