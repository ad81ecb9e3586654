"""Users' and agents' Markdown as HTML that runs nothing, loads nothing and hides no text."""

from functools import lru_cache

from markdown_it import MarkdownIt
from markdown_it.rules_core import StateCore

_LINKED = ("https://", "http://")


class _Parser(MarkdownIt):
    """Leaves HTML, images and the definitions of references as the text that was written."""

    def __init__(self) -> None:
        super().__init__("commonmark", {"html": False, "breaks": True})
        self.enable(["table", "strikethrough"]).disable(["image", "reference"])
        self.core.ruler.push("attributes", _set_attributes)

    def validateLink(self, url: str) -> bool:  # noqa: N802
        return url.lower().startswith(_LINKED)


def _set_attributes(state: StateCore) -> None:
    for block in state.tokens:
        block.attrs.pop("style", None)  # a table's alignment, which the page's policy would block
        for token in block.children or ():
            if token.type == "link_open":
                token.attrs.update(target="_blank", rel="noreferrer", title=token.attrs["href"])


_BLOCKS, _INLINE = _Parser(), _Parser().disable(["link", "autolink"])


@lru_cache(256)  # a page is rendered again every few seconds
def blocks(words: str) -> str:
    return str(_BLOCKS.render(words))


@lru_cache(1024)
def inline(words: str) -> str:
    """Render emphasis and code only, for a line that may stand inside a link."""
    return str(_INLINE.renderInline(words))
