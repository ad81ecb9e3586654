"""All that one job or check has to itself: a worktree, a repository, a home, ports and a log."""

import os
import shutil
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from cyberined.engines.base import CANCEL_SECONDS, EngineError, EngineState, OnLine, SessionFiles
from cyberined.git.private_repository import PrivateRepository
from cyberined.git.snapshot import SetupOutputs, record_setup_outputs
from cyberined.git.worktree import check_out_submodules, submodules_of
from cyberined.model.engine import Session, Usage
from cyberined.model.names import Oid, RunId
from cyberined.model.settings import UserOnlySettings
from cyberined.model.shell_scripts import shell_command
from cyberined.model.steps import Incremental, Setup
from cyberined.sandbox.bubblewrap import JobSandbox, Mount, Sandbox, sandbox_for, share_downloads
from cyberined.sandbox.home import Home, Stage
from cyberined.system.files import (
    has_dot_directory,
    remove_tree,
    state_home,
    visible_worktrees_home,
)
from cyberined.system.locks import file_semaphore, waiting
from cyberined.system.log import LineBuffer, Log, open_log
from cyberined.system.process import Command, InputPipe, supervise
from cyberined.system.tasks import all_of, in_thread
from cyberined.text import abbreviate_list, duration, last_lines, one_line, utf8_safe
from cyberined.workspace.checkout_files import (
    Borrowed,
    UserHooks,
    add_secrets_in,
    borrowed_paths,
    checkouts_named_in,
    copy_included,
    included_paths,
    link_siblings,
    make_mount_point,
    secrets_of,
)
from cyberined.workspace.incremental import IncrementalBuild
from cyberined.workspace.pool import SLOT_VARIABLE, Pool, Slot, new_log_path
from cyberined.workspace.ports import reserve_ports
from cyberined.workspace.setup_cache import SetupCache
from cyberined.workspace.variables import (
    explain_failure,
    job_environment,
    local_credentials,
    own_build_directories,
    own_environments,
    redirected_to_worktree,
    shared_package_store,
)

_OUTPUT_KEPT_BYTES = 16 * 1024
_ERROR_WIDTH = 400
_MAX_DENIALS = 20
_ACTIVITY_BYTES = 8 * 1024  # far more than is shown, so that no secret is cut in two


