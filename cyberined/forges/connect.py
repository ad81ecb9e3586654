"""Finding the forge behind a git remote, and the login for it."""

from collections.abc import Mapping
from functools import partial
from urllib.parse import urlsplit

from cyberined.errors import UsageError
from cyberined.forges import logins
from cyberined.forges.base import Forge
from cyberined.forges.logins import Login
from cyberined.forges.remotes import Remote, parse_remote
from cyberined.model.settings import ForgeSettings

_PUBLIC = {"github.com": "github", "gitlab.com": "gitlab"}
_OTHER_NAMES = {
    **dict.fromkeys(("ssh.github.com", "www.github.com"), "github.com"),
    **dict.fromkeys(("altssh.gitlab.com", "www.gitlab.com"), "gitlab.com"),
}
_TOKEN_VARIABLES: dict[str, tuple[str, ...]] = {
    "github": logins.GH_TOKENS,
    "gitlab": logins.GLAB_TOKENS[:2],
    "gitea": ("GITEA_TOKEN", "FORGEJO_TOKEN"),
    "forgejo": ("FORGEJO_TOKEN", "GITEA_TOKEN"),
}
_PROBES = {"gitea": "api/v1/version", "gitlab": "api/v4/version", "github": "api/v3/meta"}
_PROGRAMS = {"github": "gh", "gitlab": "glab"}
_IN_SETTINGS = "under [forge] in your own cyberine.toml"


def project_of(remote_url: str, forge_url: str | None = None) -> str:
    """Return the project's path. `forge_url` tells a forge's own sub-path from a group."""
    return parse_remote(remote_url).project(forge_url)


async def connect(remote_url: str, settings: ForgeSettings, env: Mapping[str, str]) -> Forge:
    """Return the remote's project, without asking the forge whether it accepts the login."""
    remote = parse_remote(remote_url)
    own_host = _host_of(settings.url) if settings.url else None
    names = [remote.host]
    if not remote.is_http and remote.host not in (own_host, *_PUBLIC):
        names.append(await logins.ssh_hostname(remote.host, env))
    names = list(dict.fromkeys(_OTHER_NAMES.get(name, name) for name in names))
    if settings.url and own_host in names:
        return await _by_settings(remote, settings.url.rstrip("/"), settings, env)
    if names[-1] in _PUBLIC:
        # Settings that are for another forge say nothing about this one.
        own = not settings.url and settings.kind in (None, _PUBLIC[names[-1]])
        home = f"https://{names[-1]}"
        return await _by_settings(remote, home, settings if own else ForgeSettings(), env)
    hosts = [remote._replace(host=name).web_host for name in names]
    for host in hosts:
        for kind in sorted(_PROGRAMS, key=lambda kind: kind not in host):
            if forge := await _by_program(kind, host, remote, None, env):
                return forge
    host = hosts[-1]
    behind = None if remote.is_http else await logins.glab_host_behind(host, env)
    if behind and (forge := await _by_program("gitlab", behind, remote, None, env)):
        return forge
    kinds = [kind for kind in _PROGRAMS if kind in host] or list(_PROGRAMS)
    commands = " or ".join(_login_command(kind, host, env) for kind in kinds)
    raise UsageError(
        f"there is no login for {host}"
        + (f", as `url` under [forge] is for {own_host}" if own_host else ""),
        hint=f'Run {commands}. Or, as Gitea and Forgejo need, set `url = "https://{host}"` and '
        f"`token_env` {_IN_SETTINGS}.",
    )


