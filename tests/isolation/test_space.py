"""A job's home and /tmp are on disk and bounded. One that fills them harms only itself."""

import pytest

FILLS = "while head -c 1000000 /dev/zero >> {}; do sleep 0.005; done; sleep 600"


@pytest.mark.parametrize("place", ["/tmp/big", "~/big"])
def test_a_job_past_its_space_is_stopped_and_its_work_is_kept(sandboxed, place):
    sandboxed.configure_user(job_space="20MB")
    sandboxed.engine("a", f"echo 1 > x.txt; {FILLS.format(place)}")

    run = sandboxed.run("--fleet=a", "--check=false", "--repairs=0", code=1)

    assert "wrote over 20.0 MB to its home and /tmp; `job_space`" in str(run)
    assert sandboxed.kept("x.txt") == {"1\n"}
    assert list(sandboxed.home.rglob("big")) == []


def test_a_check_past_its_space_fails_and_says_why(sandboxed):
    sandboxed.configure_user(job_space="20MB")
    sandboxed.engine("a", "echo 1 > x.txt")
    check = f"--check=[ ! -e x.txt ] || {{ {FILLS.format('/tmp/big')}; }}"

    assert "`job_space`" in sandboxed.run("--fleet=a", check, "--repairs=0", code=1)["reason"]


@pytest.mark.parametrize("fills", [FILLS, "cat /dev/zero > {}; sleep 600"])
@pytest.mark.parametrize("place", ["/tmp/big", "~/big"])
def test_a_job_that_fills_the_disk_harms_only_itself(machine, project, fills, place):
    (disk := project.root / "disk").mkdir()
    machine.sh(f"mount -t tmpfs -o size=100m disk {disk}", as_root=True)
    project.env["XDG_STATE_HOME"] = str(disk)
    project.engine("a", f"echo 1 > x.txt; await started; {fills.format(place)}")
    project.engine(
        "b", "touch $DESK/started; await go; head -c 9000000 /dev/zero > /tmp/y && cp README.md y"
    )
    other = project.start("--fleet=b", "--check=true", id="other")

    run = project.run("--fleet=a", "--check=false", "--repairs=0", code=1)
    project.signal("go")

    assert ("filling the disk" in str(run), project.kept("x.txt")) == (True, {"1\n"})
    assert (other.wait(), project.read("y")) == (0, "hello\n")
