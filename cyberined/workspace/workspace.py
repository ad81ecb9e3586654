"""What one job has to itself: a worktree, a repository, a sandbox, services and a log."""

import logging
import re
import secrets
import shutil
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from cyberined.engines.base import EngineState
from cyberined.errors import CyberineError
from cyberined.git.leftovers import SetupOutputs
from cyberined.git.snapshot import record_setup_outputs
from cyberined.git.worktree import check_out_submodules
from cyberined.model.artifacts import ARTIFACTS_VARIABLE
from cyberined.model.base import FrozenModel
from cyberined.model.names import Oid, RunId
from cyberined.model.settings import UserOnlySettings, port_variable
from cyberined.model.shell_scripts import shell_command
from cyberined.model.steps import Incremental, Setup
from cyberined.sandbox.base import JobRepository, Sandbox, Session, SessionSpec, ViewSpec
from cyberined.sandbox.borrowed import Borrowed, make_mount_point
from cyberined.sandbox.choice import sandbox_for
from cyberined.sandbox.home import Stage
from cyberined.sandbox.network import reserve_ports
from cyberined.system.files import (
    has_dot_directory,
    is_real_directory,
    remove_tree,
    state_home,
    write_atomically,
)
from cyberined.system.locks import file_semaphore, try_lock, waiting
from cyberined.system.log import Log, open_log
from cyberined.system.tasks import all_of, in_thread, uninterrupted
from cyberined.text import abbreviate_list, duration, last_lines, one_line, utf8_safe
from cyberined.workspace.checkout_files import (
    UserHooks,
    add_secrets_in,
    copy_included,
    included_paths,
    secrets_of,
)
from cyberined.workspace.environment import LocalEnvironment, SetupError
from cyberined.workspace.incremental import IncrementalBuild
from cyberined.workspace.pool import SLOT_VARIABLE, Pool, Slot, new_log_path
from cyberined.workspace.services import Services
from cyberined.workspace.setup_cache import SetupCache
from cyberined.workspace.variables import (
    expanded,
    explain_withheld,
    job_environment,
    local_credentials,
    own_build_directories,
    own_environments,
    proxies_in,
    unknown_names,
    without_engine_settings,
    without_proxy_for_loopback,
)

Notify = Callable[[str], Awaitable[None]]
"""Tells the user something that does not stop a job."""

_TEARDOWN_SECONDS = 300
_TEARDOWN_TRIES = 3
_KILLED = (-9, 128 + 9)


async def log_notice(text: str) -> None:
    logging.getLogger(__name__).warning("%s", text)


class _DueTeardown(FrozenModel):
    """The record beside a worktree of a `teardown` that has yet to run, even after a crash."""

    owner: RunId
    setup: Setup
    identity: dict[str, str]

    async def close(self, slot: Slot, problem: str | None, notify: Notify) -> None:
        """Report what went wrong, if anything did, and remove the record."""
        if problem:
            await notify(f"a job of {self.identity['CYBERINE_RUN']} was not cleaned up: {problem}")
        slot.teardown_path.unlink(missing_ok=True)


