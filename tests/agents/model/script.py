"""What the model is told to do, and how it finds its next action without keeping state."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from string import Template
from typing import Literal, NamedTuple

Client = Literal["claude", "codex", "opencode", "gemini", "aider", "reasonix", "api"]
Refusal = Literal[
    "login", "credit", "limit", "weekly limit", "overload", "bad request", "key limit"
]

INPUT_TOKENS, OUTPUT_TOKENS = 120, 30  # of every reply
PNG = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQ"
    "DwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
)
"""One pixel, in base64."""
LIMIT_RESETS_AT = 4_102_444_800


@dataclass(frozen=True)
class Request:
    """A call to the model, in the terms that all protocols share."""

    client: Client
    model: str
    key: str
    prompt: str
    """All that the user said."""
    system: str
    tools: list[str]
    results: list[str]
    """What the tools have returned so far."""
    schema_sent: dict[str, object] | None = None
    headers: dict[str, str] = field(default_factory=dict)
    body: str = ""
    """All of it, as JSON."""


class Step(NamedTuple):
    action: Literal["read", "write", "run"]
    target: str
    content: str = ""


@dataclass(frozen=True)
class Rule:
    when: str = ""
    """A regular expression to search the prompt for. A dot matches line feeds too."""
    client: Client | None = None
    model: str | None = None
    earlier_calls: int = 0
    """How many tool calls a continued session holds from its earlier turns."""
    read: list[str] = field(default_factory=list)
    write: dict[str, str] = field(default_factory=dict)
    run: list[str] = field(default_factory=list)
    call: list[tuple[str, dict[str, object]]] = field(default_factory=list)
    """Further tool calls, each as the client's own name for the tool and its arguments."""
    input_tokens: int = INPUT_TOKENS
    cached_tokens: int = 0
    """The part of `input_tokens` that was read from the cache."""
    say: str = "Done."
    """The answer, in which `$name` stands for a named group of `when`."""
    refuse: Refusal | None = None
    """An HTTP error in place of the answer, worded as the client's provider would."""
    resets_at: int = LIMIT_RESETS_AT

    def steps(self) -> list[Step]:
        steps = [Step("read", path) for path in self.read]
        for path, content in self.write.items():
            # Several CLIs will not overwrite a file that the model has not read.
            steps += [Step("read", path), Step("write", path, content)]
        return steps + [Step("run", command) for command in self.run]


def rule_for(request: Request, rules: Sequence[Rule]) -> Rule:
    """Return the first rule that matches, or else the one that the prompt spells out."""
    for rule in rules:
        addressed = rule.client in (None, request.client) and rule.model in (None, request.model)
        if addressed and (found := re.search(rule.when, request.prompt, re.DOTALL)):
            say = Template(rule.say).safe_substitute(found.groupdict())
            return replace(rule, say=say)
    writes = re.findall(r"MOCK-WRITE (\S+) (.*)", request.prompt)
    answers = re.findall(r"MOCK-SAY (.*)", request.prompt) or [Rule().say]
    return Rule(write={path: f"{line}\n" for path, line in writes}, say=answers[-1])
