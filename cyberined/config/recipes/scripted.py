"""Test commands that one file gives away: a manifest, a Makefile, or a script that CI runs."""

import re
import shlex

from cyberined.config.recipes.project import ALL_CORES, Project, Recipe

_BY_MANIFEST = (
    (r"mix\.exs", r".*_test\.exs", Recipe("mix test", "mix deps.get", ("mix",))),
    (
        r"\.rspec",
        r".*_spec\.rb",
        Recipe("bundle exec rspec", "bundle install", ("bundle", "rspec")),
    ),
    (
        r"Rakefile",
        r"test/.*\.rb",
        Recipe("bundle exec rake test", "bundle install", ("bundle", "rake")),
    ),
    (
        r"phpunit\.(dist\.)?xml.*",
        r".*Test\.php",
        Recipe("vendor/bin/phpunit", "composer install", ("composer", "phpunit")),
    ),
    (
        r"[^/]*\.slnx?",
        r"(?i).*test.*\.[cf]sproj",
        Recipe("dotnet test", "dotnet restore", ("dotnet",)),
    ),
    (r"Package\.swift", r"Tests/.*\.swift", Recipe("swift test", None, ("swift",))),
    (r"build\.sbt", r"(.*/)?src/test/.*", Recipe("sbt test", None, ("sbt",))),
)
_TEST_SCRIPT = r"((scripts?|bin|ci|tests?)/)?(run[_-]?)?tests?(\.sh)?"


async def by_manifest(project: Project) -> Recipe | None:
    for manifest, tests, recipe in _BY_MANIFEST:
        if project.matching(manifest) and project.matching(tests):
            return recipe
    return None


async def by_task_runner(project: Project) -> Recipe | None:
    makefile = "".join(
        [await project.text(name) for name in ("GNUmakefile", "makefile", "Makefile")]
    )
    in_ci = [word for words in project.ci_commands("make") for word in words[1:]]
    targets = [name for name in ("test", "tests", "check") if _does_something(makefile, name)]
    if target := next((name for name in in_ci if name in targets), targets[0] if targets else None):
        # Only the build runs in parallel, as the prerequisites of `test` often rely on their order.
        compiles = project.matching(r".*\.(c|cc|cpp|cxx)") and _does_something(makefile, "all")
        return Recipe(f"make -j {ALL_CORES} all && " * bool(compiles) + f"make -k {target}")
    for name in project.matching(r"\.?[jJ]ustfile"):
        if _does_something(await project.text(name), "test"):
            return Recipe("just test")
    for words in project.ci:
        script = words[-1].removeprefix("./")
        is_run = words[:-1] in ([], ["sh"], ["bash"]) and script in project.files
        if is_run and re.fullmatch(_TEST_SCRIPT, script):
            return Recipe(shlex.join(words))
    return None


def _does_something(rules: str, target: str) -> bool:
    """Say whether a target has prerequisites, or a command that does more than print."""
    pattern = rf"(?m)^(?:[\w-]+ +)*{target}(?: +[\w-]+)* *::?(?![:=])([^#\n]*).*((?:\n[\t ].*)*)"
    return any(
        needs.strip() or re.search(r"(?m)^\s+(?![\s#]|[@-]*(echo|true|exit|printf|:)(\s|$)).", body)
        for needs, body in re.findall(pattern, rules)
    )
