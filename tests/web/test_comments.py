"""Comments follow their lines, messages survive a push, and Markdown stays harmless."""

import difflib
import random
from html.parser import HTMLParser

from cyberined.api.commands import Tell, parse_command
from cyberined.model.work import LineComment
from cyberined.web import markdown
from cyberined.web.comments import follow
from cyberined.web.diffs import Diff


def test_a_line_is_followed_through_any_edits():
    dice = random.Random(1)
    for _ in range(300):
        old = [f"old {number}" for number in range(dice.randint(1, 12))]
        new = [line for line in old if dice.random() < 0.7]
        if new and dice.random() < 0.3:
            new.insert(dice.randrange(len(new)), new.pop())
        for number in range(dice.randint(0, 4)):
            new.insert(dice.randint(0, len(new)), f"new {number}")
        hunks = difflib.unified_diff(old, new, n=dice.choice((0, 3)), lineterm="")
        diff = Diff("\n".join(["diff --git a/f b/g", "rename from f", "rename to g", *hunks]))

        for number, line in enumerate(old, 1):
            path, found, is_same = follow(diff, "f", number)
            assert (path, is_same) == ("g", line in new)
            assert new[found - 1] == line if is_same else 1 <= found <= len(new) + 1
        assert follow(diff, "other", 5) == ("other", 5, True)


def test_a_pushed_message_keeps_its_comments():
    comment = LineComment(
        commit="a" * 40, path="it's a.py", line=3, code=' "x" --bg', text="No\n🙂"
    )
    told = Tell(run="r", name="ann", text="Fix", comments=(comment,), if_version="1f", bg=True)

    assert parse_command(told.to_text(), told.token) == told


def test_markdown_gives_only_harmless_elements_and_hides_no_word():
    pieces = [
        *("<script>", "</div>", "<img src=x onerror=y>", "<!--", "-->", "\n", "\n\n", "`", "**"),
        *("![a](http://h/i)", "[a](javascript:x)", "[a](#/new)", "[a](https://h)", "<ftp://h>"),
        *("\n[r]: http://h 'word'\n", "\n|a|\n|-:|\n|b|\n", "\n```\n", "\n# ", "\n- ", " word "),
    ]
    harmless = {"p", "br", "a", "strong", "em", "code", "pre", "h3", "h4", "ul", "li", "hr"}
    harmless |= {"table", "thead", "tbody", "tr", "th", "td"}

    class Page(HTMLParser):
        def handle_starttag(self, tag, attrs):
            assert tag in harmless
            assert {name for name, _ in attrs} <= {"href", "target", "rel", "title"}
            assert dict(attrs).get("href", "http").startswith("http")

    dice = random.Random(1)
    for _ in range(300):
        text = "".join(dice.choices(pieces, k=8))
        Page().feed(html := markdown.blocks(text))
        assert html.count("word") == text.count("word")
        assert "<a" not in markdown.inline(text)
