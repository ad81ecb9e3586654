"""Reading agents' answers: an author's closing line, a reviewer's verdict, and JSON in prose.

Models decorate a line such as `STATUS: done` in countless ways, so a line is reduced to its label
and the words of its value. The two ways to misread it are not equally bad. "Done" and "approve"
therefore count only in a line that is surely the agent's own, and only without a reservation.
"""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple, get_args

from cyberined.model.schemas import BOOLEAN, TEXT, described, list_of, one_of, strict_object
from cyberined.text import both_ends, last_lines, one_line, plain, shortened

Verdict = Literal["approve", "risk", "reject"]
Status = Literal["done", "blocked", "question", "unclear"]

# The verdict comes last, so that a model reasons before it commits itself.
REVIEW_SCHEMA = strict_object(
    findings=described(
        TEXT,
        "Your whole review as plain text, with its `SERIOUS:`, `MINOR:` and "
        "`LESSON:` lines if those were asked for. Nothing else is passed on.",
    ),
    tests_justified=described(
        BOOLEAN, "Stands for the line `TESTS: justified`. False if it was not asked for."
    ),
    verdict=described(one_of(*get_args(Verdict)), "Stands for the closing `VERDICT:` line."),
)
_COMMENT = strict_object(
    id=TEXT,
    kind=one_of("request", "question", "talk"),
    answer=described(TEXT, "To a question. Otherwise empty."),
)
COMMENTS_SCHEMA = strict_object(comments=list_of(_COMMENT))

MAX_SUMMARY_CHARACTERS = 20_000  # a command may print megabytes, and each event stores the summary
_MAX_REMARK_LINES = 3
_MAX_FALSE_STARTS = 200  # each one can cost a pass over the whole answer
_MAX_NOTES, _MAX_REMARK_LINES, _MAX_REMARK_CHARACTERS = 20, 30, 1000
_MAX_QUESTION_CHARACTERS = 2000
_MAX_VALUE_WORDS = 4  # more make a sentence
_OFFERED_LINES = 3  # a prompt offers this many closing lines

# The shapes of lines.
_FENCE = re.compile(r"( *)(`{3,}+(?=[^`]*$)|~{3,}+)(.*)")
_PROSE_LANGUAGES = ("", "text", "txt", "plaintext", "markdown", "md")
_REPORT_FIELD = re.compile(r"[A-Z_]+:|---")
_DATA_FIELD = re.compile(r"[ -]*+[\w.-]++:( |$)|.*:$")
_QUOTED = re.compile(r"[+-][^\s-]|\| (?!.*\|\s*+$)")  # a line of a diff, or of a prompt's quotation
_TABLE_RULE = re.compile(r"\|[ :]*+-")
_OPTION = re.compile(r" *(?:[-*]|\(?\w[.)]) +\S")
_NOTE = re.compile(
    r"[^\w\"'“`]*+(?:\d++[.)] [*_ ]*+)?[_`]*+"
    r"(?P<label>NOTES?|(?:IMPORTANT|ATTENTION|ACTION)(?: [A-Z]++){0,3}+)[*_`]*+[:\uff1a][*_`]*+"
)
_RECHECK = re.compile(r"[-*_`# ]*+(?P<label>RECHECK)[*_`]*+(:|$)", re.I)
_REPLY = re.compile(r"^[-*_`# ]*+REPLY ([\w-]++)[*_`]*+:[*_`]*+", re.MULTILINE)
_PLACE = r"[\w/-]++(?:[.:][\w/-]++)+"  # such as src/a.py:3
_FINDING = re.compile(
    r"[^\w\"'“`>~]*+(?:\d++[.)] [*_\[( ]*+)?[_`]*+"
    rf"(?:(?P<before>{_PLACE})[^\w\"'“]++|severity\W++)?"
    r"(?P<label>serious|critical|major|block(?:ing|er)|minor|nit|lesson)(?: finding| issue)?s?"
    rf"[*_`]*+(?: (?:in |at )?(?P<after>\([^()]*+\)|`?{_PLACE}`?)[*_]*+)?"
    r"(?:[:\uff1a\])]| [-\u2013\u2014] |$)[*_`:]*+",
    re.I,
)
_OFFER = re.compile(r"[^`]*`,? (if|and the question)\b")
_TAG = re.compile(r"<(status|verdict)>|</?(?:status|verdict|promise|b|strong|em|code|h\d)>", re.I)
_LABEL = re.compile(
    r"(?<![^\W_])(status|question|verdict|tests|recommendation|decision|assessment|ready to merge)"
    # "The status is pending" describes the code, but "my verdict is reject" is a verdict.
    r"[*_`\"\] ]*+([:\uff1a=|?]|[-\u2013\u2014→]++ |(?<=verdict )is\b|$)",
    re.I,
)
_BULLET = re.compile(r" *+(?:[-*•]|\d++[.)]) ")
_NUMBERING = re.compile(r"(\[[xX]\]|(?<!\d)\d++[.)]) *")
_QUOTING = re.compile(r"[\"'“>+~/{]|\[ \]|^\s")
_SENTENCE_END = re.compile(r"[.!;\u2013\u2014][*_`]*+ ")
_CLAUSE_END = re.compile(r"[.,;:!(|/\u2013\u2014]| -+ ")
_QUALIFIERS = re.compile(
    r"((my|the|final|overall|review|reviewer|code|task|current|completion|implementation|work) ?)*"
)

