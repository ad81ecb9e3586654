"""A task's attachments: they are in the request's tree, but not in the run's start commit."""

from dataclasses import replace

from cyberined.config.files import read_bounded
from cyberined.errors import UsageError
from cyberined.git.command import Git
from cyberined.git.commits import commit_tree, tree_of
from cyberined.git.diff import (
    ABSENT,
    EXECUTABLE,
    REGULAR,
    Change,
    blob_sizes,
    changes,
    files_matching,
    store_blob,
    with_changes,
)
from cyberined.git.secret_scan import Content, holding_secrets, learn_key_files
from cyberined.git.store import Commit
from cyberined.model.commit_message import from_task
from cyberined.model.names import Oid, plain_file_name
from cyberined.model.request import MAX_ATTACHED_BYTES, Request
from cyberined.redaction import Secrets
from cyberined.text import one_line

DIRECTORY = ".cyberine-attachments"


async def attach_files(
    git: Git, base: Oid, request: Request, secrets: Secrets
) -> tuple[Oid, Request]:
    """Return the base's tree with the request's attachments, and a request that names them."""
    added: dict[str, Change] = {}
    for file in dict.fromkeys(request.files):
        content = read_bounded(file, MAX_ATTACHED_BYTES, "attachments")
        learn_key_files(secrets, attached := [Content(file.name, content)])
        if await holding_secrets(git, attached, [base], secrets):
            raise UsageError(
                f"the attachment {one_line(str(file))} holds a secret, and git would keep it",
                hint="Attach a copy without it. .worktreeinclude hands over an ignored file.",
            )
        blob = await store_blob(git, content)
        path = f"{DIRECTORY}/{len(added) + 1}/{plain_file_name(file.name)}"
        added[path] = Change(path, ABSENT, REGULAR, blob, blob)
    paths = (*request.attached, *added)
    for path, content in request.fetched.items():
        blob = await store_blob(git, content)
        added[path] = Change(path, ABSENT, REGULAR, blob, blob)
    tree = await (with_changes(git, base, added.values()) if added else tree_of(git, base))
    return tree, replace(request, attached=paths, files=(), fetched={})


async def start_of(git: Git, oid: Oid, commit: Commit, request: Request) -> Oid:
    """Return the commit that work starts from: the request's own changes, less its attachments."""
    base, tree = commit.parents[0], commit.tree
    if attached := request.all_attached:
        await _require_attachments(git, oid, attached)
        edits = await changes(git, base, oid)
        tree = await with_changes(git, base, (c for c in edits if c.path not in attached))
    if tree == await tree_of(git, base):
        return base
    if tree == commit.tree:
        return oid
    return await commit_tree(git, tree, commit.parents, from_task(request.title, request.task))


async def _require_attachments(git: Git, oid: Oid, attached: set[str]) -> None:
    files = {file.path: file for file in await files_matching(git, oid, ["**"])}
    for path in sorted(attached):
        if path not in files or files[path].new_mode not in (REGULAR, EXECUTABLE):
            raise UsageError(
                f"the attachment '{one_line(path, 80)}' is not a file in the request's commit",
                hint="Add it to that commit, and give its path from the repository's top.",
            )
    sizes = await blob_sizes(git, (files[path].new for path in attached))
    if sum(sizes) > MAX_ATTACHED_BYTES:
        raise UsageError(
            f"the attachments are over the limit of {MAX_ATTACHED_BYTES >> 20} MiB",
            hint="Attach fewer or smaller files.",
        )