@dataclass
class LocalEnvironment:
    """Runs a job's programs on this machine: supervised, logged and in the sandbox."""

    worktree: Path
    scratch: Path
    env: Mapping[str, str]
    keys: Mapping[str, str]
    output: Log
    timeout: float
    """The longest that any one program may take."""
    locks: Sequence[int] = ()
    """Locks that stay held until the last process is gone, even if the driver dies first."""
    sandbox: JobSandbox | None = None
    checkout: Path | None = None
    exposed: list[Path] = field(default_factory=list)
    on_change: Callable[[], None] | None = None
    on_output: Callable[[bytes], None] | None = None
    """Is given whole lines of the standard output that no engine reads."""
    activity: str = ""
    denied: tuple[str, ...] = ()
    usage: Usage = field(default_factory=Usage)
    session: Session | None = None
    session_files: SessionFiles | None = None

    def __post_init__(self) -> None:
        self._first_byte = self.output.size
        self._stdout_tail = b""

    async def execute(
        self,
        argv: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        stdin: str | InputPipe = "",
        on_stdout: OnLine | None = None,
        on_stderr: OnLine | None = None,
        timeout: float | None = None,
    ) -> int:
        full_env = {**self.env, **(env or {})}
        self._require(argv[0], full_env.get("PATH", os.defpath))
        confined: AbstractAsyncContextManager[list[str]] = (
            self.sandbox.wrapping(full_env, self.exposed) if self.sandbox else nullcontext([])
        )
        # Where no engine reads the output, its last line is the best sign of progress.
        unread = not (on_stdout or on_stderr)
        stdout = self._stream(on_stdout, echo=unread, keeps_tail=on_stdout is None)
        stderr = self._stream(on_stderr, echo=unread)
        data = stdin.encode(errors="replace") if isinstance(stdin, str) else stdin
        timeout = timeout or self.timeout + (0 if isinstance(stdin, str) else CANCEL_SECONDS)
        try:
            async with confined as prefix:
                command = Command([*prefix, *argv], self.worktree, full_env, data, self.locks)
                return await supervise(command, stdout.feed, stderr.feed, timeout=timeout)
        finally:
            stdout.flush()
            stderr.flush()

    @property
    def cwd(self) -> Path:
        return self.sandbox.cwd if self.sandbox else self.worktree

    def expose(self, *credentials: Path) -> None:
        self.exposed += credentials
        add_secrets_in(
            self.output.secrets,
            (one for one in credentials if one.is_dir() or not os.access(one, os.X_OK)),
        )

    def mount(self, directory: Path, place: Path) -> Path:
        if self.sandbox is None:
            return place.resolve()
        self.sandbox.mount_session(directory, place)
        return directory

    def keep_home_writes(self) -> None:
        if self.sandbox:
            self.sandbox.keep_writes_in = self.sandbox.home.job_layer

    def home_writes(self) -> Mapping[Path, Path]:
        return self.sandbox.home_writes() if self.sandbox else {}

    @property
    def synced_logins(self) -> Sequence[Path]:
        return self.sandbox.engine.logins if self.sandbox else ()

    @property
    def sandboxed(self) -> bool:
        return bool(self.sandbox)

    def last_output(self) -> str:
        return self.output.tail(_OUTPUT_KEPT_BYTES, since=self._first_byte)

    def last_stdout(self) -> str:
        # Once more, as a secret of several lines may have come in several pieces.
        return self.output.secrets.redact(self._stdout_tail).decode(errors="replace")

    def log(self, line: str, *, raw_only: bool = False) -> None:
        self.output.write(f"{line}\n".encode(errors="replace"), raw_only=raw_only)

    def report_activity(self, activity: str) -> None:
        self.activity = one_line(self.redact(activity))
        self._changed()

    def report_message(self, text: str) -> None:
        if self.output.readable and text.strip():
            self.output.readable.write_line(text.strip("\n").rstrip())

    def report_tool_call(self, call: str) -> None:
        self.report_activity(call)
        self.report_message(f"> {self.activity}")

    def report_error(self, text: str) -> None:
        self.report_message(f"error: {one_line(self.redact(text), _ERROR_WIDTH)}")

    def report_denial(self, call: str) -> None:
        call = one_line(self.redact(call))
        if call not in self.denied:
            self.report_message(f"denied: {call}")
            self.denied = (*self.denied, call)[:_MAX_DENIALS]
            self._changed()

    def report_usage(self, total: Usage) -> None:
        self.usage = total
        self._changed()

    def report_session_files(self, files: SessionFiles) -> None:
        self.session_files = files
        self._changed()

    def report_session(self, session_id: str, totals: Usage) -> None:
        self.session = Session(id=session_id, cwd=utf8_safe(str(self.cwd)), totals=totals)
        self._changed()

    def redact(self, text: str) -> str:
        return self.output.secrets.redact(text.encode(errors="replace")).decode()

    def _changed(self) -> None:
        if self.on_change:
            self.on_change()

    def _require(self, program: str, path: str) -> None:
        if "/" in program and not shutil.which(self.worktree / program):
            raise EngineError("missing", f"{program} is not an executable file where the job runs")
        if "/" not in program and not shutil.which(program, path=path):
            raise EngineError("missing", f"{program} is not installed: it is not on PATH ({path})")

    def _stream(
        self, on_line: OnLine | None, *, echo: bool, keeps_tail: bool = False
    ) -> LineBuffer:
        def deliver(piece: bytes) -> None:
            redacted = self.output.write(piece, raw_only=on_line is not None)
            if keeps_tail and self.on_output:
                self.on_output(piece)
            if keeps_tail:
                # Redacted before it is cut, so that no secret is cut in two.
                tail = self._stdout_tail + redacted[-_OUTPUT_KEPT_BYTES:]
                self._stdout_tail = tail[-_OUTPUT_KEPT_BYTES:]
            if on_line:
                for line in piece.decode(errors="replace").removesuffix("\n").split("\n"):
                    on_line(line)
            elif echo and (text := piece.rstrip()):
                start = text.rfind(b"\n") + 1
                self.report_activity(text[start : start + _ACTIVITY_BYTES].decode(errors="replace"))

        return LineBuffer(deliver)