@dataclass
class Workspace:
    slot: Slot
    session: Session
    log: Log
    owner: RunId
    included: list[str]
    held: AsyncExitStack
    """What the job holds until after `teardown`, such as its log, its session and its ports."""
    locks: list[int]
    notify: Notify
    timeout: float = _TEARDOWN_SECONDS
    identity: dict[str, str] = field(default_factory=dict)
    """The variables that differ from job to job, such as its name and its ports."""
    variables: dict[str, str] = field(default_factory=dict)
    """What the job's programs get beside the user's environment, `identity` and `[env]`."""
    _setup: Setup | None = None
    _services: Services | None = None
    _stack: AsyncExitStack = field(default_factory=AsyncExitStack)
    """Undoes the preparation: runs `teardown`, stops the services, and frees their ports."""
    _commands: Sequence[str] = ()
    _hints: list[str] = field(default_factory=list)

    @property
    def cwd(self) -> Path:
        """Where the job's programs see the worktree."""
        return self.session.cwd

    @property
    def user_only(self) -> UserOnlySettings:
        return self.session.user_only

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

    async def prepare(
        self,
        commit: Oid,
        setup: Setup | None,
        commands: Sequence[str],
        contest: RunId | None = None,
        incremental: Incremental | None = None,
    ) -> SetupOutputs:
        """Check out the commit, run `install` and `setup`, and start the services.

        `commands` are those that the job will run, whose paths the sandbox must show. With
        `contest`, the repository lacks the work of that run's other competitors. Return what the
        worktree has beside the commit's files.
        """
        await self.end()
        slot, worktree, private = self.slot, self.slot.worktree, self.slot.private
        session, self._setup = self.session, setup
        if setup and setup.install:  # Poetry, for one, would install into the user's active one
            self._withhold(["VIRTUAL_ENV"])
        cache = SetupCache(slot, commit, setup, self.included, session.home, self.log)
        reset = cache.reset_worktree(self.user_env, session.surroundings)
        await all_of([reset, private.create(commit, contest), self._connect()])
        await in_thread(private.put_index, worktree.pristine_index)
        self._hints += await check_out_submodules(private, worktree.path, commit)
        await in_thread(self._prepare_files, cache.kept)
        hooks = await UserHooks.of(slot.repo, ["post-checkout"])
        self._commands = [*commands, *(setup.texts if setup else ()), *hooks.texts()]
        await self._note_needs()
        if "PATH" in self._declared and not shutil.which("sh", path=self.environment().env["PATH"]):
            raise SetupError('PATH in [env] leads to no shell; end it with ":$PATH"')
        if hooks.names:
            await self._after_checkout(hooks, commit)
        if not session.has_own_home:
            await cache.renew_python_manifests()
        services = await self._begin_services(setup)
        await self._provide("install", cache)
        services.start("install", self._service_environment)
        await services.until_ready()
        if session.spec.is_check and session.reaches_the_machine:
            in_turn = file_semaphore(state_home() / "checks on the machine's network", 1)
            self.locks.append((await self.held.enter_async_context(in_turn)).fd)
        # A setup whose output is kept must not see the build caches, which end with the job.
        if is_kept := cache.may_keep("setup"):
            await self._provide("setup", cache)
        if incremental:
            await self._restore_build_caches(commit, incremental)
        if not is_kept:
            await self._provide("setup", cache)
        for borrowed in session.borrowed:
            make_mount_point(worktree.path, borrowed)
        services.start("setup", self._service_environment)
        await services.until_ready()
        for entry in session.spec.files.iterdir():
            if not (entry == slot.artifacts and is_real_directory(entry)):  # a service may use it
                await in_thread(remove_tree, entry)
        slot.artifacts.mkdir(exist_ok=True)
        if setup or self.included or hooks.names or session.borrowed:
            return await self.record_outputs(commit)
        return self._with_restored(SetupOutputs())

    async def end(self) -> None:
        """Run `teardown` and stop the services, if `prepare` has got that far."""
        await uninterrupted(self._stack.aclose())
        self._services = None

    async def drop_caches(self) -> None:
        """Undo what `prepare` did for an incremental build, so that it can be called again."""
        await self.end()
        self.log.write_line("trying again without the build caches")
        self.variables.clear()
        del self.build
        await in_thread(_clear_scratch, self.slot)

    async def record_outputs(self, commit: Oid) -> SetupOutputs:
        outputs = await record_setup_outputs(self.slot.worktree, commit, self.log.secrets)
        return self._with_restored(outputs)

    def environment(self, spec: ViewSpec | None = None) -> LocalEnvironment:
        """Return the environment that runs `setup`, a check or a hook."""
        return self._environment(spec or ViewSpec(), self.user_env)

    async def agent_environment(
        self, state: EngineState, *, read_only: bool, many_programs: bool
    ) -> LocalEnvironment:
        """Return the environment that runs an agent.

        If the engine starts `many_programs`, each sees what the earlier ones wrote to the home.
        """
        env = self._agent_env
        if not self.session.home.overlays:
            env = env | await self.slot.private.user_config_copy()
        spec = ViewSpec(engine=state, read_only=read_only)
        environment = self._environment(spec, env, is_agents=True)
        environment.keys = local_credentials(self.user_only)
        add_secrets_in(self.log.secrets, state.logins)
        await self.session.network.let_through(state.endpoints)
        if many_programs:
            environment.keep_home_writes()
        return environment

    def explain_failure(self, output: str) -> str | None:
        hints = [*self._hints, *(self._services.explain_failure() if self._services else ())]
        if self._setup and self._services and (unreached := self.session.unreached(output)):
            for port, variable in self._setup.ports_of_no_service().items():
                if any(re.search(rf"port {port}\b", service) for service in unreached):
                    hints.append(self._services.describe_stray(variable, port))
        hints += [*self.session.explain_failure(output), *explain_withheld(self.user_only, output)]
        return "\n".join(hints) or None

    async def tear_down_after_a_crash(self, due: _DueTeardown) -> None:
        """Run the `teardown` of a job that was cut short, in the worktree as that job left it."""
        self._setup, self._commands, self.identity = due.setup, due.setup.texts, due.identity
        await self._connect()
        await in_thread(self._point_at_worktree)
        await self._note_needs()
        await self._tear_down(due)

    @property
    def _declared(self) -> dict[str, str]:
        return self._setup.env if self._setup else {}

    def _environment(
        self, spec: ViewSpec, user_env: dict[str, str], *, is_agents: bool = False
    ) -> LocalEnvironment:
        env, identity = user_env | self.variables, self.identity
        if spec.stage == "install":  # its output may serve a job with another name and ports
            # They read as 0 and are not unset, as an install may need a URL to be well-formed.
            values = expanded(self._declared, env | dict.fromkeys(identity, "0"))
            identity = {name: identity[name] for name in ("CYBERINE_RUN", SLOT_VARIABLE)}
        else:
            values = expanded(self._declared, env | identity)
        values = without_engine_settings(values) if is_agents else values
        return LocalEnvironment(
            self.slot.worktree.path,
            self.session.spec.files,
            env | values | identity,
            {},
            self.log,
            self.timeout,
            [*self.locks, *(self._services.locks if self._services else ())],
            self.session.view(spec),
            self.session.space,
            is_agents=is_agents,
            declared={name: env.get(name) for name in values},
            checkout=self.slot.repo.checkout,
        )

    def _service_environment(self, log: Log, directory: Path) -> LocalEnvironment:
        environment = self.environment(ViewSpec(service_directory=directory))
        # What a service writes counts towards the job's space, and stops the job's own program.
        return replace(environment, output=log, space=None)

    def _with_restored(self, outputs: SetupOutputs) -> SetupOutputs:
        restored = map(utf8_safe, self.build.in_worktree)
        return outputs.model_copy(update={"paths": (*outputs.paths, *restored)})

    def _withhold(self, names: Iterable[str]) -> None:
        for name in names:
            self.user_env.pop(name, None)
            self._agent_env.pop(name, None)

    async def _connect(self) -> None:
        await self.session.connect(self._setup.fixed_ports if self._setup else ())
        if proxies := proxies_in(self.user_env):
            await self.session.network.let_through(proxies)
            self.variables |= without_proxy_for_loopback(self.user_env)

    def _prepare_files(self, kept: Sequence[Stage]) -> None:
        self.session.home.clear(kept)
        copy_included(self.slot.worktree, self.included)
        self._point_at_worktree()

    def _point_at_worktree(self) -> None:
        session, build = self.session, self.session.spec.build
        for directory in (build, session.spec.files, self.slot.artifacts):
            directory.mkdir(exist_ok=True)
        self.variables |= own_build_directories(self.user_env, build, self.cwd)
        own = Path.home() / ".cache/cyberine" if session.has_own_home else build
        self.variables |= own_environments(own / "environments")
        self.variables |= session.present_worktree(self.user_env)

    async def _note_needs(self) -> None:
        await self.session.note_needs(self._commands, self._agent_env | self.variables)

    async def _begin_services(self, setup: Setup | None) -> Services:
        """Start the services that need only the checkout, and see to it that `teardown` runs."""
        services = Services(setup.services if setup else {}, self.session, self.log, self._stack)
        self._services = services
        await services.take_ports(setup.fixed_ports if setup else ())
        if setup and not self.session.network.is_private:
            await services.require_no_other_server(setup.ports_of_no_service())
        self.identity |= {port_variable(name): str(one) for name, one in services.ports.items()}
        if setup and (unknown := unknown_names(setup.env, self.identity | self.user_env)):
            known = ", ".join(name for name in self.identity if "PORT" in name or "JOB" in name)
            raise SetupError(f"[env] uses ${unknown[0]}, which jobs do not have. They have {known}")
        if setup and setup.teardown:
            due = _DueTeardown(owner=self.owner, setup=setup, identity=self.identity)
            write_atomically(self.slot.teardown_path, due.model_dump_json(), durably=True)
            self._stack.push_async_callback(self._tear_down, due)
        services.start("checkout", self._service_environment)
        return services

    async def _tear_down(self, due: _DueTeardown) -> None:
        """Run `teardown`, or leave its record if that has to be done later."""
        if self.slot.has_uncollected_work:  # the command might change that work
            return
        command = str(due.setup.teardown)
        self.log.write_line(f"$ {command}")
        environment = replace(self.environment(), timeout=_TEARDOWN_SECONDS)
        try:
            code = await environment.execute(shell_command(command))
        except TimeoutError:
            problem = f"teardown did not end within {duration(_TEARDOWN_SECONDS)}"
        except OSError:
            return
        else:
            if code in _KILLED or (code and self.session.network.has_ended):
                return
            output = last_lines(environment.last_output(), 1) or "it printed nothing"
            problem = f"teardown failed (exit {code}): {output}" if code else ""
        await due.close(self.slot, problem, self.notify)

    async def _after_checkout(self, hooks: UserHooks, commit: Oid) -> None:
        """Run the user's post-checkout hook, as `git worktree add` would."""
        environment = self.environment(ViewSpec(needs_outside=True))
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
        await in_thread(self.session.home.clear)

    async def _restore_build_caches(self, commit: Oid, incremental: Incremental) -> None:
        env = self.user_env | self.variables
        variables = await self.build.start(commit, incremental, env)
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
            if self.session.has_own_home and await cache.is_unaffected_by_agents(stage):
                await self.session.home.share_downloads(stage)
            await self._note_needs()  # less what the command has made for itself
        elif stage == "install":
            await cache.save(stage)

    async def _run_in_own_environment(
        self, stage: Stage, command: str, timeout: float
    ) -> Sequence[Borrowed]:
        """Run the command, and return what it had to borrow from the user's checkout.

        A command that makes a `.venv` must not find the user's there, with other packages in it.
        So it gets such a directory only if it names its full path, or fails without it.
        """
        named = [one for one in self.session.borrowed if str(one.place) in command]
        try:
            await self._run(stage, command, timeout, named)
            if await in_thread(self.session.home.hide_replaced_virtualenvs, stage):
                self.log.write_line("trying again without the packages of your own virtualenv")
                await self._run(stage, command, timeout, named)
        except SetupError as error:
            await self._note_needs()
            others = [one.path for one in self.session.borrowed if one not in named]
            if not (others and error.exit_code):
                raise
            self.log.write_line(f"trying again with your checkout's {abbreviate_list(others)}")
            await self._run(stage, command, timeout, self.session.borrowed)
            return self.session.borrowed
        return named

    async def _run(
        self, stage: Stage, command: str, timeout: float, borrowed: Sequence[Borrowed]
    ) -> None:
        self.log.write_line(f"$ {command}")
        needs_outside = stage == "install" or not (self._setup and self._setup.services)
        environment = self.environment(ViewSpec(borrowed, stage=stage, needs_outside=needs_outside))
        if any(
            (one.place / "pyvenv.cfg").exists() for one in {*self.session.borrowed} - {*borrowed}
        ):
            # Or the system's pip would stand in for the user's.
            environment.env = {**environment.env, "PIP_REQUIRE_VIRTUALENV": "1"}
        try:
            async with waiting("in setup") as report:
                await report(f"{stage} to finish")
                code = await environment.execute(shell_command(command), timeout=timeout)
        except TimeoutError:
            fact = f"{stage} did not end within {duration(timeout)} (`limits.check_timeout`)"
            raise SetupError(fact) from None
        if code:
            output = last_lines(environment.last_output(), 15)
            shown = one_line(environment.redact(command), 60)
            raise SetupError(f"{stage} failed in `{shown}` (exit {code}):\n{output}", code)


