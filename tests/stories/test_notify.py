"""Notifications reach a command, a webhook or a chat service, and a failure says why."""

import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from cyberined.runs.chat_messages import post_for
from cyberined.runs.reports import RunReport

HOSTILE = "<!channel> @everyone <@123> ``` [a](https://bad.example/x) www.bad.example 10.1.2.3 "


@pytest.fixture
def webhook():
    """A server that gives its `replies` in turn, and then 200."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            server.received.append((time.monotonic(), self.path, self.headers, body))
            status, headers = server.replies.pop(0) if server.replies else (200, {})
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.replies, server.received = [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def test_notify_hands_the_run_to_a_command_or_a_webhook(project, webhook):
    project.engine("a", 'echo 1 > "$CYBERINE_RUN"')
    project.env["MY_TOKEN"] = "from-the-environment-1"
    said = "refused from-the-environment-1 tk_0123456789abcdef at https://chat.example/a/b"
    project.configure_user(notify=f"cat > $DESK/notified; echo {said} >&2; exit 7")
    [notice] = project.run("--fleet=a")["notices"]
    assert json.loads((project.desk / "notified").read_text())["state"] == "ready"
    assert re.fullmatch(
        r"notify failed: exit 7: refused (\S+) \1 at https://chat.example/\1", notice
    )

    webhook.replies = [(503, {}), (429, {"Retry-After": "1"})]
    project.configure_user(notify=f"{webhook.url}/secret")
    assert project.json("land", "r")["notices"] in ([], [notice])
    _, second, third = webhook.received
    assert third[0] - second[0] >= 1
    assert json.loads(third[3])["landed"] == project.tip()

    webhook.replies = [(429, {"Retry-After": "3600"}), (404, {})]
    project.configure_user(notify=f"ntfy+{webhook.url}/secret")
    assert project.run("--fleet=a", id="s")["notices"] == [
        "notify failed: HTTP 429, and the server asks for a pause of 3600 s"
    ]
    assert project.json("land", "s")["notices"][-1] == "notify failed: HTTP 404"
    *_, (_, path, headers, body) = webhook.received
    assert (len(webhook.received), path) == (5, "/secret")
    assert headers["Title"] == "my-repo: s (landed)"
    assert body.decode().startswith("Do the task\n")
    assert "\nRequested by Tester" in body.decode()

    project.env["SSL_CERT_FILE"] = str(project.root / "missing.pem")
    assert "certificate settings cannot be used" in project.run("--fleet=a", id="t")["notices"][0]


@pytest.mark.parametrize(
    "text", [HOSTILE * 99, "&" * 9999, "\N{GRINNING FACE}" * 9999, "://" * 999]
)
def test_a_chat_service_gets_a_short_message_in_which_text_stays_text(text):
    link = "https://forge.example/o/p/pull/1"
    run = RunReport(
        id="r",
        state="ready",
        standing="question",
        title=text,
        requester=text,
        question=text,
        notes=[text],
        pull_request=link,
    )

    slack = json.loads(post_for("https://hooks.slack.com/services/T/B/x", run, "app").body)
    said, linked = (block["text"] for block in slack["blocks"])
    assert (slack["text"], linked["text"]) == ("app: r (question)", f"<{link}>")
    assert (said["type"], "<" in said["text"]) == ("plain_text", False)
    assert len(said["text"]) <= 3000

    post = post_for("https://discord.com/api/webhooks/1/x?thread_id=2", run, "app")
    discord = json.loads(post.body)
    assert post.url.endswith("/x?thread_id=2&wait=true")
    assert discord["allowed_mentions"] == {"parse": []}
    assert re.fullmatch(rf"```\n[^`]+\n```\n<{link}>", discord["content"])
    assert len(discord["content"].encode("utf-16-le")) <= 2 * 2000

    ntfy = post_for("https://ntfy.sh/topic", run, "app")
    assert ntfy.headers["Title"] == "app: r (question)"
    assert len(ntfy.body) <= 4096
    for message in (said["text"], discord["content"], ntfy.body.decode()):
        assert not re.search(r"://|bad\.example|10\.1\.2", message.replace(link, ""))
        assert "cyberine show r" in message


@pytest.mark.parametrize(
    "url",
    [
        "https://ntfy.sh/topic?tpl=yes&m={{.state}}",
        "https://hooks.slack.com/triggers/T/1/x",
        "https://hooks.slack.com.example/services/T/B/x",
        "https://example.com/discord.com/api/webhooks/1/x",
    ],
)
def test_any_other_url_gets_the_json(url):
    run = RunReport(id="r", state="ready", standing="ready")
    post = post_for(url, run, "app")
    assert (post.url, json.loads(post.body)) == (url, run.to_json())
