"""The variables of a job or a check, and the secrets that are kept from it."""

import os
import re
import shutil
from collections.abc import Collection, Mapping
from importlib.resources import files
from pathlib import Path

from cyberined.engines.providers import model_keys
from cyberined.model.options import VARIABLES
from cyberined.model.settings import UserOnlySettings
from cyberined.redaction import Secrets, is_credential
from cyberined.system.files import read_untrusted, replace_file
from cyberined.system.process import inherited_env
from cyberined.text import abbreviate_list
from cyberined.workspace.pool import Slot

_OUTER_JOB_VARIABLES = frozenset(
    f"CYBERINE_{name}" for name in ("CHUNK", "FILES", "MODEL", "PROMPT_FILE", "ROLE", "RUN")
)
_SEARCH_PATHS = (
    *("PATH", "PYTHONPATH", "NODE_PATH", "PERL5LIB", "RUBYLIB", "CLASSPATH", "GOWORK"),
    *("BUNDLE_GEMFILE", "CPATH", "MYPYPATH", "LD_LIBRARY_PATH"),
)
_BUILD_DIRECTORY = re.compile(
    r"(\w+_)?(TARGET_DIR|BUILD_?(DIR|PATH|ROOT))|UV_PROJECT_ENVIRONMENT|TOX_WORK_DIR|GOBIN"
)
_SHEBANG_BYTES = 512
_REFUSED_WRITE = re.compile(r".*(Read-only file system|\bEROFS\b).*")


def local_model_keys(user_only: UserOnlySettings) -> dict[str, str]:
    """Return the model keys that are set."""
    return model_keys(inherited_env(), user_only)


def local_credentials(user_only: UserOnlySettings) -> dict[str, str]:
    """Return what an engine may log in with: the model keys, and all that looks like a credential.

    The forge's token is never among them.
    """
    others = {name: value for name, value in inherited_env().items() if is_credential(name, value)}
    return _without_forge_token(user_only, others | local_model_keys(user_only))


def local_secrets(user_only: UserOnlySettings) -> Secrets:
    secrets = Secrets().add_variables(inherited_env())
    for name, key in local_model_keys(user_only).items():
        secrets.add(name, key)
    if token := _forge_token(user_only):
        secrets.add(user_only.forge.token_env or "", token)
    return secrets


def without_keys(user_only: UserOnlySettings) -> dict[str, str]:
    """Return the environment for the user's own tools, such as `gh` and `notify`."""
    withheld = local_model_keys(user_only).keys() | VARIABLES | _OUTER_JOB_VARIABLES
    return {name: value for name, value in inherited_env().items() if name not in withheld}


def job_environment(user_only: UserOnlySettings, *, is_agent: bool = False) -> dict[str, str]:
    """Return the environment less its credentials. `pass_env` gives model keys to agents only."""
    env = {
        name: value
        for name, value in without_keys(user_only).items()
        if name in user_only.pass_env or not is_credential(name, value)
    }
    keys = local_model_keys(user_only) if is_agent and user_only.pass_env else {}
    passed = {name: key for name, key in keys.items() if name in user_only.pass_env}
    return _without_forge_token(user_only, env | passed)


def explain_failure(user_only: UserOnlySettings, output: str, *, sandboxed: bool) -> str | None:
    """Say what a failed job may have lacked, and which setting would give it that."""
    hints = []
    if sandboxed and (refused := _REFUSED_WRITE.search(output)):
        where = re.search(
            r"(?<![\w.])/[^\s'\"`:\u2019]+", refused[0].partition(": ")[2] or refused[0]
        )
        hints.append(
            f"The sandbox refused a write{f' to {where[0]}' if where else ''}; "
            "`writable` in your own cyberine.toml allows one."
        )
    if withheld := sorted(_withheld(user_only), key=lambda name: (name not in output, name)):
        hints.append(
            f"Jobs do not get {abbreviate_list(withheld)}; "
            "`pass_env` in your own cyberine.toml hands a variable over."
        )
    return "\n".join(hints) or None


def own_build_directories(env: Mapping[str, str], scratch: Path, cwd: Path) -> dict[str, str]:
    """Return the variables that keep a job from building where another job or the user does."""
    changed = {
        name: str(scratch / name)
        for name, value in env.items()
        if _BUILD_DIRECTORY.fullmatch(name) and value.startswith(("/", "~", ".."))
    }
    for directory in changed.values():
        Path(directory).mkdir(parents=True, exist_ok=True)
    if "CARGO_TARGET_DIR" not in env and _cargo_shares_a_target(env):
        changed["CARGO_TARGET_DIR"] = str(cwd / "target")
    return changed


def own_environments(directory: Path) -> dict[str, str]:
    """Return the variables that give a job virtualenvs of its own, in the worktree or a directory.

    These tools keep one in the home for each project's path. A job would find the one that the user
    or an earlier job has made, and Poetry uses that even when told to make one in the project.
    """
    places = ("POETRY_VIRTUALENVS_PATH", "WORKON_HOME", "PDM_VENV_LOCATION", "HATCH_DATA_DIR")
    in_project = {"POETRY_VIRTUALENVS_IN_PROJECT": "true", "PIPENV_VENV_IN_PROJECT": "1"}
    return in_project | dict.fromkeys(places, str(directory))


