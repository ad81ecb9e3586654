"""The settings that shape a run and are stored with it, and those that only the user may set."""

import re
import shlex
from ipaddress import ip_address
from operator import or_
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    JsonValue,
    StringConstraints,
    model_validator,
)

from cyberined.errors import suggest
from cyberined.model.base import FrozenModel, omitted_default
from cyberined.model.engine import EngineSpec
from cyberined.model.globs import Glob, tidy_glob
from cyberined.model.names import BRANCHES
from cyberined.model.protection import ProtectEntry

MIN_SWARM_WORKERS = 4
_UNIT_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


def lower_case(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _comma_separated(value: object) -> object:
    if isinstance(value, str):
        return [name for name in value.split(",") if name.strip()]
    return value


def _engine(text: str) -> str:
    spec = EngineSpec.parse(text)
    if not spec.name:
        raise ValueError("an engine is NAME or NAME:MODEL")
    return str(spec)


def seconds_in(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = value.replace(" ", "").lower()
    if re.fullmatch(r"\d+(\.\d+)?", text):
        return float(text)
    part = r"(\d+(?:\.\d+)?)(d|h|m|s)(?:ays?|ours?|in(?:ute)?s?|ec(?:ond)?s?)?"
    if not re.fullmatch(f"(?:{part})+", text):
        raise ValueError("expected a duration such as 90s, 20m or 1h30m")
    return sum(float(number) * _UNIT_SECONDS[unit] for number, unit in re.findall(part, text))


def _dollars(value: object) -> object:
    return value.strip().removeprefix("$") if isinstance(value, str) else value


def _lanes(value: object) -> object:
    text = str(value).strip().lower()
    if text != "auto" and not (text.isdecimal() and int(text) > 0):
        raise ValueError("expected 'auto' or a number from 1 up")
    return text if text == "auto" else int(text)


def _shell_line(text: str | None) -> str | None:
    # A blank command would exit 0, and so pass anything.
    return (text or "").replace("\r\n", "\n").strip() or None


def _argv(value: object) -> object:
    return ["sh", "-c", value] if isinstance(value, str) and value.strip() else value


def _words(value: object) -> object:
    return shlex.split(value) if isinstance(value, str) else value


def _branch(name: str) -> str:
    return name.strip().removeprefix(BRANCHES)


T = TypeVar("T")
AnyCase = Annotated[T, BeforeValidator(lower_case)]
"""A word that the user may write in any letter case."""

Mode = AnyCase[Literal["compete", "swarm", "fusion"]]
LandPolicy = AnyCase[Literal["verified", "always", "never"]]
GroupBy = AnyCase[Literal["auto", "files", "deps", "both"]]
EngineName = Annotated[str, AfterValidator(_engine)]
Fleet = Annotated[tuple[EngineName, ...], BeforeValidator(_comma_separated)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(seconds_in)]
BudgetUsd = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_dollars)]
ShellLine = Annotated[str | None, AfterValidator(_shell_line)]
TableName = AnyCase[str]


class SwarmSettings(FrozenModel):
    fleet: Fleet = ()
    max_chunks: Annotated[int, Field(ge=2, le=16)] | None = None
    merge_retries: Annotated[int, Field(ge=0)] = 1
    group_by: GroupBy = "auto"
    lanes: Annotated[int | Literal["auto"], BeforeValidator(_lanes)] = "auto"
    max_lane_size: Annotated[int, Field(ge=1)] | None = None
    review: bool = True
    escalate: bool = True


class Roles(FrozenModel):
    plan: EngineName | None = None
    judge: EngineName | None = None
    synthesize: EngineName | None = None
    fix: EngineName | None = None
    mediate: EngineName | None = None
    review: EngineName | None = None

    @property
    def engines(self) -> tuple[str, ...]:
        return tuple(filter(None, (getattr(self, role) for role in Roles.model_fields)))


class Limits(FrozenModel):
    agents: Annotated[int, Field(ge=1)] = 8
    timeout: Seconds = 20 * 60
    judge_timeout: Seconds = 15 * 60
    check_timeout: Seconds = 20 * 60
    reset_timeout: Seconds = 6 * 3600
    budget_usd: BudgetUsd | None = None
    total_budget_usd: BudgetUsd | None = omitted_default(None)
    """The budget for all items of a backlog together."""
    calls: Annotated[int, Field(ge=1)] | None = None


