"""The checks that one job's agent asks for: one at a time, and only so many.

They are the run's own steps. So the check of the job's result is answered from the record, or
joins the one that is still running, if the agent has changed nothing since it asked.
"""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

from cyberined.git.command import Git
from cyberined.git.commits import tree_of
from cyberined.model.check_reply import CheckReply
from cyberined.model.names import Oid

MAX_CHECKS_OF_A_JOB = 10
_Checking = Coroutine[Any, Any, CheckReply]


@dataclass
class AgentChecks:
    git: Git
    in_background: Callable[[object, Callable[[], _Checking]], asyncio.Task[CheckReply]]
    check: Callable[[Oid], _Checking]
    _by_tree: dict[Oid, asyncio.Task[CheckReply]] = field(default_factory=dict)
    _started: int = 0

    async def ask(self, commit: Oid) -> CheckReply:
        """Return the reply for the commit's tree. Asking again never runs a check again."""
        tree = await tree_of(self.git, commit)
        self.stop_all_but(tree)
        if tree not in self._by_tree:
            if self._started == MAX_CHECKS_OF_A_JOB:
                return CheckReply.refusal(f"a job gets {MAX_CHECKS_OF_A_JOB} checks at most")
            self._started += 1
            self._by_tree[tree] = self.in_background(object(), lambda: self.check(commit))
        return await asyncio.shield(self._by_tree[tree])

    def stop_all_but(self, tree: Oid | None) -> None:
        """Stop the check of files that the agent has since changed."""
        for other, task in list(self._by_tree.items()):
            if other != tree and task.cancel():
                del self._by_tree[other]
