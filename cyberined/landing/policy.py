"""Whether a result lands by itself."""

from typing import Literal

from cyberined.model.decision import Ending
from cyberined.model.run import Brief, Run

Remedy = Literal["look", "fix", "fix or force"]
"""What the user can do about a result that waits."""


def withheld(run: Run, brief: Brief) -> Ending | None:
    """The ending of a run whose result must wait for a person; None if it may land."""
    if run.land_requested:
        return None
    policy, doubts = brief.settings.land, run.doubts
    concerns = "; ".join(doubt.detail for doubt in doubts)
    if policy == "never":
        return waiting(run, "not landed, as asked" + (f" (note: {concerns})" if doubts else ""))
    if policy == "verified" and not run.forced:
        if brief.settings.check is None or brief.check_is_default:
            lack = "only the default check ran" if brief.settings.check else "no check is set"
            return waiting(run, f"not landed: {lack}" + (f"; {concerns}" if doubts else ""))
        if doubts:
            return waiting(run, f"held: {concerns}", held=True)
    if any(doubt.needs_a_person for doubt in doubts):
        return waiting(run, f"held: {concerns}", held=True)
    return None


def waiting(run: Run, why: str, *, held: bool = False, remedy: Remedy = "look") -> Ending:
    if remedy == "look" and any(doubt.kind == "unsettled" for doubt in run.doubts):
        remedy = "fix or force"
    land = f"cyberine land {run.id}"
    next_step = {
        "look": f"See `cyberine diff {run.id}`, then `{land}`.",
        "fix": f"Fix that and run `{land}`.",
        "fix or force": f"Fix that and run `{land}`, "
        f"or skip the check and the hooks with `{land} --force`.",
    }[remedy]
    return Ending("ready", f"{why}. {next_step}", held=held)
