"""Random changes to real projects, after each of which cyberine's check must equal a clean one.

    python -m tests.installs --rounds 200

The check prints every file that it can load. It runs once in cyberine's warm worktree, and once in
a fresh clone with a fresh home. No registry is needed.
"""

import argparse
import asyncio
import json
import os
import random
import shutil
import sys
import sysconfig
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from cyberined.git.repository import Repository
from cyberined.model.settings import UserOnlySettings
from cyberined.model.steps import CheckSpec, Incremental, Setup, StepId
from cyberined.workers.local import LocalWorker
from tests.project import Project, need

# It bundles a directory, and tests whether a file exists without reading it.
BUILD_JS = """\
const fs = require("fs");
const parts = fs.readdirSync("gen").sort().map((name) => fs.readFileSync(`gen/${name}`));
fs.mkdirSync("dist", { recursive: true });
fs.writeFileSync("dist/bundle.js", parts.join("") + fs.existsSync("src/local.js"));
"""
SHOW_JS = """\
const fs = require("fs");
const show = (path) => fs.statSync(path).isDirectory()
    ? fs.readdirSync(path).sort().filter((x) => x[0] != ".").forEach((x) => show(`${path}/${x}`))
    : path.endsWith(".js") && console.log(path, JSON.stringify(String(fs.readFileSync(path))));
["node_modules", "packages", "dist", "src"].forEach(show);
"""
SHOW_PY = """\
import importlib.util, pathlib
for name in ("one", "two", "member", "extra", "app"):
    spec = importlib.util.find_spec(name)
    for place in spec.submodule_search_locations if spec else ():
        for file in sorted(pathlib.Path(place).rglob("*.py")):
            print(name, file.relative_to(place), repr(file.read_text()))
"""
# A real backend, taken from the tests' own environment so that nothing is downloaded.
BACKEND = f"""\
import sys
sys.path.append({sysconfig.get_path("purelib")!r})
from hatchling.build import build_editable, build_wheel
"""
IN_TREE = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
UV_BUILD = '[build-system]\nrequires = ["uv_build"]\nbuild-backend = "uv_build"\n'


class Kind(NamedTuple):
    install: str
    check: str
    suffix: str
    files: dict[str, str]
    ordinary: str
    """A directory of sources that the install has no need to read."""
    switches: list[dict[str, str]]
    """Edits to manifests, and files that are only looked for. Each is made, or else undone."""


def node_package(directory, **more):
    name = directory.rpartition("/")[2]
    manifest = json.dumps({"name": name, "version": "1.0.0", **more})
    sources = {f"{directory}/{file}.js": f"// {file}\n" for file in ("index", "lib/a", "lib/b")}
    return sources | {f"{directory}/package.json": manifest}


def node_kind(install, member, more):
    def manifest(*libraries):
        dependencies = {name: f"file:libs/{name}" for name in libraries} | {"member": member}
        scripts = {"prepare": "true && node build.js"}
        root = {"name": "app", "workspaces": ["packages/*"], "scripts": scripts}
        return {"package.json": json.dumps(root | {"dependencies": dependencies})}

    files = {"build.js": BUILD_JS, "show.js": SHOW_JS, **more, **manifest("one", "two")}
    files |= {f"{name}.js": "// 0\n" for name in ("gen/a", "gen/b", "src/a", "src/b", "src/c")}
    for directory in ("libs/one", "libs/two", "packages/member"):
        files |= node_package(directory)
    switches = [
        manifest("one"),
        node_package("packages/extra", dependencies={"two": "file:../../libs/two"}),
        node_package("packages/member", scripts={"postinstall": "cp lib/a.js built.js"}),
        {"src/local.js": "// local\n"},
        {".npmrc": "ignore-scripts=true\n"},
    ]
    return Kind(install, "node show.js", ".js", files, "src", switches)


def python_package(directory, system=IN_TREE):
    name = directory.rpartition("/")[2]
    sources = {f"{directory}/src/{name}/{one}.py": f"# {one}\n" for one in ("__init__", "a", "b")}
    manifest = f'[project]\nname = "{name}"\nversion = "1"\nrequires-python = ">=3.9"\n{system}'
    return sources | {f"{directory}/pyproject.toml": manifest, f"{directory}/backend.py": BACKEND}


