"""Results go to stdout, all else to stderr, and nothing that is printed can steer a terminal."""

import json
import sys

from cyberined.errors import CyberineError
from cyberined.text import harmless


def say(text: str, end: str = "\n") -> None:
    print(harmless(text), end=end, flush=True)


def tell(text: str) -> None:
    print(harmless(text), file=sys.stderr, flush=True)


def say_json(value: object) -> None:
    print(json.dumps(value, indent=2), flush=True)


def complain(error: CyberineError) -> int:
    tell(f"error: {error}\nhint: {error.hint}")
    return error.exit_code
