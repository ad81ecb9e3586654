"""Filling in the templates, so that whatever a user or an agent wrote stays visible text."""

import re
from datetime import datetime
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape
from starlette.responses import Response

from cyberined import text
from cyberined.api import phrases
from cyberined.web import markdown
from cyberined.web.repositories import key_for, run_path

_IMAGES = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".avif", ".bmp", ".ico")
# Beyond what could steer a terminal: what has no shape, and can hide words or move them.
_INVISIBLE = re.compile("[\u061c\u200b\u200e\u200f\u2028\u2029\u2060\ufeff\U000e0000-\U000e007f]")


def visible(words: str) -> str:
    """Spell out the characters that would not be seen."""
    return _INVISIBLE.sub(lambda found: ascii(found[0])[1:-1], text.escape_controls(words))


def _finalize(value: object) -> object:
    if value is None:
        return ""
    return value if isinstance(value, Markup) else visible(str(value))


def _with_code(words: str) -> Markup:
    """Set what stands between backticks as code."""
    return Markup(re.sub(r"`([^`\n]+)`", r"<code>\1</code>", str(escape(visible(words)))))


def _markdown(words: str) -> Markup:
    # After rendering, as an entity such as `&#x202e;` becomes its character only then.
    return Markup(f'<div class="markdown">{visible(markdown.blocks(words))}</div>')


def _inline(words: str) -> Markup:
    return Markup(visible(markdown.inline(words)))


def _sentence(words: str) -> str:
    return words[:1].upper() + words[1:]


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("cyberined.web"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_finalize,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.globals.update(phrases=phrases, text=text, key_for=key_for, run_path=run_path)
    environment.filters.update(
        code=_with_code, sentence=_sentence, markdown=_markdown, inline=_inline
    )
    environment.filters["clock"] = lambda seconds: f"{datetime.fromtimestamp(seconds):%a %H:%M:%S}"
    environment.tests["image"] = lambda path: path.lower().endswith(_IMAGES)
    return environment


def render(template: str, /, **values: object) -> str:
    return _environment().get_template(f"{template}.html").render(values)


def download(content: bytes) -> Response:
    """Send an agent's file as bytes to be saved, so that no browser takes it for a page."""
    headers = {"Content-Disposition": "attachment"}
    return Response(content, headers=headers, media_type="application/octet-stream")