def _clear_scratch(slot: Slot) -> None:
    remove_tree(slot.scratch)
    slot.scratch.mkdir(mode=0o700)


@dataclass(frozen=True)
class WorkspaceManager:
    pool: Pool
    user_only: UserOnlySettings
    limit: int
    owner: RunId
    notify: Notify = log_notice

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
        is_check: bool = False,
    ) -> AsyncIterator[Workspace]:
        """Wait for a free workspace. Agents and checks queue apart, so that neither starves.

        The user's own shell has no queue: it neither waits for a job, nor keeps one waiting.
        `lane` and `preferred` choose among the free slots, as in `Pool.borrow`.
        """
        sandbox = await sandbox_for(self.user_only)
        async with (
            file_semaphore(state_home() / queue, self.limit) if queue else nullcontext() as permit,
            # Each agent may keep its own worktree while it waits for a check.
            self.pool.borrow(size=2 * self.limit, lane=lane, preferred=preferred) as slot,
        ):
            await self._finish_teardown(slot, sandbox)
            # Some programs treat a path with a dot-directory in it as hidden.
            if not sandbox.confines and has_dot_directory(slot.worktree.path):
                await slot.move_to_visible_path()
            async with self._open(
                slot, sandbox, step, has_conversation=has_conversation, is_check=is_check
            ) as workspace:
                workspace.timeout = timeout
                workspace.locks += [permit.fd] if permit else []
                workspace.identity |= {
                    "CYBERINE_RUN": run,
                    "CYBERINE_JOB": f"cyberine_{secrets.token_hex(6)}",
                    "CYBERINE_PORT": str(workspace.held.enter_context(reserve_ports())),
                    ARTIFACTS_VARIABLE: str(slot.artifacts),
                    SLOT_VARIABLE: str(slot.directory),
                }
                yield workspace

    async def finish_teardowns(self) -> None:
        """Run each `teardown` that has been left undone, unless its job's work is uncollected."""
        for slot in self.pool.slots():
            if slot.teardown_path.exists() and (lock := try_lock(slot.lock_path)):
                with lock:
                    if not slot.has_uncollected_work:
                        await slot.clean_up()
                        slot.dirty_marker.touch()
                        sandbox = await sandbox_for(self.user_only)
                        await self._finish_teardown(replace(slot, locks=(lock.fd,)), sandbox)
                        slot.dirty_marker.unlink(missing_ok=True)

    async def _finish_teardown(self, slot: Slot, sandbox: Sandbox) -> None:
        """Run the `teardown` that has been left undone in a slot, which the caller holds."""
        try:
            due = _DueTeardown.model_validate_json(slot.teardown_path.read_bytes())
        except (FileNotFoundError, ValueError):
            return
        problem, theirs = "teardown was cut short each time", replace(self, owner=due.owner)
        for _ in range(_TEARDOWN_TRIES):
            try:
                async with theirs._open(slot, sandbox, "teardown") as workspace:
                    await workspace.tear_down_after_a_crash(due)
            except (OSError, CyberineError) as error:  # or no job could use this slot again
                problem = f"teardown could not run: {error}"
            if not slot.teardown_path.exists():
                return
        await due.close(slot, problem, self.notify)

    @asynccontextmanager
    async def _open(
        self,
        slot: Slot,
        sandbox: Sandbox,
        step: str,
        *,
        has_conversation: bool = False,
        is_check: bool = False,
    ) -> AsyncIterator[Workspace]:
        await in_thread(_clear_scratch, slot)
        included = await included_paths(slot.repo)
        known = await secrets_of(slot.repo, sandbox.user_only, included)
        spec = SessionSpec(slot.directory, JobRepository(slot.worktree, slot.private), is_check)
        async with AsyncExitStack() as held:
            held.callback(slot.unlink_private_repository)
            path = new_log_path(slot.repo, self.owner, step)
            log = held.enter_context(open_log(path, known, has_conversation=has_conversation))
            session = await held.enter_async_context(sandbox.session(spec))
            locks = [*slot.locks]
            workspace = Workspace(
                slot, session, log, self.owner, included, held, locks, self.notify
            )
            try:
                yield workspace
            finally:
                await workspace.end()
