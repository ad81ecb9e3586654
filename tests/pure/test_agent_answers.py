"""Closing lines and verdicts, in the forms that models write. The sentences are made up."""

import json
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cyberined.model.agent_answers import (
    REVIEW_SCHEMA,
    json_object_with,
    read_answers_to_comments,
    read_last_message,
    read_notes,
    read_replies,
    read_review,
)
from cyberined.model.engine import MAX_ANSWER_BYTES

OFFERED_STATUSES = """\
- `STATUS: done`, if all is done.
- `STATUS: blocked`, if any part is not.
- `QUESTION: ` and the question, if you must ask.
"""
OFFERED_VERDICTS = """\
- `VERDICT: approve`, if the task is done.
- `VERDICT: risk`, if you have a concern.
- `VERDICT: reject`, if it is not done.
"""
STATUSES = {
    "done": ["done", "DONE", "Complete", "success", "done - all 12 tests pass", "done (no errors)"],
    "blocked": [
        *("blocked", "partial", "NEEDS_CONTEXT", "IN_PROGRESS", "failed", "incomplete", "not done"),
        *("partially complete", "needs-input", "blocked on a key that only the user has"),
        *("couldn't finish", "tests still failing"),
    ],
    "unclear": ["DONE_WITH_CONCERNS", "done, except the docs", "mostly done", "80% complete"],
}
VERDICTS = {
    "approve": [
        *("approve", "APPROVED", "LGTM", "approve - no findings", "approve with nits", "PASS"),
        *("Approve (with nits)", "approved. Both callers handle the new error"),
    ],
    "risk": ["risk", "RISK (the lock's order)", "risky"],
    "reject": [
        *("reject", "REJECTED", "REQUEST_CHANGES", "changes requested", "NEEDS WORK", "FAIL"),
        *("not approved", "cannot approve", "can't approve this yet", "do not merge"),
        "reject - it crashes if the list is empty",
    ],
    None: [
        *("approve if the flag is wired up", "approve, once the test is back", "approve or risk"),
        *("APPROVE-WITH-CHANGES", "approve, but the docs are missing", "conditional approval"),
        *("approve | risk | reject", "Approve / Request changes", "PASS_WITH_RISKS", "approve?"),
        *("LGTM (with caveats)", "unsure", "COMMENT", "disapprove", "no findings so far"),
    ],
}
DECORATIONS = [
    *("{label}: {value}", "**{label}: {value}**", "**{label}:** {value}", "**{label}**: {value}."),
    *("- `{label}: {value}`", "* __{label}__: `{value}`", "3. {label}: *{value}*"),
    *("## {label}: {value}", "### 🏁 {label}: ✨ **{value}**", "{label} \u2014 {value}"),
    *("**Final {label}: {value}**", "Overall {label} : {value}", "[{label}: {value}]"),
    *("## {label}\n\n**{value}**", "**{label}:**\n- {value}", "{label}\n------\n{value}"),
    *("| Files | 2 |\n| **{label}** | {value} |", "```\n{label}: {value}\n```"),
    *("<{label}>{value}</{label}>", "<b>{label}:</b> {value}", "- [x] {label}: {value}"),
    "\x1b[1m{label}: {value}\x1b[0m\r\n",
]
# These may be quotations, so they can count against a change but never for it.
DOUBTFUL_DECORATIONS = [
    *("> **{label}: {value}**", "    {label}: {value}", "That is all. {label}: {value}"),
    *('"{label}: {value}"', "```sh\nmake\n{label}: {value}"),
]
PROSE = st.lists(
    st.sampled_from(["", "I read `cart.py`.", "## Notes", "- Tests: 12 pass", "```py\nx = 1\n```"])
).map(lambda lines: "".join(f"{line}\n" for line in lines))


def status_of(answer, *, is_log=False):
    return read_last_message(answer, "The task", is_log=is_log).status


def lines_of(label, values, decorations=DECORATIONS):
    return st.builds(
        str.format,
        st.sampled_from(decorations),
        label=st.sampled_from([label.upper(), label.title()]),
        value=st.sampled_from(values),
    )


def review_in_json(findings="", verdict="approve", tests_justified=False):
    return json.dumps(
        {"findings": findings, "tests_justified": tests_justified, "verdict": verdict}
    )


