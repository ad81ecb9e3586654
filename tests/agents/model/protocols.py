"""The four wire formats: how each asks, calls a tool, answers and refuses."""

import json
import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tests.agents.model.script import (
    OUTPUT_TOKENS,
    Client,
    Refusal,
    Request,
    Rule,
    Step,
)

Json = dict[str, Any]


class ToolCall(NamedTuple):
    name: str
    arguments: Json


@dataclass(frozen=True)
class Reply:
    body: str
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=lambda: {"content-type": "application/json"})


class Toolset(NamedTuple):
    read: str
    write: str
    run: str
    path: str

    def call(self, step: Step) -> ToolCall:
        if step.action == "run":
            return ToolCall(self.run, {"command": step.target})
        if step.action == "read":
            return ToolCall(self.read, {self.path: step.target})
        return ToolCall(self.write, {self.path: step.target, "content": step.content})


TOOLSETS: dict[Client, Toolset] = {
    "claude": Toolset("Read", "Write", "Bash", "file_path"),
    "gemini": Toolset("read_file", "write_file", "run_shell_command", "file_path"),
    "opencode": Toolset("read", "write", "bash", "filePath"),
    "reasonix": Toolset("read_file", "write_file", "bash", "path"),
    "api": Toolset("read", "write", "run", "path"),
}


def _text(content: Any) -> str:
    """Return the text of a string, a block or a list of blocks."""
    if isinstance(content, list):
        return "\n".join(filter(None, map(_text, content)))
    return content.get("text", "") if isinstance(content, dict) else content or ""


def _text_from(messages: list[Json], *roles: str) -> str:
    return _text([message["content"] for message in messages if message.get("role") in roles])


def _stream(events: Iterable[Json], end: str = "") -> Reply:
    body = "".join(
        (f"event: {event['type']}\n" if "type" in event else "") + f"data: {json.dumps(event)}\n\n"
        for event in events
    )
    return Reply(body + end, headers={"content-type": "text/event-stream"})


def _error(status: int, headers: Mapping[str, str] | None = None, **error: object) -> Reply:
    body = json.dumps({"type": "error", "error": error})
    return Reply(body, status, {"content-type": "application/json", **(headers or {})})


class Exchange:
    """One request and its reply."""

    request: Request
    resets_at = 0

    def __init__(self, path: str, headers: Mapping[str, str], body: Json) -> None:
        self.path, self.headers, self.body = path, headers, body
        bearer = headers.get("authorization", "").removeprefix("Bearer ")
        signer = re.match(r"AWS4-HMAC-SHA256 Credential=(\w+)/", bearer)
        named = headers.get("x-api-key") or headers.get("x-goog-api-key") or headers.get("api-key")
        self.key = named or (signer[1] if signer else bearer)
        self.request = replace(self.parse(), headers=dict(headers), body=json.dumps(body))
        self.turn = len(self.request.results)

    def follow(self, rule: Rule) -> Reply:
        self.sent, self.cached = rule.input_tokens, rule.cached_tokens
        calls = [*self.calls(rule), *(ToolCall(*call) for call in rule.call)]
        done = max(self.turn - rule.earlier_calls, 0)
        if done < len(calls):
            return self.reply(calls[done])
        if rule.refuse == "key limit":  # OpenRouter's, which is the same in every protocol
            return _error(403, code=403, message="Key limit exceeded (total limit)")
        self.resets_at = rule.resets_at
        return self.refuse(rule.refuse) if rule.refuse else self.reply(self.answer(rule))

    def calls(self, rule: Rule) -> list[ToolCall]:
        """Reply as the rule says, even with tools that were not offered, as a model might."""
        return [TOOLSETS[self.request.client].call(step) for step in rule.steps()]

    def answer(self, rule: Rule) -> str:
        return rule.say

    def parse(self) -> Request:
        raise NotImplementedError

    def reply(self, action: ToolCall | str) -> Reply:
        raise NotImplementedError

    def refuse(self, refusal: Refusal) -> Reply:
        """Return OpenAI's error, which two of the protocols share."""
        status, code, message = {
            "login": (401, "invalid_api_key", f"Incorrect API key provided: {self.key}"),
            "credit": (429, "insufficient_quota", "You exceeded your current quota."),
            "limit": (429, "usage_limit_reached", "The usage limit has been reached"),
            "weekly limit": (429, "usage_limit_reached", "The usage limit has been reached"),
            "overload": (503, "server_is_overloaded", "The server is overloaded"),
            "bad request": (400, "invalid_request_error", "The mock dislikes this request."),
        }[refusal]
        return _error(status, type=code, code=code, message=message, resets_at=self.resets_at)


