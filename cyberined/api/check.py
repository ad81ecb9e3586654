"""`cyberine check` outside a job: checking the working tree as a run checks a result."""

import secrets
from collections.abc import Callable

from cyberined.api.submit import is_within_a_job
from cyberined.config.detect import with_default_check
from cyberined.config.files import read_user_settings
from cyberined.errors import UsageError
from cyberined.git.checkout import head_of, top_of
from cyberined.git.command import Git
from cyberined.git.repository import Repository
from cyberined.git.uncommitted import store_uncommitted
from cyberined.judging.check_reply import check_and_reply
from cyberined.lifecycle.admit import new_run
from cyberined.lifecycle.requests import configured
from cyberined.model.base import evolve
from cyberined.model.check_reply import CheckReply
from cyberined.model.engine import CLIS
from cyberined.model.names import Oid, RunId
from cyberined.model.request import Request
from cyberined.model.run_config import RunConfig
from cyberined.model.settings import Settings, stack
from cyberined.runs.context import RunContext
from cyberined.runs.jobs import workers_for
from cyberined.runs.journal import UnrecordedJournal
from cyberined.runs.steps import Steps
from cyberined.system.files import remove_tree
from cyberined.system.tasks import first_of, uninterrupted
from cyberined.text import abbreviate_list
from cyberined.workers.check_requests import report_progress
from cyberined.workers.temporal import temporal_settings_for
from cyberined.workspace.checkout_files import secrets_of
from cyberined.workspace.pool import log_directory

_NAME = "working-tree"


async def check_working_tree(
    repo: Repository, here: Git, command: str | None, on_progress: Callable[[str], None]
) -> CheckReply:
    """Check the checkout's files against its HEAD. No run, ref or file is left behind."""
    if is_within_a_job(repo):  # the check itself may be the caller
        raise UsageError(
            "`cyberine check` is not available in this job or shell of cyberine",
            hint="Run the tests directly.",
        )
    if not (await top_of(here) and (head := await head_of(here))):
        raise UsageError("no commit is checked out here", hint="Run this in a checkout.")
    ctx = await _unrecorded_run(repo, head, command)
    work = await store_uncommitted(here, ctx.journal.secrets)
    if work.left_out:
        on_progress(f"Left out, as in a run: {abbreviate_list(work.left_out)}")

    async def report(line: str) -> None:
        on_progress(line)

    try:
        async with ctx.steps.running():
            progress = report_progress(repo, ctx.run.id, _NAME, report)
            return await first_of(progress, check_and_reply(ctx, _NAME, work.commit))
    finally:
        await uninterrupted(_clean_up(ctx))


async def _unrecorded_run(repo: Repository, head: Oid, command: str | None) -> RunContext:
    user = read_user_settings()
    layer, target = await configured(repo, user, None, fetches=False)
    settings = Settings.model_validate(stack(layer, {} if command is None else {"check": command}))
    settings = await with_default_check(repo.git, head, settings)
    if settings.check is None:
        hint = "Set `check` in cyberine.toml, as `cyberine init` does, or give --check."
        raise UsageError("no check is set", hint=hint)
    config = RunConfig(
        base=head,
        start=head,
        target=target or "HEAD",
        # With no fleet set, a run takes the installed CLIs, and so has a reviewer for the tests.
        settings=evolve(settings, fleet=settings.fleet or tuple(CLIS)),
        on_workers=await temporal_settings_for(repo, head, user.user_only) is not None,
    )
    run_id, request = RunId(f"checking-{secrets.token_hex(4)}"), Request("Check")
    run = new_run(repo, run_id, "HEAD", head, request.title, None).admit(config)
    journal = UnrecordedJournal(repo, head, run)
    journal.secrets = await secrets_of(repo, user.user_only)
    steps = Steps(journal, request, *workers_for(repo, run, user.user_only))
    return RunContext(journal, request, user.user_only, steps)


async def _clean_up(ctx: RunContext) -> None:
    await ctx.steps.recover()
    await ctx.repo.delete_refs(await ctx.journal.kept_refs())
    remove_tree(log_directory(ctx.repo, ctx.run.id))
