"""Results go to stdout, all else to stderr, and nothing that is printed can steer a terminal."""

import json
import logging
import os
import sys
from collections.abc import Iterable

from cyberined.errors import CyberineError
from cyberined.text import escape_controls


def print_out(text: str, end: str = "\n") -> None:
    print(escape_controls(text), end=end, flush=True)


def print_err(text: str) -> None:
    print(escape_controls(text), file=sys.stderr, flush=True)


def print_notices(notices: Iterable[str]) -> None:
    for notice in notices:
        print_err(f"note: {notice}")


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2), flush=True)


def print_result(as_json: bool, value: object, words: str) -> None:
    if as_json:
        print_json(value)
    else:
        print_out(words)


def log_to_stderr() -> None:
    handler = logging.StreamHandler()
    # The journal stamps each line itself.
    stamp = "" if "JOURNAL_STREAM" in os.environ else "%(asctime)s "
    handler.setFormatter(logging.Formatter(f"{stamp}%(message)s", "%Y-%m-%d %H:%M:%S"))
    logging.getLogger("cyberined").addHandler(handler)
    logging.getLogger("cyberined").setLevel(logging.INFO)


def print_error(error: CyberineError) -> int:
    print_err(f"error: {error}\nhint: {error.hint}")
    return error.exit_code
