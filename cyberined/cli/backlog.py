"""What `run --each` prints."""

from pathlib import Path

from cyberined.api.client import Client
from cyberined.cli.output import print_err, print_json, print_notices, print_out, print_result
from cyberined.model.items import PlannedItem
from cyberined.model.names import RunId
from cyberined.model.request import Request
from cyberined.text import abbreviate_list, count


async def give(
    client: Client,
    text: str,
    like: Request,
    name: str | None,
    file: Path | None,
    remote: str | None,
    *,
    dry_run: bool,
    as_json: bool,
) -> None:
    file = None if str(file) == "-" else file
    source = str(file or "the backlog")
    if dry_run:
        preview = await client.preview_each(text, like, source=source, name=name, file=file)
        plan, tasks, standings = preview.plan, preview.tasks, preview.standings
        print_notices([*plan.notices, plan.describe()])
        numbers = {run_id: at + 1 for run_id, at in plan.places().items()}
        fields = {"id", "after", "follows", "question"}
        print_result(
            as_json,
            [
                one.model_dump(include=fields)
                | {"task": tasks[one.id], "standing": standings.get(one.id)}
                for one in plan.items
            ],
            "\n".join(_lines_for(one, numbers, standings.get(one.id)) for one in plan.items)
            or "no item is open",
        )
        return
    done = await client.submit_each(
        text, like, source=source, name=name, file=file, remote_name=remote
    )
    print_notices(done.notices)
    if as_json:
        print_json(done._asdict())
        return
    follow = f"`cyberine show {done.backlog}` shows how far it is"
    print_err(f"backlog {done.backlog}: queued {count(len(done.queued), 'item')}; {follow}")
    if done.queued:
        print_out("\n".join(done.queued))


def _lines_for(item: PlannedItem, numbers: dict[RunId, int], standing: str | None) -> str:
    waits = [
        f"{word} {abbreviate_list([str(numbers[one]) for one in others], 10)}"
        for word, others in (("builds on", item.after), ("follows", item.follows))
        if others
    ]
    line = f"{item.id}  {numbers[item.id]}. {item.title}"
    line += f"  ({'; '.join(waits)})" if waits else ""
    line += f"  [given before: {standing}]" if standing else ""
    return f"{line}\n    question: {item.question}" if item.question else line
