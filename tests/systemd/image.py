"""A small Debian with systemd and cyberine's dependencies, built once and kept."""

import hashlib
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

SOURCE = Path(__file__).parents[2]
FIRST_ID = 100_000
"""The machine's id for the container's root."""
VENV = "opt/cyberine"
PACKAGES = (
    "systemd,systemd-sysv,dbus,dbus-user-session,libpam-systemd,polkitd,openssh-server,"
    "openssh-client,git,python3-venv,bubblewrap,procps"
)


def run(*argv):
    return subprocess.run(
        list(map(str, argv)), check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def cached_image():
    project = tomllib.loads((SOURCE / "pyproject.toml").read_text())["project"]
    requirements = [*project["dependencies"], *project["optional-dependencies"]["temporal"]]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cyberine-systemd"
    image = cache / hashlib.sha256(repr((PACKAGES, requirements)).encode()).hexdigest()[:12]
    if not image.exists():
        draft = cache / "draft"
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        _build(draft, requirements)
        draft.rename(image)
    return image


def _build(root, requirements):
    line = "--format=deb $(REPO_URI) $(RELEASE) $(COMPONENT)"
    listed = run("apt-get", "indextargets", line, "Origin: Debian", "Identifier: Packages")
    sources = list(dict.fromkeys(listed.splitlines()))
    assert sources, "this needs a Debian machine, after `apt-get update`"
    suite = sources[0].split()[2]
    run("mmdebstrap", "--quiet", "--variant=apt", f"--include={PACKAGES}", suite, root, *sources)
    run("chroot", root, "/usr/bin/python3", "-m", "venv", f"/{VENV}")
    packages = next((root / VENV).glob("lib/python*/site-packages"))
    version = packages.parent.name.removeprefix("python")
    options = (f"--target={packages}", f"--python-version={version}", "--only-binary=:all:")
    run(sys.executable, "-m", "pip", "install", "--quiet", *options, *requirements)
    shift_owners(root)


def shift_owners(root):
    for path in (root, *root.rglob("*")):
        status = path.lstat()
        if status.st_uid < FIRST_ID:
            os.lchown(path, status.st_uid + FIRST_ID, status.st_gid + FIRST_ID)
            if not path.is_symlink():
                path.chmod(status.st_mode)  # a change of owner clears the set-id bits
