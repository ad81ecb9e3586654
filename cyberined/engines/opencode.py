"""opencode, which reaches the models of many providers.

A job differs from a run by hand in these ways:

- The project's providers, models and rules that only allow are left out, and `ask` is approved.
- The hooks and tools of the project's plugins are not active, although opencode imports their files
  in every role. Custom tools run from a copy.
- `{env:...}` of a model key and `{file:...}` outside the project are empty, and `{a,b}` in
  `instructions` is not expanded.
- No job sees what the user's `opencode.db` holds, such as a console login.

The cost of a stopped job lacks the request whose tool was running.
"""

import json
import re
import sqlite3
import time
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import Field

from cyberined.engines.base import EngineError, EngineRequest, Environment, SessionFiles
from cyberined.engines.cli_engine import MAX_MODELS, HeadlessCli, Launch, at_any_depth
from cyberined.engines.failures import ReportedError
from cyberined.engines.opencode_settings import (
    READ_ONLY_AGENT,
    has_login,
    job_variables,
    user_settings,
)
from cyberined.engines.prices import Tokens, usage_of, why_no_price
from cyberined.engines.settings_files import LenientModel, nested
from cyberined.engines.transcript import Transcript, Turn
from cyberined.system.tasks import in_thread

_STREAM_ERROR = re.compile(r'[^"]*message="stream error"[^"]* error\.error="?(.*?)"?$')
_PROVIDERS_ERROR = ("AI_APICallError", "AI_RetryError", "AI_LoadAPIKeyError")
_DENIALS = ("The user has specified a rule which prevents", "The user rejected permission")
_NO_SUCH_TOOL = "invalid"  # what it calls in place of a tool that it does not offer
_BUILT_IN_TOOLS = ("bash", "edit", "write", "apply_patch", "task", "webfetch", "skill", "read")
_SHORT_CATALOG = 8
_DATABASE = "opencode.db"
_LOCK_SECONDS = 0.2
_MAX_SQL_STEPS = 10**7
_SUBAGENT_PARTS = """
    SELECT part.id, json_remove(part.data, '$.state.output', '$.state.metadata'),
        json_extract(message.data, '$.providerID') || '/' || json_extract(message.data, '$.modelID')
    FROM session
        JOIN part ON part.session_id = session.id
        JOIN message ON message.id = part.message_id
    WHERE session.parent_id IS NOT NULL AND part.time_created >= :start
        AND part.id NOT IN (SELECT value FROM json_each(:seen))
        AND (
            json_extract(part.data, '$.type') = 'step-finish'
            OR json_extract(part.data, '$.state.status') IN ('completed', 'error')
        )
    ORDER BY part.id
"""


class _Tokens(LenientModel):
    input: int = 0
    output: int = 0
    reasoning: int = 0
    cache_read: int = nested("cache.read", 0)
    cache_write: int = nested("cache.write", 0)


class _Part(LenientModel):
    text: str = ""
    tool: str = ""
    arguments: dict[str, Any] = nested("state.input", {})
    error: str = nested("state.error", "")
    reason: str = ""
    tokens: _Tokens = _Tokens()
    cost: float = 0


class _ErrorData(LenientModel):
    message: str = ""
    status: int = Field(default=0, alias="statusCode")
    headers: dict[str, str] = Field(default_factory=dict, alias="responseHeaders")
    body: str = Field(default="", alias="responseBody")


class _Cause(LenientModel):
    code: str = nested("error.code", "")
    type: str = nested("error.type", "")


class _Error(LenientModel):
    name: str = "error"
    data: _ErrorData = _ErrorData()

    @property
    def is_providers(self) -> bool:
        """Whether a provider refused. Other errors can quote the model, a tool or a file."""
        return self.name in ("APIError", "ProviderAuthError")

    def reported(self) -> ReportedError:
        wait = self.data.headers.get("retry-after", "")
        retry_hint = f", retry in {wait}s" if wait.isdigit() else ""
        cause = _Cause.parse(self.data.body)
        code = "authentication_error" if self.name == "ProviderAuthError" else cause.code
        message = f"{self.name}: {self.data.message}{retry_hint}"
        return ReportedError(message, self.data.status, code or cause.type)


class _Price(LenientModel):
    input: float = nested("cost.input", 0)
    output: float = nested("cost.output", 0)


