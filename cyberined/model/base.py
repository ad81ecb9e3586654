"""The base class of stored values, and the version of the public JSON and the notes."""

from datetime import UTC, datetime
from typing import TYPE_CHECKING

from pydantic import BaseModel, ConfigDict

__all__ = ["FORMAT", "FrozenModel", "evolve", "now"]

FORMAT = 1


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


def now() -> datetime:
    return datetime.now(UTC)