# The values, as `_words` spells them. A value that is missing here is unknown, which is safe.
_DONE = re.compile(
    r"((all|task|fully) )?(done|completed?|finished|success(ful)?|succeeded|implemented|fixed|ok)"
    r"( successfully)?"
)
_NOT_DONE = re.compile(
    r"^(needs?|not|waiting|awaiting)\b|\b(blocked|partial(ly)?|partly|incomplete|unfinished|stuck"
    r"|in progress|wip|gave up|unable|cannot|cant|could not|couldnt|failed to"
    r"|(not|isnt) (yet |fully )?(done|completed?|finished|implemented))\b"
)
_TROUBLE = re.compile(
    r"(?<!\bno )(?<!\b0 )\b(fail(s|ed|ing|ure)?|error|pending|todo|aborted|cancell?ed|skipped"
    r"|stopped|not|needs?|needed|required)\b"
)
_BARE_STATUS = re.compile(r"(blocked|partial(ly)?|incomplete|not done|needs|done with)\b")
_PROGRESS = re.compile(r"\b(done|completed?|finished)\b")
_NUMERIC_CODE = re.compile(r"[\W_]*+(\d++[\W_]*+$|[1-5]\d\d\b(?! ?%))")
_APPROVAL = re.compile(
    r"(i )?(approved?|approval|accept(ed)?|lgtm|pass(ed)?|looks good( to me)?|ready to merge)"
    r"( (with )?(no (findings|issues)|(minor )?(nits?|comments|suggestions|notes)))?"
)
_RISK = re.compile(r"risk[sy]?\b")
_REJECTION = re.compile(
    r"(i )?(reject(ed|ion)?|request(ing)? changes|changes (requested|required|needed)|fail(ed)?"
    r"|needs? (changes|work|fixes|revision)|revise|block(ed)?|with fixes|no$|no go"
    r"|(not|cannot|cant|can not|do not|dont) (yet |be )?(approved?|accept(ed)?|merged?|ready))\b"
)
_BARE_VERDICT = re.compile(r"approved?|lgtm|reject(ed)?|request changes|changes requested")
_MINOR_LABELS = ("minor", "nit")
_NO_FINDING = re.compile(r"|0|n a|(none|nothing|no( \w+)? (findings|issues))( found| remains?)?")
_RULING = re.compile(r"(\w+ |un)?justified")
_NEAR_VERDICT = re.compile(r"^(approved?|lgtm|pass with|conditional(ly)?)\b|\breject(ed)?$")
_RESERVATION = re.compile(
    r"\b(but|except|however|though|although|apart|aside|or|not|cannot|cant|couldnt|mostly|almost"
    r"|partial(ly)?|incomplete|blocked|pending|remain(s|ing)?|(?<!no )(concerns?|caveats?))\b"
)
_CONDITION = re.compile(
    r"\b(if|unless|once|after|when|until|before|provided|assuming|subject|conditional(ly)?|must"
    r"|should|needs?|please|fix|reject(ed)?|(request|with|requires?) (changes|fixes)"
    r"|changes (requested|required|needed)|(?<!no )(?<!low )risks?)\b"
)
_WITHDRAWAL = re.compile(r"\b(dont|shouldnt|(do|should|must) not) (be )?(merged?|land(ed)?)\b")


