// What each agent and check of a run prints, as it happens.

import { request } from "./connection.js";
import { $, element } from "./dom.js";

const MOST_LINES = 2000;
let following = null;

// Starts to follow the page's run, unless that is under way or there is nothing more to come.
export function followConversation() {
  const view = $("#conversation");
  if (following?.view !== view) following?.stop.abort();
  if (!view) return;
  const { run, version, active } = $("[data-run]").dataset;
  const state = `${version} ${active}`;
  if (following?.view === view && (following.isOpen || following.state === state)) return;
  const own = (following = { view, state, isOpen: true, stop: new AbortController() });
  read(run, view, own.stop.signal)
    .catch(() => (own.state = null))
    .finally(() => (own.isOpen = false));
}

async function read(run, view, signal) {
  const reply = await request(`${run}/logs`, { signal });
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  const steps = new Map();
  let rest = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const batches = (rest + piece.value).split("\n");
    rest = batches.pop();
    for (const batch of batches.map((line) => JSON.parse(line))) {
      if (!steps.size) view.replaceChildren();
      if (!steps.has(batch.step)) steps.set(batch.step, view.appendChild(panel(batch.step)));
      append(steps.get(batch.step), batch);
    }
  }
}

function panel(step) {
  const note = "Earlier lines are left out here. The logs command prints them all.";
  return element(
    "details",
    { className: "card", open: true },
    element("summary", {}, step),
    element("p", { className: "quiet padded", hidden: true }, note),
    element("div", { className: "log", tabIndex: 0 }),
  );
}

function append(step, { lines, cut }) {
  const log = $(".log", step);
  const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 30;
  const kind = (line) => (line.startsWith("> ") ? "call" : /^(error|denied): /.test(line) ? "error" : "");
  log.append(...lines.map((line) => element("div", { className: kind(line) }, line || " ")));
  if (cut || log.children.length > MOST_LINES) $("p", step).hidden = false;
  for (const old of [...log.children].slice(0, -MOST_LINES)) old.remove();
  if (isAtEnd) log.scrollTop = log.scrollHeight;
}
