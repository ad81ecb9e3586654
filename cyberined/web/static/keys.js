// The keyboard. A control names its own key in `aria-keyshortcuts`.

import { neighbourInInbox } from "./commands.js";
import { $, $$ } from "./dom.js";
import { attempt } from "./messages.js";
import { go, isLoading } from "./navigation.js";

function step(by) {
  const from = document.activeElement;
  const stops = $$("[data-stop]").filter((one) => !one.closest("details:not([open])"));
  const next = (one) => from.compareDocumentPosition(one) & Node.DOCUMENT_POSITION_FOLLOWING;
  const stop = by > 0 ? stops.find(next) : stops.findLast((one) => one !== from && !next(one));
  stop?.focus();
}

function skip(by) {
  attempt(document.body, async () => go((await neighbourInInbox($(".page").dataset.run, by)) ?? "/board"));
}

// Where several controls have one key, as each candidate's Pick does, the focus chooses.
function use(key) {
  const selector = `[aria-keyshortcuts="${CSS.escape(key)}"]`;
  const scope = document.activeElement.closest("[data-scope]");
  const controls = $$(selector).filter((one) => [null, scope].includes(one.closest("[data-scope]")));
  const control = controls.find((one) => one.checkVisibility());
  if (!control) $(selector)?.closest("[data-scope]")?.focus();
  else if (control.matches("input, textarea")) control.focus();
  // A key that is pressed too soon must not act on a run that the user has yet to see.
  else if (!(control.matches("[data-verb]") && isLoading())) control.click();
  return $(selector);
}

$("#show-keys").onclick = () => $("#keys").showModal();

addEventListener("keydown", (event) => {
  const { key, target } = event;
  if (key === "Enter" && (event.ctrlKey || event.metaKey)) return target.form?.requestSubmit();
  if (target.closest("input, textarea, select")) return key === "Escape" && target.blur();
  if (event.ctrlKey || event.metaKey || event.altKey || $("dialog[open]")) return;
  const arrows = target.closest(".lines") && { ArrowDown: 1, ArrowUp: -1 };
  const by = { j: 1, k: -1, ...arrows }[key];
  if (by) step(by);
  else if (key === "]" || key === "[") skip(key === "]" ? 1 : -1);
  else if (event.repeat || !use(key)) return;
  event.preventDefault();
});
