"""The scripts of a package.json."""

import json


def scripts_in(package_json: bytes | None) -> dict[str, str]:
    """By name. A file that is missing or cannot be read has none."""
    text = (package_json or b"").decode("utf-8-sig", errors="replace")
    try:
        return {name: str(script) for name, script in json.loads(text)["scripts"].items()}
    except (ValueError, LookupError, TypeError, AttributeError):
        return {}