class LastMessage(NamedTuple):
    summary: str = ""
    status: Status | None = None
    """What the closing line says, or None if the answer has no closing line."""
    question: str | None = None
    """As it was written, with the lines below it, such as a list of options."""

    @property
    def reason(self) -> str:
        """Why the author has not finished, in one line."""
        return one_line(last_lines(self.summary, 6), 600) or "it gave no reason"


class ReviewAnswer(NamedTuple):
    verdict: Verdict | None
    """None if the review has no verdict, an unknown one, or verdicts that disagree."""
    tests_justified: bool
    text: str
    """The review, for people to read. It lacks the lessons, which no later reviewer is to see."""
    findings: str
    """The text without its `VERDICT:` and `TESTS:` lines."""
    serious: tuple[str, ...]
    minor: tuple[str, ...]
    lessons: tuple[str, ...]

    @property
    def holds_for_minor_findings(self) -> bool:
        """Whether the reviewer withholds approval, although its findings are all minor."""
        return self.verdict != "approve" and bool(self.minor) and not self.serious


class _Field(NamedTuple):
    """A label and its value, such as `STATUS: done`, in one line or as a heading and a line."""

    numbers: tuple[int, ...]
    """The numbers of its lines in the answer."""
    qualifier: str
    """The words before the label, such as "overall"."""
    label: str
    """As it was written, or empty for a line that has no label."""
    value: str
    is_own: bool
    """Whether the agent surely states it: it is no quotation, data or part of a sentence."""
    is_heading: bool = False
    """Whether the label stands alone or in a table, where ordinary prose may follow it."""

    @property
    def key(self) -> str:
        return self.label.lower()


def read_last_message(answer: str, task: str, *, is_log: bool) -> LastMessage:
    """Split an author's answer into its summary and what its closing line says.

    A command's answer is a log of whatever it ran, so only its very last line can be the closing
    line, or a question that only a list of options and a short remark follow.
    """
    lines = plain(answer).strip("\n").rstrip().split("\n")
    closing = _closing_lines(lines, task, is_log=is_log)
    said = {status for _, status in closing}
    status = closing[-1][1] if closing else None
    if status == "done" and len(said) > 1:
        status = "unclear"
    elif "question" in said:  # the user's answer is also what an author who is blocked needs
        status = "question"
    elif "blocked" in said:
        status = "blocked"
    # Only a bare status line is taken out of the summary. A line that gives a reason stays in.
    bare = (one for one, _ in closing if _words(one.value) in ("done", "blocked") and one.is_own)
    left_out = {number for one in bare for number in one.numbers}
    question = None
    if status == "question":
        asking = [one for one, meaning in closing if meaning == "question"][-1]
        below = [lines[n] for n in range(asking.numbers[-1] + 1, len(lines)) if n not in left_out]
        asked = "\n".join([_without_stray_marks(asking.value), *below]).strip()
        asked = asked.removesuffix("```").strip()  # the closing line may be in a block of its own
        question = shortened(asked, _MAX_QUESTION_CHARACTERS) or None
        status = "question" if question else "unclear"
        left_out.update(asking.numbers)
    text = "\n".join(line for number, line in enumerate(lines) if number not in left_out).strip()
    return LastMessage(both_ends(text, MAX_SUMMARY_CHARACTERS), status, question)


