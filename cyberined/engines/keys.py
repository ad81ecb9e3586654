"""Which variables hold model keys, so that each reaches only the engine that needs it."""

from collections.abc import Mapping

from cyberined.model.settings import Trust

_KEY_VARIABLES = frozenset(
    {
        "ANTHROPIC_API_KEY",
        "ANTHROPIC_AUTH_TOKEN",
        "CLAUDE_CODE_OAUTH_TOKEN",
        "CODEX_API_KEY",
        "DEEPSEEK_API_KEY",
        "GEMINI_API_KEY",
        "GOOGLE_API_KEY",
        "OPENAI_API_KEY",
        "OPENROUTER_API_KEY",
    }
)


def model_keys(env: Mapping[str, str], trust: Trust) -> dict[str, str]:
    configured = {provider.api_key_env for provider in trust.providers.values()}
    return {name: key for name, key in env.items() if key and name in _KEY_VARIABLES | configured}
