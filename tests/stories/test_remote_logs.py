"""A clone reads a box's logs through git."""

import re

from tests.project import Project, eventually, need


def test_a_clone_follows_the_logs_within_a_bound_and_only_with_an_allowed_key(project, programs):
    project.engine("a", "echo first words; await go; seq 500000; echo last words; touch a")
    project.configure(fleet=["a"], check="echo checked")
    (project.root / "laptop").mkdir()
    laptop = Project(project.root / "laptop", programs)
    laptop.git("clone", "-q", "--no-local", str(project.path), ".")
    long_ago = {"GIT_COMMITTER_DATE": "2020-01-01T00:00:00Z"}
    left = project.request("done", env=long_ago)
    project.git("update-ref", "refs/cyberine/replies/logs--never-fetched", left)
    project.daemon()
    project.push("r")
    eventually(project.calls)
    laptop.cli("sync")

    following = laptop.spawn("cyberine", "logs", "-f", "r")
    try:
        eventually(lambda: "first words" in following.output.read_text())
        project.signal("go")
        assert following.wait(100) == 0
    finally:
        following.kill()
    followed = following.output.read_text()
    assert [followed.count(f"| {one} words") for one in ("first", "last")] == [1, 1]
    assert "| checked" in followed

    key = laptop.home / "key"
    laptop.execute(need("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", str(key))
    project.write(
        {"signers": f"tester@example.com {key.with_suffix('.pub').read_text()}"}, project.home
    )
    project.configure_user(allowed_signers="~/signers")
    assert "not signed" in laptop.cli("logs", "r", code=1).stderr
    laptop.git("config", "gpg.format", "ssh")
    laptop.git("config", "user.signingKey", str(key))
    assert "over an hour old" in laptop.cli("logs", "r", code=1, env=long_ago).stderr

    sent, whole = (
        [line.partition(" | ")[2] for line in one.cli("logs", "r", "--raw").stdout.splitlines()]
        for one in (laptop, project)
    )
    ((at, gap),) = [(at, line) for at, line in enumerate(sent) if "bytes left out" in line]
    end = len(whole) - len(sent[at + 1 :])
    assert [*sent[:at], *sent[at + 1 :]] == whole[:at] + whole[end:]
    assert int(re.search(r"\d+", gap)[0]) == sum(len(line) + 1 for line in whole[at:end])
    assert 2**20 < len("\n".join(sent)) < 2**21 + 200
    assert project.refs("refs/cyberine/replies") + laptop.refs("refs/cyberine/replies") == []
