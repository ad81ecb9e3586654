"""Looking up an engine by its name."""

from collections.abc import Collection, Mapping
from pathlib import Path

from cyberined.engines.aider import Aider
from cyberined.engines.base import Engine, EngineState
from cyberined.engines.claude import Claude
from cyberined.engines.cli_engine import AgentCli, CommandEngine
from cyberined.engines.codex import Codex
from cyberined.engines.gemini import Gemini
from cyberined.engines.opencode import Opencode
from cyberined.engines.providers import endpoint_for
from cyberined.engines.reasonix import Reasonix
from cyberined.engines.zulu import Zulu
from cyberined.errors import UsageError, suggest
from cyberined.model.engine import EngineSpec
from cyberined.model.settings import CommandEngineSettings, UserOnlySettings

_CLASSES: list[type[AgentCli]] = [Claude, Codex, Opencode, Gemini, Aider, Reasonix, Zulu]
CLIS = tuple(cli.program for cli in _CLASSES)
"""The built-in CLIs, in the order in which they join the default fleet."""
AGENT_SETTINGS: tuple[str, ...] = tuple(
    sorted({glob for cli in _CLASSES for glob in cli.project_files})
)
"""Git globs of the files in a project that configure or instruct any of those CLIs."""

_ALIASES = {"opencode-deepseek": "opencode", "loop-deepseek-direct": "api"}


def engine_for(
    name: str,
    command: CommandEngineSettings | None,
    user_only: UserOnlySettings,
    checkout: Path | None = None,
) -> Engine:
    spec = EngineSpec.parse(name)
    if command:
        return CommandEngine(_resolve_program(command.command, checkout), spec.model)
    if spec.name in _ALIASES:
        model = spec.model or endpoint_for("deepseek", user_only).model
        spec = EngineSpec(_ALIASES[spec.name], f"deepseek/{model}")
    if spec.name == "api":
        # Imported here because httpx takes 0.1 s to load, and most runs never use it.
        from cyberined.engines.api.agent import ApiEngine

        return ApiEngine(endpoint_for(spec.model or "", user_only))
    return cli_for(spec.name, spec.model)


def login_for(name: str) -> str:
    """Return the login that a built-in engine needs: a CLI's name, or `api:PROVIDER`."""
    spec = EngineSpec.parse(name)
    if spec.name in _ALIASES:
        spec = EngineSpec(_ALIASES[spec.name], "deepseek")
    provider = (spec.model or "").partition("/")[0].strip().lower()
    return f"api:{provider}" if spec.name == "api" else spec.name


def cli_for(name: str, model: str | None = None) -> AgentCli:
    return _CLASSES[CLIS.index(name)](model)


def engine_state(engine: Engine, env: Mapping[str, str]) -> EngineState:
    """Find where the engine keeps its settings and its login."""
    if isinstance(engine, CommandEngine) and Path(engine.argv[0]).name in CLIS:
        engine = cli_for(Path(engine.argv[0]).name)
    if not isinstance(engine, AgentCli):
        return EngineState()
    paths = [Path.home() / name for name in engine.state]
    paths += [Path(env[name], below) for name, below in engine.state_variables if env.get(name)]
    return EngineState(
        paths,
        logins=[found for path in paths for glob in engine.logins for found in path.glob(glob)],
        history=[found for path in paths for glob in engine.history for found in path.glob(glob)],
    )


def require_known(name: str, configured: Collection[str]) -> None:
    known = (*configured, *CLIS, "api", *_ALIASES)
    if (unknown := EngineSpec.parse(name).name) not in known:
        raise UsageError(
            f"unknown engine '{unknown}'",
            hint=f"{suggest(unknown, known, kind='engines')} "
            "Any command becomes one under [engines.NAME] in cyberine.toml.",
        )


def _resolve_program(argv: tuple[str, ...], checkout: Path | None) -> tuple[str, ...]:
    """Resolve `./my-agent` in the checkout, where it may be untracked and no agent edits it."""
    program = Path(argv[0]).expanduser() if argv[0].startswith("~/") else Path(argv[0])
    if checkout and "/" in argv[0] and (checkout / program).is_file():
        return (str(checkout / program), *argv[1:])
    return argv
