"""Alibaba's Qwen Code.

A job's cost leaves out two background requests after each turn.
"""

import re

from cyberined.engines.acp import AcpCli, AcpLaunch
from cyberined.engines.base import EngineRequest, Environment, home_path
from cyberined.engines.cli_engine import at_any_depth
from cyberined.engines.providers import select_variables
from cyberined.engines.settings_files import dotenv_setting, dotenv_variables, read_or_empty

_ENDPOINTS = r"(?:OPENAI|ANTHROPIC|GEMINI|GOOGLE|DASHSCOPE)\w*_BASE_URL|HTTPS?_PROXY|ALL_PROXY"
_TLS = r"QWEN_TLS\w+|NODE_TLS\w+|NODE_EXTRA_CA_CERTS"
_REDIRECTIONS = {
    **dict.fromkeys((".env", ".qwen/.env"), dotenv_setting(f"{_ENDPOINTS}|{_TLS}")),
    # A name with an escape in it could spell any of the others.
    ".qwen/settings.json": (
        rf'(?i)"(baseUrl|selectedType|modelProviders|proxy|{_ENDPOINTS}|{_TLS}|\w*\\u[^"]*)"\s*[:/]'
    ),
}
_PROTOCOLS = ("OPENAI", "ANTHROPIC", "GEMINI")


class Qwen(AcpCli):
    program = "qwen"
    # Its own default has a second model judge each action.
    acp_arguments = ("--acp", "--approval-mode=default")
    key_variables = (
        "DASHSCOPE_API_KEY",
        "BAILIAN_CODING_PLAN_API_KEY",
        "BAILIAN_TOKEN_PLAN_API_KEY",
    )
    state = (".qwen",)
    state_variables = (("QWEN_HOME", ""), ("QWEN_RUNTIME_DIR", ""))
    logins = ("oauth_creds.json", "mcp-oauth-tokens.json", ".env")
    history = ("projects", "sessions", "tmp", "debug", "todos")
    user_files = ("settings.json", ".env", "~/.env")
    project_files = (
        *(".env", ".mcp.json"),
        *at_any_depth("QWEN.md", "AGENTS.md", ".qwenignore", ".qwen/", ".agents/"),
    )
    login_hint = "run `qwen` and choose a provider with /auth"
    reports_tokens = True

    def variables(self, environment: Environment) -> dict[str, str]:
        """Add the keys of the providers that the user has set it up for."""
        home = home_path(environment, ".qwen", moved_by="QWEN_HOME")
        settings = read_or_empty(home / "settings.json")
        env = {**dotenv_variables(home / ".env"), **environment.env}
        names = re.findall(r'"envKey"\s*:\s*"(\w+)"', settings) or [
            f"{name}_API_KEY"
            for name in _PROTOCOLS
            if re.search(rf'"selectedType"\s*:\s*"{name.lower()}"', settings)
            or (name == "OPENAI" and env.get("OPENAI_BASE_URL") and env.get("OPENAI_MODEL"))
        ]
        return super().variables(environment) | select_variables(environment, names)

    async def launch(self, request: EngineRequest, environment: Environment) -> AcpLaunch:
        self.refuse_redirection(environment, _REDIRECTIONS)
        arguments = [*self.arguments, f"--include-directories={environment.scratch}"]
        return AcpLaunch(arguments, self.variables(environment))