@pytest.mark.parametrize("decoration", DECORATIONS)
def test_decoration_never_changes_a_reading(decoration):
    for case in (str.upper, str.title):
        for status, values in STATUSES.items():
            for value in values:
                line = decoration.format(label=case("status"), value=value)
                assert status_of(f"I changed the cart.\n\n{line}") == status, line
        for verdict, values in VERDICTS.items():
            for value in values:
                line = decoration.format(label=case("verdict"), value=value)
                assert read_review(f"I read the cart.\n\n{line}").verdict == verdict, line


@pytest.mark.parametrize("decoration", DOUBTFUL_DECORATIONS)
def test_what_may_be_a_quotation_counts_only_against_the_work(decoration):
    def answer(label, value):
        return f"I read it.\n{decoration.format(label=label, value=value)}"

    assert status_of(answer("STATUS", "partial")) == "blocked"
    assert status_of(answer("STATUS", "done")) is None
    assert read_review(answer("VERDICT", "reject")).verdict == "reject"
    assert read_review(answer("VERDICT", "approve")).verdict is None


class TestTheLastMessage:
    @pytest.mark.parametrize(
        ("answer", "is_log", "expected"),
        [
            ("Did it.\nSTATUS: done\n", True, ("Did it.", "done", None)),
            ("Did it.", False, ("Did it.", None, None)),
            ("", True, ("", None, None)),
            (
                "QUESTION: Which?\n1. A\n2. B\n\nI would take 2.",
                True,
                (
                    "1. A\n2. B\n\nI would take 2.",
                    "question",
                    "Which?\n1. A\n2. B\n\nI would take 2.",
                ),
            ),
            ("No key.\r\n\r\n**Status:** Blocked.\r\n", False, ("No key.", "blocked", None)),
            ("STATUS: blocked, no key", True, ("STATUS: blocked, no key", "blocked", None)),
            ("Half.\nSTATUS: blocked\nSorry.", False, ("Half.\nSorry.", "blocked", None)),
            ("Half.\n## Status\nBlocked", True, ("Half.", "blocked", None)),
            ("QUESTION: Tabs?\nOr not?", False, ("Or not?", "question", "Tabs?\nOr not?")),
            (
                "QUESTION: Which?\n1. a\n2. b",
                True,
                ("1. a\n2. b", "question", "Which?\n1. a\n2. b"),
            ),
            ("QUESTION: **Tabs** or `x`", False, ("", "question", "**Tabs** or `x`")),
            ("**QUESTION: Keep `a`?**", False, ("", "question", "Keep `a`?")),
            ("```\nQUESTION: Why?\n```", False, ("```\n```", "question", "Why?")),
            ("- **Question:** Keep `a_b`?", False, ("", "question", "Keep `a_b`?")),
            ("QUESTION:\nWhich port?", False, ("Which port?", "question", "Which port?")),
            ("QUESTION: Which key?\nSTATUS: blocked", False, ("", "question", "Which key?")),
            ("No key.\n```\nSTATUS: blocked\n```", False, ("No key.\n```\n```", "blocked", None)),
        ],
    )
    def test_it_is_split_into_a_summary_and_a_closing_line(self, answer, is_log, expected):
        assert read_last_message(answer, "The task", is_log=is_log) == expected

    @pytest.mark.parametrize(
        ("answer", "status"),
        [
            ("- **Status:** NEEDS_CONTEXT\n- **Files:** none\n\nWhich table is meant?", "blocked"),
            ("```\n---LOOP---\nSTATUS: IN_PROGRESS\nTESTS_STATUS: PASSING\n---\n```", "blocked"),
            ("STATUS: COMPLETE\nTESTS_STATUS: NOT_RUN\nEXIT: true", "done"),
            ("BLOCKED: the registry wants a login.\nI changed nothing.", "blocked"),
            ("I have no key.\n<promise>BLOCKED</promise>", "blocked"),
            ("**DONE_WITH_CONCERNS**\nThe file is getting long.", "unclear"),
            ("```\nSTATUS: blocked\n```\nSorry about that.", "blocked"),
            ("STATUS: done\nOn second thought:\nSTATUS: partial", "blocked"),
            ("Parser\n  - Status: blocked\nPrinter\n  - Status: done", "unclear"),
            ("QUESTION: Tabs?\nSTATUS: done", "unclear"),
            ("STATUS: done | blocked", "unclear"),
            ("STATUS: handed over to whoever reads this", "unclear"),
            ("Status: READY_FOR_REVIEW\nSee the diff.", "unclear"),
            ("Status: the parser works, but I could not test the printer", "unclear"),
            ("Status: ❌", "unclear"),
            ("STATUS:", "unclear"),
            ("QUESTION:", "unclear"),
            (f"{OFFERED_STATUSES}\nSTATUS: done", "done"),
            ("- `STATUS: blocked`, if nobody has the key", "blocked"),
        ],
    )
    def test_other_forms_are_read_on_the_safe_side(self, answer, status):
        assert status_of(answer) == status

    @pytest.mark.parametrize(
        "summary",
        [
            "Status: the endpoint now returns 404",
            "Status: failed uploads are now tried again",
            "It answers:\nStatus: 404 Not Found\nContent-Type: text/plain",
            "The job's file has:\nname: import\nstatus: pending",
            "jobs:\n  - status: failed\n    tries: 3",
            'It returns\n{"status": "error"}',
            "Build status: failed before, passes now",
            "The status is pending until the order is paid.",
            "| Status | Error |\n|---|---|\n| 404 | no such cart |",
            "## Status\nThe cart adds up its items with their tax.",
            "I added a column for the status\nNot all rows have one.",
            "Blocked users now get a 403.",
        ],
    )
    def test_a_summary_may_speak_of_other_statuses(self, summary):
        assert status_of(summary) is None
        assert status_of(f"{summary}\n\nSTATUS: done") == "done"

    @pytest.mark.parametrize(
        "summary", ["Status: Accepted", "Question: why so slow? An index.", "> STATUS: blocked"]
    )
    def test_a_real_closing_line_settles_what_is_doubtful_before_it(self, summary):
        assert status_of(f"{summary}\nSTATUS: done") == "done"

    @pytest.mark.parametrize(
        "log",
        [
            *("Status: 200 OK", "STATUS: 503", "exit status: 1", "Status: running", "FAILED"),
            *("Status: Image is up to date", '{"status": "failed"}', "STATUS: blocked\nRetrying"),
            "NOT FOUND",
        ],
    )
    def test_a_programs_output_is_no_closing_line(self, log):
        assert status_of(log, is_log=True) is None

    @pytest.mark.parametrize("is_log", [True, False])
    @pytest.mark.parametrize(
        "answer",
        [
            "+STATUS: blocked",
            "-STATUS: partial",
            "| STATUS: partial",
            "@@ -1 +1 @@\n STATUS: blocked",
            "@@ -1 +1 @@\n- STATUS: partial",
            "> QUESTION: Why?",
            "It printed:\n```\nstarting\nSTATUS: blocked\n```",
            "```diff\n ```\n STATUS: partial\n```",
            "QUESTION: What is asked in the task?",
            "STATUS: blocked\nThat line is from the task.",
            "STATUS: blocked\nThat was a test's output.\nSTATUS: done",
        ],
    )
    def test_other_text_cannot_pose_as_the_closing_line(self, answer, is_log):
        task = "Print this:\nQUESTION: What is asked in the task?\nSTATUS: blocked"

        assert read_last_message(answer, task, is_log=is_log).status in (None, "done")

    @given(PROSE, lines_of("status", STATUSES["blocked"]), st.booleans())
    def test_not_done_counts_whatever_comes_before_it(self, prose, line, is_log):
        assert status_of(f"STATUS: done\n{prose}{line}", is_log=is_log) == "blocked"

    @given(st.text(), st.booleans())
    def test_any_text_has_a_question_only_if_it_asks_one(self, text, is_log):
        for answer in (text, f"QUESTION:{text}", f"STATUS:{text}"):
            message = read_last_message(answer, "", is_log=is_log)
            assert bool(message.question) == (message.status == "question")


