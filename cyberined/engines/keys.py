"""Which variables hold model keys, so that each reaches only the engine that needs it."""

from collections.abc import Mapping

from cyberined.model.trust import Trust

# By provider, as opencode and aider name them. Tokens that also serve other ends, such as
# GITHUB_TOKEN, HF_TOKEN and AWS_SECRET_ACCESS_KEY, are left out: a build may need them.
_PROVIDERS = {
    "alibaba dashscope": "DASHSCOPE_API_KEY",
    "amazon-bedrock bedrock": "AWS_BEARER_TOKEN_BEDROCK",
    "anthropic": "ANTHROPIC_API_KEY",
    "azure": "AZURE_API_KEY AZURE_OPENAI_API_KEY",
    "cerebras": "CEREBRAS_API_KEY",
    "cohere cohere_chat": "COHERE_API_KEY",
    "deepinfra": "DEEPINFRA_API_KEY",
    "deepseek": "DEEPSEEK_API_KEY",
    "fireworks-ai fireworks_ai": "FIREWORKS_API_KEY FIREWORKS_AI_API_KEY",
    "gemini google": "GEMINI_API_KEY GOOGLE_API_KEY GOOGLE_GENERATIVE_AI_API_KEY",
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
    "xai": "XAI_API_KEY",
    "xiaomi": "XIAOMI_API_KEY",
    "zai zhipuai": "ZHIPU_API_KEY ZAI_API_KEY",
}
_KEY_IS_OPTIONAL = frozenset({"amazon-bedrock", "bedrock", "ollama", "ollama_chat", "opencode"})
_VARIABLES_OF = {
    provider: tuple(variables.split())
    for providers, variables in _PROVIDERS.items()
    for provider in providers.split()
}
_KEY_VARIABLES = frozenset(
    {"ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN", "CODEX_API_KEY"}
).union(*_VARIABLES_OF.values())


def model_keys(env: Mapping[str, str], trust: Trust) -> dict[str, str]:
    configured = {provider.api_key_env for provider in trust.providers.values()}
    if trust.temporal:  # whose key would let an agent give orders to any worker
        configured.add(trust.temporal.api_key_env)
    return {name: key for name, key in env.items() if key and name in _KEY_VARIABLES | configured}


def key_variables(provider: str) -> tuple[str, ...]:
    """Where a provider's key is looked for. `zai-coding-plan` shares that of `zai`."""
    while provider and provider not in _VARIABLES_OF:
        provider = provider.rpartition("-")[0]
    return _VARIABLES_OF.get(provider, ())


def needs_key(provider: str) -> bool:
    return bool(key_variables(provider)) and provider not in _KEY_IS_OPTIONAL
