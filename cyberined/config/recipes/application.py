"""The services, variables and setup steps that an application's CI or compose file calls for."""

import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from pydantic import ValidationError

from cyberined.config.recipes.containers import (
    UNKNOWN,
    CiStep,
    Container,
    Declaration,
    ci_jobs,
    compose_files,
    expanded,
)
from cyberined.config.recipes.from_commands import installs, is_linter
from cyberined.config.recipes.project import Project
from cyberined.config.recipes.servers import image_name, installed, kind_of
from cyberined.config.shell_parser import Step, simple_commands, steps, unquoted
from cyberined.model.settings import Service, Settings, port_variable
from cyberined.text import one_line

_RUNNERS = re.compile(r"py\.?test|unittest|rspec|jest|vitest|mocha|phpunit|pest|tox|nox|nextest")
_TEST_TASK = re.compile(
    r"(?!db:)([\w:-]+[:_-]|run)?(tests?|specs?|verify)([:_-][\w:-]+)?(\.(sh|py))?"
)
_NAMES_NO_TASK = re.compile(r"test|\[|echo|cd|cp|mv|mkdir|touch|(create|drop)(db|user)|psql|mysql")
_COMPOSE_UP = re.compile(r"docker[ -]compose .*\bup\b")
_SLOW_JOB = re.compile(
    r"(?i)e2e|playwright|cypress|end.to.end|functional|integration|system|browser|deploy"
)
_PREPARES_DATA = re.compile(
    r"(?i)migrat|alembic|prisma|ecto\.|sqlx|diesel|flyway|liquibase|loaddata"
    r"|(?<![a-z])((create|init|setup)?db|databases?|schema|seeds?|fixtures)(?![a-z])"
    r"|^(\w+=\S* )*(psql|mysql|mariadb|createuser) "
    r"|^cp \S*(example|sample|dist|ci|test|github|gitlab)\S* \S+$"
)
_INSTALLS_WAITS_OR_PRINTS = re.compile(
    r"(^|[\s(;&|/])(apt|apt-get|apk|yum|dnf|brew|corepack|curl|wget|install|sudo (mv|cp|ln|chmod)"
    r"|(git|poetry|npm) config|docker[ -]compose .*(up|down|build|pull)"
    r"|sleep|pg_isready|mysqladmin|wait-for\S*|dockerize)(\s|$)"
    r"|^(echo|which|ls|pwd|env|cat|set)\b[^>|]*$| (--version|-V)$|^(source|\.) \S+/activate$"
)
_NEEDS_THE_MACHINE = re.compile(
    r"(^|[\s(;&|])(sudo|docker\S*|systemctl|service) |\$\{?(GITHUB|CI)_"
)
_CHANGES_THE_SHELL = re.compile(r"""(cd|export) |\w+=("[^"]*"|'[^']*'|\S*)$""")
_NAMES_A_HOST = re.compile(r"(?i)HOST|SERVER|ADDR|ENDPOINT|UR[LI]")
_PORT_OF_SERVICE = re.compile(r"\$\{\{ *job\.services\.([\w-]+)\.ports\[[^]]*\] *\}\}")


@dataclass
class Application:
    source: str = ""
    """The CI or compose file that the settings come from."""
    services: dict[str, Service] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    setup: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    """A sentence for each thing that the file has and these settings lack."""
    servers: set[str] = field(default_factory=set)
    """The kinds of server among the services, such as PostgreSQL."""


async def suggested_application(project: Project, settings: Settings) -> Application:
    """Return what the tests need beyond the services that `settings` has."""
    composed = sorted(await compose_files(project), key=_has_no_known_server)
    jobs = [
        _with_composed(job, composed)
        for job in await ci_jobs(project, lambda value: bool(kind_of(value)))
        if any(map(_runs_tests, _commands(job)))
    ]
    jobs.sort(key=lambda job: (_has_no_known_server(job), _is_slow(job)))
    first = next((one for one in (*jobs, *composed) if one.containers), None)
    return _Translation(first, settings).application() if first else Application()


def _has_no_known_server(declared: Declaration) -> bool:
    return not any(kind_of(container.image) for container in declared.containers)


def _is_slow(job: Declaration) -> bool:
    return bool(_SLOW_JOB.search(f"{job.path} {job.job}"))


def _with_composed(job: Declaration, composed: list[Declaration]) -> Declaration:
    """Give a job that runs `docker compose up` the containers of the file that it means."""
    started = " ".join(filter(_COMPOSE_UP.search, _commands(job)))
    if job.containers or not (started and composed):
        return job
    file = max(composed, key=lambda one: one.path in started.split())
    return job._replace(containers=file.containers, of_own_containers=file.of_own_containers)


