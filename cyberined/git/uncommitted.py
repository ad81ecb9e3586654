"""Storing the user's uncommitted work, for a request that is to start from it."""

from typing import NamedTuple

from cyberined.errors import UsageError
from cyberined.git.checkout import head_of, top_of
from cyberined.git.command import Git, index_removals, temporary_index
from cyberined.git.commits import commit_tree, graft, merge_trees
from cyberined.git.diff import read_blob, staged_changes, with_changes
from cyberined.git.index import Index
from cyberined.git.leftovers import may_be_bulky
from cyberined.git.secret_scan import (
    Content,
    copies_of_tracked,
    holding_secrets,
    is_key_file,
    key_stores_among,
    learn_key_files,
)
from cyberined.git.untracked import MAX_FILE_BYTES, files_at, is_cache
from cyberined.model.names import SETTINGS_FILE, Oid
from cyberined.redaction import Secrets
from cyberined.system.files import read_untrusted
from cyberined.text import abbreviate_list


class UncommittedWork(NamedTuple):
    head: Oid
    commit: Oid
    """The files. As in a stash, its parents are `head` and a commit of the index."""
    left_out: list[str]

    async def on(self, git: Git, base: Oid, name: str) -> Oid:
        """Return a commit with the files of `base` and these changes."""
        if base == self.head:
            return self.commit
        merged = await merge_trees(git, await graft(git, base, self.head), self.commit)
        if merged.conflicts:
            raise UsageError(
                f"your uncommitted changes conflict with {name} "
                f"in {abbreviate_list(merged.conflicts)}",
                hint=f"Bring your checkout up to date with {name} first.",
            )
        return await commit_tree(git, merged.tree, [base], "Uncommitted work\n")


async def store_uncommitted(here: Git, secrets: Secrets) -> UncommittedWork:
    """Store the checkout's changes. This writes objects, and no file, index or ref."""
    top, head = await top_of(here), await head_of(here)
    if not (top and head):
        raise UsageError("no commit is checked out here", hint="Leave --dirty out.")
    git = Git(top)
    if await git.text("ls-files", "--unmerged"):
        raise UsageError("the checkout has unresolved conflicts", hint="Resolve them first.")
    options = ("--porcelain", "-z", "--no-renames", "-uall", "--ignore-submodules=dirty")
    listed = [(line[:2], line[3:]) for line in await git.fields("status", *options)]
    # The settings file is read from the checkout, and a result that changes it would be held.
    listed = [(state, path) for state, path in listed if path != SETTINGS_FILE]
    new = {path for state, path in listed if state == "??" or "A" in state}
    keys = set(filter(is_key_file, new)) | key_stores_among(top, new)
    keys -= await copies_of_tracked(git, keys, [head])
    learn_key_files(secrets, (Content(one, read_untrusted(top / one, 2**20)) for one in keys))
    left_out = keys | {path for path in new if path.endswith("/")}
    paths = {path for _, path in listed if not (path in new and is_cache(path))} - left_out
    files = list(files_at(top, new & paths))
    if may_be_bulky([one.path for one in files]) or any(one.size > MAX_FILE_BYTES for one in files):
        raise UsageError(
            "the new files are too large or too many: "
            + abbreviate_list(sorted({path.partition("/")[0] for path in new & paths})),
            hint="Add what is not source to .gitignore, or commit it.",
        )
    left_out |= (await Index(git, [head], secrets).secrets_in(new & paths)).keys()
    paths -= left_out
    untracked = {path for state, path in listed if state == "D "} - new  # by `git rm --cached`
    staged = [one for one in await staged_changes(git, head) if one.path in paths]
    async with temporary_index(git) as scratch:
        await scratch.run("read-tree", head)
        await scratch.set_index_entries(index_removals(untracked, head))
        index = Index(scratch, [head], secrets)
        await index.add(sorted(paths - untracked))
        blobs = [Content(one.path, await read_blob(git, one.new)) for one in staged]
        leaking = {*index.redacted, *index.key_stores}
        leaking.update(await holding_secrets(git, [b for b in blobs if b.data], [head], secrets))
        if leaking:
            raise UsageError(
                f"there is a secret in {secrets.redact_text(abbreviate_list(sorted(leaking)))}",
                hint="Take it out, also of what is staged, or add the file to .gitignore. "
                ".worktreeinclude hands an ignored file to the agents.",
            )
        tree = await index.tree()
    of_index = await commit_tree(git, await with_changes(git, head, staged), [head], "The index\n")
    commit = await commit_tree(git, tree, [head, of_index], "Uncommitted work\n")
    return UncommittedWork(head, commit, sorted(map(secrets.redact_text, left_out)))
