"""From an engine's name to the engine."""

from collections.abc import Collection, Mapping
from importlib import import_module
from pathlib import Path

from cyberined.engines.base import Engine, EngineState
from cyberined.engines.cli_engine import AgentCli, CommandEngine
from cyberined.engines.providers import endpoint_for
from cyberined.errors import UsageError, suggest
from cyberined.model.engine import EngineSpec
from cyberined.model.settings import CommandEngineSettings, UserOnlySettings

CLIS = ("claude", "codex", "opencode", "gemini", "aider", "reasonix", "zulu")
"""In the order in which they join a fleet that nobody named."""

_SHORT_NAMES = {"opencode-deepseek": "opencode", "loop-deepseek-direct": "api"}


def engine_for(
    name: str,
    command: CommandEngineSettings | None,
    trust: UserOnlySettings,
    checkout: Path | None = None,
) -> Engine:
    spec = EngineSpec.parse(name)
    if command:
        return CommandEngine(_located(command.command, checkout), spec.model)
    if spec.name in _SHORT_NAMES:
        model = spec.model or endpoint_for("deepseek", trust).model
        spec = EngineSpec(_SHORT_NAMES[spec.name], f"deepseek/{model}")
    if spec.name == "api":
        from cyberined.engines.api.agent import ApiEngine  # httpx takes 0.1 s to import

        return ApiEngine(endpoint_for(spec.model or "", trust))
    return cli(spec.name, spec.model)


def login_for(name: str) -> str:
    """What a machine must be logged in to for a built-in engine: a CLI, or `api:PROVIDER`."""
    spec = EngineSpec.parse(name)
    if spec.name in _SHORT_NAMES:
        spec = EngineSpec(_SHORT_NAMES[spec.name], "deepseek")
    provider = (spec.model or "").partition("/")[0].strip().lower()
    return f"api:{provider}" if spec.name == "api" else spec.name


def cli(name: str, model: str | None = None) -> AgentCli:
    kind: type[AgentCli] = getattr(import_module(f"cyberined.engines.{name}"), name.capitalize())
    return kind(model)


def own_state(engine: Engine, env: Mapping[str, str]) -> EngineState:
    """Find where the engine keeps its settings and its login."""
    if isinstance(engine, CommandEngine) and Path(engine.argv[0]).name in CLIS:
        engine = cli(Path(engine.argv[0]).name)
    if not isinstance(engine, AgentCli):
        return EngineState()
    paths = [Path.home() / name for name in engine.state]
    paths += [Path(env[name], below) for name, below in engine.state_variables if env.get(name)]
    return EngineState(
        paths,
        logins=[found for path in paths for glob in engine.logins for found in path.glob(glob)],
        history=[found for path in paths for glob in engine.history for found in path.glob(glob)],
    )


def require_known(name: str, own: Collection[str]) -> None:
    known = (*own, *CLIS, "api", *_SHORT_NAMES)
    if (unknown := EngineSpec.parse(name).name) not in known:
        raise UsageError(
            f"unknown engine '{unknown}'",
            hint=f"{suggest(unknown, known, kind='engines')} "
            "Any command becomes one under [engines.NAME] in cyberine.toml.",
        )


def _located(argv: tuple[str, ...], checkout: Path | None) -> tuple[str, ...]:
    """`./my-agent` is the user's own copy: it may be untracked, and no agent can have edited it."""
    program = Path(argv[0]).expanduser() if argv[0].startswith("~/") else Path(argv[0])
    if checkout and "/" in argv[0] and (checkout / program).is_file():
        return (str(checkout / program), *argv[1:])
    return argv
