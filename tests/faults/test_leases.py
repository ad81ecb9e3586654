"""A worktree's lease under a kill at each step of changing it, and then a loss of power."""

from contextlib import suppress
from pathlib import Path

import pytest

from cyberined.workspace.pool import Lease, Slot

COMMIT = "1" * 40
LEASE = {
    "owner": "r",
    "step_id": {"run": "r", "key": "k", "attempt": 1},
    "job": {"name": "a", "role": "implement", "engine": "a", "start": COMMIT, "started": 0},
    "checked_out": COMMIT,
    "lane": None,
    "message": "Do it",
    "setup_outputs": {},
}


@pytest.mark.parametrize("steps", range(5))
def test_a_lease_can_be_read_or_is_gone(tmp_path, monkeypatch, steps):
    slot, lease, left = Slot(None, tmp_path), Lease.model_validate(LEASE), iter(range(steps))
    latest, _ = paths = slot.lease_paths

    def killed_after_the_steps(change):
        def counted(path, *others, **options):
            if not {path, *others}.isdisjoint(paths) and next(left, None) is None:
                raise SystemExit
            return change(path, *others, **options)

        return counted

    with monkeypatch.context() as patched, suppress(SystemExit):
        for name in ("replace", "unlink"):
            patched.setattr(Path, name, killed_after_the_steps(getattr(Path, name)))
        slot.write_lease(lease)
        slot.clear_lease()
    if latest.exists():  # it is never flushed
        latest.write_text("")

    assert (slot.has_lease, slot.read_lease()) == ((True, lease) if steps % 4 else (False, None))
