"""Running the user's commit hooks on a tree that is about to land, away from their checkout."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from cyberined.git.history import commit_tree
from cyberined.git.repository import Repository
from cyberined.model.ids import Oid
from cyberined.model.orders import Setup
from cyberined.text import duration, last_lines
from cyberined.workers.station import SetupError, Station

# `pre-commit` too, although git skips it for a merge: no agent's commit has faced it.
_HOOKS = ("pre-commit", "pre-merge-commit", "prepare-commit-msg", "commit-msg")


class HookError(Exception):
    pass


@dataclass(frozen=True)
class CommitHooks:
    folder: Path
    names: tuple[str, ...]

    @classmethod
    async def of(cls, repo: Repository) -> Self:
        """Those of the main checkout, so that a result cannot bring its own."""
        folder = await repo.hooks_folder()
        return cls(folder, tuple(name for name in _HOOKS if os.access(folder / name, os.X_OK)))

    async def run(
        self, at: Station, setup: Setup | None, parent: Oid, tree: Oid, message: str
    ) -> tuple[Oid, str]:
        worktree, bench = at.slot.worktree, at.bare_bench
        staged = await commit_tree(worktree.repo.git, tree, [parent], message)
        try:
            await at.prepare(staged, setup)
        except SetupError as error:
            raise HookError(f"the commit hooks could not run: {error}") from None
        await worktree.detach(parent)  # which leaves the whole change staged
        message_file = bench.scratch / "COMMIT_EDITMSG"
        message_file.write_text(message, encoding="utf-8")
        arguments = {
            "prepare-commit-msg": [str(message_file), "merge"],
            "commit-msg": [str(message_file)],
        }
        for name in self.names:
            hook = ["git", "-c", f"core.hooksPath={self.folder}", "hook", "run", name]
            heard = replace(bench)
            try:
                code = await heard.execute([*hook, "--", *arguments.get(name, [])])
            except TimeoutError:
                raise HookError(f"the {name} hook ran for over {duration(bench.timeout)}") from None
            if code:
                raise HookError(f"the {name} hook refused: {last_lines(heard.last_output(), 15)}")
        return await worktree.staged_tree(), os.fsdecode(message_file.read_bytes())
