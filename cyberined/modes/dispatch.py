"""From a run to its result, by whichever mode it is in."""

from cyberined.model.contest import Contest
from cyberined.model.decision import Choice, Ending
from cyberined.modes.compete import compete, judge
from cyberined.modes.escalation import review_escalated
from cyberined.modes.fusion import fusion, synthesize
from cyberined.runs.steps import Steps


async def decide(steps: Steps) -> Choice | Ending:
    run, settings = steps.run, steps.settings
    if run.asked and run.contest:
        decider = judge if run.asked[-1] == "judge" else synthesize
        return await review_escalated(steps, await decider(steps, run.contest, run.candidates))
    if settings.mode == "swarm":
        from cyberined.modes.swarm import swarm  # networkx takes 0.3 s to import

        return await swarm(steps)
    contest = Contest(start=steps.brief.start, fleet=settings.fleet)
    return await (compete if settings.mode == "compete" else fusion)(steps, contest)