async def _by_settings(
    remote: Remote, home: str, settings: ForgeSettings, env: Mapping[str, str]
) -> Forge:
    """Connect to the forge that the settings' token and kind are meant for."""
    host = urlsplit(home).netloc.lower()
    if settings.token_env and not env.get(settings.token_env, "").strip():
        raise UsageError(
            f"{settings.token_env}, which `token_env` under [forge] names, is not set",
            hint=f"Set it to a token for {host}, where cyberine and its daemon start.",
        )
    kind = _PUBLIC.get(host) or settings.kind or await _find_kind(home, env)
    if not settings.token_env and (forge := await _by_program(kind, host, remote, home, env)):
        return forge
    variables = _TOKEN_VARIABLES[kind]
    if kind == "github" and not _is_github_cloud(host):
        variables = logins.GH_ENTERPRISE_TOKENS
    elif kind == "gitlab" and logins.glab_default_host(env) != host:
        variables = ()
    name = settings.token_env or next((name for name in variables if env.get(name)), None)
    if name is None:
        run = f"Run {_login_command(kind, host, env)}, or p" if kind in _PROGRAMS else "P"
        usual = f"{variables[0]}, or in " if variables else ""
        hint = f"{run}ut a token in {usual}a variable that `token_env` names {_IN_SETTINGS}."
        raise UsageError(f"there is no login for {host}", hint=hint)
    token = env[name].strip()
    if not (token.isascii() and token.isprintable()):
        raise UsageError(f"{name} has characters that no token has", hint="Set it again.")
    login = Login(token, f"Put a valid token for {host} in {name}.")
    return _client(kind, home, remote, login, env)


async def _by_program(
    kind: str, host: str, remote: Remote, home: str | None, env: Mapping[str, str]
) -> Forge | None:
    """Connect with the login of `gh` or `glab`, if it has one for the host."""
    hint = f"Run {_login_command(kind, host, env)}." if kind in _PROGRAMS else ""
    if kind == "github" and (token := await logins.gh_token(host, env)):
        login = Login(token, hint, partial(logins.gh_token, host, env))
        return _client(kind, home or f"https://{host}", remote, login, env)
    if kind == "gitlab" and (token := await logins.glab_token(host, env)):
        login = Login(token, hint, partial(logins.renewed_glab_token, host, env))
        glab = await logins.glab_host(host, env)
        return _client(kind, home or glab.home(host), remote, login, env, glab)
    return None


def _client(
    kind: str,
    home: str,
    remote: Remote,
    login: Login,
    env: Mapping[str, str],
    glab: logins.GlabHost | None = None,
) -> Forge:
    # Imported here because httpx is slow to load.
    from cyberined.forges import gitea, github, gitlab
    from cyberined.forges.rest import RestClient

    tls = logins.tls_context(env, glab)
    if kind == "gitlab":
        return gitlab.GitLab(RestClient(f"{home}/api/v4", login, tls), remote.project(home))
    project = "/".join(remote.path.split("/")[-2:])
    if kind == "github":
        host = _host_of(home)
        if _is_github_cloud(host):
            pace = github.REQUESTS_PER_MINUTE
            api = RestClient(f"https://api.{host}", login, tls, github.HEADERS, pace)
        else:
            api = RestClient(f"{home}/api/v3", login, tls, github.HEADERS)
        return github.GitHub(api, project)
    return gitea.Gitea(RestClient(f"{home}/api/v1", login, tls), project)


async def _find_kind(home: str, env: Mapping[str, str]) -> str:
    """Ask the forge, without a token, which API it has."""
    from cyberined.forges.rest import RestClient

    if _is_github_cloud(_host_of(home)):
        return "github"
    api = RestClient(home, Login("", ""), logins.tls_context(env))
    for kind, path in _PROBES.items():
        if await api.answers(path):
            return kind
    raise UsageError(
        f"{_host_of(home)} does not say which kind of forge it is",
        hint=f"Check `url`, and set `kind` to github, gitlab, gitea or forgejo {_IN_SETTINGS}.",
    )


def _host_of(url: str) -> str:
    try:
        parts = urlsplit(url)
    except ValueError:
        parts = None
    if not parts or not parts.hostname or "@" in parts.netloc:
        hint = "Set it to one like https://HOST, and name the token's variable in `token_env`."
        raise UsageError("`url` under [forge] is not the plain URL of a home page", hint=hint)
    return parts.hostname


def _is_github_cloud(host: str) -> bool:
    return host == "github.com" or host.endswith(".ghe.com")


def _login_command(kind: str, host: str, env: Mapping[str, str]) -> str:
    program = _PROGRAMS[kind]
    missing = "" if logins.is_installed(program, env) else f" (install {program} first)"
    return f"`{program} auth login --hostname {host}`{missing}"
