"""Finding a project's test command and setup, which `init` writes for the user to review."""

import shlex

from cyberined.config.recipes import compiled, node, python, scripted
from cyberined.config.recipes.project import Project, Recipe, chain
from cyberined.git.command import Git
from cyberined.model.names import Oid

__all__ = ["Recipe", "suggested_recipe"]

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
    project = await Project.read(git, commit)
    if found := await _recipes(project):
        return _together(found)
    if recipe := await scripted.by_task_runner(project):
        return recipe
    found = [
        Recipe(_within(name, one.check), _within(name, one.setup))
        for name in project.directories()
        if name not in _NOT_THE_PRODUCT and name[0] not in ".-"
        for one in await _recipes(project.inside(name))
    ]
    if 0 < len(found) <= _MAX_PARTS:
        return _together(found)
    return await python.without_a_manifest(project) or await node.type_check(project) or Recipe()


async def _recipes(project: Project) -> list[Recipe]:
    """List a recipe for each language that has tests. If CI runs only some, list those."""
    found = [recipe for find in _ECOSYSTEMS if (recipe := await find(project))]
    return [one for one in found if project.ci_commands(*one.programs)] or found


def _together(recipes: list[Recipe]) -> Recipe:
    return Recipe(chain(*(one.check for one in recipes)), chain(*(one.setup for one in recipes)))


def _within(directory: str, command: str | None) -> str | None:
    return command and f"(cd {shlex.quote(directory)} && {command})"
