"""The containers that a project's CI or compose file starts, with its variables and its steps."""

import posixpath
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from cyberined.config.recipes.project import Project, scripts_in_node, table, yaml_table
from cyberined.config.shell_parser import simple_commands
from cyberined.model.parsing import parse_dotenv

UNKNOWN = re.compile(r"\$\{\{.*?\}\}", re.DOTALL)
"""A value that only the CI or the user's shell has. Every reader leaves it in this form."""

_COMPOSE_FILE = r"((\.?docker|\.devcontainer|dev|tests?)/)?(docker-)?compose([.-]\w+)?\.ya?ml"
_COMPOSE_PURPOSES = ("test", "ci", "", "dev", "development", "local")
_REFERENCE = re.compile(r"\$(?:\$|(\w+)|\{(\w+)(?::?([-?])([^{}]*))?\})")
_MAX_PARENTS = 100


class Container(NamedTuple):
    name: str
    image: str
    hosts: tuple[str, ...]
    """The host names under which other containers reach it."""
    variables: Mapping[str, str]
    published: Mapping[int, int] = {}
    """For each port of the container, the machine's port that leads to it."""
    arguments: tuple[str, ...] = ()
    first_scripts: tuple[str, ...] = ()
    """The committed files that the image runs when it makes its database."""

    @property
    def own_port(self) -> int | None:
        """The port that its server is told to listen on, in place of the usual one."""
        told = re.search(
            r"(?:^| )(?:-p|-P|--port|-c port)[ =]?(\d{1,5})\b", " ".join(self.arguments)
        )
        port = told[1] if told else self.variables.get("PGPORT", "")
        return int(port) if port.isdecimal() and 0 < int(port) < 2**16 else None


class CiStep(NamedTuple):
    scripts: tuple[str, ...]
    """The step's scripts, which run in one shell."""
    title: str = ""
    directory: str = ""
    variables: Mapping[str, str] = {}
    condition: str = ""


class Declaration(NamedTuple):
    """One job of a CI, or a compose file."""

    path: str
    containers: list[Container]
    variables: Mapping[str, str]
    steps: tuple[CiStep, ...] = ()
    job: str = ""
    of_own_containers: Mapping[str, str] = {}
    """The variables of the containers in which a compose file runs the project's own code."""


async def ci_jobs(project: Project, is_known: Callable[[str], bool]) -> list[Declaration]:
    """List the CI's jobs. From a matrix, prefer a value for which `is_known` holds."""
    found: list[Declaration] = []
    for path in project.matching(r"\.github/workflows/[^/]*\.ya?ml"):
        found += _github_jobs(path, yaml_table(await project.text(path)), is_known)
    pipeline = yaml_table(await project.text(".gitlab-ci.yml"))
    for included in reversed(_items(pipeline.get("include"))):
        path = _text(table(included).get("local", included)).removeprefix("/")
        pipeline = _laid_over(yaml_table(await project.text(path)), pipeline)
    return [*found, *_gitlab_jobs(pipeline)]


def _github_jobs(
    path: str, workflow: dict[str, Any], is_known: Callable[[str], bool]
) -> Iterator[Declaration]:
    for name, job in table(workflow, "jobs").items():
        context = _matrix_row(table(job, "strategy", "matrix"), is_known)
        variables: dict[str, str] = {}
        for scope in (workflow, job, table(job, "container")):
            variables |= _evaluated_all(table(scope, "env"), context)
            context |= {f"env.{key}": value for key, value in variables.items()}
        containers = [
            Container(
                key,
                image,
                (key,),
                _evaluated_all(table(service, "env"), context),
                _published(table(service).get("ports")),
            )
            for key, service in table(job, "services").items()
            if (image := _evaluated(_text(table(service).get("image", service)), context))
        ]
        defaults = table(workflow, "defaults", "run") | table(job, "defaults", "run")
        steps = tuple(
            CiStep(
                (_evaluated(_text(step["run"]), context),),
                _text(step.get("name")),
                _evaluated(_text((defaults | step).get("working-directory")), context),
                _evaluated_all(table(step, "env"), context),
                condition,
            )
            for step in map(table, _items(table(job).get("steps")))
            if "run" in step and (condition := _decided(_text(step.get("if")), context)) != "false"
        )
        yield Declaration(path, containers, variables, steps, name)