class UserLimits(Limits):
    daily_budget_usd: BudgetUsd | None = None


class CommandEngineSettings(FrozenModel):
    command: Annotated[tuple[str, ...], Field(min_length=1), BeforeValidator(_argv)]
    settles_on: AnyCase[Literal["exit", "commit"]] = "exit"
    protocol: AnyCase[Literal["plain", "acp"]] = "plain"


def _variable_text(value: object) -> object:
    """Let TOML's whole numbers and booleans stand for text. A fraction may not: 3.10 is 3.1."""
    return str(value).lower() if isinstance(value, int) else value


def _variable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise ValueError("expected a variable's name, such as DATABASE_URL")
    if name.startswith("CYBERINE_") or name in ("HOME", "PWD", "TMPDIR"):
        raise ValueError(f"{name} is set by cyberine")
    if name in Settings.model_fields:
        raise ValueError(f"{name} is a setting; move it above the first [table]")
    return name


def _service_name(name: str) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,39}", name):
        raise ValueError("expected a name of letters, digits, - and _, such as postgres")
    return name


def _service_port(value: object) -> object:
    text = str(value).strip().lower()
    if text != "any" and not (text.isdecimal() and 0 < int(text) < 2**16):
        raise ValueError("expected a port from 1 to 65535, or 'any'")
    return text if text == "any" else int(text)


def port_variable(name: str) -> str:
    """Name the variable in which jobs find a service's port."""
    return f"CYBERINE_PORT_{name.replace('-', '_').upper()}"


class Service(FrozenModel):
    """A program, such as a database server, that runs beside each job and ends with it."""

    command: Annotated[str, AfterValidator(_shell_line)]
    port: Annotated[int | Literal["any"], BeforeValidator(_service_port)] | None = None
    """The TCP port on which it listens. With "any", it must take the one that it is given."""
    ready: ShellLine = None
    """A command that succeeds once the service can be used."""
    after: AnyCase[Literal["checkout", "install", "setup"]] = "checkout"
    """What must be done before the service starts."""
    timeout: Seconds = 60
    """How long it may take to become ready."""

    @model_validator(mode="after")
    def _can_be_waited_for(self) -> Self:
        if not self.command:
            raise ValueError("a service needs a 'command'")
        if not (self.port or self.ready):
            raise ValueError("a service needs a 'port' or a 'ready' command, to be waited for")
        return self


Services = dict[Annotated[TableName, AfterValidator(_service_name)], Service]
Variables = dict[
    Annotated[str, AfterValidator(_variable_name)],
    Annotated[str, Field(pattern=r"^[^\x00]*$"), BeforeValidator(_variable_text)],
]


def names_files(rule: str) -> bool:
    """Say whether an entry of `review_rules` is a path or a glob, and not a rule in words."""
    return re.fullmatch(r"[!-~]+", rule) is not None


def _review_rule(text: str) -> str:
    return tidy_glob(text) if names_files(text) else text


ReviewRules = Annotated[
    tuple[
        Annotated[
            str,
            StringConstraints(strip_whitespace=True, min_length=1),
            AfterValidator(_review_rule),
        ],
        ...,
    ],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]


