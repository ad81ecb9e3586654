"""aider, which has no tools: it applies the edits that it finds in the model's answer.

aider rounds token counts above 999, so an estimated cost is approximate.
"""

import asyncio
import re
import shutil
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from cyberined.engines.base import EngineRequest, Environment, home_path
from cyberined.engines.cli_engine import HeadlessCli, Launch, escape_prompt, write_scratch
from cyberined.engines.failures import ReportedError
from cyberined.engines.prices import Tokens, usage_of, why_no_price
from cyberined.engines.providers import (
    cloud_of,
    key_variables,
    needs_key,
    provider_credentials,
    select_variables,
)
from cyberined.engines.settings_files import (
    dotenv_setting,
    dotenv_variables,
    read_or_empty,
    read_settings,
)
from cyberined.engines.transcript import Transcript, Turn
from cyberined.model.artifacts import ARTIFACTS_DIRECTORY
from cyberined.model.engine import Usage
from cyberined.system.files import GrowingFile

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
_CHAT = "aider-chat-history"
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

_ERROR = re.compile(r"litellm\.(\w+): ")
_STATUS_OF_ERROR = {
    "AuthenticationError": 401,
    "RateLimitError": 429,
    **dict.fromkeys(("BadRequestError", "ContextWindowExceededError"), 400),
    **dict.fromkeys(("InternalServerError", "ServiceUnavailableError"), 500),
}
_MODEL = re.compile(r"(?:Main m|M)odel: (\S+) with ")
_TOKEN_COUNT = re.compile(r"([\d.]+)(k?) (sent|received|cache hit|cache write)")
_COST = re.compile(r"(?:Tokens: .*)?Cost: \$(\d+\.\d+) message")
_GAVE_UP = re.compile(r"Only \d+ reflections allowed, stopping\.$|Model .* has hit a token limit!$")
_EDIT_FAILED = re.compile(r"The LLM did not conform to the edit format|Unable to (create|write) ")
_EDIT_REFUSED = re.compile(r"Skipping edits to (.+?)(?: that matches gitignore spec\.)?$")


def _tokens_in(line: str) -> Tokens:
    found = _TOKEN_COUNT.findall(line)
    counts = {kind: round(float(number) * (1000 if k else 1)) for number, k, kind in found}
    return Tokens(
        *(counts.get(kind, 0) for kind in ("sent", "received", "cache hit", "cache write"))
    )


class _Transcript(Transcript):
    """Follows aider's plain output, in which its own remarks and the model's text are mixed."""

    _last_error: ReportedError | None = None
    _model = ""
    _replies_logged = 0
    _before_reply = Usage()
    _reply_tokens: Tokens | None = None
    """Set from a reply's line of tokens until the next line, which may have its cost."""

    def __init__(self, turn: Turn) -> None:
        super().__init__(turn)
        self._chat, self._remarks = GrowingFile(self._environment.scratch / _CHAT), Counter[str]()

    def on_stdout(self, line: str) -> None:
        line = line.strip()
        if self._is_own(line):
            self._on_remark(line)
        if self._reply_tokens and (cost := _COST.match(line)):
            usage = usage_of(self._reply_tokens, self._model, cost_usd=float(cost[1]))
            self.set_usage(self._before_reply + usage)
        if not line.startswith("Tokens: ") or _COST.match(line):
            self._reply_tokens = None

    def _is_own(self, line: str) -> bool:
        """Return whether aider said a line itself. It first quotes those in its chat history."""
        quoted = (one[2:] for one in self._chat.new_lines() if one.startswith("> "))
        self._remarks.update(one.strip() for one in quoted)
        if not self._remarks[line]:
            return False
        self._remarks[line] -= 1
        return True

    def _on_remark(self, line: str) -> None:
        if error := _ERROR.match(line):
            self._last_error = ReportedError(line, _STATUS_OF_ERROR.get(error[1], 0))
        elif line.startswith("Retrying in ") and self._last_error:
            self.on_retry(self._last_error)
        elif line.startswith("Applied edit to "):
            self.on_tool_call("edit", {"path": line.removeprefix("Applied edit to ")})
        elif refused := _EDIT_REFUSED.match(line):
            self.on_denial("edit", {"path": refused[1]})
        elif _EDIT_FAILED.match(line):
            self.on_error(line)
        elif _GAVE_UP.match(line):
            raise self.failure(line)
        elif model := _MODEL.match(line):
            self._model = model[1]
        elif line.startswith("Tokens: "):
            self._last_error = None
            self._log_replies(self._replies()[: self._replies_logged + 1])
            self._before_reply, self._reply_tokens = self._usage, _tokens_in(line)
            self.add_usage(usage_of(self._reply_tokens, self._model))

    def _replies(self) -> list[str]:
        """Read the model's replies from the history, and note whether the last request got one."""
        replies: list[list[str]] = []
        in_reply = False
        for line in GrowingFile(self._environment.scratch / _HISTORY).new_lines():
            if line.startswith(("TO LLM ", "LLM RESPONSE ")):
                in_reply, self.finished = line.startswith("LLM"), False
            elif in_reply and line.startswith("ASSISTANT "):
                if not self.finished:
                    replies.append([])
                replies[-1].append(line.removeprefix("ASSISTANT ") + "\n")
                self.finished = True
        return ["".join(lines) for lines in replies]

    def _log_replies(self, replies: list[str]) -> None:
        for reply in replies[self._replies_logged :]:
            self._replies_logged += 1
            self.on_message(reply)
            self.extend_answer(reply)

    def finish(self, exit_code: int) -> str:
        """All replies count: one that names a file makes aider add the file and ask once more."""
        self._log_replies(self._replies())
        if not self.finished:  # it exits 0 after a request has failed
            self.error = self._last_error
        return super().finish(exit_code)


