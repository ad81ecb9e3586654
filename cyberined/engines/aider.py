"""aider, which has no tools: it applies the edits that it finds in the model's answer."""

import asyncio
import re
import shutil
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from cyberined.engines.base import EngineRequest, Environment, home_path
from cyberined.engines.cli_engine import AgentCli, Launch, escape_prompt, write_scratch
from cyberined.engines.failures import ReportedError
from cyberined.engines.prices import Tokens, usage_of
from cyberined.engines.providers import (
    cloud_of,
    key_variables,
    needs_key,
    provider_credentials,
    select_variables,
)
from cyberined.engines.settings_files import dotenv_setting, dotenv_variables, read_or_empty
from cyberined.engines.transcript import Transcript

_UNATTENDED = (
    "--yes-always",
    "--no-analytics",
    "--no-auto-commits",
    "--no-check-update",
    "--no-detect-urls",
    "--no-dirty-commits",
    "--no-fancy-input",
    "--no-gitignore",
    "--no-pretty",
    "--no-restore-chat-history",
    "--no-show-model-warnings",
    "--no-show-release-notes",
    "--no-stream",
    "--no-suggest-shell-commands",
    "--max-chat-history-tokens=100000000",  # or it pays for a summary that no one will read
)
_READ_ONLY_OPTIONS = ("--chat-mode=ask", "--dry-run")
_HISTORY = "aider-llm-history"
_MAP_CACHE = ".aider.tags.cache.v4"

_REDIRECTIONS = {
    ".env": dotenv_setting(
        r"AIDER_\w+|\w+_API_BASE|(?:OPENAI|ANTHROPIC)_BASE_URL|(?:HTTPS?|ALL)_PROXY"
    ),
    ".aider.conf.yml": (
        r"""(?:^|[{,])[ \t"'-]*(openai-api-base|set-env|env-file|alias|load|verify-ssl"""
        r"""|model-settings-file|(?:weak|editor)-model)["']?\s*:"""
    ),
    ".aider.model.settings.yml": r"\b(api_base|base_url|extra_params)\b",
}
# An application's own `.env` often sets these, which is harmless unless the model is in a cloud.
_CLOUD_REDIRECTIONS = {
    ".env": dotenv_setting(
        r"AWS_ENDPOINT_URL(?:_BEDROCK\w*|_STS)?|AWS_(?:BEDROCK_RUNTIME|STS)_ENDPOINT"
        r"|AWS_CONFIG_FILE|AZURE_AUTHORITY_HOST|AZURE_OPENAI_ENDPOINT"
    )
}
_PROVIDER_OF_BARE_NAME = {
    r"(?:\w+\.)?anthropic\.": "bedrock",
    r"claude|sonnet|opus|haiku": "anthropic",
    r"gpt|chatgpt|o\d|\d": "openai",
    r"deepseek|r1$": "deepseek",
    r"gemini|flash": "gemini",
    r"grok": "xai",
}

_ERROR = re.compile(r"litellm\.\w+: ")
_TOKENS = re.compile(r"Tokens: ([\d.]+k?) sent,.* ([\d.]+k?) received\.")
_COST = re.compile(r"(?:Tokens: .*)?Cost: \$([\d.]+) message")
_GAVE_UP = re.compile(r"Only \d+ reflections allowed, stopping\.$|Model .* has hit a token limit!$")


def _token_count(text: str) -> int:
    return round(float(text.removesuffix("k")) * (1000 if text.endswith("k") else 1))


class _Transcript(Transcript):
    _last_error = ""

    def on_stdout(self, line: str) -> None:
        line = line.rstrip()
        if _ERROR.match(line):
            self._last_error = line
        elif line.startswith("Retrying in ") and self._last_error:
            self.on_retry(ReportedError(self._last_error))
        elif line.startswith("Applied edit to "):
            self.on_tool_call("edit", {"path": line.removeprefix("Applied edit to ")})
        elif _GAVE_UP.match(line):
            self.error = ReportedError(line)
        if tokens := _TOKENS.match(line):
            self._last_error = ""
            self.add_usage(usage_of(Tokens(_token_count(tokens[1]), _token_count(tokens[2]))))
        if cost := _COST.match(line):
            self.add_usage(usage_of(Tokens(0, 0), cost_usd=float(cost[1])))

    def finish(self, exit_code: int) -> str:
        """Take the answer from its history, since stdout mixes that with aider's own remarks.

        All replies count: one that names a file makes aider add the file and ask once more.
        """
        in_reply = False
        for line in _lines(self._environment.scratch / _HISTORY):
            if line.startswith(("TO LLM ", "LLM RESPONSE ")):
                in_reply, self.finished = line.startswith("LLM"), False
            elif in_reply and line.startswith("ASSISTANT "):
                self.extend_answer(line.removeprefix("ASSISTANT "))
                self.finished = True
        if self._last_error and not self.finished:  # it exits 0 after a request has failed
            self.error = self.error or ReportedError(self._last_error)
        return super().finish(exit_code)