class Settings(FrozenModel):
    mode: Mode = "compete"
    fleet: Fleet = ()
    check: ShellLine = None
    check_files: ShellLine = None
    check_report: Glob | None = None
    known_failures: AnyCase[Literal["hold", "allow"]] = "hold"
    install: ShellLine = None
    setup: ShellLine = None
    setup_inputs: tuple[Glob, ...] | None = None
    teardown: ShellLine = omitted_default(None)
    services: Services = omitted_default({})
    env: Variables = omitted_default({})
    incremental: bool = True
    land: LandPolicy = "verified"
    landing: AnyCase[Literal["merge", "squash"]] = "merge"
    race: AnyCase[Literal["all", "first", "ladder"]] = "all"
    order: AnyCase[Literal["planned", "list", "any"]] = "planned"
    cross_examine: bool = True
    review: bool = True
    review_rules: ReviewRules = omitted_default(())
    repairs: Annotated[int, Field(ge=0, le=100)] = 2
    manual: bool = False
    pull_request: bool = False
    priority: Annotated[int, Field(ge=-1000, le=1000)] = 0
    target: Annotated[str, AfterValidator(_branch)] | None = None
    guard: tuple[Glob, ...] | None = None
    protect: tuple[ProtectEntry, ...] = omitted_default(())
    swarm: SwarmSettings = SwarmSettings()
    roles: Roles = Roles()
    limits: Limits = Limits()
    engines: dict[TableName, CommandEngineSettings] = Field(default_factory=dict)

    @classmethod
    def names(cls) -> list[str]:
        """List the keys. One in a table is `table.key`."""
        found: list[str] = []
        for name, field in Settings.model_fields.items():
            is_table = isinstance(field.default, FrozenModel)
            keys = type(field.default).model_fields if is_table else ()
            found += [f"{name}.{key}" for key in keys] or [name]
        return found

    def command_of(self, engine: str) -> CommandEngineSettings | None:
        """Return an engine's definition, or None if it is built in."""
        return self.engines.get(EngineSpec.parse(engine).name)

    def is_plain_command(self, engine: str) -> bool:
        """Say whether an engine is a command that may be any script, and not a model's agent."""
        command = self.command_of(engine)
        return command is not None and command.protocol == "plain"

    @property
    def named_engines(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*self.fleet, *self.swarm.fleet, *self.roles.engines)))

    @property
    def check_inputs(self) -> tuple[str | None, ...]:
        """The settings on which a tree's check depends."""
        return self.check, self.setup, self.check_report, *self.surroundings_key

    @property
    def surroundings_key(self) -> tuple[str, ...]:
        """What `install`, `services` and `env` add to a check's key.

        That is nothing if they are unset, so that the keys of stored runs still match.
        """
        others = (self.services or self.env) and self.model_dump_json(include={"services", "env"})
        return tuple(one for one in (self.install, others) if one)

    def why_not_reviewed(self, *, is_empty: bool = False) -> str | None:
        """Say why a result gets no review. `is_empty` means that the agents changed nothing."""
        is_swarm = self.mode == "swarm"
        if not self.review or (is_swarm and not self.swarm.review):
            return "the review is turned off"
        has_model = not all(map(self.is_plain_command, (*self.fleet, *self.swarm.fleet)))
        if self.roles.review or has_model or (is_swarm and not is_empty):
            return None
        return "the fleet has only plain commands, and `roles.review` is not set"

    @property
    def has_reviewer(self) -> bool:
        return self.why_not_reviewed() is None

    @property
    def swarm_fleet(self) -> tuple[str, ...]:
        return self.swarm.fleet or self.fleet

    @property
    def swarm_workers(self) -> int:
        return len(self.swarm.fleet) or max(MIN_SWARM_WORKERS, len(self.fleet))

    @property
    def max_chunks(self) -> int:
        return self.swarm.max_chunks or min(8, max(2, self.swarm_workers))

    @property
    def lane_cap(self) -> int:
        return self.swarm_workers if self.swarm.lanes == "auto" else self.swarm.lanes

    @property
    def width(self) -> int:
        """How many agents a run may have at work at once."""
        if self.mode == "swarm":
            return self.lane_cap
        return 1 if self.race == "ladder" else len(self.fleet)


Layer = dict[str, Any]
"""Settings from one source, nested as in the file, with only the keys that the source sets."""


def stack(*layers: Layer) -> Layer:
    """Lay each layer over those before it, table by table.

    `check_files` stands for a part of the check, so a layer with another check drops it. A
    service's keys fit only its own command, so a service is replaced as a whole. The lists of
    `protect` add up.
    """
    stacked: Layer = {}
    for layer in layers:
        if "check" in stacked and layer.get("check", stacked["check"]) != stacked["check"]:
            stacked.pop("check_files", None)
        for key, value in layer.items():
            both_tables = isinstance(value, dict) and isinstance(stacked.get(key), dict)
            lay = or_ if key == "services" else stack
            if key == "protect" and isinstance(value, tuple):
                stacked[key] = tuple(dict.fromkeys((*stacked.get(key, ()), *value)))
            else:
                stacked[key] = lay(stacked[key], value) if both_tables else value
    return stacked


def _host_and_port(text: str) -> str:
    found = re.fullmatch(r"(?:[a-z0-9._-]+|\[[0-9a-f:]+\]):(\d{1,5})", text.strip().lower())
    if not (found and 0 < int(found[1]) < 2**16):
        raise ValueError("expected HOST:PORT, such as 127.0.0.1:7233")
    return found[0]