def _without_stray_marks(value: str) -> str:
    """Remove the ends of emphasis that began at a value's label, as in `**QUESTION: Why?**`."""
    value = re.sub(r"^[*_`]+(?!\S)", "", value).strip()
    for mark in ("**", "__", "*", "_", "`"):
        if value.count(mark) % 2:
            value = value.removeprefix(mark).removesuffix(mark)
    return value


def read_notes(answer: str) -> list[str]:
    """List what an agent says that the user must know, in lines such as `NOTE: purge the CDN`.

    The label must be in capitals, as "note:" is common in prose and in a compiler's output.
    """
    remarks = _remarks(plain(answer).split("\n"), _NOTE)
    said = dict.fromkeys(one.value for one in remarks if one.is_own and one.value)
    notes = [one for one in said if one.lower().rstrip(".") not in ("none", "n/a")]
    if len(notes) > _MAX_NOTES:
        return [*notes[:_MAX_NOTES], "Further notes are in the agent's last message."]
    return notes


def read_answers_to_comments(answer: str) -> dict[str, str]:
    """Map the id of each comment that asks for no change to its answer, which is empty for talk.

    Any comment that is not clearly talk or a question is left out, and so counts as a request.
    """
    entries = (json_object_with("comments", answer) or {}).get("comments")
    answers = {}
    for entry in entries if isinstance(entries, list) else ():
        match entry:
            case {"id": str(name), "kind": "talk"}:
                answers[name] = ""
            case {"id": str(name), "kind": "question", "answer": str(text)} if text.strip():
                answers[name] = plain(text).strip()
    return answers


def read_replies(summary: str) -> dict[str, str]:
    """Map the ids of comments to the paragraphs, such as `REPLY note-1: Renamed.`, about them."""
    _, *parts = _REPLY.split(summary)
    texts = (text.strip().partition("\n\n")[0] for text in parts[1::2])
    return {name: text for name, text in zip(parts[::2], texts, strict=True) if text}


def asks_for_recheck(answer: str) -> bool:
    """Say whether an agent that was to repair a failed check says that the work is not at fault."""
    return any(one.is_own for one in _remarks(plain(answer).split("\n"), _RECHECK))


def _remarks(lines: list[str], label: re.Pattern[str]) -> Iterator[_Field]:
    """Find the lines that begin with a label.

    A remark includes the indented lines below it, and the list that it introduces.
    """
    for number, is_own in _unquoted(lines):
        if not (found := label.match(line := lines[number])):
            continue
        places = filter(None, map(found.groupdict().get, ("before", "after")))
        said, end = " ".join([*places, line[found.end() :]]), number + 1
        introduces = line.rstrip("*_` ").endswith(":") or not said
        for below in lines[end : number + _MAX_REMARK_LINES]:
            is_first = introduces and not said.rpartition(":")[2].strip("*_` ")
            goes_on = below.startswith((" ", "\t")) or (introduces and _OPTION.match(below))
            is_other = _REPORT_FIELD.match(below) or _LABEL.match(below.lstrip("#*_ "))
            if label.match(below) or not (goes_on or (is_first and not is_other)):
                break
            said, end = f"{said} {below}", end + 1
        value = one_line(said, _MAX_REMARK_CHARACTERS)
        yield _Field(tuple(range(number, end)), "", found["label"], value, is_own)