class AnthropicMessages(Exchange):
    def parse(self) -> Request:
        contents = [message["content"] for message in self.body["messages"]]
        blocks = [block for content in contents if isinstance(content, list) for block in content]
        tools = {tool["name"]: tool.get("input_schema") for tool in self.body.get("tools", [])}
        return Request(
            client="claude",
            model=self.body["model"],
            key=self.key,
            prompt=_text_from(self.body["messages"], "user"),
            system=_text(self.body.get("system")),
            tools=list(tools),
            results=[_text(b.get("content")) for b in blocks if b["type"] == "tool_result"],
            schema_sent=tools.get("StructuredOutput"),
        )

    def calls(self, rule: Rule) -> list[ToolCall]:
        if self.request.schema_sent and rule.say.startswith("{"):
            return [*super().calls(rule), ToolCall("StructuredOutput", json.loads(rule.say))]
        return super().calls(rule)

    def reply(self, action: ToolCall | str) -> Reply:
        if isinstance(action, ToolCall):
            block = {
                "type": "tool_use",
                "id": f"toolu_{self.turn}",
                "name": action.name,
                "input": {},
            }
            delta = {"type": "input_json_delta", "partial_json": json.dumps(action.arguments)}
        else:
            block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": action}
        message = {
            "id": f"msg_{self.turn}",
            "type": "message",
            "role": "assistant",
            "model": self.request.model,
            "content": [],
            "usage": {
                "input_tokens": self.sent - self.cached,
                "cache_read_input_tokens": self.cached,
                "output_tokens": 1,
            },
        }
        final_event = {"stop_reason": "tool_use" if isinstance(action, ToolCall) else "end_turn"}
        return _stream(
            [
                {"type": "message_start", "message": message},
                {"type": "content_block_start", "index": 0, "content_block": block},
                {"type": "content_block_delta", "index": 0, "delta": delta},
                {"type": "content_block_stop", "index": 0},
                {
                    "type": "message_delta",
                    "delta": final_event,
                    "usage": {"output_tokens": OUTPUT_TOKENS},
                },
                {"type": "message_stop"},
            ]
        )

    def refuse(self, refusal: Refusal) -> Reply:
        if refusal == "login":
            return _error(401, type="authentication_error", message="invalid x-api-key")
        if refusal == "credit":
            message = "Your credit balance is too low to access the Anthropic API."
            return _error(400, type="invalid_request_error", message=message)
        if refusal == "overload":
            final = {"x-should-retry": "false"}
            return _error(529, final, type="overloaded_error", message="Overloaded")
        if claim := {"limit": "five_hour", "weekly limit": "seven_day"}.get(refusal):
            window = {
                "anthropic-ratelimit-unified-status": "rejected",
                "anthropic-ratelimit-unified-reset": str(self.resets_at),
                "anthropic-ratelimit-unified-representative-claim": claim,
                "x-should-retry": "false",
            }
            return _error(429, window, type="rate_limit_error", message="Rate limited")
        return super().refuse(refusal)


class OpenAiResponses(Exchange):
    def parse(self) -> Request:
        items = self.body["input"]
        return Request(
            client="codex",
            model=self.body["model"],
            key=self.key,
            prompt=_text_from(items, "user"),
            system=self.body.get("instructions", ""),
            tools=[name for tool in self.body.get("tools", []) for name in self._names(tool)],
            results=[_text(item["output"]) for item in items if "output" in item],
            schema_sent=self.body.get("text", {}).get("format", {}).get("schema"),
        )

    @staticmethod
    def _names(tool: Json) -> list[str]:
        """Name a tool, or each tool of a namespace as NAMESPACE.TOOL."""
        name = tool.get("name", tool["type"])
        return [f"{name}.{one['name']}" for one in tool.get("tools", [])] or [name]

    def calls(self, rule: Rule) -> list[ToolCall]:
        return [ToolCall("exec_command", {"cmd": self._shell(step)}) for step in rule.steps()]

    @staticmethod
    def _shell(step: Step) -> str:
        path, content = shlex.quote(step.target), shlex.quote(step.content)
        write = f'mkdir -p "$(dirname {path})" && printf %s {content} > {path}'
        return {"read": f"cat {path}", "write": write, "run": step.target}[step.action]

    def reply(self, action: ToolCall | str) -> Reply:
        item: Json = {"id": f"item_{self.turn}", "call_id": f"call_{self.turn}"}
        if isinstance(action, str):
            content = [{"type": "output_text", "text": action}]
            item |= {"type": "message", "role": "assistant", "content": content}
        elif action.name in self.request.tools:
            namespace, _, name = action.name.rpartition(".")
            arguments = json.dumps(action.arguments)
            item |= {"type": "function_call", "name": name, "arguments": arguments}
            item |= {"namespace": namespace} if namespace else {}
        else:  # the models that codex knows by name reach their tools through JavaScript
            script = f"text(await tools.{action.name}({json.dumps(action.arguments)}))"
            item |= {"type": "custom_tool_call", "name": "exec", "input": script}
        usage = {
            "input_tokens": self.sent,
            "input_tokens_details": {"cached_tokens": self.cached},
            "output_tokens": OUTPUT_TOKENS,
            "total_tokens": self.sent + OUTPUT_TOKENS,
        }
        response = {"id": f"resp_{self.turn}"}
        return _stream(
            [
                {"type": "response.created", "response": response},
                {"type": "response.output_item.done", "item": item},
                {"type": "response.completed", "response": {**response, "usage": usage}},
            ]
        )


