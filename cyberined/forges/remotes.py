"""Reading a host and a project from the URL of a git remote."""

import re
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from cyberined.errors import UsageError

_SCP_STYLE = re.compile(r"(?:[^/]*@)?(\[[^/\]]+\]|[^/:@]+):(?!:)(.*)")


class Remote(NamedTuple):
    is_http: bool
    host: str
    port: int | None
    path: str

    @property
    def web_host(self) -> str:
        """The host with the port of its web server, as far as the URL says."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{host}:{self.port}" if self.is_http and self.port not in (None, 80, 443) else host

    def project(self, home: str | None = None) -> str:
        """Return the project's path, less the path of the forge's home page."""
        prefix = urlsplit(home or "").path.strip("/")
        inner = self.path.removeprefix(f"{prefix}/")
        return inner if self.is_http and "/" in inner else self.path


def parse_remote(url: str) -> Remote:
    remote = None
    if "://" in url:
        with suppress(ValueError):
            parts = urlsplit(url.strip())
            if parts.hostname and parts.scheme != "file":
                is_http = parts.scheme in ("http", "https")
                remote = Remote(is_http, parts.hostname, parts.port, unquote(parts.path))
    elif found := _SCP_STYLE.fullmatch(url.strip()):
        remote = Remote(False, found[1].strip("[]").lower(), None, found[2])
    names = remote.path.strip("/").removesuffix(".git").split("/") if remote else []
    if not remote or remote.host[0] == "-" or len(names) < 2 or {"", ".", ".."} & set(names):
        shown = re.sub(r"(?<=://).*@", "", url)
        raise UsageError(
            f"the remote's URL, {shown}, names no project on a forge",
            hint="Set it to one like https://HOST/OWNER/NAME.git with `git remote set-url`.",
        )
    return remote._replace(path="/".join(names))
