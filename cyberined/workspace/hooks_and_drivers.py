"""The parts of a merge or a commit that run the project's code: merge drivers and commit hooks."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cyberined.git.commits import MergedTree, commit_tree, parse_merge, tree_of
from cyberined.git.diff import staged_changes
from cyberined.git.snapshot import tracked_files
from cyberined.model.names import Oid
from cyberined.model.shell_scripts import SHELL_CANNOT_RUN
from cyberined.model.steps import Setup
from cyberined.system.files import read_untrusted
from cyberined.text import duration, last_lines
from cyberined.workspace.checkout_files import COMMIT_HOOKS, MERGE_HOOKS, UserHooks
from cyberined.workspace.collect import export_redacted
from cyberined.workspace.environment import SetupError
from cyberined.workspace.workspace import Workspace

_MAX_ROUNDS = 3
_MAX_OUTPUT_BYTES = 64 * 2**20
_HOOK_TOOLS = ("node_modules", ".venv")


class HookError(Exception):
    def __init__(self, message: str, *, is_refusal: bool = False) -> None:
        super().__init__(message)
        self.is_refusal = is_refusal
        """Whether the hook ran to its end and objects to the commit, so a repair may help."""


class MessageRefusedError(HookError):
    pass


@dataclass(frozen=True)
class NewCommit:
    """A commit that is about to be made."""

    tree: Oid
    parents: Sequence[Oid]
    messages: Sequence[str]
    """The messages in order of preference. The first that the hooks accept is used."""
    branch: str
    is_merge: bool = False
    """Whether `git merge` would make it, and not `git commit`."""
    topic_branch: str | None = None
    """The branch to commit on if the hooks refuse on `branch`, which is then only merged into."""

    @property
    def hooks(self) -> tuple[str, ...]:
        return MERGE_HOOKS if self.is_merge else COMMIT_HOOKS


async def run_commit_hooks(
    workspace: Workspace, hooks: UserHooks, commit: NewCommit, setup: Setup | None
) -> tuple[Oid, str]:
    """Return the tree and the message as the hooks leave them, or raise `HookError`.

    Some hooks take a ticket from the branch's name, and others forbid direct commits on it. So do
    as the user would: commit on the branch, and if that is refused, on a topic branch.
    """
    try:
        return await _commit_on(commit.branch, workspace, hooks, commit, setup)
    except HookError as error:
        if not (error.is_refusal and commit.topic_branch):
            raise
        first = error
    try:
        return await _commit_on(commit.topic_branch, workspace, hooks, commit, setup)
    except HookError as error:
        if str(error) == str(first):
            raise
        # Either refusal may be only about the branch, so a repair needs both.
        both = f"{first}\nOn {commit.topic_branch} in place of {commit.branch}, {error}"
        kind = type(first) if isinstance(first, MessageRefusedError) else type(error)
        raise kind(both, is_refusal=error.is_refusal) from None


async def _commit_on(
    branch: str, workspace: Workspace, hooks: UserHooks, commit: NewCommit, setup: Setup | None
) -> tuple[Oid, str]:
    slot = workspace.slot
    staged = await commit_tree(slot.repo.git, commit.tree, commit.parents, "Run the hooks\n")
    tools = [str(slot.repo.root / name) for name in _HOOK_TOOLS]
    try:
        await workspace.prepare(staged, setup, [*hooks.texts(), *tools])
    except SetupError as error:
        raise HookError(f"the commit hooks could not run: {error}") from None
    slot.private.switch_to(branch, commit.parents[0])  # which leaves the change staged
    if others := commit.parents[1:]:
        slot.private.put("MERGE_HEAD", "".join(f"{parent}\n" for parent in others).encode())
    async with hooks.installed(slot, workspace.cwd) as command:
        runner = _HookRunner(workspace, hooks.names, command)
        tree = await runner.on_files(commit.hooks[0], staged)
        errors = []
        for message in commit.messages:
            try:
                return tree, await runner.on_message(message, is_merge=commit.is_merge)
            except HookError as error:
                errors.append(error)
    raise MessageRefusedError(str(errors[0]), is_refusal=errors[0].is_refusal)


class _HookRunner(NamedTuple):
    workspace: Workspace
    names: Sequence[str]
    command: Callable[..., list[str]]

    async def on_files(self, name: str, staged: Oid) -> Oid:
        """Run the hook until it changes nothing. Many a hook fixes files and then exits 1."""
        slot, secrets = self.workspace.slot, self.workspace.log.secrets
        tree = await tree_of(slot.repo.git, staged)
        if name not in self.names:
            return tree
        for _ in range(_MAX_ROUNDS):
            error = await self._run(name)
            added = [one.path for one in await staged_changes(slot.private.reader, staged)]
            before, (tree, _) = tree, await tracked_files(slot.worktree, staged, secrets, added)
            if tree == before:
                if error:
                    raise error
                return tree
            await self.workspace.environment().execute(["git", "add", "--update"])
        raise HookError(
            f"the {name} hook changed files each of the {_MAX_ROUNDS} times that it ran"
        )

    async def on_message(self, message: str, *, is_merge: bool) -> str:
        private, name = self.workspace.slot.private, "MERGE_MSG" if is_merge else "COMMIT_EDITMSG"
        private.put(name, os.fsencode(message))
        path = str(private.git_dir / name)
        source = "merge" if is_merge else "message"
        for hook, *arguments in (("prepare-commit-msg", path, source), ("commit-msg", path)):
            if hook in self.names and (error := await self._run(hook, *arguments)):
                raise error
        return self.workspace.log.secrets.redact_text(private.read(name, _MAX_OUTPUT_BYTES))

    async def _run(self, name: str, *arguments: str) -> HookError | None:
        environment = self.workspace.environment()
        try:
            code = await environment.execute(
                self.command(name, *arguments), env={"GIT_EDITOR": ":"}
            )
        except TimeoutError:
            raise HookError(
                f"the {name} hook ran for over {duration(environment.timeout)}"
            ) from None
        if code == 0:
            return None
        hint = self.workspace.explain_failure(environment.last_output())
        output = last_lines(environment.last_output(), 15) or f"exit {code}"
        return HookError(
            f"the {name} hook refused: {output}" + (f"\n{hint[:-1]}" if hint else ""),
            is_refusal=code not in SHELL_CANNOT_RUN,
        )


async def merge_with_drivers(
    workspace: Workspace, ours: Oid, theirs: Oid, setup: Setup | None
) -> MergedTree | None:
    """Merge in a worktree of `ours`, with the user's merge drivers. None if that cannot be run."""
    slot = workspace.slot
    drivers = (await slot.repo.config()).by_name("merge", "driver").values()
    # A driver's script may be untracked, and named from the top of the checkout.
    scripts = [
        str(slot.repo.root / word) for line in drivers for word in line.split() if "/" in word
    ]
    merge = 'git merge-tree --write-tree -z --no-messages "$1" "$2" >"$3"'
    try:
        await workspace.prepare(ours, setup, [*drivers, *scripts])
        environment = workspace.environment()
        code = await environment.execute(
            ["sh", "-c", merge, "sh", ours, theirs, str(environment.scratch / "merge")]
        )
    except (SetupError, TimeoutError) as error:
        workspace.log.write_line(f"the merge drivers could not run: {str(error) or 'timeout'}")
        return None
    merged = parse_merge(read_untrusted(environment.scratch / "merge", _MAX_OUTPUT_BYTES), code)
    if merged is None:
        return None
    secrets = workspace.log.secrets
    commit, withheld = await export_redacted(
        slot.private, ours, merged.tree, "Merge\n", secrets, theirs
    )
    if withheld:
        workspace.log.write_line("the merge drivers wrote a secret, so their merge is not used")
        return None
    return merged._replace(tree=await tree_of(slot.repo.git, commit))
