"""Results go to stdout, all else to stderr, and nothing that is printed can steer a terminal."""

import json
import os
import sys

from cyberined.errors import CyberineError
from cyberined.text import harmless


def say(text: str, end: str = "\n") -> None:
    print(harmless(text), end=end, flush=True)


def tell(text: str) -> None:
    print(harmless(text), file=sys.stderr, flush=True)


def say_json(value: object) -> None:
    print(json.dumps(value, indent=2), flush=True)


def answer(as_json: bool, value: object, words: str) -> None:
    if as_json:
        say_json(value)
    else:
        say(words)


def log_to_stderr() -> None:
    import logging

    handler = logging.StreamHandler()
    # The journal stamps each line itself.
    stamp = "" if "JOURNAL_STREAM" in os.environ else "%(asctime)s "
    handler.setFormatter(logging.Formatter(f"{stamp}%(message)s", "%Y-%m-%d %H:%M:%S"))
    logging.getLogger("cyberined").addHandler(handler)
    logging.getLogger("cyberined").setLevel(logging.INFO)


def complain(error: CyberineError) -> int:
    tell(f"error: {error}\nhint: {error.hint}")
    return error.exit_code
