import pytest

from tests.project import need


@pytest.fixture
def sandboxed(project):
    project.needs_sandbox()
    return project


@pytest.fixture(params=["overlays", "no overlays"])
def any_sandbox(sandboxed, request):
    if request.param == "no overlays":
        use_an_old_bubblewrap(sandboxed)
    return sandboxed


def use_an_old_bubblewrap(project):
    """Imitate a bubblewrap before 0.11, which has no overlay mounts."""
    script = (
        '#!/bin/sh\ncase " $* " in *" --overlay-src "*)\n'
        'echo "bwrap: Unknown option --overlay-src" >&2; exit 1 ;; esac\n'
        f'exec {need("bwrap")} "$@"\n'
    )
    project.add_program("bwrap", script)
