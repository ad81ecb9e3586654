"""What a notification's URL is sent: a short message for a chat service, or the run's JSON."""

import html
import json
import re
from typing import NamedTuple
from urllib.parse import parse_qs, urlsplit

from cyberined.runs.reports import RunReport
from cyberined.text import one_line

_OWN_NTFY = "ntfy+"
_SLACK = re.compile(r"hooks\.slack(-gov)?\.com/services/.+")
_DISCORD = re.compile(r"(\w+\.)?discord(app)?\.com/api(/v\d+)?/webhooks/\d+/[^/]+/?")
_NTFY = re.compile(r"ntfy\.sh/[\w-]+")
_NTFY_TEMPLATE = {"x-template", "template", "tpl"}
_DOT_OF_A_HOST = re.compile(r"(?<=\S)\.(?=[^\W\d]|\d+\.\d)")


class Post(NamedTuple):
    url: str
    headers: dict[str, str]
    body: bytes


def is_url(setting: str) -> bool:
    return setting.removeprefix(_OWN_NTFY).startswith(("http://", "https://"))


def post_for(setting: str, run: RunReport, repository: str) -> Post:
    """Choose the format by the URL. Raise `ValueError` if that is malformed."""
    url = setting.removeprefix(_OWN_NTFY)
    parts = urlsplit(url)
    place = f"{parts.hostname}{parts.path}"
    heading, details = f"{repository}: {one_line(run.id, 100)} ({run.standing})", _details(run)
    # The forge gave this address, so it is the one link.
    link = [run.pull_request[:300]] if run.pull_request else []
    if _SLACK.fullmatch(place):
        heading = _without_links(heading)
        text = html.escape(f"{heading}\n{details}", quote=False)
        texts = [{"type": "plain_text", "text": text, "emoji": False}]
        texts += ({"type": "mrkdwn", "text": f"<{html.escape(one, quote=False)}>"} for one in link)
        blocks = [{"type": "section", "text": one} for one in texts]
        return _json(url, {"text": html.escape(heading), "mrkdwn": False, "blocks": blocks})
    if _DISCORD.fullmatch(place):
        # Nothing in a code block is markup, and only a backtick could end it.
        text = f"{_without_links(heading)}\n{details}".replace("`", "'")
        content = "\n".join([f"```\n{text}\n```", *(f"<{one}>" for one in link)])
        query = parse_qs(parts.query)
        if "wait" not in query:  # without it, a message that is not saved is no error
            url = parts._replace(query="&".join(filter(None, (parts.query, "wait=true")))).geturl()
        return _json(url, {"content": content, "allowed_mentions": {"parse": []}})
    # With a template, ntfy makes the user's own message from the JSON.
    is_ntfy = url != setting or _NTFY.fullmatch(place)
    if is_ntfy and _NTFY_TEMPLATE.isdisjoint(parse_qs(parts.query.lower())):
        title = heading.encode("ascii", "replace").decode()
        headers = {"Content-Type": "text/plain; charset=utf-8", "Title": title}
        return Post(url, headers, "\n".join([details, *link]).encode())
    return _json(url, run.to_json())


def _json(url: str, document: object) -> Post:
    return Post(url, {"Content-Type": "application/json"}, json.dumps(document).encode())


def _details(run: RunReport) -> str:
    """Describe the run. The widths keep it within each service's limit, even once escaped."""
    parts = (
        (run.title, 100),
        (run.question or run.reason, 350 - 150 * bool(run.notes)),
        (" ".join(f"NOTE: {note}" for note in run.notes), 200),
        (run.requester and f"Requested by {run.requester}", 80),
        (f"cyberine show {run.id}", 120),
    )
    return "\n".join(one_line(_without_links(text), width) for text, width in parts if text)


def _without_links(text: str) -> str:
    """Break all that a chat program would make a link of, down to a bare host name."""
    return _DOT_OF_A_HOST.sub("\N{ONE DOT LEADER}", text).replace("://", "[:]//")
