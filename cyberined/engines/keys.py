"""Which variables hold model keys, so that each reaches only the engine that needs it."""

import re
from collections.abc import Mapping
from typing import TypeVar

from cyberined.model.settings import UserOnlySettings

T = TypeVar("T")

# By provider, as the CLIs name them.
_PROVIDERS = {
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
# These also serve other ends, so they are no model keys: `pass_env` may give them to a check.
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
    for providers, variables in _PROVIDERS.items()
    for provider in providers.split()
}
_KEY_VARIABLES = frozenset(
    {
        *("AIDER_ANTHROPIC_API_KEY", "AIDER_API_KEY", "AIDER_OPENAI_API_KEY"),
        *("ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_CUSTOM_HEADERS", "ANTHROPIC_IDENTITY_TOKEN"),
        *("CLAUDE_CODE_OAUTH_TOKEN", "CODEX_ACCESS_TOKEN", "CODEX_API_KEY"),
        "GEMINI_CLI_CUSTOM_HEADERS",
    }
).union(*_VARIABLES_OF.values())


def model_keys(env: Mapping[str, str], trust: UserOnlySettings) -> dict[str, str]:
    configured = {provider.api_key_env for provider in trust.providers.values()}
    if trust.temporal:  # whose key would let an agent give orders to any worker
        configured.add(trust.temporal.api_key_env)
    return {name: key for name, key in env.items() if key and name in _KEY_VARIABLES | configured}


def lookup_provider(table: Mapping[str, T], provider: str) -> T | None:
    """Find a provider's entry. `zai-coding-plan` shares that of `zai`."""
    while provider and provider not in table:
        provider = re.sub(r"[-_]?[^-_]*\Z", "", provider)
    return table.get(provider)


def key_variables(provider: str) -> tuple[str, ...]:
    """The variables that are known to hold a provider's key."""
    return lookup_provider(_VARIABLES_OF | _GENERAL_TOKENS, provider) or ()


def conventional_key_variable(provider: str) -> str:
    """Name the variable as opencode and aider do for most providers: NVIDIA_API_KEY."""
    return f"{provider.upper().replace('-', '_')}_API_KEY"


def needs_key(provider: str) -> bool:
    return bool(lookup_provider(_VARIABLES_OF, provider)) and not _KEY_IS_OPTIONAL.match(provider)
