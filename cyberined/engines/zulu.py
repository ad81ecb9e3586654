"""Zulu, the CLI of Baidu's Comate. Written from its help and source, without a licence."""

import re
from typing import Any

from pydantic import Field

from cyberined.engines.base import EngineRequest, Environment
from cyberined.engines.cli_engine import MAX_MODELS, HeadlessCli, Launch, at_any_depth
from cyberined.engines.failures import ReportedError
from cyberined.engines.settings_files import LenientModel
from cyberined.engines.transcript import Transcript
from cyberined.model.engine import FailureKind

_KIND_OF_EXIT_CODE: dict[int, FailureKind] = {3: "login", 5: "credit"}
_SERVICE_UNAVAILABLE = 4  # also for a rate limit, which only the message tells from an outage
_LISTED_MODEL = re.compile(r"^[* ] (?P<name>.+)  \((?P<id>.+)\)$", re.MULTILINE)


class _Record(LenientModel):
    type: str = ""
    tool_name: str = Field(default="", alias="toolName")
    params: dict[str, Any] = Field(default_factory=dict)
    tool_state: str = Field(default="", alias="toolState")
    status: str = ""
    content: str = ""


class _Transcript(Transcript):
    def on_stdout(self, line: str) -> None:
        record = _Record.parse(line)
        if record.type == "TOOL":
            self.on_tool_call(record.tool_name, record.params)
            if record.tool_state in ("failed", "cancelled", "skipped"):
                self.on_error(f"{record.tool_name} ended as {record.tool_state}")
        elif record.type == "TEXT":
            self.on_message(record.content)
        elif record.type in ("EXCEPTION", "WARNING"):
            self.on_error(record.content)
        elif record.type == "Completed":
            self.answer, self.finished = record.content, record.status == "ok"
            if not self.finished:
                self.error = ReportedError(record.content or record.status)

    def finish(self, exit_code: int) -> str:
        if kind := _KIND_OF_EXIT_CODE.get(exit_code):
            raise self.failure(str(self.error or f"exit code {exit_code}"), kind)
        if self.error and exit_code != _SERVICE_UNAVAILABLE:
            raise self.failure(str(self.error))  # its text may be the model's or a tool's
        return super().finish(exit_code)


class Zulu(HeadlessCli):
    program = "zulu"
    state = (".comate", ".comate-engine")
    state_variables = (("COMATE_AUTH_DIR", ""),)
    logins = ("cli-login.json", "login-user/*")
    history = ("log", "mcp-log", "debug_dumps", "worktrees", "zulu-run-queues", "zulu-serve.*")
    user_files = ("mcp.json",)
    endpoint_variables = ""
    project_files = at_any_depth("AGENTS.md", ".comate/")
    login_hint = "run `zulu login`"

    async def probe(self, environment: Environment) -> None:
        if (await self.query(environment, "status")).exit_code:
            raise self.login_error()

    async def models(self, environment: Environment) -> list[str]:
        output = await self.query(environment, "model", "list", "--ids")
        listed = _LISTED_MODEL.finditer(output.stdout)
        return [model["name"] for model in listed if model["id"] != "auto"][:MAX_MODELS]

    async def why_unpriced(self, environment: Environment) -> str | None:
        return "it reports no tokens"

    async def launch(self, request: EngineRequest, environment: Environment) -> Launch:
        prompt_file = request.prompt_file  # it takes no prompt on stdin
        return Launch(
            [
                "run",
                "--display=record-stream",
                "--on-requires-action=fail",
                f"--cwd={environment.cwd}",
                f"--attach-file={prompt_file}",
                f"--query=Read all of the attached file, {prompt_file}, and do what it says.",
                *(["--mode=Agent"] if request.runs_commands else []),
                *self.user_options,
                *([] if request.runs_commands else ["--mode=Ask"]),
                *(["--disable-hooks"] if request.read_only else []),
            ],
            _Transcript,
        )
