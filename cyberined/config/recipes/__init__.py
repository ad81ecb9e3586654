"""Finding a project's test command and what it needs, which `init` writes for the user to read."""

import shlex
from collections.abc import Iterator
from dataclasses import replace

import tomlkit

from cyberined.config.recipes import compiled, node, python, scripted
from cyberined.config.recipes.application import Application, suggested_application
from cyberined.config.recipes.from_commands import check_files_for
from cyberined.config.recipes.project import Project, Recipe, chain
from cyberined.git.command import Git
from cyberined.model.names import Oid
from cyberined.model.settings import Settings
from cyberined.text import escape_glob

__all__ = ["Recipe", "application_tables", "setting_line", "suggested_recipe", "suggested_settings"]

_ECOSYSTEMS = (
    *(compiled.cargo, compiled.go, compiled.jvm, compiled.native),
    *(python.recipe, node.recipe, scripted.by_manifest),
)
_NOT_THE_PRODUCT = frozenset(
    {"doc", "docs", "example", "examples", "vendor", "third_party", "node_modules", "website"}
    | {"test", "tests", "bench", "benchmarks", "fuzz", "samples", "demo", "deps", "external"}
)
_MAX_PARTS = 8


async def suggested_recipe(git: Git, commit: Oid) -> Recipe:
    """Return the commands that run the project's tests. There is no check if it has no tests."""
    return (await suggested_settings(await Project.read(git, commit), Settings()))[0]


async def suggested_settings(project: Project, settings: Settings) -> tuple[Recipe, Application]:
    """Return the commands, and the services that `settings` lacks, whose steps join `setup`."""
    application = await suggested_application(project, settings)
    recipe = await _recipe(replace(project, servers=frozenset(application.servers)))
    if application.setup:
        application.setup[:0] = filter(None, [recipe.activate])
    return recipe._replace(
        check_files=await check_files_for(project, recipe.check or ""),
        setup="\n".join(filter(None, [recipe.setup, *application.setup])) or None,
        activate=None,
    ), application


def application_tables(application: Application) -> Iterator[str]:
    """Write `[env]` and each service as TOML."""
    if application.env:
        yield tomlkit.dumps({"env": application.env}).strip()
    for name, service in application.services.items():
        lines = [f"[services.{name}]", tomlkit.dumps({"port": service.port}).strip()]
        lines += [setting_line("command", service.command)]
        yield "\n".join(
            [*lines, *([setting_line("ready", service.ready)] if service.ready else [])]
        )


def setting_line(key: str, value: str) -> str:
    """Write a setting as TOML, with a command's quotes and lines as they are wherever possible."""
    if "'''" not in value and value.replace("\n", "").isprintable():
        if "\n" in value:
            return f"{key} = '''\n{value}\n'''"
        if '"' in value or "\\" in value:
            quote = "'''" if "'" in value else "'"
            return f"{key} = {quote}{value}{quote}"
    return tomlkit.dumps({key: value}).strip()


async def _recipe(project: Project) -> Recipe:
    if found := await _recipes(project):
        return _together(found)
    if recipe := await scripted.by_task_runner(project):
        return recipe
    found = [
        _within(name, one)
        for name in project.directories()
        if name not in _NOT_THE_PRODUCT and name[0] not in ".-"
        for one in await _recipes(project.inside(name))
    ]
    if 0 < len(found) <= _MAX_PARTS:
        return _together(found)
    return await python.without_a_manifest(project) or await node.type_check(project) or Recipe()


async def _recipes(project: Project) -> list[Recipe]:
    """List a recipe for each language that has tests. If CI runs only some, list just these."""
    found = [recipe for find in _ECOSYSTEMS if (recipe := await find(project))]
    return [one for one in found if project.ci_commands(*one.programs)] or found


def _together(recipes: list[Recipe]) -> Recipe:
    return Recipe(
        check=chain(*(one.check for one in recipes)),
        install=chain(*(one.install for one in recipes)),
        setup=chain(*(one.setup for one in recipes)),
        check_report=next((one.check_report for one in recipes if one.check_report), None),
        activate=chain(*(one.activate for one in recipes)),
    )


def _within(directory: str, recipe: Recipe) -> Recipe:
    def there(command: str | None) -> str | None:
        return command and f"(cd {shlex.quote(directory)} && {command})"

    return Recipe(
        check=there(recipe.check),
        install=there(recipe.install),
        setup=there(recipe.setup),
        check_report=recipe.check_report and f"{escape_glob(directory)}/{recipe.check_report}",
        activate=recipe.activate and f"cd {shlex.quote(directory)} && {recipe.activate} && cd ..",
    )