def _matrix_row(matrix: dict[str, Any], is_known: Callable[[str], bool]) -> dict[str, str]:
    row: dict[str, str] = {}
    for key, values in matrix.items():
        if texts := [one for one in _items(values) if isinstance(one, str)]:
            row[key] = next(filter(is_known, texts), texts[0])
    for extra in map(_variables, _items(matrix.get("include"))):
        if all(row.get(key, value) == value for key, value in extra.items()):
            row |= extra
    return {f"matrix.{key}": value for key, value in row.items()}


def _evaluated(text: str, context: Mapping[str, str]) -> str:
    return UNKNOWN.sub(lambda found: context.get(found[0][3:-2].strip(), found[0]), text)


def _evaluated_all(node: object, context: Mapping[str, str]) -> dict[str, str]:
    return {key: _evaluated(value, context) for key, value in _variables(node).items()}


def _decided(condition: str, context: Mapping[str, str]) -> str:
    """Return nothing if a step's `if` holds, "false" if it does not, and else the condition."""
    bare = condition.strip().removeprefix("${{").removesuffix("}}").strip()
    if (found := re.fullmatch(r"([\w.-]+) *([=!])= *'([^']*)'", bare)) and found[1] in context:
        return "" if (context[found[1]] == found[3]) == (found[2] == "=") else "false"
    return "" if bare in ("always()", "success()", "true") else bare


def _gitlab_jobs(pipeline: dict[str, Any]) -> Iterator[Declaration]:
    inherited = ("services", "variables", "before_script")
    defaults = {key: pipeline.get(key) for key in inherited} | table(pipeline, "default")
    for name in pipeline:
        job = _laid_over(defaults, _extended(pipeline, name, set()))
        if name.startswith(".") or "script" not in job:
            continue
        variables = _expanded_all(job.get("variables"), {}, sees_itself=True)
        containers = []
        for service in _items(job.get("services")):
            image = expanded(_text(table(service).get("name", service)), variables)
            repository = re.sub(r"[:@][^/]*$", "", image)
            hosts = _text(table(service).get("alias")).replace(",", " ").split()
            hosts += [repository.replace("/", "-"), repository.replace("/", "__")]
            own = variables | _expanded_all(table(service, "variables"), variables)
            arguments = _words(table(service).get("command"), variables)
            containers.append(Container(hosts[0], image, tuple(hosts), own, {}, arguments))
        scripts = [_with_references(pipeline, job.get(key)) for key in ("before_script", "script")]
        step = CiStep(tuple(scripts_in_node(scripts, set(), is_command=True)))
        yield Declaration(".gitlab-ci.yml", containers, variables, (step,), name)


def _extended(pipeline: dict[str, Any], name: str, seen: set[str]) -> dict[str, Any]:
    seen.add(name)
    job: dict[str, Any] = {}
    for parent in map(_text, _items(table(pipeline, name).get("extends"))):
        if parent not in seen and len(seen) < _MAX_PARENTS:
            job = _laid_over(job, _extended(pipeline, parent, seen))
    return _laid_over(job, table(pipeline, name))


def _with_references(pipeline: dict[str, Any], script: object) -> list[object]:
    """Put in the lines that `!reference [.job, script]` stands for. The tag is lost in loading."""

    def resolved(line: object) -> object:
        is_pair = isinstance(line, list) and len(line) == 2
        job, key = map(_text, _items(line)) if is_pair else ("", "")
        return table(pipeline, job).get(key, line)

    return [*map(resolved, _items(resolved(script)))]


async def compose_files(project: Project) -> list[Declaration]:
    """Read the compose files, those for tests first, and none that is for production."""

    def purpose(path: str) -> str:
        return re.sub(r"^.*compose[.-]?|\.?ya?ml$", "", path)

    paths = [one for one in project.matching(_COMPOSE_FILE) if purpose(one) in _COMPOSE_PURPOSES]
    paths.sort(key=lambda path: ("/" in path, _COMPOSE_PURPOSES.index(purpose(path))))
    return [await _compose_file(project, path) for path in paths]


