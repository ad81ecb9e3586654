"""The token server of claude's and codex's subscriptions, at which a refresh token works once."""

import base64
import json
import threading
import time
from http import HTTPStatus
from pathlib import Path

from tests.agents.model.protocols import Reply

_ANSWER_SECONDS = 1.0  # so that jobs which need a refresh at about the same time overlap
_LIFE_SECONDS = 3600
_lock = threading.Lock()


def access_token(expires_at: float) -> str:
    claims = {
        "exp": int(expires_at),
        "https://api.openai.com/auth": {"chatgpt_account_id": "me", "chatgpt_user_id": "me"},
    }
    payload = base64.urlsafe_b64encode(json.dumps(claims).encode()).decode().rstrip("=")
    return f"eyJhbGciOiJub25lIn0.{payload}.dummy"


def has_expired(token: str) -> bool:
    if not token.endswith(".dummy"):
        return False
    return json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))["exp"] < time.time()


def refresh(token: str, log: Path) -> Reply:
    """Answer a refresh, and add its token to the log."""
    with _lock, log.open("a+") as file:
        file.seek(0)
        is_spent = token in file.read().split() or not token.startswith("dummy-refresh")
        file.write(f"{token}\n")
    time.sleep(_ANSWER_SECONDS)
    if is_spent:
        return Reply(json.dumps({"error": "invalid_grant"}), HTTPStatus.BAD_REQUEST)
    fresh = access_token(time.time() + _LIFE_SECONDS)
    tokens = {"access_token": fresh, "id_token": fresh, "refresh_token": f"{token}-next"}
    return Reply(json.dumps(tokens | {"expires_in": _LIFE_SECONDS, "scope": "user:inference"}))