@dataclass(frozen=True)
class Aider(AgentCli):
    program = "aider"
    state = (".aider", ".aider.conf.yml")
    project_files = (".env", ".aider.conf.yml", ".aider.model.*", ".aiderignore")
    login_hint = "set the key of the model's provider"
    transcript = _Transcript

    async def probe(self, environment: Environment) -> None:
        await self.check_installed(environment)
        provider = _provider(self._model(environment))
        variables = key_variables(provider)
        if not needs_key(provider) or _keys(environment, provider):
            return
        user_files = (".env", ".aider/oauth-keys.env", ".aider.conf.yml")
        stored = "\n".join(read_or_empty(home_path(environment) / name) for name in user_files)
        key = rf"(?im)^[^#\n]*({'|'.join(variables)}|{provider}-api-key|\b{provider}=)"
        if not re.search(key, stored):
            raise self.login_error()

    async def work(self, request: EngineRequest, environment: Environment) -> str:
        async with _temporary_cache(environment.worktree / _MAP_CACHE):
            return await super().work(request, environment)

    async def launch(self, request: EngineRequest, environment: Environment) -> Launch:
        self.refuse_redirection(environment, _REDIRECTIONS)
        model = self._model(environment)
        if cloud_of(_provider(model)):
            self.refuse_redirection(environment, _CLOUD_REDIRECTIONS)
        # The model cannot open files, so it is shown those that the prompt refers to.
        mentioned = [path for path in environment.scratch.rglob("*") if str(path) in request.prompt]
        message = write_scratch(environment, "aider-message", escape_prompt(request.prompt))
        arguments = [
            *_UNATTENDED,
            *(_READ_ONLY_OPTIONS if request.read_only else ()),
            *(f"--read={path}" for path in sorted(mentioned) if path.is_file()),
            f"--model={model}",
            f"--message-file={message}",
            f"--llm-history-file={write_scratch(environment, _HISTORY, '')}",
            f"--chat-history-file={environment.scratch / 'aider-chat-history'}",
            f"--input-history-file={environment.scratch / 'aider-input-history'}",
            *self.args,
        ]
        # Where git has no identity, aider would write a made-up one into the repository's config.
        identity = "'user.name=aider' 'user.email=aider@localhost'"
        inherited = environment.env.get("GIT_CONFIG_PARAMETERS", "")
        env = {
            **_keys(environment, _provider(model)),
            "GIT_CONFIG_PARAMETERS": f"{identity} {inherited}",
            "BROWSER": "true",  # --yes-always also agrees to open every link in an error
            "COLUMNS": "10000",  # or it wraps its errors
        }
        return Launch(arguments, env)

    def _model(self, environment: Environment) -> str:
        settings = read_or_empty(home_path(environment) / ".aider.conf.yml")
        configured = re.findall(r"""(?m)^model:[ \t]*["']?([^\s"'#]+)""", settings)
        model = self.model or environment.env.get("AIDER_MODEL") or next(iter(configured), None)
        if not model:
            raise self.no_model_error()
        return model


def _provider(model: str) -> str:
    if "/" in model:
        return model.partition("/")[0]
    patterns = _PROVIDER_OF_BARE_NAME.items()
    return next((name for pattern, name in patterns if re.match(pattern, model)), "")


def _keys(environment: Environment, provider: str) -> dict[str, str]:
    keys = select_variables(environment, ["AIDER_API_KEY", f"AIDER_{provider.upper()}_API_KEY"])
    configured = dotenv_variables(home_path(environment, ".env"))
    return keys | provider_credentials(environment, provider, configured)


def _lines(path: Path) -> Iterator[str]:
    with path.open(encoding="utf-8", errors="replace") as file:
        yield from file


@asynccontextmanager
async def _temporary_cache(cache: Path) -> AsyncIterator[None]:
    """Hide aider's cache from git and remove it afterwards, as no option moves it."""
    try:
        cache.mkdir()
    except FileExistsError:  # the repository's own
        yield
        return
    try:
        (cache / ".gitignore").write_text("*\n", encoding="utf-8")
        yield
    finally:
        await asyncio.to_thread(shutil.rmtree, cache, ignore_errors=True)
