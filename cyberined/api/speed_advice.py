"""What `doctor` suggests: a check and services that are not set, and what makes runs faster."""

import shutil
from collections.abc import AsyncIterator

from cyberined.api.findings import Finding
from cyberined.config.recipes import (
    application_tables,
    setting_line,
    suggested_recipe,
    suggested_settings,
)
from cyberined.config.recipes.from_commands import check_files_for, split_setup
from cyberined.config.recipes.project import Project
from cyberined.git.command import Git
from cyberined.model.names import SETTINGS_FILE, Oid
from cyberined.model.settings import Settings
from cyberined.text import one_line

_NATIVE_BUILD = r"CMakeLists\.txt|meson\.build|configure(\.ac)?|(GNUm|M|m)akefile"


async def check_advice(git: Git, commit: Oid, settings: Settings) -> str:
    """Give the lines for the check that `init` would write, without the keys that are set."""
    recipe = await suggested_recipe(git, commit)
    if not recipe.check:
        return f"No tests were found. Set `check` in {SETTINGS_FILE} to a command that tests this."
    lines = [
        setting_line(key, value)
        for key, value in recipe._asdict().items()
        if isinstance(value, str) and not getattr(settings, key)
    ]
    return "\n".join([f"Put this at the top of {SETTINGS_FILE}:", *lines])


async def service_advice(git: Git, commit: Oid, settings: Settings) -> Finding | None:
    """Give the entries for the services of the CI or the compose file that the settings lack."""
    commands = [
        settings.check,
        settings.setup,
        *(one.command for one in settings.services.values()),
    ]
    if any("docker" in (command or "") for command in commands):
        return None
    _, application = await suggested_settings(await Project.read(git, commit), settings)
    if not (application.services or application.missing):
        return None
    application.env = {key: one for key, one in application.env.items() if key not in settings.env}
    lines = [*application.missing]
    if steps := [line for line in application.setup if line not in (settings.setup or "")]:
        setup = "\n".join(filter(None, [settings.setup, *steps]))
        lines += [f"Make this the `setup` in {SETTINGS_FILE}:", setting_line("setup", setup)]
    if tables := "\n".join(application_tables(application)):
        merge = ", with the variables in your own [env]" if settings.env and application.env else ""
        lines += [f"Put this at the end of {SETTINGS_FILE}{merge}:", tables]
    detail = f"{one_line(application.source)} has some that jobs do not get"
    return Finding("note", "services", detail, "\n".join(lines))


async def speed_advice(
    git: Git, commit: Oid, settings: Settings, *, builds_here: bool
) -> AsyncIterator[Finding]:
    project = await Project.read(git, commit)
    is_tuned = settings.install or settings.setup_inputs is not None
    if not is_tuned and (parts := split_setup(settings.setup or "")):
        install, setup = parts
        lines = [setting_line("install", install)]
        lines += [setting_line("setup", setup)] if setup else []
        yield Finding(
            "note",
            "install",
            "`setup` installs the dependencies afresh for every job",
            "\n".join([f"To reuse them, replace `setup` in {SETTINGS_FILE} with:", *lines]),
        )
    if not settings.check_files and (found := await check_files_for(project, settings.check or "")):
        yield Finding(
            "note",
            "check_files",
            "it is not set, so the whole check runs where a few test files would do",
            f"Add this below `check` in {SETTINGS_FILE}:\n{setting_line('check_files', found)}",
        )
    is_native = project.matching(_NATIVE_BUILD) and project.matching(r".*\.(c|cc|cpp|cxx)")
    if is_native and builds_here and settings.incremental and not shutil.which("ccache"):
        yield Finding(
            "note",
            "ccache",
            "it is not installed, so every job compiles all of the C or C++ again",
            "Install ccache. It needs no settings.",
        )
