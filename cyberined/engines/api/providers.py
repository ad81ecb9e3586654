"""Which server and which model the text after `api:` names."""

from collections.abc import Container
from dataclasses import dataclass
from urllib.parse import urlsplit

from cyberined.errors import UsageError, suggest
from cyberined.model.settings import Provider, UserOnlySettings

BUILT_IN = {
    "deepseek": Provider(
        base_url="https://api.deepseek.com",
        api_key_env="DEEPSEEK_API_KEY",
        model="deepseek-flash",
    ),
    "openrouter": Provider(
        base_url="https://openrouter.ai/api/v1",
        api_key_env="OPENROUTER_API_KEY",
        model="deepseek/deepseek-v4.1-flash",
    ),
}


@dataclass(frozen=True)
class Endpoint:
    provider: str
    base_url: str
    model: str
    key_variable: str | None = None
    """`None` for a server that asks for no key."""


def endpoint_for(spec: str, trust: UserOnlySettings) -> Endpoint:
    """Read `PROVIDER/MODEL`, where the model may hold slashes, or `PROVIDER` alone."""
    name, _, model = (part.strip() for part in spec.partition("/"))
    name = name.lower()
    providers = _providers(trust)
    if name not in providers:
        raise UsageError(
            f"api:{spec} names no known provider",
            hint=f"{suggest(name, providers, kind='providers')} "
            "Add others under [providers] in your own cyberine.toml.",
        )
    provider = providers[name]
    table = f"[providers.{name}] in your own cyberine.toml"
    if not provider.base_url:
        raise UsageError(f"the provider '{name}' has no base_url", hint=f"Set it under {table}.")
    if not _names_a_server(provider.base_url):
        raise UsageError(
            f"the base_url of the provider '{name}' has a bad host or port",
            hint=f"Correct it under {table}.",
        )
    chosen = model or provider.model
    if not chosen:
        raise UsageError(
            f"api:{spec} names no model",
            hint=f"Write api:{name}/MODEL, or set model under {table}.",
        )
    return Endpoint(name, provider.base_url.rstrip("/"), chosen, provider.api_key_env or None)


def providers_at_hand(trust: UserOnlySettings, keys: Container[str]) -> list[str]:
    """Those whose key is set, or that ask for none."""
    return [
        name
        for name, provider in _providers(trust).items()
        if provider.base_url and (not provider.api_key_env or provider.api_key_env in keys)
    ]


def _providers(trust: UserOnlySettings) -> dict[str, Provider]:
    return BUILT_IN | {
        name: BUILT_IN.get(name, Provider()).model_copy(update=own.model_dump(exclude_none=True))
        for name, own in trust.providers.items()
    }


def _names_a_server(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
