"""Estimating what tokens cost, from the list prices that `genai-prices` ships."""

from contextlib import suppress
from typing import NamedTuple

from cyberined.model.engine import Usage


class Tokens(NamedTuple):
    input: int
    """Includes the tokens that were read from a cache or written to one."""
    output: int
    """Includes the reasoning tokens."""
    cache_read: int = 0
    cache_write: int = 0


def usage_of(
    tokens: Tokens, model: str = "", *, provider: str = "", cost_usd: float = 0, requests: int = 1
) -> Usage:
    """Return the usage of one request. Its cost is estimated unless it was reported.

    A figure of 0 counts as unknown, since that is what the CLIs print for one. Give `requests` for
    a sum over several: priced as one, they would be charged the rate for long contexts.
    """
    estimate = None
    if model and not cost_usd and (tokens.input or tokens.output):
        average = Tokens(*(round(max(count, 0) / max(requests, 1)) for count in tokens))
        if (each := _price(average, model, provider)) is not None:
            estimate = each * max(requests, 1)
    return Usage(
        input_tokens=tokens.input or None,
        cached_tokens=tokens.cache_read or None,
        output_tokens=tokens.output or None,
        cost_usd=cost_usd or estimate,
        cost_estimated=estimate is not None,
    )


def why_no_price(model: str, provider: str = "") -> str | None:
    is_listed = _price(Tokens(1, 1), model, provider) is not None
    return None if is_listed else f"no price is known for the model {model}"


def _price(tokens: Tokens, model: str, provider: str) -> float | None:
    # Imported here because it takes 0.2 s to load, and a plain command has no tokens to price.
    import genai_prices

    usage = genai_prices.Usage(
        input_tokens=max(tokens.input, tokens.cache_read + tokens.cache_write),
        output_tokens=tokens.output,
        cache_read_tokens=tokens.cache_read,
        cache_write_tokens=tokens.cache_write,
    )
    # A gateway under a name of the user's is taken to charge what the model's maker does.
    # An id that no maker knows may be Bedrock's, such as `us.anthropic.claude-opus-4-6-v1`.
    bare = model.rpartition("/")[2]
    for name, seller in ((model, provider or None), (bare, None), (bare, "aws")):
        with suppress(LookupError, ValueError):
            return float(genai_prices.calc_price(usage, name, provider_id=seller).total_price)
    return None