class _Event(LenientModel):
    type: str = ""
    session_id: str = Field(default="", alias="sessionID")
    part: _Part = _Part()
    error: _Error = _Error()


class _Transcript(Transcript):
    def __init__(self, turn: Turn, model: str, database: Path | None) -> None:
        super().__init__(turn)
        self._model, self._database, self._own_error = model, database, ""
        self._start_ms = int(time.time() * 1000)  # a resumed session has earlier jobs' steps too
        self._seen: list[str] = []

    def on_stdout(self, line: str) -> None:
        event = _Event.parse(line)
        part = event.part
        match event.type:
            case "step_start":
                self.on_session(event.session_id)
                self.on_reply()
                self.answer, self.finished = "", False
            case "text":
                self.extend_answer(f"{part.text}\n")
                self.on_message(part.text)
            case "tool_use":
                if part.tool == "task":
                    self.poll()  # so that the subagent's calls come before its result
                self._on_tool(part)
            case "step_finish":
                self._on_step(part, self._model)
                self.finished = part.reason == "stop"
            case "error" if event.error.is_providers:
                self.error = event.error.reported()
            case "error":
                self._own_error = event.error.reported().message

    def on_stderr(self, line: str) -> None:
        super().on_stderr(line)
        found = _STREAM_ERROR.match(line)  # only its log shows that it is retrying
        if found and found[1].startswith(_PROVIDERS_ERROR):
            self.on_retry(ReportedError(found[1]))

    def poll(self) -> None:
        """Report the subagents' steps, which opencode stores but does not print."""
        for part_id, data, model in self._subagent_parts():
            self._seen.append(str(part_id))
            if (part := _Part.parse(str(data))).tool:
                self._on_tool(part)
            else:
                self._on_step(part, str(model or ""))

    def finish(self, exit_code: int) -> str:
        if self._own_error and not self.error:
            raise self.failure(self._own_error)
        return super().finish(exit_code)

    def _subagent_parts(self) -> list[tuple[object, object, object]]:
        if self._database and self._database.is_file() and not self._database.is_symlink():
            # Its tables may not exist yet, and it may be locked for a moment.
            with suppress(sqlite3.Error), closing(_connect(self._database, "ro")) as connection:
                values = {"start": self._start_ms, "seen": json.dumps(self._seen)}
                return connection.execute(_SUBAGENT_PARTS, values).fetchall()
        return []

    def _on_tool(self, part: _Part) -> None:
        tool, arguments, error = part.tool, part.arguments, part.error
        if tool == _NO_SUCH_TOOL:
            tool, error = str(arguments.get("tool")), str(arguments.get("error"))
            arguments = {}
        self.on_tool_call(tool, arguments)
        # A tool that the rules deny altogether is not offered.
        is_withheld = tool in _BUILT_IN_TOOLS and f"unavailable tool '{tool}'" in error
        if is_withheld or error.startswith(_DENIALS):
            self.on_denial(tool, arguments)
        elif error:
            self.on_error(error)

    def _on_step(self, part: _Part, model: str) -> None:
        used = part.tokens
        sent = used.input + used.cache_read + used.cache_write
        tokens = Tokens(sent, used.output + used.reasoning, used.cache_read, used.cache_write)
        provider, _, name = model.partition("/")
        self.add_usage(usage_of(tokens, name, provider=provider, cost_usd=part.cost))