async def _compose_file(project: Project, path: str) -> Declaration:
    def beside(name: str) -> str:
        return posixpath.normpath(posixpath.join(posixpath.dirname(path), name))

    override = re.sub(r"(\.ya?ml)$", r".override\1", path)
    services, overrides = [
        table(yaml_table(await project.text(one)), "services") for one in (path, override)
    ]
    outside = await _dotenv(project, beside(".env"))
    containers, of_the_project, needed = [], dict[str, str](), set[str]()
    for name, first in services.items():
        service, variables = table(first) | table(overrides, name), dict[str, str]()
        for file in _items(service.get("env_file")):
            variables |= await _dotenv(project, beside(_text(table(file).get("path", file))))
        for layer in (first, service):
            variables |= _expanded_all(table(layer).get("environment"), outside)
        image = expanded(_text(service.get("image")), outside)
        sources = {beside(source): target for source, target in _mounts(service)}
        if "build" in service or not image or "." in sources:
            of_the_project = variables | of_the_project
            needs = service.get("depends_on")
            needed.update(table(needs) or map(_text, _items(needs)))
            continue
        scripts = tuple(
            file
            for source, target in sources.items()
            if target.startswith("/docker-entrypoint-initdb.d")
            for file in project.matching(rf"{re.escape(source)}(/[^/]+\.(sql|sh|sql\.gz))?")
        )
        ports = [
            f"{port.get('published')}:{port.get('target')}" if isinstance(port, dict) else port
            for port in _items(service.get("ports"))
        ]
        published = _published([expanded(_text(port), outside) for port in ports])
        hosts = (name, *(_text(service.get(key)) or name for key in ("hostname", "container_name")))
        arguments = _words(service.get("command"), outside)
        containers.append(Container(name, image, hosts, variables, published, arguments, scripts))
    # A proxy or a database's web page is no part of what the project's own code needs.
    used = [one for one in containers if one.name in needed or not needed]
    return Declaration(path, used, {}, of_own_containers=of_the_project)


def _mounts(service: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for volume in _items(service.get("volumes")):
        source, _, target = _text(volume).partition(":")
        source = _text(table(volume).get("source", source))
        if source.startswith("."):
            yield source, _text(table(volume).get("target", target))


async def _dotenv(project: Project, path: str) -> dict[str, str]:
    """Read a committed file of variables, or else the example that a developer would copy."""
    text = await project.text(path) or await project.text(f"{path}.example")
    return _expanded_all(parse_dotenv(text), {}, sees_itself=True)


def expanded(text: str, known: Mapping[str, str]) -> str:
    """Put in the values of `$NAME`, `${NAME}` and `${NAME:-default}`."""

    def value(found: re.Match[str]) -> str:
        if not (name := found[1] or found[2]):
            return "$"
        if found[3] == "-":
            return known.get(name) or found[4]
        return known.get(name, f"${{{{ {name} }}}}")

    return _REFERENCE.sub(value, text)


def _expanded_all(
    node: object, known: Mapping[str, str], *, sees_itself: bool = False
) -> dict[str, str]:
    written, values = _variables(node), dict[str, str]()
    for _ in range(3 if sees_itself else 1):
        # Variables that name each other would grow without bound.
        short = {key: value for key, value in values.items() if len(value) < 1000}
        values = {key: expanded(value, {**known, **short}) for key, value in written.items()}
    return values


def _variables(node: object) -> dict[str, str]:
    """Read a table of variables, or a list of `NAME=value`."""
    if isinstance(node, dict):
        return {_text(key): _text(table(one).get("value", one)) for key, one in node.items()}
    pairs = (_text(item).partition("=") for item in _items(node))
    return {name: value if is_given else f"${name}" for name, is_given, value in pairs}


def _published(ports: object) -> dict[int, int]:
    found = (re.search(r"\b(\d{1,5}):(\d{1,5})(/tcp)?$", _text(port)) for port in _items(ports))
    return {int(one[2]): int(one[1]) for one in found if one and 0 < int(one[1]) < 2**16}


def _words(command: object, known: Mapping[str, str]) -> tuple[str, ...]:
    words = next(simple_commands(command), []) if isinstance(command, str) else _items(command)
    return tuple(expanded(_text(word), known) for word in words)


def _laid_over(under: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    return under | over | {"variables": table(under, "variables") | table(over, "variables")}


def _items(node: object) -> list[Any]:
    return node if isinstance(node, list) else [node] if node else []


def _text(node: object) -> str:
    return node if isinstance(node, str) else ""
