"""Model providers: their key variables, their cloud logins, and their endpoints for `api:`.

Each credential reaches only the engine that needs it.
"""

import re
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar
from urllib.parse import urlsplit

from cyberined.engines.base import Environment, home_path, user_path
from cyberined.errors import UsageError, suggest
from cyberined.model.settings import Provider, UserOnlySettings

T = TypeVar("T")

# By provider, as the CLIs name them.
_KEYS_BY_PROVIDERS = {
    "alibaba dashscope": "DASHSCOPE_API_KEY",
    "amazon-bedrock bedrock mantle": "AWS_BEARER_TOKEN_BEDROCK",
    "anthropic": "ANTHROPIC_API_KEY",
    "anthropicAws": "ANTHROPIC_AWS_API_KEY",
    "azure": "AZURE_API_KEY AZURE_OPENAI_API_KEY AZURE_AD_TOKEN AZURE_OPENAI_AD_TOKEN",
    "azure_ai": "AZURE_AI_API_KEY",
    "azure-cognitive-services": "AZURE_COGNITIVE_SERVICES_API_KEY",
    "cerebras": "CEREBRAS_API_KEY",
    "cohere cohere_chat": "COHERE_API_KEY",
    "deepinfra": "DEEPINFRA_API_KEY",
    "deepseek": "DEEPSEEK_API_KEY",
    "fireworks-ai fireworks_ai": "FIREWORKS_API_KEY FIREWORKS_AI_API_KEY",
    "foundry": "ANTHROPIC_FOUNDRY_API_KEY ANTHROPIC_FOUNDRY_AUTH_TOKEN",
    "gemini google": "GEMINI_API_KEY GOOGLE_API_KEY GOOGLE_GENERATIVE_AI_API_KEY",
    "google-vertex": "GOOGLE_VERTEX_API_KEY",
    "groq": "GROQ_API_KEY",
    "kimi-code-plan": "KIMI_API_KEY",
    "minimax": "MINIMAX_API_KEY",
    "mistral": "MISTRAL_API_KEY",
    "moonshot moonshotai": "MOONSHOT_API_KEY",
    "nebius": "NEBIUS_API_KEY",
    "ollama-cloud ollama ollama_chat": "OLLAMA_API_KEY",
    "openai": "OPENAI_API_KEY",
    "opencode": "OPENCODE_API_KEY",
    "openrouter": "OPENROUTER_API_KEY",
    "perplexity": "PERPLEXITY_API_KEY PERPLEXITYAI_API_KEY",
    "siliconflow": "SILICONFLOW_API_KEY SILICONFLOW_CN_API_KEY",
    "together_ai togetherai": "TOGETHER_API_KEY TOGETHERAI_API_KEY",
    "vercel": "AI_GATEWAY_API_KEY",
    "vertex-ai": "GOOGLE_API_KEY",
    "xai": "XAI_API_KEY",
    "xiaomi": "XIAOMI_API_KEY",
    "zai zhipuai": "ZHIPU_API_KEY ZAI_API_KEY",
}
# Tokens that also have other uses. They are not model keys, so `pass_env` may give them to a check.
_GENERAL_TOKENS = {
    "cloudflare": ("CLOUDFLARE_API_KEY", "CLOUDFLARE_API_TOKEN"),
    "databricks": ("DATABRICKS_API_KEY", "DATABRICKS_TOKEN"),
    "github": ("GITHUB_API_KEY", "GITHUB_TOKEN"),
    "gitlab": ("GITLAB_TOKEN",),
    "huggingface": ("HUGGINGFACE_API_KEY", "HF_TOKEN"),
}
_KEY_IS_OPTIONAL = re.compile(r"(amazon-)?bedrock|azure|(google-)?vertex|ollama(_chat)?$|opencode$")
_VARIABLES_OF = {
    provider: tuple(variables.split())
    for providers, variables in _KEYS_BY_PROVIDERS.items()
    for provider in providers.split()
}
_KEY_VARIABLES = frozenset(
    {
        *("AIDER_ANTHROPIC_API_KEY", "AIDER_API_KEY", "AIDER_OPENAI_API_KEY"),
        *("ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_CUSTOM_HEADERS", "ANTHROPIC_IDENTITY_TOKEN"),
        *("CLAUDE_CODE_OAUTH_TOKEN", "CODEX_ACCESS_TOKEN", "CODEX_API_KEY"),
        "GEMINI_CLI_CUSTOM_HEADERS",
        *("COPILOT_GITHUB_TOKEN", "COPILOT_PROVIDER_API_KEY", "COPILOT_PROVIDER_BEARER_TOKEN"),
        *("COPILOT_PROVIDER_HEADERS", "CURSOR_API_KEY", "CURSOR_AUTH_TOKEN"),
        *("BAILIAN_CODING_PLAN_API_KEY", "BAILIAN_TOKEN_PLAN_API_KEY"),
    }
).union(*_VARIABLES_OF.values())
_VENDORS = {name.removesuffix("_API_KEY") for name in _KEY_VARIABLES if name.endswith("_API_KEY")}
ENDPOINT_VARIABLES = (
    rf"(AIDER_)?({'|'.join(sorted(_VENDORS))}|GOOGLE_GEMINI|GOOGLE_VERTEX|LM_?STUDIO|LITELLM(_PROXY)?"
    r"|(HOSTED_)?VLLM|LLM|OPENAI_LIKE)_(BASE_URL|API_BASE|HOST|ENDPOINT)"
    r"|AWS_ENDPOINT_URL_BEDROCK\w*|AWS_BEDROCK_RUNTIME_ENDPOINT"
)
"""A pattern for the well-known variables that name a model's server."""


