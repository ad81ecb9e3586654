"""A workspace that the user works in by hand, and the edits that they leave there."""

from collections.abc import Sequence
from typing import NamedTuple

from cyberined.errors import CyberineError
from cyberined.git.commits import commit_tree, tree_of
from cyberined.git.leftovers import SetupOutputs
from cyberined.git.private_repository import AgentHistory
from cyberined.git.repository import Repository
from cyberined.git.store import set_ref
from cyberined.model.base import now
from cyberined.model.names import EDITS, Oid, RunId, escaped, result_ref
from cyberined.model.steps import JobResult, StepId
from cyberined.redaction import Secrets
from cyberined.system.locks import try_lock
from cyberined.system.process import kill_marked
from cyberined.system.tasks import in_thread
from cyberined.text import abbreviate_list
from cyberined.workspace.collect import collect
from cyberined.workspace.pool import SHELLS, Lease, Pool, Slot
from cyberined.workspace.workspace import Workspace

_SHELL_VARIABLE = "CYBERINE_SHELL"


def edits_ref(run: RunId, name: str) -> str:
    """Name the ref of edits that are not part of a result. `gc` leaves it, unlike `results/`."""
    return f"{EDITS}{run}/{escaped(name)}"


class ShellTarget(NamedTuple):
    """The work that a shell is opened on: a run's result, a candidate or a chunk."""

    run: RunId
    name: str
    work: Oid
    with_edits: Oid
    """`work`, or a commit on it with the edits from an earlier shell."""

    def lease(self, outputs: SetupOutputs, secrets: Secrets) -> Lease:
        job = JobResult(
            name="shell", role="implement", engine="shell", start=self.with_edits, started=now()
        )
        return Lease(
            owner=SHELLS,
            step_id=StepId(run=self.run, key="shell"),
            job=job,
            checked_out=self.with_edits,
            shell_base=self.work,
            lane=self.name,
            message="Edits made by hand\n",
            setup_outputs=outputs,
            secrets=tuple(secrets.fingerprints()),
        )


async def run_in(workspace: Workspace, argv: Sequence[str]) -> int:
    """Run the user's program as a check would be run, but on their terminal and with no timeout."""
    environment, mark = workspace.environment(), workspace.identity["CYBERINE_JOB"]
    try:
        async with environment.wrapped(argv, {**environment.env, _SHELL_VARIABLE: mark}) as (
            prefix,
            command,
        ):
            return await environment.sandbox.run_on_terminal(prefix, command)
    finally:
        # What is left running would write into the slot's next job.
        await in_thread(kill_marked, _SHELL_VARIABLE, mark)


async def save_edits(slot: Slot, lease: Lease, secrets: Secrets) -> list[str]:
    """Store a shell's edits as one commit on the work, free the slot, and name what is left out."""
    repo, run, work = slot.repo, lease.step_id.run, lease.shell_base
    assert work
    if (await AgentHistory.read(slot.private, lease.checked_out, secrets)).fork:
        # The user has reset or amended, and means the files to be just as they are.
        slot.private.put("HEAD", f"{lease.checked_out}\n".encode())
    job = await collect(slot, lease.model_copy(update={"owner": run}), secrets)
    ref, tree = edits_ref(run, str(lease.lane)), await tree_of(repo.git, job.tip)
    if tree == await tree_of(repo.git, work):
        await repo.delete_refs(await repo.refs(ref))
    else:
        message = (await repo.store.read_commit(job.tip)).message
        await set_ref(repo.store, ref, await commit_tree(repo.git, tree, [work], message))
    slot.clear_lease()
    notices = [doubt.fact or doubt.detail for doubt in job.doubts]
    if job.left_out:
        place = result_ref(run, "")
        notices += [f"left out, and kept under {place}: {abbreviate_list(job.left_out)}"]
    return notices + ([job.build_output.describe()] if job.build_output else [])


async def save_abandoned_edits(repo: Repository, secrets: Secrets) -> list[str]:
    """Store the edits of each shell whose cyberine was killed, and name what is left out."""
    notices = []
    for slot, _ in list(Pool(repo).leases(SHELLS)):
        if lock := try_lock(slot.lock_path):
            with lock:
                if (lease := slot.read_lease()) and lease.owner == SHELLS:
                    try:
                        await slot.take_over(lease)
                        notices += await save_edits(slot, lease, secrets)
                    except CyberineError as error:  # the files stay, and the next shell tries again
                        notices.append(str(error))
    return notices