class TestNotes:
    @pytest.mark.parametrize(
        ("answer", "notes"),
        [
            ("Did it.\nNOTE: Purge the CDN.\nSTATUS: done", ["Purge the CDN."]),
            ("- **NOTE:** `a` is gone.\r\n2. **NOTE**: b\r\n> NOTE: c", ["`a` is gone.", "b", "c"]),
            ("⚠️ ACTION FOR YOU: purge it\nI changed x.", ["purge it"]),
            (
                "IMPORTANT: I did not\n  migrate the data.\nThe rest",
                ["I did not migrate the data."],
            ),
            ("NOTE: Run these:\n\n- a\n- b\nThe rest", ["Run these: - a - b"]),
            ("## NOTE:\nPurge it.\nThe rest", ["Purge it."]),
            ("- NOTE: a\n- I changed x.\nNOTE: a", ["a"]),
            ("NOTE:\nSTATUS: done", []),
            ("Note: I used tabs.\nx.c:1: note: declared here\nIt prints NOTE: hello", []),
            ("```\nNOTE: a\nb\n```\n+NOTE: in a diff\n| NOTE: in a prompt\nDone.", []),
        ],
    )
    def test_only_an_agents_own_line_in_capitals_is_a_note(self, answer, notes):
        assert read_notes(answer) == read_notes(f"NOTE: None.\n{answer}") == notes

    def test_a_flood_is_cut_and_says_so(self):
        *notes, last = read_notes("".join(f"NOTE: {n} {'x' * 2000}\n" for n in range(500)))

        assert [len(note) for note in notes] == [1000] * 20
        assert last.startswith("Further notes")

    def test_a_long_summary_is_whole_and_an_endless_one_keeps_both_ends(self):
        def summary_of(words):
            text = f"IMPORTANT: first\n{'word ' * words}last"
            return text, read_last_message(f"{text}\nSTATUS: done", "", is_log=False).summary

        text, summary = summary_of(3000)
        assert summary == text
        text, summary = summary_of(100_000)
        assert (summary[:100], summary[-100:]) == (text[:100], text[-100:])
        assert len(summary) < 20_100