def _closing_lines(lines: list[str], task: str, *, is_log: bool) -> list[tuple[_Field, Status]]:
    """List the lines in which an author says how its work ended, each with its meaning."""
    of_task = {line.strip() for line in task.split("\n")}
    filled = [number for number, line in enumerate(lines) if line.strip("`~ ")] or [0]
    before_options = _line_before_options(lines, filled)
    closing: list[tuple[_Field, Status]] = []
    is_superseded = False
    for field in reversed(_fields(lines)):
        is_question, end = field.key == "question", field.numbers[-1]
        is_last = end >= (before_options if is_question else filled[-1])
        is_copied = all(lines[number].lstrip("> ").strip() in of_task for number in field.numbers)
        if (is_log and not is_last) or (is_copied and (is_question or not is_last)):
            continue
        # Before a real closing line, a summary may speak of other statuses and questions.
        if is_superseded and (not field.is_own or (is_question and not field.label.isupper())):
            continue
        if status := _status_in(field, may_be_unknown=not (is_log or is_superseded)):
            closing.append((field, status))
            is_superseded = is_superseded or field.is_own
    return closing[::-1]


def _line_before_options(lines: list[str], filled: list[int]) -> int:
    """Find the last line that is not empty, or else the line before a closing list of options.

    A short remark, such as a recommendation, may follow the list.
    """
    options = (n for n in reversed(filled[-1 - _MAX_REMARK_LINES :]) if _OPTION.match(lines[n]))
    end = next(options, filled[-1])
    return next((n for n in reversed(filled) if n <= end and not _OPTION.match(lines[n])), 0)


def _status_in(field: _Field, *, may_be_unknown: bool) -> Status | None:
    """Read a field as a closing line. Return None if it is prose, data, or about something else."""
    if field.key not in ("status", "question", "") or not _QUALIFIERS.fullmatch(field.qualifier):
        return None
    if field.key == "question":
        return "question" if field.is_own and not field.is_heading else None
    if not field.label:
        return _bare_status(field.value)
    return None if _NUMERIC_CODE.match(field.value) else _labelled_status(field, may_be_unknown)


def _bare_status(line: str) -> Status | None:
    """Read a line such as `BLOCKED: no key`. Without a label, only capitals mark a status."""
    head = _clauses(line)[0]
    if not head.isupper() or not _BARE_STATUS.match(words := _words(head)):
        return None
    return "unclear" if words.startswith("done") else "blocked"


def _labelled_status(field: _Field, may_be_unknown: bool) -> Status | None:
    head, rest = map(_words, _clauses(field.value))
    is_short = len(head.split()) <= _MAX_VALUE_WORDS
    is_data = field.label.islower() and not field.is_own
    is_as_asked = field.label.isupper() and field.is_own and not field.is_heading
    if _DONE.fullmatch(head):
        if _RESERVATION.search(rest) or "?" in field.value:
            return "unclear"
        return "done" if field.is_own else None
    if _NOT_DONE.match(head) or ((is_short or is_as_asked) and _NOT_DONE.search(head)):
        return "blocked"
    if is_short and not is_data and _TROUBLE.search(head):
        return "blocked"
    is_value = is_short and field.is_own and not field.is_heading
    is_about_the_work = _PROGRESS.search(head) or _NOT_DONE.search(f"{head} {rest}")
    is_unknown = is_value or (is_about_the_work and not is_data)
    return "unclear" if is_as_asked or (may_be_unknown and is_unknown) else None