class ChatCompletions(Exchange):
    """Several clients speak this, so each has its name at the start of its base URL's path."""

    def parse(self) -> Request:
        messages = self.body["messages"]
        return Request(
            client=self.path.split("/")[1],
            model=self.body["model"],
            key=self.key,
            prompt=_text_from(messages, "user"),
            system=_text_from(messages, "system", "developer"),
            tools=[tool["function"]["name"] for tool in self.body.get("tools", [])],
            results=[_text(sent["content"]) for sent in messages if sent["role"] == "tool"],
        )

    def calls(self, rule: Rule) -> list[ToolCall]:
        return [] if self.request.client == "aider" else super().calls(rule)

    def answer(self, rule: Rule) -> str:
        """Put whole files in the answer for aider, which has no tools."""
        files = rule.write if self.request.client == "aider" else {}
        return rule.say + "".join(f"\n\n{path}\n```\n{text}```" for path, text in files.items())

    def reply(self, action: ToolCall | str) -> Reply:
        message: Json = {"role": "assistant", "content": action}
        if isinstance(action, ToolCall):
            function = {"name": action.name, "arguments": json.dumps(action.arguments)}
            call = {"index": 0, "id": f"call_{self.turn}", "type": "function", "function": function}
            message |= {"content": None, "tool_calls": [call]}
        choice = {
            "index": 0,
            "finish_reason": "tool_calls" if isinstance(action, ToolCall) else "stop",
        }
        completion = {
            "id": f"chat_{self.turn}",
            "created": 0,
            "model": self.request.model,
            "usage": {
                "prompt_tokens": self.sent,
                "prompt_tokens_details": {"cached_tokens": self.cached},
                "completion_tokens": OUTPUT_TOKENS,
                "total_tokens": self.sent + OUTPUT_TOKENS,
            },
        }
        if self.body.get("stream"):
            chunk = {**completion, "choices": [{**choice, "delta": message}]}
            return _stream([chunk], end="data: [DONE]\n\n")
        return Reply(json.dumps({**completion, "choices": [{**choice, "message": message}]}))

    def refuse(self, refusal: Refusal) -> Reply:
        if refusal == "credit":
            return _error(402, type="unknown_error", message="Insufficient Balance")
        if refusal == "limit":
            soon = {"retry-after": "0", "retry-after-ms": "1"}
            return _error(429, soon, type="rate_limit_error", message="Rate limit reached")
        return super().refuse(refusal)


class GeminiContent(Exchange):
    def parse(self) -> Request:
        parts = [
            p for turn in self.body["contents"] if turn["role"] == "user" for p in turn["parts"]
        ]
        groups = [group.get("functionDeclarations", []) for group in self.body.get("tools", [])]
        return Request(
            client="gemini",
            model=self.path.rpartition("/")[2].partition(":")[0],
            key=self.key,
            prompt=_text(parts),
            system=_text(self.body.get("systemInstruction", {}).get("parts")),
            tools=[tool["name"] for group in groups for tool in group],
            results=[json.dumps(part) for part in parts if "functionResponse" in part],
        )

    def reply(self, action: ToolCall | str) -> Reply:
        part: Json = {"text": action}
        if isinstance(action, ToolCall):
            part = {"functionCall": {"name": action.name, "args": action.arguments}}
        chunk = {
            "candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}],
            "usageMetadata": {
                "promptTokenCount": self.sent,
                "cachedContentTokenCount": self.cached,
                "candidatesTokenCount": OUTPUT_TOKENS,
                "totalTokenCount": self.sent + OUTPUT_TOKENS,
            },
        }
        return _stream([chunk]) if "alt=sse" in self.path else Reply(json.dumps(chunk))

    def refuse(self, refusal: Refusal) -> Reply:
        daily = {
            "@type": "type.googleapis.com/google.rpc.QuotaFailure",
            "violations": [{"quotaId": "GenerateRequestsPerDayPerProjectPerModel"}],
        }
        quota = "You exceeded your current quota, please check your plan and billing details."
        status, message, details = {
            "login": (401, "Request had invalid authentication credentials.", []),
            "credit": (429, "Your prepayment credits are depleted.", []),
            "limit": (429, quota, [daily]),
            "bad request": (400, "The mock dislikes this request.", []),
        }[refusal]
        return _error(status, code=status, message=message, details=details)


class Bedrock(Exchange):
    """Notes who signed, and refuses: Bedrock's binary stream format is not spoken here."""

    def parse(self) -> Request:
        client, _, model = self.path[1:].partition("/model/")
        return Request(
            client=client, model=model, key=self.key, prompt="", system="", tools=[], results=[]
        )

    def follow(self, rule: Rule) -> Reply:
        return Reply(json.dumps({"message": "The mock dislikes this request."}), 400)


PROTOCOLS: dict[str, type[Exchange]] = {
    r"/model/.+/(invoke|converse)": Bedrock,
    r"/v1/messages(\?.*)?$": AnthropicMessages,
    r"/responses$": OpenAiResponses,
    r"/chat/completions$": ChatCompletions,
    r":(streamG|g)enerateContent": GeminiContent,
}
