"""Undoing the edits to a build script that may loosen the check, and keeping the others.

An edit is kept only if it is known to add a source, a test or a dependency. Undoing a harmless
one costs a second run of the check.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from pathlib import PurePosixPath
from typing import NamedTuple


class FileEdits(NamedTuple):
    """What the work does to the other files, to which a manifest may refer."""

    added: Sequence[str] = ()
    deleted: Sequence[str] = ()
    """The files that stay deleted, so none that is guarded."""
    withdrawn: Sequence[str] = ()
    """The added files that the check will run without."""


class Syntax(NamedTuple):
    """The patterns are matched against the start of a statement's words, joined by spaces."""

    comment: str
    declares: str
    """A target or a test, whose name is the first group."""
    depends: str
    appends: str
    """To a list, which the rest of the words go into."""
    opens: str = "(?!)"
    closes: str = "(?!)"
    has_recipes: bool = False


CMAKE = Syntax(
    comment=r"\#\[(?P<level>=*)\[[\s\S]*?\](?P=level)\]|\#.*",
    declares=r"(?i:add_(?:executable|library|test|subdirectory)) \( (?:NAME )?(\S+)",
    depends=r"(?i:find_(package|library)|pkg_check_modules|fetchcontent_\w+|cpmaddpackage"
    r"|target_(link_libraries|include_directories)|enable_testing) \("
    r"|(?i:include) \( (FetchContent|CTest|GoogleTest|Catch) \)",
    appends=r"(?i:list) \( APPEND \S+|(?i:target_sources|add_dependencies) \( \S+",
    opens=r"(?i:if|foreach|while|function|macro|block) \(",
    closes=r"(?i:end[a-z]+) \(",
)
MESON = Syntax(
    comment=r"\#.*",
    declares=r"(?:\w+ = )?(?:executable|(?:static_|shared_)?library|test|subdir) \( (\S+)",
    depends=r"\w+ = (dependency|subproject|\w+\.find_library) \(",
    appends=r"\w+ \+=",
    opens=r"(if|foreach) ",
    closes=r"end(if|foreach)$",
)
BAZEL = Syntax(
    comment=r"\#.*",
    declares=r"\w+_(?:library|binary|test) \( name = (\S+)",
    depends=r"bazel_dep \(",
    appends=r"\w+ \+=",
)
GRADLE = Syntax(
    comment=r"/\*[\s\S]*?\*/|//.*",
    declares=r"include (?:\( )?(\S+)",
    depends=r"(api|kapt|ksp|\w*([iI]mplementation|[cC]ompileOnly|[rR]untimeOnly"
    r"|[aA]nnotationProcessor)) [^{;]*$|(mavenCentral|google) \( \)$",
    appends="(?!)",
    opens=r".*\{$",
    closes=r"\}$",
)
MAKE = Syntax(
    comment=r"(?m:^)\#(?:\\\n|.)*",
    declares="(?!)",
    depends=r"\w*(LIBS|LDADD|LIBADD) [+:?]?=",
    appends=r"\w+ \+=|\.PHONY :",
    opens=r"(ifn?(eq|def)|if|define) ",
    closes=r"ende?i?f$",
    has_recipes=True,
)

_TOKEN = r"""
    (?P<space>(?:[ \t\r]|\\\r?\n)*)
    (?: (?P<comment>%s)
      | (?P<text> '''[\s\S]*?''' | "{3}[\s\S]*?"{3} | "(?:\\.|[^"\\\n])*" | '(?:\\.|[^'\\\n])*'
                | (?:\$[{(]\w+[})]|[\w.@-]|/(?![/*])|\+(?!=))+ | [+:?]= | &&
                | \n(?:\s*\n)?\t? | . ) )
"""
_RECIPE_LINE = "\n\t"
_BEFORE_A_PROGRAM = (_RECIPE_LINE, "&&", "COMMAND")
_FILLERS = frozenset({*"()[]", "PRIVATE", "PUBLIC", "INTERFACE", "files"})
_HARMLESS_BLOCK = re.compile(r"(dependencies|repositories) \{$|(?i:if|foreach) |ifn?(eq|def) ")
_FLAG = re.compile(r"""["']?-(?!l|pthread)""")