def model_keys(env: Mapping[str, str], user_only: UserOnlySettings) -> dict[str, str]:
    """Return the variables of `env` that hold a model's or Temporal's key."""
    configured = {provider.api_key_env for provider in user_only.providers.values()}
    if user_only.temporal:  # its key would let an agent send steps to any worker
        configured.add(user_only.temporal.api_key_env)
    return {name: key for name, key in env.items() if key and name in _KEY_VARIABLES | configured}


def lookup_provider(table: Mapping[str, T], provider: str) -> T | None:
    """Find a provider's entry. `zai-coding-plan` shares that of `zai`."""
    while provider and provider not in table:
        provider = re.sub(r"[-_]?[^-_]*\Z", "", provider)
    return table.get(provider)


def key_variables(provider: str) -> tuple[str, ...]:
    """Return the variables that are known to hold a provider's key."""
    return lookup_provider(_VARIABLES_OF | _GENERAL_TOKENS, provider) or ()


def conventional_key_variable(provider: str) -> str:
    """Name the variable as opencode and aider do for most providers: NVIDIA_API_KEY."""
    return f"{provider.upper().replace('-', '_')}_API_KEY"


def needs_key(provider: str) -> bool:
    return bool(lookup_provider(_VARIABLES_OF, provider)) and not _KEY_IS_OPTIONAL.match(provider)


def select_variables(environment: Environment, variables: Iterable[str]) -> dict[str, str]:
    """Return the value of each of `variables` that is set, even if it is a credential."""
    available = {**environment.keys, **environment.env}
    return {name: available[name] for name in variables if available.get(name)}


@dataclass(frozen=True)
class Cloud:
    """The variables and files in which a cloud's SDKs look for credentials."""

    variables: tuple[str, ...]
    directory: str
    """Its configuration directory, relative to HOME."""
    path_variables: tuple[str, ...]
    """The variables that name further files or directories."""

    def grant(
        self, environment: Environment, configured: Mapping[str, str] | None = None
    ) -> dict[str, str]:
        """Expose the credential files, and return the credential variables.

        `configured` holds the variables that the user's own settings for the CLI set.
        """
        environments = (environment.env, environment.keys, configured or {})
        named = [env[name] for env in environments for name in self.path_variables if env.get(name)]
        # A variable may hold the credentials themselves, as JSON, instead of a path.
        paths = [user_path(environment, name) for name in named if not name.startswith("{")]
        environment.expose(*dict.fromkeys([home_path(environment, self.directory), *paths]))
        return select_variables(environment, [*self.variables, *self.path_variables])


