"""Google's Gemini CLI.

It is run headless. Over ACP it skips the hooks on tool calls, and counts no subagent's tokens.

A job differs from a run by hand in these ways:

- The checkout's untracked settings, skills, agents and top-level `GEMINI.md` count, but not that
  file's imports. With any of these, a token that gemini renews is not saved.
- Proxy, TLS and loader variables in the project's `.env` are blanked.
- `.geminiignore` comes from the worktree only, and a read-only role ignores `tools.core`.

A login in the system's keychain is not detected. The cost of a stopped job lacks routing, summaries
and web searches.
"""

import json
import re
import uuid
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from cyberined.engines.base import EngineError, EngineRequest, Environment, encoded_image
from cyberined.engines.cli_engine import (
    MAX_MODELS,
    CommandOutput,
    HeadlessCli,
    Launch,
    at_any_depth,
    escape_prompt,
    only_file,
)
from cyberined.engines.gemini_settings import (
    ENDPOINT_FILES,
    GOOGLE_LOGIN,
    SETTINGS,
    configured_variables,
    default_model,
    gemini_home,
    job_variables,
    login_keys,
    login_method,
    permission_options,
    redirecting_setting,
)
from cyberined.engines.gemini_transcript import GeminiTranscript, session_files
from cyberined.engines.prices import why_no_price
from cyberined.engines.settings_files import LenientModel
from cyberined.system.tasks import in_thread

_ALIAS = re.compile(r"auto(-.*)?|pro|flash|flash-lite")
_REFUSED_SIGN_IN = re.compile(
    r"^Failed to refresh auth.*?: \w*?(IneligibleTier|ProjectIdRequired|InvalidNumericProjectId"
    r"|ValidationRequired|FatalAuthentication)Error: (.*)",
    re.MULTILINE,
)
_OTHER_LOGINS = (
    "Gemini CLI no longer takes free, AI Pro or AI Ultra accounts. Set GEMINI_API_KEY and choose "
    "it with /auth in `gemini`, or use Vertex AI, or set GOOGLE_CLOUD_PROJECT for paid Code Assist"
)
_GO_ON = "Do what my message above asks."


class _Model(LenientModel):
    id: str = ""


class _Catalog(LenientModel):
    models: tuple[_Model, ...] = ()