def read_review(answer: str) -> ReviewAnswer:
    """Read a reviewer's answer, which is either one object in `REVIEW_SCHEMA`, or text.

    The closing verdict stands unless another one in the review is harsher. An approval with a
    serious finding counts as `risk`.
    """
    review = _review_object(answer)
    text = answer if review is None else plain(_as_text(review["findings"])).strip()
    lines = plain(text).strip().split("\n")
    fields = _fields(lines)
    verdicts = [(one, verdict) for one in fields if (verdict := _verdict_in(one))]
    on_tests = [one for one in fields if _is_about_edits_to_tests(one)]
    remarks = list(_remarks(lines, _FINDING))
    lessons = [one for one in remarks if one.key == "lesson"]
    in_lessons = {number for one in lessons for number in one.numbers}
    kept = {number: line for number, line in enumerate(lines) if number not in in_lessons}
    findings = _findings(kept, verdicts, on_tests)
    justified = [_is_justified(one) for one in on_tests]
    if review is not None:
        # A model that must answer in the schema may write the lines into its findings as well.
        stated = _Field((), "final", "verdict", str(review["verdict"]), is_own=True)
        verdicts.append((stated, _verdict_in(stated) or "unclear"))
        justified.append(review.get("tests_justified") is True)
    verdict = _closing_verdict(verdicts)
    verdict_lines = [number for field, _ in verdicts for number in field.numbers]
    afterword = " ".join(lines[max(verdict_lines, default=-1) + 1 :]) if verdict_lines else ""
    if verdict == "approve" and _WITHDRAWAL.search(_words(afterword)):
        verdict = None
    serious = _values(one for one in remarks if one.key not in (*_MINOR_LABELS, "lesson"))
    if verdict == "approve" and serious:
        verdict = "risk"
    return ReviewAnswer(
        verdict=verdict,
        tests_justified=verdict == "approve" and set(justified) == {True},
        text="\n".join(kept.values()) if len(kept) < len(lines) else text,
        findings=findings,
        serious=serious,
        minor=_values(one for one in remarks if one.key in _MINOR_LABELS),
        lessons=_values(one for one in lessons if one.is_own),
    )


def _values(remarks: Iterable[_Field]) -> tuple[str, ...]:
    """List what the remarks say, but for those such as "Serious: none"."""
    said = dict.fromkeys(one.value for one in remarks)
    return tuple(one for one in said if not _NO_FINDING.fullmatch(_words(one.split(". ")[0])))


def _review_object(answer: str) -> dict[str, Any] | None:
    """Parse an answer that is nothing but a review in JSON. JSON amid prose may be a quotation."""
    text = answer.strip()
    if text.startswith(("```json\n", "```\n")) and text.endswith("\n```"):
        text = text.partition("\n")[2].removesuffix("```")
    try:
        value = json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) and {"findings", "verdict"} <= set(value) else None


def _as_text(findings: object) -> str:
    """Word the findings of a review in JSON. Unless the schema is enforced, they may be a list."""

    def worded(one: object) -> str:
        text = one if isinstance(one, str) else json.dumps(one, ensure_ascii=False)
        return f"{one['severity']}: {text}" if isinstance(one, dict) and "severity" in one else text

    return "\n".join(map(worded, findings if isinstance(findings, list) else [findings or ""]))


_Reading = Literal["approve", "unclear", "risk", "reject"]
_BY_HARSHNESS: tuple[_Reading, ...] = get_args(_Reading)


def _closing_verdict(verdicts: list[tuple[_Field, _Reading]]) -> Verdict | None:
    """Return the verdict that closes the review, unless it is unclear or another is harsher."""
    if not verdicts:
        return None

    def authority(field: _Field) -> tuple[bool, bool]:
        return not {"overall", "final"}.isdisjoint(field.qualifier.split()), field.is_own

    closing = max(reversed(verdicts), key=lambda one: authority(one[0]))[1]
    harshest = max((verdict for _, verdict in verdicts), key=_BY_HARSHNESS.index)
    return None if closing == "unclear" or closing != harshest else closing


def _verdict_in(field: _Field) -> _Reading | None:
    """Read a field as a verdict. Return None if it is prose, or about something else."""
    is_bare = not field.label and _BARE_VERDICT.fullmatch(_words(field.value))
    if field.key in ("status", "question", "tests", "") and not is_bare:
        return None
    head, rest = map(_words, _clauses(field.value))
    is_verdict = field.key in ("verdict", "")
    is_own = field.is_own and is_verdict and bool(_QUALIFIERS.fullmatch(field.qualifier))
    # "Recommendation: reject empty names" is a finding.
    if _REJECTION.match(head) if is_verdict else _REJECTION.fullmatch(head):
        return "reject"
    if is_verdict and _RISK.match(head):
        return "risk"
    if _APPROVAL.fullmatch(head):
        if _RESERVATION.search(rest) or _CONDITION.search(rest) or "?" in field.value:
            return "unclear"
        return "approve" if is_own else None
    is_value = is_own and not field.is_heading
    return "unclear" if is_value or (is_verdict and _NEAR_VERDICT.search(head)) else None


