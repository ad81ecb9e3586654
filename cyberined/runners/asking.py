"""Setting up a check's environment so that its test runners report each test."""

import json
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib.resources import files
from pathlib import Path

from cyberined.runners.records import REPORTS_VARIABLE, TOP_VARIABLE
from cyberined.system.files import read_untrusted, replace_file

_SCRIPTS = ("Makefile", "GNUmakefile", "makefile", "justfile", "package.json")
_CONFIGURED_BUILDS = ("CMakeLists.txt", "meson.build", "configure", "configure.ac")
_SCRIPT_BYTES = 2**18
_PYTHONS = ("python", "python3", "pytest", "coverage", "uv", "poetry", "pdm", "pipenv")
# It takes itself off PATH, as a version manager's `python` may look there for the next one.
_WRAPPER = """#!/bin/sh
own={directory}: PATH=$PATH:
while :; do
    case $PATH in *"$own"*) PATH=${{PATH%%"$own"*}}${{PATH#*"$own"}} ;; *) break ;; esac
done
PATH=${{PATH%:}}
if [ -n "${reports}" ] && [ -z "$CTEST_INTERACTIVE_DEBUG_MODE" ]; then
    {action}
fi
exec {program} "$@"
"""
_WRAPPER_MODULES = ("wrapper", "cargo", "go", "records")
_RUN_WRAPPER = (
    "import sys; sys.path.insert(0, sys.argv[1]); "
    "from cyberined.runners.wrapper import main; main(sys.argv[2:])"
)


@dataclass
class CheckedProject:
    """A quick look at which tools a check may start."""

    top: Path
    command: str

    def uses(self, program: str, *manifests: str) -> bool:
        return not self._names.isdisjoint(manifests) or self.mentions(program)

    def mentions(self, text: str) -> bool:
        return text in self._texts

    @cached_property
    def _texts(self) -> str:
        """The check, and the scripts that it is likely to run."""
        named = re.findall(r"(?<![\w./-])(?:\./)?((?:[\w-][\w.-]*/)*[\w-][\w.-]*)", self.command)
        paths = (self.top / name for name in {*_SCRIPTS, *named})
        texts = (read_untrusted(path, _SCRIPT_BYTES).decode(errors="replace") for path in paths)
        return "\n".join([self.command, *texts])

    @cached_property
    def _names(self) -> set[str]:
        """The names of the files at the top of the project, and one level below it."""
        names = set[str]()
        for entry in os.scandir(self.top):
            names.add(entry.name)
            if entry.is_dir(follow_symlinks=False) and entry.name != "node_modules":
                with suppress(OSError):
                    names.update(os.listdir(entry))  # noqa: PTH208
        return names


def ask_for_reports(
    project: CheckedProject, cwd: Path, directory: Path, env: Mapping[str, str]
) -> dict[str, str]:
    """Write the hooks and the wrappers to `directory`, and return the variables that load them."""
    hooks = directory / "hooks"
    for path in (hooks, directory / "reports"):
        path.mkdir(parents=True)
    for hook in files(__package__).joinpath("hooks").iterdir():
        (hooks / hook.name.removesuffix(".in")).write_bytes(hook.read_bytes())
    require = f"--require {json.dumps(str(hooks / 'results.cjs'), ensure_ascii=False)}"
    variables = {
        REPORTS_VARIABLE: str(directory / "reports"),
        TOP_VARIABLE: str(cwd),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(hooks), env.get("PYTHONPATH")])),
    }
    if _can_ask_node(project):
        variables["NODE_OPTIONS"] = f"{env.get('NODE_OPTIONS', '')} {require}".lstrip()
    wrappers: dict[str, None] = {}
    for kind, program, action in _wrappers(project, directory, require):
        if shutil.which(program, path=env.get("PATH")):
            (place := directory / kind).mkdir(exist_ok=True)
            script = _WRAPPER.format(
                directory=shlex.quote(str(place)),
                reports=REPORTS_VARIABLE,
                action=action,
                program=program,
            )
            replace_file(place / program, os.fsencode(script), 0o755)
            wrappers[str(place)] = None
    if wrappers:
        variables["PATH"] = os.pathsep.join([*wrappers, env.get("PATH", os.defpath)])
    return variables


def _can_ask_node(project: CheckedProject) -> bool:
    # A task runner may replay a package's tests from its cache, and they would seem to be missing.
    has_cache = project.uses("wireit", "nx.json", "turbo.json")
    is_direct = re.search(r"\b(jest|vitest)\b|--test\b", project.command)
    # Under Node's permission model, the hook could not be read, and the check would fail.
    return bool(is_direct or not has_cache) and not project.mentions("-permission")


def _wrappers(
    project: CheckedProject, directory: Path, require: str
) -> Iterator[tuple[str, str, str]]:
    """Yield each wrapper's directory, its program, and what it does before it starts that."""
    # A configured build writes down a wrapper's path, and later jobs may start from its output.
    is_configured = any((project.top / name).exists() for name in _CONFIGURED_BUILDS)
    may_configure = project.uses("cmake", *_CONFIGURED_BUILDS)

    def restores(variable: str) -> bool:
        """Say whether to wrap the interpreter, as a script may replace the hook's variable."""
        return not is_configured and (not may_configure or project.mentions(variable))

    if restores("PYTHONPATH"):
        # `PYTHONPATH=src pytest` would drop the hook.
        hooks = shlex.quote(str(directory / "hooks"))
        action = f'export PYTHONPATH={hooks}${{PYTHONPATH:+:}}"$PYTHONPATH"'
        yield from (("python", program, action) for program in _PYTHONS)
    if restores("NODE_OPTIONS") and _can_ask_node(project):
        yield "node", "node", f'export NODE_OPTIONS="$NODE_OPTIONS "{shlex.quote(require)}'
    for program, manifest in (("cargo", "Cargo.toml"), ("go", "go.mod")):
        is_named = re.search(rf"\b{program} test", project.command)
        if is_named or (project.uses(f"\t{program} test", manifest) and not is_configured):
            python = str(Path(sys.executable).resolve())
            argv = [python, "-ISBc", _RUN_WRAPPER, str(_copy_modules(directory)), program]
            may_test = f'case " $* " in *" test "* | *" t "*) [ -x {shlex.quote(python)} ]'
            yield program, program, f'{may_test} && exec {shlex.join(argv)} "$@" ;; esac'


def _copy_modules(directory: Path) -> Path:
    """Copy the wrapper's code, as the sandbox may hide the place where it is installed."""
    (package := directory / "lib/cyberined/runners").mkdir(parents=True, exist_ok=True)
    for name in _WRAPPER_MODULES:
        (package / f"{name}.py").write_bytes(files(__package__).joinpath(f"{name}.py").read_bytes())
    return directory / "lib"
