"""When every agent finishes and none changes anything."""

from cyberined.judging.examination import examine
from cyberined.model.decision import Choice, Doubt, Ending
from cyberined.runs.steps import Steps
from cyberined.runs.surroundings import require_runnable_check


async def nothing_changed(steps: Steps, doubts: tuple[Doubt, ...] = ()) -> Choice | Ending:
    start = steps.brief.start
    examination = await examine(steps, "at-start", start)
    if failure := examination.failure:
        await require_runnable_check(steps, failure)
        return Ending(
            "failed",
            f"the agents changed nothing, and {failure.phrase()} as it does at the start commit: "
            f"{failure.last_words}. See what they said with `cyberine logs {steps.run.id}`.",
        )
    # There is still something to land if the request itself changed files.
    doubts = (*doubts, *examination.doubts)
    return Choice(start, "check", "the agents changed nothing", doubts=doubts)