def _is_about_edits_to_tests(field: _Field) -> bool:
    """Tell the `TESTS:` line from a remark such as "Tests: 12 pass"."""
    is_as_asked = field.label == "TESTS" and not field.is_heading
    is_ruling = is_as_asked or _RULING.fullmatch(_words(_clauses(field.value)[0]))
    return field.key == "tests" and field.is_own and not field.qualifier and bool(is_ruling)


def _is_justified(field: _Field) -> bool:
    head, rest = map(_words, _clauses(field.value))
    is_hedged = _RESERVATION.search(rest) or _CONDITION.match(rest) or "?" in field.value
    return head == "justified" and not is_hedged


def _findings(
    lines: dict[int, str], verdicts: list[tuple[_Field, _Reading]], on_tests: list[_Field]
) -> str:
    """Return a review's text without its verdicts. A reason in a verdict's line is kept."""
    kept = dict(lines)
    rulings = [(one, "approve" if _is_justified(one) else "unclear") for one in on_tests]
    for field, reading in (*verdicts, *rulings):
        if not field.is_own or not _QUALIFIERS.fullmatch(field.qualifier):
            continue
        for number in field.numbers:
            kept.pop(number, None)
        head, rest = _clauses(field.value)
        is_one_term = _REJECTION.fullmatch(_words(head)) or _RISK.fullmatch(_words(head))
        reason = rest if is_one_term else field.value
        if reason.count(")") > reason.count("("):  # as in "risk (two writers)"
            reason = reason.replace(")", "", 1)
        if reading != "approve" and _words(reason):
            kept[field.numbers[-1]] = reason.strip("*_| ")
    return "\n".join(kept[number] for number in sorted(kept)).strip()


def _words(text: str) -> str:
    """Reduce text to its words in lower case, without emphasis, emoji or punctuation."""
    return " ".join(re.findall(r"[^\W_]+", re.sub("['\u2019]", "", text.lower())))


def _clauses(value: str) -> tuple[str, str]:
    """Split a value such as "approve - no findings" into its first clause and the rest."""
    first_word = re.search(r"[^\W_]", value)
    end = _CLAUSE_END.search(value, first_word.start()) if first_word else None
    return (value[: end.start()], value[end.end() :]) if end else (value, "")


def _fields(lines: list[str]) -> list[_Field]:
    """Find the fields that an agent wrote, leaving out an echo of those that its prompt offers."""
    unquoted = [
        (number, _TAG.sub(lambda tag: f"{tag[1].upper()}: " if tag[1] else "", lines[number]), own)
        for number, own in _unquoted(lines)
    ]
    fields: list[_Field] = []
    for index, (number, line, is_own) in enumerate(unquoted):
        is_at_edge = index in (0, len(unquoted) - 1)
        is_table_header = any(map(_TABLE_RULE.match, lines[number + 1 : number + 2]))
        labels = [one for one in _LABEL.finditer(line) if not (is_table_header and one[2] == "|")]
        # A value runs to the end of its line, so reading every label would take quadratic time.
        for label in (*labels[:1], *labels[1:][-1:]):
            field = _field_at(label, lines, number)
            if not field.value.strip("*_`#: ") and field.key != "question":
                field = _with_value_below(field, unquoted[index + 1 : index + 5])
            fields.append(field._replace(is_own=field.is_own and is_own))
        is_value = bool(fields) and number in fields[-1].numbers
        if not is_value and (is_at_edge or _BARE_VERDICT.fullmatch(_words(line))):
            is_own = is_own and is_at_edge and not _QUOTING.search(line) and not _BULLET.match(line)
            fields.append(_Field((number,), "", "", line, is_own))
    offered = {one for one in fields if one.label and _OFFER.match(one.value)}
    return [one for one in fields if len(offered) < _OFFERED_LINES or one not in offered]


