"""Users' and agents' Markdown as HTML that runs nothing, loads nothing and hides no text."""

from functools import lru_cache
from itertools import chain

from markdown_it import MarkdownIt
from markdown_it.rules_core import StateCore
from markdown_it.token import Token

_LINKED = ("https://", "http://")


class _Parser(MarkdownIt):
    """Leaves HTML and the definitions of references as text, and makes a link of an image."""

    def __init__(self) -> None:
        super().__init__("commonmark", {"html": False, "breaks": True})
        self.enable(["table", "strikethrough"]).disable("reference")
        self.core.ruler.push("harmless", _make_harmless)

    def validateLink(self, url: str) -> bool:  # noqa: N802
        return url.lower().startswith(_LINKED)


def _make_harmless(state: StateCore) -> None:
    for block in state.tokens:
        block.attrs.pop("style", None)  # a table's alignment, which the page's policy would block
        if block.type in ("heading_open", "heading_close"):  # below the page's own two levels
            block.tag = f"h{min(int(block.tag[1]) + 2, 6)}"
        block.children = block.children and [*chain.from_iterable(map(_harmless, block.children))]


def _harmless(token: Token) -> list[Token]:
    if token.type == "image":
        words = Token("text", "", 0, content=f"Image: {token.content or token.attrs['src']}")
        return [_link_to(token.attrs["src"], token), words, Token("link_close", "a", -1)]
    return [_link_to(token.attrs["href"], token) if token.type == "link_open" else token]


def _link_to(url: object, written: Token) -> Token:
    title = f"{written.attrs.get('title', '')} {url}".strip()
    attributes = {"href": str(url), "title": title, "target": "_blank", "rel": "noreferrer"}
    return Token("link_open", "a", 1, attrs={**attributes})


_BLOCKS, _INLINE = _Parser(), _Parser().disable(["link", "autolink", "image"])


@lru_cache(256)  # a page is rendered again every few seconds
def blocks(words: str) -> str:
    return str(_BLOCKS.render(words))


@lru_cache(1024)
def inline(words: str) -> str:
    """Render emphasis and code only, for a line that may stand inside a link."""
    return str(_INLINE.renderInline(words))
