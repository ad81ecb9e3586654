"""How to make each provider answer in a given JSON Schema."""

import json
from collections.abc import Mapping
from typing import Any

from cyberined.engines.api.completion import Json

_DEEPSEEK_ANSWER_TOKENS = 32_768


def schema_request(provider: str, prompt: str, schema: Mapping[str, Any]) -> Json:
    question = {"role": "user", "content": prompt}
    if provider == "deepseek":
        # It refuses `json_schema`, and takes `json_object` only from a prompt that says "json".
        rule = f"Answer with one json object that fits this schema:\n{json.dumps(dict(schema))}"
        return {
            "messages": [{"role": "system", "content": rule}, question],
            "response_format": {"type": "json_object"},
            "thinking": {"type": "disabled"},  # reasoning would eat into the answer's tokens
            "max_tokens": _DEEPSEEK_ANSWER_TOKENS,
        }
    request: Json = {
        "messages": [question],
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "answer", "strict": True, "schema": dict(schema)},
        },
    }
    if provider == "openrouter":
        # Otherwise it may route the call to a host that ignores the schema.
        request["provider"] = {"require_parameters": True}
    return request