def python_kind(install, python, manifest, system=IN_TREE):
    files = {"show.py": SHOW_PY, **manifest("one", "two")}
    files |= {f"app/{name}.py": "# 0\n" for name in ("__init__", "a", "b", "c")}
    files |= python_package("libs/one", system) | python_package("libs/two", system)
    files |= python_package("packages/member", system)
    switches = [manifest("one"), manifest("two"), python_package("packages/extra", system)]
    return Kind(install, f"{python} show.py", ".py", files, "app", switches)


def pip_manifest(*libraries):
    lines = (*(f"./libs/{name}" for name in libraries), "-e ./packages/member")
    return {"requirements.txt": "\n".join(lines)}


def uv_manifest(*libraries):
    sources = "".join(f'{name} = {{ path = "libs/{name}" }}\n' for name in libraries)
    return {
        "pyproject.toml": '[project]\nname = "app"\nversion = "1"\nrequires-python = ">=3.9"\n'
        f"dependencies = {json.dumps(libraries)}\n[tool.uv.sources]\n{sources}"
        '[tool.uv.workspace]\nmembers = ["packages/*"]\n'
    }


def poetry_manifest(*libraries):
    sources = "".join(f'{name} = {{ path = "libs/{name}" }}\n' for name in libraries)
    return {
        "pyproject.toml": "[tool.poetry]\npackage-mode = false\n[tool.poetry.dependencies]\n"
        f'python = "^3.9"\n{sources}member = {{ path = "packages/member", develop = true }}\n'
    }


def kinds(*, sandboxed):
    pip = "pip -q --disable-pip-version-check --python .venv/bin/python install --no-index"
    # Poetry's environment is in the job's home, where there is one.
    poetry = f"POETRY_VIRTUALENVS_IN_PROJECT={str(not sandboxed).lower()} poetry install -q"
    environment = '"$POETRY_VIRTUALENVS_PATH"/*' if sandboxed else ".venv"
    workspace = {"pnpm-workspace.yaml": "packages: ['packages/*']\n"}
    return {
        "npm": node_kind("npm install --no-package-lock --no-audit --install-links", "*", {}),
        "pnpm": node_kind("pnpm install --no-lockfile", "workspace:*", workspace),
        "pip": python_kind(
            f"python -m venv --without-pip .venv\n{pip} --no-build-isolation -r requirements.txt",
            ".venv/bin/python",
            pip_manifest,
        ),
        "uv": python_kind(
            "uv sync --offline --all-packages", ".venv/bin/python", uv_manifest, UV_BUILD
        ),
        "poetry": python_kind(poetry, f"{environment}/bin/python", poetry_manifest),
    }


def change(project, kind, chance, *, is_ordinary):
    """Commit one random change, and return a description of it."""
    sources = [
        name
        for name in project.git("ls-files", f"*/*{kind.suffix}").splitlines()
        if not name.endswith("backend.py")
    ]
    ordinary = [name for name in sources if name.startswith(f"{kind.ordinary}/")]
    target = Path(chance.choice((is_ordinary and ordinary) or sources))
    how = chance.choice(["edit", "add", *([] if is_ordinary else ["delete", "move", "switch"])])
    number = chance.randrange(10**6)
    text = f"{'#' if kind.suffix == '.py' else '//'} {number}\n"
    if how == "switch":
        files = chance.choice(kind.switches)
        target = Path(list(files)[-1])
        if any(project.read(name, "HEAD") != content for name, content in files.items()):
            project.write(files)
        else:
            project.git("rm", "-q", *files)
            project.write({name: kind.files[name] for name in files.keys() & kind.files})
    elif how == "delete":
        project.git("rm", "-q", str(target))
    elif how == "move":
        project.git("mv", str(target), str(target.with_stem(f"m{number}")))
    else:
        target = target if how == "edit" else target.with_stem(f"n{number}")
        project.write({str(target): text})
    project.git("add", "-A")
    project.git("commit", "-q", "--allow-empty", "-m", how)
    return f"{how} {target}"