class _Token(NamedTuple):
    space: str
    text: str


class _Statement(NamedTuple):
    tokens: tuple[_Token, ...]
    words: tuple[str, ...]
    """The tokens, less commas and line breaks that mean nothing."""

    @property
    def line(self) -> str:
        return " ".join(self.words)

    @property
    def subject(self) -> tuple[str, ...]:
        """What stays the same when it is edited: the command and its first argument."""
        words = [word for word in self.words if word not in ("NAME", "APPEND")]
        is_call, has_string = words[1:2] == ["("], words[1:2] and words[1][0] in "'\""
        lead = words[: 3 if is_call else 2 if has_string else 1]
        return tuple(re.sub(r":[\d.]+", "", word) for word in lead)

    def text(self) -> str:
        return "".join(space + text for space, text in self.tokens) + "\n"


def _statement(tokens: Sequence[_Token], syntax: Syntax) -> _Statement:
    if syntax.has_recipes:
        words = [_RECIPE_LINE if text[0] == "\n" else text for _, text in tokens]
    else:
        words = [text for _, text in tokens if text != "," and text[0] != "\n"]
    return _Statement(tuple(tokens), tuple(words))


def _statements(text: str, syntax: Syntax) -> list[_Statement]:
    found: list[list[_Token]] = [[]]
    depth = 0
    for match in re.finditer(_TOKEN % syntax.comment, text, re.VERBOSE):
        if not (word := match["text"]):
            continue
        if not syntax.has_recipes:
            depth = max(0, depth + (word in ("(", "[")) - (word in (")", "]")))
        if word[0] == "\n" and not depth and not (syntax.has_recipes and word[-1] == "\t"):
            found.append([])
        elif word[0] == "\n" or word.strip():
            found[-1].append(_Token(match["space"], word))
    return [one for tokens in found if (one := _statement(tokens, syntax)).words]


def _stem(word: str) -> str:
    """Return the name by which a file, its object file, its program and its test may all go."""
    return PurePosixPath(word.strip("'\"").lstrip(":")).name.partition(".")[0]


def _stems(paths: Sequence[str]) -> set[str]:
    return {_stem(path) for path in paths} - {""}


