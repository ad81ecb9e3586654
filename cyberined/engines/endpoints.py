"""Finding the servers that an engine's program calls, so that the job's network can reach them.

Variables, flags and settings files of every format are all read as a tree of names and values. The
name decides whether a value is such a server, as other local URLs lead to the user's application.
A project's settings are never read: they could open any of the machine's ports to a job.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from cyberined.engines.settings_files import LenientModel, jsonc_object, nested, read_settings

OLLAMA, LM_STUDIO = "http://localhost:11434", "http://localhost:1234"

_PROXY = re.compile(r"(?i)(https?|all)_proxy")
# Each is searched for in a setting's dotted name, such as `model_providers.mine.base_url`.
_SERVER = re.compile(
    r"(?i)(base[-_]?url|api[-_]base|proxy(\.?url|_url)?)$|^providers?\..*\.(api|url|endpoint)$"
    r"|^(mcp[-_]?(servers)?|extensions|plugins|hooks)\.(.*\.)?(url|httpUrl|uri)$"
)
_VARIABLE_TABLE = re.compile(r"(^|\.)(env|envs|environment|shell_environment_policy)\.")
_MORE_SETTINGS = re.compile(r"c|(mcp-)?config|settings|(set-)?env(-file)?|OPENCODE_CONFIG\w*")
_CHOICE_OF_MODEL = re.compile(r"(?i)(model|provider)$")
_DEFAULT_PORTS = {r"(?i)ollama(?!-cloud)": OLLAMA, r"(?i)lm[-_]?studio": LM_STUDIO}
_REFERENCE = re.compile(r"\{env:(\w+)\}|\$\{?(\w+)(?::-([^}]*))?\}?")
_PERMISSION_RULE = re.compile(r"\w+\([^)]*\)")


class _Project(LenientModel):
    servers: object = nested("mcpServers", None)
    turned_off: tuple[str, ...] = nested("disabledMcpServers", ())


class _Projects(LenientModel):
    projects: dict[str, _Project] = nested("projects", {})


@dataclass(frozen=True)
class EndpointFinder:
    variables: str
    """A pattern for the names of the variables in which the program looks for a server."""
    env: Mapping[str, str]
    checkout: Path | None = None

    def in_environment(self) -> Iterator[str]:
        return self._in_tree("env", self.env)

    def in_file(self, path: Path) -> Iterator[str]:
        return self._in_settings(read_settings(path))

    def in_flags(self, words: Sequence[str]) -> Iterator[str]:
        for word, following in pairwise([*words, ""]):
            if word.startswith("-"):
                name, has_value, value = word.lstrip("-").partition("=")
                yield from self._in_tree(name, value if has_value else following)
        if "--oss" in words:  # codex's flag for a local model, on either server
            yield from (OLLAMA, LM_STUDIO)

    def in_command(self, argv: Sequence[str]) -> Iterator[str]:
        """Find every URL in a command of the user's, and the variables that it sets."""
        text = _PERMISSION_RULE.sub("", " ".join(argv))
        yield from filter(None, map(_origin, re.findall(r"""\w+://[^\s"';&|)]+""", text)))
        yield from self._in_tree("env", dict(re.findall(r"""(\w+)=["']?([^\s"';]+)""", text)))

    def _in_settings(self, settings: dict[str, Any]) -> Iterator[str]:
        # claude keeps the MCP servers of every project in one file, by the project's path.
        projects = _Projects.model_validate(settings).projects
        local = projects.get(str(self.checkout), _Project())
        for layer in (settings | {"projects": None}, {"mcpServers": local.servers}):
            yield from self._in_tree("", layer, local.turned_off)

    def _in_tree(self, name: str, value: object, unused: Sequence[str] = ()) -> Iterator[str]:
        if isinstance(value, str):
            yield from self._in_value(name, value)
        elif isinstance(value, list):
            for item in value:
                yield from self._in_tree(name, item)
        elif isinstance(value, Mapping) and value.get("enabled") is not False:
            for key in (key for key in value if key not in unused):
                yield from self._in_tree(f"{name}.{key}".lstrip("."), value[key], unused)

    def _in_value(self, name: str, value: str) -> Iterator[str]:
        key = name.rpartition(".")[2]
        if key.isupper() or _VARIABLE_TABLE.search(name):
            is_server = re.fullmatch(self.variables, key) or _PROXY.fullmatch(key)
        else:
            is_server = _SERVER.search(name)
        if is_server:
            address = _REFERENCE.sub(self._referred_to, value)
            yield from filter(None, [_origin(address, is_ollama=key.startswith("OLLAMA"))])
        elif _CHOICE_OF_MODEL.search(key):
            yield from (url for word, url in _DEFAULT_PORTS.items() if re.match(word, value))
        elif _MORE_SETTINGS.fullmatch(name.removeprefix("env.")):
            yield from self._in_more_settings(value)

    def _in_more_settings(self, value: str) -> Iterator[str]:
        """Read a value that is JSON, `NAME=VALUE`, or the path of a file."""
        if value.lstrip().startswith("{"):
            yield from self._in_settings(jsonc_object(value))
        elif assignment := re.fullmatch(r"([\w.-]+) *= *(.*)", value, re.DOTALL):
            name, value = assignment.groups()
            # The value may be an inline table of TOML.
            table = dict(re.findall(r"""(\w+)["']? *= *["']([^"']*)""", value))
            yield from self._in_tree(name, table or value.strip("\"'"))
        else:
            root = Path.home() if value.startswith("~/") else self.checkout or Path("/")
            path = root / value.removeprefix("~/")
            for file in path.glob("opencode.json*") if os.path.isdir(path) else [path]:  # noqa: PTH112
                yield from self.in_file(file)

    def _referred_to(self, reference: re.Match[str]) -> str:
        return self.env.get(reference[1] or reference[2]) or reference[3] or ""


def _origin(address: str, *, is_ollama: bool = False) -> str | None:
    """Return a URL's scheme, host and port. As for Ollama and proxies, it may lack the scheme."""
    scheme, _, rest = address.strip().rpartition("://")
    with suppress(ValueError):
        parts = urlsplit(f"//{rest}")
        port = parts.port or (11434 if is_ollama and not scheme else None)
        # A server's address for listening everywhere is also given to its clients.
        host = parts.hostname if parts.hostname not in (None, "0.0.0.0", "::") else "localhost"
        if parts.netloc:
            host = f"[{host}]" if ":" in str(host) else host
            return f"{scheme or 'http'}://{host}{f':{port}' if port else ''}"
    return None
