"""An engine's name, its roles, its usage and its failures."""

from datetime import datetime
from typing import Literal, NamedTuple, Self, TypeVar

from cyberined.model.base import FrozenModel
from cyberined.model.names import RunId

CLIS = (
    *("claude", "codex", "opencode", "gemini", "aider", "reasonix", "zulu"),
    *("copilot", "qwen", "cursor", "goose"),
)
"""The built-in CLIs, in the order in which they join the default fleet."""

Role = Literal[
    "implement", "plan", "order", "judge", "synthesize", "fix", "mediate", "review", "reply"
]
READ_ONLY_ROLES: frozenset[Role] = frozenset({"plan", "order", "judge", "review", "reply"})

N = TypeVar("N", int, float)
MAX_ANSWER_BYTES = 4 * 2**20

FailureKind = Literal[
    "login",  # not logged in, or the key was refused
    "credit",  # the account has no money left
    "limit",  # a usage limit or a rate limit: waiting helps
    "overload",  # the provider is overloaded or down: waiting helps
    "missing",  # the program is not installed, or no worker offers it
    "timeout",
    "interrupted",  # the run was cancelled, or its driver or worker died
    "setup",  # the job got no worktree, or `setup` failed there; no agent started
    "other",
]
TEMPORARY: frozenset[FailureKind] = frozenset({"limit", "overload"})
"""The failures that pass by themselves, so that a job waits for their end."""
UNAVAILABLE: frozenset[FailureKind] = TEMPORARY | {"login", "credit"}
"""The failures that say nothing about the job, so that another engine may just carry on."""


class EngineSpec(NamedTuple):
    """`NAME` or `NAME:MODEL`. A model's name keeps its case, spaces and further colons."""

    name: str
    model: str | None

    @classmethod
    def parse(cls, text: str) -> Self:
        name, _, model = text.partition(":")
        return cls(name.strip().lower(), model.strip() or None)

    def __str__(self) -> str:
        return f"{self.name}:{self.model}" if self.model else self.name


class Failure(FrozenModel):
    kind: FailureKind
    detail: str
    resets_at: datetime | None = None
    hint: str | None = None
    """What the job may have lacked, and the setting that would give it that."""


INTERRUPTED = Failure(kind="interrupted", detail="it was interrupted")
OVER_BUDGET = Failure(kind="interrupted", detail="it reached the budget")


class Usage(FrozenModel):
    """What a job used. `None` is unknown, which is not the same as zero."""

    input_tokens: int | None = None
    cached_tokens: int | None = None
    """The part of the input that was read from the provider's cache."""
    output_tokens: int | None = None  # reasoning included
    cost_usd: float | None = None
    cost_estimated: bool = False
    """Whether any of the cost was worked out from list prices, and not reported by the engine."""

    @classmethod
    def of(cls, holder: object) -> Self:
        """Collect the figures from a value that has them as fields of its own."""
        return cls(**{name: getattr(holder, name) for name in cls.model_fields})

    @property
    def tokens(self) -> int | None:
        return sum_known(self.input_tokens, self.output_tokens)

    def __add__(self, other: "Usage") -> "Usage":
        sums = {name: sum_known(getattr(self, name), getattr(other, name)) for name in _FIGURES}
        return Usage(**sums, cost_estimated=self.cost_estimated or other.cost_estimated)

    def since(self, earlier: "Usage") -> "Usage":
        """Return what running totals have grown by."""
        growth = {name: _since(getattr(earlier, name), getattr(self, name)) for name in _FIGURES}
        return self.model_copy(update=growth)


_FIGURES = ("input_tokens", "cached_tokens", "output_tokens", "cost_usd")


class Session(FrozenModel):
    """An engine's conversation, as one job left it, in which a later job can go on."""

    id: str
    """The engine's own name for the conversation."""
    run: RunId = RunId("")
    """The run among whose sessions it is stored, on the machine that ran the job."""
    digest: str = ""
    """A digest of the session's files. It is empty until they are stored."""
    cwd: str = ""
    """Where the agent saw its worktree."""
    totals: Usage = Usage()
    """The running totals that the engine last reported, if it counts over all of a session."""


def sum_known(one: N | None, other: N | None) -> N | None:
    """Add two figures. The sum is unknown only if both are."""
    return other if one is None else one if other is None else one + other


def _since(before: N | None, total: N | None) -> N | None:
    if before is None or total is None or total < before:  # then it has begun to count anew
        return total
    return round(total - before, 12) or None
