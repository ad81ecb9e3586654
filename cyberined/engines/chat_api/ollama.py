"""Noticing that Ollama has cut a prompt, which it does without an error.

It drops the oldest messages, the task first, and then cuts what is left to its context, or in later
versions to half of that. The only sign is the number of tokens that it counts.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import httpx

from cyberined.engines.settings_files import LenientModel

FINGERPRINT = "fp_ollama"
_Message = Mapping[str, Any]

# Tokenizers split text at least into words, numbers, and the marks before a space.
_PIECE = re.compile(r"[^\W\d_]+|\d+|[^\w\s]+(?=\s)")
_TOKENS_PER_PIECE = 0.9  # some join a word and its neighbour, as in "it's"
_BYTES_PER_TOKEN = 3
_FEWEST_BYTES_PER_TOKEN = 2
_KEPT_TOKENS = 4  # from the start of a prompt that is cut
_QUERY_SECONDS = 5


class _LoadedModel(LenientModel):
    name: str = ""
    context_length: int = 0


class _Loaded(LenientModel):
    models: tuple[_LoadedModel, ...] = ()


@dataclass
class PromptCheck:
    """Compares Ollama's counts with what one conversation has sent."""

    base_url: str
    model: str
    http: httpx.AsyncClient
    _last_messages: Sequence[_Message] = ()
    _last_count: int = 0
    _window: int = 0

    async def why_cut(self, payload: Mapping[str, Any], counted: int) -> str | None:
        """Describe the cut and its remedy, if the prompt was cut."""
        messages, earlier = payload["messages"], self._last_messages
        goes_on = messages[: len(earlier)] == earlier
        known, new = (self._last_count, messages[len(earlier) :]) if goes_on else (0, messages)
        self._last_messages, self._last_count = messages, counted
        if not counted:
            return None
        window = self._window = self._window or await self._context_length()
        whole = _size([*messages, *payload.get("tools", ())]) // _BYTES_PER_TOKEN
        most = max(whole, known + _size(new) // _FEWEST_BYTES_PER_TOKEN)
        is_full = 0 < window <= counted
        is_halved = 0 < window < whole and 0 <= counted - window // 2 <= _KEPT_TOKENS
        # With room to spare, a low count has another cause: some versions leave out what they had
        # cached, and some models' templates name the tools only after a user's message.
        is_too_low = counted < known + _fewest_tokens(new) and most > window
        if not (is_full or is_halved or is_too_low):
            return None
        context = f"its context of {window} tokens" if window else "its context"
        return (
            f"cut the prompt to fit {context}, and read only {counted} tokens; "
            "restart Ollama with a larger OLLAMA_CONTEXT_LENGTH, such as "
            f"{max(65536, 2 * window)}, or raise the model's num_ctx if it sets one"
        )

    async def _context_length(self) -> int:
        """Ask for the context that the model is loaded with. Return 0 if that is not known."""
        url = f"{self.base_url.removesuffix('/v1')}/api/ps"
        with suppress(httpx.HTTPError):
            answer = await self.http.get(url, timeout=_QUERY_SECONDS)
            for model in _Loaded.parse(answer.text).models:
                if model.name.lower() in (self.model.lower(), f"{self.model.lower()}:latest"):
                    return model.context_length
        return 0


def _texts(message: _Message) -> list[str]:
    content = message["content"]
    return [content] if isinstance(content, str) else [part.get("text", "") for part in content]


def _fewest_tokens(messages: Iterable[_Message]) -> int:
    # A template may leave out parts of the model's own messages.
    texts = (text for one in messages if one["role"] != "assistant" for text in _texts(one))
    return int(sum(len(_PIECE.findall(text)) for text in texts) * _TOKENS_PER_PIECE)


def _size(items: Iterable[_Message]) -> int:
    """Count the bytes of messages or tools, without images."""
    plain = [{**one, "content": _texts(one)} if "content" in one else one for one in items]
    return len(json.dumps(plain, ensure_ascii=False).encode(errors="replace"))