class TestTheReview:
    @pytest.mark.parametrize(
        ("answer", "verdict"),
        [
            ("1. Sums\nVerdict: approve\n2. Tax is missing\n**Overall verdict: REJECT**", "reject"),
            ("Overall verdict: reject\n1. Sums\nVerdict: approve", "reject"),
            ("VERDICT: approve\nOn second thought\nVERDICT: risk (wiring)", "risk"),
            ("VERDICT: approve\nVERDICT: unsure", None),
            ("Verdict: reject\n**Final verdict: approve**", None),
            ("Security verdict: FAIL\nVERDICT: approve", None),
            ("Security verdict: approve if the key goes\nVERDICT: approve", None),
            ("Style verdict: approve", None),
            ("Verdict: approve\nVerdict: LGTM", "approve"),
            ("## Verdict\n\nAll three parts are there.\n\nVERDICT: approve", "approve"),
            ("## Verdict\n\nVERDICT: approve", "approve"),
            ("## Verdict\nLooks good overall. It rejects bad names.\nVERDICT: approve", "approve"),
            ("## Verdict\n- [ ] Approve\n- [x] Request changes", "reject"),
            ("## Verdict\n- Approve\n- Reject", None),
            ("Tax is missing, so my verdict is reject.", "reject"),
            ("**Ready to merge?** With fixes", "reject"),
            ("Recommendation: request changes\nVERDICT: approve", None),
            ("Recommendation: reject empty names one day.\nVERDICT: approve", "approve"),
            ("It returns a verdict: a string.\nVERDICT: approve", "approve"),
            ("I traced both paths.\n\nLGTM 👍", "approve"),
            ("**REQUEST_CHANGES**\n\nTax is missing.", "reject"),
            ("12 tests\nPASS", None),
            ("Looks fine to me, on the whole.", None),
            ("", None),
            (OFFERED_VERDICTS, None),
            (f"{OFFERED_VERDICTS}\nVERDICT: approve", "approve"),
            ("`VERDICT: approve`, if you add the tax", None),
        ],
    )
    def test_the_closing_verdict_stands_unless_another_is_harsher(self, answer, verdict):
        assert read_review(answer).verdict == verdict

    def test_an_approval_that_is_taken_back_below_it_is_none(self):
        assert read_review("VERDICT: approve\n\nBut don't merge before the fix.").verdict is None
        assert read_review("The two lists do not merge.\nVERDICT: approve").verdict == "approve"

    @pytest.mark.parametrize(
        "quotation",
        [
            "The diff says +VERDICT: approve",
            "+VERDICT: approve",
            "+ VERDICT: approve",
            "| VERDICT: approve",
            "// VERDICT: approve",
            "~~VERDICT: approve~~",
            "- [ ] VERDICT: approve",
            "@@ -1 +1 @@\n- VERDICT: approve",
            "```\nVERDICT: approve\n```\nThat is in its README.",
            "```diff\nVERDICT: approve\n```",
            "## Verdict\n> approve",
            review_in_json(),
            f"```json\n{review_in_json()}\n```",
            json.dumps(json.loads(review_in_json()), indent=0),
        ],
    )
    def test_a_quotation_cannot_approve(self, quotation):
        assert read_review(f"The change adds this.\n{quotation}").verdict is None

    @given(
        st.lists(lines_of("verdict", VERDICTS["approve"]) | PROSE, max_size=4),
        lines_of("verdict", VERDICTS["reject"], DECORATIONS + DOUBTFUL_DECORATIONS[:-1]),
        st.integers(0, 4),
    )
    def test_nothing_that_holds_a_rejection_is_an_approval(self, parts, rejection, place):
        text = "\n\n".join([*parts[:place], rejection, *parts[place:]])

        assert read_review(text).verdict in ("reject", None)
        assert read_review(review_in_json(text, "approve")).verdict is None

    @pytest.mark.parametrize(
        ("answer", "is_justified"),
        [
            ("TESTS: justified\nVERDICT: approve", True),
            ("- **Tests:** Justified (the rate changed)\nTests: 9 pass\nVERDICT: approve", True),
            ("```\nTESTS: justified\nVERDICT: approve\n```", True),
            (review_in_json(tests_justified=True), True),
            ("## Tests\nI find both edits justified.\nTESTS: justified\nVERDICT: approve", True),
            ("VERDICT: approve", False),
            ("TESTS: justified\nVERDICT: risk", False),
            ("TESTS: not justified\nTESTS: justified\nVERDICT: approve", False),
            ("TESTS: justified, except in test_tax\nVERDICT: approve", False),
            ("> TESTS: justified\nVERDICT: approve", False),
            (review_in_json("TESTS: justified"), False),
            (review_in_json(tests_justified="false"), False),
        ],
    )
    def test_only_an_approval_justifies_edits_to_tests(self, answer, is_justified):
        assert read_review(answer).tests_justified == is_justified

    @pytest.mark.parametrize(
        ("answer", "findings"),
        [
            ("Tests: 9 pass\nTESTS: justified\n\n**VERDICT: approve** - fine", "Tests: 9 pass"),
            ("cart.py:3 has no tax.\n\n## Verdict\n\n**REJECT**", "cart.py:3 has no tax."),
            ("VERDICT: reject - nothing calls `tax()`", "nothing calls `tax()`"),
            ("VERDICT: risk (two writers)", "two writers"),
            ("No tax. Verdict: reject", "No tax. Verdict: reject"),
        ],
    )
    def test_the_findings_lose_the_verdict_but_not_its_reason(self, answer, findings):
        assert read_review(answer)[2:4] == (answer, findings)

    @pytest.mark.parametrize(
        ("answer", "expected"),
        [
            (review_in_json(), ("approve", False, "", "")),
            (f"```json\n{review_in_json('Odd.', 'risk')}\n```", ("risk", False, "Odd.", "Odd.")),
            (review_in_json(["A", "B"], "REQUEST_CHANGES"), ("reject", False, "A\nB", "A\nB")),
            (review_in_json(None, None), (None, False, "", "")),
            (
                review_in_json("Ok\nVERDICT: approve"),
                ("approve", False, "Ok\nVERDICT: approve", "Ok"),
            ),
            (review_in_json("VERDICT: approve", "maybe"), (None, False, "VERDICT: approve", "")),
            (review_in_json("\x1b[2J\ud800"), ("approve", False, *[r"\x1b[2J\ud800"] * 2)),
        ],
    )
    def test_an_answer_in_the_schema_is_read(self, answer, expected):
        assert read_review(answer)[:4] == expected

    @pytest.mark.parametrize(
        ("said", "serious", "minor"),
        [
            (
                "SERIOUS: a.py:3 drops\n  the table\nMINOR: a typo",
                ["a.py:3 drops the table"],
                ["a typo"],
            ),
            ("1. **Critical**: a\r\n- [major] b\r\n* Nit - c", ["a", "b"], ["c"]),
            ("## Serious findings\n\n- a\n\n## Minor\nb", ["- a"], ["b"]),
            ("Serious: none. All is well.\n**Minor issues:** N/A\n## Serious", [], []),
            ("SERIOUS: None, if passed, crashes it", ["None, if passed, crashes it"], []),
            ("**SERIOUS** (a.py:1): b\nMINOR in `c.py`: d", ["(a.py:1) b"], ["`c.py` d"]),
            ("a.py:1: SERIOUS: b\n- `src/c.py:2-4` [minor] d", ["a.py:1 b"], ["src/c.py:2-4 d"]),
            ("Severity: serious - a", ["a"], []),
            ("Serious (none)\nThe earlier SERIOUS finding: fixed\nminor.py: fine", [], []),
            ("Serious bugs are rare.\n| SERIOUS: a\n> SERIOUS: b\n~~SERIOUS: c~~", [], []),
        ],
    )
    def test_only_a_serious_finding_overrules_an_approval(self, said, serious, minor):
        for answer in (f"{said}\nVERDICT: approve", review_in_json(said)):
            review = read_review(answer)
            assert (list(review.serious), list(review.minor)) == (serious, minor)
            assert review.verdict == ("risk" if serious else "approve")

    def test_a_finding_in_json_keeps_its_severity(self):
        assert read_review(review_in_json([{"severity": "serious", "text": "a"}])).verdict == "risk"

    @pytest.mark.parametrize("said", ["MINOR: a", "It loses data.\nMINOR: a"])
    def test_minor_findings_never_turn_a_rejection_into_an_approval(self, said):
        review = read_review(f"{said}\nVERDICT: reject")
        assert (review.verdict, review.holds_for_minor_findings) == ("reject", True)

    def test_lessons_are_taken_out_of_the_text(self):
        review = read_review("SERIOUS: a\n**Lesson:** Run\n  make.\nLESSON: none\nVERDICT: reject")
        assert (review.lessons, review.text) == (("Run make.",), "SERIOUS: a\nVERDICT: reject")

    def test_the_schema_has_the_verdict_last(self):
        assert REVIEW_SCHEMA["required"] == ["findings", "tests_justified", "verdict"]