@dataclass
class _Merger:
    syntax: Syntax
    known: set[str]
    """The words of the old script."""
    deleted: set[str]
    new: set[str]
    """The stems of the added files, and the names that new statements declare."""
    withdrawn: set[str]
    staying: Sequence[str]
    merged: list[_Statement] = field(default_factory=list)

    def merge(self, old: Sequence[_Statement], new: Sequence[_Statement]) -> None:
        for one in new:  # first, as a list may name a target above its declaration
            self._note_declared(one)
        for is_equal, before, after in _aligned(old, new, "words"):
            if is_equal:
                self.merged += after
                continue
            for is_edited, olds, news in _aligned(before, after, "subject"):
                if is_edited:
                    self.merged += map(self._edited, olds, news)
                else:
                    self.merged += (one for one in olds if not self._is_obsolete(one))
                    self.merged += self._harmless(news)

    def _is_new(self, word: str) -> bool:
        return word not in self.known and _stem(word) in self.new and not _FLAG.match(word)

    def _is_withdrawn(self, word: str) -> bool:
        if word in self.known or _stem(word) not in self.withdrawn:
            return False
        # Of two new files with one stem, such as src/a.c and tests/a.c, one may stay.
        path = re.sub(r"^(\$[{(]\w+[})]|\.\.?)/", "", word.strip("'\""))
        return not ("/" in path and any(f"/{one}".endswith(f"/{path}") for one in self.staying))

    def _note_declared(self, one: _Statement) -> None:
        if declared := re.match(self.syntax.declares, one.line):
            names = {declared[1], *(one.words[:1] if one.words[1] == "=" else ())}
            if names.isdisjoint(self.known):
                is_withdrawn = any(map(self._is_withdrawn, one.words))
                (self.withdrawn if is_withdrawn else self.new).update(_stems(list(names)))

    def _is_obsolete(self, one: _Statement) -> bool:
        """Say whether all that it does is to list files that are gone."""
        listed = self._appended(one)
        return bool(listed) and all(_stem(word) in self.deleted for word in listed)

    def _appended(self, one: _Statement) -> list[str]:
        start = re.match(self.syntax.appends, one.line)
        rest = one.line[start.end() :].split() if start else []
        return [word for word in rest if word not in _FILLERS]

    def _harmless(self, added: Sequence[_Statement]) -> Iterator[_Statement]:
        """Yield those of the new statements to keep. A block is kept whole, or not at all."""
        block: list[_Statement] = []
        depth, is_harmless = 0, True
        for one in added:
            block.append(one)
            if re.match(self.syntax.opens, one.line):
                depth += 1
                is_harmless &= bool(_HARMLESS_BLOCK.match(one.line))
            elif re.match(self.syntax.closes, one.line):
                is_harmless &= depth > 0
                depth = max(0, depth - 1)
            else:
                block[-1] = self._without_withdrawn(one) if self._appended(one) else one
                is_harmless &= self._only_adds(block[-1])
            if not depth:
                yield from block if is_harmless else ()
                block, is_harmless = [], True

    def _only_adds(self, one: _Statement) -> bool:
        words = one.words
        if any(map(self._is_withdrawn, words)):
            return False
        if listed := self._appended(one):
            return all(map(self._is_new, listed)) or self._is_dependency(one, listed)
        if words[1:2] == ("=",) and words[0] in self.known:
            return False
        if declared := re.match(self.syntax.declares, one.line):
            return self._is_new(declared[1])
        # A new target's own rule or settings, or a call of the project's function for one.
        subject = words[0] if self.syntax.has_recipes else "".join(words[2:3])
        others = words[3 : words.index("PROPERTIES")] if "PROPERTIES" in words else ()
        is_own = all(map(self._is_new, (subject, *others)))
        return is_own or self._is_dependency(one, words)

    def _is_dependency(self, one: _Statement, added: Sequence[str]) -> bool:
        return bool(re.match(self.syntax.depends, one.line)) and not any(map(_FLAG.match, added))

    def _edited(self, old: _Statement, new: _Statement) -> _Statement:
        new = self._without_withdrawn(new)
        matcher = SequenceMatcher(None, old.words, new.words, autojunk=False)
        for tag, a, b, c, d in matcher.get_opcodes():
            removed, added = old.words[a:b], new.words[c:d]
            if tag == "equal" or (added and self._is_dependency(new, added)):
                continue
            listed = [word for word in added if word not in (_RECIPE_LINE, "&&")]
            takes_over = listed and listed == [*added] and new.words[c - 1] in _BEFORE_A_PROGRAM
            is_gone = all(_stem(word) in self.deleted for word in removed)
            if takes_over or not is_gone or not all(map(self._is_new, listed)):
                return old
        return new

    def _without_withdrawn(self, one: _Statement) -> _Statement:
        kept: list[_Token] = []
        follows_one = False
        for token in one.tokens:
            is_its_comma = follows_one and token.text == ","
            follows_one = self._is_withdrawn(token.text)
            if follows_one and kept and kept[-1].text == "&&":
                kept.pop()
            if not (follows_one or is_its_comma):
                kept.append(token)
        return _statement(kept, self.syntax)


def _aligned(
    old: Sequence[_Statement], new: Sequence[_Statement], by: str
) -> Iterator[tuple[bool, Sequence[_Statement], Sequence[_Statement]]]:
    before, after = ([getattr(one, by) for one in side] for side in (old, new))
    for tag, a, b, c, d in SequenceMatcher(None, before, after, autojunk=False).get_opcodes():
        yield tag == "equal", old[a:b], new[c:d]


def restore_script(syntax: Syntax, old_text: str, new_text: str, files: FileEdits) -> str | None:
    """Return the new script with only its harmless edits, or None if it has no others."""
    old, new = _statements(old_text, syntax), _statements(new_text, syntax)
    known = {word for one in old for word in one.words}
    kept = [path for path in files.added if path not in files.withdrawn]
    merger = _Merger(
        syntax, known, _stems(files.deleted), _stems(kept), _stems(files.withdrawn), kept
    )
    merger.merge(old, new)
    if [one.words for one in merger.merged] == [one.words for one in new]:
        return None
    return "".join(one.text() for one in merger.merged)