def _commands(job: Declaration) -> Iterator[str]:
    return (one.text for step in job.steps for script in step.scripts for one in _split(script))


def _split(script: str) -> list[Step]:
    """Split a script into its commands. One with a loop or a condition stays whole."""
    hidden = UNKNOWN.findall(script)  # as their braces would keep the script from being split
    found = [] if "\0" in script else steps(UNKNOWN.sub("\0", script))
    return [
        one._replace(text=re.sub("\0", lambda _: hidden.pop(0), one.text)) for one in found
    ] or [Step(script.strip(), [])]


def _exported(command: Step, known: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that an `export` sets, unless it takes a shell to tell their values."""
    if command.words[:1] != ["export"] or re.search(r"\$\(|\$\{\{|'.*\$|\\\\", command.text):
        return {}
    pairs = (unquoted(word).partition("=") for word in command.words[1:])
    return {name: expanded(value, known) for name, is_given, value in pairs if is_given}


def _runs_tests(command: str) -> bool:
    for words in simple_commands(UNKNOWN.sub("_", command)):
        names = [PurePosixPath(word).name for word in words if "=" not in word]
        if not names or _NAMES_NO_TASK.fullmatch(names[0]) or {"install", "sync"} & {*names}:
            continue
        tasks = [one for before, one in zip(["", *names], names, strict=False) if before[:1] != "-"]
        is_task = any(map(_TEST_TASK.fullmatch, tasks)) and not _PREPARES_DATA.search(command)
        if is_task or any(map(_RUNNERS.fullmatch, names)):
            return True
    return False


class _Translation:
    """Turns one job or compose file into settings, with every container on this machine."""

    def __init__(self, declared: Declaration, settings: Settings) -> None:
        self._declared, self._settings = declared, settings
        self._result = Application(declared.path)
        self._addresses: list[tuple[Container, str, int, int | str]] = []
        """Each container's host here, its port in the container, and its port here."""

    def application(self) -> Application:
        result, before, variables = self._result, [], dict(self._declared.variables)
        for step in self._declared.steps:
            commands = [one for script in step.scripts for one in _split(script)]
            tests = [at for at, command in enumerate(commands) if _runs_tests(command.text)]
            if not tests:
                before.append((step, commands))
                continue
            variables |= step.variables
            before.append((step, []))
            for command in commands[: tests[0]]:
                variables |= (exported := _exported(command, variables))
                before[-1][1].extend([] if exported else [command])
            break
        for container in self._declared.containers:
            self._add_service(container, {**self._declared.of_own_containers, **variables})
        if result.services:
            self._add_variables(self._related(self._declared.of_own_containers) | variables)
            for step, commands in before:
                self._add_step(step, commands)
        return result

    def _say(self, sentence: str) -> None:
        self._result.missing.append(one_line(sentence, 400))

    def _add_service(self, container: Container, variables: Mapping[str, str]) -> None:
        name = re.sub(r"[^a-z0-9_-]+", "-", container.name.lower()).strip("_-")[:40] or "service"
        kind, result = kind_of(container.image), self._result
        if kind is None:
            if name not in self._settings.services:
                self._say(
                    f"there is no recipe for {image_name(container.image)}: write [services.{name}]"
                )
            return
        is_named = any(_names_host(container, *pair) for pair in variables.items())
        inner = container.own_port or kind.port
        published = container.published.get(inner, inner)
        taken = {port for *_, port in self._addresses}
        choices = (inner, published) if is_named else (published,)
        port = next((one for one in choices if one not in taken), None)
        variable = port_variable(name)
        here = port or f"${{{variable}}}"
        self._addresses.append((container, kind.host, inner, here))
        if self._has(name, port, kind.programs) or name in result.services:
            return
        if not (found := installed(kind, container.image)):
            remedy = "install it, and `cyberine doctor` prints the entry"
            self._say(f"`{name}` needs {kind.title}, which is not installed: {remedy}")
            return
        program, directory = found
        commands = kind.commands(container, program, f"${variable}")
        result.services[name] = Service(
            command=commands.start, port=port or "any", ready=commands.ready
        )
        result.servers.add(kind.title)
        if directory and f":{directory}" not in (path := result.env.get("PATH", "$PATH")):
            result.env["PATH"] = f"{path}:{directory}"
        if (extension := image_name(container.image)) in ("postgis", "pgvector"):
            self._say(f"`{name}` needs the extension {extension}: see that it is installed")
        for key, value in container.variables.items():
            if (unknown := UNKNOWN.search(value)) and key not in variables:
                self._say(f"`{name}` goes without {key}, as {_shown(unknown)} is not known here")
        for script in container.first_scripts:
            if commands.load and script.endswith(".sql"):
                result.setup.append(f"{commands.load} < {shlex.quote(script)}")
            else:
                self._say(f"`{name}` starts without {script}: put what that does into `setup`")

    def _has(self, name: str, port: int | None, programs: tuple[str, ...]) -> bool:
        """Say whether the settings provide this service already, perhaps under another name."""
        return any(
            key == name
            or (port and one.port == port)
            or any(word in one.command for word in programs)
            for key, one in self._settings.services.items()
        )

    def _related(self, variables: Mapping[str, str]) -> dict[str, str]:
        """Keep the variables that lead to a service, as DB_HOST does, or share its prefix."""
        prefixes = tuple(
            re.sub(r"(?<=_)[^_]*$|(?<=^PG).*", "", key)
            for key, value in variables.items()
            if any(_names_host(container, key, value) for container, *_ in self._addresses)
        )
        return {key: value for key, value in variables.items() if f"{key}_".startswith(prefixes)}

    def _add_variables(self, variables: Mapping[str, str]) -> None:
        for key, written in variables.items():
            value = self._local(written.replace("$", "$$").replace("$${{", "${{"), key)
            if unknown := UNKNOWN.search(value):
                self._say(f"{key} is not set, as {_shown(unknown)} is not known here")
            elif key not in ("CI", "PATH") and _may_be_set(key, value):
                self._result.env[key] = value

    def _add_step(self, step: CiStep, commands: list[Step]) -> None:
        kept: list[str] = []
        for command in commands:
            text = self._local(command.text)
            is_whole = not (steps(UNKNOWN.sub("_", text)) and "".join(text.split()).isprintable())
            may_do_more = is_whole and re.search(r"migrate|psql ", text)
            is_needless = _INSTALLS_WAITS_OR_PRINTS.search(text) and not may_do_more
            if is_needless or installs(command) or is_linter(command) or not text:
                continue
            is_for_data = _PREPARES_DATA.search(text) or _PREPARES_DATA.search(step.title)
            is_wanted = is_for_data or _CHANGES_THE_SHELL.match(text)
            if is_wanted and not (is_whole or _NEEDS_THE_MACHINE.search(text)):
                kept.append(text)
            else:
                self._say(f"`{text}` runs before the tests: add it to `setup` if they need it")
        if all(map(_CHANGES_THE_SHELL.match, kept)):
            return
        own = [
            f"{key}={shlex.quote(value)}"
            for key, written in step.variables.items()
            if _may_be_set(key, value := self._local(written, key))
            and self._result.env.get(key) != value
        ]
        start = [f"export {' '.join(own)}"] if own else []
        start += [f"cd {shlex.quote(step.directory)}"] if step.directory else []
        line = " && ".join([*start, *kept])
        if unknown := UNKNOWN.search(line):
            self._say(f"`{kept[-1]}` is not in `setup`, as {_shown(unknown)} is not known here")
        elif step.condition:
            self._say(f"`{kept[-1]}` is not in `setup`, as it runs only if {step.condition}")
        elif start or any(map(_CHANGES_THE_SHELL.match, kept)):
            self._result.setup.append(f"({line})")
        else:
            self._result.setup += kept

    def _local(self, text: str, variable: str = "") -> str:
        """Have a command, or a variable's value, lead to this machine and not to a container."""
        ports = {container.name: str(port) for container, *_, port in self._addresses}
        text = _PORT_OF_SERVICE.sub(lambda found: ports.get(found[1], found[0]), text)
        for container, host, inner, port in self._addresses:
            pattern = _host_pattern(container, variable)
            text = re.sub(rf"{pattern}:{inner}\b", f"{host}:{port}", text)
            if port != inner:
                text = re.sub(rf"(?<=[@/]){pattern}(?!:)", f"{host}:{port}", text)
            text = re.sub(pattern, host, text)
        return text


def _host_pattern(container: Container, variable: str) -> str:
    """Match a container's name where it is a host: `postgres` may also be a user or a scheme."""
    starts = [r"(?<=@)", r"(?<=://)", r"(?<=-h )", r"(?<=-h)", r"(?<=(?i:host)[= ])"]
    starts += ["^"] if _NAMES_A_HOST.search(variable) else []
    names = "|".join(map(re.escape, filter(None, container.hosts)))
    return rf"""(?:{"|".join(starts)})(?:{names})(?=(?::\d+)?(?:[/?\s'",;]|$))"""


def _names_host(container: Container, variable: str, value: str) -> bool:
    return bool(re.search(_host_pattern(container, variable), value))


def _may_be_set(key: str, value: str) -> bool:
    try:
        Settings(env={key: value})
    except ValidationError:
        return False
    return True


def _shown(unknown: re.Match[str]) -> str:
    return re.sub(r"^\$\{\{ (\w+) \}\}$", r"$\1", unknown[0])
