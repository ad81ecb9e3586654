// Comments on the lines of diffs. The server says where each belongs in the diff that is shown.

import { request } from "./connection.js";
import { $, $$, element, parsed } from "./dom.js";
import { fillForms, recall, remember } from "./drafts.js";
import { inFull, say } from "./messages.js";

const LONGEST_QUOTE = 300;
const currentRun = () => $("[data-run]")?.dataset.run;
// By diff, its comments' elements, each with its place.
const placed = new WeakMap();

// A draft has an `id`, the `recipient` whose work it is about, and the `comment` to send.
export const draftsOn = (run) => recall(`comments ${run}`) ?? [];
export const setDrafts = (run, drafts) => remember(`comments ${run}`, drafts);
export const unsentOn = (run) => draftsOn(run).filter((one) => one.comment.text.trim());

export function draftsToSend() {
  const chosen = $("#tell select");
  return unsentOn(currentRun()).filter((one) => !chosen || one.recipient === chosen.value);
}

async function fetchPlaces(diff) {
  const run = currentRun();
  placed.set(diff, []);
  const drafts = unsentOn(run).filter((one) => one.recipient === diff.dataset.recipient);
  const comments = Object.fromEntries(drafts.map((one) => [one.id, one.comment]));
  const reply = await request(`${run}/comments?${diff.dataset.query}`, { body: { comments } });
  for (const [id, place] of Object.entries(await reply.json())) {
    const box = parsed(place.html).firstElementChild;
    if (!place.is_sent) addEditor(box, drafts.find((one) => one.id === id));
    placed.get(diff).push({ ...place, box });
    if (place.file !== null) $(`[data-file="${place.file}"]`, diff).open = true;
  }
  putInPlace(diff);
}

// Adds the comments whose lines have been loaded.
function putInPlace(diff) {
  const waiting = [];
  for (const place of placed.get(diff) ?? []) {
    const { file, side, line, box } = place;
    const number = $(`[data-file="${file}"] button[data-${side}="${line}"]`, diff);
    if (file === null) Object.assign($(".elsewhere", diff), { hidden: false }).append(box);
    else if (number) lastBelow(number.parentElement).after(box);
    else waiting.push(place);
  }
  placed.set(diff, waiting);
}

function lastBelow(line) {
  return line.nextElementSibling?.matches(".comment") ? lastBelow(line.nextElementSibling) : line;
}

function addEditor(box, draft) {
  const run = currentRun();
  const text = element("textarea", {
    value: draft.comment.text,
    rows: 2,
    placeholder: "What should change here?",
    ariaLabel: `Your comment on line ${draft.comment.line}`,
    oninput() {
      draft.comment.text = text.value;
      setDrafts(run, draftsOn(run));
      // A message that has been begun keeps its recipient.
      if (!recall(run)?.text?.trim()) address(draft.recipient);
      listDrafts();
    },
    onkeydown(event) {
      if (event.key !== "Escape" && !(event.key === "Enter" && (event.ctrlKey || event.metaKey))) return;
      box.previousElementSibling?.querySelector("[data-stop]")?.focus();
      if (!text.value.trim()) discard(draft);
    },
  });
  box.draft = draft;
  box.append(element("div", { className: "editor" }, text, plainButton("Remove", () => discard(draft))));
  return box;
}

const plainButton = (label, onclick) => element("button", { type: "button", className: "plain", onclick }, label);

function address(name) {
  remember(currentRun(), { ...recall(currentRun()), name });
  fillForms();
}

function discard(draft) {
  setDrafts(currentRun(), draftsOn(currentRun()).filter((one) => one !== draft));
  $$(".comment").find((box) => box.draft === draft)?.remove();
  listDrafts();
}

function commentOn(line) {
  if (!lastBelow(line).draft) {
    const isRemoved = line.matches(".removed");
    const side = isRemoved ? "old" : "new";
    const diff = line.closest(".diff").dataset;
    const comment = {
      commit: diff[side] || null,
      path: line.closest(".file").dataset[isRemoved ? "oldPath" : "path"],
      line: Number($("button", line).dataset[side]),
      is_removed: isRemoved,
      code: [...$("code", line).textContent].slice(0, LONGEST_QUOTE).join(""),
      text: "",
    };
    const draft = { id: crypto.randomUUID(), recipient: diff.recipient, comment };
    setDrafts(currentRun(), [...draftsOn(currentRun()), draft]);
    lastBelow(line).after(addEditor(element("div", { className: "comment" }), draft));
  }
  $("textarea", lastBelow(line)).focus();
}

function listDrafts() {
  const unsent = unsentOn(currentRun());
  const list = $("#comments");
  $("#unsent").hidden = !unsent.length || !$("[data-read]");
  const later = list ? "" : ". This run takes no message now.";
  $("#unsent span").textContent = `${unsent.length} unsent comment${unsent.length > 1 ? "s" : ""}${later}`;
  $("#unsent button").hidden = !list;
  const due = draftsToSend();
  const shown = JSON.stringify([unsent, due]);
  if (!list || list.shown === shown) return;
  list.shown = shown;
  list.replaceChildren(...unsent.map((draft) => listed(draft, due.includes(draft))));
}

function listed(draft, isDue) {
  const { path, line, text } = draft.comment;
  const note = isDue ? "" : ` (stays here: it is for ${draft.recipient || "the merged work"})`;
  const words = element("span", { className: "grow prose" }, element("code", {}, `${path}:${line}`), ` ${text}${note}`);
  return element("li", { className: isDue ? "" : "quiet" }, words, plainButton("Remove", () => discard(draft)));
}

document.addEventListener("shown", () => {
  for (const diff of $$(".diff[data-query]").filter((one) => !placed.has(one))) {
    fetchPlaces(diff).catch((error) => diff.isConnected && say(`Comments are not shown. ${inFull(error)}`, "red"));
  }
  listDrafts();
});
document.addEventListener("loaded", ({ target }) => target.closest(".diff") && putInPlace(target.closest(".diff")));
addEventListener("change", listDrafts);
addEventListener("click", ({ target }) => {
  if (target.matches(".line > button")) commentOn(target.parentElement);
  if (target.matches("#unsent button")) $("#tell textarea").focus();
});
