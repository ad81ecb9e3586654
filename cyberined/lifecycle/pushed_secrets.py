"""Refusing what was pushed with a secret in it.

The pre-receive hook refuses the push, so git stores nothing. Without that hook, git has the commit
already. A commit that only says why then takes its place, as a run's request is fetched by every
clone, archived with the run and kept after `gc`.
"""

import os
from collections.abc import Sequence
from contextlib import suppress

from cyberined.config.files import read_user_settings
from cyberined.errors import CyberineError, UsageError
from cyberined.git.command import Git
from cyberined.git.commits import tree_of
from cyberined.git.notes import write_note
from cyberined.git.repository import Repository
from cyberined.git.secret_scan import Content, history_of, holding_secrets, learn_key_files
from cyberined.git.store import Commit, NoSuchObjectError, Store, update_ref
from cyberined.model.base import FORMAT
from cyberined.model.names import VERDICT_NOTES, Oid, RunId
from cyberined.model.parsing import to_toml
from cyberined.model.settings import UserOnlySettings
from cyberined.text import abbreviate_list, one_line
from cyberined.workspace.checkout_files import secrets_of

_REFUSED = "Refused for a secret\n\n"


class PushedSecretError(UsageError):
    def __init__(self, fact: str) -> None:
        super().__init__(
            fact,
            hint="Take it out, and push a new commit. Hand it to jobs with `pass_env` or "
            ".worktreeinclude. A test's key must be on the request's parent first.",
        )


def has_a_secret(what: str) -> UsageError:
    return UsageError(
        f"{what} holds a secret, such as a token or a password, and git would keep it",
        hint="Name a variable instead, and hand it to jobs with `pass_env`.",
    )


async def require_no_secret(
    repo: Repository, git: Git, store: Store, oid: Oid, push_options: Sequence[str]
) -> None:
    """Search a pushed commit's message, its options, and all that it adds to its first parent."""
    user_only = UserOnlySettings()
    with suppress(CyberineError):  # bad settings are reported when the request is admitted
        user_only = read_user_settings().user_only
    try:
        commit = await store.read_commit(oid)
    except NoSuchObjectError:
        return
    base, pushed = commit.parents[:1], []
    # A command has no parent, and its tree is not read. Most requests have their parent's tree.
    if commit.parents[1:] or (base and commit.tree != await tree_of(git, base[0])):
        pushed = await history_of(git, oid, base)
    pushed.append(Content("", os.fsencode("\n".join([commit.message, *push_options]))))
    learn_key_files(secrets := await secrets_of(repo, user_only), pushed)
    if paths := await holding_secrets(git, pushed, base, secrets):
        places = [secrets.redact_text(path) or "its text" for path in paths]
        where = one_line(abbreviate_list(places), 600)
        raise PushedSecretError(f"the commit {oid[:12]} holds a secret, in {where}")


def require_not_replaced(commit: Commit) -> None:
    """Raise the refusal again, if this commit has taken the place of a request."""
    if not commit.parents and commit.message.startswith(_REFUSED):
        raise PushedSecretError(one_line(commit.message.removeprefix(_REFUSED), 800))


async def replace_if_secret(
    repo: Repository, run_id: RunId, ref: str, oid: Oid, push_options: Sequence[str]
) -> Oid:
    """Return the request's commit. If that holds a secret, replace it, and return the new one."""
    try:
        await require_no_secret(repo, repo.git, repo.store, oid, push_options)
        return oid
    except PushedSecretError as error:
        store, refusal = repo.store, error
    verdict = {"format": FORMAT, "run": run_id, "state": "failed", "reason": refusal.in_full()}
    await write_note(store, VERDICT_NOTES, oid, to_toml(verdict))  # where the pusher looks
    # With the request's own time, so that two who claim it at once make the same commit.
    date = f"@{(await store.read_commit(oid)).time} +0000"
    dated = Store(repo.git.with_env(GIT_AUTHOR_DATE=date, GIT_COMMITTER_DATE=date))
    other = await dated.write_commit(await store.write_tree({}), [], f"{_REFUSED}{refusal}\n")

    async def advance(tip: Oid | None) -> Oid:
        return other if tip in (None, oid) else tip

    await update_ref(store, ref, advance)
    return other
