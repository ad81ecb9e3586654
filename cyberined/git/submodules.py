"""Filling a worktree's submodules, without the network where the user already has them."""

from pathlib import Path

from cyberined.git.command import ANY_EXIT, Git


async def check_out_submodules(here: Git, users_git_dir: Path) -> None:
    """`--init` is the last resort, as it writes to the configuration that all worktrees share."""
    listing = ("config", "-z", "--file", ".gitmodules", "--get-regexp", r"^submodule\..*\.path$")
    for entry in await here.fields(*listing, ok=(0, 1)):
        key, _, path = entry.partition("\n")
        section = key.removesuffix(".path")
        if not (await here.text("ls-files", "--stage", "--", f":(literal){path}")).startswith("16"):
            continue  # still in .gitmodules, but no longer in the tree
        local_copy = users_git_dir / "modules" / section.removeprefix("submodule.")
        active = here.with_config(f"{section}.active=true")
        update = ("submodule", "update", "--checkout", "--force")
        from_local = active.with_config(f"{section}.url={local_copy}", "protocol.file.allow=always")
        has_copy = local_copy.is_dir() and ".." not in local_copy.parts
        if not has_copy or (await from_local.run(*update, "--", path, ok=ANY_EXIT)).code:
            await active.run(*update, "--init", "--", path)
        inner = here.cwd / path
        if (inner / ".gitmodules").exists():
            await check_out_submodules(Git(inner), local_copy)
