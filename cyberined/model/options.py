"""The settings that a trailer or a variable can set. Flags travel as trailers."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from pydantic import ValidationError

from cyberined.errors import UsageError
from cyberined.model.parsing import explain
from cyberined.model.settings import Layer, Settings, stack
from cyberined.text import one_line

TASK_VARIABLE = "CYBERINE_TASK"
_YES_NO = {"true": "always", "yes": "always", "false": "never", "no": "never"}


class Option(NamedTuple):
    trailer: str
    setting: str
    variable: str | None = None

    def layer(self, text: str, source: str) -> Layer:
        value = _YES_NO.get(text.strip().lower(), text) if self is LAND else text
        table, _, key = self.setting.rpartition(".")
        layer: Layer = {table: {key: value}} if table else {key: value}
        try:
            Settings.model_validate(layer)
        except ValidationError as error:
            raise UsageError(
                f"{source} is {one_line(text, 60)!r}: {explain(error.errors()[0]['msg'])}",
                hint="Correct it and try again.",
            ) from None
        # A fleet that is named for this very run holds in every mode.
        return stack(layer, {"swarm": {"fleet": []}}) if self is FLEET else layer


MODE = Option("Cyberine-Mode", "mode", "CYBERINE_MODE")
TARGET = Option("Cyberine-Target", "target")
FLEET = Option("Cyberine-Fleet", "fleet")
CHECK = Option("Cyberine-Check", "check", "CYBERINE_VERIFY_CMD")
LAND = Option("Cyberine-Land", "land")
LANDING = Option("Cyberine-Landing", "landing")
PULL_REQUEST = Option("Cyberine-PR", "pull_request")
RACE = Option("Cyberine-Race", "race")
BUDGET = Option("Cyberine-Budget", "limits.budget_usd")
TOTAL_BUDGET = Option("Cyberine-Total-Budget", "limits.total_budget_usd")
ORDER = Option("Cyberine-Order", "order")
TIMEOUT = Option("Cyberine-Timeout", "limits.timeout")
REPAIRS = Option("Cyberine-Repairs", "repairs")
PRIORITY = Option("Cyberine-Priority", "priority")
MANUAL = Option("Cyberine-Manual", "manual")

OPTIONS = (
    MODE,
    TARGET,
    Option("Cyberine-Build-Fleet", "fleet", "CYBERINE_BUILD_FLEET"),
    FLEET,
    CHECK,
    LAND,
    LANDING,
    TIMEOUT,
    MANUAL,
    RACE,
    REPAIRS,
    Option("Cyberine-Review", "review"),
    BUDGET,
    TOTAL_BUDGET,
    ORDER,
    PULL_REQUEST,
    PRIORITY,
    Option("Cyberine-Swarm-Fleet", "swarm.fleet", "CYBERINE_SWARM_FLEET"),
    Option("Cyberine-Max-Chunks", "swarm.max_chunks", "CYBERINE_SWARM_MAX_CHUNKS"),
    Option("Cyberine-Merge-Retries", "swarm.merge_retries", "CYBERINE_SWARM_MERGE_RETRIES"),
    Option("Cyberine-Group-By", "swarm.group_by", "CYBERINE_SWARM_GROUP_BY"),
    Option("Cyberine-Lanes", "swarm.lanes", "CYBERINE_SWARM_LANES"),
    Option("Cyberine-Max-Lane-Size", "swarm.max_lane_size", "CYBERINE_SWARM_MAX_LANE_SIZE"),
)
VARIABLES = frozenset({TASK_VARIABLE, *(option.variable for option in OPTIONS if option.variable)})


def from_variables(env: Mapping[str, str]) -> dict[Option, str]:
    """Read and validate the options that `env` sets. A blank variable counts as unset."""
    found = {}
    for option in OPTIONS:
        if option.variable and env.get(option.variable, "").strip():
            option.layer(env[option.variable], option.variable)
            found[option] = env[option.variable]
    return found


def layers(options: Mapping[Option, str]) -> Iterable[Layer]:
    return (
        option.layer(options[option], option.trailer) for option in OPTIONS if option in options
    )


class Choice(NamedTuple):
    """What one flag of the CLI, or one field of the web page's form, sets an option to."""

    name: str
    """The flag or the field, as an error is to name it."""
    option: Option
    value: str | None
    """None if the user has not used the flag or the field."""


def from_choices(
    choices: Iterable[Choice], env: Mapping[str, str], *, autopilot: str | None = None
) -> dict[Option, str]:
    """Validate the user's choices, and lay them over the options that `env` sets.

    `autopilot` is the name of that flag or button, if the user has chosen it.
    """
    if autopilot:
        choices = [Choice(autopilot, MODE, "fusion"), Choice(autopilot, LAND, "always"), *choices]
    given, made = from_variables(env), dict[Option, tuple[str, Layer]]()
    for name, option, value in choices:
        if value is None:
            continue
        layer = Settings.model_validate(option.layer(value, name)).model_dump(exclude_unset=True)
        first, first_layer = made.setdefault(option, (name, layer))
        if first_layer != layer:
            raise _contradiction(first, name)
        if autopilot and layer.get("manual"):
            raise _contradiction(autopilot, name)
        given[option] = value
    return given


def _contradiction(first: str, second: str) -> UsageError:
    return UsageError(f"{first} and {second} contradict each other", hint="Choose one of them.")
