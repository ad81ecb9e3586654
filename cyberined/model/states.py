"""Every state of a run, every way to stop, and every way to go on.

    request ─► queued ─► planning ─► working ─► judging ─► in review ─► landing
                                        ▲          │           │           │
                                        └── repairing ◄────────┴───────────┘

A run is `Active` in one of those stages, or it has stopped, for one of the reasons below. Each
reason stores facts, and `wording.py` makes a sentence of them. Its `verbs` are the commands that
go on from it; `policy.actions` keeps those that fit the run, such as `land` only with a result.

Four things happen with no command:

- A backlog lets an item that is `Waiting` go on, or starts an item again.
- The daemon goes on with a landing once the checkout that held it is free.
- A pull request's feedback starts a turn, and the pull request's end stops the run.
- A landing that a reset takes off the target reads as `Dropped`.
"""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from cyberined.model.base import FrozenModel, omitted_default
from cyberined.model.doubts import Doubt
from cyberined.model.evidence import CheckSummary
from cyberined.model.names import Oid, RunId, WaitPhase

Stage = Literal["planning", "working", "judging", "in review", "repairing", "landing"]
Verb = Literal["land", "tell", "resume", "pick", "judge", "synthesize", "undo", "cancel"]

# The public JSON describes a run in these words, which all follow from its status.
ActiveState = Literal["queued", "planning", "running", "judging"]
State = Literal[ActiveState, "completed", "ready", "awaiting-decision", "failed", "cancelled"]
Phase = Literal[Stage, WaitPhase, "waiting on a pull request"]
MergeState = Literal["merged", "conflict", "no-changes"]
Standing = Literal[
    "question",
    "decision",
    "held",
    "ready",
    "failed",
    "stalled",
    "unreadable",
    "proposed",
    "unfinished",
    "waiting",
    ActiveState,
    "landed",
    "finished",
    "undone",
    "no changes",
    "cancelled",
]

ACTIVE: frozenset[State] = frozenset({"queued", "planning", "running", "judging"})
NEEDS_THE_USER: tuple[Standing, ...] = (
    *("unfinished", "question", "decision", "held", "ready"),
    *("failed", "stalled", "unreadable", "proposed"),
)
"""The most pressing first."""

_STATE_IN: dict[Stage | None, ActiveState] = {
    None: "queued",
    "planning": "planning",
    "working": "running",
    "repairing": "running",
}
_CHOOSE: tuple[Verb, ...] = ("pick", "judge", "synthesize")


class Active(FrozenModel):
    kind: Literal["active"] = "active"
    verbs: ClassVar[tuple[Verb, ...]] = ("pick", "land", "tell", "cancel")
    verbs_if_stalled: ClassVar[tuple[Verb, ...]] = ("resume", "tell", *_CHOOSE, "land", "cancel")
    """For a run that no process is going to drive."""

    stage: Stage | None = None
    """None while the run is queued."""
    cancel_requested: bool = False
    moves_target: bool = omitted_default(False)
    """Whether the target is being moved to the run's landing. It is then too late for `tell`."""

    @property
    def state(self) -> ActiveState:
        return _STATE_IN.get(self.stage, "judging")

    @property
    def standing(self) -> Standing:
        return self.state


class _Stop(FrozenModel):
    state: ClassVar[State]
    standing: ClassVar[Standing]
    verbs: ClassVar[tuple[Verb, ...]]

    sentence: str | None = None
    """The reason in the words of the earlier release that stopped the run, and stored no facts."""


# Backlogs

WaitCause = Literal["order", "proposal", "landing", "blocked", "budget"]
"""What an item waits for.

`order`: other items' work. `proposal` and `landing`: that work's pull request or landing.
`blocked`: an item that has no work to build on. `budget`: more money.
"""


class Waiting(_Stop):
    """An item that its backlog holds back."""

    kind: Literal["waiting"] = "waiting"
    state, standing, verbs = "queued", "waiting", ("resume", "tell", "land", "cancel")

    cause: WaitCause = "order"
    on: tuple[RunId, ...] = ()
    is_ready: bool = False
    """Whether its result lacks only the landing itself, so that it may join another's batch."""


class Unfinished(_Stop):
    """A backlog in which nothing more can happen without the user."""

    kind: Literal["unfinished"] = "unfinished"
    state, standing, verbs = "awaiting-decision", "unfinished", ("resume", "cancel")

    items: int
    done: int
    undecided: int
    """The items that need the user."""
    waiting: int
    decision: RunId | None = None
    """The undecided item for which the most items wait."""
    releases: int = 0
    """How many items wait for `decision`."""


class Finished(_Stop):
    """A backlog whose items have all landed, or have been turned down."""

    kind: Literal["finished"] = "finished"
    state, standing, verbs = "completed", "finished", ()

    items: int
    done: int


# Waiting for the user


class Question(_Stop):
    """An agent needs an answer."""

    kind: Literal["question"] = "question"
    state, standing, verbs = "awaiting-decision", "question", ("tell", *_CHOOSE, "land", "cancel")

    asker: str
    text: str


class NeedsChoice(_Stop):
    """The user is to choose among the candidates."""

    kind: Literal["choice"] = "choice"
    state, standing, verbs = "awaiting-decision", "decision", (*_CHOOSE, "tell", "cancel")

    cause: Literal["manual", "no-judgement", "no-candidate", "no-synthesis"]
    detail: str = ""


