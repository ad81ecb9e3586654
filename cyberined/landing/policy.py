"""Whether a result lands by itself."""

from cyberined.model.decision import Ending
from cyberined.model.run import Brief, Run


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


def waiting(run: Run, why: str, *, held: bool = False, can_be_forced: bool = False) -> Ending:
    next_step = f"See `cyberine diff {run.id}`, then `cyberine land {run.id}`."
    if can_be_forced or any(doubt.kind == "unsettled" for doubt in run.doubts):
        next_step = (
            f"Fix that and run `cyberine land {run.id}`, "
            f"or skip the check and the hooks with `cyberine land {run.id} --force`."
        )
    return Ending("ready", f"{why}. {next_step}", held=held)