class Opencode(HeadlessCli):
    program = "opencode"
    state = (
        ".cache/opencode",
        ".config/opencode",
        ".local/share/opencode",
        ".local/state/opencode",
    )
    state_variables = tuple(
        (f"XDG_{kind}_HOME", "opencode") for kind in ("CACHE", "CONFIG", "DATA", "STATE")
    )
    logins = ("auth.json", "mcp-auth.json")
    history = (
        *("log", "storage", "snapshot", "tool-output", "worktree", "locks"),
        *("prompt-history.jsonl", "*.db*"),
    )
    user_files = ("config.json", "opencode.json*", "~/.opencode/opencode.json*")
    project_files = at_any_depth(
        *("AGENTS.md", "CLAUDE.md", "CONTEXT.md", "opencode.json", "opencode.jsonc"),
        *(".opencode/", ".claude/", ".agents/"),
    )
    keeps_sessions = True
    login_hint = "run `opencode auth login`, or set the provider's key"

    async def probe(self, environment: Environment) -> None:
        available = await self._available_models(environment)
        if not available:
            raise self.login_error()
        if (model := self._model(environment)) not in available:
            raise EngineError("other", f"opencode has no model {model}; see `opencode models`")

    async def models(self, environment: Environment) -> list[str]:
        available, chosen = await self._available_models(environment), self._model(environment)
        # A long catalog is not ranked, so any pick from it would be arbitrary.
        listed = [name for name in available if name == chosen or len(available) <= _SHORT_CATALOG]
        return sorted(listed, key=lambda name: name != chosen)[:MAX_MODELS]

    async def why_unpriced(self, environment: Environment) -> str | None:
        provider, _, name = (model := self._model(environment)).partition("/")
        if not (reason := why_no_price(name, provider)):
            return None
        env = job_variables(environment, provider, edits=False)
        listed = (await self.query(environment, "models", "--verbose", env=env)).stdout
        entry = re.search(rf"^{re.escape(model)}\n(.*?^\}})", listed, re.MULTILINE | re.DOTALL)
        return None if entry and _Price.parse(entry[1]) != _Price() else reason

    async def launch(self, request: EngineRequest, environment: Environment) -> Launch:
        model, edits = self._model(environment), not request.read_only
        arguments = [
            "run",
            *(f"--file={image}" for image in request.images),
            "--format=json",
            "--print-logs",
            "--log-level=ERROR",
            "--title=cyberine",  # or it spends a model call on one
            f"--dir={environment.cwd}",
            f"--model={model}",
            # A question about permission, which no one is there to answer, would end the run.
            "--auto" if edits else f"--agent={READ_ONLY_AGENT}",
        ]
        provider, tries_code = model.partition("/")[0], request.tries_code
        env = await in_thread(
            job_variables, environment, provider, edits=edits, tries_code=tries_code
        )
        database, files = None, None
        if directory := request.session_directory:
            environment.mount(directory, directory)
            database = directory / _DATABASE
            # After a kill, the latest messages are only in the write-ahead log.
            files = SessionFiles(directory=directory, needed=(_DATABASE, f"{_DATABASE}-wal"))
            if request.session:
                await in_thread(_move_session, database, request.session.id, environment.cwd)
                arguments.append(f"--session={request.session.id}")
        elif edits:
            database = environment.scratch / _DATABASE
        return Launch(
            [*arguments, *self.args],
            partial(_Transcript, model=model, database=database),
            env | ({"OPENCODE_DB": str(database)} if database else {}),
            request.prompt,
            (lambda _: files) if files else None,
        )

    def _model(self, environment: Environment) -> str:
        model = self.model or user_settings(environment).model
        if "/" not in model:
            raise self.no_model_error()
        return model

    async def _available_models(self, environment: Environment) -> list[str]:
        """Return the chosen provider's models, or none if there is no login for it."""
        provider = self._model(environment).partition("/")[0]
        env = job_variables(environment, provider, edits=False)
        output = await self.query(environment, "models", env=env)
        if output.exit_code:
            raise EngineError("other", "`opencode models` fails; try it by hand")
        # It also lists a provider that the settings mention, whether or not it has its key.
        if not has_login(environment, provider):
            return []
        return [name for name in output.stdout.splitlines() if name.startswith(f"{provider}/")]


def _connect(database: Path, mode: str) -> sqlite3.Connection:
    """Open a file that an agent could write to, and whose triggers and views could loop."""
    uri = f"{database.as_uri()}?mode={mode}"
    connection = sqlite3.connect(uri, timeout=_LOCK_SECONDS, isolation_level=None, uri=True)
    connection.set_progress_handler(lambda: 1, _MAX_SQL_STEPS)
    connection.execute("PRAGMA trusted_schema = OFF")
    return connection


def _move_session(database: Path, session_id: str, cwd: Path) -> None:
    """Point a session at this job's worktree. Despite `--dir`, it would work in its first one."""
    try:
        with closing(_connect(database, "rw")) as connection:
            connection.execute(
                "UPDATE session SET directory = ?, path = '', workspace_id = NULL", [str(cwd)]
            )
            found = connection.execute("SELECT directory FROM session WHERE id = ?", [session_id])
            is_moved = found.fetchall() == [(str(cwd),)]
    except (sqlite3.Error, UnicodeError) as error:
        raise EngineError("other", f"opencode's database cannot be changed: {error}") from None
    if not is_moved:
        raise EngineError("other", "opencode's database does not have it in this worktree")
