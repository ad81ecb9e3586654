// What each agent and check of a run prints, as it happens, each in its place in the conversation.

import { request } from "./connection.js";
import { $, $$, element } from "./dom.js";
import { say } from "./messages.js";

const MOST_LINES = 2000;
const CUT = "Earlier lines are left out here. The logs command prints them all.";
let following = null;

// Starts to follow the page's run, unless that is under way or there is nothing more to come.
function follow(view) {
  const { run, version, active } = $("[data-run]").dataset;
  const state = `${version} ${active}`;
  if (following?.view === view && (following.isOpen || following.state === state)) return;
  const own = (following = { view, state, isOpen: true, stop: new AbortController(), steps: new Map() });
  read(run, own)
    .catch(() => (own.state = null))
    .finally(() => (own.isOpen = false));
}

async function read(run, { steps, stop }) {
  const reply = await request(`${run}/logs`, { signal: stop.signal });
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const batches = (rest + piece.value).split("\n");
    rest = batches.pop();
    for (const { step, lines, cut, error } of batches.map((line) => JSON.parse(line))) {
      if (error) return say(error, "red");
      const log = steps.get(step) ?? steps.set(step, { lines: [], cut: false, isNew: true }).get(step);
      log.cut ||= cut || log.lines.length + lines.length > MOST_LINES;
      log.lines = [...log.lines, ...lines].slice(-MOST_LINES);
    }
    show();
  }
}

// Moves the lines that have come into their steps. A step's lines may come before the step does.
function show() {
  for (const view of $$(".log")) {
    const log = following.steps.get(view.dataset.step);
    if (!log?.lines.length) continue;
    if (log.isNew) view.replaceChildren(); // each stream begins at the log's start
    log.isNew = false;
    const isAtEnd = view.scrollHeight - view.scrollTop - view.clientHeight < 30;
    view.append(...log.lines.splice(0).map((line) => element("div", { className: kindOf(line) }, line || " ")));
    if (log.cut || view.children.length > MOST_LINES) view.dataset.note = CUT;
    for (const old of [...view.children].slice(0, -MOST_LINES)) old.remove();
    if (isAtEnd) view.scrollTop = view.scrollHeight;
  }
}

const kindOf = (line) => (line.startsWith("> ") ? "call" : /^(error|denied): /.test(line) ? "error" : "");

document.addEventListener("shown", () => {
  const view = $("#conversation");
  if (following?.view !== view) following?.stop.abort();
  if (!view) return;
  follow(view);
  show();
});