class Ready(_Stop):
    """There is a result, which the settings leave to the user to land."""

    kind: Literal["ready"] = "ready"
    state, standing, verbs = "ready", "ready", ("land", "tell", "cancel")


Obstacle = Literal[
    # The gate's reasons.
    "doubts",
    "doubts-on-merge",
    "unreviewed",
    "unchecked",
    "check",
    "allowance",
    # Making the commit.
    "conflict",
    "hook",
    "signing",
    "base-dropped",
    "landed-before",
    # Moving the branch.
    "checkout",
    "own-edits",
    "no-branch",
    "remote",
    "push-refused",
    # A pull request.
    "forge",
    "stopped",
    "ci-fails",
    "target-fails",
    "still-conflicts",
    "not-updated",
    "no-turns",
]
ON_THE_BRANCH: tuple[Obstacle, ...] = (
    *("ci-fails", "target-fails", "still-conflicts", "not-updated", "no-turns"),
)
"""The obstacles that each look at a pull request finds anew, and that end with their cause."""


class Held(_Stop):
    """The result was due to land or to be proposed, and something is in the way."""

    kind: Literal["held"] = "held"
    state, standing, verbs = "ready", "held", ("land", "tell", "resume", "cancel")

    cause: Obstacle
    detail: str = ""
    """What git, a hook, a forge or a mediator said."""
    doubts: tuple[Doubt, ...] = ()
    check: CheckSummary | None = None

    @property
    def waits_for_checkout(self) -> bool:
        return self.cause in ("checkout", "own-edits")


class Proposed(_Stop):
    """The result is in an open pull request."""

    kind: Literal["proposed"] = "proposed"
    state, standing, verbs = "ready", "proposed", ("tell", "land", "cancel")

    merged_into: str | None = None
    """The pull request below this one, if this one was merged into its branch."""
    failing: str | None = None
    """The jobs that have failed, while it waits for others to end."""


class Dropped(_Stop):
    """The result landed, and a reset or a rebase has taken it off the target."""

    kind: Literal["dropped"] = "dropped"
    state, standing, verbs = "ready", "ready", ("land", "tell", "resume", "cancel")

    commit: Oid


# Ended without landing


class Failed(_Stop):
    kind: Literal["failed"] = "failed"
    state, standing = "failed", "failed"
    verbs = ("resume", "tell", *_CHOOSE, "land", "cancel")

    cause: Literal[
        "refused",  # the request is not valid
        "error",  # of the environment, such as a full disk
        "bug",
        "budget",
        "allowance",
        "landed-before",  # a restored backup does not know of its landing
        "no-candidate",
        "unchanged",  # the agents changed nothing, and the task is not done
        "swarm",
        "swarm-conflict",
    ]
    detail: str = ""
    advice: str = ""
    """The next step that an error names."""
    checks: dict[str, CheckSummary] = Field(default_factory=dict)
    """The checks that failed, by the name of the work."""
    at_start: Literal["passes", "fails alike", "fails otherwise"] | None = None
    """How the check fares at the start commit."""
    hints: tuple[str, ...] = ()
    """What the steps that failed may have lacked."""


class Cancelled(_Stop):
    kind: Literal["cancelled"] = "cancelled"
    state, standing, verbs = "cancelled", "cancelled", ("resume", "tell", *_CHOOSE, "land")

    cause: Literal["user", "issue-closed", "closed", "merged-elsewhere"] = "user"
    """`closed` and `merged-elsewhere` say what became of its pull request."""
    by: str | None = None


class NoChanges(_Stop):
    kind: Literal["no-changes"] = "no-changes"
    state, standing, verbs = "completed", "no changes", ("tell",)

    is_on_target: bool = False
    """Whether there were changes, which the target has already."""


# Landed. Here `tell` starts a new run.


class Landed(_Stop):
    kind: Literal["landed"] = "landed"
    state, standing, verbs = "completed", "landed", ("tell", "undo")

    commit: Oid
    known_failures: str | None = None
    """The tests that fail with the result, as they did before it."""
    rest_passed: bool = omitted_default(False)
    """Whether the check was seen to pass apart from those tests."""
    left_out: str | None = None
    """The ignored or large files that were not taken."""
    on_forge: bool = False
    """Whether someone merged its pull request."""
    by: str | None = None
    lacks_last_turn: bool = False
    """Whether the pull request was merged before the latest turn's work was pushed."""
    dropped_revert: Oid | None = None
    """The commit of an `undo` that is no longer on the target."""
    restored_by: Oid | None = omitted_default(None)
    """The commit that has reverted its `undo`."""


class Undone(_Stop):
    kind: Literal["undone"] = "undone"
    state, standing, verbs = "completed", "undone", ("tell",)

    commit: Oid
    revert: Oid
    forced: bool = False
    own_edits: str | None = None
    """The ref of the user's uncommitted edits, if they landed and were reverted too."""


Stop = (
    Waiting
    | Unfinished
    | Finished
    | Question
    | NeedsChoice
    | Ready
    | Held
    | Proposed
    | Dropped
    | Failed
    | Cancelled
    | NoChanges
    | Landed
    | Undone
)
Status = Annotated[Active | Stop, Field(discriminator="kind")]


class StopError(Exception):
    """Stops a run from deep within a step."""

    def __init__(self, stop: Stop) -> None:
        super().__init__(stop.kind)
        self.stop = stop
