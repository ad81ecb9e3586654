"""A job's side of `cyberine check`: noticing that the agent asks, taking its files, and replying.

The agent's command is a shell script that reads a named pipe. Reading is all that it does, so it
works in any CLI's own sandbox, which may forbid sockets and most writes. And as nothing travels
from the agent to cyberine but its files, nothing that it says can pass for a result.
"""

import asyncio
import os
import shlex
import shutil
import stat
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import BinaryIO, NoReturn

from cyberined.errors import CyberineError
from cyberined.git.repository import Repository
from cyberined.model.base import evolve
from cyberined.model.check_reply import CLIENT_VARIABLE, Checker, CheckReply, check_name
from cyberined.model.names import RunId
from cyberined.model.steps import JobSpec
from cyberined.system.files import read_untrusted, replace_file
from cyberined.system.process import listening_ports
from cyberined.system.tasks import first_of, in_thread, task_group
from cyberined.text import abbreviate_list, duration, escape_controls, last_lines, one_line, plain
from cyberined.workspace.collect import work_so_far
from cyberined.workspace.environment import LocalEnvironment
from cyberined.workspace.pool import Lease, new_log_path
from cyberined.workspace.workspace import Workspace

_PIPE = "reply"
_END = "\4"
# codex runs commands in a login shell, whose profile may replace PATH. Bash reads this after it.
_RESTORE_PATH = f"""\
case :$PATH: in *":${{{CLIENT_VARIABLE}%/*}}:"*) ;; *) PATH=${{{CLIENT_VARIABLE}%/*}}:$PATH ;; esac
"""
_POLL_SECONDS = 0.05
_PROGRESS_SECONDS = 10
_LOG_TAIL_BYTES = 4096


async def report_progress(
    repo: Repository, owner: RunId, work: str, report: Callable[[str], Awaitable[None]]
) -> NoReturn:
    """Say again and again for how long the work's check has run, and what it last printed."""
    started_at, earliest = time.monotonic(), new_log_path(repo, owner, check_name(work))
    step = earliest.name.partition("-")[2]  # what comes before is the time
    await report("Checking the files as they are now, in a clean worktree.")
    while True:
        await asyncio.sleep(_PROGRESS_SECONDS)
        line = f"Still at it after {duration(time.monotonic() - started_at)}"
        logs = (one for one in earliest.parent.glob("*.log") if one >= earliest)
        with suppress(OSError, ValueError):  # there is none as long as the check waits for a slot
            log = max(one for one in logs if one.name.partition("-")[2] == step)
            start = max(0, log.stat().st_size - _LOG_TAIL_BYTES)
            output = read_untrusted(log, _LOG_TAIL_BYTES, start).decode(errors="replace")
            line += f": {one_line(last_lines(plain(output), 1))}"
        await report(line)


@dataclass(frozen=True)
class CheckRequests:
    """Answers each `cyberine check` of one job, one at a time. A later call ends an earlier one."""

    spec: JobSpec
    workspace: Workspace
    lease: Lease
    checker: Checker

    @asynccontextmanager
    async def served(self, environment: LocalEnvironment) -> AsyncIterator[None]:
        """Put the script first on the agent's PATH, and answer it within this context."""
        directory, path = self._client.parent, environment.env.get("PATH", os.defpath)
        leads = {CLIENT_VARIABLE: str(self._client), "PATH": f"{directory}{os.pathsep}{path}"}
        environment.env = {"BASH_ENV": f"${{{CLIENT_VARIABLE}}}.bash", **environment.env, **leads}
        directory.mkdir()
        self._client.with_suffix(".bash").write_text(_RESTORE_PATH)
        installed = shlex.quote(shutil.which("cyberine", path=path) or "")
        script = files(__package__).joinpath("check_client.sh").read_text("utf-8")
        replace_file(self._client, os.fsencode(script.replace("@INSTALLED@", installed)), 0o755)
        with ExitStack() as stack:
            # By its descriptor, as the job could put a link in the directory's place.
            stack.callback(os.close, descriptor := os.open(directory, os.O_RDONLY))
            _renew_pipe(descriptor)
            async with task_group() as tasks:
                serving = tasks.create_task(self._serve(descriptor))
                yield
                serving.cancel()

    @property
    def _client(self) -> Path:
        return self.workspace.session.spec.build / "cyberine-check" / "cyberine"

    async def _serve(self, directory: int) -> NoReturn:
        async def answer_and_wait(pipe: BinaryIO) -> BinaryIO:
            with pipe:
                await self._answer(pipe)
            return await asyncio.Future[BinaryIO]()

        pipe = await _next_reader(directory)
        while True:
            pipe = await first_of(_next_reader(directory), answer_and_wait(pipe))

    async def _answer(self, pipe: BinaryIO) -> None:
        async def say(text: str, end: str = "\n") -> None:
            await _write(pipe, escape_controls(text) + end)

        repo, owner = self.workspace.slot.repo, self.lease.owner
        reply = await first_of(report_progress(repo, owner, self.spec.name, say), self._check())
        text = self.workspace.log.secrets.redact_text(reply.text).rstrip()
        await say(text, f"{_END}{reply.exit_code}")

    async def _check(self) -> CheckReply:
        if obstacle := await self._obstacle():
            return CheckReply.refusal(obstacle)
        secrets = self.workspace.log.secrets
        try:
            commit, left_out = await work_so_far(self.workspace.slot, self.lease, secrets)
            reply = await self.checker(commit)
        except (CyberineError, OSError) as error:
            return CheckReply.refusal(str(error))
        if left_out and reply.status == "failed":
            note = f"These files were not in the check: {abbreviate_list(left_out)}"
            return evolve(reply, text=f"{reply.text}\n{note}")
        return reply

    async def _obstacle(self) -> str | None:
        """Say why no check can run now, if it would share a network and a port with this job."""
        if self.workspace.session.network.is_private:
            return None
        if ports := self.spec.setup and self.spec.setup.fixed_ports:
            # The check would wait for the job to free it, and the job for the check.
            return f"the check needs port {ports[0]}, which a service of this job has"
        if ports := await in_thread(listening_ports, CLIENT_VARIABLE, str(self._client)):
            return (
                f"a program of yours listens on port {ports[0]}, where the tests might find it. "
                "If you have started it, stop it and ask again"
            )
        return None


def _renew_pipe(directory: int) -> None:
    """Put a new pipe in place, so that the next caller shares none with an earlier one."""
    with suppress(OSError):  # the job has removed the directory, or filled the disk
        os.mkfifo(f"{_PIPE}.new", 0o600, dir_fd=directory)
        os.rename(f"{_PIPE}.new", _PIPE, src_dir_fd=directory, dst_dir_fd=directory)


async def _next_reader(directory: int) -> BinaryIO:
    """Wait until a process has opened the pipe, and return the end to write to."""

    def opener(name: str, _: int) -> int:
        return os.open(name, os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW, dir_fd=directory)

    while True:
        await asyncio.sleep(_POLL_SECONDS)
        with suppress(OSError):  # as long as there is no reader
            pipe = open(_PIPE, "wb", buffering=0, opener=opener)  # noqa: SIM115 - it is returned
            _renew_pipe(directory)
            if stat.S_ISFIFO(os.fstat(pipe.fileno()).st_mode):
                return pipe
            pipe.close()


async def _write(pipe: BinaryIO, text: str) -> None:
    data = text.encode(errors="replace")
    with suppress(BrokenPipeError):  # the CLI has ended the call, and the check goes on
        while data := data[pipe.write(data) or 0 :]:
            await asyncio.sleep(_POLL_SECONDS)