class Gemini(HeadlessCli):
    program = "gemini"
    state = (".gemini",)
    state_variables = (("GEMINI_CLI_HOME", ".gemini"),)
    logins = ("oauth_creds.json", "gemini-credentials.json", "mcp-oauth-tokens.json")
    history = ("tmp", "history")
    user_files = ("settings.json", ".env", "~/.env", "/etc/gemini-cli/*.json")
    endpoint_variables = r"GOOGLE_(GEMINI|VERTEX)_BASE_URL|CODE_ASSIST_ENDPOINT"
    project_files = (".env", *at_any_depth("GEMINI.md", ".geminiignore", ".gemini/", ".agents/"))
    keeps_sessions = True
    login_hint = "set GEMINI_API_KEY, or run `gemini` and sign in to Vertex AI or paid Code Assist"

    async def probe(self, environment: Environment) -> None:
        """Look for the login in gemini's files, as it has no command that reports one."""
        if not await self._check_sign_in(environment):
            await self.check_installed(environment)
        home, method = gemini_home(environment), login_method(environment)
        keys = login_keys(environment) | configured_variables(environment)
        if method == GOOGLE_LOGIN:
            found = "GOOGLE_CLOUD_ACCESS_TOKEN" in keys
            found |= (home / ".gemini/oauth_creds.json").exists()
        elif method == "gemini-api-key":
            found = "GEMINI_API_KEY" in keys
        else:
            found = True  # Google Cloud's credentials, which only a request can verify
        if not found and not (home / ".gemini/gemini-credentials.json").exists():
            raise self.login_error()

    async def models(self, environment: Environment) -> list[str]:
        return (await self._catalog(environment))[:MAX_MODELS]

    async def why_unpriced(self, environment: Environment) -> str | None:
        model = self.model or default_model(environment)
        names = await self._catalog(environment) if _ALIAS.fullmatch(model) else []
        return next(filter(None, (why_no_price(one, "google") for one in names or [model])), None)

    async def work(self, request: EngineRequest, environment: Environment) -> str:
        try:
            return await super().work(request, environment)
        except EngineError as error:
            if error.failure.kind == "other":  # it reports a refused sign-in as a crash
                await self._check_sign_in(environment)
            raise

    async def launch(self, request: EngineRequest, environment: Environment) -> Launch:
        self._refuse_redirections(environment)
        edits = not request.read_only
        arguments = [
            "--output-format=stream-json",
            "--skip-trust",
            f"--include-directories={environment.scratch}",
            *permission_options(environment, edits=edits, tries_code=request.tries_code),
        ]
        env = await in_thread(job_variables, environment, edits=edits)
        # It always writes a session, which must be removed even if the job keeps none.
        (directory := request.session_directory or environment.scratch / "gemini").mkdir(
            exist_ok=True
        )
        projects = environment.mount(directory, gemini_home(environment) / ".gemini/tmp")
        session, stdin = environment.scratch / "session.jsonl", escape_prompt(request.prompt)
        session.unlink(missing_ok=True)
        if request.session:  # `--resume` looks only among the sessions of the same directory
            only_file(directory, "*.jsonl").rename(session)
        # On its input, it takes each `@` for the start of a file's name, and rewrites it.
        if "@" in stdin or request.images:
            await in_thread(_add_message, session, request)
            stdin = _GO_ON
        arguments += [f"--session-file={session}"] if session.exists() else []
        return Launch(
            [*arguments, *self.user_options],
            partial(GeminiTranscript, projects=projects),
            env,
            stdin,
            partial(session_files, projects),
        )

    def _refuse_redirections(self, environment: Environment) -> None:
        self.refuse_redirection(environment, ENDPOINT_FILES)
        if setting := redirecting_setting(environment):
            raise self.redirection_error(SETTINGS, setting)

    async def _catalog(self, environment: Environment) -> list[str]:
        output = await self._list_models(environment)
        catalog = _Catalog.parse(f'{{"models": {output.stdout}}}')
        return [model.id for model in catalog.models if model.id.startswith("gemini")]

    async def _check_sign_in(self, environment: Environment) -> bool:
        """Have gemini ask Google whether it serves the account, and return whether it has run.

        No file tells a paid plan from one that has ended.
        """
        if login_method(environment) != GOOGLE_LOGIN:
            return False
        output = await self._list_models(environment, "--debug")
        if found := _REFUSED_SIGN_IN.search(f"{output.stdout}{output.stderr}"):
            hint = _OTHER_LOGINS if found[1] == "IneligibleTier" else self.login_hint
            raise EngineError("login", f"gemini: {found[2].strip().rstrip('.')}; {hint}")
        return not output.exit_code

    async def _list_models(self, environment: Environment, *options: str) -> CommandOutput:
        self._refuse_redirections(environment)  # it signs in for this too
        env = job_variables(environment, edits=True)
        return await self.query(environment, "models", "--output-format=json", *options, env=env)


def _add_message(session: Path, request: EngineRequest) -> None:
    """Add the prompt and its images to a session for gemini to import, or begin one with them."""
    # It drops an imported message that starts like one of its commands.
    is_plain = not request.prompt.lstrip().startswith(("/", "?", "<"))
    parts: list[object] = [*([] if is_plain else [{"text": "Task:\n"}]), {"text": request.prompt}]
    for kind, data in map(encoded_image, request.images):
        parts.append({"inlineData": {"mimeType": kind, "data": data}})
    name, now = str(uuid.uuid4()), datetime.now(UTC).isoformat()
    start = [] if session.exists() else [{"sessionId": name, "projectHash": "new"}]
    records = [*start, {"id": name, "timestamp": now, "type": "user", "content": parts}]
    with session.open("a") as file:  # a kill may have left its last line unfinished
        file.writelines(f"\n{json.dumps(record)}\n" for record in records)