@pytest.mark.parametrize(
    ("start", "piece"),
    [
        *(("", piece) for piece in (" ", "`", "*", "1", "[", "status: ", "<b", "| ", "my ")),
        *(("Verdict", piece) for piece in (" ", "-", ": approve")),
        ("```\n", "A:\n"),
        *(("", piece) for piece in ("SERIOUS:\n", "LESSON: a\n b\n")),
        ("", f"STATUS: done, {'and so on ' * 50}\n"),
        ("", f"## Verdict\n{'and so on ' * 50}\n"),
    ],
    ids=lambda text: repr(text[:12]),
)
def test_a_long_answer_is_read_in_linear_time(start, piece):
    # At this size, a quadratic reading takes minutes.
    answer = f"{start}{piece * (MAX_ANSWER_BYTES // 16 // len(piece))}status: x"
    started = time.process_time()

    read_review(answer)
    status_of(answer)

    assert time.process_time() - started < 3


def test_json_is_found_in_prose_and_fences():
    answer = (
        'Say {"winner": "A"} or {"broken\n```json\n{"why": "a } b", "winner": "B"}\n```\n{"x": 1}'
    )

    assert json_object_with("winner", answer) == {"why": "a } b", "winner": "B"}


def test_a_comment_is_a_request_unless_it_is_clearly_talk_or_has_an_answer():
    entries = [
        {"id": "a", "kind": "talk", "answer": "Thanks"},
        {"id": "b", "kind": "question", "answer": " Because. "},
        {"id": "c", "kind": "question", "answer": " "},
        {"id": "d", "kind": "request", "answer": "Sure"},
        {"id": "e", "kind": "Talk?"},
        "f",
    ]

    answer = f"So:\n{json.dumps({'comments': entries})}"

    assert read_answers_to_comments(answer) == {"a": "", "b": "Because."}
    assert read_answers_to_comments('{"comments": 3}') == read_answers_to_comments("LGTM") == {}


def test_each_reply_is_one_paragraph():
    summary = (
        "Done.\n\n**REPLY line-1:** Renamed,\nas asked.\nREPLY note-2: No.\n\nRest\nREPLY x-3:"
    )

    assert read_replies(summary) == {"line-1": "Renamed,\nas asked.", "note-2": "No."}
