import pytest

from tests.isolation.machine import open_machine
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


@pytest.fixture
def machine(project):
    """A network of the test's own, in which the project's cyberine runs as an ordinary user."""
    with open_machine(project) as machine:
        machine.host_cyberine(as_root=False)
        yield machine


def use_an_old_bubblewrap(project):
    """Imitate a bubblewrap before 0.11, which has no overlay mounts."""
    script = (
        '#!/bin/sh\ncase " $* " in *" --overlay-src "*)\n'
        'echo "bwrap: Unknown option --overlay-src" >&2; exit 1 ;; esac\n'
        f'exec {need("bwrap")} "$@"\n'
    )
    project.add_program("bwrap", script)