class Aider(HeadlessCli):
    program = "aider"
    state = (".aider", ".aider.conf.yml")
    user_files = ("~/.env", "~/.aider.model.settings.yml")
    project_files = (".env", ".aider.conf.yml", ".aider.model.*", ".aiderignore")
    login_hint = "set the key of the model's provider"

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

    async def why_unpriced(self, environment: Environment) -> str | None:
        model = self._model(environment)
        is_alias = model.isalnum() and _provider(model)  # of a model whose price aider has
        return None if is_alias else why_no_price(model, _provider(model))

    async def work(self, request: EngineRequest, environment: Environment) -> str:
        async with _temporary_cache(environment.worktree / _MAP_CACHE):
            return await super().work(request, environment)

    async def launch(self, request: EngineRequest, environment: Environment) -> Launch:
        self.refuse_redirection(environment, _REDIRECTIONS)
        model = self._model(environment)
        if cloud_of(_provider(model)):
            self.refuse_redirection(environment, _CLOUD_REDIRECTIONS)
        # The model cannot open files, so it is shown those that the prompt refers to.
        # Other steps' artifacts are left out, as they may be binary, or fill its context.
        mentioned = [path for path in environment.scratch.rglob("*") if str(path) in request.prompt]
        mentioned = [path for path in mentioned if path.parent.name != ARTIFACTS_DIRECTORY]
        message = write_scratch(environment, "aider-message", escape_prompt(request.prompt))
        arguments = [
            *_UNATTENDED,
            *self.args,  # the later of two values wins
            *(_READ_ONLY_OPTIONS if request.read_only else ()),
            *(f"--read={path}" for path in sorted(mentioned) if path.is_file()),
            f"--model={model}",
            f"--message-file={message}",
            f"--llm-history-file={write_scratch(environment, _HISTORY, '')}",
            f"--chat-history-file={write_scratch(environment, _CHAT, '')}",
            f"--input-history-file={environment.scratch / 'aider-input-history'}",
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
        return Launch(arguments, _Transcript, env)

    def _model(self, environment: Environment) -> str:
        settings = read_settings(home_path(environment, ".aider.conf.yml"))
        model = self.model or environment.env.get("AIDER_MODEL") or settings.get("model")
        if not model:
            raise self.no_model_error()
        return str(model)


def _provider(model: str) -> str:
    if "/" in model:
        return model.partition("/")[0]
    patterns = _PROVIDER_OF_BARE_NAME.items()
    return next((name for pattern, name in patterns if re.match(pattern, model)), "")


def _keys(environment: Environment, provider: str) -> dict[str, str]:
    keys = select_variables(environment, ["AIDER_API_KEY", f"AIDER_{provider.upper()}_API_KEY"])
    configured = dotenv_variables(home_path(environment, ".env"))
    return keys | provider_credentials(environment, provider, configured)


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