class SetupError(Exception):
    def __init__(self, message: str, exit_code: int | None = None) -> None:
        super().__init__(message)
        self.exit_code = exit_code


@dataclass
class Workspace:
    slot: Slot
    user_only: UserOnlySettings
    sandbox: Sandbox | None
    log: Log
    timeout: float
    locks: Sequence[int]
    variables: dict[str, str]
    """What its programs get on top of the user's environment."""
    included: list[str]
    _commands: Sequence[str] = ()
    _checkouts: Sequence[Path] = ()
    _borrowed: Sequence[Borrowed] = ()
    _hints: list[str] = field(default_factory=list)

    @property
    def cwd(self) -> Path:
        """Where its programs see the worktree."""
        repo, home = self.slot.repo, Path.home().resolve()
        if self.sandbox and repo.checkout and not home.is_relative_to(repo.checkout):
            return repo.checkout
        if self.sandbox and home.name and home.is_dir():
            return visible_worktrees_home() / repo.name
        return self.slot.worktree.path

    @cached_property
    def user_env(self) -> dict[str, str]:
        """The user's environment, less what is withheld from jobs."""
        return job_environment(self.user_only)

    @cached_property
    def _agent_env(self) -> dict[str, str]:
        return job_environment(self.user_only, is_agent=True)

    @cached_property
    def build(self) -> IncrementalBuild:
        return IncrementalBuild(self.slot, self.cwd, self.log)

    @property
    def home(self) -> Home:
        overlays = bool(self.sandbox and self.sandbox.overlays)
        # Beside it may lie the downloads of an earlier release, with environments among them.
        downloads = self.slot.repo.state_dir / "downloads/v2"
        return Home(self.slot.directory / "home", downloads, overlays)

    async def prepare(
        self,
        commit: Oid,
        setup: Setup | None,
        commands: Sequence[str],
        contest: RunId | None = None,
        incremental: Incremental | None = None,
    ) -> SetupOutputs:
        """Prepare for the commands, and return what the worktree got beside the commit."""
        slot, worktree, private = self.slot, self.slot.worktree, self.slot.private
        if setup:
            commands = [*commands, *filter(None, [setup.install, setup.command])]
        if setup and setup.install:  # Poetry, for one, would install into the user's active one
            self._withhold(["VIRTUAL_ENV"])
        cache = SetupCache(slot, commit, setup, self.included, self.home, self.log)
        reset = cache.reset_worktree(self.user_env, f"{self.cwd} {self.sandbox}")
        await all_of([reset, private.create(commit, contest)])
        await in_thread(private.put_index, worktree.pristine_index)
        self._hints += await check_out_submodules(private, worktree.path, commit)
        await in_thread(self._prepare_files, cache.kept)
        hooks = await UserHooks.of(slot.repo, ["post-checkout"])
        self._commands = [*commands, *hooks.texts()]
        await self._find_borrowed()
        if hooks.names:
            await self._after_checkout(hooks, commit)
        if not self.sandbox:
            await cache.renew_python_manifests()
        await self._provide("install", cache)
        # What is kept must not refer to the build caches, which end with the job.
        if is_kept := cache.may_keep("setup"):
            await self._provide("setup", cache)
        if incremental:
            await self._restore_build_caches(commit, incremental)
        if not is_kept:
            await self._provide("setup", cache)
        for borrowed in self._borrowed:
            make_mount_point(worktree.path, borrowed)
        await in_thread(remove_tree, self._scratch)
        self._scratch.mkdir()
        if setup or self.included or hooks.names or self._borrowed:
            return await self.record_outputs(commit)
        return self._with_restored(SetupOutputs())

    async def drop_caches(self) -> None:
        """Undo what `prepare` did for an incremental build, so that it can be called again."""
        self.log.write_line("trying again without the build caches")
        for name in ("PATH", "GOCACHE"):
            self.variables.pop(name, None)
        del self.build
        await in_thread(remove_tree, self.slot.scratch)
        self.slot.scratch.mkdir(mode=0o700)

    async def record_outputs(self, commit: Oid) -> SetupOutputs:
        outputs = await record_setup_outputs(self.slot.worktree, commit, self.log.secrets)
        return self._with_restored(outputs)

    def environment(self, borrowed: Sequence[Borrowed] | None = None) -> LocalEnvironment:
        """Return the environment that runs `setup`, a check or a hook."""
        borrowed = self._borrowed if borrowed is None else borrowed
        return LocalEnvironment(
            self.slot.worktree.path,
            self._scratch,
            self.user_env | self.variables,
            {},
            self.log,
            self.timeout,
            self.locks,
            self._job_sandbox(self.sandbox, borrowed) if self.sandbox else None,
            self.slot.repo.checkout,
        )

    async def agent_environment(
        self, state: EngineState, *, read_only: bool, many_programs: bool
    ) -> LocalEnvironment:
        """Return the environment that runs an agent."""
        environment = self.environment()
        environment.env = self._agent_env | self.variables
        environment.keys = local_credentials(self.user_only)
        add_secrets_in(self.log.secrets, state.logins)
        if not (self.sandbox and self.sandbox.overlays):
            environment.env |= await self.slot.private.user_config_copy()
        if self.sandbox:
            environment.sandbox = self._job_sandbox(
                self.sandbox, self._borrowed, read_only=read_only
            )
            environment.sandbox.engine = state
            environment.sandbox.keep_writes_in = self.home.job_layer if many_programs else None
        return environment

    def explain_failure(self, output: str) -> str | None:
        explained = explain_failure(self.user_only, output, sandboxed=self.sandbox is not None)
        return "\n".join(filter(None, [*self._hints, explained])) or None

    @property
    def _scratch(self) -> Path:
        return self.slot.scratch / "files"

    def _with_restored(self, outputs: SetupOutputs) -> SetupOutputs:
        restored = map(utf8_safe, self.build.in_worktree)
        return outputs.model_copy(update={"paths": (*outputs.paths, *restored)})

    def _withhold(self, names: Iterable[str]) -> None:
        for name in names:
            self.user_env.pop(name, None)
            self._agent_env.pop(name, None)

    def _prepare_files(self, kept: Sequence[Stage]) -> None:
        """Clear the home, copy the included files, and point the environment at the worktree."""
        slot, env = self.slot, self.user_env
        self.home.clear(kept)
        copy_included(slot.worktree, self.included)
        for name in ("build", "files"):
            (slot.scratch / name).mkdir(exist_ok=True)
        self.variables |= own_build_directories(env, slot.scratch / "build", self.cwd)
        own = Path.home() / ".cache/cyberine" if self.sandbox else slot.scratch / "build"
        self.variables |= own_environments(own / "environments")
        if self.sandbox:
            self.variables |= shared_package_store(env, slot.worktree.path)
        else:
            self.variables |= redirected_to_worktree(slot, env)
            slot.worktree.link(slot.private.git_dir)
            link_siblings(slot.worktree)

    async def _find_borrowed(self) -> None:
        repo = self.slot.repo
        if self.sandbox:
            env = self._agent_env | self.variables
            texts = [*self._commands, *(env[name] for name in env if not name.endswith("PWD"))]
            others = checkouts_named_in(repo, [*texts, env.get("PWD", "")])
            others = [path for path in others if not Path.home().resolve().is_relative_to(path)]
            self._checkouts = [self.cwd, *(path for path in others if path != self.cwd)]
            users = [path for path in self._checkouts if path == repo.checkout or path in others]
            self._borrowed = await borrowed_paths(self.slot.worktree, users, texts)
            for inner in (path for path in others if self.cwd in path.parents):
                make_mount_point(
                    self.slot.worktree.path, Borrowed(self.cwd, str(inner.relative_to(self.cwd)))
                )

    def _job_sandbox(
        self, sandbox: Sandbox, borrowed: Sequence[Borrowed], *, read_only: bool = False
    ) -> JobSandbox:
        slot, private = self.slot, self.slot.private
        mounts = []
        for checkout in sorted(self._checkouts):
            mounts.append(Mount(slot.worktree.path, checkout, writable=not read_only))
            mounts.append(Mount(private.gitfile, checkout / ".git"))
        for repository in (private, *(one.private for one in submodules_of(private))):
            mounts += _mounts_of(repository)
        own = (slot.scratch / "build", self._scratch)
        mounts += [Mount(path, path, writable=True) for path in own]
        mounts += [Mount(one.place, one.place) for one in borrowed if one.place.is_file()]
        return JobSandbox(
            sandbox,
            slot.scratch / "sandbox",
            self.home,
            self.cwd,
            mounts,
            borrowed=[one.place for one in borrowed if one.place.is_dir()],
            hidden=[slot.repo.git_dir],
            mentioned=[*self._commands, str(slot.repo.root)],
        )

    async def _after_checkout(self, hooks: UserHooks, commit: Oid) -> None:
        """Run the user's post-checkout hook, as `git worktree add` would."""
        environment = self.environment()
        async with hooks.installed(self.slot, self.cwd) as run_hook:
            try:
                code = await environment.execute(
                    run_hook("post-checkout", "0" * len(commit), commit, "1")
                )
            except TimeoutError:
                raise SetupError(
                    f"the post-checkout hook ran for over {duration(self.timeout)}"
                ) from None
        add_secrets_in(self.log.secrets, self.slot.worktree.path.glob(".env"))
        if code:  # as in git, the checkout is still valid
            output = last_lines(environment.last_output(), 1)
            self._hints.append(
                f"The post-checkout hook failed in the job ({output}); "
                "name the files that it would copy in .worktreeinclude."
            )
        await in_thread(self.home.clear)

    async def _restore_build_caches(self, commit: Oid, incremental: Incremental) -> None:
        env = self.user_env | self.variables
        variables = await self.build.start(commit, incremental.trusted, env)
        if "CCACHE_DIR" in variables:  # the user's settings may name other caches, or loosen keys
            self._withhold(name for name in env if name.startswith("CCACHE_"))
        self.variables |= variables
        if incremental.for_agent:
            self.build.hide_from_git()

    async def _provide(self, stage: Stage, cache: SetupCache) -> None:
        """Run `install` or `setup`, unless what it made has been kept, and keep what it makes."""
        command, setup = cache.command_of(stage), cache.setup
        if stage in cache.kept:
            if command:
                self.log.write_line(f"not run again, as its inputs are the same: {command}")
        elif command and setup:
            await cache.before(stage)
            try:
                borrowed = await self._run_in_own_environment(stage, command, setup.timeout)
            finally:
                await cache.after()
            if cache.may_keep(stage):
                rewrote = (await self.record_outputs(cache.commit)).tree is not None
                await cache.save(stage, [one.path for one in borrowed], rewrote=rewrote)
            if self.sandbox and await cache.is_unaffected_by_agents(stage):
                await share_downloads(self.home, stage)
            await self._find_borrowed()  # less what the command has made for itself
        elif stage == "install":
            await cache.save(stage)

    async def _run_in_own_environment(
        self, stage: Stage, command: str, timeout: float
    ) -> Sequence[Borrowed]:
        """Run the command, and return what it had to borrow from the user's checkout.

        One that makes a `.venv` must not find the user's there, with packages of other sources. So
        it gets such a directory only if it names it in full, or fails without it.
        """
        named = [one for one in self._borrowed if str(one.place) in command]
        try:
            await self._run(stage, command, timeout, named)
            if await in_thread(self.home.hide_replaced_virtualenvs, stage):
                self.log.write_line("trying again without the packages of your own virtualenv")
                await self._run(stage, command, timeout, named)
        except SetupError as error:
            await self._find_borrowed()
            others = [one.path for one in self._borrowed if one not in named]
            if not (others and error.exit_code):
                raise
            self.log.write_line(f"trying again with your checkout's {abbreviate_list(others)}")
            await self._run(stage, command, timeout, self._borrowed)
            return self._borrowed
        return named

    async def _run(
        self, stage: Stage, command: str, timeout: float, borrowed: Sequence[Borrowed]
    ) -> None:
        self.log.write_line(f"$ {command}")
        environment = self.environment(borrowed)
        env = dict(environment.env)
        if stage == "install":  # what it makes may serve a job with another port
            del env["CYBERINE_PORT"]
        if any((one.place / "pyvenv.cfg").exists() for one in {*self._borrowed} - {*borrowed}):
            env["PIP_REQUIRE_VIRTUALENV"] = "1"  # or the system's pip would stand in for the user's
        environment.env = env
        if environment.sandbox:
            environment.sandbox.keep_writes_in = self.home.layer_of(stage)
        try:
            async with waiting("in setup") as report:
                await report(f"{stage} to finish")
                code = await environment.execute(shell_command(command), timeout=timeout)
        except TimeoutError:
            raise SetupError(f"{stage} did not end within {duration(timeout)}") from None
        if code:
            output = last_lines(environment.last_output(), 15)
            raise SetupError(f"{stage} failed (exit {code}):\n{output}", code)


