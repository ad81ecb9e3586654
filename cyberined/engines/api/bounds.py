"""How long the engine waits, how often it asks again, and how far one job may go."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Bounds:
    schema_call_seconds: float = 180
    turn_seconds: float = 600
    first_pauses: tuple[float, ...] = (0.5, 1, 2)
    """Seconds before each retry, until the server has answered once: the caller has fallbacks."""
    later_pauses: tuple[float, ...] = (1, 2, 4, 8, 15, 30)
    """From then on there is work to lose, so an outage is worth sitting out."""
    longest_retry_after: float = 30
    turns: int = 200
    history_characters: int = 400_000
