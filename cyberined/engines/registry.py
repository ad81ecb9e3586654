"""Looking up an engine by its name."""

import re
import shutil
from collections.abc import Collection, Mapping, Sequence
from importlib import import_module
from pathlib import Path

from cyberined.engines.base import Engine, EngineState
from cyberined.engines.cli_engine import AgentCli
from cyberined.engines.command import AnyCommand, CommandEngine
from cyberined.engines.endpoints import OLLAMA, EndpointFinder
from cyberined.engines.providers import ENDPOINT_VARIABLES, endpoint_for
from cyberined.errors import UsageError, suggest
from cyberined.model.engine import CLIS, EngineSpec
from cyberined.model.settings import CommandEngineSettings, UserOnlySettings

_NAME_OF_PROGRAM = {"cursor-agent": "cursor"}
# Only where a command starts, as `--model qwen` must not open that CLI's login to another program.
_PROGRAM = re.compile(r"""(?m)(?:^|[;&|(])\s*(?:(?:exec|\w+=\S*)\s+)*["']?([^\s"';&|()]+)""")
_ALIASES = {"opencode-deepseek": "opencode", "loop-deepseek-direct": "api"}


def engine_for(
    name: str,
    command: CommandEngineSettings | None,
    user_only: UserOnlySettings,
    checkout: Path | None = None,
) -> Engine:
    spec = EngineSpec.parse(name)
    if command and command.protocol == "acp":
        from cyberined.engines.acp import AcpCommand  # loaded on use, like the CLIs' adapters

        return AcpCommand(_resolve_program(command.command, checkout), spec.model)
    if command:
        return CommandEngine(_resolve_program(command.command, checkout), spec.model)
    if spec.name in _ALIASES:
        model = spec.model or endpoint_for("deepseek", user_only).model
        spec = EngineSpec(_ALIASES[spec.name], f"deepseek/{model}")
    if spec.name == "api":
        # Imported here because httpx takes 0.1 s to load, and most runs never use it.
        from cyberined.engines.chat_api.agent import ApiEngine

        return ApiEngine(endpoint_for(spec.model or "", user_only))
    return cli_for(spec.name, spec.model, user_only.engine_args.get(spec.name, ()))


def login_for(name: str) -> str:
    """Return the login that a built-in engine needs: a CLI's name, or `api:PROVIDER`."""
    spec = EngineSpec.parse(name)
    if spec.name in _ALIASES:
        spec = EngineSpec(_ALIASES[spec.name], "deepseek")
    provider = (spec.model or "").partition("/")[0].strip().lower()
    return f"api:{provider}" if spec.name == "api" else spec.name


def cli_for(name: str, model: str | None = None, args: tuple[str, ...] = ()) -> AgentCli:
    """Load a built-in CLI's adapter. Loading them all would slow every run's start."""
    adapter: type[AgentCli] = getattr(import_module(f"{__package__}.{name}"), name.capitalize())
    return adapter(model, args)


def default_clis() -> list[str]:
    """Return the CLIs that may join the default fleet: those whose login can be probed."""
    return [name for name in CLIS if cli_for(name).probes_login]


def agent_settings() -> list[str]:
    """Return git globs of the files in a project that configure or instruct any of the CLIs."""
    return sorted({glob for name in CLIS for glob in cli_for(name).project_files})


def engine_state(
    engine: Engine,
    env: Mapping[str, str],
    user_only: UserOnlySettings | None = None,
    checkout: Path | None = None,
) -> EngineState:
    """Find where the engine keeps its settings and its login, and which servers it calls."""
    if not isinstance(engine, AnyCommand | AgentCli):
        return EngineState()
    providers = user_only.providers.values() if user_only else ()
    endpoints = [provider.base_url for provider in providers if provider.base_url]
    cli = engine if isinstance(engine, AgentCli) else _cli_run_by(engine.argv, env)
    paths = [Path.home() / name for name in cli.state] if cli else []
    if isinstance(engine, AnyCommand):
        finder = EndpointFinder(ENDPOINT_VARIABLES, env, checkout)
        endpoints += [OLLAMA, *finder.in_environment(), *finder.in_command(engine.argv)]
        endpoints += finder.in_flags([*engine.argv, f"--model={engine.model}"])
    if cli:
        paths += [Path(env[name], below) for name, below in cli.state_variables if env.get(name)]
        finder = EndpointFinder(cli.endpoint_variables, env, checkout)
        endpoints += [*finder.in_environment(), *finder.in_flags(cli.user_options)]
        files = [*filter(Path.is_file, paths), *_matches(paths, cli.user_files)]
        endpoints += [url for path in files for url in finder.in_file(path)]
    return EngineState(
        paths,
        logins=_matches(paths, cli.logins if cli else ()),
        history=_matches(paths, cli.history if cli else ()),
        endpoints=list(dict.fromkeys(endpoints)),
    )


def _matches(directories: Sequence[Path], globs: Sequence[str]) -> list[Path]:
    """Match each glob in the directories, unless it starts with `~/` or `/`."""
    found: list[Path] = []
    for glob in globs:
        start, _, rest = glob.partition("/")
        root = {"~": Path.home(), "": Path("/")}.get(start)
        found += root.glob(rest) if root else (x for one in directories for x in one.glob(glob))
    return found


def require_known(name: str, configured: Collection[str]) -> None:
    known = (*configured, *CLIS, "api", *_ALIASES)
    if (unknown := EngineSpec.parse(name).name) not in known:
        raise UsageError(
            f"unknown engine '{unknown}'",
            hint=f"{suggest(unknown, known, kind='engines')} "
            "Any command becomes one under [engines.NAME] in cyberine.toml.",
        )


def _cli_run_by(argv: tuple[str, ...], env: Mapping[str, str]) -> AgentCli | None:
    """Find the built-in CLI that a command starts, by itself, through a link or in a shell line."""
    is_shell_line = argv[:2] == ("sh", "-c") and len(argv) > 2
    for program in _PROGRAM.findall(argv[2]) if is_shell_line else argv[:1]:
        target = Path(shutil.which(program, path=env.get("PATH")) or program).resolve()
        for name in (Path(program).name, target.name):
            if (name := _NAME_OF_PROGRAM.get(name, name)) in CLIS:
                return cli_for(name)
    return None


def _resolve_program(argv: tuple[str, ...], checkout: Path | None) -> tuple[str, ...]:
    """Resolve `./my-agent` in the checkout, where it may be untracked and no agent edits it."""
    program = Path(argv[0]).expanduser() if argv[0].startswith("~/") else Path(argv[0])
    if checkout and "/" in argv[0] and (checkout / program).is_file():
        return (str(checkout / program), *argv[1:])
    return argv