def shared_package_store(env: Mapping[str, str], worktree: Path) -> dict[str, str]:
    """Keep pnpm's store in a sandboxed job's home, although pnpm cannot link from there."""
    names = ("npm_config_store_dir", "pnpm_config_store_dir")
    settings = (Path.home() / ".npmrc", Path.home() / ".config/pnpm/rc", worktree / ".npmrc")
    is_set = any(b"store-dir" in read_untrusted(path, 2**16) for path in settings)
    if is_set or not (worktree / "pnpm-lock.yaml").exists() or any(map(env.get, names)):
        return {}
    data = Path(env.get("XDG_DATA_HOME") or Path.home() / ".local/share")
    return dict.fromkeys(names, str(Path(env.get("PNPM_HOME") or data / "pnpm", "store")))


def redirected_to_worktree(slot: Slot, env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that lead an unsandboxed job's imports away from the checkout."""
    checkout, worktree = slot.repo.checkout, slot.worktree.path

    def moved(entry: str) -> str:
        path = Path(entry).resolve()
        if checkout and entry.startswith("/") and path.is_relative_to(checkout):
            # What the worktree lacks, such as a virtualenv, is still best found in the checkout.
            mirror = worktree / path.relative_to(checkout)
            return str(mirror) if mirror.exists() else entry
        return entry

    changed = {
        name: os.pathsep.join(map(moved, env[name].split(os.pathsep)))
        for name in _SEARCH_PATHS
        if env.get(name)
    }
    places = (str(slot.repo.root), str(slot.directory.parent), str(worktree))
    template = files(__package__).joinpath("sitecustomize.py.in").read_text(encoding="utf-8")
    (directory := slot.scratch / "python").mkdir(exist_ok=True)
    (directory / "sitecustomize.py").write_text(template.replace("@PLACES@", ascii(places)))
    first = [str(directory), *filter(None, [changed.get("PYTHONPATH")])]
    search_path = changed.get("PATH", os.defpath).split(os.pathsep)
    for number, entry in enumerate(search_path):
        mirror = _mirror_virtualenv(Path(entry).parent, directory / str(number), slot.repo.root)
        search_path[number] = str(mirror or entry)
    return changed | {"PYTHONPATH": os.pathsep.join(first), "PATH": os.pathsep.join(search_path)}


def _mirror_virtualenv(venv: Path, mirror: Path, checkout: Path) -> Path | None:
    """Mirror a virtualenv that names the checkout, and return the mirror's `bin`.

    The mirror has the redirection among its packages, so it holds without PYTHONPATH too.
    """
    sites = list(venv.glob("lib/python*/site-packages")) if (venv / "pyvenv.cfg").is_file() else []
    hints = (
        file for site in sites for glob in ("*.pth", "_*editable*.py") for file in site.glob(glob)
    )
    if not any(os.fsencode(checkout) in file.read_bytes() for file in hints):
        return None
    for site in sites:
        (own := mirror / site.relative_to(venv)).mkdir(parents=True)
        # As a plain path too, by which pip tells what to keep out of an isolated build.
        (own / "packages.pth").write_text(f"{site}\nimport site; site.addsitedir({str(site)!a})\n")
        # Under another name, as the interpreter's own sitecustomize would come first.
        shutil.copy(mirror.parent / "sitecustomize.py", own / "_cyberine_redirect.py")
        (own / "redirect.pth").write_text("import _cyberine_redirect\n")
    shutil.copy(venv / "pyvenv.cfg", mirror)
    (mirror / "bin").mkdir()
    for program in (venv / "bin").iterdir():
        head = read_untrusted(program, _SHEBANG_BYTES)
        if head.startswith(b"#!") and os.fsencode(venv / "bin") in head:
            script = program.read_bytes().replace(
                os.fsencode(venv / "bin"), os.fsencode(mirror / "bin"), 1
            )
            replace_file(mirror / "bin" / program.name, script, 0o755)
        else:
            (mirror / "bin" / program.name).symlink_to(program.resolve())
    return mirror / "bin"


def _forge_token(user_only: UserOnlySettings) -> str:
    return os.environ.get(user_only.forge.token_env or "", "").strip()


def _without_forge_token(user_only: UserOnlySettings, env: dict[str, str]) -> dict[str, str]:
    """Leave out the variable that `forge.token_env` names, and any other with the same value."""
    token = _forge_token(user_only)
    return {name: value for name, value in env.items() if not token or value.strip() != token}


def _withheld(user_only: UserOnlySettings) -> Collection[str]:
    exempt = {*local_model_keys(user_only), *user_only.pass_env}
    return local_credentials(user_only).keys() - exempt


def _cargo_shares_a_target(env: Mapping[str, str]) -> bool:
    home = Path(env.get("CARGO_HOME") or Path.home() / ".cargo")
    return any(
        b"target-dir" in path.read_bytes() for path in home.glob("config*") if path.is_file()
    )