def _mounts_of(private: PrivateRepository) -> list[Mount]:
    store = private.borrowed.resolve()
    alternates = (private.reader_dir / "objects/info/alternates").read_bytes().splitlines()[2:]
    configs = private.directory.glob("*-config")
    return [
        Mount(private.git_dir, private.git_dir, writable=True),
        Mount(store / "objects", private.borrowed / "objects"),
        Mount(store / "lfs/objects", private.borrowed / "lfs/objects"),
        *(Mount(path, path) for path in (*map(Path, map(os.fsdecode, alternates)), *configs)),
    ]


@dataclass(frozen=True)
class WorkspaceManager:
    pool: Pool
    user_only: UserOnlySettings
    limit: int
    owner: RunId

    @asynccontextmanager
    async def take(
        self,
        queue: str | None,
        run: RunId,
        step: str,
        timeout: float,
        lane: str | None = None,
        preferred: str | None = None,
        *,
        has_conversation: bool = False,
    ) -> AsyncIterator[Workspace]:
        """Wait for a free workspace. Agents and checks queue apart, so that neither starves.

        The user's own shell has no queue: it neither waits for a job, nor keeps one waiting.
        """
        sandbox = await sandbox_for(self.user_only)
        async with (
            file_semaphore(state_home() / queue, self.limit) if queue else nullcontext() as permit,
            self.pool.borrow(size=self.limit, lane=lane, preferred=preferred) as slot,
        ):
            # Some programs treat a path with a dot-directory in it as hidden.
            if not sandbox and has_dot_directory(slot.worktree.path):
                await slot.move_to_visible_path()
            await in_thread(remove_tree, slot.scratch)
            slot.scratch.mkdir(mode=0o700)
            included = await included_paths(slot.repo)
            secrets = await secrets_of(slot.repo, self.user_only, included)
            log_path = new_log_path(slot.repo, self.owner, step)
            with (
                reserve_ports() as port,
                open_log(log_path, secrets, has_conversation=has_conversation) as log,
            ):
                own = {
                    "CYBERINE_RUN": run,
                    "CYBERINE_PORT": str(port),
                    SLOT_VARIABLE: str(slot.directory),
                }
                locks = [*([permit.fd] if permit else []), *slot.locks]
                try:
                    yield Workspace(
                        slot, self.user_only, sandbox, log, timeout, locks, own, included
                    )
                finally:
                    slot.unlink_private_repository()
