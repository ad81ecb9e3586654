"""Reading what a request carries."""

from typing import TypeVar

from pydantic import BaseModel
from starlette.requests import Request

from cyberined.model.parsing import decode, parse_json, validate

_Form = TypeVar("_Form", bound=BaseModel)


async def form_of(request: Request, kind: type[_Form]) -> _Form:
    """Read a request's JSON body, or raise `UsageError`."""
    body = parse_json(decode(await request.body(), "the request"), "the request")
    return validate(kind, body, "the form")


def number_in(request: Request, name: str, default: int, *, digits: int = 8) -> int:
    """Read a whole number from the query. Anything else, or a longer one, gives the default."""
    given = request.query_params.get(name, "")
    return int(given) if given.isdecimal() and len(given) <= digits else default
