"""TLS, credentials, and which repositories may be pushed to the remote."""

import asyncio
import ssl
import sys
import threading
from contextlib import contextmanager, suppress

import pytest
import trustme

from tests.workers.cluster import free_port


@contextmanager
def behind_tls(port, authority, *, asks_for_a_certificate):
    """Run a TLS proxy in front of the development server, which has no TLS of its own."""
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("temporal.test").configure_cert(context)
    authority.configure_trust(context)
    context.verify_mode = ssl.CERT_REQUIRED if asks_for_a_certificate else ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])

    async def pipe(source, sink):
        with suppress(OSError):
            while data := await source.read(2**16):
                sink.write(data)
        sink.close()

    async def forward(reader, writer):
        behind = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(pipe(reader, behind[1]), pipe(behind[0], writer))

    front, over = free_port(), threading.Event()

    async def serve():
        server = await asyncio.start_server(forward, "127.0.0.1", front, ssl=context)
        await asyncio.to_thread(over.wait)
        server.close()

    thread = threading.Thread(target=lambda: asyncio.run(serve()))
    thread.start()
    try:
        yield f"127.0.0.1:{front}"
    finally:
        over.set()
        thread.join()


@pytest.mark.parametrize("by_certificate", [True, False])
def test_over_tls_a_run_lands_and_no_agent_gets_the_credentials(project, cluster, by_certificate):
    project.needs_sandbox()
    authority, keys = trustme.CA(), project.desk
    client = authority.issue_cert("client.test")
    authority.cert_pem.write_to_path(keys / "ca.pem")
    trustme.CA().cert_pem.write_to_path(keys / "other-ca.pem")
    client.cert_chain_pems[0].write_to_path(keys / "client.pem")
    client.private_key_pem.write_to_path(keys / "client.key")
    project.env["TEMPORAL_KEY"] = "the-api-key"
    if by_certificate:
        cluster.configure(client_cert=f"{keys}/client.pem", client_key=f"{keys}/client.key")
        project.engine("a", 'echo "[$(cat $DESK/client.key)]" > seen.txt')
    else:
        cluster.configure(api_key_env="TEMPORAL_KEY")
        project.engine("a", 'echo "[$TEMPORAL_KEY]" > seen.txt')

    with behind_tls(cluster.port, authority, asks_for_a_certificate=by_certificate) as address:
        cluster.configure(address=address, server_name="temporal.test")
        cluster.configure(server_ca=f"{keys}/other-ca.pem")
        assert "UnknownIssuer" in project.cli("worker", code=2).stderr
        cluster.configure(server_ca=f"{keys}/ca.pem")
        cluster.worker("w1", sandbox="required").ready()

        project.run("--fleet=a", "--check=true")

    assert project.read("seen.txt") == "[]\n"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"address": "temporal.invalid:7233"}, "is not on loopback, so it takes TLS"),
        ({"address": "localhost.invalid:7233", "server_ca": "ca.pem"}, "so it takes TLS"),
        ({"address": "http://127.0.0.1:7233"}, "expected HOST:PORT"),
        ({"client_cert": "client.pem"}, "client_cert and client_key go together"),
        ({"client_cert": "no.pem", "client_key": "no.key"}, "no.pem, which [temporal] names"),
        ({"api_key_env": "UNSET"}, "UNSET is not set"),
        ({"remote": "origin"}, "expected a git URL or an absolute path"),
        ({"remote": "/no/such.git"}, "git cannot read `temporal.remote`"),
        ({}, "cannot be reached: Connection refused"),
    ],
)
def test_a_bad_setting_is_refused_by_worker_and_driver(project, serverless, settings, message):
    serverless.configure(**settings)

    assert message in project.cli("worker", code=2).stderr
    fleet = ["--fleet=claude"] if settings else []  # with a fleet, a run waits for the server
    assert message in project.cli("run", "x", *fleet, code=2).stderr
    assert project.refs("refs/cyberine") == []


def test_a_repository_cannot_choose_the_workers(project):
    project.configure(temporal={"remote": "/elsewhere.git"})

    assert "cannot be set by a repository" in project.cli("run", "x", code=2).stderr


def test_a_repository_is_never_pushed_into_that_of_another_project(project, serverless):
    foreign = project.git("commit-tree", "-m", "Another project", project.git("mktree"))
    project.git("push", "--quiet", str(serverless.remote), f"{foreign}:refs/heads/main")
    project.git("prune")
    project.engine("a", "echo here > a.txt")

    run = project.run("--fleet=a", "--check=true")

    assert (run["merge"], project.git("rev-list", "--all", cwd=serverless.remote)) == (
        "merged",
        foreign,
    )
    assert "stay on this machine" in run["notices"][0]


def test_its_own_remote_is_known_although_it_has_moved_on(project, cluster):
    ahead = project.git("commit-tree", "-m", "A colleague's", "-p", "HEAD", "HEAD^{tree}")
    project.git("push", "--quiet", str(cluster.remote), f"{ahead}:refs/heads/main")
    project.git("prune")
    project.engine("a", "echo $WORKER > a.txt")
    cluster.worker("w1").ready()

    project.run("--fleet=a", "--check=true")

    assert project.read("a.txt") == "w1\n"


def test_without_the_extra_nothing_needs_it_until_the_settings_ask(project):
    project.engine("a", "echo here > a.txt")
    blocked = "import sys; sys.modules['temporalio'] = None; import cyberined.__main__"
    run = (sys.executable, "-c", blocked, "run", "x", "--fleet=a", "--check=true")

    assert project.execute(*run).returncode == 0

    project.configure_user(temporal={"remote": "/elsewhere.git"})
    refused = project.execute(*run)
    assert (refused.returncode, "without that extra" in refused.stderr) == (2, True)