def cyberines_check(project, kind, start):
    """Return the check's outcome, and whether the install was reused."""
    commit = project.tip("HEAD")
    spec = CheckSpec(
        step_id=StepId(run="r", key=commit),
        name="check",
        commit=commit,
        tree=project.tip("HEAD^{tree}"),
        command=kind.check,
        setup=Setup(install=kind.install, command=None, inputs=None, timeout=600, start=start),
        timeout=600,
        incremental=Incremental(trusted=start),
    )

    async def run():
        repo = await Repository.discover(project.path)
        settings = UserOnlySettings(sandbox=project.user["sandbox"])
        return await LocalWorker(repo, settings, 1, "r").run_check(spec)

    with mock.patch.dict(os.environ, project.env, clear=True):
        check = asyncio.run(run())
    log = max(project.home.glob(".local/state/cyberine/*/logs/r/*.log")).read_text()
    return (check.status, check.output if check.ok else ""), "not run again" in log, log


def clean_check(project, kind):
    with tempfile.TemporaryDirectory(dir=project.root) as name:
        clone, home = Path(name, "clone"), Path(name, "home")
        home.mkdir()
        project.git("clone", "-q", ".", str(clone))
        env = {"HOME": str(home), "POETRY_VIRTUALENVS_PATH": str(home / "environments")}
        if project.execute("sh", "-ec", kind.install, cwd=clone, env=env).returncode:
            return "setup-failed", ""
        done = project.execute("sh", "-c", kind.check, cwd=clone, env=env)
        return ("failed", "") if done.returncode else ("passed", done.stdout)


def play(project, name, rounds, seed):
    """Play rounds in a project that is set to have a sandbox or none, and count how they went."""
    chance, counts = random.Random(f"{name} {seed}"), Counter()
    kind = kinds(sandboxed=project.user["sandbox"] != "off")[name]
    project.needs_node_tools()
    ignored = "node_modules/\ndist/\nbuilt.js\n.venv/\n*.lock\n__pycache__/\n"
    start = project.commit(kind.files | {".gitignore": ignored})
    outcome, _, log = cyberines_check(project, kind, start)
    assert outcome[0] == "passed", log
    for number in range(rounds):
        before = project.tip("HEAD")
        is_ordinary = number == 0 or (number > 2 and chance.random() < 0.3)
        what = change(project, kind, chance, is_ordinary=is_ordinary)
        # Work that has landed is trusted, and what is downloaded for it is shared.
        start = chance.choice([start, project.tip("HEAD")])
        outcome, was_reused, log = cyberines_check(project, kind, start)
        expected = clean_check(project, kind)
        assert outcome == expected, (
            f"{name}, seed {seed}, round {number}: {what}\n{log}\n{expected}"
        )
        counts.update(rounds=1, reused=was_reused, failed=outcome[0] != "passed")
        if outcome[0] != "passed" or chance.random() < 0.15:  # the change does not land
            project.git("reset", "-q", "--hard", start := before)
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=200, help="in all, over the kinds")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--kind", action="append", choices=list(kinds(sandboxed=True)))
    options = parser.parse_args()
    names = options.kind or list(kinds(sandboxed=True))
    games = [(name, sandbox) for name in names for sandbox in ("required", "off")]
    for number, (name, sandbox) in enumerate(games):
        with tempfile.TemporaryDirectory() as root:
            (Path(root) / "bin").mkdir()
            for program in ("bwrap", "git"):
                (Path(root) / "bin" / program).symlink_to(shutil.which(program) or need(program))
            project = Project(Path(root), f"{Path(sys.executable).parent}:{root}/bin:/usr/bin:/bin")
            project.git("init", "--quiet", "--initial-branch=main")
            project.configure_user(sandbox=sandbox)
            rounds = len(range(number, options.rounds, len(games)))
            counts = play(project, name, rounds, f"{options.seed} {sandbox}")
        sys.stdout.write(f"{name}, sandbox {sandbox}: {dict(counts)}\n")
        sys.stdout.flush()


if __name__ == "__main__":
    main()
