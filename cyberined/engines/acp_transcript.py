"""Following the turn of an ACP agent: its messages, tool calls, usage and errors."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from pydantic import ConfigDict
from pydantic.alias_generators import to_camel

from cyberined.engines.base import EngineError
from cyberined.engines.failures import ReportedError
from cyberined.engines.prices import Tokens, usage_of
from cyberined.engines.settings_files import LenientModel
from cyberined.engines.transcript import Transcript, Turn
from cyberined.model.engine import Usage

if TYPE_CHECKING:  # the SDK takes a second to load, and every run loads the adapters
    from acp import schema

_AUTH_REQUIRED, _QUOTA_EXCEEDED = -32000, -32003
_HTTP_ERRORS = range(400, 600)
_STOP_REASONS = {
    "max_tokens": "the model reached its limit of tokens",
    "max_turn_requests": "it reached its limit of requests in one turn",
    "refusal": "the model refused to go on",
    "cancelled": "its turn was cancelled",
}


class CamelCaseModel(LenientModel):
    model_config = ConfigDict(alias_generator=to_camel)


class Counts(CamelCaseModel):
    """Token counts as the protocol names them."""

    input_tokens: int = 0
    output_tokens: int = 0
    total_tokens: int = 0
    cached_read_tokens: int = 0
    cached_write_tokens: int = 0

    @property
    def tokens(self) -> Tokens:
        cached, sent = self.cached_read_tokens + self.cached_write_tokens, self.input_tokens
        # An earlier draft of the protocol left cached and reasoning tokens out of both counts.
        if self.total_tokens >= sent + cached + self.output_tokens:
            sent += cached
        written = max(self.output_tokens, self.total_tokens - sent if sent else 0)
        return Tokens(sent, written, self.cached_read_tokens, self.cached_write_tokens)


class _Meta(LenientModel):
    usage: Counts = Counts()


@dataclass
class ToolCall:
    """All that the agent has said about one call so far."""

    kind: str = "other"
    title: str = ""
    path: str = ""
    arguments: Mapping[str, object] = field(default_factory=dict)
    is_logged: bool = False
    is_denied: bool = False

    def is_like(self, other: ToolCall) -> bool:
        return bool(self.arguments) and (self.kind, self.arguments) == (other.kind, other.arguments)

    @property
    def description(self) -> tuple[str, Mapping[str, object]]:
        if self.kind == "other":
            return self.title or "tool", self.arguments
        return self.kind, {"path": self.path, "description": self.title, **self.arguments}


class AcpTranscript(Transcript):
    """A subclass may add what its CLI reports beyond the protocol."""

    def __init__(self, turn: Turn) -> None:
        super().__init__(turn)
        self.session_id = ""
        self.model = ""
        """The session's model, if the agent names it."""
        self.can_load = False
        self.is_at_denial = False
        """Whether the last thing that happened was a denial."""
        self.calls: dict[str, ToolCall] = {}
        self._message_id: str | None = None
        self._is_speaking = False
        self._context_tokens = 0
        self._by_request = self._of_turn = self._totals = Usage()

    @property
    def can_go_on(self) -> bool:
        """Whether a later job can continue the conversation."""
        return self._has_replied

    def on_stdout(self, line: str) -> None:
        """Do nothing, as the client reads the output and passes on what it means."""

    def on_update(self, update: Any) -> None:
        """Follow one `session/update` of this turn, as the SDK has parsed it."""
        if update.session_update == "agent_message_chunk":
            self._on_chunk(update)
        elif update.session_update == "agent_thought_chunk":
            self.on_reply()
        elif update.session_update in ("tool_call", "tool_call_update"):
            self.on_call(update)
        elif update.session_update == "usage_update":
            self._on_totals(update)
        elif update.session_update == "token_usage":
            self.on_request(_counts(update.usage).tokens, update.model or "")
        elif update.session_update == "notice" and update.severity == "error":
            self.on_error(f"{update.title} {update.description or ''}")

    def on_call(self, update: schema.ToolCallUpdate, *, asks: bool = False) -> ToolCall:
        self.on_reply()
        self.end_message()
        is_new = update.tool_call_id not in self.calls
        previous = next(reversed(self.calls.values()), None) if is_new and asks else None
        call = self.calls.setdefault(update.tool_call_id, ToolCall())
        if getattr(update, "session_update", "") == "tool_call" and call.is_logged:
            call = self.calls[update.tool_call_id] = ToolCall()  # some models reuse an id
        call.kind, call.title = update.kind or call.kind, update.title or call.title
        call.path = update.locations[0].path if update.locations else call.path
        if isinstance(update.raw_input, dict) and update.raw_input:
            call.arguments = update.raw_input
        # Some agents ask under another id than the call has.
        if previous and previous.is_logged and previous.is_like(call):
            del self.calls[update.tool_call_id]
            return previous
        # A call may be announced before the model has given its arguments.
        has_begun = asks or update.status not in (None, "pending")
        if not call.is_logged and (has_begun or self._describe("", call.arguments).strip()):
            call.is_logged = True
            self.on_tool_call(*call.description)
        if update.status == "failed" and not call.is_denied:
            blocks = (part.content for part in update.content or () if part.type == "content")
            text = " ".join(block.text for block in blocks if block.type == "text")
            self.on_error(text or f"{self._describe(*call.description)} failed")
        return call

    def deny(self, call: ToolCall) -> None:
        call.is_denied = self.is_at_denial = True
        self.on_denial(*call.description)

    def on_request(self, tokens: Tokens, model: str = "") -> None:
        """Count one request to a model."""
        self._by_request += usage_of(tokens, model or self.model)
        self._report_usage()

    def on_result(self, result: Mapping[str, Any]) -> None:
        """Take the response to `session/prompt`."""
        tokens = _Meta.model_validate(result).usage.tokens
        # Some agents give the last request's figures, which are no more than the context holds.
        if not (self.calls and self._totals.cost_usd and tokens.input <= self._context_tokens):
            self._of_turn += usage_of(tokens, self.model, requests=len(self.calls) + 1)
            self._report_usage()

    def on_stop(self, reason: str) -> None:
        self.finished = reason == "end_turn"
        if not self.finished:
            raise self.failure(_STOP_REASONS.get(reason, f"its turn ended with {reason}"))

    def rpc_failure(self, code: object, message: str, data: object) -> EngineError:
        """Return the failure that a JSON-RPC error stands for."""
        details = data if isinstance(data, str) else json.dumps(data) if data else ""
        status = code if isinstance(code, int) and code in _HTTP_ERRORS else 0
        error = ReportedError(f"{message} {details}".strip(), status)
        kind = error.kind
        if code == _AUTH_REQUIRED and kind == "other":
            kind = "login"
        elif code == _QUOTA_EXCEEDED and kind != "credit":
            kind = "limit"
        return self.failure(str(error), kind)

    def on_prompt(self) -> None:
        """Note that the session is open, and that the prompt is about to be sent."""
        if self.can_load:
            self.on_session(self.session_id)

    def end_message(self) -> None:
        if self._is_speaking:
            self._is_speaking = False
            self.on_message(self.answer)

    def _on_chunk(self, chunk: schema.AgentMessageChunk) -> None:
        if (counts := _Meta.model_validate(chunk.field_meta or {}).usage) != Counts():
            self.on_request(counts.tokens)
        if chunk.content.type != "text" or not (text := chunk.content.text):
            return
        self.on_reply()
        if chunk.message_id != self._message_id:
            self.end_message()
        if not self._is_speaking:
            if not text.strip():
                return
            self.answer = ""  # what came before was commentary
        self._is_speaking, self._message_id, self.is_at_denial = True, chunk.message_id, False
        self.extend_answer(text)

    def _on_totals(self, update: schema.UsageUpdate) -> None:
        self._context_tokens = update.used
        totals, cost = self._totals, update.cost
        if update.cumulative_usage:
            tokens = _counts(update.cumulative_usage).tokens
            reported = 0 if totals.cost_estimated else totals.cost_usd or 0
            totals = usage_of(tokens, self.model, cost_usd=reported, requests=len(self.calls) + 1)
        if cost and cost.currency.upper() == "USD" and 0 < cost.amount < math.inf:
            totals = totals.model_copy(update={"cost_usd": cost.amount, "cost_estimated": False})
        self._totals = totals
        if totals not in (Usage(), self._earlier_totals):
            self.on_reply()
        self._report_usage()

    def _report_usage(self) -> None:
        """Report the most exact of the agent's counts. Its own cost wins over an estimate."""
        share = self.share_of(self._totals)
        usage = next((one for one in (self._by_request, share) if one.tokens), self._of_turn)
        if share.cost_usd and not share.cost_estimated:
            usage = usage.model_copy(update={"cost_usd": share.cost_usd, "cost_estimated": False})
        self.set_usage(usage)


def _counts(usage: schema.Usage | schema.CumulativeUsage) -> Counts:
    return Counts.model_validate(usage.model_dump(by_alias=True))
