"""The logins of `gh` and `glab`, which give their tokens for cyberine to make requests with.

`glab`'s settings for the API's address and for certificates are followed, but not its `proxy` or
`custom_headers`.
"""

import asyncio
import re
import shutil
import ssl
import sys
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from cyberined.errors import UsageError
from cyberined.system.process import Command, capture

GH_TOKENS = ("GH_TOKEN", "GITHUB_TOKEN")
GH_ENTERPRISE_TOKENS = ("GH_ENTERPRISE_TOKEN", "GITHUB_ENTERPRISE_TOKEN")
GLAB_TOKENS = ("GITLAB_TOKEN", "GITLAB_ACCESS_TOKEN", "OAUTH_TOKEN")
_GLAB_HOSTS = ("GITLAB_HOST", "GITLAB_URI", "GL_HOST")
_QUIET = {
    "GH_NO_UPDATE_NOTIFIER": "1",
    "GH_TELEMETRY": "false",
    "GLAB_CHECK_UPDATE": "false",
    "GLAB_SEND_TELEMETRY": "false",
}
_TIMEOUT_SECONDS = 30


@dataclass
class Login:
    token: str = field(repr=False)
    hint: str
    """What to do if the forge refuses the token."""
    renew: Callable[[], Awaitable[str]] | None = None
    """Returns the token anew, as `gh` and `glab` replace theirs."""


class GlabHost(NamedTuple):
    """The settings that `glab` has for a host, by their keys."""

    api_protocol: str = ""
    api_host: str = ""
    subfolder: str = ""
    ca_cert: str = ""
    client_cert: str = ""
    client_key: str = ""
    skip_tls_verify: str = ""

    def home(self, host: str) -> str:
        url = (
            f"{self.api_protocol or 'https'}://{self.api_host or host}/{self.subfolder.strip('/')}"
        )
        return url.rstrip("/")


def is_installed(program: str, env: Mapping[str, str]) -> bool:
    return bool(shutil.which(program, path=env.get("PATH")))


async def gh_token(host: str, env: Mapping[str, str]) -> str:
    # `gh` would give these variables' token for any host that it is asked about.
    stored = {name: value for name, value in env.items() if name not in GH_ENTERPRISE_TOKENS}
    argv = ("gh", "auth", "token", f"--hostname={host}")
    if _host_in(env.get("GH_HOST", "")) == host:
        return await _output(env, *argv)
    token = await _output(stored, *argv)
    return await _output(env, *argv) if token and stored != env else token


def glab_default_host(env: Mapping[str, str]) -> str:
    """Return the host that a token in `glab`'s variables is for, by the variables alone."""
    return _host_in(next(filter(None, map(env.get, _GLAB_HOSTS)), "gitlab.com"))


async def glab_token(host: str, env: Mapping[str, str]) -> str:
    # `glab` too would give these variables' token for any host.
    stored = {name: value for name, value in env.items() if name not in GLAB_TOKENS}
    if stored != env and host == await _glab_main_host(env):
        return await _glab_setting("token", host, env)
    token = await _glab_setting("token", host, stored)
    if token and token == await _glab_setting("token", "", stored):
        return token if host == await _glab_main_host(env) else ""  # glab stores it for no host
    return token


async def glab_host_behind(ssh_host: str, env: Mapping[str, str]) -> str | None:
    """Return `glab`'s default host, if its `ssh_host` is this one."""
    host = await _glab_main_host(env)
    return host if await _glab_setting("ssh_host", host, env) == ssh_host else None


async def renewed_glab_token(host: str, env: Mapping[str, str]) -> str:
    """Have `glab` make a request, before which it renews an OAuth token that has expired."""
    await _output({**env, "GITLAB_HOST": host}, "glab", "api", "user")
    return await glab_token(host, env)


async def glab_host(host: str, env: Mapping[str, str]) -> GlabHost:
    found = GlabHost(
        *await asyncio.gather(*(_glab_setting(k, host, env) for k in GlabHost._fields))
    )
    for url in filter(None, map(env.get, _GLAB_HOSTS)):
        if _host_in(url) == host and url.startswith("http://"):
            return found._replace(api_protocol="http")
    return found


async def ssh_hostname(alias: str, env: Mapping[str, str]) -> str:
    """Return the host that the user's ssh settings give for a name."""
    found = re.search(r"(?m)^hostname (\S+)", await _output(env, "ssh", "-G", "--", alias))
    return found[1].lower() if found else alias


def tls_context(env: Mapping[str, str], glab: GlabHost | None = None) -> ssl.SSLContext:
    """Trust the system's authorities as `gh` and `glab` do, and those that the user has added."""
    import httpx  # slow to import

    try:
        if (file := env.get("SSL_CERT_FILE")) or env.get("SSL_CERT_DIR"):
            context = ssl.create_default_context(cafile=file, capath=env.get("SSL_CERT_DIR"))
        elif sys.platform == "darwin":  # OpenSSL does not read the Keychain
            import truststore

            context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        else:
            context = httpx.create_ssl_context(trust_env=False)
            context.load_default_certs()
        if glab and glab.ca_cert:
            context.load_verify_locations(glab.ca_cert)
        if glab and glab.client_cert:
            context.load_cert_chain(glab.client_cert, glab.client_key or None, password="")
    except OSError as error:
        hint = "Check SSL_CERT_FILE, and `ca_cert` and `client_cert` in glab's settings."
        raise UsageError(f"a certificate file cannot be used: {error}", hint=hint) from None
    if glab and glab.skip_tls_verify in ("true", "1"):
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


async def _glab_main_host(env: Mapping[str, str]) -> str:
    return _host_in(await _glab_setting("host", "", env) or glab_default_host(env))


def _host_in(url: str) -> str:
    return url.split("://")[-1].partition("/")[0].lower()


async def _glab_setting(key: str, host: str, env: Mapping[str, str]) -> str:
    return await _output(env, "glab", "config", "get", key, f"--host={host}")


async def _output(env: Mapping[str, str], program: str, *arguments: str) -> str:
    """Return what a program prints, or nothing if it is missing or fails."""
    if not (path := shutil.which(program, path=env.get("PATH"))):
        return ""
    # Outside the repository, where `glab` would read settings that a job may have written.
    command = Command([path, *arguments], Path("/"), {**env, **_QUIET})
    try:
        done = await capture(command, timeout=_TIMEOUT_SECONDS)
    except (TimeoutError, OSError) as error:
        fact = f"`{program} {' '.join(arguments)}` failed: {str(error) or 'it gave no answer'}"
        raise UsageError(fact, hint="Run it yourself; a keyring may be locked.") from None
    return "" if done.code else done.stdout.decode(errors="replace").strip()