def _field_at(label: re.Match[str], lines: list[str], number: int) -> _Field:
    """Make the field whose label was found in the line of this number."""
    line, name, separator = label.string, label[1], label[2]
    before, value = line[: label.start()], line[label.end() :].strip()
    bullet = _BULLET.match(before)
    before = _NUMBERING.sub("", before[bullet.end() :] if bullet else before)
    *sentences, opening = _SENTENCE_END.split(before)
    around = [lines[n] for n in (number - 1, number + 1) if 0 <= n < len(lines)]
    is_yaml = line.lstrip("- ").startswith("status: ") and any(map(_DATA_FIELD.match, around))
    is_own = not (_words("".join(sentences)) or _QUOTING.search(before) or is_yaml)
    is_heading = separator not in (":", "\uff1a")
    return _Field((number,), _words(opening), name, value, is_own, is_heading)


def _with_value_below(heading: _Field, below: list[tuple[int, str, bool]]) -> _Field:
    """Give a label that stands alone the next line as its value, unless that line has a label."""
    for number, line, is_own in below:
        if "[ ]" in line:  # a choice that is not ticked
            continue
        if (label := _LABEL.search(line)) and label[1].lower() == heading.key and label[2]:
            break
        bullet = _BULLET.match(line)
        value = _NUMBERING.sub("", line[bullet.end() :], count=1) if bullet else line
        is_quoted = _QUOTING.search(re.split(r"[^\W_]", value, maxsplit=1)[0].lstrip())
        return heading._replace(
            numbers=(*heading.numbers, number),
            value=value.strip(),
            is_own=heading.is_own and is_own and not is_quoted,
            is_heading=heading.is_heading or heading.label != "STATUS",
        )
    return heading._replace(is_heading=heading.is_heading or bool(below))


def _unquoted(lines: list[str]) -> Iterator[tuple[int, bool]]:
    """Yield the number of each line with text that is in no code block, diff or quoted prompt.

    With each number comes whether the line is surely the agent's own. A block that may hold the
    closing line is included, though its lines may not be.
    """
    opening, opened_at, is_in_hunk = None, 0, False
    for number, line in enumerate(lines):
        fence = _FENCE.match(line)
        if opening is None:
            is_in_hunk = line.startswith("@@ ") or (is_in_hunk and line.startswith(tuple(" +-\\")))
            if is_in_hunk:
                continue
            if fence:
                opening, opened_at = fence, number
            elif line.strip("-=_* ") and not _QUOTED.match(line):
                yield number, True
        elif fence and _closes(opening, fence):
            # Some models put their closing lines into a block of their own.
            block = range(opened_at + 1, number)
            is_report = len(block) == 1 or all(_REPORT_FIELD.match(lines[n]) for n in block)
            if is_report and opening[3].strip() in _PROSE_LANGUAGES:
                is_last = number == len(lines) - 1
                yield from ((n, is_last) for n in block if not _QUOTED.match(lines[n]))
            opening = None
        elif number == len(lines) - 1 and not _QUOTED.match(line):
            yield number, False  # a block that was never closed must not hide the closing line


def _closes(opening: re.Match[str], fence: re.Match[str]) -> bool:
    # In a quoted diff, the fences of the file itself are indented.
    is_aligned = len(fence[1]) <= len(opening[1])
    return is_aligned and fence[2].startswith(opening[2]) and not fence[3].strip()


def json_object_with(key: str, answer: str) -> dict[str, Any] | None:
    """Find the last JSON object that has the key, whatever prose or code fence is around it."""
    decoder, found, resume_at, false_starts = json.JSONDecoder(strict=False), None, 0, 0
    for opening in re.finditer(r'\{\s*"', answer):
        if opening.start() < resume_at:
            continue
        try:
            value, resume_at = decoder.raw_decode(answer, opening.start())
        except (ValueError, RecursionError):
            if (false_starts := false_starts + 1) > _MAX_FALSE_STARTS:
                break
        else:
            found = value if key in value else found
    return found
