// What the user has looked at: the version of each run that its buttons act on, and its last turns.

import { $, $$ } from "./dom.js";
import { recall, remember } from "./drafts.js";
import { address, go } from "./navigation.js";

const COMMITS_KEPT = 12;
// By run. It stays until the user asks for a later version or gives a command.
const seen = new Map();
let isAwaited = () => false;

export const versionSeen = (run) => seen.get(run) ?? $(".page").dataset.version;
export const forgetVersion = (run) => seen.delete(run);
export const restoreVersion = (run, version) => seen.set(run, version);
// While the user awaits a change, such as one that they have asked for, it is no surprise.
export const expectChangesWhile = (condition) => (isAwaited = condition);

export function markOutdated(run) {
  seen.set(run, "outdated");
  $("#changed").hidden = false;
}

document.addEventListener("shown", () => {
  const { run, version, active } = $(".page").dataset;
  const isAtRest = active === undefined && !isAwaited(run);
  if (run && !seen.has(run) && ($("[data-read]") || isAtRest)) {
    seen.set(run, $("[data-read]")?.dataset.read ?? version);
  }
  $("#changed").hidden = !seen.has(run) || seen.get(run) === version;
  const earlier = recall(`looked ${run}`) ?? [];
  const added = $$("[data-looked]").map((diff) => diff.dataset.looked).filter((one) => !earlier.includes(one));
  if (added.length) remember(`looked ${run}`, [...earlier, ...added].slice(-COMMITS_KEPT));
});

// The address of a diff says what had been looked at before it, so that a reload shows the same.
addEventListener("hashchange", () => {
  const [run, rest] = address().split("?");
  const query = new URLSearchParams(rest);
  if (query.get("tab") !== "changes" || query.has("looked")) return;
  query.set("looked", recall(`looked ${run}`) ?? "");
  history.replaceState(null, "", `#${run}?${query}`);
});

$("#changed button").onclick = () => {
  const { run } = $(".page").dataset;
  forgetVersion(run);
  $$("#messages .red").forEach((old) => old.remove());
  const name = new URLSearchParams(address().split("?")[1]).get("name") ?? "";
  const isOfDiff = $("#changes") || (!$("#comparison") && $("#tab-changes") && $("[data-verb=land]"));
  go(isOfDiff ? `${run}?${new URLSearchParams({ tab: "changes", name })}` : address());
};
