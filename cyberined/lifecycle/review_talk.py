"""The comments on a pull request: orders, requests, questions and talk, and the replies to them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from cyberined.forges.base import Comment, Forge
from cyberined.git.commits import tree_of
from cyberined.git.diff import diff_text
from cyberined.lifecycle.forge import by_writers, comment_once, login_at
from cyberined.lifecycle.forge_texts import is_own, reply_comment
from cyberined.lifecycle.issue_links import text_of
from cyberined.lifecycle.stacks import branch_of
from cyberined.model.agent_answers import COMMENTS_SCHEMA, read_answers_to_comments, read_replies
from cyberined.model.base import evolve
from cyberined.model.names import Oid
from cyberined.model.result import Feedback, PostedComment, Proposal, Reply
from cyberined.model.run import Run
from cyberined.model.selection import MERGED
from cyberined.model.states import Active, Question, Stop
from cyberined.model.steps import key_of
from cyberined.model.work import Instruction
from cyberined.prompts import render
from cyberined.runs.context import RunContext
from cyberined.runs.journal import Journal
from cyberined.text import count, escape_controls, last_lines, shortened

_ORDER = re.compile(r"\s*`?/cyberine +(stop|cancel|resume)\b[`.!]*[ \t]*(\r?\n|$)", re.IGNORECASE)
_EARLIER_COMMENTS, _EARLIER_CHARACTERS, _HUNK_LINES = 10, 2000, 40


class Order(NamedTuple):
    """The first line of a comment that says `/cyberine stop` or `/cyberine resume`."""

    key: str
    by: str
    stops: bool


async def new_orders(run: Run, forge: Forge, comments: Sequence[Comment]) -> list[Order]:
    orders = []
    for one in comments:
        found, key = _ORDER.match(one.body), f"order-{one.id}"
        if found and key not in run.proposal.handled and await by_writers(forge, [one]):
            orders.append(Order(key, one.author, stops=found[1].lower() != "resume"))
    return orders


def with_orders(run: Run, orders: Sequence[Order]) -> Run:
    """Mark the orders as handled, and record a stop if the latest is one."""
    last, keys = orders[-1], (order.key for order in orders)
    return run.with_proposal(
        lambda old: evolve(
            old, handled=(*old.handled, *keys), stopped_by=last.by if last.stops else None
        )
    )


async def new_comments(
    run: Run, forge: Forge, comments: Sequence[Comment]
) -> tuple[list[str], Feedback] | None:
    """Find the comments that an agent has yet to read. Return their authors too."""
    unread = [one for one in comments if not (one.id in run.proposal.handled or one.is_resolved)]
    unread = [one for one in unread if not _ORDER.fullmatch(one.body.strip())]
    if not (new := await by_writers(forge, unread)):
        return None
    posted = [await _with_context(forge, one, comments) for one in new]
    authors = list(dict.fromkeys(one.author for one in new))
    return authors, Feedback(cause="comments", comments=tuple(posted))


async def _with_context(forge: Forge, comment: Comment, all_: Sequence[Comment]) -> PostedComment:
    """Quote a comment with the comments before it.

    In a thread, that is all of them. In the plain conversation, strangers' comments are left out.
    """
    before = [one for one in all_[: all_.index(comment)] if one.thread == comment.thread]
    if comment.thread is None:
        of_writers = await by_writers(forge, before)
        own = [one for one in before if is_own(one) and one.author == login_at(forge)]
        before = [one for one in before if one in of_writers or one in own]
    earlier = [
        (one.author, shortened(one.body, _EARLIER_CHARACTERS))
        for one in before[-_EARLIER_COMMENTS:]
    ]
    fields = comment._asdict() | {"created": None}
    path, hunk = escape_controls(comment.path or ""), last_lines(comment.hunk, _HUNK_LINES)
    text = render("comment", comment=fields, earlier=earlier, path=path, hunk=hunk).text
    return PostedComment(id=comment.id, thread=comment.thread, text=text_of(text).strip())


async def read_comments(ctx: RunContext, feedback: Feedback, head: Oid) -> Stop | None:
    """Have an agent sort the comments, and answer the questions. The requests become a turn.

    If no comment is a request, return the stop that the run had before.
    """
    stop, comments, work = feedback.stopped_as, feedback.comments, ctx.run.result_work
    question = stop.text if isinstance(stop, Question) else None
    prompt = ctx.prompt(
        "comments",
        COMMENTS_SCHEMA,
        to=MERGED,
        comments=comments,
        question=question,
        summary=work.summary,
        change=await diff_text(ctx.git, ctx.config.base, head),
    )
    authors = await ctx.authors()
    engines = sorted(await ctx.engines_for("fix"), key=lambda engine: engine not in authors)
    job = await ctx.steps.job("comments", "reply", engines, head, prompt)
    answers = read_answers_to_comments(job.answer) if job.ok else {}
    requests = [one for one in comments if one.id not in answers]
    replies = [
        Reply(comments=(one.id,), thread=one.thread, text=answer)
        for one in comments
        if (answer := answers.get(one.id))
    ]
    event = f"read: {count(len(requests), 'request')}, {count(len(replies), 'question')}"
    replies += _replies_after_turn(requests, await tree_of(ctx.git, head))
    told = [
        Instruction(id=one.id, text=one.text, question=question, is_due=True) for one in requests
    ]
    read = [one.id for one in comments]
    await ctx.update(event, lambda run: run.after_comments(read, replies, told))
    # The user may have added to the task meanwhile.
    is_unchanged = not (told or (ctx.run.uninstructed and not ctx.work.turn))
    return stop if is_unchanged and not isinstance(stop, Active) else None


def _replies_after_turn(requests: Sequence[PostedComment], tree: Oid) -> list[Reply]:
    """Make one reply for each thread."""
    threads = defaultdict[str | None, list[str]](list)
    for one in requests:
        threads[one.thread].append(one.id)
    return [Reply(comments=tuple(ids), thread=thread, tree=tree) for thread, ids in threads.items()]


async def post_replies(journal: Journal, forge: Forge) -> bool:
    """Post the replies that are ready, and say whether one of them tells of a turn."""
    run, number = journal.run, journal.run.proposal.number
    due = [one for one in run.proposal.replies if one.text or run.rests_in_pull_request]
    if not due:
        return False
    comments = await forge.pull_request_comments(number)
    for reply in due:
        text = reply_comment(reply.text) if reply.text else await _after_turn(journal, reply)
        write = partial(forge.comment_on_pull_request, number, thread=reply.thread)
        await comment_once(journal, forge, comments, key_of(run.id, *reply.comments), text, write)

    def posted(old: Proposal) -> Proposal:
        return evolve(old, replies=tuple(one for one in old.replies if one not in due))

    event = f"replied in {run.delivery.pull_request}"
    await journal.update(event, lambda run: run.with_proposal(posted))
    return any(reply.text is None for reply in due)


async def _after_turn(journal: Journal, reply: Reply) -> str:
    repo, summary = journal.repo, journal.run.result_work.summary
    head = await repo.store.resolve(branch_of(journal).ref) or journal.run.decided.commit
    own = "\n\n".join(filter(None, map(read_replies(summary).get, reply.comments)))
    has_changed = await tree_of(repo.git, head) != reply.tree
    return reply_comment(own or summary or "Nothing.", head=head, has_changed=has_changed)
