"""The body of a chat-completions reply. Servers differ, so only what is needed is demanded."""

import json
import secrets
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    NonNegativeInt,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from cyberined.model.engine import Usage

Json = dict[str, Any]


def _unknown_if_odd(value: object, validate: ValidatorFunctionWrapHandler) -> object:
    # A bill in an unforeseen shape is no reason to throw away the answer that it paid for.
    try:
        return validate(value)
    except ValidationError:
        return None


def _json_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _as_complaint(value: object) -> object:
    return {"message": value} if isinstance(value, str) else value


Tokens = Annotated[NonNegativeInt | None, WrapValidator(_unknown_if_odd)]
Dollars = Annotated[float | None, Field(ge=0, allow_inf_nan=False), WrapValidator(_unknown_if_odd)]


class Bill(BaseModel):
    prompt_tokens: Tokens = None
    completion_tokens: Tokens = None
    cost: Dollars = None

    def as_usage(self) -> Usage:
        return Usage(
            input_tokens=self.prompt_tokens,
            output_tokens=self.completion_tokens,
            cost_usd=self.cost,
        )


class Function(BaseModel):
    name: str
    arguments: Annotated[str, BeforeValidator(_json_text)] = "{}"


class ToolCall(BaseModel, extra="allow"):
    """Further fields are kept, as some servers sign a call and want the signature back."""

    id: str = Field(default_factory=lambda: f"call_{secrets.token_hex(6)}")
    type: str = "function"
    function: Function

    def for_history(self) -> Json:
        call = self.model_dump()
        try:
            json.loads(self.function.arguments)
        except ValueError:
            # Servers parse the history's arguments, and would refuse every later request.
            call["function"]["arguments"] = "{}"
        return call


class Message(BaseModel):
    content: str | None = None
    tool_calls: list[ToolCall] | None = None
    reasoning_content: Any = None
    reasoning_details: Any = None

    @property
    def text(self) -> str:
        return (self.content or "").strip()

    def for_history(self) -> Json:
        # DeepSeek answers 400 unless its reasoning comes back with the tool calls, even if empty.
        # `reasoning_details` is OpenRouter's name for the same.
        reasoning = self.model_dump(exclude={"content", "tool_calls"}, exclude_none=True)
        calls = [call.for_history() for call in self.tool_calls or ()]
        return {"role": "assistant", "content": self.text, "tool_calls": calls, **reasoning}


class Complaint(BaseModel):
    message: str = ""
    code: int | str | None = None


class Choice(BaseModel):
    message: Message = Message()
    finish_reason: str | None = None
    error: Annotated[Complaint | None, BeforeValidator(_as_complaint)] = None


class Completion(BaseModel):
    choices: list[Choice] | None = None
    usage: Bill | None = None
    error: Annotated[Complaint | None, BeforeValidator(_as_complaint)] = None

    @property
    def choice(self) -> Choice:
        return self.choices[0] if self.choices else Choice()

    @property
    def complaint(self) -> Complaint | None:
        error = self.error or self.choice.error
        return error if error and (error.message or error.code) else None