AWS = Cloud(
    variables=(
        "AWS_ACCESS_KEY_ID",
        "AWS_SECRET_ACCESS_KEY",
        "AWS_SESSION_TOKEN",
        "AWS_CONTAINER_AUTHORIZATION_TOKEN",
        "AWS_CONTAINER_CREDENTIALS_FULL_URI",
        "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    ),
    directory=".aws",
    path_variables=(
        "AWS_CONFIG_FILE",
        "AWS_SHARED_CREDENTIALS_FILE",
        "AWS_WEB_IDENTITY_TOKEN_FILE",
        "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
    ),
)
GOOGLE = Cloud(
    variables=("CLOUDSDK_AUTH_ACCESS_TOKEN",),
    directory=".config/gcloud",
    path_variables=("CLOUDSDK_CONFIG", "GOOGLE_APPLICATION_CREDENTIALS", "VERTEXAI_CREDENTIALS"),
)
AZURE = Cloud(
    variables=(
        "AZURE_CLIENT_SECRET",
        "AZURE_CLIENT_CERTIFICATE_PASSWORD",
        "AZURE_PASSWORD",
        "AZURE_CREDENTIAL",
        "AZURE_TOKEN_CREDENTIALS",
    ),
    directory=".azure",
    path_variables=(
        "AZURE_CONFIG_DIR",
        "AZURE_CLIENT_CERTIFICATE_PATH",
        "AZURE_FEDERATED_TOKEN_FILE",
    ),
)
CLOUD_OF_PROGRAM = {"aws": AWS, "gcloud": GOOGLE, "az": AZURE}

# By provider, as the CLIs name them.
_CLOUDS = {
    **dict.fromkeys(("amazon-bedrock", "bedrock", "mantle", "anthropicAws", "sagemaker"), AWS),
    **dict.fromkeys(("google-vertex", "vertex", "anthropicGoogleCloud"), GOOGLE),
    **dict.fromkeys(("azure", "foundry"), AZURE),
}


def cloud_of(provider: str) -> Cloud | None:
    return lookup_provider(_CLOUDS, provider)


def provider_credentials(
    environment: Environment, provider: str, configured: Mapping[str, str] | None = None
) -> dict[str, str]:
    """Return the provider's API key. Without one, grant the login of the provider's cloud.

    The key wins in every CLI, and a cloud's login opens far more than its models.
    """
    variables = key_variables(provider) or (conventional_key_variable(provider),)
    keys, cloud = select_variables(environment, variables), cloud_of(provider)
    if keys or not cloud or any(map((configured or {}).get, variables)):
        return keys
    return cloud.grant(environment, configured)


BUILT_IN_PROVIDERS = {
    "deepseek": Provider(
        base_url="https://api.deepseek.com", api_key_env="DEEPSEEK_API_KEY", model="deepseek-flash"
    ),
    "openrouter": Provider(
        base_url="https://openrouter.ai/api/v1",
        api_key_env="OPENROUTER_API_KEY",
        model="deepseek/deepseek-v4.1-flash",
    ),
}


@dataclass(frozen=True)
class Endpoint:
    """The server and the model that an `api:` engine calls."""

    provider: str
    base_url: str
    model: str
    key_variable: str | None = None
    """`None` for a server that asks for no key."""
    extra_body: Mapping[str, object] | None = None
    """Further fields for each request. They cannot replace a field that cyberine sends.

    OpenAI's gpt-5.6, for one, takes tools on this API only with `reasoning_effort = "none"`.
    """


def endpoint_for(spec: str, user_only: UserOnlySettings) -> Endpoint:
    """Parse `PROVIDER/MODEL`, where the model may contain slashes, or `PROVIDER` alone."""
    name, _, model = (part.strip() for part in spec.partition("/"))
    name = name.lower()
    providers = _providers(user_only)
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
    if not _has_valid_host(provider.base_url):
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
    url, key_variable = provider.base_url.rstrip("/"), provider.api_key_env or None
    return Endpoint(name, url, chosen, key_variable, provider.extra_body)


def available_providers(user_only: UserOnlySettings, keys: Container[str]) -> list[str]:
    """Return the providers whose key is set, or that need none."""
    return [
        name
        for name, provider in _providers(user_only).items()
        if provider.base_url and (not provider.api_key_env or provider.api_key_env in keys)
    ]


def _providers(user_only: UserOnlySettings) -> dict[str, Provider]:
    providers = dict(BUILT_IN_PROVIDERS)
    for name, provider in user_only.providers.items():
        overrides = provider.model_dump(exclude_none=True)
        providers[name] = providers.get(name, Provider()).model_copy(update=overrides)
    return providers


def _has_valid_host(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