def _is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _repository(text: str) -> str:
    # A remote's name or a relative path would mean something else in each directory.
    if not re.match(r"/|~/|\w[^/]*:.", text.strip()):
        raise ValueError("expected a git URL or an absolute path")
    return text.strip()


class Provider(FrozenModel):
    """An OpenAI-compatible endpoint. For a built-in one, what is left out keeps its default."""

    base_url: Annotated[str, Field(pattern=r"^https?://\S+$")] | None = None
    api_key_env: str | None = None
    model: str | None = None
    extra_body: dict[str, JsonValue] | None = None
    """Further fields for each request, such as `reasoning_effort`."""


class Temporal(FrozenModel):
    """How drivers and workers reach each other."""

    address: Annotated[str, AfterValidator(_host_and_port)] = "127.0.0.1:7233"
    remote: Annotated[str, AfterValidator(_repository)]
    namespace: str = "default"
    client_cert: str | None = None
    client_key: str | None = None
    api_key_env: str | None = None
    server_ca: str | None = None
    server_name: str | None = None
    heartbeat_timeout: Annotated[Seconds, Field(ge=3)] = 60
    """After a minute, the server has also dropped the polls of a machine that died."""
    worker_timeout: Seconds = 60

    @property
    def uses_tls(self) -> bool:
        return bool(self.client_cert or self.api_key_env or self.server_ca)

    @model_validator(mode="after")
    def _is_safe(self) -> Self:
        if bool(self.client_cert) != bool(self.client_key):
            raise ValueError("client_cert and client_key go together")
        if not (self.client_cert or self.api_key_env or _is_loopback(self.address)):
            raise ValueError(
                f"{self.address} is not on loopback, so it takes TLS: "
                "set client_cert and client_key, or api_key_env"
            )
        return self


_ForgeName = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class ForgeSettings(FrozenModel):
    """How to reach a forge that `gh` or `glab` does not, and what the daemon does on any."""

    url: Annotated[str, Field(pattern=r"^https?://\S+$")] | None = None
    """The forge's home page. `kind` and `token_env` apply to the remotes on its host alone."""
    kind: AnyCase[Literal["github", "gitlab", "gitea", "forgejo"]] | None = None
    token_env: str | None = None
    label: _ForgeName | None = None
    reviewers: tuple[_ForgeName, ...] = ()
    labels: tuple[_ForgeName, ...] = ()
    """These and the reviewers are set on each new pull request."""
    approval_status: bool | None = None
    """By default it is set wherever a status holds up no merge unless it is required."""
    poll: Seconds = 30


def _setting(text: str) -> str:
    name, known = text.strip().lower(), [*Settings.names(), "limits", "roles", "swarm"]
    if name not in known:
        raise ValueError(f"'{text}' is no setting. {suggest(name, known, kind='settings')}")
    return name


class TrustSettings(FrozenModel):
    """The top-level keys that say where keys go and what is trusted."""

    sandbox: AnyCase[Literal["auto", "required", "off"]] = "auto"
    network: AnyCase[Literal["private", "host"]] = "private"
    host_ports: tuple[Annotated[int, Field(ge=1, lt=2**16)], ...] = ()
    job_space: Annotated[ByteSize, Field(ge=2**20)] = ByteSize(20 * 10**9)
    writable: tuple[str, ...] = ()
    pass_env: tuple[str, ...] = ()
    allowed_signers: str | None = None
    locked: tuple[Annotated[str, AfterValidator(_setting)], ...] = ()
    notify: ShellLine = None
    providers: dict[TableName, Provider] = Field(default_factory=dict)
    temporal: Temporal | None = None
    forge: ForgeSettings = ForgeSettings()


class UserOnlySettings(TrustSettings):
    """What is read from the user's file only, and never stored."""

    engine_args: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    """The `args` under `[engines.NAME]`, by the name of a built-in CLI."""
    daily_budget_usd: float | None = None


class UserFile(Settings, TrustSettings):
    """All that the user's own file may hold, but for the tables that have `args`."""

    limits: UserLimits = UserLimits()


class BuiltInEngineSettings(FrozenModel):
    args: Annotated[tuple[str, ...], BeforeValidator(_words)]


class BuiltInEngines(FrozenModel):
    engines: dict[TableName, BuiltInEngineSettings]
