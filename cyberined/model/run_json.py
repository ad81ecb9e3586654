"""`run.json`, the file in which a run is stored."""

import json
from collections.abc import Callable
from typing import Any

from pydantic_core import to_jsonable_python

from cyberined.errors import CyberineError
from cyberined.model.migration import migrate_run
from cyberined.model.run import Run
from cyberined.model.wording import reason_of
from cyberined.model.work import Work

RUN_FORMAT = 2


class UnreadableRunError(CyberineError):
    pass


class NewerFormatError(UnreadableRunError):
    pass


_PUBLIC: dict[str, Callable[[Run], object]] = {
    "state": lambda run: run.state,
    "phase": lambda run: run.phase,
    "reason": reason_of,
    "question": lambda run: run.question,
    "merge": lambda run: run.merge,
    "work": lambda run: run.latest_work,
    "result": lambda run: run.result and run.result.commit,
    "winner": lambda run: run.result and run.result.choice.winner,
    "decided_by": lambda run: run.result and run.result.choice.decided_by,
    "review": lambda run: run.result and run.result.review,
    "doubts": lambda run: run.doubts,
    "held": lambda run: run.held,
    "forced": lambda run: run.result is not None and run.result.is_forced,
    "landed": lambda run: run.landed,
    "undone": lambda run: run.undone,
    "pull_request": lambda run: run.delivery.pull_request,
    "cost_usd": lambda run: run.usage.cost_usd,
}
"""The keys that `run.json` shares with `--json`. They follow from the rest, and are not read."""


def public_fields(run: Run) -> dict[str, Any]:
    return {key: value_of(run) for key, value_of in _PUBLIC.items()}


def to_document(run: Run) -> dict[str, Any]:
    """Return the stored form. For readers with git alone, it starts with the public fields."""
    stored = run.model_dump(mode="json")
    stored |= stored.pop("work") | {"decision": stored.pop("result")}
    public: dict[str, Any] = to_jsonable_python(public_fields(run))
    return {"format": RUN_FORMAT, "id": run.id} | public | stored


def parse_run(run_id: str, data: bytes) -> Run:
    try:
        document = json.loads(data)
        if isinstance(version := document["format"], int) and version > RUN_FORMAT:
            raise NewerFormatError(
                f"run {run_id} is in format {version}, and this cyberine reads format {RUN_FORMAT}",
                hint="Upgrade cyberine.",
            )
        if document["id"] != run_id:
            raise damaged(run_id)
        if version != RUN_FORMAT:
            return migrate_run(document)
        stored = {key: value for key, value in document.items() if key not in _PUBLIC}
        work = {key: stored.pop(key) for key in Work.model_fields if key in stored}
        result = stored.pop("decision")
        del stored["format"]
        return Run.model_validate(stored | {"work": work, "result": result})
    except (ValueError, LookupError, TypeError, AttributeError):
        raise damaged(run_id) from None


def damaged(run_id: str) -> UnreadableRunError:
    return UnreadableRunError(
        f"the record of run {run_id} is damaged",
        hint="`cyberine doctor` says how to repair it.",
    )
