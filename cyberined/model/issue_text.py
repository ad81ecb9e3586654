"""Reading an issue's Markdown: the sub-tasks that it lists, and the images that it shows."""

import html
import re
import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from markdown_it.tree import SyntaxTreeNode

_BOX = re.compile(r"\[([ xX])\]\s+")
_ISSUE_PATH = r"(?:/-)?/(?:issues|work_items|pulls?)/"
_REFERENCE = re.compile(
    r"[*_<]*+(?:\[[^\]]*+\]\((?=https?://)|\[)?"
    rf"(?:(?P<url>https?://[^\s#]+?){_ISSUE_PATH}|(?P<path>[\w.-]+(?:/[\w.-]+)+)?#)"
    r"(?P<number>[1-9][0-9]{0,8})(?![^\W_])"
)
_HTML_COMMENT = re.compile(r"<!--.*?(?:-->|$)", re.S)
_IMAGE = re.compile(r"""<img\b[^<>]*?\ssrc=(?:"([^"]+)"|'([^']+)'|([^\s"'>]+))""", re.I)


class Reference(NamedTuple):
    number: int
    project: str | None = None
    """The path or the address of the issue's project, if that is another project."""

    def __str__(self) -> str:
        return f"{self.project or ''}#{self.number}"


def project_url(issue_url: str) -> str:
    return re.sub(rf"{_ISSUE_PATH}\d+$", "", issue_url).lower()


def listed_sub_tasks(text: str, url: str, project: str) -> list[Reference | str]:
    """List the open checkboxes of an issue's task lists: the issue that each names, or its text.

    A list is a task list only if one of its checkboxes starts with an issue. Any other list may
    hold acceptance criteria.
    """
    from markdown_it import MarkdownIt  # slow to import
    from markdown_it.tree import SyntaxTreeNode

    lines = text.split("\n")

    def reference_in(item: SyntaxTreeNode) -> Reference | None:
        box = _box_of(item)
        if not (found := box and _REFERENCE.match(box.string, box.end())):
            return None
        named = found["url"] or found["path"]
        is_own = not named or named.lower() in (project_url(url), project.lower())
        return Reference(int(found["number"]), None if is_own else named)

    def below(parent: SyntaxTreeNode) -> Iterator[Reference | str]:
        for items in (one.children for one in parent.children if one.type.endswith("_list")):
            is_task_list = any(map(reference_in, items))
            for item in items:
                is_open = (box := _box_of(item)) and box[1] == " "
                if reference := reference_in(item):
                    yield from [reference] if is_open else []
                elif is_task_list and is_open and not any(map(reference_in, item.walk())):
                    yield _text_of(item, lines)
                yield from below(item)

    tree = SyntaxTreeNode(MarkdownIt().disable("inline").parse(text))
    return list(dict.fromkeys(below(tree)))


def _box_of(item: "SyntaxTreeNode") -> re.Match[str] | None:
    if item.type == "list_item" and item.children and item[0].type == "paragraph":
        return _BOX.match(item[0][0].content)
    return None


def _text_of(item: "SyntaxTreeNode", lines: list[str]) -> str:
    assert item.map
    assert item[0].map
    details = textwrap.dedent("\n".join(lines[item[0].map[1] : item.map[1]])).strip("\n")
    return f"{_BOX.sub('', item[0][0].content, count=1)}\n\n{details}".strip()


def image_links(text: str) -> list[str]:
    """List the links of the images, as they are written. Code blocks are passed over."""
    from markdown_it import MarkdownIt

    parser = MarkdownIt()
    parser.normalizeLink = lambda url: url  # type: ignore[method-assign]
    page = _HTML_COMMENT.sub("", parser.render(text))
    return list(dict.fromkeys(html.unescape("".join(one)) for one in _IMAGE.findall(page)))
